"""Point-to-point calls, on buffers and on pickled objects."""

import functools
from collections.abc import Callable
from typing import Any

import mpi4py

from mpiad.mpi_model import ANY, PICKLED, Amount, CommContext
from mpiad.mpi_table import TRANSFER_METHODS, Form, MpiMethod, TransferRow
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffers, requests
from mpiad.verifier.mpi.communicators import Comm, lookup
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.requests import Simulated
from mpiad.verifier.mpi.standins import integer, real, stand_in
from mpiad.verifier.mpi.transfers import Transfer, overlap, overlapping

_ANY_SOURCE, _ANY_TAG = MPI.ANY_SOURCE, MPI.ANY_TAG
_NO_ROOM = (
    "no buffer with room for its {:,} bytes is attached.\nCall MPI.Attach_buffer first, or use"
    " Isend."
)

Start = Callable[[], Transfer]


def _methods(action: str, form: Form | None = None, is_pickled: bool | None = None) -> list[str]:
    """The names of the table's methods for an action: all, or only those of one form or case."""
    return [
        name
        for name, method in TRANSFER_METHODS.items()
        if method.row.action == action
        and form in (None, method.form)
        and is_pickled in (None, method.is_pickled)
    ]


def envelope(comm: Comm, peer: Any, tag: Any, is_send: bool) -> dict[str, int]:
    """In the model's terms."""
    tag, role = integer(tag), "dest" if is_send else "source"
    if not 0 <= tag <= _tag_bound() and (is_send or tag != _ANY_TAG):
        text = "ANY_TAG" if tag == _ANY_TAG else tag
        raise Invalid(
            MPI.ERR_TAG,
            f"the tag is {text}.\nUse a tag from 0 to 32767. Only a receive may use ANY_TAG.",
        )
    return {"peer": comm.world_rank(peer, role), "tag": ANY if tag == _ANY_TAG else tag}


@functools.cache
def _tag_bound() -> int:
    return int(real.Comm.Get_attr(MPI.COMM_WORLD, MPI.TAG_UB))


def _nothing(process: Process) -> Start:
    return lambda: Transfer(process, None)


def _sending(
    process: Process, comm: MPI.Comm, given: Any, dest: Any, tag: Any, mode: str, pickles: bool
) -> Start:
    found, call = lookup(process, comm), process.call.removesuffix("_init")
    if dest == MPI.PROC_NULL:
        return _nothing(process)
    fields = envelope(found, dest, tag, is_send=True)
    region = None if pickles else buffers.region(given, is_written=False)

    def start() -> Transfer:
        data = region.read() if region else MPI.pickle.dumps(given)
        if mode == "buffered":
            _check_room(process, found.context, len(data))
        amount = region.amount() if region else Amount(len(data), PICKLED)
        operation = process.operation(
            "send", found.context, call=call, amount=amount, data=data, mode=mode, **fields
        )
        return Transfer(process, operation, [region] if region else ())

    return start


def _check_room(process: Process, context: CommContext, size: int) -> None:
    room = process.attached.get(context.key, process.attached.get(""))
    if (
        not process.is_live
        and room is not MPI.BUFFER_AUTOMATIC
        and (room is None or len(MPI.buffer(room)) < size)
    ):
        raise Invalid(MPI.ERR_BUFFER, _NO_ROOM.format(size))


def _receiving(process: Process, comm: MPI.Comm, spec: Any, source: Any, tag: Any) -> Start:
    found, call = lookup(process, comm), process.call.removesuffix("_init")
    if source == MPI.PROC_NULL:
        return _nothing(process)
    fields, region = (
        envelope(found, source, tag, is_send=False),
        buffers.region(spec, is_written=True),
    )

    def start() -> Transfer:
        operation = process.operation(
            "receive", found.context, call=call, amount=region.amount(), **fields
        )
        return Transfer(process, operation, (), [region], region.write)

    return start


def _receive_object(process: Process, comm: MPI.Comm, room: Any, source: Any, tag: Any) -> Transfer:
    found = lookup(process, comm)
    if source == MPI.PROC_NULL:
        return Transfer(process, None)
    amount = Amount(
        room if room is None or isinstance(room, int) else len(MPI.buffer(room)), PICKLED
    )
    operation = process.operation(
        "receive", found.context, amount=amount, **envelope(found, source, tag, False)
    )
    return Transfer(
        process, operation, deliver=lambda data: MPI.pickle.loads(data) if data else None
    )


def _blocking(start: Start) -> None:
    start().wait()


def _nonblocking(start: Start) -> MPI.Request:
    return requests.started(start())


def _send(
    form: Callable[[Start], Any],
    mode: str,
    process: Process,
    comm: MPI.Comm,
    buf: Any,
    dest: int,
    tag: int = 0,
) -> Any:
    return form(_sending(process, comm, buf, dest, tag, mode, pickles=False))


def _send_object(
    form: Callable[[Start], Any],
    mode: str,
    process: Process,
    comm: MPI.Comm,
    obj: Any,
    dest: int,
    tag: int = 0,
) -> Any:
    return form(_sending(process, comm, obj, dest, tag, mode, pickles=True))


_FORMS: dict[Form, Callable[[Start], object]] = {
    "blocking": _blocking,
    "nonblocking": _nonblocking,
    "persistent": requests.persistent,
}


def _sender(method: MpiMethod[TransferRow]) -> Callable[..., object]:
    function = _send_object if method.is_pickled else _send
    return functools.partial(function, _FORMS[method.form], method.row.mode)


for _name in _methods("send"):
    stand_in(MPI.Comm, _name)(_sender(TRANSFER_METHODS[_name]))


@stand_in(MPI.Comm, *_methods("receive", "blocking", is_pickled=False))
def _receive(
    process: Process,
    comm: MPI.Comm,
    buf: Any,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: Any = None,
) -> None:
    _receiving(process, comm, buf, source, tag)().wait(status)


@stand_in(MPI.Comm, *_methods("receive", "nonblocking", is_pickled=False))
def _start_receive(
    process: Process, comm: MPI.Comm, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG
) -> Any:
    return _nonblocking(_receiving(process, comm, buf, source, tag))


@stand_in(MPI.Comm, *_methods("receive", "persistent"))
def _prepare_receive(
    process: Process, comm: MPI.Comm, buf: Any, source: int = _ANY_SOURCE, tag: int = _ANY_TAG
) -> Any:
    return requests.persistent(_receiving(process, comm, buf, source, tag))


@stand_in(MPI.Comm, *_methods("receive", "blocking", is_pickled=True))
def _recv(
    process: Process,
    comm: MPI.Comm,
    buf: Any = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: Any = None,
) -> Any:
    return _receive_object(process, comm, buf, source, tag).wait(status)


@stand_in(MPI.Comm, *_methods("receive", "nonblocking", is_pickled=True))
def _irecv(
    process: Process,
    comm: MPI.Comm,
    buf: Any = None,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
) -> Any:
    return requests.started(
        _receive_object(process, comm, mpi4py.rc.irecv_bufsz if buf is None else buf, source, tag)
    )


def _exchange(process: Process, receive: Transfer, send: Transfer, status: Any) -> Any:
    if process.call.startswith("I"):
        return requests.started(receive, send)
    if numbers := receive.numbers + send.numbers:
        process.wait(numbers)
    send.finish()
    return receive.finish(status)


@stand_in(MPI.Comm, *_methods("exchange", is_pickled=False))
def _send_and_receive(
    process: Process,
    comm: MPI.Comm,
    sendbuf: Any,
    dest: int,
    sendtag: int = 0,
    recvbuf: Any = None,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: Any = None,
) -> Any:
    sending = _sending(process, comm, sendbuf, dest, sendtag, "standard", pickles=False)
    receive, send = _receiving(process, comm, recvbuf, source, recvtag)(), sending()
    if process.call.endswith("_replace"):
        send.reads = ()
    elif receive.operation and send.operation and overlap(send.reads, receive.writes):
        process.faults.append(overlapping(send.operation, receive.operation))
    return _exchange(process, receive, send, status)


@stand_in(MPI.Comm, *_methods("replace"))
def _replace(
    process: Process,
    comm: MPI.Comm,
    buf: Any,
    dest: int,
    sendtag: int = 0,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: Any = None,
) -> Any:
    return _send_and_receive(process, comm, buf, dest, sendtag, buf, source, recvtag, status)


@stand_in(MPI.Comm, *_methods("exchange", is_pickled=True))
def _sendrecv(
    process: Process,
    comm: MPI.Comm,
    sendobj: Any,
    dest: int,
    sendtag: int = 0,
    recvbuf: Any = None,
    source: int = _ANY_SOURCE,
    recvtag: int = _ANY_TAG,
    status: Any = None,
) -> Any:
    send = _sending(process, comm, sendobj, dest, sendtag, "standard", pickles=True)()
    return _exchange(
        process, _receive_object(process, comm, recvbuf, source, recvtag), send, status
    )


def _look(process: Process, comm: MPI.Comm, source: int, tag: int, status: Any) -> Transfer | None:
    found = lookup(process, comm)
    operation = None
    if source != MPI.PROC_NULL:
        operation = process.operation(
            "probe", found.context, **envelope(found, source, tag, is_send=False)
        )
    probe = Transfer(process, operation)
    is_found = not operation or process.wait(
        probe.numbers, patience="polls" if process.call[0] in "Ii" else "blocks"
    )
    probe.finish(status if is_found else None)
    return probe if is_found else None


@stand_in(MPI.Comm, *_methods("probe"))
def _probe(
    process: Process,
    comm: MPI.Comm,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: Any = None,
) -> bool:
    return _look(process, comm, source, tag, status) is not None


class Message(Simulated, MPI.Message):
    """One that a probe has taken off its channel.

    The model has a receive for it, which takes anything.
    """

    transfer: Transfer | None = None

    def __bool__(self) -> bool:
        return self.transfer is not None


@stand_in(MPI.Comm, *_methods("match"))
def _match(
    process: Process,
    comm: MPI.Comm,
    source: int = _ANY_SOURCE,
    tag: int = _ANY_TAG,
    status: Any = None,
) -> Any:
    if not (probe := _look(process, comm, source, tag, status)):
        return None
    if not probe.operation or not probe.arrival:
        return MPI.Message(MPI.MESSAGE_NO_PROC)
    message, (_, peer, tag, *_) = Message(), probe.arrival
    operation = process.operation(
        "receive", probe.operation.context, peer=peer, tag=tag, amount=Amount(None)
    )
    message.transfer = Transfer(process, operation).leave_open()
    process.wait(message.transfer.numbers)
    return message


@stand_in(MPI.Message, "Probe", "Iprobe", "probe", "iprobe")
def _match_by_class(process: Process, cls: type, comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
    return _match(process, comm, *args, **kwargs)


def _taken(process: Process, message: Any, spec: Any) -> Transfer:
    if not message:
        raise Invalid(MPI.ERR_REQUEST, "the message has been received already.")
    if not isinstance(message, Message) or not (transfer := message.transfer):
        return Transfer(process, None) if message == MPI.MESSAGE_NO_PROC else process.lack()
    message.transfer = None
    assert transfer.arrival
    if process.call.islower():
        transfer.deliver = MPI.pickle.loads
    elif (region := buffers.region(spec, is_written=True)).size < transfer.arrival.size:
        raise Invalid(
            MPI.ERR_TRUNCATE,
            f"the message has {transfer.arrival.size} bytes, and the buffer {region.size}.",
        )
    else:
        region.write(transfer.arrival.data)
    return transfer


@stand_in(MPI.Message, "Recv")
def _receive_matched(process: Process, message: Any, buf: Any, status: Any = None) -> None:
    _taken(process, message, buf).finish(status)


@stand_in(MPI.Message, "recv")
def _recv_matched(process: Process, message: Any, status: Any = None) -> Any:
    return _taken(process, message, None).finish(status)


@stand_in(MPI.Message, "Irecv", "irecv")
def _start_matched(process: Process, message: Any, buf: Any = None) -> MPI.Request:
    return requests.started(_taken(process, message, buf))
