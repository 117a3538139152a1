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

value_and_grad = mpiad.value_and_grad(heat.misfit)
misfit, gradient = value_and_grad(guess, measured)

direction, h = np.random.default_rng(rank).standard_normal(guess.size), 1e-5
slope = dot(gradient, direction)
differences = (
    heat.misfit(guess + h * direction, measured) - heat.misfit(guess - h * direction, measured)
) / (2 * h)
say(f"Slope along a random direction on {comm.size} ranks")
say(f"  mpiad               {slope:+.9f}")
say(f"  finite differences  {differences:+.9f}")
assert np.isclose(slope, differences, rtol=1e-6)

say("\nIteration     misfit   error of the initial temperature")
step = 1.0
for iteration in range(21):
    error = np.sqrt(dot(guess - truth, guess - truth) / dot(truth, truth))
    if iteration % 5 == 0:
        say(f"{iteration:9d}  {misfit:9.2e}   {error:.2%}")
    # Gradient descent, with the step length of Barzilai and Borwein.
    move, previous = -step * gradient, gradient
    guess = guess + move
    misfit, gradient = value_and_grad(guess, measured)
    step = dot(move, move) / dot(move, gradient - previous)
assert error < 0.02
say("\nThe initial temperature is recovered.")
