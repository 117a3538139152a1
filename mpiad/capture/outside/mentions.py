"""The names that a function's code mentions, and which of them it only stores to or shows."""

import ast
import dis
import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from mpiad.capture.memory.reach import nested_code
from mpiad.capture.outside.showing import Definition, Showing, name_of

_NAMES = re.compile(r"[^\W\d]\w*(\.\w+)*")
# These cannot be what an operation on numbers raises.
_HARMLESS = re.compile(
    r"(Import|ModuleNotFound|Attribute|Key|Index|Lookup|Name|Type|OS|IO|Permission)Error"
    r"|(NotImplemented|File\w+)Error|StopIteration|KeyboardInterrupt"
)

# How the names of the instructions end that use a global or an attribute.
_ON_VARIABLES = ("_GLOBAL", "_NAME", "_GLOBALS")
_ON_ATTRIBUTES = ("_ATTR", "_METHOD", "IMPORT_FROM")


class Mentions(NamedTuple):
    """The names in a function, and in the functions that it defines. The tuples are sorted."""

    variables: tuple[str, ...]  # The globals and builtins.
    attributes: tuple[str, ...]  # With the words in its strings, which `getattr` may be given.
    modules: tuple[str, ...]  # Those that it imports. A relative one starts with its dots.
    aside: frozenset[str]  # The names whose values go nowhere but to output.
    callees: frozenset[str]  # `aside` is right if none of these is the user's own function.
    stores: frozenset[str]  # And if none of these is read, or is `rebound`, in any function.
    rebound: frozenset[str]  # The outer names that may be given an object with another name.
    updated: frozenset[str]  # The stores whose items it updates in place, as with `+=`.
    holding: frozenset[str]  # The outer names that may be given an item with another name.
    called: frozenset[str]  # The names that it calls.
    touched: frozenset[int]  # The lines on which something is only shown.
    shown: frozenset[int]  # Those on which all is.
    handler: int | None  # A line that catches errors which depend on the numbers.


@functools.lru_cache(maxsize=4096)
def of(filename: str, code: CodeType, distrusted: frozenset[str]) -> Mentions:
    """What the code mentions.

    `distrusted` has the names that read like those of a library's functions or of stores, and are
    not.
    """
    codes = list(nested_code(code))
    steps = [step for inner in codes for step in dis.get_instructions(inner)]
    variables = {step.argval for step in steps if step.opname.endswith(_ON_VARIABLES)}
    attributes = {step.argval for step in steps if step.opname.endswith(_ON_ATTRIBUTES)}
    words = {word for inner in codes for word in _words(inner.co_consts)}
    # Several lambdas may start on one line.
    definitions = _definitions("".join(linecache.getlines(filename))).get(code.co_firstlineno, [])
    local = {name for inner in codes for name in (*inner.co_varnames, *inner.co_cellvars)}
    outer = {*variables, *code.co_freevars}
    showing = Showing(definitions, local, outer, distrusted)
    nodes = showing.nodes
    texts = [node for node in nodes if isinstance(node, ast.Constant)]
    idle = {*_words(tuple(x.value for x in texts if x in showing.shown))}
    idle -= {*_words(tuple(x.value for x in texts if x not in showing.shown))}
    aside = showing.aside() - (words - idle)
    touched, shown = showing.lines()
    return Mentions(
        tuple(sorted(variables)),
        tuple(sorted(attributes | words)),
        tuple(sorted({module for node in nodes for module in _imported(node)})),
        frozenset(aside),
        frozenset(showing.callees),
        frozenset(showing.stores),
        frozenset(showing.rebound & {*outer, *attributes}),
        frozenset(showing.updated),
        frozenset(showing.holding & {*outer, *attributes}),
        frozenset(name_of(node.func) for node in nodes if isinstance(node, ast.Call)),
        frozenset(touched),
        frozenset(shown),
        next(filter(None, map(_catching, nodes)), None),
    )


def _imported(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield from (alias.name, alias.name.partition(".")[0])
    elif isinstance(node, ast.ImportFrom):
        yield "." * node.level + (node.module or "")


def _catching(node: ast.AST) -> int | None:
    """The node's line, if it swallows errors that an operation on numbers may raise."""
    match node:
        case ast.ExceptHandler(body=[*_, ast.Raise()]):
            return None
        case ast.ExceptHandler(ast.Tuple(kinds)) | ast.Call(
            ast.Name("suppress") | ast.Attribute(_, "suppress"), kinds
        ):
            return (
                None if all(_HARMLESS.fullmatch(name_of(kind)) for kind in kinds) else node.lineno
            )
        case ast.ExceptHandler(kind):
            return None if kind and _HARMLESS.fullmatch(name_of(kind)) else node.lineno
    return None


def _words(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _words(constant)
        elif isinstance(constant, str) and _NAMES.fullmatch(constant):
            yield from constant.split(".")


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[int, list[Definition]]:
    """The functions in a source by their first lines, which may be a decorator's."""
    found = defaultdict[int, list[Definition]](list)
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError):
        # Then no name is put aside, and the function is not recorded either.
        return found
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            parts = (node, *getattr(node, "decorator_list", ()))
            found[min(part.lineno for part in parts)].append(node)
    return found
