"""Library functions that call the user's: `apply_along_axis`, `piecewise`, `vectorize` and their
kin.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from mpiad.capture.dispatch import indexing, iteration
from mpiad.capture.dispatch.signatures import give_up, with_parameters
from mpiad.capture.memory import lineage
from mpiad.capture.numpy import numpy_calls
from mpiad.capture.python import text
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable
from mpiad.errors import Site
from mpiad.trace.tape import Marker, Op, Value


def _array(session: Session, site: Site, thing: Any, dtype: Any = None) -> np.ndarray:
    return _convert(session, Call(np.asarray, (thing, dtype), {}, site))


@text.parsing
def _convert(session: Session, call: Call) -> Any:
    return numpy_calls.copy(session, call) if session.touches(call.args[0]) else call.run()


@with_parameters
def _apply_along_axis(
    session: Session, call: Call, func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Any:
    """The function is given views, which the shadow knows.

    Only putting its results together is unseen.
    """
    array, marker = _array(session, call.site, arr), Marker(object())
    values: list[Value] = []
    causes: list[Value] = []

    def noting(*given: Any, **named: Any) -> Any:
        session.tape.mark(marker)
        part = func1d(*given, **named)
        causes.extend(session.causes([part]))
        try:
            values.append(session.operand(part))
        except Unsupported:
            values.append(Value(((-1,), np.dtype(bool))))
        return part

    result = call.function(noting, axis, array, *args, **kwargs)
    session.tape.site = call.site
    if not causes:
        return result
    if (
        not is_representable(result)
        or len({value.type[0] for value in values}) != 1
        or values[0].type[0] == (-1,)
    ):
        return give_up(session, call, result, causes)
    op = Op.of(_interleave, before=array.shape[: axis % array.ndim], shape=result.shape)
    return session.define(result, op, [session.stacked(values)])


def _interleave(parts: Any, *, before: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return jnp.moveaxis(parts.reshape(*before, -1, *parts.shape[1:]), len(before), -1).reshape(
        shape
    )


@with_parameters
def _piecewise(
    session: Session, call: Call, x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any
) -> Any:
    """NumPy shows which piece each element takes.

    It would hand the functions copies that the shadow does not know.
    """
    x = _array(session, call.site, x)
    pieces = np.piecewise(np.zeros(x.shape, int), condlist, list(range(1, len(funclist) + 1)))
    result = np.zeros_like(x)
    for number, piece in enumerate(funclist, 1):
        if (mask := np.asarray(pieces == number)).any():
            if callable(piece):
                chosen = indexing.get_item(
                    session, Call(operator.getitem, (x, mask), {}, call.site)
                )
                piece = piece(chosen, *args, **kwargs)
            session.tape.site = call.site
            indexing.set_item(session, Call(operator.setitem, (result, mask, piece), {}, call.site))
    return result


@with_parameters
def _fromiter(session: Session, call: Call, iter: Any, dtype: Any, count: int = -1) -> Any:
    items = list(
        itertools.islice(
            iteration.loop(session, iter, None, call.site), None if count < 0 else count
        )
    )
    session.tape.site = call.site
    real = Call(np.fromiter, (items, dtype, count), {}, call.site)
    try:
        return _convert(session, real)
    except Unsupported:
        return give_up(session, call, real.run(), session.causes(items))


def elementwise(session: Session, call: Call, excluded: Any = (), dtypes: Any = None) -> Any:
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
        results.append(
            call.function(*[named.pop(position) for position in range(len(call.args))], **named)
        )
    session.tape.site = call.site
    outputs = list(zip(*results)) if results and type(results[0]) is tuple else [results]
    made = [
        _array(
            session,
            call.site,
            list(items),
            dtypes[number] if dtypes else np.asarray(items[0]).dtype,
        ).reshape(shape)
        for number, items in enumerate(outputs)
    ]
    return tuple(made) if len(made) > 1 else made[0]


def _numbers(session: Session, site: Site, array: np.ndarray) -> list[Any]:
    if array.ndim > 1:
        return [number for row in array for number in _numbers(session, site, row)]
    if lineage.own(session.shadow, array):
        return list(iteration.elements(session, np.atleast_1d(array), site))
    call = Call(np.ndarray.tolist, (np.atleast_1d(array),), {}, site)
    return (
        numpy_calls.tolist(session, call)
        if not array.dtype.hasobject and session.touches(array)
        else call.run()
    )


def vectorized(
    session: Session, target: Any, watch: Callable[[Any], Any], site: Site
) -> Callable[..., Any] | None:
    """What to call in place of a function made by `np.vectorize`."""
    if (
        type(target) is not np.vectorize
        or target.signature is not None
        or not callable(target.pyfunc)
    ):
        return None
    function = watch(target.pyfunc)
    return lambda *args, **kwargs: elementwise(
        session, Call(function, args, kwargs, site), target.excluded, target.otypes
    )


HANDLERS: dict[Any, Handler] = {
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
