"""Blocks that differ only in the lengths of their arrays, and so share one code and its plans.

Where shapes follow the data, as for migrating particles, every step is a new block that runs once.
Translating and planning it would take longer than both its sweeps.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from mpiad.execute import choosing
from mpiad.execute.arrays.writing import Operand, Parts, Writer
from mpiad.execute.block import Block, Flags, ForwardBackward, OnATape, Pairing, Repeatable, Tangent
from mpiad.execute.interpreted import Interpreted
from mpiad.execute.interpreter import Code
from mpiad.execute.interpreter.lengths import Lengths, plain
from mpiad.transform import Care, Replication, Tail


class Template:
    """A code whose shapes hold `lengths`. NumPy alone can run it."""

    def __init__(self, code: Code, lengths: Lengths) -> None:
        self.lengths = lengths
        self.block = Interpreted(code, _never_staged)
        self.gain = choosing.gain_by_fusing(code)
        self.size = len(code.instructions)

    def resized(self, given: Sequence[int], make_own: Callable[[], Block]) -> "Resized | None":
        """The block for these lengths, or None if the code does not hold for them."""
        values = list(given)
        return Resized(self, values, make_own) if self.lengths.admit(values) else None


def _never_staged() -> Block:
    raise AssertionError("a template has no fixed shapes to compile for")


class Resized(Block):
    """A template with real lengths.

    It serves the first sweeps. For all else, `make_own` translates the block for its own shapes.
    """

    def __init__(
        self, template: Template, values: list[Any], make_own: Callable[[], Block]
    ) -> None:
        self._template = template
        self._values = values  # Of the template's terms.
        self._make_own = make_own
        self._bound = partial(template.lengths.bound, values)
        self._past: list[tuple[Care | None, int]] = []  # Runs that its own block has not heard of.
        self.comms = template.block.comms
        self.epsilon = template.block.epsilon

    @cached_property
    def _own(self) -> Block:
        return self._make_own()

    def executor(self, care: Care | None, runs: int) -> Block:
        is_new = not self._past and "_own" not in vars(self)
        gain = self._bound(plain, self._template.gain)
        if is_new and not choosing.repays_fusing(gain, self._template.size, 0, runs):
            return self
        while self._past:
            self._own.has_run(*self._past.pop())
        return self._own.executor(care, runs)

    def has_run(self, care: Care | None, runs: int) -> None:
        self._past.append((care, runs))

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        shared = self._template.block.forward_backward(active, seeded, care)
        return self._with_lengths(shared) or self._own.forward_backward(active, seeded, care)

    def forward_only(self, inputs: int, results: int) -> ForwardBackward:
        shared = self._template.block.forward_only(inputs, results)
        return self._with_lengths(shared) or self._own.forward_only(inputs, results)

    def _with_lengths(self, shared: ForwardBackward) -> ForwardBackward | None:
        """The template's sweeps for this block, unless planning them has excluded its lengths."""
        bound, repeatable = self._bound, shared.in_two_steps and shared.in_two_steps()
        if not self._template.lengths.admit(self._values):
            return None

        def in_two_steps() -> Repeatable:
            assert repeatable
            once, again, size = repeatable
            return Repeatable(partial(bound, once), partial(bound, again), bound(plain, size))

        return shared._replace(
            forward=partial(bound, shared.forward),
            backward=partial(bound, shared.backward),
            residual_bytes=bound(plain, shared.residual_bytes),
            in_two_steps=in_two_steps if repeatable else None,
        )

    def useful(self, seeded: Flags) -> Flags:
        return self._template.block.useful(seeded)

    def replication(
        self, inputs: tuple[Replication, ...], members: tuple[int, ...]
    ) -> Sequence[Replication]:
        return self._template.block.replication(inputs, members)

    def tail(self, results: Sequence[int]) -> Tail:
        return self._own.tail(results)

    def shaken(self) -> Block:
        return self._own.shaken()

    @property
    def overhead(self) -> float | None:  # type: ignore[override]
        return self._own.overhead

    @property
    def on_an_array_tape(self) -> OnATape | None:  # type: ignore[override]
        return self._own.on_an_array_tape

    def write(self, writer: Writer, inputs: list[Any]) -> Sequence[Operand | Parts]:
        return self._own.write(writer, inputs)

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        return self._own.tangent(active, seeded, care)

    def tangents(self, active: Flags, seeded: Flags, care: Care, count: int) -> Tangent | None:
        return self._own.tangents(active, seeded, care, count)

    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: Care
    ) -> ForwardBackward:
        return self._own.on_pairs(pairing, active, seeded, care)
