"""Whether a translation has the globals that numba has frozen into a compiled kernel.

A compiled version says which numbers it saw. It does not say what its arrays held, nor what it took
from a module, and one from numba's cache says nothing at all. Running it shows only the branches
that the inputs take. So where a kernel reads such *unsure* values, it is compiled once more with
the present ones, and the two must have the same code.
"""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import errors
from numba.core.compiler_lock import global_compiler_lock

from mpiad import cache
from mpiad.compat import numba as compat_numba
from mpiad.kernels.read.definitions import frozen_in, outside_of
from mpiad.kernels.read.fingerprint import fingerprint

_LIBRARIES = {"numpy", "numba", "numba_mpi", "math", "cmath", "scipy"}
_LARGEST_FROZEN = 10**6  # In bytes. Compiled code reads a larger or a strided array where it lies.


class _Global(NamedTuple):
    """A number, an array or a tuple that a function mentions, as the translation has taken it."""

    function: Any  # As a FunctionType, mypy would take it for a method.
    path: tuple[str, ...]  # Its name, after those of the modules that lead to it.
    digest: str
    is_a_number: bool


def _present(function: FunctionType, path: tuple[str, ...]) -> object:
    thing = outside_of(function, None).get(path[0])
    for name in path[1:]:
        thing = getattr(thing, name, None)
    return thing


class FrozenGlobals:
    """The globals of one translation, by the dispatchers whose compiled versions hold them."""

    def __init__(self) -> None:
        self._globals: dict[Any, dict[_Global, None]] = {}
        self._callers: list[Any] = []  # The dispatchers that are being read.
        self._noted: dict[FunctionType, list[_Global]] = {}
        self._unfrozen: list[tuple[np.ndarray, np.ndarray]] = []  # Each with its copy.
        # By identity, the versions that are older than the translation, and those that agree.
        self._older: dict[int, object] = {}
        self._agreeing: dict[int, object] = {}

    @contextmanager
    def inside(self, kernel: object) -> Iterator[None]:
        """Note that what is read now is compiled into this kernel or ufunc."""
        dispatcher: Any = compat_numba.dispatcher_of(kernel)
        self._older |= {id(version): version for version in dispatcher.overloads.values()}
        self._callers.append(dispatcher)
        try:
            yield
        finally:
            self._callers.pop()

    def note(self, function: FunctionType, outside: Mapping[str, object]) -> None:
        """Note that one of the user's functions is read, with these values for its globals."""
        if function not in self._noted:
            self._noted[function] = [
                _Global(function, path, _digest(x), not path[1:] and not _has_arrays(x))
                for path, x in _mentioned(outside, _names(function.__code__), ())
            ]
        for dispatcher in self._callers:
            self._globals.setdefault(dispatcher, {}).update(dict.fromkeys(self._noted[function]))

    def note_copy(self, array: np.ndarray, copy: np.ndarray) -> None:
        if array.nbytes > _LARGEST_FROZEN or not array.flags.forc:
            self._unfrozen.append((array, copy))

    def differ(self) -> bool:
        """Whether a version that has been compiled by now computes with other values."""
        if not all(array.tobytes() == copy.tobytes() for array, copy in self._unfrozen):
            return True
        for dispatcher in self._globals:
            for version in list(dispatcher.overloads.values()):
                if id(version) not in self._agreeing and not self._agrees(dispatcher, version):
                    return True
                self._agreeing[id(version)] = version
        return False

    def _agrees(self, dispatcher: Any, version: Any) -> bool:
        seen = frozen_in(version)
        unsure = list(self._globals[dispatcher])
        if seen:
            own = (x for x in unsure if x.is_a_number and x.function is dispatcher.py_func)
            if any(x.path[0] in seen and _digest(seen[x.path[0]]) != x.digest for x in own):
                return False
            # A callee that was compiled by itself answers for its own numbers.
            compiled = {other.py_func for other in self._globals if other.overloads}
            unsure = [x for x in unsure if not (x.is_a_number and x.function in compiled)]
        if any(_digest(_present(x.function, x.path)) != x.digest for x in unsure):
            return False
        was_compiled_with_them = bool(seen) and id(version) not in self._older
        return not unsure or was_compiled_with_them or _compiles_alike(dispatcher, version, unsure)


@global_compiler_lock  # type: ignore[untyped-decorator]
def _compiles_alike(dispatcher: Any, version: Any, unsure: list[_Global]) -> bool:
    """Whether the present globals give this version's code. A yes is kept on disk."""
    function, code = dispatcher.py_func, fingerprint(compat_numba.llvm_code(version))
    values = [(x.function.__qualname__, x.path, x.digest) for x in unsure]
    key = "frozen", repr((code, sorted(values), version.signature, numba.__version__))
    if cache.load(*key):
        return True
    names = outside_of(function, version)
    cells = tuple(CellType(names[name]) for name in function.__code__.co_freevars)
    twin = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    again = type(dispatcher)(twin, dispatcher.locals, dispatcher.targetoptions)
    try:
        again.compile(version.signature)
    except errors.NumbaError:  # A global has another type by now.
        return False
    (new,) = again.overloads.values()
    if fingerprint(compat_numba.llvm_code(new)) != code:
        return False
    cache.save(b"alike", *key)
    return True


def _names(code: CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def _mentioned(
    namespace: Mapping[str, object], names: set[str], path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], object]]:
    """The data that these names lead to, also through the user's modules."""
    for name in sorted(names & namespace.keys() - set(path)):
        thing = namespace[name]
        if isinstance(thing, ModuleType) and thing.__name__.partition(".")[0] not in _LIBRARIES:
            yield from _mentioned(vars(thing), names, (*path, name))
        elif isinstance(thing, int | float | complex | np.generic | np.ndarray | tuple):
            yield (*path, name), thing


def _has_arrays(thing: object) -> bool:
    return (
        any(map(_has_arrays, thing)) if isinstance(thing, tuple) else isinstance(thing, np.ndarray)
    )


def _digest(thing: object) -> str:
    if isinstance(thing, tuple):
        return hashlib.sha256(repr(list(map(_digest, thing))).encode()).hexdigest()
    if isinstance(thing, np.ndarray):
        return hashlib.sha256(pickle.dumps((thing.shape, thing.tobytes()))).hexdigest()
    return repr(thing)
