"""The forward messages of a call. Where the function itself runs, no sweep sends them again."""

import ctypes
import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, left, random, rank, right, score

import mpiad
from mpiad.runtime import native

pytestmark = [pytest.mark.ranks(3), pytest.mark.tiers, pytest.mark.filterwarnings("ignore")]
size = comm.size
CALLS = {}


def forward_sends(call, *args):
    """How many sends and collectives the forward sweeps of a call make."""
    before = native.call("forward_sends")
    call(*args)
    return native.call("forward_sends") - before


def shifting(u, mix=lambda u, halo: u * halo):
    """Four steps with two messages each, of which one is too large to be buffered, and a sum."""
    for _ in range(4):
        halo = np.empty_like(u)
        requests = [comm.Irecv(halo, left, 1), comm.Isend(u, right, 1)]
        first = comm.sendrecv({"first": u[0]}, left, source=right)["first"]
        MPI.Request.Waitall(requests)
        u = 0.5 * mix(u, halo) + 0.125 * first
    return comm.allreduce(np.sum(u * u))


def logged(fn):
    """The function with an effect, and the list in which each run notes its argument's sum."""
    runs = []

    def noisy(x):
        runs.append(x.sum())
        return fn(x)

    return noisy, runs


def sends_of_calls(fn, *shape):
    """`forward_sends` for three calls of `fn` with an effect, whose results are checked."""
    noisy, runs = logged(fn)
    both, counts = mpiad.value_and_grad(noisy), []
    for seed in range(3):
        x, step, found = random(*shape, seed=seed), 1e-6 * random(*shape, seed=9), []
        counts.append(forward_sends(lambda x=x, found=found: found.extend(both(x))))
        assert runs[seed:] == [x.sum()]
        assert found[0] == pytest.approx(fn(x), rel=1e-13)
        change = (fn(x + step) - fn(x - step)) / 2
        assert comm.allreduce(np.vdot(found[1], step)) == pytest.approx(change, rel=1e-6)
    assert mpiad.stats(both).replayed_and_run > 0
    return counts


def test_a_call_sends_each_forward_message_once():
    u = random(20_000)
    gradient = mpiad.grad(shifting)
    assert forward_sends(gradient, u) == 0  # The function itself has sent them.
    assert forward_sends(gradient, 1.5 * u) == 9  # It has not run.
    assert forward_sends(assert_gradient, lambda u: shifting(u), u) == 0
    assert forward_sends(lambda: mpiad.vjp(lambda u: shifting(u), u)[1](1.0)) == 1  # The sum.


def test_a_function_with_effects_sends_each_once_too():
    assert sends_of_calls(shifting, 20_000) == [0, 0, 0]


def test_a_pullback_reads_the_messages_of_a_function_with_effects():
    noisy, runs = logged(shifting)
    for seed in range(3):
        u, found = random(50, seed=seed), []
        assert forward_sends(lambda u=u, found=found: found.extend(mpiad.vjp(noisy, u))) == 1
        expected = mpiad.grad(shifting)(u)
        np.testing.assert_allclose(found[1](float(rank == 0))[0], expected, rtol=1e-12)
    assert len(runs) == 3


def a_call(communicate):
    CALLS[communicate.__name__] = communicate
    return communicate


def into(shape, call):
    call(result := np.zeros(shape))
    return result


@a_call
def sendrecv_by_keywords(x):
    return into(6, lambda y: comm.Sendrecv(x, dest=right, recvbuf=[y, MPI.DOUBLE], source=left))


@a_call
def a_short_message(x):
    return into(50, lambda y: comm.Sendrecv(x, right, 3, y, left))


@a_call
def replacing(x):
    comm.Sendrecv_replace(y := x * x, right, source=left)
    return y


@a_call
def an_open_chain_with_integers(x):
    before, after = (n if 0 <= n < size else MPI.PROC_NULL for n in (rank - 1, rank + 1))
    numbers, y = np.zeros(2, int), np.ones(6)
    requests = [comm.Irecv(numbers, before, 1), comm.Irecv(y, before, 2)]
    comm.Send(np.arange(2), after, 1)
    comm.Send(x, after, 2)
    for request in reversed(requests):
        request.Wait()
    return y * (1 + numbers[1])


@a_call
def pickled_requests(x):
    requests = [comm.isend(("text", x[0], x[1:]), right), comm.irecv(source=left)]
    _, (_, first, others) = MPI.Request.waitall(requests)
    sending = comm.isend(x[2], left)
    number = comm.irecv(source=right).wait()
    sending.wait()
    return first * others + number


@a_call
def persistent_requests(x):
    sent, y = x.copy(), np.zeros(6)
    requests = [comm.Send_init(sent, right), comm.Recv_init(y, left)]
    MPI.Prequest.Startall(requests)
    MPI.Request.Waitall(requests)
    sent *= y
    for request in requests:
        request.Start()
    MPI.Request.Waitall(requests)
    for request in requests:
        request.Free()
    return y


@a_call
def reductions(x):
    comm.Allreduce(MPI.IN_PLACE, y := x * x)
    top = into(6, lambda top: comm.Iallreduce(x, top, MPI.MAX).Wait())
    total = np.zeros(6) if rank == 1 else None
    comm.Reduce(x * y, total, root=1)
    return y * top + into(6, lambda z: comm.Scan(x, z)) + (total if rank == 1 else 0)


@a_call
def long_complex_blocks(x):
    blocks, y = np.outer(np.arange(3000) + 1j, x), np.zeros((3000, 6), complex)
    comm.Alltoall(blocks, y)
    comm.Allreduce(y, blocks)
    return 1e-4 * (blocks.real + y.imag)


@a_call
def moves(x):
    whole = np.zeros((size, 6))
    whole[rank] = x
    comm.Allgather(MPI.IN_PLACE, whole)
    comm.Bcast(y := x * x, root=2)
    counts = [1, 2, 3]
    joined = into(6, lambda z: comm.Allgatherv(x[: rank + 1], [z, counts]))
    return whole * y * joined * into(2, lambda z: comm.Scatter(x if rank == 1 else None, z, 1))[0]


@a_call
def pickled_collectives(x):
    total = comm.allreduce(x * x) * comm.allreduce(x.max(), MPI.MAX)
    assert comm.allreduce(1) == size
    shared = comm.bcast({"first": x[0], "all": x}, root=1)
    gathered = comm.gather(x[1] * shared["first"], root=2) or [1.0]
    ends = comm.allgather((x[-1], x[:2]))
    mine = comm.scatter([x * n for n in range(1, size + 1)]) + comm.alltoall(list(x[:size]))[left]
    return total * shared["all"] + gathered[-1] + ends[left][0] * ends[right][1][1] + mine


def squares(communicate):
    return lambda x: comm.allreduce(np.sum(communicate(x) ** 2) * (1 + rank))


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_call_is_read_from_the_run(name):
    assert sends_of_calls(squares(CALLS[name]), 6) == [0, 0, 0]


def test_a_method_that_was_bound_before_the_run_is_missed():
    exchange = comm.sendrecv
    fn = squares(lambda x: comm.sendrecv(x * exchange(x, right, source=left), left, source=right))
    assert sends_of_calls(fn, 6) == [0, 3, 3]


def test_only_the_collectives_are_repeated_if_one_has_its_blocks_out_of_order():
    def backwards(x):
        y = comm.sendrecv(x, right, source=left)
        return into(6, lambda z: comm.Allgatherv(y[:2], [z, [2] * 3, [4, 2, 0], MPI.DOUBLE]))

    assert sends_of_calls(squares(backwards), 6) == [0, 2, 2]


def test_messages_are_sent_again_if_the_sweep_rounds_differently():
    def cubes(u):
        return shifting(u, lambda u, halo: 0.25 * u**3 + halo)

    assert sends_of_calls(cubes, 20_000) == [9, 9, 9]


def test_a_sweep_that_rounds_differently_only_in_a_later_call():
    def cubes(u):
        return shifting(u, lambda u, halo: 0.25 * u**3 + halo)

    noisy, runs = logged(cubes)
    gradient = mpiad.grad(noisy)
    assert forward_sends(gradient, np.zeros(20_000)) == 0
    u, found = random(20_000), []
    assert forward_sends(lambda: found.append(gradient(u))) == 9
    np.testing.assert_allclose(found[0], mpiad.grad(cubes)(u), rtol=1e-12)
    assert len(runs) == 2


def test_the_terms_of_a_sum_may_round_differently_and_those_of_a_maximum_may_not():
    def reduced(op):
        def cubes(x):
            comm.Allreduce(MPI.IN_PLACE, y := comm.sendrecv(x, right, source=left) ** 3, op)
            return y

        return squares(cubes)

    assert sends_of_calls(reduced(MPI.SUM), 500) == [0, 0, 0]
    # Once that is known, only the collectives are repeated.
    assert sends_of_calls(reduced(MPI.MAX), 500) == [3, 2, 2]


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_an_objective_that_sums_feed_back_into_is_not_taken_for_chaotic(dtype):
    def normalised(x):
        for _ in range(30):
            x = (x + 1) / np.sqrt(comm.allreduce(np.sum(x * x)))
        return comm.allreduce(np.sum(x))

    assert forward_sends(mpiad.grad(normalised), random(6).astype(dtype)) == 0


def test_a_program_that_amplifies_the_rounding_of_its_sums_is_refused():
    diagonal = np.geomspace(1, 1e6, 20 * size)[rank::size]

    def unconverged(k):
        x, r, p, squares = np.zeros(20), np.ones(20), np.ones(20), 20.0 * size
        for _ in range(60):
            q = diagonal * k * p
            step = squares / comm.allreduce(np.sum(p * q))
            x, r = x + step * p, r - step * q
            squares, earlier = comm.allreduce(r @ r), squares
            p = r + squares / earlier * p
        return comm.allreduce(np.sum(x * x))

    with pytest.raises(mpiad.Error, match="chaotic"):
        mpiad.grad(unconverged)(1.0)


def test_a_function_with_a_guard_on_one_rank_runs_after_its_replay():
    def branching(x):
        return shifting(x * x if rank == 1 and x[0] > x[1] else x)

    noisy, runs = logged(branching)
    gradient, counts = mpiad.grad(noisy), []
    for calls, first in enumerate((1.0, 1.1, 0.1), start=1):
        x, found = np.array([first, 0.5, 0.7]), []
        counts.append(forward_sends(lambda x=x, found=found: found.append(gradient(x))))
        np.testing.assert_allclose(found[0], mpiad.grad(branching)(x), rtol=1e-12)
        assert len(runs) == calls
    assert counts == [0, 9, 9]  # The last replay has strayed, and the call was recorded.


def test_a_replay_leaves_out_the_messages_of_a_diagnostic():
    def reporting(u):
        u = u * u if u[0] > 0 else u  # With a guard, the replay sends its own messages.
        print(comm.allreduce(np.linalg.norm(u), MPI.MAX), comm.gather(u[0]))
        return shifting(u)

    assert sends_of_calls(reporting, 50) == [0, 9, 9]


def test_a_kink_that_is_first_met_after_the_function_has_run():
    runs = []

    def kinked(x):
        runs.append(0)
        y = comm.sendrecv(x, right, source=left)
        return comm.allreduce(np.sum(np.maximum(y, 0) - np.maximum(-y, 0)))

    gradient = mpiad.grad(kinked)
    for x in (random(4), np.zeros(4)):
        np.testing.assert_allclose(gradient(x), np.ones(4))
    assert len(runs) == 2


def test_an_exception_of_a_function_that_runs_first_reaches_the_caller():
    methods = dict(vars(MPI.Comm)), dict(vars(MPI.Request))

    def solved(x):
        print(end="")
        total = comm.allreduce(shifting(x) * 0 + x[0])
        return np.linalg.solve(total * np.eye(2), np.ones(2)).sum()

    gradient = mpiad.grad(solved)
    gradient(np.ones(2))
    with pytest.raises(np.linalg.LinAlgError):
        gradient(np.zeros(2))
    assert methods == (vars(MPI.Comm), vars(MPI.Request))
    np.testing.assert_allclose(gradient(np.ones(2)), [-2 / size**2, 0], atol=1e-15)


def test_messages_that_would_take_much_of_the_budget_are_sent_again():
    gradient = mpiad.grad(lambda u: print(end="") or shifting(u), memory=4e6)
    assert [forward_sends(gradient, random(20_000, seed=n)) for n in range(2)] == [9, 9]


def test_bulky_collectives_are_sent_again_within_a_node(monkeypatch):
    monkeypatch.setattr("mpiad.capture.mpi.itinerary._MOST_ON_ONE_NODE", 1000)
    fn = squares(lambda x: comm.allreduce(x * comm.sendrecv(x[0], right, source=left)))
    assert sends_of_calls(fn, 500) == [0, 2, 2]


def test_the_passive_parts_of_messages_are_not_kept():
    table = np.ones(50_000)

    def fn(x):
        for _ in range(40):
            x = 0.5 * (x + comm.sendrecv((x, table), right, source=left)[0])
        print(end="")
        return score(x)

    gradient = mpiad.grad(fn)
    gradient(random(3))
    tracemalloc.start()
    try:
        assert forward_sends(gradient, random(3, seed=1)) == 0
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert mpiad.stats(gradient).replayed_and_run == 1
    assert peak < 20 * table.nbytes


def send_on(work):
    request = comm.Irecv(received := np.empty_like(work), left)
    comm.Send(work, right)
    request.Wait()
    return received


@pytest.mark.parametrize("communicate", [send_on, comm.allreduce, lambda x: comm.bcast(x, root=1)])
def test_an_unseen_write_that_only_a_message_carries_is_noticed(communicate):
    work = np.zeros(500)
    source = f"lambda: ctypes.memset({work[333:].ctypes.data}, 0, 8)"
    scribble = eval(source, {"ctypes": ctypes, "__name__": "library"})
    mpiad.register(scribble, reads_only=True)

    def fn(x):
        work[:] = x * x
        scribble()
        return score(communicate(work))

    with pytest.raises(mpiad.Error, match="behind the recorder's back"):
        mpiad.grad(fn)(random(500))
