"""L-BFGS with bounds, for a vector that is spread over the ranks.

An entry is *held* if it lies on a bound and the gradient pushes it outward, and *free* otherwise.
Each iteration takes the L-BFGS direction within the free entries, and searches along its projection
onto the box for a step that meets Wolfe's conditions.

The ranks exchange only a few sums and maxima. Every rank gets the same bits of those, and decides
from nothing else, so all take the same steps. The recursion of L-BFGS works on the coefficients of
the stored vectors, so that one reduction gives all the inner products that a direction needs.

SciPy's and optax's L-BFGS take their inner products on one process, and optax's has no bounds.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI

_PAIRS = 10  # Of a step and the gradient's change over it.
_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's constants.
_MOST_TRIALS = 30  # In one line search.
_GROWTH = 4  # Of a step that is too short.
_ROUNDINGS = 16  # The error of the objective's value.
_LEAST_COSINE = 1e-10  # Between the two vectors of a pair that is to be used.


class Point(NamedTuple):
    """This rank's entries of the variables and of the gradient, with the objective's value."""

    x: np.ndarray
    value: float
    gradient: np.ndarray


@dataclass
class BoundedVector:
    """The bounds of this rank's entries, and the reductions over all ranks' entries."""

    group: Group
    lower: np.ndarray
    upper: np.ndarray
    is_counted: np.ndarray  # False for an entry that stands for one of rank 0's.

    def projected(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.lower, self.upper)

    def can_move(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Which entries the direction does not push against a bound that they lie on."""
        return ~((x <= self.lower) & (direction < 0) | (x >= self.upper) & (direction > 0))

    def products(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The inner product of each row with each of the others. Collective."""
        total = np.array(self.group.sum((rows * self.is_counted) @ others.T))
        self.group.comm.Bcast(total)  # MPI does not promise that all ranks get the same last bits.
        return total

    def largest(self, x: np.ndarray) -> float:
        """The largest magnitude on any rank, which is infinite if there is a NaN. Collective."""
        mine = np.array(np.nan_to_num(np.abs(x).max(initial=0), nan=np.inf, posinf=np.inf))
        self.group.comm.Allreduce(MPI.IN_PLACE, mine, MPI.MAX)
        return float(mine)


class Descent:
    """The iterations from a start within the box. All methods are collective.

    `epsilon` is the relative rounding error of the objective.
    """

    def __init__(
        self,
        evaluate: Callable[[np.ndarray], Point],
        box: BoundedVector,
        start: Point,
        epsilon: float,
    ) -> None:
        self.point = start
        self._evaluate = evaluate
        self._box = box
        self._epsilon = epsilon
        self._pairs = deque[tuple[np.ndarray, np.ndarray]](maxlen=_PAIRS)

    def steepness(self) -> float:
        """The gradient's largest free entry, which is zero at a minimum."""
        x, _, gradient = self.point
        return self._box.largest(gradient[self._box.can_move(x, -gradient)])

    def advance(self) -> bool:
        """Make one iteration, or return False if no step lowers the objective."""
        found = self._search(self._direction())
        if found is None and self._pairs:
            self._pairs.clear()
            found = self._search(self._direction())
        if found is None:
            return False
        self._pairs.append((found.x - self.point.x, found.gradient - self.point.gradient))
        self.point = found
        return True

    def _direction(self) -> np.ndarray:
        """The quasi-Newton step for the free entries. With no usable pair it has length one."""
        x, _, gradient = self.point
        basis = np.array([*(vector for pair in self._pairs for vector in pair), gradient])
        basis[:, ~self._box.can_move(x, -gradient)] = 0
        gram = self._box.products(basis, basis)
        lengths = np.sqrt(gram.diagonal())
        # The rows of each step and of its change, where the function curves upward between them.
        pairs = [
            (s, s + 1)
            for s in range(0, len(basis) - 1, 2)
            if gram[s, s + 1] > _LEAST_COSINE * lengths[s] * lengths[s + 1]
        ]
        weights = np.zeros(len(basis))
        weights[-1] = -1
        shares = {}
        for s, y in reversed(pairs):
            shares[s] = gram[s] @ weights / gram[s, y]
            weights[y] -= shares[s]
        if pairs:
            s, y = pairs[-1]
            weights *= gram[s, y] / gram[y, y]
        else:
            weights /= lengths[-1] or 1
        for s, y in pairs:
            weights[s] += shares[s] - gram[y] @ weights / gram[s, y]
        # Not a matrix product, whose rounding may depend on an entry's place in this rank's vector.
        direction = np.zeros_like(x)
        for weight, vector in zip(weights, basis):
            direction += weight * vector
        return direction * self._box.can_move(x, direction)

    def _search(self, direction: np.ndarray) -> Point | None:
        """A point on the projected ray that is lower and less steep, or else one that is lower."""
        box, here = self._box, self.point
        slope = float(box.products(here.gradient, direction))
        if not slope < 0:
            return None
        noise = _ROUNDINGS * self._epsilon * abs(here.value)
        step, too_short, too_long, best = 1.0, 0.0, np.inf, None
        for _ in range(_MOST_TRIALS):
            x = box.projected(here.x + step * direction)
            if not box.largest(x - here.x):
                break
            there = self._evaluate(x)
            moves = np.array([x - here.x, direction * box.can_move(x, direction)])
            with np.errstate(invalid="ignore"):
                products = box.products(np.array([here.gradient, there.gradient]), moves)
            (expected, _), (at_the_end, slope_there) = products
            change = there.value - here.value
            if abs(change) <= noise and -expected <= _ROUNDINGS * noise:
                # The values are too close to tell apart. The slopes at both ends still can.
                change = (expected + at_the_end) / 2
            is_finite = np.isfinite(change) and np.isfinite(products).all()
            if not (is_finite and change <= _DECREASE * expected < 0):
                too_long = step
            elif slope_there < _CURVATURE * slope:
                too_short, best = step, there
            elif slope_there > -_CURVATURE * slope and best is None:
                # It lies far up the valley's other side. Only once, since a kink is as steep.
                too_long, best = step, there
            else:
                return there
            if too_long == np.inf:
                step *= _GROWTH
            elif too_short:
                step = (too_short + too_long) / 2
            elif is_finite and change > expected:  # To the lowest point of a parabola.
                step *= float(np.clip(expected / (expected - change) / 2, 0.01, 0.6))
            else:
                step /= _GROWTH
            if not self._pairs and not too_short:
                # The first length was a guess, which may be many times that of all the variables.
                step = min(step, float(np.sqrt(box.products(here.x, here.x))) / 2 or step)
        return best
