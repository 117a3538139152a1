"""Pictures of a run and of its adjoint. Nothing here loads JAX.

`calls` and `reversal` read a finished run of the verifier's model, `folding` and `layout` place its
calls, and `drawing` makes a `Diagram` of them. That is plain data, which `text`, `svg` and `page`
render.
"""

from mpiad.diagrams.diagram import Diagram

__all__ = ["Diagram"]
