"""numba's two generators of random numbers, as arrays.

Compiled code draws from a state that numba keeps for each thread. To mpiad that state is an array
which a kernel reads and writes. So it is an input of the call's node, and a checkpoint copies it,
and every sweep draws the numbers that the recorded call drew.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import numba
import numpy as np

from mpiad.compat.numba import random_state

T = TypeVar("T")

STATES = ("np.random", "random")  # Each is named after the module whose functions draw from it.
STATE_TYPE = numba.uint32[::1]


def live_state(generator: str) -> np.ndarray:
    """A view of the memory from which this thread's kernels draw."""
    return random_state(generator)


def unpacked(generator: str) -> tuple[np.ndarray, int, float | None]:
    """The words of a generator's state, its position in them, and its spare normal number."""
    state = live_state(generator).copy()
    spare = float(state[626:].view(float)[0]) if state[625] else None
    return state[1:625], int(state[0]), spare


@contextmanager
def preserved() -> Iterator[None]:
    """Undo whatever kernels draw on this thread within the block."""
    states = [(state, state.copy()) for state in map(live_state, STATES)]
    try:
        yield
    finally:
        for state, contents in states:
            state[:] = contents


def drawing(compiled: Callable[..., T], places: Mapping[str, int]) -> Callable[..., T]:
    """Make a function draw from the states that it is given at `places`, and advance only those."""

    def run(*given: np.ndarray) -> T:
        arguments = list(given)
        with preserved():
            for generator, place in places.items():
                arguments[place] = live_state(generator)
                arguments[place][:] = given[place]
            results = compiled(*arguments)
            ends = {place: arguments[place].copy() for place in places.values()}
        for place, state in ends.items():
            given[place][:] = state
        return results

    return run if places else compiled
