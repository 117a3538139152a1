"""A derivative at a kink or a singular point, as the limit of those along one direction.

Nothing is tied at a generic point nearby, so every `max`, `abs` and root there has its true slope,
and all of them take the same side. The limit is then the derivative if the function has one, and
that of one side if not.

The derivative is taken at two distances, and at a third unless those agree. If they approach a
limit as a power of the distance, it is extrapolated. If they grow, there is none. If they merely
differ, other kinks lie in between, and the closest point's derivative stands. If rounding spoils
the closest points, `rounding` finds the limit from further out. Last, `closer` looks for a kink
or a bend that lies before all those points. Inside a tolerance and where a formula cancels, the
closest points say nothing. There `offsets` looks for it in the function's values, and `crossings`
in the sides that the program's kinks take.

A distance is relative to the arguments' sizes.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient.audit import ROUNDINGS
from mpiad.gradient.special.closer import CloserLook
from mpiad.gradient.special.crossings import Crossings
from mpiad.gradient.special.nearby import Direction, Vicinity, flat
from mpiad.gradient.special.offsets import Offsets
from mpiad.gradient.special.rounding import RoundingLadder
from mpiad.runtime import backend
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.transform.special import shaking
from mpiad.typing import Array

_SHRINK = 4  # From one distance to the next.
# A first distance that leaves any tolerance around a tie, and where cancellation does little harm.
_WIDE = 2e-3
_REACH = 0.6  # No entry changes its sign within this distance.
# What a difference must shrink to from one distance to the next, if it is to vanish.
_SLOWEST = 0.9
_MISFIT = 0.1  # How far two differences may be from parallel, if they are to follow one power.
_SAME = 1e-4  # The relative difference below which two derivatives agree.
_CANCELS = (
    "A formula is patched or singular at these very arguments, and around them it cancels, "
    "as (1 - cos(x)) / x does\n"
    "around zero. Rounding leaves too few digits for its slope. "
    "Write it in a form that does not cancel, as with\n"
    "np.expm1, np.sinc or a series, or start from other arguments."
)
_HIDDEN_BEND = (
    "A formula is patched or singular at these very arguments, and the function has another kink "
    "or a sharp bend\nso close to them that rounding leaves too few digits for the slope before "
    "it. Write the formula in a form\nthat does not cancel, as with np.expm1, np.sinc or a "
    "series, or start from other arguments."
)


def can_move() -> bool:
    """Return whether the program can run at moved arguments, which it never does on a model."""
    return backend.current.refines_derivatives


class Derivatives(NamedTuple):
    """What one run of the differentiated program gives: cotangents or tangents, and its outputs."""

    outputs: list[Array]
    arrays: list[Array]
    # The sum of the binary exponents of the active divisors in numba kernels. A kernel patches a
    # formula without a mask, and shows it by a divisor that vanishes towards the point.
    divisors: int = 0
    # Whether it is a second derivative, in which even a root that no test guards may cancel.
    is_of_second_order: bool = False
    outcomes: int = 0  # The checksum that `crossings` describes, if the program was shaken.

    def completed(self, other: "Derivatives") -> list[Array]:
        """Return the arrays, with the other's entries in place of NaN."""
        pairs = zip(self.arrays, other.arrays)
        return [np.where(np.isnan(mine), theirs, mine) for mine, theirs in pairs]


# They run the program at some variables, and give its derivative and the checksum of its outcomes.
Run = Callable[[list[np.ndarray], Care], Derivatives]
Outcomes = Callable[[list[np.ndarray]], int]


class Failure(Enum):
    """Why a direction gives no limit."""

    NOT_A_NUMBER = auto()  # The direction leaves the function's domain.
    JUMP = auto()  # The function's value jumps along it.
    GROWTH = auto()  # The derivative grows without bound.


class Approach(NamedTuple):
    """What is known of the program on the way to the point. It is the same on all ranks."""

    may_be_patched: bool
    tolerance: float = 0  # Shorter distances do not leave a mask.
    # Whether shorter distances than the usual ones may mislead, as inside some other tolerance.
    distrusts_closer: bool = False
    moves_zeros_alone: bool = True  # Whether those keep the path if only zeros take them.
    can_shake: bool = True


class _Reading(NamedTuple):
    """What a run at one distance shows."""

    entries: np.ndarray  # Those in doubt, times their units.
    rise: np.ndarray  # The change of the function's values.
    move: float  # The largest such change, on any rank.
    divisors: int


class _Reader(Protocol):
    def __call__(self, step: float, care: Care = Care.PINNED, /) -> _Reading: ...


class _Way(NamedTuple):
    """The runs of the program along one direction, by their distance."""

    read: _Reader
    # The entries of a reading, or NaN at a distance that is not allowed.
    entries: Callable[[float, Care], np.ndarray]
    outcomes: Callable[[float], list[int]]  # All ranks' checksums.
    are_moves_exact: bool  # Whether only zeros move, so that no move is rounded.
    tried: list[float]  # The distances so far.


class Found(NamedTuple):
    """A limit along one direction."""

    arrays: list[Array]
    entries: np.ndarray  # As in a reading.
    # For each of those, the distance that it is from, or zero if the closest points had a say.
    distances: np.ndarray
    run: _Reader


class Limit:
    """The limit of those entries of a derivative that are in doubt. Methods are collective.

    The other entries stay as they are in `first`, the derivative at the arguments themselves.

    Args:
        is_of_inputs: Whether the derivative has an array for each variable that moves. The
            variables' units then make the arrays comparable.
        epsilon: The program's rounding error on any rank.
        is_confined: Whether the program has a solver, which might fail or never end far from the
            arguments.
        everywhere: Whether all entries are in doubt. Otherwise those are that are not finite.
    """

    def __init__(
        self,
        group: Group,
        near: Vicinity,
        first: Derivatives,
        is_of_inputs: bool,
        epsilon: float,
        is_confined: bool,
        everywhere: bool = False,
    ) -> None:
        self._group = group
        self._near, self._inward = near, near.inward()
        self._first = first
        self._is_of_inputs = is_of_inputs
        self._has_zeros = near.has_zeros()
        self._has_only_zeros = near.has_only_zeros()
        self._epsilon = epsilon
        self._reach = _REACH if is_confined else np.inf
        self._shortest = epsilon**3 * is_confined  # A solver's norms may underflow below it.
        self._in_doubt = [np.asarray(~np.isfinite(array) | everywhere) for array in first.arrays]
        units = near.units if is_of_inputs else [1.0] * len(first.arrays)
        self._units = flat([np.full(mask.sum(), unit) for mask, unit in zip(self._in_doubt, units)])
        self._outputs = flat(first.outputs)
        self._noise = ROUNDINGS * epsilon * self.largest(self._outputs)

    def along(self, sign: int, at: Run, outcomes: Outcomes, approach: Approach) -> Found | Failure:
        """Return the derivative's limit on one side of the inward direction, or why it has none."""
        way = self._way(self._inward, sign, at, outcomes)
        read = way.read
        cares = Care.PINNED, Care.WATCHFUL, Care.SHAKEN
        plain, watched, shaken = (_with_care(way, care) for care in cares)
        # Without a tolerance, this is 1e-9 in double precision and a thousand roundings in single.
        step = min(_WIDE, max(self._epsilon**0.57, approach.tolerance * _SHRINK**2))
        with np.errstate(all="ignore"):
            found = self._extrapolated(read, step, may_differ=step < _WIDE)
            closest = min(filter(None, way.tried))
            may_cancel = approach.may_be_patched or self._first.is_of_second_order
            may_cancel = may_cancel or self._has_a_vanishing_divisor(read, step, found)
            distances = np.zeros(len(self._units))
            ladder = RoundingLadder(
                plain, shaken, shaking.ROUNDINGS, step, self._epsilon, self.largest
            )
            if may_cancel and ladder.cancels():
                limits, distances, distance = ladder.estimate()
                if not isinstance(found, Failure):
                    limits = np.where(distances > 0, limits, found)
                found = self._unless_a_jump(read, found, limits, distance)
            if found is Failure.GROWTH and step < _WIDE:
                found = self._extrapolated(read, _WIDE, may_differ=False)
            if isinstance(found, Failure):
                return found
            is_spoiled = distances > 0
            has_zeros = self._has_zeros and approach.moves_zeros_alone
            start = self._closest_of_all(has_zeros)

            def has_skipped_a_kink(limits: np.ndarray) -> bool:
                if self.largest(self.offsets(read).at(closest)):
                    return True
                if not approach.can_shake or self.agree(plain(start), limits):
                    return False
                return self._crossings(way, start).spoil(limits, np.where(is_spoiled, 0, step))

            if approach.tolerance:
                distances = np.where(is_spoiled, distances, closest)
            elif not approach.distrusts_closer or has_skipped_a_kink(found):
                known = self.largest, step, self._epsilon, may_cancel
                look = CloserLook(plain, watched, shaken if approach.can_shake else None, *known)
                if (checked := look.corrected(found, ~is_spoiled, self._noise, has_zeros)) is None:
                    return Failure.GROWTH
                found = checked
            if self.largest(is_spoiled):
                if self._is_of_inputs:  # The kinks that other entries cross do not matter to these.
                    way = self._way(self._only(is_spoiled), sign, at, outcomes)
                self._refuse_a_hidden_bend(way, found, distances * is_spoiled, start, approach)
        return Found(self.unscaled(found), found, distances, read)

    def offsets(self, read: _Reader) -> Offsets:
        return Offsets(
            lambda step: read(step).rise,
            lambda step: read(step, Care.SHAKEN).rise,
            self.largest,
            self._outputs,
            self._epsilon,
            self._has_only_zeros,
        )

    def entries(self, arrays: Sequence[Array]) -> np.ndarray:
        """Return the entries of a derivative that are in doubt, in one row."""
        return flat([np.asarray(array)[mask] for array, mask in zip(arrays, self._in_doubt)])

    def filled(self, entries: np.ndarray) -> list[Array]:
        """Return the first derivative, with these entries in place of those in doubt."""
        arrays = [np.array(array) for array in self._first.arrays]
        for array, mask, part in zip(arrays, self._in_doubt, self._parts(entries)):
            array[mask] = part if array.dtype.kind == "c" else part.real
        return list(arrays)

    def unscaled(self, entries: np.ndarray) -> list[Array]:
        """Return the derivative that has the entries of a reading."""
        return self.filled(entries / self._units)

    def slack(self, entries: np.ndarray, others: np.ndarray, with_noise: bool = True) -> float:
        """Return how far the entries of two readings may differ and still be alike.

        The noise is what the size of the function's values suggests for entries that are zero.
        """
        relative = max(_SAME, 10 * self._epsilon**0.4)
        return float(relative * self.largest(np.append(entries, others)) + with_noise * self._noise)

    def agree(self, entries: np.ndarray, others: np.ndarray) -> bool:
        """Return whether the entries of two readings are alike on all ranks."""
        return self._on_all_ranks(np.abs(entries - others) <= self.slack(entries, others))

    def _closest_of_all(self, has_zeros: bool) -> float:
        """Return the shortest distance at which the program is ever run."""
        distances = CloserLook.distances(self._epsilon, has_zeros)
        return next(distance for distance in distances if distance > self._shortest)

    def _way(self, direction: Direction, sign: int, at: Run, outcomes: Outcomes) -> _Way:
        tried: list[float] = []

        @lru_cache(8)
        def run(step: float, care: Care) -> _Reading:
            tried.append(step)
            there = at(self._near.moved(direction, sign * step), care)
            rise = flat(there.outputs) - self._outputs
            entries = self.entries(there.arrays) * self._units
            return _Reading(entries, rise, self.largest(rise), there.divisors)

        def read(step: float, care: Care = Care.PINNED) -> _Reading:
            return run(step, care)

        def entries(step: float, care: Care) -> np.ndarray:
            is_allowed = self._shortest < step < self._reach
            return run(step, care).entries if is_allowed else np.nan * self._units

        def checksums(step: float) -> list[int]:
            return self._group.gather(outcomes(self._near.moved(direction, sign * step)))

        return _Way(read, entries, checksums, self._near.moves_only_zeros(direction), tried)

    def _only(self, flags: np.ndarray) -> Direction:
        """Return the inward direction for the variables' entries that a reading's flags mark."""
        moves = [np.zeros_like(mask) for mask in self._in_doubt]
        for marks, mask, part in zip(moves, self._in_doubt, self._parts(flags)):
            marks[mask] = part
        return self._near.restricted(self._inward, moves)

    def _parts(self, entries: np.ndarray) -> list[np.ndarray]:
        return np.split(entries, np.cumsum([mask.sum() for mask in self._in_doubt], dtype=int))

    def _crossings(self, way: _Way, start: float) -> Crossings:
        runs = way.outcomes, _with_care(way, Care.PINNED), _with_care(way, Care.SHAKEN)
        return Crossings(*runs, self.largest, self._epsilon, start, way.are_moves_exact)

    def _refuse_a_hidden_bend(
        self, way: _Way, limits: np.ndarray, distances: np.ndarray, start: float, approach: Approach
    ) -> None:
        """Raise if the limits that have a distance were taken from beyond a kink or a bend."""
        read, is_far = way.read, distances > 0

        def leads_back(step: float) -> bool:
            continued = 2 * read(step).entries - read(2 * step).entries
            return self.agree(np.where(is_far, continued, limits), limits)

        # A recording's tolerance may cause an offset by itself, which `skipped` looks into.
        nearest = 1 / self.largest(is_far / distances)
        is_bent = not approach.tolerance and self.offsets(read).show_a_bend(
            nearest, _REACH, leads_back
        )
        reached = np.minimum(RoundingLadder.GROWTH * distances, self._reach / 2)
        if is_bent or (approach.can_shake and self._crossings(way, start).spoil(limits, reached)):
            raise Error(located(_HIDDEN_BEND))

    def _has_a_vanishing_divisor(
        self, read: _Reader, step: float, found: np.ndarray | Failure
    ) -> bool:
        """Return whether a kernel may divide by a number that is zero at the point."""
        if found is Failure.NOT_A_NUMBER:  # Such a divisor may have rounded to zero already.
            return any(self._group.gather(bool(read(step).divisors)))
        return any(self._group.gather(read(step).divisors != read(step / _SHRINK).divisors))

    def _unless_a_jump(
        self, read: _Reader, found: np.ndarray | Failure, limits: np.ndarray, distance: float
    ) -> np.ndarray | Failure:
        """Return the limits of a formula that cancels, which has its digits at this distance."""
        if self.largest(np.isinf(limits)):
            raise Error(located(_CANCELS))
        # Close by, rounding alone may look like a jump.
        step = min(distance, self._reach)
        if found is Failure.JUMP and self._jumps(read, step):
            return found
        return limits

    def _jumps(self, read: _Reader, step: float) -> bool:
        """Return whether the value jumps, from the readings at `step` and the next distance."""
        far, near = read(step), read(step / _SHRINK)
        explained = self._noise + step * self.largest(far.entries)
        if not (near.move > _SLOWEST * far.move and near.move > explained):
            return False
        # Where terms cancel in both the value and the slope, the slope of the tied path still
        # shows how large they are, and so what rounding leaves of them.
        return near.move > ROUNDINGS * self._epsilon * self.largest(read(0).entries)

    def _extrapolated(self, read: _Reader, step: float, may_differ: bool) -> np.ndarray | Failure:
        """Return the limit from `step` and shorter distances.

        If the derivatives `may_differ`, they need only stay bounded, and the closest one stands.
        """
        readings = []
        for distance in (step, step / _SHRINK):
            readings.append(read(distance))
            if not self._on_all_ranks(~np.isnan(readings[-1].entries)):
                return Failure.NOT_A_NUMBER
        if self._jumps(read, step):
            return Failure.JUMP
        first, second = (reading.entries for reading in readings)
        if not self._on_all_ranks(np.isfinite([first, second])):
            return Failure.GROWTH
        if self.largest(first - second) <= self._epsilon**0.4 * self.largest(first) + self._noise:
            return _continued(first, second, 1 / _SHRINK)
        third = read(step / _SHRINK**2).entries
        if not self._on_all_ranks(~np.isnan(third)):
            return Failure.NOT_A_NUMBER
        earlier, later = first - second, second - third
        pairs = (earlier, earlier), (earlier, later), (later, later)
        products = self._group.sum(np.array([np.vdot(a, b).real for a, b in pairs]))
        ratio = products[1] / products[0]
        is_a_power = ratio > 0 and products[2] - ratio * products[1] <= _MISFIT**2 * products[2]
        if is_a_power and self._is_confirmed(read(step / _SHRINK**0.5), second, earlier, ratio):
            return _continued(second, third, ratio) if ratio < _SLOWEST else Failure.GROWTH
        is_bounded = self.largest(third) <= _SHRINK * self.largest(first) + self._noise
        has_settled = self.largest(later) <= _SAME * self.largest(third)
        return third if (is_bounded or has_settled) and may_differ else Failure.GROWTH

    def _is_confirmed(
        self, between: _Reading, second: np.ndarray, earlier: np.ndarray, ratio: float
    ) -> bool:
        """Return whether a power holds halfway between the first two distances too.

        Two kinks can make three readings look like a power, whose limit is the slope at no point.
        """
        share = np.sqrt(ratio) / (1 + np.sqrt(ratio))
        misfit = between.entries - second - share * earlier
        return self.largest(misfit) <= share * self.largest(earlier) / 2

    def _on_all_ranks(self, flags: np.ndarray) -> bool:
        return all(self._group.gather(bool(flags.all())))

    def largest(self, numbers: np.ndarray) -> float:
        """Return the largest finite size on any rank."""
        mine = np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0)
        return max(self._group.gather(float(mine)))


def _with_care(way: _Way, care: Care) -> Callable[[float], np.ndarray]:
    return lambda step: way.entries(step, care)


def _continued(earlier: np.ndarray, later: np.ndarray, ratio: float) -> np.ndarray:
    """Return the limit of a sequence in which each difference is `ratio` times the last.

    What is far smaller than the correction is zero.
    """
    correction = (later - earlier) * ratio / (1 - ratio)
    return np.where(np.abs(later + correction) <= 1e-3 * np.abs(correction), 0, later + correction)
