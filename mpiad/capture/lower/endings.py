"""The end of a tape as a chain, for the analyses that look no further back."""

from collections.abc import Sequence

import numpy as np

from mpiad.capture.lower.cutting import cut
from mpiad.capture.mpi import messages as mpi
from mpiad.execute import Chain
from mpiad.trace import tape_ops
from mpiad.trace.pruning import prune
from mpiad.trace.tape import Node, Value
from mpiad.typing import Array


def ending(
    nodes: Sequence[Node], seeds: list[Value], outputs: list[Value], members: tuple[int, ...]
) -> tuple[Chain, list[Array]]:
    """A chain that shows the outputs' replication and tails, and its constants. It cannot be run.

    It begins at the last collectives that give all the `members` one result.
    """
    needed = {value for value in outputs if value.data is None}
    kept: list[Node] = []
    for node in reversed(nodes):
        if not needed:
            break
        if needed.isdisjoint(node.outputs):
            continue
        needed.difference_update(node.outputs)
        if node.is_active and _is_shared(node, members):
            node = Node(node.op, list(map(_blank, node.inputs)), node.outputs, node.site)
            node.is_active = True
        elif node.real is None or node.is_active:
            needed.update([value for value in node.inputs if value.data is None])
        kept.append(node)
    kept.reverse()
    arrivals = {node for node in kept if node.real is not None}
    entries, _ = prune(kept, arrivals, outputs, keeps_guards=False)
    with tape_ops.numpy_semantics():
        chain, constants = cut(entries, seeds, outputs)
    return chain, [np.asarray(value.data) for value in constants]


def _is_shared(node: Node, members: tuple[int, ...]) -> bool:
    if node.op.function is not mpi._wait_collective:
        return False
    params = dict(node.op.params)
    is_of_all = set(params["context"].comm.members) == set(members)
    return is_of_all and params["collective"].row.shares_result


def _blank(value: Value) -> Value:
    shape, dtype = value.type
    return Value(value.type, np.broadcast_to(np.zeros((), dtype), shape))
