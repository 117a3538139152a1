"""Recover the rod's initial temperature from its final one, with the gradient of the solver in
heat.py.

Run it with `mpiexec -n 3 python invert.py`.
"""

import heat
import numpy as np
from heat import comm, rank

import mpiad


def dot(a, b):
    return comm.allreduce(a @ b)


def say(text):
    if rank == 0:
        print(text, flush=True)


truth = heat.two_hot_spots()
measured = heat.simulate(truth)
guess = np.zeros_like(truth)

gradient = mpiad.grad(heat.misfit)(guess, measured)

direction, h = np.random.default_rng(rank).standard_normal(guess.size), 1e-5
slope = dot(gradient, direction)
differences = (
    heat.misfit(guess + h * direction, measured) - heat.misfit(guess - h * direction, measured)
) / (2 * h)
say(f"Slope along a random direction on {comm.size} ranks")
say(f"  mpiad               {slope:+.9f}")
say(f"  finite differences  {differences:+.9f}")
assert np.isclose(slope, differences, rtol=1e-6)


def error(found):
    return np.sqrt(dot(found - truth, found - truth) / dot(truth, truth))


def show(so_far):
    if so_far.nit % 5 == 0:
        say(f"{so_far.nit:9d}  {so_far.fun:9.2e}   {error(so_far.x):.2%}")


say("\nIteration     misfit   error of the initial temperature")
result = mpiad.minimize(heat.misfit, guess, measured, maxiter=20, callback=show)
assert error(result.x) < 0.02
say("\nThe initial temperature is recovered.")
