"""Instructions for sums and extremes along axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpiad.execute.interpreter import slopes
from mpiad.execute.interpreter.code import RESULT, Code, Form, NoRule, Pull, Shape, Variable
from mpiad.transform import Care

Axis = int | Sequence[int] | None


def _layout(x: Variable, axis: Axis, keepdims: bool) -> tuple[Shape, Shape, Shape]:
    """The axes, the result's shape, and that shape with the axes kept."""
    if not x.is_inexact or (axis is not None and not x.shape):
        raise NoRule
    given = range(x.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = tuple([axis % x.ndim for axis in given])
    kept = tuple([1 if axis in axes else length for axis, length in enumerate(x.shape)])
    return (
        axes,
        kept if keepdims else tuple([n for axis, n in enumerate(x.shape) if axis not in axes]),
        kept,
    )


def total(code: Code, x: Variable, axis: Axis = None, *, keepdims: bool = False) -> Variable:
    axes, shape, kept = _layout(x, axis, keepdims)

    def summed(x: Any) -> Any:
        return np.add.reduce(x, axes, keepdims=True) if keepdims else np.add.reduce(x, axes)

    def spread(bar: Any) -> Any:
        # A view saves a pass over memory, and takes longer to make than a small array.
        return (
            np.broadcast_to(bar.reshape(kept), x.shape)
            if x.size > 4096
            else np.full(x.shape, bar.reshape(kept))
        )

    return code.linear(summed, x, shape, spread, work=x.size, form=Form("sum", kept))


def extreme(
    ufunc: Any, code: Code, x: Variable, axis: Axis = None, *, keepdims: bool = False
) -> Variable:
    """`ufunc` is `np.maximum` or `np.minimum`."""
    axes, shape, kept = _layout(x, axis, keepdims)
    if x.dtype.kind == "c":
        raise NoRule

    def pull(number: int, care: Care) -> Pull:
        def spread(bar: Any, x: Any, y: Any) -> Any:
            is_extreme, bar = x == y.reshape(kept), bar.reshape(kept)
            count = np.add.reduce(is_extreme, axes, keepdims=True)
            share = bar / count
            if care is Care.WATCHFUL:
                return is_extreme * slopes.alarmed(share, bar, count > 1)
            return np.where(is_extreme, share, 0)

        return Pull(spread, (x.slot, RESULT))

    return code.emit(
        lambda x: ufunc.reduce(x, axes, keepdims=bool(keepdims)),
        (x,),
        shape,
        x.dtype,
        pull,
        work=x.size,
    )


def running_total(code: Code, x: Variable, axis: int) -> Variable:
    if not x.is_inexact or not x.shape:
        raise NoRule
    return code.linear(
        lambda x: x.cumsum(axis),
        x,
        x.shape,
        lambda bar: np.flip(np.flip(bar, axis).cumsum(axis), axis),
    )
