"""Blocks whose shapes follow the data share their code."""

from unittest import mock

import numpy as np
import pytest
from support import assert_gradient, comm, left, rank, right

import mpiad
from mpiad.capture.lower import cutting, templates
from mpiad.execute.interpreter.lengths import Lengths
from mpiad.execute.resized import Resized

pytestmark = pytest.mark.tiers
STEPS = 20


@pytest.fixture(autouse=True)
def _few_steps_are_many(monkeypatch):
    monkeypatch.setattr(cutting, "_MANY_BODIES", 4)


def migrating(velocity, field):
    x, v = np.random.default_rng(rank).uniform(0, 1, len(velocity)), velocity.copy()
    for _ in range(STEPS):
        cell = (4 * x).astype(int)
        v = v + 0.01 * np.where(cell > 1, x * field[cell], np.sin(v))
        x = x + 0.05 * v
        leaves = x >= 1
        new_x, new_v = comm.sendrecv((x[leaves] - 1, v[leaves]), right, source=left)
        x, v = np.concatenate([x[~leaves], new_x]), np.append(v[~leaves], new_v)
    return comm.allreduce((rank + 1) * np.sum(x * v**2))


def shrinking(state, field):
    """Columns, sums along axes, products and writes in place, on fewer rows at each step."""
    for _ in range(STEPS):
        state = state[np.arange(len(state)) % 97 != 1]
        state[:, 0] += 0.01 * state[:, 1] * state.sum(axis=1)
        state[1:] -= 0.01 * np.diff(state, axis=0) * state[1:, 2:]
        state = state + 0.01 * np.tanh(state @ np.outer(field[:3], field[1:])) / state.max()
        state[:, 1] -= 0.01 * np.cumsum(state[:, 2]) * comm.allreduce(state[0, 0]) / 500
    return comm.allreduce((rank + 1) * np.sum(state**2))


def arguments(fn, seed):
    generator = np.random.default_rng([rank, seed])
    shape = (600 + 50 * seed + 7 * rank, *([3] if fn is shrinking else []))
    return generator.uniform(0.5, 1, shape), generator.uniform(0.1, 0.3, 4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fn", [migrating, shrinking])
@pytest.mark.parametrize("memory", [None, 150e3])
def test_new_shapes_are_hardly_translated(fn, memory):
    gradient = mpiad.grad(fn, (0, 1), memory=memory)
    gradient(*arguments(fn, 0 if memory else 3))
    args = arguments(fn, 1 if memory else 4)
    with mock.patch.object(cutting, "translated", side_effect=cutting.translated) as translated:
        got = gradient(*args)
    assert translated.call_count < STEPS / 2
    with mock.patch.object(templates.Templates, "block", return_value=None):
        expected = mpiad.grad(lambda *args: fn(*args), (0, 1))(*args)
    for a, b in zip(got, expected):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore")
def test_shared_code_serves_replays_and_agrees_with_differences():
    state, field = arguments(shrinking, 7)
    with mock.patch.object(Resized, "has_run", autospec=True, side_effect=Resized.has_run) as ran:
        assert_gradient(lambda field: shrinking(state, field), field)
    assert ran.called
    gradient = mpiad.grad(shrinking, (0, 1))
    first, *later = (gradient(*arguments(shrinking, 9))[0] for _ in range(3))
    assert mpiad.stats(gradient).replayed == 2
    np.testing.assert_allclose(later, [first, first], rtol=1e-10)


def test_a_decision_on_a_length_limits_where_its_code_holds():
    lengths = Lengths([10, 4])
    n, m = lengths.given
    rest = n - m
    assert lengths.admit([5, 9])
    assert 2 * m < n
    assert not lengths.admit([5, 9])
    assert lengths.admit(values := [20, 3])
    assert lengths.bound(values, lambda: (np.zeros((rest, m)) / m)[1:rest].shape) == (16, 3)
    assert np.arange(m).size == 4
    assert not lengths.admit([20, 3])
    assert lengths.admit([20, 4])
