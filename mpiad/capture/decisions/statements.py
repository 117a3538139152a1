"""What a comparison is for, from the statement that it stands in."""

import ast
import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto

from mpiad.capture.decisions.brackets import brackets_in
from mpiad.capture.decisions.syntax import (
    SCOPES,
    Place,
    ends_by_a_test,
    head_of,
    leaves,
    lines_of,
    names_of,
    places_in,
    source_of,
    with_their_flags,
)
from mpiad.errors import Site


class Role(Enum):
    """What the comparisons on one line are for."""

    # It only decides what is printed, or whether to give up. No result depends on it.
    REPORTS = auto()
    ENDS_LOOP = auto()
    # It is made once for each pass of a loop that ends by a test, as in a bisection.
    STEERS_SEARCH = auto()
    OTHER = auto()


_OUTPUT = re.compile(
    r"p?print|debug|info|warn|warning|error|critical|write|flush|[aA]bort|exit|assert_\w+"
)
_PURE = re.compile(
    r"abs|all|allclose|any|array_equal|bool|count_nonzero|flatnonzero|float|format|int|isclose"
    r"|join|len|max|mean|min|nonzero|norm|repr|round|sign|sqrt|str|sum|unique|where|allreduce"
    r"|reduce|\w*Error|\w*Exception|argmax|argmin|astype|dot|exp|isfinite|isinf|isnan|item|log"
    r"|log2|log10|maximum|minimum|std|var|Wtime|perf_counter"
)
_ALL_VARIABLES = ("locals", "globals", "vars", "eval")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)

# The path of the script that this thread runs, and the variable that is differentiated.
_script: ContextVar[tuple[str, str] | None] = ContextVar("script", default=None)


@contextlib.contextmanager
def script_with_result(path: str, name: str) -> Iterator[None]:
    """Declare that this thread runs a script, whose only result is the variable `name`.

    For a variable of a function, the name has the form `main.cost`.

    In a module, any top-level variable may be read from outside.
    """
    token = _script.set((path, name))
    try:
        yield
    finally:
        _script.reset(token)


def role_of(site: Site) -> Role:
    return _roles(source_of(site.file), result_of(site.file)).get(site.line, Role.OTHER)


def result_of(file: str) -> str | None:
    """Return the differentiated variable, if the file is the script that this thread runs."""
    path, name = _script.get() or ("", None)
    return name if path == file else None


def leaves_when_large(site: Site) -> bool:
    """Return whether the line reads as a limit, like `if speed > 1e6: break`, not a tolerance."""
    return site.line in _limits(source_of(site.file))


@functools.lru_cache(maxsize=64)
def _limits(source: str) -> set[int]:
    lines = set[int]()
    for statement, _, _ in places_in(source):
        match statement:
            case ast.If(test, body) if any(map(leaves, body)):
                if set(_holds_when_large(test)) == {True}:
                    lines.update(lines_of(test))
            case ast.While(test) if set(_holds_when_large(test)) == {False}:
                lines.update(lines_of(test))
    return lines


def _holds_when_large(test: ast.AST) -> Iterator[bool]:
    """Yield, for each ordering in a test, whether a large left operand makes the test true."""
    if isinstance(test, ast.Compare):
        yield from (
            isinstance(op, ast.Gt | ast.GtE) for op in test.ops if isinstance(op, _ORDERINGS)
        )
    is_negated = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not | ast.Invert)
    for child in ast.iter_child_nodes(test):
        yield from (holds != is_negated for holds in _holds_when_large(child))


@functools.lru_cache(maxsize=64)
def _roles(source: str, result: str | None) -> dict[int, Role]:
    places = places_in(source)
    enders = _loop_enders(places)
    reporters = reporters_among(places, result)
    found = defaultdict[int, set[Role]](set)
    for statement, _, loop in places:
        is_in_a_search = (loop and ends_by_a_test(loop)) or statement.lineno in brackets_in(source)
        role = Role.STEERS_SEARCH if is_in_a_search else Role.OTHER
        if statement in reporters or _only_spares_a_division(statement):
            role = Role.REPORTS
        elif statement in enders and (
            isinstance(statement, ast.If | ast.While) or _may_compare(statement)
        ):
            role = Role.ENDS_LOOP
        head = head_of(statement)
        if any(isinstance(node, ast.Lambda) for part in head for node in ast.walk(part)):
            role = Role.OTHER  # The comparison may be the lambda's.
        for part in head:
            for line in lines_of(part):
                found[line].add(role)
    # A line may have several statements, and counts as a report only if all are.
    order = (Role.ENDS_LOOP, Role.STEERS_SEARCH, Role.OTHER, Role.REPORTS)
    return {line: min(roles, key=order.index) for line, roles in found.items()}


def _may_compare(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Compare | ast.Call) for node in ast.walk(statement))


def _only_spares_a_division(statement: ast.stmt) -> bool:
    """Return whether the statement has the form `if speed > 0: dt = min(dt, c / speed)`.

    Near zero the quotient loses, so both paths are the same.
    """
    match statement:
        case ast.If(
            ast.Compare(ast.Name(tested), [ast.Gt() | ast.NotEq()], [ast.Constant() | ast.Name()]),
            [
                ast.Assign(
                    [target],
                    ast.Call(ast.Name("min") | ast.Attribute(attr="minimum"), [_, _] as limits),
                )
            ],
            [],
        ):
            others = [limit for limit in limits if ast.unparse(limit) != ast.unparse(target)]
            match others:
                case [ast.BinOp(dividend, ast.Div(), ast.Name(divisor))]:
                    return divisor == tested and tested not in names_of(list(ast.walk(dividend)))
    return False


def _loop_enders(places: list[Place]) -> set[ast.stmt]:
    """Return the tests that end or skip loops, and the statements that compute their flags."""
    iterating = {
        scope for s, scope, _ in places if isinstance(s, ast.For | ast.While) and ends_by_a_test(s)
    }
    enders = set[ast.stmt]()
    for statement, scope, _ in places:
        if isinstance(statement, ast.While):
            enders.add(statement)
        elif isinstance(statement, ast.If) and scope in iterating:
            arms = *statement.body, *statement.orelse
            if any(map(leaves, arms)):
                enders.add(statement)
    return with_their_flags(enders, places)


def reporters_among(places: list[Place], result: str | None) -> set[ast.stmt]:
    """Return the statements that only print, log or raise, or that only feed such statements.

    `result` is the variable that is differentiated, if the file is a script.
    """
    readers = defaultdict[tuple[ast.AST, str], set[ast.stmt]](set)
    # The variables that may hold an array which has another name.
    borrowed = set[tuple[ast.AST, str]]()
    for statement, scope, _ in places:
        is_a_count = isinstance(statement, ast.Assign) and _is_literal(statement.value)
        # All that a nested function reads counts as read by its definition.
        for part in [statement] if isinstance(statement, SCOPES) else head_of(statement):
            for node in ast.walk(part):
                if isinstance(node, ast.arg):
                    borrowed.add((statement, node.arg))
                elif isinstance(node, ast.Name) and (
                    isinstance(node.ctx, ast.Load) or _is_updated(node, statement)
                ):
                    readers[scope, node.id].add(statement)
                elif isinstance(node, ast.Name) and not is_a_count:
                    borrowed.add((scope, node.id))
    declared = {
        name for s, _, _ in places if isinstance(s, ast.Global | ast.Nonlocal) for name in s.names
    }
    handlers = [
        handler.type
        for s, _, _ in places
        if isinstance(s, ast.Try)
        for handler in s.handlers
        if handler.type
    ]
    caught = {name for kinds in handlers for name in names_of(getattr(kinds, "elts", [kinds]))}
    # A running maximum reads itself, so all are reporters until they are shown not to be.
    reporters = {statement for statement, _, _ in places}

    def is_only_reported(target: ast.expr, scope: ast.AST) -> bool:
        if not isinstance(target, ast.Name) or target.id in declared:
            return False
        is_exported = isinstance(scope, ast.Module) and result in (None, target.id)
        is_exported |= isinstance(scope, ast.FunctionDef) and result == f"{scope.name}.{target.id}"
        return not is_exported and all(
            readers[scope, name] <= reporters for name in (target.id, *_ALL_VARIABLES)
        )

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
                return caught.isdisjoint(names_of([kind]))
            case ast.Expr(ast.Call(function)) if any(map(_PURE.fullmatch, names_of([function]))):
                return False  # Its result is dropped, so it writes to an argument.
            case ast.Expr(value):
                return _only_reads(value)
        return isinstance(statement, ast.Pass | ast.Raise | ast.Assert)

    while others := {s for s, scope, _ in places if s in reporters and not reports(s, scope)}:
        reporters -= others
    return reporters


def _is_literal(value: ast.expr) -> bool:
    if isinstance(value, ast.Tuple):
        return all(map(_is_literal, value.elts))
    return isinstance(value, ast.Constant)


def _is_updated(name: ast.Name, statement: ast.stmt) -> bool:
    return isinstance(statement, ast.AugAssign) and name is statement.target


def _only_reads(expression: ast.expr) -> bool:
    """Return whether the expression is known to have no effect other than output."""
    nodes = list(ast.walk(expression))
    called = [names_of([node.func]) or [""] for node in nodes if isinstance(node, ast.Call)]
    is_known = all(_PURE.fullmatch(name) or _OUTPUT.fullmatch(name) for (name,) in called)
    writes = any(isinstance(node, ast.keyword) and node.arg == "out" for node in nodes)
    binds = any(isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom) for node in nodes)
    return is_known and not writes and not binds
