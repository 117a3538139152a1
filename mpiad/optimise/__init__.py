"""Minimising an objective: by SciPy for a few shared parameters, and by `lbfgs` for fields."""

from mpiad.optimise.distributed import minimize
from mpiad.optimise.few import for_scipy

__all__ = ["for_scipy", "minimize"]
