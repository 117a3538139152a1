"""Forward mode over a chain: each block takes values with their tangents, and passes both on."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mpiad import transform
from mpiad.execute.block import Block, Flags, Tangent
from mpiad.typing import Array, Shape, TapeNumber


def of_block(
    block: Block, active: Flags, seeded: Flags, care: transform.Care, batch: Shape
) -> Tangent | None:
    """A block's forward mode: for one direction if `batch` is `()`, and for n if it is `(n,)`."""
    if batch:
        return block.tangents(active, seeded, care, batch[0])
    return block.tangent(active, seeded, care)


def of_links(
    links: Sequence[tuple[Block, Sequence[int], Sequence[int]]],
    types: Sequence[tuple[Shape, np.dtype]],
    is_active: Sequence[bool],
    outputs: Sequence[int],
    spec: transform.DiffSpec,
    batch: Shape,
) -> Tangent | None:
    """A chain's forward mode, or None if one of its blocks has none.

    It takes tangents for the active inputs, and gives those of the seeded outputs.
    """
    made: dict[tuple[Block, Flags, Flags], Tangent | None] = {}
    steps: list[tuple[Tangent, Sequence[int], Sequence[int], list[int]]] = []
    used = set(outputs)
    for block, inputs, results in reversed(links):
        active = tuple([is_active[slot] for slot in inputs])
        seeded = tuple([is_active[slot] for slot in results])
        key = block, active, seeded
        if key not in made:
            made[key] = of_block(block, active, seeded, spec.care, batch)
        if (push := made[key]) is None:
            return None
        steps.append((push, inputs, results, [slot for slot in inputs if slot not in used]))
        used.update(inputs)

    def tangent(
        tape: TapeNumber, given: list[Array], given_dots: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        values = dict(enumerate(given))
        dots = dict(zip(compress(range(len(given)), spec.active), given_dots))

        def dot(slot: int) -> Array:
            shape, dtype = types[slot]
            return dots[slot] if slot in dots else np.zeros((*batch, *shape), dtype)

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
