"""What the later calls of MPI demand of the variables, at each call of MPI in a script.

This is a backward analysis of live variables, in which a variable is live only if it can decide
whether a call is made, or its communicator, peer or tag. Each method takes the demands after a
piece of code and returns those before it. Code that makes such a call or changes a demanded
variable *matters*, and so does the test of any branch or loop around it. The script's functions are
followed into at each call. `mpi_calls` and `library_calls` have the rules for all other calls.

Two kinds of expression are left to be *witnessed*, which means that the search checks that they
have the same values in all runs: the tests that guard a failure, and the keys of a container whose
length is all that is demanded.
"""

import ast
from collections.abc import Sequence
from typing import NamedTuple

from mpiad.mpi_table import TRANSFER_METHODS
from mpiad.verifier.farms import library_calls, mpi_calls
from mpiad.verifier.farms import needs as of
from mpiad.verifier.farms.mpi_calls import LineFacts, MpiCalls
from mpiad.verifier.farms.needs import (
    LENGTH,
    NONE,
    NOTHING,
    PEER,
    TRUTH,
    VALUE,
    Demands,
    Need,
    Needs,
    behind,
)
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
from mpiad.verifier.farms.walk import BackwardWalk, arguments_of, has_star

_MOST_VISITS = 300_000
_FLIPPED = {"Lt": "Gt", "LtE": "GtE", "Gt": "Lt", "GtE": "LtE"}


class _Jumps(NamedTuple):
    """Where a loop's or a function's jumps lead."""

    owner: ast.AST
    leaving: Demands  # For break and return.
    repeating: Demands = NOTHING
    result: Needs = NONE


class _Element(ast.stmt):
    """The innermost statement of a comprehension that is written as loops."""

    parts: Sequence[ast.expr]
    needs: Needs


class _Clause(ast.stmt):
    """One of the loops of such a comprehension."""

    generator: ast.comprehension
    body: Sequence[ast.stmt]


class Analysis(BackwardWalk):
    def __init__(self, outline: ScriptOutline, facts: LineFacts) -> None:
        super().__init__(outline)
        self.calls = MpiCalls(self, facts)
        self.mattering: set[ast.AST] = set()  # Loops and functions.
        self._visits = 0
        self._jumps: list[_Jumps] = []
        known = -1
        while known < self._size():
            known = self._size()
            self._block(outline.tree.body, NOTHING)
        self._check_escaping()

    def _size(self) -> int:
        """How much is known that a pass reads as well as adds to."""
        return len(self.mattering) + sum(map(len, self.calls.received.values()))

    def _check_escaping(self) -> None:
        demanded = NOTHING.union(*self.calls.demands.values())
        tests, keys = set(self.tests), set(self.keys)
        for function in set(self.outline.escaping()):
            after = frozenset(demand for demand in demanded if demand.variable.scope != function)
            matters = self.matters
            if isinstance(function, ast.Lambda):
                self.expression(function.body, NONE, after)
            else:
                self._body(function, NONE, after)
            if self.matters > matters:
                raise NotShown(f"the function on line {function.lineno} may run unseen")
        self.tests, self.keys = tests, keys  # A hook would upset a compiler such as numba.

    # Statements

    def _block(self, statements: Sequence[ast.stmt], after: Demands) -> Demands:
        for statement in reversed(statements):
            self._visits += 1
            if self._visits > _MOST_VISITS:
                raise NotShown("the script's loops and calls nest too deeply")
            waits_later, self.calls.waits_later = self.calls.waits_later, False
            after = self._statement(statement, after) | (self.handlers or NOTHING)
            self.calls.waits_later = waits_later
            if not hasattr(statement, "body"):
                self._note(statement, after)
        return after

    def _note(self, node: ast.stmt | ast.expr, before: Demands) -> Demands:
        return self.calls.note(node, before) if self._waits_with_operands(node) else before

    def _waits_with_operands(self, node: ast.AST) -> bool:
        """Whether a rank may wait in a statement while some of its values are in no variable.

        That is not so in a plain call of the script's, whose arguments are in the callee's.
        """
        match node:
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                return self._waits_with_operands(value)
            case ast.Assign(targets, value):
                return self.calls.blocks_within(targets) or self._waits_with_operands(value)
            case ast.IfExp(test, body, orelse):
                return any(map(self._waits_with_operands, (test, body, orelse)))
            case ast.Call(function) if getattr(function, "attr", "") not in mpi_calls.METHODS:
                return self.calls.blocks_within(ast.iter_child_nodes(node))
            case _Element():
                return self.calls.blocks_within(node.parts)
        return self.calls.blocks_within([node])

    def _header(self, node: ast.expr, needs: Needs, after: Demands) -> Demands:
        self.calls.waits_later = False
        return self._note(node, self.expression(node, needs, after))

    def _statement(self, node: ast.stmt, after: Demands) -> Demands:
        match node:
            case ast.Expr(value):
                return self.expression(value, NONE, after)
            case ast.Assign(targets, value):
                needs = NONE
                for target in reversed(targets):
                    more, after = self._target(target, after)
                    needs |= more
                return self.expression(value, needs, after)
            case ast.AnnAssign(target, _, ast.expr() as value):
                return self.expression(value, *self._target(target, after))
            case ast.AugAssign():
                return self._update(node, after)
            case ast.Delete(targets):
                for target in targets:
                    _, after = self._target(target, after)
                return after
            case ast.If(test, body, orelse):
                counts = self.matters, self.failures
                before = self._block(body, after) | self._block(orelse, after)
                return self._header(test, self._of_test(test, *counts), before)
            case ast.While() | ast.For():
                return self._loop(node, node.body, self._block(node.orelse, after), after)
            case ast.Break() | ast.Continue() | ast.Return():
                return self._jump(node, after)
            case ast.Assert(test) if self.handlers is None:
                self.failures += 1
                self.tests.add(test)
                return self.expression(test, NONE, after)
            case ast.Assert(test):
                self.matters += 1
                return self.expression(test, TRUTH, after)
            case ast.Raise(error):
                is_exit = error is not None and "SystemExit" in ast.dump(error)
                self.failures += 1
                self.matters += is_exit or self.handlers is not None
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
                    after = self.all([*parts, *filter(None, [case.guard])], VALUE, after)
                return self._header(subject, VALUE, after)
            case _Element():
                self.matters += bool(node.needs)
                return self.all(node.parts, node.needs, after)
            case _Clause():
                return self._loop(node.generator, node.body, after, after)
            case ast.ClassDef():
                return after | self._block(node.body, after)
        return after

    def _of_test(self, test: ast.expr, matters: int, failures: int) -> Needs:
        """The needs on a test, given the counts from before the code that it guards was visited."""
        if self.matters > matters:
            return TRUTH
        if self.failures > failures:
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
        head: Demands = NOTHING
        while True:
            matters, failures = self.matters, self.failures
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
            if self.matters > matters:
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
        self.matters += jumps.owner in self.mattering or bool(jumps.result)
        before = jumps.repeating if isinstance(node, ast.Continue) else jumps.leaving
        if isinstance(node, ast.Return) and node.value:
            return self.expression(node.value, jumps.result, before)
        return before

    def _try(self, node: ast.Try | ast.TryStar, after: Demands) -> Demands:
        """A try statement. If a handler lets the program go on, each operation in it is a test."""
        matters, outer, jumps = self.matters, self.handlers, self._jumps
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
        handlers = NOTHING.union(*(self._block(handler.body, final) for handler in catching))
        rest = self._block(node.orelse, final)
        before = self._block(node.body, rest)
        if catching and self.matters > matters:
            self.handlers = handlers | (outer or NOTHING)
            before = self._block(node.body, rest)
            self.handlers = outer
        self._jumps = jumps
        return before | handlers

    def _update(self, node: ast.AugAssign, after: Demands) -> Demands:
        """An augmented assignment, which may work in place."""
        contents = [place.extended(ANY_ITEM) for place in self.outline.places(node.target)]
        in_place = of.effect_of_store(self.outline, contents, after)
        needs, before = self._target(node.target, after)
        if not needs and not in_place:
            return self.all([node.target, node.value], NONE, after)
        self.matters += 1
        is_joined = isinstance(node.op, ast.Add) and needs <= LENGTH and not in_place.needs
        before |= after | of.naming_for(needs | in_place.needs)
        return self.all([node.target, node.value], LENGTH if is_joined else VALUE, before)

    def _target(self, node: ast.expr, after: Demands) -> tuple[Needs, Demands]:
        """The needs on what is assigned to a target, and the demands before that."""
        if isinstance(node, ast.Name):
            needs, before = of.taken(after, self.outline.variable(node))
            self.matters += bool(needs)
            return needs, before
        if isinstance(node, ast.Tuple | ast.List):
            is_regular = not any(isinstance(part, ast.Starred) for part in node.elts)
            needs = NONE if self.handlers is None else LENGTH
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
        effect, before = self.store(node.value, link, after)
        needs = effect.needs
        if isinstance(index, ast.Slice) and effect:
            needs, before = VALUE, before | of.naming_for(needs)
        if index:
            before = self.key(node.value, index, effect._replace(needs=needs), before)
        return needs, before

    # Expressions

    def expression(self, node: ast.expr, needs: Needs, after: Demands) -> Demands:
        if (listed := self.rosters.listing(node, needs)) is not None:
            return after | listed
        match node:
            case ast.Name():
                return after | of.on(self.outline.variable(node), needs)
            case ast.Constant(value):
                return after | of.naming(value) if needs & PEER and value is not None else after
            case ast.Attribute(base, name):
                return self.expression(base, behind(needs, PathLink(True, name)), after)
            case ast.Subscript(base, index) if not isinstance(index, ast.Slice | ast.Tuple):
                can_fail = self.handlers is not None
                on_index = self.on_keys_of(base) if needs or can_fail else NONE
                after = self.expression(index, on_index, after)
                needs = behind(needs, link_for(index)) | (VALUE if can_fail else NONE)
                return self.expression(base, needs, after)
            case ast.Tuple(items) | ast.List(items) if not has_star(items):
                for place, item in reversed(list(enumerate(items))):
                    after = self.expression(item, of.of_item(needs, place), after)
                return after
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                for key, item in reversed(list(zip(keys, values))):
                    assert isinstance(key, ast.Constant)
                    after = self.expression(item, of.of_item(needs, key.value), after)
                return after
            case ast.Compare(left, [test], [right]) if needs and self.handlers is None:
                return self._comparison(left, type(test).__name__, right, after)
            case ast.UnaryOp(ast.Not(), operand):
                return self.expression(operand, needs and TRUTH, after)
            case ast.BoolOp(kind, [first, *others]):
                counts = self.matters, self.failures
                rest = ast.BoolOp(kind, others) if len(others) > 1 else others[0]
                before = after | self.expression(rest, needs, after)
                needs |= TRUTH if needs else self._of_test(first, *counts)
                return self.expression(first, needs, before)
            case ast.IfExp(test, body, orelse):
                counts = self.matters, self.failures
                before = self.expression(body, needs, after) | self.expression(orelse, needs, after)
                return self.expression(
                    test, TRUTH if needs else self._of_test(test, *counts), before
                )
            case ast.NamedExpr(target, value):
                more, before = self._target(target, after)
                return self.expression(value, needs | more, before)
            case ast.DictComp() if needs and self.rosters.is_filled_by(node):
                return self._comprehension(node, needs, after | of.naming())
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node, needs, after)
            case ast.Lambda() | ast.Yield() | ast.YieldFrom() | ast.Await() if needs:
                return after | of.unfollowed(node.lineno, "a function as a value")
            case ast.Lambda():
                return after
            case ast.Call():
                return self._call(node, needs, after)
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        return self.computed(parts, needs, after)

    def _comparison(self, left: ast.expr, test: str, right: ast.expr, after: Demands) -> Demands:
        for operand, other, name in ((left, right, test), (right, left, _FLIPPED.get(test, test))):
            if test not in ("In", "NotIn") and (constant := self.outline.constant(other)):
                return self.expression(operand, frozenset({Need((), name, constant.value)}), after)
        return self.all([left, right], VALUE, after)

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
        blocking = self.calls.blocking
        before = self._block(body, after - shadowed) | shadowed | of.naming_for(needs)
        if self.calls.blocking > blocking and needs:
            before |= of.unfollowed(node.lineno, "a comprehension that receives what matters")
        return before

    def _call(self, node: ast.Call, needs: Needs, after: Demands) -> Demands:
        function = node.func
        if isinstance(function, ast.IfExp):
            calls = [
                ast.Call(f, node.args, node.keywords) for f in (function.body, function.orelse)
            ]
            either = ast.IfExp(function.test, *(ast.copy_location(call, node) for call in calls))
            return self.expression(either, needs, after)
        method = function.attr if isinstance(function, ast.Attribute) else ""
        is_mpi = method in mpi_calls.METHODS
        callees = self.outline.callees(function)
        if not callees and not is_mpi:
            return library_calls.before(self, node, needs, after)
        blocking, waits_later = self.calls.blocking, self.calls.waits_later
        ways = [self._inlined(node, callee, needs, after) for callee in callees]
        if is_mpi:
            ways.append(self.calls.before(node, method, needs, after))
        elif _is_common(method):  # It may also be that of a list or the like.
            ways.append(library_calls.before(self, node, NONE, after))
        before = NOTHING.union(*ways)
        is_send = method in TRANSFER_METHODS and TRANSFER_METHODS[method].row.action == "send"
        if self.calls.blocking > blocking and needs and waits_later and not is_send:
            before |= of.unfollowed(node.lineno, "two calls that wait")
        return before

    def _body(self, function: Function, needs: Needs, after: Demands) -> Demands:
        matters = self.matters
        self._jumps.append(_Jumps(function, after, result=needs))
        before = self._block(function.body, after)
        self._jumps.pop()
        if self.matters > matters:
            self.mattering.add(function)
        return before

    def _inlined(self, node: ast.Call, callee: Function, needs: Needs, after: Demands) -> Demands:
        arguments = self.outline.arguments(node, callee)
        is_recursive = any(jumps.owner is callee for jumps in self._jumps)
        if is_recursive or not is_plain(callee):
            is_needed = needs or callee in self.mattering
            doubt = of.unfollowed(node.lineno, "a call that cannot be followed")
            return self.computed(arguments_of(node), needs, after | doubt if is_needed else after)
        leaving = after
        if callee.name == "__init__":
            leaving |= of.on(self.outline.variable(callee.args.args[0]), needs)
        blocking = self.calls.blocking
        inside = self._body(callee, NONE if callee.name == "__init__" else needs, leaving)
        if self.calls.blocking > blocking:
            self.calls.blocks_at(node)
        before = frozenset(demand for demand in inside if demand.variable.scope is not callee)
        if arguments is None:
            all_needs = frozenset(demand.need for demand in inside - before)
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            return self.computed([*receiver, *arguments_of(node)], all_needs, before)
        for parameter, argument in reversed(arguments.items()):
            before = self.expression(argument, of.taken(inside, parameter)[0], before)
        return before


def _is_common(method: str) -> bool:
    return any(hasattr(kind, method) for kind in (list, dict, set))


def _goes_on(handler: ast.ExceptHandler) -> bool:
    """Whether a handler may catch an error of the program's without failing itself."""
    match handler.type, handler.body[-1]:
        case (ast.Name("KeyboardInterrupt"), _) | (_, ast.Raise(None)):
            return False
        case _, ast.Expr(ast.Call(ast.Attribute(_, name)) as call) if name in library_calls.EXITS:
            return library_calls.may_end_well(call)
    return True
