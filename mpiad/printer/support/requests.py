"""The requests of a printed adjoint whose messages cannot be paired before it runs."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from mpiad.mpi_table import Role
from mpiad.request_model import Posted, RequestTable

# A printed module has the values that these had when it was printed.
PROC_NULL, ANY_SOURCE, ANY_TAG = MPI.PROC_NULL, MPI.ANY_SOURCE, MPI.ANY_TAG


class NumberedRequests:
    """Requests for messages whose order or envelope is known only as the program runs.

    Request -n is the adjoint of request n. Peers and tags are numbered as by the MPI library under
    which this was printed.
    """

    TAPE = 1  # There is only one forward sweep.

    def __init__(self) -> None:
        self.table: RequestTable[Posted] = RequestTable(PROC_NULL)
        self.table.open_tape(self.TAPE)
        self.synchronous: set[int] = set()

    def isend(
        self,
        comm: MPI.Comm,
        x: ArrayLike,
        dest: int,
        tag: int,
        mode: str = "Isend",
        is_taped: bool = False,
        reverses: int = 0,
    ) -> int:
        data = np.array(x, order="C").reshape(-1).view(np.uint8)
        dest, tag, size = self.table.envelope(self.TAPE, reverses, dest, tag, data.size)
        start = functools.partial(
            getattr(comm, mode), [data[:size], MPI.BYTE], self.peer(dest), tag
        )
        posted = Posted("send", comm.handle, (int(dest), int(tag), size), data)
        number = self.post(posted, start, is_taped, reverses)
        if mode == "Issend":
            self.synchronous.add(number)
        return number

    def irecv(
        self,
        comm: MPI.Comm,
        like: ArrayLike | None,
        source: int,
        tag: int,
        is_taped: bool = False,
        reverses: int = 0,
    ) -> int:
        size = np.asarray(like).nbytes
        source, tag, size = self.table.envelope(self.TAPE, reverses, source, tag, size)
        data = np.empty(size, np.uint8)
        start = functools.partial(comm.Irecv, [data, MPI.BYTE], self.peer(source), self.tag(tag))
        posted = Posted("receive", comm.handle, (int(source), int(tag), size), data)
        return self.post(posted, start, is_taped, reverses)

    def icollective(
        self,
        comm: MPI.Comm,
        start: Callable[[np.ndarray, np.ndarray], MPI.Request],
        x: ArrayLike,
        y: ArrayLike,
        is_taped: bool = False,
        reverses: int = 0,
    ) -> int:
        buffers = np.array(x, order="C"), np.array(y, order="C")
        posted = Posted("collective", comm.handle, (0, 0, 0), buffers)
        return self.post(posted, functools.partial(start, *buffers), is_taped, reverses)

    def wait_send(self, number: int) -> tuple[int, int]:
        """The data are a copy, so only a synchronous send has to block."""
        posted = self.claim(number, "send")
        if number in self.synchronous:
            posted.started.Wait()
        self.table.linger(posted)
        lingering = self.table.lingering
        while lingering and lingering[0].started.Test():
            lingering.popleft().data = None
        return posted.peer, posted.tag

    def wait_recv(
        self, number: int, old: ArrayLike, comm: MPI.Comm = MPI.COMM_NULL
    ) -> tuple[ArrayLike, int, int, int]:
        """The buffer after the message, and the message's source, tag and count."""
        posted = self.claim(number, "receive", comm)
        status = MPI.Status()
        posted.started.Wait(status)
        self.table.arrive(posted, status.source, status.tag, status.count, status.Is_cancelled())
        new = np.array(old, order="C")
        new.reshape(-1).view(np.uint8)[: posted.size] = posted.data[: posted.size]
        posted.data = None
        return new[()], posted.peer, posted.tag, posted.size // new.itemsize

    def wait_collective(self, number: int) -> np.ndarray:
        posted = self.claim(number, "collective")
        posted.started.Wait()
        result: np.ndarray = posted.data[1]
        posted.data = None
        return result

    def ready(self, numbers: Sequence[int], blocks: bool) -> int:
        """The position of a request whose wait would not block, or -1."""
        candidates = self.table.candidates(numbers, blocks)
        while True:
            for position, posted in candidates.items():
                if posted.started.Get_status():
                    return position
            if not blocks:
                return -1

    def probe(
        self, comm: MPI.Comm, source: int, tag: int, itemsize: int, blocks: bool
    ) -> tuple[int, int, int, int]:
        """Whether a message is waiting, and then its source, tag and count."""
        if source == PROC_NULL:
            return 1, source, tag, 0
        status = MPI.Status()
        found = (comm.Probe if blocks else comm.Iprobe)(self.peer(source), self.tag(tag), status)
        return (1, status.source, status.tag, status.count // itemsize) if found else (0, 0, 0, 0)

    def drop(self, number: int) -> None:
        self.table.drop(number)

    def finish(self) -> None:
        """End a sweep. All sends can complete now."""
        left = [*self.table.settle(self.TAPE), *self.table.settle(0), *self.table.open.values()]
        MPI.Request.Waitall([posted.started for posted in left if posted.role == "send"])

    def post(
        self, posted: Posted, start: Callable[[], object], is_taped: bool, reverses: int
    ) -> int:
        tape = self.TAPE if is_taped or reverses else 0
        return self.table.post(posted, start, tape, bool(reverses), reverses)

    def claim(self, number: int, role: Role, comm: MPI.Comm = MPI.COMM_NULL) -> Posted:
        tape = self.TAPE if number < 0 else 0
        return self.table.claim(
            number, role, tape, number < 0, lambda n: self.irecv(comm, None, 0, 0, reverses=n)
        )

    @staticmethod
    def peer(number: int) -> int:
        return {PROC_NULL: MPI.PROC_NULL, ANY_SOURCE: MPI.ANY_SOURCE}.get(number, number)

    @staticmethod
    def tag(number: int) -> int:
        return MPI.ANY_TAG if number == ANY_TAG else number
