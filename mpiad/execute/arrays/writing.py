"""Writing the rows of an array tape, whose form `native/array_rows.h` describes.

An array is stood for by a window of a *buffer*. Masks are buffers of zeros and ones.

A block's values never change, but the tape writes in place. So each write makes a new *version* of
its buffer, and a window belongs to one version. If a window is read after its version has been
overwritten, a copy of it is inserted just before that write. The common case, in which nothing
looks back, then copies nothing and needs no analysis.

An operation on only inputs and constants is *invariant*, and so is one on its results. It is
written once, however many passes of a loop repeat it.
"""

import array
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mpiad.abi import ARRAY_AXES, ARRAY_OPERATIONS
from mpiad.execute.interpreter.code import Variable
from mpiad.execute.interpreter.parts import StridedBox
from mpiad.execute.interpreter.windows import Window
from mpiad.typing import Shape

# What stands for a block's input or result. An array is a constant of the tape.
Operand = Window | np.ndarray

_Prepared = Callable[..., tuple[bytes, bytes]]  # As in a `PostOrWait`.

_NUMBERS = {name: number for number, name in enumerate(ARRAY_OPERATIONS)}
_DOUBLE = np.dtype(float)
_STRIDED = -1  # In place of the start of a view's positions in the table.
_LARGEST = 2**31 - 1  # Doubles in a buffer, since the table has 32 bits for a position.


def fits_a_row(shape: Shape) -> bool:
    """Whether a row can name such an array, even a complex one with an axis for its parts."""
    return len(shape) < ARRAY_AXES and 2 * math.prod(shape) <= _LARGEST


class Parts(NamedTuple):
    """What stands for a complex array. See `complex_numbers`."""

    real: Window
    imag: Window


class WrittenTape(NamedTuple):
    rows: np.ndarray
    sizes: np.ndarray  # Of the buffers.
    table: np.ndarray  # Positions, and the code of flat tapes.
    calls: np.ndarray  # Those of posts and waits.
    constants: np.ndarray


class Writer:
    """A tape that is being written, which has inputs and outputs of these shapes."""

    def __init__(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> None:
        self._sizes: list[int] = []  # By buffer.
        self._buffers: list[int] = []  # By version, which is the slot of a window's array.
        # The rows. Each write begins a new part, so that copies can be put before it.
        self._parts = [array.array("q")]
        self._overwritten: dict[int, array.array[int]] = {}  # By version, the part before that.
        self._copies: dict[Window, Window] = {}
        self._table = array.array("i")
        self._calls = array.array("q")
        self._prepared: dict[Hashable, list[int]] = {}  # Where a message's two calls start.
        self._constants = array.array("d", [0])
        # Constants, by their identity or a number's bytes. The array is held to keep its identity.
        self._known: dict[int | bytes, tuple[ArrayLike, Window]] = {}
        self._tabled: dict[Hashable, tuple[np.ndarray, int]] = {}  # Likewise, positions.
        self._results: dict[Hashable, Window] = {}  # Those of invariant operations.
        self._zero = self.new(())
        self._known[self._constants.tobytes()] = 0, self._zero
        self.inputs = list(map(self.new, inputs))
        self._outputs = list(map(self.new, outputs))
        self._invariant = set(range(len(self._sizes)))  # Versions. They are never overwritten.

    def finish(self, results: Sequence[Operand]) -> WrittenTape:
        for output, result in zip(self._outputs, results):
            self.fill(output, result)
        rows = np.frombuffer(b"".join(self._parts), np.int64)
        table, constants = np.array(self._table, np.int32), np.array(self._constants)
        sizes, calls = np.array(self._sizes, np.int64), np.array(self._calls, np.int64)
        return WrittenTape(rows, sizes, table, calls, constants)

    def new(self, shape: Shape) -> Window:
        """A buffer whose elements have no values yet."""
        self._buffers.append(len(self._sizes))
        self._sizes.append(math.prod(shape))
        return Window.whole(Variable(len(self._buffers) - 1, shape, _DOUBLE))

    def zeros(self, shape: Shape) -> Window:
        return self._zero.broadcast(shape)

    def is_zero(self, x: Window) -> bool:
        return (x.array.slot, x.offset) == (self._zero.array.slot, 0)

    def window(self, x: Window | ArrayLike) -> Window:
        """The window itself, or that of a constant."""
        if isinstance(x, Window):
            return x
        numbers = np.asarray(x)
        key = id(x) if numbers.ndim else numbers.astype(float).tobytes()
        if key not in self._known:
            dense = Window.whole(Variable(self._zero.array.slot, numbers.shape, _DOUBLE))
            self._known[key] = x, dense._replace(offset=len(self._constants))
            self._constants.frombytes(numbers.astype(float).tobytes())
        return self._known[key][1]

    def reshaped(self, x: Operand, shape: Shape) -> Window:
        x = self.window(x)
        if x.shape == shape:
            return x
        return x.reshaped(shape) or self.reshaped(self._copied(x), shape)

    def boxed(self, x: Operand, box: StridedBox, starts: Sequence[int]) -> Window:
        """A box of `x`, with the box's own shape."""
        return self.reshaped(self.reshaped(x, box.frame).cut(box, starts), box.shape)

    def apply(self, operation: str, shape: Shape, *operands: Window | ArrayLike) -> Window:
        """An elementwise operation, whose operands broadcast to this shape."""
        windows = list(map(self.window, operands))
        if not self._invariant.issuperset([x.array.slot for x in windows]):
            return self._computed(operation, shape, *windows)
        if (result := self._results.get(key := (operation, shape, *windows))) is None:
            result = self._results[key] = self._computed(operation, shape, *windows)
            self._invariant.add(result.array.slot)
        return result

    def _computed(self, operation: str, shape: Shape, *operands: Window) -> Window:
        """An elementwise operation, with a buffer of its own."""
        result = self.new(shape)
        self._add(operation, shape, result, *map(self._current, operands))
        return result

    def _copied(self, x: Window) -> Window:
        return self._computed("given", x.shape, x)

    def fill(self, part: Window, source: Operand) -> None:
        """Give a part of a new buffer its first values."""
        if 0 not in part.shape:  # The offset of an empty window may lie outside its buffer.
            self._add("given", part.shape, part, self._current(self.window(source)))

    def summed(self, loop: Shape, kept: Shape, *factors: Window) -> Window:
        """The sum of one or two factors' products over `loop`, along the axes that `kept` has not.

        The factors broadcast to `loop`, and `kept` is the result's shape, with ones for those axes.
        """
        if 0 in loop:
            return self.zeros(kept)
        result = self.new(kept)
        operation = "sum" if len(factors) == 1 else "contract"
        self._add(operation, loop, result, *map(self._current, factors))
        return result

    def written(
        self, x: Operand, update: Operand, box: StridedBox, starts: Sequence[int]
    ) -> Window:
        """`x` with a box replaced."""
        x = self.window(x)
        whole = self._writable(self.reshaped(x, box.frame))
        part = whole.cut(box, starts)
        source = self._source(self.reshaped(update, part.shape), whole)
        after = self._next_version(whole)
        self._add("write", part.shape, part, source)
        return self.reshaped(after, x.shape)

    def picked(self, x: Operand, positions: ArrayLike) -> Window:
        """The elements at these positions of the flattened `x`."""
        positions = np.asarray(positions)
        result = self.new((positions.size,))
        self.pick(result, None, x, positions)
        return self.reshaped(result, positions.shape)

    def pick(self, new: Window, places: ArrayLike | None, x: Operand, positions: ArrayLike) -> None:
        """Give a new buffer such elements, in order or at some places."""
        self._add_pick("pick", new, places, self._current(self.window(x)), positions)

    def scattered(self, x: Operand, update: Operand, positions: ArrayLike, adds: bool) -> Window:
        """`x` with the update written or added at these positions."""
        positions, update = np.asarray(positions), self.window(update)
        if not positions.size:
            return self.window(x)
        whole = self._writable(self.window(x))
        terms = self.reshaped(update.broadcast(positions.shape), (positions.size,))
        source = self._source(terms, whole)
        after = self._next_version(whole)
        self._add_pick("add_at" if adds else "put", whole, positions, source, None)
        return after

    def run_flat_tape(self, slots: Window, code: np.ndarray) -> None:
        """Fill in a new buffer, in which the given slots have their values."""
        view = self._buffers[slots.array.slot], 0, self._in_table(code), 1
        self._parts[-1].extend((_NUMBERS["flat_tape"], 1, 1, len(code), *view))

    def posted(self, data: Operand | None, prepared: _Prepared, *envelope: Shape) -> Window:
        """Post a message that sends this data, or none, and return its request."""
        request = self.new(())
        copy = self._zero if data is None or 0 in data.shape else self._copied(self.window(data))
        self._add_message("post", request, copy, prepared, envelope)
        return request

    def awaited(self, request: Operand, shape: Shape, prepared: _Prepared) -> Window:
        """Wait for a request, and return what it brings."""
        data = self.new(shape)
        self._add_message("wait", data, self.window(request), prepared, ())
        return data

    def _add_message(
        self,
        row: str,
        result: Window,
        operand: Window,
        prepared: _Prepared,
        envelope: Sequence[Shape],
    ) -> None:
        if (starts := self._prepared.get(key := (prepared, *envelope))) is None:
            starts = self._prepared[key] = []
            for call in prepared(*envelope):
                starts.append(len(self._calls))
                self._calls.frombytes(call)
        words = [_NUMBERS[row], 0, 2]
        for view, start in zip((result, operand), starts):
            words += self._buffers[view.array.slot], view.offset, start
        self._parts[-1].extend(words)

    def _add(self, operation: str, shape: Shape, *views: Window) -> None:
        self._parts[-1].extend(self._row(operation, shape, views))

    def _row(self, operation: str, shape: Shape, views: Sequence[Window]) -> list[int]:
        if 0 in shape:
            return []
        words = [_NUMBERS[operation], len(shape), len(views), *shape]
        for version, offset, _, strides in views:
            words += self._buffers[version.slot], offset, _STRIDED
            words += itertools.repeat(0, len(shape) - len(strides))
            words += strides
        return words

    def _add_pick(
        self,
        operation: str,
        result: Window,
        places: ArrayLike | None,
        source: Window,
        positions: ArrayLike | None,
    ) -> None:
        if not (count := np.size(np.asarray(places if positions is None else positions))):
            return
        words = [_NUMBERS[operation], 1, 2, count]
        for view, chosen in ((result, places), (source, positions)):
            words += self._buffers[view.array.slot], view.offset
            if chosen is None:
                words += _STRIDED, view.strides[0]
            else:
                words += self._positions(view, np.asarray(chosen)), 0
        self._parts[-1].extend(words)

    def _positions(self, x: Window, chosen: np.ndarray) -> int:
        """Where the table has the offsets of these positions in `x`."""
        if (key := (id(chosen), x.shape, x.strides)) not in self._tabled:
            self._tabled[key] = chosen, self._in_table(_offsets(x, chosen.ravel()))
        return self._tabled[key][1]

    def _in_table(self, integers: np.ndarray) -> int:
        self._table.frombytes(integers.astype(np.int32).tobytes())
        return len(self._table) - integers.size

    def _current(self, x: Window) -> Window:
        """A window that has the values of `x` now."""
        given = x
        while (before := self._overwritten.get(x.array.slot)) is not None:
            if x not in self._copies:
                distinct = tuple([n if stride else 1 for n, stride in zip(x.shape, x.strides)])
                copy = self.new(distinct)
                before.extend(self._row("given", distinct, (copy, x)))
                self._copies[x] = copy._replace(shape=x.shape)
            x = self._copies[given] = self._copies[x]
        return x

    def _writable(self, x: Window) -> Window:
        """A window with the values of `x`, which is all of a buffer that may be overwritten."""
        x = self._current(x)
        distinct = math.prod([n for n, stride in zip(x.shape, x.strides) if stride])
        is_whole = distinct == math.prod(x.shape) == self._sizes[self._buffers[x.array.slot]]
        return x if is_whole and x.array.slot not in self._invariant else self._copied(x)

    def _source(self, update: Window, target: Window) -> Window:
        """A window with the update's values, in another buffer than the one that it goes to."""
        update = self._current(update)
        is_apart = update.array.slot != target.array.slot
        return update if is_apart else self._copied(update)

    def _next_version(self, x: Window) -> Window:
        """Begin a write to the buffer of `x`, and return that window as it is afterwards."""
        self._overwritten[x.array.slot] = self._parts[-1]
        self._parts.append(array.array("q"))
        self._buffers.append(self._buffers[x.array.slot])
        return x._replace(array=x.array._replace(slot=len(self._buffers) - 1))


def _offsets(x: Window, positions: np.ndarray) -> np.ndarray:
    """Where these positions of the flattened `x` are. A negative one counts from the end."""
    positions = positions.astype(np.int64) % math.prod(x.shape)
    if x.is_dense:
        return positions
    return np.dot(x.strides, np.unravel_index(positions, x.shape))  # type: ignore[no-any-return]
