"""Shadow memory: the nodes that reads and writes of the program's real arrays put on the tape.

`tracking` knows an array by the buffer that owns its memory, so making a view records nothing and a
write through one view shows in all the others. A read of a view is a node that takes elements from
the buffer's value, and a write is a node that makes the buffer's next value. Both use a
`regions.Region` if the view is a strided box, and otherwise a gather or a scatter.

Work on single elements collects in the tape's open *stretch* (see `dispatch/numbers.py`), and
reaches the buffers' values only when the tape is settled. So every method that reads or replaces a
buffer's value settles the tape first, except for `peek`.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import (
    HAS_CELLS,
    TRACKED_DTYPES,
    Buffer,
    Index,
    is_alias,
    may_be_shared,
    origin,
)
from mpiad.capture.memory.residuals import Residuals
from mpiad.capture.memory.tracking import Tracking
from mpiad.capture.memory.views import GATHER, Views, is_all_of, layout_of
from mpiad.errors import Site
from mpiad.trace import regions, tape_ops
from mpiad.trace.addresses import FIRST_FIELDS, WORD_BITS
from mpiad.trace.tape import Op, Tape, Type, Value
from mpiad.typing import Shape

_SHARED_MEMORY = (
    "Active data is written to a mapped file, or to memory of MPI's that is in no window yet, "
    "where other ranks could read it unseen.\n"
    "Send it as a message, or wrap it in mpiad.constant(...) if it should count as fixed."
)
_ALIAS = (
    "Active data is written through np.nditer, ctypes or DLPack. "
    "Write to the array itself, or to a slice of it."
)
_BITS = (
    "Active data is read through an integer view that was made before the function began.\n"
    "Compute with the floats, or take the view of mpiad.constant(...) "
    "if they should count as fixed."
)
_UNREADABLE = (
    "mpiad cannot follow data through this dtype, or through a view that reinterprets its bytes."
)


@functools.lru_cache(maxsize=64)
def _selecting(shape: Shape) -> Op:
    return Op.of(tape_ops.select, shape=shape)


class Shadow(Tracking):
    """All that one recording tracks, with the reads and the writes of its arrays."""

    def __init__(self, tape: Tape, shares_fields: bool) -> None:
        super().__init__(tape)
        self.residuals: Residuals | None = None  # If the run is to serve as the forward sweep.
        self._views = Views(tape, shares_fields)
        # Most results have the type of the one before. Sharing it saves three objects a node.
        self._last_type: Type = (), np.dtype(float)

    def read(self, array: ndarray, key: Index = None) -> Value:
        """The array's value, or that of `array[key]` for an index that makes no view."""
        return self.read_from(self.find(array), array, key)

    def value_of(self, array: ndarray, site: Site) -> Value | None:
        """Find and read an array in one step. None unless it is tracked and inexact.

        Nearly every operand passes through here, so the common cases of `find` and `read_from` are
        written out.
        """
        owner = array.base
        if owner is None:
            owner = array
        key = id(owner)
        buffer = self._buffers.get(key)
        if buffer is None or buffer() is not owner or key in self.watched:
            is_passive = owner is array and key not in self.watched
            if is_passive or array.dtype not in TRACKED_DTYPES:
                return None
            if (buffer := self.find(array)) is None:
                return None
        elif array.dtype is buffer.type[1] and buffer.is_readable and not buffer.transits:
            tape = self.tape
            if tape.stretch:
                tape.settle()
            tape.site = site
            if owner is array and array.shape == buffer.type[0] and array.flags.c_contiguous:
                if self.residuals and site in self.residuals.readers:
                    self.residuals.save(buffer.value, array)
                return buffer.value
            if box := self._views.box(buffer, array):
                region, starts, type, within = box
                value = buffer.value
                if within:
                    value = self._views.field(value, within[0])
                    region, starts, type = within[1]
                if region.is_identity:
                    return value
                value = tape.emit(region.read, (value, starts), type)
                if self.residuals and site in self.residuals.makers:
                    self.residuals.offer_result(region.read, site, value, array)
                return value
        elif array.dtype not in TRACKED_DTYPES:
            return None
        self.tape.site = site
        return self.read_from(buffer, array)

    def read_from(self, buffer: Buffer | None, array: ndarray, key: Index = None) -> Value:
        """Do what `read` does, for a caller that has already found the array's buffer."""
        tape = self.tape
        if tape.stretch:
            tape.settle()
        if buffer and key is None and is_all_of(buffer, array):
            value = buffer.value
        elif buffer and key is None and (box := self._views.box(buffer, array)):
            region, starts, type, _ = box
            value = buffer.value
            if not region.is_identity:
                value = tape.emit(region.read, (value, starts), type)
        elif buffer and array.size and array.dtype in TRACKED_DTYPES:
            value = self._read(buffer, array, key)
        else:
            if buffer and not self.has_digits and self.is_bits(array):
                tape.refuse(buffer.value, _BITS)
            return tape.constant(np.asarray(array if key is None else array[key]))
        for transit in buffer.transits:
            value = transit.read(value, array, key)
        return value

    def _read(self, buffer: Buffer, array: ndarray, key: Index) -> Value:
        """Read any view of a buffer, with or without an index."""
        layout = layout_of(buffer, array)
        if layout is None:
            return self.lose(array if key is None else array[key], [buffer.value], _UNREADABLE)
        offset, strides = layout
        content = self._views.content(buffer, buffer.value, array)
        frame = content.type[0]
        region = regions.resolve(frame, offset, array.shape, strides) if key is None else None
        if region is None:
            positions = self._views.selected(offset, array.shape, strides, key)
            return self.tape.emit(GATHER, (content, positions), (positions.type[0], array.dtype))
        if region.is_identity:
            return content
        starts = self.tape.integers(region.starts)
        return self.tape.emit(region.read, (content, starts), (array.shape, array.dtype))

    def gather(self, result: ndarray, buffer: Buffer, array: ndarray, key: ndarray) -> None:
        """Note that `result` is `array[key]`, for a mask or an index array."""
        kind, tape = key.dtype.kind, self.tape
        is_of_rows = kind == "i" or (kind == "b" and key.shape == array.shape[:1])
        is_cheap = self.residuals and is_of_rows and not buffer.transits
        if is_cheap and (value := self.value_of(array, tape.site)):
            # Positions would pay only if they were used again.
            if kind == "b":  # A copy is cheaper than a search for an equal one.
                kept = Value((key.shape, key.dtype), key.copy())
            else:  # Reading indices back from memory takes longer than adding at them.
                narrow = np.min_scalar_type(-max(1, len(array)))
                kept = tape.constant(key.astype(narrow), is_private=True)
            self.define(result, _selecting(result.shape), (value, kept))
        elif array.ndim == 1 and not buffer.transits and is_all_of(buffer, array):
            tape.settle()
            positions = self._views.selected(0, array.shape, (1,), key)
            self.define(result, GATHER, (buffer.value, positions))
        else:
            self.write(result, self.read_from(buffer, array, key))

    def define(self, array: ndarray, op: Op, operands: Sequence[Value]) -> bool:
        """Note that the array has just been filled with `op` of the operands.

        Returns False, and does nothing, unless the array is inexact.
        """
        dtype = array.dtype
        has_cells = HAS_CELLS.get(dtype)
        if has_cells is None:
            return False
        if (type := (array.shape, dtype)) != self._last_type:
            self._last_type = type
        value = self.tape.emit(op, operands, self._last_type)
        if self.residuals and self.tape.site in self.residuals.makers:
            self.residuals.offer_result(op, self.tape.site, value, array)
        key = id(array)
        if (
            array.base is None
            and array.size
            and array.flags.c_contiguous
            and key not in self.watched
        ):
            buffer = self._buffers.get(key)
            if buffer is None or buffer() is None:  # `Buffer.cover`, written out for a temporary.
                buffer = self._buffers[key] = Buffer(array)
                buffer.type = value.type
                buffer.value = value
                buffer.address = FIRST_FIELDS[key >> WORD_BITS]
                buffer.cell_dtype = dtype if has_cells else None
                buffer.is_readable = True
                buffer.writes = 0
                buffer.transits = ()
                return True
            if buffer.type == value.type and buffer.is_readable and not buffer.transits:
                buffer.value = value
                return True
        self.write(array, value)
        return True

    def write(self, array: ndarray, value: Value, key: Index = None) -> None:
        """Note that `value` has just been stored in the array, or in `array[key]`.

        The value has the shape and the dtype of what was written to.
        """
        if self.tape.stretch:
            self.tape.settle()
        buffer = self.find(array)
        if 0 in value.type[0] or (buffer is None and value.data is not None):
            return
        is_new = buffer is None and key is None and array.base is None and array.flags.c_contiguous
        if is_new and array.dtype in TRACKED_DTYPES:
            self._track(array).value = value
            return
        old = buffer.value if buffer else None
        if buffer is None and is_alias(origin(array)[1]):
            self.tape.refuse(value, _ALIAS)
        buffer = buffer or self._allocate(array)
        for transit in buffer.transits:
            transit.write(array, key)
        if old and key is None and (box := self._views.box(buffer, array)):
            if not box[0].is_whole:
                buffer.value = self.tape.emit(box[0].write, (old, value, box[1]), buffer.type)
                return
            if box[0].is_identity and value.data is None:
                buffer.value = value
                return
        is_shared = buffer.is_lent and may_be_shared(origin(array)[1])
        if is_shared and not (self.windows and self.windows.buffer(array)):
            self.tape.refuse(value, _SHARED_MEMORY)
        if key is None and value.data is None and is_all_of(buffer, array):
            buffer.value = value
            return
        self._write_view(buffer, old, array, value, key)

    def _write_view(
        self, buffer: Buffer, old: Value | None, array: ndarray, value: Value, key: Index
    ) -> None:
        """Write through any view. `old` is the buffer's value, or None if it was passive."""
        layout = layout_of(buffer, array)
        if layout is None:
            self.obscure(array, [value] if old is None else [value, old], buffer)
            return
        offset, strides = layout
        in_pairs = array.dtype != buffer.dtype  # The view has the parts of complex numbers.
        frame = (*buffer.shape, 2) if in_pairs else buffer.shape
        type = frame, array.dtype
        region = regions.resolve(frame, offset, array.shape, strides) if key is None else None
        if region and region.is_whole:
            if value.data is not None and origin(array)[1] is None and not buffer.transits:
                del self._buffers[id(origin(array)[0])]  # All of it is passive again.
                return
            if not region.is_identity:
                replace = Op(regions.replace, (*region.read.params, ("shape", frame)))
                value = self.tape.emit(replace, (value,), type)
        else:
            old = old or self._views.snapshot(buffer, array, key)
            content = self._views.content(buffer, old, array)
            if region:
                starts = self.tape.integers(region.starts)
                value = self.tape.emit(region.write, (content, value, starts), type)
            else:
                positions = self._views.positions(offset, array.shape, strides)
                chosen = np.asarray(positions if key is None else positions[key])
                value = self._views.scatter(content, value, chosen)
        if in_pairs:
            value = self.tape.emit(Op(tape_ops.from_pairs), (value,), (buffer.shape, buffer.dtype))
        buffer.value = value
