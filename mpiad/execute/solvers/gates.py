"""The first and the last block of a chain on every rank, if any rank has called something
unrecorded.

Such a call's result is known only at the arguments of the recording, so the entrance tells whether
any rank has others. And a rank that finds a fault in the middle of a sweep goes on, since others
wait for its messages. The gate at which the sweep ends raises the error on all of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.errors import Error
from mpiad.execute.block import Block, Flags, Halves, Repeatable, Tangent
from mpiad.rules import Communicator
from mpiad.runtime.group import Group
from mpiad.transform import Care


class Faults:
    """Those of one recording's sweep."""

    def __init__(self) -> None:
        self._first: Error | None = None

    def note(self, error: Error) -> None:
        self._first = self._first or error

    def raise_everywhere(self, group: Group) -> None:
        """Collective."""
        mine, self._first = self._first, None
        for error in filter(None, group.gather(mine)):
            raise error.with_traceback(None)


class Unrecorded(Block):
    """A block that the ranks run whether or not they use its results, and that nothing can be known
    of beforehand.
    """

    is_a_solver = True

    def sharing(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> Sequence[transform.Replication]:
        """An objective that comes from here counts as shared if the ranks' values and gradients
        turn out to agree.
        """
        return [None] * self.results

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return frozenset({f"unrecorded on rank {self.comms[0].rank}"})

    def __init__(self, everyone: Communicator, results: int) -> None:
        self.comms, self.results = [everyone], results

    @staticmethod
    def repeating(sweep: Any) -> Repeatable:
        """For a sweep that keeps its inputs and its results.

        To run again, it needs only the results.
        """

        def once(tape: Any, inputs: list[Any]) -> tuple[Sequence[Any], Any]:
            return (results := sweep(tape, inputs)[0]), results

        return Repeatable(once, lambda results, inputs: (results, (inputs, results)), 0)


class _Gate(Unrecorded):
    def __init__(
        self, group: Group, everyone: Communicator, faults: Faults, arguments: Sequence[np.ndarray]
    ) -> None:
        super().__init__(everyone, 0)
        self._group, self._faults, self._arguments = group, faults, arguments

    def useful(self, seeded: Flags) -> Flags:
        return (False,) * len(self._arguments)

    def halves(self, active: Flags, seeded: Flags, care: Care) -> Halves:
        def sweep(tape: Any, inputs: list[Any]) -> tuple[list[Any], None]:
            return self._forward(inputs), None

        return Halves(
            sweep,
            lambda tape, kept, bars: self._backward(),
            in_two_steps=lambda: self.repeating(sweep),
        )

    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent:
        return lambda tape, inputs, dots: (self._forward(inputs), [])

    def _forward(self, inputs: list[Any]) -> list[Any]:
        self._faults.raise_everywhere(self._group)
        return []

    def _backward(self) -> list[Any]:
        return []


class Exit(_Gate):
    def __init__(self, group: Group, everyone: Communicator, faults: Faults) -> None:
        super().__init__(group, everyone, faults, ())


class Entrance(_Gate):
    """It takes the arguments.

    Its result is whether those of any rank have moved from these, which were recorded.
    """

    def __init__(
        self, group: Group, everyone: Communicator, faults: Faults, arguments: Sequence[np.ndarray]
    ) -> None:
        super().__init__(group, everyone, faults, arguments)
        self.results = 1

    def _forward(self, inputs: list[Any]) -> list[Any]:
        is_same = all(
            np.array_equal(x, recorded, equal_nan=True)
            for x, recorded in zip(inputs, self._arguments)
        )
        return [np.array(not all(self._group.gather(is_same)))]

    def _backward(self) -> list[Any]:
        self._faults.raise_everywhere(self._group)
        return []
