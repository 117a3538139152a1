"""MPI-IO.

Each rank really opens the file, alone, and the model sees the calls that are collective.
"""

import functools
import os

from mpiad.mpi_model import CommContext
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import groups, requests
from mpiad.verifier.mpi.communicators import exchange, lookup, synchronise
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import real, stand_in
from mpiad.verifier.mpi.transfers import ModelTransfer

_ACCESSES = [f"{verb}{at}" for verb in ("Read", "Write") for at in ("", "_at")]
_COLLECTIVE = ("Close", "Set_size", "Preallocate", "Set_view", "Set_info", "Set_atomicity", "Sync")
_LOCAL = (
    *("Seek", "Get_position", "Get_byte_offset", "Get_size", "Get_amode"),
    *("Get_view", "Get_type_extent", "Get_atomicity"),
)
_OTHER_FILES = "the ranks name different files.\nOpen a file of one rank's on MPI.COMM_SELF."
_OLDER = "The verifier has no model of a file that was opened earlier."


def _context(process: Process, file: MPI.File) -> CommContext:
    if not file:
        raise Invalid(MPI.ERR_FILE, "the file is closed.")
    return process.files.get(file.handle) or process.lack(_OLDER)


@stand_in(MPI.File, "Open")
def _open(
    process: Process,
    cls: type,
    comm: MPI.Comm,
    filename: str | bytes | os.PathLike[str],
    amode: int = MPI.MODE_RDONLY,
    info: MPI.Info = MPI.INFO_NULL,
) -> object:
    found = lookup(process, comm)
    context = found.context
    mine = amode, os.path.realpath(os.fsdecode(filename)), os.path.exists(filename)
    modes, paths, exists = exchange(process, found, mine, lambda items: list(zip(*items)))
    if len(set(modes)) > 1:
        raise Invalid(MPI.ERR_NOT_SAME, "the ranks pass different modes.\nPass the same on all.")
    if len(set(paths)) > 1:
        raise Invalid(MPI.ERR_NOT_SAME, _OTHER_FILES)
    if amode & MPI.MODE_EXCL and exists[0]:
        raise Invalid(MPI.ERR_FILE_EXISTS, "the file exists, and the mode has MODE_EXCL.")
    if found.rank:
        amode &= ~MPI.MODE_DELETE_ON_CLOSE
    file = real.File.Open(MPI.COMM_SELF, filename, amode & ~MPI.MODE_EXCL, info)
    # So that none deletes it before all have opened it.
    synchronise(process, context, process.call).wait()
    process.files[file.handle] = context._replace(
        key=f"{context.key}/file {process.count(context.key + 'file')}", name="a file"
    )
    return file


@stand_in(MPI.File, "Delete")
def _delete(process: Process, cls: type, *args: object, **kwargs: object) -> None:
    real.File.Delete(*args, **kwargs)


@stand_in(MPI.File, "Get_group")
def _group(process: Process, file: MPI.File) -> MPI.Group:
    return groups.group_of(process, _context(process, file).members)


def _call(
    name: str,
    is_collective: bool,
    process: Process,
    file: MPI.File,
    *args: object,
    **kwargs: object,
) -> object:
    context = _context(process, file)
    if is_collective and name.startswith("Read"):
        synchronise(process, context, process.call).wait()
    result = getattr(real.File, name)(file, *args, **kwargs)
    if is_collective and not name.startswith("Read"):
        synchronise(process, context, process.call).wait()
    return result


def _start(
    name: str, process: Process, file: MPI.File, *args: object, **kwargs: object
) -> MPI.Request:
    _call(name, False, process, file, *args, **kwargs)
    operation = process.operation("local", _context(process, file))
    return requests.started(process, ModelTransfer(process, operation))


for _name in (*_ACCESSES, *_LOCAL):
    stand_in(MPI.File, _name)(functools.partial(_call, _name, False))
for _name in (*_COLLECTIVE, *(f"{access}_all" for access in _ACCESSES)):
    stand_in(MPI.File, _name)(functools.partial(_call, _name, True))
for _name in _ACCESSES:
    stand_in(MPI.File, f"I{_name.lower()}")(functools.partial(_start, _name))
