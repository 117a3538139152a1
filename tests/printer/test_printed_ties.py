"""Printed adjoints at ties where an entry alone cannot be judged."""

import itertools
import runpy

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from mpi4py import MPI

import mpiad


@pytest.fixture
def printed(tmp_path):
    def load(fn, *args):
        mpiad.adjoint_source(fn, *args, comm=MPI.COMM_SELF).save(tmp_path / "adjoint.py")
        function = runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"]
        return lambda *args: function(*args, comm=MPI.COMM_SELF)[1]

    return load


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 2e-3), (np.float32, 0.1)])
@pytest.mark.parametrize(
    ("formula", "slope"),
    [
        (lambda x: (1 - jnp.cos(x)) / x, 1 / 2),
        (lambda x: (x - jnp.sin(x)) / x**2, 1 / 6),
        (lambda x: jnp.log(1 + x * x) / x, 1),
    ],
)
def test_a_formula_that_cancels_beside_a_bend(formula, slope, dtype, tolerance, printed):
    def fn(x, k):
        patched = jnp.where(x == 0, 0, formula(k * jnp.where(x == 0, 1, x)) / k)
        return jnp.sum(patched + jnp.tanh(x))

    with jax.enable_x64(dtype is np.float64):
        gradient = printed(fn, jnp.ones(20), jnp.ones(()))
    for k in (10, 1, 0.1, 0.03, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8):
        try:
            found = gradient(np.zeros(20, dtype), dtype(k))
        except ValueError as error:
            assert "cancels too much" in str(error)
            assert k < 1
        else:
            np.testing.assert_allclose(found, 1 + slope, rtol=tolerance, err_msg=f"{k=}")


def test_a_limiter_in_a_loop_at_a_uniform_field_is_not_refused(printed):
    def fn(u):
        def step(state):
            time, u = state
            left, right = u - jnp.roll(u, 1), jnp.roll(u, -1) - u
            is_smooth = left * right > 0
            slope = jnp.where(is_smooth, left * right / jnp.where(is_smooth, left + right, 1), 0)
            return time + 0.1, u - 0.1 * (u + slope - jnp.roll(u + slope, 1))

        return jnp.sum(
            jnp.exp(jax.lax.while_loop(lambda state: state[0] < 0.45, step, (0.0, u))[1])
        )

    gradient = printed(fn, jnp.arange(30.0) / 30)
    np.testing.assert_allclose(gradient(np.ones(30, np.float32)), np.e, rtol=1e-2)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_maximum_of_many_ties(xp, printed):
    shares = printed(xp.max, xp.arange(5.0))(np.zeros(5))
    assert shares.sum() == pytest.approx(1)
    assert shares.min() >= 0


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_true_kink_beside_kinks_that_cancel_is_printed_at_their_tie(xp, printed):
    def fn(x):
        return xp.maximum(x[0], 0) + xp.maximum(x[1], 0) + xp.log1p(xp.exp(-abs(x[1])))

    np.testing.assert_allclose(printed(fn, xp.zeros(2))(np.zeros(2)), 0.5, rtol=1e-3)


@numba.njit
def patched_kernel(x, k, centre):
    total = 0.0
    for v in x:
        r = k * (v - centre)
        if r > 0 or r < 0:
            total += 6 * (r - np.sin(r)) / (k * r * r)
        total += np.tanh(v - centre)
    return total


def test_a_formula_that_cancels_in_a_kernel(printed):
    gradient = printed(patched_kernel, np.array([2.0]), 1.0, 0.5)
    for centre, k in itertools.product((0.0, 0.7), (1.0, 0.1, 1e-3, 1e-6, 1e-8)):
        try:
            found = gradient(np.array([centre]), k, centre)
        except ValueError as error:
            assert "cancels too much" in str(error)
            assert k < 0.1
        else:
            np.testing.assert_allclose(found, 2, rtol=1e-3, err_msg=f"{k=}")


def test_a_formula_that_cancels_in_a_module_whose_file_is_gone(printed, tmp_path):
    def fn(x):
        safe = jnp.where(x == 0, 1, x)
        return jnp.sum(jnp.where(x == 0, 0, (1 - jnp.cos(safe)) / safe))

    with jax.enable_x64():
        gradient = printed(fn, jnp.ones(2))
    (tmp_path / "adjoint.py").unlink()
    np.testing.assert_allclose(gradient(np.zeros(2)), 0.5, rtol=1e-4)


@pytest.mark.ranks(2)
def test_a_formula_that_cancels_in_a_sum_over_the_ranks(tmp_path):
    def fn(x):
        safe = jnp.where(x == 0, 1, x)
        total = mpiad.ops.allreduce(jnp.ones(1) if MPI.COMM_WORLD.rank else safe**2 / 2, MPI.SUM)
        return jnp.sum(jnp.where(x == 0, 0, (total - 1) / safe))

    with jax.enable_x64():
        source = mpiad.adjoint_source(fn, jnp.ones(1), objective="mean", replicated=0)
    source.save(path := tmp_path / f"adjoint_{MPI.COMM_WORLD.rank}.py")
    _, found = runpy.run_path(str(path))["value_and_grad"](np.zeros(1))
    np.testing.assert_allclose(found, 0.5, rtol=1e-4)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_bend_close_to_a_tie_is_not_crossed(xp, printed):
    def absorbed(x):
        u = xp.exp(x) - 1
        return xp.sum(xp.maximum(u, 0) + xp.log1p(xp.exp(-abs(u))))

    def bent(x):
        return xp.sum(xp.maximum(x, 0) + xp.minimum(x, 0) + 2 * (x - 1e-12 * xp.tanh(1e12 * x)))

    for fn, slope in ((absorbed, 0.5), (bent, 1)):
        with jax.enable_x64():
            gradient = printed(fn, xp.ones(2))
        np.testing.assert_allclose(gradient(np.zeros(2)), slope, rtol=1e-4)


def beside_a_kink(x, c):
    """The identity, as two kinks that cancel, with two more at the distance `c`."""
    return jnp.maximum(x, 0) + jnp.minimum(x, 0) + jnp.maximum(x - c, 0) + jnp.minimum(x + c, 0)


def test_a_second_kink_is_not_crossed_unnoticed(printed):
    def with_a_tolerance(x):
        return jnp.sum(jnp.where(abs(x + 1) < 1e-8, 0, x) + beside_a_kink(x, 1e-11))

    def cancelling(x):
        safe = jnp.where(x == 0, 1, x)
        return jnp.sum(jnp.where(x == 0, 0, (1 - jnp.cos(safe)) / safe) + beside_a_kink(x, 1e-8))

    def halved(x):
        return jnp.sum(beside_a_kink(x, 1e-3))

    with jax.enable_x64():
        cases = [
            (printed(with_a_tolerance, jnp.ones(3)), float, "differs from central differences"),
            (printed(cancelling, jnp.ones(3)), float, "before the next kink"),
            (printed(halved, jnp.ones(3, np.float16)), np.float16, "half precision"),
        ]
    for gradient, dtype, reason in cases:
        with pytest.raises(ValueError, match=reason):
            gradient(np.zeros(3, dtype))


def test_a_second_kink_is_not_crossed_in_single_precision(printed):
    gradient = printed(lambda x: jnp.sum(beside_a_kink(x, 1e-6)), jnp.ones(3))
    np.testing.assert_allclose(gradient(np.zeros(3, np.float32)), 1)
