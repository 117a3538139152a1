"""The usual ways to write what generated code says clumsily. Each gives the same numbers."""

import ast

from mpiad.kernels.write.writing import Source


def simplify(function: ast.FunctionDef, sites: dict[ast.stmt, Source]) -> None:
    _Speller(sites).visit(function)
    ast.fix_missing_locations(function)


def _integer(node: ast.expr) -> int | None:
    """The value of an integer literal."""
    match node:
        case ast.Constant(int(number)) if not isinstance(number, bool):
            return number
        case ast.UnaryOp(ast.USub(), operand) if (found := _integer(operand)) is not None:
            return -found
    return None


def _shifted(node: ast.expr) -> tuple[ast.expr | None, int]:
    """An integer as something plus a constant."""
    if (number := _integer(node)) is not None:
        return None, number
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right) if (
            number := _integer(right)
        ) is not None:
            rest, shift = _shifted(left)
            return rest, shift + (number if isinstance(op, ast.Add) else -number)
    return node, 0


def _folded(node: ast.expr) -> ast.expr:
    """An integer with its constant terms added up."""
    rest, shift = _shifted(node)
    if rest is None:
        return ast.UnaryOp(ast.USub(), ast.Constant(-shift)) if shift < 0 else ast.Constant(shift)
    if not shift:
        return rest
    return ast.BinOp(rest, ast.Add() if shift > 0 else ast.Sub(), ast.Constant(abs(shift)))


def _negated(node: ast.expr) -> ast.expr | None:
    """An expression without the minus sign that it begins with, if it has one."""
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return operand
        case ast.BinOp(left, ast.Mult() | ast.Div() as op, right) if found := _negated(left):
            return ast.BinOp(found, op, right)
    return None


class _Speller(ast.NodeTransformer):
    def __init__(self, sites: dict[ast.stmt, Source]) -> None:
        self._sites = sites

    def visit(self, node: ast.AST) -> ast.AST:
        match self.generic_visit(node):
            case ast.Call(ast.Name("range"), bounds):
                bounds[:] = map(_folded, bounds)
                if len(bounds) == 2 and _integer(bounds[0]) == 0:
                    del bounds[0]
            case ast.Call(ast.Attribute(ast.Name("np"), "float64"), [ast.Constant(int(whole))]):
                return ast.Constant(float(whole))
            case ast.Subscript(_, key) as item:
                item.slice = (
                    ast.Tuple(list(map(_folded, key.elts)))
                    if isinstance(key, ast.Tuple)
                    else _folded(key)
                )
            case ast.UnaryOp(ast.USub(), ast.UnaryOp(ast.USub(), ast.Constant() as number)):
                return number
            case ast.UnaryOp(ast.Not(), ast.Compare(left, [ast.Eq()], right)):
                return ast.Compare(left, [ast.NotEq()], right)
            case ast.AugAssign(_, ast.Add(), value) as update if negated := _negated(value):
                update.op, update.value = ast.Sub(), negated
            case ast.Assign([ast.Name(name) as target], ast.BinOp(ast.Name(same), op, value)) if (
                name == same
            ):
                return self._instead_of(node, ast.AugAssign(target, op, value))
            case ast.Assign(
                [ast.Subscript() as target], ast.BinOp(ast.Subscript() as old, op, value)
            ):
                if ast.unparse(target) == ast.unparse(old):
                    return self._instead_of(node, ast.AugAssign(target, op, value))
            case ast.If(test, [ast.Pass()], orelse) as branch if orelse:
                branch.test, branch.body, branch.orelse = ast.UnaryOp(ast.Not(), test), orelse, []
        return node

    def _instead_of(self, old: ast.AST, new: ast.stmt) -> ast.stmt:
        if isinstance(old, ast.stmt) and old in self._sites:
            self._sites[new] = self._sites.pop(old)
        return new
