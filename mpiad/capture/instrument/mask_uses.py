"""Finding the masks that can do nothing but select among values.

A mask *selects* as the condition of `np.where`, as a factor, and as the whole index of an
assignment. It may get there through `&`, `|`, `~`, a new axis, and local variables that are read
nowhere else. `decisions/selectors.py` has a replay compute such a mask anew.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_LOGICAL = {ast.BitAnd: "logical_and", ast.BitOr: "logical_or", ast.Invert: "logical_not"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SEE_LOCALS = {"locals", "vars", "eval", "exec", "breakpoint"}
_NAMES_OF_NUMPY = {"np", "numpy", "xp"}

COMPARISON, NEW_AXIS = "comparison", "reshape"


@dataclass
class MaskUses:
    """The expressions of a tree that make such masks, and those that hand them on."""

    # For each that makes one, its operation and how many `parts` that has.
    made: dict[ast.AST, tuple[str, int]] = field(default_factory=dict)
    parts: dict[ast.AST, tuple[ast.expr, int]] = field(default_factory=dict)  # Of what, and which.
    selecting: dict[ast.AST, Any] = field(default_factory=dict)  # In which expression.


def find(tree: ast.Module) -> MaskUses:
    uses = MaskUses()
    for scope in _outermost(tree):
        nodes = list(ast.walk(scope))
        updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
        ends = [(mask, x) for x in nodes if x not in updated for mask in _selectors_in(x)]
        definitions = _definitions(scope, nodes, [mask for mask, _ in ends])
        for mask, consumer in ends:
            if _may_be_a_mask(mask, definitions):
                uses.selecting[mask] = consumer
        for root in (*(mask for mask, _ in ends), *chain(*definitions.values())):
            if _may_be_a_mask(root, definitions):
                _note(uses, root)
    return uses


def _outermost(node: ast.AST) -> Iterator[ast.AST]:
    """The functions that are in no other, and the statements outside them that have none inside."""
    for child in ast.iter_child_nodes(node):
        has_a_body = isinstance(child, ast.stmt) and hasattr(child, "body")
        if has_a_body and not isinstance(child, _FUNCTIONS):
            yield from _outermost(child)
        else:
            yield child


def _selectors_in(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(ast.Name(module), "where"), [mask, _, _], []):
            return [mask] if module in _NAMES_OF_NUMPY else []
        case ast.Call(ast.Name("where"), [mask, _, _], []):
            return [mask]
        case ast.BinOp(left, ast.Mult(), right):
            return [left, right]
        case ast.AugAssign(_, ast.Mult(), mask) | ast.Subscript(_, mask, ast.Store()):
            return [mask]
    return []


def _operation(node: ast.AST) -> tuple[str, list[ast.expr]]:
    """How an expression would make a mask of others, and those."""
    match node:
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as operator, right):
            return _LOGICAL[type(operator)], [left, right]
        case ast.UnaryOp(ast.Invert(), operand):
            return _LOGICAL[ast.Invert], [operand]
        case ast.Subscript(mask, ast.Tuple(index), ast.Load()) if all(map(_keeps_all, index)):
            return NEW_AXIS, [mask]
        case ast.Compare(_, [operator]) if isinstance(operator, _ORDERINGS):
            return COMPARISON, []
    return "", []


def _keeps_all(index: ast.expr) -> bool:
    if isinstance(index, ast.Slice):
        return not (index.lower or index.upper or index.step)
    return isinstance(index, ast.Constant) and (index.value is None or index.value is ...)


def _tree(root: ast.expr) -> list[ast.expr]:
    """An expression, and those from which it would make a mask."""
    found = [root]
    for node in found:
        found += _operation(node)[1]
    return found


def _may_be_a_mask(root: ast.expr, names: dict[str, list[ast.expr]]) -> bool:
    return any(
        _operation(node)[0] == COMPARISON or getattr(node, "id", None) in names
        for node in _tree(root)
    )


def _definitions(
    scope: ast.AST, nodes: list[ast.AST], ends: list[ast.expr]
) -> dict[str, list[ast.expr]]:
    """The local variables that may hold masks and only select, with what is assigned to them."""
    reads = [x for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]
    if not isinstance(scope, _FUNCTIONS) or any(x.id in _SEE_LOCALS for x in reads):
        return {}
    assigned: dict[str, list[ast.expr]] = {}
    barred: set[str] = set()
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value):
                assigned.setdefault(name, []).append(value)
            case ast.AugAssign(ast.Name(name)):
                barred.add(name)
            case ast.Global(names):
                barred.update(names)
            case ast.ClassDef():  # What it assigns may be an attribute.
                barred.update(x.id for x in ast.walk(node) if isinstance(x, ast.Name))
    masks: dict[str, list[ast.expr]] = {}
    while more := {
        name: values
        for name, values in assigned.items()
        if name not in masks and any(_may_be_a_mask(value, masks) for value in values)
    }:
        masks |= more
    while masks:
        roots = [*ends, *chain(*masks.values())]
        harmless = {node for root in roots for node in _tree(root)}
        barred.update(x.id for x in reads if x not in harmless)
        if barred.isdisjoint(masks):
            break
        masks = {name: values for name, values in masks.items() if name not in barred}
    return masks


def _note(uses: MaskUses, root: ast.expr) -> None:
    for node in _tree(root):
        operation, operands = _operation(node)
        if isinstance(node, ast.Compare) and operation:
            operands = [node.left, *node.comparators]
        if operation:
            uses.made[node] = operation, len(operands)
            uses.parts |= {operand: (node, number) for number, operand in enumerate(operands)}
