"""SciPy's root finders, which have the derivative of the implicit function."""

import math

import numpy as np
import pytest
from scipy import optimize
from support import assert_gradient, comm, line_of, random, rank

import mpiad


def cubic(t, a):
    return t**3 + t - a


SCALAR = {
    "brentq": lambda a: optimize.brentq(cubic, 0, 2, (a,)),
    "closure": lambda a: optimize.brenth(lambda t: t**3 + t - a, 0, a + 1),
    "loose": lambda a: optimize.bisect(cubic, 0, 2, args=a, xtol=1e-8),
    "report": lambda a: optimize.ridder(cubic, 0, 2, (a,), full_output=True)[1].root,
    "toms748": lambda a: optimize.toms748(cubic, 0, 2, args=(a,)),
    "secant": lambda a: optimize.newton(cubic, a, args=(a,)),
    "newton": lambda a: optimize.newton(cubic, 1, lambda t, a: 3 * t**2 + 1, (a,)),
    "array": lambda a: optimize.newton(cubic, np.ones(2), args=(a * np.array([1, 2]),))[0],
    "root_scalar": lambda a: optimize.root_scalar(cubic, (a,), bracket=[0, 2]).root,
    "with_slope": lambda a: (
        optimize.root_scalar(lambda t: (cubic(t, a), 3 * t**2 + 1), x0=1.0, fprime=True).root
    ),
    "fsolve": lambda a: optimize.fsolve(cubic, 1.0, a)[0],
    "fixed_point": lambda a: float(optimize.fixed_point(lambda t: a / (1 + t**2), 0.5)),
}


@pytest.mark.parametrize("solve", SCALAR.values(), ids=SCALAR)
def test_one_equation(solve):
    differentiated = mpiad.value_and_grad(solve)
    for a in (0.7, 1.3):
        root, slope = differentiated(a)
        assert root == solve(a)
        assert slope == pytest.approx(1 / (3 * root**2 + 1), rel=1e-7)


@pytest.mark.parametrize("root", [0.0, 1e-9, 3e8])
def test_roots_of_any_size(root):
    scale = root or 1.0

    def fn(a):
        return optimize.brentq(lambda t: math.exp(t / scale) - a, -scale, 2 * scale, xtol=1e-30)

    a = math.exp(root / scale)
    assert mpiad.grad(fn)(a) == pytest.approx(scale / a, rel=1e-9)


def test_the_check_does_not_take_the_root_for_a_leak():
    assert "passes" in str(mpiad.check(SCALAR["brentq"], 2.0))


def test_forward_mode_and_second_derivatives():
    fn = SCALAR["brentq"]
    assert mpiad.jvp(fn, (2.0,), (1.0,))[1] == pytest.approx(1 / 4)
    np.testing.assert_allclose(mpiad.hessian(fn)(2.0), -6 / 4**3)


@pytest.mark.ranks(3)
def test_a_root_for_each_cell_and_one_for_all_ranks():
    def fn(energy):
        cells = np.array([optimize.brentq(cubic, 0, 3, (e,), xtol=1e-15) for e in energy])

        def excess(level):
            return comm.allreduce(np.sum(1 / (1 + np.exp(cells - level)))) - 4

        return optimize.brentq(excess, -9, 9, xtol=1e-15)

    assert_gradient(fn, random(2 + rank), replicated=())


def bratu(u, heat):
    return np.diff(np.pad(u, 1), 2) * (len(u) + 1) ** 2 + heat * np.exp(u)


@pytest.mark.parametrize("method", ["hybr", "lm", "krylov"])
def test_a_system(method):
    def fn(heat):
        found = optimize.root(bratu, np.zeros(len(heat)), (heat,), method, tol=1e-11)
        return found.x @ found.x

    assert_gradient(fn, random(6), rtol=1e-5)


def test_a_large_system():
    def fn(a):
        u = optimize.newton_krylov(lambda u: cubic(u, a) + 0.1 * np.roll(u, 1), a, f_tol=1e-12)
        return u @ u

    assert_gradient(fn, random(600), rtol=1e-5)


def test_a_start_that_is_the_root_keeps_its_own_derivative():
    def fn(a):
        start = np.array([a, a])
        return optimize.root(lambda u: u - 2 * a + 1, start, method="df-sane").x[0] + 10 * start[0]

    assert mpiad.grad(fn)(1.0) == pytest.approx(12)


def test_a_function_with_a_state_sees_only_the_solver():
    def fn(a, uses_the_state=False):
        tried = []
        root = optimize.brentq(lambda t: tried.append(t) or cubic(t, a), 0, 2)  # <-
        return tried[-1] if uses_the_state else root + len(tried)

    assert mpiad.value_and_grad(fn)(2.0) == (fn(2.0), pytest.approx(1 / 4))
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*only for the root"):
        mpiad.grad(fn)(2.0, True)


DEGENERATE = [
    ("double root", lambda a: optimize.newton(lambda t: (t - 1) ** 2 - (a - 1), 2.0, maxiter=99)),
    ("double root", lambda a: optimize.brentq(lambda t: (t - a) ** 3, 0, 3, maxiter=999)),
    ("kink", lambda a: optimize.brentq(lambda t: max(t, 2 * t) - (a - 1), -1, 2)),
    ("jump", lambda a: optimize.brentq(lambda t: 1.0 if t > a else -1.0, 0, 3)),
    ("jump", lambda a: optimize.brentq(lambda t: 1 / (t - a + 1e-17), 0, 2.9)),
    ("singular", lambda a: optimize.fsolve(lambda u: [sum(u) - a, 2 * (sum(u) - a)], [0, 0.0])[0]),
    ("not converged", lambda a: optimize.newton(cubic, 9.0, args=(a,), maxiter=2, disp=False)),
    ("not converged", lambda a: optimize.root(lambda u: u**2 + a, [1.0]).x[0]),
    ("a fit", lambda a: optimize.root(lambda u: [u[0] - a, u[0]], [0.0], method="lm").x[0]),
    ("with fsolve", lambda a: optimize.newton(lambda u: u + 0.2 * u[::-1] - a, np.zeros(2))[0]),
    ("only for the root", lambda a: optimize.root(cubic, [1.0], (a,)).fun[0]),
    ("mpiad.implicit", lambda a: optimize.minimize_scalar(lambda t: (t - a) ** 2).x),
]


@pytest.mark.parametrize(("text", "fn"), DEGENERATE)
def test_what_has_no_derivative(text, fn):
    with pytest.raises(mpiad.LostDerivative, match=text):
        mpiad.grad(fn)(1.0)
