"""The cotangents of a chain's slots, each a sum over the pieces that read the slot."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_BLOCK = {"e": 4, "f": 256, "F": 256}  # By dtype, the terms that are summed before they go on in double precision.


class Cotangents:
    def __init__(self) -> None:
        self._sums: dict[int, Any] = {}
        self._additions = Counter[int]()  # After the first, the array is this object's own and is added to in place.
        self._earlier: dict[int, np.ndarray] = {}  # The sums of finished blocks.

    def __contains__(self, slot: int) -> bool:
        return slot in self._sums

    def add(self, slots: Iterable[int], contributions: Sequence[Any]) -> None:
        sums, additions = self._sums, self._additions
        for slot, bar in zip(slots, contributions):
            if slot not in sums:
                sums[slot] = bar
                continue
            if slot in additions:
                sums[slot] += np.asarray(bar)
            else:
                sums[slot] = np.asarray(np.add(sums[slot], np.asarray(bar)))
            additions[slot] += 1
            total = sums[slot]
            if (block := _BLOCK.get(total.dtype.char)) and additions[slot] % block == 0:
                self._earlier[slot] = self._earlier.get(slot, 0) + total.astype(np.promote_types(total.dtype, float))
                total.fill(0)

    def pop(self, slot: int) -> Any:
        total = self._sums.pop(slot)
        return np.asarray(self._earlier.pop(slot) + total, total.dtype) if slot in self._earlier else total
