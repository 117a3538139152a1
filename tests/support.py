"""What the tests compare mpiad with."""

import inspect
import warnings

import jax
import numpy as np
from mpi4py import MPI

import mpiad

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
left, right = (rank - 1) % size, (rank + 1) % size
below = rank - 1 if rank > 0 else MPI.PROC_NULL
above = rank + 1 if rank < size - 1 else MPI.PROC_NULL


def random(*shape, seed=0):
    """Between 0.5 and 1.5, and different on every rank. With no shape, a float."""
    return np.random.default_rng([seed, rank, *shape]).uniform(0.5, 1.5, shape or None)


def weighted(*arrays):
    """A sum in which no two elements, arrays or ranks have the same weight, so that no mix-up
    cancels.
    """
    total = 0.0
    for number, array in enumerate(arrays):
        weights = (
            np.arange(np.size(array)).reshape(np.shape(array)) / (1 + np.size(array))
            + 2 * number
            + rank / 3
            + 1
        )
        total = total + (weights * abs(array + 0.25) ** 2).sum()
    return total


def score(*arrays):
    return comm.allreduce(weighted(*arrays))


def assert_gradient(fn, *args, rtol=1e-6, **options):
    """Compare with central differences of `fn` itself, which returns one number on all ranks."""

    def plain(values):
        result = float(fn(*(np.copy(value) if np.ndim(value) else value for value in values)))
        jax.effects_barrier()
        return result

    value, gradients = mpiad.value_and_grad(fn, tuple(range(len(args))), **options)(*args)
    np.testing.assert_allclose(value, plain(args), rtol=1e-12)
    for position, (arg, gradient) in enumerate(zip(args, gradients)):
        assert np.shape(gradient) == np.shape(arg)
        direction, h = random(*np.shape(arg), seed=99 + position) - 0.9, 1e-6
        ahead, behind = (
            plain([*args[:position], arg + s * direction, *args[position + 1 :]]) for s in (h, -h)
        )
        slope = comm.allreduce(float(np.sum(np.asarray(gradient) * direction)))
        assert ahead != behind, "the function does not depend on this argument"
        np.testing.assert_allclose(
            slope, (ahead - behind) / (2 * h), rtol=rtol, atol=1e-8 * abs(float(value))
        )


def assert_replays(fn, *shape, is_recorded_again=False):
    """Compare a second call, at nearby arguments, with central differences."""
    x, direction, h = random(*shape), random(*shape, seed=99) - 0.9, 1e-6
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # If they are errors, the function is run too.
        gradient = mpiad.grad(fn, jit=True)
        gradient(x)
        gradient(x * 1.0001)  # The first call may only have shown what the function reads.
        recorded, y = mpiad.stats(gradient).recorded, x * 1.001
        slope = comm.allreduce(np.sum(gradient(y) * direction))
    expected = (fn(y + h * direction) - fn(y - h * direction)) / (2 * h)
    np.testing.assert_allclose(slope, expected, rtol=1e-5)
    assert mpiad.stats(gradient).recorded == recorded + is_recorded_again, mpiad.stats(gradient)


def line_of(fn, marker="# <-"):
    """`file:line` of the line in `fn` that ends in the marker."""
    lines, first = inspect.getsourcelines(fn)
    (number,) = [
        first + offset for offset, line in enumerate(lines) if line.rstrip().endswith(marker)
    ]
    return f"{fn.__module__}.py:{number}\\b"
