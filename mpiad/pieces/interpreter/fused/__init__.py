"""Many elementwise instructions as one native loop, which compiles nothing either.

`grouping` finds the instructions, a `Group` writes the loops of their two sweeps, and native/fused.cc runs those.
"""

from mpiad.pieces.interpreter.fused.group import Group
from mpiad.pieces.interpreter.fused.grouping import grouped

__all__ = ["Group", "grouped"]
