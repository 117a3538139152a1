"""Getting the forward sweep's values to the reverse sweep, as a person would.

After lowering, a reverse loop reads values straight from the body of the loop that it mirrors. Each
such value is either kept in a history, with a row for each iteration, or computed again. What the
user has named is kept, and so is what a message or a function has brought. A view or a nameless
part of an expression is computed again from those. A loop that keeps many values has one history
for all, which is a list with a tuple for each iteration.

The same choice is made for the values within a call of the user's, outside any loop. A function
then hands its adjoint the same residuals wherever it is called.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping

from mpiad.printer import graph, literals
from mpiad.printer.graph import OBJECT, GraphOp, GraphValue, Origin, Suite, Type
from mpiad.printer.lower.buffers import UNCHANGED
from mpiad.printer.lower.outlining import Borders

APPENDING = "appending"  # The rule of the update that adds an iteration's tuple to its history.
_MOST_HISTORIES = 3  # Of one loop.


def history(around: Suite, loop: GraphOp, row: GraphValue, label: str) -> GraphValue:
    """Give a loop in the suite `around` one more result, with a value from every iteration.

    It takes the row as soon as that exists, so the row need not outlive an update.
    """
    (body,) = loop.blocks
    assert body.counter
    type = Type((int(body.counter.bounds[1]) + 1, *row.shape), row.dtype)
    hint = f"{label or 'term'}_history"
    holds_lists = row.dtype == OBJECT.dtype  # The joint histories of an inner loop.
    start = f"[None] * {type.shape[0]}" if holds_lists else literals.making("empty", type)
    param, written, final = _new_carry(around, loop, start, type, hint)
    maker = row.op if row.op in body.ops else None
    origin = loop.origin
    if maker and maker.origin.calls == origin.calls:
        origin = maker.origin
    args = [param, body.counter, row]
    written.op = GraphOp("update", "{0}[{1}] = {2}", args, [written], origin, rule="keep")
    body.ops.insert(body.ops.index(maker) + 1 if maker else 0, written.op)
    return final


def _joint_history(around: Suite, loop: GraphOp, rows: list[GraphValue]) -> GraphValue:
    """Give a loop a list with a tuple from every iteration, taken as soon as all `rows` exist."""
    (body,) = loop.blocks
    param, written, final = _new_carry(around, loop, "[]", OBJECT, "history")
    text = "{0}.append((" + ", ".join(f"{{{n + 1}}}" for n in range(len(rows))) + "))"
    written.op = GraphOp("update", text, [param, *rows], [written], loop.origin, rule=APPENDING)
    body.ops.insert(max(_position(body, row) for row in rows) + 1, written.op)
    return final


def _position(body: Suite, value: GraphValue) -> int:
    """That of the operation that makes a value, or -1 for a parameter."""
    return body.ops.index(value.op) if value.op in body.ops else -1


def _new_carry(
    around: Suite, loop: GraphOp, start: str, type: Type, hint: str
) -> tuple[GraphValue, GraphValue, GraphValue]:
    """Add a carry, and return it as the body gets it, as the body must leave it, and at the end."""
    (body,) = loop.blocks
    empty, param, written, final = (GraphValue(*type, hint=hint) for _ in range(4))
    empty.op = GraphOp("compute", start, [], [empty], loop.origin)
    around.ops.insert(around.ops.index(loop), empty.op)
    body.params.append(param)
    body.outputs.append(written)
    loop.args.append(empty)
    loop.results.append(final)
    final.op = loop
    return param, written, final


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
    assert body.counter
    rows: dict[GraphValue, GraphValue] = {}  # By the values that they keep.
    origin = Origin(None, "again", source.origin.calls)

    def kept(value: GraphValue) -> GraphValue:
        row = rows[value] = GraphValue(*value.type, hint=borders.label(value, origin.calls))
        for calls in {calls for calls, named in borders.names if named is value}:
            borders.names[calls, row] = borders.names[calls, value]
        return row

    _Fetching(graph.own(source.blocks[0]), borders.returned, kept).apply(body, 0)
    if len(rows) > _MOST_HISTORIES and "reversed" not in source.text:
        values = sorted(rows, key=lambda value: _position(source.blocks[0], value))
        args = [_joint_history(around, source, values), body.counter]
        reads = [GraphOp("call", "{0}[{1}]", args, [rows[value] for value in values], origin)]
    else:
        reads = []
        for value, row in rows.items():
            args = [history(around, source, value, row.hint), body.counter]
            reads.append(GraphOp("view", "{0}[{1}]", args, [row], origin))
        _join_subscripts(body, {op.results[0]: op for op in reads})
    for op in reads:
        for row in op.results:
            row.op = op
    body.ops[:0] = reads


def _join_subscripts(body: Suite, reads: Mapping[GraphValue, GraphOp]) -> None:
    """Write `u_history[step, 1:]` for a slice of a row."""
    for op in body.ops:
        is_slice = op.rule == "get" and op.kind == "view" and len(op.args) == 1
        read = reads.get(op.args[0]) if is_slice and op.origin.phase == "again" else None
        if read and read.origin.calls == op.origin.calls:
            op.text, op.args = "{0}[{1}, " + op.text.removeprefix("{0}["), list(read.args)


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
        self._ops.append(twin.op)
        return twin
