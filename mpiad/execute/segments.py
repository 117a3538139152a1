"""Where a chain keeps its state, so that what its blocks keep fits a budget.

Reverse runs each segment again.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mpiad import transform


class Segment(NamedTuple):
    """Steps of a chain.

    The state is kept at the start of each part. Without parts, all that the steps keep fits.
    """

    start: int
    end: int
    parts: Sequence["Segment"] = ()


def divide(kept: Sequence[int], states: Sequence[int], received: int, budget: float) -> Segment:
    """`kept` has the bytes that each step keeps, and `states` those that are alive before it."""
    totals = np.concatenate([[0], np.cumsum(kept)])

    def segment(start: int, end: int, room: float) -> Segment | None:
        if (needed := totals[end] - totals[start]) <= room:
            return Segment(start, end)
        if end - start == 1 or room <= 0:
            return None
        state = max(1, *states[start + 1 : end])
        # Parts that each fit into half of the room, or else as many as a share of it has states
        # for.
        count = math.ceil(2 * needed / room)
        count = max(2, count if count * state <= room / 2 else int(room / 3 // state))
        cuts = np.searchsorted(totals, np.linspace(totals[start], totals[end], count + 1)[1:-1])
        bounds = [start, *np.unique(np.clip(cuts, start + 1, end - 1)).tolist(), end]
        parts = []
        for number, (first, last) in enumerate(pairwise(bounds)):
            # The states of later parts are gone by the time that this one is reversed.
            if (part := segment(first, last, room - number * state)) is None:
                return None
            parts.append(part)
        return Segment(start, end, parts)

    if whole := segment(0, len(kept), budget - received):
        return whole
    raise transform.too_large(
        received + max(kept) + math.ceil(math.log2(len(kept))) * max(states), budget
    )
