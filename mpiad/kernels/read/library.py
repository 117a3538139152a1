"""NumPy's functions in the Python that the reader knows.

They are inlined, and never run as they stand.
"""

from typing import Any

import numpy as np


def fixed(x: Any) -> Any:
    """The number with no derivative. The reader has its own version."""


def order_of(a: Any) -> Any:
    """`np.argsort` with no check for ties. The reader has its own version."""


def mean(a: Any, axis: Any = None) -> Any:
    return np.sum(a) / a.size if axis is None else np.sum(a, axis) / a.shape[axis]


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


def diff(a: Any, n: Any = 1) -> Any:
    steps = a[..., 1:] - a[..., :-1] if n > 0 else a.copy()
    if n > 1:
        for _ in range(n - 1):
            steps = steps[..., 1:] - steps[..., :-1]
    return steps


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


def total(items: Any, start: Any = 0) -> Any:
    found = start
    for item in items:
        found = found + item
    return found


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    first, end = (0, start) if stop is None else (start, stop)
    count = max(0, int(np.ceil((end - first) / step)))
    array = np.empty(count, type(first + end + step) if dtype is None else dtype)
    for i in range(count):
        array[i] = first + i * step
    return array


def linspace(start: Any, stop: Any, num: Any = 50) -> Any:
    array = np.arange(num) * ((stop - start) / max(1, num - 1)) + start
    if num > 1:
        array[-1] = stop
    return array


def argsort(a: Any) -> Any:
    order = order_of(a)
    for i in range(1, len(a)):
        assert not a[order[i]] < a[order[i - 1]]  # The test is there to find ties.
    return order


def sort(a: Any) -> Any:
    if a.ndim == 1:
        return a[argsort(a)]
    rows = a.copy()
    for i in range(len(a)):
        rows[i] = sort(a[i])
    return rows


def sort_in_place(a: Any) -> None:
    a[...] = sort(a)


def interp(x: Any, xp: Any, fp: Any) -> Any:
    if np.ndim(x) > 0:
        points = np.asarray(x).ravel()
        values = np.empty(len(points), type(1.0 * fp[0]))
        for i in range(len(points)):
            values[i] = interp(points[i], xp, fp)
        return values.reshape(np.shape(x))
    if x < xp[0] or len(xp) == 1:
        return 1.0 * fp[0]
    if x >= xp[-1]:
        return 1.0 * fp[-1]
    low, high = 0, len(xp) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fixed(xp[middle]) <= fixed(x) else (low, middle)
    assert not x < xp[low]  # The test is there to find ties.
    return fp[low] + (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low])


def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    sums, shorter = np.zeros(len(a) + len(v) - 1, (a[:0] * v[:0]).dtype), min(len(a), len(v))
    for j in range(len(v)):
        for i in range(len(a)):
            sums[i + j] += a[i] * v[j]
    if mode == "full":
        return sums
    start = shorter - 1 if mode == "valid" else (shorter - 1) // 2
    return sums[start : start + max(len(a), len(v)) - (shorter - 1) * (mode == "valid")].copy()


def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    return convolve(a, np.conjugate(v[::-1]), mode)


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    if axis is not None:
        return np.concatenate((arr, values), axis)
    return np.concatenate((row_of(arr), row_of(values)))


def row_of(x: Any) -> Any:
    return np.array((x,)) if np.ndim(x) == 0 else np.asarray(x).ravel()


def flatnonzero(a: Any) -> Any:
    return np.nonzero(a.ravel())[0]


def count_nonzero(a: Any) -> Any:
    return np.sum(a != 0)


def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    sums = np.zeros(
        max(minlength, x.max() + 1 if len(x) else 0), np.int64 if weights is None else np.float64
    )
    for i in range(len(x)):
        sums[x[i]] += 1 if weights is None else weights[i]
    return sums


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0) -> Any:
    return np.sum((y[..., 1:] + y[..., :-1]) * (dx if x is None else np.diff(x)), -1) / 2


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | np.isinf(b) & (a == b)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return np.all(np.isclose(a, b, rtol, atol))


def take(a: Any, indices: Any) -> Any:
    return a.ravel()[indices]


def atleast_1d(a: Any) -> Any:
    return row_of(a) if np.ndim(a) == 0 else a


def rounded(a: Any) -> Any:
    return np.rint(a)


def item(a: Any) -> Any:
    return row_of(a)[0]


def appended(array: Any, count: Any, number: Any) -> Any:
    """For a list, which is the first `count` elements."""
    if count == len(array):
        longer = np.empty(2 * count + 8, array.dtype)
        longer[:count] = array
        array = longer
    array[count] = number
    return array, count + 1


FUNCTIONS: dict[Any, Any] = {
    **{
        getattr(np, f.__name__): f
        for f in (mean, var, std, clip, argmax, argmin, cumsum, diff, roll, full, full_like)
    },
    **{
        getattr(np, f.__name__): f
        for f in (arange, linspace, argsort, sort, interp, convolve, correlate, append)
    },
    **{
        getattr(np, f.__name__): f
        for f in (flatnonzero, count_nonzero, bincount, isclose, allclose, take, atleast_1d)
    },
    np.trapezoid: trapezoid,
    **dict.fromkeys((np.round, np.around), rounded),
    np.ndarray.fill: fill,
    np.ndarray.flatten: flatten,
    np.ndarray.item: item,
    np.ndarray.sort: sort_in_place,
    sum: total,
}
