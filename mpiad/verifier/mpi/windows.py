"""Windows: making and freeing them, and a rank's own loads and stores in their memory.

Simulated ranks share one address space, so an origin reaches its target's memory directly. The
model gets each access with its addresses, and finds the races afterwards. A rank's own stores show
as differences from a copy of the memory, and its loads through its `Tracer`.

The program's `Win` is a real window of this process alone, over the rank's memory. That gives it a
handle, its attributes and its buffer.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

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
from mpiad.verifier.mpi.tracing import WatchedMemory
from mpiad.verifier.mpi.transfers import ModelTransfer

_MOST_UNMERGED = 256  # Of one line's loads or stores.
_NEVER_CLOSED = "An epoch on a window is never closed, so its data may not have travelled."
_CLOSE_IT = "End it with Fence, Unlock, Complete or Wait, whichever belongs to its start."


class Exposed:
    """A stretch of a window's memory, with a copy of it as the model last knew it."""

    def __init__(self, memory: Any) -> None:
        buffer = MPI.buffer(memory)
        self.bytes = np.asarray(buffer, np.uint8)
        self.low = buffer.address
        self.high = self.low + len(buffer)
        self.dtype = "".join(buffers.plain_types(memory.dtype)) if hasattr(memory, "dtype") else ""
        self._known = self.bytes.copy()

    def accept(self, runs: ByteRuns) -> None:
        """Note that the model knows of the stores to these bytes."""
        for start, end in zip(*runs.within(self.low, self.high).shifted(-self.low)):
            self._known[start:end] = self.bytes[start:end]

    def take_changes(self) -> ByteRuns | None:
        differs = self.bytes != self._known
        if not differs.any():
            return None
        self._known[:] = self.bytes
        return ByteRuns.marked(differs, self.low)


class RankSegment(NamedTuple):
    """One rank's part of a window."""

    address: int
    size: int
    unit: int
    exposed: list[Exposed]  # All of a shared window, or what is attached to a dynamic one.


@dataclass
class CommonWindow:
    """What all ranks of a window have in common."""

    segments: dict[int, RankSegment]  # By rank in the world.
    # By origin and target, the writes that are over once the target's Wait returns.
    arriving: dict[tuple[int, int], list[WindowAccess]] = field(default_factory=dict)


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
        self, process: Process, comm: Comm, common: CommonWindow, flavor: int, win: MPI.Win
    ) -> None:
        self.process = process
        self.comm = comm  # The window's own.
        self.context = comm.context
        self.common = common
        self.flavor = flavor
        self.segment = common.segments[process.rank]
        self.calls: list[OneSidedCall] = []
        self.is_fenced = False  # Whether a Fence may have opened an epoch.
        self.locks: dict[int, Operation] = {}  # By target, which is ANY after Lock_all.
        self.started: list[ModelTransfer] | None = None  # A Start's signals, one from each target.
        self.posted: list[ModelTransfer] | None = None  # Those that a Post awaits from its origins.
        self._win = win
        self._touched: dict[tuple[Site, bool], list[ByteRuns]] = {}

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
        for (site, is_store), parts in touched.items():
            runs = ByteRuns.union(parts)
            self._post_own("a store" if is_store else "a load", runs, is_store, site)
            for exposed in self.segment.exposed if is_store else ():
                exposed.accept(runs)
        for exposed in self.segment.exposed:
            if changes := exposed.take_changes():
                self._post_own("a store before this call", changes, True, self.process.site)

    def end(self) -> None:
        self.check()
        if unclosed := self.open_epochs():
            mentions = list(map(Mention.of, unclosed))
            self.process.faults.append(Fault("leaked-request", _NEVER_CLOSED, mentions, _CLOSE_IT))
        for call in self.calls:
            if call.origin:
                call.origin.release()

    def close(self) -> None:
        for exposed in self.segment.exposed:
            self.process.tracer.watched.pop(exposed, None)
        del self.process.windows[self._win.handle]
        self.process.fatal.discard(self._win.handle)
        self.process.monitors.remove(self)
        real.Win.Free(self._win)

    def _touch(self, exposed: Exposed, runs: ByteRuns, is_store: bool, site: Site) -> None:
        runs = runs.within(exposed.low, exposed.high)
        if len(runs.starts):
            parts = self._touched.setdefault((site, is_store), [])
            parts.append(runs)
            if len(parts) > _MOST_UNMERGED:
                parts[:] = [ByteRuns.union(parts)]

    def _post_own(self, name: str, runs: ByteRuns, is_store: bool, site: Site) -> None:
        lock = self.lock_on(self.process.rank)
        if self.flavor == MPI.WIN_FLAVOR_SHARED:  # Any rank's lock may guard any of its memory.
            lock = next(iter(self.locks.values()), None)
        access = WindowAccess(runs, not is_store, is_store, lock)
        access.completion = self.process.post_local(
            self.context, call=name, site=site, access=access
        )


def window_of(process: Process, win: MPI.Win) -> ModelWindow:
    if found := process.windows.get(win.handle):
        return found
    if win and process.is_live:
        process.lack()
    raise Invalid(MPI.ERR_WIN, "the window is null.\nFree a window after its last use.")


def _make(
    process: Process, cls: type, comm: MPI.Comm, flavor: int, memory: Any, unit: int
) -> MPI.Win:
    """Make a window. For a shared one, `memory` is the size of this rank's part."""
    if process.is_live:
        process.lack(f"{process.site}: only `mpiad verify SCRIPT` has a model of windows.")
    if integer(unit) < 1:
        raise Invalid(MPI.ERR_DISP, f"disp_unit is {unit}.\nPass the size of an element.")
    parent = lookup(process, comm)
    process.note_made("windows", len(process.windows))
    item = (memory, integer(unit))
    common, memories = exchange(process, parent, item, functools.partial(_common, parent, flavor))
    try:
        win = real.Win.Create(memories[parent.rank], unit, MPI.INFO_NULL, MPI.COMM_SELF)
    except MPI.Exception as error:
        process.lack(f"{process.site}: the real MPI has no window for this rank: {error}")
    context = parent.context._replace(
        key=f"{parent.context.key}/{process.count(parent.context.key)} window",
        name=f"the window made at {process.site}",
    )
    window = ModelWindow(process, Comm(context, parent.rank), common, flavor, win)
    process.windows[win.handle] = window
    process.monitors.append(window)
    for exposed in window.segment.exposed:
        window.watch(exposed)
    return MPI.Win.__new__(cls, win)


def _common(
    comm: Comm, flavor: int, items: Sequence[tuple[Any, int]]
) -> tuple[CommonWindow, list[Any]]:
    """The window and each rank's memory, from what the ranks have passed."""
    memories = [memory for memory, _ in items]
    if flavor == MPI.WIN_FLAVOR_SHARED:
        edges = list(itertools.accumulate(memories, initial=0))
        block = np.zeros(edges[-1], np.uint8)
        memories = [block[start:end] for start, end in itertools.pairwise(edges)]
        exposures = [[Exposed(block)]] * len(items)
    else:
        exposures = [[] if memory is None else [Exposed(memory)] for memory in memories]
    segments = {}
    for rank, memory, exposed, (_, unit) in zip(comm.members, memories, exposures, items):
        buffer = MPI.buffer() if memory is None else MPI.buffer(memory)
        segments[rank] = RankSegment(buffer.address, len(buffer), unit, exposed)
    return CommonWindow(segments), memories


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
    memory = np.zeros(_size(size), np.uint8)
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
    window.segment.exposed.append(Exposed(memory))
    window.watch(window.segment.exposed[-1])


@stand_in(MPI.Win, "Detach")
def _detach(process: Process, win: MPI.Win, memory: Any) -> None:
    window = _of_flavor(process, win, MPI.WIN_FLAVOR_DYNAMIC, "Create_dynamic")
    address = MPI.buffer(memory).address
    exposed = next((found for found in window.segment.exposed if found.low == address), None)
    if exposed is None:
        raise Invalid(MPI.ERR_RMA_ATTACH, "the memory is not attached.")
    # As a store to all of it, this races with any access that may not be over.
    watched = process.tracer.watched.pop(exposed)
    watched.notify(ByteRuns.between(exposed.low, exposed.high), True, process.site)
    process.check_memory()
    window.segment.exposed.remove(exposed)


@stand_in(MPI.Win, "Shared_query")
def _query(process: Process, win: MPI.Win, rank: int) -> tuple[MPI.buffer, int]:
    window = _of_flavor(process, win, MPI.WIN_FLAVOR_SHARED, "Allocate_shared")
    segments = window.common.segments
    if rank == MPI.PROC_NULL:
        segment = next((found for found in segments.values() if found.size), window.segment)
    else:
        segment = segments[window.comm.world_rank(rank, "rank")]
    (block,) = segment.exposed
    start = segment.address - block.low if segment.size else 0
    return MPI.buffer(block.bytes[start : start + segment.size]), segment.unit


@stand_in(MPI.Win, "Free")
def _free(process: Process, win: MPI.Win) -> None:
    window = window_of(process, win)
    if unclosed := window.open_epochs():
        text = f"the epoch of the {unclosed[0].call} at {unclosed[0].site} is open.\n{_CLOSE_IT}"
        raise Invalid(MPI.ERR_RMA_SYNC, text)
    synchronise(process, window.context, process.call).wait()
    window.close()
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


def _locally(name: str, process: Process, owner: object, *args: object, **kwargs: object) -> object:
    method = getattr(real.Win, name)
    return method(*args, **kwargs) if isinstance(owner, type) else method(owner, *args, **kwargs)


for _name in ("tomemory", "Get_name", "Set_name", "Set_attr", "Delete_attr", "Create_keyval"):
    stand_in(MPI.Win, _name)(functools.partial(_locally, _name))
