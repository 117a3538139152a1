"""Finding repeated iterations.

The run is cut wherever no request is open, so no arrow leaves a fold.
"""

import graphlib
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpiad.diagrams.calls import Call, envelope
from mpiad.verifier.model import Operation

_FEWEST_TIMES = 3
_MOST_PERIODS = 64  # That are tried at one place.

Phase = list[Call]  # Each rank's calls are in their order.


class Loop(NamedTuple):
    body: "list[Phase | Loop]"  # Its first iteration.
    times: int


def folded(
    lanes: Mapping[int, Sequence[Call]], is_active: Callable[[Operation], bool]
) -> list[Phase | Loop]:
    def likeness(block: Phase) -> Hashable:
        """Tags may count the iterations, so they make no difference."""
        return tuple(
            (
                call.rank,
                call.name,
                call.site,
                call.is_stuck,
                *((envelope(op)[0], is_active(op)) for op in call.operations),
            )
            for call in block
        )

    blocks = _blocks(lanes)
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(likeness(block), len(numbers)) for block in blocks]
    order = list(_iteration_by_iteration(lanes, blocks, kinds))
    return list(_loops([blocks[n] for n in order], [kinds[n] for n in order]))


def _blocks(lanes: Mapping[int, Sequence[Call]]) -> list[Phase]:
    """The strongly connected components, by Kosaraju's method, where calls that share a message
    lead to each other.
    """
    calls = [call for lane in lanes.values() for call in lane]
    later, earlier = defaultdict(list), defaultdict(list)
    edges = [pair for lane in lanes.values() for pair in itertools.pairwise(lane)]
    firsts: dict[Hashable, Call] = {}
    for call in calls:
        for op in call.operations:
            first = firsts.setdefault(
                op.round or (op.partner if op.kind == "receive" else None) or op, call
            )
            edges += [(first, call), (call, first)]
    for start, end in edges:
        later[start].append(end)
        earlier[end].append(start)
    seen: set[Call] = set()
    finished = [reached for call in calls for reached in _depth_first(call, later, seen)]
    seen, places = set(), {call: place for place, call in enumerate(calls)}
    blocks = (
        sorted(_depth_first(call, earlier, seen), key=places.__getitem__)
        for call in reversed(finished)
    )
    return list(filter(None, blocks))


def _depth_first(
    start: Call, edges: Mapping[Call, Sequence[Call]], seen: set[Call]
) -> Iterator[Call]:
    stack = [] if start in seen else [(start, iter(edges[start]))]
    seen.add(start)
    while stack:
        if call := next((call for call in stack[-1][1] if call not in seen), None):
            seen.add(call)
            stack.append((call, iter(edges[call])))
        else:
            yield stack.pop()[0]


def _iteration_by_iteration(
    lanes: Mapping[int, Sequence[Call]], blocks: Sequence[Phase], kinds: Sequence[int]
) -> Iterator[int]:
    """Of the blocks that could come next, that whose kind has been seen least does.

    So no rank runs ahead.
    """
    owners = {call: number for number, block in enumerate(blocks) for call in block}
    sorter = graphlib.TopologicalSorter[int](dict.fromkeys(range(len(blocks)), ()))
    for lane in lanes.values():
        for before, after in itertools.pairwise(map(owners.__getitem__, lane)):
            if before != after:
                sorter.add(after, before)
    sorter.prepare()
    counts, ready = Counter[int](), list[tuple[int, int, int]]()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, (counts[kinds[number]], blocks[number][0].rank, number))
        number = heapq.heappop(ready)[-1]
        counts[kinds[number]] += 1
        sorter.done(number)
        yield number


def _loops(blocks: Sequence[Phase], kinds: Sequence[int]) -> Iterator[Phase | Loop]:
    following, latest = [0] * len(kinds), dict[int, int]()
    for place in reversed(range(len(kinds))):
        following[place], latest[kinds[place]] = latest.get(kinds[place], len(kinds)), place
    start = 0
    while start < len(kinds):
        period, times, again = 1, 1, start
        for _ in range(_MOST_PERIODS):
            again = following[again]
            if (length := again - start) * _FEWEST_TIMES > len(kinds) - start:
                break
            count = _repeats(kinds, start, length)
            if count >= _FEWEST_TIMES and length * count > period * times:
                period, times = length, count
        body = slice(start, start + period)
        yield Loop(list(_loops(blocks[body], kinds[body])), times) if times > 1 else blocks[start]
        start += period * times


def _repeats(kinds: Sequence[int], start: int, period: int) -> int:
    end = next(
        (n for n in range(start + period, len(kinds)) if kinds[n] != kinds[n - period]), len(kinds)
    )
    return (end - start) // period
