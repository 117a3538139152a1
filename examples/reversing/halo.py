"""Each cell of a rod becomes the mean of its neighbours, ten times over.

For any number of ranks.
"""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
left = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
right = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
u = np.ones(6)  # The first and the last cell are the halo.

for _ in range(10):
    comm.Sendrecv(u[-2:-1], right, 1, u[:1], left, 1)
    comm.Sendrecv(u[1:2], left, 2, u[-1:], right, 2)
    u[1:-1] = 0.5 * (u[2:] + u[:-2])
J = comm.reduce(np.sum(u[1:-1] ** 2))
