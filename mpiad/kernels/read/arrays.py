"""Indexing and whole-array expressions, as loops over single numbers."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import types

from mpiad.kernels.form import Kind, Unknown, Var
from mpiad.kernels.read import numbers
from mpiad.kernels.read.building import ONE, TRUE, ZERO, FormBuilder, Names, constant, result_type

T = TypeVar("T")
Indices = Sequence[Var]


@dataclass
class Lazy:
    """An array whose elements are computed where they are used.

    It lasts no longer than its expression.
    """

    shape: tuple[Var, ...]
    dtype: np.dtype
    element: Callable[[Indices], Var]
    sources: frozenset[Var]
    is_a_view: bool = False  # Whether numba would make a view, through which a kernel could write.

    @property
    def type(self) -> types.Array:
        return types.Array(numba.from_dtype(self.dtype), len(self.shape), "C")


Operand = Var | Lazy  # A number or an array.


@dataclass
class NumberList:
    """A list of numbers. It has none of an array's operators."""

    array: Var


def is_array(value: object) -> bool:
    return isinstance(value, Lazy) or (isinstance(value, Var) and value.is_array)


def lazy(builder: FormBuilder, x: object) -> Lazy:
    """An array, a number or a nested tuple, as a `Lazy`."""
    if isinstance(x, Lazy):
        return x
    if isinstance(x, tuple) and x:
        items = [lazy(builder, item) for item in x]
        x = builder.new(
            (constant(len(items)), *items[0].shape), np.result_type(*(item.dtype for item in items))
        )
        for number, item in enumerate(items):
            assign(builder, x, constant(number), item)
    if not isinstance(x, Var):
        raise Unknown(f"a {type(x).__name__} as an array")
    if not x.is_array:
        return Lazy((), x.dtype, lambda _: x, frozenset())
    return Lazy(builder.shape(x), x.dtype, functools.partial(builder.load, x), frozenset([x]))


def stored(builder: FormBuilder, x: Any) -> Any:
    """The value, with an array in place of a lazy one."""
    if not isinstance(x, Lazy):
        return x
    array = builder.new(x.shape, x.dtype)
    each(builder, x.shape, lambda indices: builder.store(array, indices, x.element(indices)))
    if x.is_a_view:
        builder.stand_ins.add(array)
    return array


def fold(
    builder: FormBuilder,
    shape: Indices,
    first: T,
    step: Callable[[T, Indices], T],
    outer: Indices = (),
) -> T:
    """Make nested loops that run `total = step(total, indices)` for all indices in turn."""
    if not shape:
        return step(first, outer)

    def body(index: Var, names: Names) -> tuple[Names, Var]:
        return {"total": fold(builder, shape[1:], names["total"], step, (*outer, index))}, TRUE

    return builder.loop((ZERO, shape[0], ONE), {"total": first}, body)["total"]


def each(builder: FormBuilder, shape: Indices, visit: Callable[[Indices], None]) -> None:
    fold(builder, shape, None, lambda _, indices: visit(indices))


def broadcast_shape(builder: FormBuilder, shapes: Sequence[Indices]) -> tuple[Var, ...]:
    def longer(a: Var, b: Var) -> Var:
        return builder.let(Kind.NUMBER, "{0} if {0} != 1 else {1}", (a, b), types.int64)

    axes = range(-max(map(len, shapes)), 0)
    return tuple(
        functools.reduce(longer, dict.fromkeys(x[axis] for x in shapes if len(x) >= -axis))
        for axis in axes
    )


def broadcast_indices(
    builder: FormBuilder, own: Indices, shape: Indices, indices: Indices
) -> Indices:
    """The indices into an array of its `own` shape, for those into the broadcast one."""
    if (skipped := len(shape) - len(own)) < 0:
        raise Unknown("an assignment of an array with more axes than its target")
    return [
        index
        if mine == length
        else builder.let(Kind.NUMBER, "{} if {} != 1 else 0", (index, mine), types.int64)
        for index, mine, length in zip(indices[skipped:], own, shape[skipped:])
    ]


def _broadcast(builder: FormBuilder, x: Lazy, shape: Indices, indices: Indices) -> Var:
    return x.element(broadcast_indices(builder, x.shape, shape, indices))


def mapped(
    builder: FormBuilder, function: Callable[..., Var], operands: Sequence[object], dtype: np.dtype
) -> Operand:
    """Apply a function of numbers to operands that are broadcast."""
    arrays = [lazy(builder, x) for x in operands]
    shape = broadcast_shape(builder, [x.shape for x in arrays])

    def element(indices: Indices) -> Var:
        return numbers.cast(
            builder, function(*(_broadcast(builder, x, shape, indices) for x in arrays)), dtype
        )

    if not shape:
        return element(())
    return Lazy(shape, dtype, element, frozenset().union(*(x.sources for x in arrays)))


def elementwise(builder: FormBuilder, function: Any, *operands: Any) -> Operand:
    """Apply an operator or a ufunc. On arrays, the types are those of numba's ufuncs."""
    if not any(map(is_array, operands)):
        return numbers.apply(builder, function, *operands)
    function = numbers.OPERATORS[function][1] if function in numbers.OPERATORS else function
    if not all(isinstance(x, Lazy | Var) for x in operands):
        raise Unknown(f"{function.__name__} of an array and something other than a number")
    if function is np.real and operands[0].dtype.kind != "c":
        return operands[0]
    dtype = Var("", result_type(function, *(x.type for x in operands))).dtype

    def converted(x: Var, number: int) -> Var:
        is_exponent = function is np.power and number and x.dtype.kind == "i"
        is_kept = is_exponent or dtype.kind not in "fc" or x.dtype.kind == "c"
        return x if is_kept else numbers.cast(builder, x, np.finfo(dtype).dtype)

    def compute(*items: Var) -> Var:
        applied = operator.pow if function is np.power else function
        return numbers.apply(builder, applied, *map(converted, items, range(len(items))))

    result = mapped(builder, compute, operands, dtype)
    if isinstance(result, Lazy) and function in (np.real, np.imag):
        return replace(result, is_a_view=True)
    return result


def view(
    builder: FormBuilder, array: Var, text: str, operands: Indices, ndim: int, layout: str = "A"
) -> Var:
    return builder.let(
        Kind.VIEW, text, (array, *operands), array.type.copy(ndim=ndim, layout=layout)
    )


def _items(array: Var, key: object) -> list[object]:
    """The items of a key, with one for every axis of the array."""
    items = list(key) if isinstance(key, tuple) else [key]
    used = sum(item is not None and item is not ... for item in items)
    at = next((number for number, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *[slice(None)] * (array.type.ndim - used), *items[at + 1 :]]


def _part(builder: FormBuilder, array: Var, items: list[object]) -> Var:
    """The view that slices, integers and `None` select."""
    texts, operands, kinds = list[str](), list[Var](), list[types.Type]()
    for item in items:
        if isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)[: 2 + (item.step is not None)]
            texts.append(":".join("" if bound is None else "{}" for bound in bounds))
            operands += [numbers.index(builder, bound) for bound in bounds if bound is not None]
            kinds.append(types.slice2_type if item.step is None else types.slice3_type)
        else:
            texts.append("None" if item is None else "{}")
            operands += [] if item is None else [numbers.index(builder, item)]
            kinds.append(types.none if item is None else types.int64)
    for axis, item in enumerate(item for item in items if item is not None):
        if not isinstance(item, slice):
            builder.check(array, axis, numbers.index(builder, item))
    if set(texts) <= {":"}:
        return array
    while texts[-1] == ":":
        del texts[-1], kinds[-1]
    type = result_type(operator.getitem, array.type, types.Tuple(kinds) if kinds[1:] else kinds[0])
    return view(builder, array, f"{{}}[{', '.join(texts)}]", operands, type.ndim, type.layout)


def unravelled(builder: FormBuilder, position: Var, shape: Indices) -> tuple[Var, ...]:
    """The indices of the element at a position in C's order."""
    indices = list[Var]()
    for length in shape[:0:-1]:
        indices.append(numbers.apply(builder, operator.mod, position, length))
        position = numbers.apply(builder, operator.floordiv, position, length)
    return (position, *indices[::-1]) if shape else ()


def _true_ones(builder: FormBuilder, mask: Var) -> Var:
    return builder.let(Kind.OPAQUE, "np.flatnonzero({})", [mask], types.int64[::1], "flatnonzero")


def _places(
    builder: FormBuilder, array: Var, items: list[object]
) -> tuple[Var, Indices, Callable[[Indices], Indices]]:
    """What a key selects: the array or a view of it, a shape, and where each element is."""
    lists = [number for number, item in enumerate(items) if is_array(item)]
    if not lists:
        part = _part(builder, array, items)
        return part, builder.shape(part), lambda indices: indices
    at, *others = lists
    chosen = stored(builder, items[at])
    if chosen.dtype.kind == "b" and chosen.type.ndim == 1:
        chosen = _true_ones(builder, chosen)
    positions, before = lazy(builder, chosen), items[:at]
    is_adjacent = (
        all(isinstance(x, slice) for x in items[at + 1 :]) and len({type(x) for x in before}) < 2
    )
    if others or positions.dtype.kind not in "iu" or not (is_adjacent or at == 0):
        raise Unknown("several arrays as an index, or a mask with several axes")
    part = _part(builder, array, [*before, slice(None), *items[at + 1 :]])
    start = sum(not isinstance(x, Var) for x in before)
    end, whole = start + len(positions.shape), builder.shape(part)

    def place(indices: Indices) -> Indices:
        return (
            *indices[:start],
            numbers.index(builder, positions.element(indices[start:end])),
            *indices[end:],
        )

    return part, (*whole[:start], *positions.shape, *whole[start + 1 :]), place


def item(builder: FormBuilder, array: Var, key: object) -> Operand:
    """`array[key]`."""
    items = _items(array, key)
    if all(map(numbers.is_a_number, items)):
        return builder.load(array, [numbers.index(builder, x) for x in items])
    part, shape, place = _places(builder, array, items)
    if not any(map(is_array, items)):
        return part
    return Lazy(
        tuple(shape),
        array.dtype,
        lambda indices: builder.load(part, place(indices)),
        frozenset([part]),
    )


def assign(
    builder: FormBuilder, array: Var, key: Any, value: object, combine: object = None
) -> None:
    """`array[key] = value`, or with `combine` an update in place."""
    items = _items(array, key)
    source = lazy(builder, value.array if isinstance(value, NumberList) else value)
    if all(map(numbers.is_a_number, items)) and not source.shape and not combine:
        return builder.store(array, [numbers.index(builder, x) for x in items], source.element(()))
    is_a_mask = is_array(key) and key.dtype.kind == "b" and key.type.ndim == array.type.ndim
    if is_a_mask and not source.shape:
        mask = lazy(builder, stored(builder, key))

        def visit(at: Indices) -> None:
            builder.choose(
                mask.element(at), lambda: builder.store(array, at, source.element(())), lambda: None
            )

        return each(builder, mask.shape, visit)
    owner, owners = builder.owners.get(array), [builder.owners.get(x) for x in source.sources]
    # numba does not copy such an operand, even if it overlaps.
    is_as_it_goes = combine and isinstance(value, Var)
    if owners and not is_as_it_goes and (owner is None or None in owners or owner in owners):
        source = lazy(builder, stored(builder, source))
    part, shape, place = _places(builder, array, items)

    def write(indices: Indices) -> None:
        new, at = _broadcast(builder, source, shape, indices), place(indices)
        if combine:
            new = numbers.apply(builder, combine, builder.load(part, at), new)
        builder.store(part, at, new)

    each(builder, shape, write)
