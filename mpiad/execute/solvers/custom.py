"""A block that is a function of the user's, with an adjoint of the user's. Both may communicate.

Its rounding cannot be exaggerated. So its shaken twin makes sure in another way that no formula in
it has lost its digits at the moved operands: the adjoint there must continue the one at the
recorded operands, which is trusted.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from numpy import ndarray

from mpiad.errors import Error, Site, located
from mpiad.execute.block import Block, Flags, ForwardBackward
from mpiad.execute.solvers.gates import Faults, UnrecordedBlock
from mpiad.rules import Communicator
from mpiad.transform import Care
from mpiad.typing import Array, TapeNumber

_BREAKS_OFF = (
    "The function has a kink or a patch at these very arguments, so mpiad needs this registered "
    "adjoint nearby.\n"
    "There it does not continue its value here, as happens if a formula such as (1 - cos(x)) / x "
    "cancels, and mpiad\n"
    "cannot measure its rounding. Have the function and its adjoint treat the special values "
    "themselves, by a series\n"
    "around them, or register a JAX version, or start from other arguments."
)
_SMALL_MOVE = 0.1  # Of an entry, relative to the largest of its operand.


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
        site: Site,
    ) -> None:
        super().__init__(everyone, len(recorded))
        self._faults = faults
        self._function = function
        self._adjoint = adjoint
        self._operands = operands
        self._recorded = recorded
        self._site = site
        self._recorded_operands: list[ndarray] = []
        self._is_checked = False

    def shaken(self) -> Block:
        twin = copy.copy(self)
        twin._is_checked = True
        return twin

    def useful(self, seeded: Flags) -> Flags:
        return (False, *[True] * self._operands)

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[ndarray], object]:
            if not inputs[0] and not self._recorded_operands:
                self._recorded_operands += _copies(inputs[1:])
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
            cotangents = self._pulled(bars, results, inputs[1:])
            if self._is_checked and inputs[0]:
                self._check(bars, _copies(inputs[1:]), cotangents)
            return list(compress(cotangents, active[1:]))

        return ForwardBackward(
            sweep, reverse, (True,) * len(active), in_two_steps=lambda: self.repeating(sweep)
        )

    def _pulled(
        self, bars: list[ndarray], results: list[ndarray], operands: Sequence[Array]
    ) -> list[ndarray]:
        cotangents = self._adjoint(_copies(bars), _copies(results), _copies(operands))
        if isinstance(cotangents, Error):
            self._faults.note(cotangents)
            return list(map(np.zeros_like, operands))
        return cotangents

    def _check(self, bars: list[ndarray], moved: list[ndarray], cotangents: list[ndarray]) -> None:
        """Note a fault unless the adjoint is smooth up to the recorded operands, or has a kink.

        The calls do not depend on what is found, since they may communicate.
        """

        def at(operands: list[ndarray]) -> list[ndarray]:
            return self._pulled(bars, self._function(_copies(operands)), operands)

        pairs = list(zip(self._recorded_operands, moved))
        with np.errstate(all="ignore"):
            here = self._pulled(bars, self._recorded, self._recorded_operands)
            thirds = [at([x + share * (y - x) for x, y in pairs]) for share in (1 / 3, 2 / 3)]
            opposite = at([_mirrored(x, y) for x, y in pairs])
            if any(map(_breaks_off, here, *thirds, cotangents, opposite)):
                self._faults.note(Error(located(_BREAKS_OFF, self._site)))


def _mirrored(x: ndarray, moved: ndarray) -> ndarray:
    """The operand on the other side of `x`. An entry that has jumped has no other side."""
    is_close = np.abs(moved - x) <= _SMALL_MOVE * (_size(x) or 1)
    return np.where(is_close, 2 * x - moved, moved)


def _breaks_off(
    here: ndarray, first: ndarray, second: ndarray, there: ndarray, opposite: ndarray
) -> bool:
    """Whether a cotangent is neither smooth nor kinked, in even steps from `here` to `there`."""
    tolerance = max(3e-4, 30 * np.finfo(here.dtype).eps ** 0.5) * max(_size(here), _size(there))
    # A power that starts from zero has no other size to go by.
    slack = tolerance + (here == 0) * np.abs(there) / 2
    is_rough = np.isfinite(there) & ~(np.abs(there - 3 * second + 3 * first - here) <= slack)
    if not is_rough.any():
        return False
    is_steady = _size((there - 2 * second + first)[is_rough]) <= tolerance
    gap = _size(np.nan_to_num(opposite - there, nan=_size(there))[is_rough])
    return not (is_steady and gap > max(tolerance, _size((there - here)[is_rough]) / 2))


def _size(x: ndarray) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


def _copies(arrays: Sequence[Array]) -> list[ndarray]:
    """Copies for the user's code, which may overwrite what it is given."""
    return list(map(np.array, arrays))
