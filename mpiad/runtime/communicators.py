"""From mpi4py's communicators to the numbers that compiled code knows them by, and back."""

import functools
from typing import cast

from mpiad.errors import Error, located
from mpiad.rules import Communicator
from mpiad.runtime import backend, failure, native, startup
from mpiad.runtime.mpi import MPI

_live: dict[Communicator, MPI.Intracomm] = {}  # Freeing a communicator removes its entry.


def checked(comm: object) -> MPI.Intracomm:
    """The user's `comm` argument as a plain intracommunicator, without a subclass's overrides."""
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        text = "comm is COMM_NULL: it was freed, or this rank is not in it."
        raise Error(located(f"{text} Pass a live communicator."))
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        text = "comm must be an mpi4py intracommunicator, such as MPI.COMM_WORLD"
        raise Error(located(f"{text}, and is {comm!r}."))
    return MPI.Intracomm(comm)


def or_world(comm: object) -> MPI.Intracomm:
    """Like `checked`, with the world for None. This starts the rank, if nothing has yet."""
    startup.private_world()
    return checked(MPI.COMM_WORLD if comm is None else comm)


def members(comm: MPI.Comm) -> tuple[int, ...]:
    """The communicator's ranks in the world."""
    group = comm.Get_group()
    ranks = in_the_world(group)
    group.Free()
    return ranks


def in_the_world(group: MPI.Group) -> tuple[int, ...]:
    world = MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    world.Free()
    return tuple(ranks)


def register(comm: MPI.Intracomm, is_private: bool = False) -> Communicator:
    """Give a communicator its number, if it has none. This is local, so it may run at trace time.

    A private communicator carries only replayed and adjoint messages.
    """
    if (known := comm.Get_attr(_keyval())) is None:
        ranks = members(comm)
        described = native.handle(comm), *native.integers(ranks), is_private
        number = backend.current.call("add_comm", *described)
        known = Communicator(number, comm.rank, ranks)
        comm.Set_attr(_keyval(), known)
        _live[known] = comm
    return cast(Communicator, known)


def lookup(comm: Communicator) -> MPI.Intracomm:
    if comm not in _live:
        text = "The function uses a communicator that has been freed."
        raise Error(located(f"{text} Free it after the gradient is computed."))
    return _live[comm]


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_forget)


def _forget(comm: MPI.Comm, keyval: int, known: Communicator) -> None:
    failure.drain()
    backend.current.call("remove_comm", known.number)
    del _live[known]
