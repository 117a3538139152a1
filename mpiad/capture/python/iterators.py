"""Python's containers and iterators.

They hand on the very objects that they are given, and some look at them.
"""

import collections
import functools
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from mpiad.capture.dispatch import indexing, iteration, operators
from mpiad.capture.dispatch.handler_tools import with_parameters
from mpiad.capture.python import keys, text
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.typing import UserFunction

T = TypeVar("T")


def _iterating(session: Session, call: Call) -> object:
    """The handler of a function that iterates over its arguments."""
    kwargs = dict(call.kwargs)
    if "iterable" in kwargs:
        kwargs["iterable"] = iteration.elements(session, kwargs["iterable"], call.site)
    args = [iteration.elements(session, arg, call.site) for arg in call.args]
    return call.function(*args, **kwargs)


def _method(handler: Handler) -> Handler:
    """Adapt a handler to a method, which does not iterate over its own container."""

    def of_a_method(session: Session, call: Call) -> object:
        bound = functools.partial(call.function, *call.args[:1])
        return handler(session, call._replace(function=bound, args=call.args[1:]))

    return of_a_method


def class_handler(cls: Any) -> Handler | None:
    """The handler of a class that is made as the built-in container that it inherits from is."""
    bases: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
    for base in bases:
        if cls.__new__ is base.__new__ and cls.__init__ is base.__init__:
            return HANDLERS[base]
    return None


def _pairs(session: Session, call: Call) -> object:
    """The handler of `dict` and its kin, which unpack what they iterate over."""
    if len(call.args) != 1:
        return call.run()
    start = keys.building(session)
    source = call.args[0]
    if hasattr(source, "keys"):
        pairs = indexing.entries(session, source, call.site)
        # An update may overwrite entries.
        for key in pairs if isinstance(call.function, functools.partial) else ():
            keys.offered(session, key)
    else:
        rows = iteration.loop(session, source, None, call.site)
        pairs = (_offering(session, pair, call) for pair in rows)
    return _built(session, call, call.function(pairs, **call.kwargs), start)


def _offering(session: Session, pair: object, call: Call) -> list[object]:
    parts = list(iteration.elements(session, pair, call.site))
    return [*(keys.offered(session, key) for key in parts[:1]), *parts[1:]]


def _built(session: Session, call: Call, result: T, start: int) -> T:
    """Note that the call has filled a container: its result, or else the method's object."""
    container: object = result
    if result is None and isinstance(call.function, functools.partial):
        container = call.function.args[0]
    keys.built(session, container if isinstance(container, dict | set | frozenset) else (), start)
    return result


def _offered(session: Session, iterable: object, call: Call) -> Iterable[object]:
    return (keys.offered(session, key) for key in iteration.elements(session, iterable, call.site))


def _from_keys(session: Session, call: Call) -> object:
    start = keys.building(session)
    offered = [list(_offered(session, iterable, call)) for iterable in call.args[:1]]
    return _built(session, call, call.function(*offered, *call.args[1:], **call.kwargs), start)


@with_parameters
def _count(session: Session, call: Call, counter: object, iterable: object, /) -> None:
    start = keys.building(session)
    call.function(counter, _offered(session, iterable, call))
    keys.built(session, counter, start)


def join(session: Session, call: Call) -> object:
    return text.join(session, call, lambda parts: iteration.elements(session, parts, call.site))


def _array_iterator(session: Session, call: Call) -> object:
    return iter(iteration.elements(session, call.args[0], call.site))


def _ndenumerate(session: Session, call: Call) -> object:
    if len(call.args) != 1 or type(array := call.args[0]) is not np.ndarray:
        raise Unsupported
    return zip(np.ndindex(array.shape), iteration.elements(session, array.flat, call.site))


def _reversed(session: Session, call: Call) -> object:
    if len(call.args) == 1 and isinstance(call.args[0], np.ndarray) and call.args[0].ndim == 1:
        return iter(iteration.elements(session, call.args[0][::-1], call.site))
    return call.run()


def _chain_from_iterable(session: Session, call: Call) -> object:
    return call.function(iteration.elements(session, inner, call.site) for inner in call.args[0])


@with_parameters
def _starmap(session: Session, call: Call, function: UserFunction, rows: object, /) -> object:
    marked = iteration.loop(session, rows, None, call.site)
    unpacked = (iteration.elements(session, row, call.site) for row in marked)
    return itertools.starmap(function, unpacked)


@with_parameters
def _reduce(
    session: Session,
    call: Call,
    function: UserFunction,
    iterable: object,
    /,
    *initial: Any,
    **named: Any,
) -> object:
    items = iteration.elements(session, iterable, call.site)
    return functools.reduce(function, items, *initial, **named)


# These decide by the values of what they are given, where no guard sees it.


def _compared(session: Session, call: Call, thing: T) -> T:
    """Note that the path depends on the thing's value, unless it is compared by identity."""
    kind: Any = type(thing)
    if kind.__eq__ is not object.__eq__:
        session.depends_on([thing], call.site)
    return thing


def _tested(session: Session, call: Call, thing: T) -> T:
    """Note that the path depends on whether a number or an array is true.

    Whether anything else is, such as a list or a request, does not depend on the data that it
    holds.
    """
    if isinstance(thing, float | complex | np.inexact | np.ndarray):
        if np.size(thing) == 1 and not thing:  # Only zero is in doubt.
            operators.truth(session, thing, call.site)
        _compared(session, call, thing)
    return thing


def _looking(look: Callable[[Session, Call, object], object]) -> Handler:
    """A handler for a function that compares or tests each element of its arguments."""

    def handler(session: Session, call: Call) -> object:
        each = functools.partial(look, session, call)
        args = [map(each, iteration.elements(session, x, call.site)) for x in call.args]
        return call.function(*args, **call.kwargs)

    return handler


def _collecting(session: Session, call: Call) -> object:
    """The handler of a function that puts the elements of its arguments in a set."""
    start = keys.building(session)
    result = _looking(lambda *args: keys.offered(session, _compared(*args)))(session, call)
    return _built(session, call, result, start)


@with_parameters
def _member(session: Session, call: Call, container: set[object], item: object, /) -> None:
    call.function(container, _compared(session, call, item))
    if call.function is set.add and keys.is_watched(session, item):
        keys.stored(session, container, item)


@with_parameters
def _filter(
    session: Session, call: Call, predicate: UserFunction | None, iterable: object, /
) -> object:
    def holds(item: object) -> object:
        return _tested(session, call, item if predicate is None else predicate(item))

    return call.function(holds, iteration.elements(session, iterable, call.site))


@with_parameters
def _compress(session: Session, call: Call, data: object, selectors: object) -> object:
    flags = iteration.elements(session, selectors, call.site)
    tested = (_tested(session, call, flag) for flag in flags)
    return itertools.compress(iteration.elements(session, data, call.site), tested)


@with_parameters
def _groupby(
    session: Session, call: Call, iterable: object, key: UserFunction | None = None
) -> object:
    def compared(item: object) -> object:
        return _compared(session, call, item if key is None else key(item))

    return itertools.groupby(iteration.elements(session, iterable, call.site), compared)


def _sorting(session: Session, call: Call) -> object:
    """The handler of `sorted` and `list.sort`. Only the keys decide, and not the whole items.

    So particles that are sorted by their numbers stay in that order however they move.
    """
    key = call.kwargs.get("key")
    is_descending = bool(call.kwargs.get("reverse"))
    found: list[Any] = []

    def compared(item: object) -> object:
        found.append(item if key is None else key(item))
        session.depends_on(found[-1:], call.site)
        return found[-1]

    keyed = call._replace(kwargs=call.kwargs | {"key": compared})
    result = _iterating(session, keyed) if call.function is sorted else keyed.run()
    firsts = list(map(operators.leading, found))
    if all(isinstance(x, int | float | np.floating) for x in firsts) and session.touches(*firsts):
        for first, second in itertools.pairwise(sorted(found, reverse=is_descending)):
            operators.ordered(session, first, second, is_descending, call.site)
    return result


def _searching(session: Session, call: Call) -> object:
    session.depends_on(call.things, call.site)
    is_index = call.args[1:] and call.function.__name__ == "index"
    if is_index and keys.is_watched(session, call.args[1]):
        items, item = call.args[:2]
        equal = functools.partial(keys.found_equal, session, call.site)
        keys.contained(session, items, item, item in items, equal, call.site)
    return call.run()


def heap(session: Session, call: Call) -> object:
    """The handler of `heapq`. A heap may be large, so only what enters or leaves is looked at."""
    result = call.run()
    is_whole = "heapify" in call.function.__name__
    session.depends_on(call.args if is_whole else [result, *call.args[1:]], call.site)
    return result


_ITERATING = (
    *(list, tuple, deque, iter, enumerate, zip, map, getattr(itertools, "batched", iter)),
    *(itertools.chain, itertools.cycle, itertools.islice, itertools.pairwise, itertools.product),
    *(itertools.tee, itertools.zip_longest, itertools.permutations, itertools.combinations),
    itertools.combinations_with_replacement,
)
_EXTENDING = (
    *(list.__init__, list.extend, list.__iadd__, tuple.__new__),
    *(deque.__init__, deque.extend, deque.extendleft),
)
_UPDATING = (dict.__init__, dict.update, OrderedDict.__init__, OrderedDict.update, defaultdict)
_SEARCHING = (
    *(list.index, list.count, list.remove, tuple.index, tuple.count),
    *(deque.index, deque.count, deque.remove),
)
_FILTERING = (filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
_COMBINING = [
    method
    for kind in (set, frozenset)
    for name, method in vars(kind).items()
    if name.startswith(
        ("__init__", "update", "union", "intersection", "difference", "symmetric_difference", "is")
    )
]

# These run whether or not their arguments are tracked now: an iterator may yield tracked data
# later.
HANDLERS: dict[object, Handler] = {
    **dict.fromkeys(_ITERATING, _iterating),
    **dict.fromkeys(_EXTENDING, _method(_iterating)),
    **dict.fromkeys((dict, OrderedDict), _pairs),
    **dict.fromkeys(_UPDATING, _method(_pairs)),
    **dict.fromkeys((set, frozenset), _collecting),
    **dict.fromkeys(_COMBINING, _method(_collecting)),
    **dict.fromkeys((set.add, set.discard, set.remove), _member),
    **dict.fromkeys((any, all), _looking(_tested)),
    **dict.fromkeys(_FILTERING, _filter),
    **dict.fromkeys((sorted, list.sort), _sorting),
    **dict.fromkeys(_SEARCHING, _searching),
    vars(collections)["_count_elements"]: _count,
    dict.fromkeys: _from_keys,
    reversed: _reversed,
    functools.reduce: _reduce,
    itertools.chain.from_iterable: _chain_from_iterable,
    itertools.compress: _compress,
    itertools.groupby: _groupby,
    itertools.starmap: _starmap,
    np.ndenumerate: _ndenumerate,
    np.ndarray.__iter__: _array_iterator,
}
# The position and the name of the argument that holds a function.
FUNCTION_ARGUMENTS: dict[int, tuple[int | None, str]] = {
    **dict.fromkeys(
        map(id, (map, *_FILTERING, functools.reduce, itertools.starmap)), (0, "function")
    ),
    id(itertools.accumulate): (1, "func"),
    id(itertools.groupby): (1, "key"),
    **dict.fromkeys(map(id, (sorted, list.sort, max, min)), (None, "key")),
}
