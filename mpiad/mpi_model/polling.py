"""Telling a loop that polls from a single Test or Iprobe.

A poll may fail even if its message is there, so it fails first. If the rank then does nothing but
ask the same again and again, that is a wait, and it is not explored any further.

A loop that makes *progress* between its polls, as by counting its tries or by working through a
list, may instead end by itself or run out of work. So each line's first poll in a run goes on
failing while its loop makes progress. If that stops, the poll's early success is explored too.
"""

import time
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from mpiad.mpi_model.choices import Choice
from mpiad.mpi_model.operations import RankStep

FAILURES_OF_A_LOOP = 10
_FAILURES_WITH_PROGRESS = 500
# How often a poll fails although it could succeed, if the rank communicates in between.
REFUSALS = 3

# When no other rank can go on, a loop may yet end by itself: by a count, a time limit, or when its
# work is done.
_TURN = 100
_POLLS = 100_000
_SECONDS = 5.0
_ENOUGH_POLLS = 5_000


class Success(NamedTuple):
    """An option of a step's: which poll of its loop succeeds, and how."""

    poll: Hashable  # Its key, or None for the step itself.
    # A probe's source, the number of a turn, or the places of the operations that complete.
    outcome: int | tuple[int, ...]


class Streak:
    """The polls that have failed since a rank last did anything else."""

    def __init__(self) -> None:
        self.failures = Counter[Hashable]()
        self.choices: dict[Hashable, Choice] = {}  # By poll, for its first failure.
        self.target: Success | None = None
        self.choice: Choice | None = None  # The one that set the target.
        self.turn = 0  # How many more are to fail in vain before it is another rank's turn.
        self._latest: dict[Hashable, RankStep] = {}
        self._passed: set[Hashable] = set()
        self._moved: set[Hashable] = set()  # The polls whose loop has made progress.

    def note(self, key: Hashable, step: RankStep) -> None:
        if key in self._latest and self._has_moved(key, step):
            self._moved.add(key)
        self.failures[key] += 1
        self._latest.pop(key, None)
        self._latest[key] = step

    def may_end_by_itself(self, key: Hashable, step: RankStep) -> bool:
        """Whether a poll's loop has made progress since its last failure, and not for too long."""
        return self._has_moved(key, step) and self.failures[key] < _FAILURES_WITH_PROGRESS

    def has_run_out_of_work(self, key: Hashable) -> bool:
        """For a poll that is taken for a wait, whether its loop once made progress and no more."""
        return key in self._moved and self.failures[key] < _FAILURES_WITH_PROGRESS - 1

    def _has_moved(self, key: Hashable, step: RankStep) -> bool:
        return self._latest[key].progress not in (None, step.progress)

    def is_on_the_way(self, key: Hashable) -> bool:
        """Whether this poll comes before the target.

        If it comes twice, the loop has stopped asking for that.
        """
        if self.target is None or key in self._passed:
            self.target, self._passed = None, set()
            return False
        self._passed.add(key)
        return True

    def loop(self, key: Hashable, step: RankStep) -> dict[Hashable, RankStep]:
        """The polls that the rank has made since it last made this one."""
        keys = list(self._latest)
        return {key: step} | {other: self._latest[other] for other in keys[keys.index(key) + 1 :]}


class Patience:
    """How long loops that cannot succeed are left to run."""

    def __init__(self) -> None:
        self.polls = 0
        self._start = time.monotonic()

    def turn(self, step: RankStep) -> int:
        """How many polls a rank may make now."""
        if step.is_bounded:
            return _TURN
        if self.polls >= _POLLS or time.monotonic() - self._start > _SECONDS:
            return 0
        # Few at first, since each may take long.
        turn = min(1 + self.polls // 10, _TURN)
        self.polls += turn
        return turn

    @property
    def is_conclusive(self) -> bool:
        """Whether the loops are stuck. One that polls seldom does other work, which may end."""
        return self.polls >= _ENOUGH_POLLS
