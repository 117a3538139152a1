"""Collective calls. Each blocking one is its nonblocking form and a wait.

Roots and counts are plain integers. The vector forms count rows of the first axis, and pack them
without gaps.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mpiad import rules
from mpiad.ops.arguments import as_array, context_of
from mpiad.ops.collective_call import Call, Comm, blocking
from mpiad.ops.requests import Delivery, Request
from mpiad.rules import BlockShapes, Collective
from mpiad.runtime.mpi import MPI


def ibarrier(*, comm: Comm = None) -> Request:
    """Completes once every rank has reached its barrier."""
    context, nothing, collective = (
        context_of(comm),
        jnp.zeros(0, np.uint8),
        Collective("barrier", shapes=BlockShapes()),
    )
    handle = rules.icollective(context, nothing, collective)
    return Request(
        handle, nothing, context.comm, nothing.dtype, Delivery(collective, None, nothing.dtype)
    )


def ibcast(x: ArrayLike, root: int, *, comm: Comm = None) -> Request:
    """The root's `x`. Elsewhere `x` gives only the shape and the dtype."""
    call = Call(x, comm)
    root, count = call.root(root), (call.x.size,)
    return call.post(
        Collective("bcast", count if call.rank == root else (), count, root=root), call.x.shape
    )


def ireduce(x: ArrayLike, op: MPI.Op, root: int, *, comm: Comm = None) -> Request:
    """On the root, the ranks' arrays combined element by element. Elsewhere, `x`."""
    call = Call(x, comm)
    root, count = call.root(root), (call.x.size,)
    is_root = call.rank == root
    return call.post(
        Collective("reduce", count, count * is_root, call.op(op), root),
        call.x.shape if is_root else None,
    )


def _elementwise(kind: str, x: ArrayLike, op: MPI.Op, comm: Comm) -> Request:
    call = Call(x, comm)
    return call.post(Collective(kind, (call.x.size,), (call.x.size,), call.op(op)), call.x.shape)


def iallreduce(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Request:
    """The ranks' arrays combined element by element, with one of MPI's predefined operators."""
    return _elementwise("allreduce", x, op, comm)


def iscan(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Request:
    """The arrays of the ranks up to and including this one, combined."""
    return _elementwise("scan", x, op, comm)


def iexscan(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Request:
    """The arrays of the ranks before this one, combined. Zeros on rank 0."""
    return _elementwise("exscan", x, op, comm)


def _gather(call: Call, rows: tuple[int, ...], root: int | None, fallback: jax.Array) -> Request:
    call.require_rows(rows[call.rank])
    send, shape, receive = (call.x.size,), (sum(rows), *call.x.shape[1:]), call.elements(rows)
    call.x = fallback
    if root is None:
        return call.post(Collective("allgather", send, receive), shape)
    is_root = call.rank == root
    return call.post(
        Collective("gather", send, receive * is_root, root=root), shape if is_root else None
    )


def igather(x: ArrayLike, root: int, *, comm: Comm = None) -> Request:
    """On the root, the ranks' arrays along a new first axis. Elsewhere, `x`."""
    call = Call(as_array(x)[None], comm)
    return _gather(call, (1,) * call.size, call.root(root), as_array(x))


def iallgather(x: ArrayLike, *, comm: Comm = None) -> Request:
    """The ranks' arrays along a new first axis."""
    call = Call(as_array(x)[None], comm)
    return _gather(call, (1,) * call.size, None, call.x)


def igatherv(x: ArrayLike, counts: Sequence[int], root: int, *, comm: Comm = None) -> Request:
    """On the root, what `iallgatherv` gives. Elsewhere, `x`."""
    call = Call(x, comm)
    return _gather(call, call.counts(counts), call.root(root), call.x)


def iallgatherv(x: ArrayLike, counts: Sequence[int], *, comm: Comm = None) -> Request:
    """The ranks' arrays joined along their first axis, where rank r has `counts[r]` rows."""
    call = Call(x, comm)
    return _gather(call, call.counts(counts), None, call.x)


def iscatter(x: ArrayLike, root: int, *, comm: Comm = None) -> Request:
    """Row r of the root's `x`, on rank r. Elsewhere `x` is shaped like the result."""
    call = Call(x, comm)
    if call.rank != call.root(root):
        return call.post(Collective("scatter", (), (call.x.size,), root=int(root)), call.x.shape)
    call.require_rows(call.size)
    send = call.elements((1,) * call.size)
    return call.post(Collective("scatter", send, send[:1], root=call.rank), call.x.shape[1:])


def iscatterv(x: ArrayLike, counts: Sequence[int], root: int, *, comm: Comm = None) -> Request:
    """`counts[r]` rows of the root's `x`, on rank r. Elsewhere `x` is shaped like the result."""
    call = Call(x, comm)
    rows, is_root = call.counts(counts), call.rank == call.root(root)
    call.require_rows(sum(rows) if is_root else rows[call.rank])
    collective = Collective(
        "scatter", call.elements(rows) * is_root, call.elements([rows[call.rank]]), root=int(root)
    )
    return call.post(collective, (rows[call.rank], *call.x.shape[1:]))


def ialltoall(x: ArrayLike, *, comm: Comm = None) -> Request:
    """Row r of the result is rank r's row for this rank."""
    rows = (1,) * len(context_of(comm).comm.members)
    return ialltoallv(x, rows, rows, comm=comm)


def ialltoallv(
    x: ArrayLike, sendcounts: Sequence[int], recvcounts: Sequence[int], *, comm: Comm = None
) -> Request:
    """Sends `sendcounts[r]` rows to rank r, and joins the `recvcounts[r]` rows that come from each."""
    call = Call(x, comm)
    send, receive = call.counts(sendcounts), call.counts(recvcounts)
    call.require_rows(sum(send))
    return call.post(
        Collective("alltoall", call.elements(send), call.elements(receive)),
        (sum(receive), *call.x.shape[1:]),
    )


def ialltoallw(
    sendbufs: Sequence[ArrayLike], recvbufs: Sequence[ArrayLike], *, comm: Comm = None
) -> Request:
    """Sends `sendbufs[r]` to rank r, and gives a list of what came from each, shaped like
    `recvbufs`.
    """
    call, sizes, shapes = Call.joining(sendbufs, recvbufs, comm)
    receive = call.counts([math.prod(shape) for shape in shapes])
    return call.post(
        Collective("alltoall", call.counts(sizes), receive), (sum(receive),), pieces=shapes
    )


def _reduce_scatter(
    call: Call, rows: tuple[int, ...], op: MPI.Op, leading: tuple[int, ...]
) -> Request:
    call.require_rows(sum(rows))
    collective = Collective(
        "reduce_scatter", call.elements(rows), call.elements([rows[call.rank]]), call.op(op)
    )
    return call.post(collective, (*leading, *call.x.shape[1:]))


def ireduce_scatter(
    x: ArrayLike, counts: Sequence[int], op: MPI.Op, *, comm: Comm = None
) -> Request:
    """`counts[r]` rows of the combined arrays, on rank r."""
    call = Call(x, comm)
    rows = call.counts(counts)
    return _reduce_scatter(call, rows, op, (rows[call.rank],))


def ireduce_scatter_block(x: ArrayLike, op: MPI.Op, *, comm: Comm = None) -> Request:
    """Row r of the combined arrays, on rank r."""
    call = Call(x, comm)
    return _reduce_scatter(call, (1,) * call.size, op, ())


barrier, bcast, reduce, allreduce = (
    blocking(ibarrier),
    blocking(ibcast),
    blocking(ireduce),
    blocking(iallreduce),
)
scan, exscan = blocking(iscan), blocking(iexscan)
gather, gatherv, scatter, scatterv = (
    blocking(igather),
    blocking(igatherv),
    blocking(iscatter),
    blocking(iscatterv),
)
allgather, allgatherv = blocking(iallgather), blocking(iallgatherv)
alltoall, alltoallv, alltoallw = blocking(ialltoall), blocking(ialltoallv), blocking(ialltoallw)
reduce_scatter, reduce_scatter_block = blocking(ireduce_scatter), blocking(ireduce_scatter_block)
