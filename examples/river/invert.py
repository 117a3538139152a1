"""Find where a pollutant flows into the river, and how fast it decays, from surveys.

The inflow is a distributed field, which cannot be negative. The decay is one number that all ranks
share. Only the picture gathers anything.

Run it with `mpiexec -n 3 python invert.py [PICTURE]`.
"""

import sys

import numpy as np
import river
from matplotlib.figure import Figure
from river import comm, x

import mpiad

picture = sys.argv[1] if sys.argv[1:] else "inversion.png"


def surveys(p):
    return river.surveys(np.zeros_like(x), p["inflow"], 1.5, 0.12, p["decay"])


def misfit(p, measured):
    return comm.allreduce(np.sum((surveys(p) - measured) ** 2))


inflow = np.maximum(0, 1 - (x - 2) ** 2) + 0.6 * np.maximum(0, 1 - 2 * np.abs(x - 6))
truth = {"inflow": inflow, "decay": 0.3}

history = []
result = mpiad.minimize(
    misfit,
    {"inflow": np.zeros_like(x), "decay": 0.1},
    surveys(truth),
    lower=0,
    upper={"decay": 2},
    replicated="decay",
    tol=1e-5,
    callback=lambda so_far: history.append(so_far.fun),
)
found = result.x
assert result.success, result.message
assert np.allclose(found["inflow"], inflow, atol=0.02) and abs(found["decay"] - 0.3) < 1e-3

cells, true_inflow, found_inflow = map(river.whole, (x, inflow, found["inflow"]))
if comm.rank == 0:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    field, progress = figure.subplots(1, 2, width_ratios=(2, 1))
    field.plot(cells, true_inflow, label="true")
    field.plot(cells, found_inflow, ".", label="found")
    field.set(title="Inflow", xlabel="km")
    field.legend()
    progress.semilogy(history)
    progress.set(title="Misfit", xlabel="iteration")
    figure.savefig(picture)
    print(f"The decay is {found['decay']:.4f}, and the true one is {truth['decay']}.")
    print(f"That took {result.nfev} gradients on {comm.size} ranks. See {picture}.")
