"""What a recording notes about its unrecorded calls, until its ranks are linked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mpiad.capture.mpi.messages import Message
from mpiad.capture.session import Session
from mpiad.execute import Block
from mpiad.execute.solvers import Solution
from mpiad.trace.tape import Marker, Node, Tape, Value

BOOLEAN = ((), np.dtype(bool))


@dataclass(eq=False)
class Solve:
    """One call of a solver.

    Its residual stands on the tape behind its node, as if the program had computed it.
    """

    node: Node
    solution: Solution
    depth: int  # The number of residuals that it lies within.
    entries: slice  # Where its residual is on the tape.
    messages: Sequence[Message]  # The messages of its residual.
    outputs: list[Value]  # The residual, and then the unknowns as the residual has left them.
    causes: list[Value]  # What the solver could reach.
    start: list[Value]  # A Krylov solver's first guess, if that is tracked.
    members: tuple[int, ...]  # Ranks that are known to take part, whatever the messages show.


@dataclass
class UnrecordedCalls:
    """All such calls of one recording."""

    # Whether a sweep has other arguments than the run.
    moved: Value = field(default_factory=lambda: Value(BOOLEAN))
    solves: list[Solve] = field(default_factory=list)  # In the order of their ends.
    # The calls with a registered adjoint: the node of each, and what makes its block.
    customs: list[tuple[Node, Callable[..., Block]]] = field(default_factory=list)
    depth: int = 0  # The number of residuals that are being recorded now.
    # Whether some constants are results that move with the arguments, and need no derivative.
    has_results_as_constants: bool = False


def entries_in(tape: Tape, span: slice) -> list[Node | Marker]:
    """A part of the tape, with its nested lists spliced in."""
    nested = (entry if isinstance(entry, list) else [entry] for entry in tape.entries[span])
    return [item for items in nested for item in items]


def calls_of(session: Session) -> UnrecordedCalls:
    return session.kept(UnrecordedCalls)
