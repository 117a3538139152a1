"""Whether the result of a bisection is only a solver's start or step length.

The solver's solution does not depend on such a result, so its wrong derivative does no harm.

A variable is *rough* if it may be made from the result. Roughness is followed by name, statement by
statement: out through the calls that were running, and into the functions that get a rough value.
A solver's loop clears the variables that it iterates on. The result is only a start if the
objective is not rough, and no rough value has *escaped* to where it cannot be followed.
"""

import ast
import functools
import sys
from collections.abc import Collection, Iterable, Sequence
from types import FrameType
from typing import NamedTuple

from mpiad.capture.decisions.files import reached_from
from mpiad.capture.decisions.statements import result_of
from mpiad.capture.decisions.syntax import (
    SHOWS,
    head_of,
    lines_of,
    locals_of,
    names_of,
    places_in,
    source_of,
    statements_in,
)
from mpiad.capture.instrument import sources
from mpiad.errors import Site
from mpiad.trace import sites

_RESULT = "<result>"
_BOUNDS = {"min", "max", "minimum", "maximum", "clip"}
_FIXES = {"constant", "int", "floor", "ceil", "len"}
_KEEPS = {"append", "extend", "insert", "add", "update", "fill", "put"}
_LIBRARIES = {"np", "numpy", "math", "scipy"}
_DEEPEST = 8

_Scope = ast.FunctionDef | ast.Lambda | ast.Module


class Caller(NamedTuple):
    """A frame that was running."""

    file: str
    line: int
    function: str
    result: str | None  # The variable that is differentiated, if the file is the script.


class _Escapes(Exception):
    """A rough value goes where it cannot be followed."""


def callers() -> tuple[Caller, ...]:
    """Return the frames in the recording, other than mpiad's, from the innermost."""
    frame: FrameType | None = sys._getframe()
    found = list[Caller]()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("mpiad.gradient"):
            break
        path, name = frame.f_code.co_filename, frame.f_code.co_name
        is_a_comprehension = name.startswith("<") and name not in ("<lambda>", "<module>")
        if not (module.startswith("mpiad.") or is_a_comprehension):
            found.append(Caller(path, frame.f_lineno, name, result_of(path)))
        frame = frame.f_back
    return tuple(found)


def is_only_a_start(
    site: Site,
    loop: range,
    stacks: Collection[Sequence[Caller]],
    solvers: Iterable[Site],
    roots: Sequence[object],
) -> bool:
    """Return whether the bisection on the lines `loop` of the site's file only finds a start.

    `stacks` has the callers with which it ran, `solvers` the tests that end other loops, and
    `roots` the recorded function and its arguments.
    """
    recorded = {each.file for each in sites.SITES}
    running = {caller.file for stack in stacks for caller in stack} & recorded
    paths = {site.file, *running, *reached_from(roots)}
    flow = _Roughness([path for path in paths if not sources.has_twins(path)], set(solvers))
    try:
        return all(flow.ends(site.file, loop, stack) for stack in stacks)
    except (_Escapes, RecursionError):
        return False


class _Roughness:
    """An abstract run of the source, whose state is the set of rough names.

    An attribute's name has a dot in front, and is the same for all objects.
    """

    def __init__(self, paths: list[str], solvers: set[Site]) -> None:
        self._solvers = solvers
        self._scopes = {path: _scopes_in(source_of(path)) for path in paths}
        self._rough = set[str]()
        self._origins = set[ast.AST]()  # The bisection's loop, or the calls that lead to it.
        self._left = set[str]()  # What is rough after those calls.
        # The parameters that the last function has left clear, and has not rebound.
        self._cleared = set[str]()
        self._steps = set[ast.BinOp]()  # What solvers add to their iterates.
        self._running: list[tuple[str, _Scope]] = []
        self._is_solving = False
        self._results = set[tuple[str, str | None]]()  # With their files.

    def ends(self, file: str, loop: range, stack: Sequence[Caller]) -> bool:
        """Return whether the roughness ends before the outermost caller's result."""
        stack = [caller for caller in stack if caller.file in self._scopes]
        self._results = {(caller.file, caller.result) for caller in stack}
        inside = [
            n for n, caller in enumerate(stack) if caller.file == file and caller.line in loop
        ]
        rough = set[str]()
        callee = ""
        for caller in stack[inside[0] :] if inside else ():
            scope = self._scope_of(caller)
            self._origins = _calls_of(callee, scope, caller.line) if callee else _loops(scope, loop)
            if not self._origins:
                return False
            self._left = rough
            rough = self._after(caller.file, scope, set())
            callee = caller.function
            if not rough:
                return True
            if isinstance(scope, ast.Module):
                return caller.result not in (None, *rough)
        return bool(inside) and _RESULT not in rough

    def _scope_of(self, caller: Caller) -> _Scope:
        for scope in reversed(self._scopes[caller.file]):
            has_the_line = isinstance(scope, ast.Module) or caller.line in lines_of(scope)
            if has_the_line and _name_of(scope) == caller.function:
                return scope
        raise _Escapes

    def _after(self, file: str, scope: _Scope, rough: set[str]) -> set[str]:
        """Return what is rough outside a function once it has run."""
        if len(self._running) > _DEEPEST:
            raise _Escapes
        outer = self._rough, self._is_solving
        self._rough = rough
        self._running.append((file, scope))
        self._is_solving = False
        self._run([ast.Return(scope.body)] if isinstance(scope, ast.Lambda) else scope.body)
        self._running.pop()
        found = self._rough
        if any((file, f"{_name_of(scope)}.{name}") in self._results for name in found):
            raise _Escapes
        self._rough, self._is_solving = outer
        assignments = (s for s in ast.walk(scope) if isinstance(s, ast.Assign))
        rebound = {name for s in assignments for name in names_of([*s.targets])}
        self._cleared = _borrowed(scope) - found - rebound
        return found - locals_of(scope)

    def _run(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            match statement:
                case ast.For() | ast.While():
                    self._loop(statement)
                case ast.If(test, chosen, other) if (
                    not self._is_solving and self._may_skip_a_solver(test)
                ):
                    # It skips the loop, which `convergence` checks.
                    before = set(self._rough)
                    self._rough -= _read(test)
                    self._run(chosen)
                    self._rough |= before
                    self._either([], other)
                case ast.If(_, [ast.Assign(_, value)], other) if (
                    self._is_solving and self._is_a_safeguard(statement, value)
                ):
                    self._either([], other)
                case ast.If(test, chosen, other):
                    self._is_rough(test)
                    self._either(chosen, other)
                case ast.Assign(targets, value):
                    self._assign(targets, value)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign([target], value)
                case ast.AugAssign(target, _, value):
                    self._give(target, self._is_rough(value), is_replaced=False)
                case ast.Return(ast.expr() as value) | ast.Expr(ast.Yield(ast.expr() as value)):
                    self._rough |= {_RESULT} if self._is_rough(value) else set()
                case ast.FunctionDef() | ast.ClassDef():
                    pass
                case _:
                    if self._are_rough(head_of(statement)):
                        self._keep(statement)
                    arms = getattr(statement, "handlers", getattr(statement, "cases", []))
                    self._run(getattr(statement, "body", []))
                    self._either([], *(arm.body for arm in arms), getattr(statement, "orelse", []))
                    self._run(getattr(statement, "finalbody", []))

    def _may_skip_a_solver(self, test: ast.expr) -> bool:
        """Return whether a test has the same tolerance as a solver's test in this function."""
        tests = (node for node in ast.walk(self._running[-1][1]) if isinstance(node, ast.Compare))
        bound = ast.unparse(test.comparators[0]) if isinstance(test, ast.Compare) else ""
        alike = (other for other in tests if ast.unparse(other.comparators[0]) == bound)
        return any(map(self._tests_a_solver, (test, *alike)))

    def _is_a_safeguard(self, statement: ast.If, value: ast.expr) -> bool:
        """Return whether the statement is like `if not low < x < high: x = (low + high) / 2`."""
        return _read(value) <= self._rough and not self._rough.isdisjoint(_read(statement.test))

    def _either(self, *bodies: Sequence[ast.stmt]) -> None:
        """Run one of the bodies, not knowing which."""
        before = self._rough
        after = set[str]()
        for body in bodies:
            self._rough = set(before)
            self._run(body)
            after |= self._rough
        self._rough = after

    def _loop(self, loop: ast.For | ast.While) -> None:
        own = [s for s, _, owner in statements_in(loop, loop, loop) if owner is loop]
        heads = [part for s in (loop, *own) if not isinstance(s, ast.For) for part in head_of(s)]
        heads = [
            part
            for part in heads
            if not any(isinstance(s, ast.While) and s.test is part for s in own)
        ]
        tests = list(filter(self._tests_a_solver, heads))
        was_solving = self._is_solving
        if loop in self._origins:
            for target in _stored(loop):
                self._give(target, True)
        elif tests:
            iterates = _iterates(loop, tests)
            self._rough -= iterates
            self._steps |= _steps(loop, iterates)
            self._is_solving = True
        before = None
        while before != self._rough:
            before = set(self._rough)
            if isinstance(loop, ast.For):
                self._draw(loop.target, loop.iter)
            else:
                self._is_rough(loop.test)
            self._run(loop.body)
            self._rough |= before
        self._is_solving = was_solving
        self._either([], loop.orelse)

    def _tests_a_solver(self, test: ast.expr) -> bool:
        """Return whether the test ends a solver's loop, itself or by a function with no loop."""
        calls = (node for node in ast.walk(test) if isinstance(node, ast.Call))
        helpers = [
            (f, s)
            for call in calls
            for f, s in self._callees(call)
            if not any(map(_is_a_loop, ast.walk(s)))
        ]
        places: list[tuple[str, ast.expr | ast.stmt]] = [(self._running[-1][0], test), *helpers]
        return any(
            site.file == file and site.line in lines_of(node)
            for site in self._solvers
            for file, node in places
        )

    def _assign(self, targets: list[ast.expr], value: ast.expr) -> None:
        match targets, value:
            case [ast.Tuple(parts)], ast.Tuple(values) if len(parts) == len(values):
                flags = list(map(self._is_rough, values))
            case _:
                parts, flags = targets, [self._is_rough(value)] * len(targets)
        for part, is_rough in zip(parts, flags):
            self._give(part, is_rough)

    def _draw(self, target: ast.expr, items: ast.expr) -> None:
        """Bind the target of a `for` to one of the items."""
        match target, items:
            case ast.Tuple(parts), ast.Call(ast.Name("zip"), args) if len(parts) == len(args):
                for pair in zip(parts, args):
                    self._draw(*pair)
            case ast.Tuple([_, part]), ast.Call(ast.Name("enumerate"), [inner]):
                self._draw(part, inner)
            case _:
                self._give(target, self._is_rough(items))

    def _give(self, target: ast.expr, is_rough: bool, is_replaced: bool = True) -> None:
        scope = self._running[-1][1]
        match target:
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._give(part, is_rough, is_replaced)
            case ast.Subscript(part) | ast.Starred(part):
                if is_rough and isinstance(part, ast.Name) and part.id in _borrowed(scope):
                    raise _Escapes
                self._give(part, is_rough, is_replaced=False)
            case ast.Name(name) if is_rough and name in _captured(scope):
                raise _Escapes
            case _ if is_rough:
                self._rough |= _read(target, is_whole=False)
            case ast.Name(name) if is_replaced:
                self._rough.discard(name)
            case ast.Attribute(ast.Name("self"), name) if is_replaced:
                self._rough.discard(f".{name}")

    def _keep(self, statement: ast.stmt) -> None:
        """Follow a statement that reads a rough value and binds nothing.

        A call may store the value in its object, or in a buffer as `Allreduce` does.
        """
        match statement:
            case ast.Expr(ast.Call(function, args) as call) if not self._callees(call):
                name = "".join(names_of([function]))
                if name in _KEEPS and isinstance(function, ast.Attribute):
                    self._give(ast.Subscript(function.value, function.value), True)
                elif name in ("Allreduce", "Allgather", "Bcast", "copyto"):
                    self._rough |= _read(*args) - {"MPI"}
                elif not SHOWS.fullmatch(name) or name.startswith(("write", "save", "dump")):
                    raise _Escapes
            case ast.Expr(ast.YieldFrom()):
                raise _Escapes

    def _is_rough(self, node: ast.AST) -> bool:
        match node:
            case ast.Call():
                return self._call(node)
            case ast.Name() | ast.Attribute() if not self._rough.isdisjoint(
                _read(node, is_whole=False)
            ):
                return True
            case ast.Name() | ast.Attribute() if self._callees(call := ast.Call(node, [], [])):
                return self._call(call)  # A property, or a function that other code may call.
            case ast.BinOp(a, ast.Div(), b) if node in self._steps:  # Such as a frozen slope.
                self._is_rough(b)
                return self._is_rough(a)
            case ast.BinOp(a, _, b) if node in self._steps:
                return not all(map(self._is_searched, list(filter(self._is_rough, (a, b)))))
            case ast.NamedExpr(target, value):
                self._assign([target], value)
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                for loop in loops:
                    self._draw(loop.target, loop.iter)
                return self._is_rough(item)
        return self._are_rough(ast.iter_child_nodes(node)) and not isinstance(node, ast.Compare)

    def _is_searched(self, factor: ast.expr) -> bool:
        """Return whether the factor is the bisection's very result, as a step length is."""
        assignments = (
            s
            for s in ast.walk(self._running[-1][1])
            if isinstance(s, ast.Assign) and s.value in self._origins
        )
        loops = (node for node in self._origins if isinstance(node, ast.stmt))
        found = [target for s in (*assignments, *loops) for target in _stored(s)]
        return factor in self._origins or (
            isinstance(factor, ast.Name) and factor.id in _read(*found)
        )

    def _are_rough(self, nodes: Iterable[ast.AST]) -> bool:
        """Return whether any of the nodes is rough. All of them are followed."""
        return bool(sum(map(self._is_rough, nodes)))

    def _call(self, call: ast.Call) -> bool:
        """Follow a call into its callees, and return whether its result is rough."""
        callees = self._callees(call)
        keys = [*range(len(call.args)), *(keyword.arg for keyword in call.keywords)]
        is_rough = self._are_rough(ast.iter_child_nodes(call.func) if callees else [call.func])
        given = [
            key for key, part in zip(keys, (*call.args, *call.keywords)) if self._is_rough(part)
        ]
        if call in self._origins:
            self._rough |= self._left - {_RESULT}
            return _RESULT in self._left or bool(given)
        name = "".join(names_of([call.func]))
        if name in _FIXES or (self._is_solving and name in _BOUNDS):
            return False
        if given and (name.lower().endswith(("send", "sendrecv")) or "out" in keys):
            raise _Escapes
        local_names = locals_of(self._running[-1][1])
        shared = self._rough - local_names - {_RESULT}
        is_unpacked = None in keys or any(isinstance(part, ast.Starred) for part in call.args)
        if not callees and isinstance(call.func, ast.Name) and call.func.id in local_names:
            scopes = (scope for scopes in self._scopes.values() for scope in scopes)
            nameless = (scope for scope in scopes if _name_of(scope) in ("<lambda>", "__call__"))
            is_rough |= bool(shared) and any(shared & _read(scope) for scope in nameless)
        if not callees or not (given or shared):
            return is_rough or bool(given)
        after = set[str]()
        for file, callee in callees:
            a = callee.args
            parameters = (*a.posonlyargs, *a.args, *a.kwonlyargs)
            names = [p.arg for p in parameters if p.arg not in ("self", "cls")]
            if given and (is_unpacked or a.vararg or a.kwarg):
                rough = {node.arg for node in ast.walk(a) if isinstance(node, ast.arg)}
            else:
                rough = {name for n, name in enumerate(names) if n in given or name in given}
            after |= self._after(file, callee, (shared - locals_of(callee)) | rough)
            solved = [
                x.id
                for name, x in zip(names, call.args)
                if name in self._cleared and isinstance(x, ast.Name)
            ]
            cleared = set(
                solved if len(callees) == 1 and not is_unpacked and _works_in_place(callee) else ()
            )
        self._rough = (self._rough - shared - cleared) | (after - {_RESULT})
        return is_rough or _RESULT in after

    def _callees(self, call: ast.Call) -> list[tuple[str, ast.FunctionDef]]:
        names = names_of([call.func]) if _LIBRARIES.isdisjoint(_read(call.func)) else []
        scopes = ((file, scope) for file, scopes in self._scopes.items() for scope in scopes)
        return [
            (file, scope)
            for file, scope in scopes
            if isinstance(scope, ast.FunctionDef) and scope.name in names
        ]


@functools.lru_cache(maxsize=256)
def _scopes_in(source: str) -> list[_Scope]:
    """Return the module and the functions of a file, outer ones first."""
    return [
        node
        for _, module, _ in places_in(source)[:1]
        for node in ast.walk(module)
        if isinstance(node, _Scope)
    ]


def _calls_of(function: str, scope: _Scope, line: int) -> set[ast.AST]:
    """Return the calls of the function on this line, or all calls there if it has another name."""
    calls = [n for n in ast.walk(scope) if isinstance(n, ast.Call) and line in lines_of(n)]
    return {call for call in calls if names_of([call.func]) == [function]} or set(calls)


def _loops(scope: _Scope, lines: range) -> set[ast.AST]:
    loops = (node for node in ast.walk(scope) if isinstance(node, ast.For | ast.While))
    return {loop for loop in loops if lines_of(loop) == lines}


def _iterates(loop: ast.stmt, tests: list[ast.expr]) -> set[str]:
    """Return the variables that the loop changes, and that its tests are computed from."""
    made = [
        (_read(*_stored(s), is_whole=False), _read(s))
        for s in ast.walk(loop)
        if isinstance(s, ast.Assign | ast.AugAssign)
    ]
    names = _read(*tests)
    while more := {name for stored, read in made if stored & names for name in read} - names:
        names |= more
    return {name for stored, _ in made for name in stored & names}


def _steps(loop: ast.stmt, iterates: set[str]) -> set[ast.BinOp]:
    """Return the products and quotients that the loop adds to an iterate, as in `u += length * d`.

    They may pass through another variable on the way.
    """
    assignments = [s for s in ast.walk(loop) if isinstance(s, ast.Assign)]
    values = {ast.unparse(s.targets[0]): s.value for s in assignments}
    updates = (
        s
        for s in ast.walk(loop)
        if isinstance(s, ast.AugAssign) and isinstance(s.op, ast.Add | ast.Sub)
    )
    added: list[tuple[ast.expr, ast.expr]] = [(s.target, s.value) for s in updates]
    for name, value in values.items():
        match values.get(ast.unparse(value), value):
            case ast.BinOp(old, ast.Add() | ast.Sub(), step) if ast.unparse(old) == name:
                added.append((old, step))
    steps = (
        values.get(ast.unparse(step), step)
        for old, step in added
        if _read(old, is_whole=False) <= iterates
    )
    return {
        step
        for step in steps
        if isinstance(step, ast.BinOp) and isinstance(step.op, ast.Mult | ast.Div)
    }


def _stored(statement: ast.stmt) -> list[ast.expr]:
    nodes = (
        node
        for node in ast.walk(statement)
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
    )
    return [node for node in nodes if isinstance(node.ctx, ast.Store)]


def _read(*nodes: ast.AST, is_whole: bool = True) -> set[str]:
    """Return the names in the nodes.

    If not `is_whole`, that is only the last name of each, which is `.u` in `self.u[i]`.
    """
    if is_whole:
        parts = (n for node in nodes for n in ast.walk(node) if not isinstance(n, ast.Subscript))
        return _read(*parts, is_whole=False)
    names = set[str]()
    for node in nodes:
        while isinstance(node, ast.Subscript):
            node = node.value
        names.update("." * isinstance(node, ast.Attribute) + name for name in names_of([node]))
    return names


def _works_in_place(function: ast.FunctionDef) -> bool:
    """Return whether a function can hand back a result only by writing to an argument."""
    has_result = any(isinstance(s, ast.Return) and s.value for s in ast.walk(function))
    return not has_result and _read(*_stored(function), is_whole=False) <= locals_of(function)


def _name_of(scope: _Scope) -> str:
    return getattr(scope, "name", f"<{type(scope).__name__.lower()}>")


def _is_a_loop(node: ast.AST) -> bool:
    return isinstance(node, ast.For | ast.While)


def _borrowed(scope: _Scope) -> set[str]:
    """Return the parameters, whose containers the caller knows by other names."""
    if isinstance(scope, ast.Module):
        return set()
    return {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}


@functools.lru_cache(maxsize=256)
def _captured(scope: _Scope) -> set[str]:
    """Return the variables that a function inside the scope may read or set."""
    inner = [
        node
        for node in ast.walk(scope)
        if node is not scope and isinstance(node, ast.FunctionDef | ast.Lambda)
    ]
    declared = {
        name for node in ast.walk(scope) if isinstance(node, ast.Nonlocal) for name in node.names
    }
    if not isinstance(scope, ast.stmt):
        return declared
    return declared | {name for node in inner for name in _read(node) - locals_of(node)}
