"""The definitions of the user's named numbers, for all ranks at once."""

import re
from collections.abc import Iterable, Mapping, Sequence

from mpiad.printer import passive
from mpiad.printer.passive import Definition
from mpiad.printer.write.merging import STRING, Merger
from mpiad.printer.write.writing import Line
from mpiad.runtime.mpi import MPI

NAME = re.compile(rf"{STRING}|(?<![\w.])([^\W\d]\w*)(?!\w*=[^=])")
_OF_THE_GROUP = ("rank", "size")


def names_in(text: str) -> list[str]:
    """The variables that some code mentions, in order. Attributes and keywords are none."""
    return [name for name in NAME.findall(text) if name]


def _number(definition: Definition) -> str:
    is_nobody = passive.NOBODY in definition.text and definition.value == MPI.PROC_NULL
    return passive.NOBODY if is_nobody else passive.number_text(definition.value)


class NamedNumbers:
    """One definition for each name. Those that depend on the rank go into the functions."""

    def __init__(self, by_rank: Sequence[Mapping[str, Definition]], merger: Merger) -> None:
        self._texts: dict[str, str] = {}  # Each comes after those that it uses.
        size = len(by_rank)
        values: list[dict[str, float]] = [{} for _ in by_rank]
        for name in dict.fromkeys(name for theirs in by_rank for name in theirs):
            own = {rank: theirs[name] for rank, theirs in enumerate(by_rank) if name in theirs}
            numbers = {rank: _number(definition) for rank, definition in own.items()}
            # All ranks evaluate it, so it must not fail on one that has no use for it.
            for text in dict.fromkeys(definition.text for definition in own.values()):
                found = [passive.evaluated(text, rank, size, values[rank]) for rank in range(size)]
                fits = None not in found and all(repr(found[r]) == repr(own[r].value) for r in own)
                if fits and (passive.NOBODY in text or passive.NOBODY not in numbers.values()):
                    break
            else:
                text = merger.number(numbers)
                found = [own[rank].value if rank in own else None for rank in range(size)]
            self._texts[name] = text
            for theirs, value in zip(values, found):
                theirs.update({} if value is None else {name: value})

    def __contains__(self, name: str) -> bool:
        return name in self._texts or name in _OF_THE_GROUP

    def depends_on_rank(self, names: Iterable[str]) -> bool:
        return not self.needed(names).isdisjoint(_OF_THE_GROUP)

    def prologue(self, names: Iterable[str]) -> list[Line]:
        """The statements that a function with these names starts with."""
        needed = self.needed(names)
        used = [name for name in _OF_THE_GROUP if name in needed]
        lines = (
            [f"{', '.join(used)} = {', '.join(f'comm.{name}' for name in used)}"] if used else []
        )
        for name, text in self._texts.items():
            if name in needed and self.depends_on_rank([name]):
                lines.append(f"{name} = {text}")
        return list(map(Line, lines))

    def of_the_module(self, names: Iterable[str]) -> dict[str, str]:
        """The definitions that come first in a module whose functions have these names."""
        needed = {name for name in self.needed(names) if not self.depends_on_rank([name])}
        return {name: text for name, text in self._texts.items() if name in needed}

    def needed(self, names: Iterable[str]) -> set[str]:
        """The names, and those in the definitions of any numbers among them."""
        needed = set(names)
        for name, text in reversed(self._texts.items()):
            if name in needed:
                needed.update(names_in(text))
        return needed
