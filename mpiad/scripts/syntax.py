"""The statements of one scope of a script, and what they assign."""

import ast
from collections.abc import Iterator
from typing import TypeGuard

Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = ast.Module | Function

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def functions_in(tree: ast.Module) -> list[Function]:
    """All of the script's functions and methods, in the order of their lines."""
    found = (node for node in ast.walk(tree) if isinstance(node, Function))
    return sorted(found, key=lambda function: function.lineno)


def scope_at(tree: ast.Module, line: int) -> Scope:
    """The innermost function that has the line, or else the module."""
    around = [f for f in functions_in(tree) if f.lineno <= line <= (f.end_lineno or 0)]
    return around[-1] if around else tree


def blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements that run in the node's own scope."""
    for _, children in ast.iter_fields(node):
        if isinstance(children, list) and children:
            if isinstance(children[0], ast.stmt):
                yield children
            for child in children:
                has_blocks = isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case)
                if has_blocks and not isinstance(child, DEFINITIONS):
                    yield from blocks(child)


def statements(node: ast.AST) -> list[ast.stmt]:
    """The statements that run in the node's own scope, in the order of the text."""
    found = (statement for block in blocks(node) for statement in block)
    return sorted(found, key=lambda statement: (statement.lineno, statement.col_offset))


def is_compound(statement: ast.stmt) -> bool:
    return next(blocks(statement), None) is not None


def parameters(scope: Scope) -> list[str]:
    if isinstance(scope, ast.Module):
        return []
    return [node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)]


def targets(statement: ast.stmt) -> list[ast.expr]:
    """The names, attributes and items that a statement itself gives a new value.

    An update such as `u += du` gives none, and nor does a bare annotation.
    """
    is_bare = getattr(statement, "value", True) is None
    if is_bare or isinstance(statement, (ast.AugAssign, *DEFINITIONS)):
        return []
    return [
        node
        for node in _own_nodes(statement)
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
        and isinstance(node.ctx, ast.Store)
    ]


def is_a_plain_class(statement: ast.stmt) -> TypeGuard[ast.ClassDef]:
    """Whether this defines a class that may hold settings. A dataclass copies its defaults."""
    return isinstance(statement, ast.ClassDef) and not statement.decorator_list


def bound(statement: ast.stmt) -> list[str]:
    """The names that a statement itself assigns or imports, or gives to a plain class."""
    if is_a_plain_class(statement):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    return [target.id for target in targets(statement) if isinstance(target, ast.Name)]


def own_names(scope: Scope) -> set[str]:
    """The names that an assignment in the scope can rebind, with no other effect."""
    names = set(parameters(scope))
    for statement in statements(scope):
        names.update(bound(statement))
        if isinstance(statement, ast.Global | ast.Nonlocal):
            names.update(statement.names)
    return names


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The expressions of a statement, without recursion: a formula may have thousands of terms."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        if not isinstance(child, (ast.stmt, *DEFINITIONS, *_COMPREHENSIONS)):
            yield child
            pending += ast.iter_child_nodes(child)
