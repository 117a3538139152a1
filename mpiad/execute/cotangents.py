"""Sums of cotangents, which are added to in place.

A cotangent is None until something reaches it. One that is writeable has a single holder, who may
change it. Any other is copied first. Work in place is done in double precision, so that a long sum
loses nothing.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mpiad.typing import Array, Shape

_DOUBLE, _COMPLEX = np.dtype(float), np.dtype(complex)
Cotangent: TypeAlias = np.ndarray | None
# By dtype, how many terms are summed before a sum goes on in double precision.
_MOST_TERMS = {"e": 4, "f": 256, "F": 256}


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype in which the cotangents of this one are summed."""
    return _COMPLEX if dtype.kind == "c" else _DOUBLE


def owned(total: Cotangent, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """The cotangent as an array that may be changed."""
    if total is None:
        return np.zeros(shape, wide(dtype))
    return total if total.flags.writeable else np.array(total, order="C")


def plus(total: Cotangent, part: Cotangent) -> Any:
    """The sum of two cotangents, in the memory of `total` if that may be changed."""
    if total is None or part is None:
        return part if total is None else total
    if not total.flags.writeable:
        return total + part
    total += part
    return total


def shared(bar: Array) -> np.ndarray:
    """A read-only view, for a cotangent that has other holders."""
    view = np.asarray(bar).view()
    view.setflags(write=False)
    return view


class Cotangents:
    """The cotangents of a chain's slots, each a sum over the blocks that read the slot.

    A block that does not work in place is served by `pop` and `add`, and one that does by `take`
    and `give_back`.
    """

    def __init__(self, types: Sequence[tuple[Shape, np.dtype]]) -> None:
        self._types = types
        self._lent: dict[int, Array] = {}  # Single terms, as blocks have returned them.
        self._sums: dict[int, np.ndarray] = {}
        self._terms = Counter[int]()

    def add(self, slots: Iterable[int], contributions: Sequence[Array]) -> None:
        """Add the shares that a block has returned. They are not changed."""
        sums, lent = self._sums, self._lent
        for slot, bar in zip(slots, contributions):
            if slot in lent:
                sums[slot] = np.asarray(lent.pop(slot)) + np.asarray(bar)
            elif slot not in sums:
                lent[slot] = bar
            else:
                total = sums[slot] = plus(sums[slot], np.asarray(bar))
                if most := _MOST_TERMS.get(total.dtype.char):
                    self._terms[slot] += 1
                    if self._terms[slot] >= most:
                        sums[slot] = total.astype(wide(total.dtype))

    def pop(self, slot: int) -> Array:
        """Remove a slot's cotangent, as an array of the slot's own type."""
        if slot in self._lent:
            return self._lent.pop(slot)
        total = self._sums.pop(slot, None)
        shape, dtype = self._types[slot]
        return np.zeros(shape, dtype) if total is None else np.asarray(total, dtype)

    def result(self, slot: int) -> Array:
        """Like `pop`, but an array that may have another holder is read-only."""
        return shared(self._lent.pop(slot)) if slot in self._lent else self.pop(slot)

    def take(self, slot: int) -> Cotangent:
        """Remove a slot's cotangent, in double precision, for work in place."""
        total = shared(self._lent.pop(slot)) if slot in self._lent else self._sums.pop(slot, None)
        if total is None or total.dtype.char in "dD":
            return total
        return total.astype(wide(total.dtype))

    def give_back(self, slots: Iterable[int], totals: Iterable[Cotangent]) -> None:
        sums = self._sums
        for slot, total in zip(slots, totals):
            if total is not None:
                sums[slot] = plus(sums[slot], total) if slot in sums else total
