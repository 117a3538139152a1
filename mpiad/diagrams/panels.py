"""From one sweep's calls to the shapes that show them."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterator, Sequence

from mpiad.diagrams import stories
from mpiad.diagrams.calls import DrawnCall, Lanes, companions, envelope
from mpiad.diagrams.folding import folded
from mpiad.diagrams.layout import MOST_ROWS, RowLayout
from mpiad.diagrams.shapes import Connector, Mark, Panel, Point
from mpiad.mpi_model import ANY, Fault, Operation, wording


class Painter:
    """Makes the panel of one sweep.

    Args:
        lanes: The sweep's calls.
        twin: The number that an operation shares with its adjoint, or None if it is passive.
        narrator: Gives each message its story.
        counterparts: For an adjoint, the operations that reverse what the forward panel shows.
    """

    def __init__(
        self,
        lanes: Lanes,
        twin: Callable[[Operation], int | None],
        narrator: stories.Narrator,
        counterparts: Container[Operation] | None = None,
    ) -> None:
        self._twin = twin
        self._narrator = narrator
        self._layout = RowLayout(folded(lanes, lambda op: twin(op) is not None, counterparts))
        self._spans = self._layout.spans
        self._posts = {operation: call for call in self._spans for operation in call.posts}
        self._waits = {operation: call for call in self._spans for operation in call.waits}

    def shows(self, operation: Operation) -> bool:
        return operation in self._posts

    def panel(self, sweep: str, faults: Sequence[Fault]) -> Panel:
        cycles = [fault for fault in faults if fault.cycle and fault.sweep == sweep]
        links = list(self._requests())
        links += self._transfers()
        links += self._unanswered({operation for fault in cycles for operation in fault.cycle})
        links += [link for fault in cycles for link in self._cycle(fault)]
        notes = [f"{fault.kind}: {wording.cycle(fault.cycle)}" for fault in cycles]
        if self._layout.is_cut:
            notes.append(f"Only the first {MOST_ROWS} rows are drawn.")
        if not self._spans:
            notes.append("No communication.")
        marks = [self._mark(call) for call in self._spans]
        return Panel(sweep, self._layout.rows, marks, links, self._layout.folds, notes)

    def _mark(self, call: DrawnCall) -> Mark:
        top, bottom = self._spans[call]
        words = [word for op in call.posts if not op.share for word in _words(op)]
        is_active = any(self._twin(operation) is not None for operation in call.operations)
        return Mark(
            rank=call.rank,
            top=top,
            bottom=bottom,
            name=call.name,
            site=call.site,
            sends=[_address(op) for op in call.posts if op.kind in ("send", "collective")],
            receives=[_address(op) for op in call.operations if op.kind in ("receive", "probe")],
            wildcards=[word for word in words if word.startswith("ANY")],
            waits=bool(call.waits),
            state="stuck" if call.is_stuck else "active" if is_active else "passive",
        )

    def _start(self, operation: Operation) -> Point:
        return self._top(self._posts[operation])

    def _end(self, operation: Operation) -> Point:
        return operation.rank, self._spans[self._waits.get(operation) or self._posts[operation]][1]

    def _requests(self) -> Iterator[Connector]:
        for operation, call in self._posts.items():
            if self._waits.get(operation, call) is not call:
                yield Connector("request", [self._start(operation), self._end(operation)])

    def _transfers(self) -> Iterator[Connector]:
        """The messages and collectives, in the order in which they are posted."""
        seen: set[Operation] = set()
        for operation in sorted(self._posts, key=lambda op: self._start(op)[::-1]):
            if operation in seen or operation.kind not in ("send", "collective"):
                continue
            ends = [end for end in companions(operation) if end in self._posts]
            seen.update(ends)
            if operation.share:
                points = [self._end(end) for end in ends]
                link = Connector("collective", points, _address(operation))
            else:
                points = [self._start(operation), *map(self._end, ends[1:])]
                link = Connector("message", points, f"tag {operation.tag}")
            yield self._as_step(link, operation, ends)

    def _unanswered(self, in_cycles: Container[Operation]) -> Iterator[Connector]:
        """The receives that no send matches. Those of a cycle have its arrows instead."""
        for operation in self._posts:
            is_open = not (operation.partner or operation.is_done or operation.is_cancelled)
            if operation.kind in ("receive", "probe") and is_open and operation not in in_cycles:
                link = Connector("unanswered", [self._end(operation)], "no sender")
                yield self._as_step(link, operation, [operation])

    def _as_step(
        self, link: Connector, operation: Operation, ends: Sequence[Operation]
    ) -> Connector:
        calls = [by[end] for end in ends for by in (self._posts, self._waits) if end in by]
        return dataclasses.replace(
            link,
            story=self._narrator.story(operation),
            sites=tuple(dict.fromkeys(call.site for call in calls)),
            calls=tuple(dict.fromkeys(map(self._top, calls))),
            twin=self._twin(operation),
            peer_is_left=ANY != operation.peer < operation.rank,
        )

    def _top(self, call: DrawnCall) -> Point:
        return call.rank, self._spans[call][0]

    def _cycle(self, fault: Fault) -> Iterator[Connector]:
        for pair in itertools.pairwise([*fault.cycle, fault.cycle[0]]):
            if all(operation in self._waits for operation in pair):
                call = self._waits[pair[0]]
                points = list(map(self._end, pair))
                story = stories.waiting(call, pair[1].rank)
                yield Connector(
                    "cycle", points, "waits for", story, (call.site,), (self._top(call),)
                )


def _words(operation: Operation) -> list[str]:
    """An operation's peer and its tag. A wildcard has beside it what it became."""
    peer, tag = envelope(operation)
    return [
        _wildcard("ANY_SOURCE", peer) if operation.peer == ANY else str(peer),
        _wildcard("ANY_TAG", tag) if operation.tag == ANY else f"tag {tag}",
    ]


def _wildcard(name: str, matched: int) -> str:
    return name if matched == ANY else f"{name}={matched}"


def _address(operation: Operation) -> str:
    """The envelope of a message, or the operator and the root of a collective."""
    if share := operation.share:
        root = "" if share.root is None else f"root {share.root}"
        return f"{share.operator} {root}".strip()
    return " ".join(["->" if operation.kind == "send" else "<-", *_words(operation)])
