"""The derivatives of NumPy's elementwise functions.

They follow `transform/formulas.py` and `transform/special/kinks.py`.

A slope multiplies `bar`. The names of its other parameters say what must be kept for it: `a` and
`b` are the operands, and `y` is the result. It may also ask for the `care`, last.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from mpiad.execute.interpreter.moves import same
from mpiad.transform import Care

Slope = Callable[..., ndarray]

_FLATTEST_TANH = 0.999  # Its square.


def alarmed(part: ndarray, bar: ndarray, is_tied: ndarray) -> ndarray:
    """The share `part`, with NaN where a derivative passes through a kink."""
    return np.where(is_tied & (bar != 0), np.nan, part) if is_tied.any() else part


def _square(bar: ndarray, a: ndarray, care: Care) -> ndarray:
    """The slope of a square. Where it is zero, it wins over an undecided cotangent."""
    part = bar * a
    part += part
    if care is Care.WATCHFUL and (is_undecided := np.isnan(bar)).any():
        return np.where(is_undecided & (a == 0), 0, part)
    return part


def _of_divisor(bar: ndarray, b: ndarray, y: ndarray, care: Care) -> ndarray:
    """The slope of a quotient in its divisor.

    A dividend of zero wins over an undecided cotangent, which still reaches that dividend if it can
    move.
    """
    part = -(bar * y) / b
    if care is Care.WATCHFUL and (is_undecided := np.isnan(bar)).any():
        return np.where(is_undecided & (y == 0), 0, part)
    return part


def _absolute(bar: ndarray, a: ndarray, care: Care) -> ndarray:
    if a.dtype.kind == "c":
        part = bar * (a.conjugate() / np.where(a == 0, 1, abs(a)))
    else:
        part = np.where(a >= 0, bar, -bar)
    return alarmed(part, bar, a == 0) if care is Care.WATCHFUL else part


def _sign(bar: ndarray, a: ndarray, care: Care) -> ndarray:
    return bar * np.where(a == 0, np.nan, 0) if care is Care.WATCHFUL else np.zeros_like(bar)


def _if_larger(bar: ndarray, own: ndarray, other: ndarray, care: Care) -> ndarray:
    wins = own > other
    part = np.where(wins, bar, 0)
    is_level = ~(wins | (own < other))
    if not is_level.any():
        return part
    part = np.where(is_level, bar / 2, part)
    return alarmed(part, bar, own == other) if care is Care.WATCHFUL else part


def _pinned(part: ndarray, care: Care, is_stuck: Callable[[], ndarray]) -> ndarray:
    """A root that is still zero at moved arguments has no slope."""
    return np.where(is_stuck(), 0, part) if care is Care.PINNED else part


def _power_in_base(bar: ndarray, a: ndarray, b: ndarray, care: Care) -> ndarray:
    if b.ndim == 0 and b > 0:
        part = bar * (b * a ** (b - 1))
    elif b.ndim == 0 and b < 0:
        part = bar / a * (b * a**b)
    else:
        falls = b < 0
        base = np.where((a == 0) & (b == 0), 1, a)
        part = bar / np.where(falls, a, 1) * (b * base ** np.where(falls, b, b - 1))
    return _pinned(part, care, lambda: (a == 0) & (b < 2) & (b != 1))


def _power_in_exponent(bar: ndarray, a: ndarray, b: ndarray, y: ndarray, care: Care) -> ndarray:
    part = bar * (np.log(np.where(a == 0, 1, a)) * y)
    return _pinned(part, care, lambda: (a == 0) & (b < 2) & (b != 1))


def _angle(bar: ndarray, along: ndarray, across: ndarray, care: Care) -> ndarray:
    radius = np.hypot(along, across)
    return _pinned(bar / radius * (along / radius), care, lambda: radius == 0)


def _arcsin(bar: ndarray, a: ndarray, care: Care) -> ndarray:
    return _pinned(bar / np.sqrt((1 - a) * (1 + a)), care, lambda: abs(a) == 1)


def _tanh(bar: ndarray, a: ndarray, y: ndarray) -> ndarray:
    """The slope of tanh. The quick form loses its digits in the tails."""
    if y.dtype == float and y.ndim and (square := y * y).max(initial=0) < _FLATTEST_TANH:
        return np.multiply(np.subtract(1, square, square), bar, square)
    return bar / np.square(np.cosh(a))


def _wrapped(part: ndarray, y: ndarray, care: Care) -> ndarray:
    """A remainder jumps at zero, which matters even where its cotangent is zero."""
    return np.where((y == 0) & (care is Care.WATCHFUL), np.nan, part)


def _negated(bar: ndarray) -> ndarray:
    return -bar


def _times_first(bar: ndarray, a: ndarray) -> ndarray:
    return bar * a


def _times_second(bar: ndarray, b: ndarray) -> ndarray:
    return bar * b


def _scaled_in_place(bar: ndarray, factor: ndarray) -> ndarray:
    return np.multiply(bar, factor, bar) if bar.flags.writeable else bar * factor


def _negated_in_place(bar: ndarray) -> ndarray:
    return np.negative(bar, bar) if bar.flags.writeable else -bar


IN_PLACE: dict[Slope, Slope] = {
    _times_first: _scaled_in_place,
    _times_second: _scaled_in_place,
    _negated: _negated_in_place,
}
# These hold for complex operands too.
OF_ALL_NUMBERS: dict[np.ufunc, tuple[Slope, ...]] = {
    np.add: (same, same),
    np.subtract: (same, _negated),
    np.negative: (_negated,),
    np.positive: (same,),
    np.conjugate: (lambda bar: np.conjugate(bar),),
    np.multiply: (_times_second, _times_first),
    np.divide: (lambda bar, b: bar / b, _of_divisor),
    np.reciprocal: (lambda bar, a, y: bar / a * -y,),
    np.square: (_square,),
    np.absolute: (_absolute,),
    np.exp: (lambda bar, y: bar * y,),
    np.sin: (lambda bar, a: bar * np.cos(a),),
    np.cos: (lambda bar, a: bar * -np.sin(a),),
}
OF_REAL_NUMBERS: dict[np.ufunc, tuple[Slope, ...]] = {
    **OF_ALL_NUMBERS,
    np.fabs: (_absolute,),
    np.sign: (_sign,),
    np.maximum: (
        lambda bar, a, b, care: _if_larger(bar, a, b, care),
        lambda bar, a, b, care: _if_larger(bar, b, a, care),
    ),
    np.minimum: (
        lambda bar, a, b, care: _if_larger(bar, b, a, care),
        lambda bar, a, b, care: _if_larger(bar, a, b, care),
    ),
    np.remainder: (
        lambda bar, y, care: _wrapped(bar, y, care),
        lambda bar, a, b, y, care: _wrapped(bar * -np.rint((a - y) / b), y, care),
    ),
    np.power: (_power_in_base, _power_in_exponent),
    np.sqrt: (lambda bar, y, care: _pinned(bar * (0.5 / y), care, lambda: y == 0),),
    np.cbrt: (lambda bar, y, care: _pinned(bar / (3 * y * y), care, lambda: y == 0),),
    np.exp2: (lambda bar, y: bar * (math.log(2) * y),),
    np.expm1: (lambda bar, a: bar * np.exp(a),),
    np.log: (lambda bar, a: bar / a,),
    np.log2: (lambda bar, a: bar / math.log(2) / a,),
    np.log10: (lambda bar, a: bar / math.log(10) / a,),
    np.log1p: (lambda bar, a: bar / (1 + a),),
    np.tan: (lambda bar, y: bar * (1 + y * y),),
    np.arcsin: (_arcsin,),
    np.arccos: (lambda bar, a, care: -_arcsin(bar, a, care),),
    np.arctan: (lambda bar, a: bar / (1 + a * a),),
    np.arctan2: (
        lambda bar, a, b, care: _angle(bar, b, a, care),
        lambda bar, a, b, care: _angle(bar, -a, b, care),
    ),
    np.sinh: (lambda bar, a: bar * np.cosh(a),),
    np.cosh: (lambda bar, a: bar * np.sinh(a),),
    np.tanh: (_tanh,),
    np.arcsinh: (lambda bar, a: bar / np.hypot(a, 1),),
    np.arctanh: (lambda bar, a: bar / (1 + a) / (1 - a),),
    **dict.fromkeys((np.deg2rad, np.radians), (lambda bar: bar * (math.pi / 180),)),
    **dict.fromkeys((np.rad2deg, np.degrees), (lambda bar: bar * (180 / math.pi),)),
}
# The slope is infinite somewhere in or at the edge of the domain.
SINGULAR = frozenset(
    {np.divide, np.reciprocal, np.power, np.sqrt, np.cbrt}
    | {np.log, np.log2, np.log10, np.log1p}
    | {np.arcsin, np.arccos, np.arctan2, np.arctanh}
)
# No derivative passes.
STEPWISE = frozenset((np.floor, np.ceil, np.trunc, np.rint, np.floor_divide))
TESTS = frozenset(
    {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
    | {np.isnan, np.isinf, np.isfinite, np.signbit}
    | {np.logical_and, np.logical_or, np.logical_not, np.logical_xor}
)
