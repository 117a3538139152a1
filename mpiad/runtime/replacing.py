"""The old home of `replaced`."""

from mpiad.compat.cpython import replaced as replaced
