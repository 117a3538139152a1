"""Whole scripts: finding their variables, and running them as Python does.

Nothing here loads JAX or MPI.
"""

from mpiad.scripts.hooks import RESULT_HOOK, VARIABLE_HOOK, with_hooks
from mpiad.scripts.libraries import is_library
from mpiad.scripts.references import Accessor, Reference, parse_reference, split_line
from mpiad.scripts.script import Script
from mpiad.scripts.variables import (
    ScriptResult,
    ScriptVariable,
    find_result,
    find_variable,
    near_matches,
)

__all__ = [
    "RESULT_HOOK",
    "VARIABLE_HOOK",
    "Accessor",
    "Reference",
    "Script",
    "ScriptResult",
    "ScriptVariable",
    "find_result",
    "find_variable",
    "is_library",
    "near_matches",
    "parse_reference",
    "split_line",
    "with_hooks",
]
