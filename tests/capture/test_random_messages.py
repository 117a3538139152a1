"""Seeded programs with repeated tags, wildcards and permuted waits, against a serial model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from support import comm, rank, size

import mpiad
from mpiad import ops

pytestmark = pytest.mark.ranks(3)


def plan(seed):
    """Rounds of messages, each (source, dest, tag, length, has a wildcard tag), in their posting
    order at both ends.
    """
    rng = np.random.default_rng(seed)
    options = range(size), range(size), (0, 1), (1, 3, 20_000), (False, True)
    return [[[rng.choice(option).item() for option in options] for _ in range(9)] for _ in range(2)]


def payload(state, number, length, xp):
    return xp.sin(state * (1 + number / 7)) * xp.ones(length)


def update(state, received):
    return state + sum((1 + number / 5) * data.mean() for number, data in received) / 10


def distributed(state, seed, xp):
    for round_number, messages in enumerate(plan(seed)):
        waits, received = [], []
        for number, (source, dest, tag, length, is_wild) in enumerate(messages):
            if rank == source:
                data = payload(state, number, length, xp)
                waits.append(
                    (None, data, (comm.Isend if xp is np else ops.isend)(data, dest, tag=tag))
                )
            if rank == dest:
                data, irecv = xp.zeros(length), comm.Irecv if xp is np else ops.irecv
                waits.append(
                    (number, data, irecv(data, source, tag=MPI.ANY_TAG if is_wild else tag))
                )
        for index in np.random.default_rng([seed, round_number, rank]).permutation(len(waits)):
            number, data, request = waits[index]
            data = (request.Wait(), data)[1] if xp is np else ops.wait(request)
            if number is not None:
                received.append((number, data))
        state = update(state, received)
    return (1 + rank) * state**2


def serial(states, seed):
    for messages in plan(seed):
        inboxes = [[] for _ in states]
        for number, (source, dest, *_) in enumerate(messages):
            inboxes[dest].append((number, payload(states[source], number, 1, np)))
        states = [update(state, inbox) for state, inbox in zip(states, inboxes)]
    return sum((1 + owner) * state**2 for owner, state in enumerate(states))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("xp", [np, jnp], ids=["recorded", "traced"])
def test_gradient_equals_the_serial_models(xp, seed):
    states = 0.3 + 0.2 * np.arange(size)
    # A complex step.
    expected = serial(states + 1e-30j * (np.arange(size) == rank), seed).imag / 1e-30
    with jax.enable_x64(xp is jnp):
        gradient = mpiad.grad(distributed, objective="sum")(xp.asarray(states[rank]), seed, xp)
    np.testing.assert_allclose(gradient, expected, rtol=1e-10)
