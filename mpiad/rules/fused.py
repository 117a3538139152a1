"""Several posts and waits as one call.

It is made only just before compiling, so it needs no derivative.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Primitive

from mpiad import compat

# In the order of `StepKind` in native/handlers.h.
FUSABLE = ("isend", "irecv", "wait_send", "wait_recv")


class Step(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: int
    results: tuple[Any, ...]  # Their avals.
    post: int  # For a wait, the step that is its post, or -1 if its request is an operand.


def fused(calls: Sequence[tuple[JaxprEqn, Sequence[Any], int]]) -> Sequence[jax.Array]:
    """Each call is an equation, its operands and its `post`. The results are those of all."""
    steps = tuple(
        Step(
            eqn.primitive,
            tuple(eqn.params.items()),
            len(operands),
            tuple(v.aval for v in eqn.outvars),
            post,
        )
        for eqn, operands, post in calls
    )
    return FUSED.bind(*(operand for _, operands, _ in calls for operand in operands), steps=steps)


FUSED = Primitive("mpi_fused")
FUSED.multiple_results = True
FUSED.def_effectful_abstract_eval(
    lambda *avals, steps: ([aval for step in steps for aval in step.results], {compat.ORDERED})
)
