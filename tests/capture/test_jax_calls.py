"""JAX and Equinox inside a recorded NumPy + mpi4py program."""

import functools
import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import launching
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback
from mpi4py import MPI
from support import assert_gradient, comm, left, line_of, random, rank, right, score

import mpiad
from mpiad import ops


def solver(closure, steps=3):
    u = np.linspace(0.1, 1, 4) + rank
    for _ in range(steps):
        u += 0.1 * (comm.sendrecv(u, right, source=left) - u + np.asarray(closure(u)))
    return score(u)


@jax.jit
def network(w, u):
    return jax.nn.softplus(w * u) * w[0]


def plain(w, u):
    hidden = jnp.tanh(jnp.outer(u, w)).T
    hidden = jnp.where(hidden > 0.7, hidden, -(hidden**2)).at[0].add(w)
    first, *_ = hidden
    return w @ hidden[::-1] / abs(first.sum()) + np.mean(hidden, axis=0)


def looping(w):
    inner = jax.jit(lambda x: jnp.sin(w * x))
    return lambda u: lax.fori_loop(0, 2, lambda _, x: inner(x) + lax.cond(u[0] > 1, *sides(w)), u)


def sides(w):
    return (lambda: w[0]), (lambda: w[1] * w[2])


class Held:
    def __init__(self, w):
        self.layers = [(w, float(w[0]))]

    def apply(self, x):
        return sum(jnp.sum(jnp.cos(w * x)) * b for w, b in self.layers)


class Scaled(eqx.Module):
    w: jax.Array = eqx.field(converter=jnp.asarray)

    def __call__(self, x):
        return jnp.sin(self.w * x).sum()


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, bar: (2 * bar,))

CLOSURES = {
    "jitted": lambda w: functools.partial(network, w),
    "plain": lambda w: functools.partial(plain, w),
    "jitted_closure": lambda w: jax.jit(lambda u: network(w * 2, u)),
    "jitted_partial": lambda w: jax.jit(functools.partial(network, w)),
    "lax": looping,
    "object": lambda w: jax.vmap(Held(w).apply),
    "module": lambda w: eqx.filter_jit(eqx.filter_vmap(Scaled(w))),
    "narrowed": lambda w: lambda u: jnp.float64(w[0]) * u,
    "grad": lambda w: jax.grad(lambda u: jnp.sum(jnp.sin(w * doubled(u)))),
    "tree": lambda w: lambda u: jax.tree.map(np.multiply, {"a": w}, {"a": jnp.sin(u)})["a"],
    "key": lambda w: lambda u: jax.jit(noisy)(w, u, jax.random.key(rank))[0],
}


def noisy(w, u, key):
    key, drawn = jax.random.split(key)
    return w * u * jax.random.normal(drawn, u.shape), key


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CLOSURES)
def test_a_closure_written_in_jax(name):
    with jax.enable_x64(True):
        assert_gradient(lambda w: solver(CLOSURES[name](w)), random(4), replicated=())


@pytest.mark.ranks(3)
def test_results_go_back_to_numpy_python_and_mpi():
    def loss(w):
        y = jnp.sin(w)
        u = np.zeros(6)
        u[1:5] = y
        u[:4] += y
        u[5] = float(y[0]) * y[1].item() + math.exp(y.sum()) + y.tolist()[2]
        u += np.concatenate([y, np.array([y[0], y[3]])]) + np.tanh(y).max()
        if y[0] > 0:
            u *= comm.allreduce(y[2]).astype(float)
        return comm.allreduce(jnp.sum(u**2) + comm.sendrecv(y, right, source=left).at[0].get())

    with jax.enable_x64(True):
        assert_gradient(loss, random(4), replicated=())


def test_what_is_held_fixed_in_jax_stays_fixed():
    def loss(w):
        y = jnp.asarray(w)
        return float(jnp.sum(y * lax.stop_gradient(y) * mpiad.constant(y) * lax.stop_gradient(w)))

    gradient = mpiad.grad(loss)
    for w in np.array([1.0, 2.0]), np.array([3.0, 0.5]):
        np.testing.assert_allclose(gradient(w), w**3)


@pytest.mark.ranks(3)
def test_single_precision_mixes_as_in_the_plain_run_and_is_replayed():
    def loss(w):
        return solver(functools.partial(network, w), steps=40)

    gradient = mpiad.value_and_grad(loss, replicated=())
    with jax.enable_x64(False):
        found = [(w, *gradient(w)) for w in (0.1 * random(4, seed=seed) for seed in range(3))]
        assert found[0][1] == loss(found[0][0])
    assert mpiad.stats(gradient).recorded == 1
    with jax.enable_x64(True):
        w, value, single = found[-1]
        np.testing.assert_allclose(value, loss(w), 1e-5)
        np.testing.assert_allclose(single, mpiad.grad(loss, replicated=())(w), 1e-4)


def test_a_replay_has_no_stale_weights_keys_or_indices():
    frozen = {"w": jnp.ones(3), "scale": np.ones(3)}
    key = jax.random.key(0)

    def loss(x):
        noise = jax.vmap(lambda n: jax.random.normal(key) * frozen["scale"].sum())(jnp.arange(3))
        return float(jnp.sum(frozen["w"] * x * noise)) + x[jnp.argmax(x)]

    def check(x):
        want = frozen["w"] * jax.random.normal(key) * frozen["scale"].sum() + (x == x.max())
        np.testing.assert_allclose(gradient(x), want, 1e-5)

    gradient = mpiad.grad(loss)
    x = np.array([1.0, 2.0, 3.0])
    for _ in range(3):
        check(x)
    assert mpiad.stats(gradient).recorded == 1
    check(x[::-1].copy())
    key = jax.random.key(1)
    check(x)
    frozen["w"] = jnp.arange(3.0)
    check(x)
    for _ in range(2):
        frozen["scale"] += 1
        check(x)


def trained(model):
    return solver(lambda u: jax.vmap(model)(u))


@pytest.mark.ranks(3)
def test_an_equinox_module_is_the_argument_of_a_numpy_solver():
    def in_jax(model):
        def step(u, _):
            return u + 0.1 * (jnp.roll(u, 1, 0) - u + jax.vmap(jax.vmap(model))(u)), None

        u, _ = lax.scan(step, np.linspace(0.1, 1, 4) + np.arange(3)[:, None], length=3)
        weights = np.arange(4) / 5 + np.arange(3)[:, None] / 3 + 1
        return jnp.sum(weights * (u + 0.25) ** 2)

    model = eqx.nn.MLP("scalar", "scalar", 4, 1, jax.nn.silu, key=jax.random.key(0))
    optimiser = optax.sgd(1e-3)
    state = optimiser.init(eqx.filter(model, eqx.is_array))
    gradient = mpiad.grad(trained, replicated=0)
    reference = eqx.filter_jit(eqx.filter_grad(in_jax))
    safe = mpiad.differentiable(trained, replicated=0)
    for _ in range(3):
        found = gradient(model)
        for other in reference(model), eqx.filter_grad(safe)(model):
            for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(other), strict=True):
                np.testing.assert_allclose(a, b, 1e-4, 1e-5)
        updates, state = optimiser.update(found, state)
        model = eqx.apply_updates(model, updates)
    assert mpiad.stats(gradient).recorded == 1


def diffusion(kappa, start):
    u = np.array(start, float)
    for _ in range(3):
        ghost = np.empty(2)
        comm.Sendrecv(u, right, recvbuf=ghost, source=left)
        u += kappa * (ghost - u)
    return score(u)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_differentiates_through_a_numpy_solver(wrap):
    safe = mpiad.differentiable(diffusion, replicated=0)
    outer = wrap(jax.value_and_grad(lambda p, u: 3 * safe(jnp.exp(p), u), (0, 1)))
    start = random(2)
    for p in -1.0, -2.0:
        value, (by_p, by_start) = outer(p, jnp.asarray(start))
        jax.effects_barrier()
        want, (by_kappa, by_u) = mpiad.value_and_grad(diffusion, (0, 1), replicated=0)(
            math.exp(p), start
        )
        np.testing.assert_allclose([value, by_p], [3 * want, 3 * by_kappa * math.exp(p)], 1e-4)
        np.testing.assert_allclose(by_start, 3 * by_u, 1e-4)
    np.testing.assert_allclose(safe(0.5, start), diffusion(0.5, start), 1e-6)


def test_a_function_that_takes_results_out_of_jax_is_recorded():
    def loss(w):
        u = np.ones(2)
        u[:] += jnp.sin(w.at[0].mul(2))
        return u.sum()

    w = jnp.array([0.5, 2.0])
    for gradient in mpiad.grad(loss), jax.grad(mpiad.differentiable(loss)):
        np.testing.assert_allclose(gradient(w), [2 * np.cos(1), np.cos(2)], 1e-5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("objective, share", [(None, 3), ("sum", 3), ("mean", 1), (1, 1)])
def test_mpiad_records_through_a_differentiable_numpy_function(kind, objective, share):
    def energy(p, scale):
        u = np.zeros(2)
        u[:] = scale * p**2
        total = comm.allreduce(u.sum())
        return total if objective is None else u.sum()

    safe = mpiad.differentiable(energy, objective=objective, replicated=0)
    gradient = mpiad.grad(lambda p: 2 * safe(p, scale=comm.rank), replicated=0)
    for p in np.array([[1.0, 2.0], [3.0, 0.5]]):
        np.testing.assert_allclose(gradient(kind(p)), 4 * share * p, 1e-6)


def test_a_differentiable_function_is_not_replayed_with_stale_data():
    scale = np.ones(2)
    gradient = mpiad.grad(mpiad.differentiable(lambda p: comm.allreduce(np.sum(scale * p**2))))
    for _ in range(3):
        scale *= 2
        np.testing.assert_allclose(gradient(np.ones(2)), 2 * scale)


STALE = {}


@jax.jit
def with_baked_weights(u):
    return STALE["w"] * u


def numpy_in_a_closure(w):
    return float(jax.vmap(lambda x: x * np.exp(w).sum())(np.ones(2)).sum())  # <-


def with_a_callback(w):
    return float(jax.jit(lambda x: io_callback(np.sin, x, x))(w).sum())  # <-


def with_ops(w):
    return float(jax.jit(lambda x: ops.allreduce(x, MPI.SUM))(w).sum())  # <-


def of_another_call(w):
    STALE["w"] = w
    return float(with_baked_weights(np.ones(2)).sum())  # <-


@jax.jit
def square_root(a, start):
    return jax.lax.while_loop(lambda y: abs(y * y - a) > 1e-5, lambda y: (y + a / y) / 2, start)


def with_a_warm_solver(x):
    return float(square_root(x[0], 1.0))  # <-


def test_a_while_loop_that_only_counts_is_differentiated():
    def cube(x):
        return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]

    assert mpiad.grad(lambda x: float(jax.jit(cube)(x[0])))(np.array([2.0])) == 12


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (numpy_in_a_closure, "compute with jax.numpy"),
        (with_a_callback, "has effects"),
        (with_ops, "mpiad.ops"),
        (with_a_warm_solver, "its derivative has converged"),
        (of_another_call, "pass weights and keys as arguments"),
    ],
)
def test_what_cannot_be_followed_is_an_error(fn, text):
    STALE["w"] = np.full(2, 7.0)
    with_baked_weights(np.ones(2))
    with pytest.raises(mpiad.LostDerivative, match=f"(?s){line_of(fn)}.*{text}"):
        mpiad.grad(fn)(np.array([1.0, 2.0]))


def test_the_closure_example(tmp_path):
    folder = launching.ROOT / "examples/closure"
    assert not re.search("mpiad|jax", (folder / "front.py").read_text())
    status, output = launching.run(3, folder / "train.py", tmp_path / "picture.png")
    assert status == 0, output
    assert float(re.search(r"within ([\d.]+)%", output)[1]) < 6
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
