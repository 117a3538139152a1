"""Starting a rank: at `import mpiad`, or at first use if MPI starts later than that."""

import atexit
import functools
from contextlib import AbstractContextManager

from mpiad.compat.cpython import replaced
from mpiad.errors import Error
from mpiad.runtime import backend, job
from mpiad.runtime.mpi import MPI

_TAPES_SHARE = 0.5

_world = backend.PerRank[MPI.Intracomm | None](lambda: None)


def start_if_possible() -> None:
    if MPI.Is_initialized() and not MPI.Is_finalized():
        private_world()


def private_world() -> MPI.Intracomm:
    """The duplicate of the world that `mpiad.ops` uses by default.

    The first call starts the rank, and is collective.
    """
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise Error(
            "MPI is not running. Use mpiad after MPI.Init_thread() and before MPI.Finalize()."
        )
    if _world.value is None:
        _world.value = backend.current.start()
    return _world.value


def kept_running() -> AbstractContextManager[None]:
    """Keep the user's program from starting or ending MPI in the block.

    MPI is running already, and the adjoint will need it.
    """
    return replaced(
        MPI,
        Init=lambda: None,
        Init_thread=lambda required=None: MPI.Query_thread(),
        Finalize=finalize_at_exit,
    )


@functools.cache
def finalize_at_exit() -> None:
    atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())


def memory_share() -> float:
    """The bytes that a tape may take by default."""
    return _TAPES_SHARE * job.memory_of_a_rank()
