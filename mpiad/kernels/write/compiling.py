"""Compiling generated source with numba, through the cache on disk."""

import cmath
import functools
import hashlib
import math
import platform
import random
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import errors, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from mpiad import cache
from mpiad.compat import numba as compat_numba
from mpiad.kernels.differentiate.shaking import made_up_error
from mpiad.kernels.form import Unknown

# The options of fastmath that do not assume that numbers are finite.
_FAST = {"nsz", "reassoc", "contract", "arcp"}
_MODULES = {"np": np, "math": math, "cmath": cmath, "random": random}


@functools.lru_cache(maxsize=256)
@global_compiler_lock  # type: ignore[untyped-decorator]
def compiled(source: str, parameters: tuple[types.Type, ...], is_fast: bool) -> Callable[..., Any]:
    """Compile the one function that a source defines, or load it from the cache.

    The result does not check the types of its arguments.
    """
    context = cpu_target.target_context
    surroundings = (
        __name__,  # numba imports a function's module when it loads the machine code.
        numba.__version__,
        np.__version__,
        platform.python_version(),
        context.codegen().magic_tuple(),
    )
    key = "kernel", source, repr((parameters, is_fast, surroundings))
    if entry := cache.load(*key):
        context.refresh()
        return compat_numba.loaded(context, entry).entry_point
    names: dict[str, Any] = {}
    exec(source, {"__name__": __name__, "made_up_error": made_up_error, **_MODULES}, names)
    (function,) = names.values()
    # Machine code from the cache is linked by its name, so no two may have the same.
    function.__qualname__ += hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    try:
        kernel = numba.njit(
            parameters, error_model="numpy", fastmath=_FAST if is_fast else {"nsz"}
        )(function)
    except errors.NumbaError as error:
        raise Unknown("something whose translation numba cannot compile") from error
    (result,) = kernel.overloads.values()
    if not result.library.has_dynamic_globals:
        cache.save(compat_numba.saved(result), *key)
    return result.entry_point
