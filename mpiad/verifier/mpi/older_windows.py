"""The real windows that live ranks have made before a function is verified.

Another rank may reach into one that this rank never mentions, so all are put on the model at the
start. MPI gives a window no name that its ranks share, but they have made theirs in the same order.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mpiad.capture.instrument import heap
from mpiad.mpi_model import CommContext
from mpiad.runtime import communicators
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.communicators import Comm
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.stretches import Exposed, Stretches
from mpiad.verifier.mpi.windows import SHARED_HOME, ModelWindow, RankSegment, shared_segments

_MOST_BYTES = 1 << 24  # Every rank has a copy of all of a window, and compares it at each step.


class _OwnPart(NamedTuple):
    win: MPI.Win
    flavor: int
    members: tuple[int, ...]
    memory: MPI.buffer  # All of a shared window.
    segment: RankSegment


class OlderWindows:
    def __init__(self, group: Group) -> None:
        """Find the windows. This is collective, and uses the real MPI."""
        self._rank = group.members[group.rank]
        parts = {}
        counts = Counter[Sequence[int]]()
        (found,) = heap.instances(MPI.Win)
        for win in sorted({win.handle: win for win in found if win}.values(), key=MPI.Win.py2f):
            with contextlib.suppress(MPI.Exception):  # It has been freed through a copy.
                members = _members(win)
                counts[members] += 1
                if part := _own_part(win, members):
                    parts[f"older window {counts[members]} of {members}"] = part
        mine = {key: part.segment for key, part in parts.items()}
        everyones = dict(zip(group.members, group.gather(mine)))
        self._windows: list[tuple[str, _OwnPart, dict[int, RankSegment]]] = []
        for key, part in parts.items():
            if all(key in everyones.get(rank, ()) for rank in part.members):
                segments = {rank: everyones[rank][key] for rank in part.members}
                if sum(segment.size for segment in segments.values()) <= _MOST_BYTES:
                    self._windows.append((key, part, segments))

    def stretches(self) -> Stretches:
        """This rank's own, for a new run."""
        found: Stretches = {}
        for key, part, _ in self._windows:
            if part.flavor == MPI.WIN_FLAVOR_SHARED:
                first = part.members[0]
                found[key, first] = [Exposed(part.memory, first, home=SHARED_HOME)]
            else:
                found[key, self._rank] = [Exposed(part.memory, self._rank)]
        return found

    def adopt(self, process: Process) -> None:
        for key, (win, flavor, members, _, _), segments in self._windows:
            if flavor == MPI.WIN_FLAVOR_SHARED:
                segments = shared_segments(segments)
            comm = Comm(CommContext(key, members, "an older window"), members.index(self._rank))
            ModelWindow(process, comm, segments, flavor, win).adopt()


def _members(win: MPI.Win) -> tuple[int, ...]:
    group = win.Get_group()
    members = communicators.in_the_world(group)
    group.Free()
    return members


def _own_part(win: MPI.Win, members: tuple[int, ...]) -> _OwnPart | None:
    """None if MPI does not tell where the window's memory is, or if that has gaps."""
    if win.flavor == MPI.WIN_FLAVOR_DYNAMIC:
        return None
    memory, segment = win.tomemory(), RankSegment(*win.attrs)
    if win.flavor == MPI.WIN_FLAVOR_SHARED:
        blocks = [block for rank in range(len(members)) if len(block := win.Shared_query(rank)[0])]
        if any(a.address + len(a) != b.address for a, b in itertools.pairwise(blocks)):
            return None
        if blocks:
            memory = MPI.buffer.fromaddress(blocks[0].address, sum(map(len, blocks)))
    return _OwnPart(win, win.flavor, members, memory, segment)
