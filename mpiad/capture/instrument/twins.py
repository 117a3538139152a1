"""Finding the instrumented twin of a code object, by compiling its source again.

A file is compiled twice, as it is and rewritten, and the two trees of code objects are paired by
name and line. A function's code gets the rewritten member of the pair whose plain member equals it,
so a source that has changed since it was loaded is never used.

A twin lives for as long as the code that it replaces, or a function that runs it, or its file's
place among the latest compilations. Every entry in the tables here goes with its code object.
"""

import __future__

import ast
import dis
import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

from mpiad.capture.instrument.rewriting import instrument
from mpiad.capture.memory.reach import nested_code
from mpiad.errors import Site
from mpiad.tables import put_weakly
from mpiad.trace import sites

Edit = Callable[[ast.Module], ast.Module]
_Name = tuple[str, int]  # A code object's qualified name and first line.

_COMPILATIONS_KEPT = 64
_FUTURE_FLAGS = __future__.annotations.compiler_flag
# The instructions that differ when a notebook compiles a function apart from the imports above it.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}

# By the identity of instrumented code: its file, and the code that it was paired with.
INSTRUMENTED: dict[int, str] = {}
_plain: dict[int, CodeType] = {}
# By the identity of other code: what gives its twin, or None if it has none.
_twins: dict[int, Callable[[], CodeType | None] | None] = {}
_numbered_files: set[str] = set()  # Those whose sites have not been released.


class Pair(NamedTuple):
    plain: CodeType
    instrumented: CodeType


def plain_code(code: CodeType) -> CodeType:
    """The code as it was before it was instrumented. Any other code is returned as it is."""
    return _plain.get(id(code), code)


def twin_of(code: CodeType, read_source: Callable[[], str]) -> CodeType | None:
    """The instrumented twin. None if there is no source, or if it is not that of this code."""
    if id(code) in _twins:
        if (known := _twins[id(code)]) is None:
            return None
        if twin := known():
            return twin
    twin = _find_twin(code, read_source())
    if twin is None:
        put_weakly(_twins, code, None)
    elif plain_code(twin) is code:
        put_weakly(_twins, code, weakref.ref(twin))  # Or each would keep the other alive.
    else:
        put_weakly(_twins, code, lambda: twin)
    return twin


def module_code(filename: str, source: str, edit: Edit | None = None) -> Pair | None:
    """The code of a file's top level, after an edit of its tree. None if it does not compile."""
    pairs = _compile(filename, source, 0, edit).get(("<module>", 1))
    return pairs[0] if pairs else None


def release_unused_sites() -> None:
    """Free the site numbers of files with no instrumented code left. No recording may be on."""
    for filename in _numbered_files.difference(list(INSTRUMENTED.values())):
        _numbered_files.remove(filename)
        sites.release(filename)


def _find_twin(code: CodeType, source: str) -> CodeType | None:
    compiled = _compile(code.co_filename, source, code.co_flags & _FUTURE_FLAGS, None)
    pairs = compiled.get(_name(code), [])
    found = [twin for plain, twin in pairs if plain == code]
    found = found or [twin for plain, twin in pairs if _outline(plain) == _outline(code)]
    if not found and len(pairs) == 1 and _has_rewritten_asserts(code):
        found = [pairs[0].instrumented]
    return found[0] if found and found[0].co_freevars == code.co_freevars else None


@functools.lru_cache(maxsize=_COMPILATIONS_KEPT)
def _compile(filename: str, source: str, flags: int, edit: Edit | None) -> dict[_Name, list[Pair]]:
    """All of a file's code objects. Several lambdas on one line have the same name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = _compile_both_ways(filename, source, flags, edit)
    except (SyntaxError, RecursionError):
        return {}
    plain, instrumented = defaultdict(list), defaultdict(list)
    for code in nested_code(whole.plain):
        plain[_name(code)].append(code)
    for code in nested_code(whole.instrumented):
        instrumented[_name(code)].append(code)
        put_weakly(INSTRUMENTED, code, filename)
    pairs = {
        name: list(map(Pair, codes, instrumented[name]))
        for name, codes in plain.items()
        if len(codes) == len(instrumented[name])
    }
    for namesakes in pairs.values():
        for code, twin in namesakes:
            if code is not twin:
                put_weakly(_plain, twin, code)
    return pairs


def _compile_both_ways(filename: str, source: str, flags: int, edit: Edit | None) -> Pair:
    def compiled(program: ast.Module | str) -> CodeType:
        return compile(program, filename, "exec", flags, dont_inherit=True)

    _numbered_files.add(filename)
    tree = instrument(ast.parse(source), lambda *place: sites.site_number(Site(filename, *place)))
    instrumented = compiled(edit(tree) if edit else tree)
    try:
        return Pair(compiled(edit(ast.parse(source)) if edit else source), instrumented)
    except RecursionError:
        # The edited tree of a long formula. With no recording on, the hooks only pass calls on.
        return Pair(instrumented, instrumented)


def _name(code: CodeType) -> _Name:
    return code.co_qualname, code.co_firstlineno


def _outline(code: CodeType) -> list[object]:
    """What the code does, apart from how the compiler chose to call methods."""
    steps: list[object] = [code.co_varnames]
    for step in dis.get_instructions(code):
        if step.opname not in _INCIDENTAL:
            argument = None if step.opcode in dis.hasjrel else step.argval
            name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            steps.append((name, _outline(argument) if isinstance(argument, CodeType) else argument))
    return steps


def _has_rewritten_asserts(code: CodeType) -> bool:
    """Whether pytest has compiled the code, from a syntax tree that it has changed."""
    return any("@pytest_ar" in inner.co_names for inner in nested_code(code))
