"""Whether a recorded path that went through ties is also the path on some side of the arguments.

The probe computes the tied operands again at moved arguments. A tie that does not move, such as a
boundary value that is always zero, is harmless. One that moves breaks on one side, as `u > 0` does,
and the derivative is that of the other side. But the path holds on no side at all if a tie breaks
in every direction, as `a != 0` does, or if two ties need opposite sides, as `u > 0` and `u < 0` do
when both are false. That is an error, unless the ties made masks that can be made anew at moved
arguments.

A tie's *margin* is how far its operands are from changing the outcome, and is negative where the
tie breaks. A tie is *soft* if its mask can be made anew and *hard* if not. It is *thin* if it
breaks on all sides. `conflicts` looks for hard ties that no side keeps.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from mpiad.capture import Probe
from mpiad.errors import Site
from mpiad.gradient.special import conflicts
from mpiad.gradient.special.nearby import Direction, Vicinity
from mpiad.runtime.group import Group
from mpiad.typing import Array

_ROUNDINGS = 16
# A margin that does not shrink with the step is rounding, or that of two signs.
_SHORTER, _LEAST_GROWTH = 256, 8
_ZEROS_ALONE = 1e-24  # A step that is lost in any rounding.

MIXED = (
    "This test is tied, and the function also has a kink here, as abs and max do at a tie. "
    "mpiad cannot give both the\n"
    "same side. Write the choice with np.where or np.maximum, "
    "or start from arguments that are not so special. If the\n"
    "test has nothing to do with that kink, wrap what it tests in mpiad.constant(...)."
)

# It gives a probe's operands and outputs after a step along a direction, and is collective.
Run = Callable[[Direction, float], tuple[np.ndarray, list[Array]]]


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


def side(
    group: Group, probe: Probe, near: Vicinity, run_of: Callable[[Probe], Run], epsilon: float
) -> Side:
    """Return the side on which the fewest ties break, or raise if hard ones break on all.

    Collective.
    """
    ties = probe.ties
    step = 1e-4 if epsilon < 1e-10 else 1e-2
    if not any(group.gather(bool(ties.sites))):
        return Side()

    def anywhere(flags: np.ndarray) -> bool:
        return any(group.gather(bool(flags.any())))

    margins = _margins(probe, run_of(probe), epsilon)
    inward = near.inward()
    ahead = margins(inward, step)
    is_moving = (ahead != 0) & ~ties.can_be_redecided & ~ties.is_roving
    is_kept = not (anywhere(is_moving) and near.has_zeros()) or not anywhere(
        is_moving & (np.sign(margins(inward, _ZEROS_ALONE)) == -np.sign(ahead))
    )
    if not anywhere(ahead < 0):
        has_masks = anywhere((ahead > 0) & ties.can_be_redecided)
        return Side(has_masks=has_masks, is_kept_by_zeros=is_kept)
    behind = margins(inward, -step)
    shrinks = np.abs(ahead) > _LEAST_GROWTH * np.abs(margins(inward, step / _SHORTER))
    is_real = _by_line(ties.lines, shrinks | np.isin(np.abs(ahead), (1, 2)), ahead != 0)
    hard = is_real & ~ties.can_be_redecided
    # For each side, how many hard ties break, and how many of any kind.
    counts = [[np.sum((m < 0) & kind) for kind in (hard, is_real)] for m in (ahead, behind)]
    broken = group.sum(np.array(counts))
    if broken[:, 0].all():
        moved = ties.where(hard & ((ahead != 0) | (behind != 0)))
        _refuse_conflicts(group, probe, moved, near, run_of, step, epsilon)

    sign = 1 if tuple(broken[0]) <= tuple(broken[1]) else -1
    breaks = (ahead if sign > 0 else behind) < 0
    soft = breaks & is_real & ties.can_be_redecided
    is_thin = is_real & (ahead < 0) & (behind < 0) & ~(ties.is_roving & (ties.sense != 0))
    is_broken = breaks & hard & ~ties.is_only_counted & ~ties.is_tolerance
    lines = group.gather((ties.first(soft & is_thin), ties.first(is_broken)))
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


def _margins(probe: Probe, run: Run, epsilon: float) -> Callable[[Direction, float], np.ndarray]:
    """Return what gives the ties' margins after a step. That of a tie that stays is zero."""
    ties = probe.ties

    def margins(direction: Direction, step: float) -> np.ndarray:
        a, b = run(direction, step)[0][:, : len(ties.lines)]
        a = np.where(ties.is_of_a_nan, np.isfinite(a), a)
        with np.errstate(all="ignore"):
            margin = np.where(ties.sense == 0, -np.abs(a - b), ties.sense * (a - b))
            margin = np.where(ties.is_tolerance, np.minimum(margin, 0), margin)
            return np.where(np.abs(margin) > _ROUNDINGS * epsilon * np.abs(b), margin, 0)

    return margins


def _refuse_conflicts(
    group: Group,
    probe: Probe,
    lines: set[Site],
    near: Vicinity,
    run_of: Callable[[Probe], Run],
    step: float,
    epsilon: float,
) -> None:
    """Raise if no side keeps the hard ties of these lines, with all of their entries."""
    inward = near.inward()
    with group.together():
        is_sampled = probe.ties.on(lines) & probe.ties.is_roving
        whole = probe.with_all(lines) if probe.with_all and is_sampled.any() else probe
    margins = _margins(whole, run_of(whole), epsilon)

    def along(seed: int, sign: int) -> np.ndarray:
        return margins(near.random(seed) if seed else inward, sign * step)

    def tested(site: Site | None) -> list[Array]:
        with group.together():
            variant = probe.wrapped(site) if probe.wrapped else probe
        outputs = run_of(variant)(inward, 0)[1]
        return outputs if probe.wrapped else []

    as_recorded = cache(lambda: tested(None))

    def has_an_effect(site: Site) -> bool:
        pairs = zip(as_recorded(), tested(site))
        return any(group.gather(any(_differ(a, b, epsilon) for a, b in pairs)))

    ties = whole.ties
    hard = ties.on(lines) & ~ties.can_be_redecided & ~ties.is_roving
    conflicts.refuse(group, ties, hard, along, has_an_effect)


def _differ(a: Array, b: Array, epsilon: float) -> bool:
    """Return whether two arrays differ by more than rounding."""
    size = np.max(np.abs(a), where=np.isfinite(a), initial=0)
    return not np.allclose(a, b, rtol=0, atol=epsilon**0.75 * size, equal_nan=True)


def _by_line(lines: np.ndarray, votes: np.ndarray, voters: np.ndarray) -> np.ndarray:
    """Return, for each entry, whether at least half of its line's voters say yes."""
    return np.asarray(2 * np.bincount(lines, votes & voters) >= np.bincount(lines, voters))[lines]
