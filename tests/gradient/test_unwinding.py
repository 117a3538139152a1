"""Recordings whose own run serves as the forward sweep."""

import ctypes
import gc
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from mpi4py import MPI
from support import comm, left, random, rank, right, score, weighted

import mpiad
from mpiad.capture.dispatch import registry
from mpiad.capture.instrument import heap
from mpiad.execute import chain, unwound
from mpiad.gradient.replay.cache import Traces
from mpiad.runtime import native
from mpiad.trace.tape import Tape

pytestmark = [pytest.mark.tiers, pytest.mark.ranks(3)]


@pytest.fixture
def at_once(monkeypatch):
    """Has every call but the first be unwound, however short and regular its program."""
    monkeypatch.setattr(Traces, "is_worth_keeping", lambda traces: False)
    monkeypatch.setattr(chain.Chain, "is_varied", True)


def assert_slope(fn, x, gradient, rtol=1e-5):
    direction, h = random(*x.shape, seed=99) - 0.9, 1e-7
    difference = (fn(x + h * direction) - fn(x - h * direction)) / (2 * h)
    assert comm.allreduce(np.sum(gradient * direction)) == pytest.approx(difference, rel=rtol)


def assert_unwound(fn, *shape, calls=4):
    """Check each of several calls. What is saved changes over the first few."""
    gradient = mpiad.grad(fn)
    for seed in range(calls):
        x = random(*shape, seed=seed)
        assert_slope(fn, x, gradient(x))
    assert mpiad.stats(gradient).unwound == calls - 1


def migrating(v, log=None):
    x = rank + np.linspace(0.001, 0.999, len(v))
    field = np.cos(np.arange(10) * np.pi / 4) * comm.allreduce(v[0]) / comm.size
    for _ in range(90):
        s = 8 * (x - rank)
        cell = s.astype(int)
        v = v + 0.01 * ((cell + 1 - s) * field[cell] + (s - cell) * field[cell + 1]) ** 2
        x = x + 0.02 * v
        leaving = x >= rank + 1
        arriving = comm.sendrecv((x[leaving] - rank - 1, v[leaving]), right, source=left)
        x = np.concatenate([x[~leaving], arriving[0] + rank])
        v = np.append(v[~leaving], arriving[1])
        if log is not None:
            log.append(len(v))
    return comm.allreduce(np.sum(v**2))


def test_particles_are_unwound_from_the_second_call_and_send_nothing_twice():
    log = []
    gradient = mpiad.grad(migrating)
    for seed in range(3):
        v, before = random(3000, seed=seed), native.call("forward_sends")
        found = gradient(v, log)
        assert not seed or native.call("forward_sends") == before
        assert_slope(migrating, v, found)
    assert len(log) == 3 * 90
    statistics = mpiad.stats(gradient)
    assert (statistics.recorded, statistics.unwound) == (3, 2)
    assert "2 with the run as the forward sweep" in str(statistics)


def test_particles_that_go_by_a_collective_are_unwound_from_the_second_call():
    def fn(v):
        x = np.linspace(0.001, 0.999, len(v)) * comm.size
        for _ in range(20):
            x = (x + 0.3 * v) % comm.size
            owners = x.astype(int)
            leaving = np.bincount(owners, minlength=comm.size)
            arriving = np.array(comm.alltoall(leaving.tolist()))
            moved = np.empty((arriving.sum(), 2))
            rows = np.c_[x, v][np.argsort(owners)]
            comm.Alltoallv([rows, 2 * leaving], [moved, 2 * arriving])
            x, v = moved[:, 0], moved[:, 1] + 0.01 * np.sin(2 * np.pi * moved[:, 0])
        return comm.allreduce(np.sum(v**2))

    assert_unwound(fn, 1500, calls=2)


def halos(u):
    u = u.copy()
    for step in range(6):
        requests = [comm.Irecv(u[0], left, MPI.ANY_TAG), comm.Isend(u[-2].copy(), right, step)]
        MPI.Request.Waitall(requests)
        u[1:-1] += 0.1 * np.sin(u[:-2]) * u[1:-1] / comm.allreduce(u[1:-1].max(), MPI.MAX)
        u *= np.cos(0.3 * u)
    return score(u)


def crossed(u):
    """The ranks wait in different orders, and one message is passive."""
    a, b, c = np.empty_like(u), np.empty_like(u), np.empty_like(u)
    receives = [comm.Irecv(x, left, 1) for x in (a, b, c)]
    sends = [comm.Isend(x, right, 1) for x in (u * u, np.full(u.shape, 0.5 + rank), np.exp(u))]
    for request in [*receives, *sends][:: 1 if rank % 2 else -1]:
        request.Wait()
    return score(np.sin(a * b) * c)


def collectives(u):
    every, summed = np.empty((comm.size, *u.shape)), np.empty_like(u)
    comm.Allgather(u * u, every)
    comm.Allreduce(np.tanh(every[rank - 1] * u), summed)
    shared = comm.bcast(summed * u if rank == 1 else None, 1)
    return np.log(comm.allreduce(np.sum(shared * u))) * comm.allreduce(weighted(every))


def rearranged(u):
    flat, indices = u.ravel(), np.array([0, -1, 3, 3, -4])
    counts = np.bincount(np.abs(indices), flat[indices] ** 3)
    twice = np.concatenate([u, u, np.ones_like(u)]) * np.vstack([u[::-1], u + u, u])
    chosen = np.where(u > 1, u * u, -u)[:, 1:].T @ np.concatenate([u, u], axis=1)
    np.add.at(counts, [1, 1], flat[:2] * counts[3])
    return score(counts**2, twice, np.sin(chosen), flat[flat > 1] * flat[flat > 1][::-1])


def with_numbers(u):
    total = 1.0
    for row in u:
        total = total * row[0] / (1 + np.dot(row, row)) + row[1] ** 2
        u = u * (0.9 + 0.01 * total)
    return score(u * total, abs(np.fft.fft(u) * (1 + 2j)))


def joined(u):
    a, b = u[0], np.sin(u[1:])
    rows = [np.vstack([b, u]), np.append(u, b, axis=0), np.r_[b, u], np.hstack([a, a * a])]
    others = [np.vstack([a, b]), np.hstack([u, u * u]), np.c_[a, a * a, u.T], np.append(a, u[1, 1])]
    return score(*map(np.sin, [*rows, *others, np.r_[a[0], a, 1], np.append(u, b)]))


def with_rare_functions(u):
    """The interpreter has no rule for these, and one has two results."""
    for count in (4, 5):
        u = np.convolve(u.ravel()[:count], u.ravel()[-2:] / 2)
        u = u * scipy.special.erf(comm.sendrecv(u, right, source=left))
    sign, size = np.linalg.slogdet(np.outer(u, u) + np.eye(6))
    return score(u * size * sign)


def by_elements(u):
    history, v = [], u.ravel() * 0.5
    for _ in range(3):
        for n in range(1, len(v)):
            v[n] += 0.1 * v[n - 1] * v[n]
        v = np.sin(v) + comm.sendrecv(v, right, source=left) / 4
        history += [v[n] * v[-1] for n in range(len(v))]
    return score(sum(history) * v)


def by_rows(u):
    order, chosen = np.array([4, -1, 0, 0, 2]), np.arange(6) % 3 > 0
    rows = comm.sendrecv([u[order], u.T[np.array([[1, 0], [3, 1]])]], right, source=left)
    parts = [u[chosen] ** 2, u[chosen, 1] * u[1:5, 0], u[order, ::-2], u[::-1][chosen, None]]
    forces = np.zeros_like(u)
    np.add.at(forces, order, rows[0] * u[order.astype(np.int32), :])
    return score(*map(np.sin, [*rows, *parts, forces, u[:, 2][order], u[np.zeros(6, bool)]]))


def never_waited(u):
    sent = u * u
    comm.Isend(sent, right).Free()
    got, total = np.empty_like(u), np.empty_like(u)
    comm.Recv(got, left)
    request = comm.Iallreduce(got, total, MPI.MAX)
    u = u * np.sin(got)
    request.Wait()
    return score(u * total)


@pytest.mark.parametrize(
    "fn",
    [
        *(halos, crossed, collectives, rearranged, with_numbers),
        *(joined, with_rare_functions, by_elements, by_rows, never_waited),
    ],
)
def test_the_gradient_equals_central_differences(fn, at_once):
    assert_unwound(fn, 6, 4)


def test_single_precision(at_once):
    gradient = mpiad.grad(halos)
    u = random(6, 4).astype(np.float32)
    first, second = gradient(u), gradient(u)
    assert second.dtype == np.float32
    np.testing.assert_allclose(second, first, rtol=1e-4, atol=1e-6)
    assert mpiad.stats(gradient).unwound == 1


@pytest.mark.parametrize("length", [7, 128, 129, 32769])
def test_a_long_table_lookup(length, at_once):
    indices = np.sort(np.random.default_rng(rank).integers(-length, length, 5000))
    indices[[0, -1]] = -length, length - 1
    assert_unwound(lambda table: score(np.sin(table[indices])), length, calls=3)


def test_nothing_is_computed_again_once_it_is_known_what_to_save(at_once, monkeypatch):
    gradient, computed = mpiad.grad(migrating), []
    gradient(random(300))
    compute = unwound.Fragment.compute
    monkeypatch.setattr(unwound.Fragment, "compute", lambda *x: computed.append(compute(*x)))
    gradient(random(300, seed=1))
    assert mpiad.stats(gradient).unwound == 1
    assert len(computed) < 5


def test_a_pullback_outlives_the_arrays_of_the_run(at_once):
    def fn(u):
        return np.sin(u * comm.sendrecv(u, right, source=left))

    u, bar = random(5), random(5, seed=1)
    expected = mpiad.vjp(fn, u)[1](bar)
    output, pullback = mpiad.vjp(fn, u)
    output[:] = u[:] = np.nan
    for _ in range(2):
        np.testing.assert_allclose(pullback(bar), expected, rtol=1e-12)
    assert mpiad.stats(fn).unwound == 1


def test_kinks_are_settled_by_blocks(at_once):
    gradient = mpiad.grad(lambda u: comm.allreduce(np.sum(np.maximum(u, 0) + np.minimum(u, 0))))
    gradient(random(4))
    np.testing.assert_allclose(gradient(random(4) * (rank != 1)), 1)
    np.testing.assert_allclose(gradient(random(4)), 1)
    assert mpiad.stats(gradient).unwound == 1


def test_a_kink_in_a_compiled_function_is_settled_too(at_once):
    gradient = mpiad.grad(lambda u: comm.allreduce(np.sum(np.nanmax(u, 0) + np.nanmin(u, 0))))
    for u in (random(2, 3), random(2, 3), np.ones((2, 3))):
        np.testing.assert_allclose(gradient(u), 1)
    assert mpiad.stats(gradient).unwound == 1


def test_blocks_take_over_selections_and_harmless_losses(at_once):
    def fn(u):
        v = u[np.array([-1, 0, -2, 1])][np.array([True, False, True, True])]
        ones = np.sin(np.where(1 + scipy.special.struve(0, u[:3] + 1), 1.0, 0.0))
        return comm.allreduce(np.sum((np.maximum(v, 0) + np.minimum(v, 0)) * ones))

    gradient = mpiad.grad(fn)
    for u in (random(4), random(4), random(4), np.zeros(4)):
        np.testing.assert_allclose(gradient(u), np.sin(1) * np.array([0, 1, 1, 1]), atol=1e-9)


@pytest.mark.parametrize("is_collective", [False, True])
def test_a_write_to_an_open_send_is_audited(is_collective, at_once):
    def fn(u, factor):
        sent, got = u * u, np.empty_like(u)
        if is_collective:
            requests = [comm.Iallreduce(sent, got)]
        else:
            requests = [comm.Irecv(got, left), comm.Isend(sent, right)]
        sent[-1] *= factor
        MPI.Request.Waitall(requests)
        return score(got[:-1] * sent[1:])

    gradient, u = mpiad.grad(fn), random(5)
    for factor in (1.0, 1.0, 2.0 if rank == 1 else 1.0):
        assert_slope(lambda u: fn(u, factor), u, gradient(u, factor))  # noqa: B023
    assert mpiad.stats(gradient).unwound == 1


def test_binning_at_new_shapes_compiles_nothing(compilations):
    def fn(x):
        edges, total = np.linspace(0.6, 1.4, 5), 0
        for _ in range(3):
            x = np.r_[x[np.argsort(x)], np.sin(x[0]) + 0.37 * x[1]]
            counts, _ = np.histogram(x, 4, (0.6, 1.4))
            sums, moved = np.histogram(x, 4, (0.5 * x[0], x[-2] + 0.1), weights=x**2)
            masses, _ = np.histogram(x, edges, weights=np.cos(x))
            cells = np.searchsorted(edges, x) + np.digitize(x, edges[::-1], right=True)
            total += weighted(counts * sums * masses * moved[1:]) + np.trapezoid(cells * x, x**2)
        return comm.allreduce(total + np.trapezoid(np.c_[x, x**2], dx=0.1, axis=0)[1])

    gradient = mpiad.grad(fn)
    for x in (random(9), random(9) + 1e-6, random(9, seed=1)):
        assert_slope(fn, x, gradient(x))
    assert mpiad.stats(gradient).recorded == 2
    assert not compilations


def test_a_particle_pusher_asks_jax_nothing_for_a_new_length(compilations, monkeypatch):
    def fn(v):
        x, grid = v[:, 0] * v[:, 1], np.linspace(0.5, 1.5, 6) * (1 + 0.01 * v[0, 0])
        for _ in range(2):
            charge = np.bincount(np.digitize(x, grid), np.einsum("ij,ij->i", v, v), 7)
            field = np.interp(x, grid, np.sin(charge[1:]), right=v[1, 1])
            v = v + np.cross(v, np.c_[field, x, x * field]) + np.cross([0, 0, 1], v)
            x = x + 0.01 * v[:, 0] * np.interp(x[0], grid, grid**2, 0.5)
        return score(v, x)

    gradient = mpiad.grad(fn)
    for length in (9, 12):
        v = random(length, 3)
        assert_slope(fn, v, gradient(v))
        monkeypatch.setattr("jax.eval_shape", None)
    assert not compilations


@pytest.mark.parametrize("period", [None, 8.0], ids=["interpreted", "compiled"])
def test_knots_whose_kinks_cancel(period):
    def ramp(x):
        return np.interp(2 + x, [1.0, 2, 3], [0.0, 0, 1], period=period)

    gradient = mpiad.grad(lambda x: comm.allreduce(np.sum(ramp(x) - ramp(-x))))
    np.testing.assert_allclose(gradient(np.array([0, 0.3])), 1)


def test_a_lost_derivative_is_still_an_error(at_once):
    def fn(u, weight):
        return score(u * u + weight * scipy.special.struve(0, u))

    gradient = mpiad.grad(fn)
    gradient(random(4), 0.0)
    with pytest.raises(mpiad.LostDerivative, match="struve"):
        gradient(random(4), 1.0)


def test_results_that_are_not_shared_are_still_an_error(at_once):
    def fn(u, own):
        return comm.allreduce(u @ u) + (u.sum() if own else np.sum(0.0))

    gradient = mpiad.grad(lambda u, own: fn(u, own))
    with pytest.raises(mpiad.Error, match="a number of its own"):
        gradient(random(4), True)
    gradient(random(4), False)
    with pytest.raises(mpiad.Error, match="a number of its own"):
        gradient(random(4), True)


LIBRARY = """
import contextlib, threading

def zap(is_on):
    work[: int(is_on)] = 0

class Thing:
    __getitem__ = __add__ = lambda self, is_on: zap(is_on)

def steps():
    while True:
        zap((yield))

@contextlib.contextmanager
def afterwards(is_on):
    yield
    zap(is_on)

def on_a_thread(is_on):
    start, end = threading.Event(), threading.Event()
    threading.Thread(target=lambda: (start.wait(), zap(is_on), end.set())).start()
    return start, end
"""


def in_a_context(library, is_on):
    with library.afterwards(is_on):
        pass


def by_a_thread(library, is_on):
    start, end = library.on_a_thread(is_on)
    start.set()
    end.wait()


@pytest.mark.parametrize(
    "write",
    [
        lambda library, is_on: library.zap(is_on),
        lambda library, is_on: ctypes.memset(library.address, 0, 8 * is_on),
        lambda library, is_on: library.thing[is_on],
        lambda library, is_on: library.generator.send(is_on),
        lambda library, is_on: library.thing + is_on,
        in_a_context,
        by_a_thread,
    ],
)
def test_a_write_by_foreign_code_in_a_later_call_is_noticed(write, at_once, monkeypatch):
    library, work = types.ModuleType("library"), np.zeros(5)
    library.__file__ = str(Path(np.__file__).parents[1] / "library.py")
    monkeypatch.setitem(sys.modules, "library", library)
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
    library.work, library.thing, library.generator = work, library.Thing(), library.steps()
    library.address = work.ctypes.data
    next(library.generator)
    monkeypatch.setattr(registry, "RULES", {})
    mpiad.register(ctypes.memset, reads_only=True)

    def fn(x, is_on):
        work[:] = x * x
        write(library, is_on)
        return score(work)

    gradient = mpiad.grad(fn)
    for x in (random(5), random(5, seed=1)):
        assert_slope(lambda x: fn(x, False), x, gradient(x, False))
    with pytest.raises(mpiad.Error, match="behind the recorder's back"):
        gradient(random(5), rank == 1)


def test_an_array_of_ctypes_that_has_no_module():
    numbers = (ctypes.c_double * 3)(1, 2, 3)
    array = np.ctypeslib.as_array(ctypes.cast(numbers, ctypes.POINTER(ctypes.c_double)), (3,))
    numbers = np.ctypeslib.as_ctypes(array)
    gradient = mpiad.grad(lambda x: comm.allreduce(np.sum(x * numbers[1])))
    np.testing.assert_allclose(gradient(random(3)), 2)


def test_the_tape_of_a_function_that_prints_needs_no_collector(at_once, tmp_path):
    def fn(u):
        print(f"{u.sum():.3f}", file=log)
        return score(np.sin(u))

    gradient = mpiad.grad(fn)
    with open(tmp_path / f"log{rank}", "w") as log:
        gradient(random(4))
        gc.collect()
        before = heap.instances(Tape)[0]
        gradient(random(4))
        assert heap.instances(Tape)[0] == before


def test_a_new_line_is_audited(at_once):
    work = np.zeros(5)
    source = f"lambda: ctypes.memset({work.ctypes.data}, 0, 8)"
    scribble = eval(source, {"ctypes": ctypes, "__name__": "library"})
    mpiad.register(scribble, reads_only=True)

    def fn(x, scribbles):
        work[:] = x * x
        if scribbles:
            scribble()
        return score(work)

    gradient = mpiad.grad(fn)
    gradient(random(5), False)
    gradient(random(5), False)
    assert mpiad.stats(gradient).unwound == 1
    with pytest.raises(mpiad.Error, match="behind the recorder's back"):
        gradient(random(5), rank == 1)


def test_the_budget_holds(at_once):
    def fn(u):
        for _ in range(200):
            u = np.sin(u)
        return score(u)

    u, budget = random(5000), 2_000_000
    gradient = mpiad.grad(fn, memory=budget)
    gradient(u)
    tracemalloc.start()
    found = gradient(u)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * budget < 200 * u.nbytes
    assert_slope(fn, u, found)
    assert not mpiad.stats(gradient).unwound
