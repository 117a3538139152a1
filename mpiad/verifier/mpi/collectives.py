"""The stand-ins for collectives on buffers: blocking, nonblocking and persistent.

A call's row in `mpi_table` says which of its arguments this rank reads and writes. From that comes
the rank's `Contribution`, which the model matches with those of the other ranks.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad.mpi_model import Amount, Fault, Mention, Payload, Share, Shares
from mpiad.mpi_table import COLLECTIVE_METHODS, CollectiveRow, MpiMethod
from mpiad.runtime import specs
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffers, reductions, requests
from mpiad.verifier.mpi.buffers import BufferRegion
from mpiad.verifier.mpi.communicators import Comm, lookup, may_synchronise
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.shapes import Grid
from mpiad.verifier.mpi.standins import stand_in
from mpiad.verifier.mpi.transfers import ModelTransfer, overlap, overlapping

ByPeer = Mapping[int, Sequence[BufferRegion]]  # By the peer's rank in the world.

_DEFAULTS = {"recvcounts": None, "op": MPI.SUM, "root": 0, "info": MPI.INFO_NULL}
_WRITTEN_TWICE = "The blocks that a collective receives overlap, so the result depends on timing."
_SPACE_THEM = "Check the counts, the displacements and the datatype's extent."


class Contribution(NamedTuple):
    """One rank's buffers in a collective."""

    sources: Sequence[int]  # The ranks that it has to wait for.
    gives: BufferRegion | ByPeer | None = None
    takes: Amount | Mapping[int, Amount] | None = None
    writes: Sequence[BufferRegion] = ()
    deliver: Callable[[Shares], None] | None = None  # Fills `writes` from all ranks' shares.
    operator: str = ""
    is_in_place: bool = False
    counts: tuple[int, ...] = ()  # Those of a Reduce_scatter.

    @property
    def reads(self) -> list[BufferRegion]:
        if isinstance(self.gives, BufferRegion):
            return [self.gives]
        return list(itertools.chain(*(self.gives or {}).values()))

    def payloads(self) -> Payload | dict[int, Payload] | None:
        """What the rank gives, as its buffers are now."""
        if self.gives is None:
            return None
        if isinstance(self.gives, BufferRegion):
            return _payload([self.gives])
        return {peer: _payload(regions) for peer, regions in self.gives.items()}


class CollectiveCall:
    """A call of any collective method, with its arguments by their roles."""

    def __init__(
        self,
        method: MpiMethod[CollectiveRow],
        process: Process,
        comm: Comm,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        self.row, self.variant = method.row, method.variant
        self.process, self.comm = process, comm
        given = _DEFAULTS | _signature(method).bind(*args, **kwargs).arguments
        # The buffer specifications, or in `sent` a lower-case call's object.
        self.sent: Any = given[method.parameters[0]] if self.row.moves_data else None
        self.received: Any = given.get("recvbuf", self.sent)
        self.recvcounts: Any = given["recvcounts"]
        self.op: Any = reductions.resolved(process, given["op"])
        self.root = comm.world_rank(given["root"], "root") if self.row.only_root else None
        self.sends = self.row.sends_on(process.rank, self.root)
        self.receives = self.row.receives_on(process.rank, self.root)

    def sources(self) -> Sequence[int]:
        """The ranks from whose data this rank's result is made, outside a neighbourhood."""
        if not self.receives:
            return ()
        if self.row.combines:
            return self.comm.members[self.row.combined(self.comm.rank)]
        if self.root is not None and self.row.only_root == "sends":
            return [self.root]
        return self.comm.members

    def by_rank(self, spec: object, is_written: bool) -> ByPeer:
        members = self.comm.members
        parts = buffers.regions(spec, len(members), self.variant, is_written)
        return {rank: [part] for rank, part in zip(members, parts)}

    def receiving(self, targets: ByPeer, gives: BufferRegion | ByPeer | None) -> Contribution:
        """The contribution of a rank that puts what each peer gives it into that peer's regions."""

        def deliver(shares: Shares) -> None:
            for source, regions in targets.items():
                data = shares.by_rank[source].payload_for(self.process.rank).data
                starts = itertools.accumulate((region.size for region in regions), initial=0)
                for region, start in zip(regions, starts):
                    region.write(data[start : start + region.size])

        takes = {source: _amount(regions) for source, regions in targets.items()}
        writes = list(itertools.chain(*targets.values()))
        return Contribution(list(targets), gives, takes, writes, deliver)


@functools.cache
def _signature(method: MpiMethod[CollectiveRow]) -> inspect.Signature:
    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature(
        [inspect.Parameter(n, kind, default=_DEFAULTS.get(n, required)) for n in method.parameters]
    )


def _amount(regions: Sequence[BufferRegion]) -> Amount:
    return regions[0].amount()._replace(size=sum(region.size for region in regions))


def _payload(regions: Sequence[BufferRegion]) -> Payload:
    return Payload(_amount(regions), b"".join(region.read() for region in regions))


def _contribution(call: CollectiveCall, comm: MPI.Comm) -> Contribution:
    row = call.row
    if not row.moves_data:
        return Contribution(call.comm.members)
    if not call.receives:
        return _only_giving(call)
    if row.among_neighbours:
        return _among_neighbours(call)
    if row.combines and row.sends == "each":
        return _reducing_equal_parts(call) if call.variant else _reducing_parts(call, comm)
    if row.combines:
        return _reducing_whole(call)
    if row.receives == "one":
        return _from_the_root(call)
    if row.sends == "one" and not call.variant:
        return _joining_equal_parts(call)
    return _from_each(call)


def _only_giving(call: CollectiveCall) -> Contribution:
    if specs.memory(call.sent) is MPI.IN_PLACE:
        raise Invalid(
            MPI.ERR_BUFFER,
            "only the root may pass IN_PLACE.\nPass the array as sendbuf on the other ranks.",
        )
    operand = buffers.region(call.sent, False)
    operator = reductions.name_of(call.op) if call.row.combines else ""
    return Contribution((), operand, operator=operator)


def _from_the_root(call: CollectiveCall) -> Contribution:
    if call.sends and call.row.has_one_buffer:
        return Contribution((), buffers.region(call.sent, False))
    gives = call.by_rank(call.sent, False) if call.sends else None
    if gives and specs.is_in_place(call.received):
        return Contribution((), gives)
    target = buffers.region(call.received, True)
    contribution = call.receiving({source: [target] for source in call.sources()}, gives)
    if call.row.has_one_buffer:
        return contribution._replace(takes=target.amount())
    return contribution


def _from_each(call: CollectiveCall) -> Contribution:
    targets = call.by_rank(call.received, True)
    in_place = specs.is_in_place(call.sent)
    gives: BufferRegion | ByPeer
    if call.row.sends == "each":
        gives = targets if in_place else call.by_rank(call.sent, False)
    else:
        gives = targets[call.process.rank][0] if in_place else buffers.region(call.sent, False)
    return call.receiving(targets, gives)._replace(is_in_place=in_place)


def _joining_equal_parts(call: CollectiveCall) -> Contribution:
    """A short way for `_from_each`, in which all ranks share one joined result."""
    members = call.comm.members
    whole = buffers.equal_parts(call.received, len(members), True)

    def deliver(shares: Shares) -> None:
        blocks = (shares.data_of(rank) for rank in members)
        whole.write(shares.once("joined", lambda: b"".join(blocks)))

    in_place = specs.is_in_place(call.sent)
    if in_place:
        each = whole.count // len(members)
        gives = buffers.divided(whole, [each * call.comm.rank, each])[1]
    else:
        gives = buffers.region(call.sent, False)
    takes = whole.amount(len(members))
    return Contribution(members, gives, takes, [whole], deliver, is_in_place=in_place)


def _reducing(
    call: CollectiveCall, operand: BufferRegion, target: BufferRegion, start: int = 0
) -> Contribution:
    """The contribution of a rank whose target gets the combined operands, from byte `start` on."""
    name = reductions.name_of(call.op)
    combine = reductions.on_bytes(call.op, operand.layout)
    ranks = call.sources()
    if not ranks:
        return Contribution((), operand, operator=name)

    def deliver(shares: Shares) -> None:
        target.write(reductions.reduced(shares, ranks, combine)[start : start + target.size])

    in_place = specs.is_in_place(call.sent)
    return Contribution(ranks, operand, operand.amount(), [target], deliver, name, in_place)


def _reducing_whole(call: CollectiveCall) -> Contribution:
    target = buffers.region(call.received, True)
    operand = target if specs.is_in_place(call.sent) else buffers.region(call.sent, False)
    if len({(side.count, side.size, side.layout.types) for side in (operand, target)}) > 1:
        sent, received = (
            f"{side.count} of {'/'.join(side.layout.types) or 'another type'}"
            for side in (operand, target)
        )
        raise ValueError(
            f"it sends {sent} and receives {received}.\nGive both buffers the same size and dtype."
        )
    return _reducing(call, operand, target)


def _reducing_parts(call: CollectiveCall, comm: MPI.Comm) -> Contribution:
    target = buffers.region(call.received, True)
    in_place = specs.is_in_place(call.sent)
    operand = target if in_place else buffers.region(call.sent, False)
    counts = call.recvcounts
    if counts is None and not in_place:  # mpi4py then makes this call first.
        counts = np.zeros(len(call.comm.members), np.int64)
        MPI.Comm.Allgather(comm, np.array([target.count], np.int64), counts)
    buffers.check_counts(counts)
    return _reducing_own_part(call, operand, target, list(map(int, counts)))


def _reducing_equal_parts(call: CollectiveCall) -> Contribution:
    size = len(call.comm.members)
    in_place = specs.is_in_place(call.sent)
    operand = buffers.equal_parts(call.received if in_place else call.sent, size, in_place)
    target = buffers.region(operand.spec if in_place else call.received, True)
    return _reducing_own_part(call, operand, target, [operand.count // size] * size)


def _reducing_own_part(
    call: CollectiveCall, operand: BufferRegion, target: BufferRegion, counts: Sequence[int]
) -> Contribution:
    rank = call.comm.rank
    if (
        len(counts) != len(call.comm.members)
        or sum(counts) != operand.count
        or target.count < counts[rank]
    ):
        raise ValueError(
            "its counts do not fit its buffers.\nGive one for each rank, adding up to what is sent."
        )
    start = sum(counts[:rank]) * operand.layout.size
    own_part = buffers.divided(target, [counts[rank]])[0]
    return _reducing(call, operand, own_part, start)._replace(counts=tuple(counts))


def neighbours(comm: Comm) -> tuple[dict[int, list[int]], dict[int, list[int]], int, int]:
    """The places of each source's and each destination's blocks, and how many places each side has.

    A peer's places are in the order in which they pair up with its own.
    """
    sources, destinations = comm.edges()

    def places(peers: Sequence[int], flips: bool) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for place in (place ^ flips for place in range(len(peers))):
            if peers[place] != MPI.PROC_NULL:
                found.setdefault(comm.members[peers[place]], []).append(place)
        return found

    # On a grid, block s lands in block s ^ 1, which matters where both neighbours are one rank.
    incoming = places(sources, isinstance(comm.topology, Grid))
    return incoming, places(destinations, False), len(sources), len(destinations)


def _among_neighbours(call: CollectiveCall) -> Contribution:
    incoming, outgoing, indegree, outdegree = neighbours(call.comm)
    received = buffers.regions(call.received, indegree, call.variant, True)
    if call.row.sends == "each":
        sent = buffers.regions(call.sent, outdegree, call.variant, False)
    else:
        sent = [buffers.region(call.sent, False)] * outdegree
    targets = {peer: [received[n] for n in places] for peer, places in incoming.items()}
    gives = {peer: [sent[n] for n in places] for peer, places in outgoing.items()}
    return call.receiving(targets, gives)


def _collective(
    method: MpiMethod[CollectiveRow],
    process: Process,
    comm: MPI.Comm,
    *args: object,
    **kwargs: object,
) -> MPI.Request | None:
    found = lookup(process, comm)
    context = found.context
    if method.form == "persistent":
        # Its starts match one another only, whatever their order among other collectives.
        number = process.count(context.key + "persistent")
        context = context._replace(key=f"{context.key}/persistent {number}")
    call = CollectiveCall(method, process, found, args, kwargs)
    mine = _contribution(call, comm)
    root, name = call.root, method.name
    is_written_twice = buffers.overlap_one_another(mine.writes)
    # In a call with a root, and in a scan, each rank may choose for itself.
    is_in_place = mine.is_in_place and root is None and "scan" not in method.row.name
    if method.form == "persistent" and not process.is_adopting:
        may_synchronise(process, found.context, Share(name, (), root=root, operator=mine.operator))

    def start() -> ModelTransfer:
        terms = root, mine.operator, is_in_place, mine.counts
        share = Share(name, mine.sources, mine.payloads(), mine.takes, *terms)
        operation = process.operation(
            "collective", context, call=name.removesuffix("_init"), share=share
        )
        if not mine.is_in_place and overlap(mine.reads, mine.writes):
            process.faults.append(overlapping(operation))
        if is_written_twice:
            mentions = [Mention.of(operation)]
            process.faults.append(Fault("buffer-race", _WRITTEN_TWICE, mentions, _SPACE_THEM))
        return ModelTransfer(process, operation, mine.reads, mine.writes, mine.deliver)

    if method.form == "persistent":
        return requests.persistent(process, start)
    if method.form == "nonblocking":
        return requests.started(process, start())
    start().wait()
    return None


def stand_in_for_all(function: Callable[..., object], is_pickled: bool) -> None:
    """Have a function stand in for the collectives of one case. It gets the method first."""
    for name, method in COLLECTIVE_METHODS.items():
        if method.is_pickled == is_pickled:
            for owner in (MPI.Comm, MPI.Intracomm, MPI.Topocomm):
                stand_in(owner, name)(functools.partial(function, method))


stand_in_for_all(_collective, is_pickled=False)
