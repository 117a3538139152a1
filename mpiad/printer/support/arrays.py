"""Operations of JAX that a printed adjoint needs and NumPy lacks."""

import math  # noqa: F401, RUF100  (The printer folds constants in this namespace.)
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def unless_zero(bar: ArrayLike, product: ArrayLike) -> np.ndarray:
    """The product, in which a cotangent of zero wins over an infinite derivative."""
    return np.where((bar == 0) & np.isnan(product), 0, product)[()]


def each(function: Callable[[float], float], x: ArrayLike) -> Any:
    return np.vectorize(function, [np.asarray(x).dtype])(x)[()]


def windows(
    shape: Sequence[int],
    starts: np.ndarray,
    axes: Sequence[int],
    batches: Mapping[int, int],
    sizes: Sequence[int],
    layout: Sequence[int | None],
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """An index for windows of these sizes, and whether each window lies within the shape.

    The index moves the other windows until they do.

    The last axis of `starts` runs over `axes`. Along each key of `batches`, a window starts at its
    own position on an axis of `starts`. `layout` has, for each axis of the result, the array's
    axis, or None for one of `starts`.
    """
    inner = [at for at, axis in enumerate(layout) if axis is not None]
    index = []
    inside = np.array(True)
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


def gather(
    x: np.ndarray, starts: np.ndarray, *description: Any, fill: ArrayLike | None = None
) -> np.ndarray:
    """The `windows` of `x`. With `fill`, that stands for those that are not within it."""
    index, inside = windows(x.shape, starts, *description)
    return x[index] if fill is None else np.where(inside, x[index], fill)[()]


def scatter(
    combine: np.ufunc | None,
    x: np.ndarray,
    starts: np.ndarray,
    updates: ArrayLike,
    *description: Any,
    clips: bool = False,
) -> np.ndarray:
    """A copy of `x` whose `windows` are combined with the updates, or else replaced by them."""
    index, inside = windows(x.shape, starts, *description)
    kept = inside | clips
    index = tuple(np.asarray(along)[kept] for along in index)
    updates = np.asarray(updates)[kept]
    x = x.copy()
    if combine is None:
        x[index] = updates
    else:
        combine.at(x, index, updates)
    return x


def with_padding(
    x: np.ndarray, fill: ArrayLike, padding: Sequence[tuple[int, int, int]]
) -> np.ndarray:
    """Pad `x`. For each axis, `padding` says how many elements come before, after and in between.

    A negative number cuts elements off.
    """
    for axis, (low, high, between) in enumerate(padding):
        x = np.moveaxis(x, axis, 0)
        spread = np.full((max(0, len(x) * (between + 1) - between), *x.shape[1:]), fill, x.dtype)
        spread[:: between + 1] = x
        widths = [(max(low, 0), max(high, 0))] + [(0, 0)] * (x.ndim - 1)
        x = np.pad(spread, widths, constant_values=fill)
        x = np.moveaxis(x[max(-low, 0) : len(x) - max(-high, 0)], 0, axis)
    return x


def sliding_windows(
    x: np.ndarray, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> np.ndarray:
    """The windows of `x`, along as many new last axes."""
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    view = np.lib.stride_tricks.sliding_window_view(x, extents)
    return view[tuple(slice(None, None, step) for step in (*strides, *dilations))]


def lu_factor(a: np.ndarray) -> tuple[np.ndarray, ...]:
    """The LU decomposition with partial pivoting.

    Returns both triangles in one matrix, the row that each step swapped in, and the resulting order
    of the rows.
    """
    if a.ndim > 2:
        return tuple(map(np.array, zip(*map(lu_factor, a))))
    a = a.copy()
    pivots = np.zeros(min(a.shape), np.int32)
    order = np.arange(len(a), dtype=np.int32)
    for k in range(len(pivots)):
        pivots[k] = row = k + int(np.argmax(np.abs(a[k:, k].real) + np.abs(a[k:, k].imag)))
        a[[k, row]] = a[[row, k]]
        order[[k, row]] = order[[row, k]]
        a[k + 1 :, k] /= a[k, k] or 1
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, pivots, order


def permutation(pivots: np.ndarray, size: int) -> np.ndarray:
    """The order of the rows after these swaps."""
    if pivots.ndim > 1:
        return np.array([permutation(row, size) for row in pivots])
    order = np.arange(size, dtype=np.int32)
    for k, row in enumerate(pivots):
        order[k], order[row] = order[row], order[k]
    return order


def solve_triangular(
    a: np.ndarray, b: np.ndarray, is_lower: bool, has_unit_diagonal: bool
) -> np.ndarray:
    x = b.copy()
    size = a.shape[-1]
    for k in range(size) if is_lower else reversed(range(size)):
        known = slice(k) if is_lower else slice(k + 1, size)
        x[..., k, :] -= (a[..., k : k + 1, known] @ x[..., known, :])[..., 0, :]
        if not has_unit_diagonal:
            x[..., k, :] /= a[..., k, k, None]
    return x


def solve_tridiagonal(
    lower: np.ndarray, diagonal: np.ndarray, upper: np.ndarray, b: np.ndarray
) -> np.ndarray:
    if b.ndim > 2:
        return np.array(list(map(solve_tridiagonal, lower, diagonal, upper, b)))
    return np.linalg.solve(np.diag(diagonal) + np.diag(lower[1:], -1) + np.diag(upper[:-1], 1), b)


def solve_sparse(rows: np.ndarray, columns: np.ndarray, data: np.ndarray, b: np.ndarray) -> Any:
    from scipy import sparse
    from scipy.sparse import linalg

    return linalg.splu(sparse.csc_array((data, (rows, columns)), (len(b), len(b)))).solve(b)
