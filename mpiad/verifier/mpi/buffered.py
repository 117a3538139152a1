"""The buffers that a program attaches for Bsend: one for the rank, and one for a communicator."""

from dataclasses import dataclass, field
from typing import Any

from mpiad.mpi_model import BsendSpace, CommContext, Fault, Mention, Operation
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.communicators import lookup
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import stand_in

_NO_ROOM = (
    "no buffer with room for its {:,} bytes and MPI.BSEND_OVERHEAD is attached.\n"
    "Call MPI.Attach_buffer first, or use Isend."
)
_CHANGED = "The buffer that is attached for Bsend is changed while MPI keeps messages in it."
_SET_IT_ASIDE = "Attach memory that nothing else uses, such as a new bytearray."
_RANKS_OWN = ""  # In the place of a communicator's key.


@dataclass
class _Attachment:
    buffer: Any
    number: int
    sends: list[Operation] = field(default_factory=list)  # Since it was last empty.
    contents: bytes | None = None  # At the first of those. The model itself never writes there.


def reserve(process: Process, context: CommContext, send: Operation) -> None:
    """Find a buffered send its space. Whether earlier ones leave enough is for the model to say."""
    attached = process.attached.get(context.key) or process.attached.get(_RANKS_OWN)
    size = len(send.data)
    if not attached:
        if process.is_live:  # It may have been attached before.
            return
        raise Invalid(MPI.ERR_BUFFER, _NO_ROOM.format(size))
    if attached.buffer is not MPI.BUFFER_AUTOMATIC:
        room = len(MPI.buffer(attached.buffer))
        send.space = BsendSpace(attached.number, size + MPI.BSEND_OVERHEAD, room)
        if send.space.needed > room:
            raise Invalid(MPI.ERR_BUFFER, _NO_ROOM.format(size))
        if not attached.sends:
            attached.contents = MPI.buffer(attached.buffer).tobytes()
    attached.sends.append(send)


def _attach_to(process: Process, key: str, buffer: object) -> None:
    if key in process.attached:
        raise Invalid(MPI.ERR_BUFFER, "a buffer is attached already.\nDetach that one first.")
    buffer = MPI.BUFFER_AUTOMATIC if buffer is None else buffer
    process.attached[key] = _Attachment(buffer, process.count("attachment"))


def _drain(process: Process, key: str) -> None:
    if attached := process.attached.get(key):
        if attached.contents and attached.contents != MPI.buffer(attached.buffer).tobytes():
            mentions = [Mention.of(attached.sends[0])]
            process.faults.append(Fault("buffer-race", _CHANGED, mentions, _SET_IT_ASIDE))
        if attached.sends:
            process.wait([send.number for send in attached.sends], drains=True)
        process.attached[key] = _Attachment(attached.buffer, process.count("attachment"))


def _detach_from(process: Process, key: str) -> object:
    _drain(process, key)
    return process.attached.pop(key).buffer if key in process.attached else None


@stand_in(MPI, "Attach_buffer")
def _attach(process: Process, buf: object) -> None:
    _attach_to(process, _RANKS_OWN, buf)


@stand_in(MPI, "Flush_buffer")
def _flush(process: Process) -> None:
    _drain(process, _RANKS_OWN)


@stand_in(MPI, "Detach_buffer")
def _detach(process: Process) -> object:
    return _detach_from(process, _RANKS_OWN)


@stand_in(MPI.Comm, "Attach_buffer")
def _attach_for(process: Process, comm: MPI.Comm, buf: object) -> None:
    _attach_to(process, lookup(process, comm).context.key, buf)


@stand_in(MPI.Comm, "Flush_buffer")
def _flush_for(process: Process, comm: MPI.Comm) -> None:
    _drain(process, lookup(process, comm).context.key)


@stand_in(MPI.Comm, "Detach_buffer")
def _detach_for(process: Process, comm: MPI.Comm) -> object:
    return _detach_from(process, lookup(process, comm).context.key)
