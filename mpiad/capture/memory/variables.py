"""Passive arrays that are tracked only so that a replay can take new contents for them.

A few rules change what a call does with tracked data: a sparse matrix keeps its zeros, and a kernel
runs as Python. That must not happen to passive data. So before such a call it stops being tracked,
and the recording is not replayed.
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
    known, shadow = session.kept(_FromVariables), session.shadow
    if not known.values:
        return False
    causes = [(thing, cause) for thing in reachable(call.things) if (cause := shadow.cause(thing))]
    start, known.position = known.position, session.tape.position()
    for entry in session.tape.entries[start:]:
        if type(entry) is Node:
            known.spread(entry)
    released = [(thing, cause) for thing, cause in causes if cause in known.values]
    session.refuse(call, [cause for _, cause in released], _MISTAKEN)
    for thing, _ in released:
        shadow.forget(thing)
    return bool(released)
