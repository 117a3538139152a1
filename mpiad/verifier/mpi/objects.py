"""The stand-ins for mpi4py's lower-case collectives, which pickle objects."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpiad.mpi_model import PICKLED, Amount, Payload, Share, Shares
from mpiad.mpi_table import CollectiveRow, MpiMethod
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import reductions
from mpiad.verifier.mpi.collectives import CollectiveCall, neighbours, stand_in_for_all
from mpiad.verifier.mpi.communicators import exchange, lookup, synchronise, take_part
from mpiad.verifier.mpi.process import Process


def _collective(
    method: MpiMethod[CollectiveRow],
    process: Process,
    comm: MPI.Comm,
    *args: object,
    **kwargs: object,
) -> object:
    call, row = CollectiveCall(method, process, lookup(process, comm), args, kwargs), method.row
    if not row.moves_data:
        synchronise(process, call.comm.context, row.name.capitalize()).wait()
        return None
    if row.among_neighbours:
        return _among_neighbours(call)
    if row.combines:
        return _reducing(call)
    if not row.only_root and process.is_group:
        return _pooled(call)
    arrived = _move(call, call.sources(), _gives(call))
    return arrived[0] if row.receives == "one" else arrived or None


def _pickled(thing: object) -> Payload:
    return Payload(Amount(None, PICKLED), MPI.pickle.dumps(thing))


def _listed(things: Iterable[object] | None, size: int) -> list[object]:
    items: list[object] = [None] * size if things is None else list(things)
    if len(items) != size:
        raise ValueError(
            f"it has {len(items)} items, and needs {size}.\n"
            "Give one for each rank, as np.array_split does."
        )
    return items


def _gives(call: CollectiveCall) -> Payload | dict[int, Payload] | None:
    if not call.sends:
        return None
    if call.row.sends == "one":
        return _pickled(call.sent)
    members = call.comm.members
    return dict(zip(members, map(_pickled, _listed(call.sent, len(members)))))


def _move(
    call: CollectiveCall, sources: Sequence[int], gives: Payload | Mapping[int, Payload] | None
) -> list[Any]:
    """Take part in the call, and return what each source has for this rank."""
    process = call.process

    def deliver(shares: Shares) -> list[object]:
        payloads = (shares.by_rank[source].payload_for(process.rank) for source in sources)
        return [MPI.pickle.loads(payload.data) if payload.data else [] for payload in payloads]

    share = Share(process.call, sources, gives, root=call.root)
    return take_part(process, call.comm, share, deliver)


def _pooled(call: CollectiveCall) -> list[object]:
    """The result of one of mpiad's own calls, in which every rank receives from every other.

    mpiad only reads what it gathers, so the ranks share one copy and not one for each pair of them.
    """
    mine = MPI.pickle.dumps(call.sent)
    pool = exchange(call.process, call.comm, mine, lambda items: list(map(MPI.pickle.loads, items)))
    if call.row.sends == "one":
        return list(pool)
    return [theirs[call.comm.rank] for theirs in pool]


def _among_neighbours(call: CollectiveCall) -> list[object]:
    incoming, outgoing, indegree, outdegree = neighbours(call.comm)
    items = _listed(call.sent, outdegree) if call.row.sends == "each" else [call.sent] * outdegree
    gives = {
        peer: _pickled([items[place] for place in places]) for peer, places in outgoing.items()
    }
    arrived = zip(incoming.values(), _move(call, list(incoming), gives))
    by_place = {place: thing for places, things in arrived for place, thing in zip(places, things)}
    return [by_place.get(place) for place in range(indegree)]


def _reducing(call: CollectiveCall) -> object:
    ranks, op = call.sources(), call.op

    def combine(first: bytes, second: bytes) -> bytes:
        return MPI.pickle.dumps(op(MPI.pickle.loads(first), MPI.pickle.loads(second)))

    def deliver(shares: Shares) -> object:
        return MPI.pickle.loads(reductions.reduced(shares, ranks, combine)) if ranks else None

    name = reductions.name_of(op, may_be_function=True)
    share = Share(call.process.call, ranks, _pickled(call.sent), root=call.root, operator=name)
    return take_part(call.process, call.comm, share, deliver)


stand_in_for_all(_collective, is_pickled=True)
