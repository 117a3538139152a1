"""Every entry of the rule table: its values against a serial model, and <Jv, w> = <v, J'w> summed
over the ranks.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI
from support import comm, random, rank

import mpiad
from mpiad import compat, ops, transform
from mpiad.mpi_table import KINDS
from mpiad.rules import RULES
from mpiad.transform.analysis.dataflow import equations

SIZE = 3
COUNTS = (2, 0, 1)
ROWS = (slice(0, 2), slice(2, 2), slice(2, 3))
OPERATORS = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}


def shift(x, c):
    return ops.sendrecv(x[:2], x, MPI.ANY_SOURCE, (c.rank + 1) % c.size, sendtag=c.rank, comm=c)


def probed(x, c):
    ops.free(ops.issend(x, (c.rank + 1) % c.size, tag=7, comm=c))
    source, tag, count = ops.probe(x.dtype, comm=c)
    return count * ops.recv(x, source, tag=tag, comm=c)


def whichever_first(x, c):
    receives = [ops.irecv(x, source, comm=c) for source in range(c.size)]
    for dest in range(c.size):
        ops.bsend(x, dest, comm=c)
    return sum((1 + index) * got for index, got in (ops.waitany(receives) for _ in receives))


def until_large(x, c):
    return lax.while_loop(
        lambda state: state[0] < 2,
        lambda s: (s[0] + 1, ops.allreduce(s[1] ** 2, MPI.SUM, comm=c)),
        (0, x),
    )[1]


def with_barrier(x, c):
    ops.barrier(comm=c)
    return x


def restarted(x, c):
    requests = [
        ops.recv_init(x, (c.rank - 1) % c.size, comm=c),
        ops.send_init(x, (c.rank + 1) % c.size, comm=c),
    ]
    return lax.fori_loop(
        0, 2, lambda _, x: ops.waitall(ops.startall(requests, [None, 2 * x]))[0], x
    )


def some_at_a_time(x, c):
    requests = [
        ops.isendrecv_replace(k * x, (c.rank - k) % c.size, (c.rank + k) % c.size, comm=c)
        for k in (1, 2)
    ]

    def more(state):
        flags, results = ops.waitsome(requests)
        return state[0] + flags.sum(), state[1] + sum(
            flag * got for flag, got in zip(flags, results)
        )

    return lax.while_loop(lambda state: state[0] < 2, more, (0, 0 * x))[1]


def in_pieces(x, c):
    pieces = [x[0, 0], x[:2], x[2]]
    return jnp.stack(ops.alltoallw(pieces, [pieces[c.rank]] * SIZE, comm=c))


def batched(x, c):
    return jax.vmap(lambda column: ops.alltoall(shift(column, c), comm=c), 1, 1)(x)


def reductions(name):
    op, ufunc = getattr(MPI, name), OPERATORS[name]
    return {
        f"allreduce_{name}": (
            lambda x, c: ops.allreduce(x, op, comm=c),
            lambda xs, r: ufunc.reduce(xs),
        ),
        f"reduce_{name}": (
            lambda x, c: ops.reduce(x, op, 2, comm=c),
            lambda xs, r: ufunc.reduce(xs) if r == 2 else xs[r],
        ),
        f"scan_{name}": (
            lambda x, c: ops.scan(x, op, comm=c),
            lambda xs, r: ufunc.reduce(xs[: r + 1]),
        ),
        f"exscan_{name}": (
            lambda x, c: ops.exscan(x, op, comm=c),
            lambda xs, r: ufunc.reduce(xs[:r]) if r else 0 * xs[0],
        ),
        f"reduce_scatter_{name}": (
            lambda x, c: ops.reduce_scatter(x, COUNTS, op, comm=c),
            lambda xs, r: ufunc.reduce(xs)[ROWS[r]],
        ),
    }


# For each, the program on a rank's 3 x 2 array, and from all ranks' arrays what rank r should get.
CASES = {
    "short_message": (shift, lambda xs, r: np.concatenate([xs[r - 1][:2], xs[r][2:]])),
    "probe_and_free": (probed, lambda xs, r: 6 * xs[r - 1]),
    "waitany": (whichever_first, lambda xs, r: xs[0] + 2 * xs[1] + 3 * xs[2]),
    "while": (until_large, lambda xs, r: 3 * (xs**2).sum(0) ** 2),
    "persistent": (restarted, lambda xs, r: 4 * xs[r - 2]),
    "waitsome": (some_at_a_time, lambda xs, r: xs[r - 1] + 2 * xs[r - 2]),
    "alltoallw": (in_pieces, lambda xs, r: (xs[:, 0, 0], xs[:, :2], xs[:, 2])[r]),
    "vmap": (batched, lambda xs, r: np.roll(xs, 1, 0)[:, r] if r < 2 else xs[:, r]),
    "barrier": (with_barrier, lambda xs, r: xs[r]),
    "bcast": (lambda x, c: ops.bcast(x, 1, comm=c), lambda xs, r: xs[1]),
    "gather": (lambda x, c: ops.gather(x, 1, comm=c), lambda xs, r: xs if r == 1 else xs[r]),
    "allgather": (lambda x, c: ops.allgather(x, comm=c), lambda xs, r: xs),
    "scatter": (
        lambda x, c: ops.scatter(x if c.rank == 2 else x[0], 2, comm=c),
        lambda xs, r: xs[2, r],
    ),
    "alltoall": (lambda x, c: ops.alltoall(x, comm=c), lambda xs, r: xs[:, r]),
    "gatherv": (
        lambda x, c: ops.gatherv(x[: COUNTS[c.rank]], COUNTS, 1, comm=c),
        lambda xs, r: np.concatenate([xs[0, :2], xs[2, :1]]) if r == 1 else xs[r, : COUNTS[r]],
    ),
    "allgatherv": (
        lambda x, c: ops.allgatherv(x[: COUNTS[c.rank]], COUNTS, comm=c),
        lambda xs, r: np.concatenate([xs[0, :2], xs[2, :1]]),
    ),
    "scatterv": (
        lambda x, c: ops.scatterv(x if c.rank == 1 else x[: COUNTS[c.rank]], COUNTS, 1, comm=c),
        lambda xs, r: xs[1, ROWS[r]],
    ),
    "alltoallv": (
        lambda x, c: ops.alltoallv(x, COUNTS, [COUNTS[c.rank]] * SIZE, comm=c),
        lambda xs, r: xs[:, ROWS[r]].reshape(-1, 2),
    ),
    "reduce_scatter_block": (
        lambda x, c: ops.reduce_scatter_block(x, MPI.SUM, comm=c),
        lambda xs, r: xs.sum(0)[r],
    ),
    **{name: case for op in OPERATORS for name, case in reductions(op).items()},
}


@pytest.fixture(scope="module")
def communicator(request):
    """Three ranks: the whole world, or three of four in another order."""
    chosen = comm.Dup() if comm.size == SIZE else comm.Split(rank == 1, [2, 0, 0, 1][rank])
    yield chosen
    chosen.Free()


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", CASES)
def test_values_tangents_and_adjoints(name, communicator):
    program, model = CASES[name]
    fn = (lambda x: program(x, communicator)) if communicator.size == SIZE else (lambda x: 2 * x)
    x, v = random(3, 2), random(3, 2, seed=1)
    with jax.enable_x64(True):
        y, y_dot = mpiad.jvp(fn, (jnp.asarray(x),), (v,))
        w = random(*y.shape, seed=2)
        (x_bar,) = mpiad.vjp(fn, jnp.asarray(x))[1](w)
    if communicator.size == SIZE:
        xs, vs, me = (
            np.array(communicator.allgather(x)),
            np.array(communicator.allgather(v)),
            communicator.rank,
        )
        np.testing.assert_allclose(y, model(xs, me), rtol=1e-13)
        np.testing.assert_allclose(
            y_dot, (model(xs + 1e-6 * vs, me) - model(xs - 1e-6 * vs, me)) / 2e-6, rtol=1e-6
        )
    np.testing.assert_allclose(
        comm.allreduce(np.vdot(y_dot, w)), comm.allreduce(np.vdot(v, x_bar)), rtol=1e-12
    )


@pytest.mark.ranks(3)
def test_every_entry_has_a_case():
    covered = set()
    for program, _ in CASES.values():
        traced, _ = compat.trace(lambda x, program=program: program(x, comm), jnp.ones((3, 2)))
        gradient, shapes = transform.Adjoint(
            traced, [True] + [False] * len(traced.consts), [True]
        ).joined()
        for eqn in equations(compat.trace(gradient, *shapes)[0]):
            is_forward = "collective" in eqn.params and not eqn.params["adjoint"]
            covered |= {eqn.primitive, eqn.params["collective"].kind if is_forward else None}
    assert covered >= {*RULES, *KINDS}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("periodic", [True, False])
def test_neighbourhoods(periodic):
    line = comm.Create_cart([comm.size], periods=[periodic])
    x, w = random(2, 3).astype(np.float32), random(2, 3, seed=1).astype(np.float32)

    def model(mine):
        rows, (below, above) = comm.allgather(mine), line.Shift(0, 1)
        return [
            0 * mine[0] if peer == MPI.PROC_NULL else rows[peer][side]
            for peer, side in ((below, 1), (above, 0))
        ]

    y, pullback = mpiad.vjp(lambda x: ops.neighbor_alltoall(x, comm=line), jnp.asarray(x))
    np.testing.assert_array_equal(y, model(x))
    np.testing.assert_array_equal(pullback(w)[0], model(w))
    np.testing.assert_array_equal(ops.neighbor_allgather(x[0], comm=line), model(x[[0, 0]]))

    # Rank r sends r rows down and one up.
    (below, above), rows = line.Shift(0, 1), np.arange(1.0 + rank, dtype=np.float32) + 10 * rank
    counts = [1, max(above, 0)]
    expected = [
        np.zeros(1) if below == MPI.PROC_NULL else np.array([11.0 * below]),
        10 * above + np.arange(counts[1]),
    ]
    np.testing.assert_array_equal(
        ops.neighbor_alltoallv(rows, [rank, 1], counts, comm=line), np.concatenate(expected)
    )
    pieces = ops.neighbor_alltoallw(
        [rows[:-1], rows[-1]], [rows[0], jnp.zeros(counts[1])], comm=line
    )
    assert [piece.tolist() for piece in pieces] == [expected[0][0], expected[1].tolist()]
    theirs = [
        [0] if peer == MPI.PROC_NULL else [10 * peer + n for n in range(1 + peer)]
        for peer in (below, above)
    ]
    assert (
        ops.neighbor_allgatherv(rows, list(map(len, theirs)), comm=line).tolist()
        == theirs[0] + theirs[1]
    )
    line.Free()
