"""Instructions for sums and extremes along axes."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from mpiad.execute.interpreter import slopes
from mpiad.execute.interpreter.code import RESULT, SUMS, Code, Form, NoRule, Pull, Shape, Variable
from mpiad.transform import Care

Axis = int | Sequence[int] | None

_WORTH_A_VIEW = 4096  # Elements.


def _layout(x: Variable, axis: Axis, keepdims: bool) -> tuple[Shape, Shape, Shape]:
    """The axes, the result's shape, and that shape with the axes kept."""
    if not x.is_inexact or (axis is not None and not x.shape):
        raise NoRule
    if isinstance(axis, int):
        axis = [axis]
    axes = tuple([n % x.ndim for n in (range(x.ndim) if axis is None else axis)])
    kept = tuple([1 if n in axes else length for n, length in enumerate(x.shape)])
    dropped = tuple([length for n, length in enumerate(x.shape) if n not in axes])
    return axes, kept if keepdims else dropped, kept


def total(code: Code, x: Variable, axis: Axis = None, *, keepdims: bool = False) -> Variable:
    axes, shape, kept = _layout(x, axis, keepdims)

    def summed(x: ndarray) -> ndarray:
        return np.add.reduce(x, axes, keepdims=True) if keepdims else np.add.reduce(x, axes)

    def spread(bar: ndarray) -> ndarray:
        # A view saves a pass over memory, and takes longer to make than a small array.
        if x.size > _WORTH_A_VIEW:
            return np.broadcast_to(bar.reshape(kept), x.shape)
        return np.full(x.shape, bar.reshape(kept))

    return code.linear(summed, x, shape, spread, work=x.size, form=Form("sum", kept))


def extreme(
    ufunc: np.ufunc, code: Code, x: Variable, axis: Axis = None, *, keepdims: bool = False
) -> Variable:
    """A reduction with `np.maximum` or `np.minimum`. Tied elements share the cotangent."""
    axes, shape, kept = _layout(x, axis, keepdims)
    if x.dtype.kind == "c":
        raise NoRule

    def pull(number: int, care: Care) -> Pull:
        def spread(bar: ndarray, x: ndarray, y: ndarray) -> ndarray:
            is_extreme = x == y.reshape(kept)
            bar = bar.reshape(kept)
            count = np.add.reduce(is_extreme, axes, keepdims=True)
            share = bar / count
            if care is Care.WATCHFUL:
                return is_extreme * slopes.alarmed(share, bar, count > 1)
            return np.where(is_extreme, share, 0)

        return Pull(spread, (x.slot, RESULT))

    def reduced(x: ndarray) -> ndarray:
        return ufunc.reduce(x, axes, keepdims=bool(keepdims))

    return code.emit(reduced, (x,), shape, x.dtype, pull, work=x.size)


def running_total(code: Code, x: Variable, axis: int) -> Variable:
    if not x.is_inexact or not x.shape:
        raise NoRule

    def back(bar: ndarray) -> ndarray:
        return np.flip(np.flip(bar, axis).cumsum(axis), axis)

    return code.linear(lambda x: x.cumsum(axis), x, x.shape, back, form=SUMS)
