"""Builtins and NumPy's functions that make statements directly. Each takes the builder first."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np

from mpiad.kernels.form import Kind, Unknown, Var
from mpiad.kernels.read import arrays, library, numbers
from mpiad.kernels.read.arrays import Indices, Items, Lazy, lazy, stored
from mpiad.kernels.read.building import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Builder,
    common_type,
    constant,
    result_type,
)


@dataclass
class Counted:
    """What a for loop runs over."""

    bounds: Sequence[Var]
    item: Callable[[Var], Any]


def _unlisted(x: Any) -> Any:
    return x.array if isinstance(x, Items) else x


def picked(builder: Builder, items: tuple[Any, ...], at: Any) -> Any:
    if isinstance(at, slice):
        bounds = [
            bound and numbers.index(builder, bound).value for bound in (at.start, at.stop, at.step)
        ]
        if sum(bound is None for bound in bounds) > sum(
            bound is None for bound in (at.start, at.stop, at.step)
        ):
            raise Unknown("a slice of a tuple whose bounds are not constants")
        return items[slice(*bounds)]
    at = numbers.index(builder, at)
    if at.value is not None or len(items) == 1:
        return items[at.value or 0]
    last = numbers.apply(builder, operator.mod, at, constant(len(items)))
    is_last = numbers.apply(builder, operator.eq, last, constant(len(items) - 1))
    return builder.choose(is_last, lambda: items[-1], lambda: picked(builder, items[:-1], last))


def counted(builder: Builder, x: Any) -> Counted:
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


def _from_zero(builder: Builder, x: Any) -> Counted:
    found = counted(builder, x)
    start, _, step = found.bounds
    if (start, step) == (ZERO, ONE):
        return found
    count = builder.let(Kind.NUMBER, "len(range({}, {}, {}))", found.bounds, numba.int64)
    place = functools.partial(builder.let, Kind.NUMBER, "{} + {} * {}", type=numba.int64)
    return Counted((ZERO, count, ONE), lambda index: found.item(place((start, index, step))))


def _range(builder: Builder, *given: Any) -> Counted:
    bounds = [numbers.index(builder, x) for x in given]
    return Counted([*[ZERO] * (len(bounds) == 1), *bounds, ONE][:3], lambda index: index)


def _enumerate(builder: Builder, x: Any, start: Any = ZERO) -> Counted:
    found = _from_zero(builder, x)
    return Counted(
        found.bounds, lambda i: (numbers.apply(builder, operator.add, i, start), found.item(i))
    )


def _zip(builder: Builder, *given: Any) -> Counted:
    found = [_from_zero(builder, x) for x in given]
    count = _extreme(min, builder, tuple(x.bounds[1] for x in found))
    return Counted((ZERO, count, ONE), lambda index: tuple(x.item(index) for x in found))


def _all_indices(builder: Builder, *given: Any) -> Counted:
    shape = _shape(builder, given if given[1:] else given[0])
    count = functools.reduce(functools.partial(numbers.apply, builder, operator.mul), shape, ONE)
    return Counted((ZERO, count, ONE), lambda position: arrays.unravelled(builder, position, shape))


def _all_elements(builder: Builder, a: Any) -> Counted:
    array = stored(builder, a)
    found = _all_indices(builder, builder.shape(array))
    return Counted(
        found.bounds, lambda position: (at := found.item(position), builder.load(array, at))
    )


def length(builder: Builder, x: Any) -> Var:
    return constant(len(x)) if isinstance(x, tuple) else lazy(builder, _unlisted(x)).shape[0]


def size(builder: Builder, x: Any) -> Var:
    return functools.reduce(
        functools.partial(numbers.apply, builder, operator.mul), lazy(builder, x).shape, ONE
    )


def _extreme(function: Any, builder: Builder, *items: Any) -> Any:
    if len(items) == 1 and arrays.is_array(array := _unlisted(items[0])):
        return FUNCTIONS[np.max if function is max else np.min](builder, array)
    return functools.reduce(
        functools.partial(numbers.apply, builder, function), items if items[1:] else items[0]
    )


def _dtype(thing: Any, default: Any = float) -> np.dtype:
    if (dtype := numbers.dtype_of(default if thing is None else thing)) is None:
        raise Unknown(f"the dtype {thing}")
    return dtype


def _shape(builder: Builder, shape: Any) -> list[Var]:
    return [numbers.index(builder, x) for x in (shape if isinstance(shape, tuple) else [shape])]


def _new(name: str, builder: Builder, shape: Any, dtype: Any = None) -> Var:
    return builder.new(_shape(builder, shape), _dtype(dtype), name)


def _new_like(name: str, builder: Builder, a: Any, dtype: Any = None) -> Var:
    model = lazy(builder, a)
    return builder.new(model.shape, _dtype(dtype, model.dtype), name)


def _array(builder: Builder, a: Any, dtype: Any = None) -> Any:
    source = lazy(builder, _unlisted(a))
    if isinstance(a, tuple) and dtype is None:
        return next(iter(source.sources))
    return stored(
        builder, arrays.mapped(builder, lambda x: x, [source], _dtype(dtype, source.dtype))
    )


def as_array(layouts: str, builder: Builder, a: Any, dtype: Any = None) -> Any:
    is_kept = arrays.is_array(a) and a.type.layout in layouts and _dtype(dtype, a.dtype) == a.dtype
    return a if is_kept else _array(builder, a, dtype)


def _reshape(builder: Builder, a: Any, *shape: Any) -> Var:
    lengths = _shape(builder, shape if shape[1:] else shape[0])
    text = f"{{}}.reshape(({'{}, ' * len(lengths)}))"
    return arrays.view(
        builder, stored(builder, as_array("C", builder, a)), text, lengths, len(lengths), "C"
    )


def _ravel(builder: Builder, a: Any) -> Any:
    return a if a.type.ndim == 1 and a.type.layout == "C" else _reshape(builder, a, constant(-1))


def _flat(builder: Builder, a: Any) -> Any:
    row = stored(builder, a if a.type.ndim == 1 else _ravel(builder, a))
    if a.type.ndim > 1 and a.type.layout != "C":
        builder.stand_ins.add(builder.owners[row])
    return row


def _transpose(builder: Builder, a: Any, *axes: Any) -> Any:
    if axes:
        order = _shape(builder, axes if axes[1:] else axes[0])
        return arrays.view(
            builder,
            stored(builder, a),
            f"{{}}.transpose(({'{}, ' * len(order)}))",
            order,
            len(order),
        )
    layout = {"C": "F", "F": "C"}.get(a.type.layout, "A")
    return (
        a
        if a.type.ndim < 2
        else arrays.view(builder, stored(builder, a), "{}.T", (), a.type.ndim, layout)
    )


def _axis(builder: Builder, axis: Any, count: int) -> int:
    if (along := numbers.index(builder, axis).value) is None:
        raise Unknown("an axis that is no constant")
    return along % max(1, count)  # type: ignore[no-any-return]


def _swapaxes(builder: Builder, a: Any, axis1: Any, axis2: Any) -> Any:
    one, other = (_axis(builder, axis, a.type.ndim) for axis in (axis1, axis2))
    return _transpose(
        builder, a, tuple(constant({one: other, other: one}.get(n, n)) for n in range(a.type.ndim))
    )


def _expand_dims(builder: Builder, a: Any, axis: Any) -> Any:
    return arrays.item(
        builder, stored(builder, a), (*[slice(None)] * _axis(builder, axis, a.type.ndim + 1), None)
    )


def _flip(builder: Builder, m: Any) -> Any:
    return arrays.item(
        builder, stored(builder, m), (slice(None, None, constant(-1)),) * m.type.ndim
    )


def _nonzero(builder: Builder, a: Any) -> tuple[Any, ...]:
    mask = stored(builder, arrays.elementwise(builder, operator.ne, a, ZERO))
    found = lazy(builder, _opaque(np.flatnonzero, builder, mask))

    def along(axis: int, at: Indices) -> Var:
        return arrays.unravelled(builder, found.element(at), builder.shape(mask))[axis]

    return tuple(
        stored(builder, replace(found, element=functools.partial(along, n)))
        for n in range(mask.type.ndim)
    )


def _where(builder: Builder, condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None:
        return _nonzero(builder, condition)

    def select(test: Var, a: Var, b: Var) -> Any:
        return builder.choose(numbers.truth(builder, test), lambda: a, lambda: b)

    type = common_type(*(numba.from_dtype(lazy(builder, each).dtype) for each in (x, y)))
    return arrays.mapped(builder, select, (condition, x, y), _dtype(type))


def _reduce(combine: Any, first: Any, builder: Builder, a: Any, axis: Any = None) -> Any:
    """With no `first`, it starts from the first element."""
    source = lazy(builder, a)
    dtype = np.dtype(np.int64) if first is not None and source.dtype.kind in "bi" else source.dtype
    along = 0 if axis is None else _axis(builder, axis, len(source.shape))

    def reduced(outer: Indices) -> Any:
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


def _concatenate(builder: Builder, items: Any, axis: Any = ZERO) -> Var:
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


def _stack(builder: Builder, items: Any, axis: Any = ZERO) -> Var:
    return _concatenate(builder, [_expand_dims(builder, x, axis) for x in items], axis)


def _stacked_along(axis: int, added: int, builder: Builder, items: Any) -> Var:
    """A vector first gets the axis `added`."""
    parts = [_expand_dims(builder, x, constant(added)) if x.type.ndim == 1 else x for x in items]
    return _concatenate(builder, parts, constant(axis))


def _fixed(builder: Builder, x: Var) -> Var:
    return builder.let(Kind.NUMBER, "{}", [x], x.type, "fixed")


def _opaque(function: Any, builder: Builder, *given: Any, side: Any = None) -> Var:
    operands = [stored(builder, x) for x in given]
    if not all(isinstance(x, Var) for x in operands):
        raise Unknown(f"np.{function.__name__} with these arguments")
    text = f"np.{function.__name__}({'{}, ' * len(given)}{f'side={side!r}' * (side in ('left', 'right'))})"
    type = result_type(function, *(x.type for x in operands))
    return builder.let(Kind.OPAQUE, text, operands, type, function.__name__)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((range, numba.prange), _range),
    enumerate: _enumerate,
    zip: _zip,
    **dict.fromkeys((np.ndindex, numba.pndindex), _all_indices),
    np.ndenumerate: _all_elements,
    len: length,
    library.fixed: _fixed,
    library.order_of: functools.partial(_opaque, np.argsort),
    numba.literally: lambda builder, x: x,
    # The derivatives run on one thread.
    numba.get_num_threads: lambda builder: constant(numba.get_num_threads()),
    numba.get_thread_id: lambda builder: ZERO,
    **{f: lambda builder, dtype, f=f: f(_dtype(dtype)) for f in (np.finfo, np.iinfo)},
    type: lambda builder, x: x.dtype,
    print: lambda builder, *_: None,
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
