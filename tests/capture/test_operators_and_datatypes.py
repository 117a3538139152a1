"""Reductions that are no sums, records, joined arrays, intercommunicators and long messages."""

import operator

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import dtlib, pkl5
from support import (
    assert_gradient,
    assert_replays,
    comm,
    left,
    line_of,
    random,
    rank,
    right,
    score,
    size,
)

import mpiad
from mpiad.capture.mpi import messages

pytestmark = pytest.mark.ranks(3)
PAIR = np.dtype([("value", float), ("place", np.intc)], align=True)
PARTICLE = np.dtype([("id", np.intc), ("x", float, 2), ("alive", bool), ("m", float)], align=True)


def pickled_locations(x):
    least, owner = comm.allreduce((x.min(), rank), MPI.MINLOC)
    most, where = comm.scan((x[0], (rank, 0)), MPI.MAXLOC)
    return score(least * (1 + owner), most * (1 + where[0]))


def pair_datatypes(x):
    pairs, least, most = np.zeros(4, PAIR), np.zeros(4, PAIR), np.zeros(4, PAIR)
    pairs["value"], pairs["place"] = x, size - rank
    comm.Allreduce([pairs, MPI.DOUBLE_INT], [least, MPI.DOUBLE_INT], MPI.MINLOC)
    comm.Reduce([pairs, MPI.DOUBLE_INT], [most, MPI.DOUBLE_INT], MPI.MAXLOC, 1)
    return score(least["value"] * least["place"], most["value"])


def pairs_as_tuples(x):
    first, second = np.array([(x.min(), rank)], PAIR), np.zeros(2, PAIR)
    second[0], second[1][0] = (x[0], rank), x[1]
    requests = [
        comm.Iallreduce(MPI.IN_PLACE, [first, MPI.DOUBLE_INT], MPI.MINLOC),
        comm.Iscan(MPI.IN_PLACE, [second, MPI.DOUBLE_INT], MPI.MAXLOC),
    ]
    while not MPI.Request.Testall(requests):
        pass
    least, owner = first[0]
    return score(least * (1 + owner), second[0][0], second[1].item()[0], second.tolist()[0][0])


def python_operators(x):
    def merged(a, b):
        return {"n": a["n"] + b["n"], "m": a["m"] @ b["m"]}

    product = comm.allreduce({"n": 1, "m": x.reshape(2, 2)}, merged)
    rooted = comm.reduce(x[0], operator.mul, 2)
    return score(product["m"] / product["n"], comm.scan(x, np.hypot), rooted or 0.0)


def matrix_product(first, second, datatype):
    a, b = (np.frombuffer(buffer).reshape(-1, 2, 2) for buffer in (first, second))
    b[...] = a @ b


def created_operators(x):
    op, matrix = MPI.Op.Create(matrix_product), MPI.DOUBLE.Create_contiguous(4).Commit()
    every, before, mine = x.copy(), np.zeros(4), np.zeros(4)
    comm.Allreduce(MPI.IN_PLACE, [every, matrix], op)
    comm.Scan([x, matrix], [before, matrix], op)
    comm.Reduce_scatter_block([np.outer([1, 2, 3], x), matrix], [mine, matrix], op)
    op.Reduce_local([x, matrix], [before, matrix])
    request = comm.Ireduce([x, matrix], [rooted := np.zeros(4), matrix], op, 1)
    matrix.Free()
    request.Wait()
    op.Free()
    return score(every, before, mine, rooted)


def records(x):
    datatype = dtlib.from_numpy_dtype(PARTICLE).Commit()
    mine, got, every = np.zeros(2, PARTICLE), np.zeros(3, PARTICLE), np.zeros(2 * size, PARTICLE)
    mine["x"], mine["m"], mine["id"] = x.reshape(2, 2), x[:2] ** 2, rank
    got["m"] = x[0]
    request = comm.Irecv([got, datatype], left)
    comm.Send([mine[: 1 + rank % 2], datatype], right)
    request.Wait()
    comm.Allgather([mine, datatype], [every, datatype])
    comm.Bcast([mine, MPI.BYTE], 1)
    datatype.Free()
    return score(got["x"], got["m"], every["x"], every["m"], mine["m"])


def joining(*arrays):
    types = [dtlib.from_numpy_dtype(array.dtype) for array in arrays]
    places = [MPI.Get_address(array) for array in arrays]
    return MPI.Datatype.Create_struct([array.size for array in arrays], places, types).Commit()


def joined_arrays(x):
    sent = x[1:] ** 2, np.array([rank], np.intc), np.ones(2), x[:1]
    got = np.zeros(3), np.zeros(1, np.intc), np.zeros(3)
    outgoing, incoming = joining(*sent), joining(*got)
    request = comm.Irecv([MPI.BOTTOM, 1, incoming], left)
    comm.Send([MPI.BOTTOM, 1, outgoing], right)
    request.Wait()
    first = got[0] * got[1]
    comm.Bcast([MPI.BOTTOM, 1, incoming], 2)
    outgoing.Free()
    incoming.Free()
    return score(first, got[0], got[2])


def out_of_band(x):
    large, y = pkl5.Intracomm(comm), x**2
    request = large.isend({"x": x, "n": 3}, right)
    got = large.recv(None, left, 0)["x"]
    request.wait()
    got *= x
    shared = large.bcast(y, 1)
    y *= x  # At the root, the two are one array.
    sends = [large.isend(got, left, 4)]
    later = large.mprobe(right, 4).irecv().wait()
    pkl5.Request.waitall(sends)
    every = large.alltoall([x * n for n in range(size)])
    return score(
        later, shared, large.sendrecv(y, left, 5, recvtag=5), *large.allgather(x[0]), *every
    )


def between_groups(x):
    local = comm.Split(rank == 1)
    bridge = local.Create_intercomm(0, comm, 0 if rank == 1 else 1)
    peers = bridge.remote_size
    alone, pair = (MPI.ROOT, 1) if rank == 1 else (0, MPI.ROOT if rank == 2 else MPI.PROC_NULL)
    shared, every, total, top = x**2, np.zeros((peers, 4)), np.zeros(4), np.zeros(4)
    sends = [bridge.Isend(x, peer) for peer in range(peers)]
    got = np.zeros((peers, 4))
    for peer in range(peers):
        bridge.Recv(got[peer], peer)
    MPI.Request.Waitall(sends)
    bridge.Bcast(shared, pair)
    bridge.Iallgather(shared, every).Wait()
    bridge.Iallreduce(x, total).Wait()
    bridge.Reduce_scatter_block(x, block := np.zeros(4 // local.size))
    bridge.Reduce(x, top, MPI.MAX, alone)
    bridge.Scatter(np.outer([1, 2], x) if rank == 1 else None, part := np.zeros(4), alone)
    objects = bridge.gather(x[0], pair) or []
    summed = bridge.allreduce(x[1]) * bridge.alltoall([x[2]] * peers)[0]
    merged = bridge.Merge()
    summed += merged.allreduce(x[3])
    for handle in (merged, bridge, local):
        handle.Free()
    return score(got, every, total, top, part, block, summed, *objects)


@pytest.mark.on_each_mpi
@pytest.mark.parametrize(
    "fn",
    [
        pickled_locations,
        pair_datatypes,
        pairs_as_tuples,
        python_operators,
        created_operators,
        records,
        joined_arrays,
        out_of_band,
        between_groups,
    ],
)
def test_the_rest_of_mpi(fn):
    assert_gradient(fn, random(4))
    # No guard covers the integers among tracked records.
    assert_replays(fn, 4, is_recorded_again=fn in (pair_datatypes, records))


def test_a_replay_notices_another_winner_and_another_operator():
    factor = [1.0]

    def scaled_sum(first, second, datatype):
        b = np.frombuffer(second)
        b += np.frombuffer(first) * (1 + factor[0] * b)

    def fn(x):
        pair = np.array([(x[0], rank)], PAIR)
        comm.Allreduce(MPI.IN_PLACE, [pair, MPI.DOUBLE_INT], MPI.MINLOC)
        comm.Allreduce(x, total := np.zeros(1), op)
        least, owner = pair[0]
        return least * (1 + owner) + total[0]

    op, gradient = MPI.Op.Create(scaled_sum), mpiad.grad(fn, objective=0)
    for winner, factor[0] in [(0, 0.0), (0, 0.0), (0, 0.0), (2, 0.0), (2, 1.0)]:
        others = (1 + factor[0]) ** 2 if rank == winner else 1 + factor[0]
        expected = (1 + winner) * (rank == winner) + others
        assert gradient(np.array([1.0 * (rank != winner)])) == pytest.approx(expected)
    assert mpiad.stats(gradient).replayed + mpiad.stats(gradient).replayed_and_run
    op.Free()


def test_an_operator_that_differs_among_the_ranks_is_an_error():
    def fn(x):
        return score(comm.allreduce(x, lambda a, b: a + b * (1 + rank)))  # <-

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*associative"):
        mpiad.grad(fn)(random(2))


@pytest.mark.on_each_mpi
def test_a_long_message_is_replayed_in_parts(monkeypatch):
    monkeypatch.setattr(messages, "LARGEST_PART", 24)

    def fn(x):
        comm.Sendrecv(x[: 5 + rank] ** 2, right, recvbuf=(got := np.ones(8)), source=left)
        return score(got, comm.sendrecv(x.reshape(2, 4) * got[0], left))

    assert_gradient(fn, random(8))
    assert_replays(fn, 8)
