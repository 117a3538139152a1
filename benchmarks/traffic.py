"""The adjoint's messages and bytes beside the forward program's, on simulated ranks.

Run it without mpiexec.
"""

import sys
import tempfile
from pathlib import Path

from mpiad.scripts import Script
from mpiad.verifier import scripts
from mpiad.verifier.search import Budget

PROGRAM = """
import mpiad
from solvers import fields, heat

mpiad.grad(heat)(*fields(8, 8), 2)
"""


def traffic(world, sweep):
    """The program's own sends, less the recording's replay of them on mpiad's communicators."""
    operations = (
        operation for rank in world.ranks.values() for operation in rank.operations.values()
    )
    sends = [
        op for op in operations if op.kind == "send" and op.sweep == sweep and not op.is_internal
    ]
    sends = [op for op in sends if sweep == "adjoint" or not op.context.name]
    return len(sends), sum(op.amount.size for op in sends)


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "program.py").write_text(PROGRAM)
    Path(folder, "solvers.py").write_text(Path(__file__).with_name("solvers.py").read_text())
    for ranks in map(int, sys.argv[1:] or (4, 64, 1024)):
        report = scripts.verify(
            Script(str(Path(folder, "program.py"))), ranks, Budget.of(1), worlds=(worlds := [])
        )
        assert report.ok, report
        print(
            f"| {ranks:,} |",
            *(f"{n:,} |" for sweep in ("forward", "adjoint") for n in traffic(worlds[0], sweep)),
            flush=True,
        )
