"""Files beside a script that have the name of a standard module, such as `queue.py`.

Under `python SCRIPT`, the script gets its own file. Here mpiad and JAX share the process, and need
the standard module, which they may have loaded already. So each side gets what it means: the
user's imports of such a name go to a package of their own, and all others pass the folder by.
"""

import builtins
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import FrozenImporter, ModuleSpec, PathFinder
from types import ModuleType

from mpiad.compat.cpython import finding_modules_first, replaced
from mpiad.scripts.libraries import is_library

_PACKAGE = "__siblings__"


@contextmanager
def kept_apart(folder: str) -> Iterator[None]:
    """Keep a folder's modules apart from the standard ones of the same names, in the block."""
    names = {module.name for module in pkgutil.iter_modules([folder]) if _is_hidden(module.name)}
    if not names or _PACKAGE in sys.modules:  # The verifier's ranks are within such a block.
        yield
        return
    usual = builtins.__import__

    def importing(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in names or not _is_the_users(globals):
            return usual(name, globals, locals, fromlist or (), level)
        module = usual(f"{_PACKAGE}.{name}", globals, locals, fromlist or ())
        return module if fromlist else sys.modules[f"{_PACKAGE}.{top}"]

    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [folder]
    try:
        with (
            replaced(builtins, __import__=importing),
            finding_modules_first(_FinderPastFolder(folder, names)),
        ):
            yield
    finally:
        del sys.modules[_PACKAGE]


class _FinderPastFolder:
    """Finds some modules on the path without a folder."""

    def __init__(self, folder: str, names: set[str]) -> None:
        self._folder = folder
        self._names = names

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = [entry for entry in sys.path if os.path.realpath(entry) != self._folder]
        return PathFinder.find_spec(name, others)


def _is_hidden(name: str) -> bool:
    """Whether a file of this name beside a script takes the place of a standard module."""
    is_built_in = name in sys.builtin_module_names or FrozenImporter.find_spec(name)
    return name in sys.stdlib_module_names and not is_built_in


def _is_the_users(namespace: Mapping[str, object] | None) -> bool:
    file = (namespace or {}).get("__file__")
    return isinstance(file, str) and not is_library(file)
