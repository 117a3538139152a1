"""What the benchmarks share."""

import resource
import statistics
import time

from mpi4py import MPI

REPEATS = 5


def seconds(function, *args):
    MPI.COMM_WORLD.Barrier()
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def ratio(measured, baseline):
    """They take turns, so that both meet the same machine."""
    measured(), baseline()
    return statistics.median(seconds(measured) / seconds(baseline) for _ in range(REPEATS))


def report(measure, figure, aim=""):
    """A row of the table in docs/performance.md."""
    if MPI.COMM_WORLD.rank == 0:
        print(f"| {measure} | {figure:.2f} | {aim} |", flush=True)


def peak_gigabytes():
    return MPI.COMM_WORLD.allreduce(
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, MPI.MAX
    )
