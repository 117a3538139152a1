"""A piece that NumPy runs, until it has run so often that it is worth compiling."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.pieces import choosing
from mpiad.pieces.interpreter import Code, flows, sweeps
from mpiad.pieces.piece import Flags, Halves, Piece, Tangent
from mpiad.transform import Care

_EPSILONS = {char: float(np.finfo(char).eps) for char in "efdFD"}


class Interpreted(Piece):
    def __init__(self, code: Code, stage: Callable[[], Piece]) -> None:
        """`stage` makes the same piece as a jaxpr. The analyses never ask that one, so all ranks answer alike."""
        self._code, self._stage = code, stage
        messages = [instruction.message for instruction in code.instructions if instruction.message]
        self.comms = list(dict.fromkeys([message.comm for message in messages]))
        chars = {instruction.result.dtype.char for instruction in code.instructions}
        self.epsilon = max([Piece.epsilon, *(_EPSILONS.get(char, 0) for char in chars)])
        self._saving, self.overhead = choosing.saving(code), choosing.overhead(code)
        self._runs = Counter[Care | None]()
        self._answers: dict[tuple[Any, ...], Any] = {}  # A loop asks the same questions for every iteration.

    def executor(self, care: Care | None, runs: int) -> Piece:
        return (
            self._staged
            if choosing.repays(self._saving, len(self._code.instructions), self._runs[care], runs)
            else self
        )

    def has_run(self, care: Care | None, runs: int) -> None:
        self._runs[care] += runs

    @cached_property
    def _staged(self) -> Piece:
        return self._stage()

    def _asked(self, *question: Any) -> Any:
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = question[0](self._code, *question[1:])
        return answer

    def useful(self, seeded: Flags) -> Flags:
        return self._asked(flows.useful_inputs, seeded)

    def sharing(self, inputs: tuple[transform.Sharing, ...], members: tuple[int, ...]) -> list[transform.Sharing]:
        return self._asked(flows.sharing, inputs, members)

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return self._asked(flows.tail, tuple(results))

    def halves(self, active: Flags, seeded: Flags, care: Care) -> Halves:
        return self._asked(sweeps.halves, active, seeded, care)

    def forward(self, inputs: int, results: int) -> Halves:
        return self._asked(sweeps.forward_only)

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        return self._staged.tangent(active, seeded, care)
