"""Everything that patches another library or relies on its internals, in a module for each.

Each module checks what it relies on when it is imported (`numba.py` when it is used), and raises
the error of `versions.py` if the installed version does not fit.

The names of `compat.jax` are also found here, as in `compat.trace`. They load on first use, since
the command line and the verifier need `compat.cpython` and `compat.mpi4py` without JAX.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpiad.compat.jax import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from mpiad.compat import cpython` asks here before it imports that module.
        if name.startswith("__") or importlib.util.find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        globals()[name] = getattr(importlib.import_module(f"{__name__}.jax"), name)
        return globals()[name]
