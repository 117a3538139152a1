"""NumPy's functions that call the user's: `apply_along_axis`, `piecewise`, `vectorize` and kin."""

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mpiad.capture.dispatch import indexing, iteration
from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.memory import lineage
from mpiad.capture.numpy import numpy_calls
from mpiad.capture.python import text
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable
from mpiad.errors import Site
from mpiad.trace.tape import Marker, Op, Value
from mpiad.typing import UserFunction

_NO_SHAPE = (-1,)  # Stands for a result that is neither a number nor an array.


def _array(
    session: Session, site: Site, thing: object, dtype: DTypeLike | None = None
) -> np.ndarray:
    """`np.asarray`, recorded."""
    return _convert(session, Call(np.asarray, (thing, dtype), {}, site))


@text.parsing
def _convert(session: Session, call: Call) -> Any:
    return numpy_calls.copy(session, call) if session.touches(call.args[0]) else call.run()


@with_parameters
def _apply_along_axis(
    session: Session,
    call: Call,
    func1d: UserFunction,
    axis: int,
    arr: object,
    *args: object,
    **kwargs: object,
) -> object:
    """Run the real call, and record how it puts the function's results together.

    The function is given views, which the shadow knows, so its own work is recorded as usual.
    """
    array = _array(session, call.site, arr)
    marker = Marker(object())
    values: list[Value] = []
    causes: list[Value] = []

    def noting(*given: object, **named: object) -> object:
        session.tape.mark(marker)
        part = func1d(*given, **named)
        causes.extend(session.causes([part]))
        try:
            values.append(session.operand(part))
        except Unsupported:
            values.append(Value((_NO_SHAPE, np.dtype(bool))))
        return part

    result = call.function(noting, axis, array, *args, **kwargs)
    session.tape.site = call.site
    if not causes:
        return result
    shapes = {value.type[0] for value in values}
    if not is_representable(result) or len(shapes) != 1 or _NO_SHAPE in shapes:
        return give_up(session, call, result, causes)
    op = Op.of(_interleave, before=array.shape[: axis % array.ndim], shape=result.shape)
    return session.define(result, op, [session.stacked(values)])


def _interleave(parts: jax.Array, *, before: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    stacked = parts.reshape(*before, -1, *parts.shape[1:])
    return jnp.moveaxis(stacked, len(before), -1).reshape(shape)


@with_parameters
def _piecewise(
    session: Session,
    call: Call,
    x: np.ndarray,
    condlist: Any,
    funclist: Sequence[UserFunction | ArrayLike],
    *args: object,
    **kwargs: object,
) -> object:
    """Record `np.piecewise` as reads and writes through masks.

    NumPy only shows which piece each element takes. The real call would hand the functions copies
    that the shadow does not know.
    """
    x = _array(session, call.site, x)
    pieces = np.piecewise(np.zeros(x.shape, int), condlist, list(range(1, len(funclist) + 1)))
    result = np.zeros_like(x)
    for number, piece in enumerate(funclist, 1):
        if (mask := np.asarray(pieces == number)).any():
            if callable(piece):
                reading = Call(operator.getitem, (x, mask), {}, call.site)
                chosen = indexing.get_item(session, reading)
                piece = piece(chosen, *args, **kwargs)
            session.tape.site = call.site
            indexing.set_item(session, Call(operator.setitem, (result, mask, piece), {}, call.site))
    return result


@with_parameters
def _fromiter(
    session: Session, call: Call, iter: Iterable[object], dtype: DTypeLike, count: int = -1
) -> object:
    loop = iteration.loop(session, iter, None, call.site)
    items = list(itertools.islice(loop, None if count < 0 else count))
    session.tape.site = call.site
    real = Call(np.fromiter, (items, dtype, count), {}, call.site)
    try:
        return _convert(session, real)
    except Unsupported:
        return give_up(session, call, real.run(), session.causes(items))


def elementwise(
    session: Session,
    call: Call,
    excluded: Container[int | str] = (),
    dtypes: Sequence[DTypeLike] | None = None,
) -> object:
    """Call `call.function` on each element of the arguments, as a ufunc made from it would."""
    given: dict[Any, Any] = {**dict(enumerate(call.args)), **call.kwargs}
    arrays = {
        name: _array(session, call.site, thing)
        for name, thing in given.items()
        if name not in excluded
    }
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    columns = [
        _numbers(session, call.site, np.broadcast_to(array, shape)) for array in arrays.values()
    ]
    results = []
    for row in iteration.loop(session, zip(*columns) if columns else [()], None, call.site):
        named = given | dict(zip(arrays, row))
        args = [named.pop(position) for position in range(len(call.args))]
        results.append(call.function(*args, **named))
    session.tape.site = call.site
    outputs = list(zip(*results)) if results and type(results[0]) is tuple else [results]
    made = []
    for number, items in enumerate(outputs):
        dtype = dtypes[number] if dtypes else np.asarray(items[0]).dtype
        made.append(_array(session, call.site, list(items), dtype).reshape(shape))
    return tuple(made) if len(made) > 1 else made[0]


def _numbers(session: Session, site: Site, array: np.ndarray) -> list[object]:
    """The elements of an array, each tracked as a number of its own."""
    if array.ndim > 1:
        return [number for row in array for number in _numbers(session, site, row)]
    if lineage.own(session.shadow, array):
        return list(iteration.elements(session, np.atleast_1d(array), site))
    call = Call(np.ndarray.tolist, (np.atleast_1d(array),), {}, site)
    if not array.dtype.hasobject and session.touches(array):
        return numpy_calls.tolist(session, call)
    return call.run()


def vectorized(
    session: Session, target: object, watch: Callable[[UserFunction], UserFunction], site: Site
) -> UserFunction | None:
    """What to call in place of a function made by `np.vectorize`."""
    if type(target) is not np.vectorize:
        return None
    if target.signature is not None or not callable(target.pyfunc):
        return None
    function = watch(target.pyfunc)
    return lambda *args, **kwargs: elementwise(
        session, Call(function, args, kwargs, site), target.excluded, target.otypes
    )


HANDLERS: dict[object, Handler] = {
    np.apply_along_axis: _apply_along_axis,
    np.apply_over_axes: lambda session, call: call.run(),
    np.fromfunction: lambda session, call: call.run(),
    np.fromiter: _fromiter,
    np.piecewise: _piecewise,
}
# The position and the name of the argument that holds the function, or a list of them.
FUNCTION_ARGUMENTS = {
    id(np.apply_along_axis): (0, "func1d"),
    id(np.apply_over_axes): (0, "func"),
    id(np.fromfunction): (0, "function"),
    id(np.piecewise): (2, "funclist"),
}
