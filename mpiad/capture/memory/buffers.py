"""The memory behind an array: who owns it, how its elements lie, and the shadow's record of it.

The *owner* of an array is the last array in its chain of bases. The owner's memory may in turn
belong to a *lender*, which is a foreign object such as a bytearray, a mapped file or an allocation
of numba's. A `Buffer` is what the shadow knows of one owner.
"""

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Protocol, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy import ndarray

from mpiad.runtime.mpi import MPI
from mpiad.trace.addresses import address
from mpiad.trace.tape import Type, Value
from mpiad.typing import Shape

TRACKED_DTYPES = frozenset(map(np.dtype, "efdFD"))
SCALAR_TYPES: frozenset[type] = frozenset(
    {float, complex, *(dtype.type for dtype in TRACKED_DTYPES)}
)
C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes._Pointer)
# For each tracked dtype, whether a stretch can read and write single elements of it.
HAS_CELLS = {dtype: dtype.char in "fd" for dtype in TRACKED_DTYPES}

_AxisIndex: TypeAlias = SupportsIndex | slice | EllipsisType | ndarray | Sequence[int] | None
Index: TypeAlias = _AxisIndex | tuple[_AxisIndex, ...]  # What stands in an array's brackets.


class OpenReceive(Protocol):
    """A receive that may still be filling a buffer. The shadow tells it of every access."""

    def cause(self) -> Value:
        """A value that is active if the message turns out to be."""

    def covers(self, position: int) -> bool:
        """Whether the receive fills this element of the buffer."""

    def overlap(self, array: ndarray, key: Index = None) -> ndarray | None:
        """A mask of the elements of `array[key]` that the receive fills, or None for none."""

    def read(self, value: Value, array: ndarray, key: Index) -> Value:
        """The value that stands for a read of `array[key]`, which the shadow has as `value`."""

    def write(self, array: ndarray, key: Index) -> None:
        """Note that the program has written to `array[key]`."""


class WindowMemory(Protocol):
    """Knows the memory of MPI's windows, which arrays may reach through any lender."""

    def buffer(self, array: ndarray) -> "Buffer | None":
        """The buffer of the window that the array lies in, if any."""

    def cause(self, start: int, end: int) -> Value | None:
        """The cause of these addresses, if they are in a window."""


class Buffer(weakref.ref[ndarray]):
    """An allocation, and the value on the tape that it holds now.

    It is a weak reference to its owner, since holding a temporary would stop NumPy from reusing
    its memory. `value` has the elements in memory order. If the buffer is not `is_readable`,
    `value` only marks what the contents depend on.
    """

    __slots__ = ("address", "cell_dtype", "is_readable", "transits", "type", "value", "writes")
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__
    is_lent = False

    address: int
    cell_dtype: np.dtype | None  # Its dtype, if a stretch may read and write its elements.
    is_readable: bool
    transits: tuple[OpenReceive, ...]
    type: Type
    value: Value
    writes: int  # Counts writes of single elements, which reach `value` when their stretch ends.

    def cover(self, array: ndarray) -> Self:
        """Stand for this array's memory. The caller sets `value`."""
        dense = array
        self.is_readable = array.flags.c_contiguous and array.dtype in TRACKED_DTYPES
        if not self.is_readable:
            dense = words(in_memory_order(array))
            self.is_readable = dense.dtype in TRACKED_DTYPES and dense.flags.c_contiguous
        self.type = dense.shape, dense.dtype
        self.address = address(array)
        self.writes = 0
        self.transits = ()
        has_cells = self.is_readable and not self.is_lent and HAS_CELLS[dense.dtype]
        self.cell_dtype = dense.dtype if has_cells else None
        return self

    @property
    def shape(self) -> Shape:
        return self.type[0]

    @property
    def dtype(self) -> np.dtype:
        return self.type[1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.type[0]) * self.type[1].itemsize


class LentBuffer(Buffer):
    """The buffer of an array over a lender's memory. It keeps both of them alive."""

    __slots__ = ("owner",)
    is_lent = True

    owner: ndarray


def origin(array: ndarray) -> tuple[ndarray, Any]:
    """The owner of the array's memory, and its lender or None."""
    while (base := array.base) is not None:
        while not isinstance(base, ndarray):
            if type(base).__name__ == "_MemInfo":  # A view that numba has made.
                behind = base.parent
            elif type(base) is MPI.buffer:  # As in what `mpi4py.util.pkl5` gives a root back.
                behind = base.obj if isinstance(base.obj, ndarray) else None
            else:
                behind = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
            if behind is None or behind is base:  # An array of Cython's is its own base.
                return array, base
            base = behind
        array = base
    return array, None


def lender_id(lender: Any) -> int:
    """An identity for a lender. numba makes a new one each time it hands out the same memory."""
    return lender.data if type(lender).__name__ == "_MemInfo" else id(lender)


def is_alias(lender: object) -> bool:
    """Whether a lender's memory may be another array's, which cannot be reached from here."""
    if type(lender).__name__ == "PyCapsule":
        return "dltensor" in repr(lender)
    return isinstance(lender, np.nditer | ctypes.Array | ctypes._Pointer)


def may_be_shared(lender: object) -> bool:
    """Whether other processes may be able to read a lender's memory."""
    if isinstance(lender, MPI.buffer):
        return lender.obj is None or isinstance(lender.obj, MPI.Win | mmap.mmap)
    return isinstance(lender, mmap.mmap | MPI.Win)


def owned(result: Any) -> Any:
    """A kernel's result, with each array that numba has allocated copied to NumPy's own memory.

    The recorder is faster on arrays that have no lender.
    """
    if type(result) is tuple:
        return tuple(map(owned, result))
    lender: Any = result.base if isinstance(result, ndarray) else None
    is_new = type(lender).__name__ == "_MemInfo" and lender.parent is None and lender.refcount == 1
    return result.copy("K") if is_new else result


def in_memory_order(owner: ndarray) -> ndarray:
    """The array with its axes sorted from the largest stride to the smallest."""
    if owner.flags.c_contiguous:
        return np.asarray(owner)
    axes = sorted(range(owner.ndim), key=lambda axis: -owner.strides[axis])
    return np.asarray(owner).transpose(axes)


@functools.lru_cache(maxsize=1024)
def word_dtype(dtype: np.dtype) -> np.dtype | None:
    """The dtype that all inexact fields of a structured dtype share, if they are aligned for it."""
    fields = [(field.base, offset) for field, offset, *_ in (dtype.fields or {}).values()]
    inexact = {field for field, _ in fields if field.kind not in "biuSU"}
    if len(inexact) != 1 or dtype.type is not np.void:
        return None
    (word,) = inexact
    if word not in TRACKED_DTYPES:
        return None
    offsets = [dtype.itemsize, *(offset for field, offset in fields if field == word)]
    return None if any(offset % word.itemsize for offset in offsets) else word


def words(array: ndarray) -> ndarray:
    """A structured array as floats, with one more axis. Any other array stays as it is."""
    word = array.dtype.names and word_dtype(array.dtype)
    return array[..., None].view(word) if isinstance(word, np.dtype) else array
