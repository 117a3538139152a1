"""Ties whose terms cancel, so that they hold at any arguments and need no probe.

The commonest is the end of a run. After `dt = min(dt, end - t)` and `t += dt`, the test `t < end` is tied whatever `t`
was before.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from mpiad.recorder import operations
from mpiad.recorder.tape import Node, Value

_SIGNS: dict[Any, tuple[int, ...]] = {jnp.add: (1, 1), jnp.subtract: (1, -1), jnp.negative: (-1,)}
_MOST_UNFOLDED = 8


class Sums:
    """The sums and differences of single numbers on a linked tape."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def cancel(self, a: Value | None, b: Value | None) -> bool:
        """Whether `a - b` has no active term. None stands for a passive number."""
        terms = Counter[Value | None]({a: 1})
        terms[b] -= 1
        for _ in range(_MOST_UNFOLDED):
            left = [value for value, count in terms.items() if count and value and value.is_active]
            if not (sums := [value for value in left if value in self._sums]):
                return not left
            latest = max(sums, key=lambda value: self._sums[value][0])
            count, (_, signs, operands) = terms.pop(latest), self._sums[latest]
            for sign, operand in zip(signs, operands):
                terms[operand] += sign * count
        return False

    @cached_property
    def _sums(self) -> dict[Value, tuple[int, tuple[int, ...], Sequence[Value]]]:
        """For each result: its position, and its operands with their signs."""
        found = {}
        for position, node in enumerate(self._nodes):
            if node.op.function is operations.elementwise and not node.outputs[0].type[0]:
                signs = _SIGNS.get(dict(node.op.params)["apply"])
                if signs and node.outputs[0].type[1].char == "d":
                    found[node.outputs[0]] = position, signs, node.inputs
        return found
