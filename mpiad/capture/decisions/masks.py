"""Masks that were made at a tie.

A mask is normally a constant of the recording. One that only selects among values, as in
`np.where(u > 0, a, b)`, can be made anew at moved arguments, since both alternatives are on the
tape. One that indexes an array, is counted or is branched on cannot. So the masks of ties are
followed, to see which kind each is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mpiad.trace import regions, tape_ops
from mpiad.trace.addresses import address
from mpiad.trace.tape import Node, Op, Tape, Value


@dataclass(eq=False)
class Uses:
    """What became of one comparison's mask."""

    is_watched: bool = False  # Whether the comparison is in doubt.
    selects: bool = False
    indexes: bool = False
    is_fixed: bool = False

    @property
    def can_be_redecided(self) -> bool:
        return self.selects and not self.is_fixed


class _Mask(NamedTuple):
    array: np.ndarray
    recorded: Value
    value: Value


class Masks:
    """The masks of one recording that come from ties, and what has become of them."""

    def __init__(self, tape: Tape, may_redecide: bool) -> None:
        # An input: whether masks are made anew.
        self.switch = Value(((), np.dtype(bool)), np.array(False))
        self.known: dict[int, _Mask] = {}
        self._tape = tape
        self.may_redecide = may_redecide
        # Of the comparisons that each mask on the tape comes from.
        self._uses: dict[Value, list[Uses]] = {}
        self._pending: Uses | None = None

    @property
    def are_followed(self) -> bool:
        """Whether any mask comes from a tie, or the next one will."""
        return bool(self._uses or (self._pending and self._pending.is_watched))

    def uses(self, outcome: object) -> Uses | None:
        """Start to follow a comparison's `outcome`, if it is a mask. `made` must get it next."""
        is_array = type(outcome) is np.ndarray and outcome.ndim > 0
        self._pending = Uses() if is_array and self.may_redecide else None
        return self._pending

    def made(self, result: object, value: Value) -> None:
        """Note a result that has no derivative.

        `value` computes it, and the tape's last node has made that.
        """
        pending, self._pending = self._pending, None
        if pending and pending.is_watched:
            uses = [pending]
            value = self.redecided(value, result, pending)
        else:
            node = self._tape.entries[-1] if self._uses else None
            uses = self._of(node.inputs) if isinstance(node, Node) and value in node.outputs else []
        if not uses:
            return
        if type(result) is np.ndarray and result.ndim and result.dtype == bool:
            self.known[_key(result)] = _Mask(result, self._tape.constant(result), value)
            self._uses[value] = uses
        else:
            for each in uses:
                each.is_fixed = True

    def redecided(self, value: Value, recorded: object, uses: Uses) -> Value:
        """Return what is `recorded`, or with the switch on, the computed `value`."""
        operands = self.switch, value, self._tape.constant(np.asarray(recorded))
        either = self._tape.emit(Op(jnp.where), operands, value.type)
        self._uses[either] = [uses]
        return either

    def owns(self, array: np.ndarray) -> bool:
        return _key(array) in self.known

    def value(self, array: np.ndarray) -> Value | None:
        """Return the value of a known mask or a view of one, unless it has been written to."""
        if (mask := self.known.get(_key(array))) is None:
            return None
        is_intact = np.array_equal(mask.array, mask.recorded.data)  # type: ignore[arg-type]
        if is_intact and array is mask.array:
            return mask.value
        can_be_indexed = array.dtype == bool and mask.array.flags.c_contiguous and array.size
        if not (is_intact and can_be_indexed):
            self.fix(array)
            return None
        offset = address(array) - address(mask.array)
        positions = np.asarray(regions.positions(offset, array.shape, array.strides))
        operands = mask.value, self._tape.constant(positions)
        value = self._tape.emit(Op(tape_ops.gather), operands, (array.shape, array.dtype))
        self._uses[value] = self._uses[mask.value]
        return value

    def fix(self, key: object) -> None:
        """Note that an index, or a part of one, is used as it is."""
        for part in key if type(key) is tuple else (key,):
            if type(part) is np.ndarray and (mask := self.known.get(_key(part))):
                for uses in self._uses[mask.value]:
                    uses.is_fixed = uses.indexes = True

    def finish(self, nodes: Sequence[Node]) -> None:
        """Find the masks that have selected among inexact values."""
        for node in nodes if self._uses else ():
            if any(value.type[1].kind in "fc" for value in node.outputs):
                for uses in self._of(node.inputs):
                    uses.selects = True
        self.known = {}

    def _of(self, values: Sequence[Value]) -> list[Uses]:
        return [uses for value in values for uses in self._uses.get(value, ())]


def _key(array: np.ndarray) -> int:
    return id(array if array.base is None else array.base)
