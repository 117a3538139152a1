"""A chain that has no forward sweep of its own, since the function's real run has served as one.

Its backward steps are those of single recorded operations, joined end to end. In place of slots
they have *keys*, which are the recording's own values. What they read was saved during the run, or
is computed from that before they start. `capture/lower/unwinding.py` makes the plan.

It can give only the watchful derivative, at the recorded arguments.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.execute.block import Block, Flags, ForwardBackward
from mpiad.execute.chain import Chain
from mpiad.execute.cotangents import plus, shared, wide
from mpiad.execute.interpreter import Code, moves, sweeps
from mpiad.execute.interpreter.code import TAPE, Gives, Memory
from mpiad.runtime import progress
from mpiad.runtime.tape import MessageTape, PastMessage
from mpiad.typing import Array, TapeNumber

Known = dict[Hashable, Any]  # Arrays by their keys, and the tape's number.
Bars = dict[Hashable, Any]  # The cotangents so far, by their keys.
# A backward step: a function, and what it takes before the cotangents and the known values. A tape
# has thousands, so nothing is made for each but this pair.
Step = tuple[Callable[[Any, Bars, Known], None], object]

_TOTAL = Gives.TOTAL
_CARE = transform.Care.WATCHFUL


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
        self.temporaries = len(code.instructions) - len(self.outputs)
        # Whether its slots are just the tape, the inputs and then the outputs.
        self.is_bare = self.outputs == list(range(1 + len(code.inputs), len(code.variables)))
        moving = sweeps.moving_slots(code, [x.slot for x in compress(code.inputs, active)])
        reached = set(self.outputs)
        self._steps = [
            (instruction.result.slot, bool(instruction.message), pulls)
            for instruction in reversed(code.instructions)
            if (pulls := sweeps.pulls_of(instruction, moving, reached, _CARE))
        ]
        every = [pull for _, _, pulls in self._steps for pull in pulls]
        # The slots that the steps add to, and those whose values they read.
        self.targets = list(dict.fromkeys([slot for slot, _, _, _ in every]))
        self.reads = list(dict.fromkeys([slot for _, _, reads, _ in every for slot in reads]))

    def reverse(self, keys: Sequence[Hashable], bars: Bars, known: Known) -> None:
        """Do what `sweeps.run_backward` does, on the slots' keys."""
        for result, is_message, pulls in self._steps:
            if (bar := bars.pop(keys[result], None)) is None and not is_message:
                continue
            for slot, function, reads, gives in pulls:
                key = keys[slot]
                total = bars.get(key)
                if gives is _TOTAL:
                    bars[key] = function(bar, total, *[known[keys[read]] for read in reads])
                    continue
                if gives is None and total is None:  # A later pull gets the same cotangent.
                    bar = shared(bar)
                if not reads:
                    share = function(bar)
                elif len(reads) == 1:
                    share = function(bar, known[keys[reads[0]]])
                else:
                    share = function(bar, *[known[keys[read]] for read in reads])
                if total is None:
                    bars[key] = share
                elif gives is None or total.flags.writeable:
                    bars[key] = plus(total, share)
                else:
                    bars[key] = plus(share, total)
            if is_message:
                bars.pop(TAPE, None)

    def compute(self, keys: Sequence[Hashable], known: Known) -> None:
        """Add all results to what is known. `keys` has one for each slot."""
        for value, operands, result, _, memory, _, _, _, _ in self.code.instructions:
            arrays = [known[keys[x.slot]] for x in operands]
            if memory is Memory.OVERWRITES:
                arrays[0] = np.array(arrays[0], order="C")
            known.setdefault(keys[result.slot], np.asarray(value(*arrays)))


@dataclass
class BlockCall:
    """A recorded operation that runs as a block, which is made only if it has to run.

    Its keys are those of the tape, the inputs and the results. The block sends no message.
    """

    make: Callable[[], Block]
    active: Flags
    dtypes: Sequence[np.dtype]  # The results'.

    communicates = False
    temporaries = 0

    def compute(self, keys: Sequence[Hashable], known: Known) -> None:
        """Add the results to what is known."""
        count = len(self.active)
        block_sweeps = self.make().forward_only(count, len(self.dtypes))
        results, _ = _forward(block_sweeps, *[known[key] for key in keys[: 1 + count]])
        for key, result in zip(keys[1 + count :], results):
            known.setdefault(key, np.asarray(result))

    def reverse(self, keys: Sequence[Hashable], bars: Bars, known: Known) -> None:
        """The backward step, which runs both sweeps."""
        count = len(self.active)
        targets = list(compress(keys[1 : 1 + count], self.active))
        given = [bars.pop(key, None) for key in keys[1 + count :]]
        seeded = tuple([bar is not None for bar in given])
        if not any(seeded):
            return
        block_sweeps = self.make().forward_backward(self.active, seeded, _CARE)
        tape, *inputs = [known[key] for key in keys[: 1 + count]]
        _, kept = _forward(block_sweeps, tape, *inputs)
        if block_sweeps.in_place:
            given = [*compress(given, seeded), *[None] * len(targets)]
        else:
            given = [np.asarray(*pair) for pair in compress(zip(given, self.dtypes), seeded)]
        for key, share in zip(targets, block_sweeps.backward(np.int32(tape), kept, given)):
            bars[key] = plus(bars.get(key), np.array(share, wide(share.dtype), order="C"))


def _forward(
    block_sweeps: ForwardBackward, tape: int, *inputs: np.ndarray
) -> tuple[Sequence[Array], object]:
    """Run a block's forward sweep, which gets copies of the inputs that it destroys."""
    destroyed = block_sweeps.in_place.overwrites if block_sweeps.in_place else ()
    given = [np.array(x, order="C") if n in destroyed else x for n, x in enumerate(inputs)]
    return block_sweeps.forward(np.int32(tape), given)


@dataclass
class Plan:
    """All that an `UnwoundChain` runs. Its lists begin with the end of the recording."""

    known: Known
    steps: list[Step] = field(default_factory=list)
    computed: list[tuple[Fragment | BlockCall, Sequence[Hashable]]] = field(default_factory=list)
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
        assert spec.care is _CARE, "other derivatives need blocks"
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
            bars: Bars = {}
            for key, bar in zip(compress(outputs, spec.seeded), given):
                bars[key] = plus(bars.get(key), shared(np.asarray(bar, wide(bar.dtype))))
            for reverse, subject in progress.counted("reverse sweep", plan.steps):
                reverse(subject, bars, known)
            return [
                np.zeros_like(known[key])
                if bars.get(key) is None
                else np.asarray(bars[key], known[key].dtype)
                for key in compress(inputs, spec.active)
            ]

        return [forward, backward]
