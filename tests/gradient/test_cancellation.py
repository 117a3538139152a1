"""A patched formula that cancels, in each kind of code that can hold one."""

import math

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from mpi4py import MPI

import mpiad
from mpiad import ops

SCALES = (1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-6)


def gradient_of(fn):
    return mpiad.grad(fn, comm=MPI.COMM_SELF)


def assert_right_or_refused(gradient, x, slope=1.5, tolerance=6e-4, answered=2, scales=SCALES):
    """The first scales must get an answer."""
    for number, k in enumerate(scales):
        try:
            found = np.asarray(gradient(x, x.dtype.type(k)))
        except (mpiad.Error, jax.errors.JaxRuntimeError) as error:
            assert "too few digits" in str(error)
            assert number >= answered
        else:
            np.testing.assert_allclose(found, slope, rtol=tolerance, err_msg=f"{k=}")


@numba.njit(fastmath=True)
def patched_sum(x, k):
    total = 0.0
    for v in x:
        if v != 0:
            total += (1 - np.cos(k * v)) / (k * k * v)
        total += np.tanh(v)
    return total


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 6e-4), (np.float32, 0.1)])
def test_in_a_kernel(dtype, tolerance):
    assert_right_or_refused(gradient_of(patched_sum), np.zeros(20, dtype), tolerance=tolerance)


def test_in_the_tangent_of_a_kernel():
    _, slope = mpiad.jvp(
        lambda x: patched_sum(x, 1.0), (np.zeros(3),), (np.ones(3),), comm=MPI.COMM_SELF
    )
    assert slope == pytest.approx(4.5, rel=1e-5)
    jacobian = mpiad.jacobian(lambda x: patched_sum(x, 1.0), comm=MPI.COMM_SELF)
    assert jacobian(np.zeros(3)) == pytest.approx([1.5] * 3, rel=1e-5)


@numba.njit
def patched_solver(x, k):
    root = 1.0
    while abs(root * root - 4 - x[0]) > 1e-15:
        root -= (root * root - 4 - x[0]) / (2 * root)
    stored = np.empty(len(x))
    stored[:] = 1 + k * x * x
    return np.sum(np.where(x == 0, 0.0, np.log(stored) / x)) + root


def test_beside_a_solver_in_a_kernel():
    np.testing.assert_allclose(gradient_of(patched_solver)(np.zeros(2), 2.0), [2.25, 2], rtol=1e-4)


@numba.njit
def upwind(u, depth):
    total = 0.0
    for i in range(1, len(u)):
        total += u[i] * (depth[i - 1] if u[i] > 0 else depth[i]) / (depth[i] + u[i])
    return total


def test_a_tied_kernel_whose_divisors_stay_is_not_shaken(monkeypatch):
    monkeypatch.setattr(mpiad.execute.KernelCall, "shaken", None)
    np.testing.assert_allclose(gradient_of(upwind)(np.zeros(3), np.full(3, 1.5)), [0, 1, 1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 6e-4), (np.float32, 0.1)])
def test_in_a_loop_over_elements(dtype, tolerance):
    def fn(x, k):
        safe, terms = np.where(x == 0, 1, x), np.empty_like(x)
        for i, v in enumerate(safe):
            terms[i] = (1 - np.cos(k * v)) / (k * k * v)
        return np.sum(np.where(x == 0, 0, terms) + np.tanh(x))

    assert_right_or_refused(gradient_of(fn), np.zeros(40, dtype), tolerance=tolerance)


def test_under_a_root():
    def fn(x, k):
        safe = np.where(x == 0, 1, x)
        terms = np.sqrt(1 - np.cos(k * safe)) ** 2 / (k * k * safe)
        return np.sum(np.where(x == 0, 0, terms) + np.tanh(x))

    assert_right_or_refused(gradient_of(fn), np.zeros(40))


def formula(x, k):
    return (1 - jnp.cos(k * x)) / (k * k * x)


def slope(x, k):
    return (jnp.sin(k * x) / k - formula(x, k)) / x


by_vjp, by_jvp = jax.custom_vjp(formula), jax.custom_jvp(formula)
by_vjp.defvjp(lambda *args: (formula(*args), args), lambda args, bar: (bar * slope(*args), None))
by_jvp.defjvp(lambda args, dots: (formula(*args), dots[0] * slope(*args)))


@pytest.mark.parametrize("function", [by_vjp, by_jvp], ids=["vjp", "jvp"])
@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_in_a_rule_of_the_user(function, staged):
    def fn(x, k):
        return jnp.sum(jnp.where(x == 0, 0, function(jnp.where(x == 0, 1, x), k)) + jnp.tanh(x))

    with jax.enable_x64():
        assert_right_or_refused(staged(gradient_of(fn)), jnp.zeros(20))


def test_second_order_in_a_rule_of_the_user():
    def fn(x):
        return jnp.sum(jnp.where(x == 0, 0, by_vjp(jnp.where(x == 0, 1, x), 1.0)) + x * x)

    with jax.enable_x64():
        (product,) = mpiad.hvp(fn, (jnp.zeros(3),), (jnp.ones(3),), comm=MPI.COMM_SELF)
    np.testing.assert_allclose(product, 2, rtol=1e-3)


@pytest.mark.ranks(2)
def test_in_a_rule_that_communicates():
    summed = jax.custom_vjp(lambda x, k: ops.allreduce(formula(x, k), MPI.SUM))
    summed.defvjp(
        lambda *args: (summed(*args), args),
        lambda args, bar: (ops.allreduce(bar, MPI.SUM) * slope(*args), None),
    )

    def fn(x, k):
        return jnp.sum(jnp.where(x == 0, 0, summed(jnp.where(x == 0, 1, x), k)) + jnp.tanh(x))

    with jax.enable_x64():
        gradient = mpiad.grad(fn, objective="sum", replicated=())
        assert_right_or_refused(gradient, jnp.zeros(4), slope=2)


def zeroed(xp, y):
    y[xp.isnan(y)] = 0
    return y


@pytest.mark.parametrize(
    ("xp", "patched"),
    [
        (np, zeroed),
        (np, lambda xp, y: xp.where(xp.isfinite(y), y, 0)),
        (np, lambda xp, y: xp.where(y != y, 0, y)),
        (np, lambda xp, y: xp.nan_to_num(y)),
        (np, lambda xp, y: xp.nansum(y)),
        (jnp, lambda xp, y: xp.where(xp.isfinite(y), y, 0)),
        (jnp, lambda xp, y: xp.nansum(y)),
    ],
)
def test_a_formula_that_is_patched_where_it_gives_nan(xp, patched):
    gradient = gradient_of(lambda x, data: xp.sum(patched(xp, (1 - xp.cos(x)) / x - data)))
    with jax.enable_x64(), np.errstate(invalid="ignore"):
        found = gradient(xp.array([0, 0, np.pi]), xp.array([0, np.nan, 0]))
    np.testing.assert_allclose(found, [0.5, 0, -2 / np.pi**2], rtol=1e-5)


@pytest.mark.parametrize("is_nan", [math.isnan, np.isnan, lambda y: y != y])
def test_a_branch_on_a_nan_is_refused_unless_that_stays(is_nan):
    def fn(x, data):
        terms = [np.expm1(v) / v - datum for v, datum in zip(x, data)]
        return sum(1.0 if is_nan(y) else y for y in terms)

    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(gradient_of(fn)(np.ones(2), np.array([0, np.nan])), [1, 0])
        with pytest.raises(mpiad.Error, match="only at these very arguments"):
            gradient_of(fn)(np.zeros(2), np.zeros(2))


def cosine(x, k):
    return (1 - np.cos(k * x)) / (k * k * x)


def sine(x, k):
    """Close to zero both its value and its slope round to zero."""
    return 3 * (k * x - np.sin(k * x)) / (k**3 * x * x)


@numba.njit
def where_not_zero(x, y, otherwise):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = y[i] if x[i] != 0 else otherwise
    return out


@pytest.mark.parametrize("formula", [cosine, sine])
@pytest.mark.parametrize(
    "choose",
    [where_not_zero, jax.jit(lambda x, y, otherwise: jnp.where(x != 0, y, otherwise))],
    ids=["kernel", "jax"],
)
def test_in_numpy_with_the_test_elsewhere(choose, formula):
    def fn(x, k):
        safe = np.asarray(choose(x, x, 1.0))
        return np.sum(np.asarray(choose(x, formula(safe, k), 0.0)) + np.tanh(x))

    with jax.enable_x64():
        assert_right_or_refused(gradient_of(fn), np.zeros(5))


def patch(formula, x, *args):
    return np.where(x == 0, 0, formula(np.where(x == 0, 1, x), *args))


@pytest.mark.parametrize("formula", [cosine, sine])
def test_in_a_residual(formula):
    @mpiad.implicit(lambda u, x, k: u - patch(formula, x, k))
    def solve(x, k):
        return patch(formula, x, k)

    gradient = gradient_of(lambda x, k: np.sum(solve(x, k) + np.tanh(x)))
    assert_right_or_refused(gradient, np.zeros(5))


def registered(function, slope):
    def call(x, k):
        return function(x, k)

    mpiad.register(call, adjoint=lambda bar, y, x, k: (bar * slope(x, k), None))
    return call


SLOPES = {
    cosine: lambda x, k: (np.sin(k * x) / k - cosine(x, k)) / x,
    sine: lambda x, k: (3 * cosine(x, k) - 2 * sine(x, k)) / x,
}


@pytest.mark.parametrize("formula", SLOPES)
@pytest.mark.parametrize("k", [1.0, 1e-3, 1e-6])
def test_in_a_registered_adjoint(formula, k):
    bare = registered(formula, SLOPES[formula])
    whole = registered(
        lambda x, k: patch(formula, x, k),
        lambda x, k: patch(SLOPES[formula], x, k) + (x == 0) / 2,
    )
    for fn in (
        lambda x: np.sum(patch(bare, x, k) + np.tanh(x)),
        lambda x: np.sum(whole(x, k) + np.maximum(x, 0) + np.minimum(x, 0)),
    ):
        with pytest.raises(mpiad.Error, match="registered adjoint nearby"):
            gradient_of(fn)(np.zeros(5))


@pytest.mark.parametrize(
    ("function", "slope", "rest", "expected"),
    [
        (lambda x, k: np.sin(x), lambda x, k: np.cos(x), lambda x: np.where(x != 0, x, 0), 2),
        (lambda x, k: x**4, lambda x, k: 4 * x**3, lambda x: np.where(x != 0, x, 0), 1),
        (lambda x, k: np.maximum(x, 0), lambda x, k: x > 0, lambda x: np.minimum(x, 0), 1),
    ],
    ids=["smooth", "power", "kink"],
)
def test_a_registered_adjoint_beside_a_tie_is_not_refused(function, slope, rest, expected):
    call = registered(function, slope)
    found = gradient_of(lambda x: np.sum(call(x, 1.0) + rest(x)))(np.zeros(5))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("xp", [np, jnp])
def test_under_a_root_that_nothing_guards(xp):
    def chord(x, k):
        return xp.sum(xp.sign(x) * xp.sqrt(2 - 2 * xp.cos(k * x)) / k)

    def curvature(x, k):
        def fn(x):
            return xp.sum(xp.arccos(xp.cos(k * x)) ** 2) / k**2

        return mpiad.hvp(fn, (x,), (x + 1,), comm=MPI.COMM_SELF)[0]

    with jax.enable_x64():
        assert_right_or_refused(gradient_of(chord), xp.zeros(3), 1, answered=0, scales=[1.0])
        assert_right_or_refused(curvature, xp.zeros(3), 2, answered=0, scales=[1.0])


@pytest.mark.parametrize("xp", [np, jnp])
def test_in_a_sum_of_many_terms(xp):
    def fn(x, k):
        safe = xp.where(x == 0, 1, x)
        terms = xp.stack([xp.ones_like(x), (k * safe) ** 2 / 2])
        return xp.sum(xp.where(x == 0, 0, (terms.sum(0) - 1) / (k * k * safe)) + xp.tanh(x))

    with jax.enable_x64():
        assert_right_or_refused(gradient_of(fn), xp.zeros(5))


@numba.njit
def relative_growth(x, k):
    total = 0.0
    for v in x:
        total += np.tanh(v) + (np.expm1(k * v) / (k * k * v) if v != 0 else 1 / k)
    return total


def relative_growth_by_elements(x, k):
    safe, terms = np.where(x == 0, 1, x), np.empty_like(x)
    for i, v in enumerate(safe):
        terms[i] = np.expm1(k * v) / (k * k * v)
    return np.sum(np.where(x == 0, 1 / k, terms) + np.tanh(x))


@pytest.mark.parametrize("fn", [relative_growth, relative_growth_by_elements])
def test_where_only_the_derivative_cancels(fn):
    assert_right_or_refused(gradient_of(fn), np.zeros(40), scales=(*SCALES, 1e-8))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("xp", [np, jnp])
def test_in_a_sum_over_the_ranks(xp):
    def fn(x, k):
        safe = xp.where(x == 0, 1, x)
        term = xp.ones(1) if MPI.COMM_WORLD.rank else (k * safe) ** 2 / 2
        if xp is np:
            MPI.COMM_WORLD.Allreduce(term, total := np.empty(1))
        else:
            total = ops.allreduce(term, MPI.SUM)
        return xp.sum(xp.where(x == 0, 0, (total - 1) / (k * k * safe)) + xp.tanh(x))

    with jax.enable_x64():
        gradient = mpiad.grad(fn, objective="mean", replicated=0)
        assert_right_or_refused(gradient, xp.zeros(1), answered=1, scales=(1.0, 1e-6))
