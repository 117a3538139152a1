"""Setting up a real rank's process: how it fails and ends, and its share of the node."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from mpiad.errors import Error, located
from mpiad.runtime import devices, failure, native, settings, waiting
from mpiad.runtime.mpi import MPI

IMPORTING = "`import mpiad`, which every rank must run"  # What a rank waits for in `start`.

_ranks_on_node = 1


def start() -> MPI.Intracomm:
    """Set the process up, once, and return a duplicate of the world. Collective."""
    failure.end_job_on_errors()
    _check_launcher()
    world = waiting.duplicate(MPI.COMM_WORLD, IMPORTING)
    _share_node(world)
    if world.size > 1:
        native.start_departures(waiting.duplicate(MPI.COMM_WORLD, IMPORTING))
    failure.finish_at_exit()  # It runs first, since a rank with work in flight has not finished.
    return world


def _check_launcher() -> None:
    """Refuse a job whose launcher has started several processes, each in a world of its own."""
    vendor, _ = MPI.get_vendor()
    names = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
    if sizes := [os.environ[name] for name in names if name in os.environ]:
        cause = (
            "the mpiexec belongs to another MPI.\n"
            f"Use the mpiexec of {vendor}, which mpi4py loaded."
        )
    else:  # Slurm comes second: in an allocation, an mpiexec starts its helpers as Slurm's tasks.
        sizes = [settings.slurm_tasks()]
        cause = (
            f"srun has not connected {vendor}.\n"
            "Give srun an --mpi= from `srun --mpi=list`: pmix for Open MPI, pmi2 for MPICH.\n"
            "If the tasks are separate jobs, unset SLURM_STEP_NUM_TASKS in them."
        )
    for size in sizes:
        if MPI.COMM_WORLD.size == 1 and size != "1":
            text = f"The launcher started {size} ranks, but each is alone in its world: {cause}"
            raise Error(located(text))


def _share_node(world: MPI.Intracomm) -> None:
    """Divide the node's cores and GPUs among its ranks.

    Left alone, XLA starts a thread for every core on every rank. It reads PJRT_NPROC when its
    backend starts.
    """
    global _ranks_on_node
    if hasattr(os, "sched_getaffinity"):
        cores = os.sched_getaffinity(0)
    else:
        cores = set(range(os.cpu_count() or 1))
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    rivals = sum(bool(cores & theirs) for theirs in node.allgather(cores))
    _ranks_on_node = node.size
    devices.take_gpu(node.rank, node.allgather(devices.visible_gpus()))
    node.Free()
    os.environ.setdefault("PJRT_NPROC", str(max(1, len(cores) // rivals)))


def is_on_one_node() -> bool:
    return _ranks_on_node == MPI.COMM_WORLD.size


def memory_of_a_rank() -> float:
    """An equal part of the node's memory, in bytes."""
    return _node_memory() / _ranks_on_node


@functools.cache
def _node_memory() -> int:
    """The least of the machine's memory and the limits of this control group and those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers:  # Version 1 of control groups.
                root, name = "memory", "memory.limit_in_bytes"
            else:
                root, name = "", "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}{folder}", name).read_text()))
    return min(limits)
