"""The topologies that a communicator may have, in its own ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.standins import real


class Grid(NamedTuple):
    dims: list[int]
    periods: list[int]

    def coordinates(self, rank: int) -> list[int]:
        return [int(coordinate) for coordinate in np.unravel_index(rank, self.dims)]

    def rank_at(self, coordinates: Sequence[int]) -> int:
        """The rank at some coordinates, or PROC_NULL if they are off the grid."""
        rank = 0
        for coordinate, length, is_periodic in zip(
            coordinates, self.dims, self.periods, strict=True
        ):
            if not is_periodic and not 0 <= coordinate < length:
                return MPI.PROC_NULL
            rank = rank * length + int(coordinate) % length
        return rank

    def shift(self, rank: int, direction: int, distance: int) -> tuple[int, int]:
        if not 0 <= direction < len(self.dims):
            raise Invalid(
                MPI.ERR_ARG,
                f"direction is {direction}, but the grid has {len(self.dims)} dimensions.",
            )
        here = np.array(self.coordinates(rank))
        step = distance * (np.arange(len(self.dims)) == direction)
        return self.rank_at(list(here - step)), self.rank_at(list(here + step))

    def edges(self, rank: int) -> tuple[list[int], list[int]]:
        around = [
            peer for direction in range(len(self.dims)) for peer in self.shift(rank, direction, 1)
        ]
        return around, around


class Graph(NamedTuple):
    ends: list[int]  # Of each rank's part of the targets.
    targets: list[int]

    def edges(self, rank: int) -> tuple[list[int], list[int]]:
        around = self.targets[self.ends[rank - 1] if rank else 0 : self.ends[rank]]
        return around, around


class Neighbours(NamedTuple):
    """One rank's part of a distributed graph."""

    sources: list[int]
    destinations: list[int]
    weights: tuple[list[int], list[int]] | None

    def edges(self, rank: int) -> tuple[list[int], list[int]]:
        return self.sources, self.destinations


Topology = Grid | Graph | Neighbours
KINDS = {Grid: MPI.CART, Graph: MPI.GRAPH, Neighbours: MPI.DIST_GRAPH}


def of_real(comm: MPI.Comm) -> Topology | None:
    kind = real.Comm.Get_topology(comm)
    if kind == MPI.CART:
        return Grid(*real.Cartcomm.Get_topo(MPI.Cartcomm(comm))[:2])
    if kind == MPI.GRAPH:
        return Graph(*real.Graphcomm.Get_topo(MPI.Graphcomm(comm)))
    if kind == MPI.DIST_GRAPH:
        return Neighbours(*real.Distgraphcomm.Get_dist_neighbors(MPI.Distgraphcomm(comm)))
    return None


def real_alone(topology: Topology | None) -> MPI.Comm:
    """A real communicator of this process alone, with a topology of the same kind."""
    makers: dict[type, Callable[[], MPI.Comm]] = {
        Grid: lambda: real.Intracomm.Create_cart(MPI.COMM_SELF, [1]),
        Graph: lambda: real.Intracomm.Create_graph(MPI.COMM_SELF, [1], [0]),
        Neighbours: lambda: real.Intracomm.Create_dist_graph_adjacent(MPI.COMM_SELF, [0], [0]),
    }
    return makers.get(type(topology), lambda: real.Comm.Split(MPI.COMM_SELF))()
