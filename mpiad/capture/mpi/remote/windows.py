"""The handlers of a window's methods, and what a recording knows of each window.

Another rank can reach into a window that this one never mentions, so every window of the process
is watched from the start of the recording.
"""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import TRACKED_DTYPES, Buffer, LentBuffer, origin, words
from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi import opaque, payloads
from mpiad.capture.mpi.messages import ACCESSES, SYNCHRONISES, TIMES_A_CALL, Sync
from mpiad.capture.mpi.persistent import parameters
from mpiad.capture.mpi.remote import accesses
from mpiad.capture.mpi.remote.accesses import (
    STORE,
    Extent,
    Read,
    RemoteAccesses,
    RemoteMemory,
    Write,
)
from mpiad.capture.mpi.remote.replicas import Area, Replica, at_address
from mpiad.capture.mpi.remote.sources import COMBINING
from mpiad.capture.session import Call, Handler, Session
from mpiad.capture.solvers.nodes import calls_of
from mpiad.runtime import backend, communicators, specs
from mpiad.runtime.mpi import MPI
from mpiad.trace.addresses import address, bounds
from mpiad.trace.tape import Marker, Value

_NO_ARRAY = (
    "A window is made over active data in a buffer that is no NumPy array.\n"
    "Pass the array that holds the data."
)
_NOT_SHARED = (
    "{} is called on a window that Allocate_shared has not made, and active data is in a window.\n"
    "Make it with Allocate_shared, or use Put and Get."
)
_OVERWRITTEN = "mpiad cannot tell which elements a one-sided call overwrites."
_CONSTRUCTORS = ("Create", "Allocate", "Allocate_shared", "Create_dynamic")
_OPERATORS = {getattr(MPI, name).handle: name for name in (*COMBINING, "REPLACE", "NO_OP")}
_BEFORE_THE_FUNCTION = -1  # As a time.


@dataclass(eq=False)
class _Transfer:
    """A one-sided call that has not completed at its target."""

    target: int
    write: Write | None
    fetch: Callable[[], None] | None  # Records what it has brought, unless that has been done.

    def complete_here(self) -> None:
        fetch, self.fetch = self.fetch, None
        if fetch:
            fetch()


@dataclass(eq=False)
class _RecordedWindow:
    name: Hashable
    members: tuple[int, ...]
    rank: int
    # If it is shared: for each rank, the offset of its part and its unit of displacement.
    parts: list[tuple[int, int]] | None = None
    areas: list[Area] = field(default_factory=list)
    transfers: list[_Transfer] = field(default_factory=list)
    origins: tuple[int, ...] = ()  # Of the last Post.
    targets: tuple[int, ...] = ()  # Of the last Start.
    locks: dict[int, Sync] = field(default_factory=dict)  # By the target.
    reached: set[int] = field(default_factory=set)  # The targets of calls since their last Lock.

    def memory(self, rank: int) -> RemoteMemory:
        return RemoteMemory(self.name, self.members, self.members[0 if self.parts else rank])


class _Windows:
    """The windows that have not been freed, by their handles."""

    def __init__(self) -> None:
        self.by_handle: dict[int, _RecordedWindow] = {}
        self.counts = Counter[Hashable]()
        self.areas: list[Area] = []
        self.lenders: list[object] = []  # Of memory that has outlived its window.
        self.is_mapping = False
        self.length = 0  # Of the tape, when the replicas were last opened.

    def replicas(self) -> list[Replica]:
        return [area.replica for area in self.areas if area.replica]


class _Mapping:
    """Tells the shadow about windows' memory, which arrays may reach through any lender."""

    def __init__(self, session: Session) -> None:
        self._session, self._windows = session, session.kept(_Windows)

    def buffer(self, array: ndarray) -> Buffer | None:
        """The buffer of the area that the array lies in. The first array of floats makes it."""
        start, end = bounds(array)
        area = next((x for x in self._windows.areas if x.overlaps(start, end)), None)
        if area is None or self._windows.is_mapping:
            return None
        if area.replica and array is area.replica.array:
            return area.replica.buffer
        floats = words(array)
        if floats.dtype in TRACKED_DTYPES:
            first, last = bounds(origin(array)[0] if origin(array)[0].itemsize > 1 else array)
            area.floats = min(area.floats[0], first), max(area.floats[1], last)
            if area.replica is None:
                self._map(area, floats)
            assert area.replica
            lender = origin(array)[1]
            area.lenders[id(lender)] = lender
            return area.replica.buffer
        # Integers beside the floats, such as a counter, are known by their own addresses.
        if array.itemsize == 1 or (start < area.floats[1] and area.floats[0] < end):
            start, end = area.start, area.end
        if (start, end) not in area.raw:
            owner = at_address(start, (end - start,), np.dtype(np.uint8))
            area.raw[start, end] = raw = LentBuffer(owner).cover(owner)
            raw.owner, raw.value = owner, self._cause(area, start, end)
        return area.raw[start, end]

    def _cause(self, area: Area, start: int, end: int) -> Value:
        first, last = (area.offset + x - area.start for x in (start, end))
        return self._session.kept(RemoteAccesses).cause(self._session, area.memory, first, last)

    def _map(self, area: Area, array: ndarray) -> None:
        size = array.itemsize
        start = area.start + (address(array) - area.start) % size
        whole = at_address(start, ((area.end - start) // size,), array.dtype)
        owner = words(origin(array)[0])
        if owner.dtype == whole.dtype and bounds(owner) == bounds(whole):
            # In the program's shape, so that its slices are boxes.
            whole = at_address(start, owner.shape, whole.dtype)
        self._windows.is_mapping = True
        try:
            buffer = self._session.shadow.held(whole)
        finally:
            self._windows.is_mapping = False
        assert buffer
        area.replica = Replica(self._session, area, whole, buffer)
        area.replica.open()

    def cause(self, start: int, end: int) -> Value | None:
        """What bare addresses in a window may hold."""
        area = next((x for x in self._windows.areas if x.overlaps(start, end)), None)
        return self._cause(area, area.start, area.end) if area else None


def begin(session: Session, found: Sequence[MPI.Win]) -> None:
    """Watch the windows that are older than the recording.

    MPI gives a window no name that its ranks share, but they have made theirs in the same order.
    Where ranks share a process, some of those found are other ranks', and each waits for its use.
    """
    if not backend.current.may_share_process:
        for handle in sorted(filter(None, found), key=MPI.Win.py2f):
            with contextlib.suppress(MPI.Exception):  # It has been freed through a copy.
                _window(session, handle)


def finish(session: Session) -> None:
    """Log what is still open when the function returns, and stop watching."""
    windows = session.kept(_Windows)
    for window in windows.by_handle.values():
        for transfer in window.transfers:
            transfer.complete_here()
    for replica in reversed(windows.replicas()):
        replica.publish()
        replica.close()
        replica.detach()
    windows.by_handle.clear()
    windows.areas.clear()
    session.shadow.windows = None


def watching(handler: Handler, session: Session, call: Call) -> object:
    """Run the handler of an MPI call, at which the windows may be read and written by others."""
    if threading.get_ident() != session.thread:
        return handler(session, call)
    windows, tape = session.kept(_Windows), session.tape
    for replica in windows.replicas():
        replica.publish()
    tape.site = call.site
    try:
        return handler(session, call)
    finally:
        session.log.time += TIMES_A_CALL
        replicas = windows.replicas()
        since = tape.entries[windows.length : tape.position()]
        is_idle = all(replica.is_idle() for replica in replicas)
        if is_idle and all(type(entry) is Marker for entry in since):
            for replica in replicas:  # A loop that polls should not fill the tape.
                replica.postpone()
        else:
            for replica in reversed(replicas):
                replica.close()
            for replica in replicas:
                replica.open()
            windows.length = tape.position()


def _window(
    session: Session, handle: MPI.Win, given: Sequence[object] | None = None
) -> _RecordedWindow:
    """The recording's entry for a window. `given` has the arguments of a call that has made it."""
    windows = session.kept(_Windows)
    if handle.handle in windows.by_handle and given is None:
        return windows.by_handle[handle.handle]
    handle = MPI.Win(handle) if type(handle) is not MPI.Win else handle
    members = _members(handle.Get_group())
    kin = members, given is None
    windows.counts[kin] += 1
    window = _RecordedWindow(
        (*kin, windows.counts[kin]), members, members.index(MPI.COMM_WORLD.rank)
    )
    windows.by_handle[handle.handle] = window
    session.shadow.windows = session.shadow.windows or _Mapping(session)

    flavor = handle.flavor
    arrays = _arrays([handle, *(given or ())])
    if flavor == MPI.WIN_FLAVOR_SHARED:
        _add_shared(session, window, handle)
    elif flavor == MPI.WIN_FLAVOR_DYNAMIC:
        for array in arrays:
            _add_area(session, window, *bounds(array), address(array), [array], is_new=False)
    else:
        start, nbytes, unit = handle.attrs
        session.kept(RemoteAccesses).units[window.memory(window.rank)] = unit
        _add_area(session, window, start, start + nbytes, 0, arrays, is_new=given is not None)
    return window


def _members(group: MPI.Group, is_own: bool = True) -> tuple[int, ...]:
    members = communicators.in_the_world(group)
    if is_own:
        group.Free()
    return members


def _arrays(things: Sequence[object]) -> list[ndarray]:
    found = reachable(things, through_functions=False)
    behind = (x.obj if isinstance(x, MPI.buffer | memoryview) else x for x in found)
    return list({id(x): x for x in behind if isinstance(x, ndarray) and x.size}.values())


def _add_shared(session: Session, window: _RecordedWindow, handle: MPI.Win) -> None:
    """Add an area for each run of ranks whose parts follow each other, as they usually all do."""
    parts = [handle.Shared_query(rank) for rank in range(len(window.members))]
    offsets = [0, *itertools.accumulate(len(memory) for memory, _ in parts)]
    window.parts = [(offset, unit) for offset, (_, unit) in zip(offsets, parts)]
    runs: list[list[int]] = []
    for offset, (memory, _) in zip(offsets, parts):
        if runs and runs[-1][1] == memory.address:
            runs[-1][1] += len(memory)
        elif len(memory):
            runs.append([memory.address, memory.address + len(memory), offset])
    for start, end, offset in runs:
        _add_area(session, window, start, end, offset, [], is_new=False)


def _add_area(
    session: Session,
    window: _RecordedWindow,
    start: int,
    end: int,
    offset: int,
    arrays: Sequence[ndarray],
    is_new: bool,
) -> None:
    """Watch some addresses. If they are in one of the arrays, its buffer is their replica."""
    if start == end:
        return
    shadow = session.shadow
    area = Area(window.memory(window.rank), start, end - start, offset)
    array = next((x for x in arrays if area.overlaps(*bounds(x))), None)
    owner, lender = (None, None) if array is None else origin(array)
    if owner is not None and words(owner).dtype in TRACKED_DTYPES:
        if buffer := shadow.held(owner):
            area.replica = replica = Replica(session, area, owner, buffer)
            area.floats = bounds(owner)
            if is_new or buffer.value.data is None:
                replica.store_all()
                replica.publish(None if is_new else _BEFORE_THE_FUNCTION)
            replica.open()
    elif owner is not None and lender is None:
        _bar_floats(session, area)
    if not area.replica and is_new and (cause := shadow.at(start, end - start)):
        session.tape.refuse(cause, _NO_ARRAY)
    window.areas.append(area)
    session.kept(_Windows).areas.append(area)


def _bar_floats(session: Session, area: Area) -> None:
    """Refuse active data in an area, since the program could read it there unseen."""
    exact = session.kept(RemoteAccesses).exact.setdefault(area.memory, [])
    exact.append((area.offset, area.offset + area.end - area.start))


def _remove(session: Session, window: _RecordedWindow, areas: list[Area], stays: bool) -> None:
    """Stop watching areas. If their memory `stays`, it gets all that others have written."""
    for area in areas:
        window.areas.remove(area)
        session.kept(_Windows).areas.remove(area)
        if not (replica := area.replica):
            if stays:
                _bar_floats(session, area)
            continue
        replica.close()
        if stays:
            session.log.time += TIMES_A_CALL
            replica.open()
            replica.load_all()
            replica.close()
            for lender in area.lenders.values():
                session.shadow.add_lent(lender, replica.buffer)
            session.kept(_Windows).lenders += area.lenders.values()
        else:
            session.shadow.forget_lent(replica.array)
        replica.detach()


def window_call(session: Session, call: Call) -> object:
    """The handler of every method of a window."""
    name = call.function.__name__
    if threading.get_ident() != session.thread:
        return call.run()  # Active data has been refused, and readers will find the change.
    if name in _CONSTRUCTORS:
        return _create(session, call)
    handle = call.args[0] if call.args else None
    if not isinstance(handle, MPI.Win) or not handle:
        return call.run()
    window = _window(session, handle)
    given = dict(zip(parameters(call.function), call.args[1:])) | call.kwargs
    if "target_rank" in given:
        return _transfer(session, call, window, given)
    if name == "Shared_query" and not window.parts:
        session.refuse(call, session.log.exposed.outputs, _NOT_SHARED)
    if name in ("Free", "free"):
        _free(session, call, window, handle)
        return None
    if name == "Unlock":
        _note_lock_order(window, handle, given.get("rank"))
    result = call.run()
    _synchronise(session, window, name, given, result)
    return result


def _create(session: Session, call: Call) -> object:
    handle = call.run()
    window = _window(session, handle, call.things[1:])
    _meet(session, window)
    return handle


def _free(session: Session, call: Call, window: _RecordedWindow, handle: MPI.Win) -> None:
    key = handle.handle
    stays = handle.flavor in (MPI.WIN_FLAVOR_CREATE, MPI.WIN_FLAVOR_DYNAMIC)
    call.run()
    del session.kept(_Windows).by_handle[key]
    _meet(session, window)
    _remove(session, window, list(window.areas), stays)


def _meet(session: Session, window: _RecordedWindow) -> None:
    """Note that no rank has left the call before all had entered it."""
    now = session.log.time + SYNCHRONISES
    session.log.syncs.append(Sync(window.name, now, now, window.members))


def _note_lock_order(window: _RecordedWindow, handle: MPI.Win, target: Any) -> None:
    """Note a moment at which a lock is surely held. MPI may put off taking it until a flush."""
    lock = window.locks.get(target)
    # Where the program may load and store the target's memory, it has had the lock from the start.
    if lock and (target in window.reached or target == window.rank or window.parts):
        MPI.Win.Flush(handle, target)
        lock.held_at = time.time()


def _synchronise(
    session: Session, window: _RecordedWindow, name: str, given: dict[str, Any], result: object
) -> None:
    """Log what a call that has returned has completed, and whom it has waited for."""
    syncs, now = session.log.syncs, session.log.time + SYNCHRONISES
    me = window.members[window.rank]
    if name.startswith(("Fence", "Complete", "Unlock", "Flush")):
        _complete(session, window, given.get("rank"), at_targets="local" not in name)
    if name == "Fence":
        _meet(session, window)
    elif name == "Post":
        window.origins = _members(given["group"], is_own=False)
        syncs += [Sync((window.name, "post", me, x), released=now) for x in window.origins]
    elif name == "Start":
        window.targets = _members(given["group"], is_own=False)
        syncs += [Sync((window.name, "post", x, me), None, now, (x,)) for x in window.targets]
    elif name == "Complete":
        syncs += [Sync((window.name, "complete", me, x), released=now) for x in window.targets]
    elif name in ("Wait", "Test") and result:
        syncs += [Sync((window.name, "complete", x, me), None, now, (x,)) for x in window.origins]
    elif name == "Lock" and not given.get("assertion", 0) & MPI.MODE_NOCHECK:
        target = given["rank"]
        window.locks[target] = lock = Sync((window.name, "lock", target), acquired=now)
        lock.is_exclusive = given.get("lock_type", MPI.LOCK_EXCLUSIVE) == MPI.LOCK_EXCLUSIVE
        window.reached.discard(target)
    elif name == "Unlock" and given["rank"] in window.locks:
        lock = window.locks.pop(given["rank"])
        lock.released = now
        syncs += [lock] if lock.held_at else []
    elif name in ("Attach", "Detach"):
        memory = MPI.buffer(given["memory"])
        start, end = memory.address, memory.address + memory.nbytes
        if name == "Attach":
            _add_area(session, window, start, end, start, _arrays([memory]), is_new=True)
        else:
            _remove(session, window, [x for x in window.areas if x.start == start], stays=True)


def _complete(
    session: Session, window: _RecordedWindow, target: int | None, at_targets: bool
) -> None:
    """Complete the open calls to one target or to all, at least on this rank."""
    now = session.log.time + ACCESSES
    ending = [x for x in window.transfers if target in (None, x.target)]
    for transfer in ending:
        transfer.complete_here()
        if transfer.write and at_targets:
            transfer.write.end = now
    if at_targets:
        window.transfers = [x for x in window.transfers if target not in (None, x.target)]
    # What a Get has brought into a window is there for whoever this call lets in.
    for replica in session.kept(_Windows).replicas():
        replica.publish(now)


def _transfer(
    session: Session, call: Call, window: _RecordedWindow, given: dict[str, Any]
) -> object:
    """The handler of the calls that move data."""
    name, target = call.function.__name__.lower(), given["target_rank"]
    if target not in range(len(window.members)):  # It is PROC_NULL, or mpi4py says what is wrong.
        return call.run()
    is_atomic = not name.endswith(("put", "get"))
    op = _OPERATORS.get(getattr(given.get("op", MPI.SUM), "handle", None), "another")
    op = "another" if "compare" in given else op if is_atomic else STORE
    sent = None if name.endswith("get") or op == "NO_OP" else given.get("origin")
    filled = given.get("origin") if name.endswith("get") else given.get("result")
    try:
        located = _target(window, given, filled if given["origin"] is None else given["origin"])
    except payloads.UNPARSED:
        session.refuse(call, () if filled is None else session.log.exposed.outputs, opaque.BUFFER)
        return opaque.run(session, call, opaque.behind([sent, filled]), opaque.BUFFER)
    if not located.count or not located.datatype.size:
        return call.run()
    log, now = session.kept(RemoteAccesses), session.log.time + ACCESSES
    memory = window.memory(target)

    write = read = fetch = None
    if sent is not None:
        elements, extent = located.of(session, sent)
        write = Write(memory, extent, call.site, now, is_atomic=is_atomic, op=op)
        if elements:
            write.value, write.data = elements.read(session), accesses.real_words(elements)
        else:
            session.refuse(call, session.causes(opaque.behind([sent])), opaque.BUFFER)
    awaited = None
    if filled is not None:
        elements, extent = located.of(session, filled)
        read = Read(memory, extent, call.site, now, is_atomic=is_atomic)
        awaited = elements and elements.awaited(session)
        fetch = fetching(session, read, elements, awaited, opaque.behind([filled]), _OVERWRITTEN)
    try:
        request = call.run()
    except BaseException:
        if awaited:
            awaited.close()
        raise
    if read:
        log.log.append(read)
    if write:
        log.add_write(session, write)
    window.transfers.append(transfer := _Transfer(target, write, fetch))
    window.reached.add(target)
    return request and session.log.keep(request, lambda *_: transfer.complete_here())


def fetching(
    session: Session,
    read: Read,
    elements: payloads.Selection | None,
    awaited: payloads.Awaited | None,
    things: Sequence[object],
    reason: str,
) -> Callable[[], None]:
    """What records that a read has filled its elements, or else somewhere in the things."""

    def fetch() -> None:
        read.end = session.log.time + ACCESSES
        read.is_in_residual = calls_of(session).depth > 0
        if awaited:
            awaited.close()
        if elements is None:
            opaque.overwrite(session, things, reason, read.causes)
            return
        read.seen = accesses.real_words(elements)
        type = (read.seen.nbytes // elements.flat.itemsize,), elements.flat.dtype
        session.tape.site = read.site
        value = session.kept(RemoteAccesses).result(session, read, type)
        elements.write(session, value)
        if awaited:
            awaited.arrived(value)

    return fetch


@dataclass
class _Target:
    """The part of a target's window that a call names."""

    start: int
    displacement: int
    count: int
    datatype: MPI.Datatype

    def of(self, session: Session, spec: object) -> tuple[payloads.Selection | None, Extent]:
        """The elements of a buffer of the call, if they can be followed, and their extent."""
        nbytes = self.count * self.datatype.size
        elements = payloads.select(session, spec)
        offsets = elements and accesses.word_offsets(elements, self.datatype, nbytes)
        if elements is not None and offsets is not None:
            word = accesses.word_type(elements.flat.dtype)
            extent = session.kept(RemoteAccesses).of_words(self.start, offsets, word)
            return elements.first(nbytes), extent._replace(displacement=self.displacement)
        low, high = accesses.byte_range(self.datatype, self.count)
        extent = accesses.of_bytes(self.start + low, self.start + high, high - low == nbytes)
        return None, extent._replace(displacement=self.displacement)


def _target(window: _RecordedWindow, given: dict[str, Any], spec: object) -> _Target:
    """Parse mpi4py's target, whose count and datatype are by default those of the buffer."""
    (block,) = specs.blocks(spec)
    target = given.get("target", given.get("target_disp"))
    named: list[Any] = list(target) if isinstance(target, list | tuple) else [target or 0]
    defaults: list[Any] = [0, 1 if "target_disp" in given else block.length, block.datatype]
    displacement, count, datatype = named + defaults[len(named) :]
    if window.parts is None:
        return _Target(0, int(displacement), int(count), datatype)
    offset, unit = window.parts[given["target_rank"]]
    return _Target(offset + int(displacement) * unit, 0, int(count), datatype)
