"""Pictures of a run and of its adjoint. Nothing here loads JAX.

`drawing` takes a finished run of `mpi_model` through three stages:

1. `calls` reads each rank's calls, and `reversal` those of the adjoint.
2. `folding` finds repeated iterations, and `layout` gives each call that is left its rows.
3. `panels` makes the shapes, `stories` what is said of each, and `reasons` the table.

The result is a `Diagram`. That is plain data, which `text`, `svg` and `page` render.
"""

from mpiad.diagrams.diagram import Diagram

__all__ = ["Diagram"]
