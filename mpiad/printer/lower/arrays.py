"""Reading, updating and reshaping, in the forms that a person would choose.

JAX pads a cotangent and adds the whole of it. Here that becomes an update of one slice.
"""

import math

import numpy as np

from mpiad.printer import literals
from mpiad.printer.graph import GraphOp, GraphValue, Kind, Type
from mpiad.printer.lower import indices
from mpiad.printer.lower.builder import Builder
from mpiad.printer.lower.indices import At, Index
from mpiad.typing import Shape

ADDITIONS = {"+=": "-=", "-=": "+="}  # Each with its opposite.
AUGMENTED = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/="}


def get(b: Builder, x: GraphValue, index: Index) -> GraphValue:
    """The value `x[index]`, read from as close to where it was made as possible."""
    type = Type(index.shape, x.dtype)
    if index.covers(x.shape):
        return x
    if x.is_uniform or 0 in type.shape:
        return b.filled(x.data.flat[0] if x.is_uniform and x.data.size else 0, type)
    if (inner := x.made_by("get")) and (joined := inner.detail.then(index)):
        return get(b, inner.args[0], joined)
    flattening = x.made_by("reshape") if len(x.shape) == 1 else None
    if flattening and (direct := index.unflattened(flattening.args[0].shape)):
        return reshape(b, get(b, flattening.args[0], direct), type.shape)
    if (spread := x.made_by("broadcast")) and index.is_basic:
        source = spread.args[0].shape
        if index.items[len(x.shape) - len(source) :] == indices.whole(source).items:
            return broadcast(b, spread.args[0], type.shape)
    is_lookup = x.data is not None and index.is_basic and len(index.operands) == 1
    if is_lookup and (row := _from_table(b, x, index)):
        return row
    kind: Kind = "view" if index.is_basic else "compute"
    part = b.compute("{0}" + index.text(x.shape), [x, *index.operands], type, "get", index, kind)
    if part.data is None:
        part.bounds = x.bounds
    return part


def _from_table(b: Builder, table: GraphValue, index: Index) -> GraphValue | None:
    """A row of a constant without the constant, if its rows are equal or count evenly."""
    first, *others = index.items
    if not isinstance(first, At) or first.length:
        return None
    lookup = first.value.made_by("get")
    positions = lookup.args[0].data if lookup and len(lookup.args) == 2 else None
    if lookup and positions is not None and positions.ndim == 1 and table.data[0].size == 1:
        # One table of numbers is plainer than a table of positions in another.
        joined = b.constant(table.data[positions], name=table.name)
        return get(b, joined, Index((*lookup.detail.items, *others)))
    within = (slice(i.start, i.stop, i.step) if isinstance(i, range) else i for i in others)
    rows = table.data[:, *within]
    if (rows == rows[0]).all():
        return b.constant(rows[0])
    if rows.ndim > 1 or rows.dtype.kind != "i":
        return None
    steps = set(np.diff(rows).tolist())
    if len(steps) > 1:
        return None
    text = _counting(int(rows[0]), steps.pop())
    value = b.compute(text, [first.value], Type((), np.dtype(np.int64)), "counting", rows, "view")
    value.bounds = int(rows.min()), int(rows.max())
    return value if rows.dtype == np.int64 else converted(b, value, rows.dtype)


def _counting(start: int, step: int) -> str:
    """The text of `start + step * counter`."""
    term = "{0}" if abs(step) == 1 else f"{abs(step)} * {{0}}"
    if step < 0:
        return f"{start} - {term}"
    return f"{term} {'-' if start < 0 else '+'} {abs(start)}" if start else term


def update(b: Builder, x: GraphValue, index: Index, operator: str, part: GraphValue) -> GraphValue:
    """`x` after `x[index] = part`, or `+=` and so on. No position may occur twice."""
    keeps_zeros = operator in ADDITIONS or (operator == "=" and x.equals(0))
    if 0 in index.shape or (part.equals(0) and keeps_zeros):
        return x
    if operator == "=" and is_part(part, x, index):
        return x
    if index.covers(x.shape) and (operator == "=" or (operator == "+=" and x.equals(0))):
        return broadcast(b, part, x.shape)
    if operator == "+=" and (direct := _added_directly(b, x, index, part)):
        return direct
    if (negated := part.made_by("neg")) and operator in ADDITIONS and not part.name:
        return update(b, x, index, ADDITIONS[operator], negated.args[0])
    if spread := part.made_by("broadcast"):
        return update(b, x, index, operator, spread.args[0])
    if part.is_uniform:
        part = b.constant(part.data.flat[0]) if part.shape else part
        units = {axis for axis, length in enumerate(index.shape) if length == 1}
        if len(x.shape) > 1 or index.operands:
            index = index.without_units(units) or index
    if (reshaped := part.made_by("reshape")) and part.shape == index.shape:
        axes = indices.unit_axes(part.shape, reshaped.args[0].shape)
        if axes and (shorter := index.without_units(axes)):
            return update(b, x, shorter, operator, reshaped.args[0])
    combined = operator == "=" and part.shape == index.shape and part.made_by(*AUGMENTED)
    if combined and is_part(combined.args[0], x, index):
        return update(b, x, index, AUGMENTED[combined.rule], combined.args[1])
    if operator == "+=" and (restored := _restored(b, x, index, part)):
        return restored
    subscript = "" if index.covers(x.shape) else index.text(x.shape)
    text = f"{{0}}{subscript} {operator} {{{1 + len(index.operands)}}}"
    if index.flat and part.shape:  # NumPy would repeat it there, and not broadcast it.
        part = broadcast(b, part, index.shape)
    return b.compute(text, [x, *index.operands, part], x.type, operator, index, "update")


def is_part(part: GraphValue, x: GraphValue, index: Index) -> bool:
    """Whether `part` was read as `x[index]`, apart from axes of length one."""
    while reshaped := part.made_by("reshape"):
        if not indices.unit_axes(part.shape, reshaped.args[0].shape):
            break
        part = reshaped.args[0]
    read = part.made_by("get")
    return read is not None and read.args[0] is x and read.detail.is_same_region(index)


def _added_directly(b: Builder, x: GraphValue, index: Index, part: GraphValue) -> GraphValue | None:
    """`x[index] += part` without `part`, if that has no name and only collects additions."""
    is_nameless_bar = b.origin.phase == "reverse" and not part.name
    additions = as_additions(part) if is_nameless_bar and part.shape == index.shape else None
    joined = [index.then(op.detail) for op in additions or ()]
    if not additions or None in joined:
        return None
    for op, inner in zip(additions, filter(None, joined)):
        x = update(b, x, inner, "-=" if op.rule == "-=" else "+=", op.args[-1])
    return x


def _restored(b: Builder, x: GraphValue, index: Index, part: GraphValue) -> GraphValue | None:
    """`x` without the clearing of a part that is now added back, if that is how it was made.

    The reverse of `u[i] += y` takes `u_bar[i]` out, clears it, and adds it back.
    """
    start, additions = additions_to(x)
    cleared = start.made_by("=")
    if not cleared or not cleared.args[-1].equals(0) or not cleared.detail.is_same_region(index):
        return None
    before = cleared.args[0]
    return replayed(b, before, additions) if is_part(part, before, index) else None


def additions_to(x: GraphValue) -> tuple[GraphValue, list[GraphOp]]:
    """What `x` was before the last additions to its parts, and those additions."""
    additions: list[GraphOp] = []
    while (op := x.made_by(*ADDITIONS)) and len(additions) < 64:
        x, additions = op.args[0], [op, *additions]
    return x, additions


def as_additions(x: GraphValue) -> list[GraphOp] | None:
    """The updates that make `x` from zeros, if they all add."""
    start, additions = additions_to(x)
    if (first := start.made_by("=")) and first.args[0].equals(0):
        return [first, *additions]
    return additions if start.equals(0) else None


def replayed(
    b: Builder, x: GraphValue, additions: list[GraphOp], negates: bool = False
) -> GraphValue:
    """`x` after additions that were made to another array, or with `negates` their opposites."""
    for op in additions:
        operator = "-=" if (op.rule == "-=") != negates else "+="
        with b.at(op.origin):
            x = update(b, x, op.detail, operator, op.args[-1])
    return x


def reshape(b: Builder, x: GraphValue, shape: Shape) -> GraphValue:
    type = Type(shape, x.dtype)
    if x.shape == shape:
        return x
    if x.is_uniform:
        return b.filled(x.data.flat[0] if x.data.size else 0, type)
    if inner := x.made_by("reshape"):
        return reshape(b, inner.args[0], shape)
    if (spread := x.made_by("broadcast")) and not spread.args[0].shape:
        return broadcast(b, spread.args[0], shape)
    if scaled := _scaled_in_shape(b, x, shape):
        return scaled
    if axes := indices.unit_axes(x.shape, shape):
        return get(b, x, indices.squeezing(x.shape, axes))
    if len(x.shape) == 1 and (unflattened := _through_flat(b, x, shape)):
        return unflattened
    if not x.shape:
        nested = "[" * len(shape) + "{0}" + "]" * len(shape)
        return b.compute(f"np.array({nested})", [x], type, "reshape")
    if axes := indices.unit_axes(shape, x.shape):
        words = ", ".join("None" if axis in axes else ":" for axis in range(len(shape)))
        text = f"{{0}}[{words.rstrip(':, ')}]"
    else:
        text = "{0}.ravel()" if len(shape) == 1 else f"{{0}}.reshape{shape}"
    result = b.compute(text, [x], type, "reshape", kind="view")
    result.bounds = x.bounds
    return result


def _scaled_in_shape(b: Builder, x: GraphValue, shape: Shape) -> GraphValue | None:
    """`(a * y.ravel()).reshape(y.shape)` as `a * y`, for a number `a`."""
    op = x.made_by("mul")
    if not op or x.name or op.args[0].shape:
        return None
    flattening = op.args[1].made_by("reshape")
    if not flattening or flattening.args[0].shape != shape:
        return None
    args = [op.args[0], flattening.args[0]]
    return b.compute(op.text, args, Type(shape, x.dtype), op.rule, op.detail)


def _through_flat(b: Builder, x: GraphValue, shape: Shape) -> GraphValue | None:
    """An update of chosen elements of a flattened array is one of the array itself."""
    op = x.made_by("=", *ADDITIONS)
    if op is None or (index := op.detail.unflattened(shape)) is None:
        return None
    with b.at(op.origin):
        whole = reshape(b, op.args[0], shape)
        return update(b, whole, index, op.rule, broadcast(b, op.args[-1], index.shape))


def broadcast(b: Builder, x: GraphValue, shape: Shape) -> GraphValue:
    """`x` broadcast to a shape by NumPy's rules."""
    if math.prod(x.shape) == math.prod(shape):
        return reshape(b, x, shape)
    if x.is_uniform:
        return b.filled(x.data.flat[0], Type(shape, x.dtype))
    if inner := x.made_by("broadcast"):
        return broadcast(b, inner.args[0], shape)
    if shorter := without_leading_units(x):
        return broadcast(b, shorter, shape)
    text = f"np.full({literals.shape(shape)}, {{0}})"
    return b.compute(text, [x], Type(shape, x.dtype), "broadcast")


def without_leading_units(x: GraphValue) -> GraphValue | None:
    """What `x` was made from by adding leading axes, which broadcasting would add anyway."""
    if op := x.made_by("reshape"):
        (source,) = op.args
        if x.shape[len(x.shape) - len(source.shape) :] == source.shape:
            return source
    return None


def transpose(b: Builder, x: GraphValue, order: Shape) -> GraphValue:
    shape = tuple(x.shape[axis] for axis in order)
    if (long := [axis for axis in order if x.shape[axis] != 1]) == sorted(long):
        return reshape(b, x, shape)
    if inner := x.made_by("transpose"):
        return transpose(b, inner.args[0], tuple(inner.detail[axis] for axis in order))
    text = "{0}.T" if order == tuple(reversed(range(len(order)))) else f"{{0}}.transpose{order}"
    return b.compute(text, [x], Type(shape, x.dtype), "transpose", order, "view")


def converted(b: Builder, x: GraphValue, dtype: np.dtype) -> GraphValue:
    if x.dtype == dtype:
        return x
    real = "{0}.real" if x.dtype.kind == "c" and dtype.kind not in "cb" else "{0}"
    name = literals.dtype(dtype)
    text = f"{real}.astype({name})" if x.shape else f"{name}({real})"
    result = b.compute(text, [x], Type(x.shape, dtype), "convert")
    low, high = (0, 1) if x.dtype == bool else x.bounds
    fits = dtype.kind in "iu" and np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max
    if fits and result.data is None:
        result.bounds = low, high
    return result


def as_number(x: GraphValue) -> GraphValue:
    """An integer without the conversions that keep its value, for where its dtype is no matter."""
    while op := x.made_by("convert"):
        if op.args[0].dtype.kind not in "iu" or not math.isfinite(x.bounds[0]):
            break
        x = op.args[0]
    return x
