"""Strided parts of arrays that are in C order. Offsets and strides are counted in elements."""

import math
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
            strides = tuple([stride * (length > 1) for length, stride in zip(shape, self.strides)])
            return Window(self.array, self.offset + start * self.strides[axis], shape, strides)
        return self.boxed(*form.detail)

    def boxed(self, box: StridedBox, starts: Sequence[int]) -> "Window | None":
        if (frame := self.reshaped(box.frame)) is None:
            return None
        offset = frame.offset + sum([at * stride for at, stride in zip(starts, frame.strides)])
        steps = [stride * step for stride, step in zip(frame.strides, box.steps)]
        for axis in box.flipped:
            offset += (box.sizes[axis] - 1) * steps[axis]
            steps[axis] = -steps[axis]
        sizes = tuple([box.sizes[axis] for axis in box.order])
        strides = tuple([steps[axis] for axis in box.order])
        return Window(self.array, offset, sizes, strides).reshaped(box.shape)


def positions(x: Variable) -> Window:
    """The window of integers that a loop indexes with."""
    return Window.whole(x._replace(dtype=np.dtype(np.int64)))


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
