"""Learns an unknown reaction term from one snapshot, by training a network through the solver.

mpiexec -n 3 python examples/closure/train.py [PICTURE]
"""

import sys

import front  # Plain NumPy and mpi4py.
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from mpi4py import MPI

import mpiad

comm = MPI.COMM_WORLD
NEURONS, ITERATIONS = 8, 120


def true_reaction(u):
    return u * (1 - u)


@jax.jit
def network(weights, u):
    hidden = jnp.tanh(jnp.outer(2 * u - 1, weights["slope"]) + weights["shift"])
    return hidden @ weights["height"] + weights["base"]


def misfit(weights):
    u = front.simulate(lambda u: network(weights, u))
    return comm.allreduce(np.sum((u - measured) ** 2))


@jax.jit
def update(weights, gradient, state):
    steps, state = optimiser.update(gradient, state)
    return optax.apply_updates(weights, steps), state


def draw(path, u, learnt, history):
    figure = Figure(figsize=(8, 3), layout="constrained")
    fit, progress = figure.subplots(1, 2)
    fit.plot(u, true_reaction(u), label="true")
    fit.plot(u, learnt, "--", label="learnt")
    fit.set(xlabel="u", ylabel="reaction")
    fit.legend()
    progress.semilogy(history)
    progress.set(xlabel="iteration", ylabel="misfit")
    figure.savefig(path)


measured = front.simulate(true_reaction)
weights = {
    "base": jnp.zeros(()),
    "height": jnp.zeros(NEURONS),
    "shift": jnp.linspace(-3, 3, NEURONS),
    "slope": jnp.full(NEURONS, 3.0),
}
optimiser = optax.adam(optax.cosine_decay_schedule(0.06, ITERATIONS), b1=0.8, b2=0.99)
state = optimiser.init(weights)
both = mpiad.value_and_grad(misfit, replicated=(0,))  # All ranks train the same network.
history = []
for _ in range(ITERATIONS):
    value, gradient = both(weights)
    weights, state = update(weights, gradient, state)
    history.append(value)

if comm.rank == 0:
    u = np.linspace(0, 1, 101)
    learnt = np.asarray(network(weights, u))
    error = np.abs(learnt - true_reaction(u)).max() / np.abs(true_reaction(u)).max()
    print(f"The misfit fell from {history[0]:.2g} to {history[-1]:.2g}.")
    print(f"The learnt reaction is within {100 * error:.1f}% of the true one.")
    draw(sys.argv[1] if len(sys.argv) > 1 else "closure.png", u, learnt, history)
