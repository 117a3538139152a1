"""Where an array's elements are in memory."""

import ctypes

from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from mpiad.compat.numpy import FIRST_FIELDS, WORD_BITS

_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def address(array: ndarray) -> int:
    """From the first field of NumPy's array structure.

    The array interface takes many times as long.
    """
    return FIRST_FIELDS[id(array) >> WORD_BITS]  # type: ignore[no-any-return]


def bounds(array: ndarray) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    if not array.flags.c_contiguous:
        return byte_bounds(array)
    return (start := FIRST_FIELDS[id(array) >> WORD_BITS]), start + array.nbytes


def have_same_bytes(dense: ndarray, other: ndarray) -> bool:
    """Whether two arrays of one shape and dtype are equal to the bit. The first is in C order."""
    if other.flags.c_contiguous:
        return not _memcmp(address(dense), address(other), dense.nbytes)
    if other.dtype.kind == "c":
        return _same_bits(dense.real, other.real) and _same_bits(dense.imag, other.imag)
    return _same_bits(dense, other)


def _same_bits(a: ndarray, b: ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())
