"""Compiled code that may have kept an array's address, and can use the array in any later call.

Such code is a *keeper*. What it returns may depend on any array whose address it may know, and it
may have written to any of them.
"""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from numpy import ndarray

from mpiad.capture.memory.buffers import origin
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.session import Session
from mpiad.capture.solvers.footprint import Footprint
from mpiad.scripts import is_library
from mpiad.trace.tape import Value

_C_LIBRARY = re.compile(r"lib[cm]\.")
_BRIDGES = {"ctypes", "_ctypes", "cffi", "_cffi_backend"}

# The code of the functions that called no keeper when they were last recorded. They are spared a
# walk at the start.
_without_keepers = WeakSet[CodeType]()
_NO_CODE = compile("", "<no code>", "exec")  # Stands for that of a class or a compiled function.


class Addresses:
    """The arrays whose address a keeper may know.

    They are those from before the function began, and those that a keeper has been given since.
    """

    def __init__(self) -> None:
        self._arrays = WeakValueDictionary[int, ndarray]()
        self._has_earlier = False  # Whether the arrays from before the function are among them.
        self._code = _NO_CODE  # That of the function that is being recorded.
        self._causes: set[Value] = set()  # All that a keeper may have read so far.
        self._joined: list[Value] = []  # One value that depends on all of those, if there are any.
        self._lost = set[Value | None]()  # What `lose` has made from all the causes so far.

    def begin(self, session: Session, entry: object) -> None:
        """Note the earlier arrays, unless the function called no keeper when it last ran.

        Later on, the arrays that the function has made and stored would pass for earlier ones.
        """
        self._code = getattr(entry, "__code__", _NO_CODE)
        if self._code not in _without_keepers:
            _without_keepers.add(self._code)
            self._note_earlier(session, is_late=False)

    def causes(self, session: Session, given: Iterable[object] = ()) -> list[Value]:
        """What a call of a keeper may read unseen, or remember from an earlier call."""
        _without_keepers.discard(self._code)
        if not self._has_earlier:
            self._note_earlier(session, is_late=True)
        self._join(session, session.causes(self._arrays.values()))
        self._note(_arrays_among(given))
        return self._joined

    def lose(
        self, session: Session, causes: list[Value], given: Iterable[object], reason: str
    ) -> None:
        """Mark as lost the arrays that a keeper may have written to, but for those `given`.

        An array that looks the same may have been written too, as when a call is repeated.
        """
        self._join(session, causes)
        if not self._joined:
            return
        is_other = newness(array for array in _arrays_among(given) if origin(array)[0] is array)
        for array in list(filter(is_other, self._arrays.values())):
            if array.flags.writeable and session.shadow.cause(array) not in self._lost:
                session.lose(array, self._joined, reason)
                lost = session.causes([array])
                self._lost.update(lost)
                self._causes.update(lost)

    def _join(self, session: Session, causes: list[Value]) -> None:
        if new := [value for value in causes if value not in self._causes]:
            self._causes.update(new)
            self._joined = [session.shadow.depend([*self._joined, *new])]
            self._lost = set()

    def _note_earlier(self, session: Session, is_late: bool) -> None:
        self._has_earlier = True
        arrays = Footprint(*session.roots).arrays.values()
        self._note(array for array in arrays if is_late or not session.touches(array))

    def _note(self, arrays: Iterable[ndarray]) -> None:
        owners = (origin(array)[0] for array in arrays if array.dtype.kind in "fcV")
        self._arrays.update((id(owner), owner) for owner in owners)


def is_own_build(function: Any, package: str) -> bool:
    """Whether this is, or may call, compiled code other than installed packages and libc."""
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        paths = [getattr(holder, "_name", None) for holder in (function._objects or {}).values()]
        return any(path and not _C_LIBRARY.match(os.path.basename(path)) for path in paths)
    if package == "fortran":
        return not _is_of_scipy(function)
    if type(function) is FunctionType and not is_library(function.__code__.co_filename):
        found = Footprint(function)
        parts = [*found.objects.values(), *(binding.value for binding in found.bindings.values())]
        return not _BRIDGES.isdisjoint(found.names) or any(map(_is_a_bridge, parts))
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "_cffi_backend" or (path.endswith(".so") and not is_library(path))


def has_compiled_code(package: str) -> bool:
    """Whether a package other than the standard library has loaded any compiled code."""
    return package not in sys.stdlib_module_names and _has_compiled_code(package, len(sys.modules))


@functools.lru_cache(maxsize=256)
def _has_compiled_code(package: str, loaded: int) -> bool:
    """`loaded` is the number of modules, so that the answer is found again after an import."""
    names = [name for name in list(sys.modules) if name.partition(".")[0].lstrip("_") == package]
    modules = [x for x in map(sys.modules.get, (*names, package)) if isinstance(x, ModuleType)]
    if any(str(vars(module).get("__file__")).endswith(".so") for module in modules):
        return True
    if not any(is_library(vars(module).get("__file__") or "") for module in modules):
        return False
    held = (thing for module in modules for thing in list(vars(module).values()))
    return any(_is_a_bridge(x) for x in held if not issubclass(type(x), type | ModuleType))


def _is_a_bridge(thing: object) -> bool:
    """Whether this is a foreign library, a part of one, or a module that loads such libraries."""
    if isinstance(thing, ModuleType):
        return thing.__name__ in _BRIDGES
    if type(thing).__name__ == "fortran":
        return not _is_of_scipy(thing)
    kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
    return any(kind.__module__ in _BRIDGES for kind in kinds)


@functools.lru_cache(maxsize=256)
def _is_of_scipy(routine: object) -> bool:
    """Whether a routine that f2py has made, which does not know its module, is SciPy's."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("scipy.")]
    held = (thing for module in modules for thing in list(getattr(module, "__dict__", {}).values()))
    return any(thing is routine for thing in held)


def _arrays_among(things: Iterable[object]) -> list[ndarray]:
    parts = reachable(things, through_functions=False)
    return [part for part in parts if isinstance(part, ndarray)]
