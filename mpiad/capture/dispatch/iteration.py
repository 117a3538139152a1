"""Iterating over arrays, which makes numbers that no other hook sees, and marking iterations."""

import io
import itertools
import sys
from collections.abc import Callable, Iterator, MappingView
from gc import get_count
from typing import Any

import numpy as np

from mpiad.capture.dispatch import following, foreign, interruptions, unknown
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.dispatch.packages import package_of
from mpiad.capture.instrument import sources
from mpiad.capture.instrument.rewriting import Pattern
from mpiad.capture.jax import nodes as jax_nodes
from mpiad.capture.memory import lineage
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.numpy import records
from mpiad.capture.python import integers, keys, text
from mpiad.capture.session import Call, Session
from mpiad.errors import Site
from mpiad.runtime.garbage import YOUNG_OBJECTS
from mpiad.trace import sites
from mpiad.trace.tape import Marker

_END = NotImplemented
_COMMON = frozenset({range, list, tuple, zip, enumerate})
# The packages whose iterators hand on the very objects that they were given.
_HANDING_ON = {"tqdm", "rich", *sys.stdlib_module_names} - {"array", "ctypes", "_ctypes"}


def elements(session: Session, iterable: Any, site: Site) -> Any:
    """Something that iterates as `iterable` does, with the shadow of each element."""
    if type(iterable) in _COMMON:
        return iterable
    foreign.meets(session, iterable)
    method = getattr(type(iterable), "__iter__", None)
    if isinstance(iterable, dict | set | frozenset | MappingView):
        doubted = keys.merged(session, iterable, site)
        if doubted:
            return doubted
    if isinstance(iterable, str):
        has_lineage = id(iterable) in session.shadow.derived
        return text.characters(session, iterable) if has_lineage else iterable
    if isinstance(iterable, io.IOBase) and id(iterable) not in session.shadow.tainted:
        return text.lines(session, iterable)
    if isinstance(iterable, np.ndarray):
        if iterable.ndim == 1 and lineage.own(session.shadow, iterable):
            return integers.items(session, iterable, site)
        if iterable.ndim == 1 and iterable.dtype in TRACKED_DTYPES:
            return _numbers(session, iterable, iter(iterable), itertools.count(), site)
        is_opaque = (
            iterable.ndim == 1
            and not records.are_records(iterable)
            and session.shadow.find(iterable) is not None
        )
    elif is_a_record(session, iterable):
        return [field(session, iterable, name, site) for name in iterable.dtype.names]
    elif isinstance(iterable, np.flatiter) and iterable.base.dtype in TRACKED_DTYPES:
        array = iterable.base
        indices = itertools.islice(np.ndindex(array.shape), iterable.index, None)
        return _numbers(session, array, iterable, indices, site)
    elif id(iterable) in session.shadow.jax_arrays:
        return jax_nodes.record(session, Call(list, (iterable,), {}, site))
    elif sources.is_unseen_generator(iterable):
        call = Call(next, (iterable, _END), {}, site)
        return _until_the_end(lambda: foreign.watched(session, unknown.resume, session, call))
    elif sources.is_instrumented(method) and not hasattr(iterable, "__next__"):
        return elements(session, iter(iterable), site)
    elif following.is_followed(method) and id(iterable) not in session.shadow.tainted:
        found = following.special(session, Call(iter, (iterable,), {}, site), method, iterable)
        return iterable if found is NotImplemented else found
    else:
        is_opaque = id(iterable) in session.shadow.tainted or id(iterable) in session.shadow.derived
        is_opaque = is_opaque or (_makes_items(iterable) and session.touches(iterable))
    return _lost(session, iterable, iter(iterable), site) if is_opaque else iterable


def _makes_items(iterable: object) -> bool:
    """Whether code that is not instrumented may compute the items, or copy them."""
    names = ("__iter__", "__next__", "__getitem__")
    methods = filter(None, (getattr(type(iterable), name, None) for name in names))
    packages = {package_of(method) for method in methods if not sources.is_instrumented(method)}
    return isinstance(iterable, memoryview) or not packages <= _HANDING_ON


def element(session: Session, array: np.ndarray, index: Any, site: Site) -> Any:
    """`array[index]`, where that is one number."""
    array = np.asarray(array)
    session.tape.site = site
    if session.numbers and (buffer := session.shadow.find(array)):
        number = session.numbers.read(array, buffer, index, sites.site_number(site))
        if number is not None:
            return number
    key = (*index, ...) if type(index) is tuple else (index, ...)
    return session.assign(array[index], session.shadow.read(array[key]))


def is_a_record(session: Session, thing: object) -> bool:
    """Whether this is an element of a structured array, whose fields can be followed."""
    is_void = type(thing) is np.void and id(thing) not in session.shadow.tainted
    return is_void and records.are_records(thing)


def field(session: Session, record: Any, name: str, site: Site) -> Any:
    """`record[name]`, for a structured array or one of its elements."""
    view = np.asarray(record)[name]
    is_number = view.ndim == 0 and view.dtype in TRACKED_DTYPES
    return element(session, view, (), site) if is_number else record[name]


def unpack(session: Session, value: object, pattern: Pattern, site: Site) -> Any:
    """Apply `elements` at every level of a target such as `(x, y), *rest`."""
    items = elements(session, value, site)
    if not pattern or not any(isinstance(inner, tuple) for inner in pattern):
        return items
    items = list(items)
    star = pattern.index(...) if ... in pattern else len(pattern)
    for position, inner in enumerate(pattern):
        index = position if position < star else position - len(pattern)
        if isinstance(inner, tuple) and -len(items) <= index < len(items):
            items[index] = unpack(session, items[index], inner, site)
    return items


def loop(
    session: Session, iterable: object, pattern: Pattern, site: Site, is_counted: bool = False
) -> Iterator[Any]:
    """The items of a `for` loop, with a marker on the tape between its iterations."""
    iterator = iter(elements(session, iterable, site))
    return _marked(session, iterator, pattern, site, Marker(object(), is_counted))


def _marked(
    session: Session, iterator: Iterator[object], pattern: Pattern, site: Site, marker: Marker
) -> Iterator[object]:
    mark = session.tape.mark
    mark(marker)
    for item in iterator:
        yield unpack(session, item, pattern, site) if pattern else item
        if get_count()[0] > YOUNG_OBJECTS or interruptions.PENDING:
            interruptions.safe_point()
        mark(marker)


def _numbers(
    session: Session,
    array: np.ndarray,
    numbers: Iterator[object],
    indices: Iterator[object],
    site: Site,
) -> Iterator[object]:
    """The array's elements. The shadow is asked for each, since the loop may write to it."""
    for index, number in zip(indices, numbers):
        is_tracked = type(number) in SCALAR_TYPES and session.shadow.find(array)  # Or is masked.
        yield element(session, array, index, site) if is_tracked else number


def _lost(
    session: Session, source: object, iterator: Iterator[object], site: Site
) -> Iterator[object]:
    """The items of an iterator that computes them from tracked data, unseen."""
    call = Call(lambda _: next(iterator, _END), (source,), {}, site)
    what = f"iterating over a {type(source).__name__}"

    def advance() -> object:
        return integers.from_bytes(session, source, follow(session, call, what))

    return _until_the_end(advance)


def _until_the_end(advance: Callable[[], object]) -> Iterator[object]:
    while (item := advance()) is not _END:
        yield item
