"""Tangents for those of JAX's primitives whose own rules overflow, cancel or cross a branch cut.

Each takes an operand's tangent, the result and the operands. A tangent is divided by an operand and
multiplied by the result in two steps, since the slope itself may be out of range where the product
is not: exp(x) / (1 + exp(x)) would have the slope 1 once the divisor's square overflows. Second
order differentiates these formulas by the same table.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jax.scipy import special

from mpiad import functions
from mpiad.functions import Tangent


def _power_in_base(dot: jax.Array, _: jax.Array, x: jax.Array, exponent: jax.Array) -> jax.Array:
    exponent = exponent.astype(x.dtype)
    falls = exponent.real < 0
    base = jnp.where((x == 0) & (exponent == 0), 1, x)
    divided = dot / jnp.where(falls, x, 1)
    return divided * (exponent * base ** jnp.where(falls, exponent, exponent - 1))


def _angle(dot: jax.Array, along: jax.Array, across: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(along):
        return dot * along / (along**2 + across**2)
    radius = functions.hypot(along, across)
    return dot / radius * (along / radius)


def _root(first: jax.Array, second: jax.Array, estimate: Callable[[], jax.Array]) -> jax.Array:
    """The square root of `first * second`.

    Of the two complex roots it is the one near `estimate()`, which is on the result's side of the
    cut.
    """
    root = jnp.sqrt(first) * jnp.sqrt(second)
    return jnp.where((estimate() / root).real < 0, -root, root) if jnp.iscomplexobj(root) else root


def _asinh(dot: jax.Array, y: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return dot / _root(1 + 1j * x, 1 - 1j * x, lambda: jnp.cosh(y))
    return dot / functions.hypot(x, jnp.ones((), x.dtype))


def _direction(dot: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    return 1j * y * (dot / z).imag


def _gamma_density(a: jax.Array, x: jax.Array) -> jax.Array:
    """The gamma density. Near zero its power is taken as such, which keeps derivatives finite."""
    is_near = x < 1
    near, far = jnp.where(is_near, x, 1), jnp.where(is_near, 1, x)
    return near ** (a - 1) * jnp.exp((a - 1) * jnp.log(far) - x - lax.lgamma(a))


def _beta_density(a: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
    """The beta density. At both ends its powers are taken as such, as in `_gamma_density`."""
    is_first, is_last = x == 0, x == 1
    ends = jnp.where(is_first, x, 1) ** (a - 1) * jnp.where(is_last, 1 - x, 1) ** (b - 1)
    logs = (a - 1) * jnp.log(jnp.where(is_first, 1, x))
    logs += (b - 1) * jnp.log1p(-jnp.where(is_last, 0, x))
    return ends * jnp.exp(logs - special.betaln(a, b))


def _padding(
    config: Sequence[tuple[int, int, int]], dot: jax.Array, y: jax.Array, x: jax.Array, _: jax.Array
) -> jax.Array:
    """The share of a pad's filler.

    JAX takes the difference of two sums over whole arrays, and fails if `x` is passive.
    """
    return jnp.where(lax.pad(jnp.zeros(x.shape, bool), True, config), dot, 0)


def _scaled_bessel(order: int, dot: jax.Array, _: jax.Array, x: jax.Array) -> jax.Array:
    return dot * functions.scaled_bessel_slope(order, x)


# None stands for JAX's own rule.
_TANGENTS: dict[str, tuple[Tangent | None, ...]] = {
    "acosh": (lambda dot, y, x: dot / _root(x - 1, x + 1, lambda: jnp.sinh(y)),),
    "asinh": (_asinh,),
    "atan2": (lambda dot, _, y, x: _angle(dot, x, y), lambda dot, _, y, x: _angle(dot, -y, x)),
    "atanh": (lambda dot, _, x: dot / (1 + x) / (1 - x),),
    "bessel_i0e": (partial(_scaled_bessel, 0),),
    "bessel_i1e": (partial(_scaled_bessel, 1),),
    "digamma": (lambda dot, _, x: dot * functions.polygamma(jnp.ones((), x.dtype), x),),
    "div": (lambda dot, y, a, b: dot / b, lambda dot, y, a, b: -(dot * y) / b),
    "expm1": (lambda dot, _, x: dot * jnp.exp(x),),
    "igamma": (None, lambda dot, _, a, x: dot * _gamma_density(a, x)),
    "igammac": (None, lambda dot, _, a, x: dot * -_gamma_density(a, x)),
    "logistic": (lambda dot, _, x: dot * (functions.sech_squared(x / 2) / 4),),
    "polygamma": (None, lambda dot, _, n, x: dot * functions.polygamma(n + 1, x)),
    "pow": (_power_in_base, None),
    "regularized_incomplete_beta": (
        None,
        None,
        lambda dot, _, a, b, x: dot * _beta_density(a, b, x),
    ),
    # The rounded quotient may be a whole number where the true one is just below it, as for 1 and
    # 0.1.
    "rem": (None, lambda dot, y, a, b: dot * -jnp.round((a - y) / b)),
    "rsqrt": (lambda dot, y, x: dot / x * (-0.5 * y),),
    "tanh": (lambda dot, _, x: dot * functions.sech_squared(x),),
}
_OF_COMPLEX_NUMBERS: dict[str, tuple[Tangent | None, ...]] = {
    "acos": (lambda dot, y, x: -dot / _root(1 - x, 1 + x, lambda: jnp.sin(y)),),
    "asin": (lambda dot, y, x: dot / _root(1 - x, 1 + x, lambda: jnp.cos(y)),),
    "cosh": (lambda dot, _, x: dot * (-1j * jnp.sin(1j * x)),),
    "sign": (_direction,),
    "tan": (lambda dot, _, x: dot * functions.sech_squared(1j * x),),
}


def tangents(eqn: JaxprEqn) -> tuple[Tangent | None, ...] | None:
    """A tangent for each operand, or None if JAX's rule is sound. The result must be inexact."""
    name = eqn.primitive.name
    if name == "integer_pow" and (exponent := eqn.params["y"]) < 0:
        return (lambda dot, y, x: dot / x * (exponent * y),)
    if name == "pad" and not isinstance(eqn.invars[1], Literal):
        return None, partial(_padding, eqn.params["padding_config"])
    if name in _OF_COMPLEX_NUMBERS and jnp.iscomplexobj(eqn.outvars[0].aval):
        return _OF_COMPLEX_NUMBERS[name]
    return _TANGENTS.get(name)
