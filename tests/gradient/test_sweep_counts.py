"""How many sweeps and recordings a call takes, counted without a clock."""

from unittest import mock

import numpy as np
import pytest
from support import comm, random

import mpiad
from mpiad.execute.running import Forward

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def probes():
    """Counts the forward sweeps that only look at nearby arguments."""
    with mock.patch.object(Forward, "outputs", autospec=True, side_effect=Forward.outputs) as spy:
        yield spy


def relaxed(k, u, norm=np.sqrt, tolerance=1e-10):
    """The sum of the solution of `(1 + k) u = 1`."""
    while norm(comm.allreduce((r := 1 - (1 + k) * u) @ r)) > tolerance:
        u = u + 0.4 * r
    return comm.allreduce(u.sum())


@pytest.mark.parametrize(
    "norm, tolerance",
    [(np.sqrt, 1e-10), (lambda x: x**0.5 / 3, 1e-10), (lambda x: x, 1e-20)],
    ids=["root", "scaled", "square"],
)
def test_a_tight_solver_is_checked_in_one_run(probes, norm, tolerance):
    gradient = mpiad.grad(lambda k: relaxed(k, np.zeros(40), norm, tolerance))
    k = 0.1 + np.abs(random(40)) % 1
    for scale in (1, 1.001, 1.002):
        probes.reset_mock()
        np.testing.assert_allclose(gradient(scale * k), -1 / (1 + scale * k) ** 2, rtol=1e-6)
    assert probes.call_count == 1


@pytest.mark.parametrize("warmth", [0, 1e-9])
def test_one_run_does_not_clear_a_warm_start(warmth):
    k = 0.1 + np.abs(random(40)) % 1
    with pytest.raises(mpiad.Error, match="its derivative had not"):
        mpiad.grad(lambda x: relaxed(x, (1 + warmth) / (1 + k)))(k)


def until_the_end(speed):
    t, distance = 0.0, 0.0
    while t < 1.0:
        dt = min(0.25 / comm.allreduce(speed), 1.0 - t)
        distance += dt * speed**2
        t += dt
    return comm.allreduce(distance)


def test_a_last_step_that_is_cut_to_the_end_is_no_tie(probes):
    assert mpiad.grad(until_the_end)(0.7) == pytest.approx(1.4)
    assert not probes.called


def test_a_tie_whose_terms_do_not_cancel_is_probed():
    def fn(x, y):
        return x if x + (y - x) + (x - 1) != y else 0.0 * x

    with pytest.raises(mpiad.Error, match="only at these very arguments"):
        mpiad.grad(lambda x, y: comm.allreduce(fn(x, y)), (0, 1))(1.0, 2.0)


def test_a_trip_count_that_comes_back_is_replayed():
    gradient, recorded = mpiad.grad(until_the_end), []
    for speed in (0.7, 0.8, 0.71, 0.72, 0.81, 0.9, 0.73, 0.82):
        before = mpiad.stats(gradient).recorded
        assert gradient(speed) == pytest.approx(2 * speed)
        recorded.append(mpiad.stats(gradient).recorded - before)
    assert recorded == [1, 1, 0, 0, 0, 1, 0, 0]
