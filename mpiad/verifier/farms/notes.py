"""Hooks in the script, for what a rank's frames do not show.

They keep the iterators of the loops that matter, and the values of the witnessed expressions.
"""

import ast
import math
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType
from typing import TypeVar

import numpy as np

from mpiad.scripts import Script
from mpiad.verifier.farms.demands import Analysis
from mpiad.verifier.farms.outline import Span, span

T = TypeVar("T")

HOOKS = "__mpiad_notes__"  # The global that holds a rank's `RankNotes`.
_DIGITS, _TINY = 6, 1e-7  # The order of a sum's terms changes its last digits.
_DEEPEST = 6
_OVER_OPERANDS = {"all", "any", "allclose", "isclose", "array_equal"}


class RankNotes:
    """What one rank's hooks have seen. The witnessed values are those of all ranks."""

    def __init__(self, witnessed: set[tuple[int, Hashable]]) -> None:
        self.iterators: dict[Span, Iterator[object]] = {}
        self._witnessed = witnessed
        self._operands: dict[int, list[Hashable]] = {}  # By line, for the test being evaluated.

    def loop(self, position: Span, items: Iterable[T]) -> Iterator[T]:
        self.iterators[position] = iterator = iter(items)
        return iterator

    def loop_over_a_copy(self, position: Span, items: Iterable[T]) -> Iterator[T]:
        """A list that nothing else can change is as good as a tuple, whose state is smaller."""
        return self.loop(position, tuple(items) if type(items) is list else items)

    def operand(self, line: int, value: T) -> T:
        self._operands.setdefault(line, []).append(_summary(value, _DEEPEST))
        return value

    def test(self, line: int, value: T) -> T:
        self._witnessed.add((line, tuple(self._operands.pop(line, ()))))
        return value


def instrumented(script: Script, analysis: Analysis) -> CodeType:
    tree = ast.parse(script.source, script.path)
    _Hooking(analysis).visit(tree)
    return compile(ast.fix_missing_locations(tree), script.path, "exec", dont_inherit=True)


class _Hooking(ast.NodeTransformer):
    def __init__(self, analysis: Analysis) -> None:
        loops = [
            loop for loop in analysis.mattering if isinstance(loop, ast.For | ast.comprehension)
        ]
        self._loops = {span(loop.iter) for loop in loops}
        self._tests = set(map(span, analysis.tests | analysis.keys))
        self._operands = {span(key): key.lineno for key in analysis.keys}
        for test in analysis.tests:
            self._operands |= dict.fromkeys(map(span, _operands(test)), test.lineno)

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.JoinedStr):  # Its parts may have the position of the whole.
            return self._hooked(node)
        self.generic_visit(node)
        return self._hooked(node) if isinstance(node, ast.expr) else node

    def _hooked(self, node: ast.expr) -> ast.expr:
        where, hooked = span(node), node
        if where in self._operands:
            hooked = _hook("operand", self._operands[where], hooked)
        if where in self._tests:
            hooked = _hook("test", node.lineno, hooked)
        if where in self._loops:
            hooked = _hook("loop_over_a_copy" if _is_a_copy(node) else "loop", where, hooked)
        return hooked


def _hook(name: str, label: object, node: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    literal = ast.parse(repr(label), mode="eval").body
    for part in (*ast.walk(function), *ast.walk(literal)):
        ast.copy_location(part, node)
    return ast.copy_location(ast.Call(function, [literal, node], []), node)


def _is_a_copy(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name("list" | "sorted") | ast.Attribute(_, "copy")):
            return True
        case ast.Subscript(_, ast.Slice()) | ast.ListComp():
            return True
    return False


def _operands(test: ast.expr) -> Iterator[ast.expr]:
    """What a test looks at. That may differ between runs in which the outcome does not."""
    match test:
        case ast.BoolOp(_, parts):
            yield from (operand for part in parts for operand in _operands(part))
        case ast.UnaryOp(ast.Not(), part) | ast.GeneratorExp(part) | ast.ListComp(part):
            yield from _operands(part)
        case ast.Compare(left, _, others):
            yield from (left, *others)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), parts) if name in _OVER_OPERANDS:
            receiver = [test.func.value] if isinstance(test.func, ast.Attribute) else []
            yield from (operand for part in parts or receiver for operand in _operands(part))
        case ast.Starred(part):
            yield part
        case _:
            yield test


def _summary(value: object, depth: int) -> Hashable:
    """A value, up to rounding and the order of a dict's items."""
    if isinstance(value, np.ndarray | np.generic):
        return _summary(value.tolist(), depth)
    if isinstance(value, float):
        return "0" if math.fabs(value) < _TINY else f"{value:.{_DIGITS}g}"
    if isinstance(value, complex):
        return _summary([value.real, value.imag], depth)
    if value is None or isinstance(value, int | str | bytes | range):
        return value
    if depth and isinstance(value, dict):
        return frozenset(_summary(item, depth - 1) for item in value.items())
    if depth and isinstance(value, set | frozenset | type({}.keys())):
        return frozenset(_summary(item, depth - 1) for item in value)
    if depth and isinstance(value, list | tuple):
        return hash(tuple(_summary(item, depth - 1) for item in value))
    if depth and type(value).__module__ == "__main__":
        return _summary(getattr(value, "__dict__", None), depth - 1)
    return type(value).__name__
