"""Solver loops that are recorded as they ran: their gradient is the solution's, or there is an
error.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import above, below, comm, line_of, rank, size

import mpiad

N = 12
CELLS = (np.arange(N) + N * rank + 0.5) / (N * size)
UNIFORM, SKEW, WAVY = np.ones(N), 1 + CELLS, 1.5 + np.sin(9 * CELLS)


def apply(k, u):
    padded = np.pad(u, 1)
    comm.Sendrecv(padded[-2:-1], above, recvbuf=padded[:1], source=below)
    comm.Sendrecv(padded[1:2], below, recvbuf=padded[-1:], source=above)
    return (2 + k) * u - padded[2:] - padded[:-2]


def dot(a, b):
    return comm.allreduce(a @ b)


def conjugate_gradients(k, b, u, tolerance=1e-10):
    r = b - apply(k, u)
    p, squared = r, dot(r, r)
    while squared > tolerance**2:  # <-
        q = apply(k, p)
        step = squared / dot(p, q)
        u, r, old = u + step * p, r - step * q, squared
        squared = dot(r, r)
        p = r + squared / old * p
    return u


def jacobi(k, b, u, tolerance=1e-10):
    for _ in range(1000):
        change = (b - apply(k, u)) / (2 + k)
        u = u + change
        if comm.allreduce(np.max(np.abs(change)), MPI.MAX) < tolerance:  # <-
            break
    return u


def is_small(r, tolerance):
    return comm.allreduce(bool(np.all(np.abs(r) < tolerance)), MPI.LAND)  # <-


def richardson(k, b, u, tolerance=1e-10):
    done = False
    while not done:
        u = u + 0.25 * (r := b - apply(k, u))
        done = is_small(r, tolerance)
    return u


def refined(k, b, u, tolerance=1e-10):
    """Each pass corrects what a coarse inner solve has left."""
    while np.sqrt(dot(r := b - apply(k, u), r)) > tolerance:  # <-
        u = u + jacobi(k, r, 0 * u, 0.01 * np.sqrt(mpiad.constant(dot(r, r))))
    return u


def exact(k, b, weights):
    """The solution, and the gradient of `weights @ u**2` for k."""
    k, b, weights = (np.concatenate(comm.allgather(x)) for x in (k, b, weights))
    matrix = np.diag(2 + k) - np.eye(len(k), k=1) - np.eye(len(k), k=-1)
    u = np.linalg.solve(matrix, b)
    return [x[rank * N :][:N] for x in (u, -u * np.linalg.solve(matrix, 2 * weights * u))]


def misfit(solve, b, start, weights=SKEW, tolerance=1e-10):
    return lambda k: dot(weights, solve(k, b, start, tolerance) ** 2)


SOLVERS = [conjugate_gradients, jacobi, richardson, refined]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("solve", SOLVERS)
def test_a_cold_start_has_its_gradient_and_a_warm_one_is_refused(solve):
    u, expected = exact(WAVY, SKEW, SKEW)
    np.testing.assert_allclose(mpiad.grad(misfit(solve, SKEW, 0 * u))(WAVY), expected, rtol=1e-6)
    coarse = mpiad.grad(misfit(solve, SKEW, 0 * u, tolerance=1e-3))(WAVY)
    np.testing.assert_allclose(coarse, expected, rtol=0.05)
    line = line_of(is_small if solve is richardson else solve)
    for start, tolerance in ((u, 1e-10), (u, 1e-3), ((1 + 1e-9) * u, 1e-10)):
        with pytest.raises(mpiad.Error, match=rf"(?s){line}.*mpiad\.implicit"):
            mpiad.grad(misfit(solve, SKEW, start, tolerance=tolerance))(WAVY)


@pytest.mark.ranks(3)
def test_a_symmetry_does_harm_only_if_the_objective_lacks_it():
    k = 0.01 * UNIFORM
    gradient = mpiad.grad(misfit(conjugate_gradients, UNIFORM, 0 * k, UNIFORM))(k)
    np.testing.assert_allclose(gradient, exact(k, UNIFORM, UNIFORM)[1], rtol=1e-6)
    for tolerance in (1e-10, 1e-4):
        with pytest.raises(mpiad.Error, match="its derivative ha"):
            mpiad.grad(misfit(conjugate_gradients, UNIFORM, 0 * k, tolerance=tolerance))(k)


@pytest.mark.ranks(3)
def test_a_zero_right_hand_side_is_refused_whatever_its_unit():
    for tolerance in (1e-10, 10.0):
        with pytest.raises(mpiad.Error, match=line_of(conjugate_gradients)):
            mpiad.grad(lambda b: dot(SKEW, conjugate_gradients(WAVY, b, 0 * WAVY, tolerance)))(  # noqa: B023
                np.zeros(N)
            )  # noqa: B023, RUF100


@pytest.mark.ranks(3)
def test_a_time_loop_may_start_each_solve_from_the_last():
    def steady(k):
        u = np.zeros(N)
        for _ in range(30):  # The later solves end at once.
            u = jacobi(k + 0.5, SKEW + 0.5 * u, u)
        return dot(SKEW, u**2)

    np.testing.assert_allclose(mpiad.grad(steady)(WAVY), exact(WAVY, SKEW, SKEW)[1], rtol=1e-6)


def test_the_other_modes_are_checked_too():
    fn = misfit(jacobi, SKEW, exact(WAVY, SKEW, SKEW)[0])
    for attempt in (
        lambda: mpiad.jvp(fn, (WAVY,), (SKEW,)),
        lambda: mpiad.hvp(fn, (WAVY,), (SKEW,)),
        lambda: mpiad.vjp(fn, WAVY)[1](1.0),
    ):
        with pytest.raises(mpiad.Error, match=line_of(jacobi)):
            attempt()
    cold, (ahead, behind) = (
        misfit(jacobi, SKEW, 0 * WAVY),
        (exact(WAVY + h * SKEW, SKEW, SKEW)[1] for h in (1e-5, -1e-5)),
    )
    np.testing.assert_allclose(
        mpiad.hvp(cold, (WAVY,), (SKEW,))[0], (ahead - behind) / 2e-5, rtol=1e-5
    )


def cube_root(a, x=1.0):
    while abs(x**3 - a) > 1e-12:
        x -= (x**3 - a) / (3 * x * x)
    return x


def test_a_replay_is_checked_again():
    def twice(a):
        x = cube_root(a, 2.0)
        return cube_root(a, x)

    replayed = mpiad.grad(twice, jit=True)
    for a in (3.0, 3.01, 8 + 1e-7):
        assert replayed(a) == pytest.approx(a ** (-2 / 3) / 3)
    with pytest.raises(mpiad.Error, match="its derivative had not"):
        replayed(8.0)


def test_a_loop_with_a_fixed_count_is_the_program():
    def two_steps(a):
        x = 1.0
        for _ in range(2):
            x += (a - x) / 4
        if abs(x - a) > 1e-9:
            print("not converged")
        return x

    assert mpiad.grad(two_steps)(1.0) == 1 - 0.75**2


def bisection(a, tolerance=1e-6, high=4.0):
    low = 0.0
    while high - low > tolerance:
        middle = (low + high) / 2
        if middle**2 < a:  # <-
            low = middle
        else:
            high = middle
    return low


def bisections(a):
    low, high = np.zeros(3), np.full(3, 4.0)
    while np.max(high - low) > 1e-6:
        middle = (low + high) / 2
        is_below = middle**2 < a * np.array([0.5, 1, 2])  # <-
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return np.sum(low)


@pytest.mark.parametrize(("search", "a"), [(bisection, 3.0), (bisection, 4.0), (bisections, 3.0)])
def test_a_bisection_is_refused(search, a):
    with pytest.raises(mpiad.Error, match=rf"(?s){line_of(search)}.*mpiad\.implicit"):
        mpiad.grad(search)(a)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-2])
def test_a_coarse_bisection_is_refused(tolerance):
    for a in np.random.default_rng(0).uniform(0.5, 15, 30):
        with pytest.raises(mpiad.Error, match=line_of(bisection)):
            mpiad.grad(bisection)(a, tolerance)


def by_steps(a):
    x, step = 0.0, 2.0
    while step > 0.2:
        if (x + step) ** 2 < a:  # <-
            x += step
        step /= 2
    return x


def is_below(x, a):
    return x * x < a  # <-


def by_residual(a):
    low, high = 0.0, 4.0
    for _ in range(50):
        middle = low + 0.5 * (high - low)
        if abs(middle**2 - a) < 0.1:
            return middle
        low, high = (middle, high) if is_below(middle, a) else (low, middle)


def golden_section(a):
    low, high = 0.0, 4.0
    while high - low > 1:
        c, d = high - 0.618 * (high - low), low + 0.618 * (high - low)
        if (c - a) ** 2 < (d - a) ** 2:  # <-
            high = d
        else:
            low = c
    return low


@pytest.mark.parametrize(
    ("search", "place"),
    [
        *(
            (lambda a, tolerance=tolerance: bisection(a, tolerance), bisection)
            for tolerance in (3, 0.3, 0.04)
        ),
        (lambda a: bisection(a, 0.3, 1 + a), bisection),
        (by_steps, by_steps),
        (by_residual, is_below),
        (golden_section, golden_section),
    ],
)
def test_a_bisection_of_few_passes_is_refused(search, place):
    for a in (1.3, 3.0, 7.7):
        with pytest.raises(mpiad.Error, match=rf"(?s){line_of(place)}.*mpiad\.implicit"):
            mpiad.grad(search)(a)


def safeguarded(a):
    low, high, x = 0.0, 4.0, 3.9
    while high - low > 1e-14 and abs(x**3 - a) > 1e-12:
        if x**3 < a:
            low = x
        else:
            high = x
        x -= (x**3 - a) / (3 * x * x)
        if not low < x < high:
            x = (low + high) / 2
    return x


def looked_up(a):
    table, low, high = np.arange(9.0), 0, 8
    while high - low > 1:
        middle = (low + high) // 2
        if table[middle] < a:
            low = middle
        else:
            high = middle
    return a ** (1 / table[low])


def bracketed(a):
    low, high = 0.0, 4.0
    while high - low > 0.3:
        x = (low + high) / 2
        low, high = (x, high) if x**3 < a else (low, x)
    print("starting from", x)
    for _ in range(50):
        step = (x**3 - a) / (3 * x * x)
        x = min(max(x - step, low), high)
        if abs(step) < 1e-12:
            break
    return x


class Root:
    def guess(self, a):
        self.x = bisection(a, 1e-5)

    def polish(self, a):
        while abs(self.x**3 - a) > 1e-12:
            self.x -= (self.x**3 - a) / (3 * self.x**2)

    def __call__(self, a):
        self.guess(a)
        self.polish(a)
        return self.x


def for_each(a):
    starts = []
    for weight in (1, 1.2):
        starts.append(bisection(a * weight, 0.3))
    return np.mean([cube_root(a, start) for start in starts])


def by_chords(a):
    def solve(x, slope):
        while abs(x[0] ** 3 - a) > 1e-12:
            x -= (x**3 - a) / slope

    x = np.full(1, bisection(a, 0.3))
    solve(x, 3 * x * x)
    return x[0]


def with_a_line_search(a):
    x = 1.0
    while abs(x**3 - a) > 1e-12:
        direction, low, high = (a - x**3) / (3 * x * x), 0.0, 2.0
        while high - low > 0.1:
            length = (low + high) / 2
            low, high = (
                (low, length)
                if ((x + length * direction) ** 3 - a) * direction > 0
                else (length, high)
            )
        x = x + length * direction
    return x


def only_shown_or_fixed(a):
    print(root := bisection(a, 0.3))
    return a ** (1 / (2 + int(root))) + mpiad.constant(root)


def in_each_pass(a):
    x = 1.0
    while abs(change := (a + bisection(a, 0.3) - x) * 0.5) > 1e-12:
        x += change
    return x


def in_a_residual(a):
    x, change = 1.0, 1.0
    while abs(change) > 1e-12:
        residual = a + bisection(a, 0.3) - x
        change = 0.5 * residual
        x += change
    return x


def safeguarded_later(a):
    low = bisection(a, 0.3) - 1
    x = low + 1
    if abs(x**3 - a) < 1e-12:
        return x
    for _ in range(50):
        if abs(x**3 - a) < 1e-12:
            return x
        x -= (x**3 - a) / (3 * x * x)
        if x < low:
            x = low


def also_returned(a):
    x = start = bisection(a, 0.3)
    for _ in range(50):
        if abs(x**3 - a) < 1e-12:
            return x + start
        x -= (x**3 - a) / (3 * x * x)


def also_added(a):
    x = bisection(a, 0.3)
    rough = 2 * x
    x = cube_root(a, x)
    return x + rough


def also_stored(a):
    (root := Root()).guess(a)
    return cube_root(a, 1.0) * root.x


def also_filled(a):
    def fill(out):
        out[0] = bisection(a, 0.3)

    fill(found := np.zeros(1))
    return cube_root(a, 1.0) * found[0]


def also_captured(a):
    def scaled(y):
        return x * y

    x = bisection(a, 0.3)
    return scaled(cube_root(a, x))


def in_the_next_step(a):
    x, total = 1.0, 0.0
    for _ in range(2):
        total += x
        x = bisection(a, 0.3)
        total += cube_root(a, x)
    return total


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: bisection(a, 0.3) + cube_root(a, 1.0),
        lambda a: cube_root(a + bisection(a, 0.3), 1.0),
        *(
            also_added,
            also_stored,
            also_filled,
            also_captured,
            in_the_next_step,
            in_each_pass,
            in_a_residual,
        ),
        also_returned,
    ],
)
def test_a_later_solver_does_not_excuse_a_bisection(fn):
    with pytest.raises(mpiad.Error, match=rf"(?s){line_of(bisection)}.*mpiad\.implicit"):
        mpiad.grad(fn)(3.3)


@pytest.mark.parametrize(
    "search",
    [
        *(
            safeguarded,
            looked_up,
            lambda a: cube_root(a, bisection(a, 0.3)),
            bracketed,
            Root(),
            for_each,
        ),
        *(by_chords, with_a_line_search, only_shown_or_fixed, safeguarded_later),
    ],
)
def test_a_bracket_that_only_finds_a_start_is_not_refused(search):
    assert mpiad.grad(search)(3.3) == pytest.approx(3.3 ** (-2 / 3) / 3)


def test_a_bracket_and_a_solver_in_an_installed_package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "roots.py").write_text(inspect.getsource(bracketed))
    monkeypatch.syspath_prepend(folder)
    assert mpiad.grad(__import__("roots").bracketed)(3.3) == pytest.approx(3.3 ** (-2 / 3) / 3)


def test_a_switch_that_chatters_is_no_search():
    def thermostat(power):
        temperature, total, step = 0.0, 0.0, 0
        while step < 200:
            temperature += power * (0.011 if temperature < 1 else -0.0071)
            total, step = total + temperature, step + 1
        return total

    assert mpiad.grad(thermostat)(0.7) == pytest.approx(thermostat(0.7) / 0.7)


def test_events_and_end_times_are_no_solvers():
    def bouncing(gravity):
        height, speed, t = 1.0, 0.0, 0.0
        while 3.0 - t > 1e-12:
            dt = min(0.01 / gravity**0.5, 3.0 - t)
            if height < 0:
                speed -= 400 * height * dt
            speed -= (gravity + 0.2 * speed) * dt
            height, t = height + speed * dt, t + dt
        while abs(speed) > 1e-3:
            speed *= 1 - 0.1 / gravity
        return height + speed

    slope = (bouncing(2.0 + 1e-7) - bouncing(2.0 - 1e-7)) / 2e-7
    assert mpiad.grad(bouncing)(2.0) == pytest.approx(slope, rel=1e-5)


def test_a_limit_against_a_blow_up_is_no_tolerance():
    def growth(u):
        step = 0
        while step < 3 and abs(u) < 1e3:
            u, step = 2 * u, step + 1
            if not np.isfinite(u) or abs(u) > 1e6:
                return 1e30
        return u

    assert mpiad.grad(growth)(0.0) == 8


def test_conjugate_gradients_on_a_high_contrast_is_refused():
    x, y = np.meshgrid(*[np.linspace(0, 1, 16)] * 2)

    def total(k):
        across, along = (k[1:, 1:-1] + k[:-1, 1:-1]) / 2, (k[1:-1, 1:] + k[1:-1, :-1]) / 2
        u, r = np.zeros((14, 14)), np.ones((14, 14))
        p, squared = r, np.vdot(r, r)
        while squared > 1e-16:  # <-
            fluxes = (
                across * np.diff(p, axis=0, prepend=0, append=0),
                along * np.diff(p, prepend=0, append=0),
            )
            q = -np.diff(fluxes[0], axis=0) - np.diff(fluxes[1])
            step = squared / np.vdot(p, q)
            u, r, old = u + step * p, r - step * q, squared
            squared = np.vdot(r, r)
            p = r + squared / old * p
        return np.sum(x[1:-1, 1:-1] * u**2)

    with pytest.raises(mpiad.Error, match=rf"(?s){line_of(total)}.*more sharply"):
        mpiad.grad(total)(np.where((x - 0.6) ** 2 + (y - 0.4) ** 2 < 0.04, 100.0, 1.0))


def traced_root(x, start, tested=lambda residual: residual):
    """Of `u ** 3 + u = x`, by Newton's method."""

    def goes_on(u):
        return tested(mpiad.ops.allreduce(jnp.sum((u**3 + u - x) ** 2), MPI.SUM)) > 1e-11

    def newton(u):
        return u - (u**3 + u - x) / (3 * u**2 + 1)

    return jax.lax.while_loop(goes_on, newton, start).sum()  # <-


@pytest.mark.ranks(2)
@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_traced_loop_that_stops_at_once(staged):
    x, gradient = (
        jnp.array([2.0, 10.0]),
        staged(mpiad.grad(traced_root, objective="sum", replicated=())),
    )
    np.testing.assert_allclose(gradient(x, jnp.zeros(2)), [1 / 4, 1 / 13], rtol=1e-4)
    with pytest.raises(
        (mpiad.Error, jax.errors.JaxRuntimeError),
        match=f"{line_of(traced_root)}(?s:.*)whose derivative has not",
    ):
        jax.block_until_ready(gradient(x, jnp.array([1.0, 2.0])))
    mpiad.compat.forget_failed_effects()
    np.testing.assert_allclose(gradient(x, jnp.zeros(2)), [1 / 4, 1 / 13], rtol=1e-4)


def test_a_traced_loop_in_forward_mode():
    x, root = jnp.array([2.0]), jnp.ones(1)
    with pytest.raises(mpiad.Error, match="whose derivative has not"):
        mpiad.jvp(lambda x: traced_root(x, root), (x,), (x,))
    assert mpiad.jvp(lambda x: traced_root(x, root, mpiad.constant), (x,), (x,))[1] == 0
