"""Judging a slope by finite differences.

Every rank has the same numbers, and so comes to the same verdict.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_FIRST_STEP, _FACTOR = 1e-2, 10
_FEWEST_STEPS, _MOST_STEPS = 4, 7
_WORST_DOUBT = 0.05  # Relative to the slope. With more, the differences prove nothing.


class Row(NamedTuple):
    """The finite differences at one step."""

    step: float
    remainder: float  # Of the first-order Taylor series.
    difference: float  # The central one.
    rise: float  # The larger of the two one-sided differences.


@dataclass
class TaylorTest:
    """Finite differences at shrinking steps along one direction, and the slope to confirm."""

    name: str
    value: float
    slope: float
    # The size of the slope along such a direction. This one's may be smaller by chance.
    typical: float
    epsilon: float
    rows: list[Row] = field(default_factory=list)

    def run(self, objective: Callable[[float], float]) -> "TaylorTest":
        while len(self.rows) < _FEWEST_STEPS or (self.fault() and len(self.rows) < _MOST_STEPS):
            h = _FIRST_STEP / _FACTOR ** len(self.rows)
            up, down = objective(h) - self.value, objective(-h) - self.value
            remainder = abs(up - h * self.slope)
            self.rows.append(Row(h, remainder, (up - down) / (2 * h), max(abs(up), abs(down)) / h))
        return self

    def fault(self) -> str:
        """Why the differences do not confirm the slope, or the empty string if they do."""
        doubts = [(self._doubt(*pair), pair[1]) for pair in itertools.pairwise(self.rows)]
        finite = [(doubt, row) for doubt, row in doubts if math.isfinite(doubt)]
        if not finite:
            return (
                f"The function is not finite near {self.name}, "
                "so its gradient cannot be checked there."
            )
        doubt, best = min(finite)
        error, scale = abs(best.difference - self.slope), max(self.typical, abs(best.difference))
        if not error <= 3 * doubt + self.epsilon ** (1 / 3) * scale:
            return (
                f"The gradient for {self.name} gives the slope {self.slope:.8g}, "
                f"and finite differences give {best.difference:.8g}, "
                "both along one random direction."
            )
        # At a stationary point only the curvature gives a scale.
        scale = max(scale, *(row.rise for row in self.rows[:1] if math.isfinite(row.rise)), 0)
        if scale and doubt > _WORST_DOUBT * scale:
            return (
                f"Finite differences for {self.name} do not settle, "
                "so they cannot confirm its gradient."
            )
        return ""

    def _doubt(self, before: Row, row: Row) -> float:
        """A difference's own error: its distance from the one before, and rounding."""
        return abs(row.difference - before.difference) + self.epsilon * abs(self.value) / row.step

    def __str__(self) -> str:
        """A table without the slope itself, which a reader would take for the gradient."""
        lines = [
            f"{self.name}: the gradient against finite differences, along a random direction",
            "     step   remainder   order   relative error",
        ]
        for before, row in zip([None, *self.rows], self.rows):
            ratio = math.nan
            if before and before.remainder and row.remainder:
                ratio = before.remainder / row.remainder
            order = f"{math.log(ratio, _FACTOR):.2f}" if 0 < ratio < math.inf else "-"
            error = abs(row.difference - self.slope)
            if scale := max(self.typical, abs(row.difference)):
                error /= scale
            lines.append(f"{row.step:9.0e}{row.remainder:12.2e}{order:>8}{error:17.2e}")
        return "\n".join(lines)
