"""A program as a list of blocks, and what can be known of them without running.

Values live in numbered slots.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import numpy as np

from mpiad import transform
from mpiad.execute import choosing, flattening, tangents
from mpiad.execute.block import Block, Flags, Link, Tangent
from mpiad.execute.running import Forward, Residuals, Run, Step
from mpiad.execute.staged import Staged
from mpiad.runtime import progress
from mpiad.typing import Shape


class Chain:
    """The program's inputs are the first slots.

    `is_active` says for each slot whether it can have a derivative.
    """

    # The block that takes all inputs and gives all outputs. It is called with no slots.
    only: Staged | None = None
    # Whether its path may never come back, so that no faster executor is worth making.
    is_on_trial = False

    def __init__(
        self,
        links: list[Link],
        types: list[tuple[Any, np.dtype]],
        is_active: list[bool],
        outputs: list[int],
    ) -> None:
        self._links, self._types, self._is_active, self._outputs = links, types, is_active, outputs
        # For the analyses, whose answers must not depend on how a rank runs them.
        self._recorded = links
        self._sharings: dict[tuple[Any, ...], list[transform.Replication]] = {}
        self._runs: dict[transform.DiffSpec, tuple[dict[Block, Block], Run]] = {}  # For replays.
        blocks = self._counts = Counter([link.block for link in links])
        self.comms = list(dict.fromkeys(comm for block in blocks for comm in block.comms))
        self.epsilon = max([Block.epsilon, *(block.epsilon for block in blocks)])

    @staticmethod
    def of(block: Staged) -> "Chain":
        """That of a traced function, or of a recording that has been rolled up."""
        inputs, avals = (
            len(block.program.in_avals),
            [*block.program.in_avals, *block.program.out_avals],
        )
        link = Link(block, tuple(range(inputs)), range(inputs, len(avals)))
        chain = Chain(
            [link], [(a.shape, a.dtype) for a in avals], [True] * len(avals), list(link.results)
        )
        chain.only = block
        return chain

    @property
    def staged(self) -> Staged:
        assert self.only, "a call that needs one jaxpr is recorded as one"
        return self.only

    @property
    def has_solvers(self) -> bool:
        return any(link.block.is_a_solver for link in self._recorded)

    def serving(self, spec: transform.DiffSpec) -> tuple["Chain", transform.DiffSpec]:
        """Return the chain that takes this derivative, and what to ask of that chain."""
        if spec.care is transform.Care.SHAKEN:
            return self._shaken, spec._replace(care=transform.Care.PINNED)
        return self, spec

    @cached_property
    def _shaken(self) -> "Chain":
        if self.only:
            return Chain.of(self.only.shaken())
        twins = {block: block.shaken() for block in {link.block for link in self._recorded}}
        links = [link._replace(block=twins[link.block]) for link in self._recorded]
        return Chain(links, self._types, self._is_active, self._outputs)

    def placed(self, constants: list[Any]) -> list[Any]:
        """Inputs that are to be given again and again.

        Several blocks move their own, as each sweep needs them.
        """
        return list(jax.device_put(constants)) if self.only else constants

    def flatten(self, constants: Mapping[int, Any], budget: float) -> None:
        """For later calls, in which the integers and masks among the `constants` are as they are
        now.
        """
        if not self.only:
            fixed = {
                slot: x
                for slot, x in constants.items()
                if x.dtype.kind in "iu" or (x.dtype == bool and x.ndim)
            }
            self._links = flattening.flattened(
                self._recorded, self._types, self._outputs, fixed, budget
            )
            self._counts, self._runs = Counter([link.block for link in self._links]), {}

    def repays_as_one(self, operations: int, calls: int) -> bool:
        """Whether one program of this size is worth compiling in the chain's place, after so many
        calls.
        """
        saving = sum(
            [runs * (block.overhead or choosing.CALLS) for block, runs in self._counts.items()]
        )
        return choosing.repays(saving, operations, calls, 1)

    def sharing(
        self, local_inputs: Sequence[bool], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        if (key := (*local_inputs, members)) not in self._sharings:
            self._sharings[key] = self._sharing(local_inputs, members)
        return self._sharings[key]

    def _sharing(
        self, local_inputs: Sequence[bool], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        facts = [
            *transform.replication_of_inputs(local_inputs),
            *[None] * (len(self._types) - len(local_inputs)),
        ]
        for block, inputs, results in self._recorded:
            for slot, fact in zip(
                results, block.sharing(tuple([facts[slot] for slot in inputs]), members)
            ):
                facts[slot] = fact
        return [facts[slot] for slot in self._outputs]

    def tail(self, inputs: Sequence[Any], arguments: int) -> frozenset[str]:
        """That of the first output."""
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
        """`(tape, inputs) -> (results, kept)` and `(tape, kept, bars) -> cotangents`.

        Like `joined` and `forward`, it compiles the blocks that have become worth it. So ask again
        for each call.
        """
        if self.only:
            return self.only.split(spec)
        run = self._run(spec)

        def reverse(tape: Any, residuals: Residuals, bars: list[Any]) -> list[Any]:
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

    def joined(self, spec: transform.DiffSpec) -> Callable[..., Any]:
        """`(tape, inputs, bars) -> (results, cotangents)`."""
        if self.only:
            return self.only.joined(spec)
        sweep, reverse = self.split(spec, is_reversed_once=True)

        def gradient(tape: Any, inputs: list[Any], bars: list[Any]) -> tuple[list[Any], list[Any]]:
            results, residuals = sweep(tape, inputs)
            return results, reverse(tape, residuals, bars)

        return gradient

    def forward(self) -> Callable[[Any, list[Any]], list[Any]]:
        """`(tape, inputs) -> results`, which keeps nothing for a reverse sweep."""
        executors, used, steps = self._executors(None), set(self._outputs), []
        for block, inputs, results in progress.counted("compiling", self._links[::-1]):
            halves = executors[block].forward(len(inputs), len(results))
            steps.append(
                Step(
                    halves,
                    inputs,
                    results,
                    [],
                    [],
                    [slot for slot in inputs if slot not in used],
                    False,
                )
            )
            used.update(inputs)
        sweep = Forward(steps[::-1], self._types, self._outputs)

        def outputs(tape: Any, inputs: list[Any]) -> list[Any]:
            self._has_run(None)
            return sweep.outputs(tape, inputs)

        return outputs

    def _executors(self, care: transform.Care | None) -> dict[Block, Block]:
        return {block: block.executor(care, runs) for block, runs in self._counts.items()}

    def _has_run(self, care: transform.Care | None) -> None:
        for block, runs in self._counts.items():
            block.has_run(care, runs)

    def _run(self, spec: transform.DiffSpec) -> Run:
        if self.is_on_trial and spec in self._runs:
            return self._runs[spec][1]
        executors = self._executors(spec.care)
        if spec not in self._runs or self._runs[spec][0] != executors:
            self._runs[spec] = executors, self._planned(spec, executors)
        return self._runs[spec][1]

    def _planned(self, spec: transform.DiffSpec, executors: dict[Block, Block]) -> Run:
        is_active, used = self._is_active, set(self._outputs)
        useful = {slot for slot in compress(self._outputs, spec.seeded) if is_active[slot]}
        planned: list[tuple[Link, Flags, Flags, list[int]]] = []
        for link in reversed(self._links):
            seeded = tuple([slot in useful for slot in link.results])
            active = tuple(
                [
                    flag and is_active[slot]
                    for flag, slot in zip(link.block.useful(seeded), link.inputs)
                ]
            )
            useful.update(compress(link.inputs, active))
            planned.append(
                (link, active, seeded, [slot for slot in link.inputs if slot not in used])
            )
            used.update(link.inputs)
        halves = dict.fromkeys((link.block, active, seeded) for link, active, seeded, _ in planned)
        made = {
            key: executors[key[0]].halves(*key[1:], spec.care)
            for key in progress.counted("compiling", halves)
        }
        steps = [
            Step(
                made[block, a, s],
                inputs,
                results,
                [*compress(inputs, a)],
                [*compress(results, s)],
                dying,
                bool(block.comms),
            )
            for (block, inputs, results), a, s, dying in reversed(planned)
        ]
        return Run(steps, self._types, self._outputs, spec)
