"""Equations that find the cell of a table in which a point lies, and the points on cells' edges.

A lookup that is linear in each cell has a kink at each edge, although no primitive shows one: the
cell's number comes from a rounding or a search, and has no derivative.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.thresholds import CHANCE_TIES


def finds_a_cell(eqn: JaxprEqn) -> bool:
    name = _name(eqn)
    if name not in ("floor", "ceil", "floor_divide", "searchsorted", "convert_element_type"):
        return False
    first, result = (compat.shape_of(atom.aval) for atom in (eqn.invars[0], eqn.outvars[0]))
    if name == "searchsorted":
        is_plain = len(eqn.invars) == 2 and first.ndim == 1 and first.size > 0
        types = [compat.shape_of(atom.aval).dtype for atom in eqn.invars]
        return is_plain and jnp.issubdtype(jnp.result_type(*types), jnp.floating)
    is_rounded = name != "convert_element_type" or jnp.issubdtype(result.dtype, jnp.integer)
    return is_rounded and jnp.issubdtype(first.dtype, jnp.floating)


def edges(
    eqn: JaxprEqn, operands: Sequence[jax.Array], cell: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return a margin that moves with each point's distance to an edge, and which are on one."""
    name = _name(eqn)
    if name == "searchsorted":
        table, points = map(jnp.asarray, operands)
        below, above = (points - table.at[n].get(mode="clip") for n in (abs(cell - 1), cell))
        margin = jnp.where(below == 0, below, above)
    elif name == "floor_divide":
        margin = operands[0] - cell * operands[1]
    else:
        margin = operands[0] - cell.astype(jnp.result_type(operands[0]))
    is_tied = margin == 0
    if name == "convert_element_type":
        is_tied &= cell != 0  # It rounds towards zero, so that is no edge.
    if margin.dtype.itemsize < 8:
        is_tied &= jnp.sum(is_tied) >= CHANCE_TIES * is_tied.size
    return margin, is_tied


def _name(eqn: JaxprEqn) -> str:
    """Return the name of the primitive, or of the function of JAX's that is called."""
    name: str = eqn.primitive.name
    if name == "jit" and compat.is_of_jax(next(compat.sub_programs(eqn))):
        name = eqn.params["name"]
    return name
