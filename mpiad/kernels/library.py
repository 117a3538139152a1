"""NumPy's functions in the Python that the reader knows. They are inlined, and never run as they stand."""

from typing import Any

import numpy as np


def dot(a: Any, b: Any) -> Any:
    if a.ndim == 1 and b.ndim == 1:
        return np.sum(a * b)
    if b.ndim == 1:
        column = np.empty(len(a), a.dtype)
        for i in range(len(a)):
            column[i] = np.sum(a[i] * b)
        return column
    if a.ndim == 1:
        return dot(b.T, a)
    product = np.zeros((len(a), b.shape[1]), a.dtype)
    for i in range(len(a)):
        for k in range(len(b)):
            factor = a[i, k]
            for j in range(b.shape[1]):
                product[i, j] += factor * b[k, j]
    return product


def vdot(a: Any, b: Any) -> Any:
    return np.sum(np.conjugate(a) * b)


def outer(a: Any, b: Any) -> Any:
    return a.ravel()[:, None] * b.ravel()


def cross(a: Any, b: Any) -> Any:
    (x, y, z), (u, v, w) = a, b
    return np.array((y * w - z * v, z * u - x * w, x * v - y * u))


def trace(a: Any) -> Any:
    total = a.dtype.type(0)
    for i in range(min(a.shape)):
        total += a[i, i]
    return total


def norm(x: Any) -> Any:
    return np.sqrt(np.sum((x * np.conjugate(x)).real))


def mean(a: Any) -> Any:
    return np.sum(a) / a.size


def var(a: Any) -> Any:
    deviation = a - np.mean(a)
    return np.mean((deviation * np.conjugate(deviation)).real)


def std(a: Any) -> Any:
    return np.sqrt(np.var(a))


def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    raised = a if a_min is None else np.maximum(a, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


def argmax(a: Any) -> Any:
    row, best = a.ravel(), 0
    for i in range(1, len(row)):
        if row[i] > row[best]:
            best = i
    return best


def argmin(a: Any) -> Any:
    row, best = a.ravel(), 0
    for i in range(1, len(row)):
        if row[i] < row[best]:
            best = i
    return best


def cumsum(a: Any) -> Any:
    sums = a.ravel() + 0 * np.sum(a[:0])
    for i in range(1, len(sums)):
        sums[i] += sums[i - 1]
    return sums


def diff(a: Any) -> Any:
    return a[..., 1:] - a[..., :-1]


def roll(a: Any, shift: Any) -> Any:
    row, rolled = a.ravel(), np.empty(a.size, a.dtype)
    for i in range(len(row)):
        rolled[(i + shift) % len(row)] = row[i]
    return rolled.reshape(a.shape)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    array = np.empty(shape, type(fill_value) if dtype is None else dtype)
    array[...] = fill_value
    return array


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return np.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def fill(a: Any, value: Any) -> None:
    a[...] = value


def flatten(a: Any) -> Any:
    return a.copy().ravel()


def total(items: Any) -> Any:
    found = 0
    for item in items:
        found = found + item
    return found


FUNCTIONS: dict[Any, Any] = {
    **{getattr(np, f.__name__): f for f in (dot, vdot, outer, cross, trace, mean, var, std, clip, argmax, argmin)},
    **{getattr(np, f.__name__): f for f in (cumsum, diff, roll, full, full_like)},
    np.matmul: dot,
    np.linalg.norm: norm,
    np.ndarray.fill: fill,
    np.ndarray.flatten: flatten,
    sum: total,
}
