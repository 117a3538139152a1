"""The steady temperature T of a heated plate of two materials, which loses heat as T**3.

Each rank holds a strip of rows. Newton's method starts from the last solution, and solves its
linear systems by conjugate gradients. This is plain NumPy and mpi4py.
"""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
below = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
above = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL


def dot(a, b):
    return comm.allreduce(np.sum(a * b))


def conjugate_gradients(apply, b, reduction):
    x, r, p = np.zeros_like(b), b, b
    squared = first = dot(b, b)
    while squared > reduction**2 * first:
        q = apply(p)
        step = squared / dot(p, q)
        x, r, previous = x + step * p, r - step * q, squared
        squared = dot(r, r)
        p = r + squared / previous * p
    return x


class Plate:
    """The parameters are the conductivities of the two halves, and the rate of loss."""

    def __init__(self, cells):
        self.h = 1 / (cells + 1)
        rows = np.array_split(np.arange(1, cells + 1), comm.size)[comm.rank]
        y, self.x = rows[:, None] * self.h, np.arange(1, cells + 1) * self.h
        self.heating = 40 * (1 + y) * (1 + self.x)
        self.u = np.zeros_like(self.heating)

    def conduction(self, u, parameters):
        padded = np.pad(u, 1)  # The edges are kept at zero.
        comm.Sendrecv(padded[-2], above, recvbuf=padded[0], source=below)
        comm.Sendrecv(padded[1], below, recvbuf=padded[-1], source=above)
        faces = np.append(self.x, 1) - self.h / 2
        across, along = (np.where(x < 0.5, parameters[0], parameters[1]) for x in (faces, self.x))
        in_x = np.diff(across * np.diff(padded[1:-1]))
        in_y = along * np.diff(padded[:, 1:-1], 2, axis=0)
        return -(in_x + in_y) / self.h**2

    def residual(self, u, parameters):
        return self.conduction(u, parameters) + parameters[2] * u**3 - self.heating

    def solve(self, parameters):
        def jacobian(v):
            return self.conduction(v, parameters) + 3 * parameters[2] * self.u**2 * v

        while dot(r := self.residual(self.u, parameters), r) > 1e-16:
            self.u = self.u - conjugate_gradients(jacobian, r, reduction=1e-3)
        return self.u
