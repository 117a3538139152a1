"""Halo exchanges in plain mpi4py and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import above, assert_gradient, below, comm, left, random, rank, right, score, size

import mpiad


def exchange(u):
    requests = []
    if rank > 0:
        requests += [comm.Isend(u[1:2], dest=rank - 1), comm.Irecv(u[:1], source=rank - 1)]
    if rank < size - 1:
        requests += [comm.Isend(u[-2:-1], dest=rank + 1), comm.Irecv(u[-1:], source=rank + 1)]
    for request in requests:
        request.Wait()


@pytest.mark.ranks(1, 2, 3, 4)
def test_gradient_equals_that_of_the_serial_solver():
    def parallel(mine, k):
        u = np.zeros(mine.size + 2)
        u[1:-1] = mine
        for _ in range(25):
            exchange(u)
            u[1:-1] += 0.1 * k * (1 + u[1:-1]) * (u[2:] - 2 * u[1:-1] + u[:-2])
        return comm.allreduce(np.sum(u[1:-1] ** 3))

    def serial(u, k):
        def step(_, u):
            padded = jnp.pad(u, 1)
            return u + 0.1 * k * (1 + u) * (padded[2:] - 2 * u + padded[:-2])

        return jnp.sum(jax.lax.fori_loop(0, 25, step, u) ** 3)

    whole = np.random.default_rng(0).uniform(0, 1, 13)
    with jax.enable_x64(True):
        value, (u_bar, k_bar) = jax.value_and_grad(serial, (0, 1))(whole, 0.8)
    got, gradients = mpiad.value_and_grad(parallel, (0, 1), replicated=(1,))(
        np.array_split(whole, size)[rank], 0.8
    )
    np.testing.assert_allclose(got, value, rtol=1e-12)
    np.testing.assert_allclose(
        gradients[0], np.array_split(np.asarray(u_bar), size)[rank], rtol=1e-11
    )
    np.testing.assert_allclose(gradients[1], k_bar, rtol=1e-11)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("jit", [False, True])
def test_wave_with_three_rotating_buffers(jit):
    def wave(u, speed):
        old, new, trace = u.copy(), np.zeros_like(u), []
        for step in range(23):
            receives = [comm.Irecv(u[0], below), comm.Irecv(u[-1], above)]
            MPI.Request.Waitall(
                [comm.Isend(u[-2], above, 8), *receives, comm.Isend(u[1], below, rank)]
            )
            centre = u[1:-1, 1:-1]
            laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * centre
            new[1:-1, 1:-1] = 2 * centre - old[1:-1, 1:-1] + 0.1 * speed**2 * laplacian
            new[2, 2] += np.sin(0.3 * step)
            old, u, new = u, new, old
            trace.append(u[1, 3])
        return score(u, np.array(trace))

    assert_gradient(wave, random(5 + rank, 6), random(3 + rank, 4), jit=jit)


@pytest.mark.ranks(1, 2, 3)
def test_work_between_the_posts_and_the_waits_on_a_ring():
    def advect(u):
        for _ in range(8):
            new = np.empty_like(u)
            requests = [comm.Irecv(u[:1], left), comm.Isend(u[-1:], right)]
            new[2:] = 0.6 * u[2:] + 0.4 * np.tanh(u[1:-1])
            MPI.Request.Waitall(requests)
            new[1] = 0.6 * u[1] + 0.4 * np.tanh(u[0])
            u = new
        return score(u[1:])

    assert_gradient(advect, random(7))


@pytest.mark.ranks(4)
def test_cartesian_grid_with_columns_by_copy_and_by_datatype():
    grid = comm.Create_cart([2, 2], periods=[True, False])
    column = MPI.DOUBLE.Create_vector(5, 1, 6).Commit()

    def relax(u):
        (north, south), (west, east) = grid.Shift(0, 1), grid.Shift(1, 1)
        for _ in range(6):
            grid.Sendrecv(u[1], north, recvbuf=u[-1], source=south)
            grid.Sendrecv(u[-2], south, recvbuf=u[0], source=north)
            ghost = u[:, -1].copy()
            grid.Sendrecv(np.ascontiguousarray(u[:, 1]), west, recvbuf=ghost, source=east)
            u[:, -1] = ghost
            grid.Sendrecv([u[0, -2:], 1, column], east, recvbuf=[u, 1, column], source=west)
            u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) ** 1.1
        return score(u)

    assert_gradient(relax, random(5, 6))
    column.Free()
    grid.Free()


@pytest.mark.ranks(3)
def test_jacobi_until_converged():
    def solve(source):
        u, change = np.zeros(source.size + 2), 1.0
        while change > 1e-3:
            exchange(u)
            new = (u[2:] + u[:-2] + source) / 5
            change = comm.allreduce(np.abs(new - u[1:-1]).max(), op=MPI.MAX)
            u[1:-1] = new
        return score(u)

    assert_gradient(solve, random(4))


@pytest.mark.ranks(2)
def test_monitoring_a_zero_residual_puts_no_nan_into_the_gradient():
    def monitored(x):
        comm.allreduce(np.linalg.norm(x - x) + np.sqrt(np.sum((x - x) ** 2)))
        return score(x)

    assert_gradient(monitored, random(3))
