"""Finding repeated iterations, so that a diagram draws only one of them.

1. The run is cut into *phases* wherever no request is open, so no arrow leaves a fold.
2. Phases that make the same calls get the same *kind*, and all are put in an order in which no rank
   runs ahead of the others.
3. Periodic stretches of kinds become repeats, greedily and then again inside each.

A forward sweep is searched from its start and shows first iterations. An adjoint is searched from
its end, and shows the iterations that reverse those.
"""

import graphlib
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpiad.diagrams.calls import DrawnCall, Lanes, all_calls, envelope
from mpiad.mpi_model import Operation

_FEWEST_TIMES = 3
_MOST_PERIODS = 64  # That are tried at one place.

Phase = list[DrawnCall]  # Each rank's calls are in their order.


class Repeat(NamedTuple):
    body: "list[Phase | Repeat]"  # The iteration that is drawn.
    times: int


def folded(
    lanes: Lanes,
    is_active: Callable[[Operation], bool],
    counterparts: Container[Operation] | None = None,
) -> list[Phase | Repeat]:
    """The run as phases and repeats.

    For an adjoint, `counterparts` are the operations that reverse what the forward panel shows.
    """
    phases = _phases(lanes)
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_likeness(phase, is_active), len(numbers)) for phase in phases]
    order = list(_iteration_by_iteration(lanes, phases, kinds))
    if counterparts is not None:
        order.reverse()
    parts = list(
        _repeats([phases[n] for n in order], [kinds[n] for n in order], counterparts or ())
    )
    return parts if counterparts is None else _reversed(parts)


def _likeness(phase: Phase, is_active: Callable[[Operation], bool]) -> Hashable:
    """What equal iterations have in common. Tags may count the iterations, so they are left out."""
    likeness = []
    for call in phase:
        peers = tuple((envelope(op)[0], is_active(op)) for op in call.operations)
        likeness.append((call.rank, call.name, call.site, call.is_stuck, peers))
    return tuple(likeness)


def _reversed(parts: Sequence[Phase | Repeat]) -> list[Phase | Repeat]:
    return [
        Repeat(_reversed(part.body), part.times) if isinstance(part, Repeat) else part
        for part in reversed(parts)
    ]


def _phases(lanes: Lanes) -> list[Phase]:
    """The strongly connected components of the calls, by Kosaraju's method.

    A call leads to the next on its rank, and calls that share a message lead to each other.
    """
    calls = all_calls(lanes)
    edges = [pair for lane in lanes.values() for pair in itertools.pairwise(lane)]
    firsts: dict[Hashable, DrawnCall] = {}
    for call in calls:
        for op in call.operations:
            send = op.partner if op.kind == "receive" else None
            first = firsts.setdefault(op.round or send or op, call)
            edges += [(first, call), (call, first)]
    later = defaultdict(list)
    earlier = defaultdict(list)
    for start, end in edges:
        later[start].append(end)
        earlier[end].append(start)

    seen: set[DrawnCall] = set()
    finished = [reached for call in calls for reached in _depth_first(call, later, seen)]
    seen.clear()
    places = {call: place for place, call in enumerate(calls)}
    components = (list(_depth_first(call, earlier, seen)) for call in reversed(finished))
    return [sorted(component, key=places.__getitem__) for component in components if component]


def _depth_first(
    start: DrawnCall, edges: Mapping[DrawnCall, Sequence[DrawnCall]], seen: set[DrawnCall]
) -> Iterator[DrawnCall]:
    """The calls that can be reached and have not been seen, each after those that it leads to."""
    stack = [] if start in seen else [(start, iter(edges[start]))]
    seen.add(start)
    while stack:
        if call := next((call for call in stack[-1][1] if call not in seen), None):
            seen.add(call)
            stack.append((call, iter(edges[call])))
        else:
            yield stack.pop()[0]


def _iteration_by_iteration(
    lanes: Lanes, phases: Sequence[Phase], kinds: Sequence[int]
) -> Iterator[int]:
    """The phases' numbers, in an order in which no rank runs ahead.

    Of the phases that could come next, the one whose kind has been seen least does.
    """
    owners = {call: number for number, phase in enumerate(phases) for call in phase}
    sorter = graphlib.TopologicalSorter[int](dict.fromkeys(range(len(phases)), ()))
    for lane in lanes.values():
        for before, after in itertools.pairwise(owners[call] for call in lane):
            if before != after:
                sorter.add(after, before)
    sorter.prepare()
    counts = Counter[int]()
    ready: list[tuple[int, int, int]] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, (counts[kinds[number]], phases[number][0].rank, number))
        number = heapq.heappop(ready)[-1]
        counts[kinds[number]] += 1
        sorter.done(number)
        yield number


def _repeats(
    phases: Sequence[Phase], kinds: Sequence[int], wanted: Container[Operation]
) -> Iterator[Phase | Repeat]:
    """Fold the phases. A repeat shows the first iteration that has the most `wanted` posts."""
    following = _next_of_same_kind(kinds)
    scores = [sum(op in wanted for call in phase for op in call.posts) for phase in phases]
    start = 0
    while start < len(kinds):
        period, times = _longest_repeat(kinds, following, start)
        end = start + period * times
        if times == 1:
            yield phases[start]
        else:
            first = max(range(start, end, period), key=lambda n: sum(scores[n : n + period]))
            body = slice(first, first + period)
            yield Repeat(list(_repeats(phases[body], kinds[body], wanted)), times)
        start = end


def _next_of_same_kind(kinds: Sequence[int]) -> list[int]:
    """The next place of the same kind after each place, or else the length."""
    following = [0] * len(kinds)
    latest: dict[int, int] = {}
    for place in reversed(range(len(kinds))):
        following[place] = latest.get(kinds[place], len(kinds))
        latest[kinds[place]] = place
    return following


def _longest_repeat(kinds: Sequence[int], following: Sequence[int], start: int) -> tuple[int, int]:
    """The period and the count of the repeat that covers most from `start` on, or else 1 and 1."""
    period = times = 1
    again = start
    for _ in range(_MOST_PERIODS):
        again = following[again]
        length = again - start
        if length * _FEWEST_TIMES > len(kinds) - start:
            break
        breaks = (n for n in range(again, len(kinds)) if kinds[n] != kinds[n - length])
        count = (next(breaks, len(kinds)) - start) // length
        if count >= _FEWEST_TIMES and length * count > period * times:
            period, times = length, count
    return period, times
