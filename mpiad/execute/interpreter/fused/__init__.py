"""Many elementwise instructions as one native loop, which compiles nothing either.

`nesting` sorts a code's instructions into nests: those that can share one nest of loops over an
array's axes. A `Nest` writes its forward and its backward loop with the `Assembler`, from the
`formulas` of elementwise instructions and the `endings` that sum or scatter. They reach arrays
through `windows`, and native/fused.cc runs them.
"""

from mpiad.execute.interpreter.fused.nest import Nest
from mpiad.execute.interpreter.fused.nesting import nested

__all__ = ["Nest", "nested"]
