"""Collectives: the n-th that each rank calls on a communicator make up one round."""

from collections import Counter
from collections.abc import Hashable

from mpiad.mpi_model import agreement
from mpiad.mpi_model.operations import Amount, CommContext, Fault, Operation, Past, Payload, Shares


class Round:
    def __init__(self, context: CommContext) -> None:
        self.context = context
        self.operations: dict[int, Operation] = {}
        self.shares = Shares()
        self.pasts: dict[Hashable, Past | None] = {}  # By rank, and merged ones besides.
        self.is_broken = False  # Whether its ranks have made different calls.
        self.size = 0  # Of all that the ranks have given, in bytes.
        self._missing = Counter[Operation]()
        # By the rank that they need, or None for all.
        self._waiting: dict[int | None, list[Operation]] = {}
        self._amounts: set[Amount | None] = set()  # None stands for those that are given by peer.
        self._undelivered = len(context.members)

    @property
    def is_full(self) -> bool:
        return len(self.operations) == len(self.context.members)

    def absent(self) -> list[int]:
        return [rank for rank in self.context.members if rank not in self.operations]

    def mismatch(self, operation: Operation) -> Fault | None:
        return agreement.compare_calls(next(iter(self.operations.values()), operation), operation)

    def note_size(self, operation: Operation) -> int:
        """Add what a rank gives to the round's size, and return how much that is."""
        assert operation.share
        gives = operation.share.gives
        payloads = [gives] if isinstance(gives, Payload) else (gives or {}).values()
        size = sum(len(payload.data) for payload in payloads if isinstance(payload.data, bytes))
        self.size += size
        return size

    def join(self, operation: Operation) -> list[Operation]:
        """Return the shares that can complete now, if the collective does not synchronise."""
        share = operation.share
        assert share
        ready = []
        self.operations[operation.rank] = operation
        self.shares.by_rank[operation.rank] = share
        for side in (share.gives, share.takes):
            if side is not None:
                amount = side.amount if isinstance(side, Payload) else side
                self._amounts.add(amount if isinstance(amount, Amount) else None)
        if len(share.sources) == len(self.context.members):
            self._waiting.setdefault(None, []).append(operation)
        elif absent := [rank for rank in share.sources if rank not in self.operations]:
            self._missing[operation] = len(absent)
            for rank in absent:
                self._waiting.setdefault(rank, []).append(operation)
        else:
            ready.append(operation)
        for other in self._waiting.pop(operation.rank, ()):
            self._missing[other] -= 1
            if not self._missing[other]:
                ready.append(other)
        return ready + (self._waiting.pop(None, []) if self.is_full else [])

    def compare_amounts(self, operation: Operation) -> tuple[list[Fault], bool]:
        """A ready share's first disagreement with a source, and whether it can go on."""
        share = self.shares.by_rank[operation.rank]
        if share.takes is not None and (len(self._amounts) > 1 or None in self._amounts):
            for source in share.sources:
                given = self.shares.by_rank[source].payload_for(operation.rank).amount
                room = share.takes if isinstance(share.takes, Amount) else share.takes[source]
                faults, _ = agreement.compare_amounts(
                    self.operations[source], given, operation, room
                )
                if faults:
                    return faults, False
        return [], True

    def deliver(self) -> Shares:
        """Hand the shares to one rank. The round keeps no data once every rank has it."""
        shares = self.shares
        self._undelivered -= 1
        if not self._undelivered:
            self.shares = Shares()
            for rank, share in shares.by_rank.items():
                self.operations[rank].share = share._replace(gives=None, takes=None)
        return shares


class Rounds:
    """The rounds that some rank has yet to join."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, int]]()
        self.open: dict[tuple[str, int], Round] = {}

    def next_for(self, operation: Operation) -> Round:
        caller = operation.context.key, operation.rank
        key = operation.context.key, self._counts[caller]
        self._counts[caller] += 1
        found = self.open.get(key) or self.open.setdefault(key, Round(operation.context))
        if len(found.operations) + 1 == len(found.context.members):
            del self.open[key]
        return found
