"""Gradients of MPI programs written with mpi4py and NumPy, or with JAX.

Like `from mpi4py import MPI`, importing this package is collective: every rank must do it.

The examples in the functions' docstrings run on any number of ranks, after these lines:

    >>> import numpy as np
    >>> from mpi4py import MPI
    >>> import mpiad
    >>> comm = MPI.COMM_WORLD
    >>> x = np.array([1.0, 2.0]) + comm.rank
    >>> def energy(x):
    ...     return comm.allreduce(x @ x)
"""

import importlib as _importlib
import os as _os
import sys as _sys
from importlib import util as _util


def _is_the_command() -> bool:
    """Whether this process is the `mpiad` command, which must not load JAX and MPI yet.

    The command may have to start mpiexec, which it cannot do once MPI runs.
    """
    program, *arguments = _sys.argv or [""]
    if program == "-m":  # As it is while Python looks for the module to run.
        return _sys.orig_argv[-1 - len(arguments)] in ("mpiad", "-mmpiad")
    return _os.path.basename(program) == "mpiad"


if not _is_the_command():
    from mpiad.public import *  # noqa: F403, RUF100
    from mpiad.public import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        # `from mpiad import a_module` asks here before it imports the module, and must not load
        # everything.
        if name != "ops" and (name.startswith("__") or _util.find_spec(f"mpiad.{name}")):
            raise AttributeError(name)
        return getattr(_importlib.import_module("mpiad.public"), name)
