"""A program as a list of blocks, and what can be known of them without running.

Values live in numbered slots.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property
from itertools import compress
from typing import Any

import jax
import numpy as np

from mpiad import transform
from mpiad.execute import choosing, pairs, tangents
from mpiad.execute.arrays.joining import Joining
from mpiad.execute.block import Block, Flags, Link, Pairing, Tangent
from mpiad.execute.resized import Resized
from mpiad.execute.running import ForwardRun, PlannedCall, Residuals, ReversibleRun, peak_bytes
from mpiad.execute.staged import Staged
from mpiad.runtime import progress
from mpiad.typing import Array, Shape, TapeNumber

_MANY_BLOCKS = 16


class Chain:
    """Links that are called in turn. The program's inputs are the first slots.

    `types` has each slot's shape and dtype, and `is_active` whether it can have a derivative. A
    chain is either one `Staged` block, which the transformer differentiates whole, or many blocks
    that `running` calls.
    """

    # The block that takes all inputs and gives all outputs. It is called with no slots.
    only: Staged | None = None
    # Whether its path may never come back, so that no faster executor is worth making.
    is_on_trial = False

    def __init__(
        self,
        links: list[Link],
        types: list[tuple[Shape, np.dtype]],
        is_active: list[bool],
        outputs: list[int],
    ) -> None:
        self._links = links
        self._types = types
        self._is_active = is_active
        self._outputs = outputs
        # For the analyses, whose answers must not depend on how a rank runs them.
        self._recorded = links
        self._replications: dict[Hashable, list[transform.Replication]] = {}
        self._runs: dict[
            transform.DiffSpec, tuple[dict[Block, Block], ReversibleRun]
        ] = {}  # For replays.
        blocks = self._counts = Counter([link.block for link in links])
        self.comms = list(dict.fromkeys(comm for block in blocks for comm in block.comms))
        self.epsilon = max([Block.epsilon, *(block.epsilon for block in blocks)])

    @staticmethod
    def of(block: Staged) -> "Chain":
        """The chain of a traced function, or of a recording that has been rolled up."""
        inputs = len(block.program.in_avals)
        avals = [*block.program.in_avals, *block.program.out_avals]
        link = Link(block, tuple(range(inputs)), range(inputs, len(avals)))
        types = [(aval.shape, aval.dtype) for aval in avals]
        chain = Chain([link], types, [True] * len(avals), list(link.results))
        chain.only = block
        return chain

    @property
    def staged(self) -> Staged:
        assert self.only, "a call that needs one jaxpr is recorded as one"
        return self.only

    @property
    def nbytes(self) -> int:
        """The memory that its array tapes hold between calls."""
        return sum([block.nbytes for block in self._counts])

    @property
    def has_solvers(self) -> bool:
        return any(link.block.is_a_solver for link in self._recorded)

    @property
    def has_new_shapes(self) -> bool:
        """Whether most blocks have shapes that no other block has had, here or in any recording."""
        resized = [link for link in self._recorded if isinstance(link.block, Resized)]
        return 2 * len(resized) > len(self._recorded)

    @property
    def is_varied(self) -> bool:
        """Whether it has many blocks and few repeats, so that making them takes much time."""
        return len(self._counts) >= _MANY_BLOCKS and 2 * len(self._counts) > len(self._links)

    def serving(self, spec: transform.DiffSpec) -> tuple["Chain", transform.DiffSpec]:
        """Return the chain that takes this derivative, and what to ask of that chain."""
        if spec.care is transform.Care.SHAKEN:
            return self.shaken, spec._replace(care=transform.Care.PINNED)
        if spec.care is transform.Care.RELEASED:
            return Chain.of(self.staged.released()), spec._replace(care=transform.Care.PINNED)
        return self, spec

    @cached_property
    def shaken(self) -> "Chain":
        """This chain with exaggerated rounding errors."""
        if self.only:
            return Chain.of(self.only.shaken())
        twins = {block: block.shaken() for block in {link.block for link in self._recorded}}
        links = [link._replace(block=twins[link.block]) for link in self._recorded]
        return Chain(links, self._types, self._is_active, self._outputs)

    def placed(self, constants: list[Array]) -> list[Array]:
        """Prepare inputs that are to be given again and again, by moving them to the device.

        A chain of several blocks moves its own, as each sweep needs them.
        """
        return list(jax.device_put(constants)) if self.only else constants

    def join(self, constants: Mapping[int, Array], budget: float) -> None:
        """Join runs of blocks into array tapes, for later calls.

        In those, the integers, masks and passive numbers among the `constants` must be as they are
        now. A single flag may change.
        """

        def is_fixed(slot: int, x: Array) -> bool:
            is_a_number = x.dtype.char in "dD" and not x.ndim and not self._is_active[slot]
            return is_a_number or x.dtype.kind in "iu" or (x.dtype == bool and x.ndim > 0)

        if not self.only:
            fixed = {slot: x for slot, x in constants.items() if is_fixed(slot, x)}
            joining = Joining(self._types, fixed)
            self._use(joining.joined(self._recorded, self._outputs, budget))

    def _use(self, links: list[Link]) -> None:
        self._links = links
        self._counts = Counter([link.block for link in links])
        self._runs = {}

    def repays_as_one(self, operations: int, calls: int) -> bool:
        """Whether one program of this size is worth compiling instead, after so many calls."""
        saving = sum(
            [runs * (block.overhead or choosing.CALLS) for block, runs in self._counts.items()]
        )
        return choosing.repays(saving, operations, calls, 1)

    def replication(
        self, local_inputs: Sequence[bool], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        """The replication of each output, given which of the leading inputs are local."""
        if (key := (*local_inputs, members)) not in self._replications:
            self._replications[key] = self._replication(local_inputs, members)
        return self._replications[key]

    def _replication(
        self, local_inputs: Sequence[bool], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        facts = [
            *transform.replication_of_inputs(local_inputs),
            *[None] * (len(self._types) - len(local_inputs)),
        ]
        for block, inputs, results in self._recorded:
            found = block.replication(tuple([facts[slot] for slot in inputs]), members)
            for slot, fact in zip(results, found):
                facts[slot] = fact
        return [facts[slot] for slot in self._outputs]

    def tail(self, inputs: Sequence[Array], arguments: int) -> frozenset[str]:
        """The tail of the first output, with the values of the inputs in it."""
        found: set[str | int] = {self._outputs[0]}
        for block, operands, results in reversed(self._recorded):
            if reached := [number for number, slot in enumerate(results) if slot in found]:
                found.difference_update(results)
                found.update(
                    operands[item] if isinstance(item, int) else item
                    for item in block.tail(reached)
                )
        return transform.describe(frozenset(found), inputs, arguments)

    def split(
        self, spec: transform.DiffSpec, is_reversed_once: bool = False
    ) -> list[Callable[..., Any]]:
        """The sweeps `(tape, inputs) -> (results, kept)` and `(tape, kept, bars) -> cotangents`.

        Like `joined` and `forward`, it compiles the blocks that have become worth it. So ask again
        for each call.
        """
        if self.only:
            return self.only.split(spec)
        run = self._run(spec)

        def reverse(tape: TapeNumber, residuals: Residuals, bars: list[Array]) -> list[Array]:
            self._has_run(spec.care)
            return run.backward(tape, residuals, bars, is_reversed_once)

        return [run.forward, reverse]

    def tangent(self, spec: transform.DiffSpec, batch: Shape = ()) -> Tangent | None:
        """Forward mode, in which each tangent has the shape `batch` before its value's."""
        if self.only:
            return tangents.of_block(self.only, spec.active, spec.seeded, spec.care, batch)
        return tangents.of_links(
            self._recorded, self._types, self._is_active, self._outputs, spec, batch
        )

    def second_order(self, spec: transform.DiffSpec, batch: Shape = ()) -> Callable[..., Any]:
        """The function `(tape, inputs, bars, dots) -> the tangents of the cotangents`.

        Only a chain of one block takes a batch of directions.
        """
        if self.only:
            return self.only.second_order(spec, batch)
        assert not batch
        gradient, moves = self._on_pairs.joined(spec), self._is_active
        seeded = [moves[slot] for slot in compress(self._outputs, spec.seeded)]
        active = list(compress(range(len(spec.active)), spec.active))

        def product(
            tape: TapeNumber, inputs: list[Array], bars: list[Array], dots: list[Array]
        ) -> list[Array]:
            given = dict(zip(active, dots))
            moving = compress(enumerate(inputs), moves)
            filled = [given[slot] if slot in given else np.zeros_like(x) for slot, x in moving]
            still = list(map(np.zeros_like, compress(bars, seeded)))
            _, cotangents = gradient(
                tape, pairs.joined(inputs, filled, moves), pairs.joined(bars, still, seeded)
            )
            # The cotangent of a slot that holds no pair is zero, and so is its tangent.
            found = zip(active, cotangents)
            return [np.asarray(bar)[1, ...] if moves[slot] else bar for slot, bar in found]

        return product

    @cached_property
    def _on_pairs(self) -> "Chain":
        """The chain in which each active slot holds its value and that one's tangent."""
        moves, twin = self._is_active, cache(pairs.OnPairs)
        links = []
        for block, inputs, results in self._recorded:
            flags = (tuple([moves[slot] for slot in slots]) for slots in (inputs, results))
            links.append(Link(twin(block, Pairing(*flags)), inputs, results))
        types = [
            ((2, *shape) if flag else shape, dtype)
            for (shape, dtype), flag in zip(self._types, moves)
        ]
        return Chain(links, types, moves, self._outputs)

    def joined(self, spec: transform.DiffSpec) -> Callable[..., Any]:
        """Both sweeps as one function: `(tape, inputs, bars) -> (results, cotangents)`."""
        if self.only:
            return self.only.joined(spec)
        sweep, reverse = self.split(spec, is_reversed_once=True)

        def gradient(
            tape: TapeNumber, inputs: list[Array], bars: list[Array]
        ) -> tuple[list[Array], list[Array]]:
            results, residuals = sweep(tape, inputs)
            return results, reverse(tape, residuals, bars)

        return gradient

    def forward(self) -> Callable[[TapeNumber, list[Array]], list[Array]]:
        """The function `(tape, inputs) -> results`, which keeps nothing for a backward sweep."""
        executors = self._executors(None)
        used = set(self._outputs)
        steps = []
        for block, inputs, results in progress.counted("compiling", self._links[::-1]):
            sweeps = executors[block].forward_only(len(inputs), len(results))
            dying = [slot for slot in inputs if slot not in used]
            steps.append(PlannedCall(sweeps, inputs, results, dying))
            used.update(inputs)
        sweep = ForwardRun(steps[::-1], self._types, self._outputs)

        def outputs(tape: TapeNumber, inputs: list[Array]) -> list[Array]:
            self._has_run(None)
            return sweep.outputs(tape, inputs)

        return outputs

    def _executors(self, care: transform.Care | None) -> dict[Block, Block]:
        return {block: block.executor(care, runs) for block, runs in self._counts.items()}

    def _has_run(self, care: transform.Care | None) -> None:
        for block, runs in self._counts.items():
            block.has_run(care, runs)

    def _run(self, spec: transform.DiffSpec) -> ReversibleRun:
        if self.is_on_trial and spec in self._runs:
            return self._runs[spec][1]
        executors = self._executors(spec.care)
        if spec not in self._runs or self._runs[spec][0] != executors:
            steps = self._planned(spec, executors)
            if (held := self.nbytes) and peak_bytes(steps, self._types, spec) + held > spec.budget:
                self._use(self._recorded)  # There can be no checkpoint inside an array tape.
                return self._run(spec)
            self._runs[spec] = executors, ReversibleRun(steps, self._types, self._outputs, spec)
        return self._runs[spec][1]

    def _planned(
        self, spec: transform.DiffSpec, executors: dict[Block, Block]
    ) -> list[PlannedCall]:
        """Choose each link's sweeps. Walking backward shows which cotangents can matter."""
        is_active = self._is_active
        used = set(self._outputs)
        useful = {slot for slot in compress(self._outputs, spec.seeded) if is_active[slot]}
        planned: list[tuple[Link, Flags, Flags, list[int]]] = []
        for link in reversed(self._links):
            seeded = tuple([slot in useful for slot in link.results])
            flags = zip(link.block.useful(seeded), link.inputs)
            active = tuple([flag and is_active[slot] for flag, slot in flags])
            useful.update(compress(link.inputs, active))
            dying = [slot for slot in link.inputs if slot not in used]
            planned.append((link, active, seeded, dying))
            used.update(link.inputs)
        distinct = dict.fromkeys(
            (link.block, active, seeded) for link, active, seeded, _ in planned
        )
        made = {
            key: executors[key[0]].forward_backward(*key[1:], spec.care)
            for key in progress.counted("compiling", distinct)
        }
        return [
            PlannedCall(
                made[block, active, seeded],
                inputs,
                results,
                dying,
                [*compress(inputs, active)],
                [*compress(results, seeded)],
                bool(block.comms),
            )
            for (block, inputs, results), active, seeded, dying in reversed(planned)
        ]
