"""Letting a recording be replayed or printed although its program touches buffers that are still
being received into.

What it found there are constants of the recording. A zero cotangent shows that they do not matter
for these arguments, but a replay needs that for all. So the forward sweep runs with NaN in their
place, which reaches every result that is computed from them, even through a factor of zero.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mpiad.capture.mpi.transit import Race
from mpiad.gradient.arguments import Invocation
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.front_ends import Captured, capture
from mpiad.rules import is_differentiable
from mpiad.runtime.group import Group


def capture_for_reuse(group: Group, invocation: Invocation, purpose: str) -> Captured:
    """Collective. As `capture`, with its races resolved."""
    return resolved(group, invocation, capture(group, invocation, purpose))


def resolved(group: Group, invocation: Invocation, captured: Captured) -> Captured:
    """Collective.

    The races are no losses if they cannot matter, and otherwise make it unguardable.
    """
    races = {number: loss for number, loss in enumerate(captured.losses) if isinstance(loss, Race)}
    if not any(group.gather(bool(races))):
        return captured

    def results(spoil: Callable[[Any], Any]) -> list[Any]:
        inputs = [spoil(x) if number in races else x for number, x in enumerate(captured.inputs)]
        spoilt = dataclasses.replace(captured, inputs=inputs)
        evaluation = Evaluation(group, invocation, {"the call": "grad"}, lambda *_: spoilt)
        return evaluation.sweep([is_differentiable(output.dtype) for output in captured.outputs])[0]

    # The second run is for the functions that skip NaN. The last result says whether the guards
    # hold.
    first, second = results(lambda x: np.full_like(x, np.nan)), results(lambda x: x + 1)
    if all(group.gather(bool(first[-1]) and all(map(np.array_equal, first, second)))):
        losses = [None if n in races else x for n, x in enumerate(captured.losses)]
        return dataclasses.replace(captured, losses=losses, as_one_jaxpr=None)
    site = next((race.site for race in races.values()), None)
    return dataclasses.replace(captured, unguardable=captured.unguardable or site)
