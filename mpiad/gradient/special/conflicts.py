"""Hard ties that no side of the arguments keeps: one that is thin, or two that are opposed.

`ties` defines the terms. This runs only if some hard tie breaks on each side of the inward
direction, and it sees every entry of the lines that have moved. A tie's *normal* has the slopes of
its margin along a few random directions, and two ties are *opposed* if their normals are.

A remainder that wraps around is made anew at moved arguments. So its tie counts only if that makes
something jump which a decision has tested, or which another rank may test.

All of it is collective.
"""

from collections.abc import Callable
from itertools import chain

import numpy as np

from mpiad.capture import TiedEntries
from mpiad.errors import Error, Site, located
from mpiad.gradient.special import convergence
from mpiad.runtime.group import Group

_MOST_DIRECTIONS = 12
# The length of a normal. Among very many ties, short ones would be opposite by chance.
_SHORT, _LONG, _MANY = 4, 6, 20_000
_RESOLUTION = 1e-3  # Of the angle between the sides that two ties need.
_MIXER = 0x9E3779B97F4A7C15 >> 1

_FIX = (
    "\nTake the shortcut out, or start from arguments that are not so special. "
    "If the derivative is right on either\n"
    "side of the test, wrap what it tests in mpiad.constant(...)."
)
BREAKS = (
    "This test goes the way it did only at these very arguments, "
    "so the derivative of the path that ran is not the\n"
    "function's. It skips work or reuses a result where a value is exactly zero or unchanged."
    + _FIX
)
_CONTRADICTS = (
    "This test is tied, and so is the one at {}. "
    "No change of the arguments lets both go the way they did,\n"
    "so the derivative of the path that ran is that of neither side. "
    "Make one the `else` of the other, write the\n"
    "choice with np.where or np.maximum, or start from arguments that are not so special. "
    "A rounding, a remainder or a\n"
    "search is such a test if its point is on the edge of a cell. "
    "Look the value up with np.interp instead."
)


def refuse(
    group: Group,
    ties: TiedEntries,
    hard: np.ndarray,
    margins: Callable[[int, int], np.ndarray],
    has_an_effect: Callable[[Site], bool],
) -> None:
    """Raise if a `hard` tie is thin, or if two need opposite sides.

    `margins(seed, sign)` gives those on one side of a direction, which for the seed 0 is the inward
    one. `has_an_effect` says whether the remainders of a line count.
    """
    length = _LONG if group.sum(np.array(float(hard.sum()))) > _MANY else _SHORT
    # `a * b > 0` breaks along many directions, and `u == u.max()` holds for another entry in each.
    # For those, one entry that moves and holds is enough to show that the line has sides.
    is_pooled = ~ties.is_tolerance & ((ties.sense != 0) | ties.is_of_two_variables)
    always_breaks, moves = hard.copy(), np.zeros_like(hard)
    slopes, bends = list[np.ndarray](), np.zeros(hard.shape)
    for seed in range(_MOST_DIRECTIONS):
        ahead, behind = margins(seed, 1), margins(seed, -1)
        always_breaks &= (ahead < 0) & (behind < 0)
        moves |= (ahead != 0) | (behind != 0)
        if seed < length:
            slopes.append(ahead - behind)
            bends = np.hypot(bends, ahead + behind)
        with_sides = _on_any_rank(group, ties.where(hard & moves & ~always_breaks))
        is_thin = always_breaks & ~(is_pooled & ties.on(with_sides))
        is_sure, may_be = np.any(group.gather([(is_thin & ~is_pooled).any(), is_thin.any()]), 0)
        if seed + 1 >= length and (is_sure or not may_be):
            break
    normals = np.array(slopes).T
    is_linear = hard & (ties.sense != 0) & ~ties.is_tolerance
    is_linear &= bends < 0.01 * np.linalg.norm(normals, axis=1)

    def first_fault(counts: np.ndarray) -> tuple[str, Site] | None:
        mine: tuple[str, Site] | None
        if site := ties.first(is_thin & counts & ties.ends_loop):
            mine = convergence.STOPPED_EARLY, site
        else:
            mine = (BREAKS, site) if (site := ties.first(is_thin & counts)) else None
        among = is_linear & counts
        if pair := _opposed(group, normals[among], ties.lines[among], ties.sites):
            return mine or (_CONTRADICTS.format(pair[1]), pair[0])
        return mine

    fault = first_fault(hard)
    remainders = _on_any_rank(group, ties.where(hard & moves & ties.is_of_a_remainder))
    if remainders and any(group.gather(bool(fault))):
        idle = {site for site in sorted(remainders) if not has_an_effect(site)}
        fault = first_fault(~(ties.is_of_a_remainder & ties.on(idle)))
    with group.together():
        if fault:
            raise Error(located(*fault))


def _on_any_rank(group: Group, sites: set[Site]) -> set[Site]:
    return set[Site]().union(*group.gather(sites))


def _opposed(
    group: Group, normals: np.ndarray, lines: np.ndarray, sites: list[Site]
) -> tuple[Site, Site] | None:
    """Return the lines of two opposed ties, the first of which is this rank's, if it finds any.

    Each normal is turned so that its first slope is positive. Opposed ones are then in one cell of
    a grid, and only one of them was turned. The cells are dealt out to the ranks.
    """
    sites_by_rank = group.gather(sites)
    ends = np.cumsum(list(map(len, sites_by_rank)))
    lines = lines + ends[group.rank] - len(sites)
    signs = np.where(normals[:, 0] < 0, -1, 1)
    turned = normals * (signs / np.linalg.norm(normals, axis=1) / _RESOLUTION)[:, None]
    pairs = list[tuple[int, int]]()
    for offset in (0, 0.5):  # A pair may lie across the edge of a cell.
        cells = np.zeros(len(turned), np.int64)
        for column in np.floor(turned + offset).astype(np.int64).T:
            cells = (cells + column) * _MIXER
        owners = (cells >> 32) % group.size
        parts = (np.flatnonzero(owners == rank) for rank in range(group.size))
        dealt = group.exchange([(cells[n], turned[n], signs[n], lines[n]) for n in parts])
        pairs += _opposed_in_cells(*map(np.concatenate, zip(*dealt)))
    everyones = list(chain(*sites_by_rank))
    for pair in chain(*group.gather(pairs)):
        for one, other in (pair, pair[::-1]):
            if ends[group.rank] - len(sites) <= one < ends[group.rank]:
                return everyones[one], everyones[other]
    return None


def _opposed_in_cells(
    cells: np.ndarray, turned: np.ndarray, signs: np.ndarray, lines: np.ndarray
) -> list[tuple[int, int]]:
    """Return the lines of at most one pair that are alike once turned, and have opposite signs."""
    order = np.lexsort((turned[:, 0], cells))
    turned, signs, lines = turned[order], signs[order], lines[order]
    is_alike = np.linalg.norm(np.diff(turned, axis=0), axis=1) < 0.01
    found = np.flatnonzero(is_alike & (signs[1:] != signs[:-1]))[:1]
    return [(min(lines[n : n + 2]), max(lines[n : n + 2])) for n in found]
