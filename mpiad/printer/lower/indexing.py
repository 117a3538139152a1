"""The primitives that slice, pad, gather and scatter."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.lax import GatherScatterMode

from mpiad.printer import literals
from mpiad.printer.graph import GraphValue
from mpiad.printer.lower import arrays, elementwise
from mpiad.printer.lower.builder import Builder
from mpiad.printer.lower.indices import At, Index, Item
from mpiad.printer.lower.step import LoweringStep, PrimitiveLowering, Unprintable
from mpiad.typing import Shape

# For each scatter, NumPy's function, and the operator that serves if no position occurs twice.
_SCATTERS = {
    "scatter": ("None", "="),
    "scatter-add": ("np.add", "+="),
    "scatter-sub": ("np.subtract", "-="),
    "scatter-mul": ("np.multiply", "*="),
    "scatter-max": ("np.maximum", ""),
    "scatter-min": ("np.minimum", ""),
}


def _slice(step: LoweringStep) -> GraphValue:
    (x,), starts = step.args, step.param("start_indices")
    bounds = zip(starts, step.param("limit_indices"), step.param("strides") or [1] * len(starts))
    return arrays.get(step.b, x, Index(tuple(range(*map(int, bound)) for bound in bounds)))


def _window(b: Builder, start: GraphValue, size: int, length: int) -> Item:
    """The index of a window on one axis. As in JAX, a window that would stick out is moved."""
    if start.data is not None or size == length:
        first = 0 if size == length else min(max(int(start.data), 0), length - size)
        return range(first, first + size)
    low, high = (b.constant(bound, start.dtype) for bound in (0, length - size))
    return At(arrays.as_number(elementwise.apply(b, "clamp", [low, start, high], start.type)), size)


def _box(b: Builder, x: GraphValue, starts: Sequence[GraphValue], sizes: Shape) -> Index:
    return Index(tuple(_window(b, *along) for along in zip(starts, sizes, x.shape)))


def _dynamic_slice(step: LoweringStep) -> GraphValue:
    x, *starts = step.args
    return arrays.get(step.b, x, _box(step.b, x, starts, step.type.shape))


def _dynamic_update_slice(step: LoweringStep) -> GraphValue:
    x, part, *starts = step.args
    return arrays.update(step.b, x, _box(step.b, x, starts, part.shape), "=", part)


def _pad(step: LoweringStep) -> GraphValue:
    b = step.b
    x, fill = step.args
    kept = []  # On each axis, the positions that negative padding does not cut off.
    places = []  # Where those go.
    axes = zip(step.param("padding_config"), x.shape, step.type.shape)
    for (before, _, between), length, total in axes:
        low, stride = int(before), int(between) + 1
        start, stop = max(0, -(low // stride)), min(length, (total - 1 - low) // stride + 1)
        kept.append(range(start, stop))
        places.append(range(low + stride * start, low + stride * (stop - 1) + 1, stride))
    background = arrays.broadcast(b, fill, step.type.shape)
    if not all(kept):
        return background
    is_cotangent = fill.equals(0) and b.origin.phase == "reverse" and x.dtype.kind in "fc"
    part = arrays.get(b, x, Index(tuple(kept)))
    return arrays.update(b, background, Index(tuple(places)), "+=" if is_cotangent else "=", part)


class _IndexedWindows:
    """Which elements a gather or a scatter takes, in the terms of `support.windows`."""

    def __init__(
        self,
        step: LoweringStep,
        axes: Shape,
        batches: dict[int, int],
        sizes: Shape,
        layout: list[int | None],
    ) -> None:
        self.b = step.b
        self.x, self.starts = step.args[:2]
        self.mode = step.param("mode")
        self.axes = tuple(map(int, axes))
        self.batches = batches
        self.sizes = sizes
        self.layout = layout

    def __str__(self) -> str:
        batches = f"dict({list(self.batches.items())})" if self.batches else "()"
        return f"{self.axes}, {batches}, {self.sizes}, {tuple(self.layout)}"

    def index(self) -> Index | None:
        """An index of NumPy's that selects the same in the same order, if there is one.

        Its result may lack axes of length one, or have more.
        """
        b, x, starts = self.b, self.x, self.starts
        if self.batches or not self._is_inside():
            return None
        items: list[Item] = list(map(range, self.sizes))
        if all(length == 1 for length in starts.shape[:-1]):
            row = arrays.reshape(b, starts, starts.shape[-1:])
            for number, axis in enumerate(self.axes):
                start = arrays.get(b, row, Index((number,)))
                items[axis] = _window(b, start, self.sizes[axis], x.shape[axis])
            return Index(tuple(items))
        if len(self.axes) != 1 or self.sizes[axis := self.axes[0]] != 1:
            return None
        ordered = [*range(axis), *[None] * (len(starts.shape) - 1), *range(axis + 1, len(x.shape))]
        if [a for a in self.layout if a != axis] != [a for a in ordered if a in self.layout]:
            return None
        positions = arrays.reshape(b, starts, starts.shape[:-1])
        items[axis] = _as_range(positions) or At(positions)
        return Index(tuple(items))

    def _is_inside(self) -> bool:
        room = [self.x.shape[axis] - self.sizes[axis] for axis in self.axes]
        if self.starts.data is not None:
            return bool(((self.starts.data >= 0) & (self.starts.data <= room)).all())
        low, high = self.starts.bounds
        is_promised: bool = self.mode == GatherScatterMode.PROMISE_IN_BOUNDS
        return is_promised or (low >= 0 and high <= min(room, default=0))


def _as_range(positions: GraphValue) -> range | None:
    """The range that equals constant positions, unless the user has a name for them."""
    data = positions.data
    if data is None or positions.name or data.ndim > 1 or data[1] <= data[0]:
        return None
    evenly = range(int(data[0]), int(data[-1]) + 1, int(data[1] - data[0]))
    return evenly if np.array_equal(evenly, data) else None


def _layout(
    rank: int, window_dims: Shape, absent: Sequence[int], operand_rank: int
) -> list[int | None]:
    """The operand's axis for each axis of the windows, or None for an axis of their starts."""
    present = iter(axis for axis in range(operand_rank) if axis not in absent)
    return [next(present) if axis in window_dims else None for axis in range(rank)]


def _gather(step: LoweringStep) -> GraphValue:
    b = step.b
    x, _ = step.args
    numbers = step.param("dimension_numbers")
    if 0 in step.type.shape:
        return b.filled(0, step.type)
    batches = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    absent = [*numbers.collapsed_slice_dims, *batches]
    layout = _layout(len(step.type.shape), numbers.offset_dims, absent, len(x.shape))
    sizes = tuple(map(int, step.param("slice_sizes")))
    windows = _IndexedWindows(step, numbers.start_index_map, batches, sizes, layout)
    if index := windows.index():
        return arrays.reshape(b, arrays.get(b, x, index), step.type.shape)
    fill = ""
    if windows.mode == GatherScatterMode.FILL_OR_DROP:
        fill = f", fill={literals.scalar(x.dtype.type(step.param('fill_value')))}"
    return step.compute(f"gather({{0}}, {{1}}, {windows}{fill})")


def _scatter(step: LoweringStep) -> GraphValue:
    b = step.b
    x, starts, updates = step.args
    numbers = step.param("dimension_numbers")
    function, operator = _SCATTERS[step.eqn.primitive.name]
    applied = step.param("update_jaxpr")
    if operator == "=" and applied is not None and applied.eqns:
        raise Unprintable("with a function to apply")
    if 0 in updates.shape:
        return x
    batches = dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    absent = [*numbers.inserted_window_dims, *batches]
    layout = _layout(len(updates.shape), numbers.update_window_dims, absent, len(x.shape))
    sizes = tuple(
        updates.shape[layout.index(axis)] if axis in layout else 1 for axis in range(len(x.shape))
    )
    windows = _IndexedWindows(step, numbers.scatter_dims_to_operand_dims, batches, sizes, layout)
    if (index := windows.index()) is None:
        clips = ", clips=True" * (windows.mode == GatherScatterMode.CLIP)
        return step.compute(f"scatter({function}, {{0}}, {{1}}, {{2}}, {windows}{clips})")
    part = arrays.reshape(b, updates, index.shape)
    is_unique = index.is_basic or step.param("unique_indices") or operator == "="
    if not is_unique and starts.data is not None:
        is_unique = np.unique(starts.data).size == starts.data.size
    if operator and is_unique:
        return arrays.update(b, x, index, operator, part)
    where = "{1}" if len(x.shape) == 1 and not index.is_basic else f"np.s_{index.text(x.shape)}"
    text = f"{function}.at({{0}}, {where}, {{{1 + len(index.operands)}}})"
    return b.compute(text, [x, *index.operands, part], x.type, kind="update")


def _reduce_window(function: str, fill: str) -> Callable[[LoweringStep], GraphValue]:
    def lower(step: LoweringStep) -> GraphValue:
        if step.type.dtype.kind != "f":
            raise Unprintable(f"on {step.type.dtype}")
        padding = [
            (*edges, by - 1)
            for edges, by in zip(step.param("padding"), step.param("base_dilation"))
        ]
        terms = ", ".join(
            str(tuple(step.param(f"window_{name}")))
            for name in ("dimensions", "strides", "dilation")
        )
        axes = tuple(range(-len(padding), 0))
        padded = f"with_padding({{0}}, {fill}, {padding})"
        return step.compute(f"sliding_windows({padded}, {terms}).{function}({axes})")

    return lower


PRIMITIVES: dict[str, PrimitiveLowering] = {
    **dict.fromkeys(_SCATTERS, _scatter),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "reduce_window_max": _reduce_window("max", "-np.inf"),
    "reduce_window_min": _reduce_window("min", "np.inf"),
    "reduce_window_sum": _reduce_window("sum", "0"),
    "slice": _slice,
}
