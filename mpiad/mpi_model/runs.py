"""Sets of bytes in memory, as runs of consecutive addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class ByteRuns(NamedTuple):
    """The runs from each start up to its end. They are sorted, disjoint and not empty."""

    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def between(start: int, end: int) -> "ByteRuns":
        count = int(start < end)
        return ByteRuns(np.full(count, start), np.full(count, end))

    @staticmethod
    def marked(marks: np.ndarray, address: int) -> "ByteRuns":
        """The bytes that have a true mark, where the first mark is for this address."""
        edges = np.flatnonzero(np.diff(marks != 0, prepend=False, append=False)) + address
        return ByteRuns(edges[::2], edges[1::2])

    @staticmethod
    def covering(starts: np.ndarray, ends: np.ndarray) -> "ByteRuns":
        """The bytes of runs that may come in any order and may overlap."""
        if len(starts) < 2:
            return ByteRuns(starts, ends)
        order = np.argsort(starts)
        starts = starts[order]
        reached = np.maximum.accumulate(ends[order])
        has_gap = starts[1:] > reached[:-1]
        return ByteRuns(starts[np.append(True, has_gap)], reached[np.append(has_gap, True)])

    @staticmethod
    def union(parts: Sequence["ByteRuns"]) -> "ByteRuns":
        starts = np.concatenate([part.starts for part in parts])
        return ByteRuns.covering(starts, np.concatenate([part.ends for part in parts]))

    @property
    def size(self) -> int:
        return int(np.sum(self.ends - self.starts))

    def shifted(self, offset: int) -> "ByteRuns":
        return ByteRuns(self.starts + offset, self.ends + offset)

    def within(self, start: int, end: int) -> "ByteRuns":
        inside = (self.ends > start) & (self.starts < end)
        return ByteRuns(np.maximum(self.starts[inside], start), np.minimum(self.ends[inside], end))

    def overlaps(self, other: "ByteRuns") -> bool:
        # For each of these runs, the first of the other's that ends after its start.
        following = np.searchsorted(other.ends, self.starts, "right")
        exists = following < len(other.ends)
        return bool(np.any(other.starts[following[exists]] < self.ends[exists]))
