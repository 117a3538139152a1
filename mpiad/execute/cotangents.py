"""Sums of cotangents, which are added to in place.

A cotangent is None until something reaches it. One that is writeable has a single holder, who may
change it. Any other is copied first. Work in place is done in double precision, so that a long sum
loses nothing.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_DOUBLE, _COMPLEX = np.dtype(float), np.dtype(complex)
# By dtype, those that are summed before a sum goes on in double precision.
_MOST_TERMS = {"e": 4, "f": 256, "F": 256}


def wide(dtype: np.dtype) -> np.dtype:
    return _COMPLEX if dtype.kind == "c" else _DOUBLE


def owned(total: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """The cotangent as an array that may be changed."""
    if total is None:
        return np.zeros(shape, wide(dtype))
    return total if total.flags.writeable else np.array(total, order="C")


def plus(total: Any, part: Any) -> Any:
    if total is None or part is None:
        return part if total is None else total
    if not total.flags.writeable:
        return total + part
    total += part
    return total


def shared(bar: Any) -> np.ndarray:
    """A cotangent that has other holders."""
    view = np.asarray(bar).view()
    view.setflags(write=False)
    return view


class Cotangents:
    """Those of a chain's slots, each a sum over the blocks that read the slot."""

    def __init__(self, types: Sequence[tuple[Any, np.dtype]]) -> None:
        self._types = types
        self._lent: dict[int, Any] = {}  # Single terms, as blocks have returned them.
        self._sums: dict[int, Any] = {}
        self._terms = Counter[int]()

    def add(self, slots: Iterable[int], contributions: Sequence[Any]) -> None:
        """Those of a block that does not work in place."""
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

    def pop(self, slot: int) -> Any:
        """With the slot's own type."""
        if slot in self._lent:
            return self._lent.pop(slot)
        total = self._sums.pop(slot, None)
        return (
            np.zeros(*self._types[slot])
            if total is None
            else np.asarray(total, self._types[slot][1])
        )

    def take(self, slot: int) -> Any:
        """For work in place."""
        total = shared(self._lent.pop(slot)) if slot in self._lent else self._sums.pop(slot, None)
        return (
            total if total is None or total.dtype.char in "dD" else total.astype(wide(total.dtype))
        )

    def give_back(self, slots: Iterable[int], totals: Iterable[Any]) -> None:
        sums = self._sums
        for slot, total in zip(slots, totals):
            if total is not None:
                sums[slot] = plus(sums[slot], total) if slot in sums else total
