"""The elementwise instructions that a loop can do, and their slopes, which behave as those in
`slopes` do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpiad.execute.interpreter.code import Variable
from mpiad.execute.interpreter.fused.assembly import Assembly
from mpiad.transform import Care


class Operands(NamedTuple):
    """What a slope may ask for. Each value that it takes has to be kept or computed again."""

    loop: Assembly
    value: Callable[[Variable], int]
    variables: Sequence[Variable]  # The operands, and then the result.
    detail: Any
    care: Care

    def of(self, number: int) -> int:
        return self.value(self.variables[number])

    def watched(self, bar: int, operation: str, *operands: Callable[[], int]) -> int:
        """The cotangent after a step that raises or clears the alarm at a kink."""
        return (
            self.loop(operation, bar, *(get() for get in operands))
            if self.care is Care.WATCHFUL
            else bar
        )


# From an operand's number and the result's cotangent to its share.
Slope = Callable[[Operands, int, int], int]


class Formula(NamedTuple):
    compute: Callable[..., int]  # From the loop and the operands.
    slope: Slope | None = None
    is_singular: bool = False
    is_linear: bool = False

    def value(self, loop: Assembly, *operands: int, detail: Any, is_single: bool) -> int:
        """Rounding a double after each operation gives just what single precision does."""

        def rounded(*step: Any) -> int:
            return loop("single", loop(*step)) if is_single else loop(*step)

        if self.compute is _power:
            return (
                _power(rounded, operands[0], detail)
                if detail > 0
                else _falling(loop, rounded, operands[0], detail)
            )
        exact = self.compute(loop, *operands)
        return loop("single", exact) if is_single else exact

    def share(self, x: Operands, number: int, bar: int) -> int:
        assert self.slope
        part, care = self.slope(x, number, bar), x.care
        is_singular = self.is_singular or (self.compute is _power and x.detail < 0)
        is_guarded = not self.is_linear and (
            care.guards_all or (is_singular and care is not Care.WATCHFUL)
        )
        return x.loop("guarded", part, bar) if is_guarded else part


def _power(loop: Callable[..., int], a: int, times: int) -> int:
    if times == 1:
        return a
    half = _power(loop, a, times // 2)
    return (
        loop("multiply", loop("multiply", half, half), a)
        if times % 2
        else loop("multiply", half, half)
    )


def _falling(loop: Assembly, rounded: Callable[..., int], a: int, exponent: int) -> int:
    return rounded("divide", loop.constant(1), _power(rounded, a, -exponent))


def _of_power(x: Operands, number: int, bar: int) -> int:
    loop, exponent = x.loop, x.loop.constant(x.detail)
    if x.detail > 0:
        return loop(
            "multiply", bar, loop("multiply", exponent, _power(loop, x.of(0), x.detail - 1))
        )
    return loop("multiply", loop("divide", bar, x.of(0)), loop("multiply", exponent, x.of(-1)))


def _of_quotient(x: Operands, number: int, bar: int) -> int:
    if not number:
        return x.loop("divide", bar, x.of(1))
    product = x.loop("multiply", x.watched(bar, "cleared", lambda: x.of(-1)), x.of(-1))
    return x.loop("negative", x.loop("divide", product, x.of(1)))


def _of_square(x: Operands, number: int, bar: int) -> int:
    half = x.loop("multiply", x.watched(bar, "cleared", lambda: x.of(0)), x.of(0))
    return x.loop("add", half, half)


def _of_root(x: Operands, number: int, bar: int) -> int:
    loop, y = x.loop, x.of(-1)
    part = loop("divide", bar, loop("add", y, y))
    return loop("where", y, part, loop.constant(0)) if x.care is Care.PINNED else part


def _of_absolute(x: Operands, number: int, bar: int) -> int:
    return x.loop(
        "signed", x.watched(bar, "alarmed", lambda: x.of(0), lambda: x.loop.constant(0)), x.of(0)
    )


def _if_larger(x: Operands, number: int, bar: int) -> int:
    return x.loop(
        "share",
        x.watched(bar, "alarmed", lambda: x.of(0), lambda: x.of(1)),
        x.of(number),
        x.of(1 - number),
    )


def _if_chosen(x: Operands, number: int, bar: int) -> int:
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
