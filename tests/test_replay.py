"""`jit=True`: a replay gives what a new recording would, or there is a new recording."""

import ctypes
import os
import re
import types
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.sparse
from mpi4py import MPI
from support import comm, left, line_of, random, rank, right, score

import mpiad

pytestmark = pytest.mark.ranks(3)
cbrt = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("cbrt", ctypes.CDLL(None)))


def recordings(fn, *calls, **options):
    """Make the calls with and without replays, compare them, and return which ones were recorded all the same."""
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
    assert recordings(lambda x: score(max(x[0], x[1])), *[(np.array([a, 2.0]),) for a in (1, 1.5, 3)]) == [1, 0, 1]


@pytest.mark.parametrize("floor", [0, np.float32(0)], ids=["int", "float32"])
def test_a_maximum_that_a_narrower_type_has_won_is_not_replayed(floor):
    def fn(x):
        return score(x * comm.allreduce(x[0] if rank else floor, MPI.MAX))

    assert recordings(fn, *[(np.array([first - rank / 30]),) for first in (-1.0, 0.3, 0.4)]) == [1, 1, 0]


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

    calls = (x, model), (x + 1e-3, model), changed_in_place, (x, model), (x.astype(np.float32), model)
    assert recordings(lambda u, model: diffuse(u, model.k), *calls) == [1, 0, 1, 0, 1]


def test_auxiliary_data_and_constants_follow_the_arguments():
    def fn(x):
        scale = mpiad.constant(np.sum(x))
        return score(x / scale if scale < 100 else x), {"field": x * scale, "first": float(x[0]), "steps": 3}

    assert recordings(fn, (random(2),), (random(2, seed=1),), (random(2) + 100,), has_aux=True) == [1, 0, 1]


def stopping_test_in_a_library(x):
    is_large = rank == 1 and cbrt(x[0]) > 1  # <-
    return score(x * x if is_large else x)


def sending_a_constant(x):
    return score(x * comm.allreduce(mpiad.constant(x[0])))  # <-


@pytest.mark.parametrize("fn", [stopping_test_in_a_library, sending_a_constant])
def test_what_cannot_be_guarded_is_recorded_every_time_and_said_once(fn, capsys):
    assert recordings(fn, *[(np.array([first]),) for first in (2.0, 0.5, 3.0)]) == [1, 1, 1]
    (_,) = re.findall(f"(?s){line_of(fn)}.*?recorded on every call", "".join(comm.allgather(capsys.readouterr().err)))


def test_a_library_result_that_nothing_uses_does_not_stop_replays():
    assert recordings(lambda x: (cbrt(x[0]), score(x))[1], (random(1),), (random(1, seed=1),)) == [1, 0]


def test_a_recording_that_failed_is_not_replayed():
    gradient = mpiad.grad(lambda x: score(x * cbrt(x[0])), jit=True)
    for _ in range(2):
        with pytest.raises(mpiad.LostDerivative):
            gradient(random(1))
