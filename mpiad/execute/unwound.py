"""A chain that has no forward sweep of its own, since the function's real run has served as one.

Its backward steps are those of single recorded operations, joined end to end. In place of slots
they have *keys*, which are the recording's own values. What they read was saved during the run, or
is computed from that before they start. `capture/lower/unwinding.py` makes the plan.

It can give only the watchful derivative, at the recorded arguments.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from types import NoneType
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.execute.block import Block, Flags
from mpiad.execute.chain import Chain
from mpiad.execute.cotangents import plus, shared, wide
from mpiad.execute.interpreter import Code, moves, sweeps
from mpiad.execute.interpreter.code import TAPE, Memory
from mpiad.runtime import progress
from mpiad.runtime.tape import MessageTape, PastMessage
from mpiad.typing import Array, TapeNumber

Known = dict[Hashable, Any]  # Arrays by their keys, and the tape's number.


class Fragment:
    """The code of one recorded operation, and its backward steps for these `active` inputs."""

    def __init__(self, code: Code, active: Flags) -> None:
        taken = {TAPE, *code.constants, *(x.slot for x in code.inputs)}
        for number, x in enumerate(code.outputs):
            if x.slot in taken:  # A slot can have only one key.
                code.outputs[number] = code.linear(moves.same, x, x.shape, moves.same, Memory.VIEW)
            taken.add(code.outputs[number].slot)
        self.code = code
        self.outputs = [x.slot for x in code.outputs]
        self.communicates = any(instruction.message for instruction in code.instructions)
        # Whether its slots are just the tape, the inputs and then the outputs.
        self.is_bare = self.outputs == list(range(1 + len(code.inputs), len(code.variables)))
        moving = sweeps.moving_slots(code, [x.slot for x in compress(code.inputs, active)])
        reached = set(self.outputs)
        self.steps = [
            (instruction.result.slot, bool(instruction.message), pulls)
            for instruction in reversed(code.instructions)
            if (pulls := sweeps.pulls_of(instruction, moving, reached, transform.Care.WATCHFUL))
        ]

    def compute(self, keys: Sequence[Hashable], known: Known) -> None:
        """Add all results to what is known. `keys` has one for each slot."""
        for value, operands, result, _, memory, _, _, _, _ in self.code.instructions:
            arrays = [known[keys[x.slot]] for x in operands]
            if memory is Memory.OVERWRITES:
                arrays[0] = np.array(arrays[0], order="C")
            known.setdefault(keys[result.slot], np.asarray(value(*arrays)))


@dataclass
class Plan:
    """All that an `UnwoundChain` runs. Its lists begin with the end of the recording."""

    known: Known
    steps: list[sweeps.BackwardStep] = field(default_factory=list)
    computed: list[tuple[Fragment, Sequence[Hashable]]] = field(default_factory=list)
    posts: dict[Hashable, PastMessage] = field(default_factory=dict)  # By their requests' keys.
    epsilon: float = Block.epsilon

    def note_dtypes(self, dtypes: Iterable[np.dtype]) -> None:
        epsilons = [float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind in "fc"]
        self.epsilon = max([self.epsilon, *epsilons])


class UnwoundChain(Chain):
    """Runs a plan, for inputs with these keys and outputs whose values it knows.

    `ending` makes a chain with the same inputs and outputs, and its constants. The analyses ask
    that one, which need go back no further than they look.
    """

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
        ending: Callable[[tuple[int, ...]], tuple[Chain, list[Array]]],
    ) -> None:
        super().__init__([], [], [], [])
        self._plan = plan
        self._keys = inputs, outputs
        self._make_ending = ending
        self._members: tuple[int, ...] = ()
        self.comms = list(dict.fromkeys([comm for comm, _, _, _ in plan.posts.values()]))
        self.epsilon = plan.epsilon

    @cached_property
    def _ending(self) -> tuple[Chain, list[Array]]:
        return self._make_ending(self._members)

    def replication(
        self, local_inputs: Sequence[bool], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        self._members = members
        return self._ending[0].replication(local_inputs, members)

    def tail(self, inputs: Sequence[Array], arguments: int) -> frozenset[str]:
        chain, constants = self._ending
        return chain.tail([*inputs, *constants], arguments)

    def split(
        self, spec: transform.DiffSpec, is_reversed_once: bool = False
    ) -> list[Callable[..., Any]]:
        assert spec.care is transform.Care.WATCHFUL, "other derivatives need blocks"
        plan, known, (inputs, outputs) = self._plan, self._plan.known, self._keys

        @np.errstate(all="ignore")
        def forward(tape: TapeNumber, _: list[Array]) -> tuple[list[Array], None]:
            known[TAPE] = int(tape)
            requests = MessageTape.of(tape).note([*reversed(plan.posts.values())])
            known.update(zip(reversed(plan.posts), requests))
            while plan.computed:
                fragment, keys = plan.computed.pop()
                fragment.compute(keys, known)
            return [np.array(known[key]) for key in outputs], None

        @np.errstate(all="ignore")
        def backward(tape: TapeNumber, kept: None, given: list[Array]) -> list[Array]:
            bars = defaultdict[Hashable, Any](NoneType)
            for key, bar in zip(compress(outputs, spec.seeded), given):
                bars[key] = plus(bars[key], shared(np.asarray(bar, wide(bar.dtype))))
            sweeps.run_backward(progress.counted("reverse sweep", plan.steps), bars, known)
            return [
                np.zeros_like(known[key])
                if bars[key] is None
                else np.asarray(bars[key], known[key].dtype)
                for key in compress(inputs, spec.active)
            ]

        return [forward, backward]
