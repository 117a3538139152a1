"""The user's statements: their text for comments, and the names that they give to results and
operands.
"""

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


class Place(NamedTuple):
    """A whole statement, or the head of a compound one."""

    site: Site  # Of its first line.
    text: str = ""
    node: ast.stmt | None = None
    function: str = ""  # The one that it is in.

    def __str__(self) -> str:
        return f"{self.site}  {self.text}".rstrip()

    def targets(self) -> list[str]:
        """A name for each of its results, in order, or "" for one that has none."""
        match self.node:
            case ast.Assign([ast.Tuple(targets), *_], ast.Tuple(values)) if len(targets) == len(
                values
            ):
                return [
                    _assigned(target, value)
                    for target, value in zip(targets, values)
                    if not _name(value)
                ]
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value:
                return [_assigned(target, value)]
            case ast.AugAssign(target):
                return [_name(target)]
            case ast.Expr(ast.Call(ast.Attribute(container, "append"))):
                return [_name(container)]
            case ast.Return(value) if (
                value and not isinstance(value, ast.Tuple) and not _calls_own(value)
            ):
                return [self.function.strip("_")]
        return []

    def operand(self, primitive: str, position: int) -> str:
        """What the statement calls this operand, if there is only one thing that it could be."""
        found = [
            node
            for node in self._operands(primitive, position)
            if not isinstance(node, ast.Constant)
        ]
        names = set(map(_name, found))
        return names.pop() if len(names) == 1 else ""

    def _operands(self, primitive: str, position: int) -> Iterator[ast.expr]:
        operator = _OPERATORS.get(primitive, ())
        for node in ast.walk(self.node) if self.node and not hasattr(self.node, "body") else ():
            match node:
                case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right) if isinstance(
                    op, operator
                ):
                    yield (left, right)[position]
                case ast.Subscript(value, _, ast.Load()) if (
                    primitive in ("slice", "gather") and not position
                ):
                    yield value
                case ast.Subscript(value, _, ast.Store()) if (
                    primitive == "dynamic_update_slice" and not position
                ):
                    yield value
                case ast.Subscript(_, index) if (
                    primitive.startswith(("gather", "scatter")) and position == 1
                ):
                    yield index


def place(site: Site) -> Place:
    source = "".join(linecache.getlines(site.file))
    return _places(site.file, source).get(site.line) or Place(Site(site.file, site.line))


@functools.lru_cache(maxsize=64)
def _places(file: str, source: str) -> dict[int, Place]:
    """For each line, the innermost statement that covers it."""
    lines, places = source.split("\n"), dict[int, Place]()

    def visit(node: ast.AST, function: str) -> None:
        if isinstance(node, ast.stmt):
            body = getattr(node, "body", None)
            last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
            text = " ".join(word for line in lines[node.lineno - 1 : last] for word in line.split())
            text = re.sub(r"(?<=[(\[]) | (?=[)\]])", "", text) if last > node.lineno else text
            places.update(
                dict.fromkeys(
                    range(node.lineno, last + 1),
                    Place(Site(file, node.lineno), text, node, function),
                )
            )
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                visit(child, node.name if isinstance(node, ast.FunctionDef) else function)

    try:
        visit(ast.parse(source, os.path.basename(file)), "")
    except (SyntaxError, ValueError, RecursionError):
        return {}  # The file has changed since it ran, or is a notebook's cell.
    return places


def _name(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute) and node.attr in ("T", "real", "imag"):
        return (name := _name(node.value)) and f"{name}_{node.attr}"
    return (
        node.attr
        if isinstance(node, ast.Attribute)
        else node.id
        if isinstance(node, ast.Name)
        else ""
    )


def _calls_own(node: ast.expr) -> bool:
    """The last operations of such a statement may only make the arguments, with the result made
    elsewhere.
    """
    return (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and node.func.id not in ("abs", "sum")
    )


def _assigned(target: ast.expr, value: ast.expr) -> str:
    return "" if _calls_own(value) and not isinstance(target, ast.Subscript) else _name(target)
