"""Functions made of exponentials, logarithms, roots and sines."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from mpiad.functions.rule import either, series, with_tangents

_SINC = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]


def _sech_squared(x: jax.Array) -> jax.Array:
    decay = jnp.exp(-2 * (jnp.where(x.real < 0, -x, x) if jnp.iscomplexobj(x) else jnp.abs(x)))
    return 4 * decay / (1 + decay) ** 2


# The slope of tanh. As 1 - tanh(x)**2 it has no digits left in the tails.
sech_squared = with_tangents(_sech_squared, lambda dot, y, x: dot * (-2 * y * jnp.tanh(x)))


def sinc(x: jax.Array) -> jax.Array:
    """`sinc`, with a series near zero, where the terms of the slope of sin(z) / z cancel."""
    z = math.pi * x
    is_small = jnp.abs(z) < 0.5
    return either(is_small, lambda z: series(_SINC, z * z), lambda z: jnp.sin(z) / z, z, 0.5)


def _unit(largest: jax.Array) -> jax.Array:
    """A constant to divide by, so that squares neither overflow nor vanish."""
    return lax.stop_gradient(jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1))


def hypot(x: jax.Array, y: jax.Array) -> jax.Array:
    """`hypot` with the right second derivative at equal sides, where JAX's sorting spoils it."""
    unit = _unit(jnp.maximum(jnp.abs(x), jnp.abs(y)))
    return unit * jnp.sqrt((x / unit) ** 2 + (y / unit) ** 2)


def norm(x: jax.Array) -> jax.Array:
    """The Euclidean norm of all elements, however large or small they are."""
    unit = _unit(jnp.max(jnp.abs(x), initial=0))
    return unit * jnp.linalg.norm(x / unit)


def _share(x: jax.Array, y: jax.Array, log_base: float) -> jax.Array:
    """The share of base**x in base**x + base**y. Two infinities of one sign share equally."""
    return lax.logistic(log_base * jnp.where(jnp.isinf(x) & (x == y), 0, x - y))


def _log_of_sum(value: Callable[..., jax.Array], log_base: float) -> Callable[..., jax.Array]:
    return with_tangents(
        value,
        lambda dot, _, x, y: dot * _share(x, y, log_base),
        lambda dot, _, x, y: dot * _share(y, x, log_base),
    )


logaddexp = _log_of_sum(jnp.logaddexp, 1)
logaddexp2 = _log_of_sum(jnp.logaddexp2, math.log(2))


def _ratio(x: jax.Array, y: jax.Array) -> jax.Array:
    """The slope of x log(y) in y, where that product counts as zero for x = 0."""
    return x / jnp.where((x == 0) & (y == 0), 1, y)


xlogy = with_tangents(
    special.xlogy, lambda dot, _, x, y: dot * jnp.log(y), lambda dot, _, x, y: dot * _ratio(x, y)
)
xlog1py = with_tangents(
    special.xlog1py,
    lambda dot, _, x, y: dot * jnp.log1p(y),
    lambda dot, _, x, y: dot * _ratio(x, 1 + y),
)
rel_entr = with_tangents(
    special.rel_entr,
    lambda dot, _, x, y: dot * (jnp.log(x) - jnp.log(y) + 1),
    lambda dot, _, x, y: dot * -_ratio(x, y),
)
