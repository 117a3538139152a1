"""Which writes each read of one memory has seen. The memory's home works that out.

The bytes are first divided into *cells*: sets that every access covers wholly or not at all. Then
the accesses are visited in an order that agrees with their clocks, and each cell keeps its history.
A read sees the last write that replaced the cell, and the accumulations since. Two accesses *race*
if neither came before the other and one of them writes, unless both accumulate in the same way.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.mpi.remote.accesses import STORE, Extent, merged
from mpiad.errors import Site

REPLACING = (STORE, "REPLACE")
COMBINING = ("SUM", "PROD", "MAX", "MIN")


class ReadSummary(NamedTuple):
    """An access, as its memory's home sees it."""

    rank: int  # In the group.
    number: int  # In that rank's log.
    start: int
    end: int
    clock: ndarray  # At its start.
    extent: Extent  # With no offsets, and no displacement once the home has it.
    # How far its words are from being aligned. None if that varies, as among packed records.
    phase: int | None
    op: str | None  # None for a read.
    is_local: bool
    is_atomic: bool
    is_tracked: bool  # Whether it writes a value that is no constant.
    has_data: bool
    is_in_residual: bool
    site: Site

    def precedes(self, other: "ReadSummary") -> bool:
        if self.rank != other.rank:
            return bool(other.clock[self.rank] > self.end)
        in_order = self.is_atomic and other.is_atomic and self.number < other.number
        return in_order or self.end < other.start

    def fits(self, other: "ReadSummary") -> bool:
        """Whether the two have the same words wherever they overlap, as far as phases tell."""
        mine, theirs = self.extent.dtype, other.extent.dtype
        is_in_phase = self.phase == other.phase or None in (self.phase, other.phase)
        return mine is not None and theirs is not None and mine == theirs and is_in_phase


# What some of a read's words are made of:
#   unwritten   no write that is known
#   constant    passive data, so they are what the read has seen
#   write       a write's words, which replace them or are combined with them
#   race        whatever timing has made of them
#   unfollowed  a write whose words or operator mpiad cannot follow
# A local read's words that get none of these are right in the replica.
Kind = Literal["unwritten", "constant", "write", "race", "unfollowed"]
_Finding = tuple[Kind, ReadSummary | None]


class ReadSource(NamedTuple):
    kind: Kind
    write: ReadSummary | None
    runs: ndarray  # The bytes that it accounts for, as in `Extent` but from the memory's start.


class Resolution(NamedTuple):
    sources: list[
        tuple[ReadSummary, list[ReadSource]]
    ]  # For each read, in the order in which they apply.
    clashes: list[tuple[ReadSummary, ReadSummary]]  # The pairs of writes that race.


class _History:
    """What has happened to one cell so far."""

    def __init__(self) -> None:
        self.base: ReadSummary | None = None  # The last write that replaced it.
        self.updates: list[ReadSummary] = []  # The accumulations since.
        self.clash: ReadSummary | None = None  # One of two writes since then that raced.
        self.latest: dict[tuple[int, str | None], ReadSummary] = {}  # By rank and operator.
        self.reads: dict[int, list[ReadSummary]] = defaultdict(list)  # By rank.
        self.findings: dict[tuple[int, int], list[_Finding]] = {}  # By a read's rank and number.
        # For each rank whose replica has the base, how many of the updates it has too.
        self.held: dict[int, int] = {}
        self.spoilt: set[int] = set()  # The ranks whose replicas have had a race.

    def write(self, write: ReadSummary) -> ReadSummary | None:
        """Visit a write, and return another that races with it."""
        for rank, reads in self.reads.items():
            for read in reversed(reads):
                if read.precedes(write):
                    break
                self.findings[rank, read.number] = [("race", write)]
                self._spoil(read)
        rivals = (
            other
            for other in self.latest.values()
            if not other.precedes(write) and (other.op != write.op or write.op in REPLACING)
        )
        rival = next(rivals, None)
        earlier = self.latest.get((write.rank, write.op))
        if earlier is None or earlier.end <= write.end:
            self.latest[write.rank, write.op] = write
        if write.op in REPLACING:
            self.base, self.updates, self.clash = write, [], None
            self.held = {write.rank: 0} if write.is_local else {}
        else:
            self.updates.append(write)
        self.clash = self.clash or rival
        return rival

    def read(self, read: ReadSummary) -> None:
        self.reads[read.rank].append(read)
        rivals = (write for write in self.latest.values() if not write.precedes(read))
        if rival := self.clash or next(rivals, None):
            self.findings[read.rank, read.number] = [("race", rival)]
            self._spoil(read)
            return
        found = self.findings[read.rank, read.number] = self._seen_by(read)
        if any(kind == "unfollowed" for kind, _ in found):
            self._spoil(read)
        elif read.is_local:
            self.held[read.rank] = len(self.updates)

    def _spoil(self, read: ReadSummary) -> None:
        if read.is_local:
            self.held.pop(read.rank, None)
            self.spoilt.add(read.rank)

    def _seen_by(self, read: ReadSummary) -> list[_Finding]:
        base, updates = self.base, self.updates
        found: list[_Finding]
        if read.is_local and read.rank in self.held:
            found, updates = [], updates[self.held[read.rank] :]
        elif base is None:
            if read.is_local and not updates and read.rank not in self.spoilt:
                return []
            found = [("unwritten", None)]
        elif base.fits(read) and base.has_data:
            found = [("write", base)]
        elif base.is_tracked or not base.extent.is_exact:
            return [("unfollowed", base)]
        else:
            found = [("constant", None)]
        # An unknown base can be worked out from the result only if the rest was added to it.
        followed = COMBINING if not found or found[0][0] == "write" else ("SUM",)
        for update in updates:
            if not update.fits(read) or update.op not in followed:
                is_tracked = any(x and x.is_tracked for x in (base, *self.updates))
                return [("unfollowed", update) if is_tracked else ("constant", None)]
        return [*found, *(("write", update) for update in updates)]


def resolve(accesses: Sequence[ReadSummary]) -> Resolution:
    """The sources of all reads among the accesses to one memory."""
    accesses = sorted(accesses, key=_lateness)
    cells = _RemoteCells([access.extent for access in accesses])
    histories = defaultdict[int, _History](_History)
    clashes: dict[Hashable, tuple[ReadSummary, ReadSummary]] = {}
    for access in accesses:
        for cell in cells.of(access.extent):
            if access.op is None:
                histories[cell].read(access)
            elif rival := histories[cell].write(access):
                clashes.setdefault((access.rank, access.site), (access, rival))

    turns = {(access.rank, access.number): turn for turn, access in enumerate(accesses)}
    sources = []
    for read in accesses:
        if read.op is None:
            grouped: dict[tuple[int, Kind], list[int]] = defaultdict(list)
            for cell in cells.of(read.extent):
                for kind, write in histories[cell].findings[read.rank, read.number]:
                    grouped[turns[write.rank, write.number] if write else -1, kind].append(cell)
            found = [
                ReadSource(kind, accesses[turn] if turn >= 0 else None, cells.runs(tuple(among)))
                for (turn, kind), among in sorted(grouped.items())
            ]
            sources.append((read, found))
    return Resolution(sources, list(clashes.values()))


def _lateness(access: ReadSummary) -> tuple[int, int]:
    """A key that is larger for an access than for any that precedes it."""
    others = int(access.clock.sum() - access.clock[access.rank])
    return others + access.start, access.number


class _RemoteCells:
    """The coarsest division of a memory's bytes in which each extent is a set of parts."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        patterns = {(x.start, id(x.runs)): x for x in extents}
        runs = {key: extent.start + extent.runs for key, extent in patterns.items()}
        self._bounds = np.unique(np.concatenate(list(runs.values())))
        # A range is the bytes between two neighbouring bounds. Each is labelled with its cell.
        ranges = {key: self._ranges(bounds) for key, bounds in runs.items()}
        labels = np.zeros(self._bounds.size, np.int64)
        unused = 1
        for covered in ranges.values():
            distinct, inverse = np.unique(labels[covered], return_inverse=True)
            labels[covered] = unused + inverse
            unused += distinct.size
        self._cells = {key: np.unique(labels[covered]).tolist() for key, covered in ranges.items()}
        self._by_label = np.argsort(labels, kind="stable")
        self._labels = labels[self._by_label]
        self._runs: dict[tuple[int, ...], ndarray] = {}

    def _ranges(self, runs: ndarray) -> ndarray:
        firsts, ends = np.searchsorted(self._bounds, runs).reshape(-1, 2).T
        return _spanned(firsts, ends)

    def of(self, extent: Extent) -> list[int]:
        cells: list[int] = self._cells[extent.start, id(extent.runs)]
        return cells

    def runs(self, cells: tuple[int, ...]) -> ndarray:
        if cells not in self._runs:
            firsts = np.searchsorted(self._labels, cells)
            ends = np.searchsorted(self._labels, cells, side="right")
            ranges = np.sort(self._by_label[_spanned(firsts, ends)])
            self._runs[cells] = merged(self._bounds[ranges], self._bounds[ranges + 1])
        return self._runs[cells]


def _spanned(firsts: ndarray, ends: ndarray) -> ndarray:
    """All integers in these ranges, one range after another."""
    lengths = ends - firsts
    shifts = firsts - (np.cumsum(lengths) - lengths)
    spanned: ndarray = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
    return spanned
