"""Replaying or printing a recording whose program read a buffer that was being received into.

Such a read is a *race*, and what it found is a constant of the recording. A zero cotangent shows
that the constant does not matter for these arguments, but a replay needs that for all. So the
forward sweep runs with NaN in its place, which reaches every result that is computed from it, even
through a factor of zero.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from mpiad.capture.mpi.transit import Race
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import Captured, capture
from mpiad.rules import is_differentiable
from mpiad.runtime.group import Group
from mpiad.typing import Array


def capture_for_reuse(group: Group, invocation: Invocation, purpose: str) -> Captured:
    """Trace or record the call, and resolve its races. Collective."""
    return resolved(group, invocation, capture(group, invocation, purpose))


def resolved(group: Group, invocation: Invocation, captured: Captured) -> Captured:
    """The recording without its races if they cannot matter, or else unguardable. Collective."""
    races = {number: loss for number, loss in enumerate(captured.losses) if isinstance(loss, Race)}
    if not any(group.gather(bool(races))):
        return captured

    def results(spoil: Callable[[Array], Array]) -> list[Array]:
        inputs = [spoil(x) if number in races else x for number, x in enumerate(captured.inputs)]
        spoilt = dataclasses.replace(captured, inputs=inputs)
        evaluation = Evaluation(group, invocation, {"the call": "grad"}, lambda *_: spoilt)
        return evaluation.sweep([is_differentiable(output.dtype) for output in captured.outputs])[0]

    # The second run is for the functions that skip NaN. The last result says whether the guards
    # hold.
    first, second = results(lambda x: np.full_like(x, np.nan)), results(lambda x: x + 1)
    if all(group.gather(bool(first[-1]) and all(map(np.array_equal, first, second)))):
        losses = [None if n in races else x for n, x in enumerate(captured.losses)]
        return dataclasses.replace(captured, losses=losses, as_one_jaxpr=None, freed=None)
    site = next((race.site for race in races.values()), None)
    return dataclasses.replace(captured, unguardable=captured.unguardable or site)
