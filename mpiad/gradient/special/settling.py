"""From the first, watchful derivative of a recording to one that has no doubt left in it.

See `transform/kinks.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient import audit
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import Captured
from mpiad.gradient.special import coarse, ties
from mpiad.gradient.special.limit import Derivative, Failure, Limit
from mpiad.gradient.special.nearby import Neighbourhood
from mpiad.runtime.group import Group
from mpiad.transform import Care

Compute = Callable[[list[Any], Care], Derivative]  # From the program's inputs. It is collective.


def of_a_recording(
    group: Group,
    invocation: Invocation,
    captured: Captured,
    first: Derivative,
    compute: Compute,
    epsilon: float,
    is_of_inputs: bool,
) -> list[Any]:
    """Collective. At a true kink it is that of one side. `is_of_inputs` is as for a `Limit`."""
    count, side, failures = len(invocation.leaves), captured.side, set[Failure]()
    # A value whose derivative was lost would move with the arguments too.
    moving = [n for n, loss in enumerate(captured.losses) if n < count or loss]
    names = [*invocation.names, *(f"input {n} of rank {group.rank}" for n in moving[count:])]
    shared = [*invocation.is_replicated, *[False] * (len(moving) - count)]
    near = Neighbourhood(group, [captured.inputs[n] for n in moving], names, shared)
    inward = near.inward()

    def at(sign: int, redecides: bool, step: float) -> Derivative:
        changed = dict(zip(moving, near.moved(inward, sign * step)))
        changed |= dict.fromkeys(captured.switches, np.array(redecides))
        return compute([changed.get(n, x) for n, x in enumerate(captured.inputs)], Care.PINNED)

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
    has_solvers = any(group.gather(captured.program.has_solvers))
    limit = Limit(group, near, first, is_of_inputs, epsilon, has_solvers, everywhere=side.redecides)

    def along(sign: int, redecides: bool) -> list[np.ndarray] | Failure:
        return limit.along(partial(at, sign, redecides), redecides, side.tolerance * redecides)

    for redecides in (True, False) if side.has_masks else (False,):
        for sign in (side.sign, -side.sign):
            found = along(sign, redecides)
            if isinstance(found, Failure):
                failures.add(found)
                continue
            # The kinks may have taken other sides than the branches, so their sides must not
            # matter.
            if side.broken_at:
                other = along(-sign, redecides)
                if not isinstance(other, Failure) and not all(
                    group.gather(bool(limit.agree(found, other).all()))
                ):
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
