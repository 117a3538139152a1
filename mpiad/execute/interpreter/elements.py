"""A code as operations on single numbers, for `flattening`.

It is run on arrays of slots. An instruction that only moves elements then needs no change and
leaves nothing behind.
"""

import functools
from collections.abc import Callable

import numpy as np

from mpiad.execute.block import ForwardBackward
from mpiad.execute.interpreter import sweeps
from mpiad.execute.interpreter.code import Code, Form, Instruction, Memory
from mpiad.execute.slots import OPERATIONS, Writer

_MOVES = frozenset({"box", "broadcast", "gather", "move", "reshape", "slice", "where", "write"})
_FORMULAS = frozenset({*OPERATIONS, "cast", "integer_power", "matmul", "sum"} - {"remainder"})


def count(code: Code) -> int | None:
    """How many flat operations the code takes.

    None unless all results are doubles that the flat tape can compute.
    """
    total = 0
    for instruction in code.instructions:
        form, operands, result = instruction.form, instruction.operands, instruction.result
        if form is None or result.dtype.char != "d":
            return None
        if any(x.dtype.char in "efFD" for x in operands):
            return None
        if form.kind == "matmul":
            total += 2 * result.size * operands[0].shape[-1]
        elif form.kind == "sum":
            total += sum([x.size for x in operands])
        elif form.kind in _FORMULAS:
            total += result.size
        elif form.kind not in _MOVES:
            return None
    return None if any(x.slot in code.constants for x in code.outputs) else total


def on_slots(code: Code, writer: Writer) -> ForwardBackward:
    """A sweep that writes the code to a flat tape.

    It takes slots for the inexact inputs, and the others as they are.
    """

    def rewritten(instruction: Instruction) -> Instruction:
        form = instruction.form
        assert form
        moves = form.kind in _MOVES
        operands = instruction.operands
        value = instruction.value
        if not moves:
            value = functools.partial(_computed, writer, form, instruction.result.shape)
        are_numbers = [x.slot in code.constants if x.is_inexact else not moves for x in operands]
        if any(are_numbers):
            value = functools.partial(_with_constants, writer, value, are_numbers)
        return instruction._replace(value=value, memory=instruction.memory if moves else Memory.NEW)

    return sweeps.forward_only(code, list(map(rewritten, code.instructions)))


def _with_constants(
    writer: Writer, value: Callable[..., np.ndarray], are_numbers: list[bool], *operands: np.ndarray
) -> np.ndarray:
    pairs = zip(operands, are_numbers)
    return value(*[writer.constant(x) if is_a_number else x for x, is_a_number in pairs])


def _computed(
    writer: Writer, form: Form, shape: tuple[int, ...], *operands: np.ndarray
) -> np.ndarray:
    kind, a, b = form.kind, np.asarray(operands[0]), np.asarray(operands[-1])
    if kind == "cast":
        return a.copy()
    if kind == "integer_power":
        return writer.apply("power", a, writer.constant(form.detail))
    if kind == "matmul":
        rows = a.T.reshape(len(b), *a.shape[:-1], *[1] * (b.ndim - 1))
        columns = b[:, *[None] * (a.ndim - 1)]
        return writer.summed(writer.apply("multiply", rows, columns))
    if kind != "sum":
        return writer.apply(kind, a, b)
    if form.detail is None:
        return writer.summed(writer.apply("multiply", a, b).reshape(-1))
    axes = [axis for axis, (length, left) in enumerate(zip(a.shape, form.detail)) if length != left]
    count = int(np.prod([a.shape[axis] for axis in axes]))
    return writer.summed(np.moveaxis(a, axes, range(len(axes))).reshape(count, *shape))
