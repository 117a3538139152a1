"""Saving, while a function is recorded, the values that its backward sweep will read.

Which those are is known only once the tape is complete. So the recording goes by what an earlier
one needed: the results of the same *kinds* of node, where a kind is a line and a function. A wrong
guess costs only time, since a value that was not saved is computed again.

A line that runs once, such as the objective's, needs only the last of a loop's many results. Its
operands are saved as it reads them instead.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.addresses import have_same_bytes
from mpiad.trace.tape import Node, Op, Tape, Value


def _function_of(op: Op) -> Hashable:
    """What stands for an operation in its node's kind. Many apply their first parameter."""
    function, params = op
    if function is tape_ops.select:  # A recording that saves has this in place of a gather.
        return tape_ops.gather
    return id(params[0][1]) if params and callable(params[0][1]) else function


@dataclass
class Lesson:
    """What a function's earlier recordings have shown."""

    # By line, the functions whose results are worth saving.
    makers: dict[Site, set[Hashable]] = field(default_factory=dict)
    readers: set[Site] = field(default_factory=set)  # The lines whose operands are.
    # The lines of the recordings whose forward sweeps gave the function's own result.
    audited: set[Site] = field(default_factory=set)
    fits: bool = True  # Until what was saved and computed has exceeded the budget.

    @property
    def is_of_use(self) -> bool:
        return bool(self.audited) and self.fits

    def wants_results_like(self, node: Node) -> bool:
        return _function_of(node.op) in self.makers.get(node.site, ())

    def want_results_like(self, node: Node) -> None:
        self.makers.setdefault(node.site, set()).add(_function_of(node.op))


class Residuals:
    """Copies of the values of one recording that a lesson wants, up to `budget` bytes."""

    def __init__(self, tape: Tape, lesson: Lesson, budget: float) -> None:
        self.saved: dict[Hashable, np.ndarray] = {}
        self.room = budget
        self.makers, self.readers = lesson.makers, lesson.readers
        # Whether a write may have gone unseen, as to an open send. Only a sweep would show that.
        self.is_in_doubt = False
        self.compared_bytes = 0  # In looking for the writes of foreign code.
        self._entries = tape.entries

    def offer(self, value: Value, real: object) -> None:
        """Do what `offer_result` does, if the tape's last node has made the value."""
        node = self._entries[-1]
        if type(node) is Node and node.site in self.makers and value in node.outputs:
            self.offer_result(node.op, node.site, value, real)

    def offer_result(self, op: Op, site: Site, value: Value, real: object) -> None:
        """Save the result of an operation if it is wanted. Its line must be among the makers."""
        if _function_of(op) in self.makers[site]:
            self.save(value, real)

    def save(self, value: Value, real: object) -> None:
        """Keep a copy of what a value really is, if there is room."""
        if self.room > 0 and value not in self.saved:
            copy = np.array(real, order="C")
            if (copy.shape, copy.dtype) == value.type:
                self.saved[value] = copy
                self.room -= copy.nbytes

    def watch_send(self, read: Callable[[], np.ndarray]) -> Callable[[], None]:
        """Look at the data of a request that has just started, and return what its wait must call.

        Whether a change reaches the peer depends on the message's size, which may differ from that
        in any audited call.
        """
        sent = np.array(read())

        def compare() -> None:
            self.is_in_doubt |= not have_same_bytes(sent, read())

        return compare
