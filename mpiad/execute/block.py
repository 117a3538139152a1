"""What a chain needs from each of its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mpiad.execute.slots import Writer
from mpiad.rules import Communicator
from mpiad.transform import Care, Replication, Tail
from mpiad.typing import Array, TapeNumber

Flags = tuple[bool, ...]


Sweep = Callable[[Any, list[Any]], tuple[Sequence[Any], Any]]
# (tape, inputs, tangents of the active ones) -> results, tangents of the seeded ones
Tangent = Callable[[Any, list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]]


class Repeatable(NamedTuple):
    """A sweep in two steps, of which only the first communicates."""

    once: Sweep  # (tape, inputs) -> results, received
    again: Sweep  # (received, inputs) -> results, kept
    received_bytes: int


class InPlace(NamedTuple):
    """How a block that works in NumPy's memory treats it.

    The numbers are those of inputs and of results.

    Its reverse sweep is given the cotangents of the seeded results and then those that the active
    inputs have so far, all as `cotangents` describes. It returns the latter, with its own share
    added.
    """

    overwrites: Sequence[int]  # The inputs that its sweep destroys.
    holds: Sequence[int]  # Those whose memory is kept, or is that of a result.
    gives: Sequence[int]  # The results whose memory nothing else holds.


class Halves(NamedTuple):
    """Cotangents are passed for the seeded results alone, and returned for the active inputs alone."""

    sweep: Sweep  # (tape, inputs) -> results, kept
    reverse: Callable[[Any, Any, list[Any]], Sequence[Any]]  # (tape, kept, bars) -> cotangents
    reads: Sequence[bool] = ()  # The inputs that are kept.
    residual_bytes: int = 0  # Those of what else is kept.
    # Compiles. None if the sweep can simply run twice.
    in_two_steps: Callable[[], Repeatable] | None = None
    in_place: InPlace | None = None

    def repeatable(self) -> Repeatable:
        if self.in_two_steps:
            return self.in_two_steps()
        return Repeatable(lambda tape, inputs: (self.sweep(tape, inputs)[0], tape), self.sweep, 0)


def never_reversed(*_: Any) -> NoReturn:
    raise AssertionError("this sweep has kept nothing")


class Block(ABC):
    comms: Sequence[Communicator] = ()
    # The rounding error of the least precise dtype that it computes in.
    epsilon = float(np.finfo(float).eps)
    # As `choosing.overhead`, if it is not just that of a compiled call.
    overhead: float | None = None
    # If it can be on a flat tape: how many operations it has there, and about how many of NumPy's
    # calls that saves.
    as_elements: tuple[int, int] | None = None
    # Whether it iterates or runs the user's code, and so may fail at other inputs.
    is_a_solver = False

    def executor(self, care: Care | None, runs: int) -> "Block":
        """The block that stands for this one in a sweep with so many runs of it.

        With no care, none is reversed.
        """
        return self

    def has_run(self, care: Care | None, runs: int) -> None:  # noqa: B027, RUF100
        """For the next choice of an executor."""

    def shaken(self) -> "Block":
        """Return this block with exaggerated rounding errors, or itself if it cannot have them."""
        return self

    def on_slots(self, writer: Writer) -> Halves:
        """A sweep that writes the block to a flat tape.

        It takes and gives arrays of slots in place of doubles.
        """
        raise NotImplementedError

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        """Forward mode, if the block has one. Compiles, if it has to."""
        return None

    def tangents(self, active: Flags, seeded: Flags, care: Care, count: int) -> Tangent | None:
        """Forward mode for `count` directions, which are the first axis of each tangent.

        By default the block runs once for each. One whose messages are on the chain's tape must
        send all directions together, as its peers do.
        """
        if (push := self.tangent(active, seeded, care)) is None:
            return None

        def in_turn(
            tape: TapeNumber, inputs: list[Array], dots: list[Array]
        ) -> tuple[Sequence[Array], list[np.ndarray]]:
            batches, columns = list(map(np.asarray, dots)), []
            for direction in range(count):
                results, column = push(tape, inputs, [dot[direction, ...] for dot in batches])
                columns.append(column)
            return results, list(map(np.stack, zip(*columns)))

        return in_turn

    @abstractmethod
    def useful(self, seeded: Flags) -> Flags:
        """The inputs that may reach one of these results, or a message."""

    @abstractmethod
    def sharing(
        self, inputs: tuple[Replication, ...], members: tuple[int, ...]
    ) -> Sequence[Replication]:
        """That of each result, given that of each input."""

    @abstractmethod
    def tail(self, results: Sequence[int]) -> Tail:
        """That of these results together."""

    @abstractmethod
    def halves(self, active: Flags, seeded: Flags, care: Care) -> Halves:
        """Compiles, if it has to."""

    def forward(self, inputs: int, results: int) -> Halves:
        """A sweep that is never reversed, for a block with so many inputs and results.

        Compiles, if it has to.
        """
        return self.halves((False,) * inputs, (False,) * results, Care.PLAIN)


class Link(NamedTuple):
    """One call of a block in a chain, with the slots of what it takes and gives."""

    block: Block
    inputs: tuple[int, ...]
    results: Sequence[int]
