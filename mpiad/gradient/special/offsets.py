"""Whether a kink or a bend lies before some distance, as far as the function's values show.

Inside a tolerance, or where a formula cancels, the derivative at the closest points says nothing.
But the values further out still lead back to the value at the arguments, unless the slope has
changed on the way. The *offset* is how far they miss it. It counts if rounding does not explain it,
and if it does not grow with the distance, as the error of the extrapolation itself does.

All of this is collective. Printed adjoints get a copy of the class, so it uses only NumPy.
"""

from collections.abc import Callable

import numpy as np


class Offsets:
    """The offsets along one direction.

    Args:
        rise: Gives the change of each of the function's values at a distance.
        shaken_rise: Does so with exaggerated rounding errors.
        largest: Gives the largest finite size in an array, on any rank.
        values: Those at the arguments.
        are_moves_exact: Whether all arguments are zero, so that no move is rounded.
    """

    ROUNDINGS = 32
    FURTHER = (1, 4, 16, 64)
    # The ratios of an offset to that from half the distance. One of a bend may fade.
    LEAST_RATIO, MOST_RATIO = 0.2, 1.5

    def __init__(
        self,
        rise: Callable[[float], np.ndarray],
        shaken_rise: Callable[[float], np.ndarray],
        largest: Callable[[np.ndarray], float],
        values: np.ndarray,
        epsilon: float,
        are_moves_exact: bool,
    ) -> None:
        self._rise, self._shaken_rise = rise, shaken_rise
        self._largest = largest
        self._sizes = np.abs(values)
        self._noise = self.ROUNDINGS * epsilon
        self._are_moves_exact = are_moves_exact

    def at(self, distance: float) -> np.ndarray:
        """Return each value's offset, or zero, from points at one to eight times the distance."""
        largest, offset = self._largest, self._extrapolated(distance)
        rise = np.abs(self._rise(4 * distance))
        slope = 0 if self._are_moves_exact else largest(rise) / (4 * distance)
        offset = np.where(np.abs(offset) > self._noise * (self._sizes + rise + slope), offset, 0)
        if not (size := largest(offset)):
            return offset
        further = np.where(offset != 0, self._extrapolated(2 * distance), 0)
        has_faded = not largest(np.where(np.real(further / offset) > self.LEAST_RATIO, offset, 0))
        if has_faded or largest(further) > self.MOST_RATIO * size:
            return np.zeros_like(offset)
        for step in (distance, 2 * distance, 4 * distance):
            response = np.abs(self._shaken_rise(step) - self._rise(step))
            offset = np.where(np.abs(offset) > response, offset, 0)
        return offset

    def show_a_bend(self, start: float, reach: float, leads_back: Callable[[float], bool]) -> bool:
        """Return whether limits that were taken from `start` or further out lie beyond a bend.

        A formula that cancels has more digits further out still. So longer distances are tried,
        for as long as the slope at one `leads_back` to the limits.
        """
        for distance in (factor * start for factor in self.FURTHER):
            if 8 * distance > reach or not leads_back(4 * distance):
                break
            if self._largest(self.at(distance)):
                return True
        return False

    def _extrapolated(self, distance: float) -> np.ndarray:
        """Return the rise at the arguments of the parabola through three points."""
        near, middle, far = (self._rise(factor * distance) for factor in (1, 2, 4))
        return np.asarray((8 * near - 6 * middle + far) / 3)
