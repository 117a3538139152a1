"""The two sweeps of a code: what is kept, which arrays are overwritten, and the loops that run.

The backward sweep is planned first. It has a pull for each operand that is *moving*, which means
that it can have a derivative, of each instruction that a cotangent *reaches*. The slots that those
pulls read are kept. The forward sweep is then planned from its last instruction to its first, which
shows what is dead, when an array can be freed, and whether a write may be done in place.

Invariants:

- Every message runs, and so does its adjoint, whether or not anything here needs them.
- An array is overwritten only if no view of it is kept, returned or read later, and it is no
  constant. Otherwise the write gets a copy.
- A cotangent that two slots hold is read-only, as `cotangents` describes.

Both plans are lists of plain tuples, since the loops that run them are the interpreter's hot path.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from mpiad.execute.block import Flags, ForwardBackward, InPlace, Repeatable, Sweep, never_reversed
from mpiad.execute.cotangents import Cotangent, plus, shared
from mpiad.execute.interpreter.code import RESULT, TAPE, Code, Gives, Instruction, Memory, Variable
from mpiad.execute.interpreter.fused import Nest
from mpiad.transform import Care
from mpiad.typing import Array, TapeNumber

_Reader = Callable[[Any], Iterable[Any]]  # From all values to some.
_Swept = tuple[list[np.ndarray], Sequence[np.ndarray]]  # The results, and what is kept.
# A function, its operands, the slot of its result, and those of large arrays that are needed no
# longer.
_ForwardStep = tuple[Callable[..., Any], _Reader, int, list[int]]
# The slot that it adds to, a pull's function and what it reads, and what it gives.
PlannedPull = tuple[Hashable, Callable[..., Any], _Reader, Gives | None]
# The same, with the slots that it reads.
SlotPull = tuple[int, Callable[..., Any], Sequence[int], Gives | None]
# A result's slot, whether it is a message's, and the pulls. Or else a nest's reverse loop, and what
# that reads.
BackwardStep = (
    tuple[Hashable, bool, Sequence[PlannedPull]] | tuple[None, Callable[..., None], _Reader]
)
# All of a code's instructions, in an order in which they can run.
Order = Sequence[Instruction | Nest]

_NEW, _SAME, _TOTAL = Gives.NEW, Gives.SAME, Gives.TOTAL
_SHARED = None  # As `SAME`, where a later pull gets the same cotangent.
_VIEW, _OVERWRITES = Memory.VIEW, Memory.OVERWRITES
_WORTH_FREEING = 512  # Elements.
_NOTHING = itemgetter(slice(0))


def forward_backward(
    code: Code, active: Flags, seeded: Flags, care: Care, order: Order
) -> ForwardBackward:
    backward = _BackwardSweep(code, order, active, seeded, care)
    forward = _ForwardSweep(code, order, list(backward.kept))
    return forward.described(forward.with_tape)._replace(backward=backward.run)


def forward_only(code: Code, order: Order) -> ForwardBackward:
    """A sweep that keeps nothing, and whose messages go on no tape."""
    forward = _ForwardSweep(code, order, [])
    return forward.described(lambda tape, inputs: forward.run(0, inputs))


def _reader(slots: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1)) if slots else _NOTHING


class _BackwardSweep:
    def __init__(self, code: Code, order: Order, active: Flags, seeded: Flags, care: Care) -> None:
        self.kept: dict[int, int] = {}  # For each slot that a pull reads, its place after the tape.
        self._slots = len(code.variables)
        self._active = [x.slot for x in compress(code.inputs, active)]
        self._given = [x.slot for x in compress(code.outputs, seeded)]
        moving, reached = moving_slots(code, self._active), set(self._given)
        self._given += self._active
        self._steps: list[BackwardStep] = []
        for instruction in reversed(order):
            if isinstance(instruction, Nest):
                reads, targets, run = instruction.backward(moving, reached, self.kept, care)
                reached.update(targets)
                self._steps.append((None, run, self._keeping(reads)))
            elif pulls := pulls_of(instruction, moving, reached, care):
                planned: list[PlannedPull] = [
                    (slot, function, self._keeping(reads), gives)
                    for slot, function, reads, gives in pulls
                ]
                self._steps.append((instruction.result.slot, bool(instruction.message), planned))

    def _keeping(self, slots: Sequence[int]) -> _Reader:
        """Keep these slots, and return their reader. The tape's number needs no keeping."""
        kept = self.kept
        return _reader([slot and kept.setdefault(slot, len(kept) + 1) for slot in slots])

    def run(
        self, tape: TapeNumber, kept: Sequence[np.ndarray], given: list[Cotangent]
    ) -> list[Cotangent]:
        bars: list[Any] = [None] * self._slots
        for slot, bar in zip(self._given, given):
            bars[slot] = bar if bars[slot] is None else plus(bars[slot], bar)
        given.clear()
        run_backward(self._steps, bars, (int(tape), *kept))
        return [bars[slot] for slot in self._active]


def pulls_of(
    instruction: Instruction, moving: set[int], reached: set[int], care: Care
) -> list[SlotPull]:
    """The pulls of an instruction's moving operands, which are then `reached` too.

    They are in the order in which they must run. Those that pass the cotangent's own memory on come
    last. The very last is the first operand's, which alone may change it.
    """
    result = instruction.result.slot

    def resolved(reads: Sequence[int]) -> Sequence[int]:
        return [result if slot == RESULT else slot for slot in reads] if reads else ()

    if message := instruction.message:
        target = instruction.operands[0].slot
        if message.sends:
            reached.add(target)
        # What arrives for a passive operand goes to the tape's slot, which nobody reads.
        slot = target if target in moving else TAPE
        return [(slot, message.adjoint(care), resolved(message.reads), _NEW)]
    if result not in reached or result not in moving:
        return []
    assert instruction.pull
    others: list[SlotPull] = []
    passing: list[SlotPull] = []
    moving_operands = [(n, x.slot) for n, x in enumerate(instruction.operands) if x.slot in moving]
    for number, slot in moving_operands:
        if pull := instruction.pull(number, care):
            function, reads, gives, in_place = pull
            reached.add(slot)
            if in_place and not passing and number == moving_operands[-1][0]:
                passing.append((slot, in_place, resolved(reads), _SAME))
            elif gives is _SAME:
                passing.append((slot, function, resolved(reads), _SHARED if passing else _SAME))
            else:
                others.append((slot, function, resolved(reads), gives))
    return others + passing[::-1]


def run_backward(steps: Iterable[Any], bars: Any, values: object) -> None:
    """Run backward steps on the cotangents by slot, of which a missing one is None."""
    for step in steps:
        if step[0] is None:
            step[1](bars, step[2](values))
            continue
        result, is_message, pulls = step
        bar, bars[result] = bars[result], None
        if is_message:
            bars[TAPE] = None
        elif bar is None:
            continue
        for slot, function, read, gives in pulls:
            total = bars[slot]
            if gives is _TOTAL:
                bars[slot] = function(bar, total, *read(values))
            elif total is not None:
                bars[slot] = plus(total, function(bar, *read(values)))
            else:
                if gives is _SHARED:
                    bar = shared(bar)
                bars[slot] = function(bar, *read(values))


def moving_slots(code: Code, active: list[int]) -> set[int]:
    """The slots that can have a derivative."""
    moving = set(active)
    for instruction in code.instructions:
        if instruction.pull:
            for slot, _, _ in instruction.operands:
                if slot in moving:
                    moving.add(instruction.result.slot)
                    break
        elif instruction.message and instruction.result.is_inexact:
            moving.add(instruction.result.slot)
    return moving


class _ForwardSweep:
    def __init__(self, code: Code, order: Order, kept: list[int]) -> None:
        self._code = code
        self._kept = kept
        self._outputs = [x.slot for x in code.outputs]
        self._keep, self._give = _reader(kept), _reader(self._outputs)
        self._rest = list(map(code.constants.get, range(1 + len(code.inputs), len(code.variables))))
        # For each slot, the one whose memory it may have.
        owners = self._owners = list(range(len(code.variables)))
        for instruction in code.instructions:
            if instruction.memory is _VIEW:
                owners[instruction.result.slot] = owners[instruction.operands[0].slot]
        self._overwritten: set[int] = set()
        self._messages: set[int] = set()  # The slots of their results.
        self._steps = self._planned(order)

    def _planned(self, order: Order) -> list[_ForwardStep]:
        owners = self._owners
        steps: list[_ForwardStep] = []
        needed = {TAPE, *self._kept, *self._outputs}
        # The owners of memory that a later step, or the caller, still reads.
        busy = {*[owners[slot] for slot in needed], *self._code.constants}

        def add(value: Callable[..., Any], operands: Sequence[Variable], result: int) -> None:
            dying = []
            for x in operands:
                if x.slot not in needed:
                    needed.add(x.slot)
                    busy.add(owners[x.slot])
                    if x.shape and x.size >= _WORTH_FREEING:
                        dying.append(x.slot)
            steps.append((value, _reader([x.slot for x in operands]), result, dying))

        for instruction in reversed(order):
            if isinstance(instruction, Nest):
                if wanted := [slot for slot in instruction.members if slot in needed]:
                    # The list of its results waits in the slot of the first, which is filled last.
                    steps += [
                        (itemgetter(n), _reader(wanted[:1]), slot, [])
                        for n, slot in enumerate(wanted)
                    ]
                    loop = instruction.forward(wanted)
                    add(loop.run, loop.operands, wanted[0])
                continue
            value, operands, (result, shape, _), _, memory, _, message, _, _ = instruction
            if message:
                self._messages.add(result)
            elif result not in needed:
                continue
            if memory is _OVERWRITES:
                first = operands[0].slot
                busy.update([owners[x.slot] for x in operands[1:]])
                if owners[first] == first and first not in busy and shape:
                    self._overwritten.add(first)
                else:
                    value = functools.partial(_on_a_copy, value)
            add(value, operands, result)
        return steps[::-1]

    def described(self, sweep: Sweep) -> ForwardBackward:
        """A way to run this sweep, with what it keeps and overwrites, and no backward sweep yet."""
        code, owners, count = self._code, self._owners, len(self._code.inputs)
        kept = {owners[slot] for slot in self._kept}
        holders = Counter([*kept, *code.constants, *[owners[slot] for slot in self._outputs]])
        # Input n is in slot n + 1.
        in_place = InPlace(
            overwrites=[slot - 1 for slot in self._overwritten if slot <= count],
            holds=[slot - 1 for slot in holders if 0 < slot <= count],
            gives=[
                n
                for n, slot in enumerate(self._outputs)
                if slot > count and holders[slot] == 1 and owners[slot] == slot
            ],
        )
        size = sum([_bytes(code, slot) for slot in kept if slot > count])
        reads = [x.slot in kept for x in code.inputs]
        in_two_steps = self._in_two_steps if self._messages else None
        return ForwardBackward(sweep, never_reversed, reads, size, in_two_steps, in_place)

    def with_tape(self, tape: TapeNumber, inputs: list[Array]) -> _Swept:
        return self.run(int(tape), inputs)

    def run(self, tape: object, inputs: list[Array], steps: Sequence[_ForwardStep] = ()) -> _Swept:
        values = [tape, *map(np.asarray, inputs), *self._rest]
        for value, read, result, dying in steps or self._steps:
            values[result] = value(*read(values))
            for slot in dying:
                values[slot] = None
        return list(map(np.asarray, self._give(values))), self._keep(values)

    def _in_two_steps(self) -> Repeatable:
        return self._repeatable

    @functools.cached_property
    def _repeatable(self) -> Repeatable:
        """The tape's slot then holds a log of what messages bring.

        It has copies, since results may be overwritten.
        """
        once, again = list(self._steps), list(self._steps)
        for number, (value, read, result, dying) in enumerate(self._steps):
            if result in self._messages:
                once[number] = functools.partial(_logging, value), read, result, dying
                again[number] = _logged, _reader([TAPE]), result, dying

        def first(tape: TapeNumber, inputs: list[Array]) -> _Swept:
            log: list[np.ndarray] = []
            return self.run((int(tape), log), inputs, once)[0], log

        size = sum([_bytes(self._code, slot) for slot in self._messages])
        return Repeatable(first, lambda log, inputs: self.run(iter(log), inputs, again), size)


def _bytes(code: Code, slot: int) -> int:
    return code.variables[slot].size * code.variables[slot].dtype.itemsize


def _on_a_copy(
    value: Callable[..., np.ndarray], first: np.ndarray, *others: np.ndarray
) -> np.ndarray:
    return value(np.array(first, order="C"), *others)


def _logging(value: Callable[..., Any], *operands: Any) -> Any:
    """Run a message and log its result. Its last operand is the tape, here with the log."""
    tape, log = operands[-1]
    result = value(*operands[:-1], tape)
    log.append(np.array(result))
    return result


def _logged(log: Iterator[np.ndarray]) -> np.ndarray:
    return np.array(next(log))
