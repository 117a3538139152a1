"""Functions of whole arrays, and JAX's own functions, at the values where the usual rules fail."""

import itertools
import math

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
from interpreting import quickly
from numpy.testing import assert_allclose
from support import random

import mpiad

front_ends = pytest.mark.parametrize("xp", [np, jnp], ids=["recorded", "traced"])


@pytest.fixture(autouse=True)
def _settings():
    with jax.enable_x64(True), np.errstate(all="ignore"):
        yield


def special(xp):
    return scipy.special if xp is np else jax.scipy.special


def test_quotients_whose_divisors_square_overflows():
    def logistic(xp, x):
        return xp.sum(xp.exp(x) / (1 + xp.exp(x)))

    x = np.array([0, 50], np.float32)
    for xp in (np, jnp):
        assert_allclose(
            mpiad.grad(lambda x, xp=xp: logistic(xp, x))(xp.asarray(x)), [0.25, 0], atol=1e-6
        )


def cofactors(a):
    minors = [np.delete(np.delete(a, i, 0), j, 1) for i, j in np.ndindex(a.shape)]
    return (-1) ** np.indices(a.shape).sum(0) * np.linalg.det(minors).reshape(a.shape)


@front_ends
@quickly()
def test_determinants_of_every_rank(xp):
    low = random(4, 2) @ random(2, 4, seed=1)
    large = np.array(
        [
            np.diag([0.0, 1, 2, 3]),
            np.eye(4, k=1),
            np.diag([0.0, 2, 0, 3]),
            low,
            0 * low,
            random(4, 4),
        ]
    )
    stacks = [large, large[:, :3, :3], large[:, :2, :2]]
    directions = [random(*stack.shape, seed=2) for stack in stacks]

    def fn(stacks):
        return xp.sum(xp.concatenate([*map(xp.linalg.det, stacks)]))

    given = list(map(xp.asarray, stacks))
    found = mpiad.grad(fn)(given), mpiad.hvp(fn, (given,), (directions,))[0]
    for a, v, gradient, product in zip(
        *(itertools.chain(*x) for x in (stacks, directions, *found))
    ):
        assert_allclose(gradient, cofactors(a), atol=1e-12)
        assert_allclose(
            product, (cofactors(a + 1e-5 * v) - cofactors(a - 1e-5 * v)) / 2e-5, atol=1e-7
        )


@front_ends
def test_logsumexp_with_a_zero_weight(xp):
    a, b = np.array([1.0, 2.0, 0.5]), np.array([1, 0, 0.5])
    slopes = np.exp(a) / (b @ np.exp(a))

    def fn(b):
        return special(xp).logsumexp(a, b=b)

    assert_allclose(mpiad.grad(fn)(xp.asarray(b)), slopes)
    assert_allclose(mpiad.hvp(fn, (xp.asarray(b),), (a,))[0], -slopes * (slopes @ a), rtol=1e-6)


@front_ends
def test_impossible_events_have_no_slope(xp):
    def fn(x):
        logs = x + np.array([-np.inf, 0])
        counts = np.array([0.0, 3])
        return xp.sum(xp.exp(xp.logaddexp(logs, 2 * logs)) + special(xp).xlogy(counts, x))

    x = xp.array([0.0, 1])
    assert_allclose(mpiad.grad(fn)(x), [0, math.e + 2 * math.e**2 + 3])
    assert_allclose(mpiad.hvp(fn, (x,), (np.ones(2),))[0], [0, math.e + 4 * math.e**2 - 3])


@front_ends
def test_heaviside_gives_its_second_argument_at_zero(xp):
    gradient = mpiad.grad(
        lambda h: xp.sum(xp.heaviside(np.array([-1.0, 0, 1]), h) * np.arange(1, 4))
    )
    assert_allclose(gradient(xp.full(3, 0.5)), [0, 2, 0])


@front_ends
def test_all_pairwise_distances(xp):
    def fn(x):
        offsets = x[:, None] - x
        return xp.sum(xp.linalg.norm(offsets, axis=-1) + xp.hypot(offsets[..., 0], offsets[..., 1]))

    x = random(3, 2)
    offsets = x[:, None] - x
    expected = 4 * np.nansum(offsets / np.linalg.norm(offsets, axis=-1, keepdims=True), 1)
    assert_allclose(mpiad.grad(fn)(xp.asarray(x)), expected, rtol=1e-6)


METHODS = [
    "averaged_inverted_cdf",
    "closest_observation",
    "hazen",
    "higher",
    "interpolated_inverted_cdf",
    "inverted_cdf",
    "linear",
    "lower",
    "median_unbiased",
    "midpoint",
    "nearest",
    "normal_unbiased",
    "weibull",
]


@quickly()
def test_quantiles_by_every_method_pick_the_elements_that_numpy_picks():
    q, holes = np.array([0, 0.25, 1 / 3, 0.5, 0.9, 1]), np.where(np.eye(2, 4), np.nan, 0)

    def quantiles(x, method):
        return [
            np.quantile(x, q, 1, method=method),
            np.nanpercentile(x + holes, 100 * q, method=method)[:, None],
        ]

    def fn(x):
        return np.concatenate([*itertools.chain(*map(quantiles, [x] * len(METHODS), METHODS))], 1)

    x, v = np.array([[1.0, 2, 3, 5], [7, 4, 6, 0]]), random(2, 4)
    assert_allclose(mpiad.jvp(fn, (x,), (v,))[1], (fn(x + v / 8) - fn(x)) * 8, atol=1e-12)


def test_jaxs_functions_keep_their_meaning_under_vmap():
    """A batch may lie along any axis of such a call."""
    a, b = random(3, 3), random(3, seed=1)

    def fn(a, b):
        across = jax.vmap(jnp.logaddexp, (1, 0))(a, b) + jax.vmap(jnp.logaddexp, (0, 0))(a, b) ** 2
        stack = a[..., None] * b + jnp.eye(3)[..., None]
        return (
            jnp.sum(across * b) + b @ jax.vmap(jnp.linalg.det, 2)(stack) + jax.grad(jnp.sinc)(b[0])
        )

    for got, expected in zip(
        mpiad.grad(fn, (0, 1))(jnp.array(a), jnp.array(b)), jax.jit(jax.grad(fn, (0, 1)))(a, b)
    ):
        assert_allclose(got, expected)
