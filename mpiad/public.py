"""The names that `import mpiad` gives, and the start-up that it does."""

from mpiad import compat, ops
from mpiad.api import (
    adjoint_source,
    check,
    constant,
    differentiable,
    grad,
    hvp,
    jvp,
    stats,
    value_and_grad,
    verify,
    vjp,
)
from mpiad.capture import implicit, register
from mpiad.errors import Error, LostDerivative
from mpiad.matrices import hessian, hessian_operator, jacobian, jacobian_operator
from mpiad.optimise import for_scipy, minimize
from mpiad.runtime import lowering, startup

__all__ = [
    "Error",
    "LostDerivative",
    "adjoint_source",
    "check",
    "constant",
    "differentiable",
    "for_scipy",
    "grad",
    "hessian",
    "hessian_operator",
    "hvp",
    "implicit",
    "jacobian",
    "jacobian_operator",
    "jvp",
    "minimize",
    "ops",
    "register",
    "stats",
    "value_and_grad",
    "verify",
    "vjp",
]

compat.hide_the_search_for_a_tpu()
lowering.install()
startup.start_if_possible()
