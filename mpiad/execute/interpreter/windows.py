"""Strided parts of arrays that are in C order. Offsets and strides are counted in elements."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpiad.execute.interpreter.code import Form, Shape, Variable
from mpiad.execute.interpreter.parts import StridedBox


class Window(NamedTuple):
    """The elements of an array that start at `offset` and follow these strides."""

    array: Variable
    offset: int
    shape: Shape
    strides: Shape  # Zero along an axis of length one.

    @staticmethod
    def whole(array: Variable) -> "Window":
        return Window(array, 0, array.shape, _dense(array.shape))

    @property
    def is_dense(self) -> bool:
        return self.strides == _dense(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and math.prod(self.shape) == self.array.size

    def broadcast(self, shape: Shape) -> "Window":
        return Window(
            self.array, self.offset, shape, (0,) * (len(shape) - len(self.shape)) + self.strides
        )

    def reshaped(self, shape: Shape) -> "Window | None":
        """The same elements with another shape, or None if that would take a copy."""
        if not shape:
            return Window(self.array, self.offset, (), ())
        runs = [(length, stride) for length, (stride,) in merged(self.shape, [self.strides])]
        strides = []
        left, stride = 1, 0  # What is left of the current run, and its next stride.
        for length in reversed(shape):
            if length > 1 and left == 1:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.append(stride * (length > 1))
            left //= length
            stride *= length
        return Window(self.array, self.offset, shape, tuple(strides[::-1]))

    def viewed(self, form: Form, shape: Shape) -> "Window | None":
        """The result of an instruction that makes a view of this window."""
        if form.kind == "reshape":
            return self.reshaped(shape)
        if form.kind == "broadcast":
            return self.broadcast(shape)
        if form.kind == "slice":
            axis, start = form.detail
            return self.sliced(axis, start, shape[axis])
        return self.boxed(*form.detail)

    def sliced(self, axis: int, start: int, length: int) -> "Window":
        array, offset, shape, strides = self
        return Window(
            array,
            offset + start * strides[axis],
            (*shape[:axis], length, *shape[axis + 1 :]),
            (*strides[:axis], strides[axis] * (length > 1), *strides[axis + 1 :]),
        )

    def boxed(self, box: StridedBox, starts: Sequence[int]) -> "Window | None":
        frame = self.reshaped(box.frame)
        return frame and frame.cut(box, starts).reshaped(box.shape)

    def cut(self, box: StridedBox, starts: Sequence[int]) -> "Window":
        """A box of a window that has the shape of its frame, with the axes in the box's order."""
        sizes = box.sizes
        offset = self.offset + sum(map(operator.mul, starts, self.strides))
        steps = [s * step if n > 1 else 0 for s, step, n in zip(self.strides, box.steps, sizes)]
        for axis in box.flipped:
            offset += (sizes[axis] - 1) * steps[axis]
            steps[axis] = -steps[axis]
        shape = tuple([sizes[axis] for axis in box.order])
        return Window(self.array, offset, shape, tuple([steps[axis] for axis in box.order]))


def positions(x: Variable) -> Window:
    """The window of integers that a loop indexes with."""
    return Window.whole(x._replace(dtype=np.dtype(np.int64)))


@functools.lru_cache(maxsize=1 << 10)
def _dense(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) * (length > 1) for axis, length in enumerate(shape)])


def merged(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """The fewest axes that visit the same elements in the same order.

    `strides` has those of several windows. Each axis is its length, and every window's stride.
    """
    axes: list[tuple[int, Shape]] = []
    for length, steps in zip(shape, zip(*strides)):
        if length > 1:
            if axes and axes[-1][1] == tuple([length * step for step in steps]):
                length *= axes.pop()[0]
            axes.append((length, steps))
    return axes
