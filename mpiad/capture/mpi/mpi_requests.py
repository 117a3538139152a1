"""Starting and completing mpi4py's requests."""

import functools
from collections.abc import Callable
from typing import Any

from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi import mpi_collectives, mpi_messages, opaque, persistent
from mpiad.capture.mpi.comms import plain
from mpiad.capture.mpi.messages import START, Completion
from mpiad.capture.session import Call, Session
from mpiad.compat.mpi4py import is_point_to_point
from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS
from mpiad.runtime.mpi import MPI

_UNSEEN = (
    "{} starts a persistent request that mpiad did not see being made, "
    "and active data may be involved.\n"
    "Import mpiad before the request is made, and keep its communicator until it is freed."
)
_UNFOLLOWED = (
    "{} starts a partitioned request, and active data is involved.\n"
    "Use Send_init and Recv_init, or wrap the data in mpiad.constant(...)."
)

_Start = Callable[[Call], Completion]


def start(session: Session, call: Call) -> None:
    """The handler of Start and Startall.

    MPI may start a list's requests in any order, so starting them one by one is the same.
    """
    log = session.log
    for request in call.things[-1] if call.function.__name__ == "Startall" else call.args:
        if not isinstance(request, MPI.Prequest) or not request:
            MPI.Prequest.Start(request)  # mpi4py says what is wrong.
        if id(request) not in log.persistent:
            log.persistent[id(request)] = request, _prepare(session, call, request)
        log.begin_call(START)
        try:  # Before an in-place collective overwrites its operand.
            complete = log.persistent[id(request)][1](call)
        finally:
            log.call = None
        MPI.Prequest.Start(request)
        log.keep(request, complete)


def _prepare(session: Session, call: Call, request: MPI.Prequest) -> _Start:
    """What records each start of a persistent request."""
    origin = persistent.origin(request)
    if origin is None or not origin.comm:
        return lambda start: _start_unseen(session, start, request)
    comm = plain(origin.comm)
    name = origin.method.__name__
    collective = COLLECTIVE_METHODS.get(name)
    with persistent.thawed(origin.arguments) as given:
        try:
            if name in TRANSFER_METHODS:
                return mpi_messages.prepare(session, call, comm, name, given)
            if collective and collective.row.moves_data:
                return mpi_collectives.prepare(session, collective, comm, given, origin.number)
            things = opaque.behind(given.values())
            return lambda start: opaque.settling(session, start, things, _UNFOLLOWED)
        finally:
            session.log.datatypes.clear()  # The handles of these may be used again.


def _start_unseen(session: Session, call: Call, request: MPI.Prequest) -> Completion:
    """Record the start of a request that was made before mpiad was imported.

    A point-to-point request holds on to its buffer, though not to its envelope. That is enough for
    passive data.
    """
    buffers = [thing for thing in reachable([request]) if type(thing) is MPI.buffer]
    if not is_point_to_point(request) or not all(map(_has_memory, buffers)):
        session.refuse(call, session.shadow.values(), _UNSEEN)
    settle = opaque.settling(session, call, buffers, _UNSEEN)
    session.log.unseen.append(matched := MPI.Status())
    matched.source = MPI.UNDEFINED

    def complete(status: MPI.Status, received: object) -> None:
        matched.source, matched.tag = status.source, status.tag
        settle()

    return complete


def _has_memory(buffer: MPI.buffer) -> bool:
    return bool(buffer.address) or buffer.obj is not None


def complete(session: Session, call: Call) -> object:
    """The handler of every form of Wait, Test and Get_status."""
    name = call.function.__name__
    is_single, is_plural = _form(name)
    keyword = "statuses" if is_plural else "status"
    receiver = () if is_single else call.args[:1]  # A class method is given its class first.
    given = call.args[len(receiver) :]
    subject = given[0] if given else call.kwargs["requests"]
    statuses: Any = given[1] if len(given) > 1 else call.kwargs.get(keyword)
    if statuses is None:
        statuses = [] if is_plural else MPI.Status()
    result = call.function(*receiver, subject, statuses)
    requests = [subject] if is_single else list(subject)
    completed = _completed(name, result, len(requests))
    for (index, received), status in zip(completed, statuses if is_plural else [statuses]):
        if entry := session.log.requests.pop(id(requests[index]), None):
            entry[1](status, received)
    return result


@functools.cache
def _form(name: str) -> tuple[bool, bool]:
    """Whether the call takes one request, and whether it may complete several."""
    return not name.endswith(("all", "any", "some")), name.endswith(("all", "some"))


def _completed(name: str, result: Any, count: int) -> list[tuple[int, object]]:
    """The index of each request that the call completed, and the object that it returned for it."""
    action = name.lower()
    has_objects = name.startswith(("wait", "test"))
    if action.endswith("some"):
        indices, objects = result if has_objects else (result, None)
    elif action.endswith("any"):
        index = result if name == "Waitany" else result[0]
        indices = [] if index == MPI.UNDEFINED else [index]
        objects = [result[-1]] if has_objects else None
    else:
        if action.startswith("wait"):
            is_done, objects = True, result if has_objects else None
        else:
            is_done, objects = result if has_objects else (result, None)
        indices = range(count) if is_done else []
        if has_objects and not action.endswith("all"):
            objects = [objects]
    return list(zip(indices or [], objects or [None] * count))
