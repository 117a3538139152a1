"""Blocks for unrecorded calls: a solver with a residual, and a function with its own adjoint."""

from mpiad.execute.solvers.custom import Custom
from mpiad.execute.solvers.equations import Peak, Solution
from mpiad.execute.solvers.gates import Entrance, Exit, Faults
from mpiad.execute.solvers.implicit import Implicit
from mpiad.execute.solvers.residual import Residual
from mpiad.execute.solvers.vectors import Ranks

__all__ = [
    "Custom",
    "Entrance",
    "Exit",
    "Faults",
    "Implicit",
    "Peak",
    "Ranks",
    "Residual",
    "Solution",
]
