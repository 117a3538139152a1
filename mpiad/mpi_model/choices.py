"""The choices that MPI leaves open, and the races that show which others a search must try.

They are the sender that a wildcard takes, the request that Waitany returns, whether a Test
succeeds, and whose turn it is on a window.

A choice is made only when no rank can go on without one, and always the first that is due. So two
runs never differ merely in the order of independent events. Its options are those that exist then.
If another turns up later and owes nothing to the choice, it could have come first: the choice has
`raced`, and some other run must `DEFER` it.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mpiad.mpi_model.operations import ANY, Operation, Past, RankStep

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
    repetitions: int = 0  # How often the poll then failed again, with no choice.
    result: Sequence[Operation] = ()

    @property
    def noticed(self) -> int | None:
        """The step in which the rank learns the outcome."""
        return self.subject.waited if isinstance(self.subject, Operation) else self.step

    def precedes(self, past: Past | None) -> bool:
        """Whether what has this past may owe something to the outcome."""
        noticed = self.noticed
        return past is not None and noticed is not None and past.steps_of(self.rank) > noticed


class Steering(Protocol):
    """Makes one rank's choices in the place of a plan, each once all other ranks are stuck."""

    master: int

    @property
    def sees_polls(self) -> bool:
        """Whether each of the master's polls is a choice. If not, repeated ones become a wait."""

    def note(self, operation: Operation) -> None:
        """See an operation of any rank's, while it still has its data."""

    def pick(self, subject: Operation | RankStep, options: Sequence[Hashable]) -> int:
        """The place of the option to take."""


# A communicator's key, the receiving rank, and the source and the tag that it asks for.
_Pattern = tuple[str, int, int, int]


class Races:
    """Finds the choices that have raced, with vector clocks.

    The clocks start with the first choice, since nothing before that can depend on one.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._clocks: dict[int, np.ndarray] = {}
        self._watched: dict[_Pattern, list[tuple[Choice, frozenset[int]]]] = {}
        self._compared: dict[tuple[_Pattern, int], int] = {}  # So many, for each sender.
        self._awaited: dict[Operation, list[Choice]] = {}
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
        past = self.merged([Past(self._clocks.get(rank)), *pasts]) if self.is_running else None
        if past and past.steps is not None:
            self._clocks[rank] = past.steps

    def watch_sends(self, choice: Choice, pattern: Operation, sources: Iterable[int]) -> None:
        """Look out for messages that a receive or a probe accepts, from other ranks than these."""
        key = pattern.context.key, pattern.rank, pattern.peer, pattern.tag
        self._watched.setdefault(key, []).append((choice, frozenset(sources)))

    def sent(self, send: Operation) -> None:
        """Mark the choices that could have taken this message.

        A sender's later messages know at least as much, so only its first is compared with each.
        """
        if not self._watched:
            return
        for source in (send.rank, ANY):
            for tag in (send.tag, ANY):
                pattern = send.context.key, send.peer, source, tag
                if watched := self._watched.get(pattern):
                    for choice, sources in watched[self._compared.get((pattern, send.rank), 0) :]:
                        if send.rank not in sources and not choice.precedes(send.past):
                            choice.has_raced = True
                    self._compared[pattern, send.rank] = len(watched)

    def watch_completion(self, choice: Choice, operation: Operation) -> None:
        self._awaited.setdefault(operation, []).append(choice)

    def completed(self, operation: Operation) -> None:
        for choice in self._awaited.pop(operation, ()):
            choice.has_raced |= not choice.precedes(operation.past)
