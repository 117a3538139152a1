"""The handlers of NumPy's functions, ufuncs and methods."""
