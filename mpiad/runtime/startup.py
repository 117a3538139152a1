"""What every rank does once, together: at `import mpiad`, or at first use if MPI starts later than
that.
"""

import atexit
import functools
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from mpiad.compat.cpython import replaced
from mpiad.errors import Error, located
from mpiad.runtime import backend, devices, failure, native, settings, waiting
from mpiad.runtime.mpi import MPI

_TAPES_SHARE = 0.5

_ranks_on_node = 1
_world = backend.PerRank[MPI.Intracomm | None](lambda: None)


def start_if_possible() -> None:
    if MPI.Is_initialized() and not MPI.Is_finalized():
        private_world()


def private_world() -> MPI.Intracomm:
    """The duplicate of the world that `mpiad.ops` uses by default.

    Everything else is set up by the time it exists.
    """
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise Error(
            "MPI is not running. Use mpiad after MPI.Init_thread() and before MPI.Finalize()."
        )
    if _world.value is None:
        _world.value = _duplicate_world() if backend.model else _start()
    return _world.value


def kept_running() -> AbstractContextManager[None]:
    """Around the user's program, which may start and end MPI.

    It is running already, and the adjoint needs it.
    """
    return replaced(
        MPI,
        Init=lambda: None,
        Init_thread=lambda required=None: MPI.Query_thread(),
        Finalize=finalize_at_exit,
    )


@functools.cache
def finalize_at_exit() -> None:
    atexit.register(lambda: None if MPI.Is_finalized() else MPI.Finalize())


def _start() -> MPI.Intracomm:
    failure.end_job_on_errors()
    _check_launcher()
    _share_node(world := _duplicate_world())
    if world.size > 1:
        native.start_departures(_duplicate_world())
    failure.finish_at_exit()  # It runs first, since a rank with work in flight has not finished.
    return world


def _duplicate_world() -> MPI.Intracomm:
    return waiting.duplicate(MPI.COMM_WORLD, "`import mpiad`, which every rank must run")


def _check_launcher() -> None:
    sizes = [
        os.environ[name] for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE") if name in os.environ
    ]
    cause = (
        f"the mpiexec belongs to another MPI.\nUse the mpiexec of {MPI.get_vendor()[0]}, which"
        " mpi4py loaded."
    )
    if not sizes:  # In an allocation, an mpiexec starts its own helpers as Slurm's tasks.
        sizes = [settings.slurm_tasks()]
        cause = (
            f"srun has not connected {MPI.get_vendor()[0]}.\nGive srun an --mpi= from `srun"
            " --mpi=list`: pmix for Open MPI, pmi2 for MPICH.\nIf the tasks are separate jobs,"
            " unset SLURM_STEP_NUM_TASKS in them."
        )
    for size in sizes:
        if MPI.COMM_WORLD.size == 1 and size != "1":
            raise Error(
                located(
                    f"The launcher started {size} ranks, but each is alone in its world: {cause}"
                )
            )


def memory_share() -> float:
    """The bytes that a tape may take by default."""
    return _TAPES_SHARE * _node_memory() / _ranks_on_node


@functools.cache
def _node_memory() -> int:
    """A batch system or a container may grant less than the machine has, in this control group or
    in one above it.
    """
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = (
                ("memory", "memory.limit_in_bytes")
                if "memory" in controllers
                else ("", "memory.max")
            )
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}{folder}", name).read_text()))
    return min(limits)


def _share_node(world: MPI.Intracomm) -> None:
    """Left alone, XLA starts a thread for every core on every rank.

    It reads PJRT_NPROC when its backend starts.
    """
    global _ranks_on_node
    cores = (
        os.sched_getaffinity(0)
        if hasattr(os, "sched_getaffinity")
        else set(range(os.cpu_count() or 1))
    )
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    rivals = sum(bool(cores & theirs) for theirs in node.allgather(cores))
    _ranks_on_node = node.size
    devices.take_gpu(node.rank, node.allgather(devices.visible_gpus()))
    node.Free()
    os.environ.setdefault("PJRT_NPROC", str(max(1, len(cores) // rivals)))
