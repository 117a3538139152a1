"""Programs that call most of mpi4py, and return all that they see.

They are for three ranks, real or simulated.
"""

import array
import itertools

import numpy as np
from mpi4py import MPI
from mpi4py.util import dtlib

comm = MPI.COMM_WORLD


def neighbours():
    return comm.rank, (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def numbers(count, dtype=float):
    return (np.arange(count) * 3 % 7 + 10 * comm.rank + 1).astype(dtype)


def blank(count, dtype=float):
    return np.full(count, -1, dtype)


def named(*ranks):
    return [{MPI.PROC_NULL: "nobody", MPI.UNDEFINED: "undefined"}.get(rank, rank) for rank in ranks]


def seen(status):
    return (
        *named(status.source),
        status.tag,
        status.Get_count(MPI.DOUBLE),
        status.Get_count(),
        status.Is_cancelled(),
    )


def messages():
    rank, left, right = neighbours()
    status = MPI.Status()
    comm.Sendrecv(numbers(2 + rank), right, rank, got := blank(6), left, status=status)
    yield got, seen(status)
    comm.Sendrecv(
        [numbers(9), (3, 2), "d"], right, recvbuf=[got := blank(6), 4, 1, MPI.DOUBLE], source=left
    )
    yield got
    comm.Sendrecv_replace(
        got := np.asfortranarray(numbers(6, np.int16).reshape(2, 3)), left, source=right
    )
    yield got
    comm.Sendrecv(b"rank%d" % rank, right, recvbuf=(got := bytearray(7)), source=left)
    comm.Sendrecv(
        array.array("i", [rank, 5]),
        right,
        recvbuf=(other := array.array("i", [0] * 3)),
        source=left,
    )
    yield got, other
    comm.Sendrecv(
        None, MPI.PROC_NULL, recvbuf=(got := blank(1)), source=MPI.PROC_NULL, status=status
    )
    yield got, seen(status), comm.recv(source=MPI.PROC_NULL)
    sends = [comm.isend({"tag": tag, "data": numbers(2)}, right, tag) for tag in (4, 5, 4)]
    yield (
        comm.probe(left, 5, status),
        status.tag,
        [comm.recv(source=left, tag=tag) for tag in (5, 4)],
    )
    yield (
        comm.mprobe(left).recv(status),
        status.tag,
        MPI.Request.waitall(sends),
        sends[0] == MPI.REQUEST_NULL,
    )
    sent, message = comm.Issend(numbers(3), right, 9), comm.Mprobe(left, status=status)
    message.Irecv(got := blank(status.Get_count(MPI.DOUBLE))).Wait()
    yield got, sent.Wait(), bool(message), comm.sendrecv((rank, "x"), left, source=right)
    MPI.Attach_buffer(bytearray(1000))
    comm.bsend(rank, right)
    yield comm.irecv(source=left).wait()
    MPI.Detach_buffer()


def requests():
    rank, left, right = neighbours()
    sent, got, statuses = numbers(2), blank(2), []
    pair = [comm.Recv_init(got, left, 1), comm.Send_init(sent, right, 1)]
    for _ in range(2):
        MPI.Prequest.Startall(pair)
        yield MPI.Request.Waitall(pair, statuses), got.copy(), seen(statuses[0]), bool(pair[0])
        sent += 1
    for request in pair:
        request.Free()
    for name in (
        "Waitany",
        "waitany",
        "Testany",
        "testany",
        "Waitsome",
        "waitsome",
        "Testsome",
        "testall",
    ):
        yield getattr(MPI.Request, name)([MPI.REQUEST_NULL, pair[0]])
    for name in ("waitany", "waitsome"):
        sending = comm.isend(rank, right)
        yield (
            getattr(MPI.Request, name)([MPI.REQUEST_NULL, comm.irecv(source=left)]),
            sending.wait(),
        )
    receiving, sending = comm.irecv(source=left, tag=2), comm.isend([rank], right, 2)
    while not (result := MPI.Request.testall([receiving, sending]))[0]:
        pass
    yield result, receiving.test()
    (never := comm.Irecv(got, left, 77)).Cancel()
    yield never.Wait(status := MPI.Status()), status.Is_cancelled()


def datatypes():
    _, left, right = neighbours()
    column = MPI.DOUBLE.Create_vector(3, 1, 4).Commit()
    corner = MPI.DOUBLE.Create_subarray([3, 4], [1, 3], [2, 1]).Commit()
    grid = numbers(12)
    pending = [comm.Irecv([grid[1:], 1, column], left), comm.Isend([grid, 1, column], right)]
    resized = column.Create_resized(0, 8).Commit()
    column.Free()
    yield MPI.Request.Waitall(pending), grid.copy()
    comm.Sendrecv(numbers(3), right, recvbuf=[grid, corner], source=left)
    comm.Allgather(numbers(3), [got := blank(12), 1, resized])
    yield grid, got
    records = np.array(
        [(comm.rank, 0.5), (7, 1.5)], np.dtype([("n", "i4"), ("x", "f8")], align=True)
    )
    record = dtlib.from_numpy_dtype(records.dtype).Commit()
    comm.Bcast([records, record], 2)
    comm.Allreduce(
        MPI.IN_PLACE,
        [pairs := np.array([(comm.rank % 2, comm.rank)], "i4"), MPI.TWOINT],
        MPI.MAXLOC,
    )
    comm.Alltoallw(
        [numbers(12), [1] * 3, [0, 8, 16], [resized] * 3],
        [got := blank(9), [3] * 3, [48, 24, 0], [MPI.DOUBLE] * 3],
    )
    yield records, pairs, got
    for datatype in (corner, resized, record):
        datatype.Free()


def collectives():
    rank, counts, vector = comm.rank, [1, 3, 2], lambda buffer: [buffer, ([1, 3, 2], [7, 0, 4])]
    calls = [
        ("Bcast", lambda: [numbers(3), 1]),
        ("Gather", lambda: [numbers(2), blank(6), 2]),
        (
            "Gather",
            lambda: [
                MPI.IN_PLACE if rank == 1 else numbers(2),
                numbers(6) if rank == 1 else None,
                1,
            ],
        ),
        ("Gatherv", lambda: [numbers(counts[rank]), vector(blank(9)), 1]),
        ("Scatter", lambda: [numbers(6), MPI.IN_PLACE if rank == 2 else blank(2), 2]),
        ("Scatterv", lambda: [[numbers(6), counts], blank(counts[rank]), 1]),
        ("Allgather", lambda: [MPI.IN_PLACE, numbers(6, np.int32)]),
        ("Allgatherv", lambda: [numbers(counts[rank]), vector(blank(9))]),
        ("Alltoall", lambda: [MPI.IN_PLACE, numbers(6, complex)]),
        ("Alltoallv", lambda: [vector(numbers(9)), blank(3 * counts[rank])]),
        ("Reduce", lambda: [numbers(3), blank(3), MPI.PROD, 1]),
        ("Allreduce", lambda: [numbers(3, int), blank(3, int), MPI.BXOR]),
        ("Scan", lambda: [MPI.IN_PLACE, numbers(3)]),
        ("Reduce_scatter", lambda: [numbers(6), blank(counts[rank]), counts, MPI.MAX]),
        ("Reduce_scatter_block", lambda: [numbers(6), blank(2)]),
    ]
    for (name, arguments), blocks in itertools.product(calls, (True, False)):
        given = arguments()
        getattr(comm, name)(*given) if blocks else getattr(comm, f"I{name.lower()}")(*given).Wait()
        yield name, [thing for thing in given if not isinstance(thing, MPI.Op)]
    comm.Exscan(numbers(2), got := blank(2))
    yield got if rank else None

    def subtract(first, second, datatype):
        np.frombuffer(second)[:] = np.frombuffer(first) * (np.frombuffer(second) > 12)

    comm.Allreduce(numbers(3), got := blank(3), op := MPI.Op.Create(subtract))
    yield got, op.Free()


def objects():
    rank = comm.rank
    yield comm.bcast(mine := [rank], 1), comm.bcast(mine, rank - rank) is mine, comm.barrier()
    yield (
        comm.gather(rank, 2),
        comm.allgather(str(rank)),
        comm.scatter("abc" if rank == 1 else None, 1),
    )
    yield (
        comm.alltoall([(rank, other) for other in range(3)]),
        comm.reduce([rank], root=1),
        comm.scan(numbers(2)),
    )
    yield (
        comm.exscan(rank + 2, MPI.PROD),
        comm.allreduce((rank % 2, rank), MPI.MAXLOC),
        comm.allreduce(rank, max),
    )


def communicators():
    rank, world = comm.rank, comm.Get_group()
    part = comm.Split(MPI.UNDEFINED if rank == 1 else 0, -rank)
    yield part == MPI.COMM_NULL or (
        part.rank,
        part.size,
        part.allgather(rank),
        part.group.Translate_ranks(),
    )
    group = MPI.Group.Union(
        world.Incl([2]), MPI.Group.Difference(world, world.Range_incl([(1, 2, 1)]))
    )
    yield (
        named(group.rank, *world.Translate_ranks(None, group)),
        group.size,
        world.Excl([0]).Compare(group),
    )
    for made in (comm.Create(group), comm.Create_group(group) if rank != 1 else MPI.COMM_NULL):
        yield made and made.Compare(part) and made.gather(rank) if made else None
        made.free()
    deleted = []
    keyval = MPI.Comm.Create_keyval(True, lambda comm, keyval, value: deleted.append(value))
    first, request = comm.Idup()
    request.Wait()
    first.Set_attr(keyval, rank)
    second = type("Mine", (MPI.Intracomm,), {})(first).Dup()
    yield (
        type(second).__name__,
        second.Get_attr(keyval),
        second.Compare(comm),
        second == first,
        comm.Get_name(),
    )
    for made in (first, second, part):
        made.free()
    yield deleted, bool(first), MPI.COMM_SELF.allreduce(rank), comm.Get_attr(MPI.TAG_UB)


def topologies():
    rank, left, right = neighbours()
    grid = comm.Create_cart([1, 3], [True, False])
    yield (
        grid.topo,
        grid.Get_cart_rank([4, 2]),
        grid.Get_coords(1),
        named(*grid.Shift(1, -2), *grid.inedges),
        grid.indegree,
        grid.is_topo,
    )
    yield (
        grid.neighbor_allgather(rank),
        grid.Sub([False, True]).topo,
        grid.Sub([True, False]).size,
        grid.topology,
    )
    line = comm.Create_cart([3], periods=True)
    line.Neighbor_alltoall(numbers(4), got := blank(4))
    yield got, line.neighbor_alltoall(["down", "up"]), bool(comm.Create_cart([2]))
    graph = comm.Create_graph([2, 3, 4], [1, 2, 0, 0])
    graph.Neighbor_allgather(numbers(1), got := blank(graph.nneighbors))
    yield got, graph.topo, graph.dims
    ring = comm.Create_dist_graph_adjacent([left, left], [right, right], [1, 2], [3, 4])
    ring.Ineighbor_alltoallv([numbers(3), [1, 2]], [got := blank(4), ([1, 2], [3, 0])]).Wait()
    yield (
        got,
        ring.Get_dist_neighbors(),
        comm.Create_dist_graph([rank], [1], [right]).Get_dist_neighbors(),
    )


PROGRAMS = [messages, requests, datatypes, collectives, objects, communicators, topologies]
