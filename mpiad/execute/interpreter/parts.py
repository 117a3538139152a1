"""Instructions that read and write parts of an array.

They and their derivatives cost the size of the part. Positions are in the flattened array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy import ndarray

from mpiad.execute.cotangents import Cotangent, owned, wide
from mpiad.execute.interpreter import moves, selections
from mpiad.execute.interpreter.code import Code, Form, Gives, Memory, Pull, Shape, Variable
from mpiad.transform import Care

_ADD_AT, _GATHER, _PUT, _SCATTER = map(Form, ("add_at", "gather", "put", "scatter"))
_MOST = 0.75  # Of an array. A fused loop writes that much to a new one.


class StridedBox(Protocol):
    """A strided slice of an array that is reshaped to `frame`, as in `trace/regions.py`."""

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


def _viewer(box: StridedBox, fixed: Shape | None) -> Callable[[ndarray, ndarray], ndarray]:
    """A function from an array of the frame's shape, and the starts, to a view of the box.

    The view has the box's elements in order. If the starts are `fixed`, the given ones are ignored.
    """
    spans = [(size * step, step) for size, step in zip(box.sizes, box.steps)]
    flipped, order = box.flipped, box.order

    def index(starts: Sequence[int]) -> tuple[Any, ...]:
        return *[slice(at, at + span, step) for at, (span, step) in zip(starts, spans)], ...

    known = None if fixed is None else index(fixed)

    def cut(whole: ndarray, starts: ndarray) -> ndarray:
        return whole[known or index(starts.tolist())]

    if flipped:
        return lambda whole, starts: np.flip(cut(whole, starts), flipped).transpose(order)
    if list(order) == sorted(order):
        return cut
    return lambda whole, starts: cut(whole, starts).transpose(order)


def _fixed(code: Code, starts: Variable) -> Shape | None:
    return tuple(code.constants[starts.slot].tolist()) if starts.slot in code.constants else None


def read_box(code: Code, x: Variable, starts: Variable, box: StridedBox) -> Variable:
    """Read a box. A small one is copied, so that the array can still be overwritten or freed."""
    fixed = _fixed(code, starts)
    frame, shape = box.frame, box.shape
    if fixed and (z := code.pairs.get(x.slot)) and _is_one_part(box, z):
        return moves.reshape(code, moves.part_of(code, z, is_imaginary=bool(fixed[-1])), shape)
    view = _viewer(box, fixed)
    is_a_field = box.sizes == (1, *frame[1:]) != frame
    is_small = is_a_field or 2 * math.prod(shape) < x.size
    is_whole = box.sizes == frame and not box.flipped
    inverse = sorted(box.order, key=box.order.__getitem__)

    def read(x: ndarray, starts: ndarray) -> ndarray:
        part = view(x.reshape(frame), starts)
        return (part.copy() if is_small else part).reshape(shape)

    def added(bar: ndarray, total: Cotangent, starts: ndarray) -> ndarray:
        whole = owned(total, x.shape, x.dtype).reshape(frame)
        part = view(whole, starts)
        if total is None:
            part[...] = bar.reshape(part.shape)
        else:
            part += bar.reshape(part.shape)
        return whole.reshape(x.shape)

    def rearranged(bar: ndarray) -> ndarray:
        return bar.reshape([frame[axis] for axis in box.order]).transpose(inverse).reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        if is_whole:
            return Pull(rearranged, (), Gives.SAME)
        return Pull(added, (starts.slot,), Gives.TOTAL)

    form = Form("part" if is_small or fixed is None else "box", (box, fixed))
    if is_small:
        return code.emit(read, (x, starts), shape, x.dtype, pull, form=form)
    if is_whole and tuple(box.order) == (1, 0):
        code.transposes.add(len(code.variables))
    return code.emit(read, (x, starts), shape, x.dtype, pull, Memory.VIEW, form=form)


def _is_one_part(box: StridedBox, z: Variable) -> bool:
    """Whether a box in the pairs of a complex array is just its real or its imaginary part."""
    is_in_order = not box.flipped and list(box.order) == sorted(box.order)
    return is_in_order and box.frame == (*z.shape, 2) and box.sizes == (*z.shape, 1)


def write_box(
    code: Code, x: Variable, update: Variable, starts: Variable, box: StridedBox
) -> Variable:
    fixed = _fixed(code, starts)
    view = _viewer(box, fixed)
    frame = box.frame

    def write(x: ndarray, update: ndarray, starts: ndarray) -> ndarray:
        whole = x.reshape(frame)
        part = view(whole, starts)
        part[...] = update.reshape(part.shape)
        return whole.reshape(x.shape)

    def written(bar: ndarray, starts: ndarray) -> ndarray:
        return view(bar.reshape(frame), starts).copy().reshape(update.shape)

    def left(bar: ndarray, starts: ndarray) -> ndarray:
        whole = owned(bar, x.shape, x.dtype).reshape(frame)
        view(whole, starts).fill(0)
        return whole.reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        return Pull(written, (starts.slot,)) if number else Pull(left, (starts.slot,), Gives.SAME)

    is_most = update.size > _MOST * x.size
    keeps_shapes = frame == x.shape and box.sizes == box.shape == update.shape
    is_plain = fixed and is_most and keeps_shapes and max(box.steps) == 1
    form = Form("write" if is_plain and update.dtype == x.dtype else "write_part", (box, fixed))
    return _overwriting(code, write, (x, update, starts), pull, form)


def gather(code: Code, x: Variable, positions: Variable) -> Variable:
    """The elements at these positions."""
    added = functools.partial(added_at, x.shape, x.dtype)

    def pull(number: int, care: Care) -> Pull:
        return Pull(added, (positions.slot,), Gives.TOTAL)

    return code.emit(_taken, (x, positions), positions.shape, x.dtype, pull, form=_GATHER)


def added_at(
    shape: Shape, dtype: np.dtype, bar: ndarray, total: Cotangent, positions: ndarray
) -> ndarray:
    """The pull of a gather from an array of this shape and dtype."""
    flat = owned(total, shape, dtype).reshape(-1)
    selections.add(flat, positions.reshape(-1), bar.reshape(-1))
    return flat.reshape(shape)


def select(code: Code, x: Variable, key: Variable, shape: Shape) -> Variable:
    """The rows at these indices, or where a mask is true."""
    pull = Pull(functools.partial(selections.added, x.shape, x.dtype), (key.slot,), Gives.TOTAL)
    return code.emit(selections.taken, (x, key), shape, x.dtype, lambda *_: pull)


def scatter(code: Code, x: Variable, update: Variable, positions: Variable) -> Variable:
    """Write at these positions, which are distinct."""

    def write(x: ndarray, update: ndarray | int, positions: ndarray) -> ndarray:
        flat = x.reshape(-1)
        flat[positions] = update
        return flat.reshape(x.shape)

    def left(bar: ndarray, positions: ndarray) -> ndarray:
        return write(owned(bar, x.shape, x.dtype), 0, positions)

    def pull(number: int, care: Care) -> Pull:
        if number:
            return Pull(_taken, (positions.slot,))
        return Pull(left, (positions.slot,), Gives.SAME)

    return _overwriting(code, write, (x, update, positions), pull, _PUT)


def scatter_add(code: Code, x: Variable, update: Variable, positions: Variable) -> Variable:
    def add(x: ndarray, update: ndarray, positions: ndarray) -> ndarray:
        flat = x.reshape(-1)
        np.add.at(flat, positions, update)
        return flat.reshape(x.shape)

    def pull(number: int, care: Care) -> Pull:
        return Pull(_taken, (positions.slot,)) if number else Pull(np.asarray, (), Gives.SAME)

    # A fused scatter copies `x`, so it pays only for a large update.
    form = _SCATTER if update.shape == positions.shape and 2 * update.size >= x.size else _ADD_AT
    return _overwriting(code, add, (x, update, positions), pull, form)


def accumulate(code: Code, terms: Variable, positions: Variable, size: int) -> Variable:
    """The sum of the terms at each position."""

    def summed(terms: ndarray, positions: ndarray) -> ndarray:
        total = np.zeros(size, wide(terms.dtype))
        selections.add(total, positions, terms.astype(total.dtype, copy=False))
        return total.astype(terms.dtype, copy=False)

    def pull(number: int, care: Care) -> Pull:
        return Pull(_taken, (positions.slot,))

    return code.emit(
        summed, (terms, positions), (size,), terms.dtype, pull, work=terms.size, form=_SCATTER
    )


def _overwriting(
    code: Code,
    write: Callable[[ndarray, ndarray, ndarray], ndarray],
    operands: tuple[Variable, Variable, Variable],
    pull: Callable[[int, Care], Pull],
    form: Form,
) -> Variable:
    """Add an instruction that puts its second operand into its first, in place."""
    x, update, _ = operands
    return code.emit(
        write, operands, x.shape, x.dtype, pull, Memory.OVERWRITES, update.size, form=form
    )


def _taken(x: ndarray, positions: ndarray) -> ndarray:
    return x.take(positions)
