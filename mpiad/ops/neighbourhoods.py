"""Collective calls among the neighbours in a communicator's topology.

What comes from PROC_NULL is zeros.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from mpiad.errors import Error, located
from mpiad.ops.arguments import as_array
from mpiad.ops.collective_call import Call, blocking
from mpiad.ops.requests import Request
from mpiad.rules import Collective
from mpiad.rules.agreement import balance
from mpiad.runtime import communicators, neighbourhoods
from mpiad.runtime.mpi import MPI


def _around(comm: MPI.Comm) -> neighbourhoods.Neighbourhood:
    return neighbourhoods.as_in_the_standard(communicators.checked(comm))


def _exchange(
    call: Call, comm: MPI.Comm, sendcounts: Any, recvcounts: Any, pieces: Any = None
) -> Request:
    """An alltoall, in which the blocks for one rank are joined."""
    around = _around(comm)
    send_rows, receive_rows = (
        call.counts(sendcounts, around.outdegree),
        call.counts(recvcounts, around.indegree),
    )
    call.require_rows(sum(send_rows))
    sent, received = call.elements(send_rows), call.elements(receive_rows)
    starts = [0, *itertools.accumulate(sent)]
    call.data = jnp.concatenate(
        [call.data[:0], *(call.data[starts[n] : starts[n + 1]] for n, _ in around.sends)]
    )
    send, receive = (
        tuple(
            sum(sizes[block] for block, peer in pairs if peer == rank) for rank in range(call.size)
        )
        for sizes, pairs in ((sent, around.sends), (received, around.receives))
    )
    edges = balance(call.rank, _by_peer(around.sends, sent), _by_peer(around.receives, received))
    call.layout = call.layout._replace(edges=edges)
    arriving = [block for block, _ in around.receives]
    places = dict(
        zip(arriving, itertools.accumulate((received[block] for block in arriving), initial=0))
    )
    blocks = tuple((size, places.get(block)) for block, size in enumerate(received))
    return call.post(
        Collective("alltoall", send, receive),
        (sum(receive_rows), *call.x.shape[1:]),
        blocks,
        pieces,
    )


def _by_peer(edges: Sequence[tuple[int, int]], sizes: Sequence[int]) -> list[tuple[int, list[int]]]:
    groups = itertools.groupby(edges, key=lambda edge: edge[1])
    return [(peer, [sizes[block] for block, _ in group]) for peer, group in groups]


def ineighbor_alltoall(x: ArrayLike, *, comm: MPI.Comm) -> Request:
    """Sends a row to each neighbour, and stacks one from each."""
    around = _around(comm)
    return _exchange(Call(x, comm), comm, [1] * around.outdegree, [1] * around.indegree)


def ineighbor_alltoallv(
    x: ArrayLike, sendcounts: Sequence[int], recvcounts: Sequence[int], *, comm: MPI.Comm
) -> Request:
    """Sends `sendcounts[n]` rows to neighbour n, and joins the `recvcounts[n]` rows that come from
    each.
    """
    return _exchange(Call(x, comm), comm, sendcounts, recvcounts)


def ineighbor_alltoallw(
    sendbufs: Sequence[ArrayLike], recvbufs: Sequence[ArrayLike], *, comm: MPI.Comm
) -> Request:
    """Sends `sendbufs[n]` to neighbour n, and gives a list of what came from each, shaped like
    `recvbufs`.
    """
    call, sizes, shapes = Call.joining(sendbufs, recvbufs, comm)
    return _exchange(call, comm, sizes, [math.prod(shape) for shape in shapes], shapes)


def ineighbor_allgather(x: ArrayLike, *, comm: MPI.Comm) -> Request:
    """Sends `x` to each neighbour, and stacks one from each."""
    return ineighbor_allgatherv(as_array(x)[None], [1] * _around(comm).indegree, comm=comm)


def ineighbor_allgatherv(x: ArrayLike, counts: Sequence[int], *, comm: MPI.Comm) -> Request:
    """Sends `x` to each neighbour, and joins the `counts[n]` rows that come from each."""
    x, outdegree = as_array(x), _around(comm).outdegree
    if not x.ndim:
        raise Error(located("Counts are rows, and this array has no first axis. Pass x[None]."))
    return _exchange(
        Call(jnp.repeat(x[None], outdegree, 0).reshape(outdegree * len(x), *x.shape[1:]), comm),
        comm,
        [len(x)] * outdegree,
        counts,
    )


neighbor_allgather, neighbor_allgatherv = (
    blocking(ineighbor_allgather),
    blocking(ineighbor_allgatherv),
)
neighbor_alltoall, neighbor_alltoallv = blocking(ineighbor_alltoall), blocking(ineighbor_alltoallv)
neighbor_alltoallw = blocking(ineighbor_alltoallw)
