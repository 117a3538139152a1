"""One text for all ranks.

Numbers that differ become expressions of the rank, and other differences become an `if`.

The ranks' statements are aligned as by diff. Whatever the alignment, each rank runs just its own,
in their order.
"""

import difflib
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mpiad.printer.passive import NOBODY
from mpiad.printer.write.writing import Line

T = TypeVar("T")

STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMBER = re.compile(rf"{STRING}|(?<![\w.])(\d+(?:\.\d*)?(?:e[+-]?\d+)?|{NOBODY})")
_TAG = re.compile(r"(?<=tag )\d+")
_PEER = re.compile(r"\bcomm\b.*\b(dest|source)=\(?$")
_LONGEST_TABLE = 24


@dataclass
class _Shared:
    """A statement of several ranks."""

    key: Hashable
    by_rank: dict[int, Line]
    bodies: list[list["_Shared"]] = field(default_factory=list)


class Merger:
    """Merges the statements of all ranks, and collects the tables of numbers that those need."""

    def __init__(self, size: int) -> None:
        self._size = size
        # A name for each table that is too long to stand in a statement.
        self.tables: dict[str, str] = {}

    def merge(self, by_rank: Mapping[int, list[Line]]) -> list[Line]:
        """Merge some ranks' statements, the longest first: others are mostly parts of those."""
        merged: list[_Shared] = []
        for rank in sorted(by_rank, key=lambda rank: -_length(by_rank[rank])):
            merged = _aligned(merged, by_rank[rank], rank)
        return self._lines(merged, set(by_rank))

    def number(self, by_rank: Mapping[int, str]) -> str:
        """An expression that gives each of these ranks its own number."""
        return self._formula(by_rank, is_peer=False)

    def _lines(self, shared: list[_Shared], everyone: set[int]) -> list[Line]:
        """The statements as a text that the ranks in `everyone` run."""
        lines: list[Line] = []
        remaining: set[int] = set()  # The ranks that the `if` just before has not taken.
        for ranks, group in itertools.groupby(shared, lambda statement: set(statement.by_rank)):
            body = list(map(self._line, group))
            if ranks == everyone:
                lines += body
                remaining = set()
            elif ranks <= remaining:
                head = "else:" if ranks == remaining else f"elif {self._test(ranks, remaining)}:"
                lines[-1].text += f"\n{head}"
                lines[-1].bodies.append(body)
                remaining -= ranks
            else:
                lines.append(Line(f"if {self._test(ranks, everyone)}:", bodies=[body]))
                remaining = everyone - ranks
        return lines

    def _line(self, shared: _Shared) -> Line:
        first = next(iter(shared.by_rank.values()))
        ranks = set(shared.by_rank)
        numbers = {
            rank: iter(_NUMBER.findall(line.text)) for rank, line in sorted(shared.by_rank.items())
        }

        def expression(match: re.Match[str]) -> str:
            found = {rank: next(theirs) for rank, theirs in numbers.items()}
            if not match[1]:  # It is a string.
                return match[0]
            return self._formula(found, is_peer=bool(_PEER.search(first.text[: match.start()])))

        tags = zip(*(map(int, _TAG.findall(line.note)) for line in shared.by_rank.values()))
        note = _TAG.sub(lambda _: _listed(sorted(set(next(tags)))), first.note)
        bodies = [self._lines(body, ranks) for body in shared.bodies]
        return Line(_NUMBER.sub(expression, first.text), first.heading, note, bodies)

    def _formula(self, found: Mapping[int, str], is_peer: bool) -> str:
        """An expression that gives each of these ranks its own number."""
        texts = list(dict.fromkeys(found.values()))
        if NOBODY in texts and len(texts) > 1:
            peers = {rank: text for rank, text in found.items() if text != NOBODY}
            test = self._test(set(peers), set(found))
            return f"({self._formula(peers, is_peer=True)} if {test} else {NOBODY})"
        is_neighbour = (
            is_peer and len(found) == 1 and texts[0] in (str(min(found) - 1), str(min(found) + 1))
        )
        if len(texts) == 1 and not is_neighbour:
            return texts[0]
        if all(map(str.isdecimal, texts)) and (formula := self._counting(found, is_peer)):
            return f"({formula})"
        if len(texts) == 2:
            rare, usual = sorted(texts, key=list(found.values()).count)
            test = self._test({rank for rank in found if found[rank] == rare}, set(found))
            if len(test) <= _LONGEST_TABLE:
                return f"({rare} if {test} else {usual})"
        table = f"({', '.join(found.get(rank, 'None') for rank in range(self._size))})"
        if len(table) > _LONGEST_TABLE:
            table = self.tables.setdefault(table, f"BY_RANK_{len(self.tables) + 1}")
        return f"({table}[rank])"

    def _counting(self, found: Mapping[int, str], is_peer: bool) -> str | None:
        """An expression such as `rank + 1` or `(rank + 1) % size` for the numbers, if one fits.

        Two numbers often fit by chance, so it takes a third to believe in it, except for peers.
        """
        if not is_peer and len(found) <= 2:
            return None
        size = self._size
        numbers = {rank: int(text) for rank, text in found.items()}
        offsets = {number - rank for rank, number in numbers.items()}
        if len(offsets) == 1:
            return _shifted(offsets.pop())
        around = {offset % size for offset in offsets}
        if len(around) == 1 and max(numbers.values()) < size:
            offset = around.pop()
            return f"({_shifted(offset - size if 2 * offset > size else offset)}) % size"
        return None

    def _test(self, ranks: set[int], among: set[int]) -> str:
        """The simplest test that, of the ranks `among`, just these `ranks` pass."""
        low, high = min(ranks), max(ranks)
        others = sorted(among - ranks)
        last = "size - 1" if self._size > 2 else "1"
        tests = {
            "rank == 0": {0},
            "rank > 0": range(1, self._size),
            f"rank < {last}": range(self._size - 1),
            f"rank == {last}": {self._size - 1},
            f"rank == {low}": {low},
            f"0 < rank < {last}": range(1, self._size - 1),
            f"rank != {others[0]}": among - {others[0]},
            f"rank >= {low}": range(low, self._size),
            f"rank <= {high}": range(high + 1),
            f"{low} <= rank <= {high}": range(low, high + 1),
        }
        for period in range(2, self._size // 2 + 1):
            tests[f"rank % {period} == {low % period}"] = range(low % period, self._size, period)
            tests[f"rank % {period} != {others[0] % period}"] = {
                r for r in among if (r - others[0]) % period
            }
        found = (test for test, passing in tests.items() if among.intersection(passing) == ranks)
        return next(found, f"rank in {tuple(sorted(ranks))}")


def _listed(tags: Sequence[int]) -> str:
    return " or ".join(map(str, tags)) if len(tags) < 4 else f"{tags[0]} to {tags[-1]}"


def _shifted(offset: int) -> str:
    return f"rank {'+-'[offset < 0]} {abs(offset)}" if offset else "rank"


def _length(lines: list[Line]) -> int:
    return len(lines) + sum(_length(body) for line in lines for body in line.bodies)


def _key(line: Line) -> Hashable:
    """What two ranks' statements must have in common to be merged: all but their numbers."""
    text = line.text
    if not line.is_exact:
        text = _NUMBER.sub(lambda match: "0" if match[1] else match[0], text)
    return text, line.heading, _TAG.sub("0", line.note)


def _aligned(merged: list[_Shared], lines: list[Line], rank: int) -> list[_Shared]:
    """Add one more rank's statements to those merged so far.

    Equal sequences of loops are paired first, since a diff might pair one time loop with the next.
    """
    ours = [n for n, shared in enumerate(merged) if shared.bodies]
    theirs = [n for n, line in enumerate(lines) if line.bodies]
    if [merged[n].key for n in ours] != [_key(lines[n]) for n in theirs]:
        return _diffed(merged, lines, rank)
    stretches = zip(_cut(merged, ours), _cut(lines, theirs))
    return [shared for old, new in stretches for shared in _diffed(old, new, rank)]


def _cut(items: list[T], places: Sequence[int]) -> list[list[T]]:
    """The items at these places, each by itself, and the stretches around them."""
    cuts = [0, *(place + after for place in places for after in (0, 1)), len(items)]
    return [items[start:end] for start, end in itertools.pairwise(cuts)]


def _diffed(merged: list[_Shared], lines: list[Line], rank: int) -> list[_Shared]:
    ours = [shared.key for shared in merged]
    theirs = list(map(_key, lines))
    edits = [("equal", 0, len(ours), 0, len(ours))]
    if ours != theirs:
        matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=len(theirs) > 2000)
        edits = list(matcher.get_opcodes())
    result: list[_Shared] = []
    for edit, start, end, first, last in edits:
        result += merged[start:end]
        if edit != "equal":
            result += [
                _Shared(theirs[n], {}, [[] for _ in lines[n].bodies]) for n in range(first, last)
            ]
        for shared, line in zip(result[len(result) - (last - first) :], lines[first:last]):
            shared.by_rank[rank] = line
            shared.bodies = [
                _aligned(body, own, rank) for body, own in zip(shared.bodies, line.bodies)
            ]
    return result
