"""The handlers of mpi4py's point-to-point calls.

The user's messages stay exactly as they are. Each handler runs the real call and logs its posts,
which gives a `Completion`. A blocking call runs that at once, and a nonblocking one keeps it with
its request for `mpi_requests`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.packages import is_table
from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi import opaque, payloads, pickles, voids
from mpiad.capture.mpi.messages import Completion, Message
from mpiad.capture.mpi.payloads import Awaited, Selection
from mpiad.capture.mpi.persistent import parameters
from mpiad.capture.session import Call, Session
from mpiad.mpi_table import TRANSFER_METHODS, MpiMethod, Role, TransferRow
from mpiad.runtime.mpi import MPI
from mpiad.trace.tape import Value

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_TABLE = "mpiad cannot follow data through a table in a message. Send NumPy arrays instead."
_OVERWRITTEN = "mpiad cannot tell which elements this receive overwrites."
_OPAQUE = (
    "{} is given active data in a form that mpiad cannot follow.\n"
    "Send NumPy arrays and floats as they are, "
    "or in lists, tuples, dicts and objects with no __reduce__ or\n"
    "__setstate__. If the data should count as fixed, wrap it in mpiad.constant(...)."
)
# A replay needs to keep only the mode that can prevent a deadlock.
_REPLAYED_MODES = {
    name: "buffered" if method.row.mode == "buffered" else "standard"
    for name, method in TRANSFER_METHODS.items()
}
# These read the program's own buffer until their waits.
_OPEN_SENDS = {
    name
    for name, method in TRANSFER_METHODS.items()
    if method.row.action == "send" and method.form != "blocking"
}


class _Resolved(NamedTuple):
    """A buffer specification that has been read, so that its datatype may now be freed."""

    elements: Selection | None
    things: list[object]  # If its elements cannot be followed, the memory that it reaches.
    transit: Awaited | None = None  # For a nonblocking receive.


def _resolve(session: Session, call: Call, spec: object, peer: int = 0) -> object:
    """The buffer of an upper-case call as `_Resolved`. Any other argument stays as it is."""
    if type(spec) is _Resolved or peer == MPI.PROC_NULL or _is_pickled(call):
        return spec
    return _resolved(session, spec)


def _resolved(session: Session, spec: object) -> _Resolved:
    elements = payloads.select(session, spec)
    return _Resolved(elements, opaque.behind([spec]) if elements is None else [])


def refuse_opaque(session: Session, call: Call, things: Iterable[object]) -> None:
    """Refuse active data anywhere within these parts of a pickled object."""
    causes = [*filter(None, map(session.shadow.cause, reachable(things, through_functions=False)))]
    session.refuse(call, causes, _OPAQUE)


def _nothing(status: MPI.Status, received: object) -> None:
    """The completion of a message to or from PROC_NULL."""


def _post_void(
    session: Session, call: Call, kind: Role, comm: MPI.Comm, spec: object
) -> Completion:
    if not session.is_printed:
        return _nothing
    session.tape.site = call.site
    return voids.post(session, kind, comm, None if _is_pickled(call) else spec) or _nothing


def _is_pickled(call: Call) -> bool:
    return bool(call.function.__name__[0].islower())


def pickled_values(session: Session, call: Call, thing: object) -> dict[pickles.Path, Value]:
    """The values of the tracked leaves of an object that is about to be pickled."""
    leaves, hidden = pickles.take_apart(thing)
    session.tape.site = call.site  # Pickling may have run instrumented code.
    if hidden:
        refuse_opaque(session, call, hidden)
    return {path: value for path, leaf in leaves.items() if (value := _leaf_value(session, leaf))}


def replayed_as(leaf: Any) -> ArrayLike:
    """The value that a replay sends for a leaf of a pickled object.

    A table's data has no derivative, so a zero travels in its place and says only whether that data
    is active.
    """
    return 0.0 if is_table(leaf) else leaf


def _leaf_value(session: Session, leaf: object) -> Value | None:
    """The value of a leaf, unless it is passive."""
    if type(leaf) is ndarray:
        return session.shadow.value_of(leaf, session.tape.site)
    if not session.touches(leaf):
        return None
    if is_table(leaf):
        return session.shadow.lose(0.0, session.causes([leaf]), _TABLE)
    return session.operand(leaf)


def assign_leaf(session: Session, leaf: object, value: Value) -> None:
    """Have a leaf of an object that has arrived stand for what the replay receives."""
    if not is_table(leaf):
        session.assign(leaf, value)
        return
    for part in reachable([leaf], through_functions=False):
        session.lose(part, [value], _TABLE)


def _post_send(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    data: object,
    dest: int,
    tag: int,
    method: str = "",
) -> Completion:
    """Log a send. `method` names the call that made its request, if that is a persistent one."""
    if dest == MPI.PROC_NULL:
        return _post_void(session, call, "send", comm, data)
    session.tape.site = call.site
    name = method or call.function.__name__
    values, compare = {}, None
    if _is_pickled(call):
        values = pickled_values(session, call, data) if session.touches(data) else {}
        is_inexact = bool(values or pickles.leaves(data))
    else:
        elements, things, _ = data if type(data) is _Resolved else _resolved(session, data)
        is_inexact = elements is not None
        if elements is None:
            session.refuse(call, session.causes(things), opaque.BUFFER)
        elif value := elements.tracked(session):
            values = {(): value}
            if session.shadow.residuals and name in _OPEN_SENDS:
                compare = session.shadow.residuals.watch_send(elements.real)
    log = session.log
    message = log.post_send(comm, dest, tag, values, _REPLAYED_MODES[name])
    # The receiver cannot tell passive from active, and both ends must want a label or neither.
    message.used.needs_label |= is_inexact

    def complete(status: MPI.Status, _: object) -> None:
        if compare:
            compare()
        if status.Is_cancelled():
            log.cancel_send(message)
        else:
            log.complete_send(message)

    return complete


def _post_receive(
    session: Session, call: Call, comm: MPI.Comm, buffer: object, source: int
) -> Completion:
    if source == MPI.PROC_NULL:
        return _post_void(session, call, "receive", comm, buffer)
    session.tape.site = call.site
    return _receiving(session, call, session.log.post_receive(comm), buffer)


def _awaited(session: Session, call: Call, buffer: object, source: int = 0) -> object:
    """What stands for the buffer of a nonblocking receive that is about to start."""
    buffer = _resolve(session, call, buffer, source)
    if type(buffer) is not _Resolved or buffer.elements is None:
        return buffer
    session.tape.site = call.site
    return _Resolved(buffer.elements, buffer.things, buffer.elements.awaited(session))


def _started(call: Call, buffer: object) -> MPI.Request:
    """Run a nonblocking receive, and return its request."""
    try:
        return call.run()
    except BaseException:
        _close(buffer)
        raise


def _close(buffer: object) -> None:
    if type(buffer) is _Resolved and buffer.transit:
        buffer.transit.close()


def _receiving(session: Session, call: Call, message: Message, buffer: object) -> Completion:
    """The completion of a receive whose post has been logged."""
    buffer = buffer if type(buffer) is _Resolved else _resolve(session, call, buffer)

    def complete(status: MPI.Status, received: object) -> None:
        _close(buffer)
        if status.Is_cancelled():
            return
        if type(buffer) is not _Resolved:
            complete_pickled(session, message, status.source, status.tag, received)
        elif buffer.elements is None:
            session.log.complete_receive(message, status.source, status.tag, {})
            opaque.overwrite(session, buffer.things, _OVERWRITTEN)
        else:
            covered = buffer.elements.first(status.Get_elements(MPI.BYTE))
            arrived = {(): covered.real()}
            (value,) = session.log.complete_receive(message, status.source, status.tag, arrived)
            covered.write(session, value)
            if buffer.transit:
                buffer.transit.arrived(value)

    return complete


def complete_pickled(
    session: Session, message: Message, source: int, tag: int, received: object
) -> None:
    """Log the arrival of a pickled object, and track its leaves."""
    leaves = pickles.leaves(received)
    arrived = {path: replayed_as(leaf) for path, leaf in leaves.items()}
    values = session.log.complete_receive(message, source, tag, arrived)
    for leaf, value in zip(leaves.values(), values):
        assign_leaf(session, leaf, value)


# The handlers' parameters are mpi4py's, so that Python binds them at no extra cost. A call is
# recorded once it has succeeded.


def _send(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: object = None,
    dest: int = 0,
    tag: int = 0,
    obj: object = None,
) -> object:
    request = call.run()
    complete = _post_send(session, call, comm, buf if obj is None else obj, dest, tag)
    return complete(MPI.Status(), None) if request is None else session.log.keep(request, complete)


def _irecv(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: object = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
) -> object:
    buffer = _awaited(session, call, buf, source)
    request = _started(call, buffer)
    return session.log.keep(request, _post_receive(session, call, comm, buffer, source))


def _recv(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: object = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> object:
    status = MPI.Status() if status is None else status
    received = pickles.owning(call.function(comm, buf, source, tag, status))
    _post_receive(session, call, comm, buf, source)(status, received)
    return received


def _sendrecv(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    sendbuf: object = None,
    dest: int = 0,
    sendtag: int = 0,
    recvbuf: object = None,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: MPI.Status | None = None,
    sendobj: object = None,
) -> object:
    data = sendbuf if sendobj is None else sendobj
    status = MPI.Status() if status is None else status
    received = call.function(comm, data, dest, sendtag, recvbuf, source, recvtag, status)
    received = pickles.owning(received)
    _exchange(session, call, comm, data, dest, sendtag, recvbuf, source, status, received)
    return received


def _sendrecv_replace(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    buf: object,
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
    data: object,
    dest: int,
    tag: int,
    buffer: object,
    source: int,
    status: MPI.Status,
    received: object,
) -> None:
    """Log the send and the receive of a blocking exchange that has run.

    The real buffer may have changed by now. That does no harm: the shadow still holds what was
    sent, and passive data is never replayed.
    """
    receiving = _post_receive(session, call, comm, buffer, source)
    sending = _post_send(session, call, comm, data, dest, tag)
    receiving(status, received)
    sending(status, None)


def _isendrecv(
    session: Session, call: Call, comm: MPI.Comm, *args: Any, **kwargs: Any
) -> MPI.Request:
    """Run an Isendrecv as a send and a receive, since some MPIs leave its own status empty."""
    given = dict(zip(TRANSFER_METHODS[call.function.__name__].parameters, args)) | kwargs
    data: Any = given.get("sendbuf", given.get("buf"))
    buffer: Any = given.get("recvbuf", given.get("buf"))
    dest, tag = given["dest"], given.get("sendtag", 0)
    source = given.get("source", _ANY_SOURCE)
    message = None if source == MPI.PROC_NULL else session.log.post_receive(comm)
    # It may read the buffer, which is not awaited yet.
    sending = _post_send(session, call, comm, data, dest, tag)
    receiving: Completion = _nothing
    if message:
        receiving = _receiving(session, call, message, _awaited(session, call, buffer))
    # The send goes from a copy and finishes by itself, so the receive's request stands for both.
    if dest != MPI.PROC_NULL:
        session.log.unwaited.append(comm.Isend([payloads.packed_bytes(data), MPI.BYTE], dest, tag))
    request = comm.Irecv(buffer, source, given.get("recvtag", _ANY_TAG))

    def complete(status: MPI.Status, received: object) -> None:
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


def probe_and_match(session: Session, call: Call) -> object:
    """Log a matched probe as a receive's post, since it takes a message off its channel."""
    matched = call.run()
    comm = next(thing for thing in call.things if isinstance(thing, MPI.Comm))
    if matched is not None and matched != MPI.MESSAGE_NO_PROC:
        session.log.matched[id(matched)] = matched, session.log.post_receive(comm)
    return matched


def receive_matched(session: Session, call: Call) -> object:
    """Log the receive of a message that a matched probe has taken."""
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


def _handler(method: MpiMethod[TransferRow]) -> Callable[..., object] | None:
    """The method's handler. A probe has none here, nor has the making of a persistent request."""
    action = method.row.action
    if method.form == "persistent" or action in ("probe", "match"):
        return None
    if action == "send":
        return _send
    if method.form == "nonblocking":
        return _irecv if action == "receive" else _isendrecv
    if action == "receive":
        return _recv
    return _sendrecv if action == "exchange" else _sendrecv_replace


# By the name of a communicator's method. Each gets the session, the call and then its arguments.
SIGNATURES = {
    name: handler for name, method in TRANSFER_METHODS.items() if (handler := _handler(method))
}
