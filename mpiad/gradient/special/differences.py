"""Checking a derivative along one direction against central differences.

All of it is collective.
"""

from collections.abc import Callable, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from mpiad.gradient.special.nearby import Direction, Vicinity, flat
from mpiad.runtime.group import Group
from mpiad.typing import Array

BOUND = 1e-4  # On the relative error of a derivative, unless a solver's own tolerance is looser.
_STEPS = (1e-3, 1e-2, 1e-4)
# The distance over which a derivative near a minimum counts as growing to its usual size.
_NEAR = 1e-2
_MARGIN = 3  # An error counts if it is this many times what two steps' differences disagree by.

# From the leaves to this rank's share of what is differentiated.
Values = Callable[[list[np.ndarray]], Sequence[Array]]


class Claim(NamedTuple):
    """A directional derivative, with the values whose slopes it claims to be."""

    direction: Direction
    values: Callable[[float], np.ndarray]  # After a step along the direction.
    slopes: np.ndarray
    size: float  # That an error is relative to.

    @staticmethod
    def of_gradient(
        group: Group,
        near: Vicinity,
        gradients: Sequence[Array],
        outputs: Values,
        bars: Sequence[Array],
        here: Sequence[Array] | None = None,
    ) -> "Claim":
        """Make the claim of a gradient of the outputs' product with `bars`.

        The gradients of replicated leaves are summed already. `here` has the outputs at the leaves
        themselves, if they are known.
        """
        direction = near.random(seed=0)
        is_mine = [not shared or group.rank == 0 for shared in near.is_shared]
        pairs = compress(zip(gradients, direction), is_mine)
        terms = flat([np.real(np.asarray(bar) * change) for bar, change in pairs])
        slope, squares = group.sum(np.array([terms.sum(), terms @ terms]))
        share = 1 / np.sqrt(group.size)  # So that the norm over the ranks counts it once.

        def product(step: float) -> np.ndarray:
            there = outputs(near.moved(direction, step)) if step or here is None else here
            mine = np.real(flat(there) @ flat(bars))
            return np.asarray(group.sum(np.array(mine, float)) * share)

        return Claim(direction, product, np.asarray(slope * share), np.sqrt(squares))

    @staticmethod
    def of_tangents(
        group: Group, near: Vicinity, dots: Sequence[Array], values: Values, found: Sequence[Array]
    ) -> "Claim":
        """Make the claim that `found` is the derivative of the values along the dots."""
        wide = [np.asarray(dot, np.result_type(dot.dtype, float)) for dot in dots]
        direction, factor = near.scaled(wide)
        slopes = flat(found) * factor
        size = np.sqrt(sum(group.gather(np.vdot(slopes, slopes).real)))
        return Claim(
            direction, lambda step: flat(values(near.moved(direction, step))), slopes, size
        )

    def error(
        self, group: Group, epsilon: float, is_at_a_kink: bool, may_jump: bool = False
    ) -> float:
        """Return the relative error if differences with two steps agree on one, and else zero.

        An error below the bound counts as none.

        At a kink, central differences give the mean of the sides. Values that `may_jump` are those
        of a program that makes its decisions anew, and their differences count only where they have
        settled.
        """

        def norm(x: np.ndarray) -> float:
            return float(np.sqrt(sum(group.gather(float(np.sum(np.abs(x) ** 2))))))

        here = self.values(0)
        differences: dict[float, np.ndarray] = {}
        bound = max(BOUND, np.sqrt(epsilon) * 10) * self.size
        for step in _STEPS:
            ahead, behind = self.values(step), self.values(-step)
            bend = norm(ahead - 2 * here + behind) / step
            # Near a minimum the derivative vanishes, and an error that moves it a little is none.
            if not differences:
                bound += np.nan_to_num(BOUND * _NEAR * bend / step)
            differences[step] = (ahead - behind) / (2 * step)
            if step == _STEPS[0] and norm(differences[step] - self.slopes) <= bound:
                return 0
        if may_jump:
            bound += bend
        else:
            bound += is_at_a_kink * 100 * (norm(differences[min(_STEPS)]) + norm(here))
        for shorter, longer in pairwise(differences[step] for step in sorted(differences)):
            error = norm(shorter - self.slopes)
            size = norm(shorter)
            doubt = norm(longer - shorter)
            if error > bound + _MARGIN * doubt and not (may_jump and doubt > 0.1 * size):
                return error / (size or self.size)
        return 0
