"""The layout of NumPy's objects in memory.

The public ways to an array's address take five times as long as reading its field, or longer.
"""

import ctypes

import numpy as np

from mpiad.compat.cpython import HEADER_BYTES, fields_of
from mpiad.compat.versions import Installed

# The address of an array's elements is its first field, this many bytes after its `id`.
DATA_FIELD = HEADER_BYTES
# All memory as words, shifted so that `FIRST_FIELDS[id(array) >> WORD_BITS]` is that address.
FIRST_FIELDS = ctypes.cast(DATA_FIELD, ctypes.POINTER(ctypes.c_size_t))
WORD_BITS = ctypes.sizeof(ctypes.c_size_t).bit_length() - 1


def view_of_number(number: complex | np.generic) -> np.ndarray:
    """A writable view of a float's or a NumPy scalar's value. The caller keeps the number alive."""
    dtype = np.asarray(number).dtype
    return np.ndarray((), dtype, fields_of(number, dtype.itemsize))


def check() -> None:
    installed = Installed("numpy", np.__version__)
    array = np.zeros(2)[1:]
    installed.require(
        "an array's first field is the address of its elements",
        FIRST_FIELDS[id(array) >> WORD_BITS] == array.ctypes.data,
    )
    numbers = np.float32(0.1), np.float64(0.1), np.complex128(0.1 + 0.2j)
    installed.require(
        "a scalar's value follows its header",
        all(view_of_number(number) == number for number in numbers),
    )


check()
