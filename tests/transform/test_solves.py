"""Linear solves that communicate, against dense solves on one rank."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg, gmres
from mpi4py import MPI
from numpy.testing import assert_allclose
from support import comm, left, line_of, random, rank, right, size

import mpiad
from mpiad import ops


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def total(x):
    return ops.allreduce(x, MPI.SUM)  # <-


def everyones(x):
    return jnp.array(comm.allgather(np.asarray(x)))


def distributed_cg(matvec, b):
    def step(state):
        x, r, p, square = state
        product = matvec(p)
        alpha = square / total(p @ product)
        r = r - alpha * product
        return x + alpha * p, r, r + (new := total(r @ r)) / square * p, new

    start = total(b @ b)
    return lax.while_loop(lambda state: state[3] > 1e-24 * start, step, (0 * b, b, b, start))[0]


def ring(d, v, skew=1.0):
    low, high = ops.sendrecv(v[-1:], v[:1], left, right), ops.sendrecv(v[:1], v[:1], right, left)
    return (2 + d) * v - jnp.concatenate([low, v[:-1]]) - skew * jnp.concatenate([v[1:], high])


@jax.jit
def replicated(a, b, guess):
    x = cg(lambda v: b[0] ** 2 * v + v + total(a.T @ (a @ v)), b, guess, tol=1e-12)[0]
    return jnp.sum(jnp.sin(x + rank))


def dense_replicated(stack, b):
    x = jnp.linalg.solve((1 + b[0] ** 2) * jnp.eye(3) + jnp.einsum("rki,rkj->ij", stack, stack), b)
    return sum(jnp.sum(jnp.sin(x + owner)) for owner in range(size)), x


@jax.jit
def distributed(d, b):
    x = lax.custom_linear_solve(lambda v: ring(d, v), b, distributed_cg, symmetric=True)
    return jnp.sum((x - rank) ** 2 * (rank != 1))


def dense_distributed(ds, bs):
    shift = jnp.roll(jnp.eye(ds.size), 1, 0)
    x = jnp.linalg.solve(jnp.diag(2 + ds.ravel()) - shift - shift.T, bs.ravel()).reshape(ds.shape)
    owners = jnp.arange(size)[:, None]
    return jnp.sum((x - owners) ** 2 * (owners != 1))


@pytest.mark.ranks(3)
def test_cg_on_a_system_that_all_ranks_hold_even_where_it_stops_at_once():
    a, b = jnp.asarray(random(2, 3)), jnp.array([0.5, -1.0, 2.0])
    gradient = mpiad.grad(replicated, (0, 1), objective="sum", replicated=1)
    dense = jax.jit(jax.grad(dense_replicated, (0, 1), has_aux=True))
    for rhs, is_warm in (b, False), (b, True), (0 * b, False):
        (a_bars, b_bar), x = dense(everyones(a), rhs)
        jax.tree.map(
            lambda *pair: assert_allclose(*pair, atol=1e-10),
            gradient(a, rhs, is_warm * x),
            (a_bars[rank], b_bar),
        )


@pytest.mark.ranks(3)
def test_second_order_through_cg():
    primals, dots = (
        (jnp.asarray(random(2, 3)), jnp.ones(3)),
        (random(2, 3, seed=1), jnp.arange(3.0)),
    )
    products = mpiad.hvp(
        lambda a, b: replicated(a, b, 0 * b), primals, dots, objective="sum", replicated=1
    )
    dense = jax.grad(lambda *args: dense_replicated(*args)[0], (0, 1))
    _, (a_dots, b_dot) = jax.jit(lambda *pair: jax.jvp(dense, *pair))(
        *((everyones(a), b) for a, b in (primals, dots))
    )
    jax.tree.map(assert_allclose, products, (a_dots[rank], b_dot))


@pytest.mark.ranks(3)
def test_a_distributed_solve_in_every_mode():
    # The right-hand side is an eigenvector, so the solver stops after one step.
    primals, dots = (jnp.ones(2), jnp.ones(2)), (random(2), random(2, seed=1))
    whole = jax.tree.map(everyones, (primals, dots))
    dense = jax.jit(lambda *pair: jax.jvp(jax.value_and_grad(dense_distributed, (0, 1)), *pair))
    (_, gradients), (slope, products) = dense(*whole)
    assert_allclose(
        mpiad.grad(distributed, (0, 1), objective="sum")(*primals), [g[rank] for g in gradients]
    )
    assert_allclose(comm.allreduce(float(mpiad.jvp(distributed, primals, dots)[1])), slope)
    assert_allclose(
        mpiad.hvp(distributed, primals, dots, objective="sum"), [p[rank] for p in products]
    )


def test_second_order_at_a_minimum_where_the_cotangent_is_zero():
    def misfit(b):
        return jnp.sum(cg(lambda v: v + total(v), b)[0] ** 2)

    assert_allclose(mpiad.hvp(misfit, (jnp.zeros(2),), (np.array([2.0, 6.0]),))[0], [1, 3])


def with_halo(b):
    return cg(lambda v: ring(1.0, v), b)[0]


def with_local_rows(s):
    return cg(lambda v: (2.0 + rank) * v + total(v), total(s))[0]


def with_own_right_side(b):
    return cg(lambda v: v + total(v), b)[0]


def cut_short(s):
    return cg(lambda v: jnp.array([1.0, 50.0]) * v + total(v), total(s), maxiter=1)[0]


def unsymmetric(b):
    def richardson(matvec, b):
        return lax.fori_loop(0, 80, lambda _, x: x + (b - matvec(x)) / 3, 0 * total(b))

    return lax.custom_linear_solve(lambda v: ring(1.0, v, skew=0.0), b, richardson, symmetric=True)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("solve", "text"),
    [
        (with_halo, "decides from local data"),
        (with_local_rows, f"{line_of(total)}.*decides from local data"),
        (with_own_right_side, "replicated="),
        (cut_short, "did not converge"),
        (unsymmetric, "not symmetric"),
        (lambda b: gmres(lambda v: ops.allgather(v).sum(0), b)[0], "cannot transpose"),
    ],
    ids=["halo", "local_rows", "own_right_side", "cut_short", "unsymmetric", "gmres"],
)
def test_a_solve_with_no_sure_derivative_is_refused(solve, text):
    with pytest.raises(mpiad.Error, match=f"(?s){text}"):
        mpiad.grad(lambda b: solve(b)[0] * (1 + rank), objective="sum")(jnp.array([1.0, 2.0]))
    assert total(1) == size
