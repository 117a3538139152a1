"""NumPy's functions in terms of the interpreter's instructions.

Each takes the code and then the function's own parameters. A call with one that is missing here is
compiled instead.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mpiad.execute.interpreter import (
    Code,
    NoRule,
    Variable,
    fourier,
    moves,
    parts,
    products,
    reductions,
)
from mpiad.execute.interpreter.elementwise import apply, past_a_knot
from mpiad.execute.interpreter.reductions import Axis, total

_Arrays = Variable | Sequence[Variable]  # A sequence of arrays, or a long one as its stack.
_Axes = int | Sequence[int]

_INDEX = np.dtype(np.int64)


def _items(arrays: _Arrays) -> Sequence[Variable]:
    """The arrays of a sequence. There is no rule for a long one, which was stacked already."""
    if isinstance(arrays, Variable):
        raise NoRule
    return arrays


def _with_axes(code: Code, x: Variable, ndim: int) -> Variable:
    return moves.reshape(code, x, (1,) * (ndim - x.ndim) + x.shape)


def concatenate(code: Code, arrays: _Arrays, axis: int | None = 0) -> Variable:
    if isinstance(arrays, Variable) and axis == 0:
        return moves.reshape(code, arrays, (math.prod(arrays.shape[:2]), *arrays.shape[2:]))
    if axis is None:
        return moves.concatenate(code, [moves.ravel(code, x) for x in _items(arrays)], 0)
    return moves.concatenate(code, _items(arrays), axis)


def _stack(code: Code, arrays: _Arrays, axis: int = 0) -> Variable:
    if not isinstance(arrays, Variable):
        return moves.stack(code, arrays, axis)
    order = list(range(1, arrays.ndim))
    order.insert(axis % arrays.ndim, 0)
    return moves.transpose(code, arrays, order)


def _hstack(code: Code, tup: _Arrays) -> Variable:
    arrays = [_with_axes(code, x, 1) for x in _items(tup)]
    return moves.concatenate(code, arrays, min(arrays[0].ndim - 1, 1))


def _vstack(code: Code, tup: _Arrays) -> Variable:
    return moves.concatenate(code, [_with_axes(code, x, 2) for x in _items(tup)], 0)


def _column_stack(code: Code, tup: _Arrays) -> Variable:
    columns = [x if x.ndim > 1 else moves.reshape(code, x, (x.size, 1)) for x in _items(tup)]
    return moves.concatenate(code, columns, 1)


def _diff(code: Code, a: Variable, n: int = 1, axis: int = -1) -> Variable:
    axis %= a.ndim
    if n >= a.shape[axis]:
        raise NoRule
    for _ in range(n):
        length = a.shape[axis]
        later = moves.sliced(code, a, axis, 1, length)
        earlier = moves.sliced(code, a, axis, 0, length - 1)
        a = apply(code, np.subtract, later, earlier)
    return a


def _gradient(
    code: Code, f: Variable, *spacings: Variable, axis: Axis = None, edge_order: int = 1
) -> list[Variable]:
    if edge_order != 1 or not f.is_inexact or any(h.shape for h in spacings):
        raise NoRule
    axes = range(f.ndim) if axis is None else [n % f.ndim for n in np.atleast_1d(axis).tolist()]

    def slopes(along: int, h: Variable) -> Variable:
        def between(start: int, stop: int, apart: int, distance: Variable) -> Variable:
            later = moves.sliced(code, f, along, start + apart, stop + apart)
            earlier = moves.sliced(code, f, along, start, stop)
            return apply(code, np.divide, apply(code, np.subtract, later, earlier), distance)

        last = f.shape[along] - 2
        inner = between(0, last, 2, apply(code, np.add, h, h))
        sections = [between(0, 1, 1, h), inner, between(last, last + 1, 1, h)]
        return moves.concatenate(code, sections, along)

    return list(map(slopes, axes, itertools.cycle(spacings or [code.constant(1, f.dtype)])))


def _trapezoid(
    code: Code, y: Variable, x: Variable | None = None, dx: Variable | None = None, axis: int = -1
) -> Variable:
    axis %= y.ndim
    length = y.shape[axis]
    widths = _diff(code, x, 1, axis if x.ndim > 1 else 0) if x else dx or code.constant(1, y.dtype)
    if length < 2 or widths.ndim not in (0, y.ndim):
        raise NoRule
    ends = moves.sliced(code, y, axis, 0, length - 1), moves.sliced(code, y, axis, 1, length)
    doubled = apply(code, np.multiply, widths, apply(code, np.add, *ends))
    return _divided(code, total(code, doubled, axis), 2)


def _cross(code: Code, a: Variable, b: Variable) -> Variable:
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise NoRule

    def turned(x: Variable, steps: int) -> Variable:
        return moves.roll(code, x, -steps, -1)

    plus = apply(code, np.multiply, turned(a, 1), turned(b, 2))
    return apply(code, np.subtract, plus, apply(code, np.multiply, turned(a, 2), turned(b, 1)))


def _interp(
    code: Code,
    x: Variable,
    xp: Variable,
    fp: Variable,
    left: Variable | None = None,
    right: Variable | None = None,
) -> Variable:
    if xp.size < 2 or {x.dtype.char, xp.dtype.char} != {"d"} or not fp.is_inexact:
        raise NoRule

    def interval(x: np.ndarray, xp: np.ndarray) -> ArrayLike:
        return np.clip(np.searchsorted(xp, x, "right"), 1, len(xp) - 1)

    def entry(array: Variable, at: int) -> Variable:
        return moves.reshape(code, moves.sliced(code, array, 0, at, at + 1), ())

    upper = code.emit(interval, (x, xp), x.shape, _INDEX)
    lower = code.emit(lambda upper: upper - 1, (upper,), x.shape, _INDEX)
    start, end, first, last = (
        parts.gather(code, array, at) for array in (xp, fp) for at in (lower, upper)
    )
    width = apply(code, np.subtract, end, start)
    is_empty = apply(code, np.equal, width, code.constant(0, float))
    width = moves.where(code, is_empty, code.constant(np.inf, float), width)
    share = apply(code, np.divide, past_a_knot(code, x, start, end), width)
    rise = apply(code, np.multiply, share, apply(code, np.subtract, last, first))
    y = apply(code, np.add, first, rise)
    for test, at, fill in ((np.less, 0, left), (np.greater, xp.size - 1, right)):
        y = moves.where(code, apply(code, test, x, entry(xp, at)), fill or entry(fp, at), y)
    return y


def _argsort(code: Code, a: Variable, axis: int | None = -1) -> Variable:
    shape = (a.size,) if axis is None else a.shape
    return code.emit(partial(np.argsort, axis=axis, kind="stable"), (a,), shape, _INDEX)


def _searchsorted(
    code: Code, a: Variable, v: Variable, side: Literal["left", "right"] = "left"
) -> Variable:
    return code.emit(partial(np.searchsorted, side=side), (a, v), v.shape, _INDEX)


def _digitize(code: Code, x: Variable, bins: Variable, right: bool = False) -> Variable:
    def places(x: np.ndarray, bins: np.ndarray) -> ArrayLike:
        # NumPy's own would raise if, at other arguments, the bins were in no order.
        side: Literal["left", "right"] = "left" if right else "right"
        if not bins.size or bins[-1] >= bins[0]:
            return np.searchsorted(bins, x, side)
        return bins.size - np.searchsorted(bins[::-1], x, side)

    return code.emit(places, (x, bins), x.shape, _INDEX)


def _histogram(
    code: Code,
    a: Variable,
    bins: int | Variable = 10,
    range: Variable | None = None,
    density: bool | None = None,
    weights: Variable | None = None,
) -> list[Variable]:
    """A histogram whose edges are given, or follow from a given range."""
    if isinstance(bins, Variable) and bins.ndim == 1:
        edges = bins
    elif isinstance(bins, int) and range and range.is_inexact:
        edges = _equal_bins(code, range, bins)
    else:
        raise NoRule
    if density:
        raise NoRule

    def places(a: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """The bins count from 1. The last includes its upper edge."""
        return np.searchsorted(edges, a, "right") - (a == edges[-1])

    positions = code.emit(places, (moves.ravel(code, a), edges), (a.size,), _INDEX)
    terms = weights or moves.broadcast(code, code.constant(1, float), (a.size,))
    totals = parts.accumulate(code, moves.ravel(code, terms), positions, edges.size + 1)
    return [moves.sliced(code, totals, 0, 1, edges.size), edges]


def _equal_bins(code: Code, ends: Variable, count: int) -> Variable:
    shares = np.linspace([1, 0], [0, 1], count + 1)

    def edges(ends: np.ndarray) -> np.ndarray:
        margin = 0.5 * (ends[0] == ends[1])
        return np.linspace(ends[0] - margin, ends[1] + margin, count + 1, dtype=ends.dtype)

    return code.linear(edges, ends, (count + 1,), lambda bar: bar @ shares)


def _pad(
    code: Code,
    array: Variable,
    pad_width: ArrayLike,
    mode: str = "constant",
    constant_values: Variable | None = None,
) -> Variable:
    if constant_values is None:
        fill = code.constant(0, array.dtype)
    else:
        fill = moves.cast(code, constant_values, array.dtype)
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if mode not in ("constant", "edge", "wrap") or fill.shape:
        raise NoRule
    if mode == "wrap" and (array.shape < widths.T).any():
        raise NoRule
    for axis, (before, after) in enumerate(widths.tolist()):
        shape = array.shape
        length = shape[axis]
        sliced = partial(moves.sliced, code, array, axis)
        if mode == "edge":
            sources = sliced(0, 1), sliced(length - 1, length)
        elif mode == "wrap":
            sources = sliced(length - before, length), sliced(0, after)
        else:
            sources = fill, fill
        first, last = (
            moves.broadcast(code, source, (*shape[:axis], width, *shape[axis + 1 :]))
            for source, width in zip(sources, (before, after))
        )
        array = moves.concatenate(code, [first, array, last], axis)
    return array


def _round(code: Code, a: Variable, decimals: int = 0) -> Variable:
    if decimals:
        raise NoRule
    return apply(code, np.rint, a)


def _divided(code: Code, x: Variable, count: float) -> Variable:
    if x.dtype.char == "e":  # NumPy adds those in a higher precision.
        raise NoRule
    return apply(code, np.divide, x, code.constant(count, x.dtype))


def _mean(code: Code, a: Variable, axis: Axis = None, *, keepdims: bool = False) -> Variable:
    summed = total(code, a, axis, keepdims=keepdims)
    return _divided(code, summed, a.size // max(summed.size, 1))


def _squares(code: Code, x: Variable, axis: Axis, keepdims: bool) -> Variable:
    if x.dtype.char not in "fd":
        raise NoRule
    return total(code, apply(code, np.square, x), axis, keepdims=keepdims)


def _var(
    code: Code, a: Variable, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False
) -> Variable:
    deviations = apply(code, np.subtract, a, _mean(code, a, axis, keepdims=True))
    summed = _squares(code, deviations, axis, keepdims)
    return _divided(code, summed, max(a.size // max(summed.size, 1) - ddof, 0))


def _norm(
    code: Code,
    x: Variable,
    ord: float | str | None = None,
    axis: Axis = None,
    keepdims: bool = False,
) -> Variable:
    is_of_vectors = isinstance(axis, int) or x.ndim == 1
    if ord not in (None, 2 if is_of_vectors else "fro"):
        raise NoRule
    return apply(code, np.sqrt, _squares(code, x, axis, keepdims))


def _cumsum(code: Code, a: Variable, axis: int | None = None) -> Variable:
    return reductions.running_total(code, moves.ravel(code, a) if axis is None else a, axis or 0)


def _clip(
    code: Code, a: Variable, min: Variable | None = None, max: Variable | None = None
) -> Variable:
    a = a if min is None else apply(code, np.maximum, min, a)
    return a if max is None else apply(code, np.minimum, max, a)


def _tensordot(code: Code, a: Variable, b: Variable, axes: int | Sequence[_Axes] = 2) -> Variable:
    given = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    first, second = (
        [axis % x.ndim for axis in np.atleast_1d(some).tolist()] for x, some in zip((a, b), given)
    )
    rows = [axis for axis in range(a.ndim) if axis not in first]
    columns = [axis for axis in range(b.ndim) if axis not in second]

    def matrix(x: Variable, down: list[int], across: list[int]) -> Variable:
        shape = tuple([math.prod(x.shape[axis] for axis in some) for some in (down, across)])
        return moves.reshape(code, moves.transpose(code, x, down + across), shape)

    product = products.matmul(code, matrix(a, rows, first), matrix(b, second, columns))
    shape = *(a.shape[axis] for axis in rows), *(b.shape[axis] for axis in columns)
    return moves.reshape(code, product, shape)


def _dot(code: Code, a: Variable, b: Variable) -> Variable:
    if not a.shape or not b.shape:
        return apply(code, np.multiply, a, b)
    return products.matmul(code, a, b) if b.ndim <= 2 else _tensordot(code, a, b, (-1, -2))


def _inner(code: Code, a: Variable, b: Variable) -> Variable:
    return _tensordot(code, a, b, (-1, -1)) if a.shape and b.ndim > 1 else _dot(code, a, b)


def _vdot(code: Code, a: Variable, b: Variable) -> Variable:
    a = apply(code, np.conjugate, a) if a.dtype.kind == "c" else a
    return products.dot(code, a, moves.reshape(code, b, a.shape))


def _outer(code: Code, a: Variable, b: Variable) -> Variable:
    """An outer product as one of matrices, whose cotangents need no array of the result's size."""
    column = moves.reshape(code, a, (a.size, 1))
    return products.matmul(code, column, moves.reshape(code, b, (1, b.size)))


def outer_of(ufunc: np.ufunc, code: Code, a: Variable, b: Variable) -> Variable:
    return apply(code, ufunc, moves.reshape(code, a, a.shape + (1,) * b.ndim), b)


def _trace(code: Code, a: Variable) -> Variable:
    if a.ndim != 2:
        raise NoRule
    diagonal = code.constant(np.arange(min(a.shape)) * (a.shape[1] + 1), np.int64)
    return total(code, parts.gather(code, a, diagonal))


def _over_axes(
    function: fourier.Transform,
    default: Sequence[int] | None,
    code: Code,
    a: Variable,
    s: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
    norm: fourier.Norm = None,
) -> Variable:
    if s is not None:
        raise NoRule
    for axis in reversed(axes if axes is not None else default or range(a.ndim)):
        a = fourier.transform(function, code, a, None, axis, norm)
    return a


# By their names in `numpy_table`.
FUNCTIONS: dict[str, Callable[..., Variable | list[Variable]]] = {
    "append": lambda code, arr, values, axis=None: concatenate(code, (arr, values), axis),
    "argsort": _argsort,
    "bincount": lambda code, x, weights, *, shapes: parts.accumulate(
        code, weights, x, shapes[0][0]
    ),
    "clip": _clip,
    "column_stack": _column_stack,
    "concatenate": concatenate,
    "cross": _cross,
    "cumsum": _cumsum,
    "diff": _diff,
    "digitize": _digitize,
    "dot": _dot,
    "einsum": products.einsum,
    "fft.fft": partial(fourier.transform, np.fft.fft),
    "fft.fft2": partial(_over_axes, np.fft.fft, (-2, -1)),
    "fft.fftn": partial(_over_axes, np.fft.fft, None),
    "fft.ifft": partial(fourier.transform, np.fft.ifft),
    "fft.ifft2": partial(_over_axes, np.fft.ifft, (-2, -1)),
    "fft.ifftn": partial(_over_axes, np.fft.ifft, None),
    "fft.irfft": fourier.to_real,
    "fft.rfft": fourier.from_real,
    "gradient": _gradient,
    "histogram": _histogram,
    "hstack": _hstack,
    "imag": moves.imag,
    "inner": _inner,
    "interp": _interp,
    "linalg.norm": _norm,
    "mean": _mean,
    "outer": _outer,
    "pad": _pad,
    "real": moves.real,
    "roll": moves.roll,
    "round": _round,
    "searchsorted": _searchsorted,
    "stack": _stack,
    "std": lambda code, *args, **kwargs: apply(code, np.sqrt, _var(code, *args, **kwargs)),
    "sum": total,
    "tensordot": _tensordot,
    "trace": _trace,
    "trapezoid": _trapezoid,
    "tril": partial(moves.triangle, np.tril),
    "triu": partial(moves.triangle, np.triu),
    "var": _var,
    "vdot": _vdot,
    "vstack": _vstack,
    "where": moves.where,
    **dict.fromkeys(("max", "amax"), partial(reductions.extreme, np.maximum)),
    **dict.fromkeys(("min", "amin"), partial(reductions.extreme, np.minimum)),
}
