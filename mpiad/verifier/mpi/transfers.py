"""An operation as its own rank sees it: with buffers, which are MPI's until the wait."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from mpiad.mpi_model import ANY, Arrival, Fault, Mention, Operation
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import datatypes
from mpiad.verifier.mpi.buffers import BufferRegion
from mpiad.verifier.mpi.process import Process

_MOST_COMPARED = 256  # A new buffer is compared with so many of the latest.
_CHANGED = "A buffer is changed between the post and the wait, when MPI may be using it."
_OVERLAP = "Two requests use the same memory at the same time, and one of them writes to it."


class Transfer:
    """Without an operation it is one with PROC_NULL, which is complete from the start."""

    def __init__(
        self,
        process: Process,
        operation: Operation | None,
        reads: Sequence[BufferRegion] = (),
        writes: Sequence[BufferRegion] = (),
        deliver: Callable[[Any], Any] | None = None,
    ) -> None:
        """`deliver` gets what arrives.

        If it writes no buffer, it runs at the wait, which returns its result.
        """
        self._process, self.operation, self.reads, self.writes = process, operation, reads, writes
        self.deliver = deliver
        self._contents: list[bytes] | None = None
        self.arrival: Arrival | None = None
        self.is_dropped = False  # Whether the program has no request for it any more.
        if operation:
            self._check_overlaps()
            process.faults += datatypes.faults(operation, reads, writes)
            process.post(operation, self._arrive)

    @property
    def numbers(self) -> list[int]:
        return [self.operation.number] if self.operation else []

    def leave_open(self) -> "Transfer":
        """The program goes on before it is complete."""
        if self.operation:
            self._process.open[self.operation.number] = self
            if self.reads or self.writes:
                self._process.in_use[self] = None
                self._contents = self._read()
        return self

    def wait(self, status: MPI.Status | None = None) -> Any:
        if self.operation:
            self._process.wait(self.numbers)
        return self.finish(status)

    def finish(self, status: MPI.Status | None = None) -> Any:
        """Once a wait has returned it."""
        self._check_contents()
        self.release()
        self.describe(status)
        if self.operation:
            self._process.forget(self.operation.number)
        if self.deliver and self.arrival and not self.writes and not self.arrival.is_cancelled:
            return self.deliver(self.arrival.data)
        return None

    def release(self) -> None:
        """The buffers are the program's again, or it has given up knowing when they are."""
        self._contents = None
        self._process.in_use.pop(self, None)
        if self.operation:
            self._process.open.pop(self.operation.number, None)

    def describe(self, status: MPI.Status | None) -> None:
        if self.operation and self.arrival:
            source, tag = self.arrival.source, self.arrival.tag
            source = (
                MPI.ANY_SOURCE if source == ANY else self.operation.context.members.index(source)
            )
            fill(
                status,
                source,
                MPI.ANY_TAG if tag == ANY else tag,
                self.arrival.size,
                self.arrival.is_cancelled,
            )
        else:
            fill(status, MPI.PROC_NULL)

    def _arrive(self, arrival: Arrival) -> None:
        self.arrival = arrival
        if self.deliver and self.writes and not arrival.is_cancelled:
            self._check_contents()
            self.deliver(arrival.data)
            self.arrival = Arrival(*arrival[:4])
            if self._contents is not None:
                self._contents = self._read()

    def _read(self) -> list[bytes]:
        return [region.read() for region in (*self.reads, *self.writes)]

    def _check_contents(self) -> None:
        if self._contents is not None and not self.is_dropped and self._contents != self._read():
            assert self.operation
            fix = (
                "Wait for the request before writing to its buffer, or give it a copy or a buffer"
                " of its own."
            )
            self._process.faults.append(
                Fault("buffer-race", _CHANGED, [Mention.of(self.operation)], fix)
            )
            self._contents = None

    def _check_overlaps(self) -> None:
        assert self.operation
        for other in itertools.islice(reversed(self._process.in_use), _MOST_COMPARED):
            if not other.is_dropped and (
                overlap(self.writes, (*other.reads, *other.writes))
                or overlap(self.reads, other.writes)
            ):
                self._process.faults.append(overlapping(other.operation, self.operation))
                other.is_dropped = self.is_dropped = True  # That their contents change is no news.


def overlap(first: Sequence[BufferRegion], second: Sequence[BufferRegion]) -> bool:
    if not first or not second:
        return False
    if len(first) == len(second) == 1:
        return first[0].overlaps(second[0])
    low, high = min(region.low for region in second), max(region.high for region in second)
    return any(a.overlaps(b) for a in first if a.low < high and low < a.high for b in second)


def overlapping(*operations: Operation) -> Fault:
    fix = (
        "Give each its own buffer, or wait for one before posting the other. In one call, use"
        " IN_PLACE or _replace."
    )
    return Fault("buffer-race", _OVERLAP, list(map(Mention.of, operations)), fix)


def fill(
    status: MPI.Status | None,
    source: int,
    tag: int = MPI.ANY_TAG,
    size: int = 0,
    cancelled: bool = False,
) -> None:
    if status is not None:
        if not isinstance(status, MPI.Status):
            raise TypeError(
                f"status must be an MPI.Status or None, and is {type(status).__name__}."
            )
        status.source, status.tag, status.error = source, tag, MPI.SUCCESS
        status.Set_elements(MPI.BYTE, size)
        status.Set_cancelled(cancelled)
