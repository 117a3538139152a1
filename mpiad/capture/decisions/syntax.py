"""Reading a file's statements, and the names that they use."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
# The calls that only show or save their arguments.
SHOWS = re.compile(
    r"p?print|debug|info|warn|warning|error|log|write\w*|save\w*|dumps?|format|join|str|repr"
    r"|len|isinstance|\w*Error|plot|semilog[xy]|hist|imshow|ax[hv]line|annotate|(set_)?title"
    r"|set_postfix|set_description|assert_\w+"
)

# A statement, its function or module, and the innermost loop around it there.
Place = tuple[ast.stmt, ast.AST, ast.stmt | None]


def source_of(path: str) -> str:
    return "".join(linecache.getlines(path))


def places_in(source: str) -> list[Place]:
    """Return all statements of a file, outer ones first. There are none if it does not parse."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError):  # A notebook's cell may have magic in it.
        return []
    return list(statements_in(tree, tree, None))


def statements_in(node: ast.AST, scope: ast.AST, loop: ast.stmt | None) -> Iterator[Place]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, scope, loop
        if isinstance(child, SCOPES):
            yield from statements_in(child, child, None)
        elif not isinstance(child, ast.expr):
            innermost = child if isinstance(child, ast.For | ast.While) else loop
            yield from statements_in(child, scope, innermost)


def head_of(statement: ast.stmt) -> list[ast.expr]:
    """Return a statement's own expressions, without those of the statements inside it."""
    parts = [
        part.context_expr if isinstance(part, ast.withitem) else part
        for part in ast.iter_child_nodes(statement)
    ]
    return [part for part in parts if isinstance(part, ast.expr)]


def ends_by_a_test(loop: ast.stmt) -> bool:
    """Return whether this is a while loop, or one that a `break` or a `return` may leave."""
    if isinstance(loop, ast.While):
        return True
    own = (inner for inner, _, owner in statements_in(loop, loop, loop) if owner is loop)
    return any(map(leaves, own))


def leaves(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Break | ast.Return)


def flags_of(expression: ast.AST) -> Iterator[str]:
    """Yield the names whose truth the expression may pass on."""
    if isinstance(expression, ast.Compare):
        other = expression.comparators[0]
        is_with_zero = isinstance(other, ast.Constant) and other.value == 0
        if is_with_zero and isinstance(expression.ops[0], ast.Eq | ast.NotEq):
            yield from flags_of(expression.left)  # A count of those that are not done.
    elif not isinstance(expression, ast.BinOp) or isinstance(expression.op, ast.BitAnd | ast.BitOr):
        yield from names_of([expression])
        for child in ast.iter_child_nodes(expression):
            yield from flags_of(child)


def defined_by(statement: ast.stmt, scope: ast.AST) -> list[str]:
    """Return the names that the statement gives a value, as `if test: done = True` does too."""
    if isinstance(statement, ast.Return) and isinstance(scope, ast.FunctionDef):
        return [scope.name]
    if isinstance(statement, ast.If):
        constants = (
            s for s in statement.body if isinstance(getattr(s, "value", None), ast.Constant)
        )
        return [name for inner in constants for name in defined_by(inner, scope)]
    if isinstance(statement, _ASSIGNMENTS):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return names_of(
            [target.value if isinstance(target, ast.Subscript) else target for target in targets]
        )
    return []


def names_of(nodes: list[ast.AST]) -> list[str]:
    """Return the names of those nodes that are variables or attributes."""
    return [
        n.id if isinstance(n, ast.Name) else n.attr
        for n in nodes
        if isinstance(n, ast.Name | ast.Attribute)
    ]


def with_their_flags(tests: set[ast.stmt], places: list[Place]) -> set[ast.stmt]:
    """Return the tests, and the statements that compute the flags which they read."""
    while True:
        flags = {flag for test in tests for part in head_of(test) for flag in flags_of(part)}
        more = {
            s
            for s, scope, _ in places
            if s not in tests and not flags.isdisjoint(defined_by(s, scope))
        }
        if not more:
            return tests
        tests = tests | more


def lines_of(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


@functools.lru_cache(maxsize=1024)
def locals_of(function: ast.AST) -> set[str]:
    """Return the local names of a function and of those inside it. A module has none."""
    nodes = [] if isinstance(function, ast.Module) else list(ast.walk(function))
    names = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    names |= {node.name for node in nodes[1:] if isinstance(node, ast.FunctionDef)}
    return names - {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
