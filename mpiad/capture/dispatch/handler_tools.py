"""Tools for writing a handler: binding a call's arguments, and giving up on its result.

A handler takes the session and a call that has not run. It makes the real call, notes on the tape
what that has computed, and returns the real result. If it has no rule for these arguments, it
raises `Unsupported` before the call has run, or calls `give_up` after.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.memory.buffers import origin
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.trace.tape import Value

T = TypeVar("T")

# The names that NumPy and SciPy give to a function's first array.
_SOURCE_NAMES = ("a", "ar", "arr", "array", "ary", "m", "object", "x")


def recast(call: Call, /, *args: object, **kwargs: object) -> Call:
    """The same real call, described by other arguments."""

    def function(*_: object, **__: object) -> object:
        return call.run()

    function.__qualname__ = name_of(call.function)
    function.__module__ = "builtins"
    return Call(function, args, kwargs, call.site)


def with_parameters(function: Callable[..., object]) -> Handler:
    """Make a handler of a function that takes the session, the call, and the call's arguments.

    A call that does not fit the function's parameters is unsupported.
    """
    signature = inspect.signature(function)

    @functools.lru_cache(maxsize=256)
    def accepts(positional: int, *keywords: str) -> bool:
        try:
            signature.bind(*[None] * (2 + positional), **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def handler(session: Session, call: Call) -> object:
        if not accepts(len(call.args), *call.kwargs):
            raise Unsupported
        return function(session, call, *call.args, **call.kwargs)

    return handler


def of_one_source(session: Session, call: Call) -> Call:
    """The call with its array as the first argument, even if that was given by name.

    The call is unsupported if any other argument is tracked.
    """
    name = None if call.args else next(filter(call.kwargs.__contains__, _SOURCE_NAMES), None)
    if name:
        kwargs = dict(call.kwargs)
        call = call._replace(args=(kwargs.pop(name),), kwargs=kwargs)
    if not call.args or session.touches(*call.things[1:]):
        raise Unsupported
    return call


def as_list(result: object) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def all_views(results: Sequence[object], things: Sequence[object]) -> bool:
    """Whether each result is a view of one of the things, and so is known to the shadow already."""
    if len(results) == 1 and things and type(results[0]) is ndarray is type(things[0]):
        base = results[0].base
        if type(base) is ndarray and (base is things[0] or base is things[0].base):
            return True
        if base is None and len(things) == 1:
            return results[0] is origin(things[0])[0]
    owners = {id(origin(thing)[0]) for thing in things if isinstance(thing, ndarray)}
    return all(
        isinstance(result, ndarray) and id(origin(result)[0]) in owners for result in results
    )


def give_up(session: Session, call: Call, result: T, causes: Sequence[Value], why: str = "") -> T:
    """Mark as lost the result of a call that has run, and turns out to have no rule."""
    reason = why or f"mpiad has no derivative for this use of {name_of(call.function)}."
    for thing in reachable([result], through_functions=False):
        session.lose(thing, causes, reason)
    session.unguardable(causes)
    return result


def give_up_on_new(
    session: Session, call: Call, result: T, why: str = "", sparing: Sequence[object] = ()
) -> T:
    """Like `give_up`, for a result that may hold the call's own arguments. Those are spared."""
    is_new = newness(reachable([*call.things, *sparing]))
    parts = reachable([result], through_functions=False)
    causes = session.causes(call.things)
    reason = why or f"mpiad has no derivative for this use of {name_of(call.function)}."
    for thing in filter(is_new, parts):
        session.lose(thing, causes, reason)
    session.unguardable(causes)
    return result


@contextmanager
def overwriting(session: Session, call: Call, may: bool) -> Iterator[None]:
    """Mark as lost the arguments that the block changes, if they `may` serve as work space."""
    before = unknown.snapshots(call.things) if may else []
    causes = session.causes(call.things) if may else []
    yield
    for array in unknown.changed(before):
        session.lose(array, causes, f"{name_of(call.function)} has used it as work space.")
