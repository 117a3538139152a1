"""A block that NumPy runs at first, then fused loops, and XLA once that is worth compiling."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.execute import choosing
from mpiad.execute.arrays import instructions
from mpiad.execute.arrays.writing import Operand, Parts, Writer
from mpiad.execute.block import Block, Flags, ForwardBackward, OnATape, Pairing, Tangent
from mpiad.execute.interpreter import Code, flows, fused, sweeps
from mpiad.execute.interpreter.code import Instruction
from mpiad.transform import Care
from mpiad.transform.special import shaking

_EPSILONS = {char: float(np.finfo(char).eps) for char in "efdFD"}


class Interpreted(Block):
    """A block of interpreter code, whose instructions run in this `order`.

    `stage` makes the same block as a jaxpr. The analyses never ask that one, so all ranks answer
    alike.
    """

    def __init__(
        self, code: Code, stage: Callable[[], Block], order: sweeps.Order | None = None
    ) -> None:
        self._code = code
        self._stage = stage
        self._order = order or code.instructions
        messages = [instruction.message for instruction in code.instructions if instruction.message]
        self.comms = list(dict.fromkeys([message.comm for message in messages]))
        chars = {instruction.result.dtype.char for instruction in code.instructions}
        self.epsilon = max([Block.epsilon, *(_EPSILONS.get(char, 0) for char in chars)])
        self._forward_backward = partial(sweeps.forward_backward, order=self._order)
        self._forward_only = partial(sweeps.forward_only, order=self._order)
        self._gain = choosing.gain_by_fusing(code)
        self._runs = Counter[Care | None]()
        # A loop asks the same questions for every iteration.
        self._answers: dict[Hashable, object] = {}

    def executor(self, care: Care | None, runs: int) -> Block:
        size = len(self._code.instructions)
        past = self._runs[care]
        # The gain is an upper bound that costs nothing to find. The saving takes fusing the code.
        may_repay = choosing.repays(self._gain, size, past, runs)
        if may_repay and choosing.repays(self._saving, size, past, runs):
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
    def on_an_array_tape(self) -> OnATape | None:  # type: ignore[override]
        code = self._code
        if not instructions.can_be_written(code):
            return None
        gain, cost = choosing.gain_by_joining(code)
        return OnATape(len(code.instructions), gain, cost, instructions.requests_among(code), "dD")

    def write(self, writer: Writer, inputs: list[Any]) -> Sequence[Operand | Parts]:
        return instructions.written(self._code, writer, inputs)

    @cached_property
    def _saving(self) -> float:
        return choosing.saving(self._code, self.overhead)

    @cached_property
    def _fused(self) -> "Interpreted":
        return Interpreted(self._code, self._stage, fused.nested(self._code))

    @cached_property
    def _staged(self) -> Block:
        return self._stage()

    def _asked(self, *question: Any) -> Any:
        """The answer of a function, given first, for the code and the other arguments."""
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = question[0](self._code, *question[1:])
        return answer

    def useful(self, seeded: Flags) -> Flags:
        return self._asked(flows.useful_inputs, seeded)

    def replication(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return self._asked(flows.replication, inputs, members)

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return self._asked(flows.tail, tuple(results))

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        return self._asked(self._forward_backward, active, seeded, care)

    def forward_only(self, inputs: int, results: int) -> ForwardBackward:
        return self._asked(self._forward_only)

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        return self._staged.tangent(active, seeded, care)

    def tangents(self, active: Flags, seeded: Flags, care: Care, count: int) -> Tangent | None:
        return self._staged.tangents(active, seeded, care, count)

    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: Care
    ) -> ForwardBackward:
        return self._staged.on_pairs(pairing, active, seeded, care)


class _Shaken(Interpreted):
    def executor(self, care: Care | None, runs: int) -> Block:
        return self  # A fused loop would compute the instructions without their errors.


def _shaken(instruction: Instruction) -> Instruction:
    name = instruction.kind
    dtype, sources = instruction.result.dtype, instruction.operands[:1]
    is_narrowed = any(shaking.narrows(name, x.dtype, dtype) for x in sources)
    if not (is_narrowed or shaking.rounds(name, dtype)):
        return instruction

    def value(*operands: np.ndarray) -> np.ndarray:
        y = instruction.value(*operands)
        return y * shaking.factor(np, name, operands, y)  # type: ignore[no-any-return]

    return instruction._replace(value=value)
