"""Ranks, requests and choices in words. Ranks that are in the same state share a line."""

import itertools
import linecache
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from mpiad.errors import Site
from mpiad.mpi_model import ANY, DEFER, NOWHERE, Choice, Mention, Operation

T = TypeVar("T")

_MOST_RANGES = 6
_MOST_LINES = 8
_MOST_VARIANTS = 4  # Of one line of the program.


def ranks(numbers: Iterable[int]) -> str:
    """Ranks in words, such as "ranks 0-3, 8" or "ranks 1, 3, ..., 15"."""
    found = sorted(set(numbers))
    if len(found) == 1:
        return f"rank {found[0]}"
    strides = {b - a for a, b in itertools.pairwise(found)}
    if len(found) > 4 and len(strides) == 1 and strides != {1}:
        return f"ranks {found[0]}, {found[1]}, ..., {found[-1]}"
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(found), lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(
        f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]
    )
    more = sum(map(len, runs[_MOST_RANGES:]))
    return f"ranks {shown}" + (f" and {more} more" if more else "")


def cycle(operations: Sequence[Operation]) -> str:
    numbers = [str(operation.rank) for operation in (*operations, operations[0])]
    if len(operations) == 1:
        return f"Rank {numbers[0]} waits for itself."
    shown = numbers if len(numbers) <= _MOST_LINES else [*numbers[:3], "...", *numbers[-2:]]
    return f"Each rank waits for the next: {' -> '.join(shown)}."


def mentions(given: Sequence[Mention]) -> Iterator[str]:
    """The lines of a finding that say which ranks make which calls, and where."""
    places = grouped(given, lambda m: (m.site, m.call, m.sweep, m.operation and m.operation.kind))
    for same in places[:_MOST_LINES]:
        variants = _variants(same)
        for text, alike in variants[:_MOST_VARIANTS]:
            yield f"{ranks(mention.rank for mention in alike)}: {text}"
        if rest := [mention.rank for _, alike in variants[_MOST_VARIANTS:] for mention in alike]:
            yield f"{ranks(rest)}: likewise"
        first = same[0]
        is_adjoint = first.sweep == "adjoint"
        if first.site != NOWHERE:
            yield _line("reverses" if is_adjoint else "at", first.site)
        for site, call in dict.fromkeys(
            (m.waiting.site, m.waiting.call) for m in same if m.waiting
        ):
            if site != first.site:
                yield _line(
                    "waits where it reverses" if is_adjoint else f"waits in {call} at", site
                )
    if rest := [mention.rank for same in places[_MOST_LINES:] for mention in same]:
        yield f"and other calls on {ranks(rest)}"


def choices(made: Sequence[Choice]) -> list[str]:
    """A line for each of a few choices that could have gone another way.

    The ones that this run was made to try say the most.
    """
    open_ones = [
        c
        for c in made
        if c.taken != DEFER and not c.is_void and (len(c.options) > 1 or c.has_raced)
    ]
    deferred = {choice.subject for choice in made if choice.taken == DEFER}
    tried = [c for c in made if c.taken > 0 or (c.subject in deferred and c.taken != DEFER)]
    shown = set([*open_ones[-_MOST_VARIANTS:], *tried][-_MOST_LINES:])
    lines = [
        f"rank {c.rank}: {c.subject.call} at {c.subject.site} {_outcome(c)}"
        for c in made
        if c in shown
    ]
    hidden = len({*open_ones, *tried}) - len(shown)
    return lines + [f"and {hidden:,} more"] * bool(hidden)


def _outcome(choice: Choice) -> str:
    if not choice.result:
        return "finds nothing yet"
    first = choice.result[0]
    if first.kind == "turn":
        return "has its turn"
    if first.partner and (first is choice.subject or first.kind == "probe"):
        return f"takes the message of rank {first.partner.rank}, sent at {first.partner.site}"
    return "completes " + " and ".join(
        f"the {_request(op, _absolute(op))}" for op in choice.result[:2]
    )


def _variants(same: Sequence[Mention]) -> list[tuple[str, list[Mention]]]:
    """The different texts for one line of the program, each with the mentions that it stands for.

    Peers are named outright or relative to the rank, whichever takes fewer lines.
    """

    def by(peer: Callable[[Operation], str]) -> list[tuple[str, list[Mention]]]:
        def text(mention: Mention) -> str:
            operation = mention.operation
            request = _request(operation, peer(operation)) if operation else mention.call
            prefix = "adjoint " if mention.sweep == "adjoint" else ""
            return prefix + request + (f": {mention.remark}" if mention.remark else "")

        return [(text(alike[0]), alike) for alike in grouped(same, text)]

    absolute, relative = by(_absolute), by(_relative)
    if len(absolute) <= len(relative):
        return absolute
    outright = {alike[0]: text for text, alike in absolute}
    return [
        (outright.get(alike[0], text) if len(alike) == 1 else text, alike)
        for text, alike in relative
    ]


def _absolute(operation: Operation) -> str:
    return "ANY_SOURCE" if operation.peer == ANY else f"rank {operation.peer}"


def _relative(operation: Operation) -> str:
    offset = operation.peer - operation.rank
    if operation.peer == ANY or not offset:
        return "ANY_SOURCE" if operation.peer == ANY else "itself"
    return f"rank {'+' if offset > 0 else '-'} {abs(offset)}"


def is_mpiads(operation: Operation) -> bool:
    """Whether an operation stands for no call of the program's."""
    return operation.is_internal and operation.kind not in ("turn", "local")


def _request(operation: Operation, peer: str) -> str:
    if is_mpiads(operation):
        return "a step of mpiad's that all ranks take together"
    text = operation.call
    if share := operation.share:
        terms = [share.operator, "" if share.root is None else f"rank {share.root} as root"]
        text += f" with {' and '.join(filter(None, terms))}" * any(terms)
    elif operation.kind in ("turn", "local") or operation.is_signal:
        text += f" for {peer}" if operation.peer != ANY else ""
    else:
        tag = "ANY_TAG" if operation.tag == ANY else f"tag {operation.tag}"
        text += f" {'to' if operation.kind == 'send' else 'from'} {peer} with {tag}"
    return text + (f" on {operation.context.name}" if operation.context.name else "")


def _line(label: str, site: Site) -> str:
    linecache.checkcache(site.file)
    source = linecache.getline(site.file, site.line).strip()
    return f"    {label} {site}" + (f":  {source}" if source else "")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
