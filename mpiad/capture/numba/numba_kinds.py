"""Recognising numba's functions without importing it."""

import functools
import inspect
import sys
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from mpiad.compat import numba as compat_numba


def is_kernel(function: object) -> bool:
    """Whether this is what `njit`, `vectorize` or `guvectorize` makes for one thread."""
    return str(type(function).__module__).startswith("numba.") and (
        "py_func" in getattr(function, "__dict__", ())
        or type(function).__name__ in ("DUFunc", "GUFunc")
    )


def is_of_numba_mpi(thing: object) -> bool:
    """Whether this is a function or a module of numba-mpi."""
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    return str(name).partition(".")[0] == "numba_mpi" and not isinstance(thing, type)


def source_of(thing: Any) -> FunctionType | None:
    """The Python function of a kernel or a stencil. None for anything else."""
    if type(thing).__name__ == "StencilFunc":
        return thing.kernel_ir.func_id.func
    return compat_numba.dispatcher_of(thing).py_func if is_kernel(thing) else None


@functools.lru_cache(maxsize=64)
def source_of_parallel(ufunc: np.ufunc) -> FunctionType | None:
    """The function of that name at the top level of a module that has the ufunc.

    It is compiled again from the module's source. Like any translation, it is trusted only once it
    has been compared with the ufunc.
    """
    name = ufunc.__name__
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(name) is ufunc:
            with suppress(OSError, TypeError, SyntaxError):
                whole = compile(inspect.getsource(module), inspect.getfile(module), "exec")
                codes = [x for x in whole.co_consts if type(x) is CodeType and x.co_name == name]
                if len(codes) == 1:
                    return FunctionType(codes[0], vars(module))
    return None


@functools.lru_cache(maxsize=64)
def _serial_twin(ufunc: np.ufunc) -> object:
    numba, function = sys.modules["numba"], source_of_parallel(ufunc)
    loops = [
        [numba.from_dtype(np.dtype(code)) for code in loop.replace("->", "")]
        for loop in ufunc.types
    ]
    if not ufunc.signature:
        return numba.vectorize([result(*taken) for *taken, result in loops])(function)
    # Only its source tells whether it takes an input without axes as a number or as a vector.
    taken, made = sys.modules["numba.np.ufunc.sigparse"].parse_signature(ufunc.signature)
    ranks = [*map(len, taken), *(max(1, len(axes)) for axes in made)]
    for least in (0, 1):
        with suppress(numba.core.errors.NumbaError):
            signatures = [
                tuple(
                    numba.types.Array(type, max(rank, least), "A") if rank or least else type
                    for type, rank in zip(loop, ranks)
                )
                for loop in loops
            ]
            return numba.guvectorize(signatures, ufunc.signature)(function)
    return ufunc


def with_source(kernel: Any) -> Any:
    """The kernel itself or, for a parallel ufunc, a serial one that has its Python function."""
    return _serial_twin(kernel) if isinstance(kernel, np.ufunc) else kernel
