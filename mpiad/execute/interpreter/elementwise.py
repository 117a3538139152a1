"""Instructions for NumPy's elementwise functions."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from mpiad.execute.interpreter import moves, slopes
from mpiad.execute.interpreter.code import RESULT, Code, Form, Gives, NoRule, Pull, Shape, Variable
from mpiad.transform import Care

_BOOLEAN = np.dtype(bool)
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide)
_FORMS = {ufunc: Form(ufunc.__name__) for ufunc in (*slopes.OF_REAL_NUMBERS, *slopes.TESTS)}


def apply(
    code: Code, ufunc: np.ufunc, *operands: Variable, dtype: np.dtype | None = None
) -> Variable:
    """Add a ufunc, which computes in `dtype` or else in the common dtype of the operands."""
    first, last = operands[0], operands[-1]
    if dtype is None:
        dtype = np.promote_types(first.dtype, last.dtype)
    is_by_a_real = not last.is_inexact or last.dtype.char == dtype.char.lower()
    if ufunc is np.divide and dtype.kind == "c" and is_by_a_real:
        # NumPy's own quotient of complex numbers does just this then, and is many times slower.
        factor = apply(code, np.reciprocal, last, dtype=np.finfo(dtype).dtype)
        return apply(code, np.multiply, first, factor, dtype=dtype)
    if first.dtype != dtype or last.dtype != dtype:
        # NumPy converts an integer on the way.
        is_double = dtype.char in "dD" and dtype in (first.dtype, last.dtype)
        is_exact = is_double and ufunc in _ARITHMETIC
        operands = tuple(
            [x if is_exact and not x.is_inexact else moves.cast(code, x, dtype) for x in operands]
        )
    shape = moves.common_shape(first.shape, last.shape)
    if ufunc in slopes.TESTS:
        return code.emit(ufunc, operands, shape, _BOOLEAN, form=_FORMS[ufunc])
    if dtype.kind == "f" and ufunc in slopes.STEPWISE:
        return code.emit(ufunc, operands, shape, dtype)
    if ufunc is np.multiply and first is last:
        ufunc, operands = np.square, operands[:1]
    table = slopes.OF_REAL_NUMBERS if dtype.kind == "f" else slopes.OF_ALL_NUMBERS
    if dtype.kind not in "fc" or ufunc not in table:
        raise NoRule
    if ufunc is np.absolute and dtype.kind == "c":
        dtype = np.finfo(dtype).dtype
    pull = functools.partial(_pull, table[ufunc], ufunc in slopes.SINGULAR, operands, shape)
    return code.emit(ufunc, operands, shape, dtype, pull, form=_FORMS[ufunc])


def integer_power(code: Code, x: Variable, exponent: int) -> Variable:
    if not x.is_inexact:
        raise NoRule
    if exponent == 0:
        return code.emit(np.ones_like, (x,), x.shape, x.dtype)
    if exponent in (1, 2):
        return x if exponent == 1 else apply(code, np.square, x)

    def rising(bar: ndarray, a: ndarray) -> ndarray:
        return bar * (exponent * _multiplied(a, exponent - 1))

    def falling(bar: ndarray, a: ndarray, y: ndarray) -> ndarray:
        return bar / a * (exponent * y)

    def power(a: ndarray) -> ndarray:
        return _multiplied(a, exponent) if exponent > 0 else 1 / _multiplied(a, -exponent)

    slope = rising if exponent > 0 else falling
    pull = functools.partial(_pull, (slope,), exponent < 0, (x,), x.shape)
    return code.emit(power, (x,), x.shape, x.dtype, pull, form=Form("integer_power", exponent))


def past_a_knot(code: Code, x: Variable, start: Variable, end: Variable) -> Variable:
    """Add `x - start`, with a kink where `x` lies on either end of its interval."""

    def watchfully(bar: ndarray, x: ndarray, start: ndarray, end: ndarray) -> ndarray:
        return slopes.alarmed(np.array(bar), bar, (x == start) | (x == end))

    def pull(number: int, care: Care) -> Pull | None:
        if number:
            return None
        if care is Care.WATCHFUL:
            return Pull(watchfully, (x.slot, start.slot, end.slot))
        return Pull(np.array)

    operands = apply(code, np.subtract, x, start), x, start, end
    return code.emit(lambda offset, *_: np.array(offset), operands, x.shape, x.dtype, pull)


def _multiplied(a: ndarray, times: int) -> ndarray:
    """An integer power by squaring. NumPy's own power takes ten times as long."""
    if times == 1:
        return a
    half = np.square(_multiplied(a, times // 2))
    return half * a if times % 2 else half


def _pull(
    table: Sequence[slopes.Slope],
    is_singular: bool,
    operands: Sequence[Variable],
    shape: Shape,
    number: int,
    care: Care,
) -> Pull:
    """The pull for one operand. The names of its slope's parameters say what it reads."""
    slope, own = table[number], operands[number].shape
    names = slope.__code__.co_varnames[1 : slope.__code__.co_argcount]
    reads = [
        RESULT if name == "y" else operands[name == "b"].slot for name in names if name != "care"
    ]
    gives = Gives.SAME if slope is moves.same else Gives.NEW
    if "care" in names:
        slope = functools.partial(slope, care=care)
    if names and (care.guards_all or (is_singular and care is not Care.WATCHFUL)):
        slope = functools.partial(_guarded, slope)
    if own != shape:
        return Pull(functools.partial(_summed, slope, own), reads, gives)
    return Pull(slope, reads, gives, slopes.IN_PLACE.get(slope))


def _guarded(slope: slopes.Slope, bar: ndarray, *values: ndarray) -> ndarray:
    """Apply a slope so that a zero cotangent wins over an infinite factor."""
    part = slope(bar, *values)
    is_nan = np.isnan(part)
    return np.where(is_nan & (bar == 0), 0, part) if is_nan.any() else part


def _summed(slope: slopes.Slope, shape: Shape, bar: ndarray, *values: ndarray) -> ndarray:
    return moves.summed_to(shape, slope(bar, *values))
