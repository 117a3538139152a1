"""Equations that find the cell of a table in which a point lies, and the points on cells' edges.

A lookup that is linear in each cell has a kink at each edge, although no primitive shows one: the
cell's number comes from a rounding or a search, and has no derivative.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import chance, compat
from mpiad.compat import Program
from mpiad.transform.analysis.dataflow import equations
from mpiad.transform.rewriting import State

_FINDING = {"floor", "ceil", "round", "floor_divide", "searchsorted", "convert_element_type"}


class Lookup(NamedTuple):
    """A lookup whose ties may be due to chance."""

    sample: jax.Array  # Of its points.
    senses: jax.Array  # For a point on an edge, the side of that on which its cell is. Else zero.


def finds_a_cell(eqn: JaxprEqn) -> bool:
    name = _name(eqn)
    if name not in _FINDING:
        return False
    first, result = (compat.shape_of(atom.aval) for atom in (eqn.invars[0], eqn.outvars[0]))
    if name == "searchsorted":
        is_plain = len(eqn.invars) == 2 and first.ndim == 1 and first.size > 0
        types = [compat.shape_of(atom.aval).dtype for atom in eqn.invars]
        return is_plain and jnp.issubdtype(jnp.result_type(*types), jnp.floating)
    is_rounded = name != "convert_element_type" or jnp.issubdtype(result.dtype, jnp.integer)
    return is_rounded and jnp.issubdtype(first.dtype, jnp.floating)


def empty_accounts(program: Program) -> State:
    """Return the credit for chance ties that the program's lookups start with."""
    accounts = [n for n in map(_account, filter(finds_a_cell, equations(program))) if n is not None]
    # None is an empty pytree, so a loop carries nothing for it.
    return tuple(
        np.float32(0) if n in accounts else None for n in range(max(accounts, default=-1) + 1)
    )


def edges(
    eqn: JaxprEqn,
    operands: Sequence[jax.Array],
    cell: jax.Array,
    credits: State,
    earlier: list[Lookup],
) -> tuple[jax.Array, jax.Array, State]:
    """Return a margin that moves with each point's distance to an edge, and which are tied.

    The last result is the credit that is left. The lookup is added to the `earlier` ones.
    """
    name = _name(eqn)
    points, widths = jnp.asarray(operands[name == "searchsorted"]), jnp.ones(cell.shape, np.float32)
    if name == "searchsorted":
        table = jnp.asarray(operands[0])
        below, above = (table.at[n].get(mode="clip") for n in (jnp.maximum(cell - 1, 0), cell))
        margin, widths = points - jnp.where(points == below, below, above), above - below
        sense = jnp.where(points == below, 1, -1)
    elif name == "floor_divide":
        margin = points - cell * operands[1]
        points, sense = points / operands[1], jnp.array(1)
    else:
        margin = points - cell.astype(points.dtype)
        is_above = {"floor": True, "ceil": False, "round": margin < 0}.get(name, points > 0)
        sense = jnp.where(jnp.asarray(is_above), 1, -1)
    is_tied = abs(margin) == 0.5 if name == "round" else margin == 0
    if name == "convert_element_type":
        is_tied &= cell != 0  # It rounds towards zero, so that is no edge.
    if (account := _account(eqn)) is not None:
        points, widths = lax.stop_gradient((points, widths.astype(np.float32)))
        rate = chance.credit_per_point(jnp, chance.sample(points), chance.sample(widths))
        lookup = Lookup(chance.sample(points), is_tied * sense.astype(np.int8))
        is_tied, left = chance.counted(jnp, points, is_tied, credits[account] + rate * points.size)
        credits = (*credits[:account], left, *credits[account + 1 :])
        for other in earlier[-chance.COMPARED :]:
            if (
                other.senses.shape == lookup.senses.shape
                and other.sample.size == lookup.sample.size
            ):
                orientation = chance.orientation(jnp, lookup.sample, other.sample).astype(np.int8)
                is_tied |= lookup.senses * other.senses * orientation < 0
        earlier.append(lookup)
    return margin, is_tied, credits


def _account(eqn: JaxprEqn) -> int | None:
    """Return the account that pays for a lookup's chance ties, if it can have any."""
    points = compat.shape_of(eqn.invars[_name(eqn) == "searchsorted"].aval)
    count = compat.shape_of(eqn.outvars[0].aval).size
    is_rounded = jnp.issubdtype(points.dtype, jnp.floating) and chance.is_possible(points.dtype)
    return chance.account(count) if is_rounded and count else None


def _name(eqn: JaxprEqn) -> str:
    """Return the name of the primitive, or of the function of JAX's that is called."""
    name: str = eqn.primitive.name
    is_a_call = name == "jit" and eqn.params["name"] in ("floor_divide", "searchsorted")
    return (
        eqn.params["name"]
        if is_a_call and compat.is_of_jax(next(compat.sub_programs(eqn)))
        else name
    )
