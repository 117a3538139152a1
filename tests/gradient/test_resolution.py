"""A second kink close to a tie, where the closest points have no say, and thresholds."""

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from mpi4py import MPI
from support import comm, rank

import mpiad


def gradient(fn, x, xp=np, staged=lambda f: f):
    with jax.enable_x64():
        summed = mpiad.grad(lambda x: xp.sum(fn(x)), comm=MPI.COMM_SELF)
        return np.asarray(staged(summed)(xp.asarray(x)), float)


def through(xp, u):
    """The identity, as two kinks that cancel."""
    return xp.maximum(u, 0) + xp.minimum(u, 0)


def dead_zone(xp, u, width):
    return xp.maximum(u - width, 0) + xp.minimum(u + width, 0)


def cancelling(xp, x):
    """Its slope at zero is 1/2."""
    safe = xp.where(x == 0, 1, x)
    return xp.where(x == 0, 0, (1 - xp.cos(safe)) / safe)


THRESHOLDS = {  # Each has the slope 0 at zero.
    "Huber": lambda x, c: np.where(abs(x) < c, x * x / (2 * c), abs(x) - c / 2),
    "dead zone": lambda x, c: np.where(abs(x) > c, x - c * np.sign(x), 0),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_is_no_tolerance(name, dtype):
    for c in (1e-5, 1e-8):
        found = gradient(lambda x, c=c: THRESHOLDS[name](x, c) + x, np.zeros(3, dtype))
        np.testing.assert_allclose(found, 1, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_hubers_loss_of_many_residuals_beside_a_large_value(dtype):
    matrix = np.random.default_rng(0).normal(size=(300, 20)).astype(dtype)

    def fn(x):
        return 1e6 + np.sum(THRESHOLDS["Huber"](matrix @ x, 1e-6)) + np.sum(x)

    np.testing.assert_allclose(gradient(fn, np.zeros(20, dtype)), 1, rtol=1e-3)


def test_a_small_constant_in_a_patched_divisor_makes_no_threshold():
    def fn(x, small):
        return np.where(abs(x) < 1e-8, 0, np.sin(x) * abs(x) / (abs(x) + small))

    np.testing.assert_allclose(gradient(lambda x: fn(x, 1e-15), np.zeros(3)), 1, rtol=1e-5)
    with pytest.raises(mpiad.Error, match="almost continues"):
        gradient(lambda x: fn(x, 3e-11), np.zeros(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("width", [3e-8, 1e-30])
def test_a_kink_inside_the_reach_of_a_tolerance(width):
    def fn(x, is_shared):
        patched = np.where(abs(x) < 1e-8, 0, np.sin(x)) if is_shared or rank == 0 else x
        return comm.allreduce(np.sum(patched + rank * dead_zone(np, x, width)))

    np.testing.assert_allclose(mpiad.grad(fn)(np.zeros(3), False), 1, rtol=1e-5)
    with pytest.raises(mpiad.Error, match="another kink"):
        mpiad.grad(fn)(np.zeros(3), True)


@numba.njit
def with_a_tolerance(x):
    total = 1e6
    for v in x:
        total += max(v, 0) + min(v, 0) + max(v - 1e-11, 0) + min(v + 1e-11, 0)
        if abs(v) > 1e-8:
            total += v**3
    return total


@pytest.mark.parametrize("where", ["kernel", "traced", "jit"])
def test_a_tolerance_elsewhere_does_not_hide_a_kink(where):
    def traced(x):
        kinks = through(jnp, x) + dead_zone(jnp, x, 1e-11)
        return 1e6 + jnp.where(abs(x) > 1e-8, x**3, 0) + kinks

    fn, xp = (with_a_tolerance, np) if where == "kernel" else (traced, jnp)
    try:
        found = gradient(fn, np.zeros(3), xp, jax.jit if where == "jit" else lambda f: f)
    except (mpiad.Error, jax.errors.JaxRuntimeError) as error:
        assert "differences" in str(error)
    else:
        np.testing.assert_allclose(found, 1)


@pytest.mark.parametrize(
    ("xp", "dtype", "widths"),
    [(np, float, [1e-8, 1e-30]), (jnp, float, [1e-9, 1e-11, 1e-30]), (jnp, np.float32, [1e-5])],
)
def test_a_kink_where_a_formula_has_no_digits_is_refused(xp, dtype, widths):
    for width in widths:
        with pytest.raises(mpiad.Error, match="another kink"):
            gradient(
                lambda x, c=width: cancelling(xp, x) + dead_zone(xp, x, c), np.zeros(3, dtype), xp
            )


def test_such_a_kink_is_refused_under_jit():
    with pytest.raises(jax.errors.JaxRuntimeError, match="another kink"):
        gradient(lambda x: cancelling(jnp, x) + dead_zone(jnp, x, 1e-12), np.zeros(3), jnp, jax.jit)


@numba.njit
def cancelling_in_a_kernel(x, width):
    total = 1e6
    for v in x:
        if v != 0:
            total += (1 - np.cos(v)) / v + max(v - width, 0) + min(v + width, 0)
    return total


def test_such_a_kink_inside_a_kernels_patched_formula():
    found = gradient(lambda x: cancelling_in_a_kernel(x, 0.5), np.zeros(3))
    np.testing.assert_allclose(found, 0.5, rtol=1e-5)
    with pytest.raises(mpiad.Error, match="another kink"):
        gradient(lambda x: cancelling_in_a_kernel(x, 1e-12), np.zeros(3))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_kinks_that_other_entries_cross_or_that_rounding_decides_are_not_refused(dtype):
    others = np.random.default_rng(0).uniform(1, 1.01, 20_000).astype(dtype)

    def fn(x):
        safe = jnp.where(x[:100] == 0, 1, x[:100])
        patched = jnp.where(x[:100] == 0, 1, (jnp.exp(safe) - 1) / safe)
        floored = jnp.maximum(abs(x[100]), 1e-12)
        floored = jnp.where(x[100] == 0, 0, (1 - jnp.cos(x[100])) * x[100] / floored**2)
        return jnp.clip(patched, 0.5, 1.5).sum() + floored + abs(x[101:] - 1.005).sum()

    found = gradient(fn, np.append(np.zeros(101, dtype), others), jnp)
    np.testing.assert_allclose(found[:101], 0.5, rtol=0.03)
    np.testing.assert_array_equal(found[101:], np.sign(others - dtype(1.005)))


def test_such_a_kink_in_another_entry_is_not_refused():
    def fn(x):
        return cancelling(np, x[:2]) + through(np, x[2:]) + dead_zone(np, x[2:], 1e-9)

    np.testing.assert_allclose(gradient(fn, np.zeros(4)), [0.5, 0.5, 1, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("xp", "staged"),
    [(np, lambda f: f), (jnp, lambda f: f), (jnp, jax.jit)],
    ids=["recorded", "traced", "jit"],
)
def test_a_kink_close_to_a_tie_in_half_precision(xp, staged):
    def fn(x):
        return through(xp, x) + dead_zone(xp, x, 4e-6)

    np.testing.assert_allclose(gradient(fn, np.zeros(3, np.float16), xp, staged), 1, rtol=0.01)


def test_half_precision_gives_no_convention_where_kinks_cancel_beside_a_true_one():
    found = gradient(
        lambda x: abs(x) + 8 * np.where(x > 0, x, 0) + 8 * np.where(x < 0, x, 0),
        np.zeros(3, np.float16),
    )
    assert set(found) <= {7, 9}


def test_a_uniform_field_in_half_precision_is_right_or_refused():
    def fn(x):
        steps = np.diff(x)
        return (
            np.arange(len(steps))
            % 2
            * (np.where(steps > 0, steps, 0) + np.where(steps < 0, steps, 0))
        )

    for count in (3, 5, 9, 101):
        try:
            found = gradient(fn, np.ones(count, np.float16))
        except mpiad.Error as error:
            assert "Compute in float32" in str(error)
        else:
            np.testing.assert_allclose(found, [0, *[-1, 1] * (count // 2)], atol=0.01)
