"""Two messages with the same peer and tag, which are waited for in the opposite order.

For 2 ranks.
"""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
x, first, second = np.array([1.0, 2.0]), np.zeros(1), np.zeros(1)

if comm.rank == 0:
    comm.Send(x[:1], dest=1)
    comm.Send(x[1:], dest=1)
else:
    early = comm.Irecv(first, source=0, tag=0)
    late = comm.Irecv(second, source=0, tag=0)
    late.Wait()
    early.Wait()
J = first[0] + 10 * second[0]
