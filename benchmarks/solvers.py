"""The programs that are measured: plain mpi4py + NumPy, on a ring of ranks."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
up, down = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def exchange(u):
    receives = [comm.Irecv(u[0], up, 0), comm.Irecv(u[-1], down, 1)]
    MPI.Request.Waitall([*receives, comm.Isend(u[-2], down, 0), comm.Isend(u[1], up, 1)])


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def heat(u, k, steps=100):
    for _ in range(steps):
        exchange(u)
        u[1:-1, 1:-1] += 0.1 * k * laplacian(u)
    return comm.allreduce(np.sum(u**2))


def wave(u, speed, steps=100):
    old, new, inner = u.copy(), u.copy(), (slice(1, -1),) * 3
    for _ in range(steps):
        exchange(u)
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        around += u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
        new[inner] = 2 * u[inner] - old[inner] + speed * (around - 6 * u[inner])
        old, u, new = u, new, old
    return comm.allreduce(np.sum(u**2))


def noisy(fn):
    """The function with a draw from NumPy's global generator, so that every call has to run it."""
    return lambda *args: fn(*args) + 1e-9 * comm.allreduce(np.random.random())


def fields(*shape):
    """A field with a layer of ghost cells, and a coefficient for each inner cell."""
    rng = np.random.default_rng(comm.rank)
    return rng.random([length + 2 for length in shape]), rng.uniform(0.1, 0.3, shape)
