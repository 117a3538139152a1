"""Giving the user's functions instrumented code for the length of a recording.

Whole files are compiled, and `__code__` is swapped on the functions that exist. Methods, properties, closures,
generators and `super()` then work as they always do. The user's code is whatever is neither installed nor in the
standard library, and the package of the differentiated function wherever that is.
"""

import __future__

import ast
import dis
import functools
import itertools
import json
import linecache
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from mpiad import cache
from mpiad.errors import Error, Site, located
from mpiad.recorder import reach
from mpiad.scripts import is_library

Edit = Callable[[ast.Module], ast.Module]

SITES: list[Site] = []

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_NEVER_INSTRUMENTED = {"numpy", "scipy", "jax", "jaxlib", "mpi4py", "mpiad", *sys.stdlib_module_names}
# What differs when a notebook compiles a function apart from the imports above it.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}

_instrumented: dict[int, CodeType] = {}
_plain: dict[int, CodeType] = {}  # By the identity of its instrumented twin.
_replacements: dict[tuple[str, CodeType], CodeType | None] = {}
_files_with_twins: set[str] = set()


@functools.cache
def site_number(site: Site) -> int:
    SITES.append(site)
    return len(SITES) - 1


def is_instrumented(function: Any) -> bool:
    return type(function) is FunctionType and id(function.__code__) in _instrumented


def plain_code(code: CodeType) -> CodeType:
    """As it was before it was instrumented."""
    return _plain.get(id(code), code)


def is_unseen_generator(thing: Any) -> bool:
    if type(thing) is not GeneratorType or id(thing.gi_code) in _instrumented:
        return False
    return not is_library(thing.gi_code.co_filename)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        pair = module_code(self.path, self.get_source(fullname) or "")
        return pair[1] if pair else super().get_code(fullname)


class Swap:
    """The swaps of one recording."""

    def __init__(self, entry: Any) -> None:
        self._originals: list[tuple[FunctionType, CodeType]] = []
        package = str(getattr(entry, "__module__", "")).partition(".")[0]
        is_installed = is_library(getattr(sys.modules.get(package), "__file__", None) or "")
        self._package = package if is_installed and package not in _NEVER_INSTRUMENTED else None
        self._has_imported = False
        self._failed: set[FunctionType] = set()

    def is_users(self, function: FunctionType) -> bool:
        if not is_library(function.__code__.co_filename):
            return True
        return str(function.__globals__.get("__name__")).partition(".")[0] == self._package

    def everything(self, functions: list[FunctionType]) -> None:
        """Instrument all of the user's functions now, because operators and properties call them unseen."""
        files = list(map(attrgetter("__code__.co_filename"), functions))
        candidates = {file for file in set(files) if self._package or (not is_library(file) and _has_source(file))}
        for function in itertools.compress(functions, map(candidates.__contains__, files)):
            if self.is_users(function):
                self._swap(function)

    def adopt(self, function: FunctionType) -> bool:
        """Whether a function is instrumented, once it has had its chance. It may come from a late import."""
        if function not in self._failed and self.is_users(function) and self._swap(function):
            self.everything(reach.instances(FunctionType)[0])
        return is_instrumented(function)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """As an entry of `sys.meta_path`. A module that is imported meanwhile may read tracked data as it loads."""
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and type(spec.loader) is SourceFileLoader and not is_library(spec.loader.path):
            spec.loader, self._has_imported = _Loader(spec.loader.name, spec.loader.path), True
        return spec

    def undo(self) -> None:
        for function, code in self._originals:
            function.__code__ = code
        for function in filter(is_instrumented, reach.instances(FunctionType)[0] if self._has_imported else ()):
            function.__code__ = _plain.get(id(function.__code__), function.__code__)
        # The next recording would find these alive and keep them in its turn, and all that they close over, for ever.
        self._originals, self._failed = [], set()

    def _swap(self, function: FunctionType) -> bool:
        code = function.__code__
        if id(code) in _instrumented:
            return False
        key = code.co_filename, code
        if key not in _replacements:
            linecache.checkcache(code.co_filename)
            _replacements[key] = _replacement(code, "".join(linecache.getlines(code.co_filename, function.__globals__)))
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
        f"mpiad needs the source of {function.__qualname__}, and {function.__code__.co_filename} is missing or has "
        "changed since it was loaded.\nDefine the function in a file or a notebook cell, and restart after editing it."
    )


def _is_property(function: FunctionType) -> bool:
    owner, _, name = function.__qualname__.partition(".")
    found = getattr(function.__globals__.get(owner), "__dict__", {}).get(name)
    return type(found) is property and function in (found.fget, found.fset)


def library_twin(function: FunctionType) -> FunctionType | None:
    """An instrumented copy. A library's files are long, so only the definition that holds it is compiled."""
    code = function.__code__
    if (key := (code.co_filename, code)) not in _replacements:
        _files_with_twins.add(code.co_filename)
        lines = linecache.getlines(code.co_filename, function.__globals__)
        first, last = next((span for span in _spans("".join(lines)) if span[1] >= code.co_firstlineno), (0, 0))
        _replacements[key] = _replacement(code, "\n" * first + "".join(lines[first:last]))
    if (replacement := _replacements[key]) is None:
        return None
    twin = FunctionType(replacement, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def has_twins(filename: str) -> bool:
    return filename in _files_with_twins


@functools.cache
def _spans(source: str) -> list[tuple[int, int]]:
    """The lines of each top-level statement, with the decorators and remarks above it, as the bounds of a slice."""
    return list(itertools.pairwise([0, *(statement.end_lineno or 0 for statement in ast.parse(source).body)]))


def _replacement(code: CodeType, source: str) -> CodeType | None:
    """None if there is no source, or if the source is no longer what `code` was compiled from."""
    pairs = _compile(code.co_filename, source, code.co_flags & _FUTURE_FLAGS, None).get(_key(code), [])
    found = [new for old, new in pairs if old == code]
    found = found or [new for old, new in pairs if _outline(old) == _outline(code)]
    if not found and len(pairs) == 1 and _has_rewritten_asserts(code):
        found = [pairs[0][1]]
    return found[0] if found and found[0].co_freevars == code.co_freevars else None


def module_code(filename: str, source: str, edit: Edit | None = None) -> tuple[CodeType, CodeType] | None:
    """A file's own code, as it is and instrumented."""
    pairs = _compile(filename, source, 0, edit).get(("<module>", 1))
    return pairs[0] if pairs else None


@functools.cache
def _compile(
    filename: str, source: str, flags: int, edit: Edit | None
) -> dict[tuple[str, int], list[tuple[CodeType, CodeType]]]:
    """Each of the file's code objects, as it is and instrumented."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10_000))  # libcst takes several frames for each term of a long formula.
    try:
        with warnings.catch_warnings(action="ignore"):
            plain, changed = (
                compile(edit(ast.parse(text)) if edit else text, filename, "exec", flags, dont_inherit=True)
                for text in (source, _instrumented_text(filename, source))
            )
    except (SyntaxError, RecursionError):
        return {}
    finally:
        sys.setrecursionlimit(limit)
    old, new = defaultdict(list), defaultdict(list)
    for code in _nested(plain):
        old[_key(code)].append(code)
    for code in _nested(_without_columns(changed)):
        new[_key(code)].append(code)
        _instrumented[id(code)] = code
    pairs = {key: list(zip(codes, new[key])) for key, codes in old.items() if len(codes) == len(new[key])}
    _plain.update((id(twin), code) for found in pairs.values() for code, twin in found)
    return pairs


def _instrumented_text(filename: str, source: str) -> str:
    """Sites have other numbers in every process, so on disk each is a mark and its place in a list."""
    mark = next(str(number) for number in itertools.count(918273645) if str(number) not in source)
    key = "source", source, sys.version, Path(__file__).with_name("instrument.py").read_text("utf-8")
    if (entry := cache.load(*key)) is None:
        from mpiad.recorder.instrument import instrument  # libcst is slow to import.

        places: list[tuple[int, str]] = []

        def register(line: int, variable: str) -> int:
            places.append((line, variable))
            return int(f"{mark}{len(places) - 1}")

        cache.save(entry := json.dumps([instrument(source, register), places]).encode(), *key)
    text, places = json.loads(entry)
    return re.sub(rf"{mark}(\d+)", lambda found: str(site_number(Site(filename, *places[int(found[1])]))), text)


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


def _without_columns(code: CodeType) -> CodeType:
    """Columns refer to the instrumented text, and tracebacks would underline the wrong part of the user's line."""
    table, previous = bytearray(), code.co_firstlineno
    for line, *_ in code.co_positions():
        # One entry an instruction, in the format of CPython's locations.md: 13 is "no column" and 15 "no location".
        table.append(0x80 | (15 if line is None else 13) << 3)
        if line is not None:
            delta = (line - previous) << 1 if line >= previous else (previous - line) << 1 | 1
            while delta >= 64:
                table.append(64 | delta & 63)
                delta >>= 6
            table.append(delta)
            previous = line
    constants = tuple(_without_columns(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_linetable=bytes(table), co_consts=constants)
