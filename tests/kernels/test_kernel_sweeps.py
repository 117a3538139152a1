"""What a sweep runs for a kernel, and what keeps it safe at inputs that the program never had."""

import numba
import numpy as np
import pytest
from support import assert_gradient, comm, left, random, right, weighted

import mpiad
from mpiad.capture.numba import kernel_nodes


@numba.njit
def halvings(x, factor):
    while x > 1:
        x *= factor
    return x


def test_a_loop_that_would_not_end_on_a_stale_path(generated):
    gradient = mpiad.grad(lambda x, factor: halvings(x, factor) if factor < 1 else 3 * x, (0, 1))
    assert gradient(5.0, 0.5)[0] == 0.125
    assert gradient(5.0, 1.0)[0] == 3
    # It takes far more passes than any call before it.
    assert gradient(5.0, 0.99999)[0] == pytest.approx(0.2, rel=1e-4)


@numba.njit
def keyed_halvings(x, factor):
    while x > 1:
        x *= {0: factor}[0]
    return x


def test_a_loop_that_would_not_end_at_moved_arguments():
    # The comparison with the compiled kernel moves the factor beyond 1.
    for kernel in (halvings, keyed_halvings):
        assert mpiad.grad(kernel, (0, 1))(1.0002, 0.9997)[0] == pytest.approx(0.9997)


@numba.njit
def order_of(x):
    return np.argsort(x)


def test_a_tie_in_a_returned_order():
    def fn(x):
        return x[order_of(x)] @ np.array([1.0, 2.0, 3.0])

    np.testing.assert_allclose(mpiad.grad(fn)(np.array([2.0, 0.0, 1.0])), [3, 1, 2])
    # The sum of the smallest and the largest is smooth, but both orders begin with the first.
    with pytest.raises(mpiad.Error, match="This test is tied"):
        mpiad.grad(lambda x: x[order_of(x)[0]] + x[order_of(-x)[0]])(np.ones(2))


@numba.njit
def doubled(u, out, start):
    for i in range(start, len(u)):
        out[i] = 2 * u[i]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", ["reads", "writes"])
def test_a_kernel_that_touches_what_is_being_received(generated, use):
    def fn(x, start):
        u, other = x.copy(), x * x
        request = comm.Irecv(u[:1], left)
        doubled(*((u, other) if use == "reads" else (other, u)), start)
        comm.Send(x[1:2], right)
        request.Wait()
        return comm.allreduce(weighted(u, other))

    assert_gradient(lambda x: fn(x, 1), random(4))
    with pytest.raises(mpiad.Error, match=f"it {use} (to )?a buffer"):
        mpiad.grad(fn)(random(4), 0)


def test_the_users_kernel_is_the_forward_sweep(generated, monkeypatch):
    def fn(x):
        doubled(x[::-1], out := np.zeros(len(x)), start=0)
        return np.sum(out**2)

    calls, sweep = [], kernel_nodes._sweep
    monkeypatch.setattr(kernel_nodes, "_sweep", lambda *given: calls.append(1) or sweep(*given))
    fn(random(5))
    signatures, gradient = doubled.signatures, mpiad.grad(fn)
    for seed in range(2):
        np.testing.assert_allclose(gradient(x := random(5, seed=seed)), 8 * x)
    assert len(calls) >= 2 and doubled.signatures == signatures


@numba.njit
def chained(a, b):
    for _ in range(2):
        a = np.sin(a @ b)
        b[0, 0] = a[0, 1]
    return a


def test_products_of_matrices(generated):
    def fn(a, b):
        return weighted(chained(a, b))

    assert_gradient(fn, a := random(2, 3), b := random(3, 3, seed=1))
    bars = mpiad.grad(fn, (0, 1))(a.copy(), b.copy())
    slope = mpiad.jvp(fn, (a.copy(), b.copy()), (a, b))[1]
    assert slope == pytest.approx(np.vdot(bars[0], a) + np.vdot(bars[1], b))
    assert "np.dot(" in str(mpiad.adjoint_source(fn, a, b)).partition("def chained_adjoint")[2]
