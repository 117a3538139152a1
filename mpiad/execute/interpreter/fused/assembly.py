"""Writing one loop for native/fused.cc.

Values are numbered, are all doubles, and have the loop's shape.
"""

import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from mpiad import abi
from mpiad.execute.interpreter.code import Shape, Variable
from mpiad.execute.interpreter.fused.windows import Window, merged
from mpiad.runtime import native

TYPES = list(abi.LOOP_TYPES)  # NumPy's codes for them.
MOST_AXES = 6

_NUMBERS = {name: number for number, name in enumerate(abi.LOOP_OPERATIONS)}
_WRITES = frozenset({"store", "increase", "decrease", "scatter"})
_CACHED = 3072  # The doubles that all registers together may have.
_TILES = 128, 512  # The least and the most that each has.
_LONG_ROW = 64  # Such a row is a tile by itself, so a stencil's operands are used where they lie.


class _Step(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    window: Window | None = None
    positions: Window | int = 0  # Or the number of a constant.


class Loop(NamedTuple):
    """`run` takes an array for each variable.

    One that it writes to must be in C order and have the variable's type.
    """

    arrays: list[Variable]
    run: Callable[[Sequence[Any]], None]


class Assembly:
    """Equal steps are one value, and those that nothing writes out are dropped."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._steps: list[_Step] = []
        self._values: dict[_Step, int] = {}

    def _value(self, step: _Step) -> int:
        if (value := self._values.setdefault(step, len(self._steps))) == len(self._steps):
            self._steps.append(step)
        return value

    def load(self, window: Window) -> int:
        return self._value(_Step("load", (), window))

    def gather(self, array: Variable, positions: Window) -> int:
        return self._value(_Step("gather", (), self._anywhere(array), positions))

    def constant(self, integer: int) -> int:
        return self._value(_Step("constant", (), None, integer))

    def __call__(self, operation: str, *operands: int) -> int:
        """A change of sign moves outward until a sum or a difference takes it up."""
        first, last = self._negated(operands[0]), self._negated(operands[-1])
        if operation == "negative" and first is not None:
            return first
        if operation in ("multiply", "divide") and first is not None:
            return self("negative", self(operation, first, operands[1]))
        if operation in ("add", "subtract") and last is not None:
            return self("subtract" if operation == "add" else "add", operands[0], last)
        if operation == "add" and first is not None:
            return self("subtract", operands[1], first)
        return self._value(_Step(operation, operands))

    def _negated(self, value: int) -> int | None:
        step = self._steps[value]
        return step.operands[0] if step.operation == "negative" else None

    def store(self, window: Window, value: int) -> None:
        self._steps.append(_Step("store", (value,), window))

    def increase(self, window: Window, value: int) -> None:
        """A window that shows an element several times gets the sum."""
        negated = self._negated(value)
        self._steps.append(
            _Step("increase", (value,), window)
            if negated is None
            else _Step("decrease", (negated,), window)
        )

    def scatter(self, array: Variable, positions: Window, value: int) -> None:
        self._steps.append(_Step("scatter", (value,), self._anywhere(array), positions))

    def _anywhere(self, array: Variable) -> Window:
        return Window(array, 0, (), ()).broadcast(self._shape)

    def finish(self) -> Loop:
        steps = self._needed()
        used = (window for step in steps.values() for window in (step.window, step.positions))
        windows = list(dict.fromkeys([window for window in used if isinstance(window, Window)]))
        arrays = list(dict.fromkeys([window.array for window in windows]))
        if not windows:
            return Loop([], lambda arrays: None)
        axes = merged(self._shape, [window.strides for window in windows])
        axes = [(1, (0,) * len(windows))] * (MOST_AXES - len(axes)) + axes
        lengths, strides = (
            [length for length, _ in axes],
            dict(zip(windows, zip(*[each for _, each in axes]))),
        )

        def is_invariant(step: _Step) -> bool:
            """A tile has whole rows if they are short."""
            moves = step.window is not None and any(
                strides[step.window][: MOST_AXES - (lengths[-1] < _LONG_ROW)]
            )
            return step.operation in ("load", "constant") and not moves

        invariant = {value: step for value, step in steps.items() if is_invariant(step)}
        registers = _allocated(steps, list(invariant))
        count = 1 + max(registers.values())
        words = [
            *lengths,
            *_tile(lengths[-2], lengths[-1], count),
            count,
            len(windows),
            len(steps),
            len(invariant),
        ]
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
        return Loop(arrays, _runner(struct.pack(f"{len(words)}q", *words), arrays))

    def _needed(self) -> dict[int, _Step]:
        """By their values, in order. A product that only a sum reads becomes a part of it."""
        uses, steps = Counter[int](), dict[int, _Step]()
        for value in reversed(range(len(self._steps))):
            if (step := self._steps[value]).operation in _WRITES or value in uses:
                uses.update(step.operands)
                steps[value] = step
        for value, (operation, operands, _, _) in list(steps.items()):
            for place in (1, 0) if operation == "add" else (1,) if operation == "subtract" else ():
                if uses[product := operands[place]] == 1 and steps[product].operation == "multiply":
                    steps[value] = _Step(
                        f"{operation}_product", (operands[1 - place], *steps.pop(product).operands)
                    )
                    break
        return dict(reversed(steps.items()))


def _allocated(steps: dict[int, _Step], invariant: list[int]) -> dict[int, int]:
    """A register for each value, which is free again after its last use."""
    registers = {value: number for number, value in enumerate(invariant)}
    last = {
        operand: value
        for value, step in steps.items()
        for operand in step.operands
        if operand not in registers
    }
    free, count = list[int](), len(registers)
    for value, step in steps.items():
        free += {registers[operand] for operand in step.operands if last.get(operand) == value}
        if value in last:
            registers[value], count = (free.pop(), count) if free else (count, count + 1)
    return registers


def _tile(rows: int, columns: int, registers: int) -> tuple[int, int]:
    most = min(max(_CACHED // registers, _TILES[0]), _TILES[1])
    if columns < _LONG_ROW:
        return min(rows, most // columns), columns
    even = columns / math.ceil(columns / (1.25 * most))
    return 1, min(columns, 8 * math.ceil(even / 8))


def _runner(program: bytes, variables: list[Variable]) -> Callable[[Sequence[Any]], None]:
    dtypes, sizes = [x.dtype for x in variables], [x.size for x in variables]
    orders, count, pack = "C" * len(sizes), len(sizes), struct.Struct(f"{len(sizes)}P").pack
    function, asarray = native.library().mpiad_fused, cast(Any, np.asarray)

    def run(given: Sequence[Any]) -> None:
        arrays = list(map(asarray, given, dtypes, orders))
        is_fitting = [array.size for array in arrays] == sizes
        if not (is_fitting and function(program, pack(*map(id, arrays)), count, native.DATA_FIELD)):
            raise AssertionError("a fused loop was given arrays that it does not fit")

    return run
