"""Collective calls among the neighbours in a communicator's topology.

Each is an alltoall over the whole communicator, in which all blocks for one rank are joined and
most counts are zero. What comes from PROC_NULL is zeros.
"""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import ArrayLike

from mpiad.errors import Error, located
from mpiad.ops.arguments import as_array
from mpiad.ops.collective_call import PendingCollective, blocking
from mpiad.ops.requests import Request
from mpiad.rules import Collective
from mpiad.rules.agreement import balance
from mpiad.runtime import communicators, neighbourhoods
from mpiad.runtime.mpi import MPI
from mpiad.typing import Shape

_Edges = Sequence[tuple[int, int]]  # Each the number of a block and its peer, sorted by peer.


def ineighbor_alltoall(x: ArrayLike, *, comm: MPI.Comm) -> Request:
    """Send one row to each neighbour, and receive one from each.

    Returns a request for an array with a row from each neighbour.

    Args:
        x: An array with a row for each neighbour.
        comm: A communicator with a Cartesian or a graph topology.

    Example:
        >>> y = ops.wait(ops.ineighbor_alltoall(jnp.array([-rank, rank]), comm=ring))
        >>> assert y.tolist() == [left, -right]
    """
    around = _around(comm)
    call = PendingCollective(x, comm)
    return _exchange(call, comm, [1] * around.outdegree, [1] * around.indegree)


def ineighbor_alltoallv(
    x: ArrayLike, sendcounts: Sequence[int], recvcounts: Sequence[int], *, comm: MPI.Comm
) -> Request:
    """Send any number of rows to each neighbour, and receive any number from each.

    Returns a request for the rows that arrive, joined in the order of the neighbours.

    Args:
        x: The rows to send, in the order of the neighbours.
        sendcounts: The number of rows for each neighbour.
        recvcounts: The number of rows from each neighbour.
        comm: A communicator with a Cartesian or a graph topology.

    Example:
        >>> y = ops.wait(ops.ineighbor_alltoallv(jnp.full(3, rank), [1, 2], [2, 1], comm=ring))
        >>> assert y.tolist() == [left, left, right]
    """
    return _exchange(PendingCollective(x, comm), comm, sendcounts, recvcounts)


def ineighbor_alltoallw(
    sendbufs: Sequence[ArrayLike], recvbufs: Sequence[ArrayLike], *, comm: MPI.Comm
) -> Request:
    """Send an array of any shape to each neighbour, and receive one from each.

    Returns a request for a list of what came from each neighbour.

    Args:
        sendbufs: An array for each neighbour. All have one dtype.
        recvbufs: For each neighbour, an array with the shape and the dtype of what comes from it.
        comm: A communicator with a Cartesian or a graph topology.

    Example:
        >>> pair = jnp.full(2, rank)
        >>> y = ops.wait(ops.ineighbor_alltoallw([rank, pair], [pair, 0], comm=ring))
        >>> assert [part.tolist() for part in y] == [[left, left], right]
    """
    call, sizes, shapes = PendingCollective.joining(sendbufs, recvbufs, comm)
    return _exchange(call, comm, sizes, [math.prod(shape) for shape in shapes], shapes)


def ineighbor_allgather(x: ArrayLike, *, comm: MPI.Comm) -> Request:
    """Send one array to all neighbours, and stack those that they send.

    Returns a request for an array with a row from each neighbour.

    Args:
        x: This rank's array. It has the same shape on every neighbour.
        comm: A communicator with a Cartesian or a graph topology.

    Example:
        >>> y = ops.wait(ops.ineighbor_allgather(rank, comm=ring))
        >>> assert y.tolist() == [left, right]
    """
    return ineighbor_allgatherv(as_array(x)[None], [1] * _around(comm).indegree, comm=comm)


def ineighbor_allgatherv(x: ArrayLike, counts: Sequence[int], *, comm: MPI.Comm) -> Request:
    """Send one array to all neighbours, and join those that they send along the first axis.

    Returns a request for an array with `sum(counts)` rows.

    Args:
        x: This rank's array, with any number of rows.
        counts: The number of rows from each neighbour.
        comm: A communicator with a Cartesian or a graph topology.

    Example:
        >>> y = ops.wait(ops.ineighbor_allgatherv(jnp.full(rank, rank), [left, right], comm=ring))
        >>> assert y.tolist() == [left] * left + [right] * right
    """
    x = as_array(x)
    outdegree = _around(comm).outdegree
    if not x.ndim:
        raise Error(located("Counts are rows, and this array has no first axis. Pass x[None]."))
    copies = jnp.repeat(x[None], outdegree, 0).reshape(outdegree * len(x), *x.shape[1:])
    return _exchange(PendingCollective(copies, comm), comm, [len(x)] * outdegree, counts)


neighbor_alltoall = blocking(ineighbor_alltoall)
neighbor_alltoallv = blocking(ineighbor_alltoallv)
neighbor_alltoallw = blocking(ineighbor_alltoallw)
neighbor_allgather = blocking(ineighbor_allgather)
neighbor_allgatherv = blocking(ineighbor_allgatherv)


def _around(comm: MPI.Comm) -> neighbourhoods.NeighbourEdges:
    return neighbourhoods.as_in_the_standard(communicators.checked(comm))


def _exchange(
    call: PendingCollective,
    comm: MPI.Comm,
    sendcounts: Sequence[int],
    recvcounts: Sequence[int],
    arrays: tuple[Shape, ...] | None = None,
) -> Request:
    """Post the alltoall, with the blocks put in the order of their ranks."""
    around = _around(comm)
    send_rows = call.counts(sendcounts, around.outdegree)
    receive_rows = call.counts(recvcounts, around.indegree)
    call.require_rows(sum(send_rows))
    sent, received = call.elements(send_rows), call.elements(receive_rows)

    starts = [0, *itertools.accumulate(sent)]
    outgoing = [call.data[starts[block] : starts[block + 1]] for block, _ in around.sends]
    call.data = jnp.concatenate([call.data[:0], *outgoing])

    to_peers, from_peers = _by_peer(around.sends, sent), _by_peer(around.receives, received)
    edges = balance(call.rank, to_peers.items(), from_peers.items())
    call.shapes = call.shapes._replace(edges=edges)
    send = tuple(sum(to_peers.get(rank, ())) for rank in range(call.size))
    receive = tuple(sum(from_peers.get(rank, ())) for rank in range(call.size))

    arriving = [block for block, _ in around.receives]
    offsets = itertools.accumulate((received[block] for block in arriving), initial=0)
    places = dict(zip(arriving, offsets))
    blocks = tuple((size, places.get(block)) for block, size in enumerate(received))
    shape = (sum(receive_rows), *call.x.shape[1:])
    return call.post(Collective("alltoall", send, receive), shape, blocks, arrays)


def _by_peer(edges: _Edges, sizes: Sequence[int]) -> dict[int, list[int]]:
    """The sizes of each peer's blocks."""
    found: dict[int, list[int]] = {}
    for block, peer in edges:
        found.setdefault(peer, []).append(sizes[block])
    return found
