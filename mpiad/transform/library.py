"""Recognising calls of JAX's library functions that `mpiad.functions` has better versions of.

A call keeps its function's name under JAX's transformations, so the name alone does not say what it
computes.
"""

from collections import Counter
from collections.abc import Callable

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from mpiad import compat, functions
from mpiad.compat import Program
from mpiad.transform.analysis.dataflow import equations
from mpiad.typing import Array

# With the number of arguments of each.
_ELEMENTWISE = {
    **dict.fromkeys(("dawsn", "erfcx", "i0", "i1", "log_ndtr"), 1),
    **dict.fromkeys(("logaddexp", "logaddexp2", "xlog1py", "xlogy"), 2),
}


def replacement(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """Our function of the equation's operands that gives its one result, if there is one."""
    if not (found := compat.library_function(eqn)):
        return None
    name, body = found
    (result,) = body.out_avals
    if name == "sinc":
        return functions.sinc if _is_sinc(body) else None
    if name in ("det", "det_2x2", "det_3x3"):
        return functions.det if _has_batch_first(body) else None
    if name not in _ELEMENTWISE or not _broadcasts_as_numpy(body):
        return None

    def call(*operands: Array) -> Array:
        # Before them come the tables that JAX's version closes over.
        args = operands[-_ELEMENTWISE[name] :]
        broadcast = (jnp.broadcast_to(jnp.astype(x, result.dtype), result.shape) for x in args)
        return getattr(functions, name)(*broadcast)

    return call


def _is_sinc(body: Program) -> bool:
    """Whether a body of that name is `sinc` itself, and not a part of its derivative."""

    def outline(program: Program) -> Counter[str]:
        return Counter(
            eqn.primitive.name
            for eqn in equations(program)
            if eqn.primitive.name != "broadcast_in_dim"
        )

    if [aval.dtype for aval in body.in_avals] != [body.out_avals[0].dtype]:
        return False
    (call,) = compat.trace(jnp.sinc, compat.shape_of(body.in_avals[0]))[0].jaxpr.eqns
    return outline(body) == outline(next(compat.sub_programs(call)))


def _broadcasts_as_numpy(body: Program) -> bool:
    """Whether a body broadcasts as NumPy does. Under `jax.vmap` batches may lie on other axes."""
    for eqn in equations(body):
        if eqn.primitive.name == "transpose":
            return False
        if eqn.primitive.name == "broadcast_in_dim":
            axes, rank = tuple(eqn.params["broadcast_dimensions"]), len(eqn.params["shape"])
            if axes != tuple(range(rank - len(axes), rank)):
                return False
    return True


def _has_batch_first(body: Program) -> bool:
    """Whether the matrices lie along the last two axes. Under `jax.vmap` shapes do not show it."""
    shape = body.in_avals[0].shape
    for eqn in equations(body):
        if eqn.invars and getattr(eqn.invars[0].aval, "shape", None) == shape:
            name = eqn.primitive.name
            if name == "slice":
                return tuple(eqn.params["limit_indices"][:-2]) == shape[:-2]
            if name in ("transpose", "lu"):
                return name == "lu"
    return False
