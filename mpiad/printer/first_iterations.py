"""Recording a program again, so that the first iterations of its loops read like the others.

`capture/loop_state.py` says why they do not. The second recording is only another form of the
program: the gradient, and all its checks, come from the first.
"""

import contextlib
import os

import numpy as np

from mpiad import capture
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import Captured, record
from mpiad.gradient.replay.races import resolved
from mpiad.runtime.group import Group
from mpiad.transform.analysis.dataflow import equations


def with_even_loops(group: Group, first: Captured, again: Invocation) -> Captured | None:
    """A recording of `again`, if that has the same result and fewer operations. Collective.

    The function runs only if some loop of the `first` recording could gain from it.
    """
    early = capture.worth_starting_early(group.gather(first.late_state))
    if not early:
        return None
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            second = resolved(group, again, record(group, again, "adjoint_source", early=early))
    except Exception as error:
        if not group.has_left_others:
            return None
        error.add_note("To print its loops, mpiad ran the program twice. This was the second run.")
        raise
    with group.together():
        second = as_printable(second)
        ours, theirs = first.real or [], second.real or []
        is_same = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
        saved = _size(first) - _size(second)
    are_same, savings = zip(*group.gather((is_same, saved)))
    return second if all(are_same) and sum(savings) > 0 else None


def as_printable(captured: Captured) -> Captured:
    """The program as one jaxpr, even if it has kernels."""
    with captured.semantics():
        return captured.with_program(captured.printable()) if captured.printable else captured


def _size(captured: Captured) -> int:
    with captured.semantics():
        return sum(1 for _ in equations(captured.program.staged.program))
