"""The user's statements: their text for comments, and their names for results and operands."""

import ast
import functools
import linecache
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from mpiad.errors import Site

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
    function: str = ""  # The one that it is in.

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
                    return [self.function.strip("_")]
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
    return _places(site.file, source).get(site.line) or UserStatement(Site(site.file, site.line))


@functools.lru_cache(maxsize=64)
def _places(file: str, source: str) -> dict[int, UserStatement]:
    """The innermost statement that covers each line of a file, by the line's number."""
    lines = source.split("\n")
    places: dict[int, UserStatement] = {}

    def visit(node: ast.AST, function: str) -> None:
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
            text = " ".join(word for line in lines[node.lineno - 1 : last] for word in line.split())
            text = re.sub(r"(?<=[(\[]) | (?=[)\]])", "", text) if last > node.lineno else text
            found = UserStatement(Site(file, node.lineno), text, node, function)
            places.update(dict.fromkeys(range(node.lineno, last + 1), found))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, node.name if isinstance(node, ast.FunctionDef) else function)

    try:
        visit(ast.parse(source, os.path.basename(file)), "")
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
