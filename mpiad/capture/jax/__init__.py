"""Calls of JAX, and of libraries that are written in it, in a function that is being recorded.

- `libraries` says which callables those are.
- `nodes` makes such a call, traces it, and puts its jaxpr on the tape as one node.
- `closures` finds the tracked data that a call reaches other than through its arguments.
- `programs` has the function of that node.
- `arrays` follows JAX's arrays out again, into NumPy, Python and MPI.
"""
