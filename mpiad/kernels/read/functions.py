"""Builtins and NumPy's functions that make statements directly. Each takes the builder first."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np

from mpiad.kernels.form import PRODUCT, Kind, Unknown, Var
from mpiad.kernels.read import arrays, library, linear, numbers
from mpiad.kernels.read.arrays import Indices, Lazy, NumberList, Operand, lazy, stored
from mpiad.kernels.read.building import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    FormBuilder,
    common_type,
    constant,
    result_type,
)


@dataclass
class Counted:
    """What a for loop runs over: the bounds of a range, and the item for each index."""

    bounds: Sequence[Var]
    item: Callable[[Var], Any]


def _unlisted(x: object) -> object:
    return x.array if isinstance(x, NumberList) else x


def picked(builder: FormBuilder, items: tuple[object, ...], at: object) -> object:
    """An item or a slice of a tuple. An index that is no constant becomes a chain of branches."""
    if isinstance(at, slice):
        given = at.start, at.stop, at.step
        bounds = [bound and numbers.index(builder, bound).value for bound in given]
        if bounds.count(None) > given.count(None):
            raise Unknown("a slice of a tuple whose bounds are not constants")
        return items[slice(*bounds)]
    index = numbers.index(builder, at)
    if index.value is not None or len(items) == 1:
        return items[index.value or 0]
    last = numbers.apply(builder, operator.mod, index, constant(len(items)))
    is_last = numbers.apply(builder, operator.eq, last, constant(len(items) - 1))
    return builder.choose(is_last, lambda: items[-1], lambda: picked(builder, items[:-1], last))


def counted(builder: FormBuilder, x: object) -> Counted:
    if isinstance(x, Counted):
        return x
    if isinstance(x, tuple):
        return Counted((ZERO, constant(len(x)), ONE), functools.partial(picked, builder, x))
    x = _unlisted(x)
    if not arrays.is_array(x):
        raise Unknown(f"a loop over a {type(x).__name__}")
    return Counted(
        (ZERO, length(builder, x), ONE), functools.partial(arrays.item, builder, stored(builder, x))
    )


def _from_zero(builder: FormBuilder, x: object) -> Counted:
    """What a loop runs over, with indices that count from zero in steps of one."""
    found = counted(builder, x)
    start, _, step = found.bounds
    if (start, step) == (ZERO, ONE):
        return found
    count = builder.let(Kind.NUMBER, "len(range({}, {}, {}))", found.bounds, numba.int64)
    place = functools.partial(builder.let, Kind.NUMBER, "{} + {} * {}", type=numba.int64)
    return Counted((ZERO, count, ONE), lambda index: found.item(place((start, index, step))))


def _range(builder: FormBuilder, *given: object) -> Counted:
    bounds = [numbers.index(builder, x) for x in given]
    return Counted([*[ZERO] * (len(bounds) == 1), *bounds, ONE][:3], lambda index: index)


def _enumerate(builder: FormBuilder, x: object, start: object = ZERO) -> Counted:
    found = _from_zero(builder, x)
    return Counted(
        found.bounds, lambda i: (numbers.apply(builder, operator.add, i, start), found.item(i))
    )


def _zip(builder: FormBuilder, *given: object) -> Counted:
    found = [_from_zero(builder, x) for x in given]
    count = _extreme(min, builder, tuple(x.bounds[1] for x in found))
    return Counted((ZERO, count, ONE), lambda index: tuple(x.item(index) for x in found))


def _all_indices(builder: FormBuilder, *given: object) -> Counted:
    shape = _shape(builder, given if given[1:] else given[0])
    count = functools.reduce(functools.partial(numbers.apply, builder, operator.mul), shape, ONE)
    return Counted((ZERO, count, ONE), lambda position: arrays.unravelled(builder, position, shape))


def _all_elements(builder: FormBuilder, a: Operand) -> Counted:
    array = stored(builder, a)
    found = _all_indices(builder, builder.shape(array))
    return Counted(
        found.bounds, lambda position: (at := found.item(position), builder.load(array, at))
    )


def length(builder: FormBuilder, x: object) -> Var:
    return constant(len(x)) if isinstance(x, tuple) else lazy(builder, _unlisted(x)).shape[0]


def size(builder: FormBuilder, x: object) -> Var:
    return functools.reduce(
        functools.partial(numbers.apply, builder, operator.mul), lazy(builder, x).shape, ONE
    )


def _extreme(function: Any, builder: FormBuilder, *items: Any) -> Any:
    if len(items) == 1 and arrays.is_array(array := _unlisted(items[0])):
        return FUNCTIONS[np.max if function is max else np.min](builder, array)
    return functools.reduce(
        functools.partial(numbers.apply, builder, function), items if items[1:] else items[0]
    )


def _dtype(thing: object, default: object = float) -> np.dtype:
    if (dtype := numbers.dtype_of(default if thing is None else thing)) is None:
        raise Unknown(f"the dtype {thing}")
    return dtype


def _shape(builder: FormBuilder, shape: object) -> list[Var]:
    return [numbers.index(builder, x) for x in (shape if isinstance(shape, tuple) else [shape])]


def _new(name: str, builder: FormBuilder, shape: object, dtype: object = None) -> Var:
    return builder.new(_shape(builder, shape), _dtype(dtype), name)


def _new_like(name: str, builder: FormBuilder, a: Operand, dtype: object = None) -> Var:
    model = lazy(builder, a)
    return builder.new(model.shape, _dtype(dtype, model.dtype), name)


def _array(builder: FormBuilder, a: object, dtype: object = None) -> Var:
    source = lazy(builder, _unlisted(a))
    if isinstance(a, tuple) and dtype is None:
        return next(iter(source.sources))
    return stored(
        builder, arrays.mapped(builder, lambda x: x, [source], _dtype(dtype, source.dtype))
    )


def as_array(layouts: str, builder: FormBuilder, a: Any, dtype: object = None) -> Operand:
    """An array as it is if it has one of these layouts and the dtype, and otherwise a copy."""
    is_kept = arrays.is_array(a) and a.type.layout in layouts and _dtype(dtype, a.dtype) == a.dtype
    return a if is_kept else _array(builder, a, dtype)


def _reshape(builder: FormBuilder, a: Operand, *shape: object) -> Var:
    lengths = _shape(builder, shape if shape[1:] else shape[0])
    text = f"{{}}.reshape(({'{}, ' * len(lengths)}))"
    return arrays.view(
        builder, stored(builder, as_array("C", builder, a)), text, lengths, len(lengths), "C"
    )


def _ravel(builder: FormBuilder, a: Operand) -> Operand:
    return a if a.type.ndim == 1 and a.type.layout == "C" else _reshape(builder, a, constant(-1))


def _flat(builder: FormBuilder, a: Operand) -> Var:
    row = stored(builder, a if a.type.ndim == 1 else _ravel(builder, a))
    if a.type.ndim > 1 and a.type.layout != "C":
        builder.stand_ins.add(builder.owners[row])
    return row


def _transpose(builder: FormBuilder, a: Operand, *axes: object) -> Operand:
    if axes:
        order = _shape(builder, axes if axes[1:] else axes[0])
        text = f"{{}}.transpose(({'{}, ' * len(order)}))"
        return arrays.view(builder, stored(builder, a), text, order, len(order))
    if a.type.ndim < 2:
        return a
    layout = {"C": "F", "F": "C"}.get(a.type.layout, "A")
    return arrays.view(builder, stored(builder, a), "{}.T", (), a.type.ndim, layout)


def _axis(builder: FormBuilder, axis: object, count: int) -> int:
    if (along := numbers.index(builder, axis).value) is None:
        raise Unknown("an axis that is no constant")
    return along % max(1, count)


def _swapaxes(builder: FormBuilder, a: Operand, axis1: object, axis2: object) -> Operand:
    one, other = (_axis(builder, axis, a.type.ndim) for axis in (axis1, axis2))
    return _transpose(
        builder, a, tuple(constant({one: other, other: one}.get(n, n)) for n in range(a.type.ndim))
    )


def _expand_dims(builder: FormBuilder, a: Operand, axis: object) -> Operand:
    return arrays.item(
        builder, stored(builder, a), (*[slice(None)] * _axis(builder, axis, a.type.ndim + 1), None)
    )


def _flip(builder: FormBuilder, m: Operand) -> Operand:
    return arrays.item(
        builder, stored(builder, m), (slice(None, None, constant(-1)),) * m.type.ndim
    )


def _nonzero(builder: FormBuilder, a: Operand) -> tuple[Var, ...]:
    mask = stored(builder, arrays.elementwise(builder, operator.ne, a, ZERO))
    found = lazy(builder, _opaque(np.flatnonzero, builder, mask))

    def along(axis: int, at: Indices) -> Var:
        return arrays.unravelled(builder, found.element(at), builder.shape(mask))[axis]

    return tuple(
        stored(builder, replace(found, element=functools.partial(along, n)))
        for n in range(mask.type.ndim)
    )


def _where(builder: FormBuilder, condition: Operand, x: object = None, y: object = None) -> object:
    if x is None:
        return _nonzero(builder, condition)

    def select(test: Var, a: Var, b: Var) -> Var:
        return builder.choose(numbers.truth(builder, test), lambda: a, lambda: b)

    type = common_type(*(numba.from_dtype(lazy(builder, each).dtype) for each in (x, y)))
    return arrays.mapped(builder, select, (condition, x, y), _dtype(type))


def _reduce(
    combine: object, first: Var | int | None, builder: FormBuilder, a: Operand, axis: object = None
) -> Var:
    """Combine all elements, or those along an axis. With no `first`, it starts from one of them."""
    source = lazy(builder, a)
    dtype = np.dtype(np.int64) if first is not None and source.dtype.kind in "bi" else source.dtype
    along = 0 if axis is None else _axis(builder, axis, len(source.shape))

    def reduced(outer: Indices) -> Var:
        def step(total: Var, inner: Indices) -> Var:
            element = source.element((*outer[:along], *inner, *outer[along:]))
            if combine in (operator.or_, operator.and_):
                element = numbers.truth(builder, element)
            return numbers.apply(builder, combine, total, element)

        if first is not None:
            start = first if isinstance(first, Var) else constant(dtype.type(first))
        elif dtype.kind == "f":  # The first element would be tied with itself.
            start = constant(dtype.type(-np.inf if combine is np.maximum else np.inf))
        else:
            start = source.element(
                (*outer[:along], *[ZERO] * (len(source.shape) - len(outer)), *outer[along:])
            )
        return arrays.fold(
            builder, source.shape if axis is None else source.shape[along : along + 1], start, step
        )

    shape = () if axis is None else (*source.shape[:along], *source.shape[along + 1 :])
    return stored(builder, Lazy(shape, dtype, reduced, source.sources)) if shape else reduced(())


def _concatenate(builder: FormBuilder, items: Sequence[Operand], axis: object = ZERO) -> Var:
    parts = [lazy(builder, x) for x in items]
    along = _axis(builder, axis, len(parts[0].shape))
    ends, shape = [ZERO], list(parts[0].shape)
    for part in parts:
        ends.append(numbers.apply(builder, operator.add, ends[-1], part.shape[along]))
    shape[along] = ends[-1]
    joined = builder.new(shape, np.result_type(*(part.dtype for part in parts)))
    for part, start, stop in zip(parts, ends, ends[1:]):
        arrays.assign(builder, joined, (*[slice(None)] * along, slice(start, stop)), part)
    return joined


def _stack(builder: FormBuilder, items: Sequence[Operand], axis: object = ZERO) -> Var:
    return _concatenate(builder, [_expand_dims(builder, x, axis) for x in items], axis)


def _stacked_along(axis: int, added: int, builder: FormBuilder, items: Sequence[Operand]) -> Var:
    """Join arrays along an axis. A vector first gets the new axis `added`."""
    parts = [_expand_dims(builder, x, constant(added)) if x.type.ndim == 1 else x for x in items]
    return _concatenate(builder, parts, constant(axis))


def _fixed(builder: FormBuilder, x: Var) -> Var:
    return builder.let(Kind.NUMBER, "{}", [x], x.type, "fixed")


def _print(builder: FormBuilder, *_: object) -> None:
    builder.prints = True


def _by_blas(builder: FormBuilder, a: Var, b: Var) -> Var:
    return builder.let(Kind.OPAQUE, "np.dot({}, {})", [a, b], a.type, PRODUCT)


def _opaque(function: Any, builder: FormBuilder, *given: object, side: object = None) -> Var:
    """Leave a function to numba. It has no derivative, and only reads its arguments."""
    operands = [stored(builder, x) for x in given]
    if not all(isinstance(x, Var) for x in operands):
        raise Unknown(f"np.{function.__name__} with these arguments")
    keyword = f"side={side!r}" if side in ("left", "right") else ""
    text = f"np.{function.__name__}({'{}, ' * len(given)}{keyword})"
    type = result_type(function, *(x.type for x in operands))
    return builder.let(Kind.OPAQUE, text, operands, type, function.__name__)


FUNCTIONS: dict[object, Callable[..., Any]] = {
    **dict.fromkeys((range, numba.prange), _range),
    enumerate: _enumerate,
    zip: _zip,
    **dict.fromkeys((np.ndindex, numba.pndindex), _all_indices),
    np.ndenumerate: _all_elements,
    len: length,
    library.fixed: _fixed,
    linear.by_blas: _by_blas,
    library.order_of: functools.partial(_opaque, np.argsort),
    numba.literally: lambda builder, x: x,
    # The derivatives run on one thread.
    numba.get_num_threads: lambda builder: constant(numba.get_num_threads()),
    numba.get_thread_id: lambda builder: ZERO,
    **{f: lambda builder, dtype, f=f: f(_dtype(dtype)) for f in (np.finfo, np.iinfo)},
    type: lambda builder, x: x.dtype,
    print: _print,
    divmod: lambda builder, a, b: tuple(
        numbers.apply(builder, f, a, b) for f in (operator.floordiv, operator.mod)
    ),
    **{f: functools.partial(_extreme, f) for f in (min, max)},
    **{getattr(np, name): functools.partial(_new, name) for name in ("empty", "zeros", "ones")},
    **{
        getattr(np, f"{name}_like"): functools.partial(_new_like, name)
        for name in ("empty", "zeros", "ones")
    },
    **dict.fromkeys((np.array, np.copy, np.ndarray.astype), _array),
    np.asarray: functools.partial(as_array, "CFA"),
    np.ascontiguousarray: functools.partial(as_array, "C"),
    np.asfortranarray: functools.partial(as_array, "F"),
    np.swapaxes: _swapaxes,
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.flatiter: _flat,
    np.transpose: _transpose,
    np.expand_dims: _expand_dims,
    np.flip: _flip,
    np.nonzero: _nonzero,
    np.shape: lambda builder, a: lazy(builder, a).shape,
    np.size: size,
    np.ndim: lambda builder, a: constant(len(lazy(builder, a).shape)),
    np.where: _where,
    np.sum: functools.partial(_reduce, operator.add, 0),
    np.prod: functools.partial(_reduce, operator.mul, 1),
    **dict.fromkeys((np.max, np.amax), functools.partial(_reduce, np.maximum, None)),
    **dict.fromkeys((np.min, np.amin), functools.partial(_reduce, np.minimum, None)),
    np.any: functools.partial(_reduce, operator.or_, FALSE),
    np.all: functools.partial(_reduce, operator.and_, TRUE),
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.hstack: lambda builder, items: _concatenate(
        builder, items, constant(int(items[0].type.ndim > 1))
    ),
    np.vstack: functools.partial(_stacked_along, 0, 0),
    np.column_stack: functools.partial(_stacked_along, 1, 1),
    # These only read their arguments, and make a new result.
    **{
        getattr(np, name): functools.partial(_opaque, getattr(np, name))
        for name in ("searchsorted", "digitize", "unique")
    },
}
