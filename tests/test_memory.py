"""`memory=`: checkpoints change neither the gradient nor the messages, and what cannot fit is an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from support import comm, left, random, rank, right

import mpiad
from mpiad import compat, ops, transform
from mpiad.pieces.segments import divide

STATE = 64 * 8  # Bytes.


def recorded(u, k):
    trace = []
    for step in range(103):
        u[0] = comm.sendrecv(u[-1], right, source=left)
        u = u + k * np.sin(np.roll(u, 1) + step)
        trace.append(u[3:4] ** 2)
    return comm.allreduce(np.sum(u**2) + np.sum(trace))


def traced(u, k):
    def step(u, phase):
        u = u.at[0].set(ops.sendrecv(u[-1], u[0], MPI.ANY_SOURCE, right))
        u = lax.cond(
            phase > 50,
            lambda: u + k * jnp.sin(jnp.roll(u, 1) + phase),
            lambda: 0.99 * u + ops.allreduce(k, MPI.SUM) / 99,
        )
        return u, u[3] ** 2

    u, trace = lax.scan(step, u, jnp.arange(103.0) + k, reverse=True)
    return ops.allreduce(jnp.sum(u**2) + trace @ jnp.arange(103.0), MPI.SUM)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("fn", "jit"), [(recorded, False), (recorded, True), (traced, False)])
def test_each_rank_may_checkpoint_in_its_own_way(fn, jit):
    """A message that one rank sent twice would have no receive."""
    with jax.enable_x64(True):
        args = random(64), 0.1
        args = tuple(map(jnp.asarray, args)) if fn is traced else args
        want = mpiad.grad(fn, (0, 1), replicated=1, jit=jit)(*args)
        got = mpiad.grad(
            fn,
            (0, 1),
            replicated=1,
            jit=jit,
            memory=[None, 70 * STATE, 55 * STATE if jit or fn is traced else 32 * STATE][rank],
        )(*args)
    for a, b in zip(got, want):
        np.testing.assert_allclose(a, b, rtol=1e-11)


@pytest.mark.parametrize("states", [150, 60, 45])
def test_nested_loops_keep_no_more_than_the_budget(states):
    def shots(u):
        def shot(u, _):
            return lax.fori_loop(0, 1001, lambda _, u: u + jnp.sin(u) / 1000, u), None

        return lax.scan(shot, u, length=2)[0].sum()

    u = jnp.linspace(0, 1, 128)
    split = transform.Adjoint(compat.trace(shots, u)[0], [True], [True], budget=states * STATE).split()
    assert STATE < split.trail_bytes <= states * STATE
    np.testing.assert_allclose(mpiad.grad(shots, memory=states * STATE)(u), jax.grad(shots)(u), rtol=1e-4)


def test_a_linear_loop_needs_no_tape():
    def fn(u):
        return lax.fori_loop(0, 1000, lambda _, u: jnp.roll(u, 1), u)[0]

    assert mpiad.grad(fn, memory=100)(jnp.ones(999))[-1] == 1


@pytest.mark.parametrize("seed", range(20))
def test_segments_fit_their_budget(seed):
    rng = np.random.default_rng(seed)
    kept, budget = rng.integers(0, 20, rng.integers(1, 2000)), rng.integers(200, 2000)

    def peak(segment):
        assert [part.start for part in segment.parts] == [segment.start, *(part.end for part in segment.parts)][:-1]
        parts = (10 * number + peak(part) for number, part in enumerate(segment.parts))
        return max(parts, default=kept[segment.start : segment.end].sum())

    assert peak(divide(kept.tolist(), [10] * len(kept), 50, budget)) <= budget - 50


def endless(u):
    return lax.while_loop(lambda u: u[0] < 1e9, lambda u: u + jnp.cos(u) + 2, u).sum()


@pytest.mark.parametrize(
    ("fn", "array"), [(recorded, np.ones(64)), (traced, jnp.ones(64)), (lambda u, k: endless(u), jnp.ones(64))]
)
def test_a_tape_that_cannot_fit_is_an_error(fn, array):
    with pytest.raises(mpiad.Error, match="Raise memory="):
        mpiad.grad(fn, memory=2 * STATE)(array, 0.1)


@pytest.mark.parametrize("memory", [0, -1, "1GB", True, float("nan")])
def test_memory_is_a_number_of_bytes(memory):
    with pytest.raises(mpiad.Error, match="positive number of bytes"):
        mpiad.grad(abs, memory=memory)
