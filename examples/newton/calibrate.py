"""Find the parameters of the plate in plate.py from its temperature, with scipy.optimize.

The optimiser asks for the gradient where it has just asked for the value, so the warm-started
solver does not iterate at all. `mpiad.implicit` gives it the derivative of its solution all the
same.

Run it with `mpiexec -n 3 python calibrate.py [CELLS] [PICTURE]`.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from plate import Plate, comm, dot
from scipy.optimize import minimize

import mpiad

Plate.solve = mpiad.implicit(Plate.residual)(Plate.solve)

cells = int(sys.argv[1]) if sys.argv[1:] else 24
picture = sys.argv[2] if sys.argv[2:] else "plate.png"
truth = np.array([0.6, 1.8, 3.0])
measured, plate = Plate(cells).solve(truth), Plate(cells)


def misfit(logarithms):
    error = plate.solve(np.exp(logarithms)) - measured
    return dot(error, error) / dot(measured, measured)


# Every rank runs the same optimiser, so each needs the whole gradient.
gradient = mpiad.grad(misfit, replicated=(0,))
steps = [np.zeros(3)]
result = minimize(
    misfit,
    steps[0],
    jac=gradient,
    method="L-BFGS-B",
    callback=lambda x: steps.append(x.copy()),
    options={"gtol": 1e-7, "ftol": 0},
)
found = np.exp(result.x)
assert np.allclose(found, truth, rtol=1e-3), found

temperature = np.concatenate(comm.allgather(plate.u))
if comm.rank == 0:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    field, progress = figure.subplots(1, 2)
    figure.colorbar(field.imshow(temperature, origin="lower", extent=(0, 1, 0, 1)))
    field.set_title("Temperature")
    progress.plot(np.exp(steps), label=["left conductivity", "right conductivity", "loss"])
    progress.hlines(truth, 0, len(steps) - 1, colors="grey", linestyles="dotted")
    progress.set(title="Parameters, and the true ones", xlabel="iteration")
    progress.legend()
    figure.savefig(picture)
    print(f"After {result.njev} gradients on {comm.size} ranks, the misfit is {result.fun:.1e}.")
    print(f"  true   {truth}\n  found  {found}\nThe parameters are recovered. See {picture}.")
