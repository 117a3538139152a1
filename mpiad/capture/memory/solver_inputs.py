"""What a solver with no rule hands to the user's functions.

It depends on what they returned, and they may keep it.
"""

from functools import partial, wraps
from typing import Any

from mpiad.capture.instrument import sources
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.session import Call, Session, fresh
from mpiad.trace.tape import Value


def losing(session: Session, call: Call, causes: list[Value], reason: str) -> Call:
    """The call, with its functions wrapped so that their arguments are lost.

    That begins at the moment when the solver has met tracked data.
    """
    start = session.tape.position()
    is_new = newness(reachable(call.things))

    def lost(thing: object) -> object:
        if type(thing) in SCALAR_TYPES and is_new(thing):
            thing = fresh(thing)
        for part in filter(is_new, reachable([thing], through_functions=False)):
            session.lose(part, causes, reason)
        return thing

    def watched(function: Any) -> object:
        is_users = sources.is_instrumented(getattr(function, "__func__", function))
        if not is_users and type(function) is not partial:
            return function

        @wraps(function)
        def callback(*args: object, **kwargs: object) -> object:
            nonlocal causes, start
            if session.is_over:
                return function(*args, **kwargs)
            if touched := session.tape.touched_since(start):
                causes = [session.shadow.depend([*causes, *touched])]
            if causes:
                session.tape.site = call.site
                args = tuple(map(lost, args))
                kwargs = {name: lost(thing) for name, thing in kwargs.items()}
            start = session.tape.position()
            return function(*args, **kwargs)

        return callback

    args = tuple(map(watched, call.args))
    kwargs = {name: watched(thing) for name, thing in call.kwargs.items()}
    return call._replace(args=args, kwargs=kwargs)
