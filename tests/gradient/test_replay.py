"""`jit=True`: a replay gives what a new recording would, or there is a new recording."""

import ctypes
import gc
import os
import re
import types
import weakref
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI
from support import comm, left, line_of, random, rank, right, score

import mpiad
from mpiad.execute import running
from mpiad.runtime import native
from mpiad.runtime.compiling import compile_ahead

pytestmark = pytest.mark.ranks(3)
only_replays = pytest.mark.filterwarnings("ignore")  # If they are errors, the function is run too.
cbrt = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("cbrt", ctypes.CDLL(None)))


def recordings(fn, *calls, **options):
    """Make the calls with and without replays, compare them, and return which ones were recorded
    all the same.
    """
    replayed, ran = mpiad.value_and_grad(fn, jit=True, **options), []
    for args in calls:
        args, before = args() if callable(args) else args, mpiad.stats(replayed).recorded
        got = replayed(*args)
        ran.append(mpiad.stats(replayed).recorded - before)
        with mock.patch.dict(os.environ, MPIAD_REPLAY="0"):
            expected = mpiad.value_and_grad(fn, **options)(*args)
        for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
            assert type(a) is type(b)
            np.testing.assert_allclose(a, b, rtol=1e-5 if args[0].dtype == np.float32 else 1e-12)
    return ran


def diffuse(u, k=0.3):
    for _ in range(12):
        u[0] = comm.sendrecv(u[-1], right, source=left)
        u[1:] += k * (u[:-1] - u[1:]) * u[1:]
    return score(u)


def test_later_calls_only_replay():
    assert recordings(diffuse, *[(random(4, seed=seed),) for seed in range(3)]) == [1, 0, 0]


@pytest.mark.parametrize(
    "decide",
    [
        lambda x: all(v > 1 for v in x),
        lambda x: int(x[0]),
        lambda x: max(x[0], 1.0) > x[1] * 0 + 1,
        lambda x: (x[:1] > 1).all(),
    ],
    ids=["comparison", "int", "max", "mask"],
)
def test_a_branch_that_changes_on_one_rank_is_recorded_again(decide):
    def fn(x):
        return score(comm.sendrecv(x * x if decide(x) else x, right, source=left))

    firsts = [1.5, 1.25, 0.5 if rank == 1 else 1.75, 0.25 if rank == 1 else 1.5]
    assert recordings(fn, *[(np.array([first, 2.0]),) for first in firsts]) == [1, 0, 1, 0]


def test_the_larger_of_two_numbers_is_guarded():
    assert recordings(
        lambda x: score(max(x[0], x[1])), *[(np.array([a, 2.0]),) for a in (1, 1.5, 3)]
    ) == [1, 0, 1]


@pytest.mark.parametrize("floor", [0, np.float32(0)], ids=["int", "float32"])
def test_a_maximum_that_a_narrower_type_has_won_is_not_replayed(floor):
    def fn(x):
        return score(x * comm.allreduce(x[0] if rank else floor, MPI.MAX))

    assert recordings(fn, *[(np.array([first - rank / 30]),) for first in (-1.0, 0.3, 0.4)]) == [
        1,
        1,
        0,
    ]


def test_a_batch_that_meets_another_ranks_active_data_keeps_its_derivative():
    def fn(x, w):
        return score(scipy.sparse.diags_array(comm.allreduce(w if rank else w * x)) @ x)

    assert recordings(fn, *[(random(3), random(3, seed=seed)) for seed in range(3)])[:2] == [1, 1]


def test_only_the_keys_of_a_sort_or_an_extreme_count():
    def fn(x):
        by_number = sorted(zip([2, 1], x), key=lambda particle: particle[0])
        return score(by_number[0][1], min(x, key=lambda v: (v - 2) ** 2))

    assert recordings(fn, *[(np.array([a, 2.5]),) for a in (1, 1.25, 2)]) == [1, 0, 1]


def test_other_arguments_count_by_their_content():
    model, x = types.SimpleNamespace(k=np.full(3, 0.3), comm=comm), random(4)

    def changed_in_place():
        model.k[1] += 0.1 * (rank == 2)
        return x, model

    calls = (
        (x, model),
        (x + 1e-3, model),
        changed_in_place,
        (x, model),
        (x.astype(np.float32), model),
    )
    assert recordings(lambda u, model: diffuse(u, model.k), *calls) == [1, 0, 1, 0, 1]


def test_auxiliary_data_and_constants_follow_the_arguments():
    def fn(x):
        scale = mpiad.constant(np.sum(x))
        return score(x / scale if scale < 100 else x), {
            "field": x * scale,
            "first": float(x[0]),
            "steps": 3,
        }

    assert recordings(fn, (random(2),), (random(2, seed=1),), (random(2) + 100,), has_aux=True) == [
        1,
        0,
        1,
    ]


def stopping_test_in_a_library(x):
    is_large = rank == 1 and cbrt(x[0]) > 1  # <-
    return score(x * x if is_large else x)


def sending_a_constant(x):
    return score(x * comm.allreduce(mpiad.constant(x[0])))  # <-


@pytest.mark.parametrize("fn", [stopping_test_in_a_library, sending_a_constant])
def test_what_cannot_be_guarded_is_recorded_every_time_and_said_once(fn, capsys):
    assert recordings(fn, *[(np.array([first]),) for first in (2.0, 0.5, 3.0)]) == [1, 1, 1]
    (_,) = re.findall(
        f"(?s){line_of(fn)}.*?recorded on every call",
        "".join(comm.allgather(capsys.readouterr().err)),
    )


def test_a_library_result_that_nothing_uses_does_not_stop_replays():
    assert recordings(lambda x: (cbrt(x[0]), score(x))[1], (random(1),), (random(1, seed=1),)) == [
        1,
        0,
    ]


def test_a_recording_that_failed_is_not_replayed():
    gradient = mpiad.grad(lambda x: score(x * cbrt(x[0])), jit=True)
    for _ in range(2):
        with pytest.raises(mpiad.LostDerivative):
            gradient(random(1))


def squared_if_large(x):
    return np.sum(comm.sendrecv(x * x if x[0] > 1 else x, right, source=left))


@pytest.mark.tiers
@pytest.mark.parametrize("rolling_ranks", [(), (0,)], ids=["blocks", "one rank has one executable"])
@only_replays
def test_a_path_that_has_changed_is_not_reversed(rolling_ranks, monkeypatch):
    sweeps, reverse = [], running.ReversibleRun.backward
    monkeypatch.setattr(
        running.ReversibleRun, "backward", lambda *args: sweeps.append(1) or reverse(*args)
    )
    monkeypatch.setattr("mpiad.execute.Chain.repays_as_one", lambda *_: rank in rolling_ranks)
    gradient = mpiad.grad(squared_if_large, objective="sum")
    for first in (1.5, 2.5):
        np.testing.assert_allclose(gradient(np.array([first, 3.0])), [2 * first, 6])
    sweeps.clear()
    gc.collect()
    before = native.usage()
    np.testing.assert_allclose(
        gradient(np.array([0.5 if rank == 1 else 2.0, 3.0])), [1, 1] if rank == 1 else [4, 6]
    )
    assert len(sweeps) == (2 if rolling_ranks and rank else 1)
    assert native.usage() == before
    assert (mpiad.stats(gradient).recorded, mpiad.stats(gradient).replayed) == (2, 1)


@only_replays
def test_a_pullback_outlives_the_recording_that_it_came_from():
    weights = np.array([1.0, 2.0])

    def fn(x):
        return {
            "y": weights * comm.sendrecv(x * x if x[0] > 1 else x, right, source=left),
            "count": 3,
        }

    calls = []
    for first, weight in [
        (1.5, 2),
        (2.5, 2),
        (3.5, 2),
        (0.5, 2),
        (0.25, 2),
        (0.25, 5),
        (0.75, 7),
        (0.5, 9),
    ]:
        x, weights[1] = np.array([first, 3.0]), weight
        output, pullback = mpiad.vjp(fn, x)
        assert type(output["count"]) is int
        np.testing.assert_allclose(output["y"], fn(x)["y"])
        calls.append((pullback, weights * (2 * x if first > 1 else 1)))
        x[:] = output["y"][:] = -1
    assert mpiad.stats(fn).replayed >= 4
    for pullback, expected in calls[::-1] + calls:
        np.testing.assert_allclose(
            pullback({"y": np.full(2, rank + 1.0), "count": 0})[0], (right + 1) * expected
        )


def test_vjp_has_the_functions_effects_before_it_returns(capsys):
    def fn(x):
        print("ran")
        return np.sin(x), [x[0], "text"]

    for x in (random(2), random(2, seed=1)):
        y, pullback, aux = mpiad.vjp(fn, x, has_aux=True)
        assert (capsys.readouterr().out, aux) == ("ran\n", [x[0], "text"])
        y[:] = 0
        np.testing.assert_allclose(pullback(np.ones(2))[0], np.cos(x))
        assert not capsys.readouterr().out
    assert mpiad.stats(fn).replayed_and_run == 1


def in_a_long_loop(x):
    total = 0.0
    for n in range(400):
        total += x[n % 2] if x[n % 2] > 0 else 0.0
    return total / 200 + np.minimum(x, 0).sum()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.sum(np.maximum(x, 0) + np.minimum(x, 0)),
        lambda x: np.sum(np.where(x > 0, x, 0) + np.minimum(x, 0)),
        in_a_long_loop,
    ],
    ids=["kinks", "a mask", "branches"],
)
@only_replays
def test_a_replay_in_vjp_that_meets_a_kink_for_the_first_time(fn):
    for x in (-1.0, -2.0, 0.0):
        np.testing.assert_allclose(mpiad.vjp(fn, np.full(2, x))[1](1.0)[0], [1, 1], rtol=1e-6)
    assert mpiad.stats(fn).replayed


@pytest.mark.ranks(1, 2)
def test_a_replay_in_vjp_whose_outputs_cancel():
    def fn(x):
        flux = np.minimum(x[0], 0) if x[0] <= 0 else x[0]
        inflow = comm.sendrecv(flux, right, source=left)
        return flux - inflow if comm.size > 1 else flux, -flux * (comm.size == 1)

    for point in (-1.0, 0.0):
        pullback = mpiad.vjp(fn, np.array([point]))[1]
        np.testing.assert_allclose(pullback((1.0 * (rank == 0), 0.0))[0], [1 - 2 * rank])


def test_vjp_keeps_no_recording_that_is_wrong_for_some_cotangent():
    def lost(x):
        return np.array([x[0], cbrt(x[0])])

    def overwritten(x):
        y = 2 * x
        ctypes.memset(y.__array_interface__["data"][0] + 8, 0, 8)
        return y

    for fn in (lost, overwritten):
        for seed in range(2):
            _, pullback = mpiad.vjp(fn, random(2, seed=seed))
            with pytest.raises(mpiad.Error):
                pullback(np.array([0.0, 1.0]))
        assert mpiad.stats(fn).recorded == 2


@only_replays
@pytest.mark.tiers
def test_a_rolled_recording_is_one_executable(monkeypatch):
    def fn(x):
        for _ in range(9):
            x = comm.sendrecv(weights * x, right, source=left)
        return x.sum()

    def counted(*args):
        executable = compile_ahead(*args)
        return lambda *given: calls.append(given) or executable(*given)

    calls, weights, gradient = [], np.linspace(1, 2, 7), mpiad.grad(fn, objective="sum")
    monkeypatch.setattr("mpiad.runtime.compiling.compile_ahead", counted)
    monkeypatch.setattr("mpiad.execute.Chain.repays_as_one", lambda *_: True)
    for seed in range(3):
        np.testing.assert_allclose(gradient(random(7, seed=seed)), weights**9)
    (_, (_, *constants), _), (_, (_, *again), _) = calls
    assert constants and all(isinstance(x, jax.Array) and x is y for x, y in zip(constants, again))


def test_a_dropped_gradient_needs_no_collector():
    gradient = mpiad.grad(lambda x: comm.allreduce(np.sum(np.sin(x))))
    gc.disable()
    try:
        alive = [weakref.ref(gradient(random(5, seed=seed)))() for seed in range(3)]
    finally:
        gc.enable()
    assert all(x is None for x in alive)
