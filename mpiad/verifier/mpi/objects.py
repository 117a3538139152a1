"""Collectives on pickled objects."""

from collections.abc import Mapping, Sequence
from typing import Any

from mpiad.runtime.mpi import MPI
from mpiad.verifier.model import PICKLED, Amount, Payload, Share
from mpiad.verifier.mpi import reductions
from mpiad.verifier.mpi.collectives import neighbours
from mpiad.verifier.mpi.communicators import Comm, exchange, lookup, synchronise, take_part
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import stand_in


def _pickled(thing: Any) -> Payload:
    return Payload(Amount(None, PICKLED), MPI.pickle.dumps(thing))


def _listed(things: Any, size: int) -> list[Any]:
    items = [None] * size if things is None else list(things)
    if len(items) != size:
        raise ValueError(
            f"it has {len(items)} items, and needs {size}.\nGive one for each rank, as"
            " np.array_split does."
        )
    return items


def _by_rank(comm: Comm, things: Any) -> dict[int, Payload]:
    return dict(zip(comm.members, map(_pickled, _listed(things, len(comm.members)))))


def _move(
    process: Process,
    comm: Comm,
    sources: Sequence[int],
    gives: Payload | Mapping[int, Payload] | None,
    root: int | None = None,
) -> list[Any]:
    """What each source has for this rank."""

    def deliver(shares: Any) -> list[Any]:
        payloads = (shares.by_rank[source].payload_for(process.rank) for source in sources)
        return [MPI.pickle.loads(payload.data) if payload.data else [] for payload in payloads]

    return take_part(process, comm, Share(process.call, sources, gives, root=root), deliver)  # type: ignore[no-any-return]


def _pooled(process: Process, comm: Comm, thing: Any) -> Any:
    """Every rank's.

    mpiad only reads what it gathers, so the ranks share one copy and not one for each pair of them.
    """
    return exchange(
        process, comm, MPI.pickle.dumps(thing), lambda items: list(map(MPI.pickle.loads, items))
    )


@stand_in(MPI.Comm, "barrier")
def _barrier(process: Process, comm: MPI.Comm) -> None:
    synchronise(process, lookup(process, comm).context, "Barrier").wait()


@stand_in(MPI.Comm, "bcast")
def _bcast(process: Process, comm: MPI.Comm, obj: Any, root: int = 0) -> Any:
    found = lookup(process, comm)
    root = found.world_rank(root, "root")
    return _move(process, found, [root], _pickled(obj) if root == process.rank else None, root)[0]


@stand_in(MPI.Comm, "scatter")
def _scatter(process: Process, comm: MPI.Comm, sendobj: Any, root: int = 0) -> Any:
    found = lookup(process, comm)
    root = found.world_rank(root, "root")
    return _move(
        process, found, [root], _by_rank(found, sendobj) if root == process.rank else None, root
    )[0]


@stand_in(MPI.Comm, "gather")
def _gather(process: Process, comm: MPI.Comm, sendobj: Any, root: int = 0) -> Any:
    found = lookup(process, comm)
    root = found.world_rank(root, "root")
    return (
        _move(
            process, found, found.members if root == process.rank else (), _pickled(sendobj), root
        )
        or None
    )


@stand_in(MPI.Comm, "allgather")
def _allgather(process: Process, comm: MPI.Comm, sendobj: Any) -> Any:
    found = lookup(process, comm)
    if process.is_group:
        return list(_pooled(process, found, sendobj))
    return _move(process, found, found.members, _pickled(sendobj))


@stand_in(MPI.Comm, "alltoall")
def _alltoall(process: Process, comm: MPI.Comm, sendobj: Any) -> Any:
    found = lookup(process, comm)
    if process.is_group:
        return [theirs[found.rank] for theirs in _pooled(process, found, sendobj)]
    return _move(process, found, found.members, _by_rank(found, sendobj))


@stand_in(MPI.Topocomm, "neighbor_allgather", "neighbor_alltoall")
def _among_neighbours(process: Process, comm: MPI.Comm, sendobj: Any) -> list[Any]:
    found = lookup(process, comm)
    incoming, outgoing, indegree, outdegree = neighbours(found)
    items = (
        _listed(sendobj, outdegree) if process.call.endswith("alltoall") else [sendobj] * outdegree
    )
    gives = {
        peer: _pickled([items[place] for place in places]) for peer, places in outgoing.items()
    }
    arrived = zip(incoming.values(), _move(process, found, list(incoming), gives))
    by_place = {place: thing for places, things in arrived for place, thing in zip(places, things)}
    return [by_place.get(place) for place in range(indegree)]


@stand_in(MPI.Intracomm, "scan", "exscan")
@stand_in(MPI.Comm, "allreduce")
def _allreduce(process: Process, comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM) -> Any:
    found = lookup(process, comm)
    end = {"scan": found.rank + 1, "exscan": found.rank}.get(process.call)
    return _reducing(
        process, found, found.members if end is None else found.members[:end], sendobj, op
    )


@stand_in(MPI.Comm, "reduce")
def _reduce(
    process: Process, comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, root: int = 0
) -> Any:
    found = lookup(process, comm)
    root = found.world_rank(root, "root")
    return _reducing(
        process, found, found.members if root == process.rank else (), sendobj, op, root
    )


def _reducing(
    process: Process, comm: Comm, ranks: Sequence[int], thing: Any, op: Any, root: int | None = None
) -> Any:
    def combine(first: bytes, second: bytes) -> bytes:
        return MPI.pickle.dumps(op(MPI.pickle.loads(first), MPI.pickle.loads(second)))

    def deliver(shares: Any) -> Any:
        return MPI.pickle.loads(reductions.reduced(shares, ranks, combine)) if ranks else None

    name = reductions.name_of(op, may_be_function=True)
    return take_part(
        process,
        comm,
        Share(process.call, ranks, _pickled(thing), root=root, operator=name),
        deliver,
    )
