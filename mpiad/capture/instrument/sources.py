"""Giving the user's functions instrumented code for the length of a recording.

Whole files are compiled, and `__code__` is swapped on the functions that exist. Methods,
properties, closures, generators and `super()` then work as they always do. The user's code is
whatever is neither installed nor in the standard library, and the package of the differentiated
function wherever that is.
"""

import __future__

import ast
import dis
import functools
import itertools
import linecache
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

from mpiad.capture.instrument.rewriting import instrument
from mpiad.capture.memory import reach
from mpiad.errors import Error, Site, located
from mpiad.scripts import is_library
from mpiad.trace.sites import site_number

Edit = Callable[[ast.Module], ast.Module]

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_NEVER_INSTRUMENTED = {
    "numpy",
    "scipy",
    "jax",
    "jaxlib",
    "mpi4py",
    "mpiad",
    *sys.stdlib_module_names,
}
# What differs when a notebook compiles a function apart from the imports above it.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}

_instrumented: dict[int, CodeType] = {}
_plain: dict[int, CodeType] = {}  # By the identity of its instrumented twin.
_replacements: dict[tuple[str, CodeType], CodeType | None] = {}
_files_with_twins: set[str] = set()
_loading: list["CodePatcher"] = []  # The verifier's ranks record in turns, so there may be several.


def is_instrumented(function: Any) -> bool:
    return type(function) is FunctionType and id(function.__code__) in _instrumented


def plain_code(code: CodeType) -> CodeType:
    """As it was before it was instrumented."""
    return _plain.get(id(code), code)


def is_unseen(code: CodeType) -> bool:
    """Whether this is the user's code as it was, in a frame that began before the recording did."""
    return id(code) not in _instrumented and not is_library(code.co_filename)


def is_unseen_generator(thing: Any) -> bool:
    return type(thing) is GeneratorType and is_unseen(thing.gi_code)


def is_users_module(thing: Any) -> bool:
    """A notebook's has no file."""
    if not isinstance(thing, ModuleType):
        return False
    return thing.__name__ == "__main__" or not is_library(
        getattr(thing, "__file__", None) or "<frozen>"
    )


@contextmanager
def uninstrumented() -> Iterator[None]:
    """Give all functions their own code for a while."""
    pairs = [
        (function, function.__code__)
        for function in filter(is_instrumented, reach.instances(FunctionType)[0])
    ]
    for function, code in pairs:
        function.__code__ = _plain.get(id(code), code)
    try:
        yield
    finally:
        for function, code in pairs:
            function.__code__ = code


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """For every way to run a module's top level during a recording, since it may read tracked data."""
    if _loading and (not is_library(loader.path) or name.partition(".")[0] == _loading[-1].package):
        for swap in _loading:
            swap.has_loaded = True
        _loading[-1].on_load(loader.path)
        if pair := module_code(loader.path, loader.get_source(name) or ""):
            return pair[1]
    return super(SourceFileLoader, loader).get_code(name)


class CodePatcher:
    """The swaps of one recording."""

    def __init__(self, entry: Any) -> None:
        self._originals: list[tuple[FunctionType, CodeType]] = []
        package = str(getattr(entry, "__module__", "")).partition(".")[0]
        is_installed = is_library(getattr(sys.modules.get(package), "__file__", None) or "")
        self.package = package if is_installed and package not in _NEVER_INSTRUMENTED else None
        self.has_loaded, self.cleanup = False, ExitStack()
        self._failed: set[FunctionType] = set()

    def is_users(self, function: FunctionType) -> bool:
        if not is_library(function.__code__.co_filename):
            return True
        return str(function.__globals__.get("__name__")).partition(".")[0] == self.package

    def users_among(self, functions: list[FunctionType]) -> list[FunctionType]:
        files = list(map(attrgetter("__code__.co_filename"), functions))
        candidates = {
            file
            for file in set(files)
            if self.package or (not is_library(file) and _has_source(file))
        }
        return list(
            filter(
                self.is_users, itertools.compress(functions, map(candidates.__contains__, files))
            )
        )

    def everything(self, functions: list[FunctionType]) -> None:
        """Instrument all of the user's functions now, because operators and properties call them
        unseen.
        """
        for function in functions:
            self._swap(function)

    def adopt(self, function: FunctionType) -> bool:
        """Whether a function is instrumented, once it has had its chance.

        It may come from a late import.
        """
        if function not in self._failed and self.is_users(function) and self._swap(function):
            self.everything(self.users_among(reach.instances(FunctionType)[0]))
        return is_instrumented(function)

    @contextmanager
    def loading_modules(self, on_load: Callable[[str], None]) -> Iterator[None]:
        """The user's modules that load in the block are instrumented.

        `on_load` is called with the path of each.
        """
        self.on_load = on_load
        _loading.append(self)
        SourceFileLoader.get_code = _get_code  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            _loading.remove(self)
            if not _loading:
                del SourceFileLoader.get_code

    def undo(self) -> None:
        self.cleanup.close()
        for function, code in self._originals:
            function.__code__ = code
        for function in filter(
            is_instrumented, reach.instances(FunctionType)[0] if self.has_loaded else ()
        ):
            function.__code__ = _plain.get(id(function.__code__), function.__code__)
        # The next recording would find these alive and keep them in its turn, and all that they
        # close over, for ever.
        self._originals, self._failed = [], set()

    def _swap(self, function: FunctionType) -> bool:
        code = function.__code__
        if id(code) in _instrumented:
            return False
        key = code.co_filename, code
        if key not in _replacements:
            linecache.checkcache(code.co_filename)
            _replacements[key] = _replacement(
                code, "".join(linecache.getlines(code.co_filename, function.__globals__))
            )
        if (replacement := _replacements[key]) is None:
            self._failed.add(function)
            # Any other call of it is seen, and treated as a library's.
            if _is_property(function) and os.path.exists(code.co_filename):
                raise Error(located(no_source(function)))
            return False
        self._originals.append((function, code))
        function.__code__ = replacement
        return True


def _has_source(filename: str) -> bool:
    """Thousands of functions have none, since dataclasses and named tuples generate theirs."""
    return filename != "<string>" or filename in linecache.cache


def no_source(function: FunctionType) -> str:
    return (
        f"mpiad needs the source of {function.__qualname__}, and {function.__code__.co_filename} is"
        " missing or has changed since it was loaded.\nDefine the function in a file or a notebook"
        " cell, and restart after editing it."
    )


def _is_property(function: FunctionType) -> bool:
    owner, _, name = function.__qualname__.partition(".")
    found = getattr(function.__globals__.get(owner), "__dict__", {}).get(name)
    return type(found) is property and function in (found.fget, found.fset)


def library_twin(function: FunctionType) -> FunctionType | None:
    """An instrumented copy.

    A library's files are long, so only the definition that holds it is compiled.
    """
    code = function.__code__
    if (key := (code.co_filename, code)) not in _replacements:
        _files_with_twins.add(code.co_filename)
        lines = linecache.getlines(code.co_filename, function.__globals__)
        first, last = next(
            (span for span in _spans("".join(lines)) if span[1] >= code.co_firstlineno), (0, 0)
        )
        _replacements[key] = _replacement(code, "\n" * first + "".join(lines[first:last]))
    if (replacement := _replacements[key]) is None:
        return None
    twin = FunctionType(
        replacement, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def has_twins(filename: str) -> bool:
    return filename in _files_with_twins


@functools.cache
def _spans(source: str) -> list[tuple[int, int]]:
    """The lines of each top-level statement, with the decorators and remarks above it, as the
    bounds of a slice.
    """
    return list(
        itertools.pairwise(
            [0, *(statement.end_lineno or 0 for statement in ast.parse(source).body)]
        )
    )


def _replacement(code: CodeType, source: str) -> CodeType | None:
    """None if there is no source, or if the source is no longer what `code` was compiled from."""
    pairs = _compile(code.co_filename, source, code.co_flags & _FUTURE_FLAGS, None).get(
        _key(code), []
    )
    found = [new for old, new in pairs if old == code]
    found = found or [new for old, new in pairs if _outline(old) == _outline(code)]
    if not found and len(pairs) == 1 and _has_rewritten_asserts(code):
        found = [pairs[0][1]]
    return found[0] if found and found[0].co_freevars == code.co_freevars else None


def module_code(
    filename: str, source: str, edit: Edit | None = None
) -> tuple[CodeType, CodeType] | None:
    """A file's own code, as it is and instrumented."""
    pairs = _compile(filename, source, 0, edit).get(("<module>", 1))
    return pairs[0] if pairs else None


@functools.cache
def _compile(
    filename: str, source: str, flags: int, edit: Edit | None
) -> dict[tuple[str, int], list[tuple[CodeType, CodeType]]]:
    """Each of the file's code objects, as it is and instrumented."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = instrument(ast.parse(source), lambda *place: site_number(Site(filename, *place)))
            changed = compile(
                edit(tree) if edit else tree, filename, "exec", flags, dont_inherit=True
            )
            try:
                plain = compile(
                    edit(ast.parse(source)) if edit else source,
                    filename,
                    "exec",
                    flags,
                    dont_inherit=True,
                )
            except RecursionError:
                # The edited tree of a long formula. Unrecorded, the hooks only pass calls on.
                plain = changed
    except (SyntaxError, RecursionError):
        return {}
    old, new = defaultdict(list), defaultdict(list)
    for code in _nested(plain):
        old[_key(code)].append(code)
    for code in _nested(changed):
        new[_key(code)].append(code)
        _instrumented[id(code)] = code
    pairs = {
        key: list(zip(codes, new[key])) for key, codes in old.items() if len(codes) == len(new[key])
    }
    _plain.update((id(twin), code) for found in pairs.values() for code, twin in found)
    return pairs


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _outline(code: CodeType) -> list[Any]:
    """What the code does, apart from how the compiler chose to call methods."""
    steps: list[Any] = [code.co_varnames]
    for step in dis.get_instructions(code):
        if step.opname not in _INCIDENTAL:
            argument = None if step.opcode in dis.hasjrel else step.argval
            name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            steps.append((name, _outline(argument) if isinstance(argument, CodeType) else argument))
    return steps


def _has_rewritten_asserts(code: CodeType) -> bool:
    """pytest compiles test modules from a changed syntax tree."""
    return any("@pytest_ar" in inner.co_names for inner in _nested(code))
