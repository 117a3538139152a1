"""Collective calls. Each blocking one is its nonblocking form and a wait.

Roots and counts are plain integers. The vector forms count rows of the first axis, and pack them
without gaps.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpiad import compat, rules
from mpiad.ops import linear
from mpiad.ops.arguments import OptionalComm, as_array, context_of
from mpiad.ops.collective_call import PendingCollective, blocking, post
from mpiad.ops.requests import Delivery, Request
from mpiad.rules import BlockShapes, Collective
from mpiad.runtime.mpi import MPI


def ibarrier(*, comm: OptionalComm = None) -> Request:
    """Synchronise the ranks: the call completes once every rank has reached its own.

    Returns a request for None.

    Args:
        comm: The communicator, or None for the default one.

    Example:
        >>> ops.wait(ops.ibarrier())
    """
    context = context_of(comm)
    nothing = jnp.zeros(0, np.uint8)
    collective = Collective("barrier", shapes=BlockShapes())
    handle = rules.icollective(context, nothing, collective)
    delivery = Delivery(collective, None, nothing.dtype)
    return Request(handle, nothing, context.comm, nothing.dtype, delivery)


def ibcast(x: ArrayLike, root: int, *, comm: OptionalComm = None) -> Request:
    """Broadcast one rank's array to all.

    Returns a request for the root's `x`.

    Args:
        x: On the root, the array. Elsewhere it gives only the shape and the dtype.
        root: The rank that sends.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.ibcast(10 + rank, root=1))
        >>> assert y == 11
    """
    return post("bcast", x, comm, root=root)


def ireduce(x: ArrayLike, op: MPI.Op, root: int, *, comm: OptionalComm = None) -> Request:
    """Combine the ranks' arrays element by element, on one rank.

    Returns a request for the result on the root, and `x` elsewhere.

    Args:
        x: This rank's array. It has the same shape on every rank.
        op: An operator such as `MPI.SUM`.
        root: The rank that gets the result.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.ireduce(rank + 1, MPI.SUM, root=0))
        >>> assert y == [6, 2, 3][rank]
    """
    return post("reduce", x, comm, op=op, root=root)


def iallreduce(x: ArrayLike, op: MPI.Op, *, comm: OptionalComm = None) -> Request:
    """Combine the ranks' arrays element by element, on every rank.

    Returns a request for an array shaped like `x`.

    Args:
        x: This rank's array. It has the same shape on every rank.
        op: An operator such as `MPI.SUM`.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.iallreduce(jnp.array([rank, 1]), MPI.SUM))
        >>> assert y.tolist() == [3, 3]
    """
    return post("allreduce", x, comm, op=op)


def iscan(x: ArrayLike, op: MPI.Op, *, comm: OptionalComm = None) -> Request:
    """Combine the arrays of the ranks up to and including this one.

    Returns a request for an array shaped like `x`.

    Args:
        x: This rank's array. It has the same shape on every rank.
        op: An operator such as `MPI.SUM`.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.iscan(rank + 1, MPI.SUM))
        >>> assert y == [1, 3, 6][rank]
    """
    return post("scan", x, comm, op=op)


def iexscan(x: ArrayLike, op: MPI.Op, *, comm: OptionalComm = None) -> Request:
    """Combine the arrays of the ranks before this one.

    Returns a request for an array shaped like `x`, which is zeros on rank 0.

    Args:
        x: This rank's array. It has the same shape on every rank.
        op: An operator such as `MPI.SUM`.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.iexscan(rank + 1, MPI.SUM))
        >>> assert y == [0, 1, 3][rank]
    """
    return post("exscan", x, comm, op=op)


def igather(x: ArrayLike, root: int, *, comm: OptionalComm = None) -> Request:
    """Stack the ranks' arrays along a new first axis, on one rank.

    Returns a request for the stack on the root, and `x` elsewhere.

    Args:
        x: This rank's array. It has the same shape on every rank.
        root: The rank that gets the result.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.igather(10 + rank, root=0))
        >>> assert y.tolist() == [[10, 11, 12], 11, 12][rank]
    """
    return post("gather", x, comm, root=root)


def igatherv(
    x: ArrayLike, counts: Sequence[int], root: int, *, comm: OptionalComm = None
) -> Request:
    """Join arrays of different lengths along their first axis, on one rank.

    Returns a request for the joined array on the root, and `x` elsewhere.

    Args:
        x: This rank's array, with `counts[rank]` rows.
        counts: The number of rows on each rank. Every rank gives them all.
        root: The rank that gets the result.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.igatherv(jnp.full(rank, rank), [0, 1, 2], root=0))
        >>> assert y.tolist() == [[1, 2, 2], [1], [2, 2]][rank]
    """
    return post("gather", x, comm, counts=counts, root=root)


def iallgather(x: ArrayLike, *, comm: OptionalComm = None) -> Request:
    """Stack the ranks' arrays along a new first axis, on every rank.

    Returns a request for an array with a row for each rank.

    Args:
        x: This rank's array. It has the same shape on every rank.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.iallgather(10 + rank))
        >>> assert y.tolist() == [10, 11, 12]
    """
    return post("allgather", x, comm)


def iallgatherv(x: ArrayLike, counts: Sequence[int], *, comm: OptionalComm = None) -> Request:
    """Join arrays of different lengths along their first axis, on every rank.

    Returns a request for an array with `sum(counts)` rows.

    Args:
        x: This rank's array, with `counts[rank]` rows.
        counts: The number of rows on each rank.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.iallgatherv(jnp.full(rank, rank), [0, 1, 2]))
        >>> assert y.tolist() == [1, 2, 2]
    """
    return post("allgather", x, comm, counts=counts)


def iscatter(x: ArrayLike, root: int, *, comm: OptionalComm = None) -> Request:
    """Give each rank one row of the root's array.

    Returns a request for row `rank` of the root's `x`.

    Args:
        x: On the root, an array with a row for each rank. Elsewhere, one shaped like the result.
        root: The rank that sends.
        comm: The communicator, or None for the default one.

    Example:
        >>> x = jnp.array([10, 11, 12]) if rank == 0 else 0
        >>> y = ops.wait(ops.iscatter(x, root=0))
        >>> assert y == 10 + rank
    """
    return post("scatter", x, comm, root=root)


def iscatterv(
    x: ArrayLike, counts: Sequence[int], root: int, *, comm: OptionalComm = None
) -> Request:
    """Divide the rows of the root's array among the ranks.

    Returns a request for this rank's `counts[rank]` rows.

    Args:
        x: On the root, an array with `sum(counts)` rows. Elsewhere, one shaped like the result.
        counts: The number of rows for each rank. Every rank gives them all.
        root: The rank that sends.
        comm: The communicator, or None for the default one.

    Example:
        >>> x = jnp.array([10, 11, 12]) if rank == 0 else jnp.zeros(rank, int)
        >>> y = ops.wait(ops.iscatterv(x, [0, 1, 2], root=0))
        >>> assert y.tolist() == [[], [10], [11, 12]][rank]
    """
    return post("scatter", x, comm, counts=counts, root=root)


def ireduce_scatter(
    x: ArrayLike, counts: Sequence[int], op: MPI.Op, *, comm: OptionalComm = None
) -> Request:
    """Combine the ranks' arrays element by element, and divide the rows among the ranks.

    Returns a request for this rank's `counts[rank]` rows of the result.

    Args:
        x: This rank's array, with `sum(counts)` rows.
        counts: The number of rows for each rank.
        op: An operator such as `MPI.SUM`.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.ireduce_scatter(jnp.array([1, 2, 3]), [0, 1, 2], MPI.SUM))
        >>> assert y.tolist() == [[], [3], [6, 9]][rank]
    """
    return post("reduce_scatter", x, comm, counts=counts, op=op)


def ireduce_scatter_block(x: ArrayLike, op: MPI.Op, *, comm: OptionalComm = None) -> Request:
    """Combine the ranks' arrays element by element, and give each rank one row.

    Returns a request for row `rank` of the result.

    Args:
        x: This rank's array, with a row for each rank.
        op: An operator such as `MPI.SUM`.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.ireduce_scatter_block(jnp.array([1, 2, 3]), MPI.SUM))
        >>> assert y == [3, 6, 9][rank]
    """
    return post("reduce_scatter", x, comm, op=op)


def ialltoall(x: ArrayLike, *, comm: OptionalComm = None) -> Request:
    """Send one row to each rank, and receive one from each.

    Returns a request for an array whose row r is rank r's row for this rank.

    Args:
        x: An array with a row for each rank.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.ialltoall(10 * rank + jnp.arange(3)))
        >>> assert y.tolist() == [rank, 10 + rank, 20 + rank]
    """
    return post("alltoall", x, comm)


def ialltoallv(
    x: ArrayLike, sendcounts: Sequence[int], recvcounts: Sequence[int], *, comm: OptionalComm = None
) -> Request:
    """Send any number of rows to each rank, and receive any number from each.

    Returns a request for the rows that arrive, joined in the order of the ranks.

    Args:
        x: The rows to send, in the order of the ranks.
        sendcounts: The number of rows for each rank.
        recvcounts: The number of rows from each rank.
        comm: The communicator, or None for the default one.

    Example:
        >>> y = ops.wait(ops.ialltoallv(jnp.full(3 * rank, rank), [rank] * 3, [0, 1, 2]))
        >>> assert y.tolist() == [1, 2, 2]
    """
    call = PendingCollective(x, comm)
    send, receive = call.counts(sendcounts), call.counts(recvcounts)
    call.require_rows(sum(send))
    collective = Collective("alltoall", call.elements(send), call.elements(receive))
    return call.post(collective, (sum(receive), *call.x.shape[1:]))


def ialltoallw(
    sendbufs: Sequence[ArrayLike], recvbufs: Sequence[ArrayLike], *, comm: OptionalComm = None
) -> Request:
    """Send an array of any shape to each rank, and receive one from each.

    Returns a request for a list of what came from each rank.

    Args:
        sendbufs: An array for each rank. All have one dtype.
        recvbufs: For each rank, an array with the shape and the dtype of what comes from it.
        comm: The communicator, or None for the default one.

    Example:
        >>> likes = [jnp.zeros(source, int) for source in range(3)]
        >>> y = ops.wait(ops.ialltoallw([jnp.full(rank, rank)] * 3, likes))
        >>> assert [part.tolist() for part in y] == [[], [1], [2, 2]]
    """
    call, sizes, shapes = PendingCollective.joining(sendbufs, recvbufs, comm)
    receive = call.counts([math.prod(shape) for shape in shapes])
    collective = Collective("alltoall", call.counts(sizes), receive)
    return call.post(collective, (sum(receive),), arrays=shapes)


barrier = blocking(ibarrier)
bcast = blocking(ibcast)
reduce = blocking(ireduce)
scan = blocking(iscan)
exscan = blocking(iexscan)
gather = blocking(igather)
gatherv = blocking(igatherv)
allgather = blocking(iallgather)
allgatherv = blocking(iallgatherv)
scatter = blocking(iscatter)
scatterv = blocking(iscatterv)
reduce_scatter = blocking(ireduce_scatter)
reduce_scatter_block = blocking(ireduce_scatter_block)
alltoall = blocking(ialltoall)
alltoallv = blocking(ialltoallv)
alltoallw = blocking(ialltoallw)
_allreduce = blocking(iallreduce)


@functools.wraps(_allreduce)
def allreduce(x: ArrayLike, op: MPI.Op, *, comm: OptionalComm = None) -> jax.Array:
    is_a_sum = isinstance(op, MPI.Op) and op == MPI.SUM
    if is_a_sum and compat.is_tracing() and rules.is_differentiable(as_array(x).dtype):
        return linear.summed(context_of(comm), as_array(x))
    y: jax.Array = _allreduce(x, op, comm=comm)
    return y
