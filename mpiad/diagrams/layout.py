"""Giving each call its rows: as early as it can be, and with every message going down."""

from collections import defaultdict, deque
from collections.abc import Sequence

from mpiad.diagrams.calls import DrawnCall
from mpiad.diagrams.folding import Phase, Repeat
from mpiad.diagrams.shapes import Fold
from mpiad.mpi_model import Operation

MOST_ROWS = 400


class RowLayout:
    """The top and bottom row of each call that is drawn, and the rows of each fold.

    Calls beyond `MOST_ROWS` get none, and `is_cut` then says so.
    """

    def __init__(self, parts: Sequence[Phase | Repeat]) -> None:
        self.spans: dict[DrawnCall, tuple[int, int]] = {}
        self.folds: list[Fold] = []
        self.rows = 0
        self.is_cut = False
        self._posted: dict[Operation, int] = {}  # The row of each post so far.
        self._place(parts, 0)

    def _place(self, parts: Sequence[Phase | Repeat], depth: int) -> None:
        calls: list[DrawnCall] = []
        for part in parts:
            if not isinstance(part, Repeat):
                calls += part
                continue
            self._place_calls(calls)
            if self.is_cut:
                return
            calls = []
            top = self.rows
            self.rows += 1  # For the heading.
            self._place(part.body, depth + 1)
            self.folds.append(Fold(top, self.rows - 1, part.times, depth))
        self._place_calls(calls)

    def _place_calls(self, calls: Sequence[DrawnCall]) -> None:
        """Place the next call of every rank whose causes have been placed, until none is left."""
        queues: dict[int, deque[DrawnCall]] = defaultdict(deque)
        for call in calls:
            queues[call.rank].append(call)
        free = dict.fromkeys(queues, self.rows)  # Each rank's first empty row.
        here = {operation for call in calls for operation in call.posts}
        while heads := [
            queue[0] for rank, queue in queues.items() if queue and free[rank] < MOST_ROWS
        ]:
            for call in heads:
                self._posted |= dict.fromkeys(call.posts, free[call.rank])
            ready = [
                call
                for call in heads
                if all(op in self._posted or op not in here for op, _ in _causes(call))
            ]
            if not ready:  # A rank has left a collective before another entered it.
                ready = [max(heads, key=lambda call: any(op.round for op in call.waits))]
            for call in ready:
                self.spans[call] = self._span(call, free[call.rank])
                free[call.rank] = self.spans[call][1] + 1
                queues[call.rank].popleft()
        self.rows = max([self.rows, *free.values()])
        self.is_cut |= any(queues.values())

    def _span(self, call: DrawnCall, top: int) -> tuple[int, int]:
        """A call's top and bottom row. Only one that sends starts before it can return."""
        arrivals = [self._posted[op] + gap for op, gap in _causes(call) if op in self._posted]
        bottom = max([top, *arrivals])
        if not any(operation.kind == "send" for operation in call.posts):
            return bottom, bottom
        return top, max(bottom, top + 1) if call.is_stuck else bottom


def _causes(call: DrawnCall) -> list[tuple[Operation, int]]:
    """The posts that a call waits for, and how many rows after each it can return."""
    sends = [(op.partner, 1) for op in call.waits if op.kind != "send" and op.partner]
    shares = [(other, 0) for op in call.waits if op.round for other in op.round.operations.values()]
    return sends + shares
