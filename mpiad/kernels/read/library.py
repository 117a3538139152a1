"""NumPy's functions, written in the Python that the reader knows.

They are inlined where a kernel calls NumPy's, and never run as they stand. Parameters have NumPy's
names, since a kernel may pass them by keyword.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike


def fixed(x: float) -> float:
    """The number with no derivative. The reader has its own version."""
    return x


def order_of(a: ndarray) -> ndarray:
    """`np.argsort` with no check for ties. The reader has its own version."""
    return np.argsort(a)


def mean(a: ndarray, axis: int | None = None) -> ndarray | float:
    return np.sum(a) / a.size if axis is None else np.sum(a, axis) / a.shape[axis]


def var(a: ndarray) -> np.floating:
    deviation = a - np.mean(a)
    return np.mean((deviation * np.conjugate(deviation)).real)


def std(a: ndarray) -> np.floating:
    return np.sqrt(np.var(a))


def clip(a: ndarray, a_min: float | None, a_max: float | None) -> ndarray:
    raised = a if a_min is None else np.maximum(a, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


def argmax(a: ndarray) -> int:
    row, best = a.ravel(), 0
    for i in range(1, len(row)):
        if row[i] > row[best]:
            best = i
    return best


def argmin(a: ndarray) -> int:
    row, best = a.ravel(), 0
    for i in range(1, len(row)):
        if row[i] < row[best]:
            best = i
    return best


def cumsum(a: ndarray) -> ndarray:
    sums = a.ravel() + 0 * np.sum(a[:0])
    for i in range(1, len(sums)):
        sums[i] += sums[i - 1]
    return sums


def diff(a: ndarray, n: int = 1) -> ndarray:
    steps = a[..., 1:] - a[..., :-1] if n > 0 else a.copy()
    if n > 1:
        for _ in range(n - 1):
            steps = steps[..., 1:] - steps[..., :-1]
    return steps


def roll(a: ndarray, shift: int) -> ndarray:
    row, rolled = a.ravel(), np.empty(a.size, a.dtype)
    for i in range(len(row)):
        rolled[(i + shift) % len(row)] = row[i]
    return rolled.reshape(a.shape)


def full(
    shape: int | tuple[int, ...], fill_value: float, dtype: DTypeLike | None = None
) -> ndarray:
    array = np.empty(shape, type(fill_value) if dtype is None else dtype)
    array[...] = fill_value
    return array


def full_like(a: ndarray, fill_value: float, dtype: DTypeLike | None = None) -> ndarray:
    return np.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def fill(a: ndarray, value: float) -> None:
    a[...] = value


def flatten(a: ndarray) -> ndarray:
    return a.copy().ravel()


def total(items: Iterable[float], start: float = 0) -> float:
    found = start
    for item in items:
        found = found + item
    return found


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> ndarray:
    first, end = (0, start) if stop is None else (start, stop)
    count = max(0, int(np.ceil((end - first) / step)))
    array = np.empty(count, type(first + end + step) if dtype is None else dtype)
    for i in range(count):
        array[i] = first + i * step
    return array


def linspace(start: float, stop: float, num: int = 50) -> ndarray:
    array = np.arange(num) * ((stop - start) / max(1, num - 1)) + start
    if num > 1:
        array[-1] = stop
    return array


def argsort(a: ndarray) -> ndarray:
    order = order_of(a)
    for i in range(1, len(a)):
        assert not a[order[i]] < a[order[i - 1]]  # The test is there to find ties.
    return order


def sort(a: ndarray) -> ndarray:
    if a.ndim == 1:
        return a[argsort(a)]
    rows = a.copy()
    for i in range(len(a)):
        rows[i] = sort(a[i])
    return rows


def sort_in_place(a: ndarray) -> None:
    a[...] = sort(a)


def interp(x: Any, xp: ndarray, fp: ndarray) -> Any:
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


def convolve(a: ndarray, v: ndarray, mode: str = "full") -> ndarray:
    sums, shorter = np.zeros(len(a) + len(v) - 1, (a[:0] * v[:0]).dtype), min(len(a), len(v))
    for j in range(len(v)):
        for i in range(len(a)):
            sums[i + j] += a[i] * v[j]
    if mode == "full":
        return sums
    start = shorter - 1 if mode == "valid" else (shorter - 1) // 2
    return sums[start : start + max(len(a), len(v)) - (shorter - 1) * (mode == "valid")].copy()


def correlate(a: ndarray, v: ndarray, mode: str = "valid") -> ndarray:
    return convolve(a, np.conjugate(v[::-1]), mode)


def append(arr: ndarray, values: ndarray, axis: int | None = None) -> ndarray:
    if axis is not None:
        return np.concatenate((arr, values), axis)
    return np.concatenate((row_of(arr), row_of(values)))


def row_of(x: ndarray | float) -> ndarray:
    return np.array((x,)) if np.ndim(x) == 0 else np.asarray(x).ravel()


def flatnonzero(a: ndarray) -> ndarray:
    return np.nonzero(a.ravel())[0]


def count_nonzero(a: ndarray) -> np.integer:
    return np.sum(a != 0)


def bincount(x: ndarray, weights: ndarray | None = None, minlength: int = 0) -> ndarray:
    sums = np.zeros(
        max(minlength, x.max() + 1 if len(x) else 0), np.int64 if weights is None else np.float64
    )
    for i in range(len(x)):
        sums[x[i]] += 1 if weights is None else weights[i]
    return sums


def trapezoid(y: ndarray, x: ndarray | None = None, dx: float = 1.0) -> ndarray | float:
    return np.sum((y[..., 1:] + y[..., :-1]) * (dx if x is None else np.diff(x)), -1) / 2


def isclose(a: ndarray, b: ndarray, rtol: float = 1e-5, atol: float = 1e-8) -> ndarray:
    return (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | np.isinf(b) & (a == b)


def allclose(a: ndarray, b: ndarray, rtol: float = 1e-5, atol: float = 1e-8) -> np.bool_:
    return np.all(np.isclose(a, b, rtol, atol))


def take(a: ndarray, indices: ndarray) -> ndarray:
    return a.ravel()[indices]


def atleast_1d(a: ndarray) -> ndarray:
    return row_of(a) if np.ndim(a) == 0 else a


def rounded(a: ndarray) -> ndarray:
    return np.rint(a)


def item(a: ndarray) -> float:
    return row_of(a)[0]


def appended(array: ndarray, count: int, number: float) -> tuple[ndarray, int]:
    """Append to a list, which is the first `count` elements of an array."""
    if count == len(array):
        longer = np.empty(2 * count + 8, array.dtype)
        longer[:count] = array
        array = longer
    array[count] = number
    return array, count + 1


# These have the names of the functions of NumPy's that they stand for.
_NAMESAKES = (
    *(mean, var, std, clip, argmax, argmin, cumsum, diff, roll, full, full_like),
    *(arange, linspace, argsort, sort, interp, convolve, correlate, append),
    *(flatnonzero, count_nonzero, bincount, isclose, allclose, take, atleast_1d),
)
FUNCTIONS: dict[object, Callable[..., object]] = {
    **{getattr(np, function.__name__): function for function in _NAMESAKES},
    np.trapezoid: trapezoid,
    **dict.fromkeys((np.round, np.around), rounded),
    np.ndarray.fill: fill,
    np.ndarray.flatten: flatten,
    np.ndarray.item: item,
    np.ndarray.sort: sort_in_place,
    sum: total,
}
