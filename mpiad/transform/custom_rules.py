"""Forward mode for a `jax.custom_vjp` function, which second order needs.

It follows from the reverse rule, transposed. The function's own code may have another derivative,
as bisection does. A rule that communicates cannot be transposed, so there the code must be a
formula, whose derivative is the true one.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import CustomVjp, LinearSolve, Program, Scan, While
from mpiad.errors import Error, located
from mpiad.transform.analysis.dataflow import equations, has_derivative
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array

_NO_FORMULA = (
    "mpiad.hvp would differentiate the code of a jax.custom_vjp function that communicates,"
    " and not use its rule.\n"
    "This line makes the two differ: it stops a derivative, or steers a loop by the data.\n"
    "Write a linear solve with lax.custom_linear_solve,"
    " or take the difference of two gradients instead."
)
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "sign")


def require_formulas(program: Program) -> None:
    """Raise an error unless each `custom_vjp` that communicates is a formula, as are its rules."""
    for eqn in equations(program):
        if isinstance(compat.structure(eqn), CustomVjp) and (rules := compat.traced_rules(eqn)):
            _require_formula(rules, in_loop=False)


def _require_formula(program: Program, in_loop: bool) -> None:
    for eqn in program.jaxpr.eqns:
        name = eqn.primitive.name
        structure = compat.structure(eqn)
        is_suspect = name == "stop_gradient" or (in_loop and name in _TESTS)
        if is_suspect and has_derivative(eqn.invars[0]):
            raise Error(located(_NO_FORMULA, compat.site_of(eqn)))
        if structure is not None and not isinstance(structure, LinearSolve):
            for inner in compat.sub_programs(eqn):
                _require_formula(inner, in_loop or isinstance(structure, Scan | While))


class _ForwardRules(Rewriter):
    def equation(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        return _call(eqn, *operands) if _is_local_rule(eqn) else super().equation(eqn, operands)


def with_forward_rules(program: Program) -> Program:
    """The program with a forward rule for each `custom_vjp` function that does not communicate."""
    if any(map(_is_local_rule, equations(program))):
        return _ForwardRules().rewritten(program)
    return program


def _is_local_rule(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_vjp_call" and compat.structure(eqn) is None


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _call(eqn: JaxprEqn, *operands: Array) -> list[Array]:
    return compat.bind(eqn, operands)


@partial(_call.defjvp, symbolic_zeros=True)
def _pushed(
    eqn: JaxprEqn, operands: Sequence[Array], dots: Sequence[Array | SymbolicZero]
) -> tuple[list[Array], list[Any]]:
    given = [None if isinstance(dot, SymbolicZero) else dot for dot in dots]
    results, pullback = compat.pulled_back(eqn, operands, [dot is not None for dot in given])
    is_inexact = list(map(has_derivative, eqn.outvars))
    try:
        zeros = [jnp.zeros_like(y) for y in compress(results, is_inexact)]
        _, transposed = jax.vjp(pullback, zeros)
        result_dots = iter(transposed((given,))[0])
    except (ValueError, NotImplementedError) as error:
        text = (
            "mpiad.hvp needs the transpose of this jax.custom_vjp's backward rule,"
            f" and JAX has none:\n{error}\n"
            "Give the function a jax.custom_jvp instead."
        )
        raise Error(located(text, compat.site_of(eqn))) from None
    return results, [
        next(result_dots) if flag else zero_from_primal(y, True)
        for y, flag in zip(results, is_inexact)
    ]
