"""Advection and diffusion from a passive start, as a script whose result is a norm."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
west = rank - 1 if rank > 0 else MPI.PROC_NULL
east = rank + 1 if rank < size - 1 else MPI.PROC_NULL

N = 72
n = N // size
h = 1.0 / N
nu = 0.02
dt = 0.002
steps = 60
x = (np.arange(n) + rank * n + 0.5) * h


def exchange(u):
    comm.Sendrecv(u[1:2], dest=west, recvbuf=u[-1:], source=east)
    comm.Sendrecv(u[-2:-1], dest=east, recvbuf=u[:1], source=west)


def rhs(u):
    exchange(u)
    lap = (u[2:] - 2 * u[1:-1] + u[:-2]) / h**2
    flux = 0.5 * u**2
    return nu * lap - (flux[2:] - flux[:-2]) / (2 * h)


def norm(v):
    return np.sqrt(comm.allreduce(np.sum(v**2)) * h)


u = np.zeros(n + 2)
u[1:-1] = np.sin(np.pi * x)
target = 0.8 * np.sin(np.pi * x)
for step in range(steps):
    u[1:-1] += dt * rhs(u)
    if step % 10 == 0:
        peak = comm.allreduce(np.abs(u).max(), op=MPI.MAX)
        if rank == 0:
            print(step, peak)

J = norm(u[1:-1] - target)
if rank == 0:
    print("J", J)
