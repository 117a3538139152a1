"""Instructions that read and write parts of an array.

They and their derivatives cost the size of the part.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from mpiad.execute.cotangents import owned, wide
from mpiad.execute.interpreter.code import MOVE, Code, Form, Gives, Memory, Pull, Shape, Variable
from mpiad.transform import Care

_GATHER, _SCATTER = Form("gather"), Form("scatter")
_MOST = 0.75  # Of an array. A fused loop writes that much to a new one.


class Box(Protocol):
    """A strided slice of an array that is reshaped to `frame`, as in `recorder/regions.py`."""

    @property
    def frame(self) -> Shape: ...
    @property
    def sizes(self) -> Shape: ...
    @property
    def steps(self) -> Shape: ...
    @property
    def flipped(self) -> Shape: ...
    @property
    def order(self) -> Shape: ...
    @property
    def shape(self) -> Shape: ...


def _viewer(box: Box, fixed: Shape | None) -> Callable[[Any, Any], Any]:
    """From an array with the frame's shape and the starts to a view with the box's elements in
    order.
    """
    spans = [(size * step, step) for size, step in zip(box.sizes, box.steps)]
    flipped, order = box.flipped, box.order

    def index(starts: Sequence[int]) -> tuple[Any, ...]:
        return *[slice(at, at + span, step) for at, (span, step) in zip(starts, spans)], ...

    known = None if fixed is None else index(fixed)

    def cut(whole: Any, starts: Any) -> Any:
        return whole[known or index(starts.tolist())]

    if flipped:
        return lambda whole, starts: np.flip(cut(whole, starts), flipped).transpose(order)
    return (
        cut
        if list(order) == sorted(order)
        else lambda whole, starts: cut(whole, starts).transpose(order)
    )


def _fixed(code: Code, starts: Variable) -> Shape | None:
    return tuple(code.constants[starts.slot].tolist()) if starts.slot in code.constants else None


def read_box(code: Code, x: Variable, starts: Variable, box: Box) -> Variable:
    """A small part is copied, so that it does not stop the array from being overwritten or freed."""
    fixed = _fixed(code, starts)
    view, frame, shape, is_small = (
        _viewer(box, fixed),
        box.frame,
        box.shape,
        2 * math.prod(box.shape) < x.size,
    )
    is_whole, inverse = (
        box.sizes == frame and not box.flipped,
        sorted(box.order, key=box.order.__getitem__),
    )

    def read(x: Any, starts: Any) -> Any:
        part = view(x.reshape(frame), starts)
        return (part.copy() if is_small else part).reshape(shape)

    def added(bar: Any, total: Any, starts: Any) -> Any:
        whole = owned(total, x.shape, x.dtype).reshape(frame)
        part = view(whole, starts)
        if total is None:
            part[...] = bar.reshape(part.shape)
        else:
            part += bar.reshape(part.shape)
        return whole.reshape(x.shape)

    def rearranged(bar: Any) -> Any:
        return bar.reshape([frame[axis] for axis in box.order]).transpose(inverse).reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        return (
            Pull(rearranged, (), Gives.SAME)
            if is_whole
            else Pull(added, (starts.slot,), Gives.TOTAL)
        )

    if is_small:
        return code.emit(read, (x, starts), shape, x.dtype, pull, form=MOVE)
    form = MOVE if fixed is None else Form("box", (box, fixed))
    if is_whole and tuple(box.order) == (1, 0):
        code.transposes.add(len(code.variables))
    return code.emit(read, (x, starts), shape, x.dtype, pull, Memory.VIEW, form=form)


def write_box(code: Code, x: Variable, update: Variable, starts: Variable, box: Box) -> Variable:
    view, frame = _viewer(box, fixed := _fixed(code, starts)), box.frame

    def write(x: Any, update: Any, starts: Any) -> Any:
        whole = x.reshape(frame)
        part = view(whole, starts)
        part[...] = update.reshape(part.shape)
        return whole.reshape(x.shape)

    def written(bar: Any, starts: Any) -> Any:
        return view(bar.reshape(frame), starts).copy().reshape(update.shape)

    def left(bar: Any, starts: Any) -> Any:
        whole = owned(bar, x.shape, x.dtype).reshape(frame)
        view(whole, starts).fill(0)
        return whole.reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        return Pull(written, (starts.slot,)) if number else Pull(left, (starts.slot,), Gives.SAME)

    is_inside = (
        fixed and update.size > _MOST * x.size and (frame, box.sizes) == (x.shape, update.shape)
    )
    is_plain = (
        is_inside and max(box.steps) == 1 and box.shape == box.sizes and update.dtype == x.dtype
    )
    form = Form("write", (box, fixed)) if is_plain else MOVE
    return code.emit(
        write,
        (x, update, starts),
        x.shape,
        x.dtype,
        pull,
        Memory.OVERWRITES,
        update.size,
        form=form,
    )


def gather(code: Code, x: Variable, positions: Variable) -> Variable:
    """Positions are in the flattened array, here and below."""

    def added(bar: Any, total: Any, positions: Any) -> Any:
        flat = owned(total, x.shape, x.dtype).reshape(-1)
        np.add.at(flat, positions.reshape(-1), bar.reshape(-1))
        return flat.reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        return Pull(added, (positions.slot,), Gives.TOTAL)

    return code.emit(_taken, (x, positions), positions.shape, x.dtype, pull, form=_GATHER)


def scatter(code: Code, x: Variable, update: Variable, positions: Variable) -> Variable:
    """The positions are distinct."""

    def write(x: Any, update: Any, positions: Any) -> Any:
        flat = x.reshape(-1)
        flat[positions] = update
        return flat.reshape(x.shape)

    def left(bar: Any, positions: Any) -> Any:
        return write(owned(bar, x.shape, x.dtype), 0, positions)

    def pull(number: int, care: Care) -> Pull:
        return (
            Pull(_taken, (positions.slot,)) if number else Pull(left, (positions.slot,), Gives.SAME)
        )

    return code.emit(
        write,
        (x, update, positions),
        x.shape,
        x.dtype,
        pull,
        Memory.OVERWRITES,
        update.size,
        form=MOVE,
    )


def scatter_add(code: Code, x: Variable, update: Variable, positions: Variable) -> Variable:
    def add(x: Any, update: Any, positions: Any) -> Any:
        flat = x.reshape(-1)
        np.add.at(flat, positions, update)
        return flat.reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        return Pull(_taken, (positions.slot,)) if number else Pull(np.asarray, (), Gives.SAME)

    # That copies `x`.
    form = _SCATTER if update.shape == positions.shape and 2 * update.size >= x.size else None
    return code.emit(
        add,
        (x, update, positions),
        x.shape,
        x.dtype,
        pull,
        Memory.OVERWRITES,
        update.size,
        form=form,
    )


def accumulate(code: Code, terms: Variable, positions: Variable, size: int) -> Variable:
    """The sum of the terms at each position."""

    def summed(terms: Any, positions: Any) -> Any:
        total = np.zeros(size, wide(terms.dtype))
        np.add.at(total, positions, terms.astype(total.dtype, copy=False))
        return total.astype(terms.dtype, copy=False)

    def pull(number: int, care: Care) -> Pull:
        return Pull(_taken, (positions.slot,))

    return code.emit(
        summed, (terms, positions), (size,), terms.dtype, pull, work=terms.size, form=_SCATTER
    )


def _taken(x: Any, positions: Any) -> Any:
    return x.take(positions)
