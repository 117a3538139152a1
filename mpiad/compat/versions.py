"""The versions that mpiad supports, and the error for a library that does not fit.

No version is refused for its number. What counts is whether it has what mpiad relies on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mpiad.errors import Error

# The oldest and the newest series that mpiad is tested with.
SUPPORTED = {
    "Python": ("3.11", "3.13"),
    "jax": ("0.10.2", "0.12"),
    "mpi4py": ("4.1", "4.1"),
    "numpy": ("2.0", "2.5"),
    "numba": ("0.61", "0.68"),
}


class Installed(NamedTuple):
    """A library of `SUPPORTED`, with the version that is loaded."""

    name: str
    version: str

    def require(self, assumption: str, holds: object) -> None:
        """Raise an `Error` unless the assumption holds. Its words follow "It expects that"."""
        if not holds:
            raise self.misfit(assumption)

    @contextmanager
    def expecting(self, assumption: str) -> Iterator[None]:
        """Take any other library's exception in the block to mean that the assumption is false."""
        try:
            yield
        except Error:
            raise
        except Exception as cause:
            raise self.misfit(assumption) from cause

    def misfit(self, assumption: str) -> Error:
        oldest, newest = SUPPORTED[self.name]
        supported = oldest if oldest == newest else f"{oldest} to {newest}"
        return Error(
            f"mpiad does not fit {self.name} {self.version}. It expects that {assumption}.\n"
            f"Use {self.name} {supported}, which this mpiad supports, or a newer mpiad."
        )
