"""The receives leave the tag open, as mpi4py's do by default. For 2 ranks.

With the argument `by-hand`, an adjoint follows that was written by swapping sends and receives. It
hangs.
"""

import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
other = 1 - comm.rank
x, y = np.ones(2), np.zeros(2)

comm.Sendrecv(x, other, sendtag=7, recvbuf=y, source=other)
J = np.sum(y**2)

if "by-hand" in sys.argv:
    y_bar, x_bar = 2 * y, np.zeros(2)
    comm.Sendrecv(y_bar, other, recvbuf=x_bar, source=other, recvtag=7)
