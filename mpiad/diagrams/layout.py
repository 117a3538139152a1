"""Giving each call its rows: as early as it can be, and with every message going down."""

from collections import defaultdict, deque
from collections.abc import Sequence

from mpiad.diagrams.calls import Call
from mpiad.diagrams.folding import Loop, Phase
from mpiad.diagrams.shapes import Fold
from mpiad.verifier.model import Operation

MOST_ROWS = 400


class Layout:
    def __init__(self, parts: Sequence[Phase | Loop]) -> None:
        self.spans: dict[Call, tuple[int, int]] = {}
        self.folds: list[Fold] = []
        self.rows = 0
        self.is_cut = False
        self._posted: dict[Operation, int] = {}
        self._place(parts, 0)

    def _place(self, parts: Sequence[Phase | Loop], depth: int) -> None:
        calls: list[Call] = []
        for part in parts:
            if not isinstance(part, Loop):
                calls += part
                continue
            self._place_calls(calls)
            if self.is_cut:
                return
            calls, top = [], self.rows
            self.rows += 1
            self._place(part.body, depth + 1)
            self.folds.append(Fold(top, self.rows - 1, part.times, depth))
        self._place_calls(calls)

    def _place_calls(self, calls: Sequence[Call]) -> None:
        queues: dict[int, deque[Call]] = defaultdict(deque)
        for call in calls:
            queues[call.rank].append(call)
        free, here = (
            dict.fromkeys(queues, self.rows),
            {operation for call in calls for operation in call.posts},
        )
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
            # None is ready if a rank has left a collective before another entered it.
            for call in ready or [max(heads, key=lambda call: any(op.round for op in call.waits))]:
                top = free[call.rank]
                bottom = max(
                    [
                        top,
                        *(
                            self._posted[op] + gap
                            for op, gap in _causes(call)
                            if op in self._posted
                        ),
                    ]
                )
                sends = any(operation.kind == "send" for operation in call.posts)
                bottom = max(bottom, top + (sends and call.is_stuck))
                self.spans[call] = top if sends else bottom, bottom
                queues[call.rank].popleft()
                free[call.rank] = bottom + 1
        self.rows = max([self.rows, *free.values()])
        self.is_cut |= any(queues.values())


def _causes(call: Call) -> list[tuple[Operation, int]]:
    """The posts that it waits for, and how many rows after each it can return."""
    causes = [(op.partner, 1) for op in call.waits if op.kind != "send" and op.partner]
    return causes + [
        (other, 0) for op in call.waits if op.round for other in op.round.operations.values()
    ]
