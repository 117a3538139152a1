"""From a linked tape to the nodes that are worth compiling."""

import sys
from collections.abc import Container, Sequence

import numpy as np

from mpiad.trace import tape_ops
from mpiad.trace.tape import CUT, Loss, Marker, Node, Value
from mpiad.trace.whole_blocks import as_block

_BOOLEAN = ((), np.dtype(bool))
_SPECIAL = frozenset(
    {tape_ops.dependence, tape_ops.lost, tape_ops.guard, tape_ops.failing_guard, as_block}
)


def prune(
    entries: Sequence[Node | Marker],
    communication: Container[Node],
    outputs: Sequence[Value],
    keeps_guards: bool,
) -> tuple[list[Node | Marker], Value]:
    """Keep the outputs' ancestors and every active message, and set each value's `last_use`.

    A passive message, or a lost value, becomes the constant that it really was. A guard on a single
    active value becomes a cut. If guards are kept they form a chain of booleans, and the value that
    is returned beside the nodes says whether all of them hold.
    """
    # The walk is backwards, so `earlier` stands for the guards that it has yet to meet.
    earlier = holds = Value(_BOOLEAN)
    needed = set(outputs)
    kept: list[Node | Marker] = []
    for node in reversed(entries):
        if type(node) is not Node:
            kept.append(node)
        elif (function := node.op.function) not in _SPECIAL and node not in communication:
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
                # The tape may have been pruned before, for other outputs.
                for value in node.outputs:
                    value.last_use = -1
        elif function is tape_ops.guard or function is tape_ops.failing_guard:
            if node.is_active and not node.inputs[0].type[0]:
                kept.append(CUT)
            if node.is_active and keeps_guards:
                compared = node.inputs if function is tape_ops.guard else ()
                later, earlier = earlier, Value(_BOOLEAN)
                needed.update(compared)
                kept.append(Node(node.op, (earlier, *compared), (later,), node.site))
        elif function is tape_ops.dependence:
            continue
        elif function is tape_ops.lost or (not node.is_active and node in communication):
            _make_constant(node)
        else:
            needed.update(node.inputs)
            kept.append(node)
            for value in node.outputs:
                value.last_use = -1
    earlier.data = np.array(True)
    kept.reverse()

    for position, node in enumerate(kept):
        if type(node) is Node:
            for value in node.inputs:
                value.last_use = position
    for value in (*outputs, holds):
        value.last_use = sys.maxsize
    return kept, holds


def _make_constant(node: Node) -> None:
    if node.real is not None:
        (value,) = node.outputs
        value.data = node.real
        if node.is_active:
            value.loss = Loss(node.site, dict(node.op.params)["reason"])
