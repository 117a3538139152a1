"""One definition for all calls of a function whose texts are the same up to their arguments.

Each rank has a text for each of its calls. The innermost calls come first:

1. The ranks' texts for the same call are merged, as the sweeps' are.
2. A merged text is reduced to its *pattern*, in which variables are numbered and constant
   expressions are holes. Calls with one pattern share a definition.
3. A hole that they fill differently becomes a parameter, such as the position of a source term.
4. Each call gets a stand-in for its definition's name and the further arguments. It is then a plain
   statement.

The names come last. Of several definitions for one function of the user's, the longest gets its
name. An adjoint is named after the definition that it reverses.
"""

import ast
import itertools
import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mpiad.printer.write.constants import NamedNumbers, names_in
from mpiad.printer.write.merging import STRING, Merger
from mpiad.printer.write.module import code
from mpiad.printer.write.writing import CALLEE, FURTHER, FunctionText, Line

_MOST_NEW_PARAMETERS = 4
_STAND_IN = re.compile(rf"{STRING}|\b{CALLEE}(\d+)")
_TABLE = re.compile(r"BY_RANK_\d+")


@dataclass
class _MergedCall:
    """One call, on all the ranks that make it alike."""

    function: FunctionText  # Its lines are merged.
    statements: list[Line]  # Those that make the call.
    runs: set[tuple[int, int]]  # Each rank, with its serial number for the call.
    holes: list[str] = field(default_factory=list)  # What it has in its pattern's holes.
    roles: list[str] = field(default_factory=list)  # A name for each, should it be a parameter.


class _SharedFunction(NamedTuple):
    line: Line
    name: str  # The one that it asks for.
    is_adjoint: bool
    runs: set[tuple[int, int]]  # Those of all its calls.


class Functions:
    """Makes the definitions of the functions that the ranks' statements call."""

    def __init__(
        self, merger: Merger, numbers: NamedNumbers, shared: Sequence[str], taken: Iterable[str]
    ) -> None:
        """`shared` has the variables that all ranks have, and pass to each function that asks."""
        self._definitions: list[_SharedFunction] = []
        self._merger, self._numbers, self._shared = merger, numbers, shared
        self._taken = set(taken)

    def define(self, by_rank: Sequence[list[Line]]) -> list[Line]:
        """Define the functions, and complete the statements that call them."""
        by_height: dict[int, dict[Hashable, dict[int, Line]]] = defaultdict(dict)
        for rank, lines in enumerate(by_rank):
            self._taken.update(names_in(code(lines)))
            for key, height, line in _calls(lines):
                assert line.callee
                self._taken.update(line.callee.params, names_in(code(line.callee.lines)))
                by_height[height].setdefault(key, {})[rank] = line
        for height in sorted(by_height):
            alike: dict[Hashable, list[_MergedCall]] = defaultdict(list)
            for statements in by_height[height].values():
                call = self._merged(statements)
                alike[self._pattern(call)].append(call)
            for calls in alike.values():
                for sharing in _with_few_differences(calls):
                    self._define(sharing)
        names = self._names()
        definitions = [self._definitions[number].line for number in names]

        def name(match: re.Match[str]) -> str:
            return names[int(match[1])] if match[1] else match[0]

        for line in _flattened([*definitions, *itertools.chain(*by_rank)]):
            line.text = _STAND_IN.sub(name, line.text)
        return definitions

    def _names(self) -> dict[int, str]:
        """A name for each definition by its number, in the order in which the module has them."""
        definitions = self._definitions
        firsts = list(dict.fromkeys(definition.name for definition in definitions))

        def importance(number: int) -> tuple[int, int]:
            line, name, *_ = definitions[number]
            return firsts.index(name), -len(code([line]))

        numbers = sorted(range(len(definitions)), key=importance)
        adjoints = [number for number in numbers if definitions[number].is_adjoint]
        names: dict[int, str] = {}
        for number in (number for number in numbers if not definitions[number].is_adjoint):
            names[number] = self._new_name(definitions[number].name)
            for other in adjoints:
                if other not in names and definitions[other].runs & definitions[number].runs:
                    names[other] = self._new_name(f"{names[number]}_adjoint")
        for number in (number for number in adjoints if number not in names):
            names[number] = self._new_name(f"{definitions[number].name}_adjoint")
        return names

    def _new_name(self, name: str) -> str:
        self._taken.add(found := _unlike(name, self._taken))
        return found

    def _merged(self, statements: Mapping[int, Line]) -> _MergedCall:
        texts = {rank: line.callee for rank, line in statements.items() if line.callee}
        lines = self._merger.merge({rank: text.lines for rank, text in texts.items()})
        function = next(iter(texts.values()))._replace(lines=lines)
        runs = {(rank, text.callee.call.serial) for rank, text in texts.items()}
        return _MergedCall(function, list(statements.values()), runs)

    def _pattern(self, call: _MergedCall) -> Hashable:
        """What calls must have in common to share a definition. The call gets its `holes`."""
        function = call.function

        def hole(node: ast.expr, role: str) -> ast.expr:
            call.holes.append(ast.unparse(node))
            call.roles.append(re.sub(r"_\d+$", "", node.id) if isinstance(node, ast.Name) else role)
            return ast.Constant(...)

        lines = self._rewritten(function.lines, hole)
        trees = [_parsed(line.text) for line in _flattened(lines)]
        names = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)]
        assigned = [node.id for node in names if isinstance(node.ctx, ast.Store)]
        numbers = {name: n for n, name in enumerate(dict.fromkeys([*function.params, *assigned]))}
        for node in names:
            node.id = str(numbers.get(node.id, node.id))
        callee = function.callee.name, function.callee.is_adjoint
        return callee, len(function.params), tuple(map(ast.dump, trees)), _layout(lines)

    def _define(self, calls: Sequence[_MergedCall]) -> None:
        first = calls[0]
        name = f"{CALLEE}{len(self._definitions)}"
        columns = list(zip(*(call.holes for call in calls)))
        mentioned = Counter(names_in(code(first.function.lines)))
        # A named number that is passed in instead may give its name to the parameter.
        mentioned -= Counter(column[0] for column in columns if len(set(column)) > 1)
        busy = {*first.function.params, *self._numbers.needed(mentioned), "rank", "size"}
        busy.update(self._shared, keyword.kwlist)
        added: dict[tuple[str, ...], str] = {}  # A parameter for each way in which holes differ.
        for column, role in zip(columns, first.roles):
            if len(set(column)) > 1 and column not in added:
                added[column] = _unlike(role, busy)
                busy.add(added[column])
                self._taken.add(added[column])
        remaining = iter(columns)

        def filled(node: ast.expr, role: str) -> ast.expr:
            column = next(remaining)
            return ast.Name(added[column]) if column in added else node

        lines = self._rewritten(first.function.lines, filled)
        lines[:0] = self._numbers.prologue(set(names_in(code(lines))) - set(added.values()))
        shared = [variable for variable in self._shared if variable in names_in(code(lines))]
        params = ", ".join([*first.function.params, *added.values(), *shared])
        definition = Line(f"def {name}({params}):", bodies=[lines])
        callee = first.function.callee
        runs = {run for call in calls for run in call.runs}
        self._definitions.append(_SharedFunction(definition, callee.name, callee.is_adjoint, runs))
        for number, call in enumerate(calls):
            further = [column[number] for column in added] + shared
            for line in call.statements:
                text = line.text.replace(CALLEE, name, 1).replace(FURTHER, ", ".join(further))
                line.text = text if further else text.replace(", )", ")")
                line.callee = None

    def _rewritten(
        self, lines: Sequence[Line], replaced: Callable[[ast.expr, str], ast.expr]
    ) -> list[Line]:
        """The lines with a replacement for each constant expression, given it and its role."""

        def visit(node: ast.AST, role: str) -> ast.AST:
            if isinstance(node, ast.expr) and self._is_constant(node):
                return replaced(node, role)
            for part, child in ast.iter_fields(node):
                own = {"test": "applies", "slice": "index", "iter": "count"}.get(part, role)
                own = node.arg or own if isinstance(node, ast.keyword) else own
                if isinstance(child, list):
                    child[:] = [visit(x, own) if isinstance(x, ast.AST) else x for x in child]
                elif isinstance(child, ast.AST):
                    setattr(node, part, visit(child, own))
            return node

        def rewritten(line: Line) -> Line:
            text = ast.unparse(visit(_parsed(line.text), "number"))
            heads = [head for head in text.split("\n") if head.strip() != "pass"]
            bodies = [self._rewritten(body, replaced) for body in line.bodies]
            return Line("\n".join(heads), line.heading, line.note, bodies)

        return list(map(rewritten, lines))

    def _is_constant(self, node: ast.AST) -> bool:
        """Whether a caller could evaluate the expression instead, on any rank, without an error."""
        match node:
            case ast.Constant(value):
                return isinstance(value, int | float)
            case ast.Name(name):
                return name in self._numbers or bool(_TABLE.fullmatch(name))
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
                return _is_of_the_group(node) and all(map(self._is_constant, (left, right)))
            case ast.UnaryOp(ast.USub(), ast.Constant() as operand):
                return self._is_constant(operand)
            case ast.Compare(left, _, others):
                return _is_of_the_group(node) and all(map(self._is_constant, [left, *others]))
            case ast.Tuple(items, ast.Load()):
                return all(map(self._is_constant, items))
        return False


def _is_of_the_group(node: ast.AST) -> bool:
    """Whether the expression has no names but `rank` and `size`, which no rank lacks."""
    return all(x.id in ("rank", "size") for x in ast.walk(node) if isinstance(x, ast.Name))


def _calls(lines: Sequence[Line], path: Hashable = ()) -> Iterator[tuple[Hashable, int, Line]]:
    """Each call at any depth, with a key that other ranks have for it too, and its *height*.

    That is 0 for a function that calls none, and otherwise more than the height of those.
    """
    counts = Counter[Hashable]()
    for line in _flattened(lines):
        if function := line.callee:
            place = line.heading, function.callee.name, function.callee.is_adjoint
            counts[place] += 1
            own = path, place, counts[place]
            inner = list(_calls(function.lines, own))
            yield from inner
            height = max((theirs + 1 for _, theirs, _ in inner), default=0)
            yield (own, function.params, function.returned), height, line


def _flattened(lines: Sequence[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        for body in line.bodies:
            yield from _flattened(body)


def _layout(lines: Sequence[Line]) -> Hashable:
    """The lines' nesting and comments."""
    return tuple((line.note, tuple(map(_layout, line.bodies))) for line in lines)


def _parsed(text: str) -> ast.Module:
    """A statement, or the heads of a compound one."""
    return ast.parse(re.sub(r":$", ": pass", text, flags=re.MULTILINE))


def _with_few_differences(calls: Sequence[_MergedCall]) -> list[list[_MergedCall]]:
    """Divide calls of one pattern into groups whose definitions need few new parameters."""
    groups: list[list[_MergedCall]] = []
    for call in calls:
        for group in groups:
            columns = set(zip(*(other.holes for other in (*group, call))))
            if sum(len(set(column)) > 1 for column in columns) <= _MOST_NEW_PARAMETERS:
                group.append(call)
                break
        else:
            groups.append([call])
    return groups


def _unlike(name: str, taken: set[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(found for found in itertools.chain([name], numbered) if found not in taken)
