"""The loops of generated derivatives: their checkpoints within `memory=`, and what they carry."""

import numba
import numpy as np
import pytest
from kernels import jacobi
from support import assert_gradient, random, weighted

import mpiad


def assert_checkpointed(fn, budgets, *args):
    everything = tuple(range(len(args)))
    expected = mpiad.grad(fn, everything)(*map(np.copy, args))
    for budget in budgets:
        for ours, theirs in zip(mpiad.grad(fn, everything, memory=budget)(*map(np.copy, args)), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-11)


def test_a_time_loop_fits_or_is_refused():
    def fn(u, rate):
        return weighted(jacobi(u, rate, 401))

    assert_checkpointed(fn, (1_000_000, 200_000, 70_000), random(20, 20), 1e-4)
    with pytest.raises(mpiad.Error, match="jacobi would store more than the 20,000 bytes"):
        mpiad.grad(fn, (0, 1), memory=20_000)(random(20, 20), 1e-4)


@numba.njit
def leapfrog(u, source, speed, end):
    """It lies in a branch, makes its arrays anew, and ends with a loop that overwrites what the first has read."""
    if end < 0:
        return 0.0
    old, time, energy = u, 0, 0.0
    while time < end:
        new = np.zeros(len(u))
        for i in range(1, len(u) - 1 - time % 3):
            new[i] = 0.7 * u[i] - 0.2 * old[i] + speed * u[i - 1] * u[i + 1] + source[i] * source[i - 1]
        old, u, energy, time = u, new, 0.99 * energy + speed * new[3] ** 2, time + 1
    for step in range(600, 0, -3):
        source[step % 7] = np.sin(source[step % 5] + u[step % 11])
    return energy * old[2]


def test_loops_of_other_kinds():
    def fn(u, source, speed):
        return leapfrog(u, source, speed, 300) + weighted(source)

    assert_gradient(fn, *(args := (random(12), random(12, seed=1) / 4, 0.01)))
    assert_checkpointed(fn, (40_000, 12_000), *args)


@numba.njit
def products(x, seed):
    running = 1.0
    for i in range(len(x)):
        running *= seed * x[i]
        x[i] = running
    return seed, seed * x[0]


def test_a_carry_that_only_its_loop_reads():
    def fn(x, seed):
        return weighted(*products(x, seed), x)

    x_bar, seed_bar = mpiad.grad(fn, (0, 1))(x := random(4), 0.5)
    assert mpiad.jvp(fn, (x, 0.5), (np.ones(4), 1.0))[1] == pytest.approx(x_bar.sum() + seed_bar)
