"""A pass over a replayed chain: each run of blocks that gains by it becomes one array tape."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpiad.execute import choosing
from mpiad.execute.arrays import complex_numbers
from mpiad.execute.arrays.tape import ArrayTape
from mpiad.execute.arrays.writing import Writer, fits_a_row
from mpiad.execute.block import Link, OnATape
from mpiad.typing import Array, Shape

# In all of a chain's tapes. A row and its steps take about so many bytes for good.
_MOST_ROWS, _BYTES_A_ROW = 250_000, 500
_SHARE_OF_BUDGET = 0.25  # For those, and for the masks and positions that the rows name.
# A long run becomes several tapes, each of so many nanoseconds, or so many for each element that
# they may have to pass on. Their memory then comes in pieces, and progress is shown between them.
_LONGEST, _FOR_EACH_PASSED = 8e6, 200


@dataclass
class Joining:
    """The pass over a chain whose slots have these `types`.

    `fixed` has the constants that are the same in every call, by slot.
    """

    types: Sequence[tuple[Shape, np.dtype]]
    fixed: Mapping[int, Array]

    def joined(self, links: Sequence[Link], outputs: Sequence[int], budget: float) -> list[Link]:
        """The links, with a tape in the place of each run that gains by it."""
        last_use = {slot: number for number, link in enumerate(links) for slot in link.inputs}
        last_use |= dict.fromkeys(outputs, len(links))
        joined: list[Link] = []
        room, end = _SHARE_OF_BUDGET * budget, 0
        forms = list(map(self._on_a_tape, links))
        # So many rows are mostly those of a loop, which is better compiled.
        if sum([form.rows for form in forms if form]) > min(_MOST_ROWS, room / _BYTES_A_ROW):
            return list(links)
        results = (slot for link in links for slot in link.results)
        largest = max([math.prod(self.types[slot][0]) for slot in results], default=0)
        longest = max(_LONGEST, _FOR_EACH_PASSED * largest)
        clock = itertools.accumulate([form.cost if form else 0 for form in forms])
        periods = [time // longest if form else None for form, time in zip(forms, clock)]
        for period, group in itertools.groupby(periods):
            start, end = end, end + len(list(group))
            run = list(links[start:end])
            if period is not None:
                made = [slot for link in run for slot in link.results]
                given = [slot for slot in made if last_use.get(slot, 0) >= end]
                passed = sum([math.prod(self.types[slot][0]) for slot in given])
                gain = sum([form.gain for form in forms[start:end] if form])
                if choosing.repays_joining(gain, passed):
                    run = [self._as_one(run, given)]
                    if (room := room - run[0].block.nbytes) < 0:
                        return list(links)
            joined += run
        return joined

    def _on_a_tape(self, link: Link) -> OnATape | None:
        """What the link would be on a tape, if it can be on one and gains by that."""
        if (form := link.block.on_an_array_tape) is None or form.gain <= 0:
            return None
        if not self._too_large.isdisjoint([*link.inputs, *link.results]):
            return None
        types, chars = self.types, form.floats + "?"
        takes = all(
            types[slot][1].char in chars or slot in self.fixed or number in form.requests
            for number, slot in enumerate(link.inputs)
        )
        # An integer that it gives is a request.
        chars += "i" * bool(link.block.comms)
        return form if takes and all(types[n][1].char in chars for n in link.results) else None

    @cached_property
    def _too_large(self) -> set[int]:
        return {slot for slot, (shape, _) in enumerate(self.types) if not fits_a_row(shape)}

    def _as_one(self, run: list[Link], given: list[int]) -> Link:
        """One link for a run, which fills the slots `given`."""
        read = dict.fromkeys([slot for link in run for slot in link.inputs])
        made = {slot for link in run for slot in link.results}
        taken = [slot for slot in read if slot not in made and slot not in self.fixed]
        inputs, outputs = ([self.types[slot] for slot in slots] for slots in (taken, given))
        writer = Writer(list(map(_in_memory, inputs)), list(map(_in_memory, outputs)))
        values: dict[int, Any] = {
            slot: complex_numbers.entering(writer, x) if dtype.kind == "c" else x
            for slot, x, (_, dtype) in zip(taken, writer.inputs, inputs)
        }
        values |= {slot: np.asarray(self.fixed[slot]) for slot in read if slot in self.fixed}
        for block, operands, results in run:
            values.update(zip(results, block.write(writer, [values[slot] for slot in operands])))
        ends = [
            complex_numbers.leaving(writer, values[slot]) if dtype.kind == "c" else values[slot]
            for slot, (_, dtype) in zip(given, outputs)
        ]
        tape = writer.finish(ends)
        block = ArrayTape(tape, dict(zip(taken, inputs)), dict(zip(given, outputs)), run)
        return Link(block, tuple(taken), given)


def _in_memory(type: tuple[Shape, np.dtype]) -> Shape:
    """The shape of an array as doubles."""
    shape, dtype = type
    return (*shape, 2) if dtype.kind == "c" else shape
