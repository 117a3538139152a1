"""A kernel's adjoint: one function that runs forward as far as it has to, and then backward.

The reverse of a block begins by getting back those of its variables that the adjoint statements read. One that follows
from what is there anyway is computed again. Any other is popped from a list that the forward block appends to.
The forward sweep is only what those lists need, so a kernel that overwrites nothing that it reads has none.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mpiad.errors import Site
from mpiad.kernels import slopes, splitting
from mpiad.kernels.flows import Activity, Memories
from mpiad.kernels.form import (
    Block,
    Branch,
    Effect,
    Function,
    Kind,
    Let,
    Loop,
    Statement,
    Store,
    Var,
    results_of,
    sliced,
    walk,
)
from mpiad.kernels.twins import NOTES, Twins, line_number, twin
from mpiad.kernels.writing import conditional, definition, element, indented, lines, listed, upward
from mpiad.transform import Care


def _bar(x: Var) -> Var:
    return twin(x, "bar")


def _zero(x: Var) -> str:
    return "0j" if x.dtype.kind == "c" else "0.0"


class _Scope:
    """The reverse of one block, as it is being written."""

    def __init__(self, own: Iterable[Var]) -> None:
        self.own = dict.fromkeys(own)  # The variables that the block defines.
        self.started: set[Var] = set()  # Those of them that have a cotangent by now.
        self.reached: dict[Var, None] = {}  # The outer numbers whose cotangents it adds to.
        self.reads: set[Var] = set()
        self.lines: list[str] = []

    def write(self, line: str, reads: Iterable[Var] = ()) -> None:
        self.lines.append(line)
        self.reads.update(reads)

    def start(self, x: Var) -> None:
        if x not in self.own:
            self.reached[x] = None
        elif x not in self.started:
            self.started.add(x)
            self.write(f"{_bar(x)} = {_zero(x)}")

    def enclose(self, *inner: "_Scope") -> None:
        """Call it before their lines are written."""
        for scope in inner:
            self.reads |= scope.reads
            for x in scope.reached:
                self.start(x)


class Adjoint:
    """It takes the parameters, the cotangents of the `given` arrays, those of the active results, and a limit.

    It adds to the first kind in place. It returns the notes, whether its lists have stayed within the limit of bytes,
    and the cotangents of the `given` numbers.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        memories: Memories,
        activity: Activity,
        given: Sequence[Var],
        care: Care,
        sites: list[Site],
    ) -> None:
        self._memories, self._active, self._varied = memories, activity.active, activity.varied
        self._care, self._sites = care, sites
        self._saved: list[Var] = []
        self._rows: list[str] = []  # The lines that make the buffers of split loops.
        self._read: set[Var] = set()  # The memories whose contents are needed.
        body = Twins(activity.active, "bar").added(function.body)
        self._kept_whole = {
            x for array in activity.active if memories.of(array) in memories.moved for x in [_bar(array)]
        }
        scope, seeds = _Scope([*function.parameters, *_defined(body)]), []
        for number, result in enumerate(function.results):
            if result in self._active:
                seeds.append(seed := f"seed_{number}")
                if result.is_array:
                    scope.write(f"{_bar(result)} += {seed}", [_bar(result)])
                self._add(scope, result, seed)
        forward = self._through(scope, body, {})
        numbers = [x for x in given if not x.is_array]
        for x in numbers:
            scope.start(x)
        failure = f"return {listed([*NOTES, False, *map(_zero, numbers)])}"
        forward = self._limited(self._needed(forward, scope.reads), failure)
        self.reads = {x for x in function.parameters if not x.is_array or memories.of(x) in self._read}
        self.writes = {memories.of(x.array) for x in walk(forward) if isinstance(x, Store)}
        starts = [*(f"{note} = {start}" for note, start in NOTES.items()), "held = 0"]
        text = [*starts, *(f"{x}_saved = []" for x in self._saved), *lines(forward), *self._rows, *scope.lines]
        parameters = [*function.parameters, *(_bar(x) for x in given if x.is_array), *seeds, "limit"]
        self.source = definition(name, parameters, text, [*NOTES, True, *map(_bar, numbers)])

    def _needed(self, forward: Block, live: set[Var]) -> Block:
        def matters(statement: Statement) -> bool:
            is_read = isinstance(statement, Store) and self._memories.of(statement.array) in self._read
            return is_read or isinstance(statement, Effect)

        while True:
            known, block = len(self._read), sliced(forward, live, matters)
            self._note_reads(block)
            if len(self._read) == known:
                return block

    def _note_reads(self, block: Block) -> None:
        self._read.update(memory for statement in walk(block) for memory in self._memories.read_by(statement))

    def _limited(self, forward: Block, failure: str) -> Block:
        """Each pass of an outermost loop that saves something checks the limit."""
        sizes = [f"len({x}_saved) * {64 if x.is_array else x.dtype.itemsize}" for x in self._saved]
        check = Effect(f"if {' + '.join(['held', *sizes])} > limit:\n    {failure}")
        return [
            replace(x, body=[*x.body, check]) if isinstance(x, Loop) and any("_saved" in s for s in lines([x])) else x
            for x in forward
        ]

    def _add(self, scope: _Scope, x: Var, share: str, source: Var | None = None, reads: Iterable[Var] = ()) -> None:
        if x in self._active and not x.is_array:
            if x.dtype.kind == "f" and source and source.dtype.kind == "c":
                share = f"({share}).real"
            is_first = x in scope.own and x not in scope.started
            scope.started.add(x) if is_first else scope.start(x)
            scope.write(f"{_bar(x)} {'=' if is_first else '+='} {share}", reads)

    def _through(self, scope: _Scope, block: Block, buffers: dict[Let, str]) -> Block:
        """Write the adjoint statements, and return the forward block."""
        forward: Block = []
        tainted = self._tainted(block, ())
        for statement in reversed(block):
            match statement:
                case Branch():
                    forward.append(self._branch(scope, statement))
                case Loop():
                    forward.append(self._loop(scope, statement))
                case Store(array, indices, value):
                    forward.append(statement)
                    if array in self._active:
                        place = element(_bar(array), indices)
                        self._add(scope, value, place, array)
                        scope.write(f"{place} = 0", [_bar(array), *indices])
                case Let():
                    for text, reads in slopes.doubts(statement, self._varied, line_number(self._sites, statement.site)):
                        forward.append(Effect(text, reads)) if statement.result in tainted else scope.write(text, reads)
                    forward.append(statement)
                    if statement.result in scope.started:
                        self._pull(scope, statement, buffers.get(statement))
        return forward[::-1]

    def _pull(self, scope: _Scope, let: Let, buffer: str | None) -> None:
        bar = format(_bar(let.result))
        if buffer:
            scope.write(f"{buffer} = {bar}")
        elif let.kind is Kind.LOAD:
            array, *indices = let.operands
            scope.write(f"{element(_bar(array), indices)} += {bar}", [_bar(array), *indices])
        else:
            if kink := slopes.kink(let, f"{bar} != 0"):
                scope.write(*kink)
            for number, x in enumerate(let.operands):
                if x in self._active:
                    share, reads = slopes.product(let, number, bar, self._care)
                    self._add(scope, x, share, let.result, reads)

    def _branch(self, scope: _Scope, branch: Branch) -> Branch:
        inner, arms = [_Scope(_defined(arm)) for arm in branch.arms], []
        for number, (own, arm) in enumerate(zip(inner, branch.arms)):
            for result, values in branch.merges:
                if result in scope.started:
                    self._add(own, values[number], format(_bar(result)), result)
            arms.append(self._restored(own, self._through(own, arm, {}), ()))
        scope.enclose(*inner)
        for line in conditional(branch.test, *(own.lines for own in inner)):
            scope.write(line, [branch.test])
        return Branch(branch.test, arms, branch.merges)

    def _loop(self, scope: _Scope, loop: Loop) -> Loop:
        """The cotangent of a carry's result stands for the carry between the passes."""
        carried = [carry.inner for carry in loop.carries]
        carries = [c for c in loop.carries if c.inner in self._active and not c.inner.is_array]
        inner, saved = _Scope([*carried, *_defined(loop.body)]), len(self._saved)
        for carry in carries:
            self._add(inner, carry.next, format(_bar(carry.result)), carry.result)
        is_free = not carries and splitting.is_order_free(loop, self._memories, self._active)
        deferred = splitting.crowded_loads(loop, self._memories, self._active) if is_free else []
        buffers = {let: f"{let.result}_shares[{loop.index} - {loop.bounds[0]}]" for let in deferred}
        body = self._through(inner, loop.body, buffers)
        for carry in carries:
            inner.start(carry.inner)
            inner.write(f"{_bar(carry.result)} = {_bar(carry.inner)}")
        body = self._restored(inner, body, carried)
        for carry in carries:
            scope.start(carry.result)
        scope.enclose(inner)
        if inner.lines:
            deferred = [let for let in deferred if let.result in inner.started]
            for let in deferred:
                row, size = f"{let.result}_shares", f"{loop.bounds[1]} - {loop.bounds[0]}"
                self._rows.append(f"{row} = np.empty(0, np.{_bar(let.result).dtype})")
                scope.lines += [f"if len({row}) < {size}:", f"    {row} = np.empty({size}, {row}.dtype)"]
            head = upward(loop) if is_free and len(self._saved) == saved else _downward(loop)
            scope.write(head, [*(loop.bounds if loop.bounds[1:] else ()), *[loop.count] * bool(loop.again)])
            scope.lines += indented(inner.lines)
            for let in deferred:
                array, *indices = let.operands
                places = lines(sliced(loop.body, reads := set(indices)))
                scope.write(upward(loop), [_bar(array), *reads])
                scope.lines += indented([*places, f"{element(_bar(array), indices)} += {buffers[let]}"])
        for carry in carries:
            self._add(scope, carry.first, format(_bar(carry.result)), carry.result)
        scope.reads.difference_update(inner.own)
        return replace(loop, body=body)

    def _is_lost(self, statement: Statement) -> bool:
        """Whether the reverse sweep cannot simply run it again."""
        if not isinstance(statement, Let):
            return any(x.is_array for x in results_of(statement))
        result = statement.result
        if statement.kind is Kind.NEW:
            return result in self._kept_whole or self._memories.of(result) in self._memories.written
        return statement.kind is Kind.OPAQUE or statement in self._memories.overwritten

    def _tainted(self, block: Block, carried: Iterable[Var]) -> set[Var]:
        """The block's variables that can only be had if something is saved."""
        tainted = set(carried)
        for statement in block:
            for result in results_of(statement):
                needed = sliced([statement], live := {result})
                if any(map(self._is_lost, walk(needed))) or not tainted.isdisjoint(live):
                    tainted.add(result)
        return tainted

    def _restored(self, scope: _Scope, block: Block, carried: Sequence[Var]) -> Block:
        """Begin the reverse block by getting back what it reads, and return the forward one with what that takes."""
        reads, tainted, saved, again = scope.reads, self._tainted(block, carried), [], list[Statement]()
        for statement in reversed(block):
            wanted = [x for x in results_of(statement) if x in reads]
            needed = sliced([statement], live := set(wanted))
            is_a_view = isinstance(statement, Let) and statement.kind in (Kind.VIEW, Kind.NEW)
            if any(map(self._is_lost, walk(needed))) or (tainted & live - reads and not is_a_view):
                saved += wanted
            else:
                again[:0] = needed
                reads.update(live.difference(_within(needed)))
        saved += [x for x in carried if x in reads]
        self._saved += saved
        self._note_reads(again)
        scope.lines[:0] = [*(f"{x} = {x}_saved.pop()" for x in saved), *lines(again)]
        reads.difference_update(scope.own)
        held = [Effect(f"held += {x}.nbytes", [x]) for x in saved if x.is_array and x not in carried]
        return [*block, *(Effect(f"{x}_saved.append({x})", [x]) for x in saved), *held]


def _defined(block: Block) -> list[Var]:
    return [x for statement in block for x in results_of(statement)]


def _within(block: Block) -> Counter[Var]:
    """The variables that are defined in the block's branches and loops."""
    loops = [x for x in walk(block) if isinstance(x, Loop)]
    inner = [*(x.index for x in loops), *(carry.inner for x in loops for carry in x.carries)]
    return Counter([*inner, *_defined(list(walk(block)))]) - Counter(_defined(block))


def _downward(loop: Loop) -> str:
    if len(loop.bounds) == 1:
        return f"for {loop.index} in range({loop.count}):"
    start, stop, step = loop.bounds
    if step.value == 1 and not loop.again:
        return f"for {loop.index} in range({stop} - 1, {start} - 1, -1):"
    count = loop.count if loop.again else f"len(range({start}, {stop}, {step}))"
    return f"for {loop.index} in range({start} + ({count} - 1) * {step}, {start} - {step}, -{step}):"
