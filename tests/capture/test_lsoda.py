"""`odeint` and LSODA, which get the derivative of a second solution."""

import math

import numpy as np
import pytest
from scipy.integrate import ODEintWarning, odeint, solve_ivp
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
