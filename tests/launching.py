"""Starting jobs with the mpiexec that belongs to this Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# As it was before MPI started in this process and added its own settings.
ENVIRONMENT = dict(os.environ) | {
    "OPENBLAS_NUM_THREADS": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def is_a_rank():
    """Whether this is a rank of a job that runs tests.

    The fixtures of those tests also run in its parent.
    """
    return "MPIAD_TEST_REPORTS" in os.environ


def start(ranks, *arguments, output, cwd=ROOT, **environment):
    mpiexec = shutil.which("mpiexec", path=str(Path(sys.executable).parent)) or "mpiexec"
    return subprocess.Popen(
        [mpiexec, "-n", str(ranks), sys.executable, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=ENVIRONMENT | environment,
    )


def stop(job):
    """A launcher that is terminated ends its ranks. One that is killed does not."""
    job.terminate()
    try:
        job.wait(20)
    except subprocess.TimeoutExpired:
        job.kill()
        job.wait()


def run(ranks, script, *arguments, timeout=400, **environment):
    """The exit status and the output of a script."""
    with start(
        ranks, script, *arguments, output=subprocess.PIPE, cwd=Path(script).parent, **environment
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            stop(job)
            raise AssertionError(f"{script} did not end in {timeout} s") from None
    return job.returncode, output
