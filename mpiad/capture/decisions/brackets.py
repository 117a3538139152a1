"""Recognising a bisection from its source, since a few passes do not show one by their numbers.

It is a loop that ends by a test of where it has got to, and whose comparisons only choose among
points that are fixed in advance: the middle of a bracket, or a step that is halved in each pass. A
safeguarded Newton's method computes its points from the function, and a look-up in a table rounds
them. Neither is one.
"""

import ast
import functools
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from mpiad.capture.decisions.syntax import (
    ends_by_a_test,
    head_of,
    leaves,
    lines_of,
    names_of,
    places_in,
    source_of,
    statements_in,
    with_their_flags,
)
from mpiad.errors import Site


class _Assignment(NamedTuple):
    name: str
    value: ast.expr
    choosers: tuple[ast.stmt, ...]  # The statements whose tests decide whether it is made.


def loop_of_bracket(site: Site) -> range | None:
    """Return the lines of the bisection that this line steers, if it steers one."""
    return brackets_in(source_of(site.file)).get(site.line)


@functools.lru_cache(maxsize=64)
def brackets_in(source: str) -> dict[int, range]:
    """Return, for each line that steers a bisection, the lines of that loop."""
    places = places_in(source)
    found: dict[int, range] = {}
    for loop, scope, _ in places:
        if not (isinstance(loop, ast.For | ast.While) and ends_by_a_test(loop)):
            continue
        if tests := _LoopBody(loop).steering():
            near = [p for p in places if p[1] is scope or isinstance(p[0], ast.Return)]
            heads = (part for test in with_their_flags(tests, near) for part in head_of(test))
            found |= {line: lines_of(loop) for part in heads for line in lines_of(part)}
    return found


class _LoopBody:
    """What one loop assigns, and the tests that end it."""

    def __init__(self, loop: ast.For | ast.While) -> None:
        self._made = list(_assignments(loop.body, ()))
        stored = [
            node for node in ast.walk(loop) if isinstance(getattr(node, "ctx", None), ast.Store)
        ]
        self._varying = {*names_of(stored), *(made.name for made in self._made)}
        tests = [
            s
            for s, _, owner in statements_in(loop, loop, loop)
            if isinstance(s, ast.If) and owner is loop
        ]
        exits = [s.test for s in tests if any(map(leaves, (*s.body, *s.orelse)))]
        self._exits = [*exits, *([loop.test] if isinstance(loop, ast.While) else [])]
        # The variables that owe nothing to the function whose root is sought.
        self._points = {made.name for made in self._made}
        while True:
            others = {made.name for made in self._made if not self._is_a_point(made.value)}
            if self._points.isdisjoint(others):
                break
            self._points -= others

    def steering(self) -> set[ast.stmt]:
        """Return the tests that move the ends of a bracket, or that add a halved step."""
        chosen = [made for made in self._made if made.choosers and made.name in self._points]
        moves = [made for made in chosen if _name(made.value) not in ("", made.name)]
        found = list[_Assignment]()
        for pair in combinations(moves, 2):
            ends = {made.name for made in pair}
            is_inner = all(ends <= self._sources([made.value], ends) for made in pair)
            if len(ends) == 2 and is_inner and ends & self._sources(self._exits, ends):
                found += pair
        for step in {made.name for made in self._made if _halves(made)} & self._points:
            if step in self._sources(self._exits, {step}):
                found += [made for made in chosen if self._adds(made.value, made.name, step)]
        return {test for made in found for test in made.choosers}

    def _adds(self, value: ast.expr, name: str, step: str) -> bool:
        """Return whether the value is `name` plus or minus `step`, perhaps through a variable."""
        values = [value, *(made.value for made in self._made if made.name == _name(value) != name)]
        sums = (
            v for v in values if isinstance(v, ast.BinOp) and isinstance(v.op, ast.Add | ast.Sub)
        )
        return any(_read([total]) == {name, step} for total in sums)

    def _sources(self, values: list[ast.expr], known: set[str]) -> set[str]:
        """Return the names that the values are computed from, back to the `known` ones."""
        names = _read(values)
        while True:
            read = _read([made.value for made in self._made if made.name in names - known])
            if read <= names:
                return names
            names |= read

    def _is_a_point(self, value: ast.expr) -> bool:
        """Return whether the value is linear in the points, or the geometric mean of two."""
        match value:
            case _ if self._varying.isdisjoint(_read([value])):
                return True
            case ast.BinOp(a, ast.Add() | ast.Sub(), b):
                return self._is_a_point(a) and self._is_a_point(b)
            case ast.BinOp(a, ast.Mult() | ast.Div(), b) if self._varying.isdisjoint(_read([b])):
                return self._is_a_point(a)
            case ast.BinOp(a, ast.Mult(), b) if self._varying.isdisjoint(_read([a])):
                return self._is_a_point(b)
            case ast.UnaryOp(ast.USub(), operand):
                return self._is_a_point(operand)
            case ast.Call(function, [ast.BinOp(a, ast.Mult(), b)]) if _name(function) == "sqrt":
                return {_name(a), _name(b)} <= self._points
        return _name(value) in self._points


def _assignments(body: list[ast.stmt], choosers: tuple[ast.stmt, ...]) -> Iterator[_Assignment]:
    for statement in body:
        match statement:
            case ast.If():
                arms = [*statement.body, *statement.orelse]
                yield from _assignments(arms, (*choosers, statement))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield from _bound(target, value, choosers, statement)
            case ast.AugAssign(target, operator, value):
                for name, change, tests in _bound(target, value, choosers, statement):
                    yield _Assignment(name, ast.BinOp(ast.Name(name), operator, change), tests)
            case ast.For() | ast.While() | ast.With() | ast.Try():
                yield from _assignments(statement.body, choosers)


def _bound(
    target: ast.expr, value: ast.expr, tests: tuple[ast.stmt, ...], own: ast.stmt
) -> Iterator[_Assignment]:
    """Yield the assignments that the statement `own` makes when it binds `target` to `value`."""
    match target, value:
        case _, ast.IfExp(_, a, b):
            for choice in (a, b):
                yield from _bound(target, choice, (*tests, own), own)
        case _, ast.Call(function, [_, a, b]) if _name(function) == "where":
            for choice in (a, b):
                yield from _bound(target, choice, (*tests, own), own)
        case ast.Tuple(targets), _:
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(targets)
            yield from (made for pair in zip(targets, values) for made in _bound(*pair, tests, own))
        case ast.Subscript(), _:  # Its index may be a mask.
            yield _Assignment(_name(target), value, (*tests, own))
        case _:
            yield _Assignment(_name(target), value, tests)


def _halves(made: _Assignment) -> bool:
    match made:
        case _Assignment(name, ast.BinOp(a, ast.Mult() | ast.Div(), b), ()):
            return _read([a, b]) == {name} and ast.Constant in (type(a), type(b))
    return False


def _name(value: ast.expr) -> str:
    """Return the name of a variable or an attribute, also if it is indexed, and else nothing."""
    return _name(value.value) if isinstance(value, ast.Subscript) else "".join(names_of([value]))


def _read(values: list[ast.expr]) -> set[str]:
    return set(names_of([node for value in values for node in ast.walk(value)]))
