"""What MPI promises about matching, and no more.

The model sees envelopes and bytes, and knows nothing of mpi4py. A rank hands it *steps*: some
operations to post, and some to wait for. A `World` is one run. It answers each step as an MPI would
that buffers every send and synchronises no collective, and makes the `choices` that MPI leaves open
as its plan says.

The finished run is then examined:

- `stalls` replays it under an MPI that buffers nothing.
- `ordering` says what was certain to come first, which `hazards` and `conflicts` need.
- `diagnosis` collects the faults, and `wording` puts them in words.
"""

from mpiad.mpi_model.choices import DEFER, Choice, Plan, Steering
from mpiad.mpi_model.operations import (
    ANY,
    NOWHERE,
    PICKLED,
    Amount,
    Arrival,
    BsendSpace,
    CommContext,
    Fault,
    Mention,
    Operation,
    Payload,
    RankStep,
    Reply,
    Share,
    Shares,
    WindowAccess,
)
from mpiad.mpi_model.runs import ByteRuns
from mpiad.mpi_model.world import World

__all__ = [
    "ANY",
    "DEFER",
    "NOWHERE",
    "PICKLED",
    "Amount",
    "Arrival",
    "BsendSpace",
    "ByteRuns",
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
    "Shares",
    "Steering",
    "WindowAccess",
    "World",
]
