"""What a Jacobian for four parameters costs after its first call, against forward differences.

The differences are charged four runs, since an optimiser has the fifth already.
"""

import numpy as np
from solvers import comm, down, exchange, laplacian, up
from timing import ratio, report

import mpiad


def channel(p):
    """Small arrays and many steps, as in most calibrations."""
    u = p[0] * np.sin(np.linspace(0, 3, 202) + comm.rank) ** 2
    for _ in range(400):
        comm.Sendrecv(u[-2:-1], down, recvbuf=u[:1], source=up)
        comm.Sendrecv(u[1:2], up, recvbuf=u[-1:], source=down)
        inner = u[1:-1]
        inner += p[1] * (u[2:] - 2 * inner + u[:-2]) - p[2] * (inner - u[:-2]) - p[3] * inner**2
    return np.concatenate(comm.allgather(u[1:-1:10]))


def plate(p):
    """A grid on which the arithmetic takes the time."""
    u = p[0] * np.outer(np.linspace(0, 1, 258), np.linspace(1, 2, 258) + comm.rank)
    for _ in range(100):
        exchange(u)
        inner = u[1:-1, 1:-1]
        inner += p[1] * laplacian(u) + p[2] * inner - p[3] * inner**2
    return np.concatenate(comm.allgather(u[1:-1:16, 1:-1:16].ravel()))


def steady(p, tolerance=1e-20):
    """A loop that runs until it has converged, which has to be checked at moved arguments."""
    u, heating = np.zeros((66, 66)), np.outer(np.linspace(0, 1, 64), np.linspace(1, 2, 64))
    change = 1.0
    while change > tolerance:
        exchange(u)
        inner = u[1:-1, 1:-1]
        step = p[0] * heating + p[1] * laplacian(u) - (0.1 + p[2]) * inner - p[3] * inner**2
        inner += step
        change = comm.allreduce(np.sum(step**2))
    return np.concatenate(comm.allgather(u[1:-1:16, 1:-1:16].ravel()))


def loose(p):
    """The same loop, stopped so soon that one run cannot vouch for its derivative."""
    return steady(p, 1e-10)


def cost(fn):
    jacobian, p = mpiad.jacobian(fn, replicated=0), np.array([1.0, 0.2, 0.01, 0.002])
    here = fn(p)

    def differences():
        return np.transpose([(fn(p + step) - here) / 1e-8 for step in 1e-8 * np.eye(4)])

    assert np.allclose(jacobian(p), differences(), rtol=1e-4, atol=1e-4)
    return ratio(lambda: jacobian(p + 1e-4 * comm.bcast(np.random.random(4))), differences)


for fn in (channel, plate, steady, loose):
    report(f"A Jacobian for 4 parameters / finite differences, `{fn.__name__}`", cost(fn), 1)
