"""From a linked tape to the nodes that are worth compiling."""

import sys
from collections.abc import Sequence

import numpy as np

from mpiad.recorder import operations
from mpiad.recorder.mpi.messages import Log
from mpiad.recorder.solvers.nodes import as_piece
from mpiad.recorder.tape import CUT, Loss, Marker, Node, Value

_BOOLEAN = ((), np.dtype(bool))


def prune(
    entries: Sequence[Node | Marker], log: Log, outputs: Sequence[Value], keeps_guards: bool
) -> tuple[list[Node | Marker], Value]:
    """Keep the outputs' ancestors and every active message, and set each `last_use`.

    A guard on a single active value becomes a cut. If guards are kept, the value that is returned too says whether all
    of them hold.
    """
    communication = {node for message in log.messages for part in message.parts.values() for node in part.nodes}
    holds = Value(_BOOLEAN, np.array(True))
    candidates: list[Node | Marker] = []
    for node in entries:
        if type(node) is not Node:
            candidates.append(node)
        elif (function := node.op.function) is operations.dependence:
            continue
        elif function is operations.lost or (not node.is_active and node in communication):
            _make_constant(node)
        elif function is not operations.guard and function is not operations.failing_guard:
            candidates.append(node)
        elif node.is_active:
            if keeps_guards:
                compared = node.inputs if function is operations.guard else ()
                candidates.append(Node(node.op, (holds, *compared), (holds := Value(_BOOLEAN),), node.site))
            if not node.inputs[0].type[0]:
                candidates.append(CUT)

    needed, kept = {*outputs, holds}, list[Node | Marker]()
    for node in reversed(candidates):
        if type(node) is Node:
            if needed.isdisjoint(node.outputs) and node not in communication and node.op.function is not as_piece:
                continue
            needed.update(node.inputs)
            for value in node.outputs:  # The tape may have been pruned before, for other outputs.
                value.last_use = -1
        kept.append(node)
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
