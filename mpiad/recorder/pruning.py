"""From a linked tape to the nodes that are worth compiling."""

import sys
from collections.abc import Sequence

import numpy as np

from mpiad.recorder import operations
from mpiad.recorder.mpi.messages import Log
from mpiad.recorder.solvers.nodes import as_piece
from mpiad.recorder.tape import CUT, Loss, Marker, Node, Op, Value

_BOOLEAN = ((), np.dtype(bool))
_GUARDS = (operations.guard, operations.failing_guard)


def prune(
    entries: Sequence[Node | Marker], log: Log, outputs: Sequence[Value], keeps_guards: bool
) -> tuple[list[Node | Marker], Value]:
    """Keep the outputs' ancestors and every active message, and set each `last_use`.

    A guard on a single active value becomes a cut. If guards are kept, the value that is returned too says whether all
    of them hold.
    """
    communication = {node for message in log.messages for part in message.parts.values() for node in part.nodes}
    holds = Value(_BOOLEAN, np.array(True))
    candidates: list[tuple[Node | Marker, bool]] = []
    for node in entries:
        if isinstance(node, Marker):
            candidates.append((node, True))
        elif node.op.function is operations.dependence:
            continue
        elif node.op.function is operations.lost or (node in communication and not node.is_active):
            _make_constant(node)
        elif node.op.function not in _GUARDS:
            candidates.append((node, node in communication or node.op.function is as_piece))
        elif node.is_active:
            if keeps_guards:
                compared = node.inputs if node.op.function is operations.guard else ()
                chained = Node(Op(node.op.function), (holds, *compared), (Value(_BOOLEAN),), node.site)
                candidates.append((chained, True))
                (holds,) = chained.outputs
            if not node.inputs[0].type[0]:
                candidates.append((CUT, True))

    needed, kept = {*outputs, holds}, list[Node | Marker]()
    for node, is_root in reversed(candidates):
        if isinstance(node, Marker):
            kept.append(node)
        elif is_root or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    kept.reverse()

    for node in kept:  # The tape may have been pruned before, for other outputs.
        for value in node.outputs if isinstance(node, Node) else ():
            value.last_use = -1
    for position, node in enumerate(kept):
        for value in node.inputs if isinstance(node, Node) else ():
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
