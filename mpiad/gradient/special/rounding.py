"""The limit of a derivative whose formula cancels, with an estimate of each entry's error.

Close to a patch, a formula such as `(1 - cos(x)) / x` has no digits, and far from it the derivative
is no longer the one at the point. The shaken program (`transform/special/shaking.py`) measures the
first error, and the change between extrapolations from two distances measures the second. Each
entry is taken from the distance at which their sum is least, and is refused if that is too much.

The distances grow until each entry is good enough or has reached a bend of the function. It may not
pass one: beyond that it could settle again, on another slope.

All of this is collective. Printed adjoints get a copy of the class, so it uses only NumPy.
"""

import functools
from collections.abc import Callable

import numpy as np


class RoundingLadder:
    """The derivative at growing distances, which are its *rungs* and are numbered from zero.

    Args:
        at: Gives the entries of the derivative at a distance.
        shaken_at: Does so with errors of so many `roundings`.
        start: The first distance.
        largest: Gives the largest finite size in an array, on any rank.
    """

    GROWTH = 3  # From one distance to the next. A power of two would repeat the same roundings.
    FARTHEST = 1e18
    TRIALS = (1, 1.001, 1.002, 1.003)  # Made-up errors can cancel, so each distance is shaken anew.
    FADING = 4  # How much less the response to shaking must be further out, if a formula cancels.
    BENT = 16  # A change of this many times the rounding error is the function's own.
    OWN_SIZE = 0.6  # A distance that moves the arguments by about their own size.
    STEADY = 0.01  # Relative to the entry.

    def __init__(
        self,
        at: Callable[[float], np.ndarray],
        shaken_at: Callable[[float], np.ndarray],
        roundings: int,
        start: float,
        epsilon: float,
        largest: Callable[[np.ndarray], float],
    ) -> None:
        self._shaken_at = shaken_at
        self._roundings = roundings
        self._start = start
        self._largest = largest
        self._entries = functools.lru_cache(5)(lambda rung: at(self._distance(rung)))
        self._response = functools.lru_cache(4)(self._shaken_by)
        # The error to aim for and the most to accept, relative to the largest entry.
        self._goal, self._bound = (1e-6, 3e-4) if epsilon < 1e-10 else (1e-3, 5e-2)
        # The usual limit is taken from closer than `start`.
        self._harmless = self._goal / self.GROWTH**2

    def cancels(self) -> bool:
        """Return whether rounding matters close to the point, and far less further out."""
        largest = self._largest
        response = self._response(0, self.TRIALS[:2])
        if largest(np.isnan(response)):
            return False
        if largest(np.isinf(response)):
            return True
        nearest = largest(response)
        if nearest / self._roundings <= self._harmless * largest(self._entries(0)):
            return False
        # What shaking does at all distances is not due to the point, as with an ill-conditioned
        # solve. A swamped divisor makes the response level off close by, so two are tried.
        return any(nearest > self.FADING * largest(self._response(rung)) > 0 for rung in (4, 12))

    def estimate(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Return each entry's limit and the distance that it is from, and the last distance.

        A limit is infinite if no distance has enough digits for it. Its distance is zero unless
        rounding spoils the entry at the first.
        """
        largest, entries = self._largest, self._entries
        best = closest = entries(0)
        first_rounding = earlier = self._rounding(0)
        least = np.full(closest.shape, np.inf)
        is_open = np.ones(closest.shape, bool)
        distances = np.full(closest.shape, self._start)
        rung = 0
        while True:
            limit, rounding = self._limit(rung), self._rounding(rung)
            change = np.abs(self._limit(rung + 1) - limit)
            # At a bend one change may be small by chance, and the next is not.
            next_change = np.abs(self._limit(rung + 2) - self._limit(rung + 1))
            error = rounding + np.fmax(change / 4, next_change / self.GROWTH**3)
            is_better = is_open & (error < least)
            best = np.where(is_better, limit, best)
            least = np.where(is_better, error, least)
            distances[is_better] = self._distance(rung)
            # Where shaking swamps a divisor, the response is only as large as the entry itself.
            is_measured = self._roundings * rounding < np.abs(entries(rung)) / 2
            noise = np.fmax(rounding, earlier / self.GROWTH)
            is_open &= ~(change > np.where(is_measured, self.BENT, 8 * self._roundings) * noise)
            is_open &= ~np.isnan(rounding)  # It is outside the function's domain, or out of reach.
            if self._distance(rung) < self.OWN_SIZE <= self._distance(rung + 1):
                # Noise this far out could hide a bend.
                is_frozen = np.abs(entries(rung) - closest) <= self.STEADY * np.abs(closest)
                is_open &= is_frozen | (rounding < self.STEADY * np.abs(limit))
            is_wanting = is_open & ~(least <= self._goal * largest(limit))
            if not largest(is_wanting) or self._distance(rung) > self.FARTHEST:
                break
            earlier = rounding
            rung += 1

        # Limits of zero have no size of their own, so the slopes further out stand in.
        further = entries(rung + 3)
        size = largest(np.where(least < np.abs(best) / 20, best, 0))
        size = size or largest(np.where(rounding < np.abs(further) / 20, further, 0))
        limits = np.where(least <= self._bound * size, best, np.inf)
        distances[first_rounding <= self._harmless * size] = 0
        return limits, distances, self._distance(rung)

    def _distance(self, rung: int) -> float:
        return float(self._start * self.GROWTH**rung)

    def _limit(self, rung: int) -> np.ndarray:
        """Extrapolate along the line through this rung and the next."""
        near, far = self._entries(rung), self._entries(rung + 1)
        return np.asarray((self.GROWTH * near - far) / (self.GROWTH - 1))

    def _rounding(self, rung: int) -> np.ndarray:
        """Estimate the error that rounding puts into the limit from this rung."""
        return np.asarray(np.fmax(self._response(rung), self._response(rung + 1)) / self._roundings)

    def _shaken_by(self, rung: int, trials: tuple[float, ...] = TRIALS) -> np.ndarray:
        """Return how far shaking moves each entry.

        That is infinite if it makes one finite, or takes one out of its domain in all trials, as it
        may the root of `1 - cos(x)`.
        """
        plain = self._entries(rung)
        shaken = np.array([self._shaken_at(self._distance(rung) * trial) for trial in trials])
        is_turned = np.isfinite(plain) != np.isfinite(shaken).any(0)
        return np.where(is_turned, np.inf, np.fmax.reduce(np.abs(shaken - plain)))
