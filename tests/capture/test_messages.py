"""mpi4py's point-to-point calls in recorded programs."""

import time
from dataclasses import dataclass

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

LARGE = 40_000  # Elements that neither MPI buffers.


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("length", [2, LARGE])
@pytest.mark.parametrize("order", ["abAB", "BAab", "bAaB", "baBA"])
def test_one_channel_never_crosses(order, length):
    def swap(x, y):
        a, b = np.zeros(length), np.zeros(length)
        requests = {"A": comm.Irecv(a, left), "B": comm.Irecv(b, left)}
        requests |= {"a": comm.Isend(x, right, 4), "b": comm.Isend(y, right, 4)}
        for name in order if rank % 2 == 0 else reversed(order):
            requests[name].Wait()
        return comm.allreduce(a.sum() + 10 * b.sum())

    x_bar, y_bar = mpiad.grad(swap, (0, 1))(random(length), random(length, seed=1))
    assert (x_bar == 1).all()
    assert (y_bar == 10).all()


@pytest.mark.ranks(3)
def test_wildcards_are_pinned_to_what_matched():
    def collect(x):
        rows = np.zeros((size, 3))
        if rank == 1:
            status, buffer = MPI.Status(), np.empty(3)
            for _ in range(size - 1):
                comm.Recv(buffer, status=status)
                rows[status.source] = status.tag * buffer
        else:
            time.sleep(0.02 * (size - rank))
            comm.Ssend(x**2, 1, tag=20 + rank)
        return score(rows, x)

    assert_gradient(collect, random(3))


@pytest.mark.ranks(1, 3)
def test_what_a_message_does_not_cover_keeps_its_derivative():
    def chain(x, ghost):
        comm.Sendrecv(x, above, recvbuf=ghost, source=below)
        return comm.allreduce(np.sum([1, 2, 3, 4, 5] * ghost))

    x_bar, ghost_bar = mpiad.grad(chain, (0, 1))(random(2), random(5))
    assert x_bar.tolist() == ([1, 2] if rank < size - 1 else [0, 0])
    assert ghost_bar.tolist() == ([0, 0, 3, 4, 5] if rank > 0 else [1, 2, 3, 4, 5])


@pytest.mark.ranks(3)
def test_ranks_that_only_send_or_ignore_what_they_receive():
    def relay(x):
        inbox = np.zeros(LARGE)
        if rank == 0:
            comm.Send(x**2, 1)
            comm.Send(x**3, 2)
        else:
            comm.Recv(inbox, 0)
        return inbox.sum() if rank == 1 else None

    x = random(LARGE)
    np.testing.assert_allclose(mpiad.grad(relay)(x), 2 * x if rank == 0 else 0)


@pytest.mark.ranks(3)
def test_a_passive_message_overwrites_a_derivative_and_may_go_to_any_library():
    def overwrite(x):
        comm.Sendrecv(np.full(2, 0.5 + rank), right, recvbuf=x[1:3], source=left)
        mesh = comm.sendrecv(np.linspace(1, 2 + rank, 4), right, source=left)
        return score(x * np.i0(mesh))

    assert_gradient(overwrite, random(4))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("form", ["Waitany", "Waitsome", "Test", "Testall", "Testany", "Testsome"])
def test_every_way_to_complete(form):
    def gather(x):
        peers = [peer for peer in range(size) if peer != rank]
        inbox = np.zeros((len(peers), 2))
        requests = [comm.Irecv(row, peer) for row, peer in zip(inbox, peers)]
        requests += [comm.Isend(x, peer, tag=rank) for peer in peers]
        while any(requests):
            for subject in requests if form == "Test" else [requests]:
                getattr(MPI.Request, form)(subject)
        return score(inbox)

    assert_gradient(gather, random(2))


@pytest.mark.ranks(3)
def test_sends_that_rely_on_buffering_or_are_never_waited_for():
    def ring(x):
        first, second = np.empty(LARGE), np.empty(LARGE)
        MPI.Attach_buffer(bytearray(x.nbytes + MPI.BSEND_OVERHEAD))
        comm.Bsend(x, right)
        comm.Recv(first, left)
        MPI.Detach_buffer()
        comm.Isend(first, right).Free()
        comm.Recv(second, left)
        comm.Barrier()
        return score(second[::5000])

    assert_gradient(ring, random(LARGE))


@pytest.mark.ranks(3)
def test_requests_that_outlive_their_iteration():
    def pipeline(x):
        inbox = np.empty(3)
        requests = [comm.Irecv(inbox, left), comm.Isend(out := x.copy(), right)]
        for _ in range(12):
            x = np.cos(x)
            MPI.Request.Waitall(requests)
            x = x + 0.7 * inbox
            requests = [comm.Irecv(inbox, left), comm.Isend(out := x.copy(), right)]
        MPI.Request.Waitall(requests)
        return score(inbox, out)

    assert_gradient(pipeline, random(3))


@pytest.mark.ranks(3)
def test_buffer_specifications():
    def specs(x, y):
        comm.Sendrecv([x, 2], right, 0, (y, (2, 3), "d"), left)
        comm.Sendrecv([x, 4, 2, MPI.FLOAT], right, 0, [y, MPI.FLOAT], left)
        comm.Sendrecv(x.reshape(2, 3).T, right, 0, got := np.empty((3, 2)), left)
        comm.Sendrecv(x.sum(), right, 0, number := np.empty(()), left)
        comm.Sendrecv_replace(x, right, source=left)
        comm.Sendrecv(x[:0], right, 0, y, left)
        return score(x, y, got, number)

    assert_gradient(specs, random(6), random(6, seed=1))


@pytest.mark.ranks(3)
def test_persistent_requests():
    def fn(x):
        inbox = np.empty(3)
        sending, receiving = comm.Ssend_init(x, right, 3), comm.Recv_init(inbox)
        for _ in range(7):
            receiving.Start()
            MPI.Prequest.Startall([sending])
            MPI.Request.Waitall([sending, receiving])
            x += np.sin(inbox)
        sending.Free()
        receiving.Free()
        return score(x)

    assert_gradient(fn, random(3))


@pytest.mark.ranks(3)
def test_matched_probes_take_their_message_off_the_channel():
    def fn(x):
        sends = [comm.Isend(x, right), comm.Isend(square := x**2, right), comm.isend([x[0]], right)]
        matched = comm.Mprobe(left, status=(status := MPI.Status()))
        first, second = np.empty((2, status.Get_count(MPI.DOUBLE)))
        comm.Recv(second, left)
        (third,) = comm.mprobe(left).irecv().wait()
        matched.Recv(first)
        MPI.Request.Waitall(sends)
        return score(first, second, third, square)

    assert_gradient(fn, random(2 + rank))


@pytest.mark.ranks(3)
def test_isendrecv_and_a_cancelled_receive():
    def fn(x):
        never = comm.Irecv(kept := x**3, left, 99)
        comm.Isendrecv(x**2, right, 1, got := np.zeros(3), left, 1).Wait()
        comm.Isendrecv_replace(x, left, 2, right, 2).Wait()
        never.Cancel()
        never.Wait()
        return score(x, got, kept)

    assert_gradient(fn, random(3))


@dataclass(frozen=True, slots=True)
class Parcel:
    field: np.ndarray
    count: int


@pytest.mark.ranks(1, 3)
def test_pickled_arrays_floats_and_containers():
    def mail(x, s):
        parcel, rest = comm.sendrecv((Parcel(x * s, 2), {"s": s, "fixed": 1.5}), right, source=left)
        request = comm.irecv(source=right)
        comm.isend(float(x[0] * rest["s"]), left).wait()
        nothing = comm.sendrecv(x, MPI.PROC_NULL, source=MPI.PROC_NULL)
        return (
            score(parcel.field * parcel.count * rest["fixed"], request.wait())
            if nothing is None
            else None
        )

    assert_gradient(mail, random(2 + rank), random())


@pytest.mark.ranks(2)
def test_the_users_open_wildcard_receive_catches_nothing_of_mpiads():
    inbox = np.zeros(3)
    private = comm.Dup()
    request = private.Irecv(inbox)

    def total(x):
        return private.allreduce(np.sum(comm.sendrecv(x, right, source=left) ** 2))

    x = random(3)
    np.testing.assert_allclose(mpiad.grad(total, comm=private)(x), 2 * x)
    assert not request.Test()
    private.Barrier()
    private.Send(np.ones(3), right)
    request.Wait()
    private.Free()


@pytest.mark.ranks(3)
def test_no_tag_of_the_users_is_taken_for_a_lower_case_collective():
    tags = [comm.Get_attr(MPI.TAG_UB), 32767, 32766, 0][rank:]

    def fn(x):
        requests = [comm.isend(x[n], right, tag) for n, tag in enumerate(tags)]
        swapped = comm.alltoall(x[-size:])
        received = [comm.recv(source=left) for _ in range(4 - left)]
        MPI.Request.waitall(requests)
        return score(np.array(swapped), np.array(received))

    assert_gradient(fn, np.ones(4 + size))


@pytest.mark.ranks(3)
def test_communicators_with_the_same_ranks_are_told_apart():
    first, second = comm.Dup(), comm.Dup()

    def crossed(x, y):
        a, b = np.empty(2), np.empty(2)
        inner = comm.Split(0, -rank)
        calls = [(first, x, a), (second, y, b)][:: -1 if rank == 1 else 1]
        requests = [c.Isend(out, right) for c, out, _ in calls] + [
            c.Irecv(into, left) for c, _, into in calls
        ]
        MPI.Request.Waitall(requests)
        inner.Sendrecv_replace(a, (inner.rank + 1) % size)
        inner.Free()
        return score(a, b)

    assert_gradient(crossed, random(2), random(2, seed=1))
    first.Free()
    second.Free()


@pytest.mark.ranks(2)
def test_an_active_message_that_is_received_outside_is_refused():
    def leak(x):
        if rank == 0:
            comm.send(x, 1)  # <-
        return comm.allreduce(x.sum())

    with pytest.raises(mpiad.LostDerivative, match=f"rank 0, {line_of(leak)}"):
        mpiad.grad(leak)(random(2))
    if rank == 1:
        comm.recv()


@pytest.mark.ranks(2)
def test_a_message_received_as_another_dtype_is_refused():
    def garbled(x):
        got = np.zeros(4, np.float32)
        comm.Sendrecv([x, MPI.BYTE], right, recvbuf=[got, MPI.BYTE], source=left)  # <-
        return comm.allreduce(x.sum() + 0 * got.size)

    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(garbled)}.*same dtype"):
        mpiad.grad(garbled)(random(2))
