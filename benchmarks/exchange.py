"""One exchange in a compiled loop, beside one in an mpi4py loop."""

import jax
import jax.numpy as jnp
import numpy as np
from solvers import comm, down, up
from timing import ratio, report

from mpiad import ops


@jax.jit
def compiled(sent, count):
    return jax.lax.fori_loop(
        0, count, lambda _, old: ops.sendrecv(sent, old, up, down), jnp.zeros_like(sent)
    )


def plain(sent, count):
    received = np.zeros_like(sent)
    for _ in range(count):
        comm.Sendrecv(sent, down, recvbuf=received, source=up)


def cost(size, count):
    sent = np.ones(size // 4, np.float32)
    on_device = jnp.asarray(sent)
    return ratio(lambda: compiled(on_device, count).block_until_ready(), lambda: plain(sent, count))


for name, size, count, aim in (
    ("8 B", 8, 50_000, 0.5),
    ("8 KiB", 8 << 10, 20_000, 1.0),
    ("8 MiB", 8 << 20, 100, 1.5),
):
    report(f"An exchange of {name} in a compiled loop / in an mpi4py loop", cost(size, count), aim)
