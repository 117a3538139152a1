"""What an optimiser's calls need: nothing is compiled twice, and element loops are not compiled at
all.
"""

import time

import numpy as np
import pytest
from support import assert_gradient, comm, left, random, right, weighted

import mpiad
from mpiad.abi import SCALAR_OPERATIONS as OPERATIONS
from mpiad.runtime import progress


def until_small(u):
    while comm.allreduce(np.sum(u**2)) > 0.01:
        ghost = comm.sendrecv(u, right, source=left)
        u = 0.8 * np.sin(u) if np.sin(40 * u[0]) > 0 else 0.4 * (u + ghost)
    return comm.allreduce(weighted(u))


def cell_by_cell(u):
    for _ in range(int(10 * u[0])):
        for i in range(1, len(u)):
            u[i] = u[i] * u[i - 1] ** 0.1 if np.sin(40 * u[i]) > 0 else 0.5 * (u[i] + u[i - 1])
    return comm.allreduce(weighted(u))


@pytest.mark.ranks(1, 3)
@pytest.mark.tiers
@pytest.mark.parametrize("fn", [until_small, cell_by_cell])
def test_new_trip_counts_and_branch_patterns_compile_nothing(fn, compilations):
    for seed in range(3):
        mpiad.value_and_grad(fn, (0,))(random(5, seed=seed))
    compilations.clear()
    for seed in range(3, 6):
        assert_gradient(fn, seed / 2 * random(5, seed=seed))
    assert not compilations


@pytest.mark.parametrize("name", OPERATIONS[2:])
@pytest.mark.sanitized
def test_every_operation_of_the_flat_tape(name, compilations):
    function = getattr(np, name)

    def fn(x):
        total = 0.0
        for i in range(len(x) - 1):
            total += (i + 1) * function(*(x[i], x[i + 1])[: function.nin])
        return total

    signs = 1 if name.startswith(("log", "sqrt", "power")) else np.resize([1, 1, -1], 100)
    assert_gradient(fn, signs * (random(100) / 2))
    assert not compilations


def test_elements_of_float32_round_as_numpy_does():
    def fn(x):
        for i in range(1, len(x)):
            x[i] += np.float32(0.3) * x[i - 1]
        return x[-1]

    x = random(12).astype(np.float32)
    value, gradient = mpiad.value_and_grad(fn)(x)
    assert value == fn(x.copy())
    assert gradient.dtype == np.float32
    np.testing.assert_allclose(gradient, 0.3 ** np.arange(12)[::-1], rtol=1e-5)


def test_a_long_call_shows_its_progress(monkeypatch, capsys):
    def fn(x):
        time.sleep(0.3)
        return 2 * x

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for call in ("first call", "call 2"):
        mpiad.grad(fn)(1.0)
        assert f"mpiad: {call}, 0 s" in capsys.readouterr().err
