"""What a recording's limit has skipped, if it was taken beyond a tolerance or a cancellation.

With its masks as they were recorded, the program has neither, so its limit can be taken from the
closest points. That limit is the *literal* one: the derivative of the program as it is written. It
is wrong where a mask only patches a formula, and it shows two things.

- Whether a tolerance is a *threshold*, which is a part of the function, as that of Huber's loss or
  of a dead zone is. Then the formula beyond it does not lead back to the value at the arguments, or
  the slope inside it changes fast enough to meet the one beyond. The literal limit is the result.
- Whether another kink or a bend lies before the points that the limit was taken from. An entry that
  the masks do not affect then gets its literal limit, and for any other that is an error.

All of this is collective.
"""

import numpy as np

from mpiad.errors import Error, Site, located
from mpiad.gradient.special.limit import Found, Limit
from mpiad.runtime.group import Group
from mpiad.typing import Array

# Of an offset, relative to what the masks add to the value at the tolerance. A small constant in a
# divisor causes one too, so between these the tolerance may be either kind.
_NEGLIGIBLE, _CLEAR = 1e-4, 2e-2
_UNCLEAR = (
    "This test is within a tolerance, and the formula beyond that almost continues the value "
    "inside it.\nmpiad cannot tell which of their slopes is meant. "
    "For the one inside, wrap what it tests in\nmpiad.constant(...). "
    "Otherwise take the tolerance out, or start from arguments that are not so special."
)
_BENDS = (
    "This test patches a formula, whose slope can only be taken some way off, "
    "and the function has another kink\nor a sharp bend before that. "
    "Write the patch as a series that has the right slope, and wrap what it\n"
    "tests in mpiad.constant(...), or start from arguments that are not so special."
)


def corrected(
    group: Group, limit: Limit, found: Found, literal: Found, tolerance: float, site: Site | None
) -> list[Array]:
    """Return the derivative, from the limit that was `found` with masks made anew.

    `tolerance` is the distance that leaves all of those that have one, or zero.
    """
    difference = limit.largest(found.entries - literal.entries)
    if difference <= limit.slack(found.entries, literal.entries, with_noise=False):
        return found.arrays
    distances = set().union(*group.gather(set(np.unique(found.distances).tolist()))) - {0}
    if tolerance and _is_a_threshold(limit, found, literal, tolerance, min(distances), site):
        return literal.arrays
    entries, slack = found.entries, limit.slack(found.entries, literal.entries)
    for distance in sorted(distances):
        near, far = (literal.run(factor * distance).entries for factor in (1, 2))
        continued = 2 * near - far
        gap = np.minimum(np.abs(near - literal.entries), np.abs(continued - literal.entries))
        is_bent = (found.distances == distance) & (gap > slack)
        is_masked = np.minimum(np.abs(near - entries), np.abs(continued - entries)) > slack
        if limit.largest(is_bent & is_masked):
            raise Error(located(_BENDS, site))
        entries = np.where(is_bent, literal.entries, entries)
    return limit.unscaled(entries)


def _is_a_threshold(
    limit: Limit, found: Found, literal: Found, tolerance: float, distance: float, site: Site | None
) -> bool:
    """Return whether the tolerance is a part of the function. `distance` lies beyond it."""
    largest, share = limit.largest, tolerance / distance
    near, far = (literal.run(factor * distance) for factor in (1, 2))
    change = near.entries - literal.entries
    is_smooth = largest(far.entries - near.entries - change) <= largest(change) / 4
    if is_smooth and share * largest(change) > largest(found.entries - literal.entries) / 2:
        return True
    offsets = limit.offsets(found.run).at(distance)
    if not largest(offsets):
        return False
    offset = largest(np.where(offsets != 0, offsets - limit.offsets(literal.run).at(distance), 0))
    effect = share * largest(found.run(distance).rise - near.rise)
    if offset <= max(_NEGLIGIBLE * effect, largest(offsets) / 2):
        return False
    if offset < _CLEAR * effect:
        raise Error(located(_UNCLEAR, site))
    return True
