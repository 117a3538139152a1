"""The elementwise functions in mpmath, and their derivatives from differences with hundreds of
digits.
"""

import functools
import itertools
import operator
from typing import NamedTuple

import mpmath
import numpy as np

mp = mpmath.mp.clone()
STEP = 1e-15


def _truncated(x):
    return mp.sign(x) * mp.floor(abs(x))


def _real(value):
    """Where mpmath goes on into the complex plane, SciPy and NumPy end."""
    if mp.im(value) or not mp.isfinite(value):
        raise ValueError(value)
    return mp.re(value)


def _erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e6 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def _erfcinv(p):
    if not 0 < p < 2:
        return mp.nan
    if p > 1:
        return -_erfcinv(2 - p)
    x = mp.sqrt(-mp.log(p))
    # Newton's method on the logarithm. mpmath's own inverse is slow in the tails.
    for _ in range(14):
        tail = mp.erfc(x)
        x += mp.log(tail / p) * tail * mp.exp(x * x) * mp.sqrt(mp.pi) / 2
    return x


def _bessel(kind, order, x):
    """mpmath takes a slow limit at whole orders.

    Just beside them, the second kinds follow from the first.
    """
    if kind in "ij" or x > 100:
        return getattr(mp, f"bessel{kind}")(order, x)
    if x <= 0:
        return mp.nan
    with mp.extradps(25 + int(x)):
        v = order + mp.mpf(1e-20)
        if kind == "k":
            return mp.pi / 2 * (mp.besseli(-v, x) - mp.besseli(v, x)) / mp.sinpi(v)
        return (mp.besselj(v, x) * mp.cospi(v) - mp.besselj(-v, x)) / mp.sinpi(v)


def _rel_entr(x, y):
    return x * mp.log(x / y) if min(x, y) > 0 else mp.nan


_IN_MPMATH = """
    acos acosh asin asinh atan atanh cos cosh digamma erf erfc exp expm1 gamma log log10 log1p sin
    sinh sqrt tan tanh
"""
# By NumPy's, SciPy's or Python's name. Of two results, this is the one that has a derivative.
UNARY = {
    **{name: getattr(mp, name) for name in _IN_MPMATH.split()},
    **dict.fromkeys(("absolute", "fabs"), abs),
    **dict.fromkeys(("angle", "phase"), mp.arg),
    **dict.fromkeys(("deg2rad", "radians"), mp.radians),
    **dict.fromkeys(("rad2deg", "degrees"), mp.degrees),
    **dict.fromkeys(("gammaln", "lgamma"), lambda x: mp.re(mp.loggamma(x))),
    **{f"{kind}{n}": functools.partial(_bessel, kind, n) for kind in "ijky" for n in (0, 1)},
    **{f"i{n}e": lambda x, n=n: mp.besseli(n, x) * mp.exp(-abs(x)) for n in (0, 1)},
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "conjugate": mp.conj,
    "dawsn": lambda x: x * mp.hyp1f1(1, 1.5, -x * x),
    "entr": lambda x: -x * mp.log(x),
    "erfcinv": _erfcinv,
    "erfcx": _erfcx,
    "erfinv": lambda x: _erfcinv(1 - x),
    "exp1": mp.e1,
    "exp2": lambda x: 2**x,
    "expit": mp.sigmoid,
    "frexp": lambda x: mp.frexp(x)[0],
    "log2": lambda x: mp.log(x, 2),
    "log_expit": lambda x: -mp.log1p(mp.exp(-x)),
    "log_ndtr": lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
    "logit": lambda x: mp.log(x / (1 - x)),
    "modf": lambda x: x - _truncated(x),
    "ndtr": mp.ncdf,
    "ndtri": lambda p: -mp.sqrt(2) * _erfcinv(2 * p),
    "negative": operator.neg,
    "polar": abs,
    "positive": operator.pos,
    "reciprocal": lambda x: 1 / x,
    "sign": mp.sign,
    "sinc": mp.sincpi,
    "square": lambda x: x * x,
}
BINARY = {
    **dict.fromkeys(("float_power", "pow", "power"), operator.pow),
    **dict.fromkeys(("divmod", "remainder"), lambda x, y: x - y * mp.floor(x / y)),
    **dict.fromkeys(("fmax", "maximum"), max),
    **dict.fromkeys(("fmin", "minimum"), min),
    "add": operator.add,
    "atan2": mp.atan2,
    "beta": mp.beta,
    "betaln": lambda a, b: mp.log(abs(mp.beta(a, b))),
    "copysign": lambda x, y: abs(x) * mp.sign(y),
    "divide": operator.truediv,
    "fmod": lambda x, y: x - y * _truncated(x / y),
    "hypot": mp.hypot,
    "kl_div": lambda x, y: _rel_entr(x, y) - x + y,
    "logaddexp": lambda x, y: max(x, y) + mp.log1p(mp.exp(-abs(x - y))),
    "logaddexp2": lambda x, y: max(x, y) + mp.log1p(2 ** -abs(x - y)) / mp.ln2,
    "math.remainder": lambda x, y: x - y * mp.nint(x / y),
    "multiply": operator.mul,
    "nextafter": lambda x, y: x,
    "rect": lambda r, phi: r * mp.expj(phi),
    "rel_entr": _rel_entr,
    "subtract": operator.sub,
    "xlog1py": lambda x, y: x * mp.log1p(y),
    "xlogy": lambda x, y: x * mp.log(y),
}
# The last argument is the variable. The others are passive, and get each of these values.
WITH_PARAMETERS = {
    **{f"{kind}v": (functools.partial(_bessel, kind), [(2.5,)]) for kind in "ijky"},
    **{f"{kind}n": (functools.partial(_bessel, kind), [(2,)]) for kind in "ky"},
    "betainc": (lambda a, b, x: mp.betainc(a, b, 0, x, regularized=True), [(1.0, 3.0), (2.5, 1.0)]),
    "eval_chebyt": (lambda n, x: 4 * x**3 - 3 * x, [(3,)]),
    "eval_hermite": (lambda n, x: 8 * x**3 - 12 * x, [(3,)]),
    "eval_laguerre": (lambda n, x: (6 - 18 * x + 9 * x**2 - x**3) / 6, [(3,)]),
    "eval_legendre": (lambda n, x: (5 * x**3 - 3 * x) / 2, [(3,)]),
    "fma": (lambda a, b, x: a * b + x, [(2.0, 3.0)]),
    "gammainc": (lambda a, x: x**a * mp.hyp1f1(a, a + 1, -x) / mp.gamma(a + 1), [(1.0,), (2.5,)]),
    "gammaincc": (lambda a, x: mp.gammainc(a, x, regularized=True), [(2.0,)]),
    "heaviside": (lambda x, at_zero: at_zero if x == 0 else mp.mpf(x > 0), [(0.0,), (1.0,)]),
    "ldexp": (lambda exponent, x: mp.ldexp(x, exponent), [(-3,), (40,)]),
    "polygamma": (mp.psi, [(2,)]),
}


class Derivatives(NamedTuple):
    """Of the real part of `weight` times the function, in each real number among the arguments."""

    # About 1 / |value|, as under a logarithm. With it, a slope that underflows by itself matters.
    weight: complex
    scales: np.ndarray  # For each of those numbers, a change that is as large as it is.
    first: np.ndarray
    # Row i is the change of `first[i]` when each number in turn moves by its scale.
    second: np.ndarray


def derivatives(function, point, is_real):
    """None where the function is not smooth.

    A zero imaginary or real part lies on the side of its sign.
    """
    is_complex = isinstance(point[0], complex)
    parts = [part for x in point for part in ((x.real, x.imag) if is_complex else (x,))]
    scales = [
        abs(x) or min([1, *map(abs, filter(None, point))])
        for x in point
        for _ in range(1 + is_complex)
    ]
    if is_complex and all(point):
        parts = [x or np.copysign(1e-12 * scale, x) for x, scale in zip(parts, scales)]

    def at(steps):
        xs = [
            mp.mpf(x) + step * mp.mpf(STEP) * scale for x, step, scale in zip(parts, steps, scales)
        ]
        value = function(*(map(mp.mpc, xs[::2], xs[1::2]) if is_complex else xs))
        return _real(value) if is_real else value

    most = 750 if max(abs(np.log10(scales))) > 50 else 250
    for digits in (60, most):  # Until the second differences have some left.
        with mp.workdps(digits):
            try:
                value, first, second = _differences(at, len(parts))
                if digits < most and min(map(abs, second.flat)) * STEP**2 <= abs(value) * mp.mpf(
                    10
                ) ** (15 - digits):
                    continue
                _, *others = _differences(
                    lambda steps: at([n + 3 + i for i, n in enumerate(steps)]), len(parts)
                )
            except (ArithmeticError, ValueError):
                return None
            break
    # At a kink, a jump or a pole, the differences are others a few steps away.
    found, others = [*first, *second.flat], [*others[0], *others[1].flat]
    if not all(abs(x - other) <= 1e-10 * max(map(abs, found)) for x, other in zip(found, others)):
        return None
    weight = (1 if is_real else mp.mpc(0.6, 0.8)) / (
        abs(value) if 1e-300 < abs(value) < 1e300 else 1
    )
    noise = abs(value) * mp.mpf(10) ** (5 - digits) / STEP**2
    first, second = [x * (abs(x) > noise) for x in first], second * (abs(second) > noise)
    first, *second = (
        [float(mp.re(weight * x / s)) for x, s in zip(row, scales)] for row in (first, *second)
    )
    return Derivatives(complex(weight), np.array(scales), np.array(first), np.array(second).T)


def _differences(at, count):
    """The value, the gradient and the Hessian, in units of the scales."""
    h, units = mp.mpf(STEP), np.eye(count, dtype=int)
    value, ahead, behind = (
        at([0] * count),
        [*map(at, units.tolist())],
        [*map(at, (-units).tolist())],
    )
    second = np.zeros((count, count), object)
    for i, j in itertools.combinations_with_replacement(range(count), 2):
        if i == j:
            second[i, i] = (ahead[i] - 2 * value + behind[i]) / h**2
        else:
            second[i, j] = second[j, i] = (
                at((units[i] + units[j]).tolist()) - ahead[i] - ahead[j] + value
            ) / h**2
    return value, [(a - b) / (2 * h) for a, b in zip(ahead, behind)], second
