"""From the first, watchful derivative of a recording to one that has no doubt left in it.

`transform/special/kinks.py` says how a doubt arises. The limit is tried on the side where the
recorded path holds and then on the other, first with the masks of ties made anew and then with the
recorded ones. The first attempt that has a limit gives the result.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient import audit
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import Captured
from mpiad.gradient.special import coarse, conflicts, skipped, ties
from mpiad.gradient.special.limit import Approach, Derivatives, Failure, Found, Limit
from mpiad.gradient.special.nearby import Vicinity
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.typing import Array

# It takes the derivative for these inputs of the program, and is collective.
Compute = Callable[[list[Array], Care], Derivatives]


def of_a_recording(
    group: Group,
    invocation: Invocation,
    captured: Captured,
    first: Derivatives,
    compute: Compute,
    epsilon: float,
    is_of_inputs: bool,
    has_a_tolerance: bool,
) -> list[Array]:
    """Return the settled derivative, which at a true kink is that of one side. Collective.

    `is_of_inputs` is as for a `Limit`. If a kernel `has_a_tolerance`, the slope beyond it counts.
    """
    count = len(invocation.leaves)
    side = captured.side
    # A value whose derivative was lost would move with the arguments too.
    moving = [n for n, loss in enumerate(captured.losses) if n < count or loss]
    names = [*invocation.names, *(f"input {n} of rank {group.rank}" for n in moving[count:])]
    shared = [*invocation.is_replicated, *[False] * (len(moving) - count)]
    near = Vicinity(group, [captured.inputs[n] for n in moving], names, shared)

    def again(redecides: bool, variables: list[np.ndarray], care: Care) -> Derivatives:
        changed = dict(zip(moving, variables))
        changed |= dict.fromkeys(captured.switches, np.array(redecides))
        return compute([changed.get(n, x) for n, x in enumerate(captured.inputs)], care)

    if coarse.applies(epsilon):
        return _in_half_precision(group, near, first, partial(again, True), epsilon, side)

    mine = captured.program.has_solvers, captured.may_be_patched, has_a_tolerance
    has_solvers, may_be_patched, has_a_tolerance = np.any(group.gather(mine), axis=0).tolist()
    limit = Limit(group, near, first, is_of_inputs, epsilon, has_solvers, everywhere=side.redecides)

    def along(sign: int, redecides: bool, may_cancel: bool = False) -> Found | Failure:
        tolerance = side.tolerance * redecides
        approach = Approach(
            may_be_patched or redecides or may_cancel,
            tolerance,
            distrusts_closer=has_a_tolerance,
            moves_zeros_alone=side.is_kept_by_zeros,
        )
        at = partial(again, redecides)
        return limit.along(sign, at, lambda there: at(there, Care.SHAKEN).outcomes, approach)

    failures = set[Failure]()
    for redecides in (True, False) if side.has_masks else (False,):
        for sign in (side.sign, -side.sign):
            found = along(sign, redecides)
            if isinstance(found, Failure):
                failures.add(found)
                continue
            # The kinks may have taken other sides than the branches, so sides must not matter.
            if side.broken_at:
                other = along(-sign, redecides)
                if isinstance(other, Found) and not limit.agree(found.entries, other.entries):
                    raise Error(located(ties.MIXED, side.broken_at))
            has_skipped = redecides and limit.largest(found.distances)
            # `np.nan_to_num` and its kin look for NaN anew even in the literal program.
            if has_skipped and isinstance(literal := along(sign, False, may_cancel=True), Found):
                with np.errstate(all="ignore"):
                    known = side.tolerance, side.needed_at
                    return skipped.corrected(group, limit, found, literal, *known)
            return found.arrays
        if side.needed_at and Failure.JUMP not in failures:
            raise Error(located(conflicts.BREAKS, side.needed_at))
    # The function has no derivative there, and this is that of the branch that ran.
    if Failure.JUMP in failures:
        return first.completed(compute(captured.inputs, Care.PINNED))
    if audit.has_nan(group, first.arrays):
        raise audit.no_derivative()
    return first.arrays


def _in_half_precision(
    group: Group,
    near: Vicinity,
    first: Derivatives,
    again: Callable[[list[np.ndarray], Care], Derivatives],
    epsilon: float,
    side: ties.Side,
) -> list[Array]:
    # The recorded path holds on no side, so no entry of its derivative can be left standing.
    if side.needed_at:
        raise Error(located(conflicts.BREAKS, side.needed_at))

    def along(sign: int) -> list[Array] | None:
        with np.errstate(all="ignore"):
            return coarse.along(group, near, first, again, epsilon, sign, side.redecides)

    for sign in (side.sign, -side.sign):
        if (found := along(sign)) is None:
            continue
        other = along(-sign) if side.broken_at else None
        if other is not None and not coarse.agree(group, found, other):
            raise Error(located(ties.MIXED, side.broken_at))
        return found
    raise audit.no_derivative()
