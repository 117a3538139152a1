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
from mpiad.gradient.special import coarse, ties
from mpiad.gradient.special.limit import Approach, Derivatives, Failure, Limit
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
    inward = near.inward()

    def at(sign: int, redecides: bool, step: float, care: Care = Care.PINNED) -> Derivatives:
        changed = dict(zip(moving, near.moved(inward, sign * step)))
        changed |= dict.fromkeys(captured.switches, np.array(redecides))
        return compute([changed.get(n, x) for n, x in enumerate(captured.inputs)], care)

    if coarse.applies(epsilon):
        # The recorded path holds on no side, so no entry of its derivative can be left standing.
        if side.needed_at:
            raise Error(located(ties.BREAKS, side.needed_at))
        arrays = coarse.settled(
            group, first, lambda sign, step: at(sign, step > 0, step), epsilon, side.redecides
        )
        if audit.has_nan(group, arrays):
            raise audit.no_derivative()
        return arrays

    mine = captured.program.has_solvers, captured.may_be_patched, has_a_tolerance
    has_solvers, may_be_patched, has_a_tolerance = np.any(group.gather(mine), axis=0).tolist()
    limit = Limit(group, near, first, is_of_inputs, epsilon, has_solvers, everywhere=side.redecides)

    def along(sign: int, redecides: bool) -> list[Array] | Failure:
        tolerance = side.tolerance * redecides
        approach = Approach(
            may_be_patched or redecides,
            tolerance,
            may_come_closer=not (tolerance or has_a_tolerance),
            moves_zeros_alone=side.is_kept_by_zeros,
        )
        return limit.along(partial(at, sign, redecides), approach)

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
                if not isinstance(other, Failure) and not limit.agree(found, other):
                    raise Error(located(ties.MIXED, side.broken_at))
            return found
        if side.needed_at and Failure.JUMP not in failures:
            raise Error(located(ties.BREAKS, side.needed_at))
    # The function has no derivative there, and this is that of the branch that ran.
    if Failure.JUMP in failures:
        return first.completed(compute(captured.inputs, Care.PINNED))
    if audit.has_nan(group, first.arrays):
        raise audit.no_derivative()
    return first.arrays
