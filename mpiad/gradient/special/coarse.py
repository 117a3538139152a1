"""The kinks of a recording in half precision, which has too few digits for a limit.

The derivative is taken a few roundings from the arguments, at the first point where it meets no
tie. A tied mask raises no alarm, and a large array has ties at any point. Then several points must
agree instead. Zeros can move far less than that, so last they are tried closer in, where another
kink or a bend would show. All of this is collective.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient.special.limit import Derivatives
from mpiad.gradient.special.nearby import Vicinity, flat
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.typing import Array

_ROUNDINGS = (4, 6, 8, 10)  # For each point, how far it is from the arguments.
_OF_ZEROS = (2.0**-20, 2.0**-14)  # A few of the least numbers, and the least with all its digits.
_SAME = 0.03  # Relative to the array's largest entry.
_STEADY = 0.25  # Relative to the difference that is to be explained.
_ERRATIC = (
    "The function has a kink or a tied mask at these very arguments, "
    "and around them its derivative is lost in the\n"
    "rounding of half precision. "
    "Compute in float32, or start from arguments that are not so special."
)


def applies(epsilon: float) -> bool:
    """Return whether this rounding error is that of half precision."""
    return epsilon > float(np.finfo(np.float32).eps)


def along(
    group: Group,
    near: Vicinity,
    first: Derivatives,
    again: Callable[[list[np.ndarray], Care], Derivatives],
    epsilon: float,
    sign: int,
    has_tied_masks: bool,
) -> list[Array] | None:
    """Return the derivative on one side, or None if that is outside the function's domain.

    `again` takes the derivative at any variables.
    """

    def anywhere(flags: np.ndarray) -> bool:
        return any(group.gather(bool(flags.any())))

    @cache
    def at(point: int, care: Care, factor: int = 1, of_zeros: float = 0) -> np.ndarray:
        """Return the entries at a point. Its zeros always move inward."""
        step = factor * _ROUNDINGS[point] * epsilon
        others = near.random(point) if point else near.inward()
        direction = near.with_zeros_inward(others, factor * of_zeros / step or 1)
        return flat(again(near.moved(direction, sign * step), care).arrays)

    here, found = flat(first.arrays), at(0, Care.PINNED)
    if anywhere(np.isnan(found)):
        return None
    slack = _SAME * _sizes(first.arrays, found)
    is_open = ~np.isfinite(here)
    if has_tied_masks:  # An entry stands if those further out lead back to it.
        doubt = np.abs(2 * found - at(0, Care.PINNED, 2) - here)
        is_open |= doubt > np.maximum(slack, _STEADY * np.abs(found - here))
    points = range(len(_ROUNDINGS))
    untied = (n for n in points if not anywhere(is_open & np.isnan(at(n, Care.WATCHFUL))))
    point = None if has_tied_masks else next(untied, None)
    if point is None and any(
        anywhere(is_open & (np.abs(at(n, Care.PINNED) - found) > slack)) for n in points[1:]
    ):
        raise Error(located(_ERRATIC))
    found = np.where(is_open, at(point or 0, Care.PINNED), here)
    for step in _OF_ZEROS if near.has_zeros() else ():
        if not anywhere(is_open):
            break
        close = at(point or 0, Care.WATCHFUL, 1, step)
        if anywhere(is_open & np.isnan(close)):  # A tie that stays further out says nothing.
            stays = np.isnan(at(point or 0, Care.WATCHFUL))
            close = np.where(stays, at(point or 0, Care.PINNED, 1, step), close)
        gap = np.abs(close - found)
        if anywhere(differs := is_open & (gap > slack)):
            drift = np.abs(at(point or 0, Care.PINNED, 2, step) - close)
            # A sum may have absorbed the move, and left a mask tied.
            if has_tied_masks or anywhere(differs & ~(drift <= _STEADY * gap)):
                raise Error(located(_ERRATIC))
            found = np.where(differs, close, found)
        is_open &= np.isnan(close)
    return _like(first.arrays, found)


def agree(group: Group, arrays: Sequence[Array], others: Sequence[Array]) -> bool:
    """Return whether two derivatives are alike on all ranks."""
    slack = _SAME * _sizes(arrays, flat(arrays))
    return all(group.gather(bool(np.all(np.abs(flat(arrays) - flat(others)) <= slack))))


def _sizes(arrays: Sequence[Array], entries: np.ndarray) -> np.ndarray:
    """Return for each of the entries the largest in its array."""
    return flat(
        [np.full(part.size, np.abs(part).max(initial=0)) for part in _like(arrays, entries)]
    )


def _like(arrays: Sequence[Array], entries: np.ndarray) -> list[Array]:
    parts = np.split(entries, np.cumsum([array.size for array in arrays], dtype=int))
    return [
        (part if np.iscomplexobj(array) else part.real).reshape(array.shape).astype(array.dtype)
        for array, part in zip(arrays, parts)
    ]
