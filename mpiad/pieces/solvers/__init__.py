"""The pieces for calls that ran unrecorded: a solver with a residual, and a function with an adjoint of its own."""

from mpiad.pieces.solvers.custom import Custom
from mpiad.pieces.solvers.equations import Peak, Solution
from mpiad.pieces.solvers.gates import Entrance, Exit, Faults
from mpiad.pieces.solvers.implicit import Implicit
from mpiad.pieces.solvers.residual import Residual
from mpiad.pieces.solvers.vectors import Ranks

__all__ = ["Custom", "Entrance", "Exit", "Faults", "Implicit", "Peak", "Ranks", "Residual", "Solution"]
