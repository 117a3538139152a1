"""What is certain to have happened before an operation was posted, under any MPI.

One post *precedes* another if a chain of program order and of completions leads from the first to
the second. Only completions that MPI guarantees count: a receive follows its send, a synchronous
send follows its receive, and a collective follows the ranks whose data it needs.

The order is worked out from a finished run, with vector clocks that count each rank's posts.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mpiad.mpi_model.operations import Operation, RankStep

# A run's posts and the returns of its steps, in the order in which they happened.
History = Sequence[Operation | RankStep]


class Ordering:
    def __init__(
        self,
        history: History,
        size: int,
        observed: Mapping[Operation, Sequence[Operation]] | None = None,
    ) -> None:
        """`observed` has further operations that precede one, since it has read what they wrote."""
        self._places: dict[Operation, int] = {}  # Among the rank's posts, from 1.
        self._known: dict[Operation, np.ndarray] = {}  # The rank's clock at the post.
        self._posts_by_return: dict[Operation, int] = {}  # The rank's, when its wait returned.
        self._rounds: dict[object, np.ndarray] = {}  # The clock after all of a round's posts.
        clocks = [np.zeros(size, np.int32)] * size
        counts = [0] * size
        for event in history:
            if isinstance(event, Operation):
                rank = event.rank
                counts[rank] += 1
                if observed and event in observed:
                    clocks[rank] = self._after(clocks[rank], observed[event])
                self._places[event] = counts[rank]
                self._known[event] = clocks[rank]
                continue
            for operation in event.completed or ():
                rank = operation.rank
                self._posts_by_return.setdefault(operation, counts[rank])
                clocks[rank] = self._after_completion(clocks[rank], operation)

    def precedes(self, earlier: Operation | None, later: Operation) -> bool:
        """Whether one operation is certain to have been posted before the other is."""
        if earlier is None or earlier not in self._places:
            return False
        return self._posts_before(earlier.rank, later) >= self._places[earlier]

    def completes_before(self, earlier: Operation | None, later: Operation) -> bool:
        """Whether the wait for one operation is certain to return before the other is posted."""
        if earlier is None or earlier not in self._posts_by_return:
            return False
        if earlier.rank == later.rank:
            return self._places[later] > self._posts_by_return[earlier]
        return self._posts_before(earlier.rank, later) > self._posts_by_return[earlier]

    def _posts_before(self, rank: int, later: Operation) -> int:
        return self._places[later] - 1 if rank == later.rank else int(self._known[later][rank])

    def _after_completion(self, clock: np.ndarray, operation: Operation) -> np.ndarray:
        if share := operation.share:
            round = operation.round
            causes = (round.operations[source] for source in share.sources)
            if len(share.sources) < len(operation.context.members):
                return self._after(clock, causes)
            if round not in self._rounds:
                self._rounds[round] = self._after(np.zeros_like(clock), causes)
            return np.maximum(clock, self._rounds[round])
        if operation.partner and (operation.kind != "send" or operation.mode == "synchronous"):
            return self._after(clock, [operation.partner])
        return clock

    def _after(self, clock: np.ndarray, causes: Iterable[Operation]) -> np.ndarray:
        """A clock that also knows of these posts. Clocks are shared, so none is ever changed."""
        for cause in causes:
            if cause in self._places:
                clock = np.maximum(clock, self._known[cause])
                clock[cause.rank] = max(clock[cause.rank], self._places[cause])
        return clock
