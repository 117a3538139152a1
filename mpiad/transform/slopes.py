"""The derivatives of JAX's primitives, for both modes.

Most are JAX's own. `formulas` has the others, and `library` finds the calls of JAX's functions that
need another.
"""

from collections.abc import Sequence
from functools import partial

import jax
from jax.extend.core import JaxprEqn

from mpiad import compat, functions
from mpiad.compat import Program
from mpiad.transform import formulas, library
from mpiad.transform.analysis.dataflow import has_derivative
from mpiad.transform.plan import Values
from mpiad.typing import Array


def bind(eqn: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """Apply an equation as `compat.bind` does, with our derivatives for `jax.jvp` and `jax.vjp`."""
    if not _differs(eqn):
        return compat.bind(eqn, operands)
    if function := library.replacement(eqn):
        return [function(*operands)]
    if tangents := formulas.tangents(eqn):
        filled = (
            tangent or partial(_as_in_jax, eqn, position)
            for position, tangent in enumerate(tangents)
        )
        function = functions.with_tangents(partial(_value, eqn), *filled, is_first_order=True)
        return [function(*operands)]
    return compat.bind(compat.with_bodies(eqn, _rewritten), operands)


def _differs(eqn: JaxprEqn) -> bool:
    """Whether our derivative of the equation, or of one inside it, is another than JAX's."""
    if not any(map(has_derivative, eqn.outvars)):
        return False
    inner = (found for body in compat.bodies(eqn) for found in body.jaxpr.eqns)
    return bool(formulas.tangents(eqn) or library.replacement(eqn)) or any(map(_differs, inner))


def _value(eqn: JaxprEqn, *operands: Array) -> jax.Array:
    return compat.bind(eqn, operands)[0]


def _as_in_jax(eqn: JaxprEqn, position: int, dot: Array, _: Array, *operands: Array) -> jax.Array:
    """JAX's own tangent of the result, for a tangent of one operand."""
    before, after = operands[:position], operands[position + 1 :]
    return jax.jvp(lambda x: _value(eqn, *before, x, *after), [operands[position]], [dot])[1]


def _rewritten(body: Program) -> Program:
    def run(*args: Array) -> list[Array]:
        values = Values.entering(body, args)
        for eqn in body.jaxpr.eqns:
            with compat.origin(eqn):
                values.write(eqn.outvars, bind(eqn, values.read(eqn.invars)))
        return values.read(body.jaxpr.outvars)

    return compat.trace(run, *map(compat.shape_of, body.in_avals))[0]
