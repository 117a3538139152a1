"""Python's own functions that reach into objects, copy them, or run code that is not recorded."""

import copy
import functools
import io
import operator
import re
import sys
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from mpiad.capture.dispatch import foreign, indexing, iteration, properties, unknown
from mpiad.capture.dispatch.handler_tools import with_parameters
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.reach import captured, names_in, newness, reachable
from mpiad.capture.numpy import numpy_calls
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable, type_of


def _get_item(session: Session, call: Call) -> object:
    return indexing.get_item(session, _as_an_operator(call, 2))


@with_parameters
def get_items(session: Session, call: Call, container: object, /) -> object:
    """The handler of an `operator.itemgetter`."""
    keys: Any = call.function.__reduce__()[1]
    calls = (Call(operator.getitem, (container, key), {}, call.site) for key in keys)
    items = [indexing.get_item(session, each) for each in calls]
    return items[0] if len(items) == 1 else tuple(items)


def _set_item(session: Session, call: Call) -> None:
    indexing.set_item(session, _as_an_operator(call, 3))


def _as_an_operator(call: Call, count: int) -> Call:
    """The call, if it does what the operator would. A method called by `super()` may not."""
    is_method = hasattr(call.function, "__objclass__")
    if len(call.args) != count or (is_method and type(call.args[0]) is not np.ndarray):
        raise Unsupported
    return call


def _getattr(session: Session, call: Call) -> object:
    thing = call.args[0] if call.args else None
    is_special = (
        isinstance(thing, np.ndarray) or session.shadow.knows(thing) or properties.has_any(thing)
    )
    if not is_special or len(call.args) < 2 or not hasattr(thing, call.args[1]):
        return call.run()
    return indexing.get_attribute(session, call._replace(args=call.args[:2]))


def _setattr(session: Session, call: Call) -> None:
    if len(call.args) == 3:
        indexing.set_attribute(session, call)
    else:
        call.run()


def _copy(session: Session, call: Call) -> object:
    is_array = bool(call.args) and isinstance(call.args[0], np.ndarray | np.generic)
    if is_array:
        return numpy_calls.copy(session, call) if session.touches(*call.args) else call.run()
    if any(id(thing) in session.shadow.tainted for thing in call.things):
        raise Unsupported
    return call.run()


def _deepcopy(session: Session, call: Call) -> object:
    """Make a deep copy, whose memo says which copy was made of what."""
    if len(call.args) != 1 or call.kwargs:
        raise Unsupported
    memo: dict[int, object] = {}
    result = copy.deepcopy(call.args[0], memo)
    session.tape.site = call.site
    for original in reachable(call.args, through_functions=False):
        duplicate = memo.get(id(original), original)
        cause = session.shadow.cause(original)
        if not cause or duplicate is original:
            continue
        are_arrays = is_representable(original) and is_representable(duplicate)
        if are_arrays and type_of(original) == type_of(duplicate):
            session.assign(duplicate, session.operand(original))
        else:
            reason = "mpiad cannot follow data through a copy of this object."
            session.lose(duplicate, [cause], reason)
    return result


def _next(session: Session, call: Call) -> object:
    foreign.meets(session, *call.args[:1])
    if not call.args:
        return call.run()
    iterator = call.args[0]
    if sources.is_unseen_generator(iterator):
        return unknown.resume(session, call)
    if isinstance(iterator, np.flatiter | io.IOBase):
        return next(iter(iteration.elements(session, iterator, call.site)), *call.args[1:])
    if id(iterator) in session.shadow.tainted or id(iterator) in session.shadow.derived:
        raise Unsupported
    return call.run()


def _calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mpiad."):
        frame = frame.f_back
    return frame


def with_the_callers_variables(session: Session, call: Call) -> object:
    """The handler of `numexpr.evaluate` and its kin.

    They look up the names in a string in the frame that calls them.
    """
    frame = _calling_frame()
    scope = dict(frame.f_locals)
    texts = (thing for thing in call.things if isinstance(thing, str))
    names = [name for text in texts for name in re.findall(r"\w+", text)]
    visible = [scope.get(name, frame.f_globals.get(name)) for name in names]

    @functools.wraps(call.function)
    def function(*_: object, **__: object) -> object:
        bound = functools.partial(call.function, *call.args, **call.kwargs)
        return eval("__mpiad_call__()", frame.f_globals, scope | {"__mpiad_call__": bound})

    widened = Call(function, (*call.args, *visible), call.kwargs, call.site)
    return unknown.call_unknown(session, widened)


def _evaluate(session: Session, call: Call) -> object:
    """The handler of `eval` and `exec`, whose code is not instrumented."""
    frame = _calling_frame()
    source, *scopes = call.args
    if not (scopes or call.kwargs):
        scopes = [frame.f_globals, frame.f_locals]
    name = call.function.__name__
    code = compile(source.strip(), "<string>", name) if isinstance(source, str | bytes) else source
    names = names_in(code)
    namespaces = [scope for scope in (*scopes, *call.kwargs.values()) if hasattr(scope, "get")]

    def named() -> list[object]:
        return [scope.get(name) for scope in namespaces for name in names]

    def run(*_: object) -> object:
        return call.function(source, *scopes, **call.kwargs)

    visible = named()
    modules = [x for x in (*visible, *map(sys.modules.get, names)) if sources.is_users_module(x)]
    visible += [vars(module).get(name) for module in modules for name in names]
    is_new = newness(reachable(visible))
    widened = Call(run, (source, *visible), {}, call.site)
    read = session.shadow.derived.about(code)
    found = read or lineage.of(session, widened.args) or lineage.of(session, map(captured, visible))
    written = visible if session.touches(*visible) else ()
    result = follow(session, widened, name, written, read=read)
    if call.function is exec and found:
        for thing in filter(lineage.is_inexact, reachable(named(), through_functions=False)):
            if is_new(thing):
                lineage.doubt(session, thing, found, "mpiad has no derivative for exec.")
    return result


HANDLERS: dict[object, Handler] = {
    **dict.fromkeys((operator.getitem, np.ndarray.__getitem__), _get_item),
    **dict.fromkeys((operator.setitem, np.ndarray.__setitem__), _set_item),
    getattr: _getattr,
    setattr: _setattr,
    copy.copy: _copy,
    copy.deepcopy: _deepcopy,
    **dict.fromkeys((next, GeneratorType.send, GeneratorType.__next__), _next),
    **dict.fromkeys((eval, exec), _evaluate),
}
