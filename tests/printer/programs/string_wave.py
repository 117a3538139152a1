"""A string with fixed ends, by leapfrog, with its energy printed now and then."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
left = rank - 1 if rank > 0 else MPI.PROC_NULL
right = rank + 1 if rank < size - 1 else MPI.PROC_NULL

POINTS = 50
STEPS = 40
dx = 1 / POINTS
dt = 0.4 * dx
x = np.array_split(np.arange(POINTS) * dx, size)[rank]


def exchange(u):
    comm.Sendrecv(u[1:2], dest=left, recvbuf=u[-1:], source=right)
    comm.Sendrecv(u[-2:-1], dest=right, recvbuf=u[:1], source=left)


def laplacian(u):
    exchange(u)
    return (u[2:] - 2 * u[1:-1] + u[:-2]) / dx**2


def energy(u, previous):
    velocity = (u[1:-1] - previous[1:-1]) / dt
    return comm.allreduce(0.5 * dx * np.sum(velocity**2))


def loss(speed):
    u = np.zeros(len(x) + 2)
    u[1:-1] = np.exp(-100 * (x - 0.4) ** 2)
    previous = u.copy()
    misfit = 0.0
    for step in range(STEPS):
        following = np.zeros_like(u)
        following[1:-1] = 2 * u[1:-1] - previous[1:-1] + (speed * dt) ** 2 * laplacian(u)
        previous, u = u, following
        misfit += dt * np.sum(u[1:-1] ** 2)
        if step % 10 == 0:
            total = energy(u, previous)
            if rank == 0:
                print(f"step {step}: energy {total:.4f}")
    return comm.allreduce(misfit)


arguments = (1 + 0.2 * x,)

if __name__ == "__main__":
    print(loss(*arguments))
