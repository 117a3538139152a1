"""Finding rounding by hand in source code, as in `round(x * 100) / 100` or `x - x % step`.

A number is scaled, rounded to a whole number, and scaled back. The search starts at the operation
that may scale back, and follows its operand down through rounding, conversions and offsets, until
it meets the opposite scaling.
"""

import ast
import math
from typing import Any, NamedTuple

_ROUNDING = {"round", "around", "rint", "floor", "ceil", "trunc", "fix"}
_ROUNDING |= {"int", "astype", "int32", "int64"}
_TRANSPARENT = {"float", "float64", "abs", "array", "asarray"}
_SIMPLE = (
    ast.Name,
    ast.Constant,
    ast.Attribute,
    ast.BinOp,
    ast.UnaryOp,
    ast.Subscript,
    ast.expr_context,
    ast.operator,
    ast.unaryop,
)
_FARTHEST = 12  # Operations between the two scalings.


class Rescaling(NamedTuple):
    scaling: ast.BinOp  # The first of the two scalings.
    unscaled: str  # The name of its field that has the number: "left" or "right".
    scale: ast.expr
    rounding: ast.expr
    is_reciprocal: bool  # Whether the scale is one over the step.


def find(node: ast.BinOp, assigned: dict[str, ast.expr], is_subtracted: bool) -> Rescaling | None:
    """The rounding that this operation completes.

    `assigned` has the last expression that each name was given.

    In `x - size * round(x / size)` the result is what is left of x, which has its derivative.
    """
    right = node.right
    is_difference = isinstance(node.op, ast.Sub)
    if is_difference and isinstance(right, ast.BinOp) and isinstance(right.op, ast.Mod):
        is_match = _is_simple(right.right) and _are_equal(node.left, right.left)
        return Rescaling(right, "left", right.right, right, False) if is_match else None
    if not isinstance(node.op, ast.Mult | ast.Div):
        return None
    sides = [(node.left, right)]
    if isinstance(node.op, ast.Mult):
        sides.append((right, node.left))
    for whole, factor in sides:
        found = _search(whole, factor, isinstance(node.op, ast.Div), assigned)
        if found and (found.is_reciprocal or not is_subtracted):
            return found
    return None


def _search(
    node: ast.expr, factor: ast.expr, divides: bool, assigned: dict[str, ast.expr]
) -> Rescaling | None:
    """Go down from the whole number to the operation that the factor undoes."""
    rounding: ast.expr | None = None
    is_named = False
    for _ in range(_FARTHEST):
        if isinstance(node, ast.Name) and node.id in assigned:
            node, is_named = assigned[node.id], True
        elif isinstance(node, ast.Call) and (name := _name(node)) in _ROUNDING | _TRANSPARENT:
            rounding = node if name in _ROUNDING else rounding
            is_method = isinstance(node.func, ast.Attribute) and (name == "astype" or not node.args)
            node = getattr(node.func, "value", node) if is_method else next(iter(node.args), node)
        elif not isinstance(node, ast.BinOp):
            return None
        elif isinstance(node.op, ast.Add | ast.Sub):
            node = node.right if isinstance(node.left, ast.Constant) else node.left
        elif isinstance(node.op, ast.FloorDiv) and getattr(node.right, "value", None) == 1:
            node, rounding = node.left, node
        elif rounding or isinstance(node.op, ast.FloorDiv):
            if rounding is None or isinstance(node.op, ast.FloorDiv):
                rounding = node
            found = _undone(node, factor, divides, rounding)
            # On a line of its own, `i = int(x / dx)` is a cell's index.
            return found if found and (found.is_reciprocal or not is_named) else None
        elif isinstance(node.op, ast.Mult) and _name(node.left) == "sign":
            node = node.right
        else:
            return None
    return None


def _undone(
    node: ast.BinOp, factor: ast.expr, divides: bool, rounding: ast.expr
) -> Rescaling | None:
    """The rescaling, if multiplying or dividing by the factor undoes this operation."""
    multiplies = isinstance(node.op, ast.Mult)
    if not multiplies and not isinstance(node.op, ast.Div | ast.FloorDiv):
        return None
    for field, scale in [("left", node.right), *([("right", node.left)] if multiplies else [])]:
        if multiplies == divides:
            is_undone = _is_simple(scale) and _are_equal(scale, factor)
        else:
            numbers: list[Any] = [getattr(literal, "value", None) for literal in (scale, factor)]
            are_literals = all(isinstance(n, int | float) for n in numbers)
            is_undone = are_literals and math.isclose(math.prod(numbers), 1)
        if is_undone:
            return Rescaling(node, field, scale, rounding, multiplies)
    return None


def _name(node: ast.expr) -> str:
    """The name of the function or method that the node calls, if it is a call."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _is_simple(node: ast.expr) -> bool:
    """Whether the expression is short, and can be evaluated once more."""
    nodes = list(ast.walk(node))
    return len(nodes) <= 2 * _FARTHEST and all(isinstance(part, _SIMPLE) for part in nodes)


def _are_equal(a: ast.expr, b: ast.expr) -> bool:
    if isinstance(a, ast.Constant) and isinstance(b, ast.Constant):
        return a.value == b.value
    return _is_simple(a) and _is_simple(b) and ast.dump(a) == ast.dump(b)
