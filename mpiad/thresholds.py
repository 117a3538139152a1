"""Thresholds that recordings and kernels have to agree on."""

# A test for a number within a wider tolerance than this is a branch like any other.
WIDEST_TIE = 1e-4
# An integer of this size that is made from active data may carry the data on, and not just count.
MANY_DIGITS = 10**7
