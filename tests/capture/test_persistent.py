"""Persistent requests, wherever they were made."""

import numpy as np
import pytest
from mpi4py import MPI
from support import (
    above,
    assert_gradient,
    below,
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


class Solver:
    """Sets its halo exchange up once, with a datatype that it frees at once."""

    def __init__(self):
        self.u, self.local, self.total = np.zeros((3, 5)), np.zeros(2), np.zeros(2)
        column = MPI.DOUBLE.Create_vector(3, 1, 5).Commit()
        flat = self.u.ravel()
        self.halo = [
            comm.Recv_init([flat, 1, column], below, 1),
            comm.Recv_init([flat[4:], 1, column], source=above, tag=2),
            comm.Send_init([flat[3:], 1, column], above, 1),
            comm.Ssend_init(buf=[flat[1:], 1, column], dest=below, tag=2),
        ]
        column.Free()
        self.norm, self.barrier = comm.Allreduce_init(self.local, self.total), comm.Barrier_init()

    def run(self, x):
        self.u[...] = 1.0
        self.u[:, 1:-1] = x
        for _ in range(5):
            MPI.Prequest.Startall(self.halo)
            MPI.Request.Waitall(self.halo)
            self.u[:, 1:-1] = np.sin(self.u[:, :-2] + 0.3 * self.u[:, 2:])
            self.local[:] = self.u[:2, 2] ** 2
            MPI.Prequest.Startall([self.norm, self.barrier])
            MPI.Request.Waitall([self.norm, self.barrier])
            self.u[:2, 1] += 0.1 * self.total
        return score(self.u)

    def free(self):
        for request in (*self.halo, self.norm, self.barrier):
            request.Free()


@pytest.mark.ranks(3)
def test_requests_made_before_the_function_or_in_it():
    def inside(x):
        result = (solver := Solver()).run(x)
        solver.free()
        return result

    solver = Solver()
    assert_gradient(solver.run, random(3, 3))
    assert_gradient(solver.run, random(3, 3, seed=1))
    solver.free()
    assert_gradient(inside, random(3, 3))


@pytest.mark.ranks(3)
def test_persistent_collectives_keep_the_counts_that_they_were_made_with():
    mine, whole, counts = np.zeros(1 + rank), np.zeros(6), [1, 2, 3]
    requests = [
        comm.Allgatherv_init(mine, [whole, counts]),
        comm.Allreduce_init(MPI.IN_PLACE, whole, MPI.PROD),
    ]
    counts.reverse()

    def fn(x):
        mine[:] = x
        for request in requests:
            request.Start()
            request.Wait()
        return score(whole)

    assert_gradient(fn, random(1 + rank))
    for request in requests:
        request.Free()


@pytest.mark.ranks(2)
def test_persistent_collectives_started_in_different_orders_are_refused():
    buffers = np.zeros((2, 3))
    requests = [comm.Allreduce_init(MPI.IN_PLACE, row) for row in buffers]

    def fn(x):
        buffers[:] = x
        MPI.Prequest.Startall(requests[:: 1 - 2 * rank])  # <-
        MPI.Request.Waitall(requests)
        return score(buffers)

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*same order"):
        mpiad.grad(fn)(random(2, 3))
    for request in requests:
        request.Free()


@pytest.mark.ranks(2)
def test_requests_made_before_mpiad_was_imported_carry_passive_data_only():
    out, inbox = np.zeros(2), np.zeros(2)
    requests = [
        MPI.Comm.Send_init.__wrapped__(comm, out, right, 5),
        MPI.Comm.Recv_init.__wrapped__(comm, inbox, left),
    ]

    def shifted(data):
        comm.Sendrecv(np.ones(2), right, 1, inbox, left, 1)
        out[:] = data
        MPI.Prequest.Startall(requests)  # <-
        MPI.Request.Waitall(requests)
        return inbox

    def overtaken(x):
        requests[0].Start()
        sending = comm.Isend(x, right, 5)  # <-
        comm.Recv(first := np.zeros(2), left, 5)
        requests[1].Start()
        MPI.Request.Waitall([sending, *requests])
        return score(first)

    assert_gradient(lambda x: score(x * shifted(rank + size)), random(2))
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(shifted)}.*Import mpiad before"):
        mpiad.grad(lambda x: score(shifted(x)))(random(2))
    with pytest.raises(
        mpiad.LostDerivative, match=f"(?s){line_of(overtaken)}.*Import mpiad before"
    ):
        mpiad.grad(overtaken)(random(2))
    for request in requests:
        request.Free()
