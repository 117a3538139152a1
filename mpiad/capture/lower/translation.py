"""From a body's steps to code for the interpreter.

Each entry here does what the step's JAX function does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.decisions import log, samples
from mpiad.capture.dispatch import indexing, signatures
from mpiad.capture.lower import compositions
from mpiad.capture.mpi import messages as mpi
from mpiad.capture.numpy import moves as numpy_moves
from mpiad.capture.numpy import numpy_table, ufunc_methods, ufunc_table, ufuncs
from mpiad.capture.scipy import sparse_calls, sparse_entries
from mpiad.execute.interpreter import (
    Code,
    NoRule,
    Variable,
    elementwise,
    messages,
    moves,
    parts,
    products,
)
from mpiad.execute.interpreter.code import Form
from mpiad.rules import Collective, Context
from mpiad.trace import regions, tape_ops
from mpiad.trace.spans import BodyStep
from mpiad.trace.tape import Op, Type
from mpiad.typing import Array, Shape

# Where a body gets an input from: the block's input of this number, or these integers.
Source = int | tuple[int, ...]

_BOOLEAN = np.dtype(bool)
_GUARD = Form("guard")
_UFUNCS = {function: ufunc for ufunc, function in ufunc_table.JAX.items()}
# A stretch uses these under JAX's own names.
_UFUNCS |= {
    getattr(jnp, ufunc.__name__): ufunc for ufunc in (np.divide, np.sqrt, np.arcsin, np.arccos)
}
_FUNCTIONS = {
    numpy_table.ENTRIES[name].function: function
    for name, function in compositions.FUNCTIONS.items()
}
_CONCATENATIONS = {
    numpy_table.ENTRIES[name].function for name in ("append", "concatenate", "hstack", "vstack")
}
# Their results are booleans or integers, which only guards read.
_TESTS = {
    getattr(jnp, name): getattr(np, name)
    for name in ("all", "any", "argmax", "argmin", "count_nonzero")
}


def translated(
    steps: Sequence[BodyStep],
    sources: Sequence[Source],
    exported: Sequence[int],
    types: Sequence[Type],
) -> tuple[Code, list[int]]:
    """The code of a body's steps, and the numbers of those that the interpreter has no rule for.

    The code can run only if there are none. Its inputs have these `types`, and its outputs are the
    `exported` results.
    """
    code = Code(types)
    results: list[Variable] = []
    lacking = []
    remaining = iter(
        [code.constant(s, np.int64) if isinstance(s, tuple) else code.inputs[s] for s in sources]
    )
    for number, (op, _, origins, made) in enumerate(steps):
        code.origin = op
        try:
            operands = [next(remaining) if origin < 0 else results[origin] for origin in origins]
            result = _of(code, op, *operands)
            found = result if type(result) is list else [result] * bool(made)
            if [x.shape for x in found] != [shape for shape, _ in made]:
                raise NoRule
            results += [moves.cast(code, x, dtype) for x, (_, dtype) in zip(found, made)]
        except NoRule:
            lacking.append(number)
            results += [code.emit(np.empty, (), *each) for each in made]
    code.outputs = [results[number] for number in exported]
    return code, lacking


def is_pointwise(op: Op) -> bool:
    """Whether the operation's code is the same for all sizes of its result."""
    function: Any = op.params[0][1] if op.params else None
    if op.function is signatures._apply:
        return function is numpy_table.ENTRIES["where"].function
    if op.function is tape_ops.elementwise:
        return _is_integer_power(function) or _UFUNCS.get(function, np.matmul) is not np.matmul
    return False


def is_concatenation(op: Op) -> bool:
    """Whether the operation joins its operands, in order, along some axis."""
    if op.function is not signatures._apply:
        return op.function is indexing._join
    return dict(op.params)["function"] in _CONCATENATIONS


def can_be_compiled_alone(op: Op) -> bool:
    """Whether the operation is a function of a table, which sends nothing and runs no user code."""
    return op.function in (signatures._apply, tape_ops.elementwise, ufuncs._into)


def _is_integer_power(function: object) -> TypeGuard["functools.partial[jax.Array]"]:
    return isinstance(function, functools.partial) and function.func is jax.lax.integer_pow


def _of(code: Code, op: Op, *operands: Variable) -> Any:
    if (rule := _RULES.get(op.function)) is None:
        raise NoRule
    return rule(code, *operands, **dict(op.params))


def _elementwise(
    code: Code, *operands: Variable, apply: Callable[..., jax.Array], dtype: np.dtype
) -> Variable:
    if (ufunc := _UFUNCS.get(apply)) is np.matmul:
        return products.matmul(code, *[moves.cast(code, x, dtype) for x in operands])
    if ufunc:
        return elementwise.apply(code, ufunc, *operands, dtype=dtype)
    if _is_integer_power(apply):
        base = moves.cast(code, operands[0], dtype)
        return elementwise.integer_power(code, base, apply.keywords["y"])
    if apply is tape_ops.join:
        return compositions.concatenate(code, [moves.cast(code, x, dtype) for x in operands], None)
    raise NoRule


def _filled(code: Code, operands: Sequence[Variable], dtype: np.dtype | None, item: Any) -> Any:
    """A call's arguments, with the operands in the places that stand for them."""
    if type(item) is tuple:
        return tuple([_filled(code, operands, dtype, part) for part in item])
    if not isinstance(item, signatures._Slot):
        return item
    x = operands[item.number]
    if item.keeps_dtype or dtype is None:
        return x
    return moves.cast(code, x, np.promote_types(x.dtype, dtype))


def _apply(
    code: Code,
    *operands: Variable,
    function: Callable[..., Array],
    args: tuple[object, ...],
    kwargs: tuple[object, ...],
    dtype: np.dtype | None,
) -> Variable | list[Variable]:
    if (test := _TESTS.get(function)) and len(args) == len(operands) == 1 and not kwargs:
        result = _BOOLEAN if test in (np.all, np.any) else np.dtype(np.int64)
        return code.emit(
            lambda x: result.type(test(x)), operands, (), result, work=operands[0].size
        )
    if (composition := _composition(function)) is None:
        raise NoRule
    try:
        fill = functools.partial(_filled, code, operands, dtype)
        return composition(code, *fill(args), **dict(fill(kwargs)))
    except TypeError:  # It lacks one of these parameters.
        raise NoRule from None


def _composition(function: Callable[..., Array]) -> Callable[..., Any] | None:
    if isinstance(function, functools.partial) and function.func is ufunc_methods._outer:
        return functools.partial(compositions.outer_of, *function.args)
    return _FUNCTIONS.get(function)


def _into(
    code: Code, *operands: Variable, op: Op, shape: tuple[int, ...], is_masked: bool
) -> Variable:
    result = moves.broadcast(code, _of(code, op, *operands[2 * is_masked :]), shape)
    return moves.where(code, operands[0], result, operands[1]) if is_masked else result


def _convert(code: Code, x: Variable, *, shape: tuple[int, ...], dtype: np.dtype) -> Variable:
    x = moves.reshape(code, x, x.shape[max(0, x.ndim - len(shape)) :])
    return moves.broadcast(code, moves.cast(code, x, dtype), shape)


def _replace(code: Code, update: Variable, *, box: regions.Box, shape: tuple[int, ...]) -> Variable:
    part = moves.reshape(code, update, tuple([box.sizes[axis] for axis in box.order]))
    part = moves.transpose(code, part, np.argsort(box.order).tolist())
    return moves.reshape(code, moves.flip(code, part, box.flipped), shape)


def _gather(code: Code, positions: Variable, *sources: Variable, dtype: np.dtype) -> Variable:
    joined = [code.constant([0], dtype), *(moves.cast(code, x, dtype) for x in sources)]
    return parts.gather(code, compositions.concatenate(code, joined, None), positions)


def _join(code: Code, *items: Variable, by_column: bool, dtype: np.dtype) -> Variable:
    arrays = [moves.cast(code, x, dtype) for x in items]
    if not by_column:
        return moves.concatenate(code, [x if x.shape else moves.ravel(code, x) for x in arrays], 0)
    columns = [x if x.ndim > 1 else moves.reshape(code, x, (x.size, 1)) for x in arrays]
    return moves.concatenate(code, columns, -1)


def _scatter(code: Code, x: Variable, update: Variable, positions: Variable) -> Variable:
    update = _convert(code, update, shape=positions.shape, dtype=x.dtype)
    return parts.scatter(code, x, update, positions)


def _scatter_with(
    code: Code, x: Variable, positions: Variable, updates: Variable, *, how: str
) -> Variable:
    if how not in ("add", "subtract"):
        raise NoRule
    if how == "subtract":
        updates = elementwise.apply(code, np.negative, updates)
    return parts.scatter_add(code, x, updates, positions)


def _dense_product(
    code: Code, *operands: Variable, shape: Shape, dtype: np.dtype, is_left: bool
) -> Variable:
    rows, columns = operands[:2]
    data, x = (moves.cast(code, x, dtype) for x in operands[2:])
    if not is_left:
        return products.sparse_product(code, rows, columns, data, x, shape[0])
    order = list(range(x.ndim))[::-1]
    product = products.sparse_product(
        code, columns, rows, data, moves.transpose(code, x, order), shape[1]
    )
    return moves.transpose(code, product, order)


def _guard(code: Code, earlier: Variable, value: Variable, expected: Variable) -> Variable:
    is_of_a_mask = value.dtype == bool and expected.shape in (value.shape, ())
    operands, form = (earlier, value, expected), _GUARD if is_of_a_mask else None
    return code.emit(_holds, operands, (), _BOOLEAN, work=value.size // 4, form=form)


def _holds(earlier: ndarray, value: ndarray, expected: ndarray) -> np.bool_:
    if not value.shape and not expected.shape and value == expected:  # As most guards are.
        return np.bool_(earlier)
    if value.dtype == bool and not expected.shape:
        return earlier & (value.all() if expected else ~value.any())  # type: ignore[no-any-return]
    is_equal = np.array_equal(value, expected) or np.array_equal(value, expected, equal_nan=True)
    return earlier & np.bool_(is_equal)


def _middle(code: Code, x: Variable, *, shape: tuple[int, ...]) -> Variable:
    positions = np.broadcast_to(np.arange(x.size).reshape(x.shape), shape)
    return parts.gather(code, x, code.constant(positions.flat[math.prod(shape) // 2], np.int64))


def _sampled(code: Code, *operands: Variable, sense: int, is_last: bool) -> Variable:
    def rows(a: ndarray, b: ndarray, among: ndarray, positions: ndarray) -> ndarray:
        noise = samples.ROUNDINGS * np.finfo(np.result_type(a, b, 1.0)).eps
        a, b = (np.broadcast_to(x, among.shape).reshape(-1) for x in (a, b))
        if "c" in (a.dtype.kind, b.dtype.kind):
            a, b = np.abs(a - b), np.zeros(a.shape)
        chosen = positions.copy()
        if positions[-1] == samples.ROVING:
            tied = np.flatnonzero(among)
            x, y = a[tied].astype(float), b[tied].astype(float)
            breach = (sense * (y - x) if sense else np.abs(x - y)) - noise * np.abs(y)
            chosen[-1] = tied[np.nan_to_num(breach).argmax()]
        if positions[0] < 0:
            count = positions.size - 1
            gaps = np.full((count, width := -(-among.size // count)), -1.0)
            gaps.flat[tied] = np.nan_to_num(
                np.divide(y, x, out=0 * x, where=x > y) if is_last else np.abs(x - y)
            )
            chosen[:-1] = gaps.argmax(1) + width * np.arange(count)
        is_tied = among.take(chosen, mode="clip")
        sampled = (np.where(is_tied, x.take(chosen, mode="clip"), np.nan) for x in (a, b))
        return np.stack([chosen, *sampled])

    return code.emit(rows, operands, (3, operands[3].size), np.dtype(float), work=operands[2].size)


def _beyond_the_wrap(
    code: Code, rest: Variable, divisor: Variable, *, is_centred: bool
) -> Variable:
    margin = functools.partial(log.beyond_the_wrap, is_centred=is_centred)
    return code.emit(margin, (rest, divisor), rest.shape, rest.dtype, work=rest.size)


def _sums_of_a_step(code: Code, *operands: Variable) -> Variable:
    shape = 3, operands[-1].shape[1]
    return code.emit(log.sums_of_a_step, operands, shape, np.dtype(float), work=operands[1].size)


def _icollective(
    code: Code,
    x: Variable,
    *replays: Variable,
    collective: Collective,
    context: Context,
    type: Type,
) -> Variable:
    dtype = np.promote_types(type[1], np.float32)
    return messages.icollective(code, x, collective, dtype, context, *replays)


def _wait_collective(
    code: Code,
    request: Variable,
    x: Variable,
    *,
    collective: Collective,
    shape: Shape,
    context: Context,
    type: Type,
) -> Variable:
    dtype = np.promote_types(type[1], np.float32)
    return moves.reshape(
        code, messages.wait_collective(code, request, x, collective, dtype, context), shape
    )


_RULES: dict[Callable[..., object], Callable[..., Variable | list[Variable] | None]] = {
    **{
        function: _FUNCTIONS[function]
        for function in (jnp.imag, jnp.max, jnp.min, jnp.real, jnp.sum, jnp.where)
    },
    indexing._join: _join,
    jax.lax.stop_gradient: moves.stopped,
    jnp.add: lambda code, a, b: elementwise.apply(code, np.add, a, b),
    jnp.asarray: lambda code, x: x,
    log._middle: _middle,
    samples._sampled: _sampled,
    log.beyond_the_wrap: _beyond_the_wrap,
    log.sums_of_a_step: _sums_of_a_step,
    mpi._icollective: _icollective,
    mpi._irecv: lambda code, envelope, *replays, context, type: messages.irecv(
        code, envelope, type[0], type[1], context, *replays
    ),
    mpi._isend: lambda code, x, envelope, *replays, mode, context, type: messages.isend(
        code, x, envelope, mode, context, *replays
    ),
    mpi._wait_collective: _wait_collective,
    mpi._wait_recv: lambda code, request, context, type: messages.wait_recv(
        code, request, type[0], type[1], context
    ),
    mpi._wait_send: lambda code, request, context, type: messages.wait_send(
        code, request, type[1], context
    ),
    numpy_moves._gather: _gather,
    tape_ops.convert: _convert,
    tape_ops.elementwise: _elementwise,
    tape_ops.failing_guard: lambda code, holds: code.constant(False, bool),
    tape_ops.from_pairs: moves.from_pairs,
    tape_ops.gather: parts.gather,
    tape_ops.guard: _guard,
    tape_ops.join: lambda code, *items: compositions.concatenate(code, items, None),
    tape_ops.reshape: moves.reshape,
    tape_ops.scatter: _scatter,
    tape_ops.select: parts.select,
    tape_ops.stack: lambda code, *items, dtype: moves.stack(
        code, [moves.cast(code, x, dtype) for x in items], 0
    ),
    tape_ops.stopped: moves.stopped,
    tape_ops.to_pairs: moves.to_pairs,
    regions.read_box: parts.read_box,
    regions.replace: _replace,
    regions.write_box: parts.write_box,
    signatures._apply: _apply,
    sparse_calls._dense_product: _dense_product,
    sparse_entries._accumulate: parts.accumulate,
    ufunc_methods._scatter: _scatter_with,
    ufuncs._into: _into,
}
