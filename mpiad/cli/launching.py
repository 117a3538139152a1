"""Starting a command's ranks, with the mpiexec of the MPI that mpi4py loads.

The mpiexec of another MPI would start lone ranks.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from mpiad.errors import Error, WrongCall
from mpiad.runtime import settings

_STARTED = "MPIAD_STARTED_RANKS"
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def become_ranks(count: int | None, words: Sequence[str]) -> None:
    """Return on each rank of the job. If there is none yet, this process becomes its mpiexec."""
    if count is None or os.environ.pop(_STARTED, ""):
        return
    size = next(filter(None, map(os.environ.get, _SIZES)), None)
    if size or (size := settings.slurm_tasks()) != "1":
        if size != str(count):
            raise WrongCall(
                f"-n {count}, but a launcher has started {size} ranks already. "
                "Leave out one or the other."
            )
        return
    launcher = mpiexec()
    command = [launcher, "-n", str(count), sys.executable, "-m", "mpiad", *words]
    os.execve(launcher, command, environment(count) | {_STARTED: "1"})


def is_launched() -> bool:
    return (
        any(name in os.environ for name in (*_SIZES, "PMIX_RANK", "PMI_RANK"))
        or settings.slurm_tasks() != "1"
    )


def environment(count: int) -> dict[str, str]:
    """The environment for an mpiexec that starts `count` ranks.

    With more ranks than cores, Open MPI would by default refuse to start, and MPICH's waiting ranks
    would keep their cores.
    """
    defaults = {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    if count > (os.cpu_count() or 1):
        defaults["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    return defaults | dict(os.environ)


def load_without_starting() -> ModuleType:
    """Load mpi4py's `MPI` without starting it, since a process in a job cannot start another."""
    import mpi4py

    mpi4py.rc.initialize = False
    from mpiad.runtime.mpi import MPI

    return MPI


def belongs(launcher: str) -> bool:
    """Whether a launcher is of the same family as the MPI that mpi4py loads."""
    try:
        said = subprocess.run(
            [launcher, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    is_open_mpi = b"Open MPI" in said or b"OpenRTE" in said
    vendor: str = load_without_starting().get_vendor()[0]
    return is_open_mpi == (vendor == "Open MPI")


def mpiexec() -> str:
    vendor = load_without_starting().get_vendor()[0]
    for path in _candidates("openmpi" if vendor == "Open MPI" else "mpich"):
        if belongs(path):
            return path
    raise Error(
        f"mpi4py loads {vendor}, and its mpiexec is neither beside that library nor on PATH.\n"
        "Start the ranks yourself and leave -n out, as in `srun -n 4 mpiad grad ...`."
    )


def _candidates(flavour: str) -> Iterator[str]:
    prefixes = list(loaded.parents)[1:2] if (loaded := library()) else []
    for folder in (*(prefix / "bin" for prefix in prefixes), Path(sys.executable).parent, None):
        for name in (f"mpiexec.{flavour}", "mpiexec"):
            if path := shutil.which(name, path=folder):
                yield path


class _Symbol(ctypes.Structure):
    """The `Dl_info` of dladdr."""

    _fields_ = tuple((name, ctypes.c_char_p) for name in ("file", "base", "name", "address"))


def library() -> Path | None:
    """The file of the MPI that mpi4py loads."""
    from mpiad.runtime.mpi import MPI

    symbol = _Symbol()
    found = ctypes.CDLL(None).dladdr(ctypes.CDLL(MPI.__file__).MPI_Init, ctypes.byref(symbol))
    return Path(os.fsdecode(symbol.file)).resolve() if found else None
