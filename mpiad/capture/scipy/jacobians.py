"""Finite-difference Jacobians at a root, each with a bound on its own error.

`roots` uses one only to precondition recorded iterations, so it need not be exact. But it must be
known how wrong it is. Every slope is therefore taken three times, with moves of unrelated lengths,
and the *spread* of the three bounds the error. A double root, a kink, a jump and rounding all
spread them. The step is the first of a ladder at which the spread is small.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

Residual: TypeAlias = Callable[[ndarray], ndarray]

_MOVES = np.array([-1.0, 0.6180339887, 1.3247179572])
_STEPS = (1e-6, 1e-4, 1e-8, 1e-2, 1e-10)
_SMALL_SPREAD = 3e-5
_POWER_ITERATIONS = 20


class Inverse(NamedTuple):
    """An approximate inverse of a residual's Jacobian."""

    entries: ndarray  # A matrix or, for independent equations, the diagonal in their own shape.
    error: float  # A bound on the spectral radius of the identity less its product with the truth.
    steps: ndarray  # For each unknown, the distance over which that bound holds.
    distances: ndarray  # For each unknown, Newton's estimate of its distance from the root.


def of_independent(residual: Residual, x: ndarray, least: ndarray | float) -> Inverse:
    """The inverse slopes of equations that have one unknown each. No step is below `least`.

    The unknowns all move at once, but in unlike ratios, so that any coupling spreads the slopes.
    """
    base = residual(x)
    turns = np.add.outer(np.arange(3.0), np.arange(x.size)) ** 2 * 0.7548776662 % 1
    moves = (_MOVES[:, None] * (1 + turns / 4)).reshape(3, *x.shape)
    best, errors, steps = np.nan * x, np.full(x.shape, np.inf), 0 * x
    for step in _ladder(x, least):
        points = x + step * moves
        slopes = (np.array([residual(point) for point in points]) - base) / (points - x)
        slope = slopes.sum(0) / 3
        spread = (slopes.max(0) - slopes.min(0)) / np.abs(slope)
        is_better = spread < errors
        best = np.where(is_better, slope, best)
        errors = np.where(is_better, spread, errors)
        steps = np.where(is_better, step, steps)
        if errors.max() < _SMALL_SPREAD:
            break
    return Inverse(1 / best, float(errors.max()), steps, np.abs(base / best))


def of_coupled(residual: Residual, x: ndarray, least: ndarray | float) -> Inverse:
    """The inverse Jacobian of a square system on vectors. No step is below `least`."""
    base = residual(x)
    shortest = np.broadcast_to(least, x.shape)
    columns = [_column(residual, x, base, number, shortest[number]) for number in range(len(x))]
    slopes, spreads, steps = (np.array(part).T for part in zip(*columns))
    try:
        inverse = np.linalg.inv(slopes)
    except np.linalg.LinAlgError:
        inverse = np.nan * slopes
    rounding = np.finfo(float).eps * np.abs(slopes)
    error = _spectral_bound(np.abs(inverse) @ (spreads + rounding))
    return Inverse(inverse, error, steps, np.abs(inverse @ base))


def _column(
    residual: Residual, x: ndarray, base: ndarray, number: int, least: float
) -> tuple[ndarray, ndarray, float]:
    """One column of the Jacobian, the spreads of its entries, and its step."""
    best = np.nan * base, np.nan * base, 0.0
    error = np.inf
    for step in _ladder(x[number], least):
        points = np.tile(x, (3, 1))
        points[:, number] += step * _MOVES
        moves = points[:, number] - x[number]
        slopes = (np.array([residual(point) for point in points]) - base) / moves[:, None]
        slope, spreads = slopes.mean(0), np.ptp(slopes, axis=0)
        if (spread := spreads.max() / np.abs(slope).max()) < error:
            best, error = (slope, spreads, float(step)), spread
        if error < _SMALL_SPREAD:
            break
    return best


def _ladder(x: ndarray, least: ndarray | float) -> Iterator[ndarray]:
    """The steps to try: relative ones first, and then those for a root that is zero, or nearly."""
    for scale in (np.abs(x), np.maximum(np.abs(x), 1)):
        for step in _STEPS:
            yield np.maximum(step * scale, least)


def _spectral_bound(matrix: ndarray) -> float:
    """An upper bound on the spectral radius of a matrix with no negative entry."""
    vector = np.ones(len(matrix))
    for _ in range(_POWER_ITERATIONS):
        vector = matrix @ vector
        vector = vector / vector.max() + 1e-100
    return float(np.max(matrix @ vector / vector))
