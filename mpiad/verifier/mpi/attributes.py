"""Attributes of communicators, and their callbacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.communicators import Attribute, Comm, lookup
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import real, stand_in

_BUILT_IN = (MPI.TAG_UB, MPI.IO, MPI.WTIME_IS_GLOBAL, MPI.LASTUSEDCODE)


class _Callbacks(NamedTuple):
    copy: Callable[..., Any] | bool | None = None
    delete: Callable[..., Any] | None = None


# By keyval. mpiad makes its few once, for all ranks and runs. A program's go with their `Process`.
_mpiads: dict[int, _Callbacks] = {}


@stand_in(MPI.Comm, "Create_keyval")
def _create_keyval(
    process: Process,
    cls: type,
    copy_fn: Callable[..., Any] | bool | None = None,
    delete_fn: Callable[..., Any] | None = None,
    nopython: bool = False,
) -> int:
    keyval: int = real.Comm.Create_keyval(copy_fn, delete_fn, nopython)
    is_mpiads = process.caller.startswith(("mpiad.runtime.", "mpiad.capture.mpi.persistent"))
    (_mpiads if is_mpiads else process.keyvals)[keyval] = _Callbacks(copy_fn, delete_fn)
    return keyval


@stand_in(MPI.Comm, "Free_keyval")
def _free_keyval(process: Process, cls: type, keyval: int) -> int:
    process.keyvals.pop(keyval, None)
    return int(real.Comm.Free_keyval(keyval))


def _are_real(process: Process, comm: Comm) -> bool:
    """Whether the real MPI keeps a communicator's attributes.

    A `runtime.group.Group` of mpiad's makes communicators, so one that is real must stay out of a
    run.
    """
    return comm.original is not None and not process.is_group


@stand_in(MPI.Comm, "Get_attr")
def _get(process: Process, comm: MPI.Comm, keyval: int) -> object:
    if keyval in _BUILT_IN:
        process.knows_tag_bound |= keyval == MPI.TAG_UB and not process.is_internal
        return real.Comm.Get_attr(MPI.COMM_WORLD, keyval)
    found = lookup(process, comm)
    # MPICH would start an mpiexec to ask it.
    if keyval in (MPI.UNIVERSE_SIZE, MPI.APPNUM) and not process.is_live:
        return len(found.members) if keyval == MPI.UNIVERSE_SIZE else 0
    if _are_real(process, found):
        return real.Comm.Get_attr(comm, keyval)
    return found.attributes[keyval].value if keyval in found.attributes else None


@stand_in(MPI.Comm, "Set_attr")
def _set(process: Process, comm: MPI.Comm, keyval: int, attrval: object) -> None:
    found = lookup(process, comm)
    if _are_real(process, found):
        real.Comm.Set_attr(comm, keyval, attrval)
        return
    found.delete_attribute(comm, keyval)
    callbacks = process.keyvals.get(keyval) or _mpiads.get(keyval, _Callbacks())
    found.attributes[keyval] = Attribute(attrval, callbacks.copy, callbacks.delete)


@stand_in(MPI.Comm, "Delete_attr")
def _delete(process: Process, comm: MPI.Comm, keyval: int) -> None:
    found = lookup(process, comm)
    if _are_real(process, found):
        real.Comm.Delete_attr(comm, keyval)
    else:
        found.delete_attribute(comm, keyval)
