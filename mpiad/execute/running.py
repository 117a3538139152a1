"""Calling a chain's blocks in turn, forward and then backward.

The *state* holds the values of the live slots. It loses each after the call that reads it last. If
the blocks' residuals would exceed the budget, `segments` plans checkpoints: copies of the state
from which the backward sweep runs the calls again.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np

from mpiad import transform
from mpiad.execute.block import ForwardBackward, Repeatable, Sweep
from mpiad.execute.cotangents import Cotangents
from mpiad.execute.segments import Segment, divide
from mpiad.runtime import progress
from mpiad.typing import Array, Shape, TapeNumber

_WORTH_ONE_TRANSFER = 4096  # Bytes. JAX copies a NumPy operand for every call that it is given to.

State = dict[int, Array]  # The values that are still needed, by slot.


class PlannedCall(NamedTuple):
    """A link of a chain, with its sweeps chosen. The sequences hold slots."""

    sweeps: ForwardBackward
    inputs: Sequence[int]
    results: Sequence[int]
    dying: Sequence[int]  # The inputs that no later call reads.
    active: Sequence[int] = ()
    seeded: Sequence[int] = ()
    communicates: bool = False


@dataclass
class Residuals:
    """What a chain's forward sweep leaves. It is no pytree, so JAX does not walk it."""

    left: list[object]  # What each step kept or, with checkpoints, what it received.
    states: list[State]  # At the start of each segment.


class ForwardRun:
    """Runs calls in turn, and decides which arrays they may overwrite.

    A block that overwrites an input is given the array itself if nothing else holds or needs it,
    and otherwise a copy.
    """

    def __init__(
        self, steps: list[PlannedCall], types: list[tuple[Shape, np.dtype]], outputs: list[int]
    ) -> None:
        self._steps = steps
        self._types = types
        self._outputs = outputs
        self._copied: dict[int, list[int]] = {}  # By step, the inputs that must be copied.
        self._given_up: set[int] = set()  # The slots that are overwritten.
        own: set[int] = set()  # The slots whose memory nothing else holds.
        passed: list[int] = []  # The inputs of blocks that do not work in place.
        for number, (sweeps, inputs, results, dying, _, _, _) in enumerate(steps):
            if not sweeps.in_place:
                own.difference_update(inputs)
                passed += inputs
                continue
            overwrites, holds, gives = sweeps.in_place
            for n in overwrites:
                if inputs[n] in own and inputs[n] in dying:
                    self._given_up.add(inputs[n])
                else:
                    self._copied.setdefault(number, []).append(n)
            own.difference_update([inputs[n] for n in holds])
            own.update([results[n] for n in gives])
        # Large values that several compiled blocks read are better handed to JAX once.
        repeated = (slot for slot, count in Counter(passed).items() if count > 1)
        large = {slot for slot in repeated if _bytes(types[slot]) > _WORTH_ONE_TRANSFER}
        self._moved = large - self._given_up

    @np.errstate(all="ignore")
    def outputs(self, tape: TapeNumber, inputs: list[Array]) -> list[Array]:
        """Run the calls, and keep nothing for a backward sweep."""
        state = self._entering(inputs)
        for number, step in enumerate(progress.counted("checking nearby arguments", self._steps)):
            self._advance(state, number, step.sweeps.forward, tape)
        return [state[slot] for slot in self._outputs]

    def _entering(self, inputs: list[Array]) -> State:
        return {
            slot: jax.device_put(x) if slot in self._moved else x for slot, x in enumerate(inputs)
        }

    def _advance(
        self,
        state: State,
        number: int,
        sweep: Callable[..., tuple[Sequence[Array], object]],
        first: object,
    ) -> object:
        """Run one call on the state, and return what its sweep leaves beside the results.

        `first` is the sweep's first argument: the tape, or what an earlier run received.
        """
        sweeps, inputs, slots, dying, _, _, _ = self._steps[number]
        for slot in inputs if sweeps.needs_c_order else ():
            if isinstance(state[slot], np.ndarray):  # One copy then serves all later calls.
                state[slot] = np.asarray(state[slot], order="C")
        operands = [state[slot] for slot in inputs]
        for n in self._copied.get(number, ()):
            operands[n] = np.array(operands[n], order="C")
        results, left = sweep(first, operands)
        state.update(zip(slots, results))
        if sweeps.in_place:
            for slot in self._moved.intersection(slots):
                state[slot] = jax.device_put(state[slot])
        for slot in dying:
            state.pop(slot, None)
        return left

    def _checkpoint(self, state: State) -> State:
        """A state that stays as it is while the calls go on."""
        return {slot: np.array(x) if slot in self._given_up else x for slot, x in state.items()}


class ReversibleRun(ForwardRun):
    """The forward and the backward sweep of a chain, for one `spec`."""

    def __init__(
        self,
        steps: list[PlannedCall],
        types: list[tuple[Shape, np.dtype]],
        outputs: list[int],
        spec: transform.DiffSpec,
    ) -> None:
        super().__init__(steps, types, outputs)
        self._spec = spec
        self._whole = Segment(0, len(steps))
        self._repeatable: list[Repeatable] = []  # Only with checkpoints.
        kept = _kept_bytes(steps, types, spec)
        if sum(kept) > spec.budget:
            self._repeatable = [step.sweeps.repeatable() for step in steps]
            changes = [self._bytes(step.results) - self._bytes(set(step.dying)) for step in steps]
            received = sum(repeatable.received_bytes for repeatable in self._repeatable)
            self._whole = divide(kept, np.cumsum([0, *changes]).tolist(), received, spec.budget)

    def _bytes(self, slots: Iterable[int]) -> int:
        return sum([_bytes(self._types[slot]) for slot in slots if slot >= len(self._spec.active)])

    @np.errstate(all="ignore")
    def forward(self, tape: TapeNumber, inputs: list[Array]) -> tuple[list[Array], Residuals]:
        state = self._entering(inputs)
        residuals = Residuals([], [])
        starts = {part.start for part in self._whole.parts}
        for number, step in enumerate(progress.counted("forward sweep", self._steps)):
            if number in starts:
                residuals.states.append(self._checkpoint(state))
            sweep: Sweep = self._repeatable[number].once if starts else step.sweeps.forward
            residuals.left.append(self._advance(state, number, sweep, tape))
        return [state[slot] for slot in self._outputs], residuals

    @np.errstate(all="ignore")
    def backward(
        self, tape: TapeNumber, residuals: Residuals, given: list[Array], is_last: bool = False
    ) -> list[Array]:
        """The cotangents of the active inputs, from those `given` for the seeded outputs.

        If this `is_last` of the backward sweeps over these residuals, they are emptied on the way.
        """
        left, states = residuals.left, residuals.states
        if not is_last:
            left, states = list(left), list(states)
        bars = Cotangents(self._types)

        def back(end: int, kept: list[object]) -> None:
            """Reverse the steps before `end` that have left these residuals."""
            for step in progress.counted("reverse sweep", self._steps[end - len(kept) : end][::-1]):
                own = kept.pop()
                if not step.active and not step.communicates:
                    continue
                if step.sweeps.in_place:
                    taken = [*map(bars.take, step.seeded), *map(bars.take, step.active)]
                    bars.give_back(step.active, step.sweeps.backward(tape, own, taken))
                else:
                    backward = step.sweeps.backward
                    bars.add(step.active, backward(tape, own, [*map(bars.pop, step.seeded)]))

        def again(state: State, number: int) -> object:
            return self._advance(state, number, self._repeatable[number].again, left[number])

        def unwind(parts: Sequence[Segment], states: list[State]) -> None:
            """Reverse the parts of a segment, given the state at the start of each."""
            for part in reversed(parts):
                state = self._checkpoint(states.pop())
                inner: list[State] = []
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
        # The function's cycle with itself would keep the whole chain alive.
        unwind = None  # type: ignore[assignment]
        slots = compress(range(len(self._spec.active)), self._spec.active)
        return list(map(bars.result, slots))


def peak_bytes(
    steps: list[PlannedCall], types: list[tuple[Shape, np.dtype]], spec: transform.DiffSpec
) -> int:
    """What the calls need without checkpoints: all residuals, and the scratch memory of one."""
    scratch = max([step.sweeps.scratch_bytes for step in steps], default=0)
    return sum(_kept_bytes(steps, types, spec)) + scratch


def _kept_bytes(
    steps: list[PlannedCall], types: list[tuple[Shape, np.dtype]], spec: transform.DiffSpec
) -> list[int]:
    kept = []
    seen = set(range(len(spec.active)))  # The inputs are there anyway.
    for step in steps:
        new = set(compress(step.inputs, step.sweeps.reads)) - seen
        kept.append(step.sweeps.residual_bytes + sum([_bytes(types[slot]) for slot in new]))
        seen |= new
    return kept


def _bytes(type: tuple[Shape, np.dtype]) -> int:
    return math.prod(type[0]) * type[1].itemsize
