"""A nest: instructions of one shape that share a loop, with its two sweeps.

The forward loop stores only the results that are asked for. The backward loop computes again those
that its slopes read, and adds each operand's share straight to the cotangent of the array that the
operand is a window of.

Which cotangents exist is known only when the backward sweep runs. A backward loop is therefore
written for each pattern of missing ones, when that first occurs. All of them read the same
residuals.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad.execute.cotangents import Cotangent, plus, shared
from mpiad.execute.interpreter.code import Form, Instruction, Memory, Shape, Variable
from mpiad.execute.interpreter.fused.assembly import Assembler
from mpiad.execute.interpreter.fused.endings import ENDINGS, Ending
from mpiad.execute.interpreter.fused.formulas import POINTWISE, SlopeInputs
from mpiad.execute.interpreter.windows import Window, positions
from mpiad.transform import Care

_DOUBLE = np.dtype(float)
# A value is kept if computing it again would keep this many times its own bytes.
_WORTH_KEEPING = 2.2

_Backward = Callable[[list[Any], Sequence[np.ndarray]], None]


class ForwardLoop(NamedTuple):
    operands: list[Variable]
    run: Callable[..., list[np.ndarray]]  # From the operands to the results that were asked for.


class BackwardLoop(NamedTuple):
    reads: list[int]  # The slots that must be kept for it.
    targets: list[int]  # The slots whose cotangents it adds to.
    # Takes the cotangents of all slots, and what was kept.
    run: _Backward


class Nest:
    """The members of a loop with this shape. `windows` has those of the code's views, by slot."""

    def __init__(self, shape: Shape, windows: dict[int, Window]) -> None:
        self.shape = shape
        self._windows = windows
        self.members: dict[int, Instruction] = {}  # By the slots of their results.
        self.endings: dict[int, Ending] = {}  # Likewise, the members that are endings.
        self.arrays: set[Variable] = set()  # The arrays that the members read.

    def add(self, instruction: Instruction) -> None:
        self.arrays.update(
            [self.window(x).array for x in instruction.operands if x.slot not in self.members]
        )
        self.members[instruction.result.slot] = instruction
        if ending := ENDINGS.get(_form(instruction).kind):
            self.endings[instruction.result.slot] = ending(instruction)

    def passes(self, instruction: Instruction, number: int) -> bool:
        """Whether a member's result can be this operand of the instruction inside the loop."""
        is_an_array = _form(instruction).kind == "gather" or instruction.memory is Memory.OVERWRITES
        if is_an_array and number == 0:
            return False
        return instruction.operands[number].slot not in self.endings

    def window(self, x: Variable) -> Window:
        return self._windows.get(x.slot) or Window.whole(x)

    def forward(self, wanted: Sequence[int]) -> ForwardLoop:
        """The loop that makes the results in the wanted slots."""
        values = _LoopValues(self, ())
        results = [self.members[slot].result for slot in wanted]
        for result in results:
            if ending := self.endings.get(result.slot):
                terms = list(map(values.of, ending.terms))
                ending.put(values.loop, values.loop("multiply", *terms) if terms[1:] else terms[0])
            else:
                values.loop.store(Window.whole(result), values.of(result))
        arrays, run = values.loop.finish()
        bases = [
            ending.base for slot, ending in self.endings.items() if ending.base and slot in wanted
        ]
        operands = {x.slot: x for x in (*arrays, *bases) if x.slot not in wanted}
        slots = [*operands, *wanted]
        places = [slots.index(x.slot) for x in arrays]
        makers = [self._maker(result, slots) for result in results]

        def computed(*given: np.ndarray) -> list[np.ndarray]:
            made = [make(given) for make in makers]
            run(map((*given, *made).__getitem__, places))
            return made

        return ForwardLoop(list(operands.values()), computed)

    def _maker(
        self, result: Variable, slots: list[int]
    ) -> Callable[[Sequence[np.ndarray]], np.ndarray]:
        """A function from the operands, which have these slots, to an array for the result."""
        if (ending := self.endings.get(result.slot)) is None:
            return lambda given: np.empty(result.shape, result.dtype)
        place = ending.base and slots.index(ending.base.slot)
        return lambda given: ending.start() if place is None else ending.start(given[place])

    def backward(
        self, moving: Container[int], reached: Container[int], held: Container[int], care: Care
    ) -> BackwardLoop:
        """The backward loop.

        The `moving` slots can have a derivative, and the results that are `reached` get cotangents
        from outside the nest. Those that are `held` for a later instruction anyway are read, and
        not computed again.
        """
        seeded = [slot for slot in self.members if slot in reached and slot in moving]
        kept = {slot for slot in self.members if slot in held}
        kept |= _BackwardWriter(self, moving, care, kept, seeded).worth_keeping()
        whole = _BackwardWriter(self, moving, care, kept, seeded)
        reads, targets = whole.reads(), whole.targets()
        # By which cotangents are still missing.
        plans: dict[tuple[bool, ...], Callable[..., None]] = {}
        watched = [*seeded, *targets]

        def run(bars: list[Any], values: Sequence[np.ndarray]) -> None:
            missing = tuple([bars[slot] is None for slot in watched])
            if (plan := plans.get(missing)) is None:
                given = [slot for slot in seeded if bars[slot] is not None]
                new = [slot for slot in targets if bars[slot] is None]
                plan = plans[missing] = _BackwardWriter(self, moving, care, kept, given).plan(
                    reads, new
                )
            plan(bars, values)

        return BackwardLoop(reads, targets, run)


def _form(instruction: Instruction) -> Form:
    assert instruction.form
    return instruction.form


def _bar(x: Variable) -> Variable:
    """The array of a variable's cotangent, which has the negative slot."""
    return Variable(-x.slot, x.shape, _DOUBLE)


class _LoopValues:
    """The nest's operands and results in one loop. A result that was `kept` is loaded."""

    def __init__(self, nest: Nest, kept: Container[int]) -> None:
        self.loop = Assembler(nest.shape)
        self._nest = nest
        self._kept = kept
        self._known: dict[int, int] = {}

    def of(self, x: Variable) -> int:
        if (value := self._known.get(x.slot)) is None:
            value = self._known[x.slot] = self._made(x)
        return value

    def _made(self, x: Variable) -> int:
        nest, loop = self._nest, self.loop
        if (member := nest.members.get(x.slot)) is None or x.slot in self._kept:
            return loop.load(nest.window(x).broadcast(nest.shape))
        kind, detail = _form(member)
        if kind == "gather":
            return loop.gather(member.operands[0], positions(member.operands[1]))
        operands = map(self.of, member.operands)
        return POINTWISE[kind].value(loop, *operands, detail=detail, is_single=x.dtype.char == "f")


class _BackwardWriter:
    """Writes one backward loop, for cotangents of the `seeded` results.

    It is used up by `reads` or by `plan`, which finish the loop.
    """

    def __init__(
        self,
        nest: Nest,
        moving: Container[int],
        care: Care,
        kept: Container[int],
        seeded: list[int],
    ) -> None:
        self._nest = nest
        self._moving = moving
        self._seeded = seeded
        self._kept = kept
        self._values = _LoopValues(nest, kept)
        self._asked: dict[Variable, None] = {}  # The values that slopes read.
        # The cotangents of members, by slot, and of windows.
        self._shares: dict[int | Window, int] = {}
        self._scattered: dict[tuple[Variable, Window], int] = {}  # By array and positions.
        # A seeded slot whose cotangent passes to another outside the loop, and what adds it there.
        self._handed: list[tuple[int, int, Callable[[Cotangent, np.ndarray], np.ndarray]]] = []
        # The values that are a result's whole cotangent and nothing else.
        self._loaded: dict[int, Variable] = {}
        for slot, member in reversed(nest.members.items()):
            if slot in seeded:
                self._seed(member.result)
            if slot in self._shares:
                self._pull(member, self._shares.pop(slot), care)

    def _seed(self, result: Variable) -> None:
        loop = self._values.loop
        if ending := self._nest.endings.get(result.slot):
            self._add(result, ending.take(loop, _bar(result)))
            if ending.base and ending.base.slot in self._moving:
                self._handed.append((result.slot, ending.base.slot, ending.pass_on))
        else:
            bar = loop.load(Window.whole(_bar(result)))
            self._loaded[bar] = result
            self._add(result, bar)

    def _pull(self, member: Instruction, bar: int, care: Care) -> None:
        kind, detail = _form(member)
        operands = member.operands
        if kind == "gather":
            key = operands[0], positions(operands[1])
            if key in self._scattered:
                bar = self._values.loop("add", self._scattered[key], bar)
            self._scattered[key] = bar
            return
        if ending := self._nest.endings.get(member.result.slot):
            operands = ending.terms
            kind = "multiply" if len(operands) > 1 else "cast"
        given = SlopeInputs(
            self._values.loop, self._value, [*operands, member.result], detail, care
        )
        for number, x in enumerate(operands):
            if x.slot in self._moving:
                self._add(x, POINTWISE[kind].share(given, number, bar))

    def _value(self, x: Variable) -> int:
        self._asked[x] = None
        return self._values.of(x)

    def _add(self, x: Variable, share: int) -> None:
        if x.slot in self._moving:
            nest = self._nest
            key = x.slot if x.slot in nest.members else nest.window(x).broadcast(nest.shape)
            if key in self._shares:
                share = self._values.loop("add", self._shares[key], share)
            self._shares[key] = share

    def worth_keeping(self) -> set[int]:
        """The results that take far less memory than the arrays which they are computed from."""
        nest = self._nest
        found: dict[int, frozenset[Variable]] = {}

        def sources(x: Variable) -> frozenset[Variable]:
            if x.slot in nest.members:
                return found[x.slot]
            return frozenset([nest.window(x).array] if x.is_inexact else [])

        for slot, member in nest.members.items():
            operands = () if slot in self._kept else member.operands
            found[slot] = frozenset().union(*map(sources, operands))
        held, kept = set[Variable](), set[int]()
        for x in sorted(self._asked, key=lambda x: len(sources(x)) + (x.slot in nest.members)):
            new = sum([array.size * array.dtype.itemsize for array in sources(x) - held])
            is_cheaper = new > _WORTH_KEEPING * math.prod(nest.shape) * x.dtype.itemsize
            if x.slot in nest.members and is_cheaper:
                kept.add(x.slot)
            else:
                held |= sources(x)
        return kept

    def targets(self) -> list[int]:
        """The slots outside the nest whose cotangents the loop adds to."""
        slots = [w.array.slot for w in self._shares if isinstance(w, Window)]
        slots += [x.slot for x, _ in self._scattered]
        slots += [slot for _, slot, _ in self._handed]
        return list(dict.fromkeys(slots))

    def reads(self) -> list[int]:
        """Finish the loop, and return the slots whose values it reads."""
        return list(dict.fromkeys([x.slot for x in self._finished(())[0] if x.slot > 0]))

    def _finished(
        self, new: Container[int]
    ) -> tuple[list[Variable], Callable[..., None], set[int]]:
        """Finish the loop, where the `new` slots have no cotangent yet.

        Returns its arrays, its function, and the slots whose cotangents it stores in full.
        """
        loop = self._values.loop
        filled: set[int] = set()
        windows = [(w, share) for w, share in self._shares.items() if isinstance(w, Window)]
        counts = [*(w.array for w, _ in windows), *(x for x, _ in self._scattered)]
        for window, share in windows:
            array = window.array
            target = window._replace(array=_bar(array))
            is_alone = array.slot in new and window.is_whole and counts.count(array) == 1
            if is_alone and share in self._loaded and self._loaded[share].shape == array.shape:
                self._handed.append((self._loaded[share].slot, array.slot, plus))
            elif is_alone:
                filled.add(array.slot)
                loop.store(target, share)
            else:
                loop.increase(target, share)
        for (array, at), share in self._scattered.items():
            loop.scatter(_bar(array), at, share)
        arrays, run = loop.finish()
        return arrays, run, filled

    def plan(self, reads: list[int], new: Container[int]) -> _Backward:
        """Finish the loop, and return the function that runs it on the values of `reads`."""
        arrays, run, filled = self._finished(new)
        seeded, handed = self._seeded, self._handed
        totals = [
            (-x.slot, x.shape, -x.slot in filled)
            for x in arrays
            if x.slot < 0 and -x.slot not in seeded
        ]
        places = [reads.index(x.slot) if x.slot > 0 else x.slot for x in arrays]
        takers = [slot for slot, _, _ in handed]
        divided = {slot for slot in takers if takers.count(slot) > 1}

        def backward(bars: list[Any], values: Sequence[np.ndarray]) -> None:
            for slot, shape, is_filled in totals:
                if (total := bars[slot]) is None:
                    bars[slot] = np.empty(shape) if is_filled else np.zeros(shape)
                elif not total.flags.carray or total.dtype != _DOUBLE:
                    bars[slot] = np.array(total, _DOUBLE, order="C")
            run([values[place] if place >= 0 else bars[-place] for place in places])
            for slot, target, add in handed:
                bar = shared(bars[slot]) if slot in divided else bars[slot]
                bars[target] = add(bars[target], bar)
            for slot in seeded:
                bars[slot] = None

        return backward
