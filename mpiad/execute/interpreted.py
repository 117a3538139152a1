"""A block that NumPy runs, with fused loops once it has run a little, until it is worth compiling."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.execute import choosing
from mpiad.execute.block import Block, Flags, Halves, Tangent
from mpiad.execute.interpreter import Code, elements, flows, fused, sweeps
from mpiad.execute.interpreter.code import Instruction
from mpiad.execute.slots import Writer
from mpiad.transform import Care
from mpiad.transform.special import shaking

_EPSILONS = {char: float(np.finfo(char).eps) for char in "efdFD"}


class Interpreted(Block):
    def __init__(
        self, code: Code, stage: Callable[[], Block], order: sweeps.Order | None = None
    ) -> None:
        """`stage` makes the same block as a jaxpr.

        The analyses never ask that one, so all ranks answer alike.
        """
        self._code, self._stage, self._order = code, stage, order or code.instructions
        messages = [instruction.message for instruction in code.instructions if instruction.message]
        self.comms = list(dict.fromkeys([message.comm for message in messages]))
        chars = {instruction.result.dtype.char for instruction in code.instructions}
        self.epsilon = max([Block.epsilon, *(_EPSILONS.get(char, 0) for char in chars)])
        self._halves = partial(sweeps.halves, order=self._order)
        self._forward_only = partial(sweeps.forward_only, order=self._order)
        self._gain = choosing.gain_by_fusing(code)
        self._runs = Counter[Care | None]()
        # A loop asks the same questions for every iteration.
        self._answers: dict[tuple[Any, ...], Any] = {}

    def executor(self, care: Care | None, runs: int) -> Block:
        size, past = len(self._code.instructions), self._runs[care]
        if choosing.repays(self._gain, size, past, runs) and choosing.repays(
            self._saving, size, past, runs
        ):
            return self._staged
        return self._fused if choosing.repays_fusing(self._gain, size, past, runs) else self

    def shaken(self) -> Block:
        order = [_shaken(instruction) for instruction in self._code.instructions]
        return _Shaken(self._code, lambda: self._staged.shaken(), order)

    def has_run(self, care: Care | None, runs: int) -> None:
        self._runs[care] += runs

    @cached_property
    def overhead(self) -> float:  # type: ignore[override]
        return choosing.overhead(self._code, self._fused._order)

    @cached_property
    def as_elements(self) -> tuple[int, int] | None:  # type: ignore[override]
        count = elements.count(self._code)
        return None if count is None else (count, 3 + len(self._code.instructions))

    def on_slots(self, writer: Writer) -> Halves:
        return elements.on_slots(self._code, writer)

    @cached_property
    def _saving(self) -> float:
        return choosing.saving(self._code, self.overhead)

    @cached_property
    def _fused(self) -> "Interpreted":
        return Interpreted(self._code, self._stage, fused.grouped(self._code))

    @cached_property
    def _staged(self) -> Block:
        return self._stage()

    def _asked(self, *question: Any) -> Any:
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = question[0](self._code, *question[1:])
        return answer

    def useful(self, seeded: Flags) -> Flags:
        return self._asked(flows.useful_inputs, seeded)

    def sharing(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return self._asked(flows.sharing, inputs, members)

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return self._asked(flows.tail, tuple(results))

    def halves(self, active: Flags, seeded: Flags, care: Care) -> Halves:
        return self._asked(self._halves, active, seeded, care)

    def forward(self, inputs: int, results: int) -> Halves:
        return self._asked(self._forward_only)

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        return self._staged.tangent(active, seeded, care)

    def tangents(self, active: Flags, seeded: Flags, care: Care, count: int) -> Tangent | None:
        return self._staged.tangents(active, seeded, care, count)


class _Shaken(Interpreted):
    def executor(self, care: Care | None, runs: int) -> Block:
        return self  # A fused loop would compute the instructions without their errors.


def _shaken(instruction: Instruction) -> Instruction:
    name = instruction.form.kind if instruction.form else ""
    if not shaking.rounds(name, instruction.result.dtype):
        return instruction

    def value(*operands: np.ndarray) -> np.ndarray:
        y = instruction.value(*operands)
        return y * shaking.factor(np, name, operands, y)  # type: ignore[no-any-return]

    return instruction._replace(value=value)
