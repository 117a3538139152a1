"""The kinks of a recording in half precision, which has too few digits for a limit.

If an entry of the derivative has one value at four points around the arguments and another at the
arguments themselves, the function is smooth there and the value around them is the right one. All
other entries stay as JAX gives them.

A mask may patch a formula that cancels around the arguments. Its derivative must then be steady on
one side at least. All of this is collective.
"""

from collections.abc import Callable

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient.special.limit import Derivatives
from mpiad.runtime.group import Group
from mpiad.typing import Array

_ROUNDINGS = 4
# The most that the derivative varies around the arguments, relative to its distance from the one
# there.
_FLAT = 0.25
_STEADY = 0.1  # Relative to the largest entry.
_ERRATIC = (
    "The function is patched by a mask at these very arguments, "
    "and around them its derivative is lost in the\n"
    "rounding of half precision. "
    "Compute in float32, or start from arguments that are not so special."
)


def applies(epsilon: float) -> bool:
    """Return whether this rounding error is that of half precision."""
    return epsilon > float(np.finfo(np.float32).eps)


def settled(
    group: Group,
    first: Derivatives,
    at: Callable[[int, float], Derivatives],
    epsilon: float,
    is_patched: bool,
) -> list[Array]:
    """Return the settled derivative.

    `at(sign, distance)` takes the derivative again, with no watch for kinks.
    """
    arrays = first.completed(at(1, 0))
    found = list(map(_wide, arrays))
    for step in (epsilon / 16, _ROUNDINGS * epsilon):  # The first moves only zeros.
        samples: list[list[np.ndarray]] = []
        for distance in (step, 2 * step):
            samples += [list(map(_wide, at(sign, distance).arrays)) for sign in (1, -1)]
            are_off = [
                _is_off(here, np.array(around), epsilon) for here, *around in zip(found, *samples)
            ]
            if not is_patched and not any(group.gather(any(map(np.any, are_off)))):
                break
        with np.errstate(all="ignore"):
            found = [
                np.where(is_off, (a + b) / 2, here)
                for is_off, here, a, b in zip(are_off, found, *samples[:2])
            ]
    if is_patched:
        with group.together():
            found = [_among(here, np.array(around)) for here, *around in zip(found, *samples)]
    return [new.astype(old.dtype) for new, old in zip(found, arrays)]


def _is_off(here: np.ndarray, around: np.ndarray, epsilon: float) -> np.ndarray:
    """Return which entries have one value at the points `around`, and another one `here`."""
    with np.errstate(all="ignore"):
        mean = around[:2].mean(0)
        gap = np.abs(here - mean)
        noise = _ROUNDINGS * epsilon * np.abs(mean).max(initial=0)
        return np.asarray((np.abs(around - mean).max(0) < _FLAT * gap) & (gap > noise))


def _among(here: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Return `here`, with the mean of the points `around` for an entry that is far outside them."""
    with np.errstate(all="ignore"):
        slack = _STEADY * np.abs(around).max(initial=0, where=np.isfinite(around))
        mean = around.mean(0)
        if (np.abs(around[:2] - around[2:]) > slack).all(0).any():
            raise Error(located(_ERRATIC))
        return np.where(np.abs(here - mean) > np.abs(around - mean).max(0) + slack, mean, here)


def _wide(array: Array) -> np.ndarray:
    return np.asarray(array, complex if np.iscomplexobj(array) else float)
