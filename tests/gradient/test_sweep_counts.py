"""How many sweeps and recordings a call takes, counted without a clock."""

from unittest import mock

import numpy as np
import pytest
from support import comm, left, random, right

import mpiad
from mpiad.capture import Recorder
from mpiad.execute import staged
from mpiad.execute.running import ForwardRun
from mpiad.gradient.special.probing import Probing

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def probes():
    """Counts the forward sweeps that only look at nearby arguments."""
    with mock.patch.object(
        ForwardRun, "outputs", autospec=True, side_effect=ForwardRun.outputs
    ) as spy:
        yield spy


def relaxed(k, u, norm=np.sqrt, tolerance=1e-10):
    """The sum of the solution of `(1 + k) u = 1`."""
    while norm(comm.allreduce((r := 1 - (1 + k) * u) @ r)) > tolerance:
        u = u + 0.4 * r
    return comm.allreduce(u.sum())


@pytest.mark.ranks(5)
@pytest.mark.parametrize(
    "norm, tolerance",
    [(np.sqrt, 1e-10), (lambda x: x**0.5 / 3, 1e-10), (lambda x: x, 1e-20)],
    ids=["root", "scaled", "square"],
)
def test_a_tight_solver_is_checked_in_one_run(norm, tolerance):
    """One at moved arguments. A replay as one jaxpr takes another at the arguments themselves."""
    gradient = mpiad.grad(lambda k: relaxed(k, np.zeros(40), norm, tolerance))
    k = 0.1 + np.abs(random(40)) % 1
    for scale in (1, 1.001, 1.002):
        with mock.patch.object(
            Probing, "_operands", autospec=True, side_effect=Probing._operands
        ) as moved:
            np.testing.assert_allclose(gradient(scale * k), -1 / (1 + scale * k) ** 2, rtol=1e-6)
    assert moved.call_count == 1


def fitted(p, tolerance=1e-6):
    """`relaxed` with shared parameters, whose limit is a multiple of `1 / (1 + p.sum())`."""
    return relaxed(p.sum() + np.zeros(40), np.zeros(40), tolerance=tolerance)


def test_the_columns_of_a_loose_solver_are_checked_together(probes):
    jacobian, p = mpiad.jacobian(fitted, replicated=0), np.linspace(0.1, 0.2, 4)
    jacobian(p)
    probes.reset_mock()
    np.testing.assert_allclose(jacobian(p), -40 * comm.size / (1 + p.sum()) ** 2, rtol=1e-5)
    assert probes.call_count <= 3


def test_a_column_that_has_not_converged_is_found_among_others():
    def fn(p):
        source = np.array([p[0] * p[1], p[2]])  # The slow unknown starts at its solution.
        u, rates = np.zeros(2), np.array([0.5, 0.01])
        while np.sqrt(comm.allreduce((r := source - u) @ r)) > 1e-6:
            u = u + rates * r
        return u

    with pytest.raises(mpiad.Error, match="its derivative had not"):
        mpiad.jacobian(fn, replicated=0)(np.array([1.0, 2.0, 0.0]))


@pytest.mark.parametrize("derivative, order", [(mpiad.jacobian, 1), (mpiad.hessian, 2)])
def test_a_third_trip_count_compiles_nothing(derivative, order):
    differentiated = derivative(fitted, replicated=0)
    with mock.patch.object(staged, "_compile", side_effect=staged._compile) as spy:
        for k in (0.2, 0.3, 0.4):
            spy.reset_mock()
            expected = 40 * comm.size * order * (-1) ** order / (1 + 2 * k) ** (order + 1)
            np.testing.assert_allclose(differentiated(np.full(2, k), 1e-11), expected, rtol=1e-7)
    assert mpiad.stats(differentiated).recorded == 3 and not spy.called


@pytest.mark.parametrize("derivative, order", [(mpiad.jacobian, 1), (mpiad.hessian, 2)])
def test_blocks_on_one_rank_meet_one_jaxpr_on_the_others(derivative, order, monkeypatch):
    if comm.rank == 1:
        finish = Recorder.finish

        def in_blocks(recorder, *args, **kwargs):
            recorder.expects_other_paths()
            return finish(recorder, *args, **kwargs)

        monkeypatch.setattr(Recorder, "finish", in_blocks)

    def fn(p):
        return comm.allreduce(p.sum() * comm.sendrecv(p.sum() * comm.rank, right, source=left))

    found = derivative(fn, replicated=0)(np.array([0.25, 0.75]))
    np.testing.assert_allclose(found, np.full((2,) * order, comm.size * (comm.size - 1)))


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
