"""Giving a function a derivative of its own, and two tools for writing one."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

# From one argument's tangent, the result and all arguments to that argument's share of the result's
# tangent.
Tangent = Callable[..., Any]


def with_tangents(
    value: Callable[..., Any], *tangents: Tangent, is_first_order: bool = False
) -> Callable[..., jax.Array]:
    """`value`, with a rule for each argument.

    That of a passive argument is left out, since it may be infinite.

    If it `is_first_order`, what is left after one differentiation calls `value` itself.
    """

    @jax.custom_jvp
    def function(*args: Any) -> Any:
        return value(*args)

    def rule(args: Sequence[Any], dots: Sequence[Any]) -> tuple[Any, Any]:
        y = jnp.asarray(value(*args) if is_first_order else function(*args))
        shares = [
            tangent(dot, y, *map(jnp.asarray, args))
            for tangent, dot in zip(tangents, dots, strict=True)
            if not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0
        ]
        return y, jnp.broadcast_to(
            reduce(operator.add, shares), y.shape
        ) if shares else jnp.zeros_like(y)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def either(
    is_first: Any, first: Callable[[Any], Any], second: Callable[[Any], Any], x: Any, border: float
) -> jax.Array:
    """One of two formulas for each element.

    Where one is not used it gets `border`, at which both must be finite.
    """
    return jnp.where(
        is_first, first(jnp.where(is_first, x, border)), second(jnp.where(is_first, border, x))
    )


def series(coefficients: Sequence[float], x: Any) -> Any:
    """A polynomial, from its constant term up."""
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))
