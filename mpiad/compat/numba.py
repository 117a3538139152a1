"""The private parts of numba that mpiad uses.

numba is optional and slow to load, so nothing here is checked before a kernel is met. Memory is
checked as it is read, and the private names by `check`.
"""

import ctypes
import functools
import gc
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpiad.compat.versions import Installed

# A position, the Mersenne Twister's 624 words, and a flag for the spare normal number that follows.
_STATE_WORDS = 628


def check() -> None:
    """Raise unless numba has the private names that the functions below use."""
    import numba
    from numba.core.compiler import CompileResult

    def copy(x: object, out: object) -> None: ...

    with _installed().expecting("kernels and ufuncs have the attributes of numba 0.61"):
        kernel, ufunc = numba.njit(copy), numba.vectorize(copy)
        gufunc = numba.guvectorize("()->()")(copy)
        _ = CompileResult._rebuild, CompileResult._reduce
        _ = ufunc._compile_for_argtys, gufunc._get_function_type
        holds = all(map(may_compile, (kernel, ufunc, gufunc)))
        holds &= all(dispatcher_of(x).py_func is copy for x in (kernel, ufunc, gufunc))
    _installed().require("a new kernel or ufunc has its function, and may compile it", holds)


def dispatcher_of(kernel: Any) -> Any:
    """What has the Python function and the compiled versions of a kernel or a ufunc."""
    return getattr(kernel, "_dispatcher", kernel)


def may_compile(kernel: Any) -> bool:
    """Whether a kernel or a ufunc compiles for new types, as it does if it has no signatures."""
    return bool(kernel._can_compile if dispatcher_of(kernel) is kernel else not kernel._frozen)


def compile_loop(ufunc: Any, types: tuple[object, ...]) -> None:
    """Give a `vectorize` ufunc a loop for these types."""
    ufunc._compile_for_argtys(types)


def parameter_types(gufunc: Any, arguments: Sequence[object]) -> Any:
    """The types for which a `guvectorize` kernel without signatures compiles at this call."""
    return gufunc._get_function_type(*arguments).args


def overload_of(template: object) -> Callable[..., object] | None:
    """The function under the `overload` decorator that has made a typing template, if one has."""
    return getattr(template, "_overload_func", None)


def saved(version: Any) -> bytes:
    """A compiled version with its machine code, for `loaded`."""
    return bytes(sys.modules["numba.core.serialize"].dumps(version._reduce()))


def loaded(context: object, data: bytes) -> Any:
    compiler = sys.modules["numba.core.compiler"]
    return compiler.CompileResult._rebuild(context, *pickle.loads(data))


def is_a_parallel_ufunc(function: object) -> bool:
    """Whether this has `target="parallel"`, which makes a plain ufunc with no Python function."""
    return isinstance(function, np.ufunc) and any(
        type(part).__name__ == "_UFuncCleaner" for part in gc.get_referents(function)
    )


def address_of_fields(instance: object) -> int:
    """Where an instance of a jitclass has its fields. Several Python objects may share them."""
    box = sys.modules.get("numba.experimental.jitclass._box")
    offset = getattr(box, "box_dataptr_offset", None)
    if offset is None:
        raise _installed().misfit("jitclass._box has a box_dataptr_offset")
    return ctypes.c_size_t.from_address(id(instance) + offset).value


def llvm_code(version: Any) -> str:
    """The optimised code of a kernel's compiled version, with that of its callees."""
    with _installed().expecting("a compiled library keeps its LLVM module for linking"):
        return str(version.library._get_module_for_linking())


def random_state(module: str) -> np.ndarray:
    """A view of the state from which this thread's kernels draw, for "np.random" or "random"."""
    return _words_at(_state_finder(module)())


@functools.cache
def _state_finder(module: str) -> Callable[[], int]:
    """What gives the address of the calling thread's state."""
    assumption = "a generator's state is its position and then its words"
    with _installed().expecting(assumption):
        helpers = sys.modules["numba._helperlib"]
        is_numpys = module == "np.random"
        find = helpers.rnd_get_np_state_ptr if is_numpys else helpers.rnd_get_py_state_ptr
        position, words = helpers.rnd_get_state(find())
        _installed().require(assumption, _words_at(find())[:625].tolist() == [position, *words])
    return find


def _words_at(address: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint32 * _STATE_WORDS).from_address(address))


def _installed() -> Installed:
    return Installed("numba", sys.modules["numba"].__version__)
