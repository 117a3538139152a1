"""Getting the forward sweep's values to the reverse sweep, as a person would.

After lowering, a reverse loop reads values straight from the body of the loop that it mirrors. Each
such value is either kept in a history, with a row for each iteration, or computed again. What the
user has named is kept, and so is what a message or a function has brought. A view or a nameless
part of an expression is computed again from those.

The same choice is made for the values within a call of the user's, outside any loop. A function
then hands its adjoint the same residuals wherever it is called.
"""

import dataclasses
from collections.abc import Callable, Container

from mpiad.printer import graph, literals
from mpiad.printer.graph import GraphOp, GraphValue, Origin, Suite, Type
from mpiad.printer.lower.buffers import UNCHANGED
from mpiad.printer.lower.outlining import Borders


def history(around: Suite, loop: GraphOp, row: GraphValue, label: str) -> GraphValue:
    """Give a loop in the suite `around` one more result, with a value from every iteration.

    It takes the row as soon as that exists, so the row need not outlive an update.
    """
    (body,) = loop.blocks
    assert body.counter
    type = Type((int(body.counter.bounds[1]) + 1, *row.shape), row.dtype)
    hint = f"{label or 'term'}_history"
    empty, param, written, final = (GraphValue(*type, hint=hint) for _ in range(4))
    empty.op = GraphOp("compute", literals.making("empty", type), [], [empty], loop.origin)
    around.ops.insert(around.ops.index(loop), empty.op)
    maker = row.op if row.op in body.ops else None
    origin = loop.origin
    if maker and maker.origin.calls == origin.calls:
        origin = maker.origin
    args = [param, body.counter, row]
    written.op = GraphOp("update", "{0}[{1}] = {2}", args, [written], origin, rule="keep")
    body.ops.insert(body.ops.index(maker) + 1 if maker else 0, written.op)
    body.params.append(param)
    body.outputs.append(written)
    loop.args.append(empty)
    loop.results.append(final)
    final.op = loop
    return final


def resolve(block: Suite, reverse_start: GraphOp, borders: Borders) -> None:
    """Make the reverse sweep, which starts with this operation, read only what it can see."""
    homes = {op: inner for inner in graph.suites(block) for op in inner.ops}
    for op, _ in reversed(list(graph.walk(block))):  # Inner loops come first.
        if op.kind == "loop" and op.detail in homes:
            _resolve_loop(op.blocks[0], op.detail, homes[op.detail], borders)
    start = block.ops.index(reverse_start)
    in_calls = {value for op in block.ops[:start] if op.origin.calls for value in op.results}
    _Fetching(in_calls, borders.returned, lambda value: value).apply(block, start)
    graph.prune(block)


def _resolve_loop(body: Suite, source: GraphOp, around: Suite, borders: Borders) -> None:
    """Fetch what a reverse loop's body reads from the loop `source`, which is in `around`."""
    rows: list[GraphOp] = []
    origin = Origin(None, "again", source.origin.calls)

    def kept(value: GraphValue) -> GraphValue:
        assert body.counter
        row = GraphValue(*value.type, hint=borders.label(value, origin.calls))
        args = [history(around, source, value, row.hint), body.counter]
        row.op = GraphOp("view", "{0}[{1}]", args, [row], origin, rule="row")
        rows.append(row.op)
        for calls in {calls for calls, named in borders.names if named is value}:
            borders.names[calls, row] = borders.names[calls, value]
        return row

    _Fetching(graph.own(source.blocks[0]), borders.returned, kept).apply(body, 0)
    body.ops[:0] = rows


class _Fetching:
    """Replaces the `foreign` values that some operations read, by computing or keeping each."""

    def __init__(
        self,
        foreign: set[GraphValue],
        returned: Container[GraphValue],
        kept: Callable[[GraphValue], GraphValue],
    ) -> None:
        self._foreign, self._returned, self._kept = foreign, returned, kept
        self._fetched: dict[GraphValue, GraphValue] = {}
        self._ops: list[GraphOp] = []

    def apply(self, block: Suite, start: int) -> None:
        self._ops = block.ops[:start]
        for op in block.ops[start:]:
            graph.substitute([op], {value: self._fetch(value) for value in op.reads()})
            self._ops.append(op)
        block.outputs = list(map(self._fetch, block.outputs))
        block.ops = self._ops

    def _fetch(self, value: GraphValue) -> GraphValue:
        if value not in self._foreign:
            return value
        if value not in self._fetched:
            op = value.op
            is_cheap = op and (op.kind == "view" or (op.kind == "compute" and not value.name))
            if op and is_cheap and op.rule != UNCHANGED and value not in self._returned:
                self._fetched[value] = self._again(op, value)
            else:
                self._fetched[value] = self._kept(value)
        return self._fetched[value]

    def _again(self, op: GraphOp, value: GraphValue) -> GraphValue:
        twin = dataclasses.replace(value)
        args = list(map(self._fetch, op.args))
        origin = op.origin._replace(phase="again")
        twin.op = dataclasses.replace(op, args=args, results=[twin], origin=origin)
        is_slice = op.rule == "get" and op.kind == "view" and len(args) == 1
        row = args[0].made_by("row") if is_slice else None
        if row and row.origin.calls == origin.calls:  # One subscript does for both.
            twin.op.text = "{0}[{1}, " + op.text.removeprefix("{0}[")
            twin.op.args = list(row.args)
        self._ops.append(twin.op)
        return twin
