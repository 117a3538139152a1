"""Calling a chain's blocks in turn, forward and then backward."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from mpiad import transform
from mpiad.execute.block import Halves, Repeatable
from mpiad.execute.cotangents import Cotangents
from mpiad.execute.segments import Segment, divide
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
class Residuals:
    """It is no pytree, so JAX does not walk it."""

    left: list[Any]  # What each step kept or, with checkpoints, what it received.
    states: list[State]  # At the start of each segment.


class Forward:
    """A block that overwrites an input is given the array itself if nothing else holds or needs it,
    and else a copy.
    """

    def __init__(
        self, steps: list[Step], types: list[tuple[Any, np.dtype]], outputs: list[int]
    ) -> None:
        self._steps, self._types, self._outputs = steps, types, outputs
        self._copied: dict[int, list[int]] = {}  # By step, the numbers of those inputs.
        self._given_up: set[int] = set()  # The slots that are overwritten.
        own, passed = set[int](), list[int]()
        for number, (halves, inputs, results, _, _, dying, _) in enumerate(steps):
            if not halves.in_place:
                own.difference_update(inputs)
                passed += inputs
                continue
            overwrites, holds, gives = halves.in_place
            for n in overwrites:
                if inputs[n] in own and inputs[n] in dying:
                    self._given_up.add(inputs[n])
                else:
                    self._copied.setdefault(number, []).append(n)
            own.difference_update([inputs[n] for n in holds])
            own.update([results[n] for n in gives])
        # Those that are better handed to JAX once.
        repeated = (slot for slot, count in Counter(passed).items() if count > 1)
        self._moved = {
            slot for slot in repeated if _bytes(types[slot]) > _WORTH_ONE_TRANSFER
        } - self._given_up

    @np.errstate(all="ignore")
    def outputs(self, tape: Any, inputs: list[Any]) -> list[Any]:
        """Nothing is kept."""
        state = self._entering(inputs)
        for number, step in enumerate(progress.counted("checking nearby arguments", self._steps)):
            self._advance(state, number, step.halves.sweep, tape)
        return [state[slot] for slot in self._outputs]

    def _entering(self, inputs: list[Any]) -> State:
        return {
            slot: jax.device_put(x) if slot in self._moved else x for slot, x in enumerate(inputs)
        }

    def _advance(self, state: State, number: int, sweep: Any, first: Any) -> Any:
        halves, inputs, slots, _, _, dying, _ = self._steps[number]
        operands = [state[slot] for slot in inputs]
        for n in self._copied.get(number, ()):
            operands[n] = np.array(operands[n], order="C")
        results, left = sweep(first, operands)
        state.update(zip(slots, results))
        if halves.in_place:
            for slot in self._moved.intersection(slots):
                state[slot] = jax.device_put(state[slot])
        for slot in dying:
            state.pop(slot, None)
        return left

    def _checkpoint(self, state: State) -> State:
        return {slot: np.array(x) if slot in self._given_up else x for slot, x in state.items()}


class Run(Forward):
    def __init__(
        self,
        steps: list[Step],
        types: list[tuple[Any, np.dtype]],
        outputs: list[int],
        spec: transform.DiffSpec,
    ) -> None:
        super().__init__(steps, types, outputs)
        self._spec = spec
        self._whole, self._repeatable = Segment(0, len(steps)), list[Repeatable]()
        kept, seen = [], set(range(len(spec.active)))  # The inputs are there anyway.
        for step in steps:
            new = set(compress(step.inputs, step.halves.reads)) - seen
            kept.append(step.halves.residual_bytes + self._bytes(new))
            seen |= new
        if sum(kept) > spec.budget:
            self._repeatable = [step.halves.repeatable() for step in steps]
            changes = [self._bytes(step.results) - self._bytes(set(step.dying)) for step in steps]
            received = sum(repeatable.received_bytes for repeatable in self._repeatable)
            self._whole = divide(kept, np.cumsum([0, *changes]).tolist(), received, spec.budget)

    def _bytes(self, slots: Iterable[int]) -> int:
        return sum([_bytes(self._types[slot]) for slot in slots if slot >= len(self._spec.active)])

    @np.errstate(all="ignore")
    def forward(self, tape: Any, inputs: list[Any]) -> tuple[list[Any], Residuals]:
        state = self._entering(inputs)
        residuals, starts = Residuals([], []), {part.start for part in self._whole.parts}
        for number, step in enumerate(progress.counted("forward sweep", self._steps)):
            if number in starts:
                residuals.states.append(self._checkpoint(state))
            sweep = self._repeatable[number].once if starts else step.halves.sweep
            residuals.left.append(self._advance(state, number, sweep, tape))
        return [state[slot] for slot in self._outputs], residuals

    @np.errstate(all="ignore")
    def backward(
        self, tape: Any, residuals: Residuals, given: list[Any], is_last: bool = False
    ) -> list[Any]:
        """If this `is_last` of the residuals's reverse sweeps, it is emptied on the way."""
        left, states = (
            (residuals.left, residuals.states)
            if is_last
            else (list(residuals.left), list(residuals.states))
        )
        bars = Cotangents(self._types)

        def back(end: int, kept: list[Any]) -> None:
            for step in progress.counted("reverse sweep", self._steps[end - len(kept) : end][::-1]):
                own = kept.pop()
                if not step.active and not step.communicates:
                    continue
                if step.halves.in_place:
                    taken = [*map(bars.take, step.seeded), *map(bars.take, step.active)]
                    bars.give_back(step.active, step.halves.reverse(tape, own, taken))
                else:
                    bars.add(
                        step.active,
                        step.halves.reverse(tape, own, [bars.pop(slot) for slot in step.seeded]),
                    )

        def again(state: State, number: int) -> Any:
            return self._advance(state, number, self._repeatable[number].again, left[number])

        def unwind(parts: Sequence[Segment], states: list[State]) -> None:
            for part in reversed(parts):
                state, inner = self._checkpoint(states.pop()), list[State]()
                if not part.parts:
                    back(part.end, [again(state, number) for number in range(part.start, part.end)])
                    continue
                for start, end, _ in part.parts[:-1]:
                    inner.append(self._checkpoint(state))
                    for number in range(start, end):
                        again(state, number)
                inner.append(state)
                del state
                unwind(part.parts, inner)

        bars.add(compress(self._outputs, self._spec.seeded), given)
        if states:
            unwind(self._whole.parts, states)
        else:
            back(len(left), left)
        unwind = None  # type: ignore[assignment]  # Its cycle with itself would keep the whole chain alive.
        slots = compress(range(len(self._spec.active)), self._spec.active)
        return [bars.pop(slot) for slot in slots]


def _bytes(type: tuple[Any, np.dtype]) -> int:
    return math.prod(type[0]) * type[1].itemsize
