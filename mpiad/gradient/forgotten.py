"""Noticing that `replicated=` has been forgotten.

Each rank's optimiser would then go its own way.
"""

import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from mpiad.errors import Error, Site, located
from mpiad.gradient.objective import nearly_equal
from mpiad.runtime.backend import PerRank
from mpiad.runtime.group import Group
from mpiad.tables import Recent

_SAMPLES = 8
_ADVICE = (
    "Without replicated=, each rank gets only its own share of the derivative. "
    "If this is one variable, name it in\n"
    "replicated=, and every rank gets the whole. If each rank has its own, pass replicated=()."
)

# The arguments that have been warned of, by the line of the call and their name.
_told = PerRank[Recent[tuple[Site, str], bool]](lambda: Recent(most=1024))


class _Excerpt(NamedTuple):
    """A few elements of a leaf, which are enough to show that most leaves differ among ranks."""

    shape: tuple[int, ...]
    elements: np.ndarray
    share: np.ndarray | None  # The gradient, if it is one number.

    @staticmethod
    def of(x: np.ndarray, share: ArrayLike) -> "_Excerpt":
        elements = x.flat[:: x.size // _SAMPLES + 1]
        return _Excerpt(x.shape, elements, np.asarray(share).reshape(()) if x.size == 1 else None)

    def matches(self, other: "_Excerpt") -> bool:
        if self.shape != other.shape:
            return False
        is_same = self.elements.tobytes() == other.elements.tobytes()
        return is_same or (self.share is not None and nearly_equal(self.elements, other.elements))


def check(
    group: Group,
    site: Site,
    names: Sequence[str],
    leaves: Sequence[ArrayLike],
    shares: Sequence[ArrayLike],
) -> None:
    """Look for shared variables in a gradient that was taken without `replicated=`. Collective.

    `site` is where the option could have been given, and `shares` has this rank's gradients.

    A number that is equal on all ranks is an error if its shares differ, and such an array gets a
    notice. The ranks compare a few elements of each leaf, so unless those are equal this costs one
    small allgather.
    """
    if group.size == 1:
        return
    mine = {
        name: (np.asarray(x), share)
        for name, x, share in zip(names, leaves, shares)
        if not _told.value.get((site, name))
    }
    reports = group.gather({name: _Excerpt.of(*pair) for name, pair in mine.items()})
    arrays = []
    for name, first in reports[0].items():
        if not all(name in report and first.matches(report[name]) for report in reports):
            continue
        if first.share is None:
            arrays.append(name)
        elif found := _different_shares(group, name, [report[name].share for report in reports]):
            if not first.shape:
                raise Error(located(f"{found}\n{_ADVICE}", site))
            _tell(group, site, name, found)
    if arrays:
        by_rank = group.gather([_digest(mine[name][0]) for name in arrays])
        for name, *digests in zip(arrays, *by_rank):
            if len(set(digests)) == 1 and None not in digests:
                _tell(group, site, name, f"{name} is equal on all ranks.")


def _different_shares(group: Group, name: str, shares: Sequence[Any]) -> str:
    """A sentence that says how the ranks' gradients differ, or the empty string."""
    for rank, share in zip(group.members, shares):
        if share.tobytes() != shares[0].tobytes() and not nearly_equal(shares[0], share):
            where = f"{shares[0]} on rank {group.members[0]} and {share} on rank {rank}"
            return f"{name} is equal on all ranks, but its gradient is {where}."
    return ""


def _digest(x: np.ndarray) -> int | None:
    """A checksum, or None for a constant array, which is how many a distributed field begins."""
    return None if not x.size or (x == x.flat[0]).all() else zlib.crc32(x.tobytes())


def _tell(group: Group, site: Site, name: str, found: str) -> None:
    _told.value[site, name] = True
    if group.rank == 0:
        print("mpiad:", located(f"{found}\n{_ADVICE}", site), file=sys.stderr, flush=True)
