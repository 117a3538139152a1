"""This rank's own loads and stores in a window.

The shadow's buffer for the window's memory is a *replica*: it has what this rank has stored there,
and what it is known to have loaded. Other ranks' writes can become visible only at an MPI call. So
after each call the buffer gets a new value, which stands for the old one with those of the others'
writes that the rank loads before its next call. And before each call, the words that it has stored
become a write.
"""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import Buffer, Index
from mpiad.capture.mpi.messages import STORES
from mpiad.capture.mpi.remote.accesses import (
    Extent,
    Read,
    RemoteAccesses,
    RemoteMemory,
    Write,
    of_bytes,
    word_type,
)
from mpiad.capture.session import Session
from mpiad.capture.solvers.nodes import calls_of
from mpiad.runtime.mpi import MPI
from mpiad.trace.addresses import address, bounds
from mpiad.trace.tape import Value
from mpiad.typing import Shape


class Area:
    """Addresses of this process that show a part of a window, from `offset` bytes into that."""

    def __init__(self, memory: RemoteMemory, start: int, nbytes: int, offset: int) -> None:
        self.memory, self.start, self.end, self.offset = memory, start, start + nbytes, offset
        self.replica: Replica | None = None
        # For ranges of its addresses, what stands for their bytes. They cannot be read as floats.
        self.raw: dict[tuple[int, int], Buffer] = {}
        self.lenders: dict[int, object] = {}  # Through which arrays of floats have reached it.
        # The addresses between which the program has been seen to keep floats.
        self.floats = self.end, self.start

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.end and self.start < end


def at_address(start: int, shape: Shape, dtype: np.dtype) -> ndarray:
    memory: Any = MPI.buffer.fromaddress(start, math.prod(shape) * dtype.itemsize)
    return ndarray(shape, dtype, memory)


class Replica:
    """Watches the buffer of an area. The shadow tells it of every access, as it does a receive."""

    def __init__(self, session: Session, area: Area, array: ndarray, buffer: Buffer) -> None:
        """`array` is any array in the buffer, which it keeps alive."""
        self._session, self._area, self.array, self.buffer = session, area, array, buffer
        self._accesses = session.kept(RemoteAccesses)
        self._published: Value | None = None
        self._read: Read | None = None
        self._has_loads = self._has_stores = False
        self._store_site = session.tape.site
        self._word = word = word_type(buffer.dtype) if buffer.is_readable else np.dtype(np.uint8)
        count = buffer.nbytes // word.itemsize if buffer.is_readable else 0
        self._words = at_address(buffer.address, (count,), word)
        self._numbers = np.arange(count)
        addresses = buffer.address + word.itemsize * self._numbers
        self._is_outside = (addresses < area.start) | (addresses + word.itemsize > area.end)
        # Whether a word is outside the area, or has been loaded or stored since the last call.
        self._is_current = self._is_outside.copy()
        self._is_loaded = np.zeros(count, bool)
        self._is_stored = np.zeros(count, bool)
        self._known = self._words.copy()  # What the replica's value really is.
        self._before = np.empty_like(self._known)
        self._seen = np.empty_like(self._known)
        session.tape.settle()
        buffer.transits += (self,)

    def store_all(self) -> None:
        """Count all that the area holds as stored."""
        self._is_stored = ~self._is_outside
        self._has_stores = True

    def load_all(self) -> None:
        self._load(self._numbers)

    def open(self) -> None:
        """Give the buffer the value that stands for it until the next MPI call."""
        session, buffer = self._session, self.buffer
        session.tape.settle()
        if not buffer.is_readable:
            is_published = buffer.value is self._published
            buffer.value = session.shadow.depend([buffer.value, *session.log.exposed.outputs])
            self._published = buffer.value if is_published else None
            return
        time = session.log.time
        nothing = of_bytes(0, 0, is_exact=True)
        self._read = Read(self._area.memory, nothing, session.tape.site, time, time, is_local=True)
        buffer.value = self._accesses.result(session, self._read, buffer.type, buffer.value)

    def is_idle(self) -> bool:
        return not self._has_loads and not self._has_stores

    def postpone(self) -> None:
        """Let the buffer's value stand for the time after an MPI call that has left no node."""
        if self._read:
            self._read.start = self._read.end = self._session.log.time

    def close(self) -> None:
        """Log the loads since `open`."""
        read, self._read = self._read, None
        if read and read.node and self._has_loads:
            read.positions = positions = np.flatnonzero(self._is_loaded)
            read.extent = self._extent(positions)
            read.seen, before = self._seen[positions], self._before[positions]
            read.before = read.seen if read.seen.tobytes() == before.tobytes() else before
            self._accesses.log.append(read)
            self._is_loaded[:] = False
        elif read and read.node:
            self._accesses.cancel(read)
            if self.buffer.value is read.node.outputs[0]:
                self.buffer.value = read.node.inputs[0]
        self._has_loads = False
        # What a call has just received is still to be published.
        np.logical_or(self._is_outside, self._is_stored, out=self._is_current)

    def publish(self, time: int | None = None) -> None:
        """Log the stores so far as a write, by default at the time of the stores before a call."""
        session, buffer, area = self._session, self.buffer, self._area
        time = session.log.time + STORES if time is None else time
        is_followed = session.shadow.find(self.array) is buffer and buffer.is_readable
        session.tape.settle()
        if is_followed and self._has_stores:
            positions = np.flatnonzero(self._is_stored)
            write = Write(area.memory, self._extent(positions), self._store_site, time, time)
            write.positions, write.data = positions, self._known[positions]
            self._is_stored[:] = False
        elif not is_followed and buffer.value is not self._published:
            extent = of_bytes(area.offset, area.offset + area.end - area.start, is_exact=False)
            write = Write(area.memory, extent, session.tape.site, time, time)
            self._published = buffer.value
        else:
            return
        self._has_stores = False
        write.is_local, write.value = is_followed, buffer.value
        self._accesses.add_write(session, write)

    def detach(self) -> None:
        buffer = self.buffer
        buffer.transits = tuple([other for other in buffer.transits if other is not self])

    def _extent(self, positions: ndarray) -> Extent:
        start = self._area.offset + self.buffer.address - self._area.start
        return self._accesses.of_words(start, positions * self._word.itemsize, self._word)

    def _positions(self, array: ndarray, key: Index) -> ndarray:
        """The buffer's words in `array[key]`, or those between its ends if it splits any."""
        size, base = self._word.itemsize, self.buffer.address
        start, end = bounds(array)
        offset = address(array) - base
        is_inside = base <= start and end <= base + self._words.nbytes and array.size
        if not is_inside or any(n % size for n in (offset, array.itemsize, *array.strides)):
            return self._numbers[max(0, (start - base) // size) : max(0, -((base - end) // size))]
        pitch = self._numbers.itemsize
        strides = [stride // size * pitch for stride in array.strides]
        numbers = ndarray(array.shape, np.intp, self._numbers, offset // size * pitch, strides)
        firsts = np.ravel(numbers if key is None else numbers[key])
        width = array.itemsize // size
        return firsts if width == 1 else np.add.outer(firsts, np.arange(width)).ravel()

    def _load(self, positions: ndarray) -> None:
        new = positions[~self._is_current[positions]]
        if new.size and self._read:
            if not self._has_loads:
                self._read.site = self._session.tape.site
            self._read.is_in_residual |= calls_of(self._session).depth > 0
            self._has_loads = True
            self._is_current[new] = self._is_loaded[new] = True
            self._before[new] = self._known[new]
            self._known[new] = self._seen[new] = self._words[new]

    # What follows is the shadow's `OpenReceive`.

    def cause(self) -> Value:
        return self.buffer.value

    def covers(self, position: int) -> bool:
        width = self.buffer.dtype.itemsize // self._word.itemsize
        return not self._is_outside[position * width]

    def overlap(self, array: ndarray, key: Index = None) -> None:
        """Whoever asks may read the elements, so they count as loaded. None of them is awaited."""
        self._load(self._positions(array, key))

    def read(self, value: Value, array: ndarray, key: Index) -> Value:
        self._load(self._positions(array, key))
        return value

    def write(self, array: ndarray, key: Index) -> None:
        positions = self._positions(array, key)
        positions = positions[~self._is_outside[positions]]
        if positions.size:
            self._has_stores = True
            self._store_site = self._session.tape.site
            self._is_current[positions] = self._is_stored[positions] = True
            self._known[positions] = self._words[positions]
