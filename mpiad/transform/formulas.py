"""Tangents for those of JAX's primitives whose own rules overflow, cancel or cross a branch cut.

Each takes an operand's tangent, the result and the operands. A tangent is divided by an operand and
multiplied by the result in two steps, since the slope itself may be out of range where the product
is not: exp(x) / (1 + exp(x)) would have the slope 1 once the divisor's square overflows. Second
order differentiates these formulas by the same table.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jax.scipy import special

from mpiad import functions
from mpiad.functions import Tangent


def _power_in_base(dot: Any, _: Any, x: Any, exponent: Any) -> Any:
    exponent = exponent.astype(x.dtype)
    falls = exponent.real < 0
    base = jnp.where((x == 0) & (exponent == 0), 1, x)
    return (
        dot / jnp.where(falls, x, 1) * (exponent * base ** jnp.where(falls, exponent, exponent - 1))
    )


def _angle(dot: Any, along: Any, across: Any) -> Any:
    if jnp.iscomplexobj(along):
        return dot * along / (along**2 + across**2)
    radius = functions.hypot(along, across)
    return dot / radius * (along / radius)


def _root(first: Any, second: Any, estimate: Callable[[], Any]) -> Any:
    """Of a product.

    Of the two complex ones it is that on the side of the cut which the result has taken.
    """
    root = jnp.sqrt(first) * jnp.sqrt(second)
    return jnp.where((estimate() / root).real < 0, -root, root) if jnp.iscomplexobj(root) else root


def _asinh(dot: Any, y: Any, x: Any) -> Any:
    if jnp.iscomplexobj(x):
        return dot / _root(1 + 1j * x, 1 - 1j * x, lambda: jnp.cosh(y))
    return dot / functions.hypot(x, jnp.ones((), x.dtype))


def _direction(dot: Any, y: Any, z: Any) -> Any:
    return 1j * y * (dot / z).imag


def _gamma_density(a: Any, x: Any) -> Any:
    """Near zero the power is taken as such, which keeps its derivatives there finite."""
    is_near = x < 1
    near, far = jnp.where(is_near, x, 1), jnp.where(is_near, 1, x)
    return near ** (a - 1) * jnp.exp((a - 1) * jnp.log(far) - x - lax.lgamma(a))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    """As for the gamma density, at both ends."""
    is_first, is_last = x == 0, x == 1
    ends = jnp.where(is_first, x, 1) ** (a - 1) * jnp.where(is_last, 1 - x, 1) ** (b - 1)
    logs = (a - 1) * jnp.log(jnp.where(is_first, 1, x)) + (b - 1) * jnp.log1p(
        -jnp.where(is_last, 0, x)
    )
    return ends * jnp.exp(logs - special.betaln(a, b))


def _padding(config: Any, dot: Any, y: Any, x: Any, _: Any) -> Any:
    """JAX takes the difference of two sums over whole arrays, and fails if `x` is passive."""
    return jnp.where(lax.pad(jnp.zeros(x.shape, bool), True, config), dot, 0)


def _scaled_bessel(order: int, dot: Any, _: Any, x: Any) -> Any:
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
    """One for each operand of an equation with an inexact result, or None if JAX's rule is sound."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name == "integer_pow" and (exponent := eqn.params["y"]) < 0:
        return (lambda dot, y, x: dot / x * (exponent * y),)
    if name == "pad" and not isinstance(eqn.invars[1], Literal):
        return None, partial(_padding, eqn.params["padding_config"])
    if name in _OF_COMPLEX_NUMBERS and jnp.iscomplexobj(result):
        return _OF_COMPLEX_NUMBERS[name]
    return _TANGENTS.get(name)
