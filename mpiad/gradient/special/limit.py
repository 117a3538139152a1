"""A derivative at a kink or a singular point, as the limit of those along one direction.

Nothing is tied at a generic point nearby, so every `max`, `abs` and root there has its true slope,
and all of them take the same side. The limit is then the derivative if the function has one, and
that of one side if not.

The derivative is taken at two distances, and at a third unless those agree. If they approach a
limit as a power of the distance, it is extrapolated. If they grow, there is none. If they merely
differ, other kinks lie in between, and the closest point's derivative stands. If rounding spoils
the closest points, `rounding` or `cancellation` finds the limit from further out.

A distance is relative to the arguments' sizes.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient.audit import ROUNDINGS
from mpiad.gradient.special.cancellation import before_noise
from mpiad.gradient.special.nearby import Vicinity, flat
from mpiad.gradient.special.rounding import Estimate, beyond_rounding
from mpiad.runtime import backend
from mpiad.runtime.group import Group
from mpiad.transform import Care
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
    "A mask patches a formula at these very arguments, and around them the formula cancels, "
    "as (1 - cos(x)) / x does\n"
    "around zero. Rounding leaves too few digits for its slope. "
    "Write it in a form that does not cancel, as with\n"
    "np.expm1, np.sinc or a series, or start from other arguments."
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

    def completed(self, other: "Derivatives") -> list[Array]:
        """Return the arrays, with the other's entries in place of NaN."""
        pairs = zip(self.arrays, other.arrays)
        return [np.where(np.isnan(mine), theirs, mine) for mine, theirs in pairs]


class Failure(Enum):
    """Why a direction gives no limit."""

    NOT_A_NUMBER = auto()  # The direction leaves the function's domain.
    JUMP = auto()  # The function's value jumps along it.
    GROWTH = auto()  # The derivative grows without bound.


class _Reading(NamedTuple):
    """What a run at one distance shows."""

    entries: np.ndarray  # Those in doubt, times their units.
    move: float  # How far the function's value has moved.
    divisors: int


_Reader = Callable[[float], _Reading]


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
        self._first = first
        self._epsilon = epsilon
        self._reach = _REACH if is_confined else np.inf
        self._in_doubt = [np.asarray(~np.isfinite(array) | everywhere) for array in first.arrays]
        units = near.units if is_of_inputs else [1.0] * len(first.arrays)
        self._units = flat([np.full(mask.sum(), unit) for mask, unit in zip(self._in_doubt, units)])
        self._outputs = flat(first.outputs)
        self._noise = ROUNDINGS * epsilon * self._largest(self._outputs)

    def along(
        self, at: Callable[[float, Care], Derivatives], may_be_patched: bool, tolerance: float = 0
    ) -> list[Array] | Failure:
        """Return the derivative with its limit along one direction, or why there is none.

        `at(distance, care)` runs the program there. Distances below `tolerance` do not leave a
        mask.
        """

        def read(step: float, care: Care = Care.PINNED) -> _Reading:
            there = at(step, care)
            move = self._largest(flat(there.outputs) - self._outputs)
            return _Reading(self.entries(there.arrays) * self._units, move, there.divisors)

        # Without a tolerance, this is 1e-9 in double precision and a thousand roundings in single.
        step = min(_WIDE, max(self._epsilon**0.57, tolerance * _SHRINK**2))
        kept = cache(read)
        with np.errstate(all="ignore"):
            found = self._extrapolated(kept, step, may_differ=step < _WIDE)
            estimate = None
            if may_be_patched or self._has_a_vanishing_divisor(kept, step, found):
                estimate = self._by_shaking(read, kept(step).entries, step)
            if estimate:
                found = self._corrected(read, found, estimate)
            elif found is Failure.JUMP or (may_be_patched and found is not Failure.NOT_A_NUMBER):
                found = self._by_noise(read, found, kept(step / _SHRINK).entries)
            if found is Failure.GROWTH and step < _WIDE:
                found = self._extrapolated(read, _WIDE, may_differ=False)
        return found if isinstance(found, Failure) else self.filled(found / self._units)

    def entries(self, arrays: Sequence[Array]) -> np.ndarray:
        """Return the entries of a derivative that are in doubt, in one row."""
        return flat([np.asarray(array)[mask] for array, mask in zip(arrays, self._in_doubt)])

    def filled(self, entries: np.ndarray) -> list[Array]:
        """Return the first derivative, with these entries in place of those in doubt."""
        arrays = [np.array(array) for array in self._first.arrays]
        parts = np.split(entries, np.cumsum([mask.sum() for mask in self._in_doubt], dtype=int))
        for array, mask, part in zip(arrays, self._in_doubt, parts):
            array[mask] = part if array.dtype.kind == "c" else part.real
        return list(arrays)

    def agree(self, arrays: Sequence[Array], others: Sequence[Array]) -> bool:
        """Return whether two derivatives are alike on all ranks, relative to the largest entry."""
        a, b = (self.entries(each) * self._units for each in (arrays, others))
        relative = max(_SAME, 10 * self._epsilon**0.4)
        return self._on_all_ranks(
            np.abs(a - b) <= relative * self._largest(np.append(a, b)) + self._noise
        )

    def _has_a_vanishing_divisor(
        self, read: _Reader, step: float, found: np.ndarray | Failure
    ) -> bool:
        """Return whether a kernel may divide by a number that is zero at the point."""
        if found is Failure.NOT_A_NUMBER:  # Such a divisor may have rounded to zero already.
            return any(self._group.gather(bool(read(step).divisors)))
        return any(self._group.gather(read(step).divisors != read(step / _SHRINK).divisors))

    def _by_shaking(
        self, read: Callable[[float, Care], _Reading], closest: np.ndarray, start: float
    ) -> Estimate | None:
        """Return what `beyond_rounding` finds. `closest` has the entries at `start`."""

        def entries(step: float, care: Care = Care.PINNED) -> np.ndarray:
            if step == start and care is Care.PINNED:
                return closest
            return read(step, care).entries if step < self._reach else np.nan * closest

        return beyond_rounding(
            entries, lambda step: entries(step, Care.SHAKEN), start, self._epsilon, self._largest
        )

    def _corrected(
        self, read: _Reader, found: np.ndarray | Failure, estimate: Estimate
    ) -> np.ndarray | Failure:
        """Return what was found, with the estimate in place of all that rounding has spoiled."""
        entries = estimate.entries
        if not isinstance(found, Failure):
            entries = np.where(estimate.is_spoiled, entries, found)
        if self._largest(np.isinf(entries)):
            raise Error(located(_CANCELS))
        # Close by, rounding alone may look like a jump.
        step = min(estimate.distance, self._reach)
        if found is Failure.JUMP and self._jumps(step, read(step), read(step / _SHRINK)):
            return found
        return entries

    def _by_noise(
        self, read: _Reader, found: np.ndarray | Failure, closest: np.ndarray
    ) -> np.ndarray | Failure:
        """Return what was found, with better entries where `before_noise` sees a formula cancel.

        A failure may be due to those entries alone.
        """
        step = self._epsilon**0.16 / _SHRINK
        bound: np.ndarray | float = np.inf
        if isinstance(found, Failure):
            far, near = read(step), read(step / _SHRINK)
            is_a_jump = self._jumps(step, far, near)
            if is_a_jump and near.move < far.move / _SLOWEST:  # One that grows may be rounding too.
                return found
            size = np.abs(far.entries) if is_a_jump else self._largest(far.entries)
            bound = 2 * size + self._noise
        else:
            closest = found

        def within_reach(step: float) -> np.ndarray:
            return read(step).entries if step < self._reach else np.full_like(closest, np.nan)

        better = before_noise(within_reach, closest, self._epsilon, self._largest)
        if self._largest(np.isinf(better)):
            raise Error(located(_CANCELS))
        is_kept = np.isnan(better)
        if not self._largest(~is_kept) or self._largest(is_kept & ~(np.abs(closest) <= bound)):
            return found
        return np.where(is_kept, closest, better)

    def _jumps(self, step: float, far: _Reading, near: _Reading) -> bool:
        """Return whether the value jumps, from the readings at `step` and the next distance."""
        explained = self._noise + step * self._largest(far.entries)
        return near.move > _SLOWEST * far.move and near.move > explained

    def _extrapolated(self, read: _Reader, step: float, may_differ: bool) -> np.ndarray | Failure:
        """Return the limit from `step` and shorter distances.

        If the derivatives `may_differ`, they need only stay bounded, and the closest one stands.
        """
        readings = []
        for distance in (step, step / _SHRINK):
            readings.append(read(distance))
            if not self._on_all_ranks(~np.isnan(readings[-1].entries)):
                return Failure.NOT_A_NUMBER
        if self._jumps(step, *readings):
            return Failure.JUMP
        first, second = (reading.entries for reading in readings)
        if not self._on_all_ranks(np.isfinite([first, second])):
            return Failure.GROWTH
        if self._largest(first - second) <= self._epsilon**0.4 * self._largest(first) + self._noise:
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
        is_bounded = self._largest(third) <= _SHRINK * self._largest(first) + self._noise
        has_settled = self._largest(later) <= _SAME * self._largest(third)
        return third if (is_bounded or has_settled) and may_differ else Failure.GROWTH

    def _is_confirmed(
        self, between: _Reading, second: np.ndarray, earlier: np.ndarray, ratio: float
    ) -> bool:
        """Return whether a power holds halfway between the first two distances too.

        Two kinks can make three readings look like a power, whose limit is the slope at no point.
        """
        share = np.sqrt(ratio) / (1 + np.sqrt(ratio))
        misfit = between.entries - second - share * earlier
        return self._largest(misfit) <= share * self._largest(earlier) / 2

    def _on_all_ranks(self, flags: np.ndarray) -> bool:
        return all(self._group.gather(bool(flags.all())))

    def _largest(self, numbers: np.ndarray) -> float:
        """Return the largest finite size on any rank."""
        mine = np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0)
        return max(self._group.gather(float(mine)))


def _continued(earlier: np.ndarray, later: np.ndarray, ratio: float) -> np.ndarray:
    """Return the limit of a sequence in which each difference is `ratio` times the last.

    What is far smaller than the correction is zero.
    """
    correction = (later - earlier) * ratio / (1 - ratio)
    return np.where(np.abs(later + correction) <= 1e-3 * np.abs(correction), 0, later + correction)
