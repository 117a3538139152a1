"""Python's own functions that reach into objects, copy them, or run code that the recorder does not
see.
"""

import copy
import functools
import io
import operator
import re
import sys
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from mpiad.capture.dispatch import indexing, iteration, properties, unknown
from mpiad.capture.dispatch.signatures import with_parameters
from mpiad.capture.instrument import sources
from mpiad.capture.memory import lineage
from mpiad.capture.memory.reach import captured, names_in, newness, reachable
from mpiad.capture.numpy import numpy_calls
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable, type_of


def _get_item(session: Session, call: Call) -> Any:
    return indexing.get_item(session, _as_an_operator(call, 2))


@with_parameters
def get_items(session: Session, call: Call, container: Any, /) -> Any:
    """For an `operator.itemgetter`."""
    keys: Any = call.function.__reduce__()[1]
    items = [
        indexing.get_item(session, Call(operator.getitem, (container, key), {}, call.site))
        for key in keys
    ]
    return items[0] if len(items) == 1 else tuple(items)


def _set_item(session: Session, call: Call) -> Any:
    return indexing.set_item(session, _as_an_operator(call, 3))


def _as_an_operator(call: Call, count: int) -> Call:
    """Through `super()`, ndarray's method is not what the operator would do."""
    is_method = hasattr(call.function, "__objclass__")
    if len(call.args) != count or (is_method and type(call.args[0]) is not np.ndarray):
        raise Unsupported
    return call


def _getattr(session: Session, call: Call) -> Any:
    thing = call.args[0] if call.args else None
    is_special = (
        isinstance(thing, np.ndarray) or session.shadow.knows(thing) or properties.has_any(thing)
    )
    if not is_special or len(call.args) < 2 or not hasattr(thing, call.args[1]):
        return call.run()
    return indexing.get_attribute(session, call._replace(args=call.args[:2]))


def _setattr(session: Session, call: Call) -> Any:
    return indexing.set_attribute(session, call) if len(call.args) == 3 else call.run()


def _copy(session: Session, call: Call) -> Any:
    is_array = bool(call.args) and isinstance(call.args[0], np.ndarray | np.generic)
    if is_array:
        return numpy_calls.copy(session, call) if session.touches(*call.args) else call.run()
    if any(id(thing) in session.shadow.tainted for thing in call.things):
        raise Unsupported
    return call.run()


def _deepcopy(session: Session, call: Call) -> Any:
    """The memo says which copy was made of what."""
    if len(call.args) != 1 or call.kwargs:
        raise Unsupported
    memo: dict[int, Any] = {}
    result = copy.deepcopy(call.args[0], memo)
    session.tape.site = call.site
    for original in reachable(call.args, through_functions=False):
        duplicate, cause = memo.get(id(original), original), session.shadow.cause(original)
        if cause and duplicate is not original:
            if (
                is_representable(original)
                and is_representable(duplicate)
                and type_of(original) == type_of(duplicate)
            ):
                session.assign(duplicate, session.operand(original))
            else:
                session.lose(
                    duplicate, [cause], "mpiad cannot follow data through a copy of this object."
                )
    return result


def _next(session: Session, call: Call) -> Any:
    if call.args and sources.is_unseen_generator(call.args[0]):
        return unknown.resume(session, call)
    if call.args and isinstance(call.args[0], np.flatiter | io.IOBase):
        return next(iter(iteration.elements(session, call.args[0], call.site)), *call.args[1:])
    if call.args and (
        id(call.args[0]) in session.shadow.tainted or id(call.args[0]) in session.shadow.derived
    ):
        raise Unsupported
    return call.run()


def _calling_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mpiad."):
        frame = frame.f_back
    return frame


def with_the_callers_variables(session: Session, call: Call) -> Any:
    """For `numexpr.evaluate` and its kin, which look up the names in a string in the frame that
    calls them.
    """
    frame = _calling_frame()
    scope = dict(frame.f_locals)
    names = [
        name for text in call.things if isinstance(text, str) for name in re.findall(r"\w+", text)
    ]
    visible = [scope.get(name, frame.f_globals.get(name)) for name in names]

    @functools.wraps(call.function)
    def function(*_: Any, **__: Any) -> Any:
        bound = functools.partial(call.function, *call.args, **call.kwargs)
        return eval("__mpiad_call__()", frame.f_globals, scope | {"__mpiad_call__": bound})

    return unknown.call_unknown(
        session, Call(function, (*call.args, *visible), call.kwargs, call.site)
    )


def _evaluate(session: Session, call: Call) -> Any:
    """`eval` and `exec` run code that is not instrumented, in the frame that calls them."""
    frame = _calling_frame()
    source, *scopes = call.args
    if not (scopes or call.kwargs):
        scopes = [frame.f_globals, frame.f_locals]
    code = (
        compile(source.strip(), "<string>", call.function.__name__)
        if isinstance(source, str | bytes)
        else source
    )
    names, scopes_given = (
        names_in(code),
        [scope for scope in (*scopes, *call.kwargs.values()) if hasattr(scope, "get")],
    )
    visible = [scope.get(name) for scope in scopes_given for name in names]
    modules = [
        thing
        for thing in (*visible, *map(sys.modules.get, names))
        if sources.is_users_module(thing)
    ]
    visible += [vars(module).get(name) for module in modules for name in names]
    is_new = newness(reachable(visible))
    widened = Call(
        lambda *_: call.function(source, *scopes, **call.kwargs), (source, *visible), {}, call.site
    )
    read = session.shadow.derived.about(code)
    found = read or lineage.of(session, widened.args) or lineage.of(session, map(captured, visible))
    result = unknown.follow(
        session,
        widened,
        call.function.__name__,
        visible if session.touches(*visible) else (),
        read=read,
    )
    if call.function is exec and found:
        made = [scope.get(name) for scope in scopes_given for name in names]
        for thing in filter(lineage.is_inexact, reachable(made, through_functions=False)):
            if is_new(thing):
                lineage.doubt(session, thing, found, "mpiad has no derivative for exec.")
    return result


HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys((operator.getitem, np.ndarray.__getitem__), _get_item),
    **dict.fromkeys((operator.setitem, np.ndarray.__setitem__), _set_item),
    getattr: _getattr,
    setattr: _setattr,
    copy.copy: _copy,
    copy.deepcopy: _deepcopy,
    **dict.fromkeys((next, GeneratorType.send, GeneratorType.__next__), _next),
    **dict.fromkeys((eval, exec), _evaluate),
}
