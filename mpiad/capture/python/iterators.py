"""Python's containers and iterators.

They hand on the very objects that they are given, and some look at them.
"""

import collections
import functools
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from mpiad.capture.dispatch import indexing, iteration, operators
from mpiad.capture.dispatch.signatures import with_parameters
from mpiad.capture.python import keys, text
from mpiad.capture.session import Call, Handler, Session, Unsupported


def _iterating(session: Session, call: Call) -> Any:
    kwargs = {
        k: iteration.elements(session, v, call.site) if k == "iterable" else v
        for k, v in call.kwargs.items()
    }
    return call.function(
        *(iteration.elements(session, arg, call.site) for arg in call.args), **kwargs
    )


def _method(handler: Handler) -> Handler:
    """For a method, which does not iterate over its own container."""
    return lambda session, call: handler(
        session,
        call._replace(
            function=functools.partial(call.function, *call.args[:1]), args=call.args[1:]
        ),
    )


def class_handler(cls: Any) -> Handler | None:
    """For a class that is made as the built-in container that it inherits from is."""
    bases: tuple[Any, ...] = (list, tuple, set, frozenset, deque)
    return next(
        (HANDLERS[b] for b in bases if cls.__new__ is b.__new__ and cls.__init__ is b.__init__),
        None,
    )


def _pairs(session: Session, call: Call) -> Any:
    """For `dict` and its kin, which unpack what they iterate over."""
    if len(call.args) != 1:
        return call.run()
    start, source = keys.building(session), call.args[0]
    if hasattr(source, "keys"):
        pairs = indexing.entries(session, source, call.site)
        # An update may overwrite entries.
        for key in pairs if isinstance(call.function, functools.partial) else ():
            keys.offered(session, key)
    else:
        pairs = (
            _offering(session, pair, call)
            for pair in iteration.loop(session, source, None, call.site)
        )
    return _built(session, call, call.function(pairs, **call.kwargs), start)


def _offering(session: Session, pair: Any, call: Call) -> list[Any]:
    parts = list(iteration.elements(session, pair, call.site))
    return [*(keys.offered(session, key) for key in parts[:1]), *parts[1:]]


def _built(session: Session, call: Call, result: Any, start: int) -> Any:
    """The container is the result, or else the object of the method."""
    container = (
        call.function.args[0]
        if result is None and isinstance(call.function, functools.partial)
        else result
    )
    keys.built(session, container if isinstance(container, dict | set | frozenset) else (), start)
    return result


def _from_keys(session: Session, call: Call) -> Any:
    start = keys.building(session)
    offered = [
        [keys.offered(session, key) for key in iteration.elements(session, x, call.site)]
        for x in call.args[:1]
    ]
    return _built(session, call, call.function(*offered, *call.args[1:], **call.kwargs), start)


@with_parameters
def _count(session: Session, call: Call, counter: Any, iterable: Any, /) -> None:
    start = keys.building(session)
    call.function(
        counter,
        (keys.offered(session, key) for key in iteration.elements(session, iterable, call.site)),
    )
    keys.built(session, counter, start)


def join(session: Session, call: Call) -> Any:
    return text.join(session, call, lambda parts: iteration.elements(session, parts, call.site))


def _ndenumerate(session: Session, call: Call) -> Any:
    if len(call.args) != 1 or type(array := call.args[0]) is not np.ndarray:
        raise Unsupported
    return zip(np.ndindex(array.shape), iteration.elements(session, array.flat, call.site))


def _reversed(session: Session, call: Call) -> Any:
    if len(call.args) == 1 and isinstance(call.args[0], np.ndarray) and call.args[0].ndim == 1:
        return iter(iteration.elements(session, call.args[0][::-1], call.site))
    return call.run()


def _chain_from_iterable(session: Session, call: Call) -> Any:
    return call.function(iteration.elements(session, inner, call.site) for inner in call.args[0])


@with_parameters
def _starmap(session: Session, call: Call, function: Any, rows: Any, /) -> Any:
    unpacked = (
        iteration.elements(session, row, call.site)
        for row in iteration.loop(session, rows, None, call.site)
    )
    return itertools.starmap(function, unpacked)


@with_parameters
def _reduce(
    session: Session, call: Call, function: Any, iterable: Any, /, *initial: Any, **named: Any
) -> Any:
    return functools.reduce(
        function, iteration.elements(session, iterable, call.site), *initial, **named
    )


# These decide by the values of what they are given, where no guard sees it.


def _compared(session: Session, call: Call, thing: Any) -> Any:
    kind: Any = type(thing)
    if kind.__eq__ is not object.__eq__:
        session.depends_on([thing], call.site)
    return thing


def _tested(session: Session, call: Call, thing: Any) -> Any:
    """Whether anything else is true, such as a list or a request, does not depend on the data that
    it holds.
    """
    if isinstance(thing, float | complex | np.inexact | np.ndarray):
        if np.size(thing) == 1 and not thing:  # Only zero is in doubt.
            operators.truth(session, thing, call.site)
        _compared(session, call, thing)
    return thing


def _looking(look: Callable[[Session, Call, Any], Any]) -> Handler:
    """For a function that compares or tests each element of its arguments."""

    def handler(session: Session, call: Call) -> Any:
        each = functools.partial(look, session, call)
        return call.function(
            *(map(each, iteration.elements(session, x, call.site)) for x in call.args),
            **call.kwargs,
        )

    return handler


def _collecting(session: Session, call: Call) -> Any:
    """For a function that puts the elements of its arguments in a set."""
    start = keys.building(session)
    result = _looking(lambda *args: keys.offered(session, _compared(*args)))(session, call)
    return _built(session, call, result, start)


@with_parameters
def _member(session: Session, call: Call, container: Any, item: Any, /) -> Any:
    call.function(container, _compared(session, call, item))
    if call.function is set.add and keys.is_watched(session, item):
        keys.stored(session, container, item)


@with_parameters
def _filter(session: Session, call: Call, predicate: Any, iterable: Any, /) -> Any:
    def holds(item: Any) -> Any:
        return _tested(session, call, item if predicate is None else predicate(item))

    return call.function(holds, iteration.elements(session, iterable, call.site))


@with_parameters
def _compress(session: Session, call: Call, data: Any, selectors: Any) -> Any:
    tested = (
        _tested(session, call, item) for item in iteration.elements(session, selectors, call.site)
    )
    return itertools.compress(iteration.elements(session, data, call.site), tested)


@with_parameters
def _groupby(session: Session, call: Call, iterable: Any, key: Any = None) -> Any:
    def compared(item: Any) -> Any:
        return _compared(session, call, item if key is None else key(item))

    return itertools.groupby(iteration.elements(session, iterable, call.site), compared)


def _sorting(session: Session, call: Call) -> Any:
    """Particles that are sorted by their numbers stay in that order however they move."""
    key, is_descending, found = (
        call.kwargs.get("key"),
        bool(call.kwargs.get("reverse")),
        list[Any](),
    )

    def compared(item: Any) -> Any:
        found.append(item if key is None else key(item))
        session.depends_on(found[-1:], call.site)
        return found[-1]

    keyed = call._replace(kwargs=call.kwargs | {"key": compared})
    result = _iterating(session, keyed) if call.function is sorted else keyed.run()
    firsts = list(map(operators.leading, found))
    if all(isinstance(x, int | float | np.floating) for x in firsts) and session.touches(*firsts):
        for pair in itertools.pairwise(sorted(found, reverse=is_descending)):
            operators.ordered(session, *pair, is_descending, call.site)
    return result


def _searching(session: Session, call: Call) -> Any:
    session.depends_on(call.things, call.site)
    if (
        call.args[1:]
        and call.function.__name__ == "index"
        and keys.is_watched(session, call.args[1])
    ):
        items, item = call.args[:2]
        keys.contained(
            session,
            items,
            item,
            item in items,
            functools.partial(keys.found_equal, session, call.site),
            call.site,
        )
    return call.run()


def heap(session: Session, call: Call) -> Any:
    """Only what enters or leaves the heap is looked at, since it may be large."""
    result = call.run()
    session.depends_on(
        call.args if "heapify" in call.function.__name__ else [result, *call.args[1:]], call.site
    )
    return result


_ITERATING = (
    *(list, tuple, deque, iter, enumerate, zip, map),
    *(
        itertools.chain,
        itertools.cycle,
        itertools.islice,
        itertools.pairwise,
        itertools.product,
        itertools.tee,
    ),
    *(
        itertools.combinations,
        itertools.combinations_with_replacement,
        itertools.permutations,
        itertools.zip_longest,
    ),
    getattr(itertools, "batched", iter),
)
_EXTENDING = (
    list.__init__,
    list.extend,
    list.__iadd__,
    tuple.__new__,
    deque.__init__,
    deque.extend,
    deque.extendleft,
)
_UPDATING = (dict.__init__, dict.update, OrderedDict.__init__, OrderedDict.update, defaultdict)
_SEARCHING = (
    list.index,
    list.count,
    list.remove,
    tuple.index,
    tuple.count,
    deque.index,
    deque.count,
    deque.remove,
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
HANDLERS: dict[Any, Handler] = {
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
    np.ndarray.__iter__: lambda session, call: iter(
        iteration.elements(session, call.args[0], call.site)
    ),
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
