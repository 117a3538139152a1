"""A block that is a function of the user's, with an adjoint of the user's. Both may communicate."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from numpy import ndarray

from mpiad.errors import Error
from mpiad.execute.block import Flags, ForwardBackward
from mpiad.execute.solvers.gates import Faults, UnrecordedBlock
from mpiad.rules import Communicator
from mpiad.transform import Care
from mpiad.typing import Array, TapeNumber


class Custom(UnrecordedBlock):
    """One call of the function.

    Its first input says whether the others may differ from the recorded ones. Only then is the
    function called. `adjoint(bars, results, operands)` gives a cotangent for each operand, or an
    error if the user's adjoint has returned something else.
    """

    def __init__(
        self,
        everyone: Communicator,
        faults: Faults,
        *,
        function: Callable[[list[ndarray]], list[ndarray]],
        adjoint: Callable[[list[ndarray], list[ndarray], list[ndarray]], list[ndarray] | Error],
        operands: int,
        recorded: list[ndarray],
    ) -> None:
        super().__init__(everyone, len(recorded))
        self._faults = faults
        self._function = function
        self._adjoint = adjoint
        self._operands = operands
        self._recorded = recorded

    def useful(self, seeded: Flags) -> Flags:
        return (False, *[True] * self._operands)

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[ndarray], object]:
            results = self._function(_copies(inputs[1:])) if inputs[0] else self._recorded
            return results, (inputs, results)

        def reverse(
            tape: TapeNumber, kept: tuple[list[Array], list[ndarray]], given: list[Array]
        ) -> list[ndarray]:
            inputs, results = kept
            remaining = iter(_copies(given))
            bars = [
                next(remaining) if flag else np.zeros_like(x) for x, flag in zip(results, seeded)
            ]
            cotangents = self._adjoint(bars, _copies(results), _copies(inputs[1:]))
            if isinstance(cotangents, Error):
                self._faults.note(cotangents)
                cotangents = list(map(np.zeros_like, inputs[1:]))
            return list(compress(cotangents, active[1:]))

        return ForwardBackward(
            sweep, reverse, (True,) * len(active), in_two_steps=lambda: self.repeating(sweep)
        )


def _copies(arrays: Sequence[Array]) -> list[ndarray]:
    """Copies for the user's code, which may overwrite what it is given."""
    return list(map(np.array, arrays))
