"""What MPI leaves open: the sender that a wildcard takes, the request that Waitany returns, whether
a Test succeeds.

A choice is made only when no rank can go on without one, and always the first that is due. So two
runs never differ merely in the order of independent events. Its options are those that exist then.
If another turns up later and owes nothing to the choice, it could have come first: the choice has
`raced`, and some other run must `DEFER` it.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpiad.mpi_model.operations import ANY, Operation, RankStep

DEFER = -1
FAILURE = ()  # The outcome of a poll that finds nothing.

# For each choice, by its place in the run, the option to take if that is not the first.
Plan = Mapping[int, int]


@dataclass(eq=False, slots=True)
class Choice:
    rank: int
    subject: Operation | RankStep
    options: Sequence[Hashable]
    taken: int
    step: int  # For a step, its place among the rank's.
    has_raced: bool = False
    # The poll turned out to be repeated in a loop, so when it succeeds changes nothing.
    is_void: bool = False
    result: Sequence[Operation] = ()

    @property
    def noticed(self) -> int | None:
        """The step in which the rank learns the outcome."""
        return self.subject.waited if isinstance(self.subject, Operation) else self.step


class Past(NamedTuple):
    """What must have happened before a step began, however much MPI buffers."""

    # For each rank, how many of its steps have returned. None before the first choice.
    steps: np.ndarray | None
    rank: int = 0
    step: int = 0

    def includes(self, choice: Choice) -> bool:
        known = 0 if self.steps is None else int(self.steps[choice.rank])
        known = self.step if choice.rank == self.rank else known
        return choice.noticed is not None and known > choice.noticed


class Races:
    """Vector clocks.

    They start with the first choice, since nothing before that can depend on one.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._clocks: dict[int, np.ndarray] = {}
        self._watched: dict[tuple[str, int, int, int], list[tuple[Choice, frozenset[int]]]] = {}
        self._compared: dict[Any, int] = {}
        self.is_running = False

    def past(self, rank: int, step: int) -> Past | None:
        return Past(self._clocks.get(rank), rank, step) if self.is_running else None

    def merged(self, pasts: Iterable[Past | None]) -> Past | None:
        steps = None
        for past in filter(None, pasts):
            steps = np.zeros(self._size, np.int32) if steps is None else steps
            if past.steps is not None:
                np.maximum(steps, past.steps, out=steps)
            steps[past.rank] = max(steps[past.rank], past.step)
        return None if steps is None else Past(steps, 0, int(steps[0]))

    def learn(self, rank: int, pasts: Iterable[Past | None]) -> None:
        if self.is_running and (past := self.merged([Past(self._clocks.get(rank)), *pasts])):
            self._clocks[rank] = past.steps  # type: ignore[assignment]

    def watch_sends(self, choice: Choice, pattern: Operation, sources: Iterable[int]) -> None:
        """For messages that a receive or a probe accepts, from other ranks than these."""
        key = pattern.context.key, pattern.rank, pattern.peer, pattern.tag
        self._watched.setdefault(key, []).append((choice, frozenset(sources)))

    def sent(self, send: Operation) -> None:
        """A sender's later messages know at least as much, so only its first is compared with each
        choice.
        """
        for source in (send.rank, ANY) if self._watched else ():
            for tag in (send.tag, ANY):
                if watched := self._watched.get(key := (send.context.key, send.peer, source, tag)):
                    for choice, sources in watched[self._compared.get((key, send.rank), 0) :]:
                        choice.has_raced |= send.rank not in sources and not send.past.includes(
                            choice
                        )
                    self._compared[key, send.rank] = len(watched)

    @staticmethod
    def watch_completion(choice: Choice, operation: Operation) -> None:
        operation.watchers = operation.watchers or []
        operation.watchers.append(choice)

    @staticmethod
    def completed(operation: Operation) -> None:
        for choice in operation.watchers or ():
            choice.has_raced |= operation.past is None or not operation.past.includes(choice)
        operation.watchers = None
