"""Calling a chain's pieces in turn, forward and then backward."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from mpiad import transform
from mpiad.pieces.piece import Halves, Repeatable
from mpiad.pieces.segments import Segment, divide
from mpiad.runtime import progress

_WORTH_ONE_TRANSFER = 4096  # Bytes. JAX copies a NumPy operand for every call that it is given to.

State = dict[int, Any]  # The values that are still needed, by slot.


class Step(NamedTuple):
    """The lists are of slots."""

    halves: Halves
    inputs: Sequence[int]
    results: Sequence[int]
    active: list[int]
    seeded: list[int]
    dying: list[int]
    communicates: bool


@dataclass
class Trail:
    """It is no pytree, so JAX does not walk it."""

    left: list[Any]  # What each step kept or, with checkpoints, what it received.
    states: list[State]  # At the start of each segment.


class Run:
    def __init__(
        self, steps: list[Step], types: list[tuple[Any, np.dtype]], outputs: list[int], wanted: transform.Wanted
    ) -> None:
        self._steps, self._types, self._outputs, self._wanted = steps, types, outputs, wanted
        self._whole, self._repeatable = Segment(0, len(steps)), list[Repeatable]()
        kept, seen = [], set(range(len(wanted.active)))  # The inputs are there anyway.
        for step in steps:
            new = set(compress(step.inputs, step.halves.reads)) - seen
            kept.append(step.halves.trail_bytes + self._bytes(new))
            seen |= new
        if sum(kept) > wanted.budget:
            self._repeatable = [step.halves.repeatable() for step in steps]
            changes = [self._bytes(step.results) - self._bytes(set(step.dying)) for step in steps]
            received = sum(repeatable.received_bytes for repeatable in self._repeatable)
            self._whole = divide(kept, np.cumsum([0, *changes]).tolist(), received, wanted.budget)

    def _bytes(self, slots: Iterable[int]) -> int:
        types = (self._types[slot] for slot in slots if slot >= len(self._wanted.active))
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)

    def sweep(self, tape: Any, inputs: list[Any]) -> tuple[list[Any], Trail]:
        state = _entering(inputs)
        trail, starts = Trail([], []), {part.start for part in self._whole.parts}
        for number, step in enumerate(progress.counted("forward sweep", self._steps)):
            if number in starts:
                trail.states.append(dict(state))
            trail.left.append(
                _advance(state, step, self._repeatable[number].once if starts else step.halves.sweep, tape)
            )
        return [state[slot] for slot in self._outputs], trail

    def reverse(self, tape: Any, trail: Trail, given: list[Any], is_last: bool = False) -> list[Any]:
        """If this `is_last` of the trail's reverse sweeps, it is emptied on the way."""
        left, states = (trail.left, trail.states) if is_last else (list(trail.left), list(trail.states))
        bars = _Cotangents()

        def back(end: int, kept: list[Any]) -> None:
            for step in progress.counted("reverse sweep", self._steps[end - len(kept) : end][::-1]):
                own = kept.pop()
                if step.active or step.communicates:
                    bars.add(step.active, step.halves.reverse(tape, own, [bars.pop(slot) for slot in step.seeded]))

        def again(state: State, number: int) -> Any:
            return _advance(state, self._steps[number], self._repeatable[number].again, left[number])

        def unwind(parts: Sequence[Segment], states: list[State]) -> None:
            for part in reversed(parts):
                state, inner = dict(states.pop()), list[State]()
                if not part.parts:
                    back(part.end, [again(state, number) for number in range(part.start, part.end)])
                    continue
                for start, end, _ in part.parts[:-1]:
                    inner.append(dict(state))
                    for number in range(start, end):
                        again(state, number)
                inner.append(state)
                del state
                unwind(part.parts, inner)

        with np.errstate(all="ignore"):
            bars.add(compress(self._outputs, self._wanted.seeded), given)
            if states:
                unwind(self._whole.parts, states)
            else:
                back(len(left), left)
        slots = compress(range(len(self._wanted.active)), self._wanted.active)
        return [bars[slot] if slot in bars else np.zeros(*self._types[slot]) for slot in slots]


def forward(steps: list[Step], outputs: list[int], tape: Any, inputs: list[Any]) -> list[Any]:
    """The results alone."""
    state = _entering(inputs)
    for step in progress.counted("checking nearby arguments", steps):
        _advance(state, step, step.halves.sweep, tape)
    return [state[slot] for slot in outputs]


def _entering(inputs: list[Any]) -> State:
    return dict(enumerate(jax.device_put(x) if x.nbytes > _WORTH_ONE_TRANSFER else x for x in inputs))


def _advance(state: State, step: Step, sweep: Any, first: Any) -> Any:
    results, left = sweep(first, [state[slot] for slot in step.inputs])
    state.update(zip(step.results, results))
    for slot in step.dying:
        state.pop(slot, None)
    return left


class _Cotangents(dict[int, Any]):
    def __init__(self) -> None:
        self._sums: set[int] = set()  # The slots whose array was allocated here, and so may be added to in place.

    def add(self, slots: Iterable[int], contributions: Sequence[Any]) -> None:
        for slot, bar in zip(slots, contributions):
            if slot in self._sums:
                self[slot] += np.asarray(bar)
            elif slot in self:
                self[slot] = np.asarray(np.add(self[slot], np.asarray(bar)))
                self._sums.add(slot)
            else:
                self[slot] = bar
