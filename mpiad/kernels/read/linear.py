"""Linear algebra, written out as in `library`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from mpiad.kernels.read.library import fixed


def by_blas(a: ndarray, b: ndarray) -> ndarray:
    """The product of two new matrices of doubles. The reader has its own version."""
    return a @ b


def dot(a: ndarray, b: ndarray, out: ndarray | None = None) -> Any:
    if out is not None:
        out[...] = dot(a, b)
        return out
    if a.ndim == 1 and b.ndim == 1:
        return np.sum(a * b)
    if b.ndim == 1:
        column = np.empty(len(a), a.dtype)
        for i in range(len(a)):
            column[i] = np.sum(a[i] * b)
        return column
    if a.ndim == 1:
        row = np.zeros(b.shape[1], a.dtype)
        for k in range(len(a)):
            weight = a[k]
            for j in range(len(row)):
                row[j] += weight * b[k, j]
        return row
    # If it were overwritten later, the adjoint would store an element for each multiplication.
    b = b.copy()
    if a.dtype == np.float64 and b.dtype == np.float64:
        return by_blas(a.copy(), b)
    product = np.zeros((len(a), b.shape[1]), a.dtype)
    for i in range(len(a)):
        for k in range(len(b)):
            factor = a[i, k]
            for j in range(b.shape[1]):
                product[i, j] += factor * b[k, j]
    return product


def vdot(a: ndarray, b: ndarray) -> complex:
    return np.sum(np.conjugate(a) * b)


def outer(a: ndarray, b: ndarray) -> ndarray:
    return a.ravel()[:, None] * b.ravel()


def cross(a: ndarray, b: ndarray) -> ndarray:
    p, q = np.asarray(a), np.asarray(b)
    zero = p.dtype.type(0)
    x, y, z = p[..., 0], p[..., 1], p[..., 2] if p.shape[-1] == 3 else p[..., 0] * zero
    u, v, w = q[..., 0], q[..., 1], q[..., 2] if q.shape[-1] == 3 else q[..., 0] * zero
    parts = y * w - z * v, z * u - x * w, x * v - y * u
    return np.array(parts) if p.ndim == 1 and q.ndim == 1 else np.stack(parts, -1)


def trace(a: ndarray) -> complex:
    total = a.dtype.type(0)
    for i in range(min(a.shape)):
        total += a[i, i]
    return total


def norm(x: ndarray, ord: float | None = None) -> float | np.floating:
    if ord is None:
        return np.sqrt(np.sum((x * np.conjugate(x)).real))
    if x.ndim > 1:
        return np.linalg.matrix_norm(x, ord=ord)  # It has no translation.
    if ord == np.inf:
        return np.abs(x).max()
    if ord == -np.inf:
        return np.abs(x).min()
    if ord == 0:
        return float(np.sum(x != 0))
    return np.sum(np.abs(x) ** ord) ** (1 / ord)


def eye(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> ndarray:
    array = np.zeros((N, N if M is None else M), dtype)
    for i in range(max(0, -k), min(N, array.shape[1] - k)):
        array[i, i + k] = 1
    return array


def identity(n: int, dtype: DTypeLike = float) -> ndarray:
    return np.eye(n, dtype=dtype)


def diag(v: ndarray, k: int = 0) -> ndarray:
    down, right = max(0, -k), max(0, k)
    if v.ndim == 1:
        square = np.zeros((len(v) + abs(k), len(v) + abs(k)), v.dtype)
        for i in range(len(v)):
            square[i + down, i + right] = v[i]
        return square
    line = np.empty(max(0, min(len(v) - down, v.shape[1] - right)), v.dtype)
    for i in range(len(line)):
        line[i] = v[i + down, i + right]
    return line


def eliminate(a: ndarray, b: ndarray) -> complex:
    """Make `a` upper triangular, with the same steps on the rows of `b`. Returns the determinant.

    Any pivot gives the same result, so a tie among them is no kink.
    """
    product = a.dtype.type(1)
    for k in range(len(a)):
        best = k
        for i in range(k + 1, len(a)):
            if fixed(abs(a[i, k])) > fixed(abs(a[best, k])):
                best = i
        if best != k:
            product = -product
            for j in range(len(a)):
                a[k, j], a[best, j] = a[best, j], a[k, j]
            for j in range(b.shape[1]):
                b[k, j], b[best, j] = b[best, j], b[k, j]
        product *= a[k, k]
        for i in range(k + 1, len(a)):
            factor = a[i, k] / a[k, k] if a[k, k] != 0 else a[i, k]
            for j in range(k + 1, len(a)):
                a[i, j] -= factor * a[k, j]
            for j in range(b.shape[1]):
                b[i, j] -= factor * b[k, j]
    return product


def solve(a: ndarray, b: ndarray) -> ndarray:
    upper, x = a.copy(), b.copy()
    columns = x[:, None] if b.ndim == 1 else x
    eliminate(upper, columns)
    for i in range(len(a) - 1, -1, -1):
        assert fixed(upper[i, i]) != 0
        for j in range(columns.shape[1]):
            rest = columns[i, j]
            for k in range(i + 1, len(a)):
                rest -= upper[i, k] * columns[k, j]
            columns[i, j] = rest / upper[i, i]
    return x


def inv(a: ndarray) -> ndarray:
    return solve(a, np.eye(len(a), dtype=a.dtype))


def det(a: ndarray) -> complex:
    return eliminate(a.copy(), np.empty((len(a), 0), a.dtype))


def cholesky(a: ndarray) -> ndarray:
    lower = np.zeros(a.shape, a.dtype)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= lower[i, k] * np.conjugate(lower[j, k])
            assert j < i or fixed(rest.real) > 0
            lower[i, j] = rest / lower[j, j] if j < i else np.sqrt(rest.real)
    return lower


FUNCTIONS: dict[object, Callable[..., object]] = {
    **{getattr(np, f.__name__): f for f in (dot, vdot, outer, cross, trace, eye, identity, diag)},
    **{getattr(np.linalg, f.__name__): f for f in (norm, solve, inv, det, cholesky)},
    np.matmul: dot,
}
