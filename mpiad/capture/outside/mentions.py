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

_OUTPUT = re.compile(
    r"p?print|debug|info|warn|warning|error|critical|write|writelines|writerows?|flush"
    r"|save|savez|savetxt|savefig|savez_compressed|dump|tofile|to_csv|create_dataset"
    r"|set_description|set_postfix"
)
_READING = re.compile(
    r"abs|dumps|float|format|int|item|join|len|max|mean|min|norm|repr|round|sqrt|str|sum|tolist"
    r"|zfill|allreduce|time|perf_counter|Wtime|Get_rank"
)
_STORING = re.compile(r"append|appendleft|extend|add|clear")
_NAMES = re.compile(r"[^\W\d]\w*(\.\w+)*")
# These cannot be what an operation on numbers raises.
_HARMLESS = re.compile(
    r"(Import|ModuleNotFound|Attribute|Key|Index|Lookup|Name|Type|OS|IO|Permission)Error"
    r"|(NotImplemented|File\w+)Error|StopIteration|KeyboardInterrupt"
)

# How the names of the instructions end that use a global or an attribute.
_ON_VARIABLES = ("_GLOBAL", "_NAME", "_GLOBALS")
_ON_ATTRIBUTES = ("_ATTR", "_METHOD", "IMPORT_FROM")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Mentions(NamedTuple):
    """The names in a function, and in the functions that it defines. The tuples are sorted."""

    variables: tuple[str, ...]  # The globals and builtins.
    attributes: tuple[str, ...]  # With the words in its strings, which `getattr` may be given.
    modules: tuple[str, ...]  # Those that it imports. A relative one starts with its dots.
    aside: frozenset[str]  # The names whose values go nowhere but to output.
    callees: frozenset[str]  # `aside` is right if none of these is the user's own function.
    handler: int | None  # A line that catches errors which depend on the numbers.


@functools.lru_cache(maxsize=4096)
def of(filename: str, code: CodeType, distrusted: frozenset[str]) -> Mentions:
    """What the code mentions.

    `distrusted` has the names that read like those of a library's functions, and are not.
    """
    codes = list(nested_code(code))
    steps = [step for inner in codes for step in dis.get_instructions(inner)]
    variables = {step.argval for step in steps if step.opname.endswith(_ON_VARIABLES)}
    attributes = {step.argval for step in steps if step.opname.endswith(_ON_ATTRIBUTES)}
    words = {word for inner in codes for word in _words(inner.co_consts)}
    # Several lambdas may start on one line.
    definitions = _definitions("".join(linecache.getlines(filename))).get(code.co_firstlineno, [])
    nodes = [node for definition in definitions for node in ast.walk(definition)]
    local = {name for inner in codes for name in (*inner.co_varnames, *inner.co_cellvars)}
    uses = _NameUses(nodes, distrusted, local)
    return Mentions(
        tuple(sorted(variables)),
        tuple(sorted(attributes | words)),
        tuple(sorted({module for node in nodes for module in _imported(node)})),
        frozenset(uses.aside() - words),
        frozenset(uses.callees),
        next(filter(None, map(_catching, nodes)), None),
    )


class _NameUses:
    """Finds the names in a function's syntax tree whose values go nowhere but to output."""

    def __init__(self, nodes: list[ast.AST], distrusted: frozenset[str], local: set[str]) -> None:
        self._nodes = nodes
        self._distrusted = distrusted
        self._local = local
        self.callees: set[str] = set()

    def aside(self) -> set[str]:
        unread = {part for node in self._nodes for part in self._unread(node)}
        named = [(node, name) for node in self._nodes if (name := _name(node))]
        read = {name for node, name in named if node not in unread and _is_loaded(node)}
        return {name for _, name in named} - read

    def _unread(self, node: ast.AST) -> Iterator[ast.AST]:
        """The parts of a statement whose values cannot reach the function's result."""
        match node:
            case ast.Expr() | ast.If() if self._only_shows(node):
                yield from ast.walk(node)
            case ast.Expr(ast.Call(ast.Attribute(receiver))) if self._calls(node.value, _STORING):
                yield _container(receiver)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                yield _container(node)

    def _only_shows(self, statement: ast.AST) -> bool:
        match statement:
            case ast.If(test, body, orelse):
                return all(map(self._only_shows, (*body, *orelse))) and self._only_reads(test)
            case ast.Expr(ast.Call() as call):
                parts = ast.iter_child_nodes(call)
                return self._calls(call, _OUTPUT) and all(map(self._only_reads, parts))
        return isinstance(statement, ast.Pass)

    def _only_reads(self, expression: ast.AST) -> bool:
        for node in ast.walk(expression):
            if isinstance(node, ast.Call):
                if not self._calls(node, _READING) or any(x.arg == "out" for x in node.keywords):
                    return False
            elif isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
                return False
        return True

    def _calls(self, call: ast.AST, kind: re.Pattern[str]) -> bool:
        """Whether this calls a library's function of the kind. Its name is then noted."""
        function = getattr(call, "func", call)
        name = _name(function)
        is_local = getattr(function, "id", "") in self._local
        if not kind.fullmatch(name) or name in self._distrusted or is_local:
            return False
        self.callees.add(name)
        return True


def _name(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name):
            return name
    return ""


def _is_loaded(node: ast.AST) -> bool:
    """Whether a name is read. The target of `+=` is not: its value goes back under that name."""
    return not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _container(node: ast.AST) -> ast.AST:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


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
            return None if all(_HARMLESS.fullmatch(_name(kind)) for kind in kinds) else node.lineno
        case ast.ExceptHandler(kind):
            return None if kind and _HARMLESS.fullmatch(_name(kind)) else node.lineno
    return None


def _words(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _words(constant)
        elif isinstance(constant, str) and _NAMES.fullmatch(constant):
            yield from constant.split(".")


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[int, list[_Definition]]:
    """The functions in a source by their first lines, which may be a decorator's."""
    found = defaultdict[int, list[_Definition]](list)
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError):
        # Then no name is put aside, and the function is not recorded either.
        return found
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            parts = (node, *getattr(node, "decorator_list", ()))
            found[min(part.lineno for part in parts)].append(node)
    return found
