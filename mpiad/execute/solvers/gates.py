"""The first and the last block of every rank's chain, if any rank made an unrecorded call.

Such a call's result is known only at the arguments of the recording, so the entrance tells whether
any rank has others. And a rank that finds a fault in the middle of a sweep goes on, since others
wait for its messages. The gate at which the sweep ends raises the error on all of them.
"""

from collections.abc import Sequence

import numpy as np

from mpiad import transform
from mpiad.errors import Error
from mpiad.execute import pairs
from mpiad.execute.block import Block, Flags, ForwardBackward, Pairing, Repeatable, Sweep, Tangent
from mpiad.rules import Communicator
from mpiad.runtime.group import Group
from mpiad.transform import Care
from mpiad.typing import Array, TapeNumber


class Faults:
    """The first error that a rank has found during a sweep of one recording."""

    def __init__(self) -> None:
        self._first: Error | None = None

    def note(self, error: Error) -> None:
        self._first = self._first or error

    def raise_everywhere(self, group: Group) -> None:
        """Raise the error of the first rank that has one, on all ranks. It is collective."""
        mine, self._first = self._first, None
        for error in filter(None, group.gather(mine)):
            raise error.with_traceback(None)


class UnrecordedBlock(Block):
    """A block that no analysis can look into. It runs whether or not its results are used."""

    is_a_solver = True

    def __init__(self, everyone: Communicator, results: int) -> None:
        self.comms = [everyone]
        self.results = results

    def replication(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> Sequence[transform.Replication]:
        """The results count as shared, if the ranks' values and gradients turn out to agree."""
        return [None] * self.results

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return frozenset({f"unrecorded on rank {self.comms[0].rank}"})

    @staticmethod
    def repeating(sweep: Sweep) -> Repeatable:
        """The two steps of a sweep that keeps its inputs and its results.

        To run again, it needs only the results.
        """

        def once(tape: TapeNumber, inputs: list[Array]) -> tuple[Sequence[Array], object]:
            results, _ = sweep(tape, inputs)
            return results, results

        return Repeatable(once, lambda results, inputs: (results, (inputs, results)), 0)


class _Gate(UnrecordedBlock):
    def __init__(
        self, group: Group, everyone: Communicator, faults: Faults, arguments: Sequence[np.ndarray]
    ) -> None:
        super().__init__(everyone, 0)
        self._group, self._faults, self._arguments = group, faults, arguments

    def useful(self, seeded: Flags) -> Flags:
        return (False,) * len(self._arguments)

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[Array], None]:
            return self._forward(inputs), None

        return ForwardBackward(
            sweep,
            lambda tape, kept, bars: self._backward(),
            in_two_steps=lambda: self.repeating(sweep),
        )

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent:
        return lambda tape, inputs, dots: (self._forward(inputs), [])

    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: Care
    ) -> ForwardBackward:
        sweeps = pairs.of_linear(self, pairing, active, seeded, care)
        return sweeps._replace(in_two_steps=lambda: self.repeating(sweeps.forward))

    def _forward(self, inputs: list[Array]) -> list[Array]:
        self._faults.raise_everywhere(self._group)
        return []

    def _backward(self) -> list[Array]:
        return []


class Exit(_Gate):
    """The last block, which raises the errors of a forward sweep."""

    def __init__(self, group: Group, everyone: Communicator, faults: Faults) -> None:
        super().__init__(group, everyone, faults, ())


class Entrance(_Gate):
    """The first block, which takes the arguments and raises the errors of a backward sweep.

    Its result is whether any rank's arguments have moved from these, which were recorded.
    """

    def __init__(
        self, group: Group, everyone: Communicator, faults: Faults, arguments: Sequence[np.ndarray]
    ) -> None:
        super().__init__(group, everyone, faults, arguments)
        self.results = 1

    def _forward(self, inputs: list[Array]) -> list[Array]:
        is_same = all(
            np.array_equal(x, recorded, equal_nan=True)
            for x, recorded in zip(inputs, self._arguments)
        )
        return [np.array(not all(self._group.gather(is_same)))]

    def _backward(self) -> list[Array]:
        self._faults.raise_everywhere(self._group)
        return []
