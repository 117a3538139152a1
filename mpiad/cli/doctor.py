"""Show the MPI, launcher, JAX and devices in use, try a gradient, and say how to mend faults."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata

from mpiad.cli import launching
from mpiad.cli.options import FAILED
from mpiad.cli.streams import show
from mpiad.errors import Error, WrongCall

_PACKAGES = ("mpiad", "jax", "jaxlib", "mpi4py", "numpy")
_RANKS = 2
_PATIENCE_SECONDS = 120


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under mpiexec or srun, it tries the ranks that they have started."


def run(args: argparse.Namespace) -> int:
    if args.script_arguments:
        raise WrongCall("mpiad doctor takes no arguments.")
    if launching.is_launched():
        from mpiad.cli import checkup

        return checkup.run(first=_show_software)
    launching.load_without_starting()
    _show_software()
    launcher = launching.mpiexec()
    show("Launcher", launcher)
    if (found := shutil.which("mpiexec")) is None:
        show("Warning", f"There is no mpiexec on PATH. Add {os.path.dirname(launcher)} to it.")
    elif not launching.belongs(found):
        show(
            "Warning",
            f"{found}, the first on PATH, belongs to another MPI. Start your jobs with {launcher}.",
        )
    _try_ranks(launcher)
    return 0


def _show_software() -> None:
    from mpiad.runtime.mpi import MPI

    vendor, version = MPI.get_vendor()
    show("Python", f"{platform.python_version()}, {sys.executable}")
    show("Packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    library = launching.library() or "at an unknown path"
    show("MPI", f"{vendor} {'.'.join(map(str, version))}, {library}")
    settings = [
        f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("MPIAD_")
    ]
    show("Settings", " ".join(settings) or "none")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _try_ranks(launcher: str) -> None:
    command = [launcher, "-n", str(_RANKS), sys.executable, "-m", "mpiad.cli.checkup"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=launching.environment(_RANKS)
    ) as job:
        try:
            status = job.wait(_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()
            status, outcome = FAILED, f"did not finish in {_PATIENCE_SECONDS} s"
        else:
            outcome = f"ended with status {status}"
    if status:
        raise Error(
            f"The gradient on {_RANKS} ranks {outcome}. "
            "If the lines above do not give the remedy, try MPI alone:\n"
            f"    {launcher} -n {_RANKS} {sys.executable} -m mpi4py.bench helloworld\n"
            "Where only the batch system may start ranks, "
            "run `srun -n 2 mpiad doctor` in an allocation."
        )
