"""The primitives that stand for MPI in a jaxpr, with their adjoints, tangents and batching.

`mpiad.mpi_table` says which operations there are. `rule` says what a rule is.
"""

from mpiad.rules.checks import require
from mpiad.rules.collectives import BlockShapes, Collective, collect, icollective, wait_collective
from mpiad.rules.fused import FUSED, FusedStep, fused
from mpiad.rules.point_to_point import drop, irecv, isend, probe, ready, wait_recv, wait_send
from mpiad.rules.rule import (
    RULES,
    Communicator,
    Context,
    Reversal,
    Rule,
    integer,
    is_differentiable,
    is_in_the_transformer,
    is_key,
    refuse_differentiation,
)
from mpiad.rules.slices import SlicedReduction
from mpiad.rules.storage import NEW_LOOP, append, keep, load, recall, seek

__all__ = [
    "FUSED",
    "NEW_LOOP",
    "RULES",
    "BlockShapes",
    "Collective",
    "Communicator",
    "Context",
    "FusedStep",
    "Reversal",
    "Rule",
    "SlicedReduction",
    "append",
    "collect",
    "drop",
    "fused",
    "icollective",
    "integer",
    "irecv",
    "is_differentiable",
    "is_in_the_transformer",
    "is_key",
    "isend",
    "keep",
    "load",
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
