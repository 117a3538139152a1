"""Saving, while a function is recorded, the values that its backward sweep will read.

Which those are is known only once the tape is complete. So the recording goes by what an earlier
one needed: the results of the same *kinds* of node, where a kind is a line and a function. A wrong
guess costs only time, since a value that was not saved is computed again.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Op, Tape, Value

_FEW = 4  # If no more results of a kind are needed, they are taken to be its last.


def _function_of(op: Op) -> Hashable:
    """What stands for an operation in its node's kind. Many apply their first parameter."""
    function, params = op
    if function is tape_ops.select:  # A recording that saves has this in place of a gather.
        return tape_ops.gather
    return id(params[0][1]) if params and callable(params[0][1]) else function


@dataclass
class Lesson:
    """What a function's earlier recordings have shown."""

    # By line, the functions whose results are worth saving, and whether all of those are.
    wanted: dict[Site, dict[Hashable, bool]] = field(default_factory=dict)
    # The lines of the recordings whose forward sweeps gave the function's own result.
    audited: set[Site] = field(default_factory=set)
    fits: bool = True  # Until what was saved and computed has exceeded the budget.

    @property
    def is_of_use(self) -> bool:
        return bool(self.audited) and self.fits

    def wants_all_like(self, node: Node) -> bool:
        return self.wanted.get(node.site, {}).get(_function_of(node.op), False)

    def want(self, nodes: Iterable[Node], was_followed: bool) -> None:
        """Learn that the results of these nodes were needed, and had not been saved.

        If the lesson `was_followed` then, the last few of a kind have not been enough.
        """
        kinds = Counter([(node.site, _function_of(node.op)) for node in nodes])
        for (site, function), count in kinds.items():
            functions = self.wanted.setdefault(site, {})
            is_known = function in functions
            functions[function] = count > _FEW or functions.get(function, False)
            functions[function] |= was_followed and is_known


class Residuals:
    """Copies of the values of one recording that a lesson wants, up to `budget` bytes."""

    def __init__(self, tape: Tape, lesson: Lesson, budget: float) -> None:
        self.saved: dict[Hashable, np.ndarray] = {}
        self.room = budget
        self.wanted = lesson.wanted
        self._entries = tape.entries
        self._latest = defaultdict[Hashable, deque[Value]](deque)  # By kind, if a few are wanted.

    def offer(self, value: Value, real: object) -> None:
        """Do what `offer_result` does, if the tape's last node has made the value."""
        node = self._entries[-1]
        if type(node) is Node and node.site in self.wanted and value in node.outputs:
            self.offer_result(node.op, node.site, value, real)

    def offer_result(self, op: Op, site: Site, value: Value, real: object) -> None:
        """Save what the result of an operation really is, if it is wanted. Its line must be."""
        wants_all = self.wanted[site].get(function := _function_of(op))
        if wants_all is None or self.room <= 0 or value in self.saved:
            return
        copy = np.array(real, order="C")
        if (copy.shape, copy.dtype) != value.type:
            return
        self.saved[value] = copy
        self.room -= copy.nbytes
        if not wants_all:
            latest = self._latest[site, function]
            latest.append(value)
            if len(latest) > _FEW:
                self.room += self.saved.pop(latest.popleft()).nbytes
