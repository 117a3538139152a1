"""Whole scripts: finding their top-level variables, and running them as Python does.

Nothing here loads JAX or MPI.
"""

from mpiad.scripts.libraries import is_library
from mpiad.scripts.script import Script
from mpiad.scripts.variables import (
    HOOK,
    Variable,
    check_result,
    find_variable,
    near_matches,
    with_hooks,
)

__all__ = [
    "HOOK",
    "Script",
    "Variable",
    "check_result",
    "find_variable",
    "is_library",
    "near_matches",
    "with_hooks",
]
