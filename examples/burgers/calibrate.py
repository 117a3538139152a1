"""Finds the viscosity of Burgers flow on a ring of ranks, with the inner loop in numba.

mpiexec -n 2 python examples/burgers/calibrate.py
"""

import numba
import numpy as np
from mpi4py import MPI
from scipy.optimize import minimize

import mpiad

comm = MPI.COMM_WORLD
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
CELLS, STEPS, COURANT = 100, 200, 0.2


@numba.njit
def flux(a, b):
    upwind = a if a + b > 0 else b
    return upwind**2 / 2


@numba.njit
def step(u, new, viscosity):
    for i in range(1, len(u) - 1):
        outflow = flux(u[i], u[i + 1]) - flux(u[i - 1], u[i])
        new[i] = u[i] - COURANT * outflow + viscosity * (u[i - 1] - 2 * u[i] + u[i + 1])


def simulate(viscosity):
    x = (comm.rank * CELLS + np.arange(-1, CELLS + 1)) / (comm.size * CELLS)
    u, new = 0.3 + np.sin(2 * np.pi * x), np.zeros(CELLS + 2)
    for _ in range(STEPS):
        comm.Sendrecv(u[-2:-1], right, recvbuf=u[:1], source=left)
        comm.Sendrecv(u[1:2], left, recvbuf=u[-1:], source=right)
        step(u, new, viscosity)
        u, new = new, u
    return u[1:-1]


def misfit(viscosity):
    return comm.allreduce(np.sum((simulate(viscosity[0]) - measured) ** 2))


measured = simulate(0.25)
both = mpiad.value_and_grad(misfit, replicated=(0,))
(found,) = minimize(both, [0.05], jac=True, bounds=[(0.01, 0.35)]).x
if comm.rank == 0:
    print(f"The viscosity is {found:.4f}.")
