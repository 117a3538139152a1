"""Point-to-point calls, on buffers and on pickled objects."""

import functools
from collections.abc import Callable
from typing import Any

import mpi4py

from mpiad.mpi_model import ANY, PICKLED, Amount, Fault, Mention
from mpiad.mpi_table import TRANSFER_METHODS, TRANSFERS, Form, MpiMethod, TransferRow
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffered, buffers, handles, requests
from mpiad.verifier.mpi.communicators import Comm, lookup
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.requests import Start
from mpiad.verifier.mpi.standins import integer, real, stand_in
from mpiad.verifier.mpi.transfers import ModelTransfer, overlap, overlapping

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_PORTABLE_TAGS = 32767
_LARGE_TAG = "A tag is above 32767, which is all that MPI promises."
_SMALLER_TAGS = "Use a smaller tag, or keep below MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)."
_OVERLAID = "its datatype has entries that overlap, which only a send's may.\nCheck its strides."


def _methods(action: str, form: Form | None = None, is_pickled: bool | None = None) -> list[str]:
    """The names of the table's methods for an action: all, or only those of one form or case."""
    return [
        name
        for name, method in TRANSFER_METHODS.items()
        if method.row.action == action
        and form in (None, method.form)
        and is_pickled in (None, method.is_pickled)
    ]


def _envelope(
    process: Process, comm: Comm, peer: object, tag: object, is_send: bool
) -> dict[str, int]:
    """A call's peer and tag, as the model has them."""
    number = _tag(process, tag, is_send)
    return {"peer": comm.world_rank(peer, "dest" if is_send else "source"), "tag": number}


def _is_with_nobody(process: Process, peer: object, tag: object, is_send: bool) -> bool:
    """Whether a call's peer is PROC_NULL. MPI checks the tag even so."""
    if peer != MPI.PROC_NULL:
        return False
    _tag(process, tag, is_send)
    return True


def _tag(process: Process, tag: object, is_send: bool) -> int:
    number = integer(tag)
    if not 0 <= number <= _tag_bound() and (is_send or number != _ANY_TAG):
        text = "ANY_TAG" if number == _ANY_TAG else number
        fix = "Use a tag from 0 to 32767. Only a receive may use ANY_TAG."
        raise Invalid(MPI.ERR_TAG, f"the tag is {text}.\n{fix}")
    is_unchecked = number > _PORTABLE_TAGS and not process.knows_tag_bound and not process.label
    if is_unchecked and not process.is_internal and not process.count((process.site, "tag")):
        mention = Mention(process.rank, process.call, process.site, remark=f"the tag is {number}")
        process.faults.append(Fault("invalid-argument", _LARGE_TAG, [mention], _SMALLER_TAGS))
    return ANY if number == _ANY_TAG else number


@functools.cache
def _tag_bound() -> int:
    return int(real.Comm.Get_attr(MPI.COMM_WORLD, MPI.TAG_UB))


def _nothing(process: Process) -> Start:
    return lambda: ModelTransfer(process, None)


def _sending(
    process: Process,
    comm: MPI.Comm,
    given: object,
    dest: object,
    tag: object,
    row: TransferRow,
    pickles: bool,
) -> Start:
    found = lookup(process, comm)
    if _is_with_nobody(process, dest, tag, is_send=True):
        return _nothing(process)
    call = process.call.removesuffix("_init")
    fields = _envelope(process, found, dest, tag, is_send=True)
    region = None if pickles else buffers.region(given, is_written=False)

    def start() -> ModelTransfer:
        data = region.read() if region else MPI.pickle.dumps(given)
        amount = region.amount() if region else Amount(len(data), PICKLED)
        operation = process.operation(
            "send", found.context, call=call, amount=amount, data=data, mode=row.mode, **fields
        )
        operation.follows_partner = row.name == "rsend"
        if row.mode == "buffered":
            buffered.reserve(process, found.context, operation)
        return ModelTransfer(process, operation, [region] if region else ())

    return start


def _target(spec: object) -> buffers.BufferRegion:
    region = buffers.region(spec, is_written=True)
    if not region.layout.is_dense and buffers.overlap_one_another([region]):
        raise Invalid(MPI.ERR_TYPE, _OVERLAID)
    return region


def _receiving(
    process: Process, comm: MPI.Comm, spec: object, source: object, tag: object
) -> Start:
    found = lookup(process, comm)
    if _is_with_nobody(process, source, tag, is_send=False):
        return _nothing(process)
    call = process.call.removesuffix("_init")
    fields = _envelope(process, found, source, tag, is_send=False)
    region = _target(spec)

    def start() -> ModelTransfer:
        operation = process.operation(
            "receive", found.context, call=call, amount=region.amount(), **fields
        )
        return ModelTransfer(process, operation, (), [region], region.write)

    return start


def _unpickled(data: bytes) -> object:
    return MPI.pickle.loads(data) if data else None


def _receive_object(
    process: Process, comm: MPI.Comm, room: Any, source: object, tag: object
) -> ModelTransfer:
    """Post a receive for a pickle. `room` is a buffer, a size, or None for any size."""
    found = lookup(process, comm)
    if _is_with_nobody(process, source, tag, is_send=False):
        return ModelTransfer(process, None)
    scratch = []
    if room is not None and not isinstance(room, int):
        scratch = [buffers.region([MPI.buffer(room), MPI.BYTE], is_written=True)]
        room = scratch[0].size
    fields = _envelope(process, found, source, tag, is_send=False)
    operation = process.operation("receive", found.context, amount=Amount(room, PICKLED), **fields)
    return ModelTransfer(process, operation, deliver=_unpickled, scratch=scratch)


def _blocking(process: Process, start: Start) -> None:
    start().wait()


def _nonblocking(process: Process, start: Start) -> MPI.Request:
    return requests.started(process, start())


def _send(
    method: MpiMethod[TransferRow],
    process: Process,
    comm: MPI.Comm,
    buf: object,
    dest: int,
    tag: int = 0,
) -> MPI.Request | None:
    start = _sending(process, comm, buf, dest, tag, method.row, method.is_pickled)
    return _FORMS[method.form](process, start)


def _send_object(
    method: MpiMethod[TransferRow],
    process: Process,
    comm: MPI.Comm,
    obj: object,
    dest: int,
    tag: int = 0,
) -> MPI.Request | None:
    return _send(method, process, comm, obj, dest, tag)


_FORMS: dict[Form, Callable[[Process, Start], MPI.Request | None]] = {
    "blocking": _blocking,
    "nonblocking": _nonblocking,
    "persistent": requests.persistent,
}


for _name in _methods("send"):
    _method = TRANSFER_METHODS[_name]
    _function = _send_object if _method.is_pickled else _send
    stand_in(MPI.Comm, _name)(functools.partial(_function, _method))


@stand_in(MPI.Comm, *_methods("receive", "blocking", is_pickled=False))
def _receive(
    process: Process,
    comm: MPI.Comm,
    buf: object,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> None:
    _receiving(process, comm, buf, source, tag)().wait(status)


@stand_in(MPI.Comm, *_methods("receive", "nonblocking", is_pickled=False))
def _start_receive(
    process: Process, comm: MPI.Comm, buf: object, source: int = _ANY_SOURCE, tag: int = _ANY_TAG
) -> MPI.Request:
    return _nonblocking(process, _receiving(process, comm, buf, source, tag))


@stand_in(MPI.Comm, *_methods("receive", "persistent"))
def _prepare_receive(
    process: Process, comm: MPI.Comm, buf: object, source: int = _ANY_SOURCE, tag: int = _ANY_TAG
) -> object:
    return requests.persistent(process, _receiving(process, comm, buf, source, tag))


@stand_in(MPI.Comm, *_methods("receive", "blocking", is_pickled=True))
def _recv(
    process: Process,
    comm: MPI.Comm,
    buf: object = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> object:
    return _receive_object(process, comm, buf, source, tag).wait(status)


@stand_in(MPI.Comm, *_methods("receive", "nonblocking", is_pickled=True))
def _irecv(
    process: Process,
    comm: MPI.Comm,
    buf: object = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
) -> object:
    room = mpi4py.rc.irecv_bufsz if buf is None else buf
    return requests.started(process, _receive_object(process, comm, room, source, tag))


def _exchange(
    process: Process, receive: ModelTransfer, send: ModelTransfer, status: MPI.Status | None
) -> object:
    if process.call.startswith("I"):
        return requests.started(process, receive, send)
    if numbers := receive.numbers + send.numbers:
        process.wait(numbers)
    send.finish()
    return receive.finish(status)


@stand_in(MPI.Comm, *_methods("exchange", is_pickled=False))
def _send_and_receive(
    process: Process,
    comm: MPI.Comm,
    sendbuf: object,
    dest: int,
    sendtag: int = 0,
    recvbuf: object = None,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> object:
    sending = _sending(process, comm, sendbuf, dest, sendtag, TRANSFERS["send"], pickles=False)
    receive = _receiving(process, comm, recvbuf, source, recvtag)()
    send = sending()
    if process.call.endswith("_replace"):
        send.reads = ()
    elif receive.operation and send.operation and overlap(send.reads, receive.writes):
        process.faults.append(overlapping(send.operation, receive.operation))
    return _exchange(process, receive, send, status)


@stand_in(MPI.Comm, *_methods("replace"))
def _replace(
    process: Process,
    comm: MPI.Comm,
    buf: object,
    dest: int,
    sendtag: int = 0,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> object:
    return _send_and_receive(process, comm, buf, dest, sendtag, buf, source, recvtag, status)


@stand_in(MPI.Comm, *_methods("exchange", is_pickled=True))
def _sendrecv(
    process: Process,
    comm: MPI.Comm,
    sendobj: object,
    dest: int,
    sendtag: int = 0,
    recvbuf: object = None,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> object:
    send = _sending(process, comm, sendobj, dest, sendtag, TRANSFERS["send"], pickles=True)()
    receive = _receive_object(process, comm, recvbuf, source, recvtag)
    return _exchange(process, receive, send, status)


def _look(
    process: Process,
    comm: MPI.Comm,
    source: int,
    tag: int,
    status: MPI.Status | None,
    mode: str = "standard",
) -> ModelTransfer | None:
    """Make a probe, and return it unless it has failed."""
    found = lookup(process, comm)
    operation = None
    if not _is_with_nobody(process, source, tag, is_send=False):
        fields = _envelope(process, found, source, tag, is_send=False)
        operation = process.operation("probe", found.context, mode=mode, **fields)
    probe = ModelTransfer(process, operation)
    is_poll = process.call[0] in "Ii"
    is_found = not operation or process.wait(
        probe.numbers, patience="polls" if is_poll else "blocks"
    )
    probe.finish(status if is_found else None)
    return probe if is_found else None


@stand_in(MPI.Comm, *_methods("probe"))
def _probe(
    process: Process,
    comm: MPI.Comm,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> bool:
    return _look(process, comm, source, tag, status) is not None


@stand_in(MPI.Comm, *_methods("match"))
def _match(
    process: Process,
    comm: MPI.Comm,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: MPI.Status | None = None,
) -> object:
    """Take a message off its channel. Its send goes on waiting until it is received."""
    if not (probe := _look(process, comm, source, tag, status, "matching")):
        return None
    if not probe.operation or not probe.arrival:
        return MPI.Message(MPI.MESSAGE_NO_PROC)
    # The receive is posted later, but gets its number now, when the recorder asks for it.
    receive = process.operation("receive", probe.operation.context, claims=probe.operation.number)
    receive.peer, receive.tag = probe.arrival.source, probe.arrival.tag
    return process.messages.give(MPI.Message(), receive)


@stand_in(MPI.Message, "Probe", "Iprobe", "probe", "iprobe")
def _match_by_class(
    process: Process, cls: type, comm: MPI.Comm, *args: Any, **kwargs: Any
) -> object:
    return _match(process, comm, *args, **kwargs)


def _taken(process: Process, message: MPI.Message, spec: object) -> ModelTransfer:
    """Post the receive for a matched message."""
    if message == MPI.MESSAGE_NO_PROC:
        return ModelTransfer(process, None)
    if not (receive := process.messages.get(message)):
        if message and not handles.is_made_up(message):
            process.lack()
        raise Invalid(MPI.ERR_REQUEST, "the message has been received already.")
    region = None if process.call.islower() else _target(spec)
    process.messages.retire(message)
    receive.call, receive.site = process.call, process.site
    if not region:
        receive.amount = Amount(None, PICKLED)
        return ModelTransfer(process, receive, deliver=_unpickled)
    receive.amount = region.amount()
    return ModelTransfer(process, receive, (), [region], region.write)


@stand_in(MPI.Message, "Recv")
def _receive_matched(
    process: Process, message: MPI.Message, buf: object, status: MPI.Status | None = None
) -> None:
    _taken(process, message, buf).wait(status)


@stand_in(MPI.Message, "recv")
def _recv_matched(
    process: Process, message: MPI.Message, status: MPI.Status | None = None
) -> object:
    return _taken(process, message, None).wait(status)


@stand_in(MPI.Message, "Irecv", "irecv")
def _start_matched(process: Process, message: MPI.Message, buf: object = None) -> MPI.Request:
    return requests.started(process, _taken(process, message, buf))
