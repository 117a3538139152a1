"""The elements that open receives will fill, and what the program does to them too early.

Until its wait, a receive's buffer holds the old data or the new, as timing has it. MPI forbids
touching it, yet programs do, mostly without harm: they copy a whole field while its halo travels,
or send a row with a corner that nobody uses. So such a read is not refused. The elements that it
takes from the buffer become constants whose cotangent must be zero, and only an objective that
depends on them is an error. A write races with the message in the same way, so the elements that it
touches are such constants after the wait.

Reads of the rest of the array cost one comparison of address ranges, or a look at a mask where the
two interleave.
"""

import copy

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import Buffer, Index
from mpiad.capture.memory.shadow import Shadow
from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.addresses import address, bounds
from mpiad.trace.tape import Loss, Node, Op, Tape, Value

_READ = (
    "it reads a buffer that the call at {} may still be filling.\n"
    "Wait for that request first, or read only the elements that it does not receive into."
)
_WRITE = (
    "it writes to a buffer that the call at {} may still be filling.\n"
    "Wait for that request first, or write only to the elements that it does not receive into."
)


class Race(Loss):
    """The loss of elements that were touched while a receive into them was open."""


class Transit:
    """An open receive into `flat`, or into those `positions` of it.

    `Shadow` reports every access to its buffer.
    """

    def __init__(
        self, shadow: Shadow, races: list[Node], flat: ndarray, positions: ndarray | None
    ) -> None:
        """Start watching, which must come before the post, while the buffer has its old contents.

        `races` collects the lost values.
        """
        self._tape: Tape = shadow.tape
        self._shadow, self._races, self._flat, self._positions = shadow, races, flat, positions
        self._site, self._bounds = self._tape.site, bounds(flat)
        self._buffer: Buffer | None = shadow.held(flat) if flat.size else None
        self._mask: ndarray | None = None
        self._writes: list[tuple[ndarray, Index, Site]] = []
        self._arrival: Node | None = None
        if self._buffer:
            self._buffer.transits += (self,)

    def close(self) -> None:
        """Stop watching. This comes before the message is written to the shadow."""
        if self._buffer:
            self._buffer.transits = tuple(
                [other for other in self._buffer.transits if other is not self]
            )

    def arrived(self, message: Value) -> None:
        """Lose the elements that were written too early, once the shadow has the message."""
        if self._arrival:
            self._arrival.inputs = (message,)
        for array, key, site in self._writes:
            mask = self.overlap(array, key)
            assert mask is not None
            value = self._shadow.read(array, key)
            self._shadow.write(array, self._lost(value, array, key, mask, _WRITE, site), key)

    def cause(self) -> Value:
        """A value that is active if the message turns out to be."""
        if self._arrival is None:
            self._arrival = self._tape.add(Op(tape_ops.dependence), (), ((), np.dtype(bool)))
        return self._arrival.outputs[0]

    def read(self, value: Value, array: ndarray, key: Index) -> Value:
        """What stands for `array[key]`, which the shadow has as `value`."""
        mask = self.overlap(array, key)
        if mask is None:
            return value
        return self._lost(value, array, key, mask, _READ, self._tape.site)

    def write(self, array: ndarray, key: Index) -> None:
        if self.overlap(array, key) is not None:
            self._writes.append((array, copy.deepcopy(key), self._tape.site))

    def covers(self, position: int) -> bool:
        """Whether it fills this element of the buffer."""
        return bool(self._bytes()[position * self._flat.itemsize])

    def overlap(self, array: ndarray, key: Index = None) -> ndarray | None:
        """Which elements of `array[key]` it fills, or None for none."""
        assert self._buffer
        start, end = bounds(array)
        if end <= self._bounds[0] or self._bounds[1] <= start:
            return None
        if start < self._buffer.address or end > self._buffer.address + self._buffer.nbytes:
            mask = np.ones(array.shape, bool)
        else:
            offset = address(array) - self._buffer.address
            mask = ndarray(array.shape, bool, self._bytes(), offset, array.strides)
        mask = np.asarray(mask if key is None else mask[key])
        return mask if mask.any() else None

    def _bytes(self) -> ndarray:
        """A flag for each byte of the buffer."""
        assert self._buffer
        if self._mask is None:
            self._mask = np.zeros(self._buffer.nbytes, bool)
            start, end = (max(0, bound - self._buffer.address) for bound in self._bounds)
            elements = self._mask[start:end].reshape(-1, self._flat.itemsize)
            elements[... if self._positions is None else self._positions] = True
        return self._mask

    def _lost(
        self, value: Value, array: ndarray, key: Index, mask: ndarray, reason: str, site: Site
    ) -> Value:
        """`value` with the masked elements lost, if it or the message is active.

        They are as the program saw them.
        """
        tape = self._tape
        real = np.asarray(array if key is None else array[key])[mask]
        op = Op.of(tape_ops.lost, reason=reason.format(self._site))
        node = tape.add(op, (value, self.cause()), (real.shape, real.dtype))
        node.site, node.real = site, real
        self._races.append(node)
        positions = tape.constant(np.flatnonzero(mask))
        return tape.emit(Op(tape_ops.scatter), (value, *node.outputs, positions), value.type)


class Transits:
    """An open receive into several arrays."""

    def __init__(self, parts: list[Transit]) -> None:
        self._parts = parts

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def arrived(self, message: Value) -> None:
        for part in self._parts:
            part.arrived(message)


def settle(races: list[Node]) -> None:
    """Turn the races that involve active data into losses, once activity is known.

    Whether these losses keep a recording from being replayed is decided later.
    """
    for node in races:
        if node.is_active:
            node.outputs[0].loss = Race(node.site, dict(node.op.params)["reason"])
        node.inputs, node.is_active = (), False
