"""Telling the watchdog which mpi4py call a recorded program is in, and whom that waits for."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mpiad.capture.mpi import persistent
from mpiad.capture.mpi.messages import TIMES_A_CALL
from mpiad.capture.session import Call, Handler, Session
from mpiad.errors import Site
from mpiad.runtime import backend
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.runtime.watchdog import PollingStreak

_ENVELOPE = ("dest", "sendtag", "source", "recvtag", "tag", "root")
_IN_ENVELOPES = (int, np.integer, MPI.Comm)
_INTEGERS = frozenset({int})
_POLLS = ("test", "get_status", "iprobe", "improbe")
_MOST_REQUESTS_SHOWN = 8


class _Summary(NamedTuple):
    """A call as a report shows it."""

    name: str
    envelope: dict[str, object]
    site: Site | None = None

    def __str__(self) -> str:
        arguments = ", ".join(
            f"{name}={_spelt(name, value)}" for name, value in self.envelope.items()
        )
        return f"{self.name}({arguments})" + (f" of {self.site}" if self.site else "")


def watched(
    plain: Handler, with_windows: Handler, is_poll: bool, session: Session, call: Call
) -> object:
    """Run a call's handler under the watchdog: `with_windows` if there are any, else `plain`."""
    # Another thread may rightly wait for as long as the program runs.
    if threading.get_ident() != session.thread:
        return plain(session, call)
    handler = with_windows if session.shadow.windows else plain
    watchdog, group = backend.current.watchdog, Group.running()
    if is_poll:
        session.log.streak = session.log.streak or PollingStreak()
        watchdog.polled(group, session.log.streak, _describe, session, call)
    else:
        session.log.streak = None
    result = watchdog.watched(group, handler, _describe, session, call)
    # A wait has posted nothing, and a post has mostly identified its message already.
    if (messages := session.log.messages) and messages[-1].id is None:
        session.log.identify()
    session.log.time += TIMES_A_CALL
    if type(result) is MPI.Request:
        session.log.posts[id(result)] = _without_buffers(call)
    return result


def is_a_poll(name: str) -> bool:
    return name.lower().startswith(_POLLS)


def _without_buffers(call: Call) -> tuple[Any, ...]:
    """The fields of a call, which keep none of the program's memory alive."""
    function, args, kwargs, site = call
    if len(args) > 1 and _INTEGERS.issuperset(map(type, args[2:])) and type(args[1]) is np.ndarray:
        kept = (args[0], None, *args[2:])
    else:
        kept = tuple([thing if isinstance(thing, _IN_ENVELOPES) else None for thing in args])
    return function, kept, kwargs and _envelope(kwargs), site


def _describe(session: Session, call: Call) -> str:
    things = [
        item
        for thing in call.things
        for item in (thing if isinstance(thing, list | tuple) else [thing])
    ]
    requests = [thing for thing in things if isinstance(thing, MPI.Request) and thing]
    posts = [str(post) for request in requests if (post := _post(session, request))]
    if len(posts) > _MOST_REQUESTS_SHOWN:
        posts[_MOST_REQUESTS_SHOWN:] = [f"{len(posts) - _MOST_REQUESTS_SHOWN} more"]
    awaited = f" for {', '.join(posts)}" if posts else ""
    place = f"rank {MPI.COMM_WORLD.rank}, {call.site}"
    return f"{place}: {_summary(call)}{awaited} in the recorded forward sweep"


def _post(session: Session, request: MPI.Request) -> _Summary | None:
    if not isinstance(request, MPI.Prequest):
        post = session.log.posts.get(id(request))
        return _summary(Call(*post), post[-1]) if post else None
    origin = persistent.origin(request)
    return origin and _Summary(origin.method.__name__, _envelope(origin.arguments))


def _summary(call: Call, site: Site | None = None) -> _Summary:
    is_on_comm = call.args and isinstance(call.args[0], MPI.Comm)
    given = dict(zip(persistent.parameters(call.function), call.args[1:])) if is_on_comm else {}
    name = getattr(call.function, "__name__", "a call")
    return _Summary(name, _envelope(given | call.kwargs), site)


def _envelope(arguments: Mapping[str, object]) -> dict[str, object]:
    return {name: arguments[name] for name in _ENVELOPE if name in arguments}


def _spelt(name: str, value: object) -> str:
    special = ["ANY_TAG"] if name.endswith("tag") else ["ANY_SOURCE", "PROC_NULL"]
    return next((word for word in special if getattr(MPI, word) == value), str(value))
