"""The order in which ranks get a window's locks, and make their atomic accesses to it.

Either is a *turn*: an operation that waits until the world grants it, which is a choice. A lock is
then held until a local operation `releases` it. An atomic access holds nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from mpiad.mpi_model.operations import ANY, Operation


class Turns:
    """The turns on one window. A turn's peer is its target, or ANY for a lock on all."""

    def __init__(self) -> None:
        self.waiting: dict[Operation, None] = {}
        self._held: dict[Operation, None] = {}
        self._grants = Counter[int]()  # By target.
        # By target and mode, the latest lock that each rank has released.
        self._released: dict[tuple[int, str], dict[int, Operation]] = defaultdict(dict)

    def holders(self, turn: Operation) -> list[Operation]:
        """The locks that keep a turn waiting."""
        return [lock for lock in self._held if exclude_each_other(lock, turn)]

    def grants(self, turn: Operation) -> int:
        """How many turns there have been on this one's target."""
        if turn.peer == ANY:
            return self._grants.total()
        return self._grants[turn.peer] + self._grants[ANY]

    def grant(self, turn: Operation) -> None:
        del self.waiting[turn]
        self._grants[turn.peer] += 1
        if turn.mode != "atomic":
            self._held[turn] = None
            turn.predecessors = list(self._predecessors(turn))

    def release(self, lock: Operation) -> None:
        del self._held[lock]
        self._released[lock.peer, lock.mode][lock.rank] = lock

    def _predecessors(self, lock: Operation) -> Iterator[Operation]:
        targets: Sequence[int] = lock.context.members if lock.peer == ANY else [lock.peer]
        kinds = [(target, "exclusive") for target in targets]
        if lock.mode == "exclusive":
            kinds += [(lock.peer, "shared"), (ANY, "shared")]
        for kind in kinds:
            yield from self._released.get(kind, {}).values()


def exclude_each_other(first: Operation | None, second: Operation | None) -> bool:
    """Whether two locks on one window cannot be held at once."""
    if first is None or second is None or first is second:
        return False
    modes = first.mode, second.mode
    share_a_target = first.peer == second.peer or ANY in (first.peer, second.peer)
    return share_a_target and "exclusive" in modes and "atomic" not in modes
