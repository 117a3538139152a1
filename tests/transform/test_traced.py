"""Gradients of programs written in JAX with mpiad.ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import cg
from mpi4py import MPI
from support import (
    above,
    assert_gradient,
    below,
    comm,
    left,
    line_of,
    random,
    rank,
    right,
    size,
    weighted,
)

import mpiad
from mpiad import compat, ops, transform
from mpiad.gradient import front_ends
from mpiad.gradient.arguments import Invocation
from mpiad.transform.analysis.dataflow import equations


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def score(*arrays):
    return ops.allreduce(weighted(*arrays), MPI.SUM)


def diffuse(u, k):
    requests = [
        ops.isend(u[1], below),
        ops.isend(u[-2], above, tag=1),
        ops.irecv(u[0], below),
        ops.irecv(u[-1], above),
    ]
    *_, low, high = ops.waitall(requests)
    u = jnp.concatenate([low[None], u[1:-1], high[None]])
    return u.at[1:-1].add(0.1 * k * u[1:-1] * (u[2:] - 2 * u[1:-1] + u[:-2]))


@pytest.mark.ranks(1, 3)
def test_halo_through_nested_scans_jit_and_checkpoint():
    @jax.jit
    def solve(u, ks):
        step = jax.checkpoint(diffuse) if rank == 0 else jax.jit(diffuse)

        def outer(u, k):
            u = lax.fori_loop(0, 3, lambda _, u: step(u, k), u)
            return u, u[2]

        u, probes = lax.scan(outer, u, ks, reverse=True)
        return score(u, probes)

    assert_gradient(solve, random(5 + rank), random(4))


@pytest.mark.ranks(3)
def test_branches_that_communicate():
    @jax.jit
    def solve(x):
        branches = [
            jnp.sin,
            lambda x: x * ops.sendrecv(x, x, left, right),
            lambda x: ops.allreduce(x, MPI.MAX) - x / 2,
        ]
        return score(lax.fori_loop(0, 7, lambda i, x: lax.switch(i % 3, branches, x), x))

    assert_gradient(solve, random(3))


@pytest.mark.ranks(3)
def test_requests_in_a_carry_and_stacked_by_a_scan():
    @jax.jit
    def solve(x):
        def step(carry, _):
            x, request = carry
            sending = ops.isend(jnp.sin(x), right)
            return (x + ops.wait(request), ops.irecv(x, left)), sending

        (x, last), sends = lax.scan(step, (x, ops.irecv(x, left)), length=5)
        ops.send(x, right)
        lax.scan(lambda _, request: (None, ops.wait(request)), None, sends)
        return score(ops.wait(last))

    assert_gradient(solve, random(2))


@pytest.mark.ranks(1, 3)
def test_what_a_message_does_not_cover_keeps_its_derivative():
    def chain(x, ghost):
        return jnp.arange(1.0, 5.0) @ ops.sendrecv(x, ghost, below, above)

    x_bar, ghost_bar = mpiad.grad(chain, (0, 1), objective="sum")(jnp.ones(2), jnp.ones(4))
    assert x_bar.tolist() == ([1, 2] if rank < size - 1 else [0, 0])
    assert ghost_bar.tolist() == ([0, 0, 3, 4] if rank > 0 else [1, 2, 3, 4])


@pytest.mark.ranks(3)
def test_ranks_that_only_send_or_ignore_and_a_send_with_no_wait():
    def relay(x):
        if rank == 0:
            ops.isend(x**2, 1, tag=5)
            ops.send(x**3, 2)
            ops.send(jnp.arange(3), 1, tag=6)
            return None
        got = ops.recv(jnp.zeros_like(x))
        return got.sum() * ops.recv(jnp.zeros(3, int))[2] if rank == 1 else None

    x = jnp.asarray(random(40_000))
    np.testing.assert_allclose(mpiad.grad(relay)(x), 4 * x if rank == 0 else 0)


@pytest.mark.ranks(4)
def test_a_permuted_sub_communicator():
    pair = comm.Split(rank % 2, -rank)

    @jax.jit
    def solve(x):
        theirs = ops.sendrecv(x, x, MPI.ANY_SOURCE, 1 - pair.rank, sendtag=rank, comm=pair)
        return score(theirs * ops.allreduce(x, MPI.PROD, comm=pair))

    assert_gradient(solve, random(2))
    pair.Free()


def test_the_adjoint_is_a_jaxpr_of_the_same_primitives_with_the_tag_that_matched():
    program, _ = compat.trace(lambda x: ops.sendrecv(x, x, 0, 0), 1.0)
    gradient, shapes = transform.Adjoint(program, [True], [True]).joined()
    calls = [
        eqn
        for eqn in equations(compat.trace(gradient, *shapes)[0])
        if eqn.primitive.name.startswith("mpi_")
    ]
    assert [(call.primitive.name[4:], call.params["adjoint"]) for call in calls] == [
        *(("irecv", False), ("isend", False), ("wait_recv", False), ("wait_send", False)),
        *(("irecv", True), ("isend", True), ("wait_recv", True), ("wait_send", True)),
    ]
    assert list(calls[5].invars[2:4]) == list(calls[2].outvars[1:3])


def test_no_python_callback_carries_a_message():
    text = jax.jit(lambda x: ops.allreduce(ops.sendrecv(x, x, 0, 0), MPI.SUM)).lower(1.0).as_text()
    assert "mpiad_mpi_fused" in text
    assert "callback" not in text


def test_effects_run_once_and_callbacks_on_passive_data_work():
    seen = []

    def solve(x):
        def step(x, i):
            jax.debug.callback(lambda i, x: seen.append(int(i)), i, x)
            factor = jax.pure_callback(np.cosh, jax.ShapeDtypeStruct((), float), 0.0 * i)
            return factor * ops.allreduce(2 * x, MPI.SUM), None

        return lax.scan(step, x, jnp.arange(3))[0]

    assert mpiad.grad(solve)(jnp.array(1.0)) == 8
    assert sorted(seen) == [0, 1, 2]


def test_a_dead_infinity_does_not_reach_the_gradient():
    def solve(x):
        def step(carry, _):
            return (ops.allreduce(2 * carry[0], MPI.SUM), carry[1] * jnp.exp(1000 * carry[0])), None

        return lax.scan(step, (x, x), length=3)[0][0]

    assert mpiad.grad(solve)(jnp.array(1.0)) == 8


def test_each_call_sees_changed_closures():
    weights = [np.array([1.0, 2.0]), 1.0]
    gradient = mpiad.grad(lambda x: weights[1] * jnp.sum(weights[0] * x))
    assert gradient(jnp.ones(2)).tolist() == [1, 2]
    weights[:] = np.array([3.0, 4.0]), 2.0
    assert gradient(jnp.ones(2)).tolist() == [6, 8]


@pytest.mark.ranks(3)
def test_nested_while_loops_whose_trip_counts_differ():
    @jax.jit
    def solve(u, k):
        def local(u):
            return lax.while_loop(
                lambda s: s[0] < rank, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, u)
            )[1]

        def step(state):
            u, key = state
            key, noise = jax.random.split(key)
            return 0.8 * local(diffuse(u, k)) + 0.01 * jax.random.uniform(noise), key

        return score(
            lax.while_loop(
                lambda s: ops.allreduce(s[0] @ s[0], MPI.SUM) > 2, step, (u, jax.random.key(0))
            )[0]
        )

    assert_gradient(solve, random(5), random())


@pytest.mark.ranks(3)
def test_custom_vjp_that_communicates():
    @jax.custom_vjp
    def shifted_square(x):
        return ops.sendrecv(x**2, x, left, right)

    shifted_square.defvjp(
        lambda x: (shifted_square(x), x),
        lambda x, bar: (2 * x * ops.sendrecv(bar, x, right, left),),
    )

    @jax.jit
    def solve(x):
        # Rank 1 ignores its result, and must run the rule all the same.
        return score(
            lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) + (shifted_square(x), 0)[rank == 1], x)
        )

    assert_gradient(solve, random(2))


@pytest.mark.ranks(3)
def test_conjugate_gradients_with_an_operator_that_communicates():
    @jax.jit
    def solve(a, b):
        b = ops.allreduce(b, MPI.SUM)
        return score(cg(lambda v: v + ops.allreduce(a.T @ (a @ v), MPI.SUM), b, tol=1e-13)[0])

    assert_gradient(solve, random(2, 3), random(3))


def test_communication_in_a_custom_jvp_is_refused():
    @jax.custom_jvp
    def solve(x):
        return ops.allreduce(x, MPI.SUM)  # <-

    solve.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    with pytest.raises(mpiad.Error, match=f"(?s){line_of(solve.fun)}.*custom_jvp"):
        mpiad.grad(solve)(jnp.array(1.0))


def test_a_receive_with_no_wait_is_refused():
    def solve(x):
        ops.irecv(x, MPI.PROC_NULL)  # <-
        return x

    with pytest.raises(mpiad.Error, match=f"{line_of(solve)}.*never waited for"):
        mpiad.grad(solve)(jnp.array(1.0))


@pytest.mark.parametrize("flag", ["jax_scan3", "jax_remat3", "jax_custom_vjp3"])
def test_flags_that_hide_jaxprs_are_off_by_default(flag):
    assert not getattr(jax.config, flag, False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["sent_before", "received_after", "both", "dtype"])
def test_a_message_with_one_end_outside_the_function_is_refused(fault):
    def solve(x):
        if rank == 1:
            return x if fault == "received_after" else ops.recv(x, 0)
        return (
            None
            if fault == "sent_before"
            else ops.send(x.astype(int) if fault == "dtype" else x, 1)
        )

    if rank == 0 and fault in ("sent_before", "both"):
        ops.send(5.0, 1)
    with pytest.raises(
        mpiad.Error, match=r"(?s)test_traced.py.*inside the differentiated function"
    ):
        mpiad.grad(solve)(jnp.array(1.0))
    if rank == 1 and fault in ("received_after", "both"):
        assert ops.recv(0.0, 0) == 1
    assert (
        mpiad.grad(lambda x: ops.sendrecv(x, x, left, right), objective="sum")(jnp.array(1.0)) == 1
    )


@pytest.mark.ranks(3)
def test_a_rank_need_not_use_every_communicator():
    line = comm.Dup()

    def solve(x):
        return score(x if rank == 2 else ops.sendrecv(x, x, 1 - rank, 1 - rank, comm=line))

    assert_gradient(jax.jit(solve), random(2))
    line.Free()


@pytest.mark.ranks(3)
def test_a_while_loop_under_vmap():
    @jax.jit
    def solve(x):
        return score(
            jax.vmap(lambda a: lax.while_loop(lambda y: y < 9, lambda y: 1.3 * y + a, a))(x)
        )

    assert_gradient(solve, random(4))


def test_a_backward_rule_gets_constants_as_jax_arrays():
    @jax.custom_vjp
    def scaled(x, weights):
        return x * weights.sum()

    scaled.defvjp(
        lambda x, w: (x * w.sum(), w),
        lambda w, bar: (bar * lax.map(lambda i: w[i], jnp.arange(2)).sum(), None),
    )
    assert mpiad.grad(jax.jit(lambda x: scaled(x, np.array([1.0, 2.0]))))(1.0) == 3


def test_custom_rules_and_the_numbers_of_a_jitted_function_do_not_compile_again():
    def with_slope(slope):
        rounded = jax.custom_jvp(jnp.floor)
        rounded.defjvps(lambda dot, y, x: slope * dot)
        return lambda x: jax.nn.relu(rounded(x))

    def key(fn, *args):
        return front_ends.trace(Invocation.of(fn, (jnp.array(1.0), *args), {}, [0])).program.staged

    product = jax.jit(lambda x, k: k * x)
    assert key(with_slope(2.0)) == key(with_slope(2.0))
    assert key(product, 2.0) == key(product, 3.0)
    for k in (2.0, 3.0):
        assert mpiad.grad(with_slope(k))(jnp.array(1.0)) == mpiad.grad(product)(1.0, k) == k


@pytest.mark.ranks(3)
def test_a_nan_that_is_sent_and_discarded_does_not_reach_the_gradient():
    def solve(x):
        entropy = ops.allreduce(jnp.sum(x * jnp.log(x)), MPI.SUM)
        return ops.allreduce(x @ x, MPI.SUM), entropy

    x = jnp.array([rank, 2.0])
    np.testing.assert_array_equal(mpiad.grad(solve, has_aux=True)(x)[0], 2 * x)


def test_a_nan_of_the_function_s_own_is_returned_even_with_jit_disabled():
    with jax.disable_jit():
        assert np.isnan(
            mpiad.grad(lambda x: jnp.sum(2 * jnp.sqrt(x) - jnp.sqrt(x)))(jnp.zeros(2))
        ).all()


def test_communication_in_a_custom_root_is_refused():
    def residual(y):
        return ops.allreduce(y, MPI.SUM) - 1  # <-

    with pytest.raises(mpiad.Error, match=f"(?s){line_of(residual)}.*custom_root"):
        mpiad.grad(lambda x: lax.custom_root(residual, x, lambda f, y: y - f(y), lambda g, b: b))(
            jnp.array(1.0)
        )
