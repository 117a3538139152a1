"""Which value on the tape each of the program's real arrays and numbers holds now.

A number or an array is *tracked* if the shadow has a value for it. Whether that value is *active*,
and so depends on the arguments, is known only once the ranks have compared their tapes. All other
data is *passive*, and becomes a constant when a recorded operation reads it. Numbers are known by
identity, and arrays by the buffer that owns their memory.

A *cause* of a thing is a value that is active if any part of the thing is. A *lost* value stands
for a result whose derivative is unknown: it is an error only if the objective depends on it.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import (
    C_DATA,
    SCALAR_TYPES,
    Buffer,
    LentBuffer,
    WindowMemory,
    in_memory_order,
    is_alias,
    lender_id,
    origin,
    words,
)
from mpiad.capture.memory.derived import Lineage
from mpiad.capture.memory.identities import Identities
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.addresses import address, bounds
from mpiad.trace.stretches import Stretch
from mpiad.trace.tape import Op, Tape, Value

# A tracked number, which is kept alive so that no other takes its identity. Then come its value and
# None, or else its slot and the stretch that has the slot.
Scalar: TypeAlias = tuple[object, Any, Stretch | None]

_SPARE_SCALARS = 1 << 12


def _first_overlapping(buffers: Sequence[Buffer], start: int, end: int) -> Buffer | None:
    for buffer in buffers:
        if start < buffer.address + buffer.nbytes and buffer.address < end:
            return buffer
    return None


class Tracking:
    """The tracked numbers, arrays and objects of one recording."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.scalars: dict[int, Scalar] = {}  # By the number's identity.
        self.most_scalars = _SPARE_SCALARS  # Beyond this many, the unused ones are dropped.
        self.tainted = Identities[Value]()  # Opaque objects that were made from tracked data.
        self.jax_arrays = Identities[Value]()  # The tainted whose values are known all the same.
        self.derived = Identities[Lineage]()  # Text and integers that were.
        # The hashes of the keys with tracked data that have been put in a dict or a set.
        self.key_hashes: set[int] = set()
        # For the lines that are about to round by a fine step, the least result that counts as
        # having many digits.
        self.fine_lines: dict[tuple[str, int], float] = {}
        self.has_digits = False  # Whether integers or arrays of text are among the derived.
        self.on_digits: Callable[[], None] = lambda: None
        self.watched: set[int] = set()  # The identities of the owners whose every use is reported.
        self.on_watched: Callable[[ndarray, int], None] = lambda array, owner: None
        self.windows: WindowMemory | None = None  # If the process has any.
        # By their owners' identities. One whose owner has died stays until another array takes its
        # place.
        self._buffers: dict[int, Buffer] = {}
        self._lent: dict[int, list[Buffer]] = {}  # By `lender_id`.

    def find(self, array: ndarray) -> Buffer | None:
        """The buffer of the array's memory, if that is tracked."""
        owner, lender = array.base, None
        if owner is None:
            owner = array
        elif type(owner) is not ndarray or owner.base is not None:
            owner, lender = origin(array)
        if (key := id(owner)) in self.watched:
            self.on_watched(array, key)
        if lender is None:
            buffer = self._buffers.get(key)
            return buffer if buffer is not None and buffer() is owner else None
        if self.windows and (buffer := self.windows.buffer(array)):
            return buffer
        start, end = bounds(owner)
        lent = self.buffers() if is_alias(lender) else self._lent.get(lender_id(lender), ())
        return _first_overlapping(lent, start, end)

    def knows(self, thing: object) -> bool:
        """Whether the thing has a cause. Asking about a number leaves the stretch open."""
        return id(thing) in self.scalars or self.cause(thing) is not None

    def cause(self, thing: object) -> Value | None:
        """A value that all the thing's tracked content depends on, without recording a read."""
        if id(thing) in self.scalars:
            return self.number(thing)
        if type(thing) in SCALAR_TYPES:
            return None
        if self.tape.stretch:
            self.tape.settle()
        return self.peek(thing)

    def peek(self, thing: object) -> Value | None:
        """The cause of anything but a number, less what the open stretch has written."""
        if isinstance(thing, ndarray):
            buffer = self.find(thing)
            if buffer and buffer.transits:
                arrivals = [
                    transit.cause()
                    for transit in buffer.transits
                    if transit.overlap(thing) is not None
                ]
                return self.depend([buffer.value, *arrivals]) if arrivals else buffer.value
            return buffer.value if buffer else None
        if type(thing) is MPI.buffer:  # It may have been made from a bare address.
            return self.at(thing.address, thing.nbytes)
        if isinstance(thing, C_DATA) and (value := self._behind(thing)):
            return value
        if lent := self._lent.get(id(thing)):  # Such as the bytearray behind np.frombuffer.
            values = [buffer.value for buffer in lent]
            return values[0] if len(values) == 1 else self.depend(values)
        return self.tainted.about(thing)

    def _behind(self, thing: Any) -> Value | None:
        """The cause of a ctypes object, which may lie over an array or point into one."""
        if isinstance(thing, ctypes._Pointer):
            return self.at(ctypes.cast(thing, ctypes.c_void_p).value or 0)
        return self.at(ctypes.addressof(thing), ctypes.sizeof(thing))

    def at(self, start: int, nbytes: int = 1) -> Value | None:
        """The value of the buffer that has memory at these addresses."""
        end = start + max(1, nbytes)
        if self.windows and (cause := self.windows.cause(start, end)):
            return cause
        buffer = _first_overlapping(self.buffers(), start, end)
        return buffer.value if buffer else None

    def lends(self, thing: object) -> bool:
        """Whether this is a window's or an array's raw memory, in which `find` knows any view."""
        if type(thing) is memoryview:
            return isinstance(thing.obj, ndarray) or self.lends(thing.obj)
        if not self.windows or not isinstance(thing, MPI.buffer | MPI.Win):
            return False
        memory = thing.tomemory() if isinstance(thing, MPI.Win) else thing
        return self.windows.cause(memory.address, memory.address + memory.nbytes) is not None

    def place(self, array: ndarray) -> Hashable:
        """Which of its owner's elements an array shows."""
        return address(array) - address(origin(array)[0]), array.shape, array.strides

    def is_bits(self, array: ndarray) -> bool:
        """Whether the array shows tracked floats as integers.

        The integer fields of records are no floats.
        """
        return (
            array.dtype.kind in "iu"
            and self.find(array) is not None
            and not origin(array)[0].dtype.names
        )

    def watch_digits(self) -> None:
        """Have the hooks look for integers with a lineage from now on."""
        if not self.has_digits:
            self.has_digits = True
            self.on_digits()

    def number(self, thing: object) -> Value:
        """The value of a tracked number."""
        value: Value
        _, value_or_slot, stretch = self.scalars[id(thing)]
        if stretch is None:
            value = value_or_slot
        else:
            self.tape.settle()
            value = stretch.value(value_or_slot, np.dtype(type(thing)))
        return value

    def track(self, number: object, value: Value) -> None:
        self.scalars[id(number)] = number, value, None

    def track_jax_array(self, array: object, value: Value) -> None:
        """Track one of JAX's arrays. To code that has no rule for those, it is an opaque object."""
        self.jax_arrays.note(array, value)
        self.tainted.note(array, value)

    def forget(self, thing: object) -> None:
        """Take a number, or all the memory that an array's owner has, for passive from now on."""
        self.scalars.pop(id(thing), None)
        if isinstance(thing, ndarray):
            self._buffers.pop(id(origin(thing)[0]), None)

    def add_lent(self, lender: object, buffer: Buffer) -> None:
        """Have arrays over a lender's memory find a buffer. The caller keeps the lender alive."""
        known = self._lent.setdefault(lender_id(lender), [])
        known[:] = [buffer, *(other for other in known if other is not buffer)]

    def forget_lent(self, array: ndarray) -> None:
        """Drop the buffers of the array's lender, whose memory has been freed."""
        self._lent.pop(lender_id(origin(array)[1]), None)

    def forget_unused_scalars(self) -> None:
        """Drop the numbers that only this table still holds. An element loop makes millions."""
        # The last entry has a new float, which shows the reference count of an unused number.
        entries = [*self.scalars.values(), (float(len(self.scalars)),)]
        *counts, unused = map(sys.getrefcount, map(itemgetter(0), entries))
        for entry in compress(entries, map(unused.__ge__, counts)):
            del self.scalars[id(entry[0])]
        self.most_scalars = 2 * len(self.scalars) + _SPARE_SCALARS

    def values(self) -> list[Value]:
        """The values of all tracked arrays and numbers."""
        self.tape.settle()
        return [
            *(buffer.value for buffer in self.buffers()),
            *(self.number(entry[0]) for entry in self.scalars.values()),
        ]

    def buffers(self) -> list[Buffer]:
        """The buffers of all tracked arrays."""
        for key in [key for key, buffer in list(self._buffers.items()) if buffer() is None]:
            self._buffers.pop(key, None)
        return [
            *self._buffers.values(),
            *(buffer for lent in self._lent.values() for buffer in lent),
        ]

    def lose(self, real: object, causes: Sequence[Value], reason: str) -> Value:
        """A lost value for a real result whose derivative is unknown.

        It becomes a plain constant if none of the causes turns out to be active.
        """
        data = np.array(real, order="C")
        node = self.tape.add(Op.of(tape_ops.lost, reason=reason), causes, (data.shape, data.dtype))
        node.real = data
        return node.outputs[0]

    def depend(self, causes: Sequence[Value], label: Hashable = None) -> Value:
        """A value that is active if any of the causes is.

        `label` tells apart things that depend on the same causes in different ways.
        """
        return self.tape.emit(Op.of(tape_ops.dependence, label=label), causes, ((), np.dtype(bool)))

    def obscure(
        self, array: ndarray, causes: Sequence[Value], buffer: Buffer | None = None
    ) -> None:
        """Make the array's buffer unreadable: whatever is read from it from now on is lost."""
        buffer = buffer or self.find(array) or self._allocate(array)
        buffer.value = self.depend(causes)
        buffer.is_readable = False
        buffer.cell_dtype = None
        if origin(array)[0].dtype.kind in "iu":
            self.watch_digits()

    def adopt(self, array: ndarray) -> Buffer | None:
        """Start to track a passive array that is about to get a tracked element.

        Returns None, and does nothing, if the memory is lent or is not a dense array of this dtype.
        """
        owner, lender = origin(array)
        if lender is not None or owner.dtype != array.dtype:
            return None
        if not in_memory_order(owner).flags.c_contiguous:
            return None
        buffer = self._allocate(array)
        buffer.value = self.tape.constant(in_memory_order(owner))
        return buffer

    def track_alone(self, array: ndarray, value: Value) -> None:
        """Track a contiguous array as if it were all of its owner.

        The program must not be able to reach the rest of the owner.
        """
        owner, lender = origin(array)
        if lender is None:
            buffer = self._buffers[id(owner)] = Buffer(owner).cover(array)
            buffer.value = value

    def held(self, array: ndarray) -> Buffer | None:
        """The array's buffer, which is tracked from now on.

        None if its memory may be another array's.
        """
        if (buffer := self.find(array)) is None and not is_alias(origin(array)[1]):
            buffer = self._allocate(array)
            buffer.value = self.tape.constant(words(in_memory_order(origin(array)[0])))
        return buffer

    def _allocate(self, array: ndarray) -> Buffer:
        owner, lender = origin(array)
        if lender is None:
            return self._track(owner)
        buffer = LentBuffer(owner)
        buffer.owner = owner
        self._lent.setdefault(lender_id(lender), []).append(buffer.cover(owner))
        return buffer

    def _track(self, owner: ndarray) -> Buffer:
        buffer = self._buffers[id(owner)] = Buffer(owner).cover(owner)
        return buffer
