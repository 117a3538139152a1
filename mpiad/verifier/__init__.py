"""Finding the requests that would hang. Only `programs` and `live` load JAX.

The user's code calls mpi4py, whose methods `mpi` has replaced. They turn each call into operations
for `mpi_model`, which says which rank runs next. `search` repeats the run for the model's other
choices, `farms` does so with fewer runs for a master and its workers, and `report` words what went
wrong.
"""
