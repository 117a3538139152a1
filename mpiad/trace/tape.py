"""The tape: what the program did to tracked data, as operations in single-assignment form."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from mpiad.errors import Site
from mpiad.trace.addresses import have_same_bytes

Type = tuple[tuple[int, ...], np.dtype]

_new = object.__new__


# The reason of the only loss that may have a cotangent, as long as that is negligible.
PRECONDITIONER = (
    "the factors of spilu have no derivative. A preconditioner needs none, but this one is\n"
    "not used only in an iteration that has converged. Iterate further, or use splu."
)


class Loss(NamedTuple):
    """Where a derivative was lost, and a sentence on why."""

    site: Site
    reason: str


class Value:
    """An array or a number at one moment.

    A constant has `data`; any other value is an argument or a node's output.
    """

    __slots__ = ("data", "integers", "is_active", "last_use", "loss", "type")

    def __init__(
        self, type: Type, data: np.ndarray | None = None, integers: tuple[int, ...] | None = None
    ) -> None:
        self.type, self.data = type, data
        # The data of a constant that the compiler should see: a slice's start, a peer, a tag.
        self.integers = integers
        self.loss: Loss | None = None  # Set on a constant that should have had a derivative.
        self.is_active = False  # Known only once the ranks have compared their tapes.
        self.last_use = -1


class Op(NamedTuple):
    """A JAX function and its static keyword arguments."""

    function: Callable[..., Any]
    params: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(function: Callable[..., Any], /, **params: object) -> "Op":
        return Op(function, tuple(params.items()))


class Node:
    """One operation on the tape, with the user's line."""

    __slots__ = ("inputs", "is_active", "op", "outputs", "real", "site")

    def __init__(
        self, op: Op, inputs: Sequence[Value], outputs: Sequence[Value], site: Site
    ) -> None:
        self.op, self.inputs, self.outputs, self.site = op, inputs, outputs, site
        self.is_active = False
        # What the output really was, where that cannot be computed locally.
        self.real: np.ndarray | None = None


class Marker(NamedTuple):
    """The start of an iteration.

    Markers only guide rolling and cutting: any placement gives a right program.
    """

    loop: Hashable
    # Whether the number of iterations is likely to change, even if it is small now.
    is_counted: bool = False


# Belongs to no loop. It stands where the program's path depends on its data.
CUT = Marker(None, True)


class Tape:
    """The entries of one recording, in order, and the constants that they read.

    Work on single numbers collects in an open stretch. Whatever adds another entry settles that
    first, so the order of the entries is the program's.
    """

    def __init__(self) -> None:
        # A list holds the place of a receive's post, whose nodes are known only at its wait.
        self.entries: list[Node | Marker | list[Node]] = []
        self.site = Site("", 0)
        self.refusals: list[tuple[Value, Loss]] = []
        # The work on single numbers that follows the last entry, if there is any.
        self.stretch: Any = None
        self.flat_operations = 0
        self._interned: dict[Hashable, Value] = {}
        self._numbers: dict[tuple[float, type], Value] = {}
        self._snapshots: dict[Hashable, Value] = {}
        self._transposed: dict[Value, Value] = {}

    def add(self, op: Op, inputs: Sequence[Value], *types: Type) -> Node:
        if self.stretch:
            self.settle()
        node = Node(op, inputs, list(map(Value, types)), self.site)
        self.entries.append(node)
        return node

    def emit(self, op: Op, inputs: Sequence[Value], type: Type) -> Value:
        """Add a node with one result, and return that."""
        if self.stretch:
            self.settle()
        # As their constructors would, at half the cost. Nearly every value and node is made here.
        value, node = _new(Value), _new(Node)
        value.type = type
        value.data = value.integers = value.loss = node.real = None
        value.is_active = node.is_active = False
        value.last_use = -1
        node.op = op
        node.inputs = inputs
        node.outputs = (value,)
        node.site = self.site
        self.entries.append(node)
        return value

    def refuse(self, value: Value, reason: str) -> None:
        """Note an error that is due if the value turns out to be active."""
        self.refusals.append((value, Loss(self.site, reason)))

    def mark(self, marker: Marker) -> None:
        if stretch := self.stretch:
            if stretch.is_flat or stretch.takes(marker):
                return
            self.settle()
        if not self.entries or self.entries[-1] != marker:
            self.entries.append(marker)

    def settle(self) -> None:
        """Turn the open stretch into entries."""
        if stretch := self.stretch:
            self.stretch = None
            stretch.close()

    def length(self) -> int:
        """Roughly how many operations have been recorded. Another thread may ask."""
        stretch = self.stretch
        return len(self.entries) + self.flat_operations + (len(stretch.code) // 4 if stretch else 0)

    def position(self) -> int:
        self.settle()
        return len(self.entries)

    def touched_since(self, position: int) -> list[Value]:
        nodes = [
            entry for entry in self.entries[position : self.position()] if isinstance(entry, Node)
        ]
        return [
            value for node in nodes for value in (*node.inputs, *node.outputs) if value.data is None
        ]

    def flattened(self) -> list[Node | Marker]:
        """The entries, with the nodes of each receive's post in their place."""
        self.settle()
        entries: list[Any] = self.entries
        flat: list[Node | Marker] = []
        start = 0
        for place in compress(count(), map(is_, map(type, entries), repeat(list))):
            flat += entries[start:place]
            flat += entries[place]
            start = place + 1
        return flat + entries[start:]

    def integers(self, numbers: tuple[int, ...]) -> Value:
        if (value := self._interned.get(numbers)) is None:
            data = np.array(numbers, np.int64)
            value = self._interned[numbers] = Value((data.shape, data.dtype), data, numbers)
        return value

    def number(self, number: float) -> Value:
        """The constant for one of Python's floats or integers."""
        if (value := self._numbers.get(key := (number, type(number)))) is None:
            value = self.constant(np.asarray(number))
            # A float's zeros of both signs are equal, and no NaN is.
            if type(number) is int or (number and number == number):
                self._numbers[key] = value
        return value

    def constant(self, array: np.ndarray, is_private: bool = False) -> Value:
        """A value with a snapshot of the array.

        Equal snapshots are mostly one value, which lets a loop treat it as invariant. An array that
        `is_private` will never be written to, and needs no copy.
        """
        type = array.shape, array.dtype
        if array.nbytes <= 4096:
            content = type, array.tobytes()
            if (value := self._interned.get(content)) is None:
                value = self._interned[content] = Value(type, np.array(array, order="C"))
            return value
        if array.ndim > 1 and array.flags.f_contiguous and not array.flags.c_contiguous:
            # Its transpose is compared in the order of its memory, which is faster.
            _, stored = self._earlier(array.T)
            if stored:
                if stored not in self._transposed:
                    self._transposed[stored] = Value(type, np.array(array, order="C"))
                return self._transposed[stored]
        hint, value = self._earlier(array)
        if value is None:
            data = np.array(array, order="C", copy=None if is_private else True)
            value = self._snapshots[hint] = Value(type, data)
        self._snapshots[hint, self.site] = value
        return value

    def _earlier(self, array: np.ndarray) -> tuple[Hashable, Value | None]:
        """A hint made of a few of the array's elements, and an equal snapshot if one is found.

        The hint tells most arrays apart. Only the last snapshots that had it, at this line and
        anywhere, are compared in full.
        """
        flat = array if array.ndim == 1 else array.flat
        hint = array.shape, array.dtype, flat[:: array.size // 13 + 1].tobytes()
        at_the_site, anywhere = self._snapshots.get((hint, self.site)), self._snapshots.get(hint)
        for value in (at_the_site,) if anywhere is at_the_site else (at_the_site, anywhere):
            if value is not None and value.data is not None and have_same_bytes(value.data, array):
                return hint, value
        return hint, None
