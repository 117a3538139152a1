"""An operation as its own rank sees it: with buffers, which are MPI's until the wait."""

import array
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mpiad.errors import Site
from mpiad.mpi_model import ANY, Arrival, ByteRuns, CommContext, Fault, Mention, Operation
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import datatypes
from mpiad.verifier.mpi.buffers import BufferRegion
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.tracing import WatchedMemory

_MOST_COMPARED = 256  # A new buffer is compared with so many of the latest.
_RESIZABLE = bytearray, array.array
_CHANGED = "A buffer is changed between the post and the wait, when MPI may be using it."
_OVERLAP = "Two requests use the same memory at the same time, and one of them writes to it."
_READ = "A buffer is read between the post and the wait, when its data may not have arrived."
_WAIT_TO_WRITE = (
    "Wait for the request before writing to its buffer, or give it a copy or a buffer of its own."
)
_WAIT_TO_READ = "Read it after the call that completes it, or leave these elements out until then."
_SEPARATE = (
    "Give each its own buffer, or wait for one before posting the other. "
    "In one call, use IN_PLACE or _replace."
)


class ModelTransfer:
    """A posted operation and its buffers.

    Without an operation it is one with PROC_NULL, which is complete from the start.
    """

    def __init__(
        self,
        process: Process,
        operation: Operation | None,
        reads: Sequence[BufferRegion] = (),
        writes: Sequence[BufferRegion] = (),
        deliver: Callable[[Any], object] | None = None,
        scratch: Sequence[BufferRegion] = (),
    ) -> None:
        """`deliver` gets what arrives.

        If it `writes` no buffer, it runs at the wait, which returns its result. `scratch` is memory
        that MPI would write and the model does not, such as that given to irecv.
        """
        self._process = process
        self.operation = operation
        self.reads = reads
        self.writes = (*writes, *scratch)
        self.deliver = deliver
        self.arrival: Arrival | None = None
        self.holder: weakref.ref[MPI.Request] | None = None
        self.is_polled = False  # Whether a poll for it has failed.
        self._delivers_at_once = bool(writes)
        self._contents: list[bytes] | None = None
        self._is_reported = False  # Whether its buffer has a finding already.
        self._substitute: Operation | None = None
        self._exports: Sequence[memoryview] = ()  # As in mpi4py, these forbid resizing a buffer.
        self._low, self._high = _bounds((*reads, *self.writes))
        if operation:
            self._check_overlaps()
            process.faults += datatypes.faults(operation, reads, writes)
            if process.windows:
                self._note_reads_of_windows(operation)
            process.post(operation, self._arrive)

    @property
    def is_dropped(self) -> bool:
        """Whether the program has no request for it any more."""
        return self.holder is not None and self.holder() is None

    @property
    def numbers(self) -> list[int]:
        return [self.operation.number] if self.operation else []

    def number_in_model(self) -> int:
        """The number of its operation. One with PROC_NULL gets a local operation for this."""
        if self.operation:
            return self.operation.number
        if not self._substitute:
            alone = CommContext("", (self._process.rank,), "")
            self._substitute = self._process.post_local(alone, call="request with PROC_NULL")
        return self._substitute.number

    def leave_open(self) -> "ModelTransfer":
        """Let the program go on before the transfer is complete."""
        if self.operation:
            self._process.open[self.operation.number] = self
            if self.reads or self.writes:
                self._process.in_use[self] = None
                self._contents = self._read()
                for region in (*self.reads, *self.writes):
                    if isinstance(region.memory, _RESIZABLE):
                        self._exports = (*self._exports, memoryview(region.memory))
            # The recorder follows the buffers of the calls that it makes.
            if self.writes and not self._process.is_from_mpiad:
                watched = WatchedMemory(self._low, self._high, self._on_touch)
                self._process.tracer.watched[self] = watched
        return self

    def wait(self, status: MPI.Status | None = None) -> Any:
        if self.operation:
            self._process.wait(self.numbers)
        return self.finish(status)

    def finish(self, status: MPI.Status | None = None) -> Any:
        """End a transfer that a wait has returned, and return the object that it brings."""
        self._check_contents()
        self.release()
        self.describe(status)
        if self.operation:
            self._process.forget(self.operation.number)
        is_due = self.arrival and not self._delivers_at_once and not self.arrival.is_cancelled
        if self.deliver and self.arrival and is_due:
            return self.deliver(self.arrival.data)
        return None

    def release(self) -> None:
        """Give the buffers back to the program."""
        self._contents, self._exports = None, ()
        self._process.in_use.pop(self, None)
        self._process.tracer.watched.pop(self, None)
        if self.operation:
            self._process.open.pop(self.operation.number, None)

    def describe(self, status: MPI.Status | None) -> None:
        arrival = self.arrival
        if not self.operation or not arrival:
            fill(status, MPI.PROC_NULL)
            return
        members = self.operation.context.members
        source = MPI.ANY_SOURCE if arrival.source == ANY else members.index(arrival.source)
        tag = MPI.ANY_TAG if arrival.tag == ANY else arrival.tag
        fill(status, source, tag, arrival.size, arrival.is_cancelled)

    def _arrive(self, arrival: Arrival) -> None:
        self.arrival = arrival
        if self.deliver and self._delivers_at_once and not arrival.is_cancelled:
            self._check_contents()
            self.deliver(arrival.data)
            self.arrival = Arrival(*arrival[:4])
            if self._contents is not None:
                self._contents = self._read()

    def _read(self) -> list[bytes]:
        return list(map(BufferRegion.read, (*self.reads, *self.writes)))

    @property
    def _is_checked(self) -> bool:
        return not self._is_reported and not self.is_dropped

    def _check_contents(self) -> None:
        if self._contents is not None and self._contents != self._read() and self._is_checked:
            assert self.operation
            mentions = [Mention.of(self.operation)]
            self._process.faults.append(Fault("buffer-race", _CHANGED, mentions, _WAIT_TO_WRITE))
            self._contents = None

    def _on_touch(self, runs: ByteRuns, is_store: bool, site: Site) -> None:
        if self._is_checked and any(runs.overlaps(region.runs()) for region in self.writes):
            assert self.operation
            headline, fix = (_CHANGED, _WAIT_TO_WRITE) if is_store else (_READ, _WAIT_TO_READ)
            touch = Mention(self._process.rank, "a store" if is_store else "a load", site)
            mentions = [Mention.of(self.operation), touch]
            self._process.faults.append(Fault("buffer-race", headline, mentions, fix))
            self._is_reported = True

    def _note_reads_of_windows(self, operation: Operation) -> None:
        """What MPI reads of the rank's own windows is a load like any other."""
        for owner, watched in self._process.tracer.watched.items():
            for region in self.reads if not isinstance(owner, ModelTransfer) else ():
                if region.low < watched.high and watched.low < region.high:
                    watched.notify(region.runs(), False, operation.site)
        if not operation.access:
            self._process.check_memory()

    def _check_overlaps(self) -> None:
        assert self.operation
        for other in itertools.islice(reversed(self._process.in_use), _MOST_COMPARED):
            if other._high <= self._low or self._high <= other._low:
                continue
            if other._is_checked and (
                overlap(self.writes, (*other.reads, *other.writes))
                or overlap(self.reads, other.writes)
            ):
                self._process.faults.append(overlapping(other.operation, self.operation))
                other._is_reported = self._is_reported = True


def _bounds(regions: Sequence[BufferRegion]) -> tuple[int, int]:
    if len(regions) == 1:
        return regions[0].low, regions[0].high
    low = min((region.low for region in regions), default=0)
    return low, max((region.high for region in regions), default=0)


def overlap(first: Sequence[BufferRegion], second: Sequence[BufferRegion]) -> bool:
    if not first or not second:
        return False
    if len(first) == len(second) == 1:
        return first[0].overlaps(second[0])
    low, high = _bounds(second)
    return any(a.overlaps(b) for a in first if a.low < high and low < a.high for b in second)


def overlapping(*operations: Operation) -> Fault:
    return Fault("buffer-race", _OVERLAP, list(map(Mention.of, operations)), _SEPARATE)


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
