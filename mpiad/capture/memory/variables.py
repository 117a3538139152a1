"""Passive data that is tracked only so that a replay can have new contents for it.

Such *variables* are the arrays from outside that change, the floats that the last call has left
behind, and the masks that select.

A few rules change what a call does with tracked data: a sparse matrix keeps its zeros, and a
parameter with no derivative is refused. That must not happen to passive data. So before such a call
it stops being tracked, and a replay cannot have new contents for it.
"""

import operator
from collections.abc import Iterable

from mpiad.capture.memory.reach import reachable
from mpiad.capture.session import Call, Session
from mpiad.trace.stretches import stretch_of
from mpiad.trace.tape import Node, Value

# What the nodes of these packages give may depend on more than their inputs.
_HIDDEN_INPUTS = ("mpiad.capture.mpi", "mpiad.capture.solvers")
_MISTAKEN = (
    "mpiad took active data in this call for passive, which is a fault to report. "
    "Set MPIAD_REPLAY=0."
)

_Tracked = tuple[object, Value]  # A thing, and its cause.


class _FromVariables:
    """The values that are variables, or were computed from them and constants alone."""

    def __init__(self) -> None:
        self.values: set[Value] = set()
        self.position = 0  # On the tape, up to which that is known.

    def spread(self, node: Node) -> None:
        if self.values.isdisjoint(node.inputs):
            return
        if node.op.function.__module__.startswith(_HIDDEN_INPUTS):
            return
        others = [value.data is None and value not in self.values for value in node.inputs]
        if stretch := stretch_of(node):
            others = stretch.block().spread(others, False, operator.or_)
            self.values.update(value for value, other in zip(node.outputs, others) if not other)
        elif not any(others):
            self.values.update(node.outputs)


def begin(session: Session, values: Iterable[Value]) -> None:
    session.kept(_FromVariables).values.update(values)


def release(session: Session, call: Call) -> bool:
    """Stop tracking whatever the call is given that depends on variables alone.

    Returns whether there was any.
    """
    released, _ = _sorted(session, call)
    session.refuse(call, [cause for _, cause in released], _MISTAKEN)
    for thing, _ in released:
        session.shadow.forget(thing)
    return bool(released)


def are_beside_other_data(session: Session, call: Call) -> bool:
    """Whether the call is given both what depends on variables alone, and other tracked data."""
    return all(_sorted(session, call))


def _sorted(session: Session, call: Call) -> tuple[list[_Tracked], list[_Tracked]]:
    """The call's tracked data that depends on variables alone, and the rest if there are any."""
    known, shadow = session.kept(_FromVariables), session.shadow
    if session.selectors:
        known.values.update(session.selectors.newly_taken())
    if not known.values:
        return [], []
    causes = [(thing, cause) for thing in reachable(call.things) if (cause := shadow.cause(thing))]
    start, known.position = known.position, session.tape.position()
    for entry in session.tape.entries[start:]:
        if type(entry) is Node:
            known.spread(entry)
    passive = [(thing, cause) for thing, cause in causes if cause in known.values]
    return passive, [(thing, cause) for thing, cause in causes if cause not in known.values]
