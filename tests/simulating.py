"""Verifying programs on simulated ranks, in this process."""

import textwrap

from mpiad.scripts import Script
from mpiad.verifier import scripts
from mpiad.verifier.search import Budget

PRELUDE = """\
import sys, time
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
left, right = (rank - 1) % size, (rank + 1) % size
a, b, c = np.ones(4), np.zeros(4), np.zeros(4)
"""


def write(folder, body):
    path = folder / "program.py"
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


def verify(folder, ranks, body, runs=1000, **options):
    return scripts.verify(Script(str(write(folder, body))), ranks, Budget.of(runs), **options)


def call(ranks, function, runs=1000, **options):
    """With a function in the place of a script."""
    return scripts.verify(
        Script(__file__), ranks, Budget.of(runs), lambda namespace: function(), **options
    )


def kinds(report):
    return {finding.kind for finding in report.findings}


def marked(body):
    """The numbers of the lines that end in `# <-`."""
    return {
        number
        for number, line in enumerate((PRELUDE + body).splitlines(), 1)
        if line.endswith("# <-")
    }
