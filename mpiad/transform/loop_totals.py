"""The cotangents of what a loop reads in every iteration, in less than double precision.

Added one after another, n terms lose about n roundings: a float32 sum of millions is off by
percents, and a float16 sum stops growing after a few thousand. So a long sum carries its rounding
error along, as in Kahan's summation. That doubles its memory traffic, so a loop that is split into
blocks anyway does it only for the blocks' totals.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import Scan
from mpiad.transform.analysis.dataflow import has_derivative

State = tuple[Any, list[Any]]


class _Compensated(NamedTuple):
    total: jax.Array
    error: jax.Array  # By which the total is too large.


def longest(dtype: Any) -> float:
    """The most terms that may be added in turn.

    In float32 they lose some 5e-5 if all round the same way.
    """
    epsilon = float(jnp.finfo(dtype).eps)
    return math.inf if epsilon < 1e-10 else max(2**-11 / epsilon, 8)


def has_long_scan(eqn: JaxprEqn) -> bool:
    """Whether the equation is or has a scan whose totals JAX's own transposition would add too
    roughly.
    """
    if isinstance(scan := compat.structure(eqn), Scan):
        consts = filter(has_derivative, eqn.invars[: scan.consts])
        if any(scan.length > longest(compat.shape_of(atom.aval).dtype) for atom in consts):
            return True
    return any(has_long_scan(inner) for body in compat.bodies(eqn) for inner in body.jaxpr.eqns)


def opened(zeros: Sequence[Any], count: float) -> list[Any]:
    """Running totals for `count` terms each.

    Here and below, None stands for a value with no cotangent.
    """

    def total(zero: Any) -> Any:
        if count <= longest(zero.dtype):
            return zero
        wide = zero.astype(jnp.promote_types(zero.dtype, jnp.float32))
        return wide if count <= longest(wide.dtype) else _Compensated(wide, wide)

    return [None if zero is None else total(zero) for zero in zeros]


def added(totals: Sequence[Any], terms: Sequence[Any]) -> list[Any]:
    def add(total: Any, term: Any) -> Any:
        if not isinstance(total, _Compensated):
            return total + jnp.astype(term, total.dtype)
        term = jnp.astype(term, total.error.dtype) - total.error
        new = total.total + term
        return _Compensated(new, jnp.where(jnp.isfinite(new), (new - total.total) - term, 0))

    return [None if total is None else add(total, term) for total, term in zip(totals, terms)]


def closed(totals: Sequence[Any], zeros: Sequence[Any]) -> list[Any]:
    plain = (total.total if isinstance(total, _Compensated) else total for total in totals)
    return [
        None if total is None else total.astype(zero.dtype) for total, zero in zip(plain, zeros)
    ]


def counted_down(iterate: Callable[[State], State], state: State, count: int) -> list[Any]:
    """The state's cotangents once its position is negative.

    An iteration adds to the first `count` of them.
    """
    if _block(state[1][:count]) == math.inf:
        return lax.while_loop(lambda state: state[0] >= 0, iterate, state)[1]

    def flagged(state: State) -> tuple[Any, State]:
        state = iterate(state)
        return state[0] >= 0, state

    return in_stages(lambda position: None, flagged, state, count)


def in_stages(
    prepare: Callable[[Any], None],
    iterate: Callable[[State], tuple[Any, State]],
    state: State,
    count: int,
) -> list[Any]:
    """As `counted_down`, where an iteration also says whether the next can follow it without a
    `prepare`.
    """
    first = state[1][:count]
    block, zeros = _block(first), jax.tree.map(jnp.zeros_like, first)

    def goes_on(inner: tuple[Any, Any, State]) -> Any:
        return inner[1] if block == math.inf else inner[1] & (inner[0] < int(block))

    def run_stage(outer: tuple[State, list[Any]]) -> tuple[State, list[Any]]:
        (position, bars), totals = outer
        prepare(position)
        start = (
            None if block == math.inf else jnp.int32(0),
            jnp.bool(True),
            (position, zeros + bars),
        )
        *_, (position, bars) = lax.while_loop(
            goes_on,
            lambda inner: (None if inner[0] is None else inner[0] + 1, *iterate(inner[2])),
            start,
        )
        return (position, bars[count:]), added(totals, bars)

    start = (state[0], state[1][count:]), added(opened(zeros, math.inf), first)
    (_, bars), totals = lax.while_loop(lambda outer: outer[0][0] >= 0, run_stage, start)
    return closed(totals, zeros) + bars


def _block(totals: Sequence[Any]) -> float:
    return min((longest(total.dtype) for total in totals if total is not None), default=math.inf)
