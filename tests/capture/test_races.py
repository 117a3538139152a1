"""Programs that touch a buffer between the post of its receive and the wait."""

import runpy

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, rank, right, score

import mpiad


def nonblocking(x, inbox):
    return [comm.Irecv(inbox, left), comm.Isend(x, right)]


def persistent(x, inbox):
    MPI.Prequest.Startall(requests := [comm.Recv_init(inbox, left), comm.Send_init(x, right)])
    return requests


def matched(x, inbox):
    return [comm.Isend(x, right), comm.Mprobe(left).Irecv(inbox)]


def exchange(x, inbox):
    inbox[:] = x
    return [comm.Isendrecv_replace(inbox, right, source=left)]


def reduction(x, inbox):
    return [comm.Iallreduce(x, inbox)]


def whole(inbox):
    return inbox.sum()  # <-


def element(inbox):
    return sum(inbox[n] for n in range(len(inbox)))  # <-


def picked(inbox):
    return inbox[[2, 0]] @ np.ones(2)  # <-


def sent_on(inbox):
    return comm.sendrecv(inbox, right, 5, source=left, recvtag=5).sum()  # <-


def overwritten(inbox):
    inbox[1] = 0.0  # <-
    return 0.0


CASES = [(post, whole) for post in (nonblocking, persistent, matched, exchange, reduction)]
CASES += [(nonblocking, touch) for touch in (element, picked, sent_on, overwritten)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("post", "touch"), CASES, ids=lambda function: function.__name__)
def test_an_objective_that_depends_on_a_race_is_refused(post, touch):
    def fn(x):
        requests = post(x, inbox := np.zeros(3))
        early = touch(inbox)
        MPI.Request.Waitall(requests)
        for request in requests:
            request.free()
        return comm.allreduce(early + inbox.sum())

    # At zero the old data and the new are equal, so no value shows the race.
    with pytest.raises(
        mpiad.LostDerivative, match=rf"(?s){line_of(touch)}.*test_races.py:\d+ may still be filling"
    ):
        mpiad.grad(fn)(np.zeros(3))


@pytest.mark.ranks(3)
def test_the_rest_of_an_array_and_a_roots_own_block_may_be_used_meanwhile():
    column = MPI.DOUBLE.Create_vector(3, 1, 4).Commit()

    def fn(u, shared):
        rows = np.zeros((comm.size, 2))
        rows[rank] = shared
        requests = [comm.Irecv([u, 1, column], left), comm.Isend(u[:, 3].copy(), right)]
        requests += [comm.Ibcast(shared, 1), comm.Iallgather(MPI.IN_PLACE, rows)]
        u[:, 1:3] *= np.sin(u[:, 2:])
        for i in range(3):
            u[i, 1] += u[i, 2] ** 2
        meanwhile = rows[rank] * (shared if rank == 1 else 1)
        MPI.Request.Waitall(requests)
        return score(u, meanwhile, rows, shared)

    assert_gradient(fn, random(3, 4), random(2))
    column.Free()


@pytest.mark.ranks(2)
def test_a_race_that_cannot_matter_is_replayed_and_printed(tmp_path):
    runs = []

    def fn(u):
        """A row's corner is sent on in a column, and the whole field is copied, before the row has
        arrived.
        """
        runs.append(None)
        side = np.empty(4)
        requests = [comm.Irecv(u[0], left, 1), comm.Isend(u[-1], right, 1)]
        requests += [comm.Irecv(side, right, 2), comm.Isend(u[:, 1].copy(), left, 2)]
        old = u.copy()
        MPI.Request.Waitall(requests)
        return score(u[0] * old[1], side[1:])

    u, other, replaying = random(4, 3), random(4, 3, seed=1), mpiad.grad(fn, jit=True)
    assert_gradient(fn, other)
    expected = mpiad.grad(fn)(other)
    mpiad.adjoint_source(fn, u).save(path := tmp_path / "adjoint.py")
    np.testing.assert_allclose(runpy.run_path(str(path))["value_and_grad"](other)[1], expected)
    replaying(u)
    runs.clear()
    np.testing.assert_allclose(replaying(other), expected)
    assert not runs


@pytest.mark.ranks(2)
def test_a_race_that_does_not_matter_only_at_first_is_not_replayed():
    def fn(x):
        requests = nonblocking(x, inbox := np.zeros(3))
        early = inbox @ x
        MPI.Request.Waitall(requests)
        return comm.allreduce(early)

    gradient = mpiad.grad(fn, jit=True)
    assert not gradient(np.zeros(3)).any()
    with pytest.raises(mpiad.LostDerivative, match="may still be filling"):
        gradient(random(3))
