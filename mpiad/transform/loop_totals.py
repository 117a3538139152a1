"""Summing the cotangents of what a loop reads in every iteration, in less than double precision.

Added one after another, n terms lose about n roundings: a float32 sum of millions is off by
percents, and a float16 sum stops growing after a few thousand. So a long sum carries its rounding
error along, as in Kahan's summation. That doubles its memory traffic, so a loop that is split into
stages anyway does it only for the stages' totals.

Totals are `opened`, `added` to and `closed`. None stands for a value with no cotangent.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from numpy.typing import DTypeLike

from mpiad import compat
from mpiad.compat import Scan
from mpiad.transform.analysis.dataflow import Derivative, has_derivative
from mpiad.typing import Array

# A reversed while loop's position among its records, and the cotangents of its operands.
State = tuple[jax.Array, list[Derivative]]
# A stage's length so far, if that is bounded; whether it may go on; and the state.
_Stage = tuple[jax.Array | None, jax.Array, State]


class _Compensated(NamedTuple):
    total: Array
    error: Array  # By which the total is too large.


Total = Array | _Compensated | None


def longest(dtype: DTypeLike) -> float:
    """The most terms of this dtype that may be added one after another.

    In float32 they lose some 5e-5 if all round the same way.
    """
    epsilon = float(jnp.finfo(dtype).eps)
    return math.inf if epsilon < 1e-10 else max(2**-11 / epsilon, 8)


def has_long_scan(eqn: JaxprEqn) -> bool:
    """Whether the equation is or has a scan whose totals JAX itself would add too roughly."""
    if isinstance(scan := compat.structure(eqn), Scan):
        consts = filter(has_derivative, eqn.invars[: scan.consts])
        if any(scan.length > longest(compat.shape_of(atom.aval).dtype) for atom in consts):
            return True
    return any(has_long_scan(inner) for body in compat.bodies(eqn) for inner in body.jaxpr.eqns)


def opened(zeros: Sequence[Derivative], count: float) -> list[Total]:
    """Running totals that are precise enough for `count` terms each."""

    def total(zero: Array) -> Total:
        if count <= longest(zero.dtype):
            return zero
        wide = zero.astype(jnp.promote_types(zero.dtype, jnp.float32))
        return wide if count <= longest(wide.dtype) else _Compensated(wide, wide)

    return [None if zero is None else total(zero) for zero in zeros]


def added(totals: Sequence[Total], terms: Sequence[Derivative]) -> list[Total]:
    def add(total: Array | _Compensated, term: Any) -> Total:
        if not isinstance(total, _Compensated):
            return total + jnp.astype(term, total.dtype)
        term = jnp.astype(term, total.error.dtype) - total.error
        new = total.total + term
        return _Compensated(new, jnp.where(jnp.isfinite(new), (new - total.total) - term, 0))

    return [None if total is None else add(total, term) for total, term in zip(totals, terms)]


def closed(totals: Sequence[Total], zeros: Sequence[Any]) -> list[Derivative]:
    """The finished sums, in the dtypes of the `zeros` that they were opened with."""
    plain = (total.total if isinstance(total, _Compensated) else total for total in totals)
    return [
        None if total is None else total.astype(zero.dtype) for total, zero in zip(plain, zeros)
    ]


def counted_down(iterate: Callable[[State], State], state: State, count: int) -> list[Derivative]:
    """Iterate until the state's position is negative, and return its cotangents.

    An iteration adds to the first `count` of them.
    """
    if _longest_stage(state[1][:count]) == math.inf:
        return lax.while_loop(lambda state: state[0] >= 0, iterate, state)[1]

    def flagged(state: State) -> tuple[jax.Array, State]:
        state = iterate(state)
        return state[0] >= 0, state

    return in_stages(lambda position: None, flagged, state, count)


def in_stages(
    prepare: Callable[[jax.Array], None],
    iterate: Callable[[State], tuple[jax.Array, State]],
    state: State,
    count: int,
) -> list[Derivative]:
    """Iterate as `counted_down` does, in stages that each begin with `prepare(position)`.

    An iteration also says whether the next may follow in the same stage. A stage ends too once its
    sums have as many terms as their dtypes allow.
    """
    first = state[1][:count]
    most = _longest_stage(first)
    is_bounded = most != math.inf
    zeros = jax.tree.map(jnp.zeros_like, first)

    def goes_on(stage: _Stage) -> jax.Array:
        length, may_follow, _ = stage
        return may_follow if length is None else may_follow & (length < int(most))

    def advance(stage: _Stage) -> _Stage:
        length, _, state = stage
        return None if length is None else length + 1, *iterate(state)

    def run_stage(outer: tuple[State, list[Total]]) -> tuple[State, list[Total]]:
        (position, bars), totals = outer
        prepare(position)
        start: _Stage = (
            jnp.int32(0) if is_bounded else None,
            jnp.bool(True),
            (position, zeros + bars),
        )
        _, _, (position, bars) = lax.while_loop(goes_on, advance, start)
        return (position, bars[count:]), added(totals, bars)

    start = (state[0], state[1][count:]), added(opened(zeros, math.inf), first)
    (_, bars), totals = lax.while_loop(lambda outer: outer[0][0] >= 0, run_stage, start)
    return closed(totals, zeros) + bars


def _longest_stage(totals: Sequence[Derivative]) -> float:
    return min((longest(total.dtype) for total in totals if total is not None), default=math.inf)
