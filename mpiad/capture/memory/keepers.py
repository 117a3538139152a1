"""Compiled code that may have kept the address of an array, and so can read and write it without
being given it.
"""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from numpy import ndarray

from mpiad.capture.instrument import sources
from mpiad.capture.memory.buffers import origin
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.session import Session
from mpiad.capture.solvers.footprint import Footprint
from mpiad.trace.tape import Value

_C_LIBRARY = re.compile(r"lib[cm]\.")
_BRIDGES = {"ctypes", "_ctypes", "cffi", "_cffi_backend"}

# The functions that called no such code when they were last recorded. They are spared a walk at the
# start.
_without_keepers: set[Any] = set()


class Kept:
    """The arrays whose address may be known: those from before the call, and those that such code
    has been given.
    """

    def __init__(self) -> None:
        self._arrays = WeakValueDictionary[int, ndarray]()
        self._has_earlier, self._code = False, None
        self._causes, self._joined = set[Value](), list[Value]()
        self._lost = set[Value | None]()  # What `lose` has made from all the causes so far.

    def begin(self, session: Session, entry: Any) -> None:
        """Later on, the arrays that the function has made and stored would pass for earlier ones."""
        self._code = getattr(entry, "__code__", None)
        if self._code not in _without_keepers:
            _without_keepers.add(self._code)
            self._note_earlier(session, is_late=False)

    def causes(self, session: Session, given: Iterable[Any] = ()) -> list[Value]:
        """What a call of such code may read unseen.

        It may also remember what it read in an earlier one.
        """
        _without_keepers.discard(self._code)
        if not self._has_earlier:
            self._note_earlier(session, is_late=True)
        self._join(session, session.causes(self._arrays.values()))
        self._note(_arrays_among(given))
        return self._joined

    def lose(
        self, session: Session, causes: list[Value], given: Iterable[Any], reason: str
    ) -> None:
        """After such a call.

        An array that looks the same may have been written too, as when a call is repeated.
        """
        self._join(session, causes)
        is_other = newness(array for array in _arrays_among(given) if origin(array)[0] is array)
        for array in list(filter(is_other, self._arrays.values())) if self._joined else ():
            if array.flags.writeable and session.shadow.cause(array) not in self._lost:
                session.lose(array, self._joined, reason)
                self._lost.update(lost := session.causes([array]))
                self._causes.update(lost)

    def _join(self, session: Session, causes: list[Value]) -> None:
        if new := [value for value in causes if value not in self._causes]:
            self._causes.update(new)
            self._joined, self._lost = [session.shadow.depend([*self._joined, *new])], set()

    def _note_earlier(self, session: Session, is_late: bool) -> None:
        self._has_earlier = True
        arrays = Footprint(*session.roots).arrays.values()
        self._note(array for array in arrays if is_late or not session.touches(array))

    def _note(self, arrays: Iterable[ndarray]) -> None:
        owners = (origin(array)[0] for array in arrays if array.dtype.kind in "fcV")
        self._arrays.update((id(owner), owner) for owner in owners)


def is_own_build(function: Any, package: str) -> bool:
    """Whether this is, or may call, compiled code that is neither an installed package nor the C
    library.
    """
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        paths = [getattr(holder, "_name", None) for holder in (function._objects or {}).values()]
        return any(path and not _C_LIBRARY.match(os.path.basename(path)) for path in paths)
    if package == "fortran":
        return not _is_of_scipy(function)
    if type(function) is FunctionType and not sources.is_library(function.__code__.co_filename):
        found = Footprint(function)
        parts = [*found.objects.values(), *(binding.value for binding in found.bindings.values())]
        return not _BRIDGES.isdisjoint(found.names) or any(map(_is_a_bridge, parts))
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "_cffi_backend" or (path.endswith(".so") and not sources.is_library(path))


def has_compiled_code(package: str) -> bool:
    """Among those of its modules that are loaded."""
    return package not in sys.stdlib_module_names and _has_compiled_code(package, len(sys.modules))


@functools.lru_cache(maxsize=256)
def _has_compiled_code(package: str, loaded: int) -> bool:
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0].lstrip("_") == package
    ]
    modules = [
        module for module in (*modules, sys.modules.get(package)) if isinstance(module, ModuleType)
    ]
    if any(str(vars(module).get("__file__")).endswith(".so") for module in modules):
        return True
    is_installed = any(sources.is_library(vars(module).get("__file__") or "") for module in modules)
    held = (thing for module in modules for thing in list(vars(module).values()))
    return is_installed and any(
        _is_a_bridge(thing) for thing in held if not issubclass(type(thing), type | ModuleType)
    )


def _is_a_bridge(thing: Any) -> bool:
    """Whether this is a foreign library, a function or an object of one, or a module that makes
    those.
    """
    if isinstance(thing, ModuleType):
        return thing.__name__ in _BRIDGES
    if type(thing).__name__ == "fortran":
        return not _is_of_scipy(thing)
    kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
    return any(kind.__module__ in _BRIDGES for kind in kinds)


@functools.lru_cache(maxsize=256)
def _is_of_scipy(routine: Any) -> bool:
    """One that f2py has made does not know its module."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("scipy.")]
    return any(
        routine is thing
        for module in modules
        for thing in list(getattr(module, "__dict__", {}).values())
    )


def _arrays_among(things: Iterable[Any]) -> list[ndarray]:
    return [
        thing for thing in reachable(things, through_functions=False) if isinstance(thing, ndarray)
    ]
