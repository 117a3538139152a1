"""Turning the tape's repeated iterations back into loops, innermost first, so that compile time
ignores trip counts.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from mpiad.trace import loops
from mpiad.trace.spans import Body, Span, Step, make_span
from mpiad.trace.stretches import flat
from mpiad.trace.tape import CUT, Marker, Node, Tape
from mpiad.trace.whole_blocks import as_block
from mpiad.trace.wiring import TooIrregular, wire

_FEWEST_ITERATIONS = 5
# A loop with no more phases than this becomes one loop a phase. With more, it becomes one loop over
# a switch.
_MOST_PHASES = 8
_MOST_SPLITS = 3


@dataclass
class _Open:
    """A loop whose last iteration has begun.

    That one belongs to the code around the loop unless another follows.
    """

    current: list[Node] = field(default_factory=list)
    iterations: list[list[Node]] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


def can_be_staged(entries: Sequence[Node | Marker]) -> bool:
    """Whether a pruned tape can be one jaxpr, which has no place for a flat stretch or a solver's
    own block.
    """
    return {flat, as_block}.isdisjoint(
        [entry.op.function for entry in entries if type(entry) is Node]
    )


def roll(tape: Tape, entries: Sequence[Node | Marker]) -> list[Node]:
    """For a pruned tape that `can_be_staged`.

    Its cuts are ignored: the guards at them are nodes like any other.
    """
    roller, top = _Roller(tape), _Open()
    stack: dict[Hashable, _Open] = {None: top}  # By marker, innermost last.

    def close_inside(loop: _Open) -> None:
        while next(reversed(stack.values())) is not loop:
            inner = stack.popitem()[1]
            next(reversed(stack.values())).current += (
                roller.roll(inner.iterations, inner.ends) + inner.current
            )

    innermost = top
    for position, entry in enumerate(entries):
        if type(entry) is Node:
            innermost.current.append(entry)
            continue
        if entry == CUT:
            continue
        innermost = stack.setdefault(entry, _Open())
        close_inside(innermost)
        if innermost.current:
            innermost.iterations.append(innermost.current)
            innermost.ends.append(position)
            innermost.current = []
    close_inside(top)
    return top.current


def size(steps: Iterable[Node | Step]) -> int:
    """How many operations rolled nodes have, and so roughly how long they take to compile."""
    rolled = (
        dict(step.op.params)["loop"].cases if step.op.function is loops.stage else None
        for step in steps
    )
    return sum(
        1 if cases is None else sum(size(case.body.steps) for case in cases) for cases in rolled
    )


class _Roller:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._bodies = tape, dict[Body, Body]()

    def roll(self, iterations: list[list[Node]], ends: list[int]) -> list[Node]:
        if len(iterations) < _FEWEST_ITERATIONS:
            return [node for nodes in iterations for node in nodes]
        spans = [make_span(nodes, self._bodies) for nodes in iterations]
        return self._by_phase(spans, ends, [span.body for span in spans], _MOST_SPLITS)

    def _by_phase(
        self, spans: list[Span], ends: list[int], kinds: Sequence[Hashable], splits: int
    ) -> list[Node]:
        cuts = [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(kinds))]
        if len(cuts) - 1 > _MOST_PHASES:
            # Iterations at either end that are like no other stay outside, where they add no
            # registers.
            counts = Counter(kinds)
            repeated = [iteration for iteration, kind in enumerate(kinds) if counts[kind] > 1] or [
                0
            ]
            cuts = [0, repeated[0], repeated[-1] + 1, len(spans)]
        return [
            node
            for a, b in itertools.pairwise(cuts)
            for node in self._whole(spans[a:b], ends[a:b], splits)
        ]

    def _whole(self, spans: list[Span], ends: list[int], splits: int) -> list[Node]:
        unrolled = [node for span in spans for node in span.nodes]
        if len(spans) < max(_FEWEST_ITERATIONS, 2 * len({span.body for span in spans})):
            return unrolled
        try:
            nodes, schedule = wire(self._tape, spans, ends[-1])
        except TooIrregular:
            return unrolled
        if splits and 1 < len(list(itertools.groupby(schedule))) <= _MOST_PHASES:
            return self._by_phase(spans, ends, schedule, splits - 1)
        return nodes if 2 * len(set(schedule)) <= len(spans) else unrolled
