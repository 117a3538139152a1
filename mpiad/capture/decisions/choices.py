"""Whether a result of `argmax` or `argsort` may pick among values, or is only a label or a note.

The result is followed by name through the files that the function can reach: into calls, out of
returns, and through containers and messages. The order of statements is ignored: each variable
collects all that it may ever hold, until nothing changes. Whatever is not known to be harmless
counts as picking, which ends the search.
"""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Flag, auto
from typing import NamedTuple

from mpiad.capture.decisions.files import reached_from
from mpiad.capture.decisions.starts import callers
from mpiad.capture.decisions.statements import reporters_among, result_of
from mpiad.capture.decisions.syntax import (
    SHOWS,
    lines_of,
    locals_of,
    names_of,
    places_in,
    source_of,
)
from mpiad.capture.instrument import sources
from mpiad.errors import Site

# What a call does with such an argument: pass it on, keep it in its object, or count a mask's
# entries.
_PASSES = re.compile(
    r"int\d*|float\d*|bool|abs|round|min|max|any|all|item|tolist|astype|copy|ravel|flatten"
    r"|reshape|squeeze|divmod|list|tuple|dict|set|zip|enumerate|reversed|items|values|keys|pop"
    r"|SimpleNamespace|Counter|DataFrame|constant|(as)?array|concatenate|[hv]?stack"
    r"|unravel_index|unique|diff|median|std|allreduce|reduce|bcast|allgather|gather"
)
_KEEPS = re.compile(r"append|appendleft|extend|add|update|setdefault")
_COUNTS = re.compile(r"sum|mean|average|count_nonzero|array_equal")
_FILLS = re.compile(r"Allreduce|Reduce|Allgatherv?|Gatherv?")
_SENDS = re.compile(r"i?[bs]?send|sendrecv")
_RECEIVES = re.compile(r"recv|sendrecv|wait\w*|test\w*")
_APPLIES = re.compile(r"map|partial|vectorize|apply_along_axis|min|max|sorted")
_LAYOUT = {"shape", "size", "ndim", "dtype"}
_MESSAGE = None, "<message>"


class _Holds(Flag):
    """What a variable or an expression may hold of the choice."""

    NOTHING = 0
    PLACE = auto()  # The chosen position, or a number made from it.
    MASK = auto()  # A comparison of one, which picks as a factor too.
    # A value that one has picked. It may be shown and stored, but any result may be the objective.
    PICKED = auto()
    MAKER = auto()  # A function that returns either.
    FILLED = auto()  # It was stored into, so its other names hold the same.


_CHOICE = _Holds.PLACE | _Holds.MASK | _Holds.PICKED
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# With its outermost function, if it is local. Or a part of a result.
_Variable = tuple[ast.AST | None, str | int]


class _File(NamedTuple):
    statements: list[ast.stmt]  # At the top level.
    reporters: set[ast.stmt]
    definitions: list[ast.FunctionDef | ast.ClassDef]
    modules: dict[str, str]  # Those that it imports, by the names that it gives them.


class _Picks(Exception):
    """The choice may pick among values."""


class Choices:
    """Which calls of one recording make an index, as far as that has been asked."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Site, str], bool] = {}
        self._paths = set[str]()

    def makes_an_index(self, site: Site, function: str, roots: Sequence[object]) -> bool:
        """Return whether the result of the call of `function` on that line may pick among values.

        `roots` has the recorded function and its arguments.
        """
        if sources.has_twins(site.file):
            return False
        if (site, function) not in self._answers:
            self._paths = self._paths or reached_from(roots)
            running = (caller.file for caller in callers() if not sources.is_library(caller.file))
            paths = sorted({site.file, *self._paths, *running})
            texts = tuple((path, source_of(path), result_of(path)) for path in paths)
            self._answers[site, function] = _may_pick(site.file, site.line, function, texts)
        return self._answers[site, function]


@functools.lru_cache(maxsize=64)
def _may_pick(
    path: str, line: int, function: str, texts: tuple[tuple[str, str, str | None], ...]
) -> bool:
    files = {name: _file(text, result) for name, text, result in texts}
    calls = (
        node for s in files[path].statements for node in ast.walk(s) if isinstance(node, ast.Call)
    )
    starts = {
        call for call in calls if line in lines_of(call) and names_of([call.func]) == [function]
    }
    # A module's own statements have run before the recording, unless they are what is recorded.
    is_top = any(line in lines_of(s) and not _defines(s) for s in files[path].statements)
    scripts = {name for name, _, result in texts if result or (is_top and name == path)}
    try:
        _Spread(files, starts).spread(scripts, {result for _, _, result in texts if result})
    except (_Picks, RecursionError):
        return True
    return not starts  # The function has another name there.


@functools.lru_cache(maxsize=256)
def _file(source: str, result: str | None) -> _File:
    places = places_in(source)
    statements = [statement for statement, _, _ in places]
    module = places[0][1] if places else None
    imported = (alias for s in statements if isinstance(s, ast.Import) for alias in s.names)
    return _File(
        module.body if isinstance(module, ast.Module) else [],
        reporters_among(places, result),
        [s for s in statements if isinstance(s, ast.FunctionDef | ast.ClassDef)],
        {alias.asname or alias.name: alias.name for alias in imported},
    )


class _Spread:
    """The spread of a choice from the calls in `starts`. Any method may raise `_Picks`."""

    def __init__(self, files: dict[str, _File], starts: set[ast.Call]) -> None:
        self._files = files
        self._starts = starts
        self._held = dict[_Variable, _Holds]()
        self._scope: ast.AST | None = None
        self._outermost = dict[ast.AST, ast.AST]()
        self._defined = defaultdict[str, list[ast.FunctionDef | ast.ClassDef]](list)
        for file in files.values():
            for definition in file.definitions:
                self._defined[definition.name].append(definition)
        own = {part for path in files for part in re.split(r"[/.]", path)[-3:]}
        imports = (pair for file in files.values() for pair in file.modules.items())
        self._libraries = {name for name, module in imports if module.rpartition(".")[2] not in own}
        self._reporters = set[ast.stmt]().union(*(file.reporters for file in files.values()))

    def spread(self, scripts: set[str], results: set[str]) -> None:
        """Visit all functions, and the top level of the `scripts`, until nothing changes."""
        tops = [
            s
            for path, file in self._files.items()
            for s in file.statements
            if path in scripts or _defines(s)
        ]
        while True:
            before = dict(self._held), len(self._outermost)
            for statement in tops:
                self._visit(statement, None)
            if before == (self._held, len(self._outermost)):
                break
        # A result of the form `main.cost` is a function's variable.
        local = {result.partition(".")[2] for result in results}
        variables = [(scope, name) for scope, name in self._held if scope and name in local]
        if _Holds.PICKED in self._at(*variables, *((None, name) for name in results)):
            raise _Picks

    def _visit(self, statement: ast.stmt, function: _Function | None) -> None:
        match statement:
            case _ if statement in self._reporters:
                return
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._enter(statement)
                return
            case ast.Assign(targets, value):
                for target in targets:
                    self._bind(target, value)
            case ast.AugAssign(ast.Subscript(counts, index), ast.Add(), ast.Constant(1)):
                self._fill(counts, _picked(self._of(index)))
            case ast.AugAssign(target, operator, value):
                if _Holds.PICKED in self._of(value):  # It may be added in place.
                    raise _Picks
                self._give(target, self._of(ast.BinOp(target, operator, value)))
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
                self._bind(target, value)
            case ast.Return(ast.expr() as value) | ast.Expr(
                ast.Yield(ast.expr() as value) | ast.YieldFrom(value)
            ):
                self._return(function, value)
            case ast.If(test, body, orelse) if all(map(self._only_counts, (*body, *orelse))):
                self._of(test)
            case ast.If(test) | ast.While(test) | ast.Match(test):
                self._forbid(test)
            case _:
                self._of_parts(statement)
        for child in ast.iter_child_nodes(statement):
            is_an_arm = isinstance(child, ast.ExceptHandler | ast.match_case)
            for inner in ast.iter_child_nodes(child) if is_an_arm else [child]:
                if isinstance(inner, ast.stmt):
                    self._visit(inner, function)

    def _enter(self, function: _Function) -> _Holds:
        """Visit a function's body, and return what the function itself then holds."""
        outer = self._scope
        self._scope = self._outermost[function] = outer or function
        if isinstance(function, ast.Lambda):
            self._return(function, function.body)
        else:
            for statement in function.body:
                self._visit(statement, function)
        self._scope = outer
        result = self._at((function, "<result>"))
        maker = _Holds.MAKER if result else _Holds.NOTHING
        if not isinstance(function, ast.Lambda):
            is_property = any("property" in name for name in names_of([*function.decorator_list]))
            self._add(self._variable(function.name), result if is_property else maker)
        return maker

    def _return(self, function: _Function | None, value: ast.expr) -> None:
        if _Holds.PICKED in (holds := self._of(value)):
            raise _Picks
        self._add((function, "<result>"), holds)
        if isinstance(value, ast.Tuple) and not _has_a_star(value.elts):
            for position, part in enumerate(value.elts):
                self._add((function, position), self._of(part))
        else:
            self._add((function, "<any part>"), self._of(value))

    def _only_counts(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.AugAssign(_, ast.Add(), ast.Constant(1)):
                return True
            case ast.If(_, body, orelse):
                return all(map(self._only_counts, (*body, *orelse)))
        return statement in self._reporters

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        targets = target.elts if isinstance(target, ast.Tuple) else []
        targets = [] if _has_a_star(targets) else targets
        if targets and isinstance(value, ast.Tuple) and len(targets) == len(value.elts):
            for pair in zip(targets, value.elts):
                self._bind(*pair)
            return
        holds = self._of(value)
        callees = self._callees(value) if isinstance(value, ast.Call) else []
        if targets and callees and all(isinstance(callee, ast.FunctionDef) for callee in callees):
            for position, part in enumerate(targets):
                returned = ((f, key) for f in callees for key in (position, "<any part>"))
                self._give(part, self._at(*returned))
        else:
            self._give(target, holds)
        if isinstance(target, ast.Name):
            self._fill_from(self._variable(target.id), value)

    def _give(self, target: ast.expr, holds: _Holds) -> None:
        match target:
            case ast.Name(name):
                self._add(self._variable(name), holds)
            case ast.Attribute(_, name):
                self._add((None, name), holds)
            case ast.Subscript(container, index):
                self._forbid(index)
                if _Holds.PICKED in holds and not isinstance(getattr(index, "value", None), str):
                    raise _Picks  # An array may have views by any name.
                self._fill(container, holds)
            case (
                ast.Starred(part)
                | ast.NamedExpr(part)
                | ast.Call(ast.Attribute(part, "setdefault"))
            ):
                self._give(part, holds)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._give(part, holds)

    def _fill(self, container: ast.expr, holds: _Holds) -> None:
        self._give(container, holds | _Holds.FILLED if holds else holds)

    def _fill_from(self, alias: _Variable, original: ast.expr) -> None:
        """Give the `original` what has been stored into its other name."""
        is_filled = _Holds.FILLED in self._held.get(alias, _Holds.NOTHING)
        if is_filled and not isinstance(original, ast.Tuple | ast.List):
            self._fill(original, self._at(alias))

    def _of(self, node: ast.AST) -> _Holds:
        """Return what an expression may hold."""
        match node:
            case ast.Constant():
                return _Holds.NOTHING
            case ast.Name(name):
                return self._at(self._variable(name))
            case ast.Attribute(owner, name):
                holds = self._of(owner) | self._at((None, name))
                return _Holds.NOTHING if name in _LAYOUT else holds
            case ast.Subscript(container, index):
                return self._of(container) | _picked(self._of(index))
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self._enter(node)
            case ast.NamedExpr(target, value):
                self._bind(target, value)
            case ast.comprehension(target, value, tests):
                self._bind(target, value)
                return _Holds.MASK if self._of_all(tests) & _CHOICE else _Holds.NOTHING
            case ast.IfExp(test, ast.Constant(), ast.Constant()):
                return _Holds.MASK if self._of(test) & _CHOICE else _Holds.NOTHING
            case ast.IfExp(test, _, _):
                self._forbid(test)
            case ast.Compare() | ast.BinOp(ast.Constant(1), ast.Sub()):
                holds = self._of_parts(node)
                return _Holds.MASK | holds & _Holds.PICKED if holds & _CHOICE else _Holds.NOTHING
            case ast.BinOp(a, ast.Mult() | ast.MatMult() as operator, b) if ast.Constant not in (
                type(a),
                type(b),
            ):
                holds = self._of_all([a, b])
                if holds & (_Holds.MASK if isinstance(operator, ast.Mult) else _CHOICE):
                    raise _Picks
                return holds
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops) if not isinstance(
                item, ast.Constant
            ):
                if self._of_all(loops):  # It filters.
                    raise _Picks
                return self._of(item)
            case ast.JoinedStr():
                self._of_parts(node)
                return _Holds.NOTHING
        return self._of_parts(node)

    def _call(self, call: ast.Call) -> _Holds:
        name = "".join(names_of([call.func]))
        called = self._of(call.func)
        given = [self._of(argument) for argument in (*call.args, *call.keywords)]
        every = functools.reduce(_Holds.__or__, given, called)
        made = _Holds.PLACE if call in self._starts else _Holds.NOTHING
        made |= self._at(_MESSAGE) if _RECEIVES.fullmatch(name) else _Holds.NOTHING
        if callees := self._callees(call):
            for callee in callees:
                self._pass(call, callee, given)
            made |= self._at(*((callee, "<result>") for callee in callees))
            # A method of the user's may share its name with one of a library's.
            if not any(known.fullmatch(name) for known in (_KEEPS, _PASSES, _FILLS, _SENDS)):
                return made
        if _Holds.MAKER in called or (_Holds.MAKER in every and _APPLIES.fullmatch(name)):
            made |= _Holds.PLACE | _Holds.MAKER
        if _Holds.PICKED in every and (
            _FILLS.fullmatch(name) or "out" in (k.arg for k in call.keywords)
        ):
            raise _Picks
        if not (holds := every & _CHOICE) or SHOWS.fullmatch(name):
            return made
        if (
            _KEEPS.fullmatch(name)
            and isinstance(call.func, ast.Attribute)
            and not self._is_of_a_library(call)
        ):
            self._fill(call.func.value, holds)
        elif _COUNTS.fullmatch(name):
            return made | holds & ~_Holds.MASK
        elif name == "bincount":
            return made | _Holds.PICKED
        elif _FILLS.fullmatch(name) and len(call.args) > 1 and not any(given[2:]):
            self._fill(call.args[1], holds)
        elif _SENDS.fullmatch(name) and not any(given[1:]):
            self._add(_MESSAGE, holds)
        elif not (_PASSES.fullmatch(name) or name == "append") or (
            name == "bcast" and any(given[1:])
        ):
            raise _Picks
        return made | holds

    def _callees(self, call: ast.Call) -> list[ast.FunctionDef | ast.ClassDef]:
        if self._is_of_a_library(call):
            return []
        return self._defined.get("".join(names_of([call.func])), [])

    def _is_of_a_library(self, call: ast.Call) -> bool:
        root = call.func
        while isinstance(root, ast.Attribute):
            root = root.value
        return isinstance(root, ast.Name) and root.id in self._libraries and root is not call.func

    def _pass(
        self, call: ast.Call, callee: ast.FunctionDef | ast.ClassDef, given: list[_Holds]
    ) -> None:
        named = self._parameters(callee)
        keys = [*range(len(call.args)), *(keyword.arg for keyword in call.keywords)]
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        is_unpacked = _has_a_star(arguments)
        for key, argument, holds in zip(keys, arguments, given):
            found = [v for n, v in enumerate(named) if key in (n, v[1]) and not is_unpacked]
            if holds & _CHOICE and not named:
                raise _Picks
            for parameter in found or named:
                self._add(parameter, holds)
                self._fill_from(parameter, argument)

    def _parameters(self, callee: ast.FunctionDef | ast.ClassDef) -> list[_Variable]:
        if isinstance(callee, ast.ClassDef):
            for method in callee.body:
                if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                    return self._parameters(method)
            fields = names_of(
                [field.target for field in callee.body if isinstance(field, ast.AnnAssign)]
            )
            return [(None, name) for name in fields]
        a = callee.args
        names = [p.arg for p in (*a.posonlyargs, *a.args, a.vararg, *a.kwonlyargs, a.kwarg) if p]
        return [
            (self._outermost.get(callee, callee), name)
            for name in names
            if name not in ("self", "cls")
        ]

    def _forbid(self, node: ast.AST) -> None:
        if self._of(node) & _CHOICE:
            raise _Picks

    def _of_parts(self, node: ast.AST) -> _Holds:
        return self._of_all(
            [part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.stmt)]
        )

    def _of_all(self, nodes: Sequence[ast.AST]) -> _Holds:
        return functools.reduce(_Holds.__or__, map(self._of, nodes), _Holds.NOTHING)

    def _variable(self, name: str) -> _Variable:
        return self._scope if self._scope and name in locals_of(self._scope) else None, name

    def _at(self, *variables: _Variable) -> _Holds:
        found = [self._held[variable] for variable in variables if variable in self._held]
        return functools.reduce(_Holds.__or__, found) & ~_Holds.FILLED if found else _Holds.NOTHING

    def _add(self, variable: _Variable, holds: _Holds) -> None:
        if holds:
            self._held[variable] = holds | self._held.get(variable, holds)


def _has_a_star(parts: Sequence[ast.expr]) -> bool:
    return any(isinstance(part, ast.Starred) for part in parts)


def _picked(index: _Holds) -> _Holds:
    return _Holds.PICKED if index & _CHOICE else _Holds.NOTHING


def _defines(statement: ast.stmt) -> bool:
    return any(isinstance(node, _Function | ast.ClassDef) for node in ast.walk(statement))
