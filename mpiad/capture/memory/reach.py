"""What a call could get at through its arguments."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from mpiad.capture.memory.buffers import SCALAR_TYPES, origin
from mpiad.capture.numba import jitclasses
from mpiad.scripts import is_library

_EXACT_TYPES = frozenset({int, str, *(np.dtype(code).type for code in "bhilqBHILQ")})
_INERT_TYPES = _EXACT_TYPES | {
    bool,
    type(None),
    range,
    type(...),
    np.ufunc,
    CodeType,
    FrameType,
    *weakref.ProxyTypes,
}
_INERT_BASES = (type, ModuleType, np.dtype, np.integer, np.bool_)
CONTAINERS = (list, tuple, set, frozenset, dict)


def reachable(
    roots: Iterable[Any], through_functions: bool = True, with_exact: bool = False
) -> Iterator[Any]:
    """The arrays, the inexact numbers and the opaque objects behind `roots`, and if asked the
    strings and integers.
    """
    pending, seen = list(roots), dict[int, Any]()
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


def is_opaque(thing: Any) -> bool:
    """Whether this is an object with a state of its own, other than an array, a number, a text or a
    container.
    """
    kind = type(thing)
    is_plain = kind in _INERT_TYPES or kind in SCALAR_TYPES or kind in (*CONTAINERS, bytes, slice)
    return not is_plain and not issubclass(
        kind, (*_INERT_BASES, np.ndarray, FunctionType, BuiltinFunctionType)
    )


def _inside(thing: Any) -> list[Any]:
    """NumPy's objects hide what they refer to from the garbage collector."""
    if isinstance(thing, np.ndarray):
        items = list(thing.flat) if thing.dtype == object else []
        return items + list(getattr(thing, "__dict__", {}).values())
    if isinstance(thing, np.flatiter | np.void):
        return [thing.base]
    if isinstance(thing, np.nditer):
        return list(thing.operands)
    if isinstance(thing, np.broadcast):
        return list(thing.iters)
    if jitclasses.names_in(thing):
        return list(jitclasses.fields(thing).values())
    if (
        type(thing).__module__ in ("numba.typed.typedlist", "numba.typed.typeddict")
        and len(thing)
        and "array(" in str(thing._numba_type_)
    ):
        return list(thing.values() if hasattr(thing, "values") else thing)
    return [*gc.get_referents(thing), getattr(type(thing), "__array__", None)]


def newness(given: Iterable[Any]) -> Callable[[Any], bool]:
    """A test of whether a thing is none of these, nor a view of one."""

    def owner(thing: Any) -> Any:
        return origin(thing)[0] if isinstance(thing, np.ndarray) else thing

    known = {id(found): found for found in map(owner, given)}
    return lambda thing: id(owner(thing)) not in known


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that the code mentions, also in its comprehensions and inner
    functions.
    """
    inner = (
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in names_in(constant)
    )
    return [*code.co_names, *inner]


def captured(function: Any) -> list[Any]:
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


def instances(*classes: type) -> list[list[Any]]:
    """For each class, all its objects.

    One pass over the heap takes tens of milliseconds, so it serves them all.
    """
    return instances_among(on_heap(*classes)[0], *classes)


def on_heap(*classes: type, generations: Iterable[int | None] = (None,)) -> tuple[list[Any], int]:
    """The objects of any of these classes, and how many objects were looked at.

    It is all one call of `list`, in which no other thread runs. One that is building a tuple fails
    with SystemError if anything else refers to that tuple.
    """
    things, sizes = list[Any](), list[int]()
    fill = map(things.extend, map(gc.get_objects, generations))
    empty = chain(map(sizes.append, map(len, [things])), map(list.clear, [things]))
    return list(
        chain(filter(None, fill), _of_classes(things, classes), filter(None, empty))
    ), sizes[0]


def instances_among(things: list[Any], *classes: type) -> list[list[Any]]:
    return [list(_of_classes(things, [kind])) for kind in classes]


def _of_classes(things: list[Any], classes: Iterable[type]) -> Iterator[Any]:
    family = list(classes)
    for kind in family:
        family += kind.__subclasses__()
    return compress(things, map(frozenset(family).__contains__, map(type, things)))
