"""Stretches of work on single real numbers, kept as three integers an operation.

A stretch is *open* while the program adds to it, and is closed at the next work on arrays. If it
has been a whole iteration of a loop, is long, or has branched in a way that no node can guard, it
stays *flat*: one node, which `execute/scalars.py` runs. Otherwise it is a line or two between array
operations, and is *expanded* into ordinary nodes, which XLA can fuse with those and which roll up
with their loop.

Operation n makes *slot* n. A *given* slot is a constant or an element that was loaded. While a
stretch is open, writes to arrays are only noted, and a later read finds the slot that was written.
The arrays get their new values when it closes.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple, NoReturn, Protocol

import jax.numpy as jnp
import numpy as np

from mpiad.abi import SCALAR_OPERATIONS as OPERATIONS
from mpiad.errors import Site
from mpiad.execute import Decision, Load, Scalars, Store
from mpiad.trace import regions, tape_ops
from mpiad.trace.sites import SITES
from mpiad.trace.tape import CUT, Marker, Node, Op, Tape, Value
from mpiad.typing import Shape

GIVEN, SINGLE = OPERATIONS.index("given"), OPERATIONS.index("single")
DOUBLE, _FLOAT = np.dtype(float), np.dtype(np.float32)
_GUARD = Op(tape_ops.guard)
_LONGEST_EXPANDED = 64


class Cells(Protocol):
    """An array's memory, whose elements a stretch reads and writes.

    `value` is what it holds before and after.
    """

    value: Value

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


class DecisionPart(NamedTuple):
    """A part of a decision: NumPy's function of this name, of some slots, and what it gave."""

    name: str
    slots: Sequence[int]
    outcome: bool | float
    site: int


class Stretch:
    """One stretch, open or closed."""

    def __init__(self, tape: Tape) -> None:
        # While open, a flat list with four numbers a slot: the operation, its two operands and the
        # number of its site. Once flat, an array with a row of the first three for each slot.
        self.code: Any = []
        self.constants: dict[int, float] = {}
        # The slots of the elements that were read or written, by buffer and position.
        self.cells: dict[Cells, dict[int, int]] = {}
        self.decisions: list[Decision] = []
        self.is_flat = False
        self._tape = tape
        # If it starts an iteration: each marker that it has met, with the length of the code at
        # that time.
        self._markers = {entry: 0 for entry in tape.entries[-1:] if type(entry) is Marker}
        self._interned: dict[float, int] = {}
        self._loads: dict[Value, dict[int, int]] = {}  # The slots of loads, by position.
        self._writes: dict[Cells, dict[int, int]] = {}  # The sites of writes, by position.
        self._stores: list[Store] = []
        self._values: dict[tuple[int, np.dtype], Value] = {}
        # The outputs of its node, once it has been closed flat.
        self._results: list[Value] | None = None
        # Tests and markers, by the last slot before them.
        self._between: dict[int, list[DecisionPart | Marker]] = {}
        self._constant_sites: list[int] = []

    def add(self, operation: int, first: int, second: int, site: int) -> int:
        self.code += (operation, first, second, site)
        return (len(self.code) >> 2) - 1

    def constant(self, number: float, site: int) -> int:
        if (slot := self._interned.get(number)) is None:
            slot = self._given(site)
            self.constants[slot] = float(number)
            if number:  # Zeros of both signs are equal.
                self._interned[number] = slot
        return slot

    def load(self, value: Value, position: int, site: int) -> int:
        if (slots := self._loads.get(value)) is None:
            slots = self._loads[value] = {}
        if (slot := slots.get(position)) is None:
            slot = slots[position] = self._given(site)
        return slot

    def write(self, buffer: Cells, position: int, slot: int, site: int) -> None:
        if buffer not in self._writes:
            self._writes[buffer] = {}
            self.cells.setdefault(buffer, {})
        self._writes[buffer][position] = site
        self.cells[buffer][position] = slot

    def note(self, *events: DecisionPart | Marker) -> None:
        """Remember tests and markers, which go on the tape here unless the stretch stays flat."""
        self._between.setdefault((len(self.code) >> 2) - 1, []).extend(events)

    def takes(self, marker: Marker) -> bool:
        """Whether the stretch goes on past the start of an iteration.

        It does if it began one itself, to see whether a whole iteration has no work on arrays.
        """
        if self._markers:
            self.is_flat = self._markers.setdefault(marker, len(self.code)) < len(self.code)
            self.note(marker)
        return bool(self._markers)

    def _given(self, site: int) -> int:
        slot = len(self.code) >> 2
        self.code += (GIVEN, slot, slot, site)
        return slot

    def close(self) -> None:
        site = self._tape.site
        if self.is_flat or len(self.code) > 4 * _LONGEST_EXPANDED:
            self.is_flat = True
            self._flatten()
        else:
            self._expand()
        self._tape.site = site
        self.cells, self._writes, self._interned, self._between = {}, {}, {}, {}
        if self.is_flat:
            del self._tape  # The tape refers to it now, and a cycle would outlive the recording.

    def value(self, slot: int, dtype: np.dtype) -> Value:
        """The tape's value for a slot of a closed stretch."""
        if (value := self._values.get((slot, dtype))) is None:
            if self._results is None:
                value = self._converted(self._values[slot, DOUBLE], dtype)
            else:
                value = self._result(Store(dtype, slot), ())
            self._values[slot, dtype] = value
        return value

    def row(self, slots: list[int]) -> Value:
        """A vector of several slots of a closed, flat stretch, or a number for one."""
        if len(slots) == 1:
            return self._result(Store(DOUBLE, slots[0]), ())
        return self._result(Store(DOUBLE, slots), (len(slots),))

    def written(self, buffer: Cells) -> list[int]:
        """The slots that an open stretch has stored in the buffer."""
        return [self.cells[buffer][position] for position in list(self._writes.get(buffer, ()))]

    def results(self) -> dict[Value, int]:
        """The slot of each value that a closed stretch has given so far."""
        return {value: slot for (slot, _), value in self._values.items()}

    def definition(self, slot: int) -> tuple[int, int, int] | tuple[Value, int] | float:
        """What a slot is: an operation and its operands, a value and a position, or a constant."""
        operation, first, second = (
            self.code[4 * slot : 4 * slot + 3] if self._results is None else self.code[slot]
        )
        if operation != GIVEN:
            return int(operation), int(first), int(second)
        loads = (
            (value, at)
            for value, slots in self._loads.items()
            for at in reversed(slots)
            if slots[at] == slot
        )
        return self.constants[slot] if slot in self.constants else next(loads)

    def block(self, is_needed: Sequence[bool] | None = None) -> Scalars:
        """The block of a flat stretch, with all its results or with those that are needed."""
        loads = [
            Load(*value.type, list(slots.values()), list(slots))
            for value, slots in self._loads.items()
        ]
        stores = self._stores if is_needed is None else list(compress(self._stores, is_needed))
        return Scalars(self.code, self.constants, loads, stores)

    def captured(self) -> Iterator[tuple[Site, np.ndarray]]:
        """The constants of a flat stretch, each with the line that used it first."""
        for site, number in zip(self._constant_sites, self.constants.values()):
            yield SITES[site], np.array(number)

    def _flatten(self) -> None:
        for buffer in self._writes:
            self._loads.setdefault(buffer.value, {})
        self._tape.site = SITES[self.code[3]]
        self._constant_sites = [self.code[4 * slot + 3] for slot in self.constants]
        self.code = np.fromiter(self.code, np.int32, len(self.code)).reshape(-1, 4)[:, :3].copy()
        self._tape.flat_operations += len(self.code)
        node = self._tape.add(Op.of(flat, stretch=self), list(self._loads))
        node.outputs = self._results = []
        if self.decisions:
            slots = [slot for decision in self.decisions for slot in decision.slots]
            true = np.array(True)
            holds = self._result(Store(true.dtype, slots, decisions=self.decisions), ())
            self._tape.add(_GUARD, (holds, self._tape.constant(true)))
        self._tape.mark(CUT)
        for buffer, written in self._writes.items():
            slots = [self.cells[buffer][position] for position in written]
            store = Store(buffer.dtype, slots, node.inputs.index(buffer.value), list(written))
            buffer.value = self._result(store, buffer.shape)

    def _result(self, store: Store, shape: tuple[int, ...]) -> Value:
        assert self._results is not None
        self._stores.append(store)
        self._results.append(value := Value((shape, store.dtype)))
        return value

    def _expand(self) -> None:
        tape = self._tape
        values: list[Value] = []  # For each slot, in double precision.
        loaded = {
            slot: (value, at) for value, slots in self._loads.items() for at, slot in slots.items()
        }
        for slot, (operation, first, second, site) in enumerate(zip(*[iter(self.code)] * 4)):
            tape.site = SITES[site]
            if slot in self.constants:
                value = tape.number(self.constants[slot])
            elif operation == GIVEN:
                value = self._element(*loaded[slot])
            elif operation == SINGLE:
                value = self._converted(values[first], _FLOAT)
            else:
                name = OPERATIONS[operation]
                operands = (values[first], values[second])[: getattr(np, name).nin]
                value = tape.emit(_in_doubles(name), operands, ((), DOUBLE))
            self._values.setdefault((slot, value.type[1]), value)
            value = self._values[slot, DOUBLE] = self._converted(value, DOUBLE)
            values.append(value)
            for event in self._between.get(slot, ()):
                if isinstance(event, Marker):
                    tape.mark(event)
                    continue
                tape.site = SITES[event.site]
                expected = tape.constant(np.array(event.outcome))
                tested = [values[each] for each in event.slots]
                found = tape.emit(_in_doubles(event.name), tested, expected.type)
                tape.add(_GUARD, (found, expected))
        for buffer, written in self._writes.items():
            for position, site in written.items():
                tape.site = SITES[site]
                region = _cell(buffer.shape, position)
                value = self.value(self.cells[buffer][position], buffer.dtype)
                operands = buffer.value, value, tape.integers(region.starts)
                buffer.value = (
                    tape.emit(region.write, operands, buffer.value.type) if buffer.shape else value
                )

    def _element(self, array: Value, position: int) -> Value:
        shape, dtype = array.type
        if not shape:
            return array
        region = _cell(shape, position)
        starts = self._tape.integers(region.starts)
        return self._tape.emit(region.read, (array, starts), ((), dtype))

    def _converted(self, value: Value, dtype: np.dtype) -> Value:
        if value.type[1] == dtype:
            return value
        convert = Op.of(tape_ops.convert, shape=(), dtype=dtype)
        return self._tape.emit(convert, (value,), ((), dtype))


@functools.cache
def _in_doubles(name: str) -> Op:
    return Op.of(tape_ops.elementwise, apply=getattr(jnp, name), dtype=DOUBLE)


def _cell(shape: Shape, position: int) -> regions.Region:
    region = regions.resolve(shape, position, (), ())
    assert region, "one element is always a box"
    return region


def flat(*inputs: object, stretch: Stretch) -> NoReturn:
    """Marks the node of a flat stretch. Each of its results depends on only some of its inputs."""
    raise AssertionError("a flat stretch is a block of its own, and is never staged")


def stretch_of(node: Node) -> Stretch | None:
    return node.op.params[0][1] if node.op.function is flat else None
