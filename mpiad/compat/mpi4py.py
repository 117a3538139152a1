"""Loading mpi4py, and changing its classes and its objects. Nothing here calls MPI."""

import ctypes
import gc
from typing import Any

import mpi4py

from mpiad.compat.cpython import replace_methods
from mpiad.compat.versions import Installed
from mpiad.errors import Error

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise Error(
        "mpi4py found no MPI library to load.\n"
        "On a laptop, run `pip install mpich`, which is what mpiad's extra `mpich` does; it brings"
        " mpiexec too.\n"
        "On a cluster, load the site's MPI module, or set MPI4PY_LIBMPI to the path of its"
        " libmpi.so."
    ) from error

__all__ = ["MPI", "copy_handle", "is_point_to_point", "nullify", "replace_methods"]

_MESSAGE_CLASS = "_p_msg_p2p"  # What keeps the buffer of a send or a receive alive.


def nullify(comm: MPI.Comm) -> None:
    """Make this object COMM_NULL, as `Free` would, but leave the communicator alive in MPI."""
    copy_handle(comm, MPI.COMM_NULL)


def copy_handle(target: Any, source: Any) -> None:
    """Give one of mpi4py's objects the handle of another of its kind, unbeknown to MPI."""
    # The verifier wraps this function, which would make it several times as slow.
    address_of = getattr(MPI._addressof, "__wrapped__", MPI._addressof)
    ctypes.memmove(address_of(target), address_of(source), MPI._sizeof(target))


def is_point_to_point(request: MPI.Request) -> bool:
    """Whether a request is that of a send or a receive of a buffer."""
    return any(type(thing).__name__ == _MESSAGE_CLASS for thing in gc.get_referents(request))


def check() -> None:
    installed = Installed("mpi4py", mpi4py.__version__)

    assumption = "the methods of MPI.Comm can be replaced"
    with installed.expecting(assumption):
        original = vars(MPI.Comm)["Get_name"]
        replace_methods(MPI.Comm, {"Get_name": check})
        is_inherited = MPI.Intracomm.Get_name is check
        replace_methods(MPI.Comm, {"Get_name": original})
    installed.require(assumption, is_inherited)

    assumption = "MPI._addressof and MPI._sizeof give the place of a communicator's handle"
    with installed.expecting(assumption):
        comm = MPI.Comm(MPI.COMM_SELF)
        nullify(comm)
        installed.require(assumption, comm.handle == MPI.COMM_NULL.handle != MPI.COMM_SELF.handle)

    installed.require(
        f"a request keeps its buffer in a {_MESSAGE_CLASS}",
        any(kind.__name__ == _MESSAGE_CLASS for kind in object.__subclasses__()),
    )


check()
