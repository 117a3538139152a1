"""Making and querying communicators with a topology. Ranks are never reordered."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.communicators import exchange, lookup, make, partition
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.shapes import KINDS, Graph, Grid, Neighbours
from mpiad.verifier.mpi.standins import integer, stand_in

T = TypeVar("T")
Integers = Iterable[int] | None

_DIFFERENT = "the ranks describe different topologies.\nPass the same arguments on every rank."
_ONE_ENDED = (
    "an edge is named at only one of its ends.\n"
    "List it among the destinations of one rank and among the sources of the other."
)


def _integers(given: Integers) -> list[int]:
    return [operator.index(item) for item in (() if given is None else given)]


def _flags(given: object, count: int, name: str) -> list[int]:
    flags = [
        int(bool(flag)) for flag in (given if isinstance(given, Iterable) else [given] * count)
    ]
    if len(flags) != count:
        raise ValueError(f"{name} has {len(flags)} items, and the grid has {count} dimensions.")
    return flags


def _topology(process: Process, comm: MPI.Comm, kind: type[T]) -> T:
    if not isinstance(found := lookup(process, comm).topology, kind):
        raise Invalid(MPI.ERR_TOPOLOGY, "the communicator does not have that kind of topology.")
    return found


def _are_equal(items: list[object]) -> bool:
    return items.count(items[0]) == len(items)


def _create(
    process: Process, comm: MPI.Comm, size: int, kind: type[MPI.Comm], topology: Grid | Graph
) -> MPI.Comm:
    old = lookup(process, comm)
    if not 0 < size <= len(old.members):
        text = (
            f"the topology has {size} places, and there are {len(old.members)} ranks.\n"
            "Size it with MPI.Compute_dims."
        )
        raise Invalid(MPI.ERR_ARG, text)
    if not exchange(process, old, topology, _are_equal):
        raise Invalid(MPI.ERR_ARG, _DIFFERENT)
    return make(process, old.context, old.members[:size], kind, topology)


@stand_in(MPI.Comm, "Get_topology")
def _kind(process: Process, comm: MPI.Comm) -> int:
    return KINDS.get(type(lookup(process, comm).topology), MPI.UNDEFINED)


@stand_in(MPI.Intracomm, "Create_cart")
def _create_grid(
    process: Process,
    comm: MPI.Comm,
    dims: Iterable[int],
    periods: object = None,
    reorder: bool = False,
) -> MPI.Comm:
    lengths = _integers(dims)
    if any(length < 1 for length in lengths):
        raise Invalid(MPI.ERR_DIMS, f"dims is {lengths}.\nFill it in with MPI.Compute_dims.")
    grid = Grid(lengths, _flags(periods, len(lengths), "periods"))
    return _create(process, comm, math.prod(lengths), MPI.Cartcomm, grid)


@stand_in(MPI.Intracomm, "Cart_map")
def _map(process: Process, comm: MPI.Comm, dims: Iterable[int], periods: object = None) -> int:
    rank = lookup(process, comm).rank
    return rank if rank < math.prod(dims) else MPI.UNDEFINED


@stand_in(MPI.Cartcomm, "Get_dim")
def _dimensions(process: Process, comm: MPI.Comm) -> int:
    return len(_topology(process, comm, Grid).dims)


@stand_in(MPI.Cartcomm, "Get_topo")
def _grid(process: Process, comm: MPI.Comm) -> tuple[list[int], ...]:
    grid = _topology(process, comm, Grid)
    return list(grid.dims), list(grid.periods), grid.coordinates(lookup(process, comm).rank)


@stand_in(MPI.Cartcomm, "Get_coords")
def _coordinates(process: Process, comm: MPI.Comm, rank: int) -> list[int]:
    lookup(process, comm).world_rank(rank, "rank")
    return _topology(process, comm, Grid).coordinates(integer(rank))


@stand_in(MPI.Cartcomm, "Get_cart_rank")
def _rank_at(process: Process, comm: MPI.Comm, coords: Sequence[int]) -> int:
    if (rank := _topology(process, comm, Grid).rank_at(_integers(coords))) == MPI.PROC_NULL:
        raise Invalid(
            MPI.ERR_ARG,
            f"{_integers(coords)} is off the grid.\nUse Shift, which gives MPI.PROC_NULL there.",
        )
    return rank


@stand_in(MPI.Cartcomm, "Shift")
def _shift(process: Process, comm: MPI.Comm, direction: int, disp: int) -> tuple[int, int]:
    return _topology(process, comm, Grid).shift(
        lookup(process, comm).rank, integer(direction), integer(disp)
    )


@stand_in(MPI.Cartcomm, "Sub")
def _part(process: Process, comm: MPI.Comm, remain_dims: object) -> MPI.Comm:
    old, grid = lookup(process, comm), _topology(process, comm, Grid)
    kept = _flags(remain_dims, len(grid.dims), "remain_dims")
    if not exchange(process, old, kept, _are_equal):
        raise Invalid(MPI.ERR_ARG, _DIFFERENT)
    color = tuple(
        coordinate for coordinate, stays in zip(grid.coordinates(old.rank), kept) if not stays
    )
    part = Grid(*(list(itertools.compress(items, kept)) for items in grid))
    return make(process, old.context, partition(process, old, color, 0), MPI.Cartcomm, part)


@stand_in(MPI.Intracomm, "Create_graph")
def _create_graph(
    process: Process, comm: MPI.Comm, index: Integers, edges: Integers, reorder: bool = False
) -> MPI.Comm:
    ends, targets = _integers(index), _integers(edges)
    # As mpi4py allows.
    ends = ends[1:] if len(ends) > 1 and ends[0] == 0 and ends[-1] == len(targets) else ends
    return _create(process, comm, len(ends), MPI.Graphcomm, Graph(ends, targets))


@stand_in(MPI.Graphcomm, "Get_topo")
def _graph(process: Process, comm: MPI.Comm) -> tuple[list[int], ...]:
    return tuple(map(list, _topology(process, comm, Graph)))


@stand_in(MPI.Graphcomm, "Get_dims")
def _graph_sizes(process: Process, comm: MPI.Comm) -> tuple[int, ...]:
    return tuple(map(len, _topology(process, comm, Graph)))


@stand_in(MPI.Graphcomm, "Get_neighbors")
def _neighbours(process: Process, comm: MPI.Comm, rank: int) -> list[int]:
    return _topology(process, comm, Graph).edges(rank)[0]


@stand_in(MPI.Graphcomm, "Get_neighbors_count")
def _degree(process: Process, comm: MPI.Comm, rank: int) -> int:
    return len(_neighbours(process, comm, rank))


def _weights(given: Any) -> list[int] | None:
    if given is None or given is MPI.UNWEIGHTED:
        return None
    return [] if given is MPI.WEIGHTS_EMPTY else _integers(given)


def _edges_agree(parts: list[Neighbours]) -> bool:
    outgoing = Counter((rank, to) for rank, part in enumerate(parts) for to in part.destinations)
    return outgoing == Counter((of, rank) for rank, part in enumerate(parts) for of in part.sources)


@stand_in(MPI.Intracomm, "Create_dist_graph_adjacent")
def _create_adjacent(
    process: Process,
    comm: MPI.Comm,
    sources: Integers,
    destinations: Integers,
    sourceweights: object = None,
    destweights: object = None,
    info: object = None,
    reorder: bool = False,
) -> MPI.Comm:
    old = lookup(process, comm)
    incoming, outgoing = _weights(sourceweights), _weights(destweights)
    weights = None if incoming is None and outgoing is None else (incoming or [], outgoing or [])
    around = Neighbours(_integers(sources), _integers(destinations), weights)
    for rank in (*around.sources, *around.destinations):
        old.world_rank(rank, "a neighbour")
    if not exchange(process, old, around, _edges_agree):
        raise Invalid(MPI.ERR_ARG, _ONE_ENDED)
    return make(process, old.context, old.members, MPI.Distgraphcomm, around)


@stand_in(MPI.Intracomm, "Create_dist_graph")
def _create_distributed(
    process: Process,
    comm: MPI.Comm,
    sources: Integers,
    degrees: Iterable[int],
    destinations: Integers,
    weights: Any = None,
    info: object = None,
    reorder: bool = False,
) -> MPI.Comm:
    old = lookup(process, comm)
    weights = _weights(weights)
    starts = [source for source, degree in zip(_integers(sources), degrees) for _ in range(degree)]
    mine = list(zip(starts, _integers(destinations), weights or itertools.repeat(1)))
    edges = exchange(process, old, mine, lambda items: list(itertools.chain(*items)))
    into, out_of = ([edge for edge in edges if edge[end] == old.rank] for end in (1, 0))
    both = None if weights is None else ([edge[2] for edge in into], [edge[2] for edge in out_of])
    around = Neighbours([edge[0] for edge in into], [edge[1] for edge in out_of], both)
    return make(process, old.context, old.members, MPI.Distgraphcomm, around)


@stand_in(MPI.Distgraphcomm, "Get_dist_neighbors")
def _distributed(process: Process, comm: MPI.Comm) -> tuple[object, ...]:
    sources, destinations, weights = _topology(process, comm, Neighbours)
    return list(sources), list(destinations), weights


@stand_in(MPI.Distgraphcomm, "Get_dist_neighbors_count")
def _degrees(process: Process, comm: MPI.Comm) -> tuple[int, int, bool]:
    sources, destinations, weights = _topology(process, comm, Neighbours)
    return len(sources), len(destinations), weights is not None
