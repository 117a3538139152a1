"""From consecutive iterations to one loop node. At its heart is a register allocator.

Each iteration is a span: a body, with the values that it reads and makes. A rolled loop runs one
copy of each body, so every input must come from the same *source* in all iterations that share a
copy. `loops` defines the sources, and stages the result.

1. Each input of each body is compared over that body's iterations. If it is never a result of the
   loop, it is a fixed operand, a scanned stack of its values, or a row of a table of its distinct
   values. Otherwise it is *carried*.
2. A result that is used after the loop stays in a register to the end. If many iterations' are
   used, they are stacked in a column instead.
3. The iterations are then simulated in order, with a *state* that says which value each register
   holds. An iteration reuses an earlier case of its body if that finds its carried inputs in the
   same registers, and leaves all live values in some register. Otherwise it gets a new case, which
   lays the live values out in the order of their next use. That order is the same in each pass of a
   steady loop, so such a loop needs few cases, even if it swaps or rotates buffers.

Invariants:

- Between iterations, every live value is in a register. A value is *live* if a later iteration
  reads it as a carried input, or it is kept to the end.
- A register has one type, since it is a carry of `lax.scan`.
- The number of live values is bounded by the size of a body, never by the number of iterations. A
  loop that breaks this is `TooIrregular`.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.trace import loops, tape_ops
from mpiad.trace.loops import Case, Loop, LoopSource
from mpiad.trace.spans import Body, Span
from mpiad.trace.tape import Node, Op, Tape, Type, Value

# Results that are used after the loop stay in registers if they are this few, or from this near its
# end.
_FEW_RESULTS = 2
_LAST_ITERATIONS = 4
_SPARE_REGISTERS = 32

_State = dict[int, Value]  # What the registers hold.
_Uses = dict[Value, deque[tuple[int, int]]]  # The iterations and places at which each is yet read.


class Wired(NamedTuple):
    nodes: list[Node]  # Those that stack operands, and then the loop's.
    schedule: list[int]  # The case of each iteration.


class TooIrregular(Exception):
    """More and more values are alive from one iteration to the next."""


def wire(tape: Tape, spans: Sequence[Span], end: int) -> Wired:
    """Make one loop of the spans, the last of which ends at position `end` of the tape."""
    return _Wiring(tape, spans, end).finish()


class _Wiring:
    def __init__(self, tape: Tape, spans: Sequence[Span], end: int) -> None:
        self.tape = tape
        self.spans = spans
        self.site = next(node.site for span in spans for node in span.nodes)
        self.prologue: list[Node] = []  # The nodes that stack operands.
        self.operands: dict[Value, int] = {}  # The loop's, with their numbers.
        self.scanned: dict[int, None] = {}
        # The number of the first, second, ... register of each type.
        self.registers: dict[tuple[Type, int], int] = {}
        self.inside = {value for span in spans for value in span.results}

        iterations: dict[Body, list[int]] = defaultdict(list)
        for iteration, span in enumerate(spans):
            iterations[span.body].append(iteration)
        # For each input of each body, its source, or None if it comes through a register.
        self.sources = {
            body: [self._source(column, own) for column in zip(*(spans[i].inputs for i in own))]
            for body, own in iterations.items()
        }
        self.columns: list[tuple[Body, int, Type]] = []
        self.outputs: dict[Value, LoopSource] = {}
        self.kept: dict[Value, None] = {}  # In a register to the end.
        for body, own in iterations.items():
            for number, results in enumerate(zip(*(spans[i].results for i in own))):
                used_later = [(i, value) for i, value in zip(own, results) if value.last_use >= end]
                self._export(body, number, used_later)

    def _operand(self, value: Value, is_scanned: bool = False) -> int:
        number = self.operands.setdefault(value, len(self.operands))
        if is_scanned:
            self.scanned[number] = None
        return number

    def _source(self, column: Sequence[Value], iterations: list[int]) -> LoopSource | None:
        """The source of an input that has these values in these iterations. None if carried."""
        distinct = {value: row for row, value in enumerate(dict.fromkeys(column))}
        if not self.inside.isdisjoint(distinct):
            return None
        if len(distinct) == 1:
            return LoopSource("fixed", self._operand(column[0]))
        is_in_all = len(column) == len(self.spans)
        if is_in_all and (len(distinct) == len(column) or column[0].integers is not None):
            return LoopSource("scanned", self._operand(self._stack(column), is_scanned=True))
        rows = np.zeros(len(self.spans), np.int32)
        rows[iterations] = [distinct[value] for value in column]
        table = self._operand(self._stack(list(distinct)))
        return LoopSource("table", table, self._operand(self.tape.constant(rows), is_scanned=True))

    def _stack(self, values: Sequence[Value]) -> Value:
        """One array with a row for each value.

        The bodies are equal, so the values are all constants, all lost in the same place, or all
        computed.
        """
        first = values[0]
        type = (len(values), *first.type[0]), first.type[1]
        if first.data is None:
            stacked = Value(type)
            op = Op.of(tape_ops.stack, dtype=type[1])
            self.prologue.append(Node(op, values, (stacked,), self.site))
            return stacked
        data = np.array([value.data for value in values])
        if first.loss is None:
            return self.tape.constant(data)
        stacked = Value(type, data)
        stacked.loss = first.loss
        return stacked

    def _export(self, body: Body, number: int, used_later: list[tuple[int, Value]]) -> None:
        """Let a body's result out of the loop, for those iterations whose result is used later."""
        early = sum(iteration < len(self.spans) - _LAST_ITERATIONS for iteration, _ in used_later)
        if early <= _FEW_RESULTS:
            self.kept |= dict.fromkeys(value for _, value in used_later)
            return
        for iteration, value in used_later:
            self.outputs[value] = LoopSource("column", len(self.columns), iteration)
        self.columns.append((body, number, used_later[0][1].type))

    def finish(self) -> Wired:
        carried = [
            [value for value, source in zip(span.inputs, self.sources[span.body]) if source is None]
            for span in self.spans
        ]
        uses: _Uses = defaultdict(deque)
        for iteration, values in enumerate(carried):
            for place, value in enumerate(values):
                uses[value].append((iteration, place))
        initial = self._layout([value for value in uses if value not in self.inside], uses)
        starts = {register: self._operand(value) for register, value in initial.items()}
        cases, schedule, final = self._allocate(carried, uses, initial)

        holders = {value: register for register, value in final.items()}
        outputs = self.outputs | {
            value: LoopSource("register", holders[value]) for value in self.kept
        }
        order = None
        if len(cases) > 1:
            order = self._operand(self.tape.constant(np.array(schedule, np.int32)), is_scanned=True)
        loop = Loop(
            length=len(self.spans),
            cases=tuple(cases),
            schedule=order,
            scanned=tuple(self.scanned),
            registers=tuple((type, starts.get(n)) for (type, _), n in self.registers.items()),
            columns=tuple(self.columns),
            outputs=tuple(outputs.values()),
        )
        node = Node(Op.of(loops.stage, loop=loop), list(self.operands), list(outputs), self.site)
        return Wired([*self.prologue, node], schedule)

    def _allocate(
        self, carried: list[list[Value]], uses: _Uses, state: _State
    ) -> tuple[list[Case], list[int], _State]:
        """Simulate the iterations. Returns the cases, each iteration's case and the last state."""
        most_results = max(len(span.results) for span in self.spans)
        most_live = _SPARE_REGISTERS + 2 * max(map(len, carried)) + most_results
        cases: list[Case] = []
        # The number of each of a body's cases, and the registers that it reads.
        by_body: dict[Body, list[tuple[int, list[int]]]] = defaultdict(list)
        schedule = []
        for span, values in zip(self.spans, carried):
            for value in values:
                uses[value].popleft()
            live = dict.fromkeys(
                v for v in (*state.values(), *span.results) if uses.get(v) or v in self.kept
            )
            if len(live) > most_live:
                raise TooIrregular
            for number, reads in by_body[span.body]:
                if [state.get(register) for register in reads] == values:
                    after = _after(cases[number], state, span)
                    if live.keys() <= set(after.values()):
                        break
            else:
                number = len(cases)
                after = self._layout(live, uses)
                holders = {value: register for register, value in state.items()}
                reads = [holders[value] for value in values]
                cases.append(self._case(span, reads, holders, after))
                by_body[span.body].append((number, reads))
            schedule.append(number)
            state = after
        return cases, schedule, state

    def _layout(self, live: Iterable[Value], uses: _Uses) -> _State:
        """Give each type's registers to the values in the order of their next use."""
        never = len(self.spans), 0
        counts = Counter[Type]()
        state = {}
        for value in sorted(live, key=lambda value: uses[value][0] if uses.get(value) else never):
            key = value.type, counts[value.type]
            state[self.registers.setdefault(key, len(self.registers))] = value
            counts[value.type] += 1
        return state

    def _case(self, span: Span, reads: list[int], holders: dict[Value, int], after: _State) -> Case:
        """The case that reads these registers, and leaves the state `after`."""
        registers = iter(reads)
        inputs = tuple(
            source or LoopSource("register", next(registers)) for source in self.sources[span.body]
        )
        numbers = {value: number for number, value in enumerate(span.results)}

        def source_of(value: Value) -> LoopSource:
            if value in numbers:
                return LoopSource("result", numbers[value])
            return LoopSource("register", holders[value])

        updates = tuple((register, source_of(value)) for register, value in after.items())
        return Case(span.body, inputs, updates)


def _after(case: Case, state: _State, span: Span) -> _State:
    """The state that a case would leave, if it ran as this span."""
    return {
        register: span.results[number] if kind == "result" else state[number]
        for register, (kind, number, _) in case.updates
        if kind == "result" or number in state
    }
