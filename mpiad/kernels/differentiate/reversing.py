"""A kernel's adjoint: one function that runs forward as far as it has to, and then backward.

A backward block begins by getting back those of its variables that the adjoint statements read. One
that follows from what is there anyway is computed again. Any other is *tainted*, and is popped from
a list that the forward block appends to. The forward sweep is only what those lists need, so a
kernel that overwrites nothing that it reads has none.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

from mpiad.errors import Site
from mpiad.kernels.differentiate import products, slopes, splitting
from mpiad.kernels.differentiate.flows import Memories, VariableActivity
from mpiad.kernels.differentiate.increments import increments
from mpiad.kernels.differentiate.segments import Save, Segments, segment, stored
from mpiad.kernels.differentiate.twins import NOTES, Twins, line_number, twin
from mpiad.kernels.form import (
    PRODUCT,
    Block,
    ElementStore,
    KernelBranch,
    KernelFunction,
    KernelLoop,
    Kind,
    Let,
    SideEffect,
    Statement,
    Var,
    blocks_in,
    results_of,
    sliced,
    walk,
    within,
)
from mpiad.kernels.write.writing import (
    conditional,
    definition,
    element,
    indented,
    lines,
    listed,
    marked,
    recomputed,
    upward,
)
from mpiad.transform import Care


def _bar(x: Var) -> Var:
    return twin(x, "bar")


def _zero(x: Var) -> str:
    return "0j" if x.dtype.kind == "c" else "0.0"


class _Scope:
    """The backward version of one block, as it is being written."""

    def __init__(self, own: Iterable[Var]) -> None:
        self.own = dict.fromkeys(own)  # The variables that the block defines.
        self.started: set[Var] = set()  # Those of them that have a cotangent by now.
        self.reached: dict[Var, None] = {}  # The outer numbers whose cotangents it adds to.
        self.reads: set[Var] = set()
        self.lines: list[str] = []
        self.site: Site | None = None  # Of the statement that is being reversed.

    def write(self, line: str, reads: Iterable[Var] = ()) -> None:
        self.lines.append(marked(line, self.site))
        self.reads.update(reads)

    def start(self, x: Var) -> None:
        """Make sure that a number has a cotangent that can be added to."""
        if x not in self.own:
            self.reached[x] = None
        elif x not in self.started:
            self.started.add(x)
            self.write(f"{_bar(x)} = {_zero(x)}")

    def enclose(self, *inner: "_Scope") -> None:
        """Take over what inner blocks read and add to. Call it before their lines are written."""
        for scope in inner:
            self.reads |= scope.reads
            for x in scope.reached:
                self.start(x)


class Storage(Enum):
    """How an adjoint keeps what it needs."""

    LIMITED = auto()  # In lists, and it gives up if those exceed the limit.
    SEGMENTS = auto()  # Likewise within the limit, but with checkpoints.
    PRINTED = auto()  # It takes no limit, and returns neither notes nor whether it has fitted.


class AdjointWriter:
    """The source of a kernel's adjoint.

    That function takes the kernel's parameters, the cotangents of the `given` arrays, those of the
    active results, and a limit in bytes. It adds to the arrays' cotangents in place. It returns the
    notes, whether its lists have stayed within the limit, and the `given` numbers' cotangents.
    """

    def __init__(
        self,
        name: str,
        function: KernelFunction,
        memories: Memories,
        activity: VariableActivity,
        given: Sequence[Var],
        care: Care,
        sites: list[Site],
        storage: Storage = Storage.LIMITED,
    ) -> None:
        self._memories, self._active, self._varied = memories, activity.active, activity.varied
        self._care, self._sites, self._storage = care, sites, storage
        self._saved: list[Var] = []
        self._rows: list[str] = []  # The lines that make the buffers of split loops.
        self._read: set[Var] = set()  # The memories whose contents are needed.
        self._depth = 0  # Of loops.
        # By index: a segment's reverse, and what it pops.
        self._segmented: dict[Var, tuple[list[str], list[Var]]] = {}
        body = Twins(activity.active, "bar").added(function.body)
        self._kept_whole = {
            _bar(array) for array in activity.active if memories.of(array) in memories.moved
        }
        self._increments = increments(
            KernelFunction(function.parameters, body, function.results), memories
        )
        scope, seeds = _Scope([*function.parameters, *_defined(body)]), []
        for number, result in enumerate(function.results):
            if result in self._active:
                seed = f"result{number + 1}_bar" if len(function.results) > 1 else "result_bar"
                seeds.append(seed)
                if result.is_array:
                    scope.write(f"{_bar(result)} += {seed}", [_bar(result)])
                self._add(scope, result, seed)
        forward = self._through(scope, body, {})
        numbers = [x for x in given if not x.is_array]
        for x in numbers:
            scope.start(x)
        self._failure = f"return {listed([*NOTES, False, *map(_zero, numbers)])}"
        forward = self._needed(forward, scope.reads)
        self.reads = {
            x for x in function.parameters if not x.is_array or memories.of(x) in self._read
        }
        self.writes = {memories.of(x.array) for x in walk(forward) if isinstance(x, ElementStore)}
        self._lists = [f"{x}_saved" for x in self._saved]
        bars = [_bar(x) for x in given if x.is_array]
        parameters: list[object] = [*function.parameters, *bars, *seeds]
        results: list[object] = list(map(_bar, numbers))
        if storage is not Storage.PRINTED:
            forward = self._limited(forward)
            parameters.append("limit")
            results = [*NOTES, True, *results]
        starts = [*(f"{note} = {start}" for note, start in NOTES.items()), "held = 0"]
        text = [*starts, *(f"{x} = []" for x in self._lists), *lines(forward)]
        if storage is Storage.PRINTED and any(isinstance(x, KernelLoop) for x in walk(forward)):
            text.append('"# Reverse sweep"')
        text += [*self._rows, *self._filled(scope.lines)]
        self.source = definition(name, parameters, text, results)

    def _needed(self, forward: Block, live: set[Var]) -> Block:
        return self._memories.needed(forward, live, self._read)

    def _note_reads(self, block: Block) -> None:
        self._read.update(self._memories.read_in(block))

    def _limited(self, block: Block, depth: int = 0) -> Block:
        """The forward block with its checks of the limit.

        A loop that saves something checks in each pass, if it is outermost or has deep ones in it.
        """
        found: Block = []
        for statement in block:
            if isinstance(statement, KernelBranch):
                statement = replace(
                    statement, arms=[self._limited(arm, depth) for arm in statement.arms]
                )
            elif isinstance(statement, KernelLoop) and any(
                isinstance(x, Save) for x in walk(statement.body)
            ):
                body = self._limited(statement.body, depth + 1)
                if statement.index in self._segmented:
                    found += self._in_segments(replace(statement, body=body))
                    continue
                if not depth or _height(statement.body) > 1:
                    # Within a segment that has made a pass, a shorter segment may still fit.
                    unless = " and not made" * (self._storage is Storage.SEGMENTS)
                    body.append(
                        Save(f"if {stored(self._saved)} > limit{unless}:\n    {self._failure}")
                    )
                statement = replace(statement, body=body)
            found.append(statement)
        return found

    def _in_segments(self, loop: KernelLoop) -> Block:
        """What stands in the forward sweep for a loop that is reversed in segments."""
        segments = Segments(loop, lambda x: self._memories.of(x) in self.writes, self._kept_whole)
        backward, saved = self._segmented[loop.index]
        backward[:] = segments.reverse(backward, saved, self._failure)
        self._lists += segments.lists
        return segments.forward(self._failure)

    def _filled(self, reverse: Sequence[str]) -> Iterator[str]:
        """The backward sweep, with each loop's segments in place of its bare index."""
        places = {index.name: backward for index, (backward, _) in self._segmented.items()}
        for line in reverse:
            margin = line.removesuffix(own := line.lstrip())
            yield from (margin + each for each in places.get(own, [own]))

    def _add(
        self,
        scope: _Scope,
        x: Var,
        share: str,
        source: Var | None = None,
        reads: Iterable[Var] = (),
    ) -> None:
        """Add a share to the cotangent of a number. It comes from that of `source`."""
        if x in self._active and not x.is_array:
            if x.dtype.kind == "f" and source and source.dtype.kind == "c":
                share = f"({share}).real"
            is_first = x in scope.own and x not in scope.started
            if is_first:
                scope.started.add(x)
            else:
                scope.start(x)
            scope.write(f"{_bar(x)} {'=' if is_first else '+='} {share}", reads)

    def _through(self, scope: _Scope, block: Block, buffers: dict[Let, str]) -> Block:
        """Write a block's adjoint statements, and return its forward block.

        `buffers` has, for each load whose adjoint is put off, where its cotangent goes meanwhile.
        """
        forward: Block = []
        tainted = self._tainted(block, ())
        for statement in reversed(block):
            scope.site = statement.site if isinstance(statement, Let | ElementStore) else None
            match statement:
                case KernelBranch():
                    forward.append(self._branch(scope, statement))
                case KernelLoop():
                    forward.append(self._loop(scope, statement))
                case ElementStore(array, indices, value):
                    forward.append(statement)
                    if array in self._active:
                        place = element(_bar(array), indices)
                        self._add(scope, value, place, array)
                        scope.reads.update([_bar(array), *indices])
                        if value not in self._increments:
                            scope.write(f"{place} = 0")
                case Let():
                    for text, reads in self._doubts(statement):
                        if statement.result in tainted:
                            forward.append(SideEffect(text, reads))
                        else:
                            scope.write(text, reads)
                    forward.append(statement)
                    if statement.result in scope.started:
                        self._pull(scope, statement, buffers.get(statement))
                    elif statement.rule == PRODUCT and statement.result in self._active:
                        self._pull_product(scope, statement)
        scope.site = None
        return forward[::-1]

    def _doubts(self, let: Let) -> list[tuple[str, list[Var]]]:
        if self._storage is Storage.PRINTED:
            return []
        line = line_number(self._sites, let.site)
        notes = slopes.edges(let, self._varied) or slopes.doubts(let, self._varied, line)
        return notes + slopes.outcome(let, self._varied, self._care)

    def _pull(self, scope: _Scope, let: Let, buffer: str | None) -> None:
        bar = format(_bar(let.result))
        if buffer:
            scope.write(f"{buffer} = {bar}")
        elif let.kind is Kind.LOAD:
            array, *indices = let.operands
            scope.write(f"{element(_bar(array), indices)} += {bar}", [_bar(array), *indices])
        else:
            if self._storage is not Storage.PRINTED and (kink := slopes.kink(let, f"{bar} != 0")):
                scope.write(*kink)
            division = slopes.division(let, self._active, self._care)
            if self._storage is not Storage.PRINTED and division:
                scope.write(*division)
            for number, x in enumerate(let.operands):
                if x in self._active and (number or let.result not in self._increments):
                    share, reads = slopes.product(let, number, bar, self._care)
                    self._add(scope, x, share, let.result, reads)

    def _pull_product(self, scope: _Scope, let: Let) -> None:
        result_bar = _bar(let.result)
        for number, (factor, other) in enumerate(zip(let.operands, let.operands[::-1])):
            if factor in self._active:
                self._read.add(self._memories.of(other))
                for line in products.adjoint(number, other, _bar(factor), result_bar, self._care):
                    scope.write(line, [other, _bar(factor), result_bar])

    def _branch(self, scope: _Scope, branch: KernelBranch) -> KernelBranch:
        inner, arms = [_Scope(_defined(arm)) for arm in branch.arms], []
        for number, (own, arm) in enumerate(zip(inner, branch.arms)):
            for result, values in branch.merges:
                if result in scope.started:
                    self._add(own, values[number], format(_bar(result)), result)
            arms.append(self._restored(own, self._through(own, arm, {}), ()))
        scope.enclose(*inner)
        for line in conditional(branch.test, *(own.lines for own in inner)):
            scope.write(line, [branch.test])
        return KernelBranch(branch.test, arms, branch.merges)

    def _loop(self, scope: _Scope, loop: KernelLoop) -> KernelLoop:
        """Write a loop's adjoint, and return its forward loop.

        Between the passes, the cotangent of a carry's result stands for that of the carry.
        """
        carried = [carry.inner for carry in loop.carries]
        carries = [c for c in loop.carries if c.inner in self._active and not c.inner.is_array]
        inner, saved = _Scope([*carried, *_defined(loop.body)]), len(self._saved)
        for carry in carries:
            self._add(inner, carry.next, format(_bar(carry.result)), carry.result)
        may_be_cut = self._storage is Storage.SEGMENTS and not self._depth
        is_free = (
            not carries
            and not may_be_cut
            and splitting.is_order_free(loop, self._memories, self._active)
        )
        # A split loop is faster, and harder to read.
        is_split = is_free and self._storage is not Storage.PRINTED
        deferred = splitting.crowded_loads(loop, self._memories, self._active) if is_split else []
        buffers = {let: f"{let.result}_shares[{loop.index} - {loop.bounds[0]}]" for let in deferred}
        self._depth += 1
        body = self._through(inner, loop.body, buffers)
        self._depth -= 1
        for carry in carries:
            inner.start(carry.inner)
            inner.write(f"{_bar(carry.result)} = {_bar(carry.inner)}")
        body = self._restored(inner, body, carried)
        for carry in carries:
            scope.start(carry.result)
        scope.enclose(inner)
        if inner.lines:
            deferred = [let for let in deferred if let.result in inner.started]
            self._make_rows(scope, loop, deferred)
            head = upward(loop) if is_free and len(self._saved) == saved else _downward(loop)
            scope.reads.update(
                loop.bounds if loop.bounds[1:] else (), [loop.count] * bool(loop.again)
            )
            if may_be_cut and self._saved[saved:]:
                self._segmented[loop.index] = (
                    [_downward(segment(loop)), *indented(inner.lines)],
                    self._saved[saved:],
                )
                scope.lines.append(loop.index.name)
            else:
                scope.lines += [head, *indented(inner.lines)]
            for let in deferred:
                _add_row(scope, loop, let, buffers[let])
        for carry in carries:
            self._add(scope, carry.first, format(_bar(carry.result)), carry.result)
        scope.reads.difference_update(inner.own)
        return replace(loop, body=body)

    def _make_rows(self, scope: _Scope, loop: KernelLoop, deferred: Sequence[Let]) -> None:
        """Give each load whose adjoint is put off a row with room for all the passes."""
        for let in deferred:
            row, size = f"{let.result}_shares", f"{loop.bounds[1]} - {loop.bounds[0]}"
            self._rows.append(f"{row} = np.empty(0, np.{_bar(let.result).dtype})")
            scope.lines += [
                f"if len({row}) < {size}:",
                f"    {row} = np.empty({size}, {row}.dtype)",
            ]

    def _is_lost(self, statement: Statement) -> bool:
        """Whether the backward sweep cannot simply run a statement again."""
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
                live = {result}
                needed = sliced([statement], live)
                if any(map(self._is_lost, walk(needed))) or not tainted.isdisjoint(live):
                    tainted.add(result)
        return tainted

    def _restored(self, scope: _Scope, block: Block, carried: Sequence[Var]) -> Block:
        """Begin a backward block by getting back what it reads.

        Returns the forward block, with the saves that this takes.
        """
        reads, tainted = scope.reads, self._tainted(block, carried)
        saved: list[Var] = []
        again: Block = []
        for statement in reversed(block):
            wanted = [x for x in results_of(statement) if x in reads]
            live = set(wanted)
            needed = sliced([statement], live)
            is_a_view = isinstance(statement, Let) and statement.kind in (Kind.VIEW, Kind.NEW)
            if any(map(self._is_lost, walk(needed))) or (tainted & live - reads and not is_a_view):
                saved += wanted
            else:
                again[:0] = needed
                reads.update(live - (set(within(needed)) - set(_defined(needed))))
        saved += [x for x in carried if x in reads]
        self._saved += saved
        self._note_reads(again)
        scope.lines[:0] = [
            *(f"{x} = {x}_saved.pop()" for x in saved),
            *map(recomputed, lines(again)),
        ]
        reads.difference_update(scope.own)
        counted = [
            x
            for x in saved
            if x.is_array and x not in carried and self._storage is not Storage.PRINTED
        ]
        held = [Save(f"held += {x}.nbytes", [x]) for x in counted]
        return [*block, *(Save(f"{x}_saved.append({x})", [x]) for x in saved), *held]


def _add_row(scope: _Scope, loop: KernelLoop, load: Let, share: str) -> None:
    """Write the loop that adds a load's row of shares to the cotangent of its array."""
    array, *indices = load.operands
    reads = set(indices)
    places = lines(sliced(loop.body, reads))
    scope.write(upward(loop), [_bar(array), *reads])
    scope.lines += indented([*places, f"{element(_bar(array), indices)} += {share}"])


def _defined(block: Block) -> list[Var]:
    return [x for statement in block for x in results_of(statement)]


def _height(block: Block) -> int:
    """How deeply the loops of a block nest."""
    return max(
        (isinstance(x, KernelLoop) + _height(inner) for x in block for inner in blocks_in(x)),
        default=0,
    )


def _downward(loop: KernelLoop) -> str:
    """The head of a loop that makes the same passes in the opposite order."""
    if len(loop.bounds) == 1:
        return f"for {loop.index} in range({loop.count}):"
    start, stop, step = loop.bounds
    if step.value == 1 and not loop.again:
        return f"for {loop.index} in range({stop} - 1, {start} - 1, -1):"
    count = loop.count if loop.again else f"len(range({start}, {stop}, {step}))"
    return (
        f"for {loop.index} in range({start} + ({count} - 1) * {step}, {start} - {step}, -{step}):"
    )
