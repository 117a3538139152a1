"""The pass that makes the long blocking reductions of a traced program in slices.

`rules/collectives.py` says when a reduction is long. The recorder does the same as it records.
"""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from mpiad import rules
from mpiad.compat import Program
from mpiad.mpi_table import POSTS
from mpiad.rules import RULES, BlockShapes, Collective, Context, SlicedReduction
from mpiad.rules.agreement import balance, checksums
from mpiad.transform.analysis.dataflow import equations
from mpiad.transform.rewriting import Rewriter


def with_sliced_reductions(program: Program) -> Program:
    """The same program, whose derivatives do not need all ranks' operands of a long reduction."""
    return _Slicing().rewritten(program) if any(map(_is_sliced, equations(program))) else program


def _is_sliced(eqn: JaxprEqn) -> bool:
    call: Collective | None = eqn.params.get("collective")
    if call is None or not call.is_blocking or not RULES[eqn.primitive].is_active(eqn):
        return False
    return call.is_long(len(eqn.params["comm"].members))


class _Slicing(Rewriter):
    """The post becomes that of the first collective, and the wait does all the rest."""

    keeps_checkpoints = True

    def equation(self, eqn: JaxprEqn, operands: list[Any]) -> list[jax.Array]:
        if not _is_sliced(eqn):
            return super().equation(eqn, operands)
        comm = eqn.params["comm"]
        context = Context(comm, eqn.params["site"])
        slices = SlicedReduction(eqn.params["collective"], comm.rank, len(comm.members))
        spreading = _checked(slices)
        if RULES[eqn.primitive].name in POSTS:
            return [rules.icollective(context, operands[1], spreading)]
        _, request, x = operands
        rows = rules.wait_collective(context, request, x, spreading)
        return [rules.collect(context, slices.reduced(rows), slices.returning)]


def _checked(slices: SlicedReduction) -> Collective:
    """The first collective, which fails unless all ranks make the same reduction.

    Each rank's checksum is balanced against that of the next, around a ring.
    """
    reduction, rank, size = slices
    terms, _ = checksums(reduction, rank, None)
    ring = balance(rank, [((rank + 1) % size, terms)], [((rank - 1) % size, terms)])
    return slices.spreading._replace(shapes=BlockShapes(edges=ring))
