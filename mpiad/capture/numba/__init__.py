"""The handlers of numba's kernels. Nothing here imports numba before the program has."""
