"""The files through which a result is followed by name. Equal names in other files mean nothing."""

import dis
import sys
from collections.abc import Sequence
from types import CodeType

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


def reached_from(roots: Sequence[object]) -> set[str]:
    """Return the files whose functions may run, starting from a function and its arguments.

    That is all of them for a script, or if the user's code is found by name.
    """
    found = Footprint(*roots)
    paths = {site.file for site in sites.SITES if not sources.has_twins(site.file)}
    finds_code = not found.names.isdisjoint(_FINDS_CODE)
    if not found.functions or finds_code or any(map(_imports_ones_own, found.codes)):
        return paths
    return paths & {function.__code__.co_filename for function in found.functions}


def _imports_ones_own(code: CodeType) -> bool:
    """Return whether the code, or a function inside it, may import one of the user's modules."""
    steps = (step for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    modules = (sys.modules.get(step.argval) for step in steps)
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    if any(module is None or sources.is_users_module(module) for module in modules):
        return True
    return any(map(_imports_ones_own, inner))
