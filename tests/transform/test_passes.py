"""The passes that run before compiling: the results stay, and the forms are the fast ones."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from support import above, assert_gradient, below, comm, left, random, rank, right, score

import mpiad
from mpiad import compat, ops, transform
from mpiad.runtime import compiling
from mpiad.transform.optimise import slices

INNER = slice(1, -1)


def names(program):
    return Counter(
        eqn.primitive.name for eqn in transform.equations(compat.without_dead_code(program)[0])
    )


def adjoint(fn, *args):
    function, shapes = transform.Adjoint(
        compat.trace(fn, *args)[0], [True] * len(args), [True]
    ).joined()
    return transform.optimised(compat.trace(function, *shapes)[0])


@pytest.mark.parametrize("seed", range(12))
def test_random_slice_programs_and_their_gradients(seed, monkeypatch):
    def fn(*arrays):
        rng, arrays = np.random.default_rng(seed), list(arrays)

        def box():
            starts = [rng.integers(length - own + 1) for length, own in zip((6, 7), shape)]
            return tuple(slice(start, start + own) for start, own in zip(starts, shape))

        for _ in range(7):
            shape = [(4, 5), (5, 5), (6, 6), (1, 7), (6, 1), (2, 3)][rng.integers(6)]
            (a, b), kind, place = rng.integers(2, size=2), rng.integers(6), box()
            value = arrays[b][box()] - 3 * arrays[b][box()] + arrays[a][box()] / 2
            value = [
                value,
                value,
                arrays[a][place] + value,
                jnp.zeros(shape),
                jnp.sin(value),
                arrays[a][place] + value[:1],
            ][kind]
            if kind == 1:
                arrays[a] = arrays[a].at[place].add(value)
            elif rng.integers(2):
                arrays[a] = arrays[a].at[place].set(value)
            else:
                arrays[a] = lax.dynamic_update_slice(
                    arrays[a], value, [part.start for part in place]
                )
        return jnp.sum(jnp.sin(arrays[0] + arrays[1][:, :1] + 2 * arrays[1]))

    monkeypatch.setattr(slices, "SMALLEST", 42)
    with jax.enable_x64(True):
        args = random(6, 7), random(6, 7, seed=1)
        plain, _ = compat.trace(jax.value_and_grad(fn, (0, 1)), *args)
        fast = transform.optimised(plain)
        both = jax.jit(
            lambda *args: [compat.run(p, *args) for p in (fast, plain)],
            compiler_options=compat.FAST_COMPILE,
        )
        for got, want in zip(*both(*args)):
            np.testing.assert_allclose(got, want, rtol=1e-12, atol=1e-12)
        assert not {"scatter", "scatter-add", "gather"} & set(names(fast))


def test_a_function_that_is_applied_to_a_box_is_not_taken_for_an_assignment():
    x = jnp.ones((50, 50))
    fast = transform.optimised(compat.trace(lambda x: x.at[1].apply(jnp.negative), x)[0])
    assert compat.run(fast, x)[0].sum() == 48 * 50


def test_a_stencil_takes_one_pad_and_one_native_call_in_each_direction():
    def step(_, u):
        requests = [
            ops.irecv(u[0], 0),
            ops.irecv(u[-1], 0),
            ops.isend(u[-2], 0),
            ops.isend(u[1], 0),
        ]
        first, last, *_ = ops.waitall(requests)
        u = u.at[0].set(first).at[-1].set(last)
        around = u[2:, INNER] + u[:-2, INNER] + u[INNER, 2:] + u[INNER, :-2]
        return u.at[INNER, INNER].add(0.1 * (around - 4 * u[INNER, INNER]))

    found = names(adjoint(lambda u: lax.fori_loop(0, 9, step, u).sum(), jnp.ones((50, 50))))
    assert (found["pad"], found["mpi_fused"]) == (2, 2)
    assert not found.keys() & {"mpi_isend", "mpi_irecv", "mpi_wait_send", "mpi_wait_recv"}


def test_work_between_a_post_and_its_wait_stays_there_in_the_adjoint():
    def fn(u):
        requests = [ops.irecv(u[0], 0), ops.isend(u[-1], 0)]
        inner = jnp.tanh(u)
        return inner.sum() + ops.waitall(requests)[0] @ u[1]

    (program,) = compat.sub_programs(
        adjoint(lambda u: lax.map(fn, u).sum(), jnp.ones((2, 50, 50))).jaxpr.eqns[-1]
    )
    order = [
        eqn.primitive.name
        for eqn in program.jaxpr.eqns
        if eqn.primitive.name in ("mpi_fused", "mul")
    ]
    assert order.count("mpi_fused") == 2
    assert "mul" in order[order.index("mpi_fused") : -order[::-1].index("mpi_fused") - 1]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("jit", [False, True])
def test_rotating_buffers_with_planes_too_large_to_copy(jit):
    def wave(u):
        old, new, inner = u.copy(), np.zeros_like(u), (INNER,) * 3
        for _ in range(11):
            MPI.Request.Waitall(
                [
                    comm.Irecv(u[0], below),
                    comm.Irecv(u[-1], above),
                    comm.Isend(u[1], below),
                    comm.Isend(u[-2], above),
                ]
            )
            around = (
                u[2:, INNER, INNER]
                + u[:-2, INNER, INNER]
                + u[INNER, 2:, INNER]
                + u[INNER, INNER, :-2]
            )
            new[inner] = 2 * u[inner] - old[inner] + 0.1 * (around - 4 * u[inner])
            old, u, new = u, new, old
        return score(u)

    assert_gradient(wave, random(6 + rank, 48, 48), jit=jit)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("count", [3, 50_000])
def test_a_fused_exchange_with_one_array_at_both_ends_and_a_short_message(count):
    def shift(_, x):
        x = ops.sendrecv(x, x, left, right)
        return ops.sendrecv(2 * x[:-1], x, MPI.ANY_SOURCE, right, sendtag=1, recvtag=1)

    def fn(x):
        return lax.fori_loop(0, 4, shift, x)

    def expected(x):
        for _ in range(4):
            x = comm.sendrecv(x, right, source=left)
            x[:-1] = comm.sendrecv(2 * x[:-1], right, source=left)
        return x

    x, y_bar = (random(count, seed=seed).astype(np.float32) for seed in range(2))
    y, pullback = mpiad.vjp(fn, jnp.asarray(x))
    np.testing.assert_array_equal([y, jax.jit(fn)(x)], [expected(x)] * 2)
    np.testing.assert_allclose(
        comm.allreduce(x @ np.asarray(pullback(y_bar)[0], float)),
        comm.allreduce(np.asarray(y, float) @ y_bar),
        rtol=1e-6,
    )


@pytest.mark.sanitized
def test_a_failed_fused_call_takes_back_its_receive():
    def fn(x, dest):
        return ops.sendrecv(x, x, 0, dest).sum()

    x = jnp.ones(50_000)
    with pytest.raises(mpiad.Error, match="no rank 7"):
        mpiad.grad(jax.jit(fn))(x, 7)
    np.testing.assert_array_equal(mpiad.grad(jax.jit(fn))(x, 0), x)


def unrolled(x, steps):
    for _ in range(steps):
        x = 0.5 * (x + x * ops.sendrecv(x, x, 0, 0))
    return x.sum()


def test_the_code_for_an_unrolled_loop_of_messages_is_linear_in_its_length(monkeypatch):
    def instructions(steps):
        made.clear()
        x = random(4).astype(np.float32) / 40
        expected = jax.grad(
            lambda x: lax.fori_loop(0, steps, lambda _, x: 0.5 * (x + x * x), x).sum()
        )(x)
        np.testing.assert_allclose(mpiad.grad(unrolled)(jnp.asarray(x), steps), expected, rtol=1e-4)
        return np.array([executable.as_text().count(" = ") for executable in made])

    made, compile = [], compiling._through_the_cache
    monkeypatch.setattr(
        compiling, "_through_the_cache", lambda *args: made.append(compile(*args)) or made[-1]
    )
    assert (instructions(60) < 3.8 * instructions(20)).tolist() == [True, True]


@pytest.mark.parametrize(("steps", "has_fences"), [(6, False), (40, True)])
def test_a_loop_has_fences_only_if_its_body_is_long(steps, has_fences):
    program = adjoint(
        lambda x: lax.map(lambda row: unrolled(row, steps), x).sum(), jnp.ones((50, 4))
    )
    assert ("mpiad_fence" in names(program)) == has_fences
