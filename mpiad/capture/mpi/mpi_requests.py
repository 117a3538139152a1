"""Starting and completing mpi4py's requests."""

import functools
from collections.abc import Callable
from typing import Any

from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi import mpi_collectives, mpi_messages, opaque, persistent
from mpiad.capture.mpi.messages import Completion
from mpiad.capture.session import Call, Session
from mpiad.compat.mpi4py import is_point_to_point
from mpiad.runtime.mpi import MPI

_POINT_TO_POINT = ("Send_init", "Ssend_init", "Bsend_init", "Rsend_init", "Recv_init")
_UNSEEN = (
    "{} starts a persistent request that mpiad did not see being made, and active data may be"
    " involved.\nImport mpiad before the request is made, and keep its communicator until it is"
    " freed."
)
_UNFOLLOWED = (
    "{} starts a partitioned request or one on an intercommunicator, and active data is involved.\n"
    "Use Send_init and Recv_init on an intracommunicator, or wrap the data in mpiad.constant(...)."
)

_Start = Callable[[Call], Completion]


def start(session: Session, call: Call) -> None:
    """MPI may start a list's requests in any order, so starting them one by one is the same."""
    log = session.log
    for request in call.things[-1] if call.function.__name__ == "Startall" else call.args:
        if not isinstance(request, MPI.Prequest) or not request:
            MPI.Prequest.Start(request)  # mpi4py says what is wrong.
        if id(request) not in log.persistent:
            log.persistent[id(request)] = request, _prepare(session, call, request)
        # Before an in-place collective overwrites its operand.
        complete = log.persistent[id(request)][1](call)
        MPI.Prequest.Start(request)
        log.keep(request, complete)


def _prepare(session: Session, call: Call, request: MPI.Prequest) -> _Start:
    origin = persistent.origin(request)
    if origin is None or not origin.comm:
        return lambda start: _start_unseen(session, start, request)
    comm, name = MPI.Comm(origin.comm), origin.method.__name__
    with persistent.thawed(origin.arguments) as given:
        try:
            if name in _POINT_TO_POINT and comm.Is_intra():
                return mpi_messages.prepare(session, call, MPI.Intracomm(comm), name, given)
            if name.removesuffix("_init") in mpi_collectives.SIGNATURES and comm.Is_intra():
                return mpi_collectives.prepare(
                    session, name, MPI.Intracomm(comm), given, origin.number
                )
            things = opaque.behind(given.values())
            return lambda start: opaque.settling(session, start, things, _UNFOLLOWED)
        finally:
            session.log.datatypes.clear()  # The handles of these may be used again.


def _start_unseen(session: Session, call: Call, request: MPI.Prequest) -> Completion:
    """A point-to-point request holds on to its buffer, though not to its envelope.

    That is enough for passive data.
    """
    buffers = [thing for thing in reachable([request]) if type(thing) is MPI.buffer]
    if not is_point_to_point(request) or not all(
        buffer.address or buffer.obj is not None for buffer in buffers
    ):
        session.refuse(call, session.shadow.values(), _UNSEEN)
    settle = opaque.settling(session, call, buffers, _UNSEEN)
    session.log.unseen.append(matched := MPI.Status())
    matched.source = MPI.UNDEFINED

    def complete(status: MPI.Status, received: Any) -> None:
        matched.source, matched.tag = status.source, status.tag
        settle()

    return complete


def complete(session: Session, call: Call) -> Any:
    """Every form of Wait, Test and Get_status."""
    name = call.function.__name__
    is_single, is_plural = _form(name)
    keyword, receiver = "statuses" if is_plural else "status", call.args[: 0 if is_single else 1]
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


def _completed(name: str, result: Any, count: int) -> list[tuple[int, Any]]:
    """The index of each request that the call completed, and the object that it returned for it."""
    action, has_objects = name.lower(), name.startswith(("wait", "test"))
    if action.endswith("some"):
        indices, objects = result if has_objects else (result, None)
    elif action.endswith("any"):
        index = result if name == "Waitany" else result[0]
        indices, objects = (
            [] if index == MPI.UNDEFINED else [index],
            [result[-1]] if has_objects else None,
        )
    else:
        done, objects = (
            (True, result)
            if action.startswith("wait")
            else result
            if has_objects
            else (result, None)
        )
        indices = range(count) if done else []
        objects = None if not has_objects else objects if action.endswith("all") else [objects]
    return list(zip(indices or [], objects or [None] * count))
