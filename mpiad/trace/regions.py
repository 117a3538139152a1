"""Which part of a buffer a view is.

Offsets and strides are counted in elements, and buffers are in C order.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.trace.tape import Op
from mpiad.typing import Array, Shape

_WAYS = 4  # In which `_fitted` tries to see a view as a box.
_SMALLEST_FIELD, _MOST_FIELDS = 1024, 32


class Box(NamedTuple):
    """A strided slice of the buffer, reshaped to `frame`.

    Its start is an operand, so that it may vary in a loop.
    """

    frame: Shape
    sizes: Shape
    steps: Shape
    flipped: Shape  # The axes that the view runs through backwards.
    order: Shape  # The axes in the order in which the view has them.
    shape: Shape  # The view's.

    @property
    def extents(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.sizes, self.steps))


class Region(NamedTuple):
    """A view that is a box, with the operations that read and write it."""

    read: Op  # (buffer, starts)
    write: Op  # (buffer, update, starts)
    starts: Shape
    is_whole: bool  # Whether it has every element of the buffer.
    is_identity: bool  # Whether it also has the buffer's shape and order.


class _Fit(NamedTuple):
    """A way to see a view as a box, if its start leaves room for it."""

    region: Region  # With no starts.
    shift: int  # From the view's first element to the box's.
    # For each axis of the frame: its pitch, its length and the last start.
    axes: tuple[tuple[int, int, int], ...]


@functools.lru_cache(maxsize=1 << 10)
def resolve(frame: Shape, offset: int, shape: Shape, strides: Shape) -> Region | None:
    """The region of a view in a buffer of the shape `frame`.

    None if the view is no box, and so needs `positions`.
    """
    for way in range(_WAYS):
        if fit := _fitted(frame, shape, strides, way):
            (read, write, _, is_whole, is_identity), shift, axes = fit
            starts: Shape = ()
            for pitch, length, last in axes:
                if (start := (offset + shift) // pitch % length) > last:
                    break
                starts += (start,)
            else:
                return Region(read, write, starts, is_whole, is_identity)
    return None


@functools.lru_cache(maxsize=1 << 14)
def _fitted(frame: Shape, shape: Shape, strides: Shape, way: int) -> _Fit | None:
    """Try one way to see a view as a box, whatever its offset.

    The ways are: with the view's own axes, with those merged, with those split again, and in a flat
    buffer.
    """
    axes = [(size, stride) for size, stride in zip(shape, strides) if size > 1]
    if way:
        axes = _merged(axes)
    tried_frame = (math.prod(frame),) if way == _WAYS - 1 else frame
    box = _fit(tried_frame, _split(axes, frame) if way == 2 else axes, shape)
    if box is None:
        return None
    is_whole = box.sizes == box.frame
    is_identity = is_whole and shape == frame and not box.flipped and _is_ascending(box)
    region = Region(Op.of(read_box, box=box), Op.of(write_box, box=box), (), is_whole, is_identity)
    shift = sum([(size - 1) * stride for size, stride in axes if stride < 0])
    last_starts = map(operator.sub, box.frame, box.extents)
    return _Fit(region, shift, tuple(zip(_pitches(box.frame), box.frame, last_starts)))


def in_a_field(
    frame: Shape, offset: int, shape: Shape, strides: Shape
) -> tuple[Region, Shape, Region] | None:
    """For a view that is most of one *field*: that field's region and shape, and the view's in it.

    A field is one of a few large arrays that a buffer holds along its leading axes.
    """
    if math.prod(frame[1:]) < _SMALLEST_FIELD:
        return None
    steps = [(size - 1) * stride for size, stride in zip(shape, strides)]
    first = offset + sum([step for step in steps if step < 0])
    last = offset + sum([step for step in steps if step > 0])
    for axis in range(1, len(frame)):
        inner, count = frame[axis:], math.prod(frame[:axis])
        size = math.prod(inner)
        if size < _SMALLEST_FIELD or count > _MOST_FIELDS or first // size != last // size:
            break
        if count > 1 and 2 * math.prod(shape) > size:
            start = first // size * size
            field = resolve(frame, start, inner, tuple(_pitches(inner)))
            view = resolve(inner, offset - start, shape, strides)
            return (field, inner, view) if field and view else None
    return None


def positions(offset: int, shape: Shape, strides: Shape) -> np.ndarray:
    """The position of each of the view's elements in the flattened buffer."""
    if len(shape) == 1 and strides[0]:
        return np.arange(offset, offset + shape[0] * strides[0], strides[0], dtype=np.int64)
    result = np.array(offset, np.int64)
    for size, stride in zip(shape, strides):
        result = np.add.outer(result, np.arange(size) * stride)
    return result


def _is_ascending(box: Box) -> bool:
    long_axes = [axis for axis in box.order if box.sizes[axis] > 1]
    return long_axes == sorted(long_axes)


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join neighbouring axes, given as sizes and strides, that step through memory as one."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def _split(axes: list[tuple[int, int]], frame: Shape) -> list[tuple[int, int]]:
    """Divide a last axis that runs through whole rows or planes of the frame, as in a message."""
    if not axes or axes[-1][1] != 1:
        return axes
    size, pitch = axes[-1]
    inner: list[tuple[int, int]] = []
    for length in reversed(frame):
        if size % length or size <= length:
            break
        inner.insert(0, (length, pitch))
        size //= length
        pitch *= length
    return [*axes[:-1], (size, pitch), *(axis for axis in inner if axis[0] > 1)]


def _pitches(frame: Shape) -> list[int]:
    return [math.prod(frame[axis + 1 :]) for axis in range(len(frame))]


def _fit(frame: Shape, axes: list[tuple[int, int]], shape: Shape) -> Box | None:
    """The box in which each of the view's axes has its own axis of the frame, if there is one."""
    pitches = _pitches(frame)
    sizes = [1] * len(frame)
    steps = [1] * len(frame)
    flipped = []
    order = []
    for size, stride in axes:
        fitting = (a for a, pitch in enumerate(pitches) if frame[a] > 1 and stride % pitch == 0)
        axis = next(fitting, None)
        if stride == 0 or axis is None or axis in order:
            return None
        sizes[axis], steps[axis] = size, abs(stride) // pitches[axis]
        order.append(axis)
        if stride < 0:
            flipped.append(axis)
    if order == sorted(order):
        order = []
    order += [axis for axis in range(len(frame)) if axis not in order]
    return Box(frame, tuple(sizes), tuple(steps), tuple(flipped), tuple(order), shape)


def _cut(x: Array, starts: Array, extents: Shape) -> jax.Array:
    if isinstance(starts, np.ndarray):
        return lax.slice(x, starts.tolist(), (starts + np.array(extents, int)).tolist())
    return lax.dynamic_slice(x, list(starts), extents, allow_negative_indices=False)


def read_box(buffer: Array, starts: Array, *, box: Box) -> jax.Array:
    part = jnp.reshape(buffer, box.frame)
    if box.extents != box.frame:
        part = _cut(part, starts, box.extents)
    if box.sizes != box.extents:
        part = lax.slice(part, [0] * part.ndim, part.shape, box.steps)
    if box.flipped:
        part = lax.rev(part, box.flipped)
    return lax.transpose(part, box.order).reshape(box.shape)


def arrange(update: Array, *, box: Box) -> jax.Array:
    """The view's elements as they lie in the buffer."""
    part = jnp.reshape(update, [box.sizes[axis] for axis in box.order])
    part = part.transpose(np.argsort(box.order).tolist())
    return lax.rev(part, box.flipped) if box.flipped else part


def write_box(buffer: Array, update: Array, starts: Array, *, box: Box) -> jax.Array:
    whole = jnp.reshape(buffer, box.frame)
    part = arrange(update, box=box)
    if box.sizes != box.extents:
        gaps = [(0, 0, step - 1) for step in box.steps]
        is_written = lax.pad(jnp.ones(box.sizes, bool), False, gaps)
        spread = lax.pad(part, part.dtype.type(0), gaps)
        part = lax.select(is_written, spread, _cut(whole, starts, box.extents))
    whole = lax.dynamic_update_slice(whole, part, list(starts), allow_negative_indices=False)
    return whole.reshape(buffer.shape)


def replace(update: Array, *, box: Box, shape: Shape) -> jax.Array:
    """A write that covers the whole buffer."""
    return arrange(update, box=box).reshape(shape)
