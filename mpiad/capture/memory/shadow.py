"""Shadow memory: which value on the tape each of the program's real arrays and numbers holds now.

A number or an array is *tracked* if the shadow has a value for it. Whether that value is *active*,
and so depends on the arguments, is known only once the ranks have compared their tapes. All other
data is *passive*, and becomes a constant when a recorded operation reads it.

Numbers are known by identity. Arrays are known by the buffer that owns their memory, so making a
view records nothing and a write through one view shows in all the others. A read of a view is a
node that takes elements from the buffer's value, and a write is a node that makes the buffer's next
value. Both use a `regions.Region` if the view is a strided box, and otherwise a gather or a
scatter.

Work on single elements collects in the tape's open *stretch* (see `dispatch/numbers.py`), and
reaches the buffers' values only when the tape is settled. So every method that reads or replaces a
buffer's value settles the tape first, except for `peek`.

A *cause* of a thing is a value that is active if any part of the thing is. A *lost* value stands
for a result whose derivative is unknown: it is an error only if the objective depends on it.
"""

import ctypes
import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import (
    C_DATA,
    HAS_CELLS,
    SCALAR_TYPES,
    TRACKED_DTYPES,
    Buffer,
    Index,
    LentBuffer,
    WindowMemory,
    in_memory_order,
    is_alias,
    lender_id,
    may_be_shared,
    origin,
    words,
)
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.identities import Identities
from mpiad.capture.memory.residuals import Residuals
from mpiad.errors import Site
from mpiad.runtime.mpi import MPI
from mpiad.trace import regions, tape_ops
from mpiad.trace.addresses import FIRST_FIELDS, WORD_BITS, address, bounds
from mpiad.trace.stretches import Stretch
from mpiad.trace.tape import Op, Tape, Type, Value
from mpiad.typing import Shape

# A tracked number, which is kept alive so that no other takes its identity. Then come its value and
# None, or else its slot and the stretch that has the slot.
Scalar: TypeAlias = tuple[object, Any, Stretch | None]
# A view that is a box of its owner's elements: the region, where that starts, and the view's type.
_Part: TypeAlias = tuple[regions.Region, Value, Type]
# The same, and if it is most of a field of its owner's, that field and the view's place in it.
_Box: TypeAlias = tuple[regions.Region, Value, Type, tuple[_Part, _Part] | None]

_PART_DTYPES = {dtype: np.finfo(dtype).dtype for dtype in TRACKED_DTYPES}
_SPARE_SCALARS = 1 << 12
_POSITIONS_KEPT = 8
_GATHER, _SCATTER = Op(tape_ops.gather), Op(tape_ops.scatter)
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


def _is_all_of(buffer: Buffer, array: ndarray) -> bool:
    """Whether the array shows just what the buffer's value has, in the same order."""
    is_alike = (
        (array.shape, array.dtype) == buffer.type
        and buffer.is_readable
        and array.flags.c_contiguous
    )
    return is_alike and array.size > 0 and FIRST_FIELDS[id(array) >> WORD_BITS] == buffer.address


@functools.lru_cache(maxsize=64)
def _selecting(shape: Shape) -> Op:
    return Op.of(tape_ops.select, shape=shape)


def _first_overlapping(buffers: Sequence[Buffer], start: int, end: int) -> Buffer | None:
    for buffer in buffers:
        if start < buffer.address + buffer.nbytes and buffer.address < end:
            return buffer
    return None


class Shadow:
    """The tracked numbers, arrays and objects of one recording."""

    def __init__(self, tape: Tape, shares_fields: bool) -> None:
        self.tape = tape
        self.shares_fields = shares_fields
        self.scalars: dict[int, Scalar] = {}  # By the number's identity.
        self.most_scalars = _SPARE_SCALARS  # Beyond this many, the unused ones are dropped.
        self.tainted = Identities[Value]()  # Opaque objects that were made from tracked data.
        self.jax_arrays = Identities[Value]()  # The tainted whose values are known all the same.
        self.derived = Identities[Lineage]()  # Text and integers that were.
        # The hashes of the keys with tracked data that have been put in a dict or a set.
        self.key_hashes: set[int] = set()
        # For the lines that are about to round by a fine step, the least result that counts as
        # having many digits.
        self.fine_lines: dict[tuple[str, int], float] = {}
        self.has_digits = False  # Whether integers or arrays of text are among the derived.
        self.on_digits: Callable[[], None] = lambda: None
        self.watched: set[int] = set()  # The identities of the owners whose every use is reported.
        self.on_watched: Callable[[ndarray, int], None] = lambda array, owner: None
        self.windows: WindowMemory | None = None  # If the process has any.
        self.residuals: Residuals | None = None  # If the run is to serve as the forward sweep.
        # By their owners' identities. One whose owner has died stays until another array takes its
        # place.
        self._buffers: dict[int, Buffer] = {}
        self._lent: dict[int, list[Buffer]] = {}  # By `lender_id`.
        # Most results have the type of the one before. Sharing it saves three objects a node.
        self._last_type: Type = (), np.dtype(float)
        self._boxes: dict[Hashable, _Box | None] = {}
        # The fields that were read, by their buffer's value, their start and their type.
        self._fields: dict[tuple[Value, Value, Type], Value] = {}
        # The last masks, and their positions.
        self._selections = deque[tuple[bytes, Value]](maxlen=_POSITIONS_KEPT)
        self._are_positions: dict[Value, bool] = {}  # Whether an index array has no negative entry.
        self._positions = functools.lru_cache(_POSITIONS_KEPT)(regions.positions)

    def find(self, array: ndarray) -> Buffer | None:
        """The buffer of the array's memory, if that is tracked."""
        owner, lender = array.base, None
        if owner is None:
            owner = array
        elif type(owner) is not ndarray or owner.base is not None:
            owner, lender = origin(array)
        if (key := id(owner)) in self.watched:
            self.on_watched(array, key)
        if lender is None:
            buffer = self._buffers.get(key)
            return buffer if buffer is not None and buffer() is owner else None
        if self.windows and (buffer := self.windows.buffer(array)):
            return buffer
        start, end = bounds(owner)
        lent = self.buffers() if is_alias(lender) else self._lent.get(lender_id(lender), ())
        return _first_overlapping(lent, start, end)

    def knows(self, thing: object) -> bool:
        """Whether the thing has a cause. Asking about a number leaves the stretch open."""
        return id(thing) in self.scalars or self.cause(thing) is not None

    def cause(self, thing: object) -> Value | None:
        """A value that all the thing's tracked content depends on, without recording a read."""
        if id(thing) in self.scalars:
            return self.number(thing)
        if type(thing) in SCALAR_TYPES:
            return None
        if self.tape.stretch:
            self.tape.settle()
        return self.peek(thing)

    def peek(self, thing: object) -> Value | None:
        """The cause of anything but a number, less what the open stretch has written."""
        if isinstance(thing, ndarray):
            buffer = self.find(thing)
            if buffer and buffer.transits:
                arrivals = [
                    transit.cause()
                    for transit in buffer.transits
                    if transit.overlap(thing) is not None
                ]
                return self.depend([buffer.value, *arrivals]) if arrivals else buffer.value
            return buffer.value if buffer else None
        if type(thing) is MPI.buffer:  # It may have been made from a bare address.
            return self.at(thing.address, thing.nbytes)
        if isinstance(thing, C_DATA) and (value := self._behind(thing)):
            return value
        if lent := self._lent.get(id(thing)):  # Such as the bytearray behind np.frombuffer.
            values = [buffer.value for buffer in lent]
            return values[0] if len(values) == 1 else self.depend(values)
        return self.tainted.about(thing)

    def _behind(self, thing: Any) -> Value | None:
        """The cause of a ctypes object, which may lie over an array or point into one."""
        if isinstance(thing, ctypes._Pointer):
            return self.at(ctypes.cast(thing, ctypes.c_void_p).value or 0)
        return self.at(ctypes.addressof(thing), ctypes.sizeof(thing))

    def at(self, start: int, nbytes: int = 1) -> Value | None:
        """The value of the buffer that has memory at these addresses."""
        end = start + max(1, nbytes)
        if self.windows and (cause := self.windows.cause(start, end)):
            return cause
        buffer = _first_overlapping(self.buffers(), start, end)
        return buffer.value if buffer else None

    def lends(self, thing: object) -> bool:
        """Whether this is a window's or an array's raw memory, in which `find` knows any view."""
        if type(thing) is memoryview:
            return isinstance(thing.obj, ndarray) or self.lends(thing.obj)
        if not self.windows or not isinstance(thing, MPI.buffer | MPI.Win):
            return False
        memory = thing.tomemory() if isinstance(thing, MPI.Win) else thing
        return self.windows.cause(memory.address, memory.address + memory.nbytes) is not None

    def place(self, array: ndarray) -> Hashable:
        """Which of its owner's elements an array shows."""
        return address(array) - address(origin(array)[0]), array.shape, array.strides

    def is_bits(self, array: ndarray) -> bool:
        """Whether the array shows tracked floats as integers.

        The integer fields of records are no floats.
        """
        return (
            array.dtype.kind in "iu"
            and self.find(array) is not None
            and not origin(array)[0].dtype.names
        )

    def watch_digits(self) -> None:
        """Have the hooks look for integers with a lineage from now on."""
        if not self.has_digits:
            self.has_digits = True
            self.on_digits()

    def number(self, thing: object) -> Value:
        """The value of a tracked number."""
        value: Value
        _, value_or_slot, stretch = self.scalars[id(thing)]
        if stretch is None:
            value = value_or_slot
        else:
            self.tape.settle()
            value = stretch.value(value_or_slot, np.dtype(type(thing)))
        return value

    def track(self, number: object, value: Value) -> None:
        self.scalars[id(number)] = number, value, None

    def track_jax_array(self, array: object, value: Value) -> None:
        """Track one of JAX's arrays. To code that has no rule for those, it is an opaque object."""
        self.jax_arrays.note(array, value)
        self.tainted.note(array, value)

    def forget(self, thing: object) -> None:
        """Take a number, or all the memory that an array's owner has, for passive from now on."""
        self.scalars.pop(id(thing), None)
        if isinstance(thing, ndarray):
            self._buffers.pop(id(origin(thing)[0]), None)

    def add_lent(self, lender: object, buffer: Buffer) -> None:
        """Have arrays over a lender's memory find a buffer. The caller keeps the lender alive."""
        known = self._lent.setdefault(lender_id(lender), [])
        known[:] = [buffer, *(other for other in known if other is not buffer)]

    def forget_lent(self, array: ndarray) -> None:
        """Drop the buffers of the array's lender, whose memory has been freed."""
        self._lent.pop(lender_id(origin(array)[1]), None)

    def forget_unused_scalars(self) -> None:
        """Drop the numbers that only this table still holds. An element loop makes millions."""
        # The last entry has a new float, which shows the reference count of an unused number.
        entries = [*self.scalars.values(), (float(len(self.scalars)),)]
        *counts, unused = map(sys.getrefcount, map(itemgetter(0), entries))
        for entry in compress(entries, map(unused.__ge__, counts)):
            del self.scalars[id(entry[0])]
        self.most_scalars = 2 * len(self.scalars) + _SPARE_SCALARS

    def values(self) -> list[Value]:
        """The values of all tracked arrays and numbers."""
        self.tape.settle()
        return [
            *(buffer.value for buffer in self.buffers()),
            *(self.number(entry[0]) for entry in self.scalars.values()),
        ]

    def buffers(self) -> list[Buffer]:
        """The buffers of all tracked arrays."""
        for key in [key for key, buffer in list(self._buffers.items()) if buffer() is None]:
            self._buffers.pop(key, None)
        return [
            *self._buffers.values(),
            *(buffer for lent in self._lent.values() for buffer in lent),
        ]

    def lose(self, real: object, causes: Sequence[Value], reason: str) -> Value:
        """A lost value for a real result whose derivative is unknown.

        It becomes a plain constant if none of the causes turns out to be active.
        """
        data = np.array(real, order="C")
        node = self.tape.add(Op.of(tape_ops.lost, reason=reason), causes, (data.shape, data.dtype))
        node.real = data
        return node.outputs[0]

    def depend(self, causes: Sequence[Value], label: Hashable = None) -> Value:
        """A value that is active if any of the causes is.

        `label` tells apart things that depend on the same causes in different ways.
        """
        return self.tape.emit(Op.of(tape_ops.dependence, label=label), causes, ((), np.dtype(bool)))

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
            if box := self._box(buffer, array):
                region, starts, type, within = box
                value = buffer.value
                if within:
                    value = self._field(value, within[0])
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
        if buffer and key is None and _is_all_of(buffer, array):
            value = buffer.value
        elif buffer and key is None and (box := self._box(buffer, array)):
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

    def _box(self, buffer: Buffer, array: ndarray) -> _Box | None:
        """The box of its owner's elements that a view shows, if it is one. Most views are."""
        if array.dtype is not buffer.type[1] or buffer.is_lent or not buffer.is_readable:
            return None
        offset = FIRST_FIELDS[id(array) >> WORD_BITS] - buffer.address
        key = offset, array.shape, array.strides, buffer.type
        try:
            return self._boxes[key]
        except KeyError:
            layout = self._layout(buffer, array) if array.size else None
        box = self._boxes[key] = layout and self._resolved(buffer, array, *layout)
        return box

    def _resolved(self, buffer: Buffer, array: ndarray, offset: int, strides: Shape) -> _Box | None:
        def part(region: regions.Region, shape: Shape) -> _Part:
            return region, self.tape.integers(region.starts), (shape, array.dtype)

        view = buffer.shape, offset, array.shape, strides
        if (region := regions.resolve(*view)) is None:
            return None
        found = regions.in_a_field(*view) if self.shares_fields else None
        within = found and (part(found[0], found[1]), part(found[2], array.shape))
        return *part(region, array.shape), within

    def _field(self, whole: Value, field: _Part) -> Value:
        """Read a field once for all its views.

        A sweep then copies it once, and a fused loop takes a stencil's operands from that copy.
        """
        region, starts, type = field
        if (value := self._fields.get((whole, starts, type))) is None:
            value = self.tape.emit(region.read, (whole, starts), type)
            self._fields[whole, starts, type] = value
        return value

    def _read(self, buffer: Buffer, array: ndarray, key: Index) -> Value:
        """Read any view of a buffer, with or without an index."""
        layout = self._layout(buffer, array)
        if layout is None:
            return self.lose(array if key is None else array[key], [buffer.value], _UNREADABLE)
        offset, strides = layout
        content = self._content(buffer, buffer.value, array)
        frame = content.type[0]
        region = regions.resolve(frame, offset, array.shape, strides) if key is None else None
        if region is None:
            positions = self._selected(offset, array.shape, strides, key)
            return self.tape.emit(_GATHER, (content, positions), (positions.type[0], array.dtype))
        if region.is_identity:
            return content
        starts = self.tape.integers(region.starts)
        return self.tape.emit(region.read, (content, starts), (array.shape, array.dtype))

    def _selected(self, offset: int, shape: Shape, strides: Shape, key: Index) -> Value:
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
        positions = self._positions(offset, shape, strides)
        chosen = np.asarray(positions if key is None else positions[key])
        return self.tape.constant(chosen, is_private=True)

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
        elif array.ndim == 1 and not buffer.transits and _is_all_of(buffer, array):
            tape.settle()
            positions = self._selected(0, array.shape, (1,), key)
            self.define(result, _GATHER, (buffer.value, positions))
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
        if old and key is None and (box := self._box(buffer, array)):
            if not box[0].is_whole:
                buffer.value = self.tape.emit(box[0].write, (old, value, box[1]), buffer.type)
                return
            if box[0].is_identity and value.data is None:
                buffer.value = value
                return
        is_shared = buffer.is_lent and may_be_shared(origin(array)[1])
        if is_shared and not (self.windows and self.windows.buffer(array)):
            self.tape.refuse(value, _SHARED_MEMORY)
        if key is None and value.data is None and _is_all_of(buffer, array):
            buffer.value = value
            return
        self._write_view(buffer, old, array, value, key)

    def _write_view(
        self, buffer: Buffer, old: Value | None, array: ndarray, value: Value, key: Index
    ) -> None:
        """Write through any view. `old` is the buffer's value, or None if it was passive."""
        layout = self._layout(buffer, array)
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
            content = self._content(buffer, old or self._snapshot(buffer, array, key), array)
            if region:
                starts = self.tape.integers(region.starts)
                value = self.tape.emit(region.write, (content, value, starts), type)
            else:
                positions = self._positions(offset, array.shape, strides)
                chosen = np.asarray(positions if key is None else positions[key])
                value = self._scatter(content, value, chosen)
        if in_pairs:
            value = self.tape.emit(Op(tape_ops.from_pairs), (value,), (buffer.shape, buffer.dtype))
        buffer.value = value

    def obscure(
        self, array: ndarray, causes: Sequence[Value], buffer: Buffer | None = None
    ) -> None:
        """Make the array's buffer unreadable: whatever is read from it from now on is lost."""
        buffer = buffer or self.find(array) or self._allocate(array)
        buffer.value = self.depend(causes)
        buffer.is_readable = False
        buffer.cell_dtype = None
        if origin(array)[0].dtype.kind in "iu":
            self.watch_digits()

    def adopt(self, array: ndarray) -> Buffer | None:
        """Start to track a passive array that is about to get a tracked element.

        Returns None, and does nothing, if the memory is lent or is not a dense array of this dtype.
        """
        owner, lender = origin(array)
        if lender is not None or owner.dtype != array.dtype:
            return None
        if not in_memory_order(owner).flags.c_contiguous:
            return None
        buffer = self._allocate(array)
        buffer.value = self.tape.constant(in_memory_order(owner))
        return buffer

    def track_alone(self, array: ndarray, value: Value) -> None:
        """Track a contiguous array as if it were all of its owner.

        The program must not be able to reach the rest of the owner.
        """
        owner, lender = origin(array)
        if lender is None:
            buffer = self._buffers[id(owner)] = Buffer(owner).cover(array)
            buffer.value = value

    def held(self, array: ndarray) -> Buffer | None:
        """The array's buffer, which is tracked from now on.

        None if its memory may be another array's.
        """
        if (buffer := self.find(array)) is None and not is_alias(origin(array)[1]):
            buffer = self._allocate(array)
            buffer.value = self.tape.constant(words(in_memory_order(origin(array)[0])))
        return buffer

    def _allocate(self, array: ndarray) -> Buffer:
        owner, lender = origin(array)
        if lender is None:
            return self._track(owner)
        buffer = LentBuffer(owner)
        buffer.owner = owner
        self._lent.setdefault(lender_id(lender), []).append(buffer.cover(owner))
        return buffer

    def _track(self, owner: ndarray) -> Buffer:
        buffer = self._buffers[id(owner)] = Buffer(owner).cover(owner)
        return buffer

    @staticmethod
    def _layout(buffer: Buffer, array: ndarray) -> tuple[int, Shape] | None:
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

    def _content(self, buffer: Buffer, value: Value, array: ndarray) -> Value:
        """A buffer's value in the view's dtype: a real view sees complex numbers as pairs."""
        if array.dtype == buffer.type[1]:
            return value
        return self.tape.emit(Op(tape_ops.to_pairs), (value,), ((*buffer.shape, 2), array.dtype))

    def _snapshot(self, buffer: Buffer, written: ndarray, key: Index) -> Value:
        """A constant for a passive buffer that has just had its first tracked write.

        The elements that were written are zero in it.
        """
        copy = in_memory_order(origin(written)[0]).copy()
        offset = address(written) - buffer.address
        view = ndarray(written.shape, written.dtype, copy, offset, written.strides)
        view[... if key is None else key] = 0
        return self.tape.constant(words(copy))

    def _scatter(self, content: Value, value: Value, positions: ndarray) -> Value:
        flat = positions.ravel()
        if not (flat[1:] > flat[:-1]).all():  # A mask's positions ascend, and need no sorting.
            distinct, from_the_end = np.unique(flat[::-1], return_index=True)
            if distinct.size < positions.size:  # The last write to a position wins.
                winners = self.tape.constant(positions.size - 1 - from_the_end)
                value = self.tape.emit(_GATHER, (value, winners), (distinct.shape, value.type[1]))
                positions = distinct
        operands = content, value, self.tape.constant(positions)
        return self.tape.emit(_SCATTER, operands, content.type)
