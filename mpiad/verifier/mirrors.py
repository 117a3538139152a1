"""Keeping live ranks' copies of the windows' memory equal.

Only one rank runs at a time. So it is enough that it tells what it has changed whenever its turn
ends, and hears what the others have changed before its next one.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.mpi_model import ByteRuns
from mpiad.verifier.mpi.stretches import Exposed, Stretches, allocated


class _Outline(NamedTuple):
    home: int
    size: int
    dtype: str


class MemoryNews(NamedTuple):
    """What has become of one rank's stretches in one window."""

    key: tuple[str, int]
    # For each stretch, the offsets and values of the changed bytes. None once the window is freed.
    changes: dict[_Outline, tuple[np.ndarray, np.ndarray]] | None


class Mirror:
    """One rank's copies in one run."""

    def __init__(self, stretches: Stretches) -> None:
        self.stretches = stretches
        self._told: dict[tuple[str, int], dict[_Outline, np.ndarray]] = {}  # What all ranks have.

    def news(self) -> Sequence[MemoryNews]:
        return list(self._news())

    def _news(self) -> Iterator[MemoryNews]:
        for key in self._told.keys() - self.stretches.keys():
            del self._told[key]
            yield MemoryNews(key, None)
        for key, stretches in self.stretches.items():
            outlines = list(map(_outline, stretches))
            is_rearranged = key not in self._told or list(self._told[key]) != outlines
            changes = {}
            for exposed, (outline, told) in zip(stretches, self._arranged(key, outlines).items()):
                offsets = np.flatnonzero(exposed.bytes != told)
                told[offsets] = exposed.bytes[offsets]
                changes[outline] = offsets, told[offsets]
            if is_rearranged or any(len(offsets) for offsets, _ in changes.values()):
                yield MemoryNews(key, changes)

    def hear(self, news: Iterable[MemoryNews]) -> None:
        for key, changes in news:
            if changes is None:
                self.stretches.pop(key, None)
                self._told.pop(key, None)
                continue
            stretches = self.stretches.setdefault(key, [])
            held = {_outline(exposed): exposed for exposed in stretches}
            stretches[:] = [held.get(outline) or _blank(outline, key[1]) for outline in changes]
            for exposed, (outline, told) in zip(stretches, self._arranged(key, changes).items()):
                offsets, data = changes[outline]
                told[offsets] = exposed.bytes[offsets] = data
                exposed.accept(ByteRuns.covering(offsets, offsets + 1).shifted(exposed.low))

    def _arranged(
        self, key: tuple[str, int], outlines: Iterable[_Outline]
    ) -> dict[_Outline, np.ndarray]:
        """What has been told of these stretches. A new one starts as zeros."""
        old = self._told.get(key, {})
        self._told[key] = {
            outline: old[outline] if outline in old else np.zeros(outline.size, np.uint8)
            for outline in outlines
        }
        return self._told[key]


def _outline(exposed: Exposed) -> _Outline:
    return _Outline(exposed.home, len(exposed.bytes), exposed.dtype)


def _blank(outline: _Outline, owner: int) -> Exposed:
    return Exposed(allocated(outline.size), owner, outline.dtype, outline.home)
