"""Neighbourhood collectives with several edges to one peer, which not every MPI pairs as the
standard does.
"""

import runpy

import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import comm, left, random, rank, right, size

import mpiad
from mpiad import ops

METHODS = [
    *(
        name % form
        for name in ("Neighbor_alltoall%s", "Ineighbor_alltoall%s")
        for form in ("", "v", "w")
    ),
    *(f"Neighbor_alltoall{form}_init" for form in ("", "v", "w")),
    "neighbor_alltoall",
]
EDGES = 6


@pytest.fixture
def topologies():
    made = [
        comm.Create_cart([1, size, 1], periods=[True] * 3),
        comm.Create_graph([EDGES * (n + 1) for n in range(size)], [*range(size)] * EDGES),
        comm.Create_dist_graph_adjacent(
            [left, rank, left, left, rank, left], [rank, right, right, rank, right, right]
        ),
    ]
    yield made
    for around in made:
        around.Free()


def exchanged(x, around, method):
    if method[0].islower():
        return np.array(around.neighbor_alltoall(list(x)))
    halo = np.zeros(EDGES)
    blocks = [[1] * EDGES, [8 * edge for edge in range(EDGES)], [MPI.DOUBLE] * EDGES]
    request = getattr(around, method)(
        *([a, *blocks] if "alltoallw" in method else a for a in (x, halo))
    )
    if method.endswith("_init"):
        request.Start()
    if request is not None:
        request.Wait()
        request.free()
    return halo


@pytest.mark.ranks(2)
def test_a_recorded_call_is_reversed_as_this_mpi_paired_it(topologies, tmp_path):
    calls = [(around, method) for around in topologies for method in METHODS]
    weights = random(len(calls), EDGES)

    def fn(x):
        halos = [exchanged(row, *call) for row, call in zip(x, calls)]
        return comm.allreduce(np.sum(weights * np.array(halos)))

    # Each element's number shows where MPI itself takes it. At zero, no value would betray a wrong
    # pairing.
    expected = np.zeros((size, len(calls), EDGES))
    for row, call in enumerate(calls):
        owners, edges = np.divmod(
            exchanged(EDGES * rank + np.arange(float(EDGES)), *call).astype(int), EDGES
        )
        expected[owners, row, edges] = weights[row]
    expected, x = comm.allreduce(expected)[rank], np.zeros_like(weights)
    np.testing.assert_allclose(mpiad.grad(fn)(x), expected)
    mpiad.adjoint_source(fn, x).save(tmp_path / "adjoint.py")
    np.testing.assert_allclose(
        runpy.run_path(str(tmp_path / "adjoint.py"))["value_and_grad"](x)[1], expected
    )


@pytest.mark.ranks(2)
def test_ops_pair_the_edges_as_the_standard_does_on_any_mpi(topologies):
    grid, _, graph = topologies
    x, w = random(EDGES).astype(np.float32), random(2, EDGES, seed=1).astype(np.float32)

    def fn(x):
        return jnp.stack(
            [ops.neighbor_alltoall(x, comm=grid), ops.wait(ops.ineighbor_alltoall(x, comm=graph))]
        )

    y, pullback = mpiad.vjp(fn, jnp.asarray(x))
    other = comm.sendrecv(x, right)
    assert y[0].tolist() == [x[1], x[0], other[3], other[2], x[5], x[4]]
    assert y[1].tolist() == [other[1], x[0], other[2], other[4], x[3], other[5]]
    np.testing.assert_allclose(
        comm.allreduce(pullback(w)[0] @ x), comm.allreduce(np.sum(w * y)), rtol=1e-6
    )
