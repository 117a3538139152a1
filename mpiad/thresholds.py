"""Thresholds that recordings and kernels have to agree on."""

# A test for a number within a wider tolerance than this is a branch like any other.
WIDEST_TIE = 1e-4
# A whole number of this size holds more digits of a float than an index or a count plausibly does.
MANY_DIGITS = 10**7
