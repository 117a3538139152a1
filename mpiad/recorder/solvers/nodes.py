"""The nodes of unrecorded calls, and what a recording notes about them until its ranks are linked."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from mpiad.pieces import Piece
from mpiad.pieces.solvers import Solution
from mpiad.recorder.mpi.messages import Message
from mpiad.recorder.session import Session
from mpiad.recorder.tape import Node, Value

BOOLEAN = ((), np.dtype(bool))


def as_piece(*inputs: Any, piece: Piece | None = None) -> NoReturn:
    """Marks a node that is a piece of its own. It is never pruned, since other ranks count on it."""
    raise AssertionError("an unrecorded call is a piece of its own, and is never staged")


def piece_of(node: Node) -> Piece | None:
    return node.op.params[0][1] if node.op.function is as_piece else None


@dataclass(eq=False)
class Solve:
    """One call of a solver. Its residual stands on the tape behind its node, as if the program had computed it."""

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
    moved: Value = field(default_factory=lambda: Value(BOOLEAN))  # Whether a sweep has other arguments than the run.
    solves: list[Solve] = field(default_factory=list)  # In the order of their ends.
    customs: list[tuple[Node, Callable[..., Piece]]] = field(default_factory=list)
    depth: int = 0


_calls: weakref.WeakKeyDictionary[Session, Calls] = weakref.WeakKeyDictionary()


def calls_of(session: Session) -> Calls:
    return _calls.get(session) or _calls.setdefault(session, Calls())
