"""`solve_ivp` and `quad` where the value says nothing of the steps that the derivative needs."""

import math

import numpy as np
import pytest
from scipy.integrate import quad, solve_ivp
from support import comm, line_of, rank, size

import mpiad


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_a_solution_at_rest(method):
    def fn(start):
        solution = solve_ivp(
            lambda t, y: -5 * y, (0, 1.0), start, method, t_eval=[0.6], first_step=1.0
        )
        return solution.y[0, 0]

    value, gradient = mpiad.value_and_grad(fn)(np.zeros(1))
    assert value == 0
    np.testing.assert_allclose(gradient, math.exp(-3), rtol=1e-4)


def test_a_jump_that_moves_is_refused():
    def fn(a):
        return quad(lambda t: 1.0 if t < a else 2.0, 0, 1, epsabs=1e-2)[0]  # <-

    with pytest.raises(mpiad.Error, match=f"(?s){line_of(fn)}.*Split the integral"):
        mpiad.grad(fn)(0.3)


def peak(t):
    return math.exp(-400 * (t - 0.7) ** 2)


def test_a_term_that_is_zero_and_the_integrands_own_state():
    calls = []

    def fn(a):
        calls.clear()
        return quad(lambda t: calls.append(t) or a * peak(t) + t, 0, 3)[0]

    assert mpiad.grad(fn)(0.0) == pytest.approx(math.sqrt(math.pi / 400), rel=1e-6)
    assert len(calls) == 21


@pytest.mark.ranks(2)
def test_ranks_that_serve_the_function_get_no_extra_calls():
    def served(a, integrate):
        result = None
        if rank == 0:
            result = integrate(lambda t: comm.reduce(a * comm.bcast(t)))
            comm.bcast(None)
        while rank and (t := comm.bcast(None)) is not None:
            comm.reduce(a * t)
        return comm.bcast(result)

    gradient = mpiad.grad(served, replicated=0)
    assert gradient(1.0, lambda f: quad(f, 0, 2)[0]) == pytest.approx(2 * size)
    with pytest.raises(mpiad.LostDerivative, match="active zeros"):
        gradient(0.0, lambda f: quad(f, 0, 2)[0])
    for a in (0.0, 1e-12):
        with pytest.raises(mpiad.LostDerivative, match="max_step="):
            gradient(
                a,
                lambda f: solve_ivp(lambda t, y: f(t) - y, (0, 1), [0.0], "RK23", first_step=1).y[
                    0, -1
                ],
            )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("method", "count"), [("RK45", 2), ("RK23", 40), ("DOP853", 2)])
def test_steps_that_messages_keep_fixed_are_checked(method, count):
    def fn(start, longest):
        def rates(t, y):
            return comm.sendrecv(y, 1 - rank, source=1 - rank) - 6 * y

        options = {"first_step": longest, "max_step": longest}
        solution = solve_ivp(rates, (0, 1), start, method, **options)  # <-
        return comm.allreduce(solution.y[:, -1].sum())

    gradient = mpiad.grad(fn)
    np.testing.assert_allclose(gradient(np.zeros(count), 1 / 16), math.exp(-5), rtol=1e-2)
    with pytest.raises(mpiad.Error, match=f"(?s){line_of(fn)}.*a smaller max_step="):
        gradient(np.zeros(count), 1.0)
