"""Heat in a plate, on a two-dimensional Cartesian grid of ranks."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
comm = world.Create_cart(MPI.Compute_dims(world.size, 2), periods=[False, True])
north, south = comm.Shift(0, 1)
west, east = comm.Shift(1, 1)

ROWS, COLUMNS = 6, 5
STEPS = 12
h = 0.1
dt = 0.1 * h**2


def exchange(u):
    """Fill the ghost rows and columns. Columns are not contiguous, so they need buffers."""
    comm.Sendrecv(u[1], dest=north, recvbuf=u[-1], source=south)
    comm.Sendrecv(u[-2], dest=south, recvbuf=u[0], source=north)
    column = np.zeros(ROWS + 2)
    comm.Sendrecv(u[:, 1].copy(), dest=west, recvbuf=column, source=east)
    u[:, -1] = column
    comm.Sendrecv(u[:, -2].copy(), dest=east, recvbuf=column, source=west)
    u[:, 0] = column


def laplacian(u):
    vertical = u[2:, 1:-1] + u[:-2, 1:-1]
    horizontal = u[1:-1, 2:] + u[1:-1, :-2]
    return (vertical + horizontal - 4 * u[1:-1, 1:-1]) / h**2


def loss(initial, conductivity):
    u = np.zeros((ROWS + 2, COLUMNS + 2))
    u[1:-1, 1:-1] = initial
    for _ in range(STEPS):
        exchange(u)
        u[1:-1, 1:-1] += dt * conductivity * laplacian(u)
    return comm.allreduce(np.sum(u[1:-1, 1:-1] ** 2))


rng = np.random.default_rng(comm.rank)
arguments = rng.random((ROWS, COLUMNS)), 1 + rng.random((ROWS, COLUMNS))

if __name__ == "__main__":
    print(loss(*arguments))
