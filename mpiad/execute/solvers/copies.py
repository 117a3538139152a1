"""Unknowns of which several ranks hold a copy, such as the nodes on the border of two subdomains.

A global multiplier is another example. Each of those ranks has the same equation, so the system is
singular unless the copies are known to be one. They are found by giving every rank's unknowns
another random change: only copies of one equation then still agree. Entries meet on a rank that is
chosen by their value, which from then on adds up their parts of a vector.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.execute.solvers.vectors import Ranks

_ROUNDING = 1e-10  # Ranks may add up the same terms in different orders.


class Copies(NamedTuple):
    ranks: Ranks
    entries: ndarray  # This rank's that are shared, in the order of the ranks on which they meet.
    counts: ndarray  # How many meet on each rank.
    arriving: ndarray  # How many from each rank meet here.
    classes: ndarray  # For each of those, the number of the unknown that it is a copy of.

    def summed(self, vector: ndarray) -> ndarray:
        """The vector with the sum of all copies in the place of each. It is collective."""
        parts, _ = self.ranks.exchange(vector[self.entries], self.counts, self.arriving)
        totals = np.zeros(len(parts), vector.dtype)
        np.add.at(totals, self.classes, parts)
        sums, _ = self.ranks.exchange(totals[self.classes], self.arriving, self.counts)
        summed = vector.copy()
        summed[self.entries] = sums
        return summed


def find(ranks: Ranks, marks: ndarray, values: ndarray, tolerance: float) -> Copies | None:
    """Find the copies among all ranks' entries, if there are any. It is collective.

    Copies have equal rows of `marks`, and `values` within the tolerance. A row with NaN has none.
    """
    if ranks.size == 1:
        return None
    entries = np.flatnonzero(np.isfinite(marks).all(1))
    mantissas = np.frexp(marks[entries, 0])[0].astype(np.float32)
    hosts = (mantissas.view(np.uint32) % ranks.size).astype(int)
    order = np.argsort(hosts, kind="stable")
    entries, hosts = entries[order], hosts[order]
    counts = np.bincount(hosts, minlength=ranks.size)
    rows, arriving = ranks.exchange(np.column_stack([marks[entries], values[entries]]), counts)

    order = np.argsort(rows[:, 0])
    rows = rows[order]
    limits = _ROUNDING * np.abs(rows[1:])
    limits[:, -1] = tolerance
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (np.abs(np.diff(rows, axis=0)) > limits).any(1)
    classes = np.empty(len(rows), int)
    classes[order] = np.cumsum(is_first) - 1
    is_copy = np.bincount(classes)[classes] > 1
    if not ranks.any(is_copy.any()):
        return None

    is_mine = ranks.exchange(is_copy, arriving, counts)[0]
    senders = np.repeat(np.arange(ranks.size), arriving)
    counts = np.bincount(hosts[is_mine], minlength=ranks.size)
    arriving = np.bincount(senders[is_copy], minlength=ranks.size)
    _, classes = np.unique(classes[is_copy], return_inverse=True)
    return Copies(ranks, entries[is_mine], counts, arriving, classes)
