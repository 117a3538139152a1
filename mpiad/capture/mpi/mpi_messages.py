"""mpi4py's point-to-point calls. The user's messages stay exactly as they are."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mpiad.capture.dispatch import unknown
from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi import opaque, payloads, pickles
from mpiad.capture.mpi.messages import Completion, Message
from mpiad.capture.mpi.payloads import Elements
from mpiad.capture.mpi.persistent import parameters
from mpiad.capture.mpi.transit import Transit
from mpiad.capture.session import Call, Session
from mpiad.runtime.mpi import MPI
from mpiad.trace.tape import Value

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_TABLE = "mpiad cannot follow data through a table in a message. Send NumPy arrays instead."
_OPAQUE = (
    "{} is given active data in a form that mpiad cannot follow.\nSend NumPy arrays and floats as"
    " they are, or in lists, tuples, dicts and objects with no __reduce__ or\n__setstate__. If the"
    " data should count as fixed, wrap it in mpiad.constant(...)."
)


class _Buffer(NamedTuple):
    elements: Elements | None
    things: list[Any]  # If its elements cannot be followed, the memory that it reaches.
    transit: Transit | None = None  # For a nonblocking receive.


def _resolve(session: Session, call: Call, spec: Any, peer: int = 0) -> Any:
    """What stands for an upper-case call's buffer from now on, when its datatype may have been
    freed.
    """
    if type(spec) is _Buffer or peer == MPI.PROC_NULL or _is_pickled(call):
        return spec
    return _resolved(session, spec)


def _resolved(session: Session, spec: Any) -> _Buffer:
    elements = payloads.select(session, spec)
    return _Buffer(elements, opaque.behind([spec]) if elements is None else [])


def refuse_opaque(session: Session, call: Call, things: Iterable[Any]) -> None:
    causes = [*filter(None, map(session.shadow.cause, reachable(things, through_functions=False)))]
    session.refuse(call, causes, _OPAQUE)


def _nothing(status: MPI.Status, received: Any) -> None:
    """For PROC_NULL."""


def _is_pickled(call: Call) -> bool:
    return bool(call.function.__name__[0].islower())


def pickled_values(session: Session, call: Call, thing: Any) -> dict[pickles.Path, Value]:
    """The values of the tracked leaves of an object that is about to be pickled."""
    leaves, hidden = pickles.take_apart(thing)
    session.tape.site = call.site  # Pickling may have run instrumented code.
    refuse_opaque(session, call, hidden)
    return {
        path: _leaf_value(session, leaf) for path, leaf in leaves.items() if session.touches(leaf)
    }


def replayed_as(leaf: Any) -> Any:
    """A table's data has no derivative, so a zero travels in its place and says only whether that
    data is active.
    """
    return 0.0 if unknown.is_table(leaf) else leaf


def _leaf_value(session: Session, leaf: Any) -> Value:
    return (
        session.shadow.lose(0.0, session.causes([leaf]), _TABLE)
        if unknown.is_table(leaf)
        else session.operand(leaf)
    )


def assign_leaf(session: Session, leaf: Any, value: Value) -> None:
    if not unknown.is_table(leaf):
        session.assign(leaf, value)
        return
    for part in reachable([leaf], through_functions=False):
        session.lose(part, [value], _TABLE)


def _post_send(
    session: Session, call: Call, comm: MPI.Comm, data: Any, dest: int, tag: int, method: str = ""
) -> Completion:
    if dest == MPI.PROC_NULL:
        return _nothing
    session.tape.site, values = call.site, {}
    if _is_pickled(call):
        values = pickled_values(session, call, data) if session.touches(data) else {}
        is_inexact = bool(pickles.leaves(data))
    else:
        elements, things, _ = data if type(data) is _Buffer else _resolved(session, data)
        if not (is_inexact := elements is not None):
            session.refuse(call, session.causes(things), opaque.BUFFER)
        elif buffer := session.shadow.find(elements.flat):
            values = {(): session.shadow.read_from(buffer, *elements)}
    message = session.log.post_send(
        comm, dest, tag, values, _mode(method or call.function.__name__)
    )
    # The receiver cannot tell passive from active, and both ends must want a label or neither.
    message.used.needs_label |= is_inexact
    return lambda status, _: (
        session.log.cancel_send if status.Is_cancelled() else session.log.complete_send
    )(message)


@functools.cache
def _mode(method: str) -> str:
    return "buffered" if "bsend" in method.lower() else "standard"


def _post_receive(
    session: Session, call: Call, comm: MPI.Comm, buffer: Any, source: int
) -> Completion:
    if source == MPI.PROC_NULL:
        return _nothing
    session.tape.site = call.site
    return _receiving(session, call, session.log.post_receive(comm), buffer)


def _awaited(session: Session, call: Call, buffer: Any, source: int = 0) -> Any:
    """What stands for the buffer of a nonblocking receive that is about to start."""
    buffer = _resolve(session, call, buffer, source)
    if type(buffer) is not _Buffer or buffer.elements is None:
        return buffer
    session.tape.site = call.site
    return _Buffer(buffer.elements, buffer.things, buffer.elements.awaited(session))


def _started(call: Call, buffer: Any) -> Any:
    """The request of a nonblocking receive."""
    try:
        return call.run()
    except BaseException:
        _close(buffer)
        raise


def _close(buffer: Any) -> None:
    if type(buffer) is _Buffer and buffer.transit:
        buffer.transit.close()


def _receiving(session: Session, call: Call, message: Message, buffer: Any) -> Completion:
    buffer = buffer if type(buffer) is _Buffer else _resolve(session, call, buffer)

    def complete(status: MPI.Status, received: Any) -> None:
        _close(buffer)
        if status.Is_cancelled():
            return
        if type(buffer) is not _Buffer:
            complete_pickled(session, message, status.source, status.tag, received)
        elif buffer.elements is None:
            session.log.complete_receive(message, status.source, status.tag, {})
            opaque.overwrite(
                session, buffer.things, "mpiad cannot tell which elements this receive overwrites."
            )
        else:
            covered = buffer.elements.first(status.Get_count(MPI.BYTE))
            (value,) = session.log.complete_receive(
                message, status.source, status.tag, {(): covered.real()}
            )
            covered.write(session, value)
            if buffer.transit:
                buffer.transit.arrived(value)

    return complete


def complete_pickled(
    session: Session, message: Message, source: int, tag: int, received: Any
) -> None:
    leaves = pickles.leaves(received)
    arrived = {path: replayed_as(leaf) for path, leaf in leaves.items()}
    for leaf, value in zip(
        leaves.values(), session.log.complete_receive(message, source, tag, arrived)
    ):
        assign_leaf(session, leaf, value)


# The parameters are mpi4py's. A call is recorded once it has succeeded.


def _send(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: Any = None,
    dest: int = 0,
    tag: int = 0,
    obj: Any = None,
) -> Any:
    request = call.run()
    complete = _post_send(session, call, comm, buf if obj is None else obj, dest, tag)
    return complete(MPI.Status(), None) if request is None else session.log.keep(request, complete)


def _irecv(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: Any = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
) -> Any:
    buffer = _awaited(session, call, buf, source)
    request = _started(call, buffer)
    return session.log.keep(request, _post_receive(session, call, comm, buffer, source))


def _recv(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: Any = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> Any:
    status = MPI.Status() if status is None else status
    received = call.function(comm, buf, source, tag, status)
    _post_receive(session, call, comm, buf, source)(status, received)
    return received


def _sendrecv(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    sendbuf: Any = None,
    dest: int = 0,
    sendtag: int = 0,
    recvbuf: Any = None,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: MPI.Status | None = None,
    sendobj: Any = None,
) -> Any:
    data, status = (
        sendbuf if sendobj is None else sendobj,
        MPI.Status() if status is None else status,
    )
    received = call.function(comm, data, dest, sendtag, recvbuf, source, recvtag, status)
    _exchange(session, call, comm, data, dest, sendtag, recvbuf, source, status, received)
    return received


def _sendrecv_replace(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: Any,
    dest: int,
    sendtag: int = 0,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> None:
    status = MPI.Status() if status is None else status
    call.function(comm, buf, dest, sendtag, source, recvtag, status)
    _exchange(session, call, comm, buf, dest, sendtag, buf, source, status, None)


def _exchange(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    data: Any,
    dest: int,
    tag: int,
    buffer: Any,
    source: int,
    status: MPI.Status,
    received: Any,
) -> None:
    """The shadow still holds what was sent, and passive data is never replayed, so the real buffer
    may have changed.
    """
    receiving = _post_receive(session, call, comm, buffer, source)
    sending = _post_send(session, call, comm, data, dest, tag)
    receiving(status, received)
    sending(status, None)


def _isendrecv(
    session: Session, call: Call, comm: MPI.Comm, *args: Any, **kwargs: Any
) -> MPI.Request:
    """Some MPIs leave this call's status empty, so it runs as its two halves."""
    given = dict(zip(parameters(call.function), args)) | kwargs
    data, buffer = given.get("sendbuf", given.get("buf")), given.get("recvbuf", given.get("buf"))
    dest, tag, source = given["dest"], given.get("sendtag", 0), given.get("source", _ANY_SOURCE)
    message = None if source == MPI.PROC_NULL else session.log.post_receive(comm)
    # It may read the buffer, which is not awaited yet.
    sending = _post_send(session, call, comm, data, dest, tag)
    receiving = (
        _receiving(session, call, message, _awaited(session, call, buffer)) if message else _nothing
    )
    # The send goes from a copy and finishes by itself, so the receive's request stands for both.
    if dest != MPI.PROC_NULL:
        session.log.unwaited.append(comm.Isend([payloads.packed_bytes(data), MPI.BYTE], dest, tag))
    request = comm.Irecv(buffer, source, given.get("recvtag", _ANY_TAG))

    def complete(status: MPI.Status, received: Any) -> None:
        receiving(status, None)
        sending(MPI.Status(), None)

    return session.log.keep(request, complete)


def prepare(
    session: Session, call: Call, comm: MPI.Comm, method: str, given: dict[str, Any]
) -> Callable[[Call], Completion]:
    """From the arguments of a persistent request to what records a start of it."""
    peer = given.get("dest", given.get("source", _ANY_SOURCE))
    buffer = _resolve(session, call, given["buf"], peer)
    if "dest" in given:
        return lambda start: _post_send(
            session, start, comm, buffer, peer, given.get("tag", 0), method
        )
    return lambda start: _post_receive(
        session, start, comm, _awaited(session, start, buffer, peer), peer
    )


def probe_and_match(session: Session, call: Call) -> Any:
    """A matched probe takes a message off its channel, so it stands for the receive's post."""
    matched = call.run()
    comm = next(thing for thing in call.things if isinstance(thing, MPI.Comm))
    if matched is not None and matched != MPI.MESSAGE_NO_PROC and not MPI.Comm.Is_inter(comm):
        session.log.matched[id(matched)] = matched, session.log.post_receive(comm)
    return matched


def receive_matched(session: Session, call: Call) -> Any:
    matched, *args = call.args
    if (entry := session.log.matched.pop(id(matched), None)) is None:
        return opaque.run(session, call, opaque.behind(call.things[1:]), opaque.BUFFER)
    given = dict(zip(parameters(call.function), args)) | call.kwargs
    if "status" not in parameters(call.function):
        buffer = _awaited(session, call, given.get("buf"))
        return session.log.keep(_started(call, buffer), _receiving(session, call, entry[1], buffer))
    complete = _receiving(session, call, entry[1], given.get("buf"))
    status = given["status"] = MPI.Status() if given.get("status") is None else given["status"]
    received = call.function(matched, **given)
    complete(status, received)
    return received


_SENDS = [f"{start}{mode}send" for start in ("", "i") for mode in ("", "s", "b")]
SIGNATURES: dict[str, Callable[..., Any]] = {
    "Irecv": _irecv,
    "irecv": _irecv,
    "Recv": _recv,
    "recv": _recv,
    "Sendrecv": _sendrecv,
    "sendrecv": _sendrecv,
    "Sendrecv_replace": _sendrecv_replace,
    "Isendrecv": _isendrecv,
    "Isendrecv_replace": _isendrecv,
}
SIGNATURES |= dict.fromkeys([*_SENDS, *map(str.capitalize, _SENDS), "Rsend", "Irsend"], _send)
