"""The elementwise instructions that a loop can do, and their slopes.

The slopes behave as those in `interpreter/slopes.py` do. Values are the assembler's numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpiad.execute.interpreter.code import Variable
from mpiad.execute.interpreter.fused.assembly import Assembler
from mpiad.transform import Care


class SlopeInputs(NamedTuple):
    """What a slope may ask for. Each value that it takes has to be kept or computed again."""

    loop: Assembler
    value: Callable[[Variable], int]
    variables: Sequence[Variable]  # The operands, and then the result.
    detail: Any
    care: Care

    def of(self, number: int) -> int:
        """The value of an operand, or with -1 that of the result."""
        return self.value(self.variables[number])

    def watched(self, bar: int, operation: str, *operands: Callable[[], int]) -> int:
        """The cotangent after a step that raises or clears the alarm at a kink."""
        if self.care is not Care.WATCHFUL:
            return bar
        return self.loop(operation, bar, *(get() for get in operands))


# From an operand's number and the result's cotangent to its share.
Slope = Callable[[SlopeInputs, int, int], int]


class Formula(NamedTuple):
    compute: Callable[..., int]  # From the loop and the operands.
    slope: Slope | None = None
    is_singular: bool = False
    is_linear: bool = False

    def value(self, loop: Assembler, *operands: int, detail: Any, is_single: bool) -> int:
        """Compute the result. Single precision is a double that is rounded after each step."""

        def rounded(operation: str, *given: int) -> int:
            exact = loop(operation, *given)
            return loop("single", exact) if is_single else exact

        if self.compute is _power and detail > 0:
            return _power(rounded, operands[0], detail)
        if self.compute is _power:
            return _falling(loop, rounded, operands[0], detail)
        exact = self.compute(loop, *operands)
        return loop("single", exact) if is_single else exact

    def share(self, x: SlopeInputs, number: int, bar: int) -> int:
        """An operand's share of the cotangent, guarded against infinities as the care says."""
        assert self.slope
        part = self.slope(x, number, bar)
        is_singular = self.is_singular or (self.compute is _power and x.detail < 0)
        needs_a_guard = x.care.guards_all or (is_singular and x.care is not Care.WATCHFUL)
        return x.loop("guarded", part, bar) if needs_a_guard and not self.is_linear else part


def _power(loop: Callable[..., int], a: int, times: int) -> int:
    if times == 1:
        return a
    half = _power(loop, a, times // 2)
    square = loop("multiply", half, half)
    return loop("multiply", square, a) if times % 2 else square


def _falling(loop: Assembler, rounded: Callable[..., int], a: int, exponent: int) -> int:
    return rounded("divide", loop.constant(1), _power(rounded, a, -exponent))


def _of_power(x: SlopeInputs, number: int, bar: int) -> int:
    loop, exponent = x.loop, x.loop.constant(x.detail)
    if x.detail > 0:
        lower = _power(loop, x.of(0), x.detail - 1)
        return loop("multiply", bar, loop("multiply", exponent, lower))
    return loop("multiply", loop("divide", bar, x.of(0)), loop("multiply", exponent, x.of(-1)))


def _of_quotient(x: SlopeInputs, number: int, bar: int) -> int:
    if not number:
        return x.loop("divide", bar, x.of(1))
    product = x.loop("multiply", x.watched(bar, "cleared", lambda: x.of(-1)), x.of(-1))
    return x.loop("negative", x.loop("divide", product, x.of(1)))


def _of_square(x: SlopeInputs, number: int, bar: int) -> int:
    half = x.loop("multiply", x.watched(bar, "cleared", lambda: x.of(0)), x.of(0))
    return x.loop("add", half, half)


def _of_root(x: SlopeInputs, number: int, bar: int) -> int:
    loop, y = x.loop, x.of(-1)
    part = loop("divide", bar, loop("add", y, y))
    return loop("where", y, part, loop.constant(0)) if x.care is Care.PINNED else part


def _of_absolute(x: SlopeInputs, number: int, bar: int) -> int:
    bar = x.watched(bar, "alarmed", lambda: x.of(0), lambda: x.loop.constant(0))
    return x.loop("signed", bar, x.of(0))


def _if_larger(x: SlopeInputs, number: int, bar: int) -> int:
    bar = x.watched(bar, "alarmed", lambda: x.of(0), lambda: x.of(1))
    return x.loop("share", bar, x.of(number), x.of(1 - number))


def _if_chosen(x: SlopeInputs, number: int, bar: int) -> int:
    zero = x.loop.constant(0)
    return x.loop("where", x.of(0), *((bar, zero) if number == 1 else (zero, bar)))


def _step(operation: str) -> Callable[..., int]:
    return lambda loop, *operands: loop(operation, *operands)


def _swapped(operation: str) -> Callable[..., int]:
    return lambda loop, a, b: loop(operation, b, a)


# By the kinds of their forms, which are mostly the names of NumPy's functions.
POINTWISE = {
    "absolute": Formula(_step("absolute"), _of_absolute),
    "add": Formula(_step("add"), lambda x, number, bar: bar, is_linear=True),
    "cast": Formula(lambda loop, a: a, lambda x, number, bar: bar, is_linear=True),
    "divide": Formula(_step("divide"), _of_quotient, is_singular=True),
    "integer_power": Formula(_power, _of_power),
    "maximum": Formula(_step("maximum"), _if_larger),
    "minimum": Formula(_step("minimum"), lambda x, number, bar: _if_larger(x, 1 - number, bar)),
    "multiply": Formula(
        _step("multiply"), lambda x, number, bar: x.loop("multiply", bar, x.of(1 - number))
    ),
    "negative": Formula(
        _step("negative"), lambda x, number, bar: x.loop("negative", bar), is_linear=True
    ),
    "sqrt": Formula(_step("sqrt"), _of_root, is_singular=True),
    "square": Formula(lambda loop, a: loop("multiply", a, a), _of_square),
    "subtract": Formula(
        _step("subtract"),
        lambda x, number, bar: x.loop("negative", bar) if number else bar,
        is_linear=True,
    ),
    "where": Formula(_step("where"), _if_chosen, is_linear=True),
    **{name: Formula(_step(name)) for name in ("less", "less_equal", "equal", "not_equal")},
    "greater": Formula(_swapped("less")),
    "greater_equal": Formula(_swapped("less_equal")),
}
