"""Finds a fast inclusion from the waves that cross it, and saves a picture.

Needs SciPy and Matplotlib.

mpiexec -n 3 python invert.py [PICTURE] [ITERATIONS]
"""

import sys

import acoustics
import numpy as np
import scipy.optimize
from matplotlib.figure import Figure

import mpiad

picture = sys.argv[1] if len(sys.argv) > 1 else "inversion.png"
iterations = int(sys.argv[2]) if len(sys.argv) > 2 else 10

strip = acoustics.Strip()
comm, shape = strip.comm, (acoustics.CELLS, acoustics.CELLS)
truth = 1 + 0.15 * np.exp(-((strip.x - 28) ** 2 + (strip.y - 20) ** 2) / 30)
observed = [strip.shot(truth, source) for source in acoustics.SOURCES]
misfit_and_gradient = mpiad.value_and_grad(strip.misfit)


def whole(rows):
    return np.concatenate(comm.allgather(rows))


def objective(speeds):
    """Every rank runs the same optimiser on the whole model, and simulates its own rows."""
    misfit, gradient = misfit_and_gradient(speeds.reshape(shape)[strip.rows], observed)
    return misfit, whole(gradient).ravel()


start = np.ones(np.prod(shape))
bounds, options = scipy.optimize.Bounds(0.9, 1.3), {"maxiter": iterations}
result = scipy.optimize.minimize(
    objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
)
initial, truth = strip.misfit(np.ones_like(truth), observed), whole(truth)

if comm.rank == 0:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    speeds = {"True speed": truth, "Found": result.x.reshape(shape)}
    for axes, (title, speed) in zip(figure.subplots(1, 2), speeds.items()):
        image = axes.imshow(speed, vmin=0.98, vmax=1.15)
        axes.plot(*acoustics.RECEIVERS.T[::-1], "w.", *acoustics.SOURCES.T[::-1], "r*")
        axes.set_title(title)
    figure.colorbar(image, ax=figure.axes)
    figure.savefig(picture)
    print(
        f"{result.nfev} gradients reduced the misfit to {result.fun / initial:.2%} of the first."
        f" See {picture}."
    )
