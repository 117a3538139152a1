"""Which part of a buffer a view is.

Offsets and strides are counted in elements, and buffers are in C order.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.trace.tape import Op

Shape = tuple[int, ...]

_WAYS = 4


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
    read: Op  # (buffer, starts)
    write: Op  # (buffer, update, starts)
    starts: Shape
    is_whole: bool
    is_identity: bool


class _Fit(NamedTuple):
    """A way to see a view as a box, if its start leaves room for it."""

    region: Region  # With no starts.
    shift: int  # From the view's first element to the box's.
    # For each of the frame's, its pitch, its length and the last start.
    axes: tuple[tuple[int, int, int], ...]


@functools.lru_cache(maxsize=1 << 10)
def resolve(frame: Shape, offset: int, shape: Shape, strides: Shape) -> Region | None:
    """None if the view is no box, and so needs `positions`."""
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
    """The ways are: with the view's own axes, with those merged, with those split again, and in a
    flat buffer.
    """
    axes = [(size, stride) for size, stride in zip(shape, strides) if size > 1]
    axes = _merged(axes) if way else axes
    box = _fit(
        (math.prod(frame),) if way == _WAYS - 1 else frame,
        _split(axes, frame) if way == 2 else axes,
        shape,
    )
    if box is None:
        return None
    is_whole = box.sizes == box.frame
    is_identity = is_whole and shape == frame and not box.flipped and _is_ascending(box)
    region = Region(Op.of(read_box, box=box), Op.of(write_box, box=box), (), is_whole, is_identity)
    shift = sum([(size - 1) * stride for size, stride in axes if stride < 0])
    return _Fit(
        region,
        shift,
        tuple(zip(_pitches(box.frame), box.frame, map(operator.sub, box.frame, box.extents))),
    )


def positions(offset: int, shape: Shape, strides: Shape) -> np.ndarray:
    """For each element of the view, its position in the flattened buffer."""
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
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return merged


def _split(axes: list[tuple[int, int]], frame: Shape) -> list[tuple[int, int]]:
    """With a last axis that runs through whole rows or planes of the frame, as a message does,
    divided into those.
    """
    if not axes or axes[-1][1] != 1:
        return axes
    size, pitch, inner = axes[-1][0], 1, list[tuple[int, int]]()
    for length in reversed(frame):
        if size % length == 0 and size > length:
            inner.insert(0, (length, pitch))
            size, pitch = size // length, pitch * length
        else:
            break
    return [*axes[:-1], (size, pitch), *(axis for axis in inner if axis[0] > 1)]


def _pitches(frame: Shape) -> list[int]:
    return [math.prod(frame[axis + 1 :]) for axis in range(len(frame))]


def _fit(frame: Shape, axes: list[tuple[int, int]], shape: Shape) -> Box | None:
    pitches = _pitches(frame)
    sizes, steps, flipped, order = [1] * len(frame), [1] * len(frame), [], []
    for size, stride in axes:
        axis = next(
            (a for a, pitch in enumerate(pitches) if frame[a] > 1 and stride % pitch == 0), None
        )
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


def _cut(x: Any, starts: Any, extents: Shape) -> jax.Array:
    if isinstance(starts, np.ndarray):
        return lax.slice(x, starts.tolist(), (starts + np.array(extents, int)).tolist())
    return lax.dynamic_slice(x, list(starts), extents, allow_negative_indices=False)


def read_box(buffer: Any, starts: Any, *, box: Box) -> jax.Array:
    part = jnp.reshape(buffer, box.frame)
    if box.extents != box.frame:
        part = _cut(part, starts, box.extents)
    if box.sizes != box.extents:
        part = lax.slice(part, [0] * part.ndim, part.shape, box.steps)
    if box.flipped:
        part = lax.rev(part, box.flipped)
    return lax.transpose(part, box.order).reshape(box.shape)


def arrange(update: Any, *, box: Box) -> jax.Array:
    """The view's elements as they lie in the buffer."""
    part = jnp.reshape(update, [box.sizes[axis] for axis in box.order]).transpose(
        np.argsort(box.order).tolist()
    )
    return lax.rev(part, box.flipped) if box.flipped else part


def write_box(buffer: Any, update: Any, starts: Any, *, box: Box) -> jax.Array:
    whole, part = jnp.reshape(buffer, box.frame), arrange(update, box=box)
    if box.sizes != box.extents:
        gaps = [(0, 0, step - 1) for step in box.steps]
        is_written = lax.pad(jnp.ones(box.sizes, bool), False, gaps)
        part = lax.select(
            is_written, lax.pad(part, part.dtype.type(0), gaps), _cut(whole, starts, box.extents)
        )
    return lax.dynamic_update_slice(
        whole, part, list(starts), allow_negative_indices=False
    ).reshape(buffer.shape)


def replace(update: Any, *, box: Box, shape: Shape) -> jax.Array:
    """A write that covers the whole buffer."""
    return arrange(update, box=box).reshape(shape)
