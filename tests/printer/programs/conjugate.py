"""Conjugate gradients for -u'' + reaction * u = source, on a chain of ranks."""

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
rank, size = comm.Get_rank(), comm.Get_size()
left = rank - 1 if rank > 0 else MPI.PROC_NULL
right = rank + 1 if rank < size - 1 else MPI.PROC_NULL

POINTS = 48
ITERATIONS = 10
h = 1 / (POINTS + 1)
x = np.array_split(np.arange(1, POINTS + 1) * h, size)[rank]


def dot(a, b):
    return comm.allreduce(a @ b)


def apply(v, reaction):
    """The operator times a vector."""
    padded = np.zeros(len(v) + 2)
    padded[1:-1] = v
    comm.Sendrecv(padded[1:2], dest=left, recvbuf=padded[-1:], source=right)
    comm.Sendrecv(padded[-2:-1], dest=right, recvbuf=padded[:1], source=left)
    return (2 * v - padded[2:] - padded[:-2]) / h**2 + reaction * v


def solve(source, reaction):
    u = np.zeros_like(source)
    r = source.copy()
    p = r.copy()
    rr = dot(r, r)
    for _ in range(ITERATIONS):
        ap = apply(p, reaction)
        alpha = rr / dot(p, ap)
        u += alpha * p
        r -= alpha * ap
        rr_new = dot(r, r)
        p = r + rr_new / rr * p
        rr = rr_new
    return u


def loss(source, reaction):
    u = solve(source, reaction)
    return dot(u, u)


arguments = np.exp(-30 * (x - 0.3) ** 2), 1 + x

if __name__ == "__main__":
    print(loss(*arguments))
