"""The part of `mpiad doctor` that runs on every rank."""

import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import api, ops
from mpiad.cli import on_ranks
from mpiad.cli.streams import show
from mpiad.errors import Error
from mpiad.runtime import devices, native
from mpiad.runtime.mpi import MPI

_MOST_RANKS_SHOWN = 8
# A small message is copied, by mpiad and again by MPI. One of megabytes takes the path of a
# program's large ones.
_LENGTH = 1 << 20
_RING = """
def ring(x, comm, left, right):
    return comm.allreduce(x @ comm.sendrecv(x**2, right, source=left))
"""
_STRAIGHT = (
    "goes straight to MPI. "
    "If the job crashes now, this MPI cannot reach these GPUs: unset MPIAD_CUDA_MPI."
)
_COPIED = (
    "is copied through the host. "
    "To see if MPI can take it straight, run this again with MPIAD_CUDA_MPI=1."
)


def run(first: Callable[[], None] = lambda: None) -> int:
    """Examine the ranks, after rank 0 has called `first`, and return the exit status."""
    if MPI.COMM_WORLD.rank == 0:
        first()
    return on_ranks.run(_examine)


def _examine() -> None:
    comm = MPI.COMM_WORLD

    def report(subject: str, text: str) -> None:
        if comm.rank == 0:
            show(subject, text)

    kinds = ", ".join(f"{device} ({device.device_kind})" for device in jax.local_devices())
    places = comm.allgather(
        f"{MPI.Get_processor_name()}: {kinds}; recordings use {devices.for_recordings()}"
    )
    for rank, place in enumerate(places[:_MOST_RANKS_SHOWN]):
        report(f"Rank {rank}", place)
    if jax.default_backend() != "cpu":
        report("GPU data", _STRAIGHT if native.mpi_reaches_gpus() else _COPIED)
    elif devices.visible_gpus():
        report(
            "Warning",
            'There is a GPU that JAX does not use. To use it, `pip install "jax[cuda12]"`.',
        )
    _check_gradients(comm)
    report(
        "Gradient",
        f"right on {comm.size} rank{'s' * (comm.size > 1)}, for mpi4py + NumPy and for JAX",
    )


def _check_gradients(comm: MPI.Intracomm) -> None:
    """Compare a gradient through each front end with the exact one.

    The objective is the sum over a ring of each rank's numbers times its left neighbour's squares.
    """
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    ramp = np.linspace(1, 2, _LENGTH)
    x = ramp + comm.rank
    exact = (ramp + left) ** 2 + 2 * x * (ramp + right)

    def traced(x: jax.Array) -> jax.Array:
        return ops.allreduce(jnp.sum(x * ops.sendrecv(x**2, x, left, right)), MPI.SUM)

    # The recorder does not look into mpiad's own files.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ring.py")
        path.write_text(_RING)
        recorded = api.grad(runpy.run_path(str(path))["ring"])(x, comm, left, right)
    for name, gradient in ("mpi4py + NumPy", recorded), ("JAX", api.grad(traced)(jnp.asarray(x))):
        if not all(comm.allgather(np.allclose(gradient, exact))):
            raise Error(
                f"The gradient of a {name} program is wrong. If MPIAD_CUDA_MPI is set, unset it.\n"
                "Otherwise try another MPI, and report this with the lines above."
            )


if __name__ == "__main__":
    sys.exit(run())
