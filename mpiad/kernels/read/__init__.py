"""From a kernel's source to its form, with the types that numba gives it."""
