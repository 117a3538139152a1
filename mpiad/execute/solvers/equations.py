"""Which of a solver's unknowns a residual determines, and whether the solver's result solves it.

The residual is evaluated at a few random points near the solution. That sorts the entries of the
result:

- An entry with an equation is an unknown of the linear systems. Rows that never change, such as
  zeros in the place of ghost cells, are no equations. If the residual is smaller than the result,
  it belongs to the entries that it does not overwrite, or else to the middle.
- An entry that the residual overwrites, as a halo exchange does, has the derivative of what is
  written there, provided that the solver has left the same value in it.
- Any other entry is not determined. It is an error for the objective to depend on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.errors import Site
from mpiad.execute.solvers import copies
from mpiad.execute.solvers.residual import Residual, Runner
from mpiad.execute.solvers.vectors import Packing, Ranks
from mpiad.runtime.mpi import MPI
from mpiad.typing import Array

DECAYED = 1e-2  # A solve is judged as if its sizes were at least this share of the `Peak`.
_STEP = 1e-2
_ROUNDINGS = 100
# A solution and a residual that are both below this may be what an absolute tolerance left of zero.
_NOTHING = 1e-9
_NO_MATCH = (
    "mpiad cannot tell which entries of the solver's result the residual's equations belong to."
    " The result has the\n"
    "shapes {}, and the residual {}."
    " Return arrays of the result's shapes, with zeros where there is no equation."
)
_NO_EQUATIONS = (
    "The residual does not depend on its first argument, which is the solver's result."
    " Compute it from that."
)
NOT_SMALL = (
    "The solver's result does not solve the residual:"
    " its relative error is {:.1e}, and tol={:g}.\n"
    "If the solver stops that early, tighten its tolerance,"
    " or pass a larger tol= to mpiad.implicit. Otherwise check\n"
    "that the residual has the solver's equations."
    " It gets the result, and the arguments as they were before the call."
)


class Solution(NamedTuple):
    """What is known of one call of a solver."""

    site: Site
    u: list[ndarray]
    r: list[ndarray]
    # What the residual has added to its copy of the unknowns, flattened. None if nothing.
    gaps: ndarray | None
    tolerance: float
    # From a right-hand side in the unknowns' shapes, roughly the transposed system's solution in
    # the residual's.
    transposed: Callable[[list[ndarray]], Sequence[Array]] | None
    is_krylov: bool  # Whether the solver changes its start only within the range of the Jacobian.


@dataclass
class Peak:
    """The largest sizes among the solves of one line so far.

    Where a solution decays in time, an absolute tolerance ends up leaving a residual that is small
    only against these.
    """

    terms: float = 0
    entry: float = 0


class Equations(NamedTuple):
    """What `examine` has found. `fault` is the text of an error, or empty."""

    rows: ndarray | slice  # Of the residual.
    columns: ndarray | slice  # For each of those, its unknown.
    refreshed: ndarray  # The entries that are overwritten with the value that they had.
    stale: ndarray  # Those that are overwritten with another.
    free: ndarray  # Those that are neither overwritten nor unknowns.
    copies: copies.Copies | None
    multiplicities: ndarray | int  # For each equation, the ranks that have it.
    fault: str


def examine(
    ranks: Ranks,
    residual: Residual,
    runner: Runner,
    solution: Solution,
    peak: Peak,
    parameters: Sequence[Array],
    epsilon: float,
) -> Equations:
    """Sort the entries of a solver's result, and check that it is a solution. It is collective."""
    unknowns = residual.unknowns
    u = unknowns.pack(solution.u)
    generator = np.random.default_rng([1, MPI.COMM_WORLD.rank])
    scale = ranks.largest(u)
    moved = [np.array(True), *parameters[1:]]
    base = runner.at(u, parameters).r

    # The points are exact in the unknowns' own precision, so that an entry which is left alone
    # comes back as it was.
    near = unknowns.pack(unknowns.unpack(_shifted(u, 1e-3 * scale or 1, generator)))
    far = unknowns.pack(unknowns.unpack(_shifted(u, scale + 1, generator)))
    r_near, after, _ = runner.at(near, moved)
    r_far = runner.at(far, moved).r
    is_overwritten = after != near
    is_live = (r_near != base) | (r_far != base)
    has_equations = ranks.any(is_live.any())
    # A row that changes with the parameters alone makes the system singular.
    if ranks.any(not is_live.all()):
        is_live |= runner.at(far, shifted_parameters(residual, parameters, generator)).r != base

    places = _places(residual.unknowns, residual.equations, is_overwritten, bool(is_live.all()))
    fault = "" if has_equations or not ranks.any(u.size) else _NO_EQUATIONS
    if places is None:
        shapes = ([shape for shape, _ in each.types] for each in (unknowns, residual.equations))
        fault = _NO_MATCH.format(*shapes)
        places = np.zeros(len(base), int)
        is_live = np.zeros_like(is_live)
    rows, columns = np.flatnonzero(is_live), places[is_live]
    is_unknown = np.zeros(len(u), bool)
    is_unknown[columns] = True
    # Where all is zero, a solver that never fills its ghost cells looks like one that does.
    limit = 10 * np.clip(solution.tolerance, epsilon, 1e-2) * scale
    agrees = np.abs(np.zeros(len(u)) if solution.gaps is None else solution.gaps) < limit
    refreshed = np.flatnonzero(is_overwritten & agrees & ~is_unknown)
    stale = np.flatnonzero(is_overwritten & ~agrees & ~is_unknown)
    free = np.flatnonzero(~is_overwritten & ~is_unknown)

    marks = np.column_stack([np.where(r != base, r.real + r.imag, np.nan) for r in (r_near, r_far)])
    shared = copies.find(ranks, marks[rows], u[columns].real, limit)
    multiplicities = shared.summed(np.ones(len(rows))) if shared else 1

    # For a linear system, scaling the solution shows the right-hand side, and a random change shows
    # the rounding.
    scaled = runner.at((1 + _STEP) * u, moved).r
    size = ranks.largest(residual.equations.pack(solution.r))
    terms = ranks.largest(_finite(scaled - base) / _STEP)
    noise = ranks.largest(_finite(r_near - base) / _STEP)
    peak.terms = max(peak.terms, terms)
    peak.entry = max(peak.entry, scale)
    allowed = solution.tolerance * max(terms, DECAYED * peak.terms) + _ROUNDINGS * epsilon * noise
    is_small = size <= allowed
    # A warm start may have left this much of a solution that is now zero.
    if size and is_nothing(size, scale):
        is_small |= ranks.largest(runner.at(0 * u, moved).r) <= _STEP * size
    if not is_small and np.isfinite(solution.tolerance):
        fault = fault or NOT_SMALL.format(size / terms if terms else np.inf, solution.tolerance)
    is_plain = len(rows) == len(base) == len(u)
    return Equations(
        slice(None) if is_plain else rows,
        slice(None) if is_plain else columns,
        refreshed,
        stale,
        free,
        shared,
        multiplicities,
        fault,
    )


def shifted_parameters(
    residual: Residual, parameters: Sequence[Array], generator: np.random.Generator
) -> list[Array]:
    pairs = zip(parameters[1:], residual.is_active[1:])
    return [
        np.array(True),
        *(_shifted(np.asarray(x), 1, generator) if flag else x for x, flag in pairs),
    ]


def _shifted(x: ndarray, size: float, generator: np.random.Generator) -> ndarray:
    shift = _STEP * (np.abs(x) + size) * generator.uniform(0.5, 1.5, x.shape)
    return np.asarray(x + shift, x.dtype)


def is_nothing(*sizes: float) -> bool:
    return all(size <= _NOTHING for size in sizes)


def _finite(x: ndarray) -> ndarray:
    return x[np.isfinite(x)]


def _places(
    unknowns: Packing, equations: Packing, is_overwritten: ndarray, all_count: bool
) -> ndarray | None:
    """The unknown that each entry of the residual belongs to. Arrays pair up in order."""
    places = [np.zeros(0, int)]
    remaining = iter(zip(unknowns.parts, unknowns.types))
    for part, (shape, _) in zip(equations.parts, equations.types):
        size = part.stop - part.start
        found = next((pair for pair in remaining if pair[0].stop - pair[0].start >= size), None)
        inside = found and _inside(found[1][0], shape, is_overwritten[found[0]])
        if found is None or inside is None:
            # One vector for several arrays, or the reverse. If all are equations, any order gives
            # the same system.
            is_square = all_count and unknowns.size == equations.size
            return np.arange(unknowns.size) if is_square else None
        places.append(found[0].start + inside)
    return np.concatenate(places)


def _inside(
    outer: tuple[int, ...], inner: tuple[int, ...], is_overwritten: ndarray
) -> ndarray | None:
    """Where an array of the `inner` shape lies: everywhere, off the ghosts, or in the middle."""
    positions, size = np.arange(len(is_overwritten)), np.prod(inner, dtype=int)
    if size == len(positions):
        return positions
    if size == np.count_nonzero(~is_overwritten):
        return positions[~is_overwritten]
    if len(outer) != len(inner) or any(a < b or (a - b) % 2 for a, b in zip(outer, inner)):
        return None
    middle = tuple(slice((a - b) // 2, (a + b) // 2) for a, b in zip(outer, inner))
    return positions.reshape(outer)[middle].ravel()
