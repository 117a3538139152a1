"""Helpers that are copied into a printed module whose kernels need them, as those of `support` are."""

from typing import Any

import numpy as np


def part_of(array: Any, shape: Any, offset: int, strides: Any) -> Any:
    """A view, since a kernel's arguments overlap. The offset and the strides count elements."""
    size = array.itemsize
    return np.ndarray(shape, array.dtype, array, offset * size, [stride * size for stride in strides])


def as_recorded(results: Any, arrays: Any, expected: Any) -> Any:
    """Copies of a kernel's results, and whether their shapes and the memory that they share are as expected."""
    arrays, copies, found = list(arrays), [], []
    for result, (shape, _) in zip(results, expected):
        others = [(n, x) for n, x in enumerate(arrays) if x is not None and np.shares_memory(result, x)]
        found.append((np.shape(result), [(n, (result.ctypes.data - x.ctypes.data, result.strides)) for n, x in others]))
        # The sweep has to go on, since other ranks wait for it.
        copies.append(np.array(result) if np.shape(result) == shape else np.zeros(shape, result.dtype))
        arrays.append(result)
    return *copies, found == expected
