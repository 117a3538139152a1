"""jvp, hvp and differentiable, and gradients under JAX's transformations."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from numpy.testing import assert_allclose
from support import above, below, comm, left, line_of, random, rank, right, size, weighted

import mpiad
from mpiad import ops

front_ends = pytest.mark.parametrize("xp", [np, jnp], ids=["recorded", "traced"])


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def recorded_field(x, k):
    for _ in range(6):
        ghost = x**2
        comm.Sendrecv(x[:2] * k, above, recvbuf=ghost, source=below)
        x = np.sin(ghost) + comm.allreduce(x[0], MPI.PROD) / 9 + comm.allreduce(x[1], MPI.MAX) / 9
    return x


def traced_field(x, k):
    def step(state):
        count, x = state
        ghost = ops.sendrecv(x[:2] * k, x**2, below, above)
        return count + 1, jnp.sin(ghost) + ops.allreduce(x[0], MPI.PROD) / 9 + ops.allreduce(
            x[1], MPI.MAX
        ) / 9

    return jax.lax.while_loop(lambda state: state[0] < 6, step, (0, x))[1]


def loss(x, k):
    if isinstance(x, jax.Array):
        return ops.allreduce(weighted(traced_field(x, k)), MPI.SUM)
    return comm.allreduce(weighted(recorded_field(x, k)))


@pytest.mark.ranks(3)
@front_ends
def test_jvp(xp):
    x, v, h = random(3), random(3, seed=1), 1e-6
    y, y_dot = mpiad.jvp(
        recorded_field if xp is np else traced_field, (xp.asarray(x), 0.7), (v, 2.0)
    )
    assert type(y_dot) is type(y)
    assert_allclose(y, recorded_field(x, 0.7))
    ahead, behind = (recorded_field(x + s * v, 0.7 + 2 * s) for s in (h, -h))
    assert_allclose(y_dot, (ahead - behind) / (2 * h), rtol=1e-5, atol=1e-8)


@pytest.mark.ranks(3)
@front_ends
def test_hvp(xp):
    x, v, h = random(3), random(3, seed=1), 1e-6
    products = mpiad.hvp(loss, (xp.asarray(x), 0.7), (v, 2.0), replicated=1)
    ahead, behind = (
        mpiad.grad(loss, (0, 1), replicated=1)(x + s * v, 0.7 + 2 * s) for s in (h, -h)
    )
    for product, a, b in zip(products, ahead, behind):
        assert_allclose(product, (a - b) / (2 * h), rtol=1e-5, atol=1e-7)


@pytest.mark.ranks(3)
def test_hvp_of_a_product_with_a_zero_factor():
    assert mpiad.hvp(lambda s: comm.allreduce(s, MPI.PROD), ([2.0, 0.0, 5.0][rank],), (1.0,)) == (
        [5, 7, 2][rank],
    )


def test_hvp_through_a_custom_vjp_that_does_not_communicate():
    cube = jax.custom_vjp(lambda x: lax.stop_gradient(x) ** 3)
    cube.defvjp(lambda x: (cube(x), x), lambda x, bar: (3 * x**2 * bar,))
    assert mpiad.hvp(jax.jit(lambda x: ops.allreduce(cube(x), MPI.SUM) ** 2), (2.0,), (1.0,)) == (
        30 * 2**4,
    )


def test_a_lost_derivative_is_an_error_in_forward_mode_even_at_a_minimum():
    cbrt = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("cbrt", ctypes.CDLL(None)))

    def fn(x):
        return (cbrt(x) - 1) ** 2 + x  # <-

    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.jvp(fn, (2.0,), (1.0,))
    with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
        mpiad.hvp(fn, (1.0,), (1.0,))


@pytest.mark.ranks(3)
def test_jit_and_vmap_over_a_gradient():
    gradient = mpiad.value_and_grad(loss, (0, 1), replicated=1)
    batch = random(2, 3)
    expected = [jax.tree.leaves(gradient(x, 0.7)) for x in batch]
    jitted = jax.jit(gradient)
    for x, wanted in zip(batch, expected):
        jax.tree.map(assert_allclose, jax.tree.leaves(jitted(x, 0.7)), wanted)
    for got, *wanted in zip(
        jax.tree.leaves(jax.vmap(gradient, (0, None))(jnp.asarray(batch), 0.7)), *expected
    ):
        assert_allclose(got, wanted)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("objective", "value", "gradient"), [("mean", 14 / 3, 2 / 3), (1, 4, 2), (None, 4, 2)]
)
def test_objectives_under_jit(objective, value, gradient):
    def fn(x):
        return None if objective is None and rank != 1 else x**2

    got = jax.jit(mpiad.value_and_grad(fn, objective=objective))(1.0 + rank)
    assert_allclose(got, (value, gradient * (1 + rank) * (objective == "mean" or rank == 1)))


@pytest.mark.ranks(3)
def test_a_rank_with_no_arrays_under_jit():
    gradient = mpiad.grad(
        lambda weights: ops.allreduce(sum(weights, 0.0), MPI.SUM) ** 2, objective=0
    )
    assert jax.jit(gradient)([1.0] * rank) == [6] * rank


@pytest.mark.ranks(2)
def test_an_ambiguous_objective_is_refused_under_jit():
    with pytest.raises(Exception, match="objective="):
        jax.jit(mpiad.grad(lambda x: x**2))(1.0).block_until_ready()
    assert jax.jit(mpiad.grad(lambda x: x**2, objective="sum"))(1.0) == 2


@pytest.mark.ranks(3)
def test_short_messages_under_vmap_of_the_calls_themselves():
    def fn(x, old):
        return ops.sendrecv(x, old, left, right), ops.allgather(x)

    batch = np.arange(8.0).reshape(4, 2)
    got, everyone = jax.vmap(fn, (0, None))(jnp.asarray(batch + rank), -jnp.ones(3))
    assert got.tolist() == [[*(row + left), -1] for row in batch]
    assert everyone.tolist() == [[list(row + owner) for owner in range(size)] for row in batch]


@pytest.mark.ranks(3)
def test_a_peer_that_is_not_under_vmap_sees_the_batch_as_a_first_axis():
    def fn(x):
        return (
            ops.sendrecv(x, x, left, right),
            ops.allreduce(x, MPI.SUM),
            ops.bcast(x, 1),
            ops.allgather(x),
        )

    batch = np.arange(24.0).reshape(4, 3, 2)
    mapped = [
        fn,
        jax.vmap(fn, out_axes=(0, 0, 0, 1)),
        jax.vmap(jax.vmap(fn, out_axes=(0, 0, 0, 1)), out_axes=(0, 0, 0, 1)),
    ]
    expected = batch + left, 3 * batch + 3, batch + 1, np.stack([batch, batch + 1, batch + 2])
    jax.tree.map(assert_allclose, jax.jit(mapped[rank])(batch + rank), expected)


def test_a_message_that_does_not_divide_into_the_batch_is_refused():
    ops.free(ops.isend(jnp.ones(3), 0))
    with pytest.raises(mpiad.Error, match=r"jax\.vmap of 2"):
        jax.vmap(ops.recv)(jnp.ones((2, 4)))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_differentiable(wrap):
    def local_loss(model, x):
        return jnp.sum(model["activation"](model["weights"] * ops.sendrecv(x, x, left, right)))

    safe, data = (
        mpiad.differentiable(local_loss, objective="sum", replicated=0),
        1.0 + np.arange(size),
    )

    def outer(weights):
        return safe({"weights": 2 * weights, "activation": jnp.sin}, jnp.array([data[rank]])) ** 2

    expected = jax.value_and_grad(lambda weights: jnp.sum(jnp.sin(2 * weights * data)) ** 2)(0.3)
    assert_allclose(wrap(jax.value_and_grad(outer))(0.3), expected)
    assert_allclose(wrap(outer)(0.3), expected[0])


def product(x):
    return x * ops.sendrecv(x, x, left, right)


# The objective is x0 * x2. With the ranks at 2, 3 and 4, its gradient is 4, 0, 2.
safe_product = mpiad.differentiable(product, objective=0)
CONSTRUCTS = {
    "eager": lambda fn: fn,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda fn: lambda x: lax.cond(x > 0, fn, lambda x: x, x),
    "map": lambda fn: lambda x: lax.map(fn, jnp.stack([x, x])).mean(),
    "vmap": lambda fn: lambda x: jax.vmap(fn)(jnp.stack([x, x])).mean(),
    # Only on rank 0 does the argument change from step to step, so JAX could take the others' call
    # out of the loop.
    "scan": lambda fn: (
        lambda x: lax.scan(lambda y, _: (y + 0.0, fn(x if rank else y)), x, length=2)[1].mean()
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_differentiable_where_one_rank_ignores_the_result(construct):
    def outer(x):
        return (5 * safe_product(x), 0.0)[rank == 2]

    wrap = CONSTRUCTS[construct]
    whole = (
        (lambda x: (5 * wrap(safe_product)(x), 0.0)[rank == 2])
        if construct == "checkpoint"
        else wrap(outer)
    )
    assert jax.grad(whole)(2.0 + rank) == [20, 0, 10][rank]


@pytest.mark.ranks(3)
def test_differentiable_where_one_rank_takes_no_gradient():
    assert (safe_product if rank == 1 else jax.grad(safe_product))(2.0 + rank) == [4, 8, 2][rank]


@pytest.mark.ranks(3)
def test_differentiable_refuses_cotangents_that_disagree():
    with pytest.raises(mpiad.Error, match=r"1\.0 on rank 0 and 2\.0 on rank 1"):
        jax.grad(lambda x: (1 + rank) * safe_product(x))(2.0 + rank)


@pytest.mark.ranks(3)
def test_differentiable_under_mpiads_own_derivatives():
    x, gradient = jnp.array(2.0 + rank), [4, 0, 2][rank]
    assert mpiad.grad(safe_product)(x) == gradient
    assert mpiad.grad(lambda x: (1 + rank) * safe_product(x), objective="sum")(x) == 6 * gradient
    assert mpiad.hvp(safe_product, (x,), (1.0 + rank,)) == ([3, 0, 1][rank],)
    shared = mpiad.differentiable(lambda w: (1 + rank) * w, objective="sum", replicated=0)
    assert mpiad.grad(shared, replicated=0)(jnp.array(1.0)) == 6


@pytest.mark.ranks(3)
def test_differentiable_with_closures_keywords_and_static_floats():
    def outer(a, b):
        def fn(power, *, factor):
            return ops.allreduce(a ** int(power) * factor, MPI.SUM)

        return mpiad.differentiable(fn)(2.0, factor=b)

    assert jax.grad(outer, (0, 1))(1.0 + rank, 3.0) == (6 * (1 + rank), (1 + rank) ** 2)
    assert mpiad.differentiable(lambda: ops.allreduce(1.0, MPI.SUM))() == size


@pytest.mark.ranks(3)
def test_an_argument_that_enters_the_result_without_its_derivative():
    def fn(w, labels):
        return ops.allreduce(w, MPI.SUM) * lax.stop_gradient(labels)

    with pytest.raises(mpiad.Error, match="different functions"):
        mpiad.grad(fn, (0, 1))(jnp.array(0.0), jnp.array(1.0 + rank))
    assert mpiad.grad(fn, (0, 1))(jnp.array(0.0), jnp.array(2.0)) == (2, 0)


def summed(backward):
    fn = jax.custom_vjp(lambda x: ops.allreduce(x, MPI.SUM))
    fn.defvjp(lambda x: (fn(x), None), lambda _, bar: (backward(bar),))
    return fn


@pytest.mark.ranks(3)
def test_a_custom_rule_that_keeps_the_cotangent_to_itself_needs_an_objective():
    with pytest.raises(mpiad.Error, match="objective="):
        mpiad.grad(summed(lambda bar: bar))(jnp.array(1.0))


@pytest.mark.ranks(3)
def test_hvp_through_a_custom_rule_that_communicates():
    fn = summed(lambda bar: ops.allreduce(bar, MPI.SUM))
    assert mpiad.hvp(lambda x: fn(x**2) ** 2, (jnp.array(1.0 + rank),), (1.0,)) == (
        4 * 14 + 8 * 6 * (1 + rank),
    )


def test_hvp_through_a_solver_with_a_custom_rule_that_communicates_is_an_error():
    @jax.custom_vjp
    def root(a):
        total = ops.allreduce(a, MPI.SUM)

        def step(y):
            return (y + total / y) / 2

        return lax.while_loop(lambda y: abs(y * y - total) > 1e-9, step, 1.0)  # <-

    root.defvjp(lambda a: (root(a),) * 2, lambda y, bar: (ops.allreduce(bar / (2 * y), MPI.SUM),))
    with pytest.raises(mpiad.Error, match=rf"(?s){line_of(root.fun)}.*two gradients"):
        mpiad.hvp(lambda a: root(a) ** 4, (jnp.array(1.0),), (1.0,))


@pytest.mark.ranks(3)
def test_a_custom_rule_that_communicates_only_backwards():
    weights = np.array([1.0, 2.0])
    scaled = jax.custom_vjp(lambda x: weights * x)
    scaled.defvjp(
        lambda x: (scaled(x), None), lambda _, bar: (ops.allreduce(weights * bar, MPI.SUM),)
    )

    def fn(x):
        # Rank 1 ignores its result, and must run the rule all the same.
        return (jax.jit(scaled)(x).sum(), 0.0)[rank == 1]

    assert mpiad.grad(fn, objective="sum")(jnp.ones(2)).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: mpiad.jvp(abs, 1.0, 1.0), r"Write \(x,\)"),
        (lambda: mpiad.jvp(abs, (1.0,), (1.0, 2.0)), "structure"),
        (lambda: mpiad.hvp(abs, (1.0,), (np.ones(2),)), "Pass one like the primal"),
        (lambda: jax.grad(mpiad.grad(jnp.sin))(1.0), "mpiad.hvp"),
        (lambda: jax.jvp(mpiad.differentiable(jnp.sin), (1.0,), (1.0,)), "Use mpiad.jvp"),
        (
            lambda: jax.grad(jax.checkpoint(lambda x: (safe_product(x), 0.0)[1]))(1.0),
            "ignores the result",
        ),
        (
            lambda: jax.vmap(lambda to: ops.send(1.0, to))(jnp.zeros(2, int)),
            "only the data may vary",
        ),
    ],
)
def test_bad_input(call, text):
    with pytest.raises(
        mpiad.Error, match=rf"(?s)rank 0, test_modes.py:{call.__code__.co_firstlineno}\b.*{text}"
    ):
        call()


def test_jaxs_high_level_primitives_inside_a_jitted_gradient():
    def fn(x):
        return ops.allreduce(jnp.interp(x, jnp.arange(3.0), jnp.arange(3.0) ** 2), MPI.SUM)

    assert jax.jit(mpiad.grad(fn))(1.5) == jax.jit(jax.grad(mpiad.differentiable(fn)))(1.5) == 3
