"""What an optimiser's calls cost: fresh inputs against repeated ones, and loops over single
elements.
"""

import statistics

import numpy as np
from mpi4py import MPI
from solvers import noisy
from timing import REPEATS, peak_gigabytes, report, seconds

import mpiad

comm = MPI.COMM_WORLD
left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def burgers(u):
    """The number of steps follows the largest speed, and each step solves a system until it has
    converged.
    """
    t = 0.0
    while t < 1.0:
        dt = min(0.05 / comm.allreduce(np.abs(u).max(), op=MPI.MAX), 1.0 - t + 1e-12)
        u = u - dt * u * (u - np.concatenate(([comm.sendrecv(u[-1], right, source=left)], u[:-1])))
        u, t = smoothed(u), t + dt
    return comm.allreduce(np.sum(u**2))


def smoothed(b):
    x = b
    while True:
        x, old = (b + 0.02 * np.roll(x, 1)) / 1.02, x
        if comm.allreduce(np.sum((x - old) ** 2)) < 1e-12:
            return x


def limited(u, sweeps=10):
    """Each cell takes one of two branches, of four arithmetic operations each."""
    for _ in range(sweeps):
        u[0] = comm.sendrecv(u[-2], right, source=left)
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                if u[i, j] > u[i - 1, j]:
                    u[i, j] = u[i, j] - 0.1 * u[i, j] * (u[i, j] - u[i - 1, j])
                else:
                    u[i, j] = 0.9 * u[i, j] + 0.05 * (u[i, j - 1] + u[i + 1, j])
    return comm.allreduce(np.sum(u**2))


def field(shape, seed):
    return np.random.default_rng([seed, comm.rank]).random(shape) * (1 + seed / 3)


# First, so that the peak of memory is this loop's.
gradient = mpiad.grad(limited)
gradient(field((102, 102), 0), 1)
for operations in (1, 4):
    took = seconds(gradient, field((102, 102), 0), 25 * operations)
    report(
        f"Element loop of {operations} million arithmetic operations, in seconds",
        took,
        10 * operations,
    )
    report("Its peak GB a rank", peak_gigabytes(), operations)

for fn, shape in ((burgers, 1000), (limited, (30, 30))):
    gradient = mpiad.grad(noisy(fn))
    gradient(field(shape, 0))
    ratios = [
        seconds(gradient, field(shape, seed)) / seconds(gradient, field(shape, seed))
        for seed in range(1, 1 + REPEATS)
    ]
    report(
        f"A call on a fresh input / on a repeated one, `{fn.__name__}`",
        statistics.median(ratios),
        2,
    )
