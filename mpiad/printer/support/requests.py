"""The requests of a printed adjoint whose messages cannot be paired before it runs."""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

# A printed module has the values that these had when it was printed.
PROC_NULL, ANY_SOURCE, ANY_TAG = MPI.PROC_NULL, MPI.ANY_SOURCE, MPI.ANY_TAG


class Requests:
    """Numbered requests, for messages whose order or envelope is known only as the program runs.

    Request -n is the adjoint of request n. Messages on one channel match in the order of their
    posts, so an adjoint is held until those of all later posts on its channel have gone out. Peers
    and tags are numbered as by the MPI library under which this was printed.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.calls: dict[int, Any] = {}
        self.taped: list[int] = []
        self.channels: dict[Any, list[int]] = collections.defaultdict(list)
        self.sending: collections.deque[Any] = collections.deque()

    def isend(
        self, comm: Any, x: Any, dest: int, tag: int, mode: str = "Isend", **kind: Any
    ) -> int:
        data = np.array(x, order="C").ravel()
        if "reverses" in kind:  # An adjoint is as long as the message that really travelled.
            data = data[: self.calls[kind["reverses"]].count // data.itemsize]
        start = functools.partial(getattr(comm, mode), [data, MPI.BYTE], self.peer(dest), tag)
        return self.post(start, comm=comm, role=mode, peer=dest, tag=tag, data=data, **kind)

    def irecv(self, comm: Any, like: Any, source: int, tag: int, **kind: Any) -> int:
        data = np.empty_like(
            self.calls[kind["reverses"]].data if "reverses" in kind else np.ravel(like)
        )
        start = functools.partial(comm.Irecv, [data, MPI.BYTE], self.peer(source), self.tag(tag))
        return self.post(start, comm=comm, role="Irecv", peer=source, tag=tag, data=data, **kind)

    def icollective(self, comm: Any, start: Callable[..., Any], x: Any, y: Any, **kind: Any) -> int:
        x, y = np.array(x, order="C"), np.array(y, order="C")
        return self.post(
            functools.partial(start, x, y), comm=comm, role="all", peer=0, tag=0, data=y, **kind
        )

    def post(
        self, start: Callable[[], Any], is_taped: bool = False, reverses: int = 0, **fields: Any
    ) -> int:
        number = -reverses or next(self.numbers)
        call = self.calls[number] = types.SimpleNamespace(
            start=start, is_open=True, count=0, **fields
        )
        if not reverses:
            call.request = start()
            self.taped += [number] * is_taped
            return number
        waiting = self.channels[self.channel(reverses)]
        while waiting and -waiting[-1] in self.calls:
            released = self.calls[-waiting.pop()]
            released.request = released.start()
        return number

    def channel(self, number: int) -> tuple[Any, ...]:
        call = self.calls[number]
        return (
            call.comm.handle,
            call.role.endswith("send"),
            call.role == "all",
            int(call.peer),
            int(call.tag),
        )

    def wait_send(self, number: int) -> tuple[int, int]:
        """The data are a copy, so only a synchronous send has to block."""
        call = self.calls[number]
        call.is_open = False
        if call.role == "Issend":
            call.request.Wait()
        self.sending.append(call.request)
        while self.sending and self.sending[0].Test():
            self.sending.popleft()
        return call.peer, call.tag

    def wait_recv(self, number: int, old: Any, comm: Any = None) -> tuple[Any, int, int, int]:
        """The buffer after the message, and the message's source, tag and bytes."""
        if number not in self.calls:  # This is the adjoint of a send that had no wait.
            self.irecv(
                comm, old, self.calls[-number].peer, self.calls[-number].tag, reverses=-number
            )
        call, status, new = self.calls[number], MPI.Status(), np.array(old, order="C")
        call.request.Wait(status)
        is_void = call.peer == PROC_NULL or status.Is_cancelled()
        call.peer, call.tag, call.count = (
            (PROC_NULL, 0, 0) if is_void else (status.source, status.tag, status.count)
        )
        arrived = call.data[: call.count // new.itemsize]
        new.reshape(-1)[: arrived.size], call.is_open = arrived, False
        return new[()], call.peer, call.tag, call.count

    def wait_collective(self, number: int) -> Any:
        call = self.calls[number]
        call.request.Wait()
        call.is_open = False
        return call.data

    def ready(self, numbers: Sequence[int], blocks: bool) -> int:
        """The position of a request whose wait would not block, or -1."""
        calls = [
            (position, self.calls[n]) for position, n in enumerate(numbers) if self.calls[n].is_open
        ]
        while True:
            found = next((position for position, call in calls if call.request.Get_status()), -1)
            if found >= 0 or not blocks or not calls:
                return found

    def probe(self, comm: Any, source: int, tag: int, blocks: bool) -> tuple[int, int, int, int]:
        status = MPI.Status()
        if source == PROC_NULL:
            return 1, source, tag, 0
        found = (comm.Probe if blocks else comm.Iprobe)(self.peer(source), self.tag(tag), status)
        return (1, status.source, status.tag, status.count) if found else (0, 0, 0, 0)

    def drop(self, number: int) -> None:
        if self.calls[number].role == "Irecv":
            self.calls[number].request.Cancel()

    def finish(self) -> None:
        """End a sweep. All envelopes are known now, and all sends can complete."""
        MPI.Request.Waitall(
            [call.request for call in self.calls.values() if call.role.endswith("send")]
        )
        for number in self.taped:
            self.channels[self.channel(number)].append(number)

    @staticmethod
    def peer(number: int) -> int:
        return {PROC_NULL: MPI.PROC_NULL, ANY_SOURCE: MPI.ANY_SOURCE}.get(number, number)

    @staticmethod
    def tag(number: int) -> int:
        return MPI.ANY_TAG if number == ANY_TAG else number
