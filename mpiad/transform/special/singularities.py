"""What a zero and an infinite factor of a derivative give, for each degree of `Care`.

A rank cannot know that the cotangent which another rank sends it is zero, or that a loop will
overwrite a value. So the norm of a zero residual, reduced only to be printed, would put 0 * inf
into the gradient unless the zero won.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from mpiad import compat
from mpiad.compat import PlainCall
from mpiad.transform import slopes
from mpiad.transform.analysis.dataflow import has_derivative
from mpiad.transform.plan import Care, Values
from mpiad.typing import Array

_Pullback = Callable[[Array], tuple[Array, ...]]

# Elementwise primitives whose derivative is infinite somewhere in or at the edge of their domain.
_SINGULAR = {"div", "log", "log1p", "pow", "sqrt", "rsqrt", "cbrt"}
_SINGULAR |= {"acos", "acosh", "asin", "atan2", "atanh"}
# Those whose derivative is infinite or NaN only if an operand or the result is. Guarding them slows
# every stencil.
_SPREADING = {"abs", "max", "min", "mul", "square", "integer_pow", "exp", "exp2", "expm1"}
_SPREADING |= {"logistic", "sin", "cos", "tan", "sinh", "cosh", "tanh"}


def bind_safely(eqn: JaxprEqn, operands: Sequence[Array], care: Care) -> list[Array]:
    """Bind the equation under `jax.vjp`, with the guards that this care puts on its slopes."""
    name = eqn.primitive.name
    if name == "jit" and isinstance(call := compat.structure(eqn), PlainCall):
        values = Values.entering(call.body, operands)
        for inner in call.body.jaxpr.eqns:
            with compat.origin(inner):
                values.write(inner.outvars, bind_safely(inner, values.read(inner.invars), care))
        return values.read(call.body.jaxpr.outvars)
    if not eqn.outvars or not has_derivative(eqn.outvars[0]):
        return slopes.bind(eqn, operands)
    if care is Care.WATCHFUL:
        if name == "div" and not isinstance(eqn.invars[1], Literal):
            a, b = operands
            is_flat = (a == 0) & (jnp.abs(b) > 0)
            operands = [a, _divisor(jnp.broadcast_to(b, is_flat.shape), is_flat)]
        return [_square(operands[0])] if _is_square(eqn) else slopes.bind(eqn, operands)
    is_singular = name in _SINGULAR or (name == "integer_pow" and eqn.params["y"] < 0)
    if is_singular or (care.guards_all and name in _SPREADING):
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        return [_guarded(eqn, *(jnp.broadcast_to(operand, shape) for operand in operands))]
    return slopes.bind(eqn, operands)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _guarded(eqn: JaxprEqn, *operands: Array) -> Array:
    """Bind the equation so that a zero cotangent wins over an infinite slope."""
    return slopes.bind(eqn, operands)[0]


def _forward(eqn: JaxprEqn, *operands: Array) -> tuple[Array, _Pullback]:
    return jax.vjp(lambda *args: jnp.asarray(slopes.bind(eqn, args)[0]), *operands)


def _backward(eqn: JaxprEqn, pullback: _Pullback, y_bar: Array) -> tuple[Array | None, ...]:
    return tuple(
        jnp.where((y_bar == 0) & jnp.isnan(x_bar), 0, x_bar) if has_derivative(atom) else None
        for atom, x_bar in zip(eqn.invars, pullback(y_bar))
    )


_guarded.defvjp(_forward, _backward)


def _is_square(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name == "mul":
        return eqn.invars[0] is eqn.invars[1] and eqn.invars[0].aval == eqn.outvars[0].aval
    return name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)


@jax.custom_vjp
def _square(x: Array) -> Array:
    """Square `x` so that a zero slope wins over a cotangent that is NaN.

    That happens on the discarded diagonal of a table of distances. The cotangent is a zero times
    the infinite slope of a root, or comes from a kink, and so has a finite limit.
    """
    return x * x


@jax.custom_vjp
def _divisor(b: Array, is_flat: Array) -> Array:
    """Return the divisor of a zero with no slope, as `depth` in `abs(momentum / depth)` at rest.

    An undecided cotangent still reaches the dividend, and so raises its alarm if that can move.
    """
    return b


@jax.custom_jvp
def _cleared(x_bar: Array, is_flat: Array) -> Array:
    return jnp.where(is_flat, 0, x_bar)


def _square_backward(x: Array, y_bar: Array) -> tuple[Array]:
    return (_cleared(2 * x * y_bar, (x == 0) & jnp.isnan(y_bar)),)


_square.defvjp(lambda x: (x * x, x), _square_backward)
_divisor.defvjp(
    lambda b, is_flat: (b, is_flat),
    lambda is_flat, bar: (_cleared(bar, is_flat & jnp.isnan(bar)), None),
)
# The second derivatives of a square and of a quotient are not zero, so there the NaN must pass.
_cleared.defjvp(lambda operands, dots: (_cleared(*operands), dots[0]))
