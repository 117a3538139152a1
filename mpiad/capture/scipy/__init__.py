"""The handlers of SciPy's functions and sparse matrices.

Nothing here imports SciPy before the program has.
"""
