"""mpi4py's `MPI`, or an error that says what to install. All of mpiad imports it from here."""

from mpiad.compat.mpi4py import MPI

__all__ = ["MPI"]
