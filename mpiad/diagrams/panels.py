"""From one sweep's calls to the shapes that show them."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence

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
        counterparts: For an adjoint, the operations that reverse what the forward panel shows.
    """

    def __init__(
        self,
        lanes: Lanes,
        twin: Callable[[Operation], int | None],
        counterparts: Container[Operation] | None = None,
    ) -> None:
        self._twin = twin
        self._layout = RowLayout(folded(lanes, lambda op: twin(op) is not None, counterparts))
        self._spans = self._layout.spans
        self._posts = {operation: call for call in self._spans for operation in call.posts}
        self._waits = {operation: call for call in self._spans for operation in call.waits}

    def shows(self, operation: Operation) -> bool:
        return operation in self._posts

    def panel(self, sweep: str, faults: Sequence[Fault]) -> Panel:
        cycles = [fault for fault in faults if fault.cycle and fault.sweep == sweep]
        links = list(self._requests())
        links += sorted(self._transfers(), key=lambda link: max(row for _, row in link.points))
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
        return operation.rank, self._spans[self._posts[operation]][0]

    def _end(self, operation: Operation) -> Point:
        return operation.rank, self._spans[self._waits.get(operation) or self._posts[operation]][1]

    def _requests(self) -> Iterator[Connector]:
        for operation, call in self._posts.items():
            if self._waits.get(operation, call) is not call:
                yield Connector("request", [self._start(operation), self._end(operation)])

    def _transfers(self) -> Iterator[Connector]:
        seen: set[Operation] = set()
        for operation, call in self._posts.items():
            if operation in seen or operation.kind not in ("send", "collective"):
                continue
            ends = [end for end in companions(operation) if end in self._posts]
            seen.update(ends)
            calls = [by[end] for end in ends for by in (self._posts, self._waits) if end in by]
            sites = tuple(dict.fromkeys(call.site for call in calls))
            twin = self._twin(operation)
            if operation.share:
                label = _address(operation)
                story = f"{call.name} on {wording.ranks(end.rank for end in ends)}"
                story += f", {label}." if label else "."
                points = [self._end(end) for end in ends]
                yield Connector("collective", points, label, story, sites, twin)
            else:
                label = f"tag {operation.tag}"
                points = [self._start(operation), *map(self._end, ends[1:])]
                heads_left = operation.peer < operation.rank
                yield Connector(
                    "message", points, label, _story(operation), sites, twin, heads_left
                )

    def _cycle(self, fault: Fault) -> Iterator[Connector]:
        for pair in itertools.pairwise([*fault.cycle, fault.cycle[0]]):
            if all(operation in self._waits for operation in pair):
                waiting = self._waits[pair[0]]
                story = f"Rank {waiting.rank} waits in {waiting.name} for rank {pair[1].rank}."
                yield Connector(
                    "cycle", list(map(self._end, pair)), "waits for", story, (waiting.site,)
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


def _story(send: Operation) -> str:
    story = f"Rank {send.rank} sends to rank {send.peer} with tag {send.tag}"
    if not send.partner:
        return f"{story}, and no receive takes it."
    wildcards = [word.partition("=")[0] for word in _words(send.partner) if word.startswith("ANY")]
    if wildcards:
        return f"{story}, and the receive has {' and '.join(wildcards)}."
    return f"{story}."
