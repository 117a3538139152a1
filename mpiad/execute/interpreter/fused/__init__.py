"""Many elementwise instructions as one native loop, which compiles nothing either.

`grouping` finds the instructions, a `Nest` writes the loops of their two sweeps, and
native/fused.cc runs those.
"""

from mpiad.execute.interpreter.fused.nest import Nest
from mpiad.execute.interpreter.fused.nesting import grouped

__all__ = ["Nest", "grouped"]
