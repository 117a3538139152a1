"""The assembler, which writes one loop for native/fused.cc.

A loop is a list of steps in single assignment. A step's value is its number; all values are
doubles, and have the loop's shape. The native code runs all steps on one *tile* of that shape, and
then on the next, so a *register* holds a tile's worth of one value and stays in the cache.

While steps are added, equal ones become one value, and changes of sign move outward. `finish` then:

1. drops the steps that no write needs, and folds a product into the one sum that reads it;
2. merges the axes that all windows step through as one;
3. finds the *invariant* loads and constants, which are the same in every tile and are run once;
4. gives out registers in one pass, and chooses a tile for which all of them fit the cache;
5. packs it all as 64-bit words: a header, the windows, and the steps with the invariant ones first.

Invariants:

- No rewrite changes a result: a sign moves exactly, and a folded product is still rounded.
- Equal loads are merged, so a loop must not write to an array that it loads from.
- An invariant value keeps its register to the end. Any other gives it up at its last use, so a
  step's result may have the register of one of its operands.
"""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from mpiad import abi
from mpiad.compat.numpy import DATA_FIELD
from mpiad.execute.interpreter.code import Shape, Variable
from mpiad.execute.interpreter.windows import Window, merged
from mpiad.runtime import native

TYPES = list(abi.LOOP_TYPES)  # NumPy's codes for them.
MOST_AXES = 6

_SIZE = attrgetter("size")
_NUMBERS = {name: number for number, name in enumerate(abi.LOOP_OPERATIONS)}
_WRITES = frozenset({"store", "increase", "decrease", "scatter"})
_PRODUCT_PLACES = {"add": (1, 0), "subtract": (1,)}  # The operands that may be a folded product.
_CACHED = 3072  # The doubles that all registers together may have.
_TILES = 128, 512  # The least and the most that each has.
_LONG_ROW = 64  # Such a row is a tile by itself, so a stencil's operands are used where they lie.


class _LoopStep(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    window: Window | None = None
    positions: Window | int = 0  # Or the number of a constant.


class NativeLoop(NamedTuple):
    """A finished loop. `run` takes an array for each of the variables in `arrays`.

    One that it writes to must be in C order and have the variable's type.
    """

    arrays: list[Variable]
    run: Callable[[Iterable[np.ndarray]], None]


class Assembler:
    """Collects the steps of a loop with this shape. Those that give a value return its number."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._steps: list[_LoopStep] = []
        self._values: dict[_LoopStep, int] = {}

    def _value(self, step: _LoopStep) -> int:
        if (value := self._values.setdefault(step, len(self._steps))) == len(self._steps):
            self._steps.append(step)
        return value

    def load(self, window: Window) -> int:
        return self._value(_LoopStep("load", (), window))

    def gather(self, array: Variable, positions: Window) -> int:
        return self._value(_LoopStep("gather", (), self._anywhere(array), positions))

    def constant(self, integer: int) -> int:
        return self._value(_LoopStep("constant", (), None, integer))

    def __call__(self, operation: str, *operands: int) -> int:
        """Add an operation. A change of sign moves outward until a sum takes it up."""
        first, last = self._negated(operands[0]), self._negated(operands[-1])
        if operation == "negative" and first is not None:
            return first
        if operation in ("multiply", "divide") and first is not None:
            return self("negative", self(operation, first, operands[1]))
        if operation in ("add", "subtract") and last is not None:
            return self("subtract" if operation == "add" else "add", operands[0], last)
        if operation == "add" and first is not None:
            return self("subtract", operands[1], first)
        return self._value(_LoopStep(operation, operands))

    def _negated(self, value: int) -> int | None:
        """The value that this one is the negative of, if it is."""
        step = self._steps[value]
        return step.operands[0] if step.operation == "negative" else None

    def store(self, window: Window, value: int) -> None:
        self._steps.append(_LoopStep("store", (value,), window))

    def increase(self, window: Window, value: int) -> None:
        """Add a value to a window. An element that the window shows several times gets the sum."""
        if (negated := self._negated(value)) is None:
            self._steps.append(_LoopStep("increase", (value,), window))
        else:
            self._steps.append(_LoopStep("decrease", (negated,), window))

    def scatter(self, array: Variable, positions: Window, value: int) -> None:
        self._steps.append(_LoopStep("scatter", (value,), self._anywhere(array), positions))

    def _anywhere(self, array: Variable) -> Window:
        return Window(array, 0, (), ()).broadcast(self._shape)

    def finish(self) -> NativeLoop:
        steps = self._needed()
        used = (window for step in steps.values() for window in (step.window, step.positions))
        windows = list(dict.fromkeys([window for window in used if isinstance(window, Window)]))
        arrays = list(dict.fromkeys([window.array for window in windows]))
        if not windows:
            return NativeLoop([], lambda arrays: None)
        axes = merged(self._shape, [window.strides for window in windows])
        axes = [(1, (0,) * len(windows))] * (MOST_AXES - len(axes)) + axes
        lengths = [length for length, _ in axes]
        strides = dict(zip(windows, zip(*[each for _, each in axes])))
        # A tile has whole rows if they are short, and so never moves along the last axis.
        moving_axes = MOST_AXES - (lengths[-1] < _LONG_ROW)

        def is_invariant(step: _LoopStep) -> bool:
            moves = step.window is not None and any(strides[step.window][:moving_axes])
            return step.operation in ("load", "constant") and not moves

        invariant = {value: step for value, step in steps.items() if is_invariant(step)}
        registers = _allocated(steps, list(invariant))
        count = 1 + max(registers.values())
        tile = _tile(lengths[-2], lengths[-1], count)
        words = [*lengths, *tile, count, len(windows), len(steps), len(invariant)]
        for window in windows:
            array = window.array
            words += (
                arrays.index(array),
                TYPES.index(array.dtype.char),
                array.size,
                window.offset,
                *strides[window],
            )
        for value, (operation, operands, part, positions) in (invariant | steps).items():
            given = [registers[operand] for operand in operands] or [0]
            words += _NUMBERS[operation], registers.get(value, 0), *(given * 3)[:3]
            words += [
                windows.index(x) if isinstance(x, Window) else x or 0 for x in (part, positions)
            ]
        return NativeLoop(arrays, _runner(struct.pack(f"{len(words)}q", *words), arrays))

    def _needed(self) -> dict[int, _LoopStep]:
        """The steps that some write needs, by their values and in order.

        A product that only one sum reads becomes a part of that.
        """
        uses = Counter[int]()
        steps: dict[int, _LoopStep] = {}
        for value in reversed(range(len(self._steps))):
            if (step := self._steps[value]).operation in _WRITES or value in uses:
                uses.update(step.operands)
                steps[value] = step
        for value, (operation, operands, _, _) in list(steps.items()):
            for place in _PRODUCT_PLACES.get(operation, ()):
                product = operands[place]
                if uses[product] == 1 and steps[product].operation == "multiply":
                    folded = operands[1 - place], *steps.pop(product).operands
                    steps[value] = _LoopStep(f"{operation}_product", folded)
                    break
        return dict(reversed(steps.items()))


def _allocated(steps: dict[int, _LoopStep], invariant: list[int]) -> dict[int, int]:
    """A register for each value, which is free again after its last use."""
    registers = {value: number for number, value in enumerate(invariant)}
    last = {
        operand: value
        for value, step in steps.items()
        for operand in step.operands
        if operand not in registers
    }
    free: list[int] = []
    count = len(registers)
    for value, step in steps.items():
        free += {registers[operand] for operand in step.operands if last.get(operand) == value}
        if value in last and free:
            registers[value] = free.pop()
        elif value in last:
            registers[value] = count
            count += 1
    return registers


def _tile(rows: int, columns: int, registers: int) -> tuple[int, int]:
    """The rows and columns of a tile: several short rows, or an even part of a long one."""
    most = min(max(_CACHED // registers, _TILES[0]), _TILES[1])
    if columns < _LONG_ROW:
        return min(rows, most // columns), columns
    even = columns / math.ceil(columns / (1.25 * most))
    return 1, min(columns, 8 * math.ceil(even / 8))


def _runner(program: bytes, variables: list[Variable]) -> Callable[[Iterable[np.ndarray]], None]:
    dtypes = [x.dtype for x in variables]
    sizes = [x.size for x in variables]
    count = len(variables)
    orders = "C" * count
    pack = struct.Struct(f"{count}P").pack
    function = native.library().mpiad_fused
    asarray = cast(Any, np.asarray)

    def run(given: Iterable[np.ndarray]) -> None:
        arrays = list(map(asarray, given, dtypes, orders))
        is_fitting = list(map(_SIZE, arrays)) == sizes
        if not (is_fitting and function(program, pack(*map(id, arrays)), count, DATA_FIELD)):
            raise AssertionError("a fused loop was given arrays that it does not fit")

    return run
