"""What recording costs, in counts that need no clock."""

import gc
import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from mpi4py import MPI
from support import assert_gradient, comm, random

import mpiad
from mpiad.capture import Recorder
from mpiad.capture.dispatch import registry, signatures
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.front_ends import capture
from mpiad.gradient.special.probing import Probing
from mpiad.runtime.garbage import rare_full_collections
from mpiad.runtime.group import Group


def record(fn, x, *rest):
    return capture(Group.of(None), Invocation.of(fn, (x, *rest), {}, [0]), "grad")


def python_calls(fn, *args):
    events = Counter()

    def count(frame, event, argument):
        events[event] += 1

    sys.setprofile(count)
    try:
        fn(*args)
    finally:
        sys.setprofile(None)
    return events["call"]


def exchange(u):
    receives = [comm.Irecv(u[0], 0, 0), comm.Irecv(u[-1], 0, 1)]
    MPI.Request.Waitall([*receives, comm.Isend(u[-2], 0, 0), comm.Isend(u[1], 0, 1)])


def halos(u, steps):
    for _ in range(steps):
        exchange(u)
    return u.sum()


def stencil(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
    return u.sum()


def functions(u, steps):
    for _ in range(steps):
        u = np.tanh(u) / (1 + comm.allreduce(np.vdot(u, u)))
    return u.sum()


def elements(u, steps):
    for _ in range(steps):
        for i in range(1, 5):
            u[i, 2] = u[i, 2] + 0.1 * (u[i + 1, 2] + u[i - 1, 2] - 2 * u[i, 2])
    return u.sum()


@pytest.mark.parametrize(
    ("fn", "most"), [(halos, 300), (stencil, 120), (functions, 160), (elements, 200)]
)
def test_python_calls_a_step(fn, most, monkeypatch):
    """From the first hook to the chain of blocks."""
    monkeypatch.setattr(registry, "RULES", {})  # Once a test has registered one, calls cost more.
    record(fn, u := random(6, 6), 20)
    short, long = (python_calls(record, fn, u, steps) for steps in (20, 220))
    assert (long - short) / 200 <= most


@contextmanager
def full_collections():
    started = []

    def note(phase, collection):
        if phase == "start" and collection["generation"] == 2:
            started.append(collection)

    gc.callbacks.append(note)
    try:
        yield started
    finally:
        gc.callbacks.remove(note)


def test_later_recordings_neither_collect_nor_walk_the_whole_heap(monkeypatch):
    u, generations, get_objects = random(6, 6), [], gc.get_objects
    gc.collect()
    with rare_full_collections(), full_collections() as started:
        record(stencil, u, 20)
        monkeypatch.setattr(
            gc, "get_objects", lambda *asked: generations.append(asked) or get_objects(*asked)
        )
        for _ in range(2):
            record(stencil, u, 1000)
    assert not started
    assert (None,) not in generations


def test_a_compilation_by_numba_brings_on_no_walk_of_the_heap(monkeypatch):
    """numba must still get the plain code of an old function, and of one that the run makes."""
    import numba

    old = numba.njit(lambda n: n + 1)

    def fn(x):
        return x * numba.njit(lambda n: 2 * old(n))(3)

    generations, get_objects = [], gc.get_objects
    record(stencil, random(6, 6), 1)
    monkeypatch.setattr(
        gc, "get_objects", lambda *asked: generations.append(asked) or get_objects(*asked)
    )
    assert mpiad.grad(fn)(1.0) == 8
    assert (None,) not in generations


@pytest.mark.parametrize("generation", [0, 1, 2])
def test_an_operator_that_is_defined_between_two_calls_is_recorded(generation):
    """No call of it is seen, so it has to be found among the objects, however old it has grown."""
    record(stencil, random(6, 6), 1)

    class Squaring:
        def __rmul__(self, x):
            return x * x

    gc.collect(generation)
    np.testing.assert_allclose(mpiad.grad(lambda x: x * Squaring())(3.0), 6.0)


def test_a_large_matrix_and_its_transpose_are_captured_once():
    matrix = random(70, 90)

    def fn(x):
        for _ in range(5):
            x = np.sin(matrix.T @ (matrix @ x) / 1e4)
        return (x @ matrix.T).sum()

    assert [x.shape for x in record(fn, random(90)).inputs if x.size >= matrix.size] == [
        matrix.shape
    ]
    assert_gradient(fn, random(90))


@pytest.mark.parametrize("part", [np.s_[:], np.s_[:, ::2]], ids=["whole", "strided"])
def test_a_change_to_one_entry_of_a_large_matrix_is_seen(part):
    def fn(x):
        whole = random(70, 90)
        first = whole[part] @ x
        memoryview(whole)[33, 44] = 50.0
        return first @ (whole[part] @ x)

    assert_gradient(fn, random(random(70, 90)[part].shape[1]))


def test_jax_is_not_asked_about_each_length_of_a_growing_array():
    def fn(x, steps):
        for _ in range(steps):
            x = np.append(x, x.sum())
        return x.sum()

    recorder, before = Recorder(in_blocks=True), signatures._shapes.cache_info().misses
    recorder.run(fn, [recorder.seed(random(2)), 50], {})
    assert signatures._shapes.cache_info().misses - before <= 2


def test_collections_between_recordings_bring_on_no_walk_of_the_heap(monkeypatch):
    u, generations, get_objects = random(6, 6), [], gc.get_objects
    record(stencil, u, 1)
    monkeypatch.setattr(
        gc, "get_objects", lambda *asked: generations.append(asked) or get_objects(*asked)
    )
    for generation in (1, 2, 1):
        gc.collect(generation)
        record(stencil, u, 1)
    assert (None,) not in generations


@pytest.mark.tiers
def test_a_replay_of_a_solver_is_probed_only_at_moved_arguments(monkeypatch):
    def fn(a):
        x = np.zeros(3)
        while np.linalg.norm(change := (a - x) / 2) > 1e-9:
            x += change
        return x.sum()

    def noting(self, probe, runner=Probing._runner):
        run = runner(self, probe)
        return lambda leaves, drift: runs.append(leaves[0]) or run(leaves, drift)

    gradient, runs = mpiad.grad(fn), []
    gradient(np.full(3, 1.0))
    monkeypatch.setattr(Probing, "_runner", noting)
    np.testing.assert_allclose(gradient(np.full(3, 1.01)), 1)
    assert mpiad.stats(gradient).recorded == 1
    assert runs and all((x != 1.01).any() for x in runs)


@pytest.mark.tiers
def test_a_loop_over_the_rows_of_a_large_array_is_never_compiled(compilations):
    """XLA would copy the array in each pass."""

    def fn(x):
        x = x.copy()
        for i in range(1, len(x)):
            x[i] += np.sin(x[i - 1])
        return x.sum()

    gradient = mpiad.grad(fn)
    for seed in range(30):
        gradient(random(300, 400, seed=seed))
    assert not compilations
