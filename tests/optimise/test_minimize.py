"""Optimising over distributed variables, against SciPy on the whole vector."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from support import above, below, comm, random, rank

import mpiad

TIGHT = {"ftol": 0, "gtol": 1e-10}


def mine(whole):
    return np.split(whole, [3, 7])[rank]


@pytest.mark.ranks(3)
def test_a_field_and_a_shared_number_within_bounds():
    target = np.sin(np.arange(12.0))

    def serial(vector):
        k, u = vector[0], vector[1:]
        return np.sum((k * u - target) ** 2) + 0.3 * np.sum(np.diff(u) ** 2) + (k - 1) ** 2

    def distributed(p, measured):
        u = p["u"]
        last = comm.sendrecv(u[-1], above, source=below)
        steps = np.diff(u if last is None else np.append(last, u))
        local = np.sum((p["k"] * u - measured) ** 2) + 0.3 * np.sum(steps**2)
        return comm.allreduce(local) + (p["k"] - 1) ** 2

    tops = np.linspace(0.3, 0.5, 12)
    bounds = [(None, None), *((-0.2, top) for top in tops)]
    expected = scipy.optimize.minimize(
        serial, np.ones(13), bounds=bounds, jac="3-point", options=TIGHT
    )
    assert (expected.x[1:] == -0.2).any() and (expected.x[1:] == tops).any()

    values = []
    result = mpiad.minimize(
        distributed,
        {"u": mine(np.ones(12)), "k": 1.0, "name": "rod"},
        mine(target),
        lower={"u": -0.2},
        upper={"u": mine(tops)},
        tol=1e-8,
        replicated="k",
        callback=lambda so_far: values.append(so_far.fun),
    )
    assert result.success and result.x["name"] == "rod"
    assert_allclose(result.x["u"], mine(expected.x[1:]), atol=1e-6)
    assert_allclose(result.x["k"], expected.x[0], atol=1e-6)
    assert len(values) == result.nit < 40 and np.all(np.diff(values) < 1e-14)
    assert len(set(comm.allgather((result.x["k"], result.fun, result.nfev)))) == 1


@pytest.mark.parametrize("upper", [None, 0.8])
def test_rosenbrock_takes_not_many_more_gradients_than_in_scipy(upper):
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    start = np.linspace(-1.2, 0.5, 6)
    expected = scipy.optimize.minimize(
        rosenbrock,
        start,
        jac=scipy.optimize.rosen_der,
        method="L-BFGS-B",
        bounds=[(None, upper)] * 6,
        options=TIGHT,
    )
    result = mpiad.minimize(rosenbrock, start, upper=upper, tol=1e-10)
    assert_allclose(result.x, expected.x, atol=1e-5)
    assert result.success and result.nfev < 2.5 * expected.nfev


def test_a_step_out_of_the_domain_is_taken_back():
    result = mpiad.minimize(lambda x: jnp.sum(20 * x - jnp.log(x)), jnp.array([0.5, 0.2]))
    assert result.success and result.x.dtype == jnp.float32
    assert_allclose(result.x, 0.05, rtol=2e-3)


@pytest.mark.ranks(3)
def test_all_ranks_stop_together_even_one_with_no_entries():
    def quartic(x):
        return comm.allreduce(np.sum(x**4))

    def stop(so_far):
        if rank == 1 and so_far.nit == 2:
            raise StopIteration

    stopped = mpiad.minimize(quartic, random(rank), callback=stop)
    capped = mpiad.minimize(quartic, random(rank), maxiter=2)
    assert not stopped.success and "callback" in stopped.message and "maxiter" in capped.message
    assert stopped.nit == 2 and stopped.fun == capped.fun == quartic(capped.x)


@pytest.mark.ranks(3)
def test_bad_input_is_an_error_on_all_ranks():
    def fn(p):
        return comm.allreduce(p["k"] * (p["u"] @ p["u"]))

    start = {"u": random(2), "k": 1.0}
    for message, options in {
        "names 'v'": {"lower": {"v": 0}},
        "does not fit": {"lower": {"u": np.zeros(2 + (rank == 1))}},
        "leave no room": {"lower": 1, "upper": 2 - rank},
        "other bounds than on rank 0": {"upper": {"k": 2 + rank}},
        "disagree on maxiter": {"maxiter": rank},
        "tol must be": {"tol": -1},
        "equal on all ranks": {"replicated": None},
    }.items():
        with pytest.raises(mpiad.Error, match=message):
            mpiad.minimize(fn, start, **{"replicated": "k"} | options)
    with pytest.raises(mpiad.Error, match="not finite"):
        mpiad.minimize(lambda x: comm.allreduce(x @ x) + np.inf, random(2))


@dataclass
class Line:
    slopes: np.ndarray
    offset: float
    power: int = 2


@pytest.mark.ranks(3)
def test_scipy_takes_a_dataclass():
    def misfit(line, x):
        return np.sum((x @ line.slopes + line.offset - x @ [1, 2] - 3) ** line.power)

    problem = mpiad.for_scipy(misfit, Line(np.zeros(2), 0), objective="sum")
    solve = scipy.optimize.minimize
    free = solve(problem, problem.x0, (random(4, 2),), jac=True).x
    assert_allclose(free, problem.flatten(Line(np.array([1, 2]), 3)), atol=1e-4)
    bounds = problem.bounds(upper={"offset": 2.5})
    line = problem.unflatten(solve(problem, problem.x0, (random(4, 2),), jac=True, bounds=bounds).x)
    assert (type(line), line.offset, line.power) == (Line, 2.5, 2)
    rows = np.concatenate(comm.allgather(random(4, 2)))
    assert_allclose(line.slopes, np.linalg.lstsq(rows, rows @ [1, 2] + 0.5)[0], atol=1e-4)


@pytest.mark.parametrize("unit", [1e-14, 1e8])
def test_variables_that_are_far_from_one(unit):
    target = unit * np.linspace(1, 2, 5)
    result = mpiad.minimize(
        lambda k: np.sum(np.log(k / target) ** 2), np.full(5, 1.4 * unit), lower=unit / 1000
    )
    assert result.success
    assert_allclose(result.x, target, rtol=1e-5)
