"""`reduce`, `accumulate`, `reduceat`, `outer` and `at` of NumPy's ufuncs."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import recast, with_parameters
from mpiad.capture.dispatch.signatures import Entry, handler_of
from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.numpy import ufunc_table
from mpiad.capture.session import ARRAY_TYPES, Call, Handler, Session, Unsupported, type_of
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op

_REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: jnp.sum,
    np.multiply: jnp.prod,
    np.maximum: jnp.max,
    np.minimum: jnp.min,
    np.fmax: jnp.nanmax,
    np.fmin: jnp.nanmin,
}
_SCATTERS = {np.add: "add", np.subtract: "subtract", np.maximum: "max", np.minimum: "min"}


def _scan(ufunc: np.ufunc, x: Array, restarts: Array) -> Array:
    """The running result along the first axis, which begins anew wherever `restarts` says."""

    def step(total: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        item, restart = given
        total = jnp.where(restart, item, ufunc_table.JAX[ufunc](total, item).astype(x.dtype))
        return total, total

    return jnp.concatenate([x[:1], lax.scan(step, x[0], (x[1:], restarts[1:]))[1]])


def _accumulate(ufunc: np.ufunc, array: Array, axis: int = 0) -> Array:
    if ufunc is np.add or ufunc is np.multiply:
        return (jnp.cumsum if ufunc is np.add else jnp.cumprod)(array, axis)
    totals = _scan(ufunc, jnp.moveaxis(array, axis, 0), jnp.zeros(array.shape[axis], bool))
    return jnp.moveaxis(totals, 0, axis)


def _reduce(
    ufunc: np.ufunc,
    array: Array,
    axis: int | tuple[int, ...] | None = 0,
    keepdims: bool = False,
    **options: Any,
) -> Array:
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](array, axis, keepdims=keepdims, **options)
    axes = tuple(range(array.ndim) if axis is None else np.atleast_1d(axis).tolist())
    items = jnp.moveaxis(array, axes, range(len(axes)))
    items = items.reshape(-1, *items.shape[len(axes) :])
    if (initial := options.pop("initial", None)) is not None:
        items = jnp.concatenate([jnp.full_like(items[:1], initial), items])
    total = _accumulate(ufunc, items, **options)[-1]
    return jnp.expand_dims(total, axes) if keepdims else total


def _outer(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    return ufunc_table.JAX[ufunc](a.reshape(a.shape + (1,) * b.ndim), b)


def _reduce_segments(
    ufunc: np.ufunc, array: Array, members: Array, segments: Array, ends: Array, axis: int
) -> Array:
    """Reduce each segment of the items at `members`.

    `segments` has each member's segment, and `ends` the position of each segment's last member.
    """
    items = jnp.moveaxis(array, axis, 0)[members]
    if ufunc is np.add:
        totals = jnp.zeros((len(ends), *items.shape[1:]), items.dtype).at[segments].add(items)
    else:
        totals = _scan(ufunc, items, jnp.diff(segments, prepend=-1) > 0)[ends]
    return jnp.moveaxis(totals, 0, axis)


@functools.cache
def _tabled(function: Callable[..., Array], signature: str, ufunc: np.ufunc) -> Handler:
    """The handler of one method of one ufunc, whose JAX version is `function`."""
    if ufunc not in ufunc_table.JAX or ufunc.signature:
        raise Unsupported
    return handler_of(Entry(signature, functools.partial(function, ufunc)))


def _method(function: Callable[..., Array], signature: str) -> Handler:
    def handler(session: Session, call: Call) -> object:
        ufunc, *args = call.args
        return _tabled(function, signature, ufunc)(session, recast(call, *args, **call.kwargs))

    return handler


@with_parameters
def _reduceat(
    session: Session,
    call: Call,
    ufunc: np.ufunc,
    array: ArrayLike,
    indices: ArrayLike,
    axis: int = 0,
    dtype: object = None,
    out: object = None,
) -> object:
    starts = np.asarray(indices)
    has_axis = -np.ndim(array) <= axis < np.ndim(array)
    if starts.ndim != 1 or starts.dtype.kind not in "iu" or not has_axis:
        raise Unsupported
    starts = starts.astype(np.int64)
    lengths = np.maximum(np.diff(starts, append=np.shape(array)[axis]), 1)
    segments = np.repeat(np.arange(len(starts)), lengths)
    ends = np.cumsum(lengths)
    members = np.arange(len(segments)) + (starts - ends + lengths)[segments]
    handler = _tabled(_reduce_segments, "$array #members #segments #ends axis out", ufunc)
    return handler(session, recast(call, array, members, segments, ends - 1, axis, out))


@with_parameters
def _at(
    session: Session, call: Call, ufunc: np.ufunc, array: np.ndarray, key: Any, /, *other: object
) -> None:
    if (
        ufunc not in ufunc_table.JAX
        or type(array) not in ARRAY_TYPES
        or array.dtype not in TRACKED_DTYPES
    ):
        raise Unsupported
    tape = session.tape
    value = session.operand(array)
    given = [session.operand(thing) for thing in other]
    call.run()
    positions = _positions(array, key)
    given = [
        session.reshaped(session.converted(x, (positions.shape, array.dtype)), (positions.size,))
        for x in given
    ]
    positions = positions.ravel()
    if ufunc in _SCATTERS:
        op = Op.of(_scatter, how=_SCATTERS[ufunc])
        value = tape.emit(op, (value, tape.constant(positions), *given), value.type)
    else:
        pending = np.arange(positions.size)
        while pending.size:  # In each round, the first remaining update of every position.
            targets, firsts = np.unique(positions[pending], return_index=True)
            operands = value, tape.constant(targets), tape.constant(pending[firsts]), *given
            value = tape.emit(Op.of(_update, ufunc=ufunc), operands, type_of(array))
            pending = np.delete(pending, firsts)
    session.assign(array, value)


def _positions(array: np.ndarray, key: Any) -> np.ndarray:
    """Where the elements of `array[key]` are in the flattened array."""
    are_indices = type(key) is np.ndarray and key.dtype == np.int64 and key.size and array.ndim
    if are_indices and array.ndim == 1 and key.min() >= 0:
        return np.asarray(key)
    numbers = np.arange(array.size).reshape(array.shape)
    return np.asarray(numbers.take(key, axis=0) if are_indices else numbers[key])


def _scatter(x: Array, positions: Array, updates: Array, *, how: str) -> Array:
    return getattr(jnp.ravel(x).at[positions], how)(updates).reshape(x.shape)


def _update(x: Array, targets: Array, chosen: Array, *others: Array, ufunc: np.ufunc) -> Array:
    new = ufunc_table.JAX[ufunc](*map(tape_ops.gather, (x, *others), (targets, chosen)))
    return tape_ops.scatter(x, tape_ops.cast(new, x.dtype), targets)


HANDLERS: dict[str, Handler] = {
    "accumulate": _method(_accumulate, "$array axis -dtype out"),
    "at": _at,
    "outer": _method(_outer, "$a $b out"),
    "reduce": _method(_reduce, "$array axis -dtype out keepdims $initial #where"),
    "reduceat": _reduceat,
}
