"""Running a program again for each of MPI's other choices.

Runs that depart least from the first come first.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from mpiad.mpi_model import DEFER, Plan, World, diagnosis
from mpiad.verifier import report
from mpiad.verifier.report import Finding, Report

_MOST_GAPS = 5
_SECONDS_AFTER_A_FINDING = 2.0
_OVER_BUDGET = "Wildcards, Waitany, Test or locks allow more orders than the {}. Raise it with {}."
_NOT_REDUCED = "A few orders of the workers' messages cannot stand for all, since {}."
_UNEXPLORED = "Other orders of the messages were not explored. Fix these findings first."


class Budget(NamedTuple):
    """How long to search. The first run is always finished, and its time does not count."""

    runs: int = 1000
    seconds: float = 20.0

    @staticmethod
    def of(runs: int | None) -> "Budget":
        return Budget() if runs is None else Budget(runs, float("inf"))


class _Branching(NamedTuple):
    """What the search keeps of a choice, so that its run can be forgotten."""

    options: int
    has_raced: bool
    is_void: bool


class RunSearch:
    """The runs so far, and what they have found."""

    def __init__(self, ranks: Sequence[int], budget: Budget, option: str = "--runs") -> None:
        """`option` is the one that raises the budget."""
        self.ranks = ranks
        self.budget = budget
        self._option = option
        self.found: dict[Hashable, Finding] = {}
        self.gaps: dict[str, None] = {}
        self.runs = 0
        self.start = 0.0
        self.doubt = ""  # Why a reduction has failed.
        self._is_reduced = self._is_interrupted = False

    def add(self, world: World) -> None:
        """Count a finished run."""
        self.runs += 1
        self.start = self.start or time.monotonic()
        self.found = report.findings(diagnosis.faults(world), world.choices) | self.found
        self.gaps |= dict.fromkeys(world.gaps)
        self._is_interrupted |= world.is_interrupted

    def settle_by_reduction(self) -> None:
        """Note that the runs so far stand for all."""
        self._is_reduced = True

    def explore(
        self, run: Callable[[World], None], reduce: Callable[[World], bool] | None = None
    ) -> Report:
        """Search until no plan is left or the budget is spent.

        `run` takes a world to its end. `reduce` gets the runs while all are flawless, until it
        returns True to say that it has added runs of its own.
        """
        pending: deque[Iterator[Plan]] = deque([iter([{}])])
        deferred: set[Hashable] = set()
        while pending and not self._is_interrupted and not self._is_reduced:
            if (plan := next(pending[0], None)) is None:
                pending.popleft()
                continue
            if self.runs and self._is_spent():
                break
            world = World(self.ranks, plan)
            run(world)
            self.add(world)
            choices = [_Branching(len(c.options), c.has_raced, c.is_void) for c in world.choices]
            pending.append(_departures(plan, choices, deferred))
            if reduce and not self.found and not self.gaps and reduce(world):
                reduce = None
        gaps = list(self.gaps)[:_MOST_GAPS]
        findings = list(self.found.values())
        return Report(findings, gaps, len(self.ranks), self.runs, is_reduced=self._is_reduced)

    def _is_spent(self) -> bool:
        """Whether the budget is spent, which is then among the gaps."""
        runs, seconds = self.budget
        if self.found and seconds < float("inf"):
            seconds = _SECONDS_AFTER_A_FINDING
        if self.runs >= runs:
            limit = f"budget of {runs:,} run{'s' * (runs != 1)}"
        elif time.monotonic() - self.start > seconds:
            limit = f"budget of {seconds:.0f} s"
        else:
            return False
        if self.found:
            self.gaps[_UNEXPLORED] = None
        else:
            self.gaps[_OVER_BUDGET.format(limit, self._option)] = None
            self.gaps |= {_NOT_REDUCED.format(self.doubt): None} if self.doubt else {}
        return True


def _departures(
    plan: Plan, choices: Sequence[_Branching], deferred: set[Hashable]
) -> Iterator[Plan]:
    """The plans that follow one up to some choice and then differ, unless other runs give them."""
    last = max(plan, default=-1)
    for place, (options, has_raced, is_void) in enumerate(choices):
        if is_void:
            continue
        before = {earlier: option for earlier, option in plan.items() if earlier < place}
        for option in range(1, options) if place > last else ():
            yield before | {place: option}
        # Any run through a choice may be the one that shows its race.
        if has_raced and (key := (place, *before.items())) not in deferred:
            deferred.add(key)
            yield before | {place: DEFER}
