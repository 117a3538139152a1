"""What the later calls of MPI demand of the variables, at each call of MPI in a script.

This is a backward analysis of live variables, in which a variable is live only if it can decide
whether a call is made, or its communicator, peer or tag. Each method takes the demands after a
piece of code and returns those before it. Code that makes such a call or changes a demanded
variable *matters*, and so does the test of any branch or loop around it. The script's functions are
followed into at each call.

Which receives a send reaches is not in the source, so that is among the `LineFacts` from the runs.

Two kinds of expression are left to be *witnessed*, which means that the search checks that they
have the same values in all runs: the tests that guard a failure, and the keys of a container whose
length is all that is demanded.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mpiad.mpi_table import COLLECTIVE_METHODS, TRANSFER_METHODS
from mpiad.verifier.farms import needs as of
from mpiad.verifier.farms.needs import LENGTH, NONE, PEER, TRUTH, VALUE, Demands, Need, Needs
from mpiad.verifier.farms.outline import (
    ANY_ITEM,
    Function,
    NotShown,
    PathLink,
    ScopedName,
    ScriptOutline,
    is_plain,
    link_for,
)

# The parts of a message, with which the paths of the needs on one begin.
DATA, TAG = PathLink(True, "data"), PathLink(True, "tag")

_MOST_VISITS = 300_000
_NOTHING: Demands = frozenset()
_GETTERS = {"Get_rank": "rank", "Get_size": "size", "Get_source": "source", "Get_tag": "tag"}
_ON_REQUESTS = {"Wait", "wait", "Waitall", "waitall", "Free", "free", "Finalize"}
_EXITS = {"exit", "quit", "_exit", "Abort"}
_ADDING = {"append", "appendleft", "add"}
_REMOVING = {"pop", "popleft", "popitem", "remove", "discard", "clear"}
_READING = {
    *("copy", "count", "get", "index", "items", "keys", "values", "format", "join", "split"),
    *("all", "any", "astype", "dot", "item", "max", "mean", "min", "sum", "tolist", "reshape"),
    *("startswith", "endswith", "strip", "lower", "upper", "empty", "qsize"),
}
# Functions of libraries that change their first argument. So does any that is given out=.
_CHANGING = {"next", "setattr", "delattr", "shuffle", "copyto", "put", "putmask", "place", "at"}
_CHANGING |= {"heappush", "heappop", "heapify", "heapreplace", "heappushpop", "insort", "setitem"}
_REFLECTING = {"eval", "exec", "globals", "locals", "vars", "suppress"}
_FLIPPED = {"Lt": "Gt", "LtE": "GtE", "Gt": "Lt", "GtE": "LtE"}


@dataclass
class LineFacts:
    """What the runs have shown of the script's lines."""

    links: set[tuple[int, int]] = field(default_factory=set)  # Data goes from one to the other.
    selective: set[int] = field(default_factory=set)  # Sends to ranks that ask for certain tags.


class _Jumps(NamedTuple):
    """Where a loop's or a function's jumps lead."""

    owner: ast.AST
    leaving: Demands  # For break and return.
    repeating: Demands = _NOTHING
    result: Needs = NONE


class _Element(ast.stmt):
    """The innermost statement of a comprehension that is written as loops."""

    parts: Sequence[ast.expr]
    needs: Needs


class _Clause(ast.stmt):
    """One of the loops of such a comprehension."""

    generator: ast.comprehension
    body: Sequence[ast.stmt]


class Analysis:
    def __init__(self, outline: ScriptOutline, facts: LineFacts) -> None:
        self.outline = outline
        self._facts = facts
        self.demands: dict[int, Demands] = {}  # By line, while a call there has not returned.
        self.methods: dict[int, set[str]] = defaultdict(set)  # Those of MPI on each line.
        self.received: dict[int, Needs] = defaultdict(frozenset)  # The needs on a line's messages.
        self.mattering: set[ast.AST] = set()  # Loops and functions.
        self.tests: set[ast.expr] = set()  # These and the keys are witnessed.
        self.keys: set[ast.expr] = set()
        self._matters = self._failures = self._blocking = self._visits = 0  # Counts of visits.
        self._jumps: list[_Jumps] = []
        self._handlers: Demands | None = None  # Their demands, if they catch what is raised here.
        self._waits_later = False  # Whether the statement goes on to a call that may block.
        known = -1
        while known < self._size():
            known = self._size()
            self._block(outline.tree.body, _NOTHING)
        self._check_escaping()

    def _size(self) -> int:
        """How much is known that a pass reads as well as adds to."""
        return len(self.mattering) + sum(map(len, self.received.values()))

    def sent(self, lines: Iterable[int]) -> Needs:
        """The needs on what a call on these lines sends."""
        own = set(lines)
        takers = [self.received.get(to, NONE) for start, to in self._facts.links if start in own]
        is_selective = not own.isdisjoint(self._facts.selective)
        return NONE.union(*takers, [Need((TAG,), "value")] * is_selective)

    def _check_escaping(self) -> None:
        demanded = _NOTHING.union(*self.demands.values())
        tests, keys = set(self.tests), set(self.keys)
        for function in set(self.outline.escaping()):
            after = frozenset(demand for demand in demanded if demand.variable.scope != function)
            matters = self._matters
            if isinstance(function, ast.Lambda):
                self._expression(function.body, NONE, after)
            else:
                self._body(function, NONE, after)
            if self._matters > matters:
                raise NotShown(f"the function on line {function.lineno} may run unseen")
        self.tests, self.keys = tests, keys  # A hook would upset a compiler such as numba.

    # Statements

    def _block(self, statements: Sequence[ast.stmt], after: Demands) -> Demands:
        for statement in reversed(statements):
            self._visits += 1
            if self._visits > _MOST_VISITS:
                raise NotShown("the script's loops and calls nest too deeply")
            waits_later, self._waits_later = self._waits_later, False
            after = self._statement(statement, after) | (self._handlers or _NOTHING)
            self._waits_later = waits_later
            if not hasattr(statement, "body"):
                self._note(statement, after)
        return after

    def _note(self, node: ast.stmt | ast.expr, before: Demands) -> Demands:
        """Add what a statement demands to its calls', as it may hold some of that on the stack."""
        for line in _lines(node):
            if line in self.demands:
                self.demands[line] |= before
        return before

    def _header(self, node: ast.expr, needs: Needs, after: Demands) -> Demands:
        self._waits_later = False
        return self._note(node, self._expression(node, needs, after))

    def _statement(self, node: ast.stmt, after: Demands) -> Demands:
        match node:
            case ast.Expr(value):
                return self._expression(value, NONE, after)
            case ast.Assign(targets, value):
                needs = NONE
                for target in reversed(targets):
                    more, after = self._target(target, after)
                    needs |= more
                return self._expression(value, needs, after)
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self._expression(value, *self._target(target, after))
            case ast.AugAssign():
                return self._update(node, after)
            case ast.Delete(targets):
                for target in targets:
                    needs, after = self._target(target, after)
                    after |= of.naming_for(needs)
                return after
            case ast.If(test, body, orelse):
                counts = self._matters, self._failures
                before = self._block(body, after) | self._block(orelse, after)
                return self._header(test, self._of_test(test, *counts), before)
            case ast.While() | ast.For():
                return self._loop(node, node.body, self._block(node.orelse, after), after)
            case ast.Break() | ast.Continue() | ast.Return():
                return self._jump(node, after)
            case ast.Assert(test) if self._handlers is None:
                self._failures += 1
                self.tests.add(test)
                return self._expression(test, NONE, after)
            case ast.Assert(test):
                self._matters += 1
                return self._expression(test, TRUTH, after)
            case ast.Raise(error):
                is_exit = error is not None and "SystemExit" in ast.dump(error)
                self._failures += 1
                self._matters += is_exit or self._handlers is not None
                return after
            case ast.Try() | ast.TryStar():
                return self._try(node, after)
            case ast.With(items, body):
                after = self._block(body, after)
                for item in reversed(items):
                    bound = item.optional_vars
                    needs, after = self._target(bound, after) if bound else (NONE, after)
                    after = self._header(item.context_expr, needs and VALUE, after)
                return after
            case ast.Match(subject, cases):
                if any(getattr(n, "name", None) for case in cases for n in ast.walk(case.pattern)):
                    after |= of.naming()  # What it captures may be a rank.
                for case in cases:
                    after |= self._block(case.body, after)
                    parts = [
                        n.value for n in ast.walk(case.pattern) if isinstance(n, ast.MatchValue)
                    ]
                    after = self._all([*parts, *filter(None, [case.guard])], VALUE, after)
                return self._header(subject, VALUE, after)
            case _Element():
                self._matters += bool(node.needs)
                return self._all(node.parts, node.needs, after)
            case _Clause():
                return self._loop(node.generator, node.body, after, after)
            case ast.ClassDef():
                return after | self._block(node.body, after)
        return after

    def _of_test(self, test: ast.expr, matters: int, failures: int) -> Needs:
        """The needs on a test, given the counts from before the code that it guards was visited."""
        if self._matters > matters:
            return TRUTH
        if self._failures > failures:
            self.tests.add(test)
        return NONE

    def _loop(
        self,
        loop: ast.While | ast.For | ast.comprehension,
        body: Sequence[ast.stmt],
        exhausted: Demands,
        after: Demands,
    ) -> Demands:
        iterator = ScopedName(loop, "")
        head: Demands = _NOTHING
        while True:
            matters, failures = self._matters, self._failures
            self._jumps.append(_Jumps(loop, after, head))
            before = self._block(body, head)
            self._jumps.pop()
            if isinstance(loop, ast.While):
                needs = self._of_test(loop.test, matters, failures)
                needs = TRUTH if loop in self.mattering else needs
                before = self._header(loop.test, needs, before | exhausted)
            else:
                needs, before = self._target(loop.target, before)
                needs = frozenset(need.behind(ANY_ITEM) for need in needs)
                before |= exhausted | of.on(
                    iterator, needs | LENGTH if loop in self.mattering else ()
                )
            if self._matters > matters:
                self.mattering.add(loop)
            if before <= head:
                break
            head |= before
        if isinstance(loop, ast.While):
            return head
        return self._header(loop.iter, *of.taken(head, iterator))

    def _jump(self, node: ast.Break | ast.Continue | ast.Return, after: Demands) -> Demands:
        is_return = isinstance(node, ast.Return)
        jumps = next(j for j in reversed(self._jumps) if isinstance(j.owner, Function) == is_return)
        self._matters += jumps.owner in self.mattering or bool(jumps.result)
        before = jumps.repeating if isinstance(node, ast.Continue) else jumps.leaving
        if isinstance(node, ast.Return) and node.value:
            return self._expression(node.value, jumps.result, before)
        return before

    def _try(self, node: ast.Try | ast.TryStar, after: Demands) -> Demands:
        """A try statement. If a handler lets the program go on, each operation in it is a test."""
        matters, outer, jumps = self._matters, self._handlers, self._jumps
        final = self._block(node.finalbody, after)
        # A jump out of the body runs the final block first.
        self._jumps = [
            j._replace(
                leaving=self._block(node.finalbody, j.leaving),
                repeating=self._block(node.finalbody, j.repeating),
            )
            for j in jumps
        ]
        catching = [handler for handler in node.handlers if _goes_on(handler)]
        handlers = _NOTHING.union(*(self._block(handler.body, final) for handler in catching))
        rest = self._block(node.orelse, final)
        before = self._block(node.body, rest)
        if catching and self._matters > matters:
            self._handlers = handlers | (outer or _NOTHING)
            before = self._block(node.body, rest)
            self._handlers = outer
        self._jumps = jumps
        return before | handlers

    def _update(self, node: ast.AugAssign, after: Demands) -> Demands:
        """An augmented assignment, which may work in place."""
        contents = [place.extended(ANY_ITEM) for place in self.outline.places(node.target)]
        in_place = of.effect_of_store(self.outline, contents, after)
        needs, before = self._target(node.target, after)
        if not needs and not in_place:
            return self._all([node.target, node.value], NONE, after)
        self._matters += 1
        is_joined = isinstance(node.op, ast.Add) and needs <= LENGTH and not in_place.needs
        before |= after | of.naming_for(needs | in_place.needs)
        return self._all([node.target, node.value], LENGTH if is_joined else VALUE, before)

    def _target(self, node: ast.expr, after: Demands) -> tuple[Needs, Demands]:
        """The needs on what is assigned to a target, and the demands before that."""
        if isinstance(node, ast.Name):
            needs, before = of.taken(after, self.outline.variable(node))
            self._matters += bool(needs)
            return needs, before
        if isinstance(node, ast.Tuple | ast.List):
            is_regular = not any(isinstance(part, ast.Starred) for part in node.elts)
            needs = NONE if self._handlers is None else LENGTH
            for place, part in reversed(list(enumerate(node.elts))):
                more, after = self._target(
                    part.value if isinstance(part, ast.Starred) else part, after
                )
                if is_regular:
                    needs |= {need.behind(PathLink(False, place)) for need in more}
                elif more:
                    needs, after = needs | VALUE, after | of.naming_for(more)
            return needs, after
        assert isinstance(node, ast.Attribute | ast.Subscript)
        index = node.slice if isinstance(node, ast.Subscript) else None
        link = (
            PathLink(True, node.attr) if isinstance(node, ast.Attribute) else link_for(node.slice)
        )
        effect, before = self._store(node.value, link, after)
        needs = effect.needs
        if isinstance(index, ast.Slice) and effect:
            needs, before = VALUE, before | of.naming_for(needs)
        if index:
            before = self._key(index, effect._replace(needs=needs), before)
        return needs, before

    def _store(self, base: ast.expr, link: PathLink, after: Demands) -> tuple[of.Effect, Demands]:
        """The effect of a store into an object, and the demands before the object is found."""
        slots = [place.extended(link) for place in self.outline.places(base)]
        effect = of.effect_of_store(self.outline, slots, after)
        self._matters += bool(effect)
        if effect:  # Which object it is matters too.
            indices = [part.slice for part in ast.walk(base) if isinstance(part, ast.Subscript)]
            after = self._all(indices, VALUE, after)
        return effect, self._expression(base, NONE, after)

    def _key(self, key: ast.expr, effect: of.Effect, after: Demands) -> Demands:
        is_demanded = effect.needs or self._handlers is not None
        if effect and not is_demanded:
            self.keys.add(key)
        return self._expression(key, VALUE if is_demanded else NONE, after)

    # Expressions

    def _all(self, nodes: Sequence[ast.expr], needs: Needs, after: Demands) -> Demands:
        for node in reversed(nodes):
            after = self._expression(node, needs, after)
        return after

    def _computed(self, operands: Sequence[ast.expr], needs: Needs, after: Demands) -> Demands:
        """An operation whose result may depend on all of its operands."""
        is_demanded = needs or self._handlers is not None
        return self._all(operands, VALUE if is_demanded else NONE, after | of.naming_for(needs))

    def _expression(self, node: ast.expr, needs: Needs, after: Demands) -> Demands:
        match node:
            case ast.Name():
                return after | of.on(self.outline.variable(node), needs)
            case ast.Constant(value):
                return after | of.naming(value) if needs & PEER and value is not None else after
            case ast.Attribute(base, name):
                return self._expression(base, _behind(needs, PathLink(True, name)), after)
            case ast.Subscript(base, index) if not isinstance(index, ast.Slice | ast.Tuple):
                can_fail = self._handlers is not None
                after = self._expression(index, VALUE if needs or can_fail else NONE, after)
                needs = _behind(needs, link_for(index)) | (VALUE if can_fail else NONE)
                return self._expression(base, needs, after)
            case ast.Tuple(items) | ast.List(items) if not _has_star(items):
                for place, item in reversed(list(enumerate(items))):
                    after = self._expression(item, of.of_item(needs, place), after)
                return after
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                for key, item in reversed(list(zip(keys, values))):
                    assert isinstance(key, ast.Constant)
                    after = self._expression(item, of.of_item(needs, key.value), after)
                return after
            case ast.Compare(left, [test], [right]) if needs and self._handlers is None:
                return self._comparison(left, type(test).__name__, right, after)
            case ast.UnaryOp(ast.Not(), operand):
                return self._expression(operand, needs and TRUTH, after)
            case ast.BoolOp(kind, [first, *others]):
                counts = self._matters, self._failures
                rest = ast.BoolOp(kind, others) if len(others) > 1 else others[0]
                before = after | self._expression(rest, needs, after)
                needs |= TRUTH if needs else self._of_test(first, *counts)
                return self._expression(first, needs, before)
            case ast.IfExp(test, body, orelse):
                counts = self._matters, self._failures
                before = self._expression(body, needs, after) | self._expression(
                    orelse, needs, after
                )
                return self._expression(
                    test, TRUTH if needs else self._of_test(test, *counts), before
                )
            case ast.NamedExpr(target, value):
                more, before = self._target(target, after)
                return self._expression(value, needs | more, before)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node, needs, after)
            case ast.Lambda() | ast.Yield() | ast.YieldFrom() | ast.Await() if needs:
                return after | of.unfollowed(node.lineno, "a function as a value")
            case ast.Lambda():
                return after
            case ast.Call():
                return self._call(node, needs, after)
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        return self._computed(parts, needs, after)

    def _comparison(self, left: ast.expr, test: str, right: ast.expr, after: Demands) -> Demands:
        for operand, other, name in ((left, right, test), (right, left, _FLIPPED.get(test, test))):
            if test not in ("In", "NotIn") and (constant := self.outline.constant(other)):
                return self._expression(operand, frozenset({Need((), name, constant.value)}), after)
        return self._all([left, right], VALUE, after)

    def _comprehension(
        self,
        node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp,
        needs: Needs,
        after: Demands,
    ) -> Demands:
        """Analyse a comprehension as loops, whose variables hide the others of their names."""
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        names = [n for g in node.generators for n in ast.walk(g.target) if isinstance(n, ast.Name)]
        own = set(map(self.outline.variable, names))
        shadowed = frozenset(demand for demand in after if demand.variable in own)
        element = ast.copy_location(_Element(), node)
        element.parts, element.needs = parts, needs and VALUE
        body: list[ast.stmt] = [element]
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                body = [ast.copy_location(ast.If(test, body, []), node)]
            clause = ast.copy_location(_Clause(), node)
            clause.generator, clause.body = generator, body
            body = [clause]
        blocking = self._blocking
        before = self._block(body, after - shadowed) | shadowed | of.naming_for(needs)
        if self._blocking > blocking and needs:
            before |= of.unfollowed(node.lineno, "a comprehension that receives what matters")
        return before

    def _call(self, node: ast.Call, needs: Needs, after: Demands) -> Demands:
        function = node.func
        if isinstance(function, ast.IfExp):
            calls = [
                ast.Call(f, node.args, node.keywords) for f in (function.body, function.orelse)
            ]
            either = ast.IfExp(function.test, *(ast.copy_location(call, node) for call in calls))
            return self._expression(either, needs, after)
        method = function.attr if isinstance(function, ast.Attribute) else ""
        is_mpi = (
            method in TRANSFER_METHODS or method in COLLECTIVE_METHODS or method in _ON_REQUESTS
        )
        callees = self.outline.callees(function)
        if not callees and not is_mpi:
            return self._library(node, needs, after)
        blocking, waits_later = self._blocking, self._waits_later
        ways = [self._inlined(node, callee, needs, after) for callee in callees]
        if is_mpi:
            ways.append(self._mpi(node, method, needs, after))
        elif method:  # It may also be a method of that name of a list's or the like.
            ways.append(self._library(node, NONE, after) if _is_common(method) else _NOTHING)
        before = _NOTHING.union(*ways)
        is_send = method in TRANSFER_METHODS and TRANSFER_METHODS[method].row.action == "send"
        if self._blocking > blocking and needs and waits_later and not is_send:
            before |= of.unfollowed(node.lineno, "two calls that wait")
        return before

    def _blocks_here(self, node: ast.Call, after: Demands) -> None:
        self._blocking += 1
        self._waits_later = True
        for line in _lines(node):
            self.demands[line] = self.demands.get(line, _NOTHING) | after

    def _body(self, function: Function, needs: Needs, after: Demands) -> Demands:
        matters = self._matters
        self._jumps.append(_Jumps(function, after, result=needs))
        before = self._block(function.body, after)
        self._jumps.pop()
        if self._matters > matters:
            self.mattering.add(function)
        return before

    def _inlined(self, node: ast.Call, callee: Function, needs: Needs, after: Demands) -> Demands:
        arguments = self.outline.arguments(node, callee)
        is_recursive = any(jumps.owner is callee for jumps in self._jumps)
        if is_recursive or not is_plain(callee):
            is_needed = needs or callee in self.mattering
            doubt = of.unfollowed(node.lineno, "a call that cannot be followed")
            return self._computed(_arguments(node), needs, after | doubt if is_needed else after)
        leaving = after
        if callee.name == "__init__":
            leaving |= of.on(self.outline.variable(callee.args.args[0]), needs)
        blocking = self._blocking
        inside = self._body(callee, NONE if callee.name == "__init__" else needs, leaving)
        if self._blocking > blocking:
            self._blocks_here(node, _NOTHING)
        before = frozenset(demand for demand in inside if demand.variable.scope is not callee)
        if arguments is None:
            all_needs = frozenset(demand.need for demand in inside - before)
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            return self._computed([*receiver, *_arguments(node)], all_needs, before)
        for parameter, argument in reversed(arguments.items()):
            before = self._expression(argument, of.taken(inside, parameter)[0], before)
        return before

    def _library(self, node: ast.Call, needs: Needs, after: Demands) -> Demands:
        """A call of anything but MPI's communication and the script's own functions."""
        function, arguments = node.func, _arguments(node)
        name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
        builtin = self.outline.builtin(function)
        if name in _REFLECTING:
            raise NotShown(f"line {node.lineno} calls {name}")
        if name in _EXITS:
            self._failures += 1
            self._matters += _may_end_well(node)
        if isinstance(function, ast.Attribute) and name in _GETTERS:
            field = PathLink(True, _GETTERS[name])
            return self._expression(function.value, _behind(needs, field), after)
        if len(arguments) == 1 and builtin in ("len", "bool"):
            return self._all(arguments, needs and (LENGTH if builtin == "len" else TRUTH), after)
        if len(arguments) == 1 and builtin == "int" and needs == PEER:
            return self._all(arguments, PEER, after)
        is_copy = name == "array" or builtin in ("list", "tuple")
        if is_copy and node.args and needs and all(len(need.path) == 1 for need in needs):
            return self._expression(arguments[0], needs, self._all(arguments[1:], VALUE, after))
        if isinstance(function, ast.Attribute) and not self.outline.is_imported(function):
            return self._method(node, function, needs, after)
        changed = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
        for base in changed + node.args[: name in _CHANGING]:
            effect, after = self._store(base, ANY_ITEM, after)
            needs |= effect.needs | (VALUE if effect else NONE)
        return self._expression(function, needs and VALUE, self._computed(arguments, needs, after))

    def _method(
        self, node: ast.Call, function: ast.Attribute, needs: Needs, after: Demands
    ) -> Demands:
        base, name, arguments = function.value, function.attr, _arguments(node)
        if name in _READING or name.startswith(("Get_", "Is_")):
            return self._computed([base, *arguments], needs, after)
        if name in _REMOVING:
            wanted = _behind(needs, ANY_ITEM) if name in ("pop", "popleft") else needs and VALUE
            can_fail = self._handlers is not None
            after = self._expression(base, wanted | (LENGTH if can_fail else NONE), after)
        effect, before = self._store(base, ANY_ITEM, after)
        if name in _ADDING and not needs and len(arguments) == 1:
            if name == "add" and not effect.needs:
                return self._key(arguments[0], effect, before)
            return self._expression(arguments[0], effect.needs, before)
        if name in _REMOVING:
            for argument in reversed(arguments):
                before = self._key(argument, effect, before | of.naming_for(effect.needs))
            return before
        needs |= effect.needs | (VALUE if effect else NONE)
        return self._computed([base, *arguments], needs, before)

    # Calls of MPI

    def _mpi(self, node: ast.Call, name: str, needs: Needs, after: Demands) -> Demands:
        assert isinstance(node.func, ast.Attribute)
        owner = node.func.value
        self._matters += 1
        for line in _lines(node):
            self.methods[line].add(name)
        method = TRANSFER_METHODS.get(name) or COLLECTIVE_METHODS.get(name)
        if method is None:
            self._blocks_here(node, after)
            requests = [] if self.outline.is_imported(owner) else [owner]
            return self._all([*requests, *node.args[:1]], VALUE, after)
        if _has_star(node.args) or any(keyword.arg is None for keyword in node.keywords):
            raise NotShown(f"line {node.lineno} unpacks the arguments of {name}")
        given = dict(zip(method.parameters, node.args))
        given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
        is_collective = name in COLLECTIVE_METHODS
        is_send = not is_collective and TRANSFER_METHODS[name].row.action == "send"
        wanted = _behind(needs, DATA) if method.is_pickled and not is_send else NONE
        if buffer := given.get(method.filled or ""):
            more, after = self._filled(buffer, after, is_whole=not is_collective)
            wanted |= _behind(more, DATA)
        if status := given.get("status"):
            more, after = self._reported(status, after)
            wanted |= more
        if is_collective and wanted:
            after |= of.naming() if "bcast" not in name.lower() else of.naming_for(wanted)
            wanted = _behind(VALUE, DATA)
        for line in _lines(node):
            self.received[line] |= wanted
        self._blocks_here(node, after)
        sent = self.sent(_lines(node))
        for parameter, argument in reversed(given.items()):
            is_payload = parameter == method.parameters[0] and (is_collective or "dest" in given)
            if is_payload or (is_collective and parameter == "recvbuf"):
                after = self._payload(argument, _part(sent, DATA), method.is_pickled, after)
            elif parameter == "sendtag" or (parameter == "tag" and is_send):
                after = self._expression(argument, _part(sent, TAG), after)
            elif parameter in ("dest", "source", "root"):
                after = self._expression(argument, PEER, after)
            else:
                is_envelope = parameter in ("tag", "recvtag", "op")
                after = self._expression(argument, VALUE if is_envelope else NONE, after)
        return self._expression(owner, VALUE, after)

    def _payload(self, node: ast.expr, needs: Needs, is_pickled: bool, after: Demands) -> Demands:
        if is_pickled or not isinstance(node, ast.List | ast.Tuple):
            return self._expression(node, needs, after)
        if len(node.elts) > 2:
            return self._computed(node.elts, needs, after)
        return self._all(node.elts[:1], needs, self._all(node.elts[1:], needs and VALUE, after))

    def _filled(self, spec: ast.expr, after: Demands, is_whole: bool) -> tuple[Needs, Demands]:
        """The needs on what arrives in a buffer. The search checks that a message fills it all."""
        items = spec.elts if isinstance(spec, ast.List | ast.Tuple) else [spec]
        own, others = NONE, after
        if is_whole and isinstance(items[0], ast.Name) and len(items) <= 2:
            variable = self.outline.variable(items[0])
            own, others = of.taken(after, variable)
            others |= of.on(variable, own & LENGTH)
            own -= LENGTH
        effect, before = self._store(items[0], ANY_ITEM, others)
        is_simple = all(len(need.path) == 1 and not need.path[0].is_attribute for need in own)
        if effect.needs or not is_simple:
            return VALUE, self._all(items[1:], VALUE, before | of.naming_for(own | effect.needs))
        return own, before

    def _reported(self, status: ast.expr, after: Demands) -> tuple[Needs, Demands]:
        """The needs on a message that follow from those on its status."""
        found = {}
        for name in ("source", "tag", "count"):
            slots = [place.extended(PathLink(True, name)) for place in self.outline.places(status)]
            found[name] = of.effect_of_store(self.outline, slots, after).needs
        if isinstance(status, ast.Name):
            after = of.taken(after, self.outline.variable(status))[1]
        if found["source"] - PEER:
            after |= of.naming()
        return _behind(found["tag"], TAG) | _behind(found["count"] and VALUE, DATA), after


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _behind(needs: Needs, link: PathLink) -> Needs:
    return frozenset(need.behind(link) for need in needs)


def _part(needs: Needs, link: PathLink) -> Needs:
    return frozenset(need._replace(path=need.path[1:]) for need in needs if need.path[0] == link)


def _arguments(node: ast.Call) -> list[ast.expr]:
    return [*node.args, *(keyword.value for keyword in node.keywords)]


def _has_star(items: Sequence[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def _is_common(method: str) -> bool:
    return any(hasattr(kind, method) for kind in (list, dict, set))


def _may_end_well(exit: ast.Call) -> bool:
    """Whether a call that ends the rank may do so without a finding."""
    if isinstance(exit.func, ast.Attribute) and exit.func.attr == "Abort":
        return False
    return not (exit.args and isinstance(exit.args[0], ast.Constant) and exit.args[0].value)


def _goes_on(handler: ast.ExceptHandler) -> bool:
    """Whether a handler may catch an error of the program's without failing itself."""
    match handler.type, handler.body[-1]:
        case (ast.Name("KeyboardInterrupt"), _) | (_, ast.Raise(None)):
            return False
        case _, ast.Expr(ast.Call(ast.Attribute(_, name)) as call) if name in _EXITS:
            return _may_end_well(call)
    return True
