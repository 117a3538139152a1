"""Checkpoints in a chain, by which the residuals of its blocks fit a budget of bytes.

The steps are divided into a tree of segments. The forward sweep keeps the state, which is all live
slots, at the start of each part of the root, and no residuals. The backward sweep takes the parts
from last to first. It runs a leaf again with residuals, and reverses it. Any other part it runs
again to find the states of that one's own parts, and descends.

The tree is built from the top. A segment whose residuals fit its room is a leaf. Any other is cut
into parts with about equal residuals: just enough for each to fit half of the room, if their states
fit the other half, and otherwise as many as a third of the room has states for, but at least two.
Each level of the tree costs one more run of the steps.

Invariants:

- The room of a part is that of its segment, less the states of the earlier parts, which are held
  while it is reversed.
- What the blocks received is kept throughout, and comes off the budget first. So no message is sent
  twice, and each rank may divide its chain in its own way.

Steps differ in size, and parts may too. `transform/checkpoints.py` has the planner for loops inside
a jaxpr, whose intervals must be equal.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mpiad import transform


class Segment(NamedTuple):
    """The steps of a chain from `start` up to `end`.

    The state is kept at the start of each part. Without parts, the residuals of all its steps fit.
    """

    start: int
    end: int
    parts: Sequence["Segment"] = ()


def divide(kept: Sequence[int], states: Sequence[int], received: int, budget: float) -> Segment:
    """Plan the checkpoints, or raise an error if none fit the budget.

    `kept` has the bytes of each step's residuals, and `states` the bytes that are alive before it.
    """
    totals = np.concatenate([[0], np.cumsum(kept)])

    def segment(start: int, end: int, room: float) -> Segment | None:
        if (needed := totals[end] - totals[start]) <= room:
            return Segment(start, end)
        if end - start == 1 or room <= 0:
            return None
        state = max(1, *states[start + 1 : end])
        count = math.ceil(2 * needed / room)
        if count * state > room / 2:
            count = int(room / 3 // state)
        count = max(2, count)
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
    # Halving at each level would take the least.
    levels = math.ceil(math.log2(len(kept)))
    raise transform.too_large(received + max(kept) + levels * max(states), budget)
