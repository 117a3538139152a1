"""Simulations whose loops are in numba, on a ring of ranks.

They are laid out as those in workloads.py are.
"""

import numba
import numpy as np
from solvers import comm, exchange
from workloads import uniform


@numba.njit
def _react(u, new, feed):
    for i in range(1, len(u) - 1):
        for j in range(1, u.shape[1] - 1):
            here = u[i, j]
            spread = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * here
            growth = here * (1 - here) if here > 0.3 else 0.7 * here
            new[i, j] = here + 0.2 * spread + feed[i, j] * growth


def numba_stencil(steps=300):
    """Reaction and diffusion, with a branch in each cell."""

    def population(start, feed):
        u, new = start.copy(), start.copy()
        for _ in range(steps):
            exchange(u)
            _react(u, new, feed)
            u, new = new, u
        return comm.allreduce(np.sum(u[1:-1] ** 2))

    return population, (uniform(0.1, 0.6, 380, 420), uniform(0.001, 0.003, 380, 420))


@numba.njit
def _accelerate(velocities, mine, everyone, stiffness):
    for i in range(len(mine)):
        for other in everyone:
            squared = 0.0
            for axis in range(3):
                squared += (mine[i, axis] - other[axis]) ** 2
            if squared < 0.2:
                push = stiffness * (0.2 - squared) ** 2 * np.exp(-squared)
                for axis in range(3):
                    velocities[i, axis] += push * (mine[i, axis] - other[axis])


def numba_pairs(steps=40):
    """Soft spheres, with a force between all pairs that are within a cutoff."""

    def energy(start, stiffness):
        places, velocities, everyone = (
            start.copy(),
            np.zeros_like(start),
            np.empty((comm.size * len(start), 3)),
        )
        for _ in range(steps):
            comm.Allgather(places, everyone)
            _accelerate(velocities, places, everyone, stiffness)
            places += 0.01 * velocities
        return comm.allreduce(np.sum(velocities**2))

    return energy, (uniform(0, 2, 640, 3), 0.05)


PROGRAMS = [numba_stencil, numba_pairs]
