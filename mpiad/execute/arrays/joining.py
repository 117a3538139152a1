"""A pass over a replayed chain: each run of blocks that gains by it becomes one array tape."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mpiad.execute import choosing
from mpiad.execute.arrays.tape import ArrayTape
from mpiad.execute.arrays.writing import Operand, Writer
from mpiad.execute.block import Link
from mpiad.transform import Care
from mpiad.typing import Array, Shape

# In all of a chain's tapes. A row and its steps take about so many bytes for good.
_MOST_ROWS, _BYTES_A_ROW = 250_000, 500
_SHARE_OF_BUDGET = 0.5  # For what the tapes keep, in which there can be no checkpoint.


@dataclass
class Joining:
    """The pass over a chain whose slots have these `types`.

    `fixed` has the constants that are the same in every call, by slot.
    """

    types: Sequence[tuple[Shape, np.dtype]]
    is_active: Sequence[bool]
    fixed: Mapping[int, Array]

    def joined(self, links: Sequence[Link], outputs: Sequence[int], budget: float) -> list[Link]:
        """The links, with a tape in the place of each run that gains by it and fits the budget."""
        last_use = {slot: number for number, link in enumerate(links) for slot in link.inputs}
        last_use |= dict.fromkeys(outputs, len(links))
        kept: list[Link] = []
        rows_left, bytes_left, end = _MOST_ROWS, _SHARE_OF_BUDGET * budget, 0
        for is_suited, group in itertools.groupby(links, self._is_suited):
            run = list(group)
            end += len(run)
            if is_suited:
                made = [slot for link in run for slot in link.results]
                given = [slot for slot in made if last_use.get(slot, 0) >= end]
                passed = sum([math.prod(self.types[slot][0]) for slot in given])
                rows, gain = map(sum, zip(*[link.block.on_an_array_tape or (0, 0) for link in run]))
                may_fit = rows <= min(rows_left, bytes_left / _BYTES_A_ROW)
                if may_fit and choosing.repays_joining(gain, passed):
                    link = self._as_one(run, given)
                    if (size := rows * _BYTES_A_ROW + self._bytes_kept(link)) <= bytes_left:
                        run = [link]
                        rows_left -= rows
                        bytes_left -= size
            kept += run
        return kept

    def _is_suited(self, link: Link) -> bool:
        types, fixed = self.types, self.fixed
        return (
            link.block.on_an_array_tape is not None
            and all(types[slot][1].char in "d?" for slot in link.results)
            and all(types[slot][1].char in "d?" or slot in fixed for slot in link.inputs)
        )

    def _as_one(self, run: list[Link], given: list[int]) -> Link:
        """One link for a run, which fills the slots `given`."""
        read = dict.fromkeys([slot for link in run for slot in link.inputs])
        made = {slot for link in run for slot in link.results}
        taken = [slot for slot in read if slot not in made and slot not in self.fixed]
        inputs, outputs = ([self.types[slot][0] for slot in slots] for slots in (taken, given))
        writer = Writer(inputs, outputs)
        values: dict[int, Operand] = dict(zip(taken, writer.inputs))
        values |= {slot: np.asarray(self.fixed[slot]) for slot in read if slot in self.fixed}
        for block, operands, results in run:
            values.update(zip(results, block.write(writer, [values[slot] for slot in operands])))
        tape = writer.finish([values[slot] for slot in given])
        block = ArrayTape(tape, inputs, [self.types[slot][1] for slot in given])
        return Link(block, tuple(taken), given)

    def _bytes_kept(self, link: Link) -> int:
        """The most that a tape's sweep can keep. Its plan is the usual one, and is used again."""
        flags = (tuple([self.is_active[n] for n in slots]) for slots in (link.inputs, link.results))
        return link.block.forward_backward(next(flags), next(flags), Care.WATCHFUL).residual_bytes
