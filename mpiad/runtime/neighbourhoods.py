"""Which block of a neighbourhood collective lands where.

That is in doubt only where several edges join the same two ranks, as in a periodic dimension of
size 1 or 2. The standard pairs a graph's edges in order, and on a grid lands block s in block s ^
1. MPICH 4.3 pairs them backwards, and Open MPI 5.0 pairs a grid's in order unless the call is
blocking. A recorded program has the derivative of what really happened, so its very call is tried
once on this process alone, in a topology whose edges all lead back to it.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from mpiad.errors import Error, located
from mpiad.runtime.mpi import MPI


class NeighbourEdges(NamedTuple):
    """The blocks of a neighbourhood collective that travel, each as its number and its peer.

    They are sorted by peer, and then in matching order.
    """

    sends: list[tuple[int, int]]
    receives: list[tuple[int, int]]
    outdegree: int
    indegree: int


def as_in_the_standard(comm: MPI.Comm) -> NeighbourEdges:
    topology = comm.Get_topology()
    kinds = {MPI.CART: MPI.Cartcomm, MPI.GRAPH: MPI.Graphcomm, MPI.DIST_GRAPH: MPI.Distgraphcomm}
    if topology not in kinds:
        text = "comm has no topology. Make one with Create_cart or Create_dist_graph_adjacent."
        raise Error(located(text))
    sources, dests = kinds[topology](comm).inoutedges
    flip = int(topology == MPI.CART)
    sends = [(block, peer) for block, peer in enumerate(dests) if peer != MPI.PROC_NULL]
    receives = [(block, peer) for block, peer in enumerate(sources) if peer != MPI.PROC_NULL]
    sends.sort(key=lambda pair: pair[1])
    receives.sort(key=lambda pair: (pair[1], pair[0] ^ flip))
    return NeighbourEdges(sends, receives, len(dests), len(sources))


def as_paired_by(method: str, comm: MPI.Comm) -> NeighbourEdges:
    """The pairing that the real MPI makes in this method of mpi4py's. It needs no other rank."""
    around = as_in_the_standard(comm)
    if "allgather" in method:  # Its blocks are alike.
        return around
    receives = []
    for _, group in itertools.groupby(around.receives, key=lambda pair: pair[1]):
        edges = sorted(group)
        if len(edges) > 1:
            edges = [edges[n] for n in _landings(method, comm.Get_topology(), len(edges))]
        receives += edges
    return around._replace(receives=receives)


@functools.cache
def _landings(method: str, topology: int, edges: int) -> list[int]:
    """The edge on which each block arrives, where so many edges lead to one peer."""
    loops = [0] * edges
    if topology == MPI.CART:
        axes = edges // 2
        alone: MPI.Topocomm = MPI.COMM_SELF.Create_cart([1] * axes, periods=[True] * axes)
    elif topology == MPI.GRAPH:
        alone = MPI.COMM_SELF.Create_graph([edges], loops)
    else:
        alone = MPI.COMM_SELF.Create_dist_graph_adjacent(loops, loops)
    arrived = _exchange_numbers(alone, method, edges)
    alone.Free()
    return [arrived.index(edge) for edge in range(edges)]


def _exchange_numbers(alone: MPI.Topocomm, method: str, edges: int) -> list[float]:
    """Send each edge's number along it."""
    if method[0].islower():
        return list(getattr(alone, method)(range(edges)))
    sent, arrived = np.arange(edges, dtype=float), np.empty(edges)
    blocks = [[1] * edges, [edge * sent.itemsize for edge in range(edges)], [MPI.DOUBLE] * edges]
    buffers = [[x, *blocks] if "alltoallw" in method else x for x in (sent, arrived)]
    request = getattr(alone, method)(*buffers)
    if isinstance(request, MPI.Prequest):
        request.Start()
    if request is not None:
        request.Wait()
        request.free()
    return list(arrived)
