"""From one operation a line to statements as a person would write them.

numba compiles those faster too. A number that is read once takes the place of its variable, and so
do copies and shifted indices wherever they are read. No operation changes, and none is moved past a
statement that writes what it reads.

Each block is walked from its end. The walk keeps, for each variable, the places that read its
present value, and the nearest statement that changes it.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpiad.kernels.write import spelling
from mpiad.kernels.write.naming import Names
from mpiad.kernels.write.writing import Source, source_of

_MOST_TERMS, _ROUNDS = 22, 3
# They stand for the contents of all arrays, which count as two variables.
_VALUES, _TWINS = "[values]", "[twins]"
_NOTES = {"is_tied", "shortcut", "divisors", "outcomes", "held"}


class Tidy(NamedTuple):
    """A generated function after tidying."""

    function: ast.FunctionDef
    sites: Mapping[ast.stmt, Source]  # The user's line behind each statement that has one.

    def __str__(self) -> str:
        return ast.unparse(self.function) + "\n"


def tidied(source: str, names: Names) -> Tidy:
    """Tidy the one function that a source defines.

    Variables that are not among the `names` stay as they are.
    """
    function, texts = ast.parse(source).body[0], source.split("\n")
    assert isinstance(function, ast.FunctionDef)
    sites = {
        x: site
        for x in ast.walk(function)
        if isinstance(x, ast.stmt) and (site := source_of(texts[x.lineno - 1]))
    }
    for _ in range(_ROUNDS):
        _drop_idle_counters(function, names)
        function.body = _Inliner(names, sites).block(function.body, set())
    names.rename(function)
    spelling.simplify(function, sites)
    return Tidy(function, sites)


def _drop_idle_counters(function: ast.FunctionDef, names: Names) -> None:
    read = {x.id for x in _names(function)}
    idle = {name for name, x in names.variables.items() if name not in read and not x.is_array}
    statements = [x for x in ast.walk(function) if isinstance(x, ast.stmt)]
    for block in [block for x in statements for block in _blocks(x) if block]:
        kept = (
            x
            for x in block
            if not isinstance(x, ast.AugAssign) or getattr(x.target, "id", "") not in idle
        )
        block[:] = list(kept) or [ast.Pass()]


class _NameAccesses(NamedTuple):
    exposed: set[str]  # What is read before it is sure to have been assigned.
    assigned: set[str]  # What is sure to be assigned.
    changed: set[str]  # What may be assigned or written to.


@dataclass
class _Reads:
    """The reads of one variable, from some point of a block on."""

    # Each with the place of its statement, and whether it is in an inner block of that.
    nodes: list[tuple[int, ast.Name, bool]] = field(default_factory=list)
    must_stay: bool = False


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(statement, ast.If | ast.For | ast.While):
        return [statement.body, statement.orelse]
    return []


def _head(statement: ast.stmt) -> ast.AST:
    """A statement without its blocks."""
    if isinstance(statement, ast.For):
        return statement.iter
    return statement.test if isinstance(statement, ast.If | ast.While) else statement


def _names(node: ast.AST, context: type = ast.Load) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


def _terms(node: ast.AST) -> int:
    return sum(isinstance(x, ast.Name | ast.Constant) for x in ast.walk(node))


def _has_an_effect(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(_, "pop" | "random") | ast.Name("random"):
            return True
    return False


def _memory(array: ast.expr) -> str:
    """The variable that stands for an array's contents."""
    is_a_twin = isinstance(array, ast.Name) and array.id.endswith(("_bar", "_dot", "_shares"))
    return _TWINS if is_a_twin else _VALUES


class _Inliner(ast.NodeTransformer):
    def __init__(self, names: Names, sites: dict[ast.stmt, Source]) -> None:
        self._variables, self._is_named, self._sites = names.variables, names.is_named, sites
        self._flows: dict[ast.stmt, _NameAccesses] = {}
        self._replacements: dict[ast.Name, ast.expr] = {}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node not in self._replacements:
            return node
        return self.visit(_copy(self._replacements[node], self._replacements))

    def _flow(self, statement: ast.stmt) -> _NameAccesses:
        if statement not in self._flows:
            head, inner = _head(statement), list(map(self._through, _blocks(statement)))
            exposed = {x.id for x in _names(head)}
            target = statement.target if isinstance(statement, ast.For) else head
            own = {x.id for x in _names(target, ast.Store)}
            if isinstance(statement, ast.AugAssign):
                exposed |= own
            stores = (
                x.value
                for x in ast.walk(head)
                if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store)
            )
            changed = own.union(map(_memory, stores), *(flow.changed for flow in inner))
            if isinstance(statement, ast.AugAssign) and any(map(self._is_array, own)):
                changed |= {_VALUES, _TWINS}
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append" | "pop" | "clear"))):
                    changed.add(name)
                case ast.Expr(ast.Call()):
                    changed |= {_VALUES, _TWINS}
            assigned = (
                inner[0].assigned & inner[1].assigned if isinstance(statement, ast.If) else set()
            )
            exposed = exposed.union(*(flow.exposed - own for flow in inner))
            self._flows[statement] = _NameAccesses(exposed, assigned if inner else own, changed)
        return self._flows[statement]

    def _through(self, block: Sequence[ast.stmt]) -> _NameAccesses:
        found = _NameAccesses(set(), set(), set())
        for exposed, assigned, changed in map(self._flow, block):
            found.exposed.update(exposed - found.assigned)
            found.assigned.update(assigned)
            found.changed.update(changed)
        return found

    def _is_array(self, name: str) -> bool:
        return name in self._variables and self._variables[name].is_array

    def _inputs(self, node: ast.AST) -> Iterator[str]:
        """The variables and the contents on which an expression depends."""
        if (
            isinstance(node, ast.Attribute)
            and node.attr == "shape"
            and isinstance(node.value, ast.Name)
        ):
            yield node.value.id
        elif isinstance(node, ast.Name):
            is_memory = self._is_array(node.id) or node.id.endswith("_shares")
            yield from [node.id, _memory(node)][: 1 + is_memory]
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._inputs(child)

    def _is_pure(self, name: str, value: ast.expr) -> bool:
        """Whether an assignment may be moved or dropped. A pop and a draw have effects."""
        is_ours = name in self._variables or name in _NOTES or name.endswith("_again")
        return is_ours and not any(map(_has_an_effect, ast.walk(value)))

    def _is_cheap(self, name: str, value: ast.expr) -> bool:
        """Whether a variable's value may be written out at any number of places."""
        x, is_named = self._variables.get(name), self._is_named(name)
        match value:
            case ast.Name(other):
                return not is_named or other not in self._variables or self._is_named(other)
            case ast.Constant() | ast.Subscript(ast.Attribute(ast.Name(), "shape"), ast.Constant()):
                return not is_named
            case ast.BinOp(left, ast.Add() | ast.Sub(), ast.Constant()) if (
                x and x.dtype.kind == "i" and not is_named
            ):
                return isinstance(left, ast.Name) or self._is_cheap(name, left)
        return False

    def _belongs_in(self, name: str, definition: ast.stmt, user: ast.stmt) -> bool:
        """Whether a definition reads well within its one user.

        A variable that the user has named stays, and so does what another of the user's lines
        computes.
        """
        ours, theirs = self._sites.get(definition), self._sites.get(user)
        if isinstance(user, ast.Assign) and isinstance(user.value, ast.Name) and not theirs:
            return True
        return (
            not self._is_array(name)
            and not self._is_named(name)
            and (not ours or not theirs or ours.site == theirs.site)
        )

    def block(
        self, block: list[ast.stmt], live: set[str], around: set[str] | None = None
    ) -> list[ast.stmt]:
        """A block with its temporaries inlined.

        `live` has what is read after it, and `around` what is read after a jump out of it.
        """
        block = [part for statement in block for part in _in_turn(statement)]
        uses, writes = {name: _Reads(must_stay=True) for name in live}, dict[str, int]()
        sizes, kept = [_terms(_head(statement)) for statement in block], list[ast.stmt]()

        def can_go(name: str, value: ast.expr, found: _Reads, statement: ast.stmt) -> bool:
            inputs = set(self._inputs(value)) - (
                {_VALUES, _TWINS} if isinstance(value, ast.Name) else set()
            )
            limit = min((writes.get(x, len(block)) for x in inputs), default=len(block))
            if found.must_stay or any(
                place + is_inner > limit for place, _, is_inner in found.nodes
            ):
                return False
            if not found.nodes or self._is_cheap(name, value):
                return True
            (place, _, is_inner), *others = found.nodes
            is_short = sizes[place] + _terms(value) <= _MOST_TERMS or sizes[place] <= 2
            return (
                not others
                and not is_inner
                and is_short
                and self._belongs_in(name, statement, block[place])
            )

        def inline(name: str, value: ast.expr, statement: ast.stmt) -> None:
            for user, node, is_inner in uses.pop(name, _Reads()).nodes:
                self._replacements[node] = value
                sizes[user] += _terms(value) - 1
                for x in _names(value):
                    uses.setdefault(x.id, _Reads()).nodes.append((user, x, is_inner))
                if statement in self._sites and not is_inner and not self._is_cheap(name, value):
                    self._sites.setdefault(block[user], self._sites[statement])

        for place, statement in reversed(list(enumerate(block))):
            match statement:
                case ast.Assign([ast.Name(name)], ast.Name(other)) if name == other:
                    continue
                case ast.Assign([ast.Name(name)], value) if self._is_pure(name, value):
                    if can_go(name, value, uses.get(name, _Reads()), statement):
                        inline(name, value, statement)
                        continue
                case ast.Break() | ast.Continue():
                    uses |= {name: _Reads(must_stay=True) for name in around or ()}
            if _blocks(statement):
                self._enter(statement, set(uses), around)
            self._note(statement, place, uses, around)
            writes |= dict.fromkeys(self._flow(statement).changed, place)
            kept.append(statement)
        for statement in kept:
            self.visit(statement)
            for inner in ast.walk(statement):
                self._flows.pop(inner, None)  # type: ignore[call-overload]
        return kept[::-1]

    def _enter(self, statement: Any, live: set[str], around: set[str] | None) -> None:
        if not isinstance(statement, ast.If):
            around = live = live | self._flow(statement).exposed
        statement.body = self.block(statement.body, live, around) or [ast.Pass()]
        statement.orelse = statement.orelse and self.block(statement.orelse, live, around)
        self._flows.pop(statement, None)

    def _note(
        self, statement: ast.stmt, place: int, uses: dict[str, _Reads], around: set[str] | None
    ) -> None:
        """Turn the uses after a statement into those before it."""
        exposed, assigned, changed = self._flow(statement)
        is_repeated = isinstance(statement, ast.While)
        for name in assigned:
            uses.pop(name, None)
        is_updated = bool(_blocks(statement)) or isinstance(statement, ast.AugAssign)
        staying = changed & (exposed | uses.keys()) if is_updated else set()
        if isinstance(statement, ast.If) and any(
            isinstance(x, ast.Break | ast.Continue) for x in ast.walk(statement)
        ):
            staying |= around or set()
        for name in staying:
            uses[name] = _Reads(must_stay=True)
        head = set(_names(_head(statement)))
        for node in _names(statement):
            if node.id in exposed:
                uses.setdefault(node.id, _Reads()).nodes.append(
                    (place, node, is_repeated or node not in head)
                )


def _copy(node: Any, replacements: Mapping[ast.Name, ast.expr]) -> Any:
    """A copy of a node with its names replaced, since no node may stand in two places."""
    if isinstance(node, list):
        return [_copy(item, replacements) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Name) and node in replacements:
        return _copy(replacements[node], replacements)
    return type(node)(**{name: _copy(value, replacements) for name, value in ast.iter_fields(node)})


def _in_turn(statement: ast.stmt) -> list[ast.stmt]:
    """Split an assignment to several variables, unless a part reads what an earlier one writes."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pairs, written = list(zip(targets, values)), set[str]()
            for target, value in pairs:
                if not isinstance(target, ast.Name) or written & {x.id for x in _names(value)}:
                    return [statement]
                written.add(target.id)
            return [ast.Assign([target], value, lineno=0) for target, value in pairs]
    return [statement]
