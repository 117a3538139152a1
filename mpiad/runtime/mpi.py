"""mpi4py's `MPI`, or an error that says what to install."""

import ctypes
import gc
from collections.abc import Mapping
from typing import Any

from mpiad.errors import Error

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise Error(
        "mpi4py found no MPI library to load.\nOn a laptop, run `pip install mpich`, which is what"
        " mpiad's extra `mpich` does; it brings mpiexec too.\nOn a cluster, load the site's MPI"
        " module, or set MPI4PY_LIBMPI to the path of its libmpi.so."
    ) from error

__all__ = ["MPI", "replace_methods"]


def replace_methods(kind: type, methods: Mapping[str, Any]) -> None:
    (namespace,) = gc.get_referents(vars(kind))  # The class is an extension's, so setattr refuses.
    namespace |= methods
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
