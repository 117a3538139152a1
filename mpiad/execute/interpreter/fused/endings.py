"""The instructions whose results are complete only when a loop ends: sums, and a write to most of
an array.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpiad.execute.cotangents import owned, plus
from mpiad.execute.interpreter.code import Instruction, Variable
from mpiad.execute.interpreter.fused.assembly import Assembly
from mpiad.execute.interpreter.fused.windows import Window, positions


class Ending:
    """The loop puts its one term, or the product of its two, in the result.

    That may start from a `base`.
    """

    base: Variable | None = None

    def __init__(self, instruction: Instruction) -> None:
        assert instruction.form
        self.result, self._detail = instruction.result, instruction.form.detail
        self.terms = instruction.operands

    def start(self, *base: Any) -> Any:
        """The array for the result."""
        return np.zeros(self.result.shape)

    def put(self, loop: Assembly, term: int) -> None:
        loop.increase(self._spread(self.result), term)

    def take(self, loop: Assembly, bar: Variable) -> int:
        """The term's cotangent, from the result's."""
        return loop.load(self._spread(bar))

    def pass_on(self, total: Any, bar: Any) -> Any:
        """The base's cotangent, with its share of the result's."""
        return plus(total, bar)

    def _spread(self, array: Variable) -> Window:
        """The form's detail is the result's shape with all its axes kept."""
        kept = Window.whole(array._replace(shape=self._detail or ()))
        return kept._replace(array=array).broadcast(self.terms[0].shape)


class _Scattered(Ending):
    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        *bases, term, at = instruction.operands
        self.base, self.terms, self._positions = next(iter(bases), None), [term], positions(at)

    def start(self, *base: Any) -> Any:
        return np.array(*base, order="C") if base else super().start()

    def put(self, loop: Assembly, term: int) -> None:
        loop.scatter(self.result, self._positions, term)

    def take(self, loop: Assembly, bar: Variable) -> int:
        return loop.gather(bar, self._positions)


class _Written(Ending):
    """The result is a new array, so the loop may read the old one anywhere.

    Only the border is copied.
    """

    def __init__(self, instruction: Instruction) -> None:
        super().__init__(instruction)
        self.base, self.terms = instruction.operands[0], instruction.operands[1:2]
        box, starts = self._detail
        inside = [slice(start, start + size) for start, size in zip(starts, box.sizes)]
        self._border = [
            (*inside[:axis], side)
            for axis, (middle, length) in enumerate(zip(inside, box.frame))
            for side in (slice(0, middle.start), slice(middle.stop, length))
            if side.start < side.stop
        ]

    def start(self, *base: Any) -> Any:
        array = np.empty(self.result.shape, self.result.dtype)
        for index in self._border:
            array[index] = base[0][index]
        return array

    def put(self, loop: Assembly, term: int) -> None:
        loop.store(self._inside(self.result), term)

    def take(self, loop: Assembly, bar: Variable) -> int:
        return loop.load(self._inside(bar))

    def pass_on(self, total: Any, bar: Any) -> Any:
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
    "write": _Written,
}
