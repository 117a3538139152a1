"""Find the parameters of the plate in plate.py from its temperature, with scipy.optimize.

The optimiser asks for the gradient where it has just asked for the value, so the warm-started
solver does not iterate at all. `mpiad.implicit` gives it the derivative of its solution all the
same.

Run it with `mpiexec -n 3 python calibrate.py [CELLS]`.
"""

import sys

import numpy as np
from plate import Plate, comm, dot
from scipy.optimize import minimize

import mpiad

Plate.solve = mpiad.implicit(Plate.residual)(Plate.solve)

cells = int(sys.argv[1]) if sys.argv[1:] else 24
truth = np.array([0.6, 1.8, 3.0])
measured, plate = Plate(cells).solve(truth), Plate(cells)


def misfit(logarithms):
    error = plate.solve(np.exp(logarithms)) - measured
    return dot(error, error) / dot(measured, measured)


# Every rank runs the same optimiser, so each needs the whole gradient.
gradient = mpiad.grad(misfit, replicated=(0,))
result = minimize(
    misfit, np.zeros(3), jac=gradient, method="L-BFGS-B", options={"gtol": 1e-7, "ftol": 0}
)
found = np.exp(result.x)
assert np.allclose(found, truth, rtol=1e-3), found
if comm.rank == 0:
    print(f"After {result.njev} gradients on {comm.size} ranks, the misfit is {result.fun:.1e}.")
    print(f"  true   {truth}\n  found  {found}\nThe parameters are recovered.")
