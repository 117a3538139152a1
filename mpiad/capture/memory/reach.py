"""What a call could get at through its arguments, and how to look inside the program's objects.

`reachable` assumes the worst of code that mpiad cannot read, and follows every reference. The walks
in `solvers/footprint.py` and `outside/survey.py` are for the user's own code, and follow only the
names that it mentions.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from mpiad.capture.memory.buffers import SCALAR_TYPES, origin
from mpiad.capture.numba import jitclasses
from mpiad.scripts import is_library

_EXACT_TYPES = frozenset({int, str, *(np.dtype(code).type for code in "bhilqBHILQ")})
_INERT_TYPES = _EXACT_TYPES | {bool, type(None), range, type(...), np.ufunc, CodeType, FrameType}
_INERT_TYPES |= {*weakref.ProxyTypes}
_INERT_BASES = (type, ModuleType, np.dtype, np.integer, np.bool_)
_EMPTY_CELL = CellType()  # Comparing with it runs no code of what the other cell holds.
CONTAINERS = (list, tuple, set, frozenset, dict)


def reachable(
    roots: Iterable[object], through_functions: bool = True, with_exact: bool = False
) -> Iterator[Any]:
    """The arrays, the inexact numbers and the opaque objects behind `roots`.

    `through_functions` adds what the user's functions among them capture, and `with_exact` adds the
    strings and the integers.
    """
    pending: list[Any] = list(roots)
    seen: dict[int, object] = {}  # The objects are held, so that no other takes their identity.
    while pending:
        thing = pending.pop()
        kind = type(thing)
        if kind in _INERT_TYPES:
            if with_exact and kind in _EXACT_TYPES:
                yield thing
        elif kind in SCALAR_TYPES:
            yield thing
        elif kind is slice:
            pending += thing.start, thing.stop, thing.step
        elif id(thing) not in seen and not issubclass(kind, _INERT_BASES):
            seen[id(thing)] = thing
            if kind is FunctionType:
                pending += captured(thing) if through_functions else ()
                continue
            if kind not in CONTAINERS and kind is not BuiltinFunctionType:
                yield thing
            pending += _inside(thing)
            # The garbage collector skips keys that are all strings.
            if with_exact and kind is dict:
                pending += thing


def is_opaque(thing: object) -> bool:
    """Whether this has a state of its own, and is no array, number, text or container."""
    kind = type(thing)
    if kind in _INERT_TYPES or kind in SCALAR_TYPES or kind in (*CONTAINERS, bytes, slice):
        return False
    return not issubclass(kind, (*_INERT_BASES, np.ndarray, FunctionType, BuiltinFunctionType))


def _inside(thing: Any) -> list[object]:
    """What the object refers to. NumPy and numba hide that from the garbage collector."""
    if isinstance(thing, np.ndarray):
        items = list(thing.flat) if thing.dtype == object else []
        return items + list(getattr(thing, "__dict__", {}).values())
    if isinstance(thing, jax.Array):  # A tracer would lead to all that has been traced.
        return []
    if isinstance(thing, np.flatiter | np.void):
        return [thing.base]
    if isinstance(thing, np.nditer):
        return list(thing.operands)
    if isinstance(thing, np.broadcast):
        return list(thing.iters)
    if jitclasses.names_in(thing):
        return list(jitclasses.fields(thing).values())
    is_typed = type(thing).__module__ in ("numba.typed.typedlist", "numba.typed.typeddict")
    if is_typed and len(thing) and "array(" in str(thing._numba_type_):
        return list(thing.values() if hasattr(thing, "values") else thing)
    # A compiled `__array__` would lead into its library, and so to what all its objects share.
    converter = getattr(type(thing), "__array__", None)
    return [*gc.get_referents(thing), converter if type(converter) is FunctionType else None]


def newness(given: Iterable[object]) -> Callable[[object], bool]:
    """A test of whether a thing is none of these, nor a view of one."""

    def owner(thing: object) -> object:
        return origin(thing)[0] if isinstance(thing, np.ndarray) else thing

    known = {id(found): found for found in map(owner, given)}
    return lambda thing: id(owner(thing)) not in known


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions, classes and comprehensions in it, at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code mentions, also in what is nested in it."""
    return [name for inner in nested_code(code) for name in inner.co_names]


def filled_cells(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    """The cells of a function's closure that hold something, with their names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        if cell != _EMPTY_CELL:
            yield name, cell


def captured(function: object) -> list[Any]:
    """What a function of the user's can get at without being given it."""
    if type(function) is not FunctionType:
        return []
    if is_library(function.__code__.co_filename):
        return [getattr(function, "__wrapped__", None)]
    names = names_in(function.__code__)
    found = [function.__globals__.get(name) for name in names]
    for namespace in [thing for thing in found if isinstance(thing, ModuleType | type)]:
        found += [vars(namespace).get(name) for name in names]
    return [*found, function.__closure__, function.__defaults__, function.__kwdefaults__]
