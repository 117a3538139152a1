"""A pollutant in a river, which the flow carries and spreads, and which decays.

Each rank holds one reach. Plain mpi4py and NumPy: this file knows nothing of derivatives.
"""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
upstream = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
downstream = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL

CELLS, DX, DT = 90, 0.1, 0.02  # In kilometres and hours.
SURVEYS, STEPS_BETWEEN = 4, 30

x = np.array_split((np.arange(CELLS) + 0.5) * DX, comm.size)[comm.rank]  # This rank's cells.


def surveys(initial, inflow, speed, diffusivity, decay):
    """This rank's concentrations, with a row for each survey."""
    c = np.pad(initial, 1)
    rows = []
    for _ in range(SURVEYS):
        for _ in range(STEPS_BETWEEN):
            comm.Sendrecv(c[-2:-1], downstream, recvbuf=c[:1], source=upstream)
            comm.Sendrecv(c[1:2], upstream, recvbuf=c[-1:], source=downstream)
            carried = speed * (c[2:] - c[:-2]) / (2 * DX)
            spread = diffusivity * (c[2:] - 2 * c[1:-1] + c[:-2]) / DX**2
            c[1:-1] += DT * (spread - carried - decay * c[1:-1] + inflow)
        rows.append(c[1:-1].copy())
    return np.array(rows)


def whole(part):
    """All ranks' cells, on every rank."""
    return np.concatenate(comm.allgather(part), axis=-1)
