"""Finds a fast inclusion from the waves that cross it, and saves a picture.

Needs Matplotlib.

mpiexec -n 3 python invert.py [PICTURE] [ITERATIONS]
"""

import sys

import acoustics
import numpy as np
from matplotlib.figure import Figure

import mpiad

picture = sys.argv[1] if len(sys.argv) > 1 else "inversion.png"
iterations = int(sys.argv[2]) if len(sys.argv) > 2 else 10

strip = acoustics.Strip()
comm = strip.comm
truth = 1 + 0.15 * np.exp(-((strip.x - 28) ** 2 + (strip.y - 20) ** 2) / 30)
observed = [strip.shot(truth, source) for source in acoustics.SOURCES]

# Each rank optimises the speeds of its own rows.
start = np.ones_like(truth)
result = mpiad.minimize(strip.misfit, start, observed, lower=0.9, upper=1.3, maxiter=iterations)
initial = strip.misfit(start, observed)

truth, found = (np.concatenate(comm.allgather(rows)) for rows in (truth, result.x))
if comm.rank == 0:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    speeds = {"True speed": truth, "Found": found}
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
