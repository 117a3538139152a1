"""Several posts and waits as one call.

It is made only just before compiling, so it needs no derivative.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.typing import ArrayLike

from mpiad import compat


class FusedStep(NamedTuple):
    """One post or wait within a fused call."""

    primitive: Primitive
    params: tuple[tuple[str, object], ...]
    operands: int  # How many of the call's operands are this step's.
    results: tuple[jax.core.AbstractValue, ...]
    post: int  # For a wait, the step that is its post, or -1 if its request is an operand.


def fused(calls: Sequence[tuple[JaxprEqn, Sequence[ArrayLike], int]]) -> Sequence[jax.Array]:
    """Bind several calls as one, and return the results of all.

    Each call is given as its equation, its operands and its `FusedStep.post`.
    """
    steps: list[FusedStep] = []
    all_operands: list[ArrayLike] = []
    for eqn, operands, post in calls:
        params = tuple(eqn.params.items())
        results = tuple(variable.aval for variable in eqn.outvars)
        steps.append(FusedStep(eqn.primitive, params, len(operands), results, post))
        all_operands += operands
    return FUSED.bind(*all_operands, steps=tuple(steps))


FUSED = Primitive("mpi_fused")
FUSED.multiple_results = True
FUSED.def_effectful_abstract_eval(
    lambda *avals, steps: ([aval for step in steps for aval in step.results], {compat.ORDERED})
)
