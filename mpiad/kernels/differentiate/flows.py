"""The analyses of a kernel's form: shared memory, overwritten reads, and activity.

All of them ignore indices and the order within an outermost statement. That makes them sound for
any aliasing, at the price of saving a little more than is needed.
"""

from collections.abc import Iterable, Sequence

from mpiad.errors import Site
from mpiad.kernels.differentiate import slopes
from mpiad.kernels.form import (
    PRODUCT,
    Block,
    ElementStore,
    KernelFunction,
    KernelLoop,
    Kind,
    Let,
    SideEffect,
    Statement,
    Unknown,
    Var,
    moves_of,
    sliced,
    walk,
)


class Memories:
    """Arrays that may share memory have the same *memory*, which one of them stands for."""

    def __init__(self, function: KernelFunction, overlapping: Iterable[Sequence[Var]]) -> None:
        self._parents: dict[Var, Var] = {}
        statements = list(walk(function.body))
        moves = [
            pair for statement in statements for pair in moves_of(statement) if pair[0].is_array
        ]
        views = [
            (x.result, x.operands[0])
            for x in statements
            if isinstance(x, Let) and x.kind is Kind.VIEW
        ]
        for first, *others in (*overlapping, *moves, *views):
            for other in others:
                if self.of(other) != self.of(first):
                    self._parents[self.of(other)] = self.of(first)
        # The memories among whose arrays a branch or a loop chooses.
        self.moved = {self.of(array) for array, _ in moves}
        self.written: set[Var] = set()
        self.overwritten: set[Statement] = set()  # The reads that a write may follow.
        for outermost in reversed(function.body):
            inside = list(walk([outermost]))
            self.written.update(self.of(x.array) for x in inside if isinstance(x, ElementStore))
            self.overwritten.update(
                x for x in inside if not self.written.isdisjoint(self.read_by(x))
            )

    def of(self, x: Var) -> Var:
        """The memory of an array. A number stands for itself."""
        while x in self._parents:
            x = self._parents[x]
        return x

    def read_by(self, statement: Statement) -> list[Var]:
        if isinstance(statement, Let) and statement.kind in (Kind.LOAD, Kind.OPAQUE):
            return [self.of(x) for x in statement.operands if x.is_array]
        return []

    def read_in(self, block: Block) -> set[Var]:
        return {memory for statement in walk(block) for memory in self.read_by(statement)}

    def needed(
        self, block: Block, live: set[Var], read: set[Var], with_effects: bool = True
    ) -> Block:
        """The statements that the `live` variables and the `read` memories need.

        The memories that the kept statements read are added to that set.
        """

        def matters(x: Statement) -> bool:
            if isinstance(x, ElementStore):
                return self.of(x.array) in read
            return with_effects and isinstance(x, SideEffect)

        while True:
            known, kept = len(read), sliced(block, live, matters)
            read.update(self.read_in(kept))
            if len(read) == known:
                return kept


class VariableActivity:
    """Which variables need a derivative.

    A variable is *varied* if it depends on an active argument, and *active* if it also reaches a
    result. Making this raises `Unknown` if a varied one meets a function with no derivative.
    """

    def __init__(self, function: KernelFunction, memories: Memories, given: Iterable[Var]) -> None:
        statements, of = list(walk(function.body)), memories.of
        edges = [(of(a), of(b)) for statement in statements for a, b in _flows(statement)]
        varied = _closure(map(of, given), [(source, result) for result, source in edges])
        outputs = [
            *function.results,
            *(x for x in function.parameters if of(x) in memories.written),
        ]
        active = varied & _closure(map(of, outputs), edges)
        carries = (carry for x in statements if isinstance(x, KernelLoop) for carry in x.carries)
        # An active carry keeps its cotangent in that of its result, even if nothing reads that.
        active |= {of(carry.result) for carry in carries if of(carry.inner) in active}
        lets = [x for x in statements if isinstance(x, Let)]
        everything = [
            *function.parameters,
            *(x.result for x in lets),
            *(a for x in statements for a, _ in moves_of(x)),
        ]
        self.varied = {x for x in everything if of(x) in varied}
        self.active = {x for x in everything if of(x) in active}
        for let in lets:
            if not _is_understood(let) and not self.varied.isdisjoint(let.operands):
                raise Unknown(f"{let.rule} of active data", let.site)
        exits = (
            self._test([x], {x.count}) for x in statements if isinstance(x, KernelLoop) and x.again
        )
        # A test that may end a loop, as a solver's does.
        self.exit = next(filter(None, exits), None)
        flags = {x for x in function.results if x.dtype.kind == "b"}
        # The caller's branch on such a result would go unchecked at a tie, or at the end of its own
        # solver.
        if not self.exit and (site := self._test(function.body, flags)):
            raise Unknown("a test of active data as its result", site)

    def _test(self, block: Block, results: set[Var]) -> Site | None:
        """The line of a test of active data on which these results depend, if there is one."""
        lets = (x for x in walk(sliced(block, results)) if isinstance(x, Let))
        return next((let.site for let in lets if slopes.doubts(let, self.varied, 0)), None)


def _is_understood(let: Let) -> bool:
    """Whether it is known what a statement makes of its operands' derivatives."""
    if let.kind is Kind.OPAQUE:  # Integers, such as places or counts, have no derivative.
        return let.rule == PRODUCT or not let.result.is_inexact
    return let.kind is not Kind.NUMBER or slopes.is_known(let)


def _flows(statement: Statement) -> list[tuple[Var, Var]]:
    """Each variable that a statement sets, with a source of its derivative."""
    match statement:
        case Let(result, Kind.LOAD, _, [array, *_]):
            pairs = [(result, array)]
        case Let(result, Kind.NUMBER, _, operands) if slopes.has_slope(statement):
            pairs = [(result, x) for x in operands]
        case Let(result, Kind.OPAQUE, _, operands, _, rule) if rule == PRODUCT:
            pairs = [(result, x) for x in operands]
        case ElementStore(array, _, value):
            pairs = [(array, value)]
        case _:
            pairs = moves_of(statement)
    return [(a, b) for a, b in pairs if a.is_inexact and b.is_inexact]


def _closure(start: Iterable[Var], edges: Iterable[tuple[Var, Var]]) -> set[Var]:
    """The inexact variables that can be reached from `start`."""
    following: dict[Var, list[Var]] = {}
    for a, b in edges:
        following.setdefault(a, []).append(b)
    found = {x for x in start if x.is_inexact}
    pending = list(found)
    while pending:
        new = set(following.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
