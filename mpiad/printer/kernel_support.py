"""Helpers that are copied into a printed module whose kernels need them."""

from typing import Any

import numpy as np


def part_of(
    array: np.ndarray, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]
) -> np.ndarray:
    """A view, since a kernel's arguments overlap. The offset and the strides count elements."""
    size = array.itemsize
    return np.ndarray(
        shape, array.dtype, array, offset * size, [stride * size for stride in strides]
    )


def as_recorded(call: Any, arrays: Any, expected: Any) -> Any:
    """Copies of a kernel's results, and whether it has run as it did when it was recorded.

    For that it must not raise, and its results must have the `expected` shapes and share the same
    memory. If not, the sweep has to go on all the same, since other ranks wait for it.
    """
    blanks = [np.zeros(shape, dtype) for shape, dtype, _ in expected]
    try:
        results = call() if expected[1:] else [call()]
    except (ValueError, IndexError):
        return *blanks, False
    arrays = list(arrays)
    for result, (shape, _, shared) in zip(results, expected):
        others = [
            (n, x) for n, x in enumerate(arrays) if x is not None and np.shares_memory(result, x)
        ]
        places = [(n, (result.ctypes.data - x.ctypes.data, result.strides)) for n, x in others]
        if np.shape(result) != shape or places != shared:
            return *blanks, False
        arrays.append(result)
    return *(np.array(result) for result, _ in zip(results, expected)), True
