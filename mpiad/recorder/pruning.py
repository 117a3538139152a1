"""From a linked tape to the nodes that are worth compiling."""

import sys
from collections.abc import Sequence

import numpy as np

from mpiad.recorder import operations
from mpiad.recorder.mpi.messages import Log
from mpiad.recorder.solvers.nodes import as_piece
from mpiad.recorder.tape import CUT, Loss, Marker, Node, Value

_BOOLEAN = ((), np.dtype(bool))
_SPECIAL = frozenset({operations.dependence, operations.lost, operations.guard, operations.failing_guard, as_piece})


def prune(
    entries: Sequence[Node | Marker], log: Log, outputs: Sequence[Value], keeps_guards: bool
) -> tuple[list[Node | Marker], Value]:
    """Keep the outputs' ancestors and every active message, and set each `last_use`.

    A guard on a single active value becomes a cut. If guards are kept, the value that is returned too says whether all
    of them hold.
    """
    communication = {node for message in log.messages for part in message.parts.values() for node in part.nodes}
    # The walk is backwards, so `earlier` stands for the guards that it has yet to meet.
    earlier = holds = Value(_BOOLEAN)
    needed, kept = set(outputs), list[Node | Marker]()
    for node in reversed(entries):
        if type(node) is not Node:
            kept.append(node)
        elif (function := node.op.function) not in _SPECIAL and node not in communication:
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
                for value in node.outputs:  # The tape may have been pruned before, for other outputs.
                    value.last_use = -1
        elif function is operations.guard or function is operations.failing_guard:
            if node.is_active and not node.inputs[0].type[0]:
                kept.append(CUT)
            if node.is_active and keeps_guards:
                compared, later, earlier = node.inputs if function is operations.guard else (), earlier, Value(_BOOLEAN)
                needed.update(compared)
                kept.append(Node(node.op, (earlier, *compared), (later,), node.site))
        elif function is operations.dependence:
            continue
        elif function is operations.lost or (not node.is_active and node in communication):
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
