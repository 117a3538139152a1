"""What is left after 10,000 gradient calls and 1,000 new communicators.

An argument, such as 0.1, scales both.
"""

import gc
import os
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from mpi4py import MPI
from solvers import noisy

import mpiad
from mpiad import ops
from mpiad.runtime import native

WARM_UP = 40  # Calls: enough to fill the cache of compiled programs.

world = MPI.COMM_WORLD
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
scale = float(sys.argv[1]) if sys.argv[1:] else 1.0


def recorded(x, comm=world):
    return comm.allreduce(np.sum(x * comm.sendrecv(x**2, right, source=left)))


def traced(x, comm=world):
    return ops.allreduce(
        jnp.sum(x * ops.sendrecv(x**2, x, left, right, comm=comm)), MPI.SUM, comm=comm
    )


def on_a_new_communicator(x):
    comm, fn = world.Dup(), recorded if isinstance(x, np.ndarray) else traced
    mpiad.grad(lambda x: fn(x, comm), comm=comm)(x)
    comm.Free()


def holdings():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "kB": pages * os.sysconf("SC_PAGE_SIZE") // 1000,
        "objects": len(gc.get_objects()),
        **native.usage(),
    }


def watch(what, call, x, count):
    count = max(1, round(scale * count))
    for _ in range(WARM_UP):
        call(x)
    before = holdings()
    for _ in range(count):
        call(x)
    growth = {
        name: world.allreduce(after - before[name], MPI.MAX) for name, after in holdings().items()
    }
    if world.rank == 0:
        print(
            f"{count:,} {what}:",
            ", ".join(f"{name} {change:+}" for name, change in growth.items()),
            flush=True,
        )


watch("replays", mpiad.grad(recorded, jit=True), np.ones(1000), 10_000)
watch("default calls", mpiad.grad(recorded), np.ones(1000), 10_000)
watch("calls that must run the function", mpiad.grad(noisy(recorded)), np.ones(1000), 10_000)
watch("traced calls", mpiad.grad(traced), jnp.ones(1000), 10_000)
watch("recordings on new communicators", on_a_new_communicator, np.ones(1000), 1_000)
watch("traced calls on new communicators", on_a_new_communicator, jnp.ones(1000), 1_000)
