"""`memory=`: checkpoints change neither the gradient nor the messages, and what cannot fit is an
error.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from support import comm, left, random, rank, right

import mpiad
from mpiad import compat, ops, transform
from mpiad.execute.segments import divide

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
    split = transform.Adjoint(
        compat.trace(shots, u)[0], [True], [True], budget=states * STATE
    ).split()
    assert STATE < split.residual_bytes <= states * STATE
    np.testing.assert_allclose(
        mpiad.grad(shots, memory=states * STATE)(u), jax.grad(shots)(u), rtol=1e-4
    )


def test_a_linear_loop_needs_no_tape():
    def fn(u):
        return lax.fori_loop(0, 1000, lambda _, u: jnp.roll(u, 1), u)[0]

    assert mpiad.grad(fn, memory=100)(jnp.ones(999))[-1] == 1


@pytest.mark.parametrize("seed", range(20))
def test_segments_fit_their_budget(seed):
    rng = np.random.default_rng(seed)
    kept, budget = rng.integers(0, 20, rng.integers(1, 2000)), rng.integers(200, 2000)

    def peak(segment):
        assert [part.start for part in segment.parts] == [
            segment.start,
            *(part.end for part in segment.parts),
        ][:-1]
        parts = (10 * number + peak(part) for number, part in enumerate(segment.parts))
        return max(parts, default=kept[segment.start : segment.end].sum())

    assert peak(divide(kept.tolist(), [10] * len(kept), 50, budget)) <= budget - 50


def relaxed(u, k, loop=lax.while_loop):
    """The test communicates, and each step has a message and an inner loop with messages of its
    own.
    """

    def smooth(state):
        return state[0] + 1, state[1] + k * jnp.sin(
            state[1] + ops.allreduce(state[1][0], MPI.SUM)
        ) / 50

    def step(state):
        n, u = state
        u = u.at[0].set(ops.sendrecv(u[-1], u[0], MPI.ANY_SOURCE, right))
        return n + 1, loop(lambda inner: inner[0] < 12 * (n % 3), smooth, (0, jnp.roll(u, 1)))[1]

    def goes_on(state):
        return state[0] + ops.allreduce(jnp.tanh(state[1][1]), MPI.SUM) / 100 < 39.5

    return ops.allreduce(jnp.sum(jnp.arange(u.size) * loop(goes_on, step, (0, u))[1] ** 2), MPI.SUM)


@pytest.mark.ranks(3)
def test_each_rank_may_checkpoint_nested_while_loops_in_its_own_way():
    def unrolled(test, step, state):
        while test(state):
            state = step(state)
        return state

    with jax.enable_x64(True):
        u, direction = jnp.asarray(random(640)), random(640, seed=1)
        got = mpiad.grad(relaxed, memory=[None, 500 * STATE, 170 * STATE][rank])(u, 0.1)
        ahead, behind = (relaxed(u + h * direction, 0.1, unrolled) for h in (1e-6, -1e-6))
        np.testing.assert_allclose(
            comm.allreduce(float(got @ direction)), (ahead - behind) / 2e-6, rtol=1e-6
        )


@pytest.mark.sanitized
def test_a_while_loop_repeats_few_iterations_and_none_if_it_fits(monkeypatch):
    runs = []

    def counted(n):
        runs.append(1)
        return np.int32(n + 1)

    def fn(u, length):
        def step(state):
            return jax.pure_callback(counted, state[0], state[0]), state[1] + jnp.sin(
                state[1]
            ) / 1000

        return lax.while_loop(lambda state: state[0] < length, step, (jnp.int32(0), u))[1].sum()

    u = jnp.linspace(0, 1, 128)
    want = jax.grad(lambda u: lax.fori_loop(0, 600, lambda _, u: u + jnp.sin(u) / 1000, u).sum())(u)
    for memory, repeats in ((21 * STATE, range(600, 5 * 600)), (1e9, [0])):
        monkeypatch.setattr("mpiad.gradient.arguments.memory_share", lambda memory=memory: memory)
        _, pullback = mpiad.vjp(lambda u: fn(u, 600), u)
        for _ in range(2):
            runs.clear()
            np.testing.assert_allclose(pullback(jnp.float32(1))[0], want, rtol=1e-4)
            assert len(runs) in repeats


def test_second_order_through_a_checkpointed_while_loop_in_a_checkpointed_scan(monkeypatch):
    monkeypatch.setattr("mpiad.gradient.arguments.memory_share", lambda: 125 * STATE)

    def fn(u, loop):
        def shot(u, _):
            return loop(
                lambda u: u + jnp.sin(u + ops.allreduce(u[0], MPI.SUM, comm=MPI.COMM_SELF)) / 300, u
            ), None

        return jnp.sum(lax.scan(shot, u, length=16)[0] ** 2)

    def until(step, u):
        return lax.while_loop(
            lambda state: state[0] < 30, lambda state: (state[0] + 1, step(state[1])), (0, u)
        )[1]

    with jax.enable_x64(True):
        u, direction = jnp.asarray(random(640)), jnp.asarray(random(640, seed=1))
        (got,) = mpiad.hvp(lambda u: fn(u, until), (u,), (direction,))
        gradient = jax.grad(
            lambda u: jnp.sum(
                lax.fori_loop(0, 480, lambda _, u: u + jnp.sin(u + u[0]) / 300, u) ** 2
            )
        )
        np.testing.assert_allclose(got, jax.jvp(gradient, [u], [direction])[1], rtol=1e-9)


def endless(u):
    return lax.while_loop(lambda u: u[0] < 1e9, lambda u: u + jnp.cos(u) + 2, u).sum()


@pytest.mark.parametrize(
    ("fn", "array"),
    [(recorded, np.ones(64)), (traced, jnp.ones(64)), (lambda u, k: endless(u), jnp.ones(64))],
)
def test_a_tape_that_cannot_fit_is_an_error(fn, array):
    with pytest.raises(mpiad.Error, match="Raise memory="):
        mpiad.grad(fn, memory=2 * STATE)(array, 0.1)


@pytest.mark.parametrize("memory", [0, -1, "1GB", True, float("nan")])
def test_memory_is_a_number_of_bytes(memory):
    with pytest.raises(mpiad.Error, match="positive number of bytes"):
        mpiad.grad(abs, memory=memory)
