"""What a gradient costs on the programs in workloads.py, kernels.py and compiled.py.

Run it without mpiexec.

Each program runs in a job of its own with an empty cache. Each call gets a new input, as under an
optimiser. The last gradient is checked against central differences, and the exit status is 1 if one
is wrong or missing.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS = {"workloads": 2, "kernels": 1, "compiled": 2}
MODES = "default", "jit"
COMPILING_CALLS, LATER_CALLS = 3, 3  # After the first. A program is compiled once it has come back.
# With glibc's default thresholds, page faults would slow NumPy's baseline.
SETTINGS = {"MALLOC_MMAP_THRESHOLD_": "1000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
SETTINGS |= {"OPENBLAS_NUM_THREADS": "1", "MPIAD_PROGRESS": "0"}


def measure(suite, name, scale, jit, results):
    """On each of the job's ranks."""
    import numpy as np
    from mpi4py import MPI
    from timing import seconds

    import mpiad

    comm, build = MPI.COMM_WORLD, getattr(importlib.import_module(suite), name)
    objective, start = build(max(3, round(scale * build.__defaults__[0])))
    gradient, rng = (
        mpiad.grad(objective, tuple(range(len(start))), jit=jit),
        np.random.default_rng(comm.rank),
    )
    bars = []

    def near(args, distance):
        return [x * (1 + distance * rng.uniform(-1, 1, np.shape(x))) for x in args]

    def both(args):
        bars.clear()
        times = seconds(objective, *args), seconds(lambda: bars.extend(gradient(*args)))
        return [comm.allreduce(time, MPI.MAX) for time in times]

    first = both(near(start, 0.01))[1]
    compiling = sum(both(near(start, 0.01))[1] for _ in range(COMPILING_CALLS))
    later = [both(args := near(start, 0.01)) for _ in range(LATER_CALLS)]
    ahead = near(args, 1e-7)
    change = objective(*ahead) - objective(*(2 * x - moved for x, moved in zip(args, ahead)))
    predicted = comm.allreduce(
        sum(2 * np.sum(bar * (moved - x)) for bar, moved, x in zip(bars, ahead, args))
    )
    forward, ratio = (
        statistics.median(run for run, _ in later),
        statistics.median(call / run for run, call in later),
    )
    if comm.rank == 0:
        Path(results).write_text(
            json.dumps([forward, first, compiling, ratio, float(abs(predicted / change - 1))])
        )


def launch(suite, name, jit, options):
    """The figures, or why there are none."""
    beside = Path(sys.executable).with_name("mpiexec")
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        call = f"import costs; costs.measure{(suite, name, options.scale, jit, str(results))}"
        job = subprocess.Popen(
            [
                beside if beside.exists() else "mpiexec",
                "-n",
                str(RANKS[suite]),
                sys.executable,
                "-c",
                call,
            ],
            cwd=Path(__file__).parent,
            env=SETTINGS | os.environ | {"MPIAD_CACHE": str(Path(folder, "cache"))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        try:
            job.wait(options.timeout)
        except subprocess.TimeoutExpired:
            return f"no answer in {options.timeout:g} s"
        finally:
            job.terminate()  # Killed outright, mpiexec could not end its ranks.
            job.wait()
        return (
            json.loads(results.read_text()) if results.exists() else f"exit status {job.returncode}"
        )


def table(suite, names, options):
    """Print it, and return whether every gradient was right."""
    headings = "First call, s", "Next three, s", "Later call / run"
    columns = [
        heading + ", `jit=True`" * (mode == "jit") for mode in options.modes for heading in headings
    ]
    print(
        row(suite.title(), "Run, ms", *columns),
        row(*["---"] * (2 + len(columns))),
        sep="\n",
        flush=True,
    )
    ratios = {mode: [] for mode in options.modes}
    for name in names:
        forward, cells = "", []
        for mode in options.modes:
            if isinstance(figures := launch(suite, name, mode == "jit", options), str):
                cells += ["", "", figures]
                continue
            run, first, compiling, ratio, error = figures
            forward, is_right = forward or f"{1e3 * run:.1f}", error < 1e-3
            cells += [
                f"{first:.1f}",
                f"{compiling:.1f}",
                f"{ratio:.2f}" if is_right else f"WRONG by {error:.1e}",
            ]
            ratios[mode] += [ratio] * is_right
        print(row(name, forward, *cells), flush=True)
    means = [
        f"{statistics.geometric_mean(found):.2f}" if found else "" for found in ratios.values()
    ]
    print(
        row("Geometric mean", "", *(cell for mean in means for cell in ("", "", mean))), end="\n\n"
    )
    return all(len(found) == len(names) for found in ratios.values())


def row(*cells):
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="programs, or the name of a file of them (default: all)"
    )
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each program")
    parser.add_argument(
        "--scale", type=float, default=1, help="a factor for the programs' steps or sizes"
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=MODES,
        default=MODES[:1],
        help="with no option, or with jit=True",
    )
    options = parser.parse_args()
    suites = {suite: programs_of(suite) for suite in RANKS}
    wanted = set(options.names or suites)
    if unknown := wanted.difference(suites, *suites.values()):
        parser.error(f"there is no program called {', '.join(sorted(unknown))}")
    chosen = {
        suite: [name for name in names if wanted & {suite, name}] for suite, names in suites.items()
    }
    verdicts = [table(suite, names, options) for suite, names in chosen.items() if names]
    return not all(verdicts)


def programs_of(suite):
    """In a process of its own, since one that has started MPI cannot always launch a job."""
    code = f"import {suite}; print(*(build.__name__ for build in {suite}.PROGRAMS))"
    return subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, text=True
    ).split()


if __name__ == "__main__":
    sys.exit(main())
