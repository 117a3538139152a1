"""Turning the tape's repeated iterations back into loops, so that compile time ignores them.

A marker on the tape starts an iteration of some loop in the source. No marker ends one: a loop ends
when the marker of a loop around it comes again, or the tape ends. Loops are rolled as they end, and
so innermost first. For one loop:

1. Each iteration becomes a span, and equal iterations get the same body.
2. Consecutive iterations with one body are a *phase*. A few phases each become a loop of their own.
   Many, as when a branch alternates, become one loop over a switch.
3. `wiring` makes the loop's node. It may find that iterations with one body are wired in different
   ways; if those form a few phases, step 2 is repeated on them.

Whatever is too short or too irregular to gain anything stays unrolled.

Invariants:

- Rolling never changes what is computed, or the order of messages. Iterations are compared in full,
  so the markers are only hints, and any placement gives a right program.
- A loop's node has as outputs the very `Value`s that later nodes read, so those need no change, and
  an outer loop treats it like any other node.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from mpiad.trace import evening, loops
from mpiad.trace.call_stacks import SiteInCall, shared_calls
from mpiad.trace.spans import Body, BodyStep, Span, make_span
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
class _OpenLoop:
    """A loop whose latest iteration, `current`, has begun.

    That iteration belongs to the code around the loop unless another follows. `ends` has the
    position on the tape at which each earlier one ends.
    """

    current: list[Node] = field(default_factory=list)
    iterations: list[list[Node]] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


def can_be_staged(entries: Sequence[Node | Marker]) -> bool:
    """Whether a pruned tape can be one jaxpr: it has no flat stretch and no block of its own."""
    functions = [entry.op.function for entry in entries if type(entry) is Node]
    return {flat, as_block}.isdisjoint(functions)


def roll(tape: Tape, entries: Sequence[Node | Marker], is_printed: bool = False) -> list[Node]:
    """The nodes of a pruned tape that `can_be_staged`, with one for each rolled loop.

    Its cuts are ignored: the guards at them are nodes like any other.
    """
    roller = _RollerForReading(tape) if is_printed else _Roller(tape)
    top = _OpenLoop()
    stack: dict[Hashable, _OpenLoop] = {None: top}  # By marker, innermost last.

    def close_inside(loop: _OpenLoop) -> None:
        while next(reversed(stack.values())) is not loop:
            inner = stack.popitem()[1]
            outer = next(reversed(stack.values()))
            outer.current += roller.roll(inner.iterations, inner.ends) + inner.current

    innermost = top
    for position, entry in enumerate(entries):
        if type(entry) is Node:
            innermost.current.append(entry)
            continue
        if entry == CUT:
            continue
        innermost = stack.setdefault(entry, _OpenLoop())
        close_inside(innermost)
        if innermost.current:
            innermost.iterations.append(innermost.current)
            innermost.ends.append(position)
            innermost.current = []
    close_inside(top)
    return top.current


def size(steps: Iterable[Node | BodyStep]) -> int:
    """How many operations rolled nodes have, and so roughly how long they take to compile."""
    total = 0
    for step in steps:
        if step.op.function is loops.stage:
            total += sum(size(case.body.steps) for case in dict(step.op.params)["loop"].cases)
        else:
            total += 1
    return total


class _Roller:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._bodies: dict[Hashable, Body] = {}

    def roll(self, iterations: list[list[Node]], ends: list[int]) -> list[Node]:
        if len(iterations) < _FEWEST_ITERATIONS:
            return [node for nodes in iterations for node in nodes]
        spans = [make_span(nodes, self._bodies) for nodes in iterations]
        return self._by_phase(spans, ends, [span.body for span in spans], _MOST_SPLITS)

    def _by_phase(
        self, spans: list[Span], ends: list[int], kinds: Sequence[Hashable], splits: int
    ) -> list[Node]:
        """Roll each run of iterations of one kind. `splits` bounds how often one is cut again."""
        cuts = [0, *itertools.accumulate(len(list(run)) for _, run in itertools.groupby(kinds))]
        if len(cuts) - 1 > _MOST_PHASES:
            # Iterations at either end that are like no other stay outside, where they add no
            # registers.
            counts = Counter(kinds)
            repeated = [iteration for iteration, kind in enumerate(kinds) if counts[kind] > 1]
            first, last = (repeated[0], repeated[-1]) if repeated else (0, 0)
            cuts = [0, first, last + 1, len(spans)]
        return [
            node
            for a, b in itertools.pairwise(cuts)
            for node in self._as_one_loop(spans[a:b], ends[a:b], splits)
        ]

    def _as_one_loop(self, spans: list[Span], ends: list[int], splits: int) -> list[Node]:
        """One loop for these spans, if its cases run twice on average, or else their nodes."""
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


class _RollerForReading(_Roller):
    """Takes more iterations into each loop, and keeps the user's calls apart from the loops."""

    def roll(self, iterations: list[list[Node]], ends: list[int]) -> list[Node]:
        if len(iterations) < _FEWEST_ITERATIONS:
            return super().roll(iterations, ends)
        self._bodies = {}  # Another loop's equal body has that loop's calls.
        before, steady = evening.steady_start(iterations)
        return before + super().roll(steady, ends[len(iterations) - len(steady) :])

    def _as_one_loop(self, spans: list[Span], ends: list[int], splits: int) -> list[Node]:
        nodes = super()._as_one_loop(spans, ends, splits)
        own = [node for span in spans for node in span.nodes]
        sites = [node.site for node in own if isinstance(node.site, SiteInCall)]
        if sites:
            # The loop is in the calls that last from its first iteration to its last.
            site = sites[0].within(shared_calls(sites[0].calls, sites[-1].calls))
            for node in set(nodes).difference(own):
                node.site = site
        return nodes
