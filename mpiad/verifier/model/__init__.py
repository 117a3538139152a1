"""What MPI promises about matching, and no more.

It sees envelopes and bytes, and knows nothing of mpi4py.
"""

from mpiad.verifier.model.choices import DEFER, Choice, Plan
from mpiad.verifier.model.operations import (
    ANY,
    NOWHERE,
    PICKLED,
    Amount,
    Arrival,
    Context,
    Fault,
    Mention,
    Operation,
    Payload,
    Reply,
    Share,
    Step,
)
from mpiad.verifier.model.world import World

__all__ = [
    "ANY",
    "DEFER",
    "NOWHERE",
    "PICKLED",
    "Amount",
    "Arrival",
    "Choice",
    "Context",
    "Fault",
    "Mention",
    "Operation",
    "Payload",
    "Plan",
    "Reply",
    "Share",
    "Step",
    "World",
]
