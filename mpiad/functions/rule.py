"""Giving a function a derivative of its own, and two tools for writing one."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

# `tangent(dot, result, *args)` is the share of the result's tangent that one argument's `dot` has.
Tangent = Callable[..., jax.Array]


def with_tangents(
    value: Callable[..., jax.Array], *tangents: Tangent, is_first_order: bool = False
) -> Callable[..., jax.Array]:
    """The function `value`, with a derivative that has one rule for each argument.

    A passive argument's rule is not called, since its slope may be infinite. If the function
    `is_first_order`, what is left after one differentiation calls `value` itself.
    """

    @jax.custom_jvp
    def function(*args: jax.Array) -> jax.Array:
        return value(*args)

    def rule(args: Sequence[jax.Array], dots: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = jnp.asarray(value(*args) if is_first_order else function(*args))
        shares = [
            tangent(dot, y, *map(jnp.asarray, args))
            for tangent, dot in zip(tangents, dots, strict=True)
            if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
        ]
        if not shares:
            return y, jnp.zeros_like(y)
        return y, jnp.broadcast_to(reduce(operator.add, shares), y.shape)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def either(
    is_first: jax.Array,
    first: Callable[[jax.Array], jax.Array],
    second: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    border: float,
) -> jax.Array:
    """One of two formulas for each element of `x`.

    Where a formula is not used it gets `border`, at which both must be finite, so that it puts no
    NaN into the derivative.
    """
    of_first = first(jnp.where(is_first, x, border))
    of_second = second(jnp.where(is_first, border, x))
    return jnp.where(is_first, of_first, of_second)


def series(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """A polynomial, from its constant term up."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
