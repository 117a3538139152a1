"""What a comparison is for, from the statement that it stands in."""

import ast
import contextlib
import functools
import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto

from mpiad.errors import Site


class Role(Enum):
    REPORTS = auto()  # It only decides what is printed, or whether to give up. No result depends on it.
    ENDS_LOOP = auto()
    STEERS_SEARCH = auto()  # It is made once for each pass of a loop that ends by a test, as in a bisection.
    OTHER = auto()


_OUTPUT = re.compile(r"p?print|debug|info|warn|warning|error|critical|write|flush|[aA]bort|exit|assert_\w+")
_PURE = re.compile(
    r"abs|all|allclose|any|array_equal|bool|count_nonzero|flatnonzero|float|format|int|isclose|join|len|max|mean|min"
    r"|nonzero|norm|repr|round|sign|sqrt|str|sum|unique|where|allreduce|reduce|\w*Error|\w*Exception"
    r"|argmax|argmin|astype|dot|exp|isfinite|isinf|isnan|item|log|log2|log10|maximum|minimum|std|var|Wtime|perf_counter"
)
_TAKING = re.compile(r"take\w*|put\w*|choose|delete|insert|at|bincount")
_CHOOSING = re.compile(r"(nan)?arg(max|min|sort)")
_ALL_VARIABLES = ("locals", "globals", "vars", "eval")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)

_Variable = tuple[ast.AST | None, str]  # With its scope. An attribute or a function has none.

# The path of the script that this thread runs, and the variable that is differentiated.
_script: ContextVar[tuple[str, str] | None] = ContextVar("script", default=None)


@contextlib.contextmanager
def script_with_result(path: str, name: str) -> Iterator[None]:
    """No other top-level variable of this script is read from outside. Any of a module's may be."""
    token = _script.set((path, name))
    try:
        yield
    finally:
        _script.reset(token)


def role_of(site: Site) -> Role:
    path, name = _script.get() or ("", None)
    return _roles("".join(linecache.getlines(site.file)), name if path == site.file else None).get(
        site.line, Role.OTHER
    )


def leaves_when_large(site: Site) -> bool:
    """Whether the line reads as a limit, such as `if speed > 1e6: break`, and not as a tolerance."""
    return site.line in _limits("".join(linecache.getlines(site.file)))


def makes_an_index(site: Site) -> bool:
    """Whether what the line chooses, as by `argmax`, may pick entries, and is not just a label or a note."""
    return site.line in _index_makers("".join(linecache.getlines(site.file)))


@functools.lru_cache(maxsize=64)
def _index_makers(source: str) -> set[int]:
    places = _places(source)
    reporters, indices, lines = _reporters(places, None), set[_Variable](), set[int]()
    while True:
        count = len(indices)
        for statement, scope in [(s, scope) for s, scope, _ in places if s not in reporters]:
            for node in [node for part in _indices(statement, scope, indices) for node in ast.walk(part)]:
                indices.update(_variables([node], scope))
                if isinstance(node, ast.Call):
                    indices.update((None, name) for name in _names([node.func]))
                    if any(map(_CHOOSING.fullmatch, _names([node.func]))):
                        lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
        if len(indices) == count:
            return lines


def _indices(statement: ast.stmt, scope: ast.AST, known: set[_Variable]) -> Iterator[ast.AST]:
    """The parts of a statement that serve as indices, or that give a value to something which is `known` to."""
    nodes = [node for part in _head(statement) for node in ast.walk(part)]
    for node in nodes:
        if isinstance(node, ast.Subscript):
            yield node.slice
        elif isinstance(node, ast.Call) and any(map(_TAKING.fullmatch, _names([node.func]))):
            yield from (*node.args, *node.keywords)
    given = _variables([node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)], scope)
    given += [(None, getattr(scope, "name", ""))] if isinstance(statement, ast.Return) else []
    if not known.isdisjoint(given):
        yield from _head(statement)


def _variables(nodes: list[ast.AST], scope: ast.AST) -> list[_Variable]:
    return [(scope if isinstance(node, ast.Name) else None, name) for node in nodes for name in _names([node])]


@functools.lru_cache(maxsize=64)
def _limits(source: str) -> set[int]:
    lines = set[int]()
    for statement, _, _ in _places(source):
        if isinstance(statement, ast.If | ast.While):
            leaves = isinstance(statement, ast.If) and any(
                isinstance(s, ast.Break | ast.Return) for s in statement.body
            )
            if (leaves or isinstance(statement, ast.While)) and set(_holds_when_large(statement.test)) == {leaves}:
                lines.update(range(statement.test.lineno, (statement.test.end_lineno or 0) + 1))
    return lines


def _holds_when_large(test: ast.AST) -> Iterator[bool]:
    """For each ordering in a test, whether a large left operand makes the test true."""
    if isinstance(test, ast.Compare):
        yield from (isinstance(op, ast.Gt | ast.GtE) for op in test.ops if isinstance(op, _ORDERINGS))
    is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not | ast.Invert)
    for child in ast.iter_child_nodes(test):
        yield from (holds != is_negated for holds in _holds_when_large(child))


@functools.lru_cache(maxsize=64)
def _roles(source: str, result: str | None) -> dict[int, Role]:
    places = _places(source)
    enders, reporters = _loop_enders(places), _reporters(places, result)
    found = defaultdict[int, set[Role]](set)
    for statement, _, loop in places:
        role = Role.STEERS_SEARCH if loop and _ends_by_a_test(loop) else Role.OTHER
        if statement in reporters or _only_spares_a_division(statement):
            role = Role.REPORTS
        elif statement in enders and (isinstance(statement, ast.If | ast.While) or _may_compare(statement)):
            role = Role.ENDS_LOOP
        head = _head(statement)
        if any(isinstance(node, ast.Lambda) for part in head for node in ast.walk(part)):
            role = Role.OTHER  # The comparison may be the lambda's.
        for part in head:
            for line in range(part.lineno, (part.end_lineno or part.lineno) + 1):
                found[line].add(role)
    # A line may have several statements, and counts as a report only if all are.
    order = (Role.ENDS_LOOP, Role.STEERS_SEARCH, Role.OTHER, Role.REPORTS)
    return {line: min(roles, key=order.index) for line, roles in found.items()}


def _may_compare(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Compare | ast.Call) for node in ast.walk(statement))


def _only_spares_a_division(statement: ast.stmt) -> bool:
    """As `if speed > 0: dt = min(dt, c / speed)` does. Near zero the quotient loses, so both paths are the same."""
    match statement:
        case ast.If(
            ast.Compare(ast.Name(tested), [ast.Gt() | ast.NotEq()], [ast.Constant() | ast.Name()]),
            [ast.Assign([target], ast.Call(ast.Name("min") | ast.Attribute(attr="minimum"), [_, _] as limits))],
            [],
        ):
            others = [limit for limit in limits if ast.unparse(limit) != ast.unparse(target)]
            match others:
                case [ast.BinOp(dividend, ast.Div(), ast.Name(divisor))]:
                    return divisor == tested and tested not in _names(list(ast.walk(dividend)))
    return False


# A statement, its function or module, and the innermost loop around it there.
_Place = tuple[ast.stmt, ast.AST, ast.stmt | None]


def _places(source: str) -> list[_Place]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError):  # A notebook's cell may have magic in it.
        return []
    return list(_statements(tree, tree, None))


def _statements(node: ast.AST, scope: ast.AST, loop: ast.stmt | None) -> Iterator[_Place]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child, scope, loop
        if isinstance(child, _SCOPES):
            yield from _statements(child, child, None)
        elif not isinstance(child, ast.expr):
            yield from _statements(child, scope, child if isinstance(child, ast.For | ast.While) else loop)


def _head(statement: ast.stmt) -> list[ast.expr]:
    """Its own expressions, without those of the statements inside it."""
    parts = [part.context_expr if isinstance(part, ast.withitem) else part for part in ast.iter_child_nodes(statement)]
    return [part for part in parts if isinstance(part, ast.expr)]


def _ends_by_a_test(loop: ast.stmt) -> bool:
    inside = _statements(loop, loop, loop)
    return isinstance(loop, ast.While) or any(isinstance(s, ast.Break | ast.Return) and o is loop for s, _, o in inside)


def _loop_enders(places: list[_Place]) -> set[ast.stmt]:
    """The tests that end loops or skip them, and the statements that compute the flags which those tests read."""
    iterating = {scope for s, scope, _ in places if isinstance(s, ast.For | ast.While) and _ends_by_a_test(s)}
    tests = [(statement, scope) for statement, scope, _ in places if isinstance(statement, ast.If | ast.While)]
    enders: set[ast.stmt] = {
        test
        for test, scope in tests
        if isinstance(test, ast.While)
        or (scope in iterating and any(isinstance(s, ast.Break | ast.Return) for s in (*test.body, *test.orelse)))
    }
    while True:
        flags = {flag for ender in enders for part in _head(ender) for flag in _flags(part)}
        more = {s for s, scope, _ in places if s not in enders and not flags.isdisjoint(_defined(s, scope))}
        if not more:
            return enders
        enders |= more


def _flags(expression: ast.AST) -> Iterator[str]:
    """The names whose truth the expression may pass on."""
    if isinstance(expression, ast.Compare):
        other = expression.comparators[0]
        if isinstance(other, ast.Constant) and other.value == 0 and isinstance(expression.ops[0], ast.Eq | ast.NotEq):
            yield from _flags(expression.left)  # A count of those that are not done.
    elif not isinstance(expression, ast.BinOp) or isinstance(expression.op, ast.BitAnd | ast.BitOr):
        yield from _names([expression])
        for child in ast.iter_child_nodes(expression):
            yield from _flags(child)


def _defined(statement: ast.stmt, scope: ast.AST) -> list[str]:
    """The names that get their value from the statement. `if test: done = True` is one of these."""
    if isinstance(statement, ast.Return) and isinstance(scope, ast.FunctionDef):
        return [scope.name]
    if isinstance(statement, ast.If):
        constants = (s for s in statement.body if isinstance(getattr(s, "value", None), ast.Constant))
        return [name for inner in constants for name in _defined(inner, scope)]
    if isinstance(statement, _ASSIGNMENTS):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return _names([target.value if isinstance(target, ast.Subscript) else target for target in targets])
    return []


def _names(nodes: list[ast.AST]) -> list[str]:
    return [n.id if isinstance(n, ast.Name) else n.attr for n in nodes if isinstance(n, ast.Name | ast.Attribute)]


def _reporters(places: list[_Place], result: str | None) -> set[ast.stmt]:
    """The statements that only print, log or raise, and those whose results only such statements read."""
    readers = defaultdict[tuple[ast.AST, str], set[ast.stmt]](set)
    borrowed = set[tuple[ast.AST, str]]()  # The variables that may hold an array which has another name.
    for statement, scope, _ in places:
        is_a_count = isinstance(statement, ast.Assign) and _is_literal(statement.value)
        # All that a nested function reads counts as read by its definition.
        for part in [statement] if isinstance(statement, _SCOPES) else _head(statement):
            for node in ast.walk(part):
                if isinstance(node, ast.arg):
                    borrowed.add((statement, node.arg))
                elif isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Load) or _is_updated(node, statement)):
                    readers[scope, node.id].add(statement)
                elif isinstance(node, ast.Name) and not is_a_count:
                    borrowed.add((scope, node.id))
    declared = {name for s, _, _ in places if isinstance(s, ast.Global | ast.Nonlocal) for name in s.names}
    handlers = [handler.type for s, _, _ in places if isinstance(s, ast.Try) for handler in s.handlers if handler.type]
    caught = {name for kinds in handlers for name in _names(getattr(kinds, "elts", [kinds]))}
    # A running maximum reads itself, so all are reporters until they are shown not to be.
    reporters = {statement for statement, _, _ in places}

    def is_only_reported(target: ast.expr, scope: ast.AST) -> bool:
        if not isinstance(target, ast.Name) or target.id in declared:
            return False
        is_exported = isinstance(scope, ast.Module) and result in (None, target.id)
        return not is_exported and all(readers[scope, name] <= reporters for name in (target.id, *_ALL_VARIABLES))

    def reports(statement: ast.stmt, scope: ast.AST) -> bool:
        match statement:
            case ast.If(test, body, orelse):
                return reporters.issuperset([*body, *orelse]) and _only_reads(test)
            case ast.Assign([target], value):
                return is_only_reported(target, scope) and _only_reads(value)
            case ast.AugAssign(ast.Name(name) as target, _, value):
                is_own = isinstance(scope, ast.FunctionDef) and (scope, name) not in borrowed
                return is_own and is_only_reported(target, scope) and _only_reads(value)
            case ast.Raise(ast.Call(ast.expr() as kind) | (ast.expr() as kind)):
                return caught.isdisjoint(_names([kind]))
            case ast.Expr(ast.Call(function)) if any(map(_PURE.fullmatch, _names([function]))):
                return False  # Its result is dropped, so it writes to an argument.
            case ast.Expr(value):
                return _only_reads(value)
        return isinstance(statement, ast.Pass | ast.Raise | ast.Assert)

    while others := {s for s, scope, _ in places if s in reporters and not reports(s, scope)}:
        reporters -= others
    return reporters


def _is_literal(value: ast.expr) -> bool:
    return all(map(_is_literal, value.elts)) if isinstance(value, ast.Tuple) else isinstance(value, ast.Constant)


def _is_updated(name: ast.Name, statement: ast.stmt) -> bool:
    return isinstance(statement, ast.AugAssign) and name is statement.target


def _only_reads(expression: ast.expr) -> bool:
    nodes = list(ast.walk(expression))
    called = [_names([node.func]) or [""] for node in nodes if isinstance(node, ast.Call)]
    is_known = all(_PURE.fullmatch(name) or _OUTPUT.fullmatch(name) for (name,) in called)
    writes = any(isinstance(node, ast.keyword) and node.arg == "out" for node in nodes)
    return is_known and not writes and not any(isinstance(n, ast.NamedExpr | ast.Yield | ast.YieldFrom) for n in nodes)
