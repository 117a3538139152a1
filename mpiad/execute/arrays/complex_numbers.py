"""Complex arrays on an array tape, which has only real ones. Each is its two `Parts`.

The cotangents of those are the true partial derivatives. Outside the tape, that of the imaginary
part has the other sign, as in JAX. So that part is *mirrored* wherever a complex array enters or
leaves: its value is copied, and its cotangent is negated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpiad.execute.arrays.writing import Operand, Parts, Writer
from mpiad.execute.interpreter.code import MOVES, Instruction
from mpiad.execute.interpreter.windows import Window

Rule = Callable[..., Any]  # Writes an instruction on real arrays.

_MOVES = {*MOVES, "add_at", "box", "broadcast", "gather", "reshape", "scatter", "slice", "where"}
_SUMS = {"add", "negative", "subtract"}
_PRODUCTS = {"matmul", "multiply", "sum"}


def entering(writer: Writer, pairs: Window) -> Parts:
    """The complex array that has this memory."""
    real, imag = _of_pairs(writer, pairs)
    return Parts(real, writer.apply("mirror", imag.shape, imag))


def leaving(writer: Writer, z: Parts | Operand) -> Window:
    """The memory of a complex array."""
    real, imag = _parts(writer, z)
    return _as_pairs(writer, Parts(real, writer.apply("mirror", imag.shape, imag)))


def has_a_rule(kind: str) -> bool:
    return kind == "write" or any(kind in kinds for kinds in (_MOVES, _SUMS, _PRODUCTS, _OWN))


def written(writer: Writer, instruction: Instruction, rule: Rule | None, *operands: Any) -> Any:
    """Write an instruction that takes or gives a complex array, and has this rule for real ones."""
    kind = instruction.kind
    if kind in _OWN:
        x = operands[0]
        return _OWN[kind](writer, x if kind == "from_pairs" else _parts(writer, x))
    assert rule

    def real_rule(*parts: Operand) -> Window:
        return writer.window(rule(writer, instruction, *parts))

    if kind in _PRODUCTS and len(operands) == 2:
        a, b = (_parts(writer, x) for x in operands)
        return _product(writer, real_rule, a, b, instruction.result.shape)
    # A move also has positions or a mask, which serve both parts.
    is_arithmetic = kind in _SUMS or kind in _PRODUCTS
    both = [
        _parts(writer, x) if is_arithmetic or variable.is_inexact else (x, x)
        for x, variable in zip(operands, instruction.operands)
    ]
    return Parts(*[real_rule(*parts) for parts in zip(*both)])


def _parts(writer: Writer, x: Parts | Operand) -> Parts:
    if isinstance(x, Parts):
        return x
    if isinstance(x, np.ndarray) and x.dtype.kind == "c":
        return Parts(writer.window(x.real), writer.window(x.imag))
    return Parts(writer.window(x), writer.zeros(x.shape))


def _product(
    writer: Writer, times: Callable[..., Window], a: Parts, b: Parts, shape: tuple[int, ...]
) -> Parts:
    """A product of any kind. The terms of a factor that is real or imaginary are left out."""

    def combined(operation: str, *factors: tuple[Window, Window]) -> Window:
        first, second = (None if any(map(writer.is_zero, x)) else times(*x) for x in factors)
        if second is None:
            return first or writer.zeros(shape)
        if first is None and operation == "add":
            return second
        return writer.apply(operation, shape, first or 0, second)

    real = combined("subtract", (a.real, b.real), (a.imag, b.imag))
    return Parts(real, combined("add", (a.real, b.imag), (a.imag, b.real)))


def _of_pairs(writer: Writer, pairs: Operand) -> Parts:
    array, offset, shape, strides = writer.window(pairs)
    real = Window(array, offset, shape[:-1], strides[:-1])
    return Parts(real, real._replace(offset=offset + strides[-1]))


def _as_pairs(writer: Writer, z: Parts) -> Window:
    pairs = writer.new((*z.real.shape, 2))
    for place, part in zip(_of_pairs(writer, pairs), z):
        writer.fill(place, part)
    return pairs


def _square(writer: Writer, z: Parts) -> Parts:
    shape = z.real.shape
    real, imag = (writer.apply("square", shape, part) for part in z)
    half = writer.apply("multiply", shape, *z)
    return Parts(
        writer.apply("subtract", shape, real, imag), writer.apply("add", shape, half, half)
    )


def _exp(writer: Writer, z: Parts) -> Parts:
    shape = z.real.shape
    turns = [writer.apply(name, shape, z.imag) for name in ("cos", "sin")]
    if writer.is_zero(z.real):
        return Parts(*turns)
    size = writer.apply("exp", shape, z.real)
    return Parts(*[writer.apply("multiply", shape, size, x) for x in turns])


# The instructions that are not the same as on real arrays.
_OWN: dict[str, Callable[[Writer, Any], Parts | Window]] = {
    "absolute": lambda writer, z: writer.apply("hypot", z.real.shape, *z),
    "conjugate": lambda writer, z: Parts(z.real, writer.apply("negative", z.real.shape, z.imag)),
    "exp": _exp,
    "from_pairs": _of_pairs,
    "imag": lambda writer, z: z.imag,
    "real": lambda writer, z: z.real,
    "square": _square,
    "to_complex": lambda writer, z: z,
    "to_pairs": _as_pairs,
}
