"""The user's statements: their text for comments, and their names for results and operands."""

import ast
import functools
import linecache
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mpiad.errors import Site
from mpiad.trace.call_stacks import Calls, SiteInCall, UserCall

Scope = ast.Module | ast.ClassDef | ast.FunctionDef

_OPERATORS = {
    "add": ast.Add,
    "sub": ast.Sub,
    "mul": ast.Mult,
    "div": ast.Div,
    "pow": ast.Pow,
    "dot_general": ast.MatMult,
}


class UserStatement(NamedTuple):
    """A whole statement, or the head of a compound one."""

    site: Site  # Of its first line.
    text: str = ""
    node: ast.stmt | None = None
    scopes: tuple[Scope, ...] = ()  # The module, and the classes and functions that it is in.
    calls: Calls = ()  # Those that it runs in.
    numbers: Mapping[str, float] = {}  # What its names stood for, as far as that is known.

    @property
    def result(self) -> str:
        """A name for what the statement's function returns. It is free in the callers too."""
        names = [scope.name for scope in self.scopes if isinstance(scope, ast.FunctionDef)]
        name = names[-1].strip("_") if names else ""
        return f"{name}_result" if name and self.calls else name

    def __str__(self) -> str:
        return f"{self.site}  {self.text}".rstrip()

    def targets(self) -> list[str]:
        """A name for each of the statement's results, in order, or "" for one that has none."""
        match self.node:
            case ast.Assign([ast.Tuple(left), *_], ast.Tuple(right)) if len(left) == len(right):
                pairs = zip(left, right)
                return [_assigned(target, value) for target, value in pairs if not _name(value)]
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value:
                return [_assigned(target, value)]
            case ast.AugAssign(target):
                return [_name(target)]
            case ast.Expr(ast.Call(ast.Attribute(container, "append"))):
                return [_name(container)]
            case ast.Return(value) if value:
                if not isinstance(value, ast.Tuple) and not _calls_own(value):
                    return [self.result]
        return []

    def operand(self, primitive: str, position: int) -> str:
        """What the statement calls this operand, if there is only one thing that it could be."""
        candidates = self._operands(primitive, position)
        names = {_name(node) for node in candidates if not isinstance(node, ast.Constant)}
        return names.pop() if len(names) == 1 else ""

    def _operands(self, primitive: str, position: int) -> Iterator[ast.expr]:
        if not self.node or hasattr(self.node, "body"):
            return
        operator = _OPERATORS.get(primitive, ())
        is_read = primitive in ("slice", "gather") and position == 0
        is_written = primitive == "dynamic_update_slice" and position == 0
        is_index = primitive.startswith(("gather", "scatter")) and position == 1
        for node in ast.walk(self.node):
            match node:
                case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right):
                    if isinstance(op, operator):
                        yield (left, right)[position]
                case ast.Subscript(value, _, ast.Load()) if is_read:
                    yield value
                case ast.Subscript(value, _, ast.Store()) if is_written:
                    yield value
                case ast.Subscript(_, index) if is_index:
                    yield index


def place(site: Site) -> UserStatement:
    """The statement at a site. It has no text if the source cannot be read."""
    source = "".join(linecache.getlines(site.file))
    found = _places(site.file, source).get(site.line) or UserStatement(Site(site.file, site.line))
    if isinstance(site, SiteInCall):
        return found._replace(calls=site.calls, numbers=site.numbers)
    return found


def result_name(call: UserCall) -> str:
    """The variable to which the caller assigns the call's result just as it is, if there is one."""
    match place(call.caller).node:
        case ast.Assign([ast.Name(name), *_], value) if _is_call_of(value, call):
            return name
        case ast.Assign([ast.Tuple(targets), *_], ast.Tuple(values)):
            pairs = zip(targets, values)
            names = [_name(target) for target, value in pairs if _is_call_of(value, call)]
            return names[0] if len(names) == 1 else ""
    return ""


def arguments(call: UserCall) -> dict[str, ast.expr]:
    """The caller's expression for each of the function's parameters, as far as it can be told."""
    statement = place(call.caller).node
    nodes = ast.walk(statement) if statement and not hasattr(statement, "body") else ()
    found = [node for node in nodes if isinstance(node, ast.Call) and _is_call_of(node, call)]
    if len(found) != 1:
        return {}
    is_method = call.parameters[:1] in (("self",), ("cls",))
    by_keyword = {keyword.arg: keyword.value for keyword in found[0].keywords if keyword.arg}
    return dict(zip(call.parameters[is_method:], found[0].args)) | by_keyword


def _variables(call: UserCall) -> dict[str, list[str]]:
    """For each variable or attribute that the caller passes, the function's names for it."""
    names: dict[str, list[str]] = {}
    for name, given in arguments(call).items():
        if isinstance(given, ast.Name | ast.Attribute):
            names.setdefault(_name(given), []).append(name)
    return names


def parameter_names(call: UserCall) -> dict[str, str]:
    """The function's own name for each of the variables that the caller passes to it once."""
    return {given: names[0] for given, names in _variables(call).items() if len(names) == 1}


def repeated_parameters(call: UserCall) -> list[str]:
    """The parameters for which the caller passes one and the same variable."""
    return next((names for names in _variables(call).values() if len(names) > 1), [])


def computed_parameters(call: UserCall) -> list[str]:
    """The parameters for which the caller passes the result of an operation."""
    operations = ast.BinOp | ast.UnaryOp | ast.Call | ast.Subscript
    return [name for name, given in arguments(call).items() if isinstance(given, operations)]


def _is_call_of(node: ast.expr, call: UserCall) -> bool:
    return isinstance(node, ast.Call) and _name(node.func) == call.function


@functools.lru_cache(maxsize=64)
def _places(file: str, source: str) -> dict[int, UserStatement]:
    """The innermost statement that covers each line of a file, by the line's number."""
    lines = source.split("\n")
    places: dict[int, UserStatement] = {}

    def visit(node: ast.AST, scopes: tuple[Scope, ...]) -> None:
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
            text = " ".join(word for line in lines[node.lineno - 1 : last] for word in line.split())
            text = re.sub(r"(?<=[(\[]) | (?=[)\]])", "", text) if last > node.lineno else text
            found = UserStatement(Site(file, node.lineno), text, node, scopes)
            places.update(dict.fromkeys(range(node.lineno, last + 1), found))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, (*scopes, node) if isinstance(node, Scope) else scopes)

    try:
        visit(ast.parse(source, os.path.basename(file)), ())
    except (SyntaxError, ValueError, RecursionError):
        return {}  # The file has changed since it ran, or is a notebook's cell.
    return places


def _name(node: ast.expr) -> str:
    """The variable or attribute that an expression is, or is a part of, if there is one."""
    match node:
        case ast.Subscript(value):
            return _name(value)
        case ast.Attribute(value, "T" | "real" | "imag" as part):
            whole = _name(value)
            return whole and f"{whole}_{part}"
        case ast.Attribute(_, name) | ast.Name(name):
            return name
    return ""


def _calls_own(node: ast.expr) -> bool:
    """Whether the expression calls what is probably a function of the user's.

    The last operations of its statement may then only make the arguments, and not the result.
    """
    return (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id not in ("abs", "sum")
    )


def _assigned(target: ast.expr, value: ast.expr) -> str:
    return "" if _calls_own(value) and not isinstance(target, ast.Subscript) else _name(target)
