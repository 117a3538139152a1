"""What a chain needs from each of its blocks.

An input is *active* if a cotangent is wanted for it, and a result is *seeded* if one is given. What
a forward sweep *keeps* is its residuals, in a form that only the block's own backward sweep knows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mpiad.execute.arrays.writing import Operand, Parts, Writer
from mpiad.rules import Communicator
from mpiad.transform import Care, Replication, Tail
from mpiad.typing import Array, TapeNumber

Flags = tuple[bool, ...]

# (tape, inputs) -> results, kept
Sweep = Callable[[TapeNumber, list[Any]], tuple[Sequence[Array], Any]]
# (tape, kept, bars) -> cotangents. `InPlace` says what else `bars` may hold.
Backward = Callable[[TapeNumber, Any, list[Any]], Sequence[Any]]
# (tape, inputs, tangents of the active ones) -> results, tangents of the seeded ones
Tangent = Callable[[TapeNumber, list[Any], list[Any]], tuple[Sequence[Array], Sequence[Array]]]


class Repeatable(NamedTuple):
    """A forward sweep in two steps, of which only the first communicates."""

    once: Sweep  # (tape, inputs) -> results, received
    # (received, inputs) -> results, kept
    again: Callable[[Any, list[Any]], tuple[Sequence[Array], Any]]
    received_bytes: int


class InPlace(NamedTuple):
    """How a block that works in NumPy's memory treats it, by the numbers of inputs and results.

    Its backward sweep is given the cotangents of the seeded results, and then those that the active
    inputs have so far, all as `cotangents` describes. It returns the latter, with its own share
    added.
    """

    overwrites: Sequence[int]  # The inputs that its sweep destroys.
    holds: Sequence[int]  # Those whose memory is kept, or is that of a result.
    gives: Sequence[int]  # The results whose memory nothing else holds.


class ForwardBackward(NamedTuple):
    """The two sweeps of a block, for one choice of active inputs and seeded results.

    Cotangents are passed for the seeded results alone, and returned for the active inputs alone.
    """

    forward: Sweep
    backward: Backward
    reads: Sequence[bool] = ()  # The inputs that are kept.
    residual_bytes: int = 0  # The size of what else is kept.
    # Calling it may compile. None if the forward sweep can simply run twice.
    in_two_steps: Callable[[], Repeatable] | None = None
    in_place: InPlace | None = None
    scratch_bytes: int = 0  # What a sweep needs while it runs, where that may be much.
    needs_c_order: bool = False  # Whether it would copy an input that is in any other.

    def repeatable(self) -> Repeatable:
        if self.in_two_steps:
            return self.in_two_steps()
        return Repeatable(
            lambda tape, inputs: (self.forward(tape, inputs)[0], tape), self.forward, 0
        )


class Pairing(NamedTuple):
    """Which inputs and results of a block are values with their tangents. See `pairs`."""

    inputs: Flags
    results: Flags


class OnATape(NamedTuple):
    """What a block would be on an array tape. Times are in the nanoseconds of `choosing`."""

    rows: int
    gain: float
    cost: float = 0
    requests: Collection[int] = ()  # The inputs that may be integers and no constants.
    floats: str = "d"  # NumPy's codes for the inexact types that it can take and give.


def never_reversed(*_: object) -> NoReturn:
    raise AssertionError("this sweep has kept nothing")


class Block(ABC):
    """A part of a program that runs forward and backward as one. A chain may call it many times."""

    comms: Sequence[Communicator] = ()
    # The rounding error of the least precise dtype that it computes in.
    epsilon = float(np.finfo(float).eps)
    # What `choosing.overhead` gives for it, or None if it costs just one compiled call.
    overhead: float | None = None
    on_an_array_tape: OnATape | None = None  # None if it cannot be on one.
    nbytes = 0  # The memory that it holds for good, if that grows with the length of the run.
    # Whether it iterates or runs the user's code, and so may fail at other inputs.
    is_a_solver = False

    def executor(self, care: Care | None, runs: int) -> "Block":
        """The block that stands for this one in a sweep with so many runs of it.

        `care` is None for a sweep that is never reversed.
        """
        return self

    def has_run(self, care: Care | None, runs: int) -> None:  # noqa: B027, RUF100
        """Count these runs, for the next choice of an executor."""

    def shaken(self) -> "Block":
        """Return this block with exaggerated rounding errors, or itself if it cannot have them."""
        return self

    def write(self, writer: Writer, inputs: list[Any]) -> Sequence[Operand | Parts]:
        """Write the block to an array tape, and return what stands for its results."""
        raise NotImplementedError

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent | None:
        """Forward mode, if the block has one. Asking for it may compile."""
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

    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: Care
    ) -> ForwardBackward:
        """Forward mode over the two sweeps, for a block that a recording for `hvp` can have.

        All cotangents are pairs. Asking for it may compile.
        """
        raise NotImplementedError

    @abstractmethod
    def useful(self, seeded: Flags) -> Flags:
        """The inputs that may reach one of these results, or a message."""

    @abstractmethod
    def replication(
        self, inputs: tuple[Replication, ...], members: tuple[int, ...]
    ) -> Sequence[Replication]:
        """The replication of each result, given that of each input."""

    @abstractmethod
    def tail(self, results: Sequence[int]) -> Tail:
        """The tail of these results together."""

    @abstractmethod
    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        """The two sweeps. Asking for them may compile."""

    def forward_only(self, inputs: int, results: int) -> ForwardBackward:
        """A sweep that is never reversed, for a block with so many inputs and results.

        Asking for it may compile.
        """
        return self.forward_backward((False,) * inputs, (False,) * results, Care.PLAIN)


class Link(NamedTuple):
    """One call of a block in a chain, with the slots of what it takes and gives."""

    block: Block
    inputs: tuple[int, ...]
    results: Sequence[int]
