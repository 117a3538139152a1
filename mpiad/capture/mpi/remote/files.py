"""The handler of the methods of MPI's files, which logs reads and writes with their offsets."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from mpiad.capture.dispatch import unknown
from mpiad.capture.memory import storage
from mpiad.capture.mpi import opaque, payloads
from mpiad.capture.mpi.messages import ACCESSES, SYNCHRONISES, Sync
from mpiad.capture.mpi.payloads import Selection
from mpiad.capture.mpi.persistent import parameters
from mpiad.capture.mpi.remote import accesses
from mpiad.capture.mpi.remote.accesses import Extent, Read, RemoteAccesses, RemoteMemory, Write
from mpiad.capture.mpi.remote.windows import fetching
from mpiad.capture.session import Call, Session
from mpiad.runtime import communicators, specs
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI

# MPI does not promise that these wait for all ranks, but every reader checks what it has seen.
_MEETINGS = ("Open", "Close", "Sync", "Set_view")


class _OpenFiles:
    """The open files, by their handles."""

    def __init__(self) -> None:
        self.memories: dict[int, RemoteMemory] = {}
        self.members: dict[int, tuple[int, ...]] = {}
        self.older = Counter[tuple[int, ...]]()  # Of those that were opened before the function.
        self.split: dict[int, Callable[[], None]] = {}  # What completes a call that has begun.

    def add(self, file: MPI.File, path: str | None = None) -> None:
        """MPI does not show an open file's path, so an older one is known by its first use."""
        group = file.Get_group()
        self.members[file.handle] = members = communicators.in_the_world(group)
        group.Free()
        self.older[members] += path is None
        name = path or (members, self.older[members])
        everyone = Group.running().members  # Any of them may open it again.
        self.memories[file.handle] = RemoteMemory(name, everyone, everyone[0], is_file=True)


def file_call(session: Session, call: Call) -> object:
    name = call.function.__name__
    files = session.kept(_OpenFiles)
    given = dict(zip(parameters(call.function), call.args[1:])) | call.kwargs
    if name == "Open":
        file = call.run()
        files.add(file, os.path.realpath(os.fsdecode(given["filename"])))
        _meet(session, files.members[file.handle])
        return file
    file = call.args[0] if call.args else None
    is_access = "read" in name.lower() or "write" in name.lower()
    if not isinstance(file, MPI.File) or not file or not (is_access or name in _MEETINGS):
        return call.run()
    if (handle := file.handle) not in files.memories:
        files.add(file)
    if is_access and not name.endswith("_end"):
        return _access(session, call, file, given)
    result = call.run()
    if not is_access:
        _meet(session, files.members[handle])
    elif complete := files.split.pop(handle, None):
        complete()
    else:  # It began before the function did.
        reason = unknown.no_derivative(call.function)
        things = opaque.behind([given["buf"]] if "Read" in name else [])
        opaque.overwrite(session, things, reason, storage.on_any_rank(session))
    if name == "Close":
        del files.memories[handle]
    return result


def _meet(session: Session, members: tuple[int, ...]) -> None:
    now = session.log.time + SYNCHRONISES
    session.log.syncs.append(Sync(("files", members), now, now, members))


def _access(session: Session, call: Call, file: MPI.File, given: dict[str, Any]) -> object:
    name = call.function.__name__.lower()
    spec = given.get("buf")
    things = opaque.behind([spec])
    files, log, now = (
        session.kept(_OpenFiles),
        session.kept(RemoteAccesses),
        session.log.time + ACCESSES,
    )
    memory = files.memories[file.handle]
    paths = storage.files([memory.name])
    elements = payloads.select(session, spec)
    extent = None
    with contextlib.suppress(*payloads.UNPARSED):
        if "shared" in name or "ordered" in name:
            offset = _shared_position(file, files.members[file.handle], spec, "ordered" in name)
        else:
            offset = given["offset"] if "offset" in given else file.Get_position()
        if offset is not None:
            extent = _extent(session, file, int(offset), spec, elements)
    if extent is None or extent.dtype is None:
        elements = None

    complete: Callable[[], None]
    if "write" in name:
        causes = session.causes(things)
        storage.escape(session, "storage", causes)
        if causes and paths:
            storage.save(session, [*paths, *things])
        write = extent and Write(memory, extent, call.site, now)
        if write and causes and elements:
            write.value, write.data = elements.read(session), accesses.real_words(elements)
        elif write and causes:
            write.value = session.shadow.depend(causes)
        result = call.run()
        if write:
            log.add_write(session, write)

        def complete() -> None:
            if write:
                write.end = session.log.time + ACCESSES

    else:
        if extent and elements:
            elements, extent = _before_the_end(session, file, elements, extent)
        nowhere = accesses.of_bytes(0, 0, is_exact=True)
        saved = storage.in_files(session, paths) if paths else storage.on_any_rank(session)
        read = Read(memory, extent or nowhere, call.site, now, causes=saved)
        is_blocking = name.startswith("read") and not name.endswith("_begin")
        awaited = None if is_blocking else elements and elements.awaited(session)
        try:
            result = call.run()
        except BaseException:
            if awaited:
                awaited.close()
            raise
        if extent:
            log.log.append(read)
        reason = unknown.no_derivative(call.function)
        complete = fetching(session, read, elements, awaited, things, reason)

    if name.endswith("_begin"):
        files.split[file.handle] = complete
    elif isinstance(result, MPI.Request):
        session.log.keep(result, lambda *_: complete())
    else:
        complete()
    return result


def _shared_position(
    file: MPI.File, members: tuple[int, ...], spec: object, is_ordered: bool
) -> int | None:
    """Where this rank's part of an access at the shared file pointer will start, in the view.

    None if that depends on timing, or on ranks that are not being recorded.
    """
    if len(members) == 1:
        return file.Get_position_shared()
    group = Group.running()
    if not is_ordered or not group.includes(members):
        return None
    _, etype, filetype, _ = file.Get_view()
    length = None
    with contextlib.suppress(*payloads.UNPARSED):
        (block,) = specs.blocks(spec)
        length = block.length * block.datatype.size // etype.size
    ranks = file.Get_group()
    comm = group.comm.Create_group(ranks)
    try:
        # The pointer is at rest between these two calls: all ranks have come, and none has begun.
        lengths = comm.allgather(length)[: comm.rank]
        try:
            start = file.Get_position_shared()
        finally:
            comm.Barrier()
    finally:
        for handle in (comm, ranks, etype, filetype):
            handle.free()
    return None if None in lengths else start + sum(lengths)


def _before_the_end(
    session: Session, file: MPI.File, elements: Selection, extent: Extent
) -> tuple[Selection | None, Extent]:
    """Drop what lies past the end of the file, for which a read leaves its buffer alone."""
    assert extent.offsets is not None and extent.dtype is not None
    count = int(np.searchsorted(extent.offsets, file.Get_size() - extent.start))
    if count == extent.offsets.size:
        return elements, extent
    nbytes = count * extent.dtype.itemsize
    if isinstance(elements, payloads.Elements):  # From here on only the floats count.
        elements = elements._replace(ends=None)
    if not count or elements.first(nbytes).real().nbytes != nbytes:
        return None, accesses.of_bytes(extent.start, extent.start + int(extent.runs[-1]), False)
    shorter = session.kept(RemoteAccesses).of_words(
        extent.start, extent.offsets[:count], extent.dtype
    )
    return elements.first(nbytes), shorter


def _extent(
    session: Session, file: MPI.File, offset: int, spec: object, elements: Selection | None
) -> Extent | None:
    """The bytes of the file that a buffer goes to, from an offset in the file's view."""
    (block,) = specs.blocks(spec)
    nbytes = block.length * block.datatype.size
    start, etype, filetype, representation = file.Get_view()
    try:
        if not nbytes or not filetype.size or representation != "native":
            return None
        if accesses.is_dense(filetype):
            tiles, skipped = nbytes // filetype.size, 0
            start += offset * etype.size
        else:
            first_tile, skipped = divmod(offset * etype.size, filetype.size)
            tiles = -(-(skipped + nbytes) // filetype.size)
            start += first_tile * filetype.extent
        if elements is not None:
            word = accesses.word_type(elements.flat.dtype)
            offsets = accesses.word_offsets(elements, filetype, nbytes, skipped)
            if offsets is not None:
                return session.kept(RemoteAccesses).of_words(start, offsets, word)
        if accesses.is_dense(filetype):
            return accesses.of_bytes(start, start + nbytes, is_exact=True)
        low, high = accesses.byte_range(filetype, tiles)
        return accesses.of_bytes(start + low, start + high, high - low == nbytes)
    finally:
        etype.free()
        filetype.free()
