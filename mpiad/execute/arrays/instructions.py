"""The interpreter's instructions as rows of an array tape.

Each function here takes the writer, the instruction and what stands for its operands. Integers are
always constants.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mpiad.abi import SCALAR_OPERATIONS
from mpiad.execute.arrays import complex_numbers
from mpiad.execute.arrays.writing import Operand, Parts, Writer, fits_a_row
from mpiad.execute.interpreter.code import Code, Instruction, Memory
from mpiad.execute.interpreter.windows import Window

_WRITES = "write", "write_part"
_REALS = {"absolute", "imag", "real", "to_pairs"}  # They make real arrays of complex ones.


def can_be_written(code: Code) -> bool:
    """Whether an array tape can do all that the code does."""
    return (
        all(map(_has_a_rule, code.instructions))
        and all(x.dtype.kind in "biu" or x.dtype.char in "dD" for x in code.variables)
        and all(fits_a_row(x.shape) for x in code.variables)
    )


def _has_a_rule(instruction: Instruction) -> bool:
    form, dtype = instruction.form, instruction.result.dtype
    if instruction.message:
        return bool(instruction.message.prepared)
    if not form or dtype.kind in "iu":
        return False
    if form.kind in _WRITES and not fits_a_row(form.detail[0].frame):
        return False
    if instruction.is_complex:
        return complex_numbers.has_a_rule(form.kind) and (dtype.kind == "c" or form.kind in _REALS)
    # NumPy would convert the update on the way.
    return form.kind in _RULES and not (
        instruction.memory is Memory.OVERWRITES and dtype.kind == "b"
    )


def requests_among(code: Code) -> set[int]:
    """The numbers of the inputs that are requests. Other integers have to be constants."""
    waits = [x for x in code.instructions if x.message and not x.message.is_post]
    return {x.operands[0].slot - 1 for x in waits if x.operands[0].slot <= len(code.inputs)}


def written(code: Code, writer: Writer, inputs: Sequence[Any]) -> list[Operand | Parts]:
    """Write the code's rows, and return what stands for its outputs."""
    values: dict[int, Any] = dict(enumerate(inputs, 1)) | code.constants
    has_complex = any(x.dtype.kind == "c" for x in code.variables)
    for instruction in code.instructions:
        slot, shape, _ = instruction.result
        operands = [values.get(x.slot) for x in instruction.operands]
        if instruction.message:
            values[slot] = _message(writer, instruction, *operands[:-1])  # The last is the tape.
        elif 0 in shape:
            values[slot] = writer.zeros(shape)
        else:
            kind = instruction.kind
            if has_complex and instruction.is_complex:
                values[slot] = complex_numbers.written(
                    writer, instruction, _RULES.get(kind), *operands
                )
            else:
                values[slot] = _RULES[kind](writer, instruction, *operands)
    return [values[x.slot] for x in code.outputs]


def _message(writer: Writer, instruction: Instruction, *operands: Any) -> Window | Parts:
    message, (_, shape, dtype) = instruction.message, instruction.result
    assert message
    assert message.prepared
    if not message.is_post:
        if dtype.kind != "c":
            return writer.awaited(operands[0], shape, message.prepared)
        pairs = writer.awaited(operands[0], (*shape, 2), message.prepared)
        return complex_numbers.entering(writer, pairs)
    data, envelope = (operands[0], operands[1:]) if message.sends else (None, operands)
    if data is not None and instruction.operands[0].dtype.kind == "c":
        data = complex_numbers.leaving(writer, data)
    return writer.posted(data, message.prepared, *[tuple(x.tolist()) for x in envelope])


def _detail(instruction: Instruction) -> Any:
    assert instruction.form
    return instruction.form.detail


def _applied(
    operation: str, writer: Writer, instruction: Instruction, *operands: Operand
) -> Window:
    return writer.apply(operation, instruction.result.shape, *operands)


def _swapped(
    operation: str, writer: Writer, instruction: Instruction, *operands: Operand
) -> Window:
    return writer.apply(operation, instruction.result.shape, *operands[::-1])


def _logical(
    operation: str, writer: Writer, instruction: Instruction, *operands: Operand
) -> Window:
    truths = (writer.apply("not_equal", x.shape, x, 0) for x in operands)
    return writer.apply(operation, instruction.result.shape, *truths)


def _guard(
    writer: Writer, _: Instruction, earlier: Operand, x: Operand, outcome: Operand
) -> Window:
    differences = writer.apply("not_equal", x.shape, x, outcome)
    if x.shape:
        differences = writer.reshaped(writer.summed(x.shape, (1,) * len(x.shape), differences), ())
    return writer.apply("less", (), differences, earlier)


def _integer_power(writer: Writer, instruction: Instruction, x: Operand) -> Operand:
    def multiplied(times: int) -> Operand:
        if times == 1:
            return x
        root = multiplied(times // 2)
        # The slope of a square would clear a NaN, and hide the kink of `(x**4) ** 0.25`.
        even = writer.apply("multiply", x.shape, root, root)
        return writer.apply("multiply", x.shape, even, x) if times % 2 else even

    # The slope of a reciprocal would leave the range of floats sooner than that of the power.
    exponent = _detail(instruction)
    return multiplied(exponent) if exponent > 0 else writer.apply("power", x.shape, x, exponent)


def _sum(writer: Writer, instruction: Instruction, *operands: Operand) -> Window:
    """A sum along axes, or that of the products of two arrays."""
    loop = operands[0].shape
    kept = _detail(instruction) or (1,) * len(loop)
    total = writer.summed(loop, kept, *map(writer.window, operands))
    return writer.reshaped(total, instruction.result.shape)


def _matmul(writer: Writer, instruction: Instruction, a: Operand, b: Operand) -> Window:
    rows = a.shape[0] if len(a.shape) == 2 else 1
    depth, columns = b.shape[0], b.shape[1] if len(b.shape) == 2 else 1
    if not depth:
        return writer.zeros(instruction.result.shape)
    factors = writer.reshaped(a, (rows, depth, 1)), writer.reshaped(b, (depth, columns))
    total = writer.summed((rows, depth, columns), (rows, 1, columns), *factors)
    return writer.reshaped(total, instruction.result.shape)


def _box(writer: Writer, instruction: Instruction, x: Operand, starts: np.ndarray) -> Window:
    return writer.boxed(x, _detail(instruction)[0], starts.tolist())


def _write(
    writer: Writer, instruction: Instruction, x: Operand, update: Operand, starts: np.ndarray
) -> Operand:
    if 0 in update.shape:
        return x
    return writer.written(x, update, _detail(instruction)[0], starts.tolist())


def _slice(writer: Writer, instruction: Instruction, x: Operand) -> Window:
    axis, start = _detail(instruction)
    return writer.window(x).sliced(axis, start, instruction.result.shape[axis])


def _transpose(writer: Writer, instruction: Instruction, x: Operand) -> Window:
    x = writer.window(x)
    strides = tuple([x.strides[axis] for axis in _detail(instruction)])
    return x._replace(shape=instruction.result.shape, strides=strides)


def _flip(writer: Writer, instruction: Instruction, x: Operand) -> Window:
    array, offset, shape, strides = writer.window(x)
    steps = list(strides)
    for axis in _detail(instruction):
        offset += (shape[axis] - 1) * steps[axis]
        steps[axis] *= -1
    return Window(array, offset, shape, tuple(steps))


def _joined(writer: Writer, parts: Sequence[Operand], axis: int) -> Window:
    shape, start = parts[0].shape, 0
    whole = writer.new((*shape[:axis], sum([x.shape[axis] for x in parts]), *shape[axis + 1 :]))
    for part in parts:
        writer.fill(whole.sliced(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return whole


def stacked(writer: Writer, items: Sequence[Operand], axis: int) -> Window:
    shape = *items[0].shape[:axis], 1, *items[0].shape[axis:]
    return _joined(writer, [writer.reshaped(x, shape) for x in items], axis)


def _roll(writer: Writer, instruction: Instruction, x: Operand, shifts: np.ndarray) -> Window:
    axes = _detail(instruction)
    x = writer.reshaped(x, (instruction.result.size,) if axes is None else x.shape)
    for shift, axis in np.broadcast(shifts, 0 if axes is None else axes):
        axis, length = int(axis) % len(x.shape), x.shape[int(axis)]
        moved = int(shift) % length
        ends = x.sliced(axis, length - moved, moved), x.sliced(axis, 0, length - moved)
        x = _joined(writer, ends, axis)
    return writer.reshaped(x, instruction.result.shape)


def _scatter(writer: Writer, instruction: Instruction, *operands: Any) -> Window:
    """Sums at positions, in an array or from zero."""
    start = operands[0] if len(operands) == 3 else writer.zeros(instruction.result.shape)
    return writer.scattered(start, operands[-2], operands[-1], adds=True)


# The remainder is left out, since only the interpreter's slope sees its jump.
_ELEMENTWISE = {*SCALAR_OPERATIONS, "equal", "less", "less_equal", "not_equal", "where"}
_RULES: dict[str, Callable[..., Operand]] = {
    **{name: partial(_applied, name) for name in _ELEMENTWISE - {"remainder"}},
    **dict.fromkeys(("box", "part"), _box),
    **dict.fromkeys(_WRITES, _write),
    **dict.fromkeys(("scatter", "add_at"), _scatter),
    "broadcast": lambda writer, each, x: writer.window(x).broadcast(each.result.shape),
    "cast": lambda writer, each, x: writer.window(x),
    "concatenate": lambda writer, each, *parts: _joined(writer, parts, _detail(each)),
    "fabs": partial(_applied, "absolute"),
    "flip": _flip,
    "gather": lambda writer, each, x, positions: writer.picked(x, positions),
    "greater": partial(_swapped, "less"),
    "greater_equal": partial(_swapped, "less_equal"),
    "guard": _guard,
    "integer_power": _integer_power,
    "logical_and": partial(_logical, "minimum"),
    "logical_not": lambda writer, each, x: writer.apply("equal", x.shape, x, 0),
    "logical_or": partial(_logical, "maximum"),
    "matmul": _matmul,
    "put": lambda writer, each, x, update, positions: writer.scattered(x, update, positions, False),
    "reciprocal": lambda writer, each, x: writer.apply("divide", x.shape, 1, x),
    "reshape": lambda writer, each, x: writer.reshaped(x, each.result.shape),
    "roll": _roll,
    "slice": _slice,
    "stack": lambda writer, each, *items: stacked(writer, items, _detail(each)),
    "sum": _sum,
    "to_mask": lambda writer, each, x: writer.apply("not_equal", x.shape, x, 0),
    "transpose": _transpose,
}
