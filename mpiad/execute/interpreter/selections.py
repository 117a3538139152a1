"""The rows of an array that a *key* selects. A key is an index array, or a mask of the rows."""

import struct
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from mpiad.compat.numpy import DATA_FIELD
from mpiad.execute.cotangents import Cotangent, owned
from mpiad.runtime import native
from mpiad.typing import Shape

_SELECTION = struct.Struct("3P4q")  # As `Selection` in native/scatter.cc.
_DOUBLE, _BOOLEAN, _INDEX = map(np.dtype, (float, bool, np.intp))
_SHORTEST_MASK = 2048  # Elements. With fewer, NumPy is done before a native call has begun.
_KEY_BYTES = {_BOOLEAN: 0} | {np.dtype(f"i{size}"): size for size in (1, 2, 4, 8)}


def taken(array: ndarray, key: ndarray) -> ndarray:
    """`array[key]`. NumPy's own indexing is several times slower, above all for short rows."""
    if key.ndim == 1 and array.size and array.ndim and array.flags.carray:
        if key.dtype is _INDEX:
            return array.take(key, 0)
        is_long = array.size >= _SHORTEST_MASK and array.dtype is _DOUBLE
        if key.dtype is _BOOLEAN and is_long and len(key) == len(array):
            part = np.empty((np.count_nonzero(key), *array.shape[1:]))
            _move(native.library().mpiad_take_where, array, key, part)
            return part
    return array[key]  # type: ignore[no-any-return]


def add(totals: ndarray, key: ndarray, terms: ndarray) -> None:
    """Do what `np.add.at` does. The terms must not overlap the totals."""
    if key.dtype == _BOOLEAN:
        fits = key.ndim == 1 and key.shape + terms.shape[1:] == totals.shape and terms.ndim > 0
    else:
        fits = key.shape + totals.shape[1:] == terms.shape and key.dtype in _KEY_BYTES
    is_plain = totals.dtype == terms.dtype == _DOUBLE and totals.flags.carray and totals.size
    if fits and is_plain:
        _move(native.library().mpiad_add_selected, totals, key, np.ascontiguousarray(terms))
    else:
        np.add.at(totals, key, terms)


def added(shape: Shape, dtype: np.dtype, bar: ndarray, total: Cotangent, key: ndarray) -> ndarray:
    """The pull of `x[key]`, for an `x` of this shape and dtype."""
    whole = owned(total, shape, dtype)
    add(whole, key, bar)
    return whole


def _move(function: Callable[[bytes], int], whole: ndarray, key: ndarray, part: ndarray) -> None:
    key, rows = np.ascontiguousarray(key), len(whole)
    width = whole.size // rows
    fields = id(whole) + DATA_FIELD, id(key) + DATA_FIELD, id(part) + DATA_FIELD
    sizes = rows, part.size // width, width, _KEY_BYTES[key.dtype]
    if not function(_SELECTION.pack(*fields, *sizes)):
        raise IndexError("a key does not fit its array")
