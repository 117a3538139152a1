"""Calls that only move elements.

Such a call needs no rule of its own. It runs a second time on an array of the elements' numbers,
which shows where each one goes, and is recorded as a gather.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import all_views, as_list, give_up, of_one_source, recast
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.dispatch.signatures import form_of, parse
from mpiad.capture.session import (
    ARRAY_TYPES,
    Call,
    Handler,
    Session,
    Unsupported,
    is_representable,
    type_of,
)
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

_GATHER = Op(tape_ops.gather)
_OTHER_SOURCES = (int, float, complex, list, tuple, np.generic)
# These keep the elements in order, unless they are given an order.
_RESHAPES = frozenset({np.reshape, np.ravel, ndarray.reshape, ndarray.ravel, ndarray.flatten})


class Numbering:
    """Gives the elements of several values consecutive numbers. Zero stands for a zero."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._values = list[Value]()
        self._next = 1

    def add(self, value: Value) -> ndarray:
        shape = value.type[0]
        numbers = np.arange(self._next, self._next + int(np.prod(shape))).reshape(shape)
        self._values.append(value)
        self._next += numbers.size
        return numbers

    def of(self, thing: object) -> ndarray:
        return self.add(self._session.operand(thing))

    def gather(self, numbers: ArrayLike) -> Value:
        """The value that has, for each of these numbers, the element that it stands for."""
        tape = self._session.tape
        dtype = np.result_type(*{value.type[1] for value in self._values})
        positions = tape.constant(np.asarray(numbers).astype(np.int64))
        op = Op.of(_gather, dtype=dtype)
        return tape.emit(op, (positions, *self._values), (positions.type[0], dtype))


def _gather(positions: jax.Array, *sources: jax.Array, dtype: np.dtype) -> jax.Array:
    parts = [jnp.ravel(tape_ops.cast(source, dtype)) for source in sources]
    return tape_ops.gather(jnp.concatenate([jnp.zeros(1, dtype), *parts]), positions)


def rearrange(session: Session, call: Call) -> object:
    """The handler of a call that takes elements from its first argument only."""
    if len(call.args) > 1 and call.function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
        return tuple(rearrange(session, call._replace(args=(arg,))) for arg in call.args)
    call = of_one_source(session, call)
    source = call.args[0]
    is_array_like = type(source) in ARRAY_TYPES or isinstance(source, _OTHER_SOURCES)
    if "out" in call.kwargs or not is_array_like:
        raise Unsupported
    value = None if isinstance(source, ndarray) else session.operand(source)
    result = call.run()
    results = as_list(result)
    if all_views(results, [source]):
        return result
    if not all(map(is_representable, results)) or any(
        type_of(r)[1] != np.asarray(source).dtype for r in results
    ):
        finished = Call(lambda _: result, (source,), {}, call.site)
        return follow(session, finished, "this rearrangement")
    value = value or session.operand(source)
    for item, positions in zip(results, _sources_of(session, call)):
        if positions is None:
            session.assign(item, session.reshaped(value, np.shape(item)))
        else:
            session.define(item, _GATHER, (value, positions))
    return result


class _KnownPositions(dict[Hashable, list[Value | None]]):
    """What `_sources_of` has found, by the call and the layout of its array."""


def _sources_of(session: Session, call: Call) -> list[Value | None]:
    """The positions in the source of each result's elements, or None if it has all, in order."""
    source = call.args[0]
    form, arrays = form_of(call)
    is_plain = form and len(arrays) == 1 and type(source) is ndarray
    key = is_plain and (call.function, form, source.shape, source.strides, source.itemsize)
    if key and call.function in _RESHAPES and str not in map(type, call.things):
        return [None]
    known = session.kept(_KnownPositions)
    if key in known:
        return known[key]
    orders = (x.upper() for x in call.things if isinstance(x, str | bytes))
    numbers = _numbered(source, any(order in ("A", b"A") for order in orders))
    function = call.function
    if _is_scalar_method(call):
        function = getattr(ndarray, function.__name__)
    found: list[Value | None] = []
    for positions in map(np.asarray, as_list(function(numbers, *call.args[1:], **call.kwargs))):
        is_in_order = np.array_equal(positions.ravel(), np.arange(numbers.size))
        found.append(None if is_in_order else session.tape.constant(positions))
    if key:
        known[key] = found
    return found


def _numbered(source: ArrayLike, asks_if_fortran: bool) -> ndarray:
    """The elements' numbers, laid out so that order "A", or else "K", walks them as the source."""
    if not asks_if_fortran and type(source) is ndarray and 0 in source.strides:
        # `empty_like` would put a broadcast axis last, but the walk leaves it where it is.
        walk = np.nditer([source, None], ["zerosize_ok"], op_dtypes=[source.dtype, np.int64])
        numbers = walk.operands[1]
    else:
        numbers = np.empty_like(source, np.int64, order="A" if asks_if_fortran else "K")
    numbers[...] = np.arange(numbers.size).reshape(numbers.shape)
    return numbers


def _is_scalar_method(call: Call) -> bool:
    return issubclass(getattr(call.function, "__objclass__", object), np.generic)


def handler_of(function: Callable[..., ndarray], signature: str) -> Handler:
    """The handler of a function that moves the elements of several arguments.

    Its signature uses only the marks `$`, `*` and `=` of `signatures`. A function that returns
    nothing writes to its first argument.
    """
    marks = {name: mark for mark, name in parse(signature)}

    def handler(session: Session, call: Call) -> object:
        numbering = Numbering(session)

        def numbered(mark: str | None, thing: Any) -> Any:
            is_nested = type(thing) is list or (type(thing) is tuple and function is not np.block)
            if mark == "*" and is_nested:
                return [numbered("*" if function is np.block else "$", item) for item in thing]
            if mark in ("$", "*"):
                return numbering.of(thing)
            if mark is None or (mark == "=" and thing is not None) or session.touches(thing):
                raise Unsupported
            return thing

        if len(call.args) > len(marks):
            raise Unsupported
        args = [numbered(mark, arg) for mark, arg in zip(marks.values(), call.args)]
        kwargs = {name: numbered(marks.get(name), thing) for name, thing in call.kwargs.items()}
        result = target = call.run()
        positions = function(*args, **kwargs)
        if result is None:
            first = next(iter(marks))
            if args:
                target, positions = (call.args[0], args[0])
            else:
                target, positions = (call.kwargs[first], kwargs[first])
        value = numbering.gather(positions)
        if not is_representable(target):
            give_up(session, call, target, [value])
        else:
            session.assign(target, session.converted(value, type_of(target)))
        return result

    return handler


def broadcast_arrays(session: Session, call: Call) -> object:
    """The handler of `np.broadcast_arrays`. Arrays come back as views, and so need nothing."""
    values = [None if isinstance(arg, ndarray) else session.operand(arg) for arg in call.args]
    results = call.run()
    for result, value in zip(results, values):
        if value is not None:
            once = [slice(None if stride else 1) for stride in result.strides]
            stored = result[*once, ...]
            value = session.reshaped(value, stored.shape)
            session.assign(stored, session.converted(value, type_of(stored)))
    return results


def unique(session: Session, call: Call) -> object:
    """The handler of `np.unique`. Of equal elements or rows, the first is the one that stays."""
    call = of_one_source(session, call)
    value = session.operand(call.args[0])
    source = np.asarray(call.args[0])
    axis = call.args[4] if len(call.args) > 4 else call.kwargs.get("axis")
    result = call.run()
    target = as_list(result)[0]
    ordered, firsts = np.unique(source, return_index=True, axis=axis, equal_nan=False)
    if axis is None:  # They need not come back sorted.
        firsts = firsts[np.searchsorted(ordered, target)]
    positions = np.take(np.arange(source.size).reshape(source.shape), firsts, axis)
    session.unguardable([value])
    session.define(target, _GATHER, (value, session.tape.constant(positions)))
    if target.size < source.size:
        _, firsts, inverse = np.unique(
            source, return_index=True, return_inverse=True, axis=axis, equal_nan=False
        )
        own = np.arange(source.size).reshape(source.shape)
        kept = np.take(own, firsts[inverse.ravel()], axis).reshape(source.shape)
        stand_ins = session.tape.emit(_GATHER, (value, session.tape.constant(kept)), value.type)
        session.decisions.equal(value, stand_ins, kept != own)
    return result


def partition(session: Session, call: Call) -> object:
    """The handler of `np.partition`. Equal elements keep their order, so each appears once."""
    call = of_one_source(session, call)
    value = session.operand(call.args[0])
    before = np.array(call.args[0])
    axis = call.args[2] if len(call.args) > 2 else call.kwargs.get("axis", -1)
    result = call.run()
    target = call.args[0] if result is None else result
    before, axis = (before.ravel(), 0) if axis is None else (before, axis)
    ranks = np.argsort(np.argsort(target, axis, kind="stable"), axis)
    numbers = np.arange(before.size).reshape(before.shape)
    ordered = np.take_along_axis(numbers, np.argsort(before, axis), axis)
    positions = np.take_along_axis(ordered, ranks, axis)
    session.unguardable([value])
    session.define(target, _GATHER, (value, session.tape.constant(positions)))
    return result


def swapped(handler: Handler) -> Handler:
    """The handler of a method, from that of a function which takes the array second."""

    def method(session: Session, call: Call) -> object:
        if len(call.args) < 2:
            raise Unsupported
        array, first, *rest = call.args
        return handler(session, recast(call, first, array, *rest, **call.kwargs))

    return method
