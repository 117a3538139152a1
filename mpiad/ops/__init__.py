"""MPI calls for programs written in JAX.

They work eagerly, under `jax.jit` and `jax.vmap`, and under `mpiad.grad`.

Calls run in program order without tokens, and results are returned, not written into an argument.
`comm=None` is a private duplicate of the world, which plain mpi4py traffic cannot match. Peers and
tags may be traced integers. A call whose name starts with "i" returns a `Request` for `wait`.

The examples in this package run on three ranks, after these lines:

    >>> import jax.numpy as jnp
    >>> from mpi4py import MPI
    >>> from mpiad import ops
    >>> rank = MPI.COMM_WORLD.rank
    >>> left, right = (rank - 1) % 3, (rank + 1) % 3
    >>> ring = MPI.COMM_WORLD.Create_cart([3], periods=[True])
"""

from jax.extend.backend import backends

from mpiad.ops.collectives import (
    allgather,
    allgatherv,
    allreduce,
    alltoall,
    alltoallv,
    alltoallw,
    barrier,
    bcast,
    exscan,
    gather,
    gatherv,
    iallgather,
    iallgatherv,
    iallreduce,
    ialltoall,
    ialltoallv,
    ialltoallw,
    ibarrier,
    ibcast,
    iexscan,
    igather,
    igatherv,
    ireduce,
    ireduce_scatter,
    ireduce_scatter_block,
    iscan,
    iscatter,
    iscatterv,
    reduce,
    reduce_scatter,
    reduce_scatter_block,
    scan,
    scatter,
    scatterv,
)
from mpiad.ops.neighbourhoods import (
    ineighbor_allgather,
    ineighbor_allgatherv,
    ineighbor_alltoall,
    ineighbor_alltoallv,
    ineighbor_alltoallw,
    neighbor_allgather,
    neighbor_allgatherv,
    neighbor_alltoall,
    neighbor_alltoallv,
    neighbor_alltoallw,
)
from mpiad.ops.persistent import (
    PersistentRequest,
    bsend_init,
    recv_init,
    rsend_init,
    send_init,
    ssend_init,
    start,
    startall,
)
from mpiad.ops.point_to_point import (
    bsend,
    ibsend,
    iprobe,
    irecv,
    irsend,
    isend,
    isendrecv,
    isendrecv_replace,
    issend,
    probe,
    recv,
    rsend,
    send,
    sendrecv,
    sendrecv_replace,
    ssend,
)
from mpiad.ops.requests import (
    Request,
    cancel,
    free,
    test,
    testall,
    testany,
    testsome,
    wait,
    waitall,
    waitany,
    waitsome,
)

__all__ = [
    "PersistentRequest",
    "Request",
    "allgather",
    "allgatherv",
    "allreduce",
    "alltoall",
    "alltoallv",
    "alltoallw",
    "barrier",
    "bcast",
    "bsend",
    "bsend_init",
    "cancel",
    "exscan",
    "free",
    "gather",
    "gatherv",
    "has_cuda_support",
    "has_sycl_support",
    "iallgather",
    "iallgatherv",
    "iallreduce",
    "ialltoall",
    "ialltoallv",
    "ialltoallw",
    "ibarrier",
    "ibcast",
    "ibsend",
    "iexscan",
    "igather",
    "igatherv",
    "ineighbor_allgather",
    "ineighbor_allgatherv",
    "ineighbor_alltoall",
    "ineighbor_alltoallv",
    "ineighbor_alltoallw",
    "iprobe",
    "irecv",
    "ireduce",
    "ireduce_scatter",
    "ireduce_scatter_block",
    "irsend",
    "iscan",
    "iscatter",
    "iscatterv",
    "isend",
    "isendrecv",
    "isendrecv_replace",
    "issend",
    "neighbor_allgather",
    "neighbor_allgatherv",
    "neighbor_alltoall",
    "neighbor_alltoallv",
    "neighbor_alltoallw",
    "probe",
    "recv",
    "recv_init",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_block",
    "rsend",
    "rsend_init",
    "scan",
    "scatter",
    "scatterv",
    "send",
    "send_init",
    "sendrecv",
    "sendrecv_replace",
    "ssend",
    "ssend_init",
    "start",
    "startall",
    "test",
    "testall",
    "testany",
    "testsome",
    "wait",
    "waitall",
    "waitany",
    "waitsome",
]


def has_cuda_support() -> bool:
    """Whether the calls take arrays on an NVIDIA GPU, as they do if JAX has one.

    Programs written for mpi4jax ask.

    Example:
        >>> platform = "gpu" if ops.has_cuda_support() else "cpu"
    """
    return "cuda" in backends()


def has_sycl_support() -> bool:
    """Whether the calls take arrays on a SYCL device. Programs written for mpi4jax ask.

    Example:
        >>> assert not ops.has_sycl_support()
    """
    return False
