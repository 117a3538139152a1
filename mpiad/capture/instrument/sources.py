"""Giving the user's functions instrumented code for the length of a recording.

`__code__` is swapped on the functions that exist, so methods, properties, closures, generators and
`super()` work as they always do. The user's code is whatever is neither installed nor in the
standard library, and the package of the differentiated function wherever that is.
"""

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from types import CodeType, FunctionType, GeneratorType, ModuleType

from mpiad.capture.instrument import heap, twins
from mpiad.capture.instrument.twins import INSTRUMENTED
from mpiad.capture.instrument.twins import module_code as module_code
from mpiad.capture.instrument.twins import plain_code as plain_code
from mpiad.compat import cpython
from mpiad.errors import Error, located
from mpiad.scripts import is_library

_NEVER_INSTRUMENTED = {
    *("numpy", "scipy", "jax", "jaxlib", "mpi4py", "mpiad"),
    *sys.stdlib_module_names,
}
_FILE = attrgetter("__code__.co_filename")

_files_with_twins: set[str] = set()  # Only those of the few libraries that are followed.


def is_instrumented(function: object) -> bool:
    return type(function) is FunctionType and id(function.__code__) in INSTRUMENTED


def is_unseen(code: CodeType) -> bool:
    """Whether this is the user's code as it was, in a frame that began before the recording did."""
    return id(code) not in INSTRUMENTED and not is_library(code.co_filename)


def is_unseen_generator(thing: object) -> bool:
    return type(thing) is GeneratorType and is_unseen(thing.gi_code)


def is_users_module(thing: object) -> bool:
    if not isinstance(thing, ModuleType):
        return False
    if thing.__name__ == "__main__":  # A notebook's has no file.
        return True
    return not is_library(getattr(thing, "__file__", None) or "<frozen>")


@contextmanager
def uninstrumented(functions: Iterable[FunctionType]) -> Iterator[None]:
    """Give the functions their own code for the length of the block."""
    codes = [(function, function.__code__) for function in filter(is_instrumented, functions)]
    for function, code in codes:
        function.__code__ = plain_code(code)
    try:
        yield
    finally:
        for function, code in codes:
            function.__code__ = code


class CodePatcher:
    """Swaps the code of the user's functions for one recording, and swaps it back."""

    def __init__(self, entry: object) -> None:
        """`entry` is the function that is differentiated."""
        package = str(getattr(entry, "__module__", "")).partition(".")[0]
        is_installed = is_library(getattr(sys.modules.get(package), "__file__", None) or "")
        # The installed package that counts as the user's.
        self.package = package if is_installed and package not in _NEVER_INSTRUMENTED else None
        self.has_loaded = False  # Whether a module was loaded with instrumented code.
        self.cleanup = ExitStack()  # Closed by `undo`.
        self._originals: list[tuple[FunctionType, CodeType]] = []
        self._failed: set[FunctionType] = set()

    def is_users(self, function: FunctionType) -> bool:
        if not is_library(function.__code__.co_filename):
            return True
        return str(function.__globals__.get("__name__")).partition(".")[0] == self.package

    def users_among(self, functions: list[FunctionType]) -> list[FunctionType]:
        """The user's functions among many thousands, most of which are ruled out by their file."""
        files = list(map(_FILE, functions))
        candidates = {
            file
            for file in set(files)
            if self.package or (not is_library(file) and _has_source(file))
        }
        in_candidates = itertools.compress(functions, map(candidates.__contains__, files))
        return list(filter(self.is_users, in_candidates))

    def everything(self, functions: list[FunctionType]) -> None:
        """Instrument these functions now, because operators and properties call them unseen."""
        # File by file, since only the latest compilations are kept.
        for function in sorted(functions, key=_FILE):
            self._swap(function)

    def adopt(self, function: FunctionType) -> bool:
        """Instrument a function that may come from a late import, and say whether it now is."""
        if function not in self._failed and self.is_users(function) and self._swap(function):
            self.everything(self.users_among(heap.instances(FunctionType)[0]))
        return is_instrumented(function)

    @contextmanager
    def loading_modules(self, on_load: Callable[[str], None]) -> Iterator[None]:
        """Instrument the user's modules that load in the block, and call `on_load` with each path.

        A module's top level may read tracked data, however it comes to run.
        """
        _loader.join(self, on_load)
        try:
            yield
        finally:
            _loader.leave(self)

    def undo(self) -> None:
        self.cleanup.close()
        for function, code in self._originals:
            function.__code__ = code
        if self.has_loaded:
            for function in filter(is_instrumented, heap.instances(FunctionType)[0]):
                function.__code__ = plain_code(function.__code__)
        # The next recording would find these alive and keep them in its turn, and all that they
        # close over, for ever.
        self._originals, self._failed = [], set()

    def _swap(self, function: FunctionType) -> bool:
        code = function.__code__
        if id(code) in INSTRUMENTED:
            return False
        twin = twins.twin_of(code, functools.partial(_source_of_file, function))
        if twin is None:
            self._failed.add(function)
            # Any call of it but a property's is seen, and treated as a library's.
            if _is_property(function) and os.path.exists(code.co_filename):
                raise Error(located(no_source(function)))
            return False
        self._originals.append((function, code))
        function.__code__ = twin
        return True


class _Loader:
    """Gives instrumented code to the modules that load while any recording is on.

    The verifier's ranks record in turns, so recordings may overlap without being nested.
    """

    def __init__(self) -> None:
        self._recordings: dict[CodePatcher, Callable[[str], None]] = {}  # Oldest first.
        self._patch = ExitStack()

    def join(self, patcher: CodePatcher, on_load: Callable[[str], None]) -> None:
        if not self._recordings:
            twins.release_unused_sites()
            self._patch.enter_context(cpython.loading_code_from(self._code))
        self._recordings[patcher] = on_load

    def leave(self, patcher: CodePatcher) -> None:
        del self._recordings[patcher]
        if not self._recordings:
            self._patch.close()

    def _code(self, loader: SourceFileLoader, name: str) -> CodeType | None:
        recordings = list(self._recordings.items())
        if not recordings:  # Another thread began the import before the last one ended.
            return None
        latest, on_load = recordings[-1]
        if is_library(loader.path) and name.partition(".")[0] != latest.package:
            return None
        for patcher, _ in recordings:
            patcher.has_loaded = True
        on_load(loader.path)
        pair = module_code(loader.path, loader.get_source(name) or "")
        return pair.instrumented if pair else None


_loader = _Loader()


def _source_of_file(function: FunctionType) -> str:
    filename = function.__code__.co_filename
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename, function.__globals__))


def _has_source(filename: str) -> bool:
    """Thousands of functions have no source, since dataclasses and named tuples generate theirs."""
    return filename != "<string>" or filename in linecache.cache


def no_source(function: FunctionType) -> str:
    """The text of the error for a function that cannot be instrumented."""
    return (
        f"mpiad needs the source of {function.__qualname__}, and {function.__code__.co_filename} is"
        " missing or has changed since it was loaded.\n"
        "Define the function in a file or a notebook cell, and restart after editing it."
    )


def _is_property(function: FunctionType) -> bool:
    owner, _, name = function.__qualname__.partition(".")
    found = getattr(function.__globals__.get(owner), "__dict__", {}).get(name)
    return type(found) is property and function in (found.fget, found.fset)


def library_twin(function: FunctionType) -> FunctionType | None:
    """An instrumented copy of a library's function, which itself stays as it is."""
    _files_with_twins.add(function.__code__.co_filename)
    code = twins.twin_of(function.__code__, functools.partial(_source_of_definition, function))
    if code is None:
        return None
    twin = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def has_twins(filename: str) -> bool:
    """Whether the file is a library's, and `library_twin` has been asked for a function of it."""
    return filename in _files_with_twins


def _source_of_definition(function: FunctionType) -> str:
    """The top-level statement that holds the function, since a library's files are long."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    for first, last in _statement_spans("".join(lines)):
        if last >= code.co_firstlineno:
            return "\n" * first + "".join(lines[first:last])
    return ""


@functools.lru_cache(maxsize=64)
def _statement_spans(source: str) -> list[tuple[int, int]]:
    """Slice bounds for the lines of each top-level statement, with its decorators and comments."""
    ends = [statement.end_lineno or 0 for statement in ast.parse(source).body]
    return list(itertools.pairwise([0, *ends]))
