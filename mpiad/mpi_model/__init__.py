"""What MPI promises about matching, and no more.

It sees envelopes and bytes, and knows nothing of mpi4py.
"""

from mpiad.mpi_model.choices import DEFER, Choice, Plan
from mpiad.mpi_model.operations import (
    ANY,
    NOWHERE,
    PICKLED,
    Amount,
    Arrival,
    CommContext,
    Fault,
    Mention,
    Operation,
    Payload,
    RankStep,
    Reply,
    Share,
)
from mpiad.mpi_model.world import World

__all__ = [
    "ANY",
    "DEFER",
    "NOWHERE",
    "PICKLED",
    "Amount",
    "Arrival",
    "Choice",
    "CommContext",
    "Fault",
    "Mention",
    "Operation",
    "Payload",
    "Plan",
    "RankStep",
    "Reply",
    "Share",
    "World",
]
