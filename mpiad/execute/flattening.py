"""A pass over a replayed chain: a run of blocks on short arrays becomes one flat tape.

Each pass of a loop over a triangle has new shapes, so nothing that is compiled for one serves the
next, and NumPy spends its time being called. On a flat tape of single numbers an element costs a
few nanoseconds, and a slice costs nothing.

The tape is written by running the blocks once on arrays of its slots instead of numbers.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from mpiad.execute import choosing
from mpiad.execute.block import Link
from mpiad.execute.running import ForwardRun, PlannedCall
from mpiad.execute.scalars import Load, Scalars, Store
from mpiad.execute.slots import Writer
from mpiad.typing import Array, Shape

# In all of a chain's flat tapes. Each takes 12 bytes for good, and 16 in a call.
_MOST_ROWS = 4_000_000
_BYTES_A_ROW = 32  # Of the budget, which leaves most of it to the other blocks.

Type = tuple[Shape, np.dtype]


def flattened(
    links: Sequence[Link],
    types: Sequence[Type],
    outputs: Sequence[int],
    fixed: Mapping[int, Array],
    budget: float,
) -> list[Link]:
    """The links, with one flat tape in the place of each run that gains by it.

    `fixed` has the integers and masks that are the same in every call, by slot.
    """
    last_use = {slot: number for number, link in enumerate(links) for slot in link.inputs}
    last_use |= dict.fromkeys(outputs, len(links))

    def is_suited(link: Link) -> bool:
        if (size := link.block.as_elements) is None or choosing.gain_by_flattening(*size) <= 0:
            return False
        gives_doubles = all(types[slot][1].char == "d" for slot in link.results)
        takes_doubles = all(types[slot][1].char == "d" or slot in fixed for slot in link.inputs)
        return gives_doubles and takes_doubles

    kept: list[Link] = []
    room = min(_MOST_ROWS, budget / _BYTES_A_ROW)
    end = 0
    for is_a_candidate, group in itertools.groupby(links, is_suited):
        run = list(group)
        end += len(run)
        if is_a_candidate and len(run) > 1:
            made = [slot for link in run for slot in link.results]
            taken = list({slot for link in run for slot in link.inputs}.difference(made))
            given = [slot for slot in made if last_use.get(slot, 0) >= end]
            passed = sum([math.prod(types[slot][0]) for slot in (*taken, *given)])
            rows, calls = map(sum, zip(*[link.block.as_elements or (0, 0) for link in run]))
            if rows + passed <= room and choosing.repays_flattening(rows + passed, calls):
                run = [_as_one(run, types, taken, given, fixed)]
                room -= rows + passed
        kept += run
    return kept


def _as_one(
    run: list[Link],
    types: Sequence[Type],
    taken: list[int],
    given: list[int],
    fixed: Mapping[int, Array],
) -> Link:
    """One link for a run, which reads the slots `taken` and fills those `given`."""
    writer = Writer()
    made = [slot for link in run for slot in link.results]
    number = {slot: n for n, slot in enumerate([*taken, *made])}.__getitem__
    sweeps = {block: block.on_slots(writer) for block in {link.block for link in run}}
    steps = []
    used = set(map(number, given))
    for block, operands, results in reversed(run):
        inputs = list(map(number, operands))
        dying = [slot for slot in inputs if slot not in used]
        steps.append(PlannedCall(sweeps[block], inputs, list(map(number, results)), dying))
        used.update(inputs)
    starts = {slot: writer.given(types[slot][0]) for slot in taken if slot not in fixed}
    own_types = [types[slot] for slot in (*taken, *made)]
    sweep = ForwardRun(steps[::-1], own_types, list(map(number, given)))
    ends = sweep.outputs(0, [starts[slot] if slot in starts else fixed[slot] for slot in taken])
    code, constants, slots = writer.finish(list(map(np.asarray, ends)))
    loads = []
    for slot, start in starts.items():
        own = slots[start.ravel()]
        positions = np.flatnonzero(own >= 0)
        loads.append(Load(*types[slot], own[positions], positions))
    stores = [Store(np.dtype(float), np.asarray(slots[end])) for end in ends]
    return Link(Scalars(code, constants, loads, stores), tuple(starts), given)
