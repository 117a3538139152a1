"""The transformer, which differentiates a jaxpr that has MPI calls in it.

JAX's own differentiation reasons about one process, and would drop the adjoint of a send whose
result is unused. So it sees only the local work between communication.

`plan` cuts a jaxpr into steps, which `forward`, `backward` and `tangent` follow, and `adjoint`
makes functions of them that can be compiled. `analysis` finds facts about a jaxpr, `optimise` makes
it faster, and `special` treats kinks and infinite slopes.
"""

from mpiad.transform.adjoint import Adjoint, DiffSpec
from mpiad.transform.analysis.activity import useful_inputs
from mpiad.transform.analysis.dataflow import coarsest_epsilon, communicators, equations
from mpiad.transform.analysis.replication import (
    Replication,
    connects,
    replication,
    replication_of_inputs,
    shared_by_both,
)
from mpiad.transform.analysis.tail import Tail, describe, tails
from mpiad.transform.checkpoints import size_of, too_large
from mpiad.transform.long_reductions import with_sliced_reductions
from mpiad.transform.optimise.fences import FENCE
from mpiad.transform.optimise.fusion import Fusion
from mpiad.transform.optimise.passes import optimised, work
from mpiad.transform.plan import Care
from mpiad.transform.special.kinks import is_a_report, treated
from mpiad.transform.special.outcomes import with_outcomes
from mpiad.transform.special.shaking import shaken
from mpiad.transform.special.shortcuts import (
    divides,
    ends_a_while_loop,
    first_shortcut,
    has_a_shortcut_in_a_loop,
    has_a_test,
    has_a_tolerance,
    holds_values_fixed,
    may_be_patched,
    may_be_released,
    released,
)
from mpiad.transform.special.widening import widened

__all__ = [
    "FENCE",
    "Adjoint",
    "Care",
    "DiffSpec",
    "Fusion",
    "Replication",
    "Tail",
    "coarsest_epsilon",
    "communicators",
    "connects",
    "describe",
    "divides",
    "ends_a_while_loop",
    "equations",
    "first_shortcut",
    "has_a_shortcut_in_a_loop",
    "has_a_test",
    "has_a_tolerance",
    "holds_values_fixed",
    "is_a_report",
    "may_be_patched",
    "may_be_released",
    "optimised",
    "released",
    "replication",
    "replication_of_inputs",
    "shaken",
    "shared_by_both",
    "size_of",
    "tails",
    "too_large",
    "treated",
    "useful_inputs",
    "widened",
    "with_outcomes",
    "with_sliced_reductions",
    "work",
]
