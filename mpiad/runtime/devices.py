"""Which GPU a rank takes, and where recorded programs compute their gradients."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from mpiad import compat
from mpiad.errors import Error, located
from mpiad.runtime import settings


def visible_gpus() -> list[str]:
    """The names of the GPUs that this process may use.

    Starting CUDA would fix its settings and break `fork`, so this asks NVIDIA's management library.
    """
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(",", " ").split() if not name.startswith("-")]
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    count = ctypes.c_uint(0)
    if library.nvmlInit_v2() == 0:
        library.nvmlDeviceGetCount_v2(ctypes.byref(count))
        library.nvmlShutdown()
    return list(map(str, range(count.value)))


def take_gpu(local_rank: int, visible: Sequence[list[str]]) -> None:
    """Choose this rank's GPU, given the GPUs that are `visible` to each rank on the node.

    Ranks that see the same GPUs take them in turn.
    """
    mine = visible[local_rank]
    rivals = [rank for rank, theirs in enumerate(visible) if theirs == mine]
    if not mine or len(rivals) == 1 or jax.config.read(compat.VISIBLE_GPUS) != "all":
        return
    if len(mine) > 1:
        jax.config.update(compat.VISIBLE_GPUS, str(rivals.index(local_rank) % len(mine)))
    if len(rivals) > len(mine):  # The first to start would take most of a shared GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def for_recordings() -> Any:
    """The JAX device that MPIAD_DEVICE chooses."""
    if settings.choice("MPIAD_DEVICE", "cpu", "gpu") != "gpu":
        return jax.local_devices(backend="cpu")[0]
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError as error:
        text = (
            f"MPIAD_DEVICE is gpu, but JAX finds none: {error}\n"
            "Install JAX with CUDA, or unset MPIAD_DEVICE."
        )
        raise Error(located(text)) from None


@contextmanager
def as_for_recordings() -> Iterator[None]:
    """Run the block on the device for recordings, with NumPy's precision.

    By default a GPU multiplies float32 matrices with fewer digits than NumPy does.
    """
    device = for_recordings()
    with jax.default_device(device):
        if device.platform == "cpu":
            yield
        else:
            with jax.default_matmul_precision("highest"):
                yield
