"""Printed adjoints of programs that call numba kernels."""

import runpy

import kernels
import numba
import numpy as np
import pytest
from support import comm, left, line_of, random, right, weighted

import mpiad


def printed(folder, fn, *args, **options):
    source = mpiad.adjoint_source(fn, *args, argnums=tuple(range(len(args))), **options)
    source.save(path := folder / f"adjoint_{comm.rank}.py")
    return str(source), runpy.run_path(str(path))["value_and_grad"]


def assert_differences(fn, module, *args):
    """In one direction, which is another on each rank."""
    dots = [random(*np.shape(x), seed=9) for x in args]
    ahead, behind = (fn(*(x + h * dot for x, dot in zip(args, dots))) for h in (1e-6, -1e-6))
    value, bars = module(*args)
    assert value == pytest.approx(fn(*map(np.copy, args)))
    assert comm.allreduce(sum(map(np.vdot, bars, dots))) == pytest.approx(
        (ahead - behind) / 2e-6, rel=1e-6
    )


@numba.njit
def step(u, new, rate):
    for i in range(1, len(u) - 1):
        curvature = u[i - 1] - 2 * u[i] + u[i + 1]  # """ \N{BULLET} {0}
        new[i] += rate * u[i] * curvature


def ring(u, rate):
    u, new = np.pad(u, 1), np.zeros(len(u) + 2)
    for _ in range(12):
        comm.Sendrecv(u[-2:-1], right, recvbuf=u[:1], source=left)
        step(u, new, rate * (1 + comm.rank))
        u, new = new, u
    return comm.allreduce(np.sum(u[1:-1] ** 2))


ADJOINT = '''
def step_adjoint(u, rate, u_bar, new_bar):
    rate_bar = 0.0
    for i in range(1, u.shape[0] - 1):
        # Recompute test_printed_kernels.py:34  curvature = u[i - 1] - 2 * u[i] + u[i + 1] # \
""" \\N{BULLET} {0}
        u_i = u[i]
        curvature = u[i - 1] - 2 * u_i + u[i + 1]
'''


@pytest.mark.ranks(2)
def test_a_stencil_is_a_function_that_the_loop_calls(tmp_path):
    text, module = printed(tmp_path, ring, random(6), 0.1, replicated=())
    assert ADJOINT in text and "for i in reversed(range(" in text and "import mpiad" not in text
    assert_differences(ring, module, random(6, seed=3), 0.15)


def test_arguments_may_overlap(tmp_path):
    def fn(a, x):
        return weighted(kernels.overlapping(a, x))

    _, module = printed(tmp_path, fn, a := random(6, 6), x := random(6))
    assert_differences(fn, module, a * 1.001, x * 1.1)


@numba.njit
def leading(x):
    return x[1 : int(x[0])]


def test_a_result_of_another_shape_is_refused(tmp_path):
    _, module = printed(tmp_path, lambda x: np.sum(leading(x) ** 2), np.array([3.5, 1, 2, 3]))
    np.testing.assert_allclose(module(np.array([3.25, 2, 3, 4]))[1][0], [0, 4, 6, 0])
    with pytest.raises(ValueError, match="test_printed_kernels"):
        module(np.array([4.5, 1, 2, 3]))


@numba.njit
def invert(x):
    assert x[0] > 0
    x[0] = 1 / x[0]


@pytest.mark.ranks(2)
def test_an_exception_on_one_rank_ends_all(tmp_path):
    _, module = printed(
        tmp_path, lambda x: comm.allreduce(kernels.after(invert, x).sum()), np.ones(2)
    )
    np.testing.assert_allclose(module(np.full(2, 2.0))[1][0], [-0.25, 1])
    with pytest.raises(ValueError, match=r"kernels\.py"):
        module(np.full(2, 1.0 - 2 * comm.rank))


@numba.njit
def patched(x):
    if abs(x - 5) < 1e-6:  # <-
        return np.sin(5.0)
    return np.sin(x) if x != 0 else 0.0


@numba.njit
def root(a):
    x = 2.0
    while abs(x * x - a) > 1e-12:
        x = (x + a / x) / 2
    return x


def test_ties_and_solvers_are_checked_at_other_arguments(tmp_path):
    _, module = printed(tmp_path, lambda x, a: patched(x) + root(a), 1.0, 9.0)
    assert module(0.0, 4.0)[1] == pytest.approx((1, 0.25))
    with pytest.raises(ValueError, match=line_of(patched.py_func)):
        module(5 + 1e-8, 9.0)
