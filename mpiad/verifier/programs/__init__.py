"""Programs that use mpiad itself, on the model of MPI.

mpiad's Python runs unchanged. What would reach XLA's custom calls or the native library comes here:

- `backend` puts the rest in place, and `simulated` does so for a rank that imports mpiad.
- `interpreter` runs a jaxpr that communicates, and hands each primitive to `runtime`.
- `requests` makes the posts and waits of those primitives and of NumPy's blocks, as calls of
  mpi4py's stand-ins. `collectives` has the arguments of those that are collective.
"""
