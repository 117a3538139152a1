"""Instructions that convert, rearrange and join whole arrays."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.execute.cotangents import Cotangent, owned, wide
from mpiad.execute.interpreter.code import (
    Code,
    Form,
    Gives,
    Memory,
    NoRule,
    Pull,
    Shape,
    Variable,
)
from mpiad.transform import Care

_BROADCAST, _CAST, _RESHAPE, _WHERE = map(Form, ("broadcast", "cast", "reshape", "where"))
_REAL, _IMAG, _TO_COMPLEX = map(Form, ("real", "imag", "to_complex"))
_TO_MASK, _TO_PAIRS, _FROM_PAIRS = map(Form, ("to_mask", "to_pairs", "from_pairs"))


def same(x: ndarray) -> ndarray:
    return x


def common_shape(a: Shape, b: Shape) -> Shape:
    """The shape that both broadcast to. NumPy's own function would fix a `Length`."""
    if a == b or not a or not b:
        return a or b
    pairs = itertools.zip_longest(a[::-1], b[::-1], fillvalue=1)
    return tuple([n if m == 1 else m for m, n in pairs])[::-1]


def summed_to(shape: Shape, bar: ndarray) -> ndarray:
    """Sum a cotangent down to this shape, which is the transpose of broadcasting."""
    added = bar.ndim - len(shape)
    axes = (*range(added), *[added + axis for axis, length in enumerate(shape) if length == 1])
    return np.add.reduce(bar, axes).reshape(shape)


def stopped(code: Code, x: Variable) -> Variable:
    return code.emit(same, (x,), x.shape, x.dtype, None, Memory.VIEW)


def real(code: Code, z: Variable) -> Variable:
    if z.dtype.kind != "c":
        return z
    dtype = np.finfo(z.dtype).dtype
    return code.linear(
        np.real, z, z.shape, lambda bar: bar.astype(complex), Memory.VIEW, dtype, form=_REAL
    )


def imag(code: Code, z: Variable) -> Variable:
    if z.dtype.kind != "c":
        return code.emit(np.zeros_like, (z,), z.shape, z.dtype)
    dtype = np.finfo(z.dtype).dtype
    return code.linear(np.imag, z, z.shape, lambda bar: bar * -1j, Memory.VIEW, dtype, form=_IMAG)


def part_of(code: Code, z: Variable, is_imaginary: bool) -> Variable:
    """A copy of the real or the imaginary part. If that is kept, the other is not."""
    take = np.imag if is_imaginary else np.real

    def back(bar: ndarray) -> ndarray:
        return bar * -1j if is_imaginary else bar.astype(complex)

    dtype = np.finfo(z.dtype).dtype
    form = _IMAG if is_imaginary else _REAL
    return code.linear(lambda z: take(z).copy(), z, z.shape, back, dtype=dtype, form=form)


def to_pairs(code: Code, z: Variable) -> Variable:
    """The real and the imaginary parts, along a new last axis."""
    dtype = np.finfo(z.dtype).dtype
    code.pairs[len(code.variables)] = z
    return code.linear(
        _pairs,
        z,
        (*z.shape, 2),
        lambda bar: _conjugated(_joined(bar)),
        Memory.VIEW,
        dtype,
        form=_TO_PAIRS,
    )


def from_pairs(code: Code, pairs: Variable) -> Variable:
    dtype = np.promote_types(pairs.dtype, np.complex64)
    return code.linear(
        _joined,
        pairs,
        pairs.shape[:-1],
        lambda bar: _pairs(_conjugated(bar)),
        Memory.VIEW,
        dtype,
        form=_FROM_PAIRS,
    )


def _pairs(z: ndarray) -> ndarray:
    return np.asarray(z, order="C")[..., None].view(z.real.dtype)


def _joined(pairs: ndarray) -> ndarray:
    return np.asarray(pairs, order="C").view(np.promote_types(pairs.dtype, np.complex64))[..., 0]


def _conjugated(bar: ndarray) -> ndarray:
    bar = np.asarray(bar, complex)
    return np.conjugate(bar, out=bar if bar.flags.writeable else None)


def cast(code: Code, x: Variable, dtype: np.dtype) -> Variable:
    """Convert `x`. A complex number that is stored as a real one drops its imaginary part."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        return cast(code, real(code, x), dtype)
    back = np.real if dtype.kind == "c" and x.dtype.kind != "c" else same
    form = {"f": _CAST, "c": _TO_COMPLEX, "b": _TO_MASK}.get(dtype.kind)
    return code.linear(lambda x: x.astype(dtype), x, x.shape, back, dtype=dtype, form=form)


def promoted(code: Code, operands: Sequence[Variable]) -> list[Variable]:
    dtype = np.result_type(*{x.dtype for x in operands})
    return [cast(code, x, dtype) for x in operands]


def reshape(code: Code, x: Variable, shape: Shape) -> Variable:
    if x.shape == shape:
        return x

    def back(bar: ndarray) -> ndarray:
        return bar.reshape(x.shape)

    return code.linear(lambda x: x.reshape(shape), x, shape, back, Memory.VIEW, form=_RESHAPE)


def ravel(code: Code, x: Variable) -> Variable:
    return reshape(code, x, (x.size,))


def broadcast(code: Code, x: Variable, shape: Shape) -> Variable:
    if x.size == math.prod(shape):
        return reshape(code, x, shape)
    back = functools.partial(summed_to, x.shape)
    return code.linear(
        lambda x: np.broadcast_to(x, shape), x, shape, back, Memory.VIEW, form=_BROADCAST
    )


def transpose(code: Code, x: Variable, order: Sequence[int]) -> Variable:
    if list(order) == sorted(order):
        return x
    shape = tuple([x.shape[axis] for axis in order])
    inverse = [order.index(axis) for axis in range(x.ndim)]

    def back(bar: ndarray) -> ndarray:
        return bar.transpose(inverse)

    form = Form("transpose", order)
    return code.linear(lambda x: x.transpose(order), x, shape, back, Memory.VIEW, form=form)


def flip(code: Code, x: Variable, axes: Shape) -> Variable:
    flipped = functools.partial(np.flip, axis=axes)
    form = Form("flip", axes)
    return code.linear(flipped, x, x.shape, flipped, Memory.VIEW, form=form) if axes else x


def roll(
    code: Code, x: Variable, shift: Variable | ArrayLike, axis: int | Shape | None = None
) -> Variable:
    steps = shift if isinstance(shift, Variable) else code.constant(shift, np.int64)

    def back(bar: ndarray, steps: Any) -> ndarray:
        return np.roll(bar, -steps.astype(int), axis)

    def pull(number: int, care: Care) -> Pull | None:
        return None if number else Pull(back, (steps.slot,))

    form = None if steps.is_inexact else Form("roll", axis)
    return code.emit(
        lambda x, steps: np.roll(x, steps, axis), (x, steps), x.shape, x.dtype, pull, form=form
    )


def triangle(
    function: Callable[[ndarray, int], ndarray], code: Code, x: Variable, k: int = 0
) -> Variable:
    """A triangle of a matrix, where `function` is `np.triu` or `np.tril`."""
    if x.ndim < 2:
        raise NoRule
    return code.linear(lambda x: function(x, k), x, x.shape, lambda bar: function(bar, k))


def sliced(code: Code, x: Variable, axis: int, start: int, stop: int) -> Variable:
    index = (*[slice(None)] * axis, slice(start, stop))

    def added(bar: ndarray, total: Cotangent) -> ndarray:
        total = owned(total, x.shape, x.dtype)
        part = total[index]
        part += bar
        return total

    shape = (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    pull = Pull(added, (), Gives.TOTAL)
    form = Form("slice", (axis, start))
    return code.emit(
        lambda x: x[index], (x,), shape, x.dtype, lambda *_: pull, Memory.VIEW, form=form
    )


def concatenate(code: Code, parts: Sequence[Variable], axis: int) -> Variable:
    parts = promoted(code, parts)
    first = parts[0]
    ends = [0, *itertools.accumulate([part.shape[axis] for part in parts])]
    axis %= first.ndim

    def pull(number: int, care: Care) -> Pull:
        index = (*[slice(None)] * axis, slice(ends[number], ends[number + 1]))
        return Pull(lambda bar: bar[index], (), Gives.SAME)

    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    form = Form("concatenate", axis)
    return code.emit(
        lambda *parts: np.concatenate(parts, axis), parts, shape, first.dtype, pull, form=form
    )


def stack(code: Code, items: Sequence[Variable], axis: int) -> Variable:
    items = promoted(code, items)
    first = items[0]
    axis %= first.ndim + 1

    def pull(number: int, care: Care) -> Pull:
        index = (*[slice(None)] * axis, number)
        return Pull(lambda bar: bar[index], (), Gives.SAME)

    def stacked(*items: ndarray) -> ndarray:
        return np.stack(items, axis) if axis else np.array(items)

    shape = (*first.shape[:axis], len(items), *first.shape[axis:])
    return code.emit(stacked, items, shape, first.dtype, pull, form=Form("stack", axis))


def where(code: Code, condition: Variable, a: Variable, b: Variable) -> Variable:
    condition = cast(code, condition, np.dtype(bool))
    a, b = promoted(code, (a, b))
    shape = common_shape(condition.shape, common_shape(a.shape, b.shape))
    zero = wide(a.dtype).type(0)

    def pull(number: int, care: Care) -> Pull:
        own = (a, b)[number - 1].shape

        def chosen(bar: ndarray, condition: ndarray) -> ndarray:
            part = np.where(condition, bar, zero) if number == 1 else np.where(condition, zero, bar)
            return part if own == shape else summed_to(own, part)

        return Pull(chosen, (condition.slot,))

    form = _WHERE if a.dtype.kind in "fcb" else None
    return code.emit(np.where, (condition, a, b), shape, a.dtype, pull, form=form)
