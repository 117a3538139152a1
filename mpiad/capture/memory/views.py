"""From a view of a buffer to the part of the buffer's value that it shows.

A view is a *box* if it is a strided slice of the buffer, which `trace/regions.py` decides. Any
other view, and any index that copies, is known by its elements' *positions* in the buffer.
"""

import functools
import math
from collections import deque
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import (
    TRACKED_DTYPES,
    Buffer,
    Index,
    in_memory_order,
    origin,
    words,
)
from mpiad.trace import regions, tape_ops
from mpiad.trace.addresses import FIRST_FIELDS, WORD_BITS, address, bounds
from mpiad.trace.tape import Op, Tape, Type, Value
from mpiad.typing import Shape

# A view that is a box of its owner's elements: the region, where that starts, and the view's type.
_Part: TypeAlias = tuple[regions.Region, Value, Type]
# The same, and if it is most of a field of its owner's, that field and the view's place in it.
_Box: TypeAlias = tuple[regions.Region, Value, Type, tuple[_Part, _Part] | None]

_PART_DTYPES = {dtype: np.finfo(dtype).dtype for dtype in TRACKED_DTYPES}
_POSITIONS_KEPT = 8
GATHER, _SCATTER = Op(tape_ops.gather), Op(tape_ops.scatter)


def is_all_of(buffer: Buffer, array: ndarray) -> bool:
    """Whether the array shows just what the buffer's value has, in the same order."""
    is_alike = (
        (array.shape, array.dtype) == buffer.type
        and buffer.is_readable
        and array.flags.c_contiguous
    )
    return is_alike and array.size > 0 and FIRST_FIELDS[id(array) >> WORD_BITS] == buffer.address


def layout_of(buffer: Buffer, array: ndarray) -> tuple[int, Shape] | None:
    """The view's offset and strides in its buffer, or None if they cannot be followed.

    They count the view's own elements, which may be the real and imaginary parts of complex
    ones.
    """
    if not buffer.is_readable:
        return None
    dtype, size = array.dtype, array.itemsize
    whole = buffer.type[1]
    if dtype != whole and not (whole.kind == "c" and dtype == _PART_DTYPES[whole]):
        return None
    offset = address(array) - buffer.address
    if array.base is not None and origin(array)[1] is not None:
        start, end = bounds(array)
        if start < buffer.address or end > buffer.address + buffer.nbytes:
            return None
    if math.gcd(offset, size, *array.strides) != size:
        return None
    return offset // size, tuple([stride // size for stride in array.strides])


class Views:
    """The boxes and the positions of one recording's views, and the nodes that go with them.

    If it `shares_fields`, the views of one field are read from a single read of that.
    """

    def __init__(self, tape: Tape, shares_fields: bool) -> None:
        self.tape = tape
        self._shares_fields = shares_fields
        self._boxes: dict[Hashable, _Box | None] = {}
        # The fields that were read, by their buffer's value, their start and their type.
        self._fields: dict[tuple[Value, Value, Type], Value] = {}
        # The last masks, and their positions.
        self._selections = deque[tuple[bytes, Value]](maxlen=_POSITIONS_KEPT)
        self._are_positions: dict[Value, bool] = {}  # Whether an index array has no negative entry.
        self.positions = functools.lru_cache(_POSITIONS_KEPT)(regions.positions)

    def box(self, buffer: Buffer, array: ndarray) -> _Box | None:
        """The box of its owner's elements that a view shows, if it is one. Most views are."""
        if array.dtype is not buffer.type[1] or buffer.is_lent or not buffer.is_readable:
            return None
        offset = FIRST_FIELDS[id(array) >> WORD_BITS] - buffer.address
        key = offset, array.shape, array.strides, buffer.type
        try:
            return self._boxes[key]
        except KeyError:
            layout = layout_of(buffer, array) if array.size else None
        box = self._boxes[key] = layout and self._resolved(buffer, array, *layout)
        return box

    def _resolved(self, buffer: Buffer, array: ndarray, offset: int, strides: Shape) -> _Box | None:
        def part(region: regions.Region, shape: Shape) -> _Part:
            return region, self.tape.integers(region.starts), (shape, array.dtype)

        view = buffer.shape, offset, array.shape, strides
        if (region := regions.resolve(*view)) is None:
            return None
        found = regions.in_a_field(*view) if self._shares_fields else None
        within = found and (part(found[0], found[1]), part(found[2], array.shape))
        return *part(region, array.shape), within

    def field(self, whole: Value, field: _Part) -> Value:
        """Read a field once for all its views.

        A sweep then copies it once, and a fused loop takes a stencil's operands from that copy.
        """
        region, starts, type = field
        if (value := self._fields.get((whole, starts, type))) is None:
            value = self.tape.emit(region.read, (whole, starts), type)
            self._fields[whole, starts, type] = value
        return value

    def selected(self, offset: int, shape: Shape, strides: Shape, key: Index) -> Value:
        """The positions of `view[key]` in the buffer.

        For a vector, a mask or an index array is nearly that already.
        """
        if type(key) is ndarray and not offset and strides == (1,):
            if key.dtype.kind == "b" and key.shape == shape:
                mask = key.tobytes()
                for known, selected in self._selections:
                    if known == mask:
                        return selected
                selected = self.tape.constant(key.nonzero()[0], is_private=True)
                self._selections.appendleft((mask, selected))
                return selected
            if key.dtype == np.int64 and key.size:
                indices = self.tape.constant(key)
                if indices not in self._are_positions:
                    self._are_positions[indices] = key.min() >= 0
                if self._are_positions[indices]:
                    return indices
        positions = self.positions(offset, shape, strides)
        chosen = np.asarray(positions if key is None else positions[key])
        return self.tape.constant(chosen, is_private=True)

    def content(self, buffer: Buffer, value: Value, array: ndarray) -> Value:
        """A buffer's value in the view's dtype: a real view sees complex numbers as pairs."""
        if array.dtype == buffer.type[1]:
            return value
        return self.tape.emit(Op(tape_ops.to_pairs), (value,), ((*buffer.shape, 2), array.dtype))

    def snapshot(self, buffer: Buffer, written: ndarray, key: Index) -> Value:
        """A constant for a passive buffer that has just had its first tracked write.

        The elements that were written are zero in it.
        """
        copy = in_memory_order(origin(written)[0]).copy()
        offset = address(written) - buffer.address
        view = ndarray(written.shape, written.dtype, copy, offset, written.strides)
        view[... if key is None else key] = 0
        return self.tape.constant(words(copy))

    def scatter(self, content: Value, value: Value, positions: ndarray) -> Value:
        flat = positions.ravel()
        if not (flat[1:] > flat[:-1]).all():  # A mask's positions ascend, and need no sorting.
            distinct, from_the_end = np.unique(flat[::-1], return_index=True)
            if distinct.size < positions.size:  # The last write to a position wins.
                winners = self.tape.constant(positions.size - 1 - from_the_end)
                value = self.tape.emit(GATHER, (value, winners), (distinct.shape, value.type[1]))
                positions = distinct
        operands = content, value, self.tape.constant(positions)
        return self.tape.emit(_SCATTER, operands, content.type)
