"""Loops that swap or rotate buffers.

XLA copies every carry that changes its place, unless the loop is unrolled until all are back where
they were.
"""

from collections.abc import Sequence

from jax.extend.core import Var

from mpiad import compat
from mpiad.compat import PlainCall, Program, Scan
from mpiad.transform.analysis.dataflow import Atom

_LONGEST_PERIOD = 4
# Their result can take the memory of an operand of its shape.
_IN_PLACE = {"add", "add_any", "copy", "dynamic_update_slice", "scatter", "scatter-add", "sub"}


def period(scan: Scan, smallest: int) -> int:
    """How far to unroll a scan: the number of carries that take each other's places.

    Only carries with at least `smallest` elements count. It is one if none move.
    """
    places = [
        n if getattr(aval, "size", 0) >= smallest else None
        for n, aval in enumerate(scan.body.out_avals)
    ]
    inputs = [*[None] * scan.consts, *places[: scan.carries]]
    groups = {place: {place} for place in range(scan.carries)}
    for place, origin in enumerate(_origins(scan.body, inputs)[: scan.carries]):
        if origin is not None:
            group = groups[place] | groups[origin]
            groups |= dict.fromkeys(group, group)
    longest = max(map(len, groups.values()), default=1)
    return longest if longest <= _LONGEST_PERIOD and scan.length >= 2 * longest else 1


def _origins(program: Program, inputs: list[int | None]) -> list[int | None]:
    """The input whose memory each result would have, if any."""
    origins: dict[Var, int | None] = dict(zip(program.jaxpr.invars, inputs))

    def read(atoms: Sequence[Atom]) -> list[int | None]:
        return [origins.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    for eqn in program.jaxpr.eqns:
        if isinstance(call := compat.structure(eqn), PlainCall):
            origins.update(zip(eqn.outvars, _origins(call.body, read(eqn.invars))))
        elif eqn.primitive.name in _IN_PLACE:
            alike = [atom for atom in eqn.invars if atom.aval == eqn.outvars[0].aval]
            known = (origin for origin in read(alike) if origin is not None)
            origins[eqn.outvars[0]] = next(known, None)
    return read(program.jaxpr.outvars)
