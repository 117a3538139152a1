"""Reading, updating and reshaping, in the forms that a person would choose.

JAX pads a cotangent and adds the whole of it. Here that becomes an update of one slice.
"""

import math

import numpy as np

from mpiad.printer import literals
from mpiad.printer.graph import Kind, Op, Shape, Type, Value
from mpiad.printer.lower import indices
from mpiad.printer.lower.builder import Builder
from mpiad.printer.lower.indices import At, Index

ADDITIONS = {"+=": "-=", "-=": "+="}  # Each with its opposite.
AUGMENTED = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/="}


def get(b: Builder, x: Value, index: Index) -> Value:
    type = Type(index.shape, x.dtype)
    if index.covers(x.shape):
        return x
    if x.is_uniform or 0 in type.shape:
        return b.filled(x.data.flat[0] if x.is_uniform and x.data.size else 0, type)
    if (inner := x.made_by("get")) and (joined := inner.detail.then(index)):
        return get(b, inner.args[0], joined)
    if (
        len(x.shape) == 1
        and (inner := x.made_by("reshape"))
        and (direct := index.unflattened(inner.args[0].shape))
    ):
        return reshape(b, get(b, inner.args[0], direct), type.shape)
    if (spread := x.made_by("broadcast")) and index.is_basic:
        source = spread.args[0].shape
        if index.items[len(x.shape) - len(source) :] == indices.whole(source).items:
            return broadcast(b, spread.args[0], type.shape)
    if (
        x.data is not None
        and index.is_basic
        and len(index.operands) == 1
        and (row := _from_table(b, x, index))
    ):
        return row
    kind: Kind = "view" if index.is_basic else "compute"
    part = b.compute("{0}" + index.text(x.shape), [x, *index.operands], type, "get", index, kind)
    if part.data is None:
        part.bounds = x.bounds
    return part


def _from_table(b: Builder, table: Value, index: Index) -> Value | None:
    """A row of a constant without the constant, if its rows are equal or count evenly."""
    first, *others = index.items
    if not isinstance(first, At) or first.length:
        return None
    rows = table.data[
        :, *(slice(i.start, i.stop, i.step) if isinstance(i, range) else i for i in others)
    ]
    if (rows == rows[0]).all():
        return b.constant(rows[0])
    if rows.ndim > 1 or rows.dtype.kind != "i" or len(steps := set(np.diff(rows).tolist())) > 1:
        return None
    start, step = int(rows[0]), steps.pop()
    term = "{0}" if abs(step) == 1 else f"{abs(step)} * {{0}}"
    text = (
        f"{start} - {term}"
        if step < 0
        else f"{term} {'+-'[start < 0]} {abs(start)}"
        if start
        else term
    )
    value = b.compute(text, [first.value], Type((), np.dtype(np.int64)), "counting", rows, "view")
    value.bounds = int(rows.min()), int(rows.max())
    return value if rows.dtype == np.int64 else converted(b, value, rows.dtype)


def update(b: Builder, x: Value, index: Index, operator: str, part: Value) -> Value:
    """`x` after `x[index] = part`, or `+=` and so on. No position may occur twice."""
    if 0 in index.shape or (
        part.equals(0) and (operator in ADDITIONS or (operator == "=" and x.equals(0)))
    ):
        return x
    if operator == "=" and _is_part(part, x, index):
        return x
    if operator == "=" and index.covers(x.shape):
        return broadcast(b, part, x.shape)
    if (negated := part.made_by("neg")) and operator in ADDITIONS and not part.name:
        return update(b, x, index, ADDITIONS[operator], negated.args[0])
    if spread := part.made_by("broadcast"):
        return update(b, x, index, operator, spread.args[0])
    if part.is_uniform:
        part = b.constant(part.data.flat[0])
        units = {axis for axis, length in enumerate(index.shape) if length == 1}
        if len(x.shape) > 1 or index.operands:
            index = index.without_units(units) or index
    if (reshaped := part.made_by("reshape")) and part.shape == index.shape:
        axes = indices.unit_axes(part.shape, reshaped.args[0].shape)
        if axes and (shorter := index.without_units(axes)):
            return update(b, x, shorter, operator, reshaped.args[0])
    combined = operator == "=" and part.shape == index.shape and part.made_by(*AUGMENTED)
    if combined and _is_part(combined.args[0], x, index):
        return update(b, x, index, AUGMENTED[combined.rule], combined.args[1])
    if operator == "+=" and (restored := _restored(b, x, index, part)):
        return restored
    text = (
        f"{{0}}{'' if index.covers(x.shape) else index.text(x.shape)} {operator}"
        f" {{{1 + len(index.operands)}}}"
    )
    if index.flat and part.shape:  # NumPy would repeat it there, and not broadcast it.
        part = broadcast(b, part, index.shape)
    return b.compute(text, [x, *index.operands, part], x.type, operator, index, "update")


def _is_part(part: Value, x: Value, index: Index) -> bool:
    while (reshaped := part.made_by("reshape")) and indices.unit_axes(
        part.shape, reshaped.args[0].shape
    ):
        part = reshaped.args[0]
    read = part.made_by("get")
    return read is not None and read.args[0] is x and read.detail.is_same_region(index)


def _restored(b: Builder, x: Value, index: Index, part: Value) -> Value | None:
    """The reverse of `u[i] += y` takes `u_bar[i]` out, clears it, and adds it back."""
    start, additions = additions_to(x)
    cleared = start.made_by("=")
    if not cleared or not cleared.args[-1].equals(0) or not cleared.detail.is_same_region(index):
        return None
    return (
        replayed(b, cleared.args[0], additions) if _is_part(part, cleared.args[0], index) else None
    )


def additions_to(x: Value) -> tuple[Value, list[Op]]:
    """What `x` was before the last additions to its parts, and those additions."""
    additions: list[Op] = []
    while (op := x.made_by(*ADDITIONS)) and len(additions) < 64:
        x, additions = op.args[0], [op, *additions]
    return x, additions


def as_additions(x: Value) -> list[Op] | None:
    """The updates that make `x` from zeros, if they all add."""
    start, additions = additions_to(x)
    if (first := start.made_by("=")) and first.args[0].equals(0):
        return [first, *additions]
    return additions if start.equals(0) else None


def replayed(b: Builder, x: Value, additions: list[Op], negates: bool = False) -> Value:
    for op in additions:
        operator = "-=" if (op.rule == "-=") != negates else "+="
        with b.at(op.origin):
            x = update(b, x, op.detail, operator, op.args[-1])
    return x


def reshape(b: Builder, x: Value, shape: Shape) -> Value:
    type = Type(shape, x.dtype)
    if x.shape == shape:
        return x
    if x.is_uniform:
        return b.filled(x.data.flat[0] if x.data.size else 0, type)
    if inner := x.made_by("reshape"):
        return reshape(b, inner.args[0], shape)
    if (spread := x.made_by("broadcast")) and not spread.args[0].shape:
        return broadcast(b, spread.args[0], shape)
    if axes := indices.unit_axes(x.shape, shape):
        return get(b, x, indices.squeezing(x.shape, axes))
    if len(x.shape) == 1 and (unflattened := _through_flat(b, x, shape)):
        return unflattened
    if not x.shape:
        return b.compute(
            f"np.array({'[' * len(shape)}{{0}}{']' * len(shape)})", [x], type, "reshape"
        )
    if axes := indices.unit_axes(shape, x.shape):
        words = ", ".join("None" if axis in axes else ":" for axis in range(len(shape)))
        text = f"{{0}}[{words.rstrip(':, ')}]"
    else:
        text = "{0}.ravel()" if len(shape) == 1 else f"{{0}}.reshape{shape}"
    result = b.compute(text, [x], type, "reshape", kind="view")
    result.bounds = x.bounds
    return result


def _through_flat(b: Builder, x: Value, shape: Shape) -> Value | None:
    """An update of chosen elements of a flattened array is one of the array itself."""
    op = x.made_by("=", *ADDITIONS)
    if op is None or (index := op.detail.unflattened(shape)) is None:
        return None
    with b.at(op.origin):
        return update(
            b, reshape(b, op.args[0], shape), index, op.rule, broadcast(b, op.args[-1], index.shape)
        )


def broadcast(b: Builder, x: Value, shape: Shape) -> Value:
    """By NumPy's rules."""
    if math.prod(x.shape) == math.prod(shape):
        return reshape(b, x, shape)
    if x.is_uniform:
        return b.filled(x.data.flat[0], Type(shape, x.dtype))
    if inner := x.made_by("broadcast"):
        return broadcast(b, inner.args[0], shape)
    if (inner := x.made_by("reshape")) and x.shape[
        len(x.shape) - len(source := inner.args[0].shape) :
    ] == source:
        return broadcast(b, inner.args[0], shape)
    return b.compute(
        f"np.full({literals.shape(shape)}, {{0}})", [x], Type(shape, x.dtype), "broadcast"
    )


def transpose(b: Builder, x: Value, order: Shape) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    if (long := [axis for axis in order if x.shape[axis] != 1]) == sorted(long):
        return reshape(b, x, shape)
    if inner := x.made_by("transpose"):
        return transpose(b, inner.args[0], tuple(inner.detail[axis] for axis in order))
    text = "{0}.T" if order == tuple(reversed(range(len(order)))) else f"{{0}}.transpose{order}"
    return b.compute(text, [x], Type(shape, x.dtype), "transpose", order, "view")


def converted(b: Builder, x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    real = "{0}.real" if x.dtype.kind == "c" and dtype.kind not in "cb" else "{0}"
    text = (
        f"{real}.astype({literals.dtype(dtype)})" if x.shape else f"{literals.dtype(dtype)}({real})"
    )
    result = b.compute(text, [x], Type(x.shape, dtype), "convert")
    low, high = (0, 1) if x.dtype == bool else x.bounds
    if (
        result.data is None
        and dtype.kind in "iu"
        and np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max
    ):
        result.bounds = low, high
    return result


def as_number(x: Value) -> Value:
    """An integer without the conversions that change nothing, for a place where its dtype does not
    matter.
    """
    while (
        (op := x.made_by("convert"))
        and op.args[0].dtype.kind in "iu"
        and math.isfinite(x.bounds[0])
    ):
        x = op.args[0]
    return x
