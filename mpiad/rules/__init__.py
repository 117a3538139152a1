"""One entry for each MPI operation: its primitive, result shapes, adjoint, tangent, batching and a
line of prose.
"""

from mpiad.rules.checks import require
from mpiad.rules.collectives import KINDS, Collective, collect, icollective, wait_collective
from mpiad.rules.description import markdown
from mpiad.rules.fused import FUSABLE, FUSED, Step, fused
from mpiad.rules.point_to_point import MODES, drop, irecv, isend, probe, ready, wait_recv, wait_send
from mpiad.rules.storage import NEW_LOOP, append, keep, load, recall, seek
from mpiad.rules.table import (
    RULES,
    Communicator,
    Context,
    Reversal,
    Rule,
    integer,
    is_differentiable,
    is_key,
    refuse_differentiation,
)

__all__ = [
    "FUSABLE",
    "FUSED",
    "KINDS",
    "MODES",
    "NEW_LOOP",
    "RULES",
    "Collective",
    "Communicator",
    "Context",
    "Reversal",
    "Rule",
    "Step",
    "append",
    "collect",
    "drop",
    "fused",
    "icollective",
    "integer",
    "irecv",
    "is_differentiable",
    "is_key",
    "isend",
    "keep",
    "load",
    "markdown",
    "probe",
    "ready",
    "recall",
    "refuse_differentiation",
    "require",
    "seek",
    "wait_collective",
    "wait_recv",
    "wait_send",
]
