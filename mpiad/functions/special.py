"""Special functions.

Far out, the usual formulas for their slopes cancel, so series take over there.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from mpiad.functions.rule import either, series, with_tangents

_ROOT_PI = math.sqrt(math.pi)
# For large x, 2 x dawsn(x) is this series in 1 / x**2,
# and sqrt(pi) x erfcx(x) is the same series in -1 / x**2.
_TAIL = [math.prod(range(1, 2 * n, 2)) / 2**n for n in range(15)]
_TAIL_SLOPE = [-(2 * n + 1) * c for n, c in enumerate(_TAIL)]
# The series of i1(x) / x, in x**2.
_I1_OVER_X = [0.5 / (4**n * math.factorial(n) * math.factorial(n + 1)) for n in range(7)]


def _tail_start(x: jax.Array) -> float:
    """Where the series for large x becomes as accurate as the dtype."""
    return 8.0 if x.dtype == jnp.float64 else 4.5


def _erfcx(x: jax.Array) -> jax.Array:
    """`erfcx` with no gap: JAX's is zero for a while before its own series starts."""
    if jnp.iscomplexobj(x):
        return special.erfcx(x)

    def far(x: jax.Array) -> jax.Array:
        return series(_TAIL, -((1 / x) ** 2)) / (_ROOT_PI * x)

    start = _tail_start(x)
    return either(x > start, far, lambda x: jnp.exp(x * x) * lax.erfc(x), x, start)


def _erfcx_slope(x: jax.Array) -> jax.Array:
    def far(x: jax.Array) -> jax.Array:
        return series(_TAIL_SLOPE, -((1 / x) ** 2)) * (1 / x) ** 2 / _ROOT_PI

    is_far = (x.real >= 0) & (jnp.abs(x) > _tail_start(x.real))
    return either(is_far, far, lambda x: 2 * x * erfcx(x) - 2 / _ROOT_PI, x, _tail_start(x.real))


def _dawsn_slope(x: jax.Array) -> jax.Array:
    def far(x: jax.Array) -> jax.Array:
        return series(_TAIL_SLOPE, (1 / x) ** 2) * (1 / x) ** 2 / 2

    start = _tail_start(x)
    return either(jnp.abs(x) > start, far, lambda x: 1 - 2 * x * dawsn(x), x, start)


def _log_ndtr_slope(x: jax.Array) -> jax.Array:
    def left(w: jax.Array) -> jax.Array:
        return 1 / erfcx(-w)

    def right(w: jax.Array) -> jax.Array:
        return jnp.exp(-w * w) / lax.erfc(-w)

    return math.sqrt(2 / math.pi) * either(x < 0, left, right, x * math.sqrt(0.5), 0)


erfcx = with_tangents(_erfcx, lambda dot, _, x: dot * _erfcx_slope(x))
dawsn = with_tangents(special.dawsn, lambda dot, _, x: dot * _dawsn_slope(x))
log_ndtr = with_tangents(special.log_ndtr, lambda dot, _, x: dot * _log_ndtr_slope(x))
ndtr = with_tangents(
    special.ndtr, lambda dot, _, x: dot * (jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi))
)
ndtri = with_tangents(
    special.ndtri, lambda dot, y, _: dot * (math.sqrt(2 * math.pi) * jnp.exp(y * y / 2))
)


def _exp1(x: jax.Array) -> jax.Array:
    """`exp1` in a fixed number of steps. JAX's iterates, and for some arrays never converges."""
    if jnp.iscomplexobj(x):
        raise NotImplementedError(x.dtype)

    def near(x: jax.Array) -> jax.Array:
        coefficients = [1 / (n * math.factorial(n)) for n in range(1, 24)]
        return x * series(coefficients, -x) - jnp.log(x) - np.euler_gamma

    def far(x: jax.Array) -> jax.Array:
        def level(below: jax.Array, n: jax.Array) -> tuple[jax.Array, None]:
            return x + (2 * n - 1) - n * n / below, None

        depths = jnp.arange(50, 0, -1, dtype=x.dtype)  # Of a continued fraction.
        return jnp.exp(-x) / lax.scan(level, x + 101, depths)[0]

    return either(x < 2, near, far, x, 2)


exp1 = with_tangents(_exp1, lambda dot, _, x: dot / x * -jnp.exp(-x))


def _side(x: jax.Array) -> jax.Array:
    """The slope of abs.

    At zero it is the one that JAX takes, so that exp(abs(x)) * i0e(x) is smooth.
    """
    return jnp.where(x < 0, -1, 1).astype(x.dtype)


def _i1e_over_x(x: jax.Array) -> jax.Array:
    def near(x: jax.Array) -> jax.Array:
        return jnp.exp(-_side(x) * x) * series(_I1_OVER_X, x * x)

    return either(jnp.abs(x) < 0.5, near, lambda x: lax.bessel_i1e(x) / x, x, 0.5)


def scaled_bessel_slope(order: int, x: jax.Array) -> jax.Array:
    """The slope of i0e or of i1e, as `order` says."""
    hankel = [
        math.prod(((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, n + 1))
        for n in range(14)
    ]

    def far(x: jax.Array) -> jax.Array:
        inverse = _side(x) / x
        coefficients = [(n + 0.5) * c for n, c in enumerate(hankel)]
        slope = -series(coefficients, inverse) * inverse * jnp.sqrt(inverse)
        return slope * (1 if order else _side(x)) / math.sqrt(2 * math.pi)

    def near(x: jax.Array) -> jax.Array:
        i0e, i1e = lax.bessel_i0e(x), lax.bessel_i1e(x)
        return i0e - _i1e_over_x(x) - _side(x) * i1e if order else i1e - _side(x) * i0e

    start = 30.0 if x.dtype == jnp.float64 else 10.0
    return either(jnp.abs(x) > start, far, near, x, start)


def _i1_slope(x: jax.Array) -> jax.Array:
    def near(x: jax.Array) -> jax.Array:
        return series([(2 * n + 1) * c for n, c in enumerate(_I1_OVER_X)], x * x)

    return either(jnp.abs(x) < 0.5, near, lambda x: i0(x) - i1(x) / x, x, 0.5)


i0 = with_tangents(special.i0, lambda dot, _, x: dot * i1(x))
i1: Callable[..., jax.Array] = with_tangents(special.i1, lambda dot, _, x: dot * _i1_slope(x))


def _polygamma(n: jax.Array, x: jax.Array) -> jax.Array:
    """`polygamma` for negative x too.

    XLA's series starts nine terms from x, and is wrong unless that is well above zero.
    """
    n, x = jnp.broadcast_arrays(n.astype(x.dtype), x)
    is_left = x < -1
    # The terms of the sum to the right of zero, and those to the left as the difference of two more
    # sums.
    right, left, beyond = lax.polygamma(
        jnp.stack([n] * 3),
        jnp.stack([jnp.where(is_left, x - jnp.floor(x), x), jnp.ceil(x) - x, 1 - x]),
    )
    return right + jnp.where(is_left, jnp.where(n % 2 == 0, beyond - left, left - beyond), 0)


polygamma: Callable[..., jax.Array] = with_tangents(
    _polygamma, lambda dot, y, *_: jnp.zeros_like(y), lambda dot, _, n, x: dot * polygamma(n + 1, x)
)


def _digamma_step(a: jax.Array, b: jax.Array) -> jax.Array:
    """digamma(a + b) - digamma(a)."""
    is_far = (a > 50) & (a + b > 50)
    far_a, far_b = jnp.where(is_far, a, 50), jnp.where(is_far, b, 0)
    u, v = 1 / far_a, 1 / (far_a + far_b)
    # Stirling's series at both ends, with u - v taken out as a factor.
    powers = 0.5 + (u + v) * (1 / 12 - (u * u + v * v) / 120 + (u**4 + (u * v) ** 2 + v**4) / 252)
    far = jnp.log1p(far_b * u) + far_b * u * v * powers
    return jnp.where(is_far, far, lax.digamma(a + b) - lax.digamma(a))


betaln = with_tangents(
    special.betaln,
    lambda dot, _, a, b: dot * -_digamma_step(a, b),
    lambda dot, _, a, b: dot * -_digamma_step(b, a),
)
