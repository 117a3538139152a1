"""Nothing grows from call to call. benchmarks/leaks.py watches memory over many more calls."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import comm, left, rank, right

import mpiad
from mpiad import ops
from mpiad.capture.lower import cutting
from mpiad.runtime import backend, communicators, native

X = np.array([1.0 + rank])
GRADIENT = (1.0 + left) ** 2 + 2 * (1.0 + rank) * (1.0 + right)


def recorded(x, c=comm):
    got = np.empty(1)
    MPI.Request.Waitall([c.Irecv(got, left), c.Isend(x**2, right)])
    return c.allreduce(x * got)


def traced(x, c=comm):
    return ops.allreduce(x * ops.sendrecv(x**2, x, left, right, comm=c), MPI.SUM, comm=c)


def holdings():
    """MPI gives a new communicator the lowest free index, which so shows those that only MPI still
    knows.
    """
    probes = [comm.Dup() for _ in range(8)]
    index = max(probe.py2f() & 0xFFFF for probe in probes)
    for probe in probes:
        probe.Free()
    return native.usage() | {"registered": len(communicators._live), "index": index}


def programs():
    return backend.current.programs().misses, backend.current.kept(cutting.BlockCache).blocks.misses


def settled(step):
    step()
    gc.collect()
    return holdings()


@pytest.mark.ranks(2)
def test_repeated_calls():
    gradients = [
        (mpiad.grad(recorded), X),
        (mpiad.grad(recorded, jit=True), X),
        (mpiad.grad(traced), jnp.asarray(X)),
    ]

    def calls(count):
        for _ in range(count):
            for gradient, x in gradients:
                np.testing.assert_allclose(gradient(x), GRADIENT)
            mpiad.vjp(recorded, X)  # Its pullback is never called.

    before, made = settled(lambda: calls(1)), programs()
    assert settled(lambda: calls(12)) == before
    assert programs() == made


def test_a_function_is_not_kept_once_its_gradient_is_gone():
    def use():
        weights = np.ones(1)
        mpiad.grad(lambda x: recorded(weights * x))(X)
        return weakref.ref(weights)

    references = [use() for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.ranks(2)
def test_new_functions_on_new_communicators():
    def calls(fn, x, count):
        for _ in range(count):
            new = comm.Dup()
            np.testing.assert_allclose(mpiad.grad(lambda x, c=new: fn(x, c), comm=new)(x), GRADIENT)
            new.Free()

    before, made = settled(lambda: calls(recorded, X, 2)), programs()
    assert settled(lambda: calls(recorded, X, 12)) == before
    assert programs() == made, "a recorded program was compiled again"
    assert settled(lambda: calls(traced, jnp.asarray(X), 2)) == before
