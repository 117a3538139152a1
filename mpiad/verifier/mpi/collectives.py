"""Collectives on buffers: blocking, nonblocking and persistent.

Each is described once, as a `Part`.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad.runtime import specs
from mpiad.runtime.mpi import MPI
from mpiad.verifier.model import Amount, Payload, Share
from mpiad.verifier.mpi import buffers, reductions, requests
from mpiad.verifier.mpi.buffers import Region
from mpiad.verifier.mpi.communicators import Comm, lookup
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.shapes import Grid
from mpiad.verifier.mpi.standins import stand_in
from mpiad.verifier.mpi.transfers import Transfer, overlap, overlapping

ByPeer = Mapping[int, Sequence[Region]]


class Part(NamedTuple):
    """One rank's buffers."""

    sources: Sequence[int]
    gives: Region | ByPeer | None = None
    takes: Amount | Mapping[int, Amount] | None = None
    writes: Sequence[Region] = ()
    deliver: Callable[[Any], None] | None = None
    root: int | None = None
    operator: str = ""
    is_in_place: bool = False

    @property
    def reads(self) -> list[Region]:
        return (
            [self.gives]
            if isinstance(self.gives, Region)
            else list(itertools.chain(*(self.gives or {}).values()))
        )


class _Call(NamedTuple):
    process: Process
    comm: Comm
    given: MPI.Comm
    form: str  # "", "v" or "w".

    def by_rank(self, spec: Any, is_written: bool) -> ByPeer:
        members = self.comm.members
        return {
            rank: [part]
            for rank, part in zip(
                members, buffers.regions(spec, len(members), self.form, is_written)
            )
        }

    def receiving(self, targets: ByPeer, **fields: Any) -> Part:
        def deliver(shares: Any) -> None:
            for source, regions in targets.items():
                data = shares.by_rank[source].payload_for(self.process.rank).data
                for region, start in zip(
                    regions, itertools.accumulate((r.size for r in regions), initial=0)
                ):
                    region.write(data[start : start + region.size])

        takes = {source: _amount(regions) for source, regions in targets.items()}
        return Part(
            list(targets), None, takes, list(itertools.chain(*targets.values())), deliver
        )._replace(**fields)


def _amount(regions: Sequence[Region]) -> Amount:
    return regions[0].amount()._replace(size=sum(region.size for region in regions))


def _payload(regions: Sequence[Region]) -> Payload:
    return Payload(_amount(regions), b"".join(region.read() for region in regions))


def _barrier(call: _Call) -> Part:
    return Part(call.comm.members)


def _bcast(call: _Call, buf: Any, root: int = 0) -> Part:
    root = call.comm.world_rank(root, "root")
    if root == call.process.rank:
        return Part((), buffers.region(buf, False), root=root)
    region = buffers.region(buf, True)
    return call.receiving({root: [region]}, takes=region.amount(), root=root)


def _allgather(call: _Call, sendbuf: Any, recvbuf: Any) -> Part:
    members, in_place = call.comm.members, specs.is_in_place(sendbuf)
    if call.form:
        targets = call.by_rank(recvbuf, True)
        gives = targets[call.process.rank][0] if in_place else buffers.region(sendbuf, False)
        return call.receiving(targets, gives=gives, is_in_place=in_place)
    whole = buffers.equal_parts(recvbuf, len(members), True)

    def deliver(shares: Any) -> None:
        whole.write(
            shares.once(
                "joined", lambda: b"".join(shares.by_rank[rank].gives.data for rank in members)
            )
        )

    each = whole.count // len(members)
    gives = (
        buffers.divided(whole, [each * call.comm.rank, each])[1]
        if in_place
        else buffers.region(sendbuf, False)
    )
    return Part(members, gives, whole.amount(len(members)), [whole], deliver, is_in_place=in_place)


def _gather(call: _Call, sendbuf: Any, recvbuf: Any, root: int = 0) -> Part:
    root = call.comm.world_rank(root, "root")
    part = (
        _allgather(call, sendbuf, recvbuf)
        if root == call.process.rank
        else Part((), _operand(sendbuf))
    )
    return part._replace(root=root)


def _operand(sendbuf: Any) -> Region:
    if specs.memory(sendbuf) is MPI.IN_PLACE:
        raise Invalid(
            MPI.ERR_BUFFER,
            "only the root may pass IN_PLACE.\nPass the array as sendbuf on the other ranks.",
        )
    return buffers.region(sendbuf, False)


def _scatter(call: _Call, sendbuf: Any, recvbuf: Any, root: int = 0) -> Part:
    root = call.comm.world_rank(root, "root")
    gives = call.by_rank(sendbuf, False) if root == call.process.rank else None
    if gives and specs.is_in_place(recvbuf):
        return Part((), gives, root=root)
    return call.receiving({root: [buffers.region(recvbuf, True)]}, gives=gives, root=root)


def _alltoall(call: _Call, sendbuf: Any, recvbuf: Any) -> Part:
    targets, in_place = call.by_rank(recvbuf, True), specs.is_in_place(sendbuf)
    return call.receiving(
        targets, gives=targets if in_place else call.by_rank(sendbuf, False), is_in_place=in_place
    )


def _reducing(
    ranks: Sequence[int], operand: Region, target: Region, op: Any, start: int = 0
) -> Part:
    """The target gets its share of the result of these ranks' operands."""
    name, combine = reductions.name_of(op), reductions.on_bytes(op, operand.layout)

    def deliver(shares: Any) -> None:
        target.write(reductions.reduced(shares, ranks, combine)[start : start + target.size])

    part = Part(
        ranks,
        operand,
        operand.amount(),
        [target],
        deliver,
        operator=name,
        is_in_place=operand is target,
    )
    return part if ranks else Part((), operand, operator=name)


def _reducing_whole(ranks: Sequence[int], sendbuf: Any, recvbuf: Any, op: Any) -> Part:
    target = buffers.region(recvbuf, True)
    operand = target if specs.is_in_place(sendbuf) else buffers.region(sendbuf, False)
    if (operand.count, operand.size, operand.layout.types) != (
        target.count,
        target.size,
        target.layout.types,
    ):
        sizes = (
            f"{region.count} of {'/'.join(region.layout.types) or 'another type'}"
            for region in (operand, target)
        )
        raise ValueError(
            "it sends {} and receives {}.\nGive both buffers the same size and dtype.".format(
                *sizes
            )
        )
    return _reducing(ranks, operand, target, op)


def _allreduce(call: _Call, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM) -> Part:
    return _reducing_whole(call.comm.members, sendbuf, recvbuf, op)


def _reduce(call: _Call, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, root: int = 0) -> Part:
    root = call.comm.world_rank(root, "root")
    if root == call.process.rank:
        return _allreduce(call, sendbuf, recvbuf, op)._replace(root=root)
    return Part((), _operand(sendbuf), root=root, operator=reductions.name_of(op))


def _scan(call: _Call, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM) -> Part:
    return _reducing_whole(call.comm.members[: call.comm.rank + 1], sendbuf, recvbuf, op)


def _exscan(call: _Call, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM) -> Part:
    return _reducing_whole(call.comm.members[: call.comm.rank], sendbuf, recvbuf, op)


def _reduce_scatter(
    call: _Call, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Any = MPI.SUM
) -> Part:
    target, in_place, rank = (
        buffers.region(recvbuf, True),
        specs.is_in_place(sendbuf),
        call.comm.rank,
    )
    operand = target if in_place else buffers.region(sendbuf, False)
    if recvcounts is None and not in_place:  # mpi4py then makes this call first.
        mine, recvcounts = (
            np.array([target.count], np.int64),
            np.zeros(len(call.comm.members), np.int64),
        )
        MPI.Comm.Allgather(call.given, mine, recvcounts)
    buffers.check_counts(recvcounts)
    counts = list(map(int, recvcounts))
    if (
        len(counts) != len(call.comm.members)
        or sum(counts) != operand.count
        or target.count < counts[rank]
    ):
        raise ValueError(
            "its counts do not fit its buffers.\nGive one for each rank, adding up to what is sent."
        )
    start = sum(counts[:rank]) * operand.layout.size
    part = _reducing(
        call.comm.members, operand, buffers.divided(target, [counts[rank]])[0], op, start
    )
    return part._replace(is_in_place=in_place)


def _reduce_scatter_block(call: _Call, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM) -> Part:
    size, in_place = len(call.comm.members), specs.is_in_place(sendbuf)
    whole = buffers.equal_parts(recvbuf if in_place else sendbuf, size, in_place)
    sent, received = (MPI.IN_PLACE, whole.spec) if in_place else (whole.spec, recvbuf)
    part = _reduce_scatter(call, sent, received, [whole.count // size] * size, op)
    return part._replace(gives=whole)  # Which keeps the array alive.


def neighbours(comm: Comm) -> tuple[dict[int, list[int]], dict[int, list[int]], int, int]:
    """For each source and each destination the places of its blocks, as they pair up; and how many
    places there are.
    """
    sides = comm.edges()
    incoming, outgoing = dict[int, list[int]](), dict[int, list[int]]()
    # On a grid, block s lands in block s ^ 1, which matters where both neighbours are one rank.
    for found, peers, flip in zip(
        (incoming, outgoing), sides, (isinstance(comm.topology, Grid), False)
    ):
        for place in (place ^ flip for place in range(len(peers))):
            if peers[place] != MPI.PROC_NULL:
                found.setdefault(comm.members[peers[place]], []).append(place)
    return incoming, outgoing, len(sides[0]), len(sides[1])


def _among_neighbours(call: _Call, sent: Callable[[int], Sequence[Region]], recvbuf: Any) -> Part:
    incoming, outgoing, indegree, outdegree = neighbours(call.comm)
    sides = (
        (incoming, buffers.regions(recvbuf, indegree, call.form, True)),
        (outgoing, sent(outdegree)),
    )
    targets, gives = (
        {peer: [blocks[n] for n in places] for peer, places in side.items()}
        for side, blocks in sides
    )
    return call.receiving(targets, gives=gives)


def _neighbor_allgather(call: _Call, sendbuf: Any, recvbuf: Any) -> Part:
    return _among_neighbours(
        call, lambda degree: [buffers.region(sendbuf, False)] * degree, recvbuf
    )


def _neighbor_alltoall(call: _Call, sendbuf: Any, recvbuf: Any) -> Part:
    return _among_neighbours(
        call, lambda degree: buffers.regions(sendbuf, degree, call.form, False), recvbuf
    )


def _collective(
    describe: Callable[..., Part],
    form: str,
    process: Process,
    comm: MPI.Comm,
    *args: Any,
    **kwargs: Any,
) -> Any:
    found, name = lookup(process, comm), process.call
    context = found.context
    if is_persistent := name.endswith("_init"):
        # Its starts match one another only, whatever their order among other collectives.
        context = context._replace(
            key=f"{context.key}/persistent {process.count(context.key + 'persistent')}"
        )
        args = args[: len(inspect.signature(describe).parameters) - 1]
        kwargs.pop("info", None)
    part = describe(_Call(process, found, comm, form), *args, **kwargs)

    def start() -> Transfer:
        gives: Any = part.gives
        if gives is not None:
            gives = (
                _payload([gives])
                if isinstance(gives, Region)
                else {p: _payload(r) for p, r in gives.items()}
            )
        share = Share(name, part.sources, gives, part.takes, part.root, part.operator)
        operation = process.operation(
            "collective", context, call=name.removesuffix("_init"), share=share
        )
        if not part.is_in_place and overlap(part.reads, part.writes):
            process.faults.append(overlapping(operation))
        return Transfer(process, operation, part.reads, part.writes, part.deliver)

    if is_persistent:
        return requests.persistent(start)
    return requests.started(start()) if name.startswith("I") else start().wait()


for _describe in (
    *(
        _barrier,
        _bcast,
        _gather,
        _allgather,
        _scatter,
        _alltoall,
        _neighbor_allgather,
        _neighbor_alltoall,
    ),
    *(_reduce, _allreduce, _scan, _exscan, _reduce_scatter, _reduce_scatter_block),
):
    for _kind, _form in itertools.product((MPI.Comm, MPI.Intracomm, MPI.Topocomm), ("", "v", "w")):
        _name = _describe.__name__[1:] + _form
        _names = _name.capitalize(), f"I{_name}", f"{_name}_init".capitalize()
        stand_in(_kind, *_names)(functools.partial(_collective, _describe, _form))
