"""mpi4py on the model.

While a simulation runs, the methods of mpi4py's own classes are replaced, so it does not matter how
or when a program got hold of them. What involves no other rank, such as datatypes and statuses, is
left to the real MPI.
"""

from mpiad.verifier.mpi import (  # noqa: F401, RUF100
    attributes,
    buffered,
    collectives,
    environment,
    files,
    messages,
    objects,
    one_sided,
    topologies,
)
from mpiad.verifier.mpi.process import Abandoned, Process
from mpiad.verifier.mpi.standins import installed

__all__ = ["Abandoned", "Process", "installed"]
