"""The loops of generated derivatives: their checkpoints within `memory=`, and what they carry."""

import numba
import numpy as np
import pytest
from support import assert_gradient, random, weighted

import mpiad


@numba.njit
def leapfrog(u, source, speed, end):
    """It lies in a branch, makes its arrays anew, and ends with a loop that swaps and overwrites
    what it has read.
    """
    if end < 0:
        return 0.0
    old, time, energy = u, 0, 0.0
    while time < end:
        new = np.zeros(len(u))
        for i in range(1, len(u) - 1 - time % 3):
            new[i] = (
                0.7 * u[i] - 0.2 * old[i] + speed * u[i - 1] * u[i + 1] + source[i] * source[i - 1]
            )
        old, u, energy, time = u, new, 0.99 * energy + speed * new[3] ** 2, time + 1
    for step in range(600, 0, -3):
        old[step % 7] = np.sin(source[step % 5] + u[step % 11])
        old, source = source, old
    return energy * old[2]


def test_loops_are_checkpointed_or_refused():
    def fn(u, source, speed):
        return leapfrog(u, source, speed, 300) + weighted(source)

    assert_gradient(fn, *(args := (random(12), random(12, seed=1) / 4, 0.01)))

    def gradient(budget):
        return np.hstack(mpiad.grad(fn, (0, 1, 2), memory=budget)(*map(np.copy, args)))

    for budget in (60_000, 12_000):
        np.testing.assert_allclose(gradient(budget), gradient(10**9), rtol=1e-11)
    with pytest.raises(mpiad.Error, match="leapfrog would store more than the 2,000 bytes"):
        gradient(2_000)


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
