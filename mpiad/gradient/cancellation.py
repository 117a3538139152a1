"""The limit of a derivative whose formula cancels near the point, as that of `(1 - cos(x)) / x` does at zero.

Close by, such a formula rounds to a constant and its derivative looks steady. But on the way there it turns noisy,
which neither a kink nor a sharp bend does. Printed adjoints get a copy of this code, so it uses only NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def before_noise(at: Callable[[float], Any], closest: Any, epsilon: float, largest: Callable[[Any], float]) -> Any:
    """For each entry of `at(distance)` that turns noisy on the way to `closest`, its limit from before that. Else NaN.

    `largest` gives the largest finite size in an array on any rank.
    """
    at, jitter, step = functools.lru_cache(4)(at), 1e-3 if epsilon < 1e-10 else 1e-2, epsilon**0.16

    def spreads(step: float) -> Any:
        """Of the second differences there: without the extremes, which a kink may have made, and with them."""
        offsets = np.sqrt([0, 2, 5, 11, 17, 29, 37, 53, 67])[:, None]  # Equal gaps would round alike.
        samples = np.array([at.__wrapped__(step * (1 + offset * jitter)) for offset in offsets.flat])
        slopes = np.diff(samples.real + samples.imag, axis=0) / np.diff(offsets, axis=0)
        bends = np.sort(np.diff(slopes, axis=0) / (offsets[2:] - offsets[:-2]), axis=0)
        smooth = 30 * jitter * (np.abs(bends[3]) + jitter * np.abs(slopes).min(0))
        return bends[-2] - bends[1] - smooth, bends[-1] - bends[0]

    def extrapolated(step: float) -> Any:
        return (4 * at(step) - at(4 * step)) / 3

    with np.errstate(all="ignore"):
        limit, size, last = extrapolated(step), largest(at(step)), 0
        found, has_arrived = np.full_like(limit, np.nan), np.zeros(limit.shape, bool)
        while (step := step / 4) > epsilon**0.57 / 16:
            gap = np.abs(limit - closest)
            is_close = gap <= max(1e-4, epsilon**0.4) * np.abs(limit) + epsilon**0.6 * size
            is_open = np.isnan(found) & ~is_close & ~has_arrived
            has_arrived |= is_close & (last > 0)  # The first limit is rough, and may be close by chance.
            if not largest(is_open):
                break
            closer, floor = extrapolated(step), max(1e-6, 1000 * epsilon) * np.fmin(gap, size) + 100 * epsilon * size
            change = np.abs(closer - limit)
            if largest(is_open & (change > np.fmax(floor, last / 4)) & (change < gap / 2)):  # A kink is all of the gap.
                noise = spreads(step)[0]
                is_noisy = is_open & (noise > floor / 10)
                is_noisy &= largest(is_noisy) > 0 and noise > 2 * spreads(16 * step)[1]
                is_noisy &= largest(is_noisy) > 0 and spreads(0.8 * step)[0] > floor / 10  # Kinks seldom lie in both.
                found = np.where(is_noisy, np.where(change > 10 * noise, closer, limit), found)
            limit, last = closer, change
    return found
