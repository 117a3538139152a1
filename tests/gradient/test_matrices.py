"""Jacobians, Hessians and batches of directions, against central differences."""

import ctypes
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from support import above, below, comm, left, line_of, random, rank, right, weighted

import mpiad
from mpiad import ops

P = np.array([0.7, 1.3, 0.4])


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def differences(fn, p, h=1e-6):
    steps = h * np.eye(len(p))
    return np.stack([(fn(p + step) - fn(p - step)) / (2 * h) for step in steps], -1)


def own(p, x=None):
    """It has short messages, a wildcard and a reduction that is not linear."""
    x = random(3 + rank) if x is None else x
    for _ in range(4):
        ghost = x**2
        comm.Sendrecv(x[:2] * p[0], above, recvbuf=ghost, source=MPI.ANY_SOURCE if rank else below)
        x = np.sin(ghost * p[1]) + p[2] * comm.allreduce(x[1], MPI.MAX)
    return x


def gathered(p, x=None):
    return np.concatenate(comm.allgather(own(p, x)))


def traced(p):
    def step(x, weight):
        ghost = ops.sendrecv(x[:2] * p[0], x**2, below, above)
        x = jnp.sin(ghost * weight) + p[2] * ops.allreduce(x[1], MPI.PROD) / 3
        return x, x[0]

    def twice(state):
        x, firsts = lax.scan(step, state[1], p[1] * jnp.arange(1.0, 3.0))
        return state[0] + 1, x + firsts[0] * firsts[1]

    return lax.while_loop(lambda state: state[0] < 2, twice, (0, jnp.asarray(random(3))))[1]


@pytest.mark.ranks(3)
def test_each_rank_gets_its_own_rows_from_one_recording():
    jacobian = mpiad.jacobian(own, replicated=0)
    for p in (P, 1.0001 * P):
        assert_allclose(jacobian(p), differences(own, p), atol=1e-8)
    assert mpiad.stats(jacobian).calls == 2


@pytest.mark.ranks(3)
def test_least_squares_runs_on_every_rank():
    def residuals(p):
        u = random(2 + rank)
        for _ in range(5):
            u = p[0] * u + p[1] * comm.sendrecv(u[-1], right, source=left) ** p[2]
        return np.concatenate(comm.allgather(u)) - measured

    measured = 0
    measured = residuals(P)
    jacobian = mpiad.jacobian(residuals, replicated=0)
    found = least_squares(residuals, 0.9 * P, jac=jacobian).x
    assert_allclose(found, P, rtol=1e-6)
    assert len(set(comm.allgather(found.tobytes()))) == 1
    assert mpiad.stats(jacobian).recorded == 1 < mpiad.stats(jacobian).calls


def test_a_function_that_prints_runs_beside_its_replay(capsys):
    def fn(p):
        print("running")
        return np.cumprod(p)

    jacobian, operator = mpiad.jacobian(fn), mpiad.jacobian_operator(fn)
    for p in (P, 2 * P):
        expected = np.tril(np.cumprod(p)[:, None] / p)
        assert_allclose(jacobian(p), expected)
        assert_allclose(operator(p) @ np.eye(3), expected)
    assert capsys.readouterr().out == 4 * "running\n"
    assert mpiad.stats(jacobian).replayed_and_run == 1


@pytest.mark.ranks(3)
def test_a_traced_jacobian_and_hessian():
    def loss(p):
        return ops.allreduce(weighted(traced(p)), MPI.SUM)

    p = jnp.asarray(P)
    matrix = mpiad.jacobian(traced, replicated=0)(p)
    assert isinstance(matrix, jax.Array)
    assert_allclose(matrix, differences(jax.jit(traced), p), rtol=1e-6, atol=1e-8)
    gradient = mpiad.grad(loss, replicated=0)
    assert_allclose(mpiad.hessian(loss, replicated=0)(p), differences(gradient, p), rtol=1e-6)


@pytest.mark.ranks(3)
def test_a_hessian_and_batched_products():
    def loss(p, x):
        return weighted(own(p, x))

    x, options = random(3 + rank), {"objective": "sum", "replicated": 0}
    gradient = mpiad.grad(loss, (0, 1), **options)
    expected = differences(lambda p: gradient(p, x)[0], P)
    assert_allclose(mpiad.hessian(loss, **options)(P, x), expected, rtol=1e-6)

    vs, ws, h = np.array([P, P**2]), random(2, 3 + rank), 1e-6
    products = mpiad.hvp(loss, (P, x), (vs, ws), batched=True, **options)
    operator = mpiad.hessian_operator(loss, (0, 1), **options)(P, x)
    assert_allclose(operator @ np.hstack([vs, ws]).T, np.hstack(products).T)
    for v, w, product in zip(vs, ws, np.hstack(products)):
        ahead, behind = (np.hstack(gradient(P + s * v, x + s * w)) for s in (h, -h))
        assert_allclose(product, (ahead - behind) / (2 * h), rtol=1e-5)


@pytest.mark.ranks(3)
def test_more_directions_than_a_batch_holds():
    x, vs = random(4), random(19, 4)
    y, columns = mpiad.jvp(
        lambda x: comm.sendrecv(x**2, right, source=left), (x,), (vs,), batched=True
    )
    assert_allclose(y, comm.sendrecv(x**2, right, source=left))
    assert_allclose(columns, comm.sendrecv(2 * x * vs, right, source=left))


@pytest.mark.ranks(3)
def test_distributed_columns_of_a_replicated_output():
    def fn(k, x):
        return k * comm.allreduce(np.array([x @ x, 1j * (rank + 1) * x[0]]))

    x = random(2 + rank)
    by_k, by_x = mpiad.jacobian(fn, (0, 1), replicated=0)(2.0, x)
    assert_allclose(by_k, fn(1.0, x))
    assert_allclose(by_x, [4 * x, 2j * (rank + 1) * np.eye(len(x))[0]])


@pytest.mark.ranks(3)
def test_few_rows_for_many_parameters():
    weights = random(100)
    jacobian = mpiad.jacobian(
        lambda p: comm.sendrecv(weights @ p**2, right, source=left), replicated=0
    )
    p = np.linspace(1, 2, 100)
    assert_allclose(jacobian(p), 2 * p * comm.sendrecv(weights, right, source=left))


@pytest.mark.ranks(3)
def test_jacobian_operators():
    whole = differences(gathered, P)
    shared = mpiad.jacobian_operator(gathered, replicated=0)(P)
    y = np.arange(len(whole), dtype=float)
    assert_allclose(shared @ np.eye(3), whole, atol=1e-8)
    assert_allclose(shared.rmatvec(y), y @ whole, atol=1e-7)
    with pytest.raises(mpiad.Error, match="differs from rank 0's"):
        shared.rmatvec(y + rank)

    x, mine = random(3 + rank), random(3 + rank, seed=1)
    rows = mpiad.jacobian_operator(own, (0, 1), replicated=0, replicated_output=False)(P, x)
    v, w, h = P**2, random(3 + rank, seed=2), 1e-6
    product = rows.matvec(np.hstack([v, w]))
    assert_allclose(
        product, (own(P + h * v, x + h * w) - own(P - h * v, x - h * w)) / (2 * h), atol=1e-8
    )
    back = rows.rmatvec(mine)
    assert_allclose(back[:3] @ v + comm.allreduce(back[3:] @ w), comm.allreduce(mine @ product))


@dataclass
class Model:
    rate: float
    weights: np.ndarray
    steps: int = 2


def test_structures_are_those_of_jax():
    def outputs(p, scale):
        return {
            "field": scale * np.outer(p["weights"], p["weights"]) * p["rate"],
            "sum": p["rate"],
        }, 7

    p = {"rate": 0.5, "weights": P}
    in_jax = jax.jacobian(
        lambda p, s: {
            "field": s * jnp.outer(p["weights"], p["weights"]) * p["rate"],
            "sum": p["rate"],
        },
        (0, 1),
    )
    matrix, aux = mpiad.jacobian(outputs, (0, 1), has_aux=True)(p, 2.0)
    assert aux == 7
    jax.tree.map(lambda a, b: assert_allclose(a, b, strict=True), matrix, in_jax(p, 2.0))

    found = mpiad.hessian(lambda m: m.rate**m.steps * (m.weights @ m.weights))(Model(0.5, P))
    assert found.steps is found.rate.steps is None
    assert_allclose(found.rate.rate, 2 * P @ P)
    assert_allclose([found.rate.weights, found.weights.rate], [2 * P, 2 * P])
    assert_allclose(found.weights.weights, np.eye(3) / 2)


@pytest.mark.ranks(3)
def test_a_kink_is_settled_in_every_column():
    def smooth(p):
        u = p[1:] * [1, 1e-8] * (rank + 1)
        return comm.allreduce(np.maximum(u, 0) + np.minimum(u, 0)) + p[0]

    matrix = mpiad.jacobian(smooth, replicated=0)(np.array([1.0, 0.0, 0.0]))
    assert_allclose(matrix, [[1, 6, 0], [1, 0, 6e-8]], rtol=1e-6)


def test_a_solver_that_stops_early_for_one_column_is_an_error():
    def fn(p):
        x = 2.0
        while abs(x - 0.5 * x - p[2]) > 1e-10:  # <-
            x = 0.5 * x + p[2]
        return p[:2] * x

    with pytest.raises(mpiad.Error, match=line_of(fn)):
        mpiad.jacobian(fn)(np.array([3.0, 4.0, 1.0]))
    assert_allclose(mpiad.jacobian(fn)(P), [[0.8, 0, 1.4], [0, 0.8, 2.6]], rtol=1e-6)


def test_a_lost_derivative_is_an_error():
    cbrt = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("cbrt", ctypes.CDLL(None)))

    def fn(p):
        return (cbrt(p[1]) - 1) ** 2 + p[0]  # <-

    for derivative, p in ((mpiad.jacobian, P), (mpiad.jacobian_operator, P), (mpiad.hessian, P**0)):
        with pytest.raises(mpiad.LostDerivative, match=line_of(fn)):
            derivative(fn)(p)


@numba.njit
def damped(u, rate):
    for i in range(1, len(u)):
        u[i] = u[i] * np.exp(-rate * u[i - 1])


@pytest.mark.ranks(3)
def test_kernels_and_implicit_solvers():
    def residual(u, b, k):
        return u + k * np.sin(comm.sendrecv(u, right, source=left)) - b

    @mpiad.implicit(residual)
    def solve(b, k):
        u = np.zeros(3)
        for _ in range(60):
            u = u - residual(u, b, k)
        return u

    def fn(p):
        u = comm.sendrecv(p[0] * random(3), right, source=left)
        if rank != 1:
            damped(u, p[1])
        return comm.sendrecv(solve(u, p[2]), left, source=right)

    assert_allclose(mpiad.jacobian(fn, replicated=0)(P), differences(fn, P), atol=1e-7)


def test_a_hessian_with_long_sums_in_single_precision():
    places = np.arange(30_000) % 2
    found = mpiad.hessian(lambda p: np.sum(p[places] ** 3))(np.array([1, 2], np.float32))
    assert_allclose(found, np.diag([90_000, 180_000]), rtol=1e-6)


@pytest.mark.ranks(3)
def test_what_has_no_meaning_is_an_error_on_all_ranks():
    def doubled(x):
        return 2 * x * (rank + 1)

    def total(x):
        return comm.allreduce(x @ x)

    x = random(2)
    for message, call in {
        "equal on all ranks": lambda: mpiad.jacobian(doubled)(P),
        "Jacobian couples the ranks": lambda: mpiad.jacobian(doubled)(x),
        "Hessian couples the ranks": lambda: mpiad.hessian(total)(x),
        "replicated_output=False": lambda: mpiad.jacobian_operator(doubled, replicated=0)(0 * P),
        "is complex": lambda: mpiad.jacobian(doubled, replicated=0)(1j * P),
        "new first axis": lambda: mpiad.jvp(doubled, (x,), (x,), batched=True),
        "1 directions, and some have 3": lambda: mpiad.jvp(
            doubled, (x,), (np.ones((rank + 1, 2)),), batched=True
        ),
    }.items():
        with pytest.raises(mpiad.Error, match=message):
            call()
