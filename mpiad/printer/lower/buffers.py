"""Letting messages use the arrays themselves, as in `comm.Recv(u[:1])`, where they can.

Lowering gives each receive a new buffer, and each send a copy. Three things change here:

1. A receive whose own statement stores its buffer into a part of an array receives into that part.
2. A receive from PROC_NULL that keeps its own buffer starts with what the program had in it.
3. A blocking send reads its array directly.

mpi4py takes only contiguous memory, so `_Layouts` finds the values that are sure to have that.

The pass comes after `residuals`: it must see every read of an array, since a copy that is made
while a receive is open would miss the message.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from enum import IntEnum

import numpy as np

from mpiad.printer import graph
from mpiad.printer.graph import GraphOp, GraphValue, Suite
from mpiad.printer.lower import arrays
from mpiad.printer.lower.indices import At, Index

# The rules of the operations that `calls` leaves for this pass.
ARRIVAL = "arrival"  # A call that ends with its first argument filled.
POSTING = "posting"  # A call that starts to fill its first argument.
UNCHANGED = "unchanged"  # An arrival from PROC_NULL, and the old contents that it stands for.
BRIEFLY = "briefly"  # The detail of a "contiguous" copy that only a blocking call reads.


def share_memory(block: Suite) -> None:
    layouts = _Layouts(block)
    users: dict[GraphValue, list[GraphOp | None]] = defaultdict(list)  # None for an output.
    for suite in graph.suites(block):
        for op in suite.ops:
            for value in op.args:
                users[value].append(op)
        for value in suite.outputs:
            users[value].append(None)
    copies: dict[Hashable, dict[GraphOp, bool]] = defaultdict(dict)
    for suite in graph.suites(block):
        receives = _Receives(suite, users, layouts)
        for arrival in [op for op in suite.ops if op.rule == ARRIVAL]:
            receives.put_in_place(arrival)
        for op in (op for op in suite.ops if op.rule == "contiguous" and op.detail == BRIEFLY):
            place, phase, _ = op.origin
            copies[place and place.site, phase][op] = receives.is_needless(op)
    # All runs of a statement must read alike, or its function would get several definitions.
    for of_a_statement in copies.values():
        for op in of_a_statement if all(of_a_statement.values()) else ():
            op.kind = "view"
    for suite in graph.suites(block):
        for op in [op for op in suite.ops if op.rule == UNCHANGED]:
            graph.substitute(block.ops, {op.results[0]: _with_old_contents(suite, op)})
    graph.prune(block)


def _with_old_contents(suite: Suite, unchanged: GraphOp) -> GraphValue:
    """What a receive from PROC_NULL gives: its buffer, if that can start as the old contents."""
    arrived, old = unchanged.args
    assert arrived.op
    allocation = arrived.op.args[0].op
    assert allocation
    if not old.equals(0):
        if old.op in suite.ops[suite.ops.index(allocation) :]:
            return old
        allocation.text, allocation.args, allocation.rule = "{0}", [old], "contiguous"
    arrived.name = unchanged.results[0].name
    return arrived


class _Receives:
    """The receives of one suite, which are put in place in the order of their waits."""

    def __init__(
        self, suite: Suite, users: dict[GraphValue, list[GraphOp | None]], layouts: "_Layouts"
    ) -> None:
        self._ops, self._users, self._layouts = suite.ops, users, layouts
        self._regions: dict[GraphOp, Index] = {}  # Of the operations that are now in place.

    def put_in_place(self, arrival: GraphOp) -> None:
        store, needless = self._way_of(arrival)
        if not store:
            return
        ops, x, index = self._ops, store.args[0], store.detail
        since = ops[ops.index(arrival) :]
        meanwhile = [op for op in since[1 : since.index(store)] if op not in needless]
        if x.op in since or any(x in op.reads() for op in meanwhile):
            return
        subscript = "{0}" + _as_array(index).text(x.shape)
        for post in [op for op in self._users[arrival.args[0]] if op and op.rule == POSTING]:
            pending = ops[ops.index(post) : ops.index(arrival)]
            calls = post.origin.calls
            if any(op.origin.calls[: len(calls)] != calls for op in (*pending, arrival)):
                return  # A function's border lies between, where the array might be copied.
            if not (version := self._at_the_post(store, pending, needless)):
                return
            self._lend(version, post, subscript, index)
            x = store.args[0]
        # Only a blocking call has the buffer in its text.
        arrival.text = arrival.text.replace("{0}", subscript)
        arrival.args[0], arrival.results = x, store.results
        store.results[0].op = arrival
        self._users[x] = [arrival if op is store else op for op in self._users[x]]
        self._users[x] = [op for op in self._users[x] if op not in needless]
        self._regions[arrival] = index
        ops[:] = [op for op in ops if op is not store and op not in needless]

    def _way_of(self, arrival: GraphOp) -> tuple[GraphOp | None, list[GraphOp]]:
        """The update that only puts what has arrived into a contiguous part of an array, if any.

        Also returns the views that only it needs.
        """
        views: list[GraphOp] = []
        value, old = arrival.results[0], None
        while (op := self._only_user(value)) and op.args[0] is value and _keeps_all(op):
            old = op.args[1] if op.rule == UNCHANGED else old
            views.append(op)
            value = op.results[0]
        if not op or op.rule != "=" or op.args[1:] != [value]:
            return None, []
        x, index = op.args[0], op.detail
        is_the_call = op.origin == arrival.origin and op.origin.phase == "forward"
        fits = math.prod(index.shape) == math.prod(value.shape) and x.dtype == value.dtype
        is_dense = self._layouts.is_dense(x) and _is_one_run(index, x.shape)
        if not (is_the_call and fits and is_dense and (old is None or _holds(x, index, old))):
            return None, []
        while old and old is not x and old.op and self._only_user(old) in views:
            views.append(old.op)
            old = old.op.args[0]
        return op, views

    def _only_user(self, value: GraphValue) -> GraphOp | None:
        users = self._users[value]
        return users[0] if len(users) == 1 and users[0] in self._ops else None

    def _at_the_post(
        self, store: GraphOp, pending: list[GraphOp], needless: list[GraphOp]
    ) -> GraphValue | None:
        """The array as it was at the post, if it stays in the same memory until the wait.

        For that, only other receives may change it, and nothing may read it but for other parts.
        `pending` has the post, and all that follows it before the wait.
        """
        x, index, successor = store.args[0], store.detail, store
        harmless = {*self._ops[: self._ops.index(pending[0])], *needless}
        while x.data is None:
            before = pending[: pending.index(successor)] if successor in pending else pending
            reads = [op for op in before if op.rule == "get" and _are_apart(op.detail, index)]
            allowed = {op for op in reads if op.origin.calls == store.origin.calls}
            if not set(self._users[x]) <= {successor, *allowed, *harmless}:
                return None
            if x.op not in pending:
                return x
            if x.op not in self._regions or not _are_apart(self._regions[x.op], index):
                return None
            successor, x = x.op, x.op.args[0]
        return None

    def _lend(self, x: GraphValue, post: GraphOp, subscript: str, index: Index) -> None:
        """Have the post take a part of `x`, and give all later operations the `x` that it has."""
        owned, lent = (GraphValue(*x.type, hint=x.label) for _ in range(2))
        owned.op = GraphOp("own", "", [x], [owned], post.origin)
        position = self._ops.index(post)
        later = self._ops[position + 1 :]
        self._ops.insert(position, owned.op)
        post.kind, post.detail, post.text = "change", 1, post.text.replace("{0}", subscript)
        post.args[0], post.results, lent.op = owned, [lent, *post.results], post
        graph.substitute(later, {x: lent})
        self._users[lent] = [op for op in self._users[x] if op in later]
        self._users[owned] = [post]
        self._users[x] = [*(op for op in self._users[x] if op not in later), owned.op]
        self._regions[post] = self._regions[owned.op] = index
        self._layouts.note_dense(owned, lent)

    def is_needless(self, copy: GraphOp) -> bool:
        """Whether a blocking call can send the array itself, and does not receive into that."""
        (x,), (call,) = copy.args, self._users[copy.results[0]]
        if x.data is not None or not self._layouts.is_dense(x):
            return False
        if call not in self._regions or _base(x) is not _base(call.args[0]):
            return True
        read = x.made_by("get")
        if not read or read.args[0] is not call.args[0]:
            return False
        return _are_apart(read.detail, self._regions[call])


def _keeps_all(op: GraphOp) -> bool:
    """Whether the operation is a view of all its first argument's elements, in their order."""
    if op.kind != "view" or op.rule not in ("reshape", "get", UNCHANGED):
        return False
    return math.prod(op.results[0].shape) == math.prod(op.args[0].shape)


def _base(x: GraphValue) -> GraphValue:
    while x.op and x.op.kind == "view":
        x = x.op.args[0]
    return x


def _holds(x: GraphValue, index: Index, old: GraphValue) -> bool:
    """Whether `x[index]` is known to have these contents."""
    if x.data is None or old.data is None:
        flattening = old.made_by("reshape")
        return arrays.is_part(flattening.args[0] if flattening else old, x, index)
    part = x.data[np.ix_(*_ranges(index))]
    return part.tobytes() == old.data.tobytes()


def _ranges(index: Index) -> list[range]:
    """The positions on each axis. The list is empty if only a run can tell."""
    if index.flat or index.operands:
        return []
    items = [item for item in index.items if not isinstance(item, At)]
    return [item if isinstance(item, range) else range(item, item + 1) for item in items]


def _as_array(index: Index) -> Index:
    """An index for the same part that gives an array, and never a number."""
    return index if index.shape else Index((*index.items[:-1], _ranges(index)[-1]))


def _are_apart(first: Index, second: Index) -> bool:
    return any(set(a).isdisjoint(b) for a, b in zip(_ranges(first), _ranges(second)))


def _is_one_run(index: Index, shape: Sequence[int]) -> bool:
    """Whether the part is contiguous in a contiguous array of this shape."""
    pairs = list(zip(_ranges(index), shape))
    wide = list(itertools.dropwhile(lambda pair: len(pair[0]) == 1, pairs))
    are_whole = all(along == range(length) for along, length in wide[1:])
    return bool(pairs) and are_whole and all(along.step == 1 for along, _ in wide[:1])


class _Layout(IntEnum):
    UNKNOWN = 0
    ORDERED = 1  # Its axes are in C's order, but it may have gaps.
    DENSE = 2


class _Layouts:
    """What is certain about the memory of each value, when the text runs."""

    def __init__(self, block: Suite) -> None:
        self._known: dict[GraphValue, _Layout] = {}
        self._visit(block)

    def is_dense(self, x: GraphValue) -> bool:
        return self._of(x) == _Layout.DENSE

    def note_dense(self, *values: GraphValue) -> None:
        self._known |= dict.fromkeys(values, _Layout.DENSE)

    def _of(self, x: GraphValue) -> _Layout:
        if not x.shape or x.is_uniform or (x.data is not None and x.data.flags.c_contiguous):
            return _Layout.DENSE
        return self._known.get(x, _Layout.UNKNOWN)

    def _visit(self, block: Suite) -> None:
        for op in block.ops:
            if op.kind == "loop":
                self._known |= zip(op.results, self._carried(op))
            elif op.blocks:
                for inner in op.blocks:
                    self._visit(inner)
                for result, *outputs in zip(op.results, *(inner.outputs for inner in op.blocks)):
                    self._known[result] = min(map(self._of, outputs))
            elif op.kind == "change":
                self._known |= zip(op.results[: op.detail], map(self._of, op.args))
            elif len(op.results) == 1:
                self._known[op.results[0]] = self._made(op)

    def _carried(self, loop: GraphOp) -> list[_Layout]:
        """The layouts that a loop's carries have in every iteration."""
        (body,) = loop.blocks
        layouts, before = list(map(self._of, loop.args)), None
        while layouts != before:
            self._known |= zip(body.params, layouts)
            self._visit(body)
            layouts, before = list(map(min, layouts, map(self._of, body.outputs))), layouts
        return layouts

    def _made(self, op: GraphOp) -> _Layout:
        (result,) = op.results
        if op.rule in ("argument", "allocation", "broadcast", "contiguous"):
            return _Layout.DENSE
        if op.kind in ("update", "own") or op.rule == UNCHANGED:
            return min(map(self._of, op.args[: 2 if op.rule == UNCHANGED else 1]))
        if op.rule == "reshape":
            return _Layout.DENSE if self.is_dense(op.args[0]) else _Layout.UNKNOWN
        if op.rule == "get" and op.kind == "view":
            is_one_run = _is_one_run(op.detail, op.args[0].shape)
            return min(self._of(op.args[0]), _Layout.DENSE if is_one_run else _Layout.ORDERED)
        if not isinstance(op.detail, str) or op.detail != "elementwise":
            return _Layout.UNKNOWN
        # NumPy lays a result out like its operands, and `+=` leaves it in an operand's variable.
        is_ordered = len(result.shape) == 1 or all(map(self._of, op.args))
        lenders = [x for x in op.args if x.type == result.type and _may_get_a_variable(x)]
        is_dense = is_ordered and all(map(self.is_dense, lenders))
        return _Layout.DENSE if is_dense else _Layout.UNKNOWN


def _may_get_a_variable(x: GraphValue) -> bool:
    """Whether a variable may hold the value as it is. A view of another variable gets none."""
    base = _base(x)
    is_temporary = base.op is not None and base.op.kind == "compute" and not base.name
    return base is x or is_temporary or base.data is not None
