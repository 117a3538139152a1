"""Solves -div(k grad u) + reaction * u = source by conjugate gradients, on strips of a square.

An ordinary script, with no function to differentiate. For the gradient of its compliance:

    mpiad grad poisson.py -n 3 --of compliance --wrt reaction --wrt conductivity@33
"""

import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL

cells = int(sys.argv[1]) if len(sys.argv) > 1 else 24
h = 1 / (cells + 1)
rows = np.array_split(np.arange(1, cells + 1), comm.size)[comm.rank]
y, x = np.meshgrid(rows * h, np.arange(1, cells + 1) * h, indexing="ij")


def with_halo(field):
    """The field with its neighbours' rows, and zeros beyond the square."""
    padded = np.pad(field, 1)
    comm.Sendrecv(padded[1], above, recvbuf=padded[-1], source=below)
    comm.Sendrecv(padded[-2], below, recvbuf=padded[0], source=above)
    return padded


reaction = 2.0
conductivity = np.ones_like(x)
conductivity[(x - 0.6) ** 2 + (y - 0.4) ** 2 < 0.04] = 5.0
source = np.exp(-30 * ((x - 0.3) ** 2 + (y - 0.6) ** 2))

k = with_halo(conductivity)
vertical, horizontal = (k[1:, 1:-1] + k[:-1, 1:-1]) / 2, (k[1:-1, 1:] + k[1:-1, :-1]) / 2


def apply(field):
    padded = with_halo(field)
    flux_y = vertical * np.diff(padded[:, 1:-1], axis=0)
    flux_x = horizontal * np.diff(padded[1:-1], axis=1)
    return reaction * field - (np.diff(flux_y, axis=0) + np.diff(flux_x, axis=1)) / h**2


def dot(a, b):
    return comm.allreduce(np.vdot(a, b))


u, residual, direction = np.zeros_like(source), source.copy(), source.copy()
squared, iterations = dot(residual, residual), 0
while squared > 1e-24:
    applied = apply(direction)
    step = squared / dot(direction, applied)
    u += step * direction
    residual -= step * applied
    previous, squared = squared, dot(residual, residual)
    direction = residual + squared / previous * direction
    iterations += 1

compliance = comm.reduce(np.vdot(source, u) * h**2)
if comm.rank == 0:
    print(f"{iterations} iterations, compliance {compliance:.6e}")
MPI.Finalize()
