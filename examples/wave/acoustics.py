"""An ordinary 2-D acoustic wave solver, on strips of rows."""

import numpy as np
from mpi4py import MPI

CELLS, STEPS, DT = 48, 200, 0.4
RING = np.linspace(0, 2 * np.pi, 24, endpoint=False)
RECEIVERS = np.rint(CELLS / 2 + 17 * np.array([np.sin(RING), np.cos(RING)])).astype(int).T
SOURCES = RECEIVERS[::6]


class Strip:
    """This rank's rows of the grid."""

    def __init__(self, comm=MPI.COMM_WORLD):
        self.comm = comm
        self.rows = np.array_split(np.arange(CELLS), comm.size)[comm.rank]
        self.above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
        self.below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
        self.y, self.x = np.meshgrid(self.rows, np.arange(CELLS), indexing="ij")
        to_the_edge = np.minimum(np.minimum(self.x, self.y), CELLS - 1 - np.maximum(self.x, self.y))
        self.damping = np.exp(-0.004 * np.maximum(6 - to_the_edge, 0) ** 2)

    def owned(self, points):
        """Those of the points that lie in this strip, as an index into it."""
        mine = points[np.isin(points[:, 0], self.rows)]
        return mine[:, 0] - self.rows[0], mine[:, 1]

    def laplacian(self, field):
        padded = np.pad(field, 1)
        requests = [self.comm.Irecv(padded[0], self.above), self.comm.Irecv(padded[-1], self.below)]
        requests += [
            self.comm.Isend(padded[1], self.above),
            self.comm.Isend(padded[-2], self.below),
        ]
        MPI.Request.Waitall(requests)
        around = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
        return around - 4 * field

    def shot(self, speed, source):
        """What this strip's receivers hear from one source."""
        previous, field, traces = np.zeros_like(speed), np.zeros_like(speed), []
        sources, receivers = self.owned(source[None]), self.owned(RECEIVERS)
        courant = (speed * DT) ** 2
        for step in range(STEPS):
            following = 2 * field - previous + courant * self.laplacian(field)
            phase = (np.pi * (step * DT - 14) / 14) ** 2
            following[sources] += (1 - 2 * phase) * np.exp(-phase)
            previous, field = self.damping * field, self.damping * following
            traces.append(field[receivers])
        return np.array(traces)

    def misfit(self, speed, observed):
        local = sum(
            np.sum((self.shot(speed, source) - heard) ** 2)
            for source, heard in zip(SOURCES, observed)
        )
        return self.comm.allreduce(local / 2)
