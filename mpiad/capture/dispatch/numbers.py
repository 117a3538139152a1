"""The short way from work on single real numbers, or on one element, to the open stretch.

Element loops spend all their time here, so an operation makes no node. It appends four integers to
the stretch's code: the operation, the slots of its two operands, and its site. Its result's *slot*
is its position in that code, and the shadow's table of numbers holds the slot until the stretch is
settled.

A method that returns None or False has done nothing, and the caller goes the general way.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import float32, ndarray

from mpiad.abi import SCALAR_OPERATIONS as OPERATIONS
from mpiad.capture.decisions.log import Decisions, Source
from mpiad.capture.memory.buffers import Buffer
from mpiad.capture.memory.shadow import Shadow
from mpiad.capture.memory.tracking import Scalar
from mpiad.execute import Decision
from mpiad.trace.addresses import address
from mpiad.trace.stretches import DOUBLE, SINGLE, DecisionPart, Stretch
from mpiad.trace.tape import CUT
from mpiad.typing import UserFunction

Real: TypeAlias = float | np.floating | np.integer

FLOATS = frozenset({float, np.float64, float32})
_INTEGERS = frozenset({int, np.int64, np.int32})
REALS = FLOATS | _INTEGERS | {bool}
_DTYPES = frozenset(map(np.dtype, "fd"))
_ADD, _DIVIDE, _POWER, _SQUARE = map(OPERATIONS.index, ("add", "divide", "power", "square"))
_REMAINDER = OPERATIONS.index("remainder")
_FEW = 8  # More numbers than this are not worth compiling for.

_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "mod": "remainder",
    "pow": "power",
    "neg": "negative",
}
# By the name of an operator's hook.
OPERATORS = {
    prefix + hook: OPERATIONS.index(name)
    for hook, name in _OPERATORS.items()
    for prefix in ("", "i")
}

_IN_MATH = {"power": "pow", "absolute": "fabs"}  # The names that differ from NumPy's.
_IN_MATH |= {name: f"a{name[3:]}" for name in OPERATIONS if name[:3] == "arc"}
# For each function, its operation and the number of its arguments. The remainder of `math` is
# another one.
FUNCTIONS: dict[object, tuple[int, int]] = {
    function: (number, getattr(np, name).nin)
    for number, name in enumerate(OPERATIONS[2:], 2)
    for function in (getattr(np, name), getattr(math, _IN_MATH.get(name, name), None))
    if function not in (None, math.remainder)
}
FUNCTIONS |= {
    abs: FUNCTIONS[np.absolute],
    np.fabs: FUNCTIONS[np.absolute],
    pow: FUNCTIONS[np.power],
}
FUNCTIONS |= {operator.add: FUNCTIONS[np.add], operator.mul: FUNCTIONS[np.multiply]}
# The result of each of these is one of its arguments, or has no derivative.
DECISIONS: frozenset[object] = frozenset(
    {max, min, int, bool, round, math.floor, math.ceil, math.isnan, math.isinf, math.isfinite}
    | {np.floor, np.ceil, np.rint, np.sign, np.isnan, np.isinf, np.isfinite}
)
_COMPARISONS: dict[object, str] = {
    getattr(operator, name): name for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_COMPARISONS[bool] = "ne"
_ORDERINGS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
# NumPy's name for each decision that one node can make again.
_TESTS: dict[object, str] = {getattr(operator, hook): name for hook, name in _ORDERINGS.items()}
_TESTS |= {
    getattr(module, name): name for module in (np, math) for name in ("isnan", "isinf", "isfinite")
}
_ROUNDINGS: dict[object, str] = {
    getattr(module, name): name for module in (np, math) for name in ("floor", "ceil")
}
_ROUNDINGS[int] = "trunc"
_NEAREST: frozenset[object] = frozenset({round, np.rint})
_QUOTIENTS: frozenset[object] = frozenset({operator.floordiv, operator.ifloordiv})
_EXTREMES: dict[object, int] = {max: OPERATIONS.index("maximum"), min: OPERATIONS.index("minimum")}
CONVERSIONS: frozenset[object] = FLOATS
# What an operation may raise for some values and not for others. A program that catches one has
# taken a branch.
FAILURES = (ArithmeticError, ValueError, RuntimeError, Warning)


class Numbers:
    """Records work on single numbers into the tape's open stretch, which it opens if need be."""

    def __init__(self, shadow: Shadow, decisions: Decisions, keeps_guards: bool) -> None:
        self._shadow = shadow
        self._tape = shadow.tape
        self._table = shadow.scalars
        self._decisions = decisions
        self._keeps_guards = keeps_guards

    def computed(self, operation: int, result: object, a: Real, b: Real, site: int) -> bool:
        """Note that `result` is the operation on two numbers, or on one that is given twice."""
        table = self._table
        first, second = table.get(id(a)), table.get(id(b))
        if first is None and second is None:
            return True
        if (kind := type(result)) not in FLOATS:
            return False
        if operation == _REMAINDER and not result:
            return False  # It is about to wrap around, which the general way notes.
        if operation == _POWER and second is None:
            if b == 0:
                return True
            if b == 2:
                operation, b, second = _SQUARE, a, first
        stretch = self._tape.stretch or self._open()
        x = first[1] if first and first[2] is stretch else self._slot(stretch, a, first, site)
        y = second[1] if second and second[2] is stretch else self._slot(stretch, b, second, site)
        code = stretch.code
        slot = len(code) >> 2
        code += (operation, x, y, site)
        if kind is float32:
            slot = stretch.add(SINGLE, slot, slot, site)
        table[id(result)] = result, slot, stretch
        if len(table) > self._shadow.most_scalars:
            self._shadow.forget_unused_scalars()
        return True

    def decided(self, function: UserFunction, operands: tuple[Any, ...], site: int) -> Any:
        """Call a function of numbers on whose result the program's path may depend."""
        result = function(*operands)
        stretch, table = self._tape.stretch, self._table
        if table.keys().isdisjoint(map(id, operands)):
            return result
        if (tested := self._decisions.tested) is not None:
            tested += map(self._source, operands)
        if name := _COMPARISONS.get(function):
            a, b = operands if operands[1:] else (*operands, 0)
            if a is not b:
                self._decisions.numbers(name, a, b, result, site, self._source)
            elif a != a:
                self._decisions.nan(self._source(a), site)
        elif function in _TESTS and operands[0] != operands[0]:
            self._decisions.nan(self._source(operands[0]), site)
        elif function in _ROUNDINGS and result == operands[0] and math.isfinite(result):
            source = self._source(operands[0])
            self._decisions.rounded_number(_ROUNDINGS[function], result, result, source, site)
        elif function in _NEAREST and math.isfinite(result) and abs(result - operands[0]) == 0.5:
            source = self._source(operands[0])
            self._decisions.rounded_number("rint", operands[0], result, source, site)
        elif function in _QUOTIENTS and result * operands[1] == operands[0]:
            self.computed(_DIVIDE, quotient := result * 1.0, operands[0], operands[1], site)
            self._decisions.rounded_number("floor", result, result, self._source(quotient), site)
            stretch = self._tape.stretch
        elif function in (max, min):
            tied = {id(x): x for x in operands if x == result}
            if len(tied) > 1:
                result = self._either(function, list(tied.values()), result, site)
                stretch = self._tape.stretch
                operands = (result, *(x for x in operands if x != result))
                if not operands[1:]:
                    return result
        if stretch and stretch.is_flat and not self._keeps_guards:
            return result
        if self._keeps_guards:
            stretch = stretch or self._open()
            slots = [self._narrowed(stretch, x, table.get(id(x)), False, site) for x in operands]
            chosen = None
            if function in (max, min):
                chosen = next(slot for slot, x in zip(slots, operands) if x is result)
            stretch.decisions.append(Decision(function, slots, result, chosen))
            tests = None if stretch.is_flat else _as_tests(function, operands, slots, result, site)
            if tests:
                stretch.note(*tests)
                return result
        if stretch:
            stretch.is_flat = True
        else:
            self._tape.mark(CUT)
        return result

    def _either(self, function: UserFunction, tied: list[Real], result: Real, site: int) -> Real:
        """The `max` or `min` of equal numbers. Which of them it is stays open, as for arrays."""
        if self._table.keys().isdisjoint(map(id, tied)):
            return result
        kind = type(result) if type(result) in FLOATS else float
        result, *others = tied
        for other in others:
            following = kind(result) * 1.0  # A new object.
            self.computed(_EXTREMES[function], following, result, other, site)
            result = following
        return result

    def _source(self, number: Real) -> Source:
        if (entry := self._table.get(id(number))) is None:
            return None
        return entry[1] if entry[2] is None else (entry[2], entry[1])

    def converted(self, result: object, source: Real, site: int) -> None:
        """Note that `result` is the number `source`, perhaps in another precision."""
        if (entry := self._table.get(id(source))) and result is not source:
            stretch = self._tape.stretch or self._open()
            slot = self._narrowed(stretch, source, entry, type(result) is float32, site)
            self._table[id(result)] = result, slot, stretch

    def summed(self, result: object, addends: Sequence[Real], site: int) -> None:
        self._expect(len(addends))
        total: Real = 0.0
        for addend in addends:
            following = total + addend
            self.computed(_ADD, following, total, addend, site)
            total = following
        self.converted(result, total, site)

    def packed(self, nested: Any, site: int) -> ndarray | None:
        """The array of a nested sequence of many numbers, if stretches have made some of them."""
        numbers = nested
        while numbers and {list, tuple}.issuperset(map(type, numbers)):
            numbers = [number for row in numbers for number in row]
        if len(numbers) <= _FEW or not REALS.issuperset(map(type, numbers)):
            return None
        if not any(entry and entry[2] for entry in map(self._table.get, map(id, numbers))):
            return None
        try:
            array = np.array(nested)
        except ValueError:
            return None
        if array.dtype not in _DTYPES:
            return None
        self._expect(len(numbers))
        flat = array.reshape(-1)
        for position, number in enumerate(numbers):
            self.write(flat, position, number, site)
        return array

    def call(
        self, function: UserFunction, otherwise: Callable[[], UserFunction], site: int
    ) -> UserFunction:
        """What to call in place of a function of the tables above.

        `otherwise()` is what to call for arrays.
        """

        def watched(*args: Any, **kwargs: object) -> object:
            shadow = self._shadow
            if shadow.has_digits and not shadow.derived.keys().isdisjoint(map(id, args)):
                return otherwise()(*args, **kwargs)
            are_numbers = args and not kwargs and REALS.issuperset(map(type, args))
            if not are_numbers or _is_special(function, args):
                return otherwise()(*args, **kwargs)
            try:
                if function in DECISIONS:
                    return self.decided(function, args, site)
                result = function(*args)
            except FAILURES:
                pass  # The general way fails again, and notes it.
            else:
                if function in CONVERSIONS:
                    self.converted(result, args[0], site)
                    return result
                operation, count = FUNCTIONS[function]
                if len(args) == count and self.computed(operation, result, args[0], args[-1], site):
                    return result
            return otherwise()(*args)

        return watched

    def read(self, array: ndarray, buffer: Buffer, key: Any, site: int) -> Any:
        """`array[key]`, if that is one element."""
        position = _position(array, buffer, key)
        if position is None or (buffer.transits and _is_awaited(buffer, position)):
            return None
        result = array[key]
        stretch = self._tape.stretch or self._open()
        if (cells := stretch.cells.get(buffer)) is None:
            cells = stretch.cells[buffer] = {}
        if (slot := cells.get(position)) is None:
            slot = cells[position] = stretch.load(buffer.value, position, site)
        if slot not in stretch.constants:
            self._table[id(result)] = result, slot, stretch
            if len(self._table) > self._shadow.most_scalars:
                self._shadow.forget_unused_scalars()
        return result

    def write(self, array: ndarray, key: Any, number: Real, site: int) -> bool:
        """Do `array[key] = number`, if that is one element."""
        entry, buffer = self._table.get(id(number)), self._shadow.find(array)
        if buffer is None and entry is None:
            array[key] = number
            return True
        if buffer is None and array.dtype in _DTYPES:
            buffer = self._shadow.adopt(array)
        if buffer is None or (position := _position(array, buffer, key)) is None:
            return False
        if buffer.transits and _is_awaited(buffer, position):
            return False
        array[key] = number
        stretch = self._tape.stretch or self._open()
        if entry is None:
            slot = stretch.constant(array[key], site)
        else:
            slot = self._narrowed(stretch, number, entry, array.itemsize == 4, site)
        stretch.write(buffer, position, slot, site)
        buffer.writes += 1
        return True

    def _expect(self, count: int) -> None:
        """Keep the stretch flat, for the scalar tape, if many numbers are about to join it."""
        if count > _FEW:
            (self._tape.stretch or self._open()).is_flat = True

    def _open(self) -> Stretch:
        stretch = self._tape.stretch = Stretch(self._tape)
        return stretch

    def _slot(self, stretch: Stretch, number: Any, entry: Scalar | None, site: int) -> int:
        """A new slot for a number that the stretch does not have yet."""
        if entry is None:
            return stretch.constant(number, site)
        _, value, earlier = entry
        return stretch.load(earlier.value(value, DOUBLE) if earlier else value, 0, site)

    def _narrowed(
        self, stretch: Stretch, number: Real, entry: Scalar | None, is_single: bool, site: int
    ) -> int:
        """The number's slot, rounded to single precision if that is asked for."""
        if entry and entry[2] is stretch:
            slot: int = entry[1]
        else:
            slot = self._slot(stretch, number, entry, site)
        if is_single and type(number) is not float32:
            return stretch.add(SINGLE, slot, slot, site)
        return slot


def _as_tests(
    function: object, operands: Sequence[Real], slots: list[int], result: Real, site: int
) -> list[DecisionPart] | None:
    """What nodes have to find for the decision to come out the same. None if they cannot tell."""
    if float32 in map(type, operands) or any(x != x for x in operands):
        return None
    if function in _TESTS:
        return [DecisionPart(_TESTS[function], slots, bool(result), site)]
    if function in _ROUNDINGS and len(slots) == 1:
        return [DecisionPart(_ROUNDINGS[function], slots, float(result), site)]
    if function is not min and function is not max:
        return None
    # Python keeps what it has, unless a later number is strictly better.
    name = "less" if function is min else "greater"
    chosen = [x is result for x in operands].index(True)
    earlier = [DecisionPart(name, (slots[chosen], slot), True, site) for slot in slots[:chosen]]
    later = [DecisionPart(name, (slot, slots[chosen]), False, site) for slot in slots[chosen + 1 :]]
    return earlier + later


def _is_special(function: object, args: tuple[object, ...]) -> bool:
    """Whether a call that is mostly a plain decision has to go the general way."""
    return (function is round and len(args) > 1) or (function is np.sign and args[0] == 0)


def _is_awaited(buffer: Buffer, position: int) -> bool:
    return any(transit.covers(position) for transit in buffer.transits)


def _position(array: ndarray, buffer: Buffer, key: Any) -> int | None:
    """The position in its buffer of the element that the key picks, if it picks one."""
    strides = array.strides
    if array.dtype is not buffer.cell_dtype:
        return None
    if type(key) is int and len(strides) == 1 and key >= 0:
        offset = key * strides[0]
    elif type(key) is not tuple:
        return _position(array, buffer, (key,))
    elif (
        len(key) == 2 == len(strides)
        and type(i := key[0]) is int is type(j := key[1])
        and i >= 0 <= j
    ):
        offset = i * strides[0] + j * strides[1]  # As below, for the commonest case.
    elif len(key) != len(strides):
        return None
    else:
        offset = axis = 0
        for index in key:
            if type(index) is not int:
                if type(index) not in _INTEGERS:
                    return None
                index = int(index)
            offset += (index if index >= 0 else index + array.shape[axis]) * strides[axis]
            axis += 1  # noqa: RUF100, SIM113
    if array.base is None:
        return offset // array.itemsize
    position, misalignment = divmod(offset + address(array) - buffer.address, array.itemsize)
    return None if misalignment else position
