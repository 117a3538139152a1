"""Where a finished run would have stopped under an MPI that buffers less.

The run is replayed from its steps, with the same matches, and now every send blocks and every
collective synchronises. If that lets a wildcard, a Waitany or a Test do something else than it did,
then what it did took buffering, and just as much is granted as it takes. More would never stop a
rank earlier.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpiad.mpi_model.operations import ANY, Operation, RankStep
from mpiad.mpi_model.rounds import Round
from mpiad.mpi_model.world import World

_MOST_STALLS = 1000


class Blocked(NamedTuple):
    step: RankStep
    operations: list[Operation]  # What it still waits for.


class Stall:
    """A state of the replay in which no rank can go on."""

    def __init__(self, blocked: dict[int, Blocked], replay: "_Replay") -> None:
        self.blocked = blocked
        self._is_posted = replay.is_posted
        self._late: dict[Round, int | None] = {}

    def awaited(self, operation: Operation) -> int | None:
        """A rank that has yet to post what completed this operation in the run."""
        if operation.kind == "turn":
            locks = operation.predecessors
            return next((lock.rank for lock in locks if not self._is_posted(lock.release)), None)
        if (round := operation.round) is None:
            return operation.partner.rank if operation.partner else None
        if round not in self._late:
            self._late[round] = next(
                (r for r, other in round.operations.items() if not self._is_posted(other)), None
            )
        return self._late[round]


def stalls(world: World) -> Iterator[Stall]:
    """Each state in which no rank could go on.

    After each, the ranks get the buffering that they lack.
    """
    replay = _Replay(world)
    for _ in range(_MOST_STALLS):
        blocked = replay.run()
        hopeful = [
            rank
            for rank, (step, operations) in blocked.items()
            if step.completed is not None and all(map(replay.could_be_granted, operations))
        ]
        if not hopeful:
            return
        yield Stall(blocked, replay)
        for rank in hopeful:
            replay.force(rank, replay.places[rank] + 1)


class _Replay:
    """The ranks' progress through their steps. A rank that is *forced* gets buffering."""

    def __init__(self, world: World) -> None:
        self._steps = {number: rank.steps for number, rank in world.ranks.items()}
        self.places = dict.fromkeys(self._steps, -1)  # The step that each rank is in.
        self._targets = dict.fromkeys(self._steps, 0)
        self._due = dict.fromkeys(self._steps)
        self._arrived: dict[Round, int] = defaultdict(int)
        self._forced: set[Round] = set()
        self._claimed: set[Operation] = set()  # Sends that a matching probe has taken.
        # By communicator and receiving rank, those that are posted while their partner is not.
        self._sends: dict[tuple[str, int], dict[Operation, None]] = defaultdict(dict)
        self._wildcards: dict[tuple[str, int], dict[Operation, None]] = defaultdict(dict)

    def is_posted(self, operation: Operation | None) -> bool:
        return operation is not None and operation.posted <= self.places[operation.rank]

    def could_be_granted(self, operation: Operation) -> bool:
        """Whether buffering alone would complete an operation."""
        share = operation.share
        if share and operation.is_done and len(share.sources) < len(operation.context.members):
            return all(self.is_posted(operation.round.operations[rank]) for rank in share.sources)
        return operation.kind == "send" and operation.mode != "synchronous"

    def force(self, rank: int, place: int) -> None:
        if place > self._targets[rank]:
            self._targets[rank] = place
            self._due[rank] = None

    def run(self) -> dict[int, Blocked]:
        while self._due:
            self._advance(self._due.popitem()[0])
        current = {rank: steps[self.places[rank]] for rank, steps in self._steps.items() if steps}
        return {
            rank: Blocked(step, self._missing(step, step.completed or step.operations))
            for rank, step in current.items()
            if step.wants != "end"
        }

    def _advance(self, rank: int) -> None:
        steps = self._steps[rank]
        while (place := self.places[rank]) + 1 < len(steps):
            if place >= 0 and not self._leave(steps[place], place < self._targets[rank]):
                return
            self.places[rank] += 1
            for operation in steps[place + 1].posts:
                self._post(operation)

    def _leave(self, step: RankStep, is_forced: bool) -> bool:
        """Let a step return, if it can."""
        completed = step.completed or ()
        if self._missing(step, completed):
            if not is_forced and not self._could_differ(step):
                return False
            for operation in completed:
                self._force_causes(operation)
        for operation in completed:
            if operation.mode == "matching" and operation.partner:
                self._claimed.add(operation.partner)
                self._sends[operation.context.key, operation.rank].pop(operation.partner, None)
        return True

    def _missing(self, step: RankStep, operations: Sequence[Operation]) -> list[Operation]:
        return [operation for operation in operations if not self._is_done(operation, step.drains)]

    def _is_done(self, operation: Operation, drains: bool = False) -> bool:
        if operation.round:
            return self._arrived[operation.round] == len(operation.context.members)
        if operation.kind == "turn":
            releases = (lock.release for lock in operation.predecessors)
            return operation.is_done and all(map(self.is_posted, releases))
        if operation.kind == "local" or operation.is_cancelled:
            return True
        return (operation.mode == "buffered" and not drains) or self.is_posted(operation.partner)

    def _could_differ(self, step: RankStep) -> bool:
        if step.patience == "gives up" or (step.patience == "polls" and not step.loop):
            return True
        return any(self._could_succeed(other) for other in step.loop or [step])

    def _could_succeed(self, step: RankStep) -> bool:
        first = step.operations[0]
        if first.kind == "probe":
            return any(map(first.accepts, self._sends[first.context.key, first.rank]))
        if first.kind == "turn":
            return not any(map(self._is_held, first.predecessors))
        missing = self._missing(step, step.operations)
        return not missing if step.wants == "all" else len(missing) < len(step.operations)

    def _is_held(self, lock: Operation) -> bool:
        return lock.posted < self.places[lock.rank] and not self.is_posted(lock.release)

    def _force_causes(self, operation: Operation) -> None:
        if operation.share and operation.round not in self._forced:
            if len(operation.share.sources) == len(operation.context.members):
                self._forced.add(operation.round)
            for source in operation.share.sources:
                self.force(source, operation.round.operations[source].posted)
        elif operation.partner and (operation.kind != "send" or operation.mode == "synchronous"):
            self.force(operation.partner.rank, operation.partner.posted)
        for lock in operation.predecessors:
            if lock.release:
                self.force(lock.rank, lock.release.posted)

    def _post(self, operation: Operation) -> None:
        if operation.round:
            self._arrived[operation.round] += 1
            if self._is_done(operation):
                self._due |= dict.fromkeys(operation.context.members)
        elif operation.releases:
            self._due |= dict.fromkeys(operation.context.members)
        elif operation.kind in ("send", "receive") and not operation.is_cancelled:
            self._post_end(operation, operation.partner)

    def _post_end(self, operation: Operation, partner: Operation | None) -> None:
        is_send = operation.kind == "send"
        box = operation.context.key, operation.peer if is_send else operation.rank
        sends, wildcards = self._sends[box], self._wildcards[box]
        if partner and partner in (wildcards if is_send else sends):
            del (wildcards if is_send else sends)[partner]
        is_matched = self.is_posted(partner)
        if is_send:
            self._due[operation.peer] = None
            for wildcard in wildcards:
                if wildcard.accepts(operation) and (
                    partner is None or partner.number > wildcard.number
                ):
                    self._force_causes(wildcard)
            if not is_matched and operation not in self._claimed:
                sends[operation] = None
        elif partner and is_matched:
            self._due[partner.rank] = None
        elif operation.peer == ANY:
            wildcards[operation] = None
            if any(map(operation.accepts, sends)):
                self._force_causes(operation)
