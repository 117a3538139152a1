"""From a first, watchful derivative to one that has no doubt left in it. See `transform/kinks.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient import audit, ties
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.capture import Captured
from mpiad.gradient.limit import Derivative, Failure, Limit
from mpiad.gradient.nearby import Neighbourhood
from mpiad.runtime.team import Team
from mpiad.transform import Care

Compute = Callable[[list[Any], Care], Derivative]  # From the program's inputs. It is collective.

_SAME = 1e-4  # Two sides' derivatives that differ by less, relative to the largest, are the function's.


class Settling:
    """Methods are collective."""

    def __init__(
        self, team: Team, invocation: Invocation, captured: Captured, epsilon: float, compute: Compute
    ) -> None:
        self._team, self._captured, self._epsilon, self._compute = team, captured, epsilon, compute
        count = len(invocation.leaves)
        # A value whose derivative was lost would move with the arguments too.
        self._moving = [n for n, loss in enumerate(captured.losses) if n < count or loss]
        names = [*invocation.names, *(f"input {n} of rank {team.rank}" for n in self._moving[count:])]
        shared = [*invocation.is_replicated, *[False] * (len(self._moving) - count)]
        self._near = Neighbourhood(team, [captured.inputs[n] for n in self._moving], names, shared)
        self._direction = self._near.inward()

    def of_a_recording(self, first: Derivative, is_of_inputs: bool) -> list[Any]:
        """At a true kink it is that of one side. `is_of_inputs` if it has an array for each input that moves."""
        side, failures = self._captured.side, set[Failure]()
        limit = self._limit(first, is_of_inputs, everywhere=side.redecides)
        for redecides in (True, False) if side.has_masks else (False,):
            for sign in (side.sign, -side.sign):
                found = limit.along(self._at(sign, redecides), must_be_wide=redecides and side.is_wide)
                if not isinstance(found, Failure):
                    return found
                failures.add(found)
            if side.needed_at and Failure.JUMP not in failures:
                raise Error(located(ties.BREAKS, side.needed_at))
        if Failure.JUMP in failures:
            return self.by_convention(first)
        if audit.has_nan(self._team, first.arrays):
            raise audit.no_derivative()
        return first.arrays

    def of_a_trace(self, first: Derivative, is_of_inputs: bool) -> list[Any]:
        """At a true kink it is JAX's. A NaN that is the function's own is returned, since loss scaling needs it."""
        limit = self._limit(first, is_of_inputs, everywhere=False)
        found = [limit.along(self._at(sign, False), must_be_wide=False) for sign in (1, -1)]
        sides = [limit.entries(arrays) for arrays in found if not isinstance(arrays, Failure)]
        if not sides and Failure.JUMP not in found:
            return first.arrays
        usual = limit.entries(self.by_convention(first))
        if not sides:
            return limit.filled(usual)
        tolerance = max(_SAME, 10 * self._epsilon**0.4) * max(self._team.gather(np.abs(sides).max(initial=0)))
        is_kinked = np.abs(sides[0] - sides[-1]) > tolerance
        return limit.filled(np.where(is_kinked | (np.abs(sides[0] - usual) <= tolerance), usual, sides[0]))

    def by_convention(self, first: Derivative) -> list[Any]:
        """Where the function jumps it has no derivative, and this is that of the branch that ran."""
        arrays = self._compute(self._captured.inputs, Care.PINNED).arrays
        return [np.where(np.isnan(old), new, old) for old, new in zip(first.arrays, arrays)]

    def _limit(self, first: Derivative, is_of_inputs: bool, everywhere: bool) -> Limit:
        in_doubt = [np.asarray(~np.isfinite(array) | everywhere) for array in first.arrays]
        units = self._near.units if is_of_inputs else [1.0] * len(in_doubt)
        return Limit(self._team, first, in_doubt, units, self._epsilon)

    def _at(self, sign: int, redecides: bool) -> Callable[[float], Derivative]:
        def derivative(step: float) -> Derivative:
            moved: Sequence[Any] = self._near.moved(self._direction, sign * step)
            changed = dict(zip(self._moving, moved if self._captured.is_recorded else map(jnp.asarray, moved)))
            changed |= dict.fromkeys(self._captured.switches, np.array(redecides))
            return self._compute([changed.get(n, x) for n, x in enumerate(self._captured.inputs)], Care.PINNED)

        return derivative
