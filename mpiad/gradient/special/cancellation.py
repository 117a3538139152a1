"""The limit of a derivative whose formula cancels, from the noise in the derivative alone.

This serves the code whose rounding `rounding` cannot measure, such as kernels and printed adjoints.

Close by, a formula like `(1 - cos(x)) / x` rounds to a constant and its derivative looks steady.
Further out it thaws all at once, and is then noisy, less so at each distance. Neither a kink nor a
sharp bend is like that. Printed adjoints get a copy of this code, so it uses only NumPy.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def before_noise(
    at: Callable[[float], np.ndarray],
    closest: np.ndarray,
    epsilon: float,
    largest: Callable[[np.ndarray], float],
) -> np.ndarray:
    """Return the limits of the entries of `at(distance)` that turn noisy on the way to `closest`.

    Other entries are NaN, and one is infinite if no distance has enough digits for it. `largest`
    gives the largest finite size in an array on any rank.
    """
    at = functools.lru_cache(6)(at)
    step = epsilon**0.16
    found = np.full_like(closest, np.nan)
    with np.errstate(all="ignore"):
        limit = (4 * at(step) - at(4 * step)) / 3
        size = largest(at(step))
        step *= 4
        tolerance = max(1e-4, epsilon**0.4) * np.abs(limit) + epsilon**0.6 * size
        is_steady = np.abs(limit - closest) <= tolerance
        if largest(~is_steady):
            found = past_noise(at, epsilon**0.57 / 64, step, epsilon, largest)
        # The unit of distance is a guess, so the formula may thaw only much further out.
        last = np.full(closest.shape, np.inf)
        is_steady &= np.isnan(found)
        while step < 1e9 and largest(is_steady):
            bend = np.abs(at(step) - 17 * at(step / 16) + 16 * at(step / 256))
            if largest(is_steady & (bend > np.fmax(1e-2 * size, 2000 * last))):
                further = past_noise(at, step / 256, 4 * step, epsilon, largest)
                found = np.where(np.isnan(found), further, found)
            is_steady &= (bend <= 1e-2 * size) & np.isnan(found)
            last = bend
            step *= 16
    return found


def past_noise(
    at: Any, step: float, end: float, epsilon: float, largest: Callable[[np.ndarray], float]
) -> np.ndarray:
    """Return the limits of the entries that thaw between the distances `step` and `end`.

    It goes outward, to where they vary least. The result is as for `before_noise`.
    """
    jitter, accuracy = (1e-3, 1e-3) if epsilon < 1e-10 else (1e-2, 0.1)

    def spreads(step: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the spread of the second differences there, without and with their extremes.

        A kink may have made the extremes.
        """
        # Equal gaps would round alike.
        offsets = np.sqrt([0, 2, 5, 11, 17, 29, 37, 53, 67])[:, None]
        samples = np.array(
            [at.__wrapped__(step * (1 + offset * jitter)) for offset in offsets.flat]
        )
        slopes = np.diff(samples.real + samples.imag, axis=0) / np.diff(offsets, axis=0)
        bends = np.sort(np.diff(slopes, axis=0) / (offsets[2:] - offsets[:-2]), axis=0)
        smooth = 30 * jitter * (np.abs(bends[3]) + jitter * np.abs(slopes).min(0))
        return bends[-2] - bends[1] - smooth, bends[-1] - bends[0]

    best = limit = (4 * at(step) - at(4 * step)) / 3
    # The age counts distances since a sudden change.
    peak = earlier = last = age = slack = np.zeros(limit.shape)
    least, is_noisy, is_open, has_kinks = peak + np.inf, peak > 0, peak == 0, False
    while largest(is_open) and (step := 4 * step) < 1e18:
        further = (4 * at(step) - at(4 * step)) / 3
        size = largest(at(step))
        change = np.abs(further - limit)
        floor = max(1e-7, 30 * epsilon) * size
        is_sudden = change > 1000 * np.fmax(earlier, last) + peak / 100 + 30 * floor
        age = np.where(is_sudden & (step < 4 * end), 0, age + 1)
        # All of it may still be rounding.
        age -= (age == 3) & (largest(at(step / 16)) > 5 * size) & (peak > 4 * size)
        is_fresh = (peak > 200 * jitter**2 * size) & (age < 7)
        fades = is_open & ~is_noisy & is_fresh & (age > 2)
        rest = np.fmax(last, change)
        # Dense kinks look noisy too. But they add up, so that some entry changes more and more.
        has_kinks = (
            has_kinks or largest(fades & (age > 3) & (change > peak) & (change < 6 * last)) > 0
        )
        if largest(fades & (30 * floor < rest) & (rest < peak / 2)):
            fades &= (noise := spreads(step / 16)[0]) > 30 * floor
            fades &= not has_kinks or rest < peak / 100
            fades &= largest(fades) > 0 and noise > 10 * spreads(step)[1]
            # Kinks seldom lie in both.
            fades &= largest(fades) > 0 and spreads(step / 20)[0] > 30 * floor
            is_noisy |= fades
        error = np.where(age < 2, np.inf, last / 64 + change / 4)
        is_better = is_open & ((error < least) | ((age == 0) & ~is_noisy))
        best, least, slack = (
            np.where(is_better, *pair) for pair in ((limit, best), (error, least), (size, slack))
        )
        # An entry is left at its own bend, since beyond that a function may wave and fade too.
        rises = np.where(age > 4, change > earlier / 4, (change > 2 * last) & (last > earlier))
        is_open &= np.isfinite(change) & ~(
            (change > 0.02 * size) & (age > 2) & ((age > 3) & rises | (change > 2 * peak))
        )
        is_open &= np.where(
            is_noisy, (floor < error) & (error <= 30 * least), is_fresh | (step < end)
        )
        limit, earlier, last, peak = further, last, change, np.fmax(peak, change)
    # A limit of zero has no size of its own.
    slack *= (np.abs(best) <= slack / 4) * (30 if epsilon < 1e-10 else 1)
    scale = np.fmax(largest(np.where(least < np.abs(best) / 4, best, 0)), slack)
    return np.where(is_noisy, np.where(least <= accuracy * scale, best, np.inf), np.nan)
