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
_OVER_BUDGET = "Wildcards, Waitany or Test allow more orders than the {}. Raise it with {}."


class Budget(NamedTuple):
    """The first run is always finished, and its time does not count."""

    runs: int = 1000
    seconds: float = 20.0

    @staticmethod
    def of(runs: int | None) -> "Budget":
        return Budget() if runs is None else Budget(runs, float("inf"))


def explore(
    ranks: Sequence[int], run: Callable[[World], None], budget: Budget, option: str = "--runs"
) -> Report:
    """`run` takes a world to its end. It may keep that, for its events."""
    found: dict[Hashable, Finding] = {}
    gaps: dict[str, None] = {}
    pending: deque[Iterator[Plan]] = deque([iter([{}])])
    deferred: set[Hashable] = set()
    runs, start = 0, 0.0
    while pending:
        if (plan := next(pending[0], None)) is None:
            pending.popleft()
            continue
        if runs and (limit := _exhausted(budget, runs, time.monotonic() - start, bool(found))):
            gaps[limit if found else _OVER_BUDGET.format(limit, option)] = None
            break
        world = World(ranks, plan)
        run(world)
        runs, start = runs + 1, start or time.monotonic()
        found = report.findings(diagnosis.faults(world), world.choices) | found
        gaps |= dict.fromkeys(world.gaps)
        if world.is_interrupted:
            break
        others = [
            (len(choice.options), choice.has_raced, choice.is_void) for choice in world.choices
        ]
        pending.append(_departures(plan, others, deferred))
    return Report(list(found.values()), list(gaps)[:_MOST_GAPS], len(ranks), runs)


def _exhausted(budget: Budget, runs: int, seconds: float, has_findings: bool) -> str:
    is_timed = budget.seconds < float("inf")
    if has_findings and (runs >= budget.runs or (is_timed and seconds > _SECONDS_AFTER_A_FINDING)):
        return "Other orders of the messages were not explored. Fix these findings first."
    if runs >= budget.runs:
        return f"budget of {budget.runs:,} run{'s' * (budget.runs != 1)}"
    return f"budget of {budget.seconds:.0f} s" if seconds > budget.seconds else ""


def _departures(
    plan: Plan, choices: Sequence[tuple[int, bool, bool]], deferred: set[Hashable]
) -> Iterator[Plan]:
    """The plans that agree with this one up to some choice and then differ, less those that other
    runs yield.
    """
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
