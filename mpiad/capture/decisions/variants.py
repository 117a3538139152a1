"""Variants of a probe's program, which are cut only for the rare call that needs one."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from mpiad.execute import Chain
from mpiad.trace.pruning import prune
from mpiad.trace.tape import Marker, Node, Value

Entries = Sequence[Node | Marker]
# From a pruned tape and its outputs to a chain, and the constants that it takes after the leaves.
Cutter = Callable[[Entries, list[Value]], tuple[Chain, list[Value]]]
# From a copy of a node with one result to the nodes that take its place. The last gives the result.
Change = Callable[[Node], list[Node]]


class Variants(NamedTuple):
    """A pruned tape, with its nodes that communicate."""

    entries: Entries
    communication: Container[Node]
    cut: Cutter

    def chain(
        self, changes: Mapping[Value, Change], outputs: Sequence[Value]
    ) -> tuple[Chain, list[Value]]:
        """Cut a copy of the tape, in which the nodes that make some values are changed.

        Pruning writes to the values, and the recording's other programs still use the originals.
        """
        twins: dict[Value, Value] = {}
        entries: list[Node | Marker] = []
        communication = set[Node]()
        for entry in self.entries:
            if not isinstance(entry, Node):
                entries.append(entry)
                continue
            node = copy.copy(entry)
            node.inputs = [twins.get(value, value) for value in entry.inputs]
            node.outputs = list(map(copy.copy, entry.outputs))
            change = changes.get(entry.outputs[0]) if entry.outputs else None
            nodes = change(node) if change else [node]
            twins |= zip(entry.outputs, nodes[-1].outputs)
            entries += nodes
            if entry in self.communication:
                communication.add(node)
        wanted = [twins.get(value, value) for value in outputs]
        return self.cut(prune(entries, communication, wanted, keeps_guards=False)[0], wanted)

    def sent(self) -> list[Value]:
        """Return the active data that the tape's messages take."""
        nodes = (e for e in self.entries if isinstance(e, Node) and e in self.communication)
        operands = (value for node in nodes for value in node.inputs)
        return [value for value in operands if value.is_active and value.type[1].kind in "fc"]
