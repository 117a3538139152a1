"""The heat solver in JAX: its gradient with mpiad.ops, beside that of its port to mpi4jax.

`make bench-peer` runs it.

The ring is periodic, since mpi4jax's gradient is wrong with PROC_NULL.
"""

import functools

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
import solvers
from mpi4py import MPI
from solvers import down, laplacian, up
from timing import ratio, report

import mpiad

jax.config.update("jax_enable_x64", True)


def heat(library, u, k):
    def step(_, u):
        u = u.at[0].set(library.sendrecv(u[-2], u[0], up, down, sendtag=0, recvtag=0))
        u = u.at[-1].set(library.sendrecv(u[1], u[-1], down, up, sendtag=0, recvtag=0))
        return u.at[1:-1, 1:-1].add(0.1 * k * laplacian(u))

    return library.allreduce(jnp.sum(jax.lax.fori_loop(0, 100, step, u) ** 2), MPI.SUM)


u, k = solvers.fields(512, 512)
direction = np.random.default_rng(solvers.comm.rank).standard_normal(u.shape)
# Exact, since it is quadratic.
slope = (solvers.heat(u + direction, k) - solvers.heat(u - direction, k)) / 2
args = jnp.asarray(u), jnp.asarray(k)
ours, theirs = (
    mpiad.grad(functools.partial(heat, mpiad.ops)),
    jax.jit(jax.grad(functools.partial(heat, mpi4jax))),
)
for gradient in (ours, theirs):
    np.testing.assert_allclose(
        solvers.comm.allreduce(np.vdot(gradient(*args), direction)), slope, rtol=1e-7
    )
cost = ratio(lambda: ours(*args).block_until_ready(), lambda: theirs(*args).block_until_ready())
report("Gradient for `u` of the solver in JAX: mpiad / mpi4jax under `jit(grad)`", cost, 0.5)
