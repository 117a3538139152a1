"""Accesses to a window that conflict: they share a byte, and one of them writes it.

A conflict is harmless if the first access is complete before the second begins. If nothing orders
them, but both are atomic or their locks exclude each other, then either may come first: the first
one's turn is *contested*, and the search must try the other order too. Any other conflict is a
race.

A rank that reads what another wrote in such a turn comes after that rank, as if it had got a
message from it. That clears races, but no contest, since the other order may not have it.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mpiad.mpi_model.operations import Fault, Mention, Operation, WindowAccess
from mpiad.mpi_model.ordering import History, Ordering
from mpiad.mpi_model.turns import exclude_each_other

_RACE = "Two accesses to the same memory of a window may happen at once, and one of them writes."
_SEPARATE_THEM = (
    "Separate them by a Fence, or by an Unlock or a Flush and then a message or a Barrier. "
    "Or make both under exclusive locks, or both with Accumulate and one datatype."
)
_STILL_UNDER_WAY = (
    "{}: {} may take effect after a later access by another rank, and only one order was explored."
)


@dataclass
class Conflicts:
    """What a run's accesses to windows amount to."""

    faults: list[Fault] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    contested: set[Operation | None] = field(default_factory=set)  # Turns.


def examine(history: History, size: int, ordering: Ordering) -> Conflicts:
    found = Conflicts()
    windows: dict[str, list[Operation]] = {}
    for event in history:
        if isinstance(event, Operation) and (event.access or event.kind == "turn"):
            windows.setdefault(event.context.key, []).append(event)
    # The locks for which another rank may have waited.
    in_the_way = {
        earlier
        for operations in windows.values()
        for lock in operations
        for earlier in lock.predecessors
        if earlier.rank != lock.rank
    }
    observed: dict[Operation, list[Operation]] = {}
    unordered = []
    for operations in windows.values():
        found.contested.update(_contested_by_waiting(operations, ordering))
        for first, second in _conflicting([op for op in operations if op.access]):
            earlier, later = _access(first), _access(second)
            if ordering.precedes(earlier.completion, second):
                continue
            is_locked = exclude_each_other(earlier.lock, later.lock)
            if not is_locked and not (earlier.turn and later.turn and earlier.types == later.types):
                unordered.append((first, second))
                continue
            if _commute(earlier, later) or first.rank == second.rank:
                continue
            if not is_locked and ordering.precedes(first, second):
                found.gaps.append(_STILL_UNDER_WAY.format(first.site, first.call))
            found.contested.add(earlier.lock if is_locked else earlier.turn)
            # Deferring a turn does no good while its rank keeps the other one waiting.
            found.contested.update(in_the_way.intersection(earlier.held))
            if earlier.writes and later.reads:
                cause = earlier.lock.release if is_locked and earlier.lock else first
                observed.setdefault(second, []).append(cause or first)
    if unordered and observed:
        ordering = Ordering(history, size, observed)
    for first, second in unordered:
        if not ordering.precedes(_access(first).completion, second):
            mentions = [Mention.of(first), Mention.of(second)]
            found.faults.append(Fault("buffer-race", _RACE, mentions, _SEPARATE_THEM))
    return found


def _access(operation: Operation) -> WindowAccess:
    assert operation.access
    return operation.access


def _commute(first: WindowAccess, second: WindowAccess) -> bool:
    """Whether both only add to the memory, or the like. Rounding is not taken for a difference."""
    is_blind = not first.reads and not second.reads
    return is_blind and first.operator == second.operator and first.operator not in ("", "REPLACE")


def _conflicting(operations: Sequence[Operation]) -> Iterator[tuple[Operation, Operation]]:
    """The pairs that conflict. Of the accesses that a rank repeats, only the latest is a first."""
    places: dict[Hashable, int] = {}
    latest: list[Operation] = []
    lows, highs = np.zeros((2, len(operations)), np.int64)
    for operation in operations:
        access = _access(operation)
        starts, ends = access.runs
        near = (lows[: len(latest)] < ends[-1]) & (highs[: len(latest)] > starts[0])
        for place in np.flatnonzero(near):
            other = _access(latest[place])
            if (access.writes or other.writes) and access.runs.overlaps(other.runs):
                yield latest[place], operation
        lock = access.lock and (access.lock.peer, access.lock.mode)
        manner = operation.call, access.operator, access.types, lock
        key = operation.rank, manner, starts.tobytes(), ends.tobytes()
        if key in places:
            latest[places[key]] = operation
        else:
            places[key] = len(latest)
            lows[len(latest)], highs[len(latest)] = starts[0], ends[-1]
            latest.append(operation)


def _contested_by_waiting(
    operations: Sequence[Operation], ordering: Ordering
) -> Iterator[Operation]:
    """The locks whose order matters whatever they guard, since a holder waits for other ranks."""
    locks = [op for op in operations if op.kind == "turn" and op.is_done]
    for lock in locks:
        for earlier in lock.predecessors:
            is_risky = lock.is_held_across_a_wait or earlier.is_held_across_a_wait
            if is_risky and not ordering.precedes(earlier.release, lock):
                yield earlier
