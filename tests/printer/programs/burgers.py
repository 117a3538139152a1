"""Viscous Burgers on a ring, by the midpoint rule, with a progress report."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
west, east = (rank - 1) % size, (rank + 1) % size

CELLS = 24
STEPS = 30
h = 1 / CELLS
dt = 0.2 * h**2
x = np.array_split((np.arange(CELLS) + 0.5) * h, size)[rank]
target = np.sin(2 * np.pi * (x - 0.1))


def exchange(u):
    """Fill the ghost cells from the neighbours."""
    comm.Sendrecv(u[-2:-1], dest=east, recvbuf=u[:1], source=west)
    comm.Sendrecv(u[1:2], dest=west, recvbuf=u[-1:], source=east)


def rate(u, nu):
    exchange(u)
    diffusion = nu * (u[2:] - 2 * u[1:-1] + u[:-2]) / h**2
    advection = u[1:-1] * (u[2:] - u[:-2]) / (2 * h)
    return diffusion - advection


def report(step, u):
    peak = comm.reduce(np.abs(u).max(), op=MPI.MAX)
    if rank == 0:
        print(f"step {step}: peak {peak:.3f}")


def loss(initial, nu):
    u = np.zeros(len(initial) + 2)
    u[1:-1] = initial
    for step in range(STEPS):
        half = u.copy()
        half[1:-1] += dt / 2 * rate(u, nu)
        u[1:-1] += dt * rate(half, nu)
        if step % 10 == 0:
            report(step, u)
    return comm.allreduce(h * np.sum((u[1:-1] - target) ** 2))


arguments = np.sin(2 * np.pi * x), 0.5

if __name__ == "__main__":
    print(loss(*arguments))
