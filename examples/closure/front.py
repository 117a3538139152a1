"""Reaction and diffusion on a ring of ranks. The caller gives the reaction, as a function of u."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
CELLS, STEPS, DT, DIFFUSION = 32, 8, 0.1, 0.2  # The cells are each rank's.


def positions():
    return (comm.rank * CELLS + np.arange(CELLS)) / (comm.size * CELLS)


def start():
    return 0.5 + 0.5 * np.sin(2 * np.pi * positions())


def simulate(reaction):
    u = np.zeros(CELLS + 2)
    u[1:-1] = start()
    for _ in range(STEPS):
        comm.Sendrecv(u[-2:-1], right, recvbuf=u[:1], source=left)
        comm.Sendrecv(u[1:2], left, recvbuf=u[-1:], source=right)
        u[1:-1] += DIFFUSION * (u[:-2] - 2 * u[1:-1] + u[2:]) + DT * reaction(u[1:-1])
    return u[1:-1]
