"""Communicators that a recorded function makes, frees, subclasses or shares with ranks that are not
recorded.
"""

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, rank, right, score

import mpiad


@pytest.mark.ranks(2)
def test_more_communicators_than_mpi_can_hold_at_once():
    def fn(x):
        for _ in range(2100):
            inner = comm.Dup()
            inner.Sendrecv_replace(x, right, source=left)
            inner.Free()
        return comm.allreduce(x[0] * (1 + rank))

    assert mpiad.grad(fn)(random(1)) == 1 + rank


@pytest.mark.ranks(3)
def test_duplicates_that_only_some_ranks_use():
    def fn(x):
        first, second, got = comm.Dup(), comm.Dup(), np.ones((2, 2))
        if rank == 0:
            MPI.Request.Waitall([first.Isend(x, 1), second.Isend(square := x**2, 1)])
            got += square
        elif rank == 1:
            MPI.Request.Waitall([second.Irecv(got[0], 0), first.Irecv(got[1], 0)])
        first.Free()
        third = comm.Split(0, rank)
        third.Bcast(x, 2)
        second.Free()
        third.Free()
        return score(got, x)

    assert_gradient(fn, random(2))


@pytest.mark.ranks(3)
def test_a_disconnected_communicators_handle_is_used_again():
    def fn(x):
        for key in (rank, -rank, rank % 2):
            inner = comm.Split(0, key)
            inner.Sendrecv_replace(x, (inner.rank + 1) % 3)
            inner.Disconnect()
            x = np.sin(x + rank)
        return score(x)

    def disconnecting(x):
        total = older.allreduce(x**2)
        older.Disconnect()
        return total

    assert_gradient(fn, random(2))
    older = comm.Dup()
    assert mpiad.grad(disconnecting)(1.0 + rank) == 2 + 2 * rank


@pytest.mark.ranks(3)
def test_reductions_with_ranks_that_are_not_recorded():
    def shared(number):
        comm.Reduce_scatter(np.arange(6.0), share := np.zeros(1 + rank))
        joined = comm.allreduce([1.5])
        return comm.scan(number) + (comm.reduce(2.0) or 1.0) + len(joined) + share.sum()  # <-

    group = comm.Split(rank == 2)
    expected = shared(1.0)
    if rank == 2:
        shared(1.0), shared(1.0)
    else:
        assert (
            mpiad.grad(lambda s: s * shared(1.0), objective="sum", replicated=(), comm=group)(2.0)
            == expected
        )
        with pytest.raises(mpiad.Error, match=f"(?s){line_of(shared)}.*not in comm="):
            mpiad.grad(shared, objective="sum", comm=group)(2.0)
    group.Free()


class Counting(MPI.Intracomm):
    def Isend(self, buf, dest, tag=0):
        self.sent.append(buf)
        return super().Isend(buf, dest, tag)

    def allgather(self, sendobj):
        raise AssertionError("the program never calls this")


@pytest.mark.ranks(3)
def test_a_subclass_with_overrides_and_active_attributes():
    def fn(x):
        mine = Counting(comm)
        mine.sent = []
        request = mine.Isend(x**2, right)
        mine.Recv(got := np.zeros(2), left)
        request.Wait()
        mine.Barrier()
        mine.Isendrecv_replace(got, right, 1, left, 1).Wait()
        assert len(mine.sent) == 1
        return score(got * mine.Get_size(), mine.scan(x))

    assert_gradient(fn, random(2))


@pytest.mark.ranks(2)
def test_passive_calls_that_are_not_replayed_overwrite_what_a_message_brought():
    alone = comm.Split(rank)
    bridge = alone.Create_intercomm(0, comm, right)

    def keep_first(first, second, datatype):
        np.frombuffer(second)[:] = 7.0

    op = MPI.Op.Create(keep_first)

    def fn(x):
        a, b = np.zeros(2), np.zeros(2)
        for buffer in (a, b):
            comm.Sendrecv(np.ones(2), right, 0, buffer, left)
        request = bridge.Irecv(a, 0)
        bridge.Send(np.full(2, 3.0), 0)
        request.Wait()
        comm.Allreduce(np.ones(2), b, op)
        return score(x * a, x * b)

    assert_gradient(fn, random(2))
    for handle in (op, bridge, alone):
        handle.Free()
