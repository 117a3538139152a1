"""Heat conduction in a rod, split over the ranks.

Plain mpi4py and NumPy: this file knows nothing of gradients.

Run it with `mpiexec -n 3 python heat.py`.
"""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()

CELLS = 60
STEPS = 20


def positions():
    """The centres of this rank's cells, on a rod from 0 to 1."""
    return np.array_split((np.arange(CELLS) + 0.5) / CELLS, size)[rank]


def exchange_halos(u):
    requests = []
    if rank > 0:
        requests.append(comm.Isend(u[1:2], dest=rank - 1))
        requests.append(comm.Irecv(u[:1], source=rank - 1))
    if rank < size - 1:
        requests.append(comm.Isend(u[-2:-1], dest=rank + 1))
        requests.append(comm.Irecv(u[-1:], source=rank + 1))
    for request in requests:
        request.Wait()


def simulate(initial, diffusivity=0.25):
    """This rank's temperatures at the end. Both ends of the rod are held at zero."""
    u = np.zeros(len(initial) + 2)
    u[1:-1] = initial
    for _ in range(STEPS):
        exchange_halos(u)
        u[1:-1] += diffusivity * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u[1:-1]


def misfit(initial, measured):
    return comm.allreduce(0.5 * np.sum((simulate(initial) - measured) ** 2))


def two_hot_spots():
    x = positions()
    return np.exp(-(((x - 0.35) / 0.1) ** 2)) + 0.6 * np.exp(-(((x - 0.68) / 0.1) ** 2))


if __name__ == "__main__":
    hottest = comm.reduce(simulate(two_hot_spots()).max(), op=MPI.MAX)
    if rank == 0:
        print(f"After {STEPS} steps the hottest cell is at {hottest:.4f}")
