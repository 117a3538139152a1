"""A derivative at a kink or a singular point, as the limit of those at points that approach it
along one direction.

Nothing is tied at a generic point nearby, so every `max`, `abs` and root there has its true slope,
and all of them take the same side. The limit is then the derivative if the function has one, and
that of one side if not.

The derivative is taken at two distances, and at a third unless those agree. If they approach a
limit as a power of the distance, it is extrapolated. If they grow, there is none. If they merely
differ, other kinks lie in between, and the closest point's derivative stands. `cancellation` has
what to do if rounding spoils the closest points.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mpiad.errors import Error, located
from mpiad.gradient.audit import ROUNDINGS
from mpiad.gradient.special.cancellation import before_noise
from mpiad.gradient.special.nearby import Neighbourhood, flat
from mpiad.runtime import backend
from mpiad.runtime.group import Group

_SHRINK = 4  # From one distance to the next.
# A first distance that leaves any tolerance around a tie, and where cancellation does little harm.
_WIDE = 2e-3
_REACH = 0.6  # No entry changes its sign within this distance.
# What a difference must shrink to from one distance to the next, if it is to vanish.
_SLOWEST = 0.9
_MISFIT = 0.1
_SAME = 1e-4
_CANCELS = (
    "A mask patches a formula at these very arguments, and around them the formula cancels, as (1 -"
    " cos(x)) / x does\naround zero. Rounding leaves too few digits for its slope. Write it in a"
    " form that does not cancel, as with\nnp.expm1, np.sinc or a series, or start from other"
    " arguments."
)

# From a distance to the entries that are in doubt there, and to how far the function's value has
# moved.
_Sample = Callable[[float], tuple[np.ndarray, float]]


def can_move() -> bool:
    """On a model of MPI only the messages matter."""
    return not backend.model


class Derivative(NamedTuple):
    outputs: list[Any]  # Of the function.
    arrays: list[Any]

    def completed(self, other: "Derivative") -> list[Any]:
        """The arrays, with the other's entries in place of NaN."""
        return [
            np.where(np.isnan(mine), theirs, mine)
            for mine, theirs in zip(self.arrays, other.arrays)
        ]


class Failure(Enum):
    NOT_A_NUMBER = auto()  # The direction leaves the function's domain.
    JUMP = auto()  # The function's value jumps along it.
    GROWTH = auto()


class Limit:
    """Of the entries of a derivative that are in doubt.

    The others stay as they are. Methods are collective.
    """

    def __init__(
        self,
        group: Group,
        near: Neighbourhood,
        first: Derivative,
        is_of_inputs: bool,
        epsilon: float,
        is_confined: bool,
        everywhere: bool = False,
    ) -> None:
        """In doubt is what is not finite, or else all of it.

        `epsilon` is the program's rounding error on any rank.

        `is_of_inputs` if the derivative has an array for each variable that moves, whose units make
        them comparable. `is_confined` if the program has a solver, which might fail or never end
        far from the arguments.
        """
        self._group, self._first, self._epsilon = group, first, epsilon
        self._reach = _REACH if is_confined else np.inf
        self._in_doubt = [np.asarray(~np.isfinite(array) | everywhere) for array in first.arrays]
        units = near.units if is_of_inputs else [1.0] * len(first.arrays)
        self._units = np.concatenate(
            [[], *(np.full(mask.sum(), unit) for mask, unit in zip(self._in_doubt, units))]
        )
        self._outputs = flat(first.outputs)
        self._noise = ROUNDINGS * epsilon * self._largest(self._outputs)

    def along(
        self, at: Callable[[float], Derivative], may_be_patched: bool, tolerance: float = 0
    ) -> list[np.ndarray] | Failure:
        """`at(distance)` computes the derivative there.

        Distances are relative to the arguments' sizes.

        Those below `tolerance` do not leave a mask.
        """

        def sample(step: float) -> tuple[np.ndarray, float]:
            derivative = at(step)
            return self.entries(derivative.arrays) * self._units, self._largest(
                flat(derivative.outputs) - self._outputs
            )

        # The narrow one is 1e-9 in double precision, and a thousand roundings in single.
        step, kept = min(_WIDE, max(self._epsilon**0.57, tolerance * _SHRINK**2)), cache(sample)
        with np.errstate(all="ignore"):
            found = self._extrapolated(kept, step, may_differ=step < _WIDE)
            if found is Failure.JUMP or (may_be_patched and found is not Failure.NOT_A_NUMBER):
                found = self._beyond_rounding(sample, found, kept(step / _SHRINK)[0])
            if found is Failure.GROWTH and step < _WIDE:
                found = self._extrapolated(sample, _WIDE, may_differ=False)
        return found if isinstance(found, Failure) else self.filled(found / self._units)

    def entries(self, arrays: Sequence[Any]) -> np.ndarray:
        return flat([np.asarray(array)[mask] for array, mask in zip(arrays, self._in_doubt)])

    def agree(self, arrays: Sequence[Any], others: Sequence[Any]) -> np.ndarray:
        """For each of this rank's entries, whether two derivatives have it alike, relative to the
        largest.
        """
        a, b = (self.entries(each) * self._units for each in (arrays, others))
        tolerance = (
            max(_SAME, 10 * self._epsilon**0.4) * self._largest(np.append(a, b)) + self._noise
        )
        return np.asarray(np.abs(a - b) <= tolerance)

    def filled(self, entries: np.ndarray) -> list[np.ndarray]:
        arrays = [np.array(array) for array in self._first.arrays]
        parts = np.split(entries, np.cumsum([mask.sum() for mask in self._in_doubt], dtype=int))
        for array, mask, part in zip(arrays, self._in_doubt, parts):
            array[mask] = part if array.dtype.kind == "c" else part.real
        return arrays

    def _beyond_rounding(
        self, at: _Sample, found: np.ndarray | Failure, closest: np.ndarray
    ) -> np.ndarray | Failure:
        """What was found, with better entries where a formula cancels.

        A failure may be due to those alone.
        """
        step, bound = self._epsilon**0.16 / _SHRINK, np.inf
        if isinstance(found, Failure):
            (entries, far), (_, near) = at(step), at(step / _SHRINK)
            is_a_jump = self._jumps(step, entries, far, near)
            if is_a_jump and near < far / _SLOWEST:  # One that grows may be rounding too.
                return found
            bound = 2 * (np.abs(entries) if is_a_jump else self._largest(entries)) + self._noise
        else:
            closest = found

        def within_reach(step: float) -> np.ndarray:
            return at(step)[0] if step < self._reach else np.full_like(closest, np.nan)

        better = before_noise(within_reach, closest, self._epsilon, self._largest)
        if self._largest(np.isinf(better)):
            raise Error(located(_CANCELS))
        is_kept = np.isnan(better)
        if not self._largest(~is_kept) or self._largest(is_kept & ~(np.abs(closest) <= bound)):
            return found
        return np.where(is_kept, closest, better)

    def _jumps(self, step: float, entries: np.ndarray, far: float, near: float) -> bool:
        """From how far the value has moved at this distance and at the next."""
        return near > _SLOWEST * far and near > self._noise + step * self._largest(entries)

    def _extrapolated(self, at: _Sample, step: float, may_differ: bool) -> np.ndarray | Failure:
        samples, moves = list[np.ndarray](), list[float]()

        def sample() -> bool:
            entries, move = at(step / _SHRINK ** len(samples))
            samples.append(entries)
            moves.append(move)
            return all(self._group.gather(not np.isnan(entries).any()))

        if not (sample() and sample()):
            return Failure.NOT_A_NUMBER
        if self._jumps(step, samples[0], *moves):
            return Failure.JUMP
        if not all(self._group.gather(bool(np.isfinite(samples).all()))):
            return Failure.GROWTH
        if (
            self._largest(samples[0] - samples[1])
            <= self._epsilon**0.4 * self._largest(samples[0]) + self._noise
        ):
            return _continued(samples[0], samples[1], 1 / _SHRINK)
        if not sample():
            return Failure.NOT_A_NUMBER
        earlier, later = samples[0] - samples[1], samples[1] - samples[2]
        pairs = (earlier, earlier), (earlier, later), (later, later)
        products = self._group.sum(np.array([np.vdot(a, b).real for a, b in pairs]))
        ratio = products[1] / products[0]
        is_a_power = ratio > 0 and products[2] - ratio * products[1] <= _MISFIT**2 * products[2]
        if is_a_power:
            return _continued(samples[1], samples[2], ratio) if ratio < _SLOWEST else Failure.GROWTH
        is_bounded = self._largest(samples[2]) <= _SHRINK * self._largest(samples[0]) + self._noise
        return samples[2] if is_bounded and may_differ else Failure.GROWTH

    def _largest(self, numbers: np.ndarray) -> float:
        return max(
            self._group.gather(
                float(np.max(np.abs(numbers), where=np.isfinite(numbers), initial=0))
            )
        )


def _continued(earlier: np.ndarray, later: np.ndarray, ratio: float) -> np.ndarray:
    """The limit, if each difference is `ratio` times the last.

    What is far smaller than the correction is zero.
    """
    correction = (later - earlier) * ratio / (1 - ratio)
    return np.where(np.abs(later + correction) <= 1e-3 * np.abs(correction), 0, later + correction)
