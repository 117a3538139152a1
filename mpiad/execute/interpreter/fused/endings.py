"""Endings: the instructions whose results are complete only when a loop ends.

These are sums, scatters, and a write to most of an array. Nothing in the same loop can read them.
"""

from collections.abc import Callable

import numpy as np

from mpiad.execute.cotangents import Cotangent, owned, plus
from mpiad.execute.interpreter.code import Instruction, Variable
from mpiad.execute.interpreter.fused.assembly import Assembler
from mpiad.execute.interpreter.windows import Window, positions


class Ending:
    """A sum along axes, and the base of the other endings.

    The loop puts its one term, or the product of its two, in the result, which may start from a
    `base`.
    """

    base: Variable | None = None

    def __init__(self, instruction: Instruction) -> None:
        assert instruction.form
        self.result = instruction.result
        self._detail = instruction.form.detail
        self.terms = instruction.operands

    def start(self, *base: np.ndarray) -> np.ndarray:
        """The array for the result."""
        return np.zeros(self.result.shape)

    def put(self, loop: Assembler, term: int) -> None:
        loop.increase(self._spread(self.result), term)

    def take(self, loop: Assembler, bar: Variable) -> int:
        """The term's cotangent, from the result's."""
        return loop.load(self._spread(bar))

    def pass_on(self, total: Cotangent, bar: np.ndarray) -> np.ndarray:
        """The base's cotangent, with its share of the result's."""
        return plus(total, bar)

    def _spread(self, array: Variable) -> Window:
        """An array like the result, broadcast to the loop's shape along the summed axes."""
        # The form's detail is the result's shape with all its axes kept.
        kept = Window.whole(array._replace(shape=self._detail or ()))
        return kept._replace(array=array).broadcast(self.terms[0].shape)


class _Scattered(Ending):
    """A sum of the terms at their positions, in zeros or in a copy of the base."""

    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        *bases, term, at = instruction.operands
        self.base = bases[0] if bases else None
        self.terms = [term]
        self._positions = positions(at)

    def start(self, *base: np.ndarray) -> np.ndarray:
        return np.array(base[0], order="C") if base else super().start()

    def put(self, loop: Assembler, term: int) -> None:
        loop.scatter(self.result, self._positions, term)

    def take(self, loop: Assembler, bar: Variable) -> int:
        return loop.gather(bar, self._positions)


class _WrittenBox(Ending):
    """A write to most of the base.

    The result is a new array, so the loop may read the old one anywhere. Only the border is copied.
    """

    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        self.base = instruction.operands[0]
        self.terms = instruction.operands[1:2]
        box, starts = self._detail
        inside = [slice(start, start + size) for start, size in zip(starts, box.sizes)]
        self._border = [
            (*inside[:axis], side)
            for axis, (middle, length) in enumerate(zip(inside, box.frame))
            for side in (slice(0, middle.start), slice(middle.stop, length))
            if side.start < side.stop
        ]

    def start(self, *base: np.ndarray) -> np.ndarray:
        array = np.empty(self.result.shape, self.result.dtype)
        for index in self._border:
            array[index] = base[0][index]
        return array

    def put(self, loop: Assembler, term: int) -> None:
        loop.store(self._inside(self.result), term)

    def take(self, loop: Assembler, bar: Variable) -> int:
        return loop.load(self._inside(bar))

    def pass_on(self, total: Cotangent, bar: np.ndarray) -> np.ndarray:
        total = owned(total, self.result.shape, self.result.dtype)
        for index in self._border:
            part = total[index]
            part += bar[index]
        return total

    def _inside(self, array: Variable) -> Window:
        window = Window.whole(array).boxed(*self._detail)
        assert window
        return window


# By the kinds of their forms.
ENDINGS: dict[str, Callable[[Instruction], Ending]] = {
    "sum": Ending,
    "scatter": _Scattered,
    "write": _WrittenBox,
}
