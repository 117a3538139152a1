"""The files through which a result is followed by name. Equal names in other files mean nothing."""

import dis
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

from mpiad.capture.instrument import sources
from mpiad.capture.solvers.footprint import Footprint
from mpiad.trace import sites

_FINDS_CODE = {
    "import_module",
    "__import__",
    "modules",
    "eval",
    "exec",
    "globals",
    "run_path",
    "run_module",
}


def reached_from(roots: Sequence[Any]) -> set[str]:
    """The files whose functions may run.

    That is all of them for a script, or if the user's code is found by name.
    """
    found, paths = (
        Footprint(*roots),
        {site.file for site in sites.SITES if not sources.has_twins(site.file)},
    )
    if (
        not found.functions
        or not found.names.isdisjoint(_FINDS_CODE)
        or any(map(_imports_ones_own, found.codes))
    ):
        return paths
    return paths & {function.__code__.co_filename for function in found.functions}


def _imports_ones_own(code: CodeType) -> bool:
    steps = (step for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    modules = (sys.modules.get(step.argval) for step in steps)
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any(module is None or sources.is_users_module(module) for module in modules) or any(
        map(_imports_ones_own, inner)
    )
