"""Each rank imports the user's modules for itself, since they keep its rank and its data.

Libraries are shared.
"""

import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType

from mpiad.compat.cpython import forget_import_locks
from mpiad.runtime.mpi import MPI
from mpiad.scripts import is_library

_FUTURES = (
    "The verifier has no model of mpi4py.futures, which starts processes and threads of its own."
)
_COMPILED = "{} is compiled against MPI, and the verifier cannot see the calls that it makes."
_TRUSTED = {"mpi4py", "mpiad", "numpy", "scipy", "jax", "jaxlib", *sys.stdlib_module_names}


class Modules:
    """One rank's modules. This is asked first for every module that the rank imports."""

    def __init__(
        self, main: ModuleType, on_mpiad: Callable[[], None], lack: Callable[[str], None]
    ) -> None:
        self._on_mpiad = on_mpiad
        self._lack = lack
        self._own: dict[str, ModuleType | None] = {"__main__": main, "mpiad": None}
        self._outside: dict[str, ModuleType | None] = {}
        self._asked: list[str] = []
        self.package = sys.modules["mpiad"]

    def names(self) -> set[str]:
        self._sort()
        return self._own.keys() - {"mpiad"}

    def namespaces(self) -> list[dict[str, object]]:
        """The globals of the modules of a rank that is not running."""
        return [vars(module) for name, module in self._own.items() if module and name != "mpiad"]

    def enter(self) -> None:
        self._outside = _exchange(self._own)

    def leave(self) -> None:
        self._sort()
        self._own = _exchange({name: self._outside.get(name) for name in self._own})
        # It may be in the middle of an import, and the next rank must be able to make the same.
        forget_import_locks(self._own)

    def find_spec(self, name: str) -> ModuleSpec | None:
        if name == "mpi4py.futures":
            self._lack(_FUTURES)
        self._asked.append(name)
        return ModuleSpec(name, self) if name == "mpiad" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Act as the loader of mpiad itself, with `exec_module`.

        mpiad is loaded already, but importing it is collective.
        """

    def exec_module(self, module: ModuleType) -> None:
        sys.modules["mpiad"] = self.package
        self._on_mpiad()

    def _sort(self) -> None:
        """Find out which of the modules that the rank has imported are its own."""
        asked = [name for name in self._asked if name in sys.modules and name not in self._own]
        self._asked = []
        packages: dict[str, list[str]] = {}
        for name in asked:
            packages.setdefault(name.partition(".")[0], []).append(name)
        for package, names in packages.items():
            modules = [sys.modules[name] for name in names]
            if package in self._own.keys() - {"mpiad"} or _is_own(package, names, modules):
                self._own |= {
                    name: None for name, module in zip(names, modules) if not _extension(module)
                }


def compiled_against_mpi(names: Iterable[str]) -> Iterator[str]:
    """A gap for each of these modules that calls MPI itself, and would find itself alone."""
    for name in names:
        if name.partition(".")[0] not in _TRUSTED and (path := _extension(sys.modules[name])):
            with (
                open(path, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                if content.find(b"\0MPI_") >= 0 or content.find(b"mpi4py.MPI\0") >= 0:
                    yield _COMPILED.format(name.partition(".")[0])


def _is_own(package: str, names: list[str], modules: list[ModuleType]) -> bool:
    """Whether a package is the user's, or an installed one in Python that uses mpi4py."""
    namespaces = [getattr(module, "__dict__", {}) for module in modules]
    paths = [
        path
        for found in namespaces
        for path in (found.get("__file__"), *(found.get("__path__") or ()))
        if path
    ]
    if not all(map(is_library, paths)):
        return True
    if package in _TRUSTED or package not in names or any(map(_extension, modules)):
        return False
    return any(
        thing is MPI or isinstance(thing, MPI.Comm)
        for found in namespaces
        for thing in found.values()
    )


def _extension(module: object) -> str | None:
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    return path if path.endswith(tuple(EXTENSION_SUFFIXES)) else None


def _exchange(modules: dict[str, ModuleType | None]) -> dict[str, ModuleType | None]:
    """Put these in `sys.modules`, or take out the ones that are None. Return what was there."""
    before = {name: sys.modules.pop(name, None) for name in modules}
    sys.modules.update({name: module for name, module in modules.items() if module is not None})
    return before
