"""Whether a kink or a bend lies between the arguments and the points that a limit was taken from.

The derivative is taken once more, as close to the arguments as their dtype allows. If it is the
limit there too, nothing lies in between. If not, that point may just be too close: a sum absorbs
the move and a tie stays, a formula cancels, or a power underflows. So its derivative replaces the
limit only if it is steady, has met no tie, and is the same in the shaken program. Otherwise the
next point further out is tried.

All of this is collective. Printed adjoints get a copy of the class, so it uses only NumPy.
"""

from collections.abc import Callable

import numpy as np


class CloserLook:
    """The search along one direction.

    Args:
        plain: Gives the entries of the derivative at a distance.
        watched: Does so with NaN, or another value, for those that have met a tie.
        shaken: Does so with exaggerated rounding errors, if the program can have those.
        largest: Gives the largest finite size in an array, on any rank.
        step: The distance that the limit was taken from.
    """

    LEAST_ROUNDINGS = 1024  # The shortest move of an entry that is not zero.
    FURTHER = 3  # The ratio of two distances between which a derivative must be steady.
    STEADY = 0.05  # How much it may change between them, relative to its distance from the limit.
    GROWING = 1.2  # The ratio of its sizes at those, if it has no bound.

    def __init__(
        self,
        plain: Callable[[float], np.ndarray],
        watched: Callable[[float], np.ndarray],
        shaken: Callable[[float], np.ndarray] | None,
        largest: Callable[[np.ndarray], float],
        step: float,
        epsilon: float,
        may_be_patched: bool,
    ) -> None:
        self._plain, self._watched, self._shaken = plain, watched, shaken
        self._largest = largest
        self._step = step
        self._epsilon = epsilon
        self._may_be_patched = may_be_patched
        self._underflow = 1e-170 if epsilon < 1e-10 else 1e-25  # A distance whose square does.

    @classmethod
    def distances(cls, epsilon: float, has_zeros: bool) -> list[float]:
        """Return the distances to try, from the closest. Only a zero can move by the first two."""
        of_zeros = [1e-60, 1e-24] if epsilon < 1e-10 else [1e-14, 1e-8]
        return [*of_zeros * has_zeros, cls.LEAST_ROUNDINGS * epsilon]

    @classmethod
    def steps(cls, x: np.ndarray, step: float) -> np.ndarray | float:
        """Return each entry's step. One that is lost in rounding is taken by the zeros alone."""
        if x.dtype.char in "fdFD" and 0 < abs(step) < (epsilon := np.finfo(x.dtype).eps):
            return np.where(x == 0, step, np.sign(step) * cls.LEAST_ROUNDINGS * epsilon)
        return step

    def corrected(
        self, limit: np.ndarray, is_open: np.ndarray, noise: float, has_zeros: bool
    ) -> np.ndarray | None:
        """Return the limit with its open entries checked, or None if the derivative has no bound.

        An entry below `noise` may be nothing but rounding, so it does not count as growing.
        """
        largest, far = self._largest, self._plain(self._step)
        size = max(largest(limit), largest(far * is_open))
        relative = max(1e-5, self._epsilon**0.4)
        *of_zeros, least = self.distances(self._epsilon, has_zeros)
        for distance in of_zeros + [least] * (least < self._step / 16):
            if not largest(is_open):
                break
            close = self._plain(distance)
            # An entry may be anywhere on the way from `far` to the limit.
            detour = np.abs(far - close) + np.abs(close - limit) - np.abs(far - limit)
            agrees = detour / 2 <= relative * size
            # A steep slope further out may have swamped a small limit.
            agrees &= (limit != 0) | (np.abs(close) <= 16 * size * distance / self._step)
            if largest(is_open & ~agrees & np.isfinite(close)):
                further, peak = self._plain(self.FURTHER * distance), largest(close * is_open)
                slack = relative * max(size, peak)
                drift = np.abs(further - close) - self.STEADY * np.abs(close - limit)
                is_unsteady = is_open & (drift > slack)
                grows = peak > max(4 * size + noise, self.GROWING * largest(further * is_open))
                if grows or not largest(is_unsteady):
                    is_sound = self._sound_entries(distance, close, is_open, slack)
                    if largest(is_sound & is_unsteady):
                        return None
                    limit = np.where(is_sound & ~agrees, close, limit)
                    agrees |= is_sound
            is_open = is_open & ~agrees
        return limit

    def _sound_entries(
        self, distance: float, close: np.ndarray, is_open: np.ndarray, slack: float
    ) -> np.ndarray:
        """Return which of the open entries of `close` are those of a true derivative."""
        largest = self._largest
        is_sound = is_open & (np.abs(self._watched(distance) - close) <= slack)
        if self._shaken and largest(is_open & ~is_sound):
            # A tie that no move breaks says nothing of this distance.
            is_sound |= is_open & np.isfinite(close) & np.isnan(self._watched(self._step))
        if self._may_be_patched and distance < self._epsilon and largest(is_sound):
            # A dividend may have underflowed. Further in, its divisor would too.
            is_sound &= np.isfinite(self._plain(self._underflow))
        # If rounding decides the side of a tie, the entries that it spares may be of another side.
        if self._shaken and largest(is_sound):
            is_sound &= not largest(is_sound & ~(np.abs(self._shaken(distance) - close) <= slack))
        return np.asarray(is_sound)
