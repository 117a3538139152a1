"""From a collective of `rules` to mpi4py's call, as in native/binding.cc."""

import math
from typing import Any

import numpy as np

from mpiad.rules import Collective
from mpiad.runtime import native
from mpiad.runtime.mpi import MPI


def result_for(collective: Collective, x: np.ndarray) -> np.ndarray:
    result = np.zeros((sum(collective.receive), *x.shape[1:]), x.dtype)
    return x.copy() if collective.kind == "bcast" and x.shape == result.shape else result


def start(comm: Any, collective: Collective, x: np.ndarray, result: np.ndarray) -> MPI.Request:
    kind, root, op = collective.kind, collective.root, getattr(MPI, collective.op)
    datatype = native.mpi_datatype(x.dtype)
    row = math.prod(x.shape[1:]) * x.dtype.itemsize // datatype.size
    sent, received = (
        [count * row for count in counts] for counts in (collective.send, collective.receive)
    )
    source, target = (array.reshape(-1).view(np.uint8) for array in (x, result))
    whole, into = [source, datatype], [target, datatype]
    parts, into_parts = [source, sent, datatype], [target, received, datatype]
    calls = {
        "barrier": lambda: comm.Ibarrier(),
        "bcast": lambda: comm.Ibcast(into, root),
        "reduce": lambda: comm.Ireduce(whole, into, op, root),
        "allreduce": lambda: comm.Iallreduce(whole, into, op),
        "gather": lambda: comm.Igatherv(whole, into_parts, root),
        "scatter": lambda: comm.Iscatterv(parts, into, root),
        "allgather": lambda: comm.Iallgatherv(whole, into_parts),
        "reduce_scatter": lambda: comm.Ireduce_scatter(whole, into, sent, op),
        "alltoall": lambda: comm.Ialltoallv(parts, into_parts),
        "scan": lambda: comm.Iscan(whole, into, op),
        "exscan": lambda: comm.Iexscan(whole, into, op),
    }
    return calls[kind]()  # type: ignore[no-any-return]
