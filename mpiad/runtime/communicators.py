"""From mpi4py's communicators to the numbers that compiled code knows them by, and back."""

import functools
from typing import cast

from mpiad.errors import Error, located
from mpiad.rules import Communicator
from mpiad.runtime import failure, native, startup
from mpiad.runtime.mpi import MPI

_live: dict[Communicator, MPI.Intracomm] = {}


def checked(comm: object) -> MPI.Intracomm:
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise Error(
            located(
                "comm is COMM_NULL: it was freed, or this rank is not in it. Pass a live"
                " communicator."
            )
        )
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise Error(
            located(
                "comm must be an mpi4py intracommunicator, such as MPI.COMM_WORLD, and is"
                f" {comm!r}."
            )
        )
    return MPI.Intracomm(comm)


def or_world(comm: object) -> MPI.Intracomm:
    startup.private_world()
    return checked(MPI.COMM_WORLD if comm is None else comm)


def members(comm: MPI.Comm) -> tuple[int, ...]:
    """The communicator's ranks in the world."""
    group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    return tuple(ranks)


def register(comm: MPI.Intracomm, is_private: bool = False) -> Communicator:
    """Local, so it may run at trace time.

    A private communicator carries only replayed and adjoint messages.
    """
    if (known := comm.Get_attr(_keyval())) is None:
        ranks = members(comm)
        number = native.call("add_comm", native.handle(comm), *native.integers(ranks), is_private)
        known = Communicator(number, comm.rank, ranks)
        comm.Set_attr(_keyval(), known)
        _live[known] = comm
    return cast(Communicator, known)


def lookup(comm: Communicator) -> MPI.Intracomm:
    if comm not in _live:
        raise Error(
            located(
                "The function uses a communicator that has been freed. Free it after the gradient"
                " is computed."
            )
        )
    return _live[comm]


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_forget)


def _forget(comm: MPI.Comm, keyval: int, known: Communicator) -> None:
    failure.drain()
    native.call("remove_comm", known.number)
    del _live[known]
