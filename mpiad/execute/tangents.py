"""Forward mode over a chain: each block takes values with their tangents, and passes both on."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.execute.block import Block, Flags, Tangent


def of_links(
    links: Sequence[tuple[Block, Sequence[int], Sequence[int]]],
    types: Sequence[tuple[Any, np.dtype]],
    is_active: Sequence[bool],
    outputs: Sequence[int],
    spec: transform.DiffSpec,
) -> Tangent | None:
    """With tangents for the active inputs and of the seeded outputs.

    None if a block has no forward mode.
    """
    made: dict[tuple[Block, Flags, Flags], Tangent | None] = {}
    steps: list[tuple[Callable[..., Any], Sequence[int], Sequence[int], list[int]]] = []
    used = set(outputs)
    for block, inputs, results in reversed(links):
        key = (
            block,
            tuple([is_active[slot] for slot in inputs]),
            tuple([is_active[slot] for slot in results]),
        )
        if key not in made:
            made[key] = block.tangent(key[1], key[2], spec.care)
        if (push := made[key]) is None:
            return None
        steps.append((push, inputs, results, [slot for slot in inputs if slot not in used]))
        used.update(inputs)

    def tangent(tape: Any, given: list[Any], given_dots: list[Any]) -> tuple[list[Any], list[Any]]:
        values, dots = (
            dict(enumerate(given)),
            dict(zip(compress(range(len(given)), spec.active), given_dots)),
        )

        def dot(slot: int) -> Any:
            return dots[slot] if slot in dots else np.zeros(*types[slot])

        for push, inputs, results, dying in reversed(steps):
            moving = [dot(slot) for slot in inputs if is_active[slot]]
            computed, computed_dots = push(tape, [values[slot] for slot in inputs], moving)
            values.update(zip(results, computed))
            dots.update(zip([slot for slot in results if is_active[slot]], computed_dots))
            for slot in dying:
                values.pop(slot, None)
                dots.pop(slot, None)
        return [values[slot] for slot in outputs], list(map(dot, compress(outputs, spec.seeded)))

    return tangent
