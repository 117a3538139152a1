"""The limit of a derivative whose formula cancels, with an estimate of each entry's error.

Close to a patch, a formula such as `(1 - cos(x)) / x` has no digits, and far from it the derivative
is no longer the one at the point. The shaken program (`transform/special/shaking.py`) measures the
first error, and the change between extrapolations from two distances measures the second. Each
entry is taken from the distance at which their sum is least, and is refused if that is too much.

The distances grow until each entry is good enough or has reached a bend of the function. It may not
pass one: beyond that it could settle again, on another slope.

`cancellation` serves the code that cannot be shaken. All of this is collective.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mpiad.transform.special.shaking import ROUNDINGS

_GROWTH = 3  # From one distance to the next. A power of two would repeat the same roundings.
_FARTHEST = 1e18
_TRIALS = (1, 1.001, 1.002, 1.003)  # Made-up errors can cancel, so each distance is shaken anew.
_FADING = 4  # How much less the response to shaking must be further out, if a formula cancels.
_BENT = 16  # A change of this many times the rounding error is the function's own.
_OWN_SIZE = 0.6  # A distance that moves the arguments by about their own size.
_STEADY = 0.01  # Relative to the entry.

Entries = Callable[[float], np.ndarray]  # From a distance to the entries of the derivative there.
Largest = Callable[[np.ndarray], float]  # The largest finite size in an array, on any rank.


class Estimate(NamedTuple):
    """The limit of each entry, from the distance that suits it."""

    entries: np.ndarray  # One is infinite if no distance has enough digits for it.
    is_spoiled: np.ndarray  # Whether rounding matters for the entry at the first distance.
    distance: float  # The last that was needed.


class _Ladder:
    """The derivative at growing distances, which are numbered from zero."""

    def __init__(self, at: Entries, shaken_at: Entries, start: float) -> None:
        self._shaken_at = shaken_at
        self._start = start
        self.entries = lru_cache(5)(lambda rung: at(self.distance(rung)))
        self.response = lru_cache(4)(self._response)

    def distance(self, rung: int) -> float:
        return float(self._start * _GROWTH**rung)

    def limit(self, rung: int) -> np.ndarray:
        """Extrapolate along the line through this rung and the next."""
        return np.asarray((_GROWTH * self.entries(rung) - self.entries(rung + 1)) / (_GROWTH - 1))

    def rounding(self, rung: int) -> np.ndarray:
        """Estimate the error that rounding puts into the limit from this rung."""
        return np.asarray(np.fmax(self.response(rung), self.response(rung + 1)) / ROUNDINGS)

    def _response(self, rung: int, trials: tuple[float, ...] = _TRIALS) -> np.ndarray:
        """Return how far shaking moves each entry.

        That is infinite if it makes one finite, or takes one out of its domain in all trials, as it
        may the root of `1 - cos(x)`.
        """
        plain = self.entries(rung)
        shaken = np.array([self._shaken_at(self.distance(rung) * trial) for trial in trials])
        is_turned = np.isfinite(plain) != np.isfinite(shaken).any(0)
        return np.where(is_turned, np.inf, np.fmax.reduce(np.abs(shaken - plain)))


def beyond_rounding(
    at: Entries, shaken_at: Entries, start: float, epsilon: float, largest: Largest
) -> Estimate | None:
    """Estimate the limit from `start` and longer distances. Return None if no formula cancels."""
    ladder = _Ladder(at, shaken_at, start)
    # The error to aim for and the most to accept, relative to the largest entry.
    goal, bound = (1e-6, 3e-4) if epsilon < 1e-10 else (1e-3, 5e-2)
    harmless = goal / _GROWTH**2  # The usual limit is taken from closer than `start`.
    if not _cancels(ladder, harmless, largest):
        return None
    closest = ladder.entries(0)
    first_rounding = earlier = ladder.rounding(0)
    best = closest
    least = np.full(closest.shape, np.inf)
    is_open = np.ones(closest.shape, bool)
    rung = 0
    while True:
        limit, rounding = ladder.limit(rung), ladder.rounding(rung)
        change = np.abs(ladder.limit(rung + 1) - limit)
        # At a bend one change may be small by chance, and the next is not.
        next_change = np.abs(ladder.limit(rung + 2) - ladder.limit(rung + 1))
        error = rounding + np.fmax(change / 4, next_change / _GROWTH**3)
        is_better = is_open & (error < least)
        best = np.where(is_better, limit, best)
        least = np.where(is_better, error, least)
        # Where shaking swamps a divisor, the response is only as large as the entry itself.
        is_measured = ROUNDINGS * rounding < np.abs(ladder.entries(rung)) / 2
        noise = np.fmax(rounding, earlier / _GROWTH)
        is_open &= ~(change > np.where(is_measured, _BENT, 8 * ROUNDINGS) * noise)
        is_open &= ~np.isnan(rounding)  # It is outside the function's domain, or out of reach.
        if ladder.distance(rung) < _OWN_SIZE <= ladder.distance(rung + 1):
            # Noise this far out could hide a bend.
            is_frozen = np.abs(ladder.entries(rung) - closest) <= _STEADY * np.abs(closest)
            is_open &= is_frozen | (rounding < _STEADY * np.abs(limit))
        is_wanting = is_open & ~(least <= goal * largest(limit))
        if not largest(is_wanting) or ladder.distance(rung) > _FARTHEST:
            break
        earlier = rounding
        rung += 1

    # Limits of zero have no size of their own, so the slopes further out stand in.
    further = ladder.entries(rung + 3)
    size = largest(np.where(least < np.abs(best) / 20, best, 0))
    size = size or largest(np.where(rounding < np.abs(further) / 20, further, 0))
    entries = np.where(least <= bound * size, best, np.inf)
    return Estimate(entries, ~(first_rounding <= harmless * size), ladder.distance(rung))


def _cancels(ladder: _Ladder, harmless: float, largest: Largest) -> bool:
    """Return whether rounding matters close to the point, and far less further out."""
    response = ladder.response(0, _TRIALS[:2])
    if largest(np.isnan(response)):
        return False
    if largest(np.isinf(response)):
        # A program that shaking breaks at all distances, as it may a solver, shows nothing.
        is_broken = np.isinf(response) & np.isfinite(ladder.entries(0))
        return not largest(is_broken) or any(
            largest(is_broken & np.isfinite(ladder.response(rung))) for rung in (4, 8, 12, 16)
        )
    nearest = largest(response)
    if nearest / ROUNDINGS <= harmless * largest(ladder.entries(0)):
        return False
    # What shaking does at all distances is not due to the point, as with an ill-conditioned solve.
    # A swamped divisor makes the response level off close by, so two distances are tried.
    return any(nearest > _FADING * largest(ladder.response(rung)) > 0 for rung in (4, 12))
