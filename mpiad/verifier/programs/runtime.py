"""One rank's native runtime, in Python and on the model: native/requests.cc is what it has to
mirror.

A method named after a primitive of `rules` takes that one's operands and returns its results.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mpiad.errors import Error, Site, blaming
from mpiad.rules import MODES, Collective, Communicator
from mpiad.runtime import communicators, native
from mpiad.runtime.mpi import MPI
from mpiad.verifier.model import Fault, Mention
from mpiad.verifier.mpi import Process, requests
from mpiad.verifier.mpi.failures import Invalid, rejection
from mpiad.verifier.mpi.process import Label
from mpiad.verifier.programs import collectives
from mpiad.verifier.programs.tapes import Loop, Message, Tape

_NOT_OPEN = "this request is not open.\nWait for each request once, and use what that wait returns."
_OUTSIDE = (
    "this request was posted outside the differentiated function.\nPost it and wait for it inside."
)
_NEVER_WAITED = "A request is still open at the end of the differentiated function."


class _Call(NamedTuple):
    tape: int
    comm: Communicator
    site: Site
    is_adjoint: bool
    dtype: np.dtype


@dataclass(eq=False)
class _Request:
    call: _Call
    name: str
    message: Message
    buffer: np.ndarray
    start: Callable[[Any], MPI.Request]  # From the communicator.
    is_buffered: bool = False
    started: Any = None  # None for an adjoint that waits for its turn on the channel.


class Runtime:
    def __init__(self, process: Process) -> None:
        self._process = process
        # By number, the communicators on which a send never blocks.
        self.private: dict[int, MPI.Comm] = {}
        self.tapes: dict[int, Tape] = {}
        self._open: dict[int, _Request] = {}
        self._lingering: list[_Request] = []  # Sends that the program no longer waits for.
        self._numbers = itertools.count(1)

    def call(
        self,
        name: str,
        tape: Any,
        *operands: Any,
        comm: Communicator,
        site: Site,
        adjoint: bool,
        dtype: Any,
        **params: Any,
    ) -> Sequence[Any]:
        call = _Call(int(tape), comm, site, adjoint, dtype)
        with self._as(call, "wait" if name.startswith(("wait", "ready")) else name):
            results = getattr(self, f"_{name}")(call, *operands, **params)
        return [np.int32(result) if isinstance(result, int) else result for result in results]

    def settle(self, number: int) -> None:
        """End a sweep in either direction."""
        if number:
            self._reversed(number).channels = None
        due = [request for request in self._lingering if request.call.tape == number]
        self._lingering = [request for request in self._lingering if request.call.tape != number]
        for request in due:
            with self._as(request.call, "wait"):
                request.started.Wait()

    @contextmanager
    def _as(self, call: _Call, name: str, reverses: int | None = None) -> Iterator[None]:
        process, sweep = self._process, "adjoint" if call.is_adjoint else "forward"
        outer, process.label = process.label, Label(name, sweep, reverses)
        try:
            with blaming(call.site):
                yield
        except MPI.Exception as error:
            self._fail(rejection(process.rank, name, call.site, str(error), sweep))
        finally:
            process.label = outer

    def _fail(self, fault: Fault) -> NoReturn:
        self._process.faults.append(fault)
        self._process.stop()

    def _taped(self, call: _Call, request: int) -> Message:
        if request not in self.tapes[call.tape].messages:
            raise Invalid(MPI.ERR_REQUEST, _OUTSIDE)
        return self.tapes[call.tape].messages[request]

    def _reversed(self, number: int) -> Tape:
        """The tape, with its forward sweep at an end."""
        tape = self.tapes[number]
        if tape.channels is None:
            for request in [
                self._open.pop(handle) for handle in tape.messages if handle in self._open
            ]:
                if request.message.role != "send":
                    mention = Mention(self._process.rank, request.name, request.call.site)
                    self._fail(
                        Fault(
                            "leaked-request",
                            _NEVER_WAITED,
                            [mention],
                            "Wait for it inside the function.",
                        )
                    )
                self._linger(request)
            tape.start_reverse()
        return tape

    def _linger(self, request: _Request) -> None:
        request.started.transfers[0].release()
        self._lingering.append(request)

    def _message(
        self, call: _Call, role: str, peer: Any = 0, tag: Any = 0, size: int = 0
    ) -> Message:
        number = call.comm.number
        comm = self._reversed(call.tape).adjoint_comms[number] if call.is_adjoint else number
        tag, size = (0, 0) if peer == MPI.PROC_NULL else (tag, size)
        return Message(comm, role, call.site, call.dtype, int(peer), int(tag), size)

    def _post(self, request: _Request, reverses: int) -> list[int]:
        call = request.call
        if reverses:
            self._open[-reverses] = request
            for released in self.tapes[call.tape].release(reverses):
                self._launch(self._open[-released], self._taped(call, released).number)
            return [-reverses]
        self._launch(request, None)
        self._open[handle := next(self._numbers)] = request
        if call.tape and not call.is_adjoint:
            self.tapes[call.tape].messages[handle] = request.message
        return [handle]

    def _launch(self, request: _Request, reverses: int | None) -> None:
        with self._as(request.call, request.name, reverses):
            comm = self.private.get(request.message.comm) or communicators.lookup(request.call.comm)
            request.started = request.start(comm)
        request.message.number = next(iter(request.started.transfers[0].numbers), None)

    def _claim(self, call: _Call, handle: Any, role: str) -> _Request:
        handle = int(handle)
        if call.tape and handle < 0:
            self._reversed(call.tape)
            message = self._taped(call, -handle)
            # The adjoint of a send is posted at its wait. If there was none, it is posted now.
            if message.role == "send" and not message.is_adjoint_ready:
                self._irecv(call, np.zeros(0), message.peer, message.tag, -handle)
        elif call.tape and not call.is_adjoint:
            self._taped(call, handle)
        request = self._open.pop(handle, None)
        if request is None or request.message.role != role:
            raise Invalid(MPI.ERR_REQUEST, _NOT_OPEN)
        if request.started is None:
            mention = Mention(self._process.rank, request.name, call.site, sweep="adjoint")
            self._fail(
                Fault(
                    "deadlock",
                    "An adjoint's turn on its channel never comes.",
                    [mention],
                    sweep="adjoint",
                )
            )
        return request

    def _isend(
        self, call: _Call, x: Any, dest: Any, tag: Any, reverses: Any, *, mode: int
    ) -> list[int]:
        data = np.array(x, call.dtype).reshape(-1).view(np.uint8)
        data = data[: self._taped(call, int(reverses)).size] if reverses else data
        message = self._message(call, "send", dest, tag, data.size)
        message.digest = zlib.crc32(data.data)
        spec, method = (
            [data, native.mpi_datatype(call.dtype)],
            "Issend" if MODES[mode] == "synchronous" else "Isend",
        )
        request = _Request(
            call,
            "send",
            message,
            data,
            lambda comm: getattr(comm, method)(spec, message.peer, message.tag),
        )
        request.is_buffered = MODES[mode] == "buffered" or message.comm in self.private
        return self._post(request, int(reverses))

    def _irecv(self, call: _Call, like: Any, source: Any, tag: Any, reverses: Any) -> list[int]:
        # An adjoint is as long as the message that really travelled.
        size = (
            self._taped(call, int(reverses)).size
            if reverses
            else np.size(like) * call.dtype.itemsize
        )
        message, buffer = self._message(call, "receive", source, tag), np.zeros(size, np.uint8)
        spec = [buffer, native.mpi_datatype(call.dtype)]
        request = _Request(
            call,
            "receive",
            message,
            buffer,
            lambda comm: comm.Irecv(spec, message.peer, message.tag),
        )
        return self._post(request, int(reverses))

    def _icollective(
        self, call: _Call, x: Any, reverses: Any, *, collective: Collective
    ) -> list[int]:
        x = np.array(x, call.dtype, order="C")
        result = collectives.result_for(collective, x)
        start = functools.partial(collectives.start, collective=collective, x=x, result=result)
        return self._post(
            _Request(call, collective.kind, self._message(call, "collective"), result, start),
            int(reverses),
        )

    def _wait_send(self, call: _Call, handle: Any) -> list[int]:
        request = self._claim(call, handle, "send")
        if request.is_buffered:
            self._linger(request)
        else:
            request.started.Wait()
        return [request.message.peer, request.message.tag]

    def _wait_recv(self, call: _Call, handle: Any, old: Any) -> list[Any]:
        request, result = self._claim(call, handle, "receive"), np.array(old, call.dtype, order="C")
        request.started.Wait(status := MPI.Status())
        message, is_empty = request.message, status.cancelled or status.source == MPI.PROC_NULL
        message.peer, message.tag, message.size = (
            (MPI.PROC_NULL, 0, 0) if is_empty else (status.source, status.tag, status.count)
        )
        data = request.buffer[: message.size]
        result.reshape(-1).view(np.uint8)[: data.size], message.digest = data, zlib.crc32(data.data)
        return [result, message.peer, message.tag, message.size]

    def _wait_collective(
        self, call: _Call, handle: Any, x: Any, *, collective: Collective
    ) -> list[Any]:
        request = self._claim(call, handle, "collective")
        request.started.Wait()
        return [request.buffer]

    def _ready(self, call: _Call, handles: Any, *, blocks: bool) -> list[int]:
        found = [self._open.get(int(handle)) for handle in np.asarray(handles)]
        if blocks and not any(found):
            raise Invalid(
                MPI.ERR_REQUEST, "every one of these requests has been waited for already."
            )
        buffered = [place for place, request in enumerate(found) if request and request.is_buffered]
        started = [request.started if request else requests.Request() for request in found]
        return (buffered or requests.completed(self._process, started, "any", blocks) or [-1])[:1]

    def _probe(self, call: _Call, source: Any, tag: Any, *, blocks: bool) -> list[int]:
        comm, status = communicators.lookup(call.comm), MPI.Status()
        if not (comm.Probe if blocks else comm.Iprobe)(int(source), int(tag), status):
            return [0] * 4
        return [1, status.source, int(tag) if source == MPI.PROC_NULL else status.tag, status.count]

    def _drop(self, call: _Call, handle: Any) -> list[int]:
        if (request := self._open.get(int(handle))) is None:
            raise Invalid(MPI.ERR_REQUEST, _NOT_OPEN)
        if request.message.role == "send":
            self._linger(self._open.pop(int(handle)))
        else:
            request.started.Cancel()
        return []

    def _require(self, call: _Call, condition: Any, *, text: str) -> list[int]:
        if not condition:
            raise Error(text)
        return []

    def _store(
        self, call: _Call, iteration: Any, *rest: Any, depth: int, lasting: int | None
    ) -> list[int]:
        """There is no budget here, so every record stays whole."""
        (*arrays, number, _), loops = rest, self.tapes[call.tape].loops
        if number < 0:
            number = len(loops)
            loops.append(Loop())
        loops[number].due = int(iteration)
        if lasting is None:
            return [int(iteration)]
        loops[number].records.append(arrays)
        return [int(number)]

    def _load(self, call: _Call, number: Any, *, types: Sequence[Any]) -> Sequence[Any]:
        loop = self.tapes[call.tape].loops[number]
        loop.due -= 1
        return [int(loop.due >= 0), *loop.records[loop.due + 1]][: len(types)]
