"""Whether a recorded path that went through ties is also the path on some side of the arguments.

The probe computes the tied operands again at moved arguments. A tie that does not move, such as a
boundary value that is always zero, is harmless. One that moves breaks on one side, as `u > 0` does,
and the derivative is that of the other side. But the path holds on no side at all if a tie breaks
in every direction, as `a != 0` does, or if two ties need opposite sides, as `u > 0` and `u < 0` do
when both are false. That is an error, unless the ties made masks that can be made anew at moved
arguments.

A tie's *margin* is how far its operands are from changing the outcome, and is negative where the
tie breaks. A tie is *soft* if its mask can be made anew and *hard* if not. It is *thin* if it
breaks on all sides.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np

from mpiad.capture import Probe
from mpiad.errors import Error, Site, located
from mpiad.gradient.special import convergence
from mpiad.gradient.special.nearby import Direction, Vicinity
from mpiad.runtime.group import Group

_ROUNDINGS = 16
# A margin that does not shrink with the step is rounding, or that of two signs.
_SHORTER, _LEAST_GROWTH = 256, 8
_ZEROS_ALONE = 1e-24  # A step that is lost in any rounding.
_MOST_DIRECTIONS = 12
_RESOLUTION = 1e-3  # Of the angle between the sides that two ties need.
_MOST_COMPARED = 10_000  # Of such sides, from each rank.

_FIX = (
    "\nTake the shortcut out, or start from arguments that are not so special. "
    "If the derivative is right on either\n"
    "side of the test, wrap what it tests in mpiad.constant(...)."
)
BREAKS = (
    "This test goes the way it did only at these very arguments, "
    "so the derivative of the path that ran is not the\n"
    "function's. It skips work or reuses a result where a value is exactly zero or unchanged."
    + _FIX
)
MIXED = (
    "This test is tied, and the function also has a kink here, as abs and max do at a tie. "
    "mpiad cannot give both the\n"
    "same side. Write the choice with np.where or np.maximum, "
    "or start from arguments that are not so special. If the\n"
    "test has nothing to do with that kink, wrap what it tests in mpiad.constant(...)."
)
_CONTRADICTS = (
    "This test is tied, and so is the one at {}. "
    "No change of the arguments lets both go the way they did,\n"
    "so the derivative of the path that ran is that of neither side. "
    "Make one the `else` of the other, write the\n"
    "choice with np.where or np.maximum, or start from arguments that are not so special. "
    "A rounding or a search is\n"
    "such a test if its point is on the edge of a cell. Look the value up with np.interp instead."
)

# The compared operands at the arguments moved by a step along a direction. It is collective.
Operands = Callable[[Direction, float], np.ndarray]


class Side(NamedTuple):
    """Where the recorded path holds. It is the same on all ranks."""

    sign: int = 1  # Of the inward direction.
    redecides: bool = False  # Whether masks have to be made anew there.
    has_masks: bool = False  # Whether any could be, on either side.
    tolerance: float = 0  # A step that gets out of those that have a tolerance.
    needed_at: Site | None = None  # A line whose mask, as recorded, holds on no side.
    # One whose branches, which cannot be taken anew, do not all hold on this side.
    broken_at: Site | None = None
    # Whether branches keep their sides if zeros move far less than all else.
    is_kept_by_zeros: bool = True


def side(group: Group, probe: Probe, near: Vicinity, operands: Operands, epsilon: float) -> Side:
    """Return the side on which the fewest ties break, or raise if hard ones break on all.

    Collective.
    """
    ties = probe.ties
    step = 1e-4 if epsilon < 1e-10 else 1e-2
    if not any(group.gather(bool(ties.sites))):
        return Side()

    def anywhere(flags: np.ndarray) -> bool:
        return any(group.gather(bool(flags.any())))

    def margins(direction: Direction, step: float) -> np.ndarray:
        """Return the ties' margins there. That of a tie which has not moved is zero."""
        a, b = operands(direction, step)[:, : len(ties.sites)]
        a = np.where(ties.is_of_a_nan, np.isfinite(a), a)
        with np.errstate(all="ignore"):
            margin = np.where(ties.sense == 0, -np.abs(a - b), ties.sense * (a - b))
            margin = np.where(ties.is_tolerance, np.minimum(margin, 0), margin)
            return np.where(np.abs(margin) > _ROUNDINGS * epsilon * np.abs(b), margin, 0)

    inward = near.inward()
    ahead = margins(inward, step)
    is_moving = (ahead != 0) & ~ties.can_be_redecided
    is_kept = not (anywhere(is_moving) and near.has_zeros()) or not anywhere(
        is_moving & (np.sign(margins(inward, _ZEROS_ALONE)) == -np.sign(ahead))
    )
    if not anywhere(ahead < 0):
        has_masks = anywhere((ahead > 0) & ties.can_be_redecided)
        return Side(has_masks=has_masks, is_kept_by_zeros=is_kept)
    behind = margins(inward, -step)
    shrinks = np.abs(ahead) > _LEAST_GROWTH * np.abs(margins(inward, step / _SHORTER))
    is_real = _by_line(ties.sites, shrinks | np.isin(np.abs(ahead), (1, 2)), ahead != 0)
    hard = is_real & ~ties.can_be_redecided
    # For each side, how many hard ties break, and how many of any kind.
    counts = [[np.sum((m < 0) & kind) for kind in (hard, is_real)] for m in (ahead, behind)]
    broken = group.sum(np.array(counts))
    if broken[:, 0].all():

        def at_random(seed: int, sign: int) -> np.ndarray:
            return margins(near.random(seed), sign * step)

        _refuse_hard_ties(group, probe, hard, [ahead, behind], at_random)

    sign = 1 if tuple(broken[0]) <= tuple(broken[1]) else -1
    breaks = (ahead if sign > 0 else behind) < 0
    soft = breaks & is_real & ties.can_be_redecided
    is_thin = is_real & (ahead < 0) & (behind < 0)
    is_broken = breaks & hard & ~ties.is_only_counted & ~ties.is_tolerance
    lines = group.gather((_first(ties.sites, soft & is_thin), _first(ties.sites, is_broken)))
    needed_at, broken_at = (next(filter(None, sites), None) for sites in zip(*lines))

    has_to_leave = soft & ties.is_tolerance

    def stays_inside(step: float) -> bool:
        return anywhere(has_to_leave & (margins(inward, sign * step) >= 0))

    tolerance = 0.0
    if anywhere(has_to_leave):  # The shortest step that is enough crosses the fewest other kinks.
        steps = step / 4.0 ** np.arange(10)
        tolerance = steps[bisect_left(steps[1:], True, key=stays_inside)]
    redecides = anywhere(soft)
    has_masks = anywhere(ties.can_be_redecided)
    return Side(sign, redecides, has_masks, tolerance, needed_at, broken_at, is_kept)


def _refuse_hard_ties(
    group: Group,
    probe: Probe,
    hard: np.ndarray,
    seen: list[np.ndarray],
    at: Callable[[int, int], np.ndarray],
) -> None:
    """Raise if a hard tie is thin, or if two need opposite sides.

    `seen` has the margins on both sides of the inward direction, and `at(seed, sign)` gives those
    of another direction.
    """
    ties = probe.ties
    # `a * b > 0` breaks along many directions, and `u == u.max()` holds for another entry in each.
    # For those, one entry that moves and holds is enough to show that the line has sides.
    is_pooled = ~ties.is_tolerance & ((ties.sense != 0) | ties.is_of_two_variables)
    for seed in range(1, _MOST_DIRECTIONS):
        breaks = np.array(seen) < 0
        has_sides = hard & np.any(seen, axis=0) & ~breaks.all(axis=0)
        lines = set[Site]().union(*group.gather(set(_where(ties.sites, has_sides))))
        line_has_sides = np.array([site in lines for site in ties.sites], bool)
        is_thin = hard & breaks.all(axis=0) & ~(is_pooled & line_has_sides)
        is_sure = any(group.gather(bool((is_thin & ~is_pooled).any())))
        if seed > 3 and (is_sure or not any(group.gather(bool(is_thin.any())))):
            break
        seen += [at(seed, 1), at(seed, -1)]
    with group.together():
        if site := _first(ties.sites, is_thin & ties.ends_loop):
            raise Error(located(convergence.STOPPED_EARLY, site))
        if site := _first(ties.sites, is_thin):
            raise Error(located(BREAKS, site))
    ahead, behind = np.array(seen[0:8:2]), np.array(seen[1:8:2])
    bends, slopes = ahead + behind, ahead - behind
    is_linear = hard & (ties.sense != 0) & ~ties.is_tolerance
    is_linear &= np.linalg.norm(bends, axis=0) < 0.01 * np.linalg.norm(slopes, axis=0)
    _refuse_opposites(group, slopes.T[is_linear], _where(ties.sites, is_linear))


def _refuse_opposites(group: Group, normals: np.ndarray, sites: list[Site]) -> None:
    """Raise if two ties need opposite sides, which they do if their normals are opposite.

    Each row of `normals` has the slopes of one tie's margin along the same few directions.
    """
    normals = normals / np.linalg.norm(normals, axis=1, keepdims=True) / _RESOLUTION
    distinct = np.unique(np.round(normals, 2), axis=0, return_index=True)[1][:_MOST_COMPARED]
    mine, lines = normals[distinct], [sites[row] for row in distinct]
    by_rank, their_lines = zip(*group.gather((mine, lines)))
    everyones = np.concatenate(by_rank)
    with group.together():
        for offset in (0, 0.5) if lines else ():  # A pair may lie across the edge of a cell.
            cells = _cells(offset - everyones)
            order = np.argsort(cells)
            others = order.take(np.searchsorted(cells[order], _cells(offset + mine)), mode="clip")
            is_opposed = np.linalg.norm(mine + everyones[others], axis=1) < 0.01
            if site := _first(lines, is_opposed):
                other_site = list(chain(*their_lines))[others[is_opposed.argmax()]]
                raise Error(located(_CONTRADICTS.format(other_site), site))


def _cells(normals: np.ndarray) -> np.ndarray:
    """Return the number of the cube of side 1 that each row lies in."""
    return np.asarray(np.floor(normals) @ (4 / _RESOLUTION) ** np.arange(normals.shape[1]))


def _by_line(sites: list[Site], votes: np.ndarray, voters: np.ndarray) -> np.ndarray:
    """Return, for each entry, whether at least half of its line's voters say yes."""
    numbers: dict[Site, int] = {}
    lines = np.array([numbers.setdefault(site, len(numbers)) for site in sites], int)
    return np.asarray(2 * np.bincount(lines, votes & voters) >= np.bincount(lines, voters))[lines]


def _where(sites: list[Site], flags: np.ndarray) -> list[Site]:
    return [sites[entry] for entry in np.flatnonzero(flags)]


def _first(sites: list[Site], flags: np.ndarray) -> Site | None:
    return sites[int(flags.argmax())] if flags.any() else None
