"""`odeint` and LSODA, which get the derivative of a second solution."""

import math

import numpy as np
import pytest
from scipy.integrate import ODEintWarning, odeint, solve_ivp
from scipy.linalg import expm
from support import assert_gradient, comm, random

import mpiad


def test_parameters_a_start_and_times():
    def fn(rate, start, end):
        return odeint(lambda y, t, k: -k * y, start, [0, end / 2, end], (rate,))[1:].sum()

    value, found = mpiad.value_and_grad(fn, (0, 1, 2))(0.5, 2.0, 1.0)
    half, whole = math.exp(-0.25), math.exp(-0.5)
    assert value == fn(0.5, 2.0, 1.0)
    np.testing.assert_allclose(found, [-half - 2 * whole, half + whole, -half / 2 - whole], 1e-6)


def test_a_solution_at_rest_with_a_repeated_time():
    def fn(start):
        y, report = odeint(lambda t, y: -5 * y, start, [0, 0, 0.6], tfirst=True, full_output=True)
        return y[-1, 0] + report["nst"][0]

    np.testing.assert_allclose(mpiad.grad(fn)(np.zeros(1)), math.exp(-3), 1e-5)


def test_a_stiff_problem():
    def fn(a):
        return odeint(lambda y, t: 1e6 * (a * math.cos(t) - y), [a], [0, 0.5])[-1, 0] ** 2

    assert mpiad.grad(fn)(2.0) == pytest.approx(4 * math.cos(0.5) ** 2, rel=1e-5)


def stiff_pair(p):
    """A linear system, which has a closed form: its matrix, its start, and two times."""
    matrix = np.array([[-1e5 * p[0], 1e5], [p[1], -3]])
    return matrix, np.array([p[2], 1.0]), np.array([0.1 * p[0], 0.7, p[1]])


def by_odeint(p):
    matrix, start, times = stiff_pair(p)
    return odeint(lambda y, t: matrix @ y, start, times)[1:]


def exactly(p):
    matrix, start, times = stiff_pair(p)
    return np.array([expm(matrix * (t - times[0])) @ start for t in times[1:]])


def test_a_stiff_system_in_its_matrix_its_start_and_its_times():
    p, weights = np.array([1.2, 0.9, 0.0]), random(2, 2)
    wanted = [np.sum(weights * (exactly(p + h) - exactly(p - h))) / 2e-4 for h in 1e-4 * np.eye(3)]
    found = mpiad.grad(lambda p: np.sum(weights * by_odeint(p)))(p)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-7)


def test_an_implicit_method_on_too_many_unknowns_for_dense_jacobians():
    rates = np.linspace(1, 2, 40)

    def fn(k):
        return solve_ivp(lambda t, y: -k * rates * y, (0, 0.02), rates, "Radau").y[:, -1].sum()

    assert mpiad.grad(fn)(3.0) == pytest.approx(-0.02 * rates**2 @ np.exp(-0.06 * rates), rel=1e-5)


@pytest.mark.ranks(2)
def test_a_reaction_in_each_cell():
    def chemistry(y, t, k):
        return [-k * y[0] + y[1], k * y[0] - y[1] ** 2]

    def fn(rates):
        ends = [odeint(chemistry, [1, 0], [0, 0.2], (k,), rtol=1e-13, atol=1e-13) for k in rates]
        return comm.allreduce(sum(y[-1, 1] for y in ends))

    assert_gradient(fn, random(2), rtol=1e-5, replicated=())


def test_solve_ivp():
    def fn(rate):
        found = solve_ivp(lambda t, y: -rate * y, (0, rate), [1.0], "LSODA", dense_output=True)
        return found.y[0, -1] + found.sol(0.2)[0] + found.t[-1]

    wanted = -math.exp(-0.25) - 0.2 * math.exp(-0.1) + 1
    assert mpiad.grad(fn)(0.5) == pytest.approx(wanted, rel=1e-4)


def test_an_event_that_ends_a_fall():
    def lands(t, y, gravity):
        return y[0]

    def fn(gravity):
        found = solve_ivp(
            lambda t, y, g: [y[1], -g], (0, 9), [1.0, 0], "LSODA", events=lands, args=(gravity,)
        )
        return found.t_events[0][0] + 3 * found.y[1, -1]

    lands.terminal = True
    assert mpiad.grad(fn)(2.0) == pytest.approx(-1 / 4 - 3 / 2, rel=1e-5)


def test_a_forcing_with_kinks():
    times = np.linspace(0, 3, 4)

    def fn(forcing):
        return odeint(lambda y, t: np.interp(t, times, forcing) - y, 0.0, times)[-1, 0]

    forcing = random(4)
    assert mpiad.grad(fn)(forcing) @ forcing == pytest.approx(fn(forcing), rel=1e-5)


def test_an_integration_that_stops_early_is_refused():
    def fn(a):
        return odeint(lambda y, t: a * y, [1.0], [0, 0.1, 9], mxstep=9)[0, 0]

    with pytest.raises(mpiad.LostDerivative, match="before the end"), pytest.warns(ODEintWarning):
        mpiad.grad(fn)(1.0)
