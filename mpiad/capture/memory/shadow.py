"""Shadow memory: which value on the tape each of the program's real arrays and numbers holds now.

Numbers are known by identity. Arrays are known by the buffer that owns their memory, so making a
view records nothing and a write through one view shows in all the others.
"""

import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.identities import Identities
from mpiad.capture.mpi.transit import Transit
from mpiad.errors import Site
from mpiad.runtime.mpi import MPI
from mpiad.trace import regions, tape_ops
from mpiad.trace.addresses import FIRST_FIELDS, WORD_BITS, address, bounds
from mpiad.trace.tape import Op, Tape, Type, Value

if TYPE_CHECKING:
    from mpiad.capture.memory.lineage import Lineage

TRACKED_DTYPES = frozenset(map(np.dtype, "efdFD"))
SCALAR_TYPES = frozenset({float, complex, *(dtype.type for dtype in TRACKED_DTYPES)})

C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes._Pointer)
# Whether stretches take its elements.
_HAS_CELLS = {dtype: dtype.char in "fd" for dtype in TRACKED_DTYPES}
_HALVES = {dtype: np.finfo(dtype).dtype for dtype in TRACKED_DTYPES}
_SPARE_SCALARS = 1 << 12
_POSITIONS_KEPT = 8
_GATHER, _SCATTER = Op(tape_ops.gather), Op(tape_ops.scatter)
_SHARED_MEMORY = (
    "Active data is written to a window or a mapped file, where other ranks could read it unseen.\n"
    "Send it as a message, or wrap it in mpiad.constant(...) if it should count as fixed."
)
_ALIAS = (
    "Active data is written through np.nditer, ctypes or DLPack. Write to the array itself, or to a"
    " slice of it."
)
_BITS = (
    "Active data is read through an integer view that was made before the function began.\nCompute"
    " with the floats, or take the view of mpiad.constant(...) if they should count as fixed."
)
_UNREADABLE = (
    "mpiad cannot follow data through this dtype, or through a view that reinterprets its bytes."
)


class Buffer(weakref.ref[ndarray]):
    """An allocation, as a weak reference to its owner: holding a temporary would stop NumPy from
    reusing its memory.

    `value` has its elements in memory order; if it is not `is_readable`, it only marks dependence.
    """

    __slots__ = ("address", "cell_dtype", "is_readable", "transits", "type", "value", "writes")
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__
    is_lent = False

    address: int
    cell_dtype: np.dtype | None  # Its dtype, if a stretch may read and write its elements.
    is_readable: bool
    transits: tuple[Transit, ...]  # The open receives into it.
    type: Type
    value: Value
    writes: int  # Of single elements, which change `value` only when their stretch ends.

    def cover(self, array: ndarray) -> "Buffer":
        """Stand for this array's memory."""
        dense, self.is_readable = array, array.flags.c_contiguous and array.dtype in TRACKED_DTYPES
        if not self.is_readable:
            dense = words(_in_memory_order(array))
            self.is_readable = dense.dtype in TRACKED_DTYPES and dense.flags.c_contiguous
        self.type, self.address, self.writes, self.transits = (
            (dense.shape, dense.dtype),
            address(array),
            0,
            (),
        )
        self.cell_dtype = (
            dense.dtype
            if self.is_readable and not self.is_lent and _HAS_CELLS[dense.dtype]
            else None
        )
        return self

    @property
    def shape(self) -> regions.Shape:
        return self.type[0]

    @property
    def dtype(self) -> np.dtype:
        return self.type[1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.type[0]) * self.type[1].itemsize


class _LentBuffer(Buffer):
    """Of an array over a foreign object's memory. It keeps both alive."""

    __slots__ = ("owner",)
    is_lent = True

    owner: ndarray


def origin(array: ndarray) -> tuple[ndarray, Any]:
    """The array that owns this one's memory, and the foreign object, such as a bytearray, that
    lends it, if any.
    """
    while (base := array.base) is not None:
        while not isinstance(base, ndarray):
            behind = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
            # A view that numba has made.
            behind = base.parent if type(base).__name__ == "_MemInfo" else behind
            if behind is None or behind is base:  # An array of Cython's is its own base.
                return array, base
            base = behind
        array = base
    return array, None


def owned(result: Any) -> Any:
    """With memory of NumPy's own for each array that numba has made, on which the recorder is
    faster.
    """
    if type(result) is tuple:
        return tuple(map(owned, result))
    lender: Any = result.base if isinstance(result, ndarray) else None
    is_new = type(lender).__name__ == "_MemInfo" and lender.parent is None and lender.refcount == 1
    return result.copy("K") if is_new else result


@functools.cache
def word_dtype(dtype: np.dtype) -> np.dtype | None:
    """For a structured dtype, that of its inexact fields, if they have the same one and are aligned
    for it.
    """
    fields = [(field.base, offset) for field, offset, *_ in (dtype.fields or {}).values()]
    inexact = {field for field, _ in fields if field.kind not in "biuSU"}
    if (
        len(inexact) != 1
        or (word := inexact.pop()) not in TRACKED_DTYPES
        or dtype.type is not np.void
    ):
        return None
    offsets = [dtype.itemsize, *(offset for field, offset in fields if field == word)]
    return None if any(offset % word.itemsize for offset in offsets) else word


def words(array: ndarray) -> ndarray:
    """A structured array as floats, with one more axis. Any other array stays as it is."""
    word = array.dtype.names and word_dtype(array.dtype)
    return array[..., None].view(word) if isinstance(word, np.dtype) else array


def _identity(lender: Any) -> int:
    """numba makes a new lender each time that it hands out the same memory."""
    return lender.data if type(lender).__name__ == "_MemInfo" else id(lender)


def _is_alias(lender: Any) -> bool:
    """Whether the memory may be another array's, which cannot be reached from here."""
    if type(lender).__name__ == "PyCapsule":
        return "dltensor" in repr(lender)
    return isinstance(lender, np.nditer | ctypes.Array | ctypes._Pointer)


def _is_all_of(buffer: Buffer, array: ndarray) -> bool:
    """Whether the array shows just what the buffer's value has."""
    is_alike = (
        (array.shape, array.dtype) == buffer.type
        and buffer.is_readable
        and array.flags.c_contiguous
    )
    return is_alike and array.size > 0 and FIRST_FIELDS[id(array) >> WORD_BITS] == buffer.address


def _in_memory_order(owner: ndarray) -> ndarray:
    if owner.flags.c_contiguous:
        return np.asarray(owner)
    return np.asarray(owner).transpose(
        sorted(range(owner.ndim), key=lambda axis: -owner.strides[axis])
    )


class Shadow:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        # Each object is kept alive, or another could take its identity. Beside a number is its
        # value and None, or its slot and the stretch that has the slot.
        self.scalars: dict[int, tuple[Any, Any, Any]] = {}
        self.most_scalars = _SPARE_SCALARS
        self.tainted = Identities[Value]()  # Opaque objects that were made from tracked data.
        self.derived: Identities[Lineage] = Identities()  # Text and integers that were.
        # Of the keys with tracked data that have been put in a dict or a set.
        self.key_hashes: set[int] = set()
        # For the lines that are about to round by a fine step, the least result that counts as
        # having many digits.
        self.fine_lines: dict[tuple[str, int], float] = {}
        self.has_digits = False  # Whether integers or arrays of text are among the derived.
        self.on_digits: Callable[[], None] = lambda: None
        self.watched: set[int] = set()  # The identities of the owners whose every use is reported.
        self.on_watched: Callable[[ndarray, int], None] = lambda array, owner: None
        # By their owners' identities. One whose owner has died stays until another array takes its
        # place.
        self._buffers: dict[int, Buffer] = {}
        self._lent: dict[int, list[Buffer]] = {}
        self._boxes: dict[Hashable, tuple[regions.Region, Value, Type] | None] = {}
        # The last masks, and their positions.
        self._selections = deque[tuple[bytes, Value]](maxlen=_POSITIONS_KEPT)
        self._are_positions: dict[Value, bool] = {}  # Whether an index array has no negative entry.
        self._positions = functools.lru_cache(_POSITIONS_KEPT)(regions.positions)

    def find(self, array: ndarray) -> Buffer | None:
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
        start, end = bounds(owner)
        lent = self._all() if _is_alias(lender) else self._lent.get(_identity(lender), ())
        return next(
            (
                known
                for known in lent
                if start < known.address + known.nbytes and known.address < end
            ),
            None,
        )

    def knows(self, thing: Any) -> bool:
        """Whether the thing has a cause. Asking about a number leaves the stretch open."""
        return id(thing) in self.scalars or self.cause(thing) is not None

    def cause(self, thing: Any) -> Value | None:
        """A value that all the thing's tracked content depends on, without recording a read."""
        if id(thing) in self.scalars:
            return self.number(thing)
        if type(thing) in SCALAR_TYPES:
            return None
        if self.tape.stretch:
            self.tape.settle()
        return self.peek(thing)

    def peek(self, thing: Any) -> Value | None:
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
            return (
                lent[0].value if len(lent) == 1 else self.depend([buffer.value for buffer in lent])
            )
        return self.tainted.about(thing)

    def _behind(self, thing: Any) -> Value | None:
        """For an object of ctypes, which may have been laid over an array or point into one."""
        if isinstance(thing, ctypes._Pointer):
            return self.at(ctypes.cast(thing, ctypes.c_void_p).value or 0)
        return self.at(ctypes.addressof(thing), ctypes.sizeof(thing))

    def at(self, start: int, nbytes: int = 1) -> Value | None:
        """The value of the buffer that has memory at these addresses."""
        end = start + max(1, nbytes)
        return next(
            (b.value for b in self._all() if start < b.address + b.nbytes and b.address < end), None
        )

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
        if not self.has_digits:
            self.has_digits = True
            self.on_digits()

    def number(self, thing: Any) -> Value:
        """The value of a tracked number."""
        _, value, stretch = self.scalars[id(thing)]
        if stretch is not None:
            self.tape.settle()
            value = stretch.value(value, np.dtype(type(thing)))
        return cast(Value, value)

    def track(self, number: Any, value: Value) -> None:
        self.scalars[id(number)] = number, value, None

    def forget(self, thing: Any) -> None:
        """Take a number, or all the memory that an array's owner has, for passive from now on."""
        self.scalars.pop(id(thing), None)
        if isinstance(thing, ndarray):
            self._buffers.pop(id(origin(thing)[0]), None)

    def forget_unused_scalars(self) -> None:
        """Those that only this table still holds. An element loop makes millions."""
        entries = [*self.scalars.values(), (float(len(self.scalars)),)]
        *counts, unused = map(sys.getrefcount, map(itemgetter(0), entries))
        for entry in compress(entries, map(unused.__ge__, counts)):
            del self.scalars[id(entry[0])]
        self.most_scalars = 2 * len(self.scalars) + _SPARE_SCALARS

    def values(self) -> list[Value]:
        """Those of all tracked arrays and numbers."""
        self.tape.settle()
        return [
            *(buffer.value for buffer in self._all()),
            *(self.number(entry[0]) for entry in self.scalars.values()),
        ]

    def _all(self) -> list[Buffer]:
        for key in [key for key, buffer in list(self._buffers.items()) if buffer() is None]:
            self._buffers.pop(key, None)
        return [
            *self._buffers.values(),
            *(buffer for lent in self._lent.values() for buffer in lent),
        ]

    def lose(self, real: Any, causes: Sequence[Value], reason: str) -> Value:
        """A value for a real result whose derivative is unknown, if any of the causes turns out to
        be active.
        """
        data = np.array(real, order="C")
        node = self.tape.add(Op.of(tape_ops.lost, reason=reason), causes, (data.shape, data.dtype))
        node.real = data
        return node.outputs[0]

    def depend(self, causes: Sequence[Value], label: Hashable = None) -> Value:
        """`label` tells apart things that depend on the same causes in different ways."""
        return self.tape.emit(Op.of(tape_ops.dependence, label=label), causes, ((), np.dtype(bool)))

    def read(self, array: ndarray, key: Any = None) -> Value:
        """The array's value, or that of `array[key]` for an index that makes no view."""
        return self.read_from(self.find(array), array, key)

    def value_of(self, array: ndarray, site: Site) -> Value | None:
        """Find and read an array in one step. None unless it is tracked and inexact."""
        owner = array.base
        if owner is None:
            owner = array
        key = id(owner)
        buffer = self._buffers.get(key)
        if buffer is None or buffer() is not owner or key in self.watched:
            is_passive = owner is array and key not in self.watched
            if (
                is_passive
                or array.dtype not in TRACKED_DTYPES
                or (buffer := self.find(array)) is None
            ):
                return None
        elif array.dtype is buffer.type[1] and buffer.is_readable and not buffer.transits:
            tape = self.tape
            if tape.stretch:
                tape.settle()
            tape.site = site
            if owner is array and array.shape == buffer.type[0] and array.flags.c_contiguous:
                return buffer.value
            if box := self._box(buffer, array):
                region, starts, type = box
                return (
                    buffer.value
                    if region.is_identity
                    else tape.emit(region.read, (buffer.value, starts), type)
                )
        elif array.dtype not in TRACKED_DTYPES:
            return None
        self.tape.site = site
        return self.read_from(buffer, array)

    def read_from(self, buffer: Buffer | None, array: ndarray, key: Any = None) -> Value:
        """For a caller that has found the array's buffer."""
        if (tape := self.tape).stretch:
            tape.settle()
        if buffer and key is None and _is_all_of(buffer, array):
            value = buffer.value
        elif buffer and key is None and (box := self._box(buffer, array)):
            region, starts, type = box
            value = (
                buffer.value
                if region.is_identity
                else tape.emit(region.read, (buffer.value, starts), type)
            )
        elif buffer and array.size and array.dtype in TRACKED_DTYPES:
            value = self._read(buffer, array, key)
        else:
            if buffer and not self.has_digits and self.is_bits(array):
                tape.refuse(buffer.value, _BITS)
            return tape.constant(np.asarray(array if key is None else array[key]))
        for transit in buffer.transits:
            value = transit.read(value, array, key)
        return value

    def _box(self, buffer: Buffer, array: ndarray) -> tuple[regions.Region, Value, Type] | None:
        """The region, its start and the view's type, for the commonest view: a box of an owner's
        own elements.
        """
        if array.dtype is not buffer.type[1] or buffer.is_lent or not buffer.is_readable:
            return None
        key = (
            FIRST_FIELDS[id(array) >> WORD_BITS] - buffer.address,
            array.shape,
            array.strides,
            buffer.type,
        )
        try:
            return self._boxes[key]
        except KeyError:
            layout = self._layout(buffer, array) if array.size else None
        region = layout and regions.resolve(buffer.shape, layout[0], array.shape, layout[1])
        box = self._boxes[key] = region and (
            region,
            self.tape.integers(region.starts),
            (array.shape, array.dtype),
        )
        return box

    def _read(self, buffer: Buffer, array: ndarray, key: Any) -> Value:
        layout = self._layout(buffer, array)
        if layout is None:
            return self.lose(array if key is None else array[key], [buffer.value], _UNREADABLE)
        content, (offset, strides) = self._content(buffer, buffer.value, array), layout
        region = (
            regions.resolve(content.type[0], offset, array.shape, strides) if key is None else None
        )
        if region is None:
            positions = self._selected(offset, array.shape, strides, key)
            return self.tape.emit(_GATHER, (content, positions), (positions.type[0], array.dtype))
        if region.is_identity:
            return content
        return self.tape.emit(
            region.read, (content, self.tape.integers(region.starts)), (array.shape, array.dtype)
        )

    def _selected(
        self, offset: int, shape: regions.Shape, strides: regions.Shape, key: Any
    ) -> Value:
        """The positions of `view[key]` in the buffer.

        For a vector, a mask or an index array is nearly that already.
        """
        if type(key) is ndarray and not offset and strides == (1,):
            if key.dtype.kind == "b" and key.shape == shape:
                mask = key.tobytes()
                for known, selected in self._selections:
                    if known == mask:
                        return selected
                self._selections.appendleft(
                    (mask, selected := self.tape.constant(key.nonzero()[0], is_private=True))
                )
                return selected
            if key.dtype == np.int64 and key.size:
                if (indices := self.tape.constant(key)) not in self._are_positions:
                    self._are_positions[indices] = key.min() >= 0
                if self._are_positions[indices]:
                    return indices
        positions = self._positions(offset, shape, strides)
        return self.tape.constant(
            np.asarray(positions if key is None else positions[key]), is_private=True
        )

    def gather(self, result: ndarray, buffer: Buffer, array: ndarray, key: ndarray) -> None:
        """Note that `result` is `array[key]`, for a mask or an index array."""
        if array.strides == (array.itemsize,) and not buffer.transits and _is_all_of(buffer, array):
            self.tape.settle()
            self.define(result, _GATHER, (buffer.value, self._selected(0, array.shape, (1,), key)))
        else:
            self.write(result, self.read_from(buffer, array, key))

    def define(self, array: ndarray, op: Op, operands: Sequence[Value]) -> bool:
        """Note that the array has just been filled with `op` of the operands.

        Does nothing unless it is inexact.
        """
        if (has_cells := _HAS_CELLS.get(dtype := array.dtype)) is None:
            return False
        value = self.tape.emit(op, operands, (array.shape, dtype))
        if (
            array.base is None
            and array.size
            and array.flags.c_contiguous
            and (key := id(array)) not in self.watched
        ):
            buffer = self._buffers.get(key)
            if buffer is None or buffer() is None:  # A temporary, for which this is `Buffer.cover`.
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

    def write(self, array: ndarray, value: Value, key: Any = None) -> None:
        """Note that `value` has just been stored in the array, or in `array[key]`.

        It has that shape and dtype.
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
        if buffer is None and _is_alias(origin(array)[1]):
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
        if buffer.is_lent and isinstance(origin(array)[1], MPI.buffer | mmap.mmap):
            self.tape.refuse(value, _SHARED_MEMORY)
        if key is None and value.data is None and _is_all_of(buffer, array):
            buffer.value = value
            return
        layout = self._layout(buffer, array)
        if layout is None:
            self.obscure(array, [value] if old is None else [value, old], buffer)
            return
        offset, strides = layout
        in_pairs = array.dtype != buffer.dtype
        frame = (*buffer.shape, 2) if in_pairs else buffer.shape
        type = frame, array.dtype
        region = regions.resolve(frame, offset, array.shape, strides) if key is None else None
        if region and region.is_whole:
            if value.data is not None and origin(array)[1] is None and not buffer.transits:
                del self._buffers[id(origin(array)[0])]
                return
            if not region.is_identity:
                value = self.tape.emit(
                    Op(regions.replace, (*region.read.params, ("shape", frame))), (value,), type
                )
        else:
            content = self._content(buffer, old or self._snapshot(buffer, array, key), array)
            if region:
                value = self.tape.emit(
                    region.write, (content, value, self.tape.integers(region.starts)), type
                )
            else:
                positions = self._positions(offset, array.shape, strides)
                value = self._scatter(
                    content, value, np.asarray(positions if key is None else positions[key])
                )
        if in_pairs:
            value = self.tape.emit(Op(tape_ops.from_pairs), (value,), (buffer.shape, buffer.dtype))
        buffer.value = value

    def obscure(
        self, array: ndarray, causes: Sequence[Value], buffer: Buffer | None = None
    ) -> None:
        """From now on, whatever is read from the array's buffer is lost."""
        buffer = buffer or self.find(array) or self._allocate(array)
        buffer.value, buffer.is_readable, buffer.cell_dtype = self.depend(causes), False, None
        if origin(array)[0].dtype.kind in "iu":
            self.watch_digits()

    def adopt(self, array: ndarray) -> Buffer | None:
        """Start to track a passive array that is about to get a tracked element, unless its memory
        is borrowed.
        """
        owner, lender = origin(array)
        if (
            lender is not None
            or owner.dtype != array.dtype
            or not _in_memory_order(owner).flags.c_contiguous
        ):
            return None
        buffer = self._allocate(array)
        buffer.value = self.tape.constant(_in_memory_order(owner))
        return buffer

    def track_alone(self, array: ndarray, value: Value) -> None:
        """Track a contiguous array as if it were all of its owner, of which the program can reach
        no more.
        """
        owner, lender = origin(array)
        if lender is None:
            buffer = self._buffers[id(owner)] = Buffer(owner).cover(array)
            buffer.value = value

    def held(self, array: ndarray) -> Buffer | None:
        """The array's buffer, which is tracked from now on.

        None if its memory may be another array's.
        """
        if (buffer := self.find(array)) is None and not _is_alias(origin(array)[1]):
            buffer = self._allocate(array)
            buffer.value = self.tape.constant(words(_in_memory_order(origin(array)[0])))
        return buffer

    def _allocate(self, array: ndarray) -> Buffer:
        owner, lender = origin(array)
        if lender is None:
            return self._track(owner)
        buffer = _LentBuffer(owner)
        buffer.owner = owner
        self._lent.setdefault(_identity(lender), []).append(buffer.cover(owner))
        return buffer

    def _track(self, owner: ndarray) -> Buffer:
        buffer = self._buffers[id(owner)] = Buffer(owner).cover(owner)
        return buffer

    @staticmethod
    def _layout(buffer: Buffer, array: ndarray) -> tuple[int, regions.Shape] | None:
        """The view's offset and strides in its own elements, which may be the halves of complex
        ones.
        """
        dtype, size = array.dtype, array.itemsize
        whole = buffer.type[1]
        if not buffer.is_readable or not (
            dtype == whole or (whole.kind == "c" and dtype == _HALVES[whole])
        ):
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
        if array.dtype == buffer.type[1]:
            return value
        return self.tape.emit(Op(tape_ops.to_pairs), (value,), ((*buffer.shape, 2), array.dtype))

    def _snapshot(self, buffer: Buffer, written: ndarray, key: Any) -> Value:
        """A passive buffer that has just had its first tracked write, less what that wrote."""
        copy = _in_memory_order(origin(written)[0]).copy()
        view = ndarray(
            written.shape, written.dtype, copy, address(written) - buffer.address, written.strides
        )
        view[... if key is None else key] = 0
        return self.tape.constant(words(copy))

    def _scatter(self, content: Value, value: Value, positions: ndarray) -> Value:
        flat = positions.ravel()
        if not (flat[1:] > flat[:-1]).all():  # A mask's ascend, and so need no sorting.
            distinct, from_the_end = np.unique(flat[::-1], return_index=True)
            if distinct.size < positions.size:  # The last write to a position wins.
                winners = self.tape.constant(positions.size - 1 - from_the_end)
                value, positions = (
                    self.tape.emit(_GATHER, (value, winners), (distinct.shape, value.type[1])),
                    distinct,
                )
        return self.tape.emit(
            _SCATTER, (content, value, self.tape.constant(positions)), content.type
        )
