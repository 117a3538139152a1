"""From jaxpr to jaxpr. JAX's own differentiation sees only the stretches between communication."""

from mpiad.transform.activity import useful_inputs
from mpiad.transform.adjoint import Adjoint, Wanted
from mpiad.transform.checkpoints import size_of, too_large
from mpiad.transform.dataflow import coarsest_epsilon, communicators, equations
from mpiad.transform.fences import FENCE
from mpiad.transform.fingerprint import fingerprint
from mpiad.transform.fusion import Fusion
from mpiad.transform.kinks import is_a_report, treated
from mpiad.transform.optimisation import optimised, work
from mpiad.transform.plan import Care
from mpiad.transform.sharing import Sharing, connects, shared_by_both, sharing, sharing_of_inputs
from mpiad.transform.shortcuts import first_shortcut, has_a_shortcut_in_a_loop, holds_values_fixed, may_be_patched
from mpiad.transform.tail import Tail, describe, tails
from mpiad.transform.widening import widened

__all__ = [
    "FENCE",
    "Adjoint",
    "Care",
    "Fusion",
    "Sharing",
    "Tail",
    "Wanted",
    "coarsest_epsilon",
    "communicators",
    "connects",
    "describe",
    "equations",
    "fingerprint",
    "first_shortcut",
    "has_a_shortcut_in_a_loop",
    "holds_values_fixed",
    "is_a_report",
    "may_be_patched",
    "optimised",
    "shared_by_both",
    "sharing",
    "sharing_of_inputs",
    "size_of",
    "tails",
    "too_large",
    "treated",
    "useful_inputs",
    "widened",
    "work",
]
