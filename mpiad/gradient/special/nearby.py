"""Points near the arguments, where a program runs again to show what the point itself does not."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mpiad.gradient.special.closer import CloserLook
from mpiad.runtime.group import Group
from mpiad.typing import Array

# For each variable. A step of 1 along it changes the variable by about its own size.
Direction = list[np.ndarray]

_FEW = 32  # The entries of a variable with no more are separate parameters, each with its own unit.
_LARGEST_CHANGE = 5  # Of an entry, relative to its size, for a step of 1.


class Vicinity:
    """The variables of a call, and the directions that they can move in. Making one is collective.

    Variables of one name have the same unit on all ranks, and shared ones move alike.
    """

    def __init__(
        self,
        group: Group,
        variables: Sequence[Array],
        names: Sequence[str],
        is_shared: Sequence[bool],
    ) -> None:
        self._group = group
        self._names = names
        self.is_shared = is_shared
        self._variables = [np.asarray(x) for x in variables]
        sizes = [np.nan_to_num(np.abs(x).astype(float), posinf=0) for x in self._variables]
        medians = self._pooled([np.median(size[size > 0]) if size.any() else 0 for size in sizes])
        # A variable that is zero everywhere has no unit to go by.
        self.units = [
            float(np.median(found[found > 0])) if found.any() else 1.0 for found in medians
        ]
        self._sizes = [np.where(size > 0, size, unit) for size, unit in zip(sizes, self.units)]

    def has_zeros(self) -> bool:
        """Return whether any rank has an entry that is zero. Collective."""
        return any(self._group.gather(not all(x.all() for x in self._variables)))

    def has_only_zeros(self) -> bool:
        """Return whether all entries on all ranks are zero. Collective."""
        return not any(self._group.gather(any(x.any() for x in self._variables)))

    def moves_only_zeros(self, direction: Direction) -> bool:
        """Return whether all entries that the direction moves are zero. Collective."""
        pairs = zip(self._variables, direction)
        return not any(self._group.gather(any(np.any((x != 0) & (d != 0)) for x, d in pairs)))

    def with_zeros_inward(self, direction: Direction, factor: float) -> Direction:
        """Return the direction, but with a multiple of the inward one for the zeros."""
        triples = zip(self._variables, self.inward(), direction)
        return [np.where(x == 0, factor * inward, change) for x, inward, change in triples]

    def restricted(self, direction: Direction, moves: Sequence[np.ndarray]) -> Direction:
        """Return the direction for only some entries. Collective.

        An entry of a shared variable moves if it does on any rank.
        """
        pooled = self._pooled(
            [mask if shared else False for mask, shared in zip(moves, self.is_shared)]
        )
        return [
            change * (mask | everyones.any(0))
            for change, mask, everyones in zip(direction, moves, pooled)
        ]

    def moved(self, direction: Direction, step: float) -> list[np.ndarray]:
        """Return the variables after a step along the direction."""
        return [
            np.asarray(x + CloserLook.steps(x, step) * change).astype(x.dtype)
            for x, change in zip(self._variables, direction)
        ]

    def inward(self) -> Direction:
        """Return the one fixed direction that breaks ties.

        Zeros grow and all else shrinks, which keeps to most domains.
        """
        direction = []
        for number, (x, size) in enumerate(zip(self._variables, self._sizes)):
            real, imaginary = self._generator(number, 0).uniform(0.5, 1.5, (2, *x.shape))
            change = np.where(np.isfinite(x) & (x != 0), -x, size)
            direction.append(change * (real + 0.5j * imaginary if x.dtype.kind == "c" else real))
        return direction

    def random(self, seed: int) -> Direction:
        """Return a direction in which each entry moves up or down by about its size."""
        direction = []
        for number, (x, size) in enumerate(zip(self._variables, self._sizes)):
            generator = self._generator(number, seed)
            shape = (2, *x.shape)
            real, imaginary = generator.uniform(0.3, 1.7, shape) * generator.choice([-1, 1], shape)
            direction.append(size * (real + 1j * imaginary if x.dtype.kind == "c" else real))
        return direction

    def along(self, vectors: Sequence[Array]) -> Direction:
        """Return a direction in which each variable moves along its vector. Collective.

        That keeps any symmetry that the variable and the vector have in common.

        An entry whose vector is exactly zero moves inward, since a derivative that is lost
        altogether looks like that.
        """
        arrays = [
            np.nan_to_num(np.asarray(v).astype(np.result_type(x, float)))
            for v, x in zip(vectors, self._variables)
        ]
        is_few = [counts.max() <= _FEW for counts in self._pooled([x.size for x in arrays])]
        # Separate parameters count by their effect, and the weak ones for more than that.
        arrays = [
            _signed_root(v * size) if few else v
            for v, size, few in zip(arrays, self._sizes, is_few)
        ]
        spreads = self._pooled(
            [np.sqrt(np.mean(np.abs(v[v != 0]) ** 2)) if v.any() else 0 for v in arrays]
        )
        direction = []
        for v, size, unit, few, spread, inward in zip(
            arrays, self._sizes, self.units, is_few, spreads, self.inward()
        ):
            change = v / (spread.max() or 1) * (size if few else unit)
            change = change / np.maximum(1, np.abs(change) / (_LARGEST_CHANGE * size))
            direction.append(np.where(v == 0, inward, change))
        return direction

    def scaled(self, vectors: Sequence[Array]) -> tuple[Direction, float]:
        """Return the direction of all vectors together, and its scaling factor. Collective."""
        triples = zip(vectors, self._sizes, self.units)
        relative = flat([v / np.maximum(size, unit) for v, size, unit in triples])
        largest = max(self._group.gather(np.abs(relative).max(initial=0))) or 1
        return [np.asarray(vector) / largest for vector in vectors], 1 / largest

    def _pooled(self, numbers: Sequence[ArrayLike]) -> list[np.ndarray]:
        """Return, for each variable, the numbers that the ranks have for its name."""
        by_name = defaultdict[str, list[ArrayLike]](list)
        for theirs in self._group.gather(list(zip(self._names, numbers))):
            for name, number in theirs:
                by_name[name].append(number)
        return [np.array(by_name[name]) for name in self._names]

    def _generator(self, number: int, seed: int) -> np.random.Generator:
        owner = 0 if self.is_shared[number] else 1 + self._group.rank
        return np.random.default_rng([zlib.crc32(self._names[number].encode()), owner, seed])


def flat(arrays: Sequence[ArrayLike]) -> np.ndarray:
    """Return all entries in one row, in double precision."""
    return np.concatenate([np.zeros(0), *(np.ravel(np.asarray(array)) for array in arrays)])


def _signed_root(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / np.sqrt(np.where(x == 0, 1, np.abs(x))))
