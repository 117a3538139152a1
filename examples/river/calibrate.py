"""Find four parameters of a spill from noisy surveys of the river, with their error bars.

Run it with `mpiexec -n 3 python calibrate.py [PICTURE]`.
"""

import sys

import numpy as np
import river
from matplotlib.figure import Figure
from river import comm
from scipy.optimize import least_squares

import mpiad

picture = sys.argv[1] if sys.argv[1:] else "calibration.png"
NAMES, NOISE = ("peak", "speed", "diffusivity", "decay"), 0.02


def model(parameters):
    peak, speed, diffusivity, decay = parameters
    spill = peak * np.exp(-(((river.x - 2) / 0.5) ** 2))
    return river.whole(river.surveys(spill, 0.0, speed, diffusivity, decay))


def residuals(parameters):
    """They are the same on all ranks, so every rank's optimiser takes the same steps."""
    return ((model(parameters) - measured) / NOISE).ravel()


truth = np.array([2.0, 1.5, 0.12, 0.3])
measured = model(truth) + np.random.default_rng(0).normal(0, NOISE, (river.SURVEYS, river.CELLS))

jacobian = mpiad.jacobian(residuals, replicated=0)
fit = least_squares(residuals, [1.0, 1.2, 0.2, 0.1], jac=jacobian, bounds=(0, [9, 3, 0.24, 2]))
errors = np.sqrt(np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
assert np.all(np.abs(fit.x - truth) < 3 * errors), (fit.x, errors)

x, fitted = river.whole(river.x), model(fit.x)
if comm.rank == 0:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(2, 1))
    curves.plot(x, measured.T, ".", color="grey", markersize=3)
    curves.plot(x, fitted.T)
    curves.set(title="Surveys and the fit", xlabel="km", ylabel="concentration")
    bars.errorbar(NAMES, fit.x / truth, 2 * errors / truth, fmt="o", capsize=4)
    bars.axhline(1, color="grey")
    bars.set_title("Found / true, ± 2 standard errors")
    figure.savefig(picture)
    for name, true, found, error in zip(NAMES, truth, fit.x, errors):
        print(f"{name:12} true {true:.4f}   found {found:.4f} +- {error:.4f}")
    print(f"That took {fit.njev} Jacobians on {comm.size} ranks. See {picture}.")
