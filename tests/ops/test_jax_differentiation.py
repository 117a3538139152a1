"""JAX's own differentiation of mpiad.ops, as programs written for mpi4jax use it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from support import above, below, comm, left, line_of, rank, right, size

import mpiad
from mpiad import ops
from mpiad.runtime import failure

pytestmark = pytest.mark.ranks(3)
both_ways = pytest.mark.parametrize("run", [lambda fn: fn, jax.jit], ids=["eager", "jit"])

EVERYONES = np.linspace(0.2, 1.5, 6, dtype=np.float32).reshape(3, 2)
WEIGHTS = np.array([[1.0], [2.5], [-0.5]], np.float32)


def total(x):
    return ops.allreduce(x, MPI.SUM)  # <-


def advected(x):
    """Three steps along an open chain, each with its own misfit. Rank 0 keeps its ghost."""

    def step(u, _):
        ghost = ops.sendrecv(u, 2 * u, source=below, dest=above, sendtag=rank)
        u = jnp.sin(u * ghost) * ops.allgather(1.0).sum()
        return u, total(WEIGHTS[rank] * u)

    return lax.scan(step, x, length=3)[1].sum(0) ** 2


def serial(everyones):
    def step(u, _):
        u = jnp.sin(u * jnp.concatenate([2 * u[:1], u[:-1]])) * 3
        return u, jnp.sum(WEIGHTS * u, 0)

    return lax.scan(step, everyones, length=3)[1].sum(0) ** 2


def test_reverse_and_forward_mode_agree_with_a_serial_program():
    whole = jax.jacrev(serial)(EVERYONES)
    np.testing.assert_allclose(jax.jacrev(advected)(EVERYONES[rank]), whole[:, rank], 1e-4)
    slope = jax.jit(lambda x: jax.jvp(advected, (x,), (x,))[1])(EVERYONES[rank])
    np.testing.assert_allclose(slope, np.sum(whole * EVERYONES, (1, 2)), 1e-4)


def shifted(x):
    return total(WEIGHTS[rank] * x * ops.sendrecv(x**2, x, source=left, dest=right))


def shifted_serially(everyones):
    return jnp.sum(WEIGHTS * everyones * jnp.roll(everyones**2, 1, 0), 0)


@both_ways
def test_batches_and_second_derivatives(run):
    x, whole = EVERYONES[rank], jax.jacrev(shifted_serially)(EVERYONES)
    # All ranks move their own element of one column together.
    np.testing.assert_allclose(run(jax.jacfwd(shifted))(x), whole.sum(1), 1e-5)
    batched = run(jax.grad(lambda xs: jax.vmap(shifted)(xs).sum()))(jnp.stack([x, 2 * x]))
    np.testing.assert_allclose(batched, [whole[:, rank].sum(0), 4 * whole[:, rank].sum(0)], 1e-5)

    def curvature(fn, x):
        return jax.jvp(jax.grad(lambda x: jnp.sum(fn(x) ** 2)), (x,), (x,))[1]

    found = run(lambda x: curvature(shifted, x))(x)
    np.testing.assert_allclose(found, curvature(shifted_serially, EVERYONES)[rank], 1e-4)


@both_ways
def test_transposing_once_and_twice(run):
    def product(x):
        return total(WEIGHTS[rank] * ops.sendrecv(x, jnp.zeros_like(x), source=left, dest=right))

    def transposed(fn):
        return lambda y: jax.linear_transpose(fn, y)(y)[0]

    y = EVERYONES[0]
    np.testing.assert_allclose(run(transposed(product))(y), WEIGHTS[right] * y, 1e-6)
    found = run(transposed(transposed(product)))(EVERYONES[rank])
    np.testing.assert_allclose(found, np.sum(WEIGHTS * np.roll(EVERYONES, 1, 0), 0), 1e-6)


def test_mpiad_differentiates_a_gradient_that_jax_has_taken():
    def norm(fn, x):
        return jnp.sum(jax.grad(lambda x: jnp.sum(fn(x) ** 2))(x) ** 2)

    found = mpiad.grad(lambda x: norm(shifted, x), objective="sum")(jnp.asarray(EVERYONES[rank]))
    want = jax.grad(lambda x: norm(shifted_serially, x))(EVERYONES)[rank]
    np.testing.assert_allclose(found, want, 1e-4)


def test_a_sum_that_reaches_another_message_is_refused_even_from_a_cache():
    once = jax.jit(total)
    assert jax.grad(once)(1.0) == 1
    with pytest.raises(mpiad.Error, match=f"(?s){line_of(total)}.*earlier allreduce.*mpiad.grad"):
        jax.grad(lambda x: once(once(x)))(1.0)
    with pytest.raises(mpiad.Error, match="earlier allreduce"):
        jax.grad(lambda x: lax.fori_loop(0, 2, lambda _, x: once(x), x))(1.0)


@pytest.mark.parametrize(
    ("fn", "text"),
    [
        (lambda x: (1 + rank) * total(x), "differs from rank to rank"),
        (lambda x: total(x) if rank else 0 * total(x), "differs from rank to rank"),
        (lambda x: x * total(x if rank else 1.0), "disagree"),
        (lambda x: total(mpiad.differentiable(total)(x)), "earlier allreduce"),
        (lambda x: mpiad.differentiable(total)(total(x)), "earlier allreduce"),
        (lambda x: ops.allgather(x).sum(), "mpiad.grad"),
        (lambda x: ops.allreduce(x, MPI.MAX), "mpiad.grad"),
        (lambda x: ops.sendrecv(x, x, MPI.ANY_SOURCE, right), "ANY_SOURCE"),
        (lambda x: ops.sendrecv(x, jnp.zeros(2), left, right).sum(), "shorter than its buffer"),
    ],
    ids=["own", "ignored", "passive", "after", "before", "allgather", "max", "wildcard", "short"],
)
def test_what_one_rank_cannot_get_right_is_an_error_on_all(fn, text):
    with pytest.raises(mpiad.Error, match=text), failure.native_errors():
        jax.grad(fn)(1.0)
    assert comm.allreduce(1) == total(1) == size


@both_ways
def test_a_receiver_that_has_no_derivative_is_an_error_whatever_its_buffer(run):
    """Rank 0 sends to rank 1 alone, so no rank misses a derivative that it should receive."""
    pair = comm.Dup()

    def fn(x):
        source, dest = {0: (MPI.PROC_NULL, 1), 1: (0, MPI.PROC_NULL)}[rank]
        return ops.sendrecv(x, jnp.zeros(8), source, dest, comm=pair)

    if rank == 0:
        jax.block_until_ready(run(lambda x: jax.jvp(fn, (x,), (x,)))(jnp.ones(2)))
    elif rank == 1:
        with pytest.raises(mpiad.Error, match="the sender's call"), failure.native_errors():
            jax.block_until_ready(run(fn)(jnp.ones(2)))
        for _ in ("value", "tangent"):
            pair.Recv(np.empty(8, np.float32), 0)
