"""mpiad's posts and waits, on the model of MPI.

`request_model` decides what may happen and in which order. This module makes the calls of mpi4py
that the native library would make of MPI, and turns every error into a finding.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from mpiad.errors import Site, blaming
from mpiad.mpi_model import Fault, Mention
from mpiad.mpi_table import Role
from mpiad.request_model import Envelope, Posted, RequestError, RequestTable
from mpiad.rules import Collective, Context
from mpiad.runtime import communicators, native
from mpiad.runtime.mpi import MPI
from mpiad.runtime.requests import Requests
from mpiad.typing import Shape
from mpiad.verifier.mpi import Process, requests
from mpiad.verifier.mpi.failures import rejection
from mpiad.verifier.mpi.process import Label
from mpiad.verifier.mpi.transfers import ModelTransfer
from mpiad.verifier.programs import collectives

_NEVER_WAITED = "A request is still open at the end of the differentiated function."
_NEVER_RELEASED = "An adjoint's turn on its channel never comes."


class CallSite(NamedTuple):
    """Where a post or a wait is made."""

    tape: int
    site: Site
    is_adjoint: bool

    @property
    def sweep(self) -> str:
        return "adjoint" if self.is_adjoint else "forward"


class ModelPosted(Posted):
    """A request, with what findings, diagrams and the census need to know of it."""

    caller: CallSite
    name: str  # "send", "receive", or the kind of collective.
    dtype: np.dtype
    is_buffered = False  # Whether it is a send whose wait never blocks.
    digest = 0  # Of the bytes that travelled.
    # The id of the program's message: the number of its operation in the model.
    message_id: int | None = None


class RankTable(RequestTable[ModelPosted]):
    """The requests of one rank on the model."""

    def __init__(self, process: Process) -> None:
        super().__init__(MPI.PROC_NULL)
        self.process = process
        # By number, the communicators on which a send never blocks.
        self.private: dict[int, MPI.Comm] = {}
        # By tape, the number of the duplicate that carries each communicator's adjoints.
        self.adjoint_comms: dict[int, dict[int, int]] = {}

    def open_tape(self, tape: int) -> None:
        super().open_tape(tape)
        self.adjoint_comms[tape] = {}

    def close_tape(self, tape: int) -> None:
        super().close_tape(tape)
        del self.adjoint_comms[tape]

    def transfer(self, posted: ModelPosted) -> ModelTransfer:
        return requests.state_of(self.process, posted.started).transfers[0]

    def linger(self, posted: ModelPosted) -> None:
        self.transfer(posted).release()  # So that it is not reported as leaked.
        posted.data = None
        super().linger(posted)

    def end_sweep(self, tape: int) -> None:
        """Wait for the sends that are still under way."""
        try:
            due = self.settle(tape)
        except RequestError as error:
            if error.posted is None:
                raise
            self._stop_at_leak(error.posted)
        for posted in due:
            with self.calling(posted.caller, "wait"):
                posted.started.Wait()

    def census(self, tape: int) -> str:
        """A line for each channel of sends or receives, as `Tape::Census` writes it."""
        channels: dict[object, list[ModelPosted]] = {}
        for posted in self.tapes[tape].values():
            if posted.role != "collective":
                channels.setdefault(posted.channel, []).append(posted)
        lines = []
        for messages in channels.values():
            last = messages[-1]
            digest = zlib.crc32("".join(f"{m.digest} {m.dtype}" for m in messages).encode())
            is_send = int(last.role == "send")
            fields = last.comm, last.peer, last.tag, is_send, digest, len(messages)
            lines.append(f"{' '.join(map(str, fields))} {last.caller.site}\n")
        return "".join(lines)

    @contextmanager
    def calling(self, caller: CallSite, name: str, reverses: int | None = None) -> Iterator[None]:
        """Attribute the calls of mpi4py inside to the caller, and make a finding of an error."""
        process = self.process
        outer = process.label
        process.label = Label(name, caller.sweep, reverses)
        try:
            with blaming(caller.site):
                yield
        except (MPI.Exception, RequestError) as error:
            posted = error.posted if isinstance(error, RequestError) else None
            if not isinstance(posted, ModelPosted):
                self._stop(rejection(process.rank, name, caller.site, str(error), caller.sweep))
            if posted.started is not None:
                self._stop_at_leak(posted)
            mention = Mention(process.rank, posted.name, caller.site, sweep="adjoint")
            self._stop(Fault("deadlock", _NEVER_RELEASED, [mention], sweep="adjoint"))
        finally:
            process.label = outer

    def _stop_at_leak(self, posted: Posted) -> NoReturn:
        assert isinstance(posted, ModelPosted)
        mention = Mention(self.process.rank, posted.name, posted.caller.site)
        fix = "Wait for it inside the function."
        self._stop(Fault("leaked-request", _NEVER_WAITED, [mention], fix))

    def _stop(self, fault: Fault) -> NoReturn:
        self.process.faults.append(fault)
        self.process.stop()


class ModelRequests(Requests):
    """Posts and waits on the model, for NumPy's blocks and for the primitives of a jaxpr alike.

    Blocks outlive a run and are shared among simulated ranks, so `table` is asked for the running
    rank's at every call.
    """

    def __init__(self, table: Callable[[], RankTable], context: Context, dtype: np.dtype) -> None:
        self._table = table
        self._context = context
        self._dtype = dtype

    def isend(
        self,
        tape: int,
        x: ArrayLike,
        dest: int | None = None,
        tag: int = 0,
        mode: str = "standard",
        reverses: int = 0,
    ) -> int:
        with self._calling(tape, "isend", reverses > 0) as caller:
            data = np.array(x, self._dtype).reshape(-1).view(np.uint8)
            dest, tag, size = self._envelope(tape, reverses, dest, tag, data.size)
            posted = self._posted(caller, "send", "send", (dest, tag, size), data[:size])
            posted.digest = zlib.crc32(posted.data.data)
            posted.is_buffered = mode == "buffered" or posted.comm in self._table().private
            spec = [posted.data, native.mpi_datatype(self._dtype)]
            if mode == "synchronous":
                return self._post(posted, lambda comm: comm.Issend(spec, dest, tag), reverses)
            return self._post(posted, lambda comm: comm.Isend(spec, dest, tag), reverses)

    def irecv(
        self, tape: int, count: int = 0, source: int | None = None, tag: int = 0, reverses: int = 0
    ) -> int:
        with self._calling(tape, "irecv", reverses > 0) as caller:
            room = count * self._dtype.itemsize
            source, tag, room = self._envelope(tape, reverses, source, tag, room)
            data = np.zeros(room, np.uint8)
            posted = self._posted(caller, "receive", "receive", (source, tag, room), data)
            spec = [data, native.mpi_datatype(self._dtype)]
            return self._post(posted, lambda comm: comm.Irecv(spec, source, tag), reverses)

    def icollective(
        self, tape: int, rows: ArrayLike, collective: Collective, reverses: int = 0
    ) -> int:
        with self._calling(tape, "icollective", reverses > 0) as caller:
            x = np.array(rows, self._dtype, order="C")
            result = collectives.result_for(collective, x)
            posted = self._posted(caller, "collective", collective.kind, (0, 0, 0), result)
            return self._post(
                posted, lambda comm: collectives.start(comm, collective, x, result), reverses
            )

    def wait_send(self, tape: int, request: int) -> None:
        self.complete_send(tape, request)

    def complete_send(self, tape: int, request: int) -> Posted:
        with self._waiting(tape, request, "send") as posted:
            if posted.is_buffered:
                self._table().linger(posted)
            else:
                posted.started.Wait()
        return posted

    def wait_recv(self, tape: int, request: int, shape: Shape) -> np.ndarray:
        result = np.zeros(shape, self._dtype)
        self.complete_receive(tape, request, result)
        return result

    def complete_receive(self, tape: int, request: int, result: np.ndarray) -> Posted:
        """Wait, and overwrite as much of a contiguous array as the message fills."""
        with self._waiting(tape, request, "receive") as posted:
            status = MPI.Status()
            posted.started.Wait(status)
            self._table().arrive(posted, status.source, status.tag, status.count, status.cancelled)
            arrived = posted.data[: posted.size]
            result.reshape(-1).view(np.uint8)[: arrived.size] = arrived
            posted.digest = zlib.crc32(arrived.data)
        return posted

    def wait_collective(self, tape: int, request: int, shape: Shape | None = None) -> np.ndarray:
        """The result, by default with as many rows as the collective receives."""
        with self._waiting(tape, request, "collective") as posted:
            posted.started.Wait()
            result: np.ndarray = posted.data
        return result if shape is None else result.reshape(shape)

    def ready(self, tape: int, numbers: Iterable[int], blocks: bool) -> int:
        """The position of a request whose wait would not block, or -1."""
        table = self._table()
        with self._calling(tape, "wait"):
            candidates = table.candidates(numbers, blocks)
            for place, posted in candidates.items():
                if posted.is_buffered:
                    return place
            started = [requests.state_of(table.process, p.started) for p in candidates.values()]
            done = requests.completed(table.process, started, "any", blocks)
        return list(candidates)[done[0]] if done else -1

    def probe(self, tape: int, source: int, tag: int, blocks: bool) -> list[int]:
        """Whether a message is waiting, and then its source, tag and bytes."""
        with self._calling(tape, "probe"):
            comm = communicators.lookup(self._context.comm)
            status = MPI.Status()
            if not (comm.Probe if blocks else comm.Iprobe)(source, tag, status):
                return [0, 0, 0, 0]
            return [1, status.source, tag if source == MPI.PROC_NULL else status.tag, status.count]

    def drop(self, tape: int, request: int) -> None:
        with self._calling(tape, "drop"):
            self._table().drop(request)

    @contextmanager
    def _calling(self, tape: int, name: str, is_adjoint: bool = False) -> Iterator[CallSite]:
        caller = CallSite(int(tape), self._context.site, is_adjoint or self._context.adjoint)
        with self._table().calling(caller, name):
            yield caller

    @contextmanager
    def _waiting(self, tape: int, request: int, role: Role) -> Iterator[ModelPosted]:
        with self._calling(tape, "wait", request < 0) as caller:
            posted = self._table().claim(
                request,
                role,
                caller.tape,
                caller.is_adjoint,
                lambda n: self.irecv(tape, reverses=n),
            )
            yield posted
            posted.data = None  # The tape keeps the request, but need not keep its bytes.

    def _envelope(
        self, tape: int, reverses: int, peer: int | None, tag: int, size: int
    ) -> Envelope:
        """The envelope for a post. If an adjoint's rule gives a peer and a tag, they are tried."""
        envelope = self._table().envelope(int(tape), max(reverses, 0), peer or 0, tag, size)
        return (peer, tag, envelope[2]) if reverses > 0 and peer is not None else envelope

    def _posted(
        self, caller: CallSite, role: Role, name: str, envelope: Envelope, data: np.ndarray
    ) -> ModelPosted:
        comm = self._context.comm.number
        if caller.is_adjoint:
            self._table().order(caller.tape)
            comm = self._table().adjoint_comms[caller.tape][comm]
        posted = ModelPosted(role, comm, envelope, data)
        posted.caller = caller
        posted.name = name
        posted.dtype = self._dtype
        return posted

    def _post(
        self, posted: ModelPosted, start: Callable[[MPI.Comm], MPI.Request], reverses: int
    ) -> int:
        """A negative `reverses` is minus the id of the recorded message that this replays."""
        table, caller = self._table(), posted.caller
        origin = table.taped(caller.tape, reverses).message_id if reverses > 0 else None

        def launch() -> MPI.Request:
            with table.calling(caller, posted.name, origin):
                comm = table.private.get(posted.comm) or communicators.lookup(self._context.comm)
                return start(comm)

        number = table.post(posted, launch, caller.tape, caller.is_adjoint, max(reverses, 0))
        if reverses < 0:
            posted.message_id = -reverses
        elif not reverses:
            posted.message_id = next(iter(table.transfer(posted).numbers), None)
        return abs(number)
