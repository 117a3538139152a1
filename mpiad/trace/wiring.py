"""From consecutive iterations to one loop node: what is invariant, what varies and what is carried."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.trace import loops, tape_ops
from mpiad.trace.loops import Case, Loop, Source
from mpiad.trace.spans import Body, Span
from mpiad.trace.tape import Node, Op, Tape, Type, Value

# Results that are used after the loop stay in registers if they are this few, or from this near its
# end.
_FEW_RESULTS = 2
_LAST_ITERATIONS = 4
_SPARE_REGISTERS = 32


class Wired(NamedTuple):
    nodes: list[Node]
    schedule: list[int]  # The case of each iteration.


class TooIrregular(Exception):
    """More and more values are alive from one iteration to the next."""


def wire(tape: Tape, spans: Sequence[Span], end: int) -> Wired:
    """`end` is the position on the tape at which the last span ends."""
    return _Wiring(tape, spans, end).finish()


class _Wiring:
    def __init__(self, tape: Tape, spans: Sequence[Span], end: int) -> None:
        self.tape, self.spans = tape, spans
        self.site = next(node.site for span in spans for node in span.nodes)
        self.prologue: list[Node] = []
        self.operands: dict[Value, int] = {}
        self.scanned: dict[int, None] = {}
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
        self.outputs: dict[Value, Source] = {}
        self.kept: dict[Value, None] = {}  # In a register to the end.
        for body, own in iterations.items():
            for number, results in enumerate(zip(*(spans[i].results for i in own))):
                self._export(
                    body,
                    number,
                    [(i, value) for i, value in zip(own, results) if value.last_use >= end],
                )

    def _operand(self, value: Value, is_scanned: bool = False) -> int:
        number = self.operands.setdefault(value, len(self.operands))
        if is_scanned:
            self.scanned[number] = None
        return number

    def _source(self, column: Sequence[Value], iterations: list[int]) -> Source | None:
        distinct = {value: row for row, value in enumerate(dict.fromkeys(column))}
        if not self.inside.isdisjoint(distinct):
            return None
        if len(distinct) == 1:
            return Source("fixed", self._operand(column[0]))
        if len(column) == len(self.spans) and (
            len(distinct) == len(column) or column[0].integers is not None
        ):
            return Source("scanned", self._operand(self._stack(column), is_scanned=True))
        rows = np.zeros(len(self.spans), np.int32)
        rows[iterations] = [distinct[value] for value in column]
        table = self._operand(self._stack(list(distinct)))
        return Source("table", table, self._operand(self.tape.constant(rows), is_scanned=True))

    def _stack(self, values: Sequence[Value]) -> Value:
        """The bodies are equal, so the values are all constants, all lost in the same place, or all
        computed.
        """
        first = values[0]
        type = (len(values), *first.type[0]), first.type[1]
        if first.data is None:
            self.prologue.append(
                Node(Op.of(tape_ops.stack, dtype=type[1]), values, (Value(type),), self.site)
            )
            return self.prologue[-1].outputs[0]
        data = np.array([value.data for value in values])
        if first.loss is None:
            return self.tape.constant(data)
        stacked = Value(type, data)
        stacked.loss = first.loss
        return stacked

    def _export(self, body: Body, number: int, used_later: list[tuple[int, Value]]) -> None:
        if (
            sum(iteration < len(self.spans) - _LAST_ITERATIONS for iteration, _ in used_later)
            <= _FEW_RESULTS
        ):
            self.kept |= dict.fromkeys(value for _, value in used_later)
            return
        self.outputs |= {
            value: Source("column", len(self.columns), iteration) for iteration, value in used_later
        }
        self.columns.append((body, number, used_later[0][1].type))

    def finish(self) -> Wired:
        carried = [
            [v for v, source in zip(b.inputs, self.sources[b.body]) if source is None]
            for b in self.spans
        ]
        uses: dict[Value, deque[tuple[int, int]]] = defaultdict(deque)
        for iteration, values in enumerate(carried):
            for place, value in enumerate(values):
                uses[value].append((iteration, place))
        most = (
            _SPARE_REGISTERS
            + 2 * max(map(len, carried))
            + max(len(span.results) for span in self.spans)
        )

        state = self._layout([value for value in uses if value not in self.inside], uses)
        starts = {register: self._operand(value) for register, value in state.items()}
        cases: list[Case] = []
        # Each case, and the registers it reads.
        by_body: dict[Body, list[tuple[int, list[int]]]] = defaultdict(list)
        schedule = []
        for span, values in zip(self.spans, carried):
            for value in values:
                uses[value].popleft()
            live = dict.fromkeys(
                v for v in (*state.values(), *span.results) if uses.get(v) or v in self.kept
            )
            if len(live) > most:
                raise TooIrregular
            for number, reads in by_body[span.body]:
                if [state.get(register) for register in reads] == values:
                    after = _after(cases[number], state, span)
                    if live.keys() <= set(after.values()):
                        break
            else:
                number, after, holders = (
                    len(cases),
                    self._layout(live, uses),
                    {v: r for r, v in state.items()},
                )
                reads = [holders[value] for value in values]
                cases.append(self._case(span, reads, holders, after))
                by_body[span.body].append((number, reads))
            schedule.append(number)
            state = after

        holders = {value: register for register, value in state.items()}
        outputs = self.outputs | {value: Source("register", holders[value]) for value in self.kept}
        order = (
            self._operand(self.tape.constant(np.array(schedule, np.int32)), True)
            if len(cases) > 1
            else None
        )
        registers = tuple(
            (type, starts.get(number)) for (type, _), number in self.registers.items()
        )
        scanned, columns = tuple(self.scanned), tuple(self.columns)
        loop = Loop(
            len(self.spans),
            tuple(cases),
            order,
            scanned,
            registers,
            columns,
            tuple(outputs.values()),
        )
        node = Node(Op.of(loops.stage, loop=loop), list(self.operands), list(outputs), self.site)
        return Wired([*self.prologue, node], schedule)

    def _layout(
        self, live: Iterable[Value], uses: dict[Value, deque[tuple[int, int]]]
    ) -> dict[int, Value]:
        """Registers go to values in the order of their next use, so a steady loop has one layout."""
        counts, state, never = Counter[Type](), {}, (len(self.spans), 0)
        for value in sorted(live, key=lambda value: uses[value][0] if uses.get(value) else never):
            state[
                self.registers.setdefault((value.type, counts[value.type]), len(self.registers))
            ] = value
            counts[value.type] += 1
        return state

    def _case(
        self, span: Span, reads: list[int], holders: dict[Value, int], after: dict[int, Value]
    ) -> Case:
        registers, numbers = (
            iter(reads),
            {value: number for number, value in enumerate(span.results)},
        )
        inputs = tuple(
            source or Source("register", next(registers)) for source in self.sources[span.body]
        )
        updates = tuple(
            (
                register,
                (
                    Source("result", numbers[value])
                    if value in numbers
                    else Source("register", holders[value])
                ),
            )
            for register, value in after.items()
        )
        return Case(span.body, inputs, updates)


def _after(case: Case, state: dict[int, Value], span: Span) -> dict[int, Value]:
    return {
        register: span.results[number] if kind == "result" else state[number]
        for register, (kind, number, _) in case.updates
        if kind == "result" or number in state
    }
