"""In less than double precision, the gradient of a value that is read very often is still as good
as NumPy's sum.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import mpiad

COUNT = 1_000_000
TENTH = np.float32(0.1)
FIELD = np.full(COUNT, TENTH)


def gather(x):
    return jnp.sum(x[np.zeros(COUNT, int)] * TENTH)


def product(x):
    return jnp.sum(jnp.dot(jnp.stack([FIELD, FIELD], 1), x)) / 2


def convolution(x):
    return jnp.sum(jnp.convolve(jnp.append(FIELD, TENTH), x, "valid")) / 2


def scan(x):
    return lax.scan(lambda total, _: (total + x[0] * TENTH, None), 0 * x[0], length=COUNT)[0]


def loop(x):
    def step(state):
        return state[0] + 1, state[1] + x[0] * TENTH

    return 10 * lax.while_loop(lambda state: state[0] < COUNT // 10, step, (0, 0 * x[0]))[1]


@pytest.mark.parametrize("fn", [gather, product, convolution, scan, loop])
def test_traced(fn):
    assert_allclose(mpiad.grad(fn)(jnp.ones(2)).sum(), COUNT / 10, rtol=1e-4)


def test_second_order():
    (product,) = mpiad.hvp(lambda x: gather(x * x), (jnp.ones(1),), (jnp.ones(1),))
    assert_allclose(product, COUNT / 5, rtol=1e-4)


def test_a_batch():
    gradients = jax.vmap(mpiad.grad(lambda x: gather(x * x)))(jnp.array([[1.0], [2]]))
    assert_allclose(gradients, [[COUNT / 5], [2 * COUNT / 5]], rtol=1e-4)


def test_a_recorded_loop_in_half_precision():
    def fn(x):
        total = np.zeros(2, np.float32)
        for _ in range(1500):
            total = total + (x * np.float16(0.1)).astype(np.float32)
        return total.sum()

    assert_allclose(mpiad.grad(fn)(np.ones(2, np.float16)), 150, rtol=3e-3)
