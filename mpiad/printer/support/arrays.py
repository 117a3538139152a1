"""Operations of JAX that a printed adjoint needs and NumPy lacks."""

import math  # noqa: F401, RUF100
from collections.abc import Callable
from typing import Any

import numpy as np


def unless_zero(bar: Any, product: Any) -> Any:
    """A cotangent of zero wins over an infinite derivative."""
    return np.where((bar == 0) & np.isnan(product), 0, product)[()]


def each(function: Callable[[float], float], x: Any) -> Any:
    return np.vectorize(function, [np.asarray(x).dtype])(x)[()]


def windows(
    shape: Any, starts: Any, axes: Any, batches: Any, sizes: Any, layout: Any
) -> tuple[Any, Any]:
    """An index for windows of these sizes, moved to lie within the shape, and whether each did so
    by itself.

    The last axis of `starts` runs over `axes`. Along each key of `batches`, a window starts at its
    own position on an axis of `starts`. `layout` has, for each axis of the result, the array's
    axis, or None for one of `starts`.
    """
    inner = [at for at, axis in enumerate(layout) if axis is not None]
    index, inside = [], np.array(True)
    for axis, (length, size) in enumerate(zip(shape, sizes)):
        start = np.zeros(starts.shape[:-1], int)
        if axis in axes:
            start = starts[..., axes.index(axis)].astype(int)
        elif axis in batches:
            start = np.indices(start.shape)[batches[axis]]
        start = np.expand_dims(start, inner)
        inside = inside & (start >= 0) & (start <= length - size)
        offsets = np.arange(size).reshape([-1 if other == axis else 1 for other in layout])
        index.append(np.clip(start, 0, length - size) + offsets)
    *index, inside = np.broadcast_arrays(*index, inside)
    return tuple(index), inside


def gather(x: Any, starts: Any, *description: Any, fill: Any = None) -> Any:
    index, inside = windows(x.shape, starts, *description)
    return x[index] if fill is None else np.where(inside, x[index], fill)[()]


def scatter(
    combine: Any, x: Any, starts: Any, updates: Any, *description: Any, clips: bool = False
) -> Any:
    index, inside = windows(x.shape, starts, *description)
    kept, x = inside | clips, x.copy()
    index, updates = tuple(np.asarray(along)[kept] for along in index), np.asarray(updates)[kept]
    if combine is None:
        x[index] = updates
    else:
        combine.at(x, index, updates)
    return x


def with_padding(x: Any, fill: Any, padding: Any) -> Any:
    """For each axis, how many elements come before, after and in between.

    Fewer than none cut some off.
    """
    for axis, (low, high, between) in enumerate(padding):
        x = np.moveaxis(x, axis, 0)
        spread = np.full((max(0, len(x) * (between + 1) - between), *x.shape[1:]), fill, x.dtype)
        spread[:: between + 1] = x
        x = np.pad(
            spread, [(max(low, 0), max(high, 0))] + [(0, 0)] * (x.ndim - 1), constant_values=fill
        )
        x = np.moveaxis(x[max(-low, 0) : len(x) - max(-high, 0)], 0, axis)
    return x


def sliding_windows(x: Any, sizes: Any, strides: Any, dilations: Any) -> Any:
    """The windows of `x`, along as many new last axes."""
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    view = np.lib.stride_tricks.sliding_window_view(x, extents)
    return view[tuple(slice(None, None, step) for step in (*strides, *dilations))]


def lu_factor(a: Any) -> tuple[Any, ...]:
    """Both triangles in one matrix, the row that each step swapped in, and the resulting order of
    the rows.
    """
    if a.ndim > 2:
        return tuple(map(np.array, zip(*map(lu_factor, a))))
    a, pivots, order = a.copy(), np.zeros(min(a.shape), np.int32), np.arange(len(a), dtype=np.int32)
    for k in range(len(pivots)):
        pivots[k] = row = k + int(np.argmax(np.abs(a[k:, k].real) + np.abs(a[k:, k].imag)))
        a[[k, row]], order[[k, row]] = a[[row, k]], order[[row, k]]
        a[k + 1 :, k] /= a[k, k] or 1
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, pivots, order


def permutation(pivots: Any, size: int) -> Any:
    if pivots.ndim > 1:
        return np.array([permutation(row, size) for row in pivots])
    order = np.arange(size, dtype=np.int32)
    for k, row in enumerate(pivots):
        order[k], order[row] = order[row], order[k]
    return order


def solve_triangular(a: Any, b: Any, is_lower: bool, has_unit_diagonal: bool) -> Any:
    x, size = b.copy(), a.shape[-1]
    for k in range(size) if is_lower else reversed(range(size)):
        known = slice(k) if is_lower else slice(k + 1, size)
        x[..., k, :] -= (a[..., k : k + 1, known] @ x[..., known, :])[..., 0, :]
        if not has_unit_diagonal:
            x[..., k, :] /= a[..., k, k, None]
    return x


def solve_tridiagonal(lower: Any, diagonal: Any, upper: Any, b: Any) -> Any:
    if b.ndim > 2:
        return np.array(list(map(solve_tridiagonal, lower, diagonal, upper, b)))
    return np.linalg.solve(np.diag(diagonal) + np.diag(lower[1:], -1) + np.diag(upper[:-1], 1), b)


def solve_sparse(rows: Any, columns: Any, data: Any, b: Any) -> Any:
    from scipy import sparse
    from scipy.sparse import linalg

    return linalg.splu(sparse.csc_array((data, (rows, columns)), (len(b), len(b)))).solve(b)
