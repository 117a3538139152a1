"""Whether the way out to the points that a limit was taken from crosses a kink that matters.

Inside a tolerance, or where a formula cancels, neither the derivative nor the values may show one.
But a traced program and a kernel give a checksum of the sides that their kinks and tests take, and
a bisection on that finds each *crossing*. Its two sides are so close that a formula which cancels
has the same error on both. So the jump of the derivative there is that of the kink alone.

The checksum is the shaken program's. It is *steady* at a distance if it is the same just beside
that. It is not where rounding decides a side, as that of `abs(1 - cos(x))`, and that is no kink.

All of this is collective.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice

import numpy as np

from mpiad.gradient.special.closer import CloserLook
from mpiad.transform.special import shaking

# In a large field many kinks are crossed by chance. Rounding hides the closest ones best.
_MOST = 4
_TRIALS = 8  # For a checksum to be steady.
_FURTHER = 30  # From a distance at which it is not to the next.
_CLEAR = 16  # How far above the noise a jump must be.


class Crossings:
    """The crossings along one direction.

    Args:
        outcomes: Gives all ranks' checksums at a distance.
        plain: Gives the entries of the derivative there.
        shaken: Does so with exaggerated rounding errors.
        largest: Gives the largest finite size in an array, on any rank.
        closest: The distance to start from.
        are_moves_exact: Whether only zeros move, so that no move is rounded.
    """

    def __init__(
        self,
        outcomes: Callable[[float], list[int]],
        plain: Callable[[float], np.ndarray],
        shaken: Callable[[float], np.ndarray],
        largest: Callable[[np.ndarray], float],
        epsilon: float,
        closest: float,
        are_moves_exact: bool,
    ) -> None:
        self._outcomes = cache(outcomes)
        self._plain, self._shaken, self._largest = plain, shaken, largest
        self._epsilon, self._closest = epsilon, closest
        self._unit = 0 if are_moves_exact else epsilon  # What a distance is rounded to.
        self._bound = 3e-4 if epsilon < 1e-10 else 5e-2  # On a jump, relative to the largest entry.
        # A kink that is closer was put there by the program, and counts if its jump is unknown.
        self._never_by_chance = 1e-11 if epsilon < 1e-10 else 1e-6

    def spoil(self, limits: np.ndarray, distances: np.ndarray) -> bool:
        """Return whether an entry jumps before its distance, the last that its limit has used."""
        largest, is_open = self._largest, distances > 0
        slack = self._bound * largest(limits)
        for near, far in islice(self._crossings(largest(distances)), _MOST):
            is_open &= near < distances
            step = far - near
            entries = [self._plain(near + n * step) for n in (-1, 0, 1, 2)]
            before, across, after = np.diff(entries, axis=0)
            jump = np.abs(across - (before + after) / 2)
            noise = np.abs(before - after) + self._epsilon * np.abs(entries[1])
            inside, beyond = (
                np.abs(self._shaken(distance) - entries[n]) for n, distance in ((1, near), (2, far))
            )
            # A kink that switches on the formula which cancels is its patch, as a test for zero
            # is once its operand no longer underflows.
            is_open &= ~(beyond > np.maximum(slack, 1e3 * inside)) & np.isfinite(jump)
            jumps = jump > slack + _CLEAR * noise
            # One rounding of such a formula may happen to change here too. That is believed only
            # if some also change just beside the crossing.
            rounding = inside / shaking.ROUNDINGS
            if largest(is_open & (noise > np.maximum(slack, rounding / _CLEAR**2))):
                jumps &= (jump < rounding / _CLEAR**3) | (jump > rounding * _CLEAR)
            is_unresolved = _CLEAR * noise > np.maximum(slack, jump)
            may_jump = is_unresolved & (inside > slack) & (far < self._never_by_chance)
            if largest(is_open & (jumps | may_jump)):
                return True
            if not largest(is_open):
                break
        return False

    def _crossings(self, farthest: float) -> Iterator[tuple[float, float]]:
        """Yield the two sides of each crossing, from the closest on."""
        epsilon, closest, unit = self._epsilon, self._closest, self._unit
        ranges = [(closest, farthest)]
        if unit:  # Below it only zeros move, and just above it rounding decides the sides.
            ranges = [
                (closest, unit / 2),
                (max(closest, CloserLook.LEAST_ROUNDINGS * unit), farthest),
            ]
        # Shaking shifts a kink, which must stay between the sides.
        width = max(epsilon**0.6, 8 * shaking.ROUNDINGS * epsilon)
        for near, end in ranges:
            while near < end and self._outcomes(near) != self._outcomes(end):
                if not self._is_steady(near):
                    near *= _FURTHER
                    continue
                start, far = self._outcomes(near), end
                grain = unit * (near > unit)
                while far - near > (margin := width * near + 8 * shaking.ROUNDINGS * grain):
                    middle = float(np.sqrt(near * far))
                    near, far = (middle, far) if self._outcomes(middle) == start else (near, middle)
                if self._is_steady(near - margin):
                    yield near - margin, far + margin
                    near = far + margin
                else:
                    near *= _FURTHER

    def _is_steady(self, distance: float) -> bool:
        step = max(1e-3 * distance, 8 * self._unit * (distance > self._unit))
        beside = (self._outcomes(distance - n * step) for n in range(1, _TRIALS))
        return all(outcomes == self._outcomes(distance) for outcomes in beside)
