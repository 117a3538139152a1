"""Windows: making and freeing them, and a rank's own loads and stores in their memory.

Every rank has all of a window's `stretches`, so an origin reaches its target's memory directly. The
model gets each access with its addresses, and finds the races afterwards. A rank's own stores show
as differences from a copy of the memory, and its loads through its `Tracer`.

The program's `Win` is a real window of this process alone, over the rank's memory. That gives it a
handle, its attributes and its buffer.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpiad.compat.mpi4py import copy_handle
from mpiad.errors import Site
from mpiad.mpi_model import ANY, ByteRuns, Fault, Mention, Operation, WindowAccess
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffers, groups
from mpiad.verifier.mpi.communicators import Comm, exchange, lookup, synchronise
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.leases import Lease
from mpiad.verifier.mpi.process import Monitor, Process
from mpiad.verifier.mpi.standins import integer, real, stand_in
from mpiad.verifier.mpi.stretches import Exposed, allocated
from mpiad.verifier.mpi.tracing import WatchedMemory
from mpiad.verifier.mpi.transfers import ModelTransfer

SHARED_HOME = 1 << 12  # Where a shared window starts, since each process may map it elsewhere.

_MOST_UNMERGED = 256  # Of one line's loads or stores.
_NEVER_CLOSED = "An epoch on a window is never closed, so its data may not have travelled."
_CLOSE_IT = "End it with Fence, Unlock, Complete or Wait, whichever belongs to its start."
_OUTLASTS = "{}: the epoch of this {} outlasts the function, so its end is unchecked."
_NOT_ADOPTED = (
    "{}: this window is older than the function, and is dynamic, has gaps or more than 16 MiB, or "
    "has ranks that are not in comm=. Make it inside the function."
)
_FREES_AN_OLDER = "{}: the function frees a window that is older than itself."


class RankSegment(NamedTuple):
    """One rank's part of a window, with its address at home."""

    address: int
    size: int
    unit: int


@dataclass(eq=False)
class OneSidedCall:
    """A one-sided call that is not complete yet."""

    operation: Operation
    access: WindowAccess
    origin: (
        ModelTransfer | None
    )  # Which has the origin's buffers until they are the program's again.
    leases: Sequence[Lease]


class ModelWindow(Monitor):
    """One rank's side of a window, with its epochs."""

    def __init__(
        self,
        process: Process,
        comm: Comm,
        segments: Mapping[int, RankSegment],
        flavor: int,
        win: MPI.Win,
    ) -> None:
        """The rank's own stretches must be among the process's already."""
        self.process = process
        self.comm = comm  # The window's own.
        self.context = comm.context
        self.segments = segments  # By rank in the world.
        self.flavor = flavor
        self.exposed = self.stretches_of(process.rank)
        self.made: MPI.Win | None = None  # The program's object, unless it is an older window.
        self.has_unseen_epoch = False  # Whether one may be open since before the function.
        self.calls: list[OneSidedCall] = []
        self.is_fenced = False  # Whether a Fence may have opened an epoch.
        self.locks: dict[int, Operation] = {}  # By target, which is ANY after Lock_all.
        self.started: list[ModelTransfer] | None = None  # A Start's signals, one from each target.
        self.posted: list[ModelTransfer] | None = None  # Those that a Post awaits from its origins.
        self._win = win
        self._touched: dict[tuple[Exposed, Site, bool], list[ByteRuns]] = {}
        process.windows[win.handle] = self
        process.monitors.append(self)
        for exposed in self.exposed:
            self.watch(exposed)

    def adopt(self) -> None:
        """Take it for a window that was made before, and on which a Fence may have been called."""
        self.is_fenced = self.has_unseen_epoch = True

    def key_for(self, rank: int) -> tuple[str, int]:
        is_shared = self.flavor == MPI.WIN_FLAVOR_SHARED
        return self.context.key, self.context.members[0] if is_shared else rank

    def stretches_of(self, rank: int) -> list[Exposed]:
        """All of a shared window, what is attached to a dynamic one, or else the rank's part."""
        return self.process.stretches.get(self.key_for(rank), [])

    def lock_on(self, target: int) -> Operation | None:
        return self.locks.get(target) or self.locks.get(ANY)

    def watch(self, exposed: Exposed) -> None:
        notify = functools.partial(self._touch, exposed)
        self.process.tracer.watched[exposed] = WatchedMemory(exposed.low, exposed.high, notify)

    def open_epochs(self) -> list[Operation]:
        signals = (*(self.started or ()), *(self.posted or ()))
        opening = [*self.locks.values(), *(s.operation for s in signals if s.operation)]
        return opening or [call.operation for call in self.calls]

    def check(self) -> None:
        """Post the rank's loads and stores since the last check."""
        touched, self._touched = self._touched, {}
        for (exposed, site, is_store), parts in touched.items():
            runs = ByteRuns.union(parts)
            self._post_own("a store" if is_store else "a load", exposed, runs, is_store, site)
            if is_store:
                exposed.accept(runs)
        for exposed in self.exposed:
            if changes := exposed.take_changes():
                site = self.process.site
                self._post_own("a store before this call", exposed, changes, True, site)

    def end(self) -> None:
        self.check()
        unclosed = self.open_epochs()
        if unclosed and self.made is None:
            self.process.gaps.append(_OUTLASTS.format(unclosed[0].site, unclosed[0].call))
        elif unclosed:
            mentions = list(map(Mention.of, unclosed))
            self.process.faults.append(Fault("leaked-request", _NEVER_CLOSED, mentions, _CLOSE_IT))
        for call in self.calls:
            if call.origin:
                call.origin.release()

    def close(self) -> None:
        for exposed in self.exposed:
            self.process.tracer.watched.pop(exposed, None)
        del self.process.windows[self._win.handle]
        self.process.fatal.discard(self._win.handle)
        self.process.monitors.remove(self)
        if self.made is not None:
            copy_handle(self.made, MPI.WIN_NULL)
            real.Win.Free(self._win)

    def _touch(self, exposed: Exposed, runs: ByteRuns, is_store: bool, site: Site) -> None:
        runs = runs.within(exposed.low, exposed.high)
        if len(runs.starts):
            parts = self._touched.setdefault((exposed, site, is_store), [])
            parts.append(runs)
            if len(parts) > _MOST_UNMERGED:
                parts[:] = [ByteRuns.union(parts)]

    def _post_own(
        self, name: str, exposed: Exposed, runs: ByteRuns, is_store: bool, site: Site
    ) -> None:
        lock = self.lock_on(self.process.rank)
        if self.flavor == MPI.WIN_FLAVOR_SHARED:  # Any rank's lock may guard any of its memory.
            lock = next(iter(self.locks.values()), None)
        access = WindowAccess(exposed.for_the_model(runs), not is_store, is_store, lock)
        access.completion = self.process.post_local(
            self.context, call=name, site=site, access=access
        )


def window_of(process: Process, win: MPI.Win) -> ModelWindow:
    if found := process.windows.get(win.handle):
        return found
    if win and process.is_live:
        process.lack(_NOT_ADOPTED.format(process.site))
    raise Invalid(MPI.ERR_WIN, "the window is null.\nFree a window after its last use.")


def _make(
    process: Process, cls: type, comm: MPI.Comm, flavor: int, memory: Any, unit: int
) -> MPI.Win:
    """Make a window. For a shared one, `memory` is the size of this rank's part."""
    if (unit := integer(unit)) < 1:
        raise Invalid(MPI.ERR_DISP, f"disp_unit is {unit}.\nPass the size of an element.")
    parent = lookup(process, comm)
    process.note_made("windows", len(process.windows))
    context = parent.context._replace(
        key=f"{parent.context.key}/{process.count(parent.context.key)} window",
        name=f"the window made at {process.site}",
    )
    if flavor == MPI.WIN_FLAVOR_SHARED:
        segments, memory = _share(process, parent, context.key, RankSegment(0, memory, unit))
    else:
        own = [] if memory is None else [_exposed(process, memory)]
        process.stretches[context.key, process.rank] = own
        address, size = (own[0].home, len(own[0].bytes)) if own else (0, 0)
        segments = _gathered(process, parent, RankSegment(address, size, unit))
    try:
        win = real.Win.Create(memory, unit, MPI.INFO_NULL, MPI.COMM_SELF)
    except MPI.Exception as error:
        process.lack(f"{process.site}: the real MPI has no window for this rank: {error}")
    window = ModelWindow(process, Comm(context, parent.rank), segments, flavor, win)
    made: MPI.Win = MPI.Win.__new__(cls, win)
    window.made = made
    return made


def _exposed(process: Process, memory: Any) -> Exposed:
    dtype = "".join(buffers.plain_types(memory.dtype)) if hasattr(memory, "dtype") else ""
    return Exposed(memory, process.rank, dtype)


def _gathered(process: Process, comm: Comm, own: RankSegment) -> dict[int, RankSegment]:
    return exchange(process, comm, own, lambda segments: dict(zip(comm.members, segments)))


def _share(
    process: Process, comm: Comm, key: str, own: RankSegment
) -> tuple[dict[int, RankSegment], MPI.buffer]:
    """The segments of a new shared window, and this rank's memory in it."""
    segments = shared_segments(_gathered(process, comm, own))
    first = comm.members[0]
    if (key, first) not in process.stretches:
        block = allocated(sum(segment.size for segment in segments.values()))
        process.stretches[key, first] = [Exposed(block, first, home=SHARED_HOME)]
    return segments, _bytes_of(segments[process.rank], process.stretches[key, first][0])


def shared_segments(segments: Mapping[int, RankSegment]) -> dict[int, RankSegment]:
    """The same segments, one after the other."""
    sizes = (segment.size for segment in segments.values())
    starts = itertools.accumulate(sizes, initial=SHARED_HOME)
    return {rank: segments[rank]._replace(address=start) for rank, start in zip(segments, starts)}


def _bytes_of(segment: RankSegment, block: Exposed) -> MPI.buffer:
    start = segment.address - block.home if segment.size else 0
    return block.buffer[start : start + segment.size]


def _size(size: int) -> int:
    if integer(size) < 0:
        raise Invalid(MPI.ERR_SIZE, f"its size is {size}.")
    return integer(size)


@stand_in(MPI.Win, "Create")
def _create(
    process: Process,
    cls: type,
    memory: Any,
    disp_unit: int = 1,
    info: object = None,
    comm: MPI.Comm = MPI.COMM_SELF,
) -> MPI.Win:
    memory = None if memory is MPI.BOTTOM else memory
    if memory is not None:
        MPI.buffer.frombuffer(memory)  # mpi4py itself says whether it is writable and contiguous.
    return _make(process, cls, comm, MPI.WIN_FLAVOR_CREATE, memory, disp_unit)


@stand_in(MPI.Win, "Allocate", "Allocate_shared")
def _allocate(
    process: Process,
    cls: type,
    size: int,
    disp_unit: int = 1,
    info: object = None,
    comm: MPI.Comm = MPI.COMM_SELF,
) -> MPI.Win:
    if process.call.endswith("shared"):
        return _make(process, cls, comm, MPI.WIN_FLAVOR_SHARED, _size(size), disp_unit)
    memory = allocated(_size(size))
    return _make(process, cls, comm, MPI.WIN_FLAVOR_ALLOCATE, memory, disp_unit)


@stand_in(MPI.Win, "Create_dynamic")
def _create_dynamic(
    process: Process, cls: type, info: object = None, comm: MPI.Comm = MPI.COMM_SELF
) -> MPI.Win:
    return _make(process, cls, comm, MPI.WIN_FLAVOR_DYNAMIC, None, 1)


def _of_flavor(process: Process, win: MPI.Win, flavor: int, maker: str) -> ModelWindow:
    window = window_of(process, win)
    if window.flavor != flavor:
        raise Invalid(MPI.ERR_RMA_FLAVOR, f"the window was not made by {maker}.")
    return window


@stand_in(MPI.Win, "Attach")
def _attach(process: Process, win: MPI.Win, memory: object) -> None:
    window = _of_flavor(process, win, MPI.WIN_FLAVOR_DYNAMIC, "Create_dynamic")
    window.exposed.append(_exposed(process, memory))
    window.watch(window.exposed[-1])


@stand_in(MPI.Win, "Detach")
def _detach(process: Process, win: MPI.Win, memory: Any) -> None:
    window = _of_flavor(process, win, MPI.WIN_FLAVOR_DYNAMIC, "Create_dynamic")
    address = MPI.buffer(memory).address
    exposed = next((found for found in window.exposed if found.low == address), None)
    if exposed is None:
        raise Invalid(MPI.ERR_RMA_ATTACH, "the memory is not attached.")
    # As a store to all of it, this races with any access that may not be over.
    watched = process.tracer.watched.pop(exposed)
    watched.notify(ByteRuns.between(exposed.low, exposed.high), True, process.site)
    process.check_memory()
    window.exposed.remove(exposed)


@stand_in(MPI.Win, "Shared_query")
def _query(process: Process, win: MPI.Win, rank: int) -> tuple[MPI.buffer, int]:
    window = _of_flavor(process, win, MPI.WIN_FLAVOR_SHARED, "Allocate_shared")
    segments = window.segments
    if rank == MPI.PROC_NULL:
        segment = next((found for found in segments.values() if found.size), segments[process.rank])
    else:
        segment = segments[window.comm.world_rank(rank, "rank")]
    return _bytes_of(segment, window.exposed[0]), segment.unit


@stand_in(MPI.Win, "Free")
def _free(process: Process, win: MPI.Win) -> None:
    window = window_of(process, win)
    if window.made is None:
        process.lack(_FREES_AN_OLDER.format(process.site))
    if unclosed := window.open_epochs():
        text = f"the epoch of the {unclosed[0].call} at {unclosed[0].site} is open.\n{_CLOSE_IT}"
        raise Invalid(MPI.ERR_RMA_SYNC, text)
    synchronise(process, window.context, process.call).wait()
    window.close()
    process.stretches.pop(window.key_for(process.rank), None)
    copy_handle(win, MPI.WIN_NULL)


@stand_in(MPI.Win, "Get_group")
def _group(process: Process, win: MPI.Win) -> MPI.Group:
    return groups.group_of(process, window_of(process, win).context.members)


@stand_in(MPI.Win, "group_size")
def _group_size(process: Process, win: MPI.Win) -> int:
    return len(window_of(process, win).context.members)


@stand_in(MPI.Win, "group_rank")
def _group_rank(process: Process, win: MPI.Win) -> int:
    return window_of(process, win).comm.rank


@stand_in(MPI.Win, "flavor")
def _flavor(process: Process, win: MPI.Win) -> int:
    return window_of(process, win).flavor


@stand_in(MPI.Win, "Get_attr")
def _get_attribute(process: Process, win: MPI.Win, keyval: int) -> object:
    flavor = window_of(process, win).flavor
    return flavor if keyval == MPI.WIN_CREATE_FLAVOR else real.Win.Get_attr(win, keyval)


@stand_in(MPI.Win, "py2f")
def _number(process: Process, win: MPI.Win) -> int:
    """The recorder sorts older windows by this. A program would pass it to Fortran."""
    return int(real.Win.py2f(win)) if process.is_from_mpiad else process.lack()


def _locally(name: str, process: Process, owner: object, *args: object, **kwargs: object) -> object:
    method = getattr(real.Win, name)
    return method(*args, **kwargs) if isinstance(owner, type) else method(owner, *args, **kwargs)


for _name in ("tomemory", "Get_name", "Set_name", "Set_attr", "Delete_attr", "Create_keyval"):
    stand_in(MPI.Win, _name)(functools.partial(_locally, _name))
