"""Data that reaches another rank without a message: refused if it is active, and right if it is
passive.
"""

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, rank, right, score

import mpiad


def nonblocking(file, got):
    file.Iread_at(16 * right, got).Wait()  # <-


def split(file, got):
    file.Read_at_all_begin(16 * right, got)
    file.Read_at_all_end(got)  # <-


@pytest.mark.ranks(2)
@pytest.mark.parametrize("read", [nonblocking, split])
def test_every_way_to_read_a_file_back(read, tmp_path):
    file = MPI.File.Open(comm, str(comm.bcast(tmp_path) / "field"), MPI.MODE_CREATE | MPI.MODE_RDWR)

    def swapped(data):
        file.Write_at_all(16 * rank, data)
        file.Sync()
        comm.Barrier()
        file.Sync()
        read(file, got := np.zeros(2))
        comm.Barrier()
        return got

    with pytest.raises(mpiad.LostDerivative, match=line_of(read)):
        mpiad.grad(lambda x: score(swapped(x)))(random(2))
    assert_gradient(lambda x: score(x * swapped(random(2, seed=3))), random(2))
    file.Close()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Get", "Put"])
def test_a_window_whose_target_makes_no_call_on_it(name):
    memory = np.zeros(2)
    window = MPI.Win.Create(memory, comm=comm)

    def accessed(data):
        comm.Sendrecv(np.ones(2), right, 0, local := np.zeros(2), left)
        comm.Sendrecv(np.ones(2), right, 0, memory, left)
        if rank == 1:
            memory[:] += data
        comm.Barrier()
        if rank == 0:
            window.Lock(1)
            getattr(window, name)(local, 1)  # <-
            window.Unlock(1)
        comm.Barrier()
        seen = local + memory
        memory[:] = 0
        return seen

    with pytest.raises(mpiad.LostDerivative, match=f"(?s)rank 0, {line_of(accessed)}.*Win.{name}"):
        mpiad.grad(lambda x: score(accessed(x)))(random(2))
    assert_gradient(lambda x: score(x * accessed(3.0)), random(2))
    window.Free()


@pytest.mark.ranks(2)
def test_a_shared_window_that_lends_its_memory_itself():
    window = MPI.Win.Allocate_shared(8, 8, comm=comm)
    mine, theirs = np.frombuffer(window), np.frombuffer(window.Shared_query(left)[0])

    def fn(x):
        mine[0] = x
        comm.Barrier()
        return theirs[0]

    with pytest.raises(mpiad.LostDerivative, match="written to a window"):
        mpiad.grad(fn, objective="sum")(1.0)
    window.Free()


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
