"""The nodes of unrecorded calls, and what a recording notes about them until its ranks are linked."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mpiad.capture.mpi.messages import Message
from mpiad.capture.session import Session
from mpiad.execute import Block
from mpiad.execute.solvers import Solution
from mpiad.trace.tape import Node, Value

BOOLEAN = ((), np.dtype(bool))


@dataclass(eq=False)
class Solve:
    """One call of a solver.

    Its residual stands on the tape behind its node, as if the program had computed it.
    """

    node: Node
    solution: Solution
    depth: int  # The residuals that it lies within.
    entries: slice  # The residual's, on the tape.
    messages: Sequence[Message]  # Likewise.
    outputs: list[Value]  # The residual, and then the unknowns as it has left them.
    causes: list[Value]  # What the solver could reach.
    start: list[Value]
    members: tuple[int, ...]  # Ranks that are known to take part, whatever the messages show.


@dataclass
class Calls:
    # Whether a sweep has other arguments than the run.
    moved: Value = field(default_factory=lambda: Value(BOOLEAN))
    solves: list[Solve] = field(default_factory=list)  # In the order of their ends.
    customs: list[tuple[Node, Callable[..., Block]]] = field(default_factory=list)
    depth: int = 0


_calls: weakref.WeakKeyDictionary[Session, Calls] = weakref.WeakKeyDictionary()


def calls_of(session: Session) -> Calls:
    return _calls.get(session) or _calls.setdefault(session, Calls())
