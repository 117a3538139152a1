"""Kernels that draw from numba's own random generators."""

import random as pythons
from random import gauss

import numba
import numpy as np
import pytest
from support import assert_gradient, random, weighted

import mpiad


@numba.njit
def seed(number):
    np.random.seed(number)
    pythons.seed(number)


@numba.njit
def next_draws():
    return np.random.normal(), pythons.random()


@numba.njit
def langevin(x, drift, noise, steps):
    for _ in range(steps):
        np.random.random()  # Nothing reads it, yet it moves the generator on.
        for i in range(len(x)):
            x[i] += np.random.normal(-drift * np.sin(x[i]), noise)
    return x.sum() * pythons.uniform(drift, 2 * noise)


@numba.njit
def assorted(x, rate):
    np.random.seed(3)
    picked = np.random.choice(x, 3) * np.random.uniform(0.5, rate, size=3) + np.random.rand(3)
    np.random.shuffle(x)
    waiting = np.random.exponential(rate) + np.random.gamma(2.5, rate) + np.random.poisson(3.0)
    return picked.sum() * waiting + x[np.random.randint(0, 4)] * np.random.lognormal(rate, x[0])


def simulated(x, drift, noise, steps=3):
    seed(7)
    return langevin(x, drift, noise, steps) + langevin(x, noise, drift, steps) * weighted(x)


def test_the_derivative_is_along_the_path_of_the_draws(generated):
    args = random(4), 0.3, 0.2
    assert_gradient(simulated, *args)
    plain, then = simulated(*map(np.copy, args[:1]), *args[1:]), next_draws()
    value, bar = mpiad.value_and_grad(simulated, 1)(random(4), *args[1:])
    assert (value, next_draws()) == (plain, then)
    slope = mpiad.jvp(lambda drift: simulated(random(4), drift, 0.2), (0.3,), (1.0,))[1]
    assert slope == pytest.approx(bar)


def test_checkpoints_draw_the_same_numbers(generated):
    full, tight = (
        mpiad.grad(simulated, memory=budget)(random(20), 0.03, 0.02, 400)
        for budget in (10**9, 60_000)
    )
    np.testing.assert_allclose(tight, full, rtol=1e-11)


def test_many_distributions(generated):
    assert_gradient(lambda x, rate: assorted(x, rate) * weighted(x), random(4), 0.9)


@numba.njit
def jittered(x):
    return x * gauss(0.0, 1.0)


@pytest.mark.parametrize("fn", [jittered, lambda x: x * jittered(1.0)], ids=["active", "passive"])
def test_every_call_draws_anew(generated, fn):
    seed(1)
    expected = [jittered(1.0) for _ in range(3)]
    seed(1)
    gradient = mpiad.grad(fn)
    assert [gradient(2.0) for _ in range(3)] == pytest.approx(expected)


def test_draws_in_a_kernel_that_is_recorded_as_python():
    @numba.njit
    def keyed(x):
        return {0: x * np.random.normal()}[0] * x

    seed(2)
    expected, then = keyed(1.0), next_draws()
    seed(2)
    assert (mpiad.grad(keyed)(0.5), next_draws()) == (pytest.approx(expected), then)


def test_draws_on_several_threads_are_lost():
    @numba.njit(parallel=True)
    def scattered(x):
        total = 0.0
        for i in numba.prange(len(x)):
            total += x[i] * np.random.random()
        return total

    with pytest.raises(mpiad.LostDerivative):
        mpiad.grad(scattered)(np.zeros(3))
