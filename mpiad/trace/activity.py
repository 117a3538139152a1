"""Which nodes of one rank's tape depend on a differentiated argument."""

import heapq
import operator
from collections import defaultdict
from collections.abc import Iterable

from mpiad.trace import tape_ops
from mpiad.trace.stretches import flat, stretch_of
from mpiad.trace.tape import Node, Value


class Activity:
    """Spreads activity over a tape, as more and more of its nodes turn out to be active.

    To *fire* a node is to mark it and its outputs as active, and then all nodes that wait for
    those. One pass fires what depends on this rank's own arguments. Whether a message is active
    only its sender knows, so the caller fires receives as it learns of them, and asks with
    `take_fired` what has followed.

    A flat stretch's results each depend on only some of its inputs. Finding out which takes a pass
    over all its operations, so that is put off until its inputs have settled.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._fired: list[Node] = []
        self._waiting: dict[Value, list[Node]] = defaultdict(list)  # The readers of passive values.
        self._flat: dict[Node, int] = {}  # The flat stretches, with their positions on the tape.
        self._stale: list[tuple[int, Node]] = []  # A heap of those that have a new active input.
        waiting, awaited, fired = self._waiting, self._waiting.keys(), self._fired
        for position, node in enumerate(nodes):
            if (function := node.op.function) is tape_ops.stopped:
                continue
            is_active = False
            for value in node.inputs:
                if is_active := value.is_active:
                    break
            if function is flat:
                self._flat[node] = position
            elif is_active and not node.is_active and awaited.isdisjoint(node.outputs):
                node.is_active = True  # Nearly every node: nothing before it uses its results.
                fired.append(node)
                for value in node.outputs:
                    value.is_active = True
                continue
            if is_active:
                self.fire(node)
                self._settle()
            if function is flat or not is_active:
                for value in node.inputs:
                    if value.data is None and not value.is_active:
                        waiting[value].append(node)

    def take_fired(self) -> list[Node]:
        """The nodes that have become active since the last call."""
        self._settle()
        fired, self._fired = self._fired, []
        return fired

    def fire(self, node: Node) -> None:
        pending = [node]
        while pending:
            if (node := pending.pop()).is_active:
                continue
            node.is_active = True
            if node in self._flat:
                heapq.heappush(self._stale, (self._flat[node], node))
                continue
            self._fired.append(node)
            for value in node.outputs:
                value.is_active = True
                pending += self._waiting.pop(value, ())

    def _settle(self) -> None:
        """Spread activity through the stale flat stretches, earliest first."""
        while self._stale:
            _, node = heapq.heappop(self._stale)
            node.is_active = False  # So that it fires again if another input becomes active.
            stretch = stretch_of(node)
            assert stretch
            given = [value.is_active for value in node.inputs]
            flags = stretch.block().spread(given, False, operator.or_)
            for value, flag in zip(node.outputs, flags):
                value.is_active = flag
                if flag:
                    for waiting in self._waiting.pop(value, ()):
                        self.fire(waiting)
