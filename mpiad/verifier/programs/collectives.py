"""From a collective of `rules` to the call of mpi4py that native/binding.cc would make of MPI."""

import math

import numpy as np

from mpiad.mpi_table import KINDS
from mpiad.rules import Collective
from mpiad.runtime import native
from mpiad.runtime.mpi import MPI


def result_for(collective: Collective, x: np.ndarray) -> np.ndarray:
    """The buffer for a collective's result. On the root of a broadcast it starts as the operand."""
    result = np.zeros((sum(collective.receive), *x.shape[1:]), x.dtype)
    is_operand = KINDS[collective.kind].has_one_buffer and x.shape == result.shape
    return x.copy() if is_operand else result


def start(comm: MPI.Comm, collective: Collective, x: np.ndarray, result: np.ndarray) -> MPI.Request:
    row = KINDS[collective.kind]
    datatype = native.mpi_datatype(x.dtype)
    width = math.prod(x.shape[1:]) * x.dtype.itemsize // datatype.size
    sent = [count * width for count in collective.send]
    received = [count * width for count in collective.receive]
    source = x.reshape(-1).view(np.uint8)
    target = result.reshape(-1).view(np.uint8)
    has_counts = row.packed_variant == "v"
    arguments = {
        "buf": [target, datatype],
        "sendbuf": [source, datatype],
        "recvbuf": [target, datatype],
        "recvcounts": sent,
        "op": getattr(MPI, collective.op),
        "root": collective.root,
    }
    if has_counts and row.sends == "each":
        arguments["sendbuf"] = [source, sent, datatype]
    if has_counts and row.receives == "each":
        arguments["recvbuf"] = [target, received, datatype]
    method = row.method("nonblocking", row.packed_variant)
    request: MPI.Request = getattr(comm, method.name)(*map(arguments.get, method.parameters))
    return request
