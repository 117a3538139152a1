"""From one sweep's calls to the shapes that show them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from mpiad.diagrams.calls import Call, companions, envelope
from mpiad.diagrams.folding import folded
from mpiad.diagrams.layout import MOST_ROWS, Layout
from mpiad.diagrams.shapes import Link, Mark, Panel, Point
from mpiad.verifier import wording
from mpiad.verifier.model import ANY, Fault, Operation


class Painter:
    def __init__(
        self, lanes: Mapping[int, Sequence[Call]], twin: Callable[[Operation], int | None]
    ) -> None:
        """`twin` is None for an operation that is passive."""
        self._twin, self._layout = (
            twin,
            Layout(folded(lanes, lambda operation: twin(operation) is not None)),
        )
        self._spans = self._layout.spans
        self._posts = {operation: call for call in self._spans for operation in call.posts}
        self._waits = {operation: call for call in self._spans for operation in call.waits}

    def panel(self, sweep: str, faults: Sequence[Fault]) -> Panel:
        cycles = [fault for fault in faults if fault.cycle and fault.sweep == sweep]
        links = [
            *self._requests(),
            *sorted(self._transfers(), key=lambda link: max(row for _, row in link.points)),
        ]
        links += [link for fault in cycles for link in self._cycle(fault)]
        notes = [f"{fault.kind}: {wording.cycle(fault.cycle)}" for fault in cycles]
        notes += [f"Only the first {MOST_ROWS} rows are drawn."] * self._layout.is_cut
        notes += ["No communication."] * (not self._spans)
        return Panel(
            sweep,
            self._layout.rows,
            list(map(self._mark, self._spans)),
            links,
            self._layout.folds,
            notes,
        )

    def _mark(self, call: Call) -> Mark:
        sends = [_address(op) for op in call.posts if op.kind in ("send", "collective")]
        receives = [_address(op) for op in call.operations if op.kind in ("receive", "probe")]
        wildcards = [
            word
            for op in call.posts
            if not op.share
            for word in _words(op)
            if word.startswith("ANY")
        ]
        is_active = any(self._twin(operation) is not None for operation in call.operations)
        return Mark(
            *(
                call.rank,
                *self._spans[call],
                call.name,
                call.site,
                sends,
                receives,
                wildcards,
                bool(call.waits),
            ),
            state="stuck" if call.is_stuck else "active" if is_active else "passive",
        )

    def _start(self, operation: Operation) -> Point:
        return operation.rank, self._spans[self._posts[operation]][0]

    def _end(self, operation: Operation) -> Point:
        return operation.rank, self._spans[self._waits.get(operation) or self._posts[operation]][1]

    def _requests(self) -> Iterator[Link]:
        for operation, call in self._posts.items():
            if self._waits.get(operation, call) is not call:
                yield Link("request", [self._start(operation), self._end(operation)])

    def _transfers(self) -> Iterator[Link]:
        seen: set[Operation] = set()
        for operation, call in self._posts.items():
            if operation in seen or operation.kind not in ("send", "collective"):
                continue
            ends = [end for end in companions(operation) if end in self._posts]
            seen.update(ends)
            calls = [
                calls[end] for end in ends for calls in (self._posts, self._waits) if end in calls
            ]
            sites, twin = tuple(dict.fromkeys(call.site for call in calls)), self._twin(operation)
            if operation.share:
                label = _address(operation)
                story = (
                    f"{call.name} on {wording.ranks(end.rank for end in ends)}"
                    + f", {label}" * bool(label)
                )
                yield Link(
                    "collective", list(map(self._end, ends)), label, story + ".", sites, twin
                )
            else:
                points = [self._start(operation), *map(self._end, ends[1:])]
                label, heads_left = f"tag {operation.tag}", operation.peer < operation.rank
                yield Link("message", points, label, _story(operation), sites, twin, heads_left)

    def _cycle(self, fault: Fault) -> Iterator[Link]:
        for pair in itertools.pairwise([*fault.cycle, fault.cycle[0]]):
            if all(operation in self._waits for operation in pair):
                waiting = self._waits[pair[0]]
                story = f"Rank {waiting.rank} waits in {waiting.name} for rank {pair[1].rank}."
                yield Link("cycle", list(map(self._end, pair)), "waits for", story, (waiting.site,))


def _words(operation: Operation) -> list[str]:
    """Its peer and its tag. A wildcard has beside it what it became."""
    peer, tag = envelope(operation)
    return [
        str(peer) if operation.peer != ANY else "ANY_SOURCE" + f"={peer}" * (peer != ANY),
        f"tag {tag}" if operation.tag != ANY else "ANY_TAG" + f"={tag}" * (tag != ANY),
    ]


def _address(operation: Operation) -> str:
    if share := operation.share:
        return " ".join(
            filter(None, [share.operator, "" if share.root is None else f"root {share.root}"])
        )
    return " ".join(["->" if operation.kind == "send" else "<-", *_words(operation)])


def _story(send: Operation) -> str:
    story = f"Rank {send.rank} sends to rank {send.peer} with tag {send.tag}"
    if not send.partner:
        return f"{story}, and no receive takes it."
    wildcards = [word.partition("=")[0] for word in _words(send.partner) if word.startswith("ANY")]
    return story + f", and the receive has {' and '.join(wildcards)}" * bool(wildcards) + "."
