"""JAX's primitives and control flow as printed NumPy.

The cases share one module, but each has its own arguments.
"""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import random

import mpiad

ROWS = np.array([2, 0, 2])


@jax.custom_jvp
def softened(x):
    return jnp.log1p(jnp.exp(x))


softened.defjvp(
    lambda primals, tangents: (softened(*primals), jax.nn.sigmoid(*primals) * tangents[0])
)


def swapping(a, v):
    """Views, copies and buffers that change places, all of which an update in place could get
    wrong.
    """

    def step(carry, n):
        u, w, row = carry
        updated = lax.switch(
            n % 3, [lambda: w.at[1:].add(u[:-1] * row), lambda: u, lambda: w.at[n % 2].set(w[2])]
        )
        return (updated, u, u[0]), updated.T[1] * row

    (u, w, _), rows = lax.scan(step, (a, a, v), jnp.arange(5), reverse=True)
    return u * w + rows.sum(0)


def until_small(a, v):
    return lax.while_loop(
        lambda x: x[0].sum() > 0.5, lambda x: x.at[0].multiply(v / 3) + x[::-1] / 50, a
    )


def position(v):
    return (4 * v).astype(int) - 2  # Some lie outside.


CASES = {
    "elementwise": lambda a, v: (
        jnp.arctan2(a, v) ** v / jnp.sqrt(v) - jnp.clip(a, 0.8, v) % 0.3 + lax.erf(a)
    ),
    "complex": lambda a, v: (
        jnp.abs(jnp.fft.fft(a * jnp.exp(1j * v))) + jnp.fft.irfft(jnp.fft.rfft(v) ** 2, 3)
    ),
    "reductions": lambda a, v: (
        a.max(0) * jnp.cumsum(v) + lax.cummax(v, reverse=True) + a.argmin(1) * v.prod()
    ),
    "order": lambda a, v: jnp.sort(a, 0) + lax.top_k(v, 2)[0][1],
    "padding": lambda a, v: (
        lax.pad(a, v[0], [(-1, 2, 1), (1, -2, 0)])[::2] @ jnp.concatenate([v[2:], v[:1]])
    ),
    "gather": lambda a, v: (
        a.at[ROWS, position(v)].get(mode="clip")
        + a[:, ROWS]
        + a.at[position(v)].get(mode="fill", fill_value=2)
    ),
    "scatter": lambda a, v: (
        a.at[ROWS].add(v).at[position(v), ROWS].max(v).at[position(v[0])].set(v**2)
    ),
    "windows": lambda a, v: (
        lax.dynamic_update_slice(a, v[None, :2] ** 2, position(v[:2])) + jnp.convolve(v, v, "same")
    ),
    "products": lambda a, v: jnp.einsum("ij,ik,k->ij", a, a.T, v) + jnp.outer(v, a[0]) + v @ a,
    "solves": lambda a, v: jnp.linalg.solve(a + 2 * jnp.eye(3), v) + jnp.linalg.eigvalsh(a + a.T),
    "custom_jvp": lambda a, v: softened(a) * jax.random.normal(jax.random.key(0), (3,)) * v,
    "own_slopes": lambda a, v: (
        jnp.sinc(a) * jnp.logaddexp(a, v) / jnp.tanh(v) + jnp.linalg.det(a) * jnp.arcsinh(v)
    ),
    "scan_and_cond": swapping,
    "while": until_small,
}


def total(name, a, v):
    result = CASES[name](a, v)
    return jnp.sum(result * np.linspace(1, 2, result.size).reshape(result.shape))


def inputs(seed):
    return random(3, 3, seed=seed), random(3, seed=seed)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each case's slope from the module and from central differences, at other arguments than it
    was printed for.
    """
    path, direction = tmp_path_factory.mktemp("emit") / "adjoint.py", [x - 1 for x in inputs(2)]
    with jax.enable_x64():
        each = jax.jit(lambda args: {name: total(name, *args[name]) for name in CASES})
        mpiad.adjoint_source(
            jax.jit(lambda args: sum(each(args).values())), dict.fromkeys(CASES, inputs(0))
        ).save(path)
        ahead, behind = (
            each(dict.fromkeys(CASES, tuple(x + h * dx for x, dx in zip(inputs(1), direction))))
            for h in (1e-6, -1e-6)
        )
        differences = {name: float(ahead[name] - behind[name]) / 2e-6 for name in CASES}
    _, gradients = runpy.run_path(str(path))["value_and_grad"](dict.fromkeys(CASES, inputs(1)))
    return {
        name: (sum(map(np.vdot, gradients[name], direction)), differences[name]) for name in CASES
    }


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_equals_central_differences(name, results):
    np.testing.assert_allclose(*results[name], rtol=1e-6)
