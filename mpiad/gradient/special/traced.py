"""Settling and checking the derivative of a traced function. All of it is collective.

Unlike a recording, a traced program makes its decisions anew wherever it runs. So it needs no
probe: running it at moved arguments shows what the function does there. If it computes in half
precision, what runs there is its wide form (`transform/special/widening.py`), which gives
derivatives in single precision.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache

import numpy as np

from mpiad import transform
from mpiad.compat import Program
from mpiad.errors import Error, Site, located
from mpiad.gradient.special.differences import Claim
from mpiad.gradient.special.limit import Approach, Derivatives, Failure, Limit
from mpiad.gradient.special.nearby import Vicinity
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.transform.special.widening import wide_dtype
from mpiad.typing import Array

_SINGLE = float(np.finfo(np.float32).eps)
# An epsilon by which a few percent pass, which is about all that half precision can tell.
_WIDENED = 1e-5
_NOISY = 1e-3  # Two sides this close differ by rounding, and their mean is better than either.
_SKIPS = (
    "The derivative of the path that ran is {:.1e} off, relative to differences. "
    "This is the function's first loop or\n"
    "choice that tests active data. Such a test may skip work at zeros, "
    "or end a solver whose result has converged\n"
    "and whose derivative has not, as after a warm start. "
    "Take the shortcut out, or give the solver its derivative\n"
    "with lax.custom_linear_solve or jax.custom_vjp. "
    "If the path should count as fixed, test mpiad.constant(...)."
)


def is_widened(epsilon: float) -> bool:
    """Return whether a program with this rounding error runs in its wide form when it is moved."""
    return epsilon > _SINGLE


def wide(arrays: Sequence[Array]) -> list[np.ndarray]:
    """Return the arrays in single precision at least."""
    return [np.asarray(x, wide_dtype(x.dtype)) for x in map(np.asarray, arrays)]


def settled(
    group: Group,
    near: Vicinity,
    first: Derivatives,
    again: Callable[[list[np.ndarray], Care], Derivatives],
    outcomes_at: Callable[[list[np.ndarray]], int],
    epsilon: float,
    has_shortcut: bool,
    program: Program,
    is_of_inputs: bool = True,
    can_shake: bool = True,
) -> list[Array]:
    """Return the settled derivative, from a `first`, watchful one that is not finite.

    `again` takes the derivative at any leaves, and `outcomes_at` gives the shaken program's
    checksum. At a true kink the result is JAX's if that fits between two opposite sides, and else
    that of one side. A NaN that is the function's own is returned, since loss scaling needs it. In
    half precision a derivative that `has_shortcut` is taken again as a whole, so that differences
    can check it.
    """

    def at(leaves: list[np.ndarray], care: Care) -> Derivatives:
        # The watched program is not widened.
        care = Care.SHAKEN if is_coarse and care is Care.WATCHFUL else care
        return again(leaves, care)

    is_coarse = is_widened(epsilon)
    here = cache(lambda: at(near.moved(near.inward(), 0), Care.PINNED))
    watchful = wide(first.arrays)
    if is_coarse:
        arrays = (np.where(has_shortcut & np.isfinite(x), np.nan, x) for x in watchful)
        first = first._replace(outputs=here().outputs, arrays=list(arrays))
        epsilon = _SINGLE
    limit = Limit(group, near, first, is_of_inputs, epsilon, is_confined=has_shortcut)
    mine = transform.may_be_patched(program), transform.has_a_tolerance(program), can_shake
    patches, tolerances, shakes = zip(*group.gather(mine))
    # The slope that counts is the one beyond a tolerance. In half precision, only shaking shows
    # whether a point is too close to break a tie.
    distrusts_closer = any(tolerances) or (is_coarse and not all(shakes))
    approach = Approach(any(patches), distrusts_closer=distrusts_closer, can_shake=all(shakes))
    found = [limit.along(sign, at, outcomes_at, approach) for sign in (1, -1)]
    sides = [side.arrays for side in found if not isinstance(side, Failure)]
    if not sides and Failure.JUMP not in found:
        return list(watchful)
    usual = first.completed(here())
    if not sides:
        return usual
    one, other, chosen = map(limit.entries, (sides[0], sides[-1], usual))
    with np.errstate(all="ignore"):
        tolerance = 10 * epsilon**0.4 * np.abs(one)
        mean, gap = (one + other) / 2, np.abs(one - other)
        is_between = np.abs(chosen - mean) <= gap / 2 + tolerance
        if all(group.gather(bool(is_between.all()))):
            return usual
        # Beside corrected entries, JAX's stand only if they are halves or are all of one side.
        # Its shares of a tie among many would no longer add up.
        is_kink = gap > np.maximum(tolerance, _NOISY * np.abs(one))
        is_uneven = is_kink & ~(np.abs(chosen - mean) <= tolerance)
        misses = [np.any(is_uneven & ~(np.abs(chosen - x) <= _NOISY * gap)) for x in (one, other)]
        stands = not group.sum(np.array(misses, int)).all()
        found_here = np.where(is_kink, chosen if stands else one, mean)
        # JAX's entry has no error of extrapolation.
        return limit.filled(np.where(np.abs(chosen - found_here) <= tolerance, chosen, found_here))


class Judge(Enum):
    """What has the last word on a derivative that differs from central differences.

    Differences move what a program holds fixed with `lax.stop_gradient`.
    """

    DIFFERENCES = auto()
    SLOPES = auto()  # The derivatives nearby.
    # Those, which a solver spoils too. So the released program's must also match the differences.
    RELEASED = auto()


def judge(group: Group, program: Program, arguments: int) -> Judge:
    active = [n < arguments for n in range(len(program.in_avals))]
    mine = (
        transform.holds_values_fixed(program, active),
        transform.has_a_shortcut_in_a_loop(program, active),
        transform.may_be_released(program, active),
    )
    holds, loops, may_release = zip(*group.gather(mine))
    if any(holds) and not any(loops):
        return Judge.SLOPES
    return Judge.RELEASED if any(holds) and all(may_release) else Judge.DIFFERENCES


def check_shortcut(
    group: Group,
    site: Site,
    claim: Claim,
    epsilon: float,
    find_judge: Callable[[], Judge],
    at: Callable[[float, Care], Claim],
) -> None:
    """Raise if a decision of the kinds in `transform/special/shortcuts.py` has spoiled the claim.

    `at` makes the claim after a step, with a care.
    """
    epsilon = _WIDENED if is_widened(epsilon) else epsilon

    def by_the_slope_there(step: float) -> np.ndarray:
        return step * (at(step, Care.PINNED) if step else claim).slopes

    def error_of(claim: Claim) -> float:
        return claim.error(group, epsilon, is_at_a_kink=False, may_jump=True)

    with np.errstate(all="ignore"):
        error = error_of(claim)
        chosen = find_judge() if error else Judge.DIFFERENCES
        if chosen is Judge.RELEASED:
            released = at(0, Care.RELEASED)._replace(values=claim.values)
            if not np.isfinite(released.size) or error_of(released):
                chosen = Judge.DIFFERENCES
        if chosen is not Judge.DIFFERENCES:
            error = error_of(claim._replace(values=by_the_slope_there))
    if error:
        raise Error(located(_SKIPS.format(error), site))
