"""Making a loop's first and last iterations like the others, for a tape that is to be printed.

Rolling leaves an iteration outside its loop if it differs in any way. That costs a compiler little,
but a reader has to go through the body again. Neither change here alters any result.
"""

import itertools
from collections.abc import Container, Hashable, Iterable, Sequence

from mpiad.trace import tape_ops
from mpiad.trace.call_stacks import line_of
from mpiad.trace.tape import CUT, Marker, Node, Op, Value

_MOST_UNLIKE_THE_REST = 3  # First iterations that do less, since their data is not yet active.


def with_whole_iterations(
    entries: Sequence[Node | Marker],
    pruned: Sequence[Node | Marker],
    seeds: Iterable[Value],
    communication: Container[Node],
) -> list[Node | Marker]:
    """The pruned tape, and the nodes it has lost though the same work is needed at other times.

    A last iteration prepares values that no next one reads. Such a node comes back just after the
    last entry before it that was kept, and `last_use` is brought up to date.
    """
    kept = {entry for entry in pruned if type(entry) is Node}
    needed_work = set(map(_work, kept))
    available = {*seeds, *(value for node in kept for value in node.outputs)}
    following: dict[int, list[Node]] = {}  # By the position in `pruned` that they follow.
    position = -1
    for entry in entries:
        if type(entry) is not Node or entry in kept:
            position += 1
            while pruned[position] is not entry:  # Pruning has added guards and cuts.
                position += 1
        elif entry not in communication and entry.outputs and _work(entry) in needed_work:
            is_computed = all(value.data is None for value in entry.outputs)
            if is_computed and all(_is_at_hand(value, available) for value in entry.inputs):
                available.update(entry.outputs)
                for value in entry.outputs:
                    value.last_use = -1  # The tape may have been pruned before, for other outputs.
                following.setdefault(position, []).append(entry)
    whole: list[Node | Marker] = [*following.get(-1, ())]
    for position, entry in enumerate(pruned):
        whole += [entry, *following.get(position, ())]
    for position, entry in enumerate(whole):
        for value in entry.inputs if type(entry) is Node else ():
            value.last_use = max(value.last_use, position)
    return whole


def _work(node: Node) -> Hashable:
    return (
        line_of(node.site),
        node.op.function,
        len(node.inputs),
        tuple(x.type for x in node.outputs),
    )


def _is_at_hand(value: Value, available: Container[Value]) -> bool:
    return value in available if value.data is None else value.loss is None


def starting_unevenly(entries: Sequence[Node | Marker]) -> set[Marker]:
    """The loops in which the first iteration does other work than the one after the early ones."""
    steady = _MOST_UNLIKE_THE_REST + 1
    starts: dict[Marker, list[int]] = {}
    for position, entry in enumerate(entries):
        if type(entry) is Marker and entry != CUT:
            starts.setdefault(entry, []).append(position)

    def work(start: int, end: int) -> list[Hashable]:
        return [_work(entry) for entry in entries[start:end] if type(entry) is Node]

    return {
        marker
        for marker, at in starts.items()
        if len(at) > steady + 1 and work(at[0], at[1]) != work(at[steady], at[steady + 1])
    }


def steady_start(iterations: Sequence[list[Node]]) -> tuple[list[Node], list[list[Node]]]:
    """Split a loop into what has to come before it, and iterations that read their inputs alike.

    The first of those may read a constant, or one array twice, where later ones read two results.
    It gets a copy for each such result.
    """
    pairs = itertools.pairwise(iterations[: _MOST_UNLIKE_THE_REST + 2])
    for start, (first, second) in enumerate(pairs):
        if list(map(_work, first)) == list(map(_work, second)):
            copies, nodes = _with_copies(first, second)
            before = [node for earlier in iterations[:start] for node in earlier]
            return before + copies, [nodes, *iterations[start + 1 :]]
    return [], list(iterations)


def _with_copies(first: list[Node], second: list[Node]) -> tuple[list[Node], list[Node]]:
    """Nodes that copy what the first iteration carries in, and that iteration reading those."""
    made = {value for node in first for value in node.outputs}
    copies: dict[tuple[Value, Value], Node] = {}

    def copied(value: Value, later: Value, reader: Node) -> Value:
        if value in made or later not in made:
            return value
        # An elementwise operation converts an operand anyway, as the start of `total += x`.
        is_converted = reader.op.function is tape_ops.elementwise and value.data is not None
        if value.type != later.type and not (is_converted and later.type == reader.outputs[0].type):
            return value
        if (value, later) not in copies:
            op = Op.of(tape_ops.convert, shape=later.type[0], dtype=later.type[1])
            copies[value, later] = Node(op, (value,), (Value(later.type),), reader.site)
        return copies[value, later].outputs[0]

    nodes = []
    for node, twin in zip(first, second):
        inputs = [copied(value, later, node) for value, later in zip(node.inputs, twin.inputs)]
        nodes.append(Node(node.op, inputs, node.outputs, node.site))
    return list(copies.values()), nodes
