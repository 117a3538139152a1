"""NumPy's elementwise functions, whether called by name or through an operator.

`apply` records any call. Most calls in a program are plain arithmetic on arrays and numbers, and
for those `direct` does the same with much less work. A *stepwise* function, such as `floor`, has
the derivative zero: its result is guarded, and goes on as passive data.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.decisions.log import COMPARISONS
from mpiad.capture.decisions.masks import Uses
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.numpy.ufunc_table import IS_STEPWISE, JAX, PAIRS, direction
from mpiad.capture.session import (
    ARRAY_TYPES,
    Call,
    Handler,
    Session,
    Unsupported,
    is_representable,
    type_of,
)
from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value

_STATIC_EXPONENTS = range(-4, 9)
_LARGE_MATRIX = 1 << 12  # Elements.
_STEPS = (np.sign, np.heaviside)
_FUSSY = frozenset({np.matmul, np.power})  # Only some of their calls are direct.
_WEAK = frozenset({int, float, complex})  # A Python number does not widen an array.
_ROUNDINGS = {np.floor: "floor", np.ceil: "ceil", np.trunc: "trunc", np.floor_divide: "floor"}
_ROUNDINGS |= {np.divmod: "floor", np.modf: "trunc", np.rint: "rint"}
_DECIDING = {*COMPARISONS, *_STEPS, np.logical_and, np.logical_or, np.logical_not, np.logical_xor}
_DECIDING |= {*_ROUNDINGS, np.fmod}

NUMERIC = frozenset(
    {int, bool, ndarray, *SCALAR_TYPES, *(np.dtype(code).type for code in "?bhilqBHILQ")}
)
# A call of one of these decides nothing, and is one node.
DIRECT = frozenset(JAX) - IS_STEPWISE - {np.float_power, np.remainder, np.fmod}


def direct(
    session: Session,
    ufunc: Any,
    real: Callable[..., object],
    site: Site,
    a: Any,
    b: Any = None,
) -> Any:
    """The short way to make and record a call of a ufunc in `DIRECT`, on operands in `NUMERIC`.

    `real` makes the real call. Returns None if it has not been called, and the caller must go the
    long way.
    """
    if ufunc in _FUSSY and not _is_direct(session, ufunc, a, b):
        return None
    shadow = session.shadow
    one: type = type(a)
    other: type = type(b)
    x = shadow.value_of(a, site) if one is ndarray else None
    y = shadow.value_of(b, site) if other is ndarray else None
    if x is None or y is None:
        if x is y and id(a) not in shadow.scalars and id(b) not in shadow.scalars:
            return None
        session.tape.site = site
        try:
            x = x or session.operand(a)
            if b is None:
                op = _promoting(ufunc, one if one in _WEAK else x.type[1])
                return session.define(real(a), op, (x,))
            if ufunc is np.power and b in _STATIC_EXPONENTS:
                op = elementwise(_integer_power(int(b)), _promoted(x.type[1], other))
                return session.define(real(a, b), op, (x,))
            y = y or session.operand(b)
        except Unsupported:
            return None
        op = _promoting(
            ufunc, one if one in _WEAK else x.type[1], other if other in _WEAK else y.type[1]
        )
    else:
        op = _promoting(ufunc, x.type[1], y.type[1])
    result = real(a, b)
    if type(result) is ndarray and shadow.define(result, op, (x, y)):
        return result
    return session.define(result, op, (x, y))


def compare(
    session: Session, ufunc: Any, real: Callable[..., Any], site: Site, a: ndarray, b: Any
) -> object:
    """Like `direct`, for a comparison of an array with an operand in `NUMERIC`."""
    if (x := session.shadow.value_of(a, site)) is None:
        return None
    try:
        operands = x, session.operand(b)
    except Unsupported:
        return None
    result = real(a, b)
    session.decisions.compared(COMPARISONS[ufunc], (a, b), operands, result)
    if session.may_forget(result):
        return result
    op = elementwise(JAX[ufunc], common_dtype((a, b), operands))
    return note(session, result, op, operands, is_stepwise=True)


def _is_direct(session: Session, ufunc: np.ufunc, a: object, b: object) -> bool:
    if ufunc is np.matmul:
        return _with_the_matrix_as_stored(a, b)[0] is a
    return type(a) is ndarray and type(b) in (int, float) and id(b) not in session.shadow.scalars


def apply(
    session: Session, ufunc: Any, inputs: Sequence[Any], call: Call, out: ndarray | None = None
) -> Any:
    """Make and record a call that computes `ufunc(*inputs)`.

    If the call fills an array `out`, it must return that.
    """
    if ufunc is np.matmul:
        inputs = _with_the_matrix_as_stored(*inputs)
    operands = list(map(session.operand, inputs))
    dtype = common_dtype(inputs, operands)
    is_stepwise = ufunc in IS_STEPWISE
    mask = call.kwargs.get("where", True)
    kept = []  # The mask, and what `out` keeps where that is false.
    if mask is not True:
        kept = [session.operand(mask), session.operand(0.0 if out is None else out)]
    # The call may overwrite its operands.
    compared = [np.array(x) if out is not None else x for x in inputs] if ufunc in _DECIDING else []
    result = call.run()
    if call.kwargs.get("dtype") is not None and not is_stepwise:
        dtype = np.dtype(call.kwargs["dtype"])
    function = JAX[ufunc]
    exponent = operands[-1].data
    if ufunc is np.power or ufunc is np.float_power:
        if ufunc is np.float_power:
            dtype = np.promote_types(dtype, float)
        if exponent is not None and exponent.ndim == 0 and exponent.item() in _STATIC_EXPONENTS:
            function = _integer_power(int(exponent.real))
            operands = operands[:1]
        if type(result) is complex:  # Python's power of a negative float.
            dtype = np.dtype(complex)
    elif ufunc is np.sign and dtype.kind == "c":
        function = direction
        is_stepwise = False
    elif ufunc is np.heaviside and session.touches(inputs[1]):
        # The second argument is the result at zero.
        is_stepwise = False
    op = elementwise(function, dtype)
    if kept and out is None and isinstance(result, np.ndarray):  # As for np.empty.
        np.copyto(result, 0, "unsafe", np.logical_not(mask))
    if kept or (out is not None and not ufunc.signature):
        op = Op.of(_into, op=op, shape=np.shape(result), is_masked=bool(kept))
        operands = [*kept, *operands]
    if name := COMPARISONS.get(ufunc):
        session.decisions.compared(name, compared, operands[-2:], result)
    elif ufunc is np.isnan or ufunc is np.isfinite:
        session.decisions.nans(inputs[0], operands[-1], session.decisions.masks.uses(result))
    elif ufunc in _ROUNDINGS:
        if not kept:
            _note_rounding(session, ufunc, compared, operands, result)
    elif ufunc is np.remainder or ufunc is np.fmod:
        if not kept and is_representable(result) and type_of(result)[1].kind == "f":
            value = session.tape.emit(op, operands, type_of(result))
            dividend, divisor = compared or inputs
            jumps = (
                np.copysign(divisor, dividend) * np.not_equal(dividend, 0) if compared else divisor
            )
            note_wraps(session, value, operands[1], (dividend, divisor), result == 0, jumps)
            return session.assign(result, value)
    elif ufunc in _STEPS:
        session.decisions.tests(operands[len(kept)])
        if is_stepwise and not kept and not np.all(compared[0]):
            return _step_at_zero(session, result, op, operands, compared[0])
    else:
        for thing, value in zip(compared, operands[len(kept) :]):
            session.tests_for_zero(thing, value)
    # What a mask leaves of `out` keeps its derivative.
    return note(session, result, op, operands, is_stepwise and not kept)


def note_wraps(
    session: Session,
    remainder: Value,
    divisor: Value,
    reals: Sequence[Any],
    is_at_a_wrap: ArrayLike,
    jumps: ArrayLike,
    is_centred: bool = False,
) -> None:
    """Log the entries of the remainder of two `reals` that are about to make these jumps."""
    shape, dtype = remainder.type
    points = np.asarray(reals[0], dtype)
    is_tied = session.decisions.beyond_chance(
        points if points.shape == shape else np.broadcast_to(points, shape),
        np.asarray(is_at_a_wrap),
        lambda: np.abs(reals[1]).mean(),
        of_remainders=True,
    )
    if is_tied is not None and (of_ties := np.where(is_tied, jumps, 0)).any():
        session.decisions.wraps(remainder, divisor, of_ties, is_centred)


def _note_rounding(
    session: Session, ufunc: Any, reals: Sequence[Any], operands: Sequence[Value], whole: Any
) -> None:
    """Log the entries that were whole before they were rounded, as are those on a cell's edge."""
    real, value = reals[0], operands[0]
    if ufunc.nin == 2:
        with np.errstate(all="ignore"):
            real = np.divide(*reals)
        if all(x.data is not None for x in operands):
            return
        value = session.tape.emit(elementwise(JAX[np.divide], real.dtype), operands, type_of(real))
    session.decisions.rounded(real, value, whole, _ROUNDINGS[ufunc])


def _with_the_matrix_as_stored(a: Any, b: Any) -> tuple[Any, Any]:
    """`A.T @ x` as `x @ A`, so that both products with a large matrix share one snapshot of it."""
    if type(a) is np.ndarray is type(b) and a.ndim + b.ndim == 3:
        matrix = a if a.ndim == 2 else b
        flags = matrix.flags
        if matrix.size > _LARGE_MATRIX and not flags.c_contiguous and flags.f_contiguous:
            return b.T, a.T
    return a, b


def _step_at_zero(
    session: Session, result: object, op: Op, operands: Sequence[Value], real: ndarray
) -> object:
    """Record `sign` or `heaviside` of an array that has zeros, where the step may go either way.

    The step stays on the tape, so that it can be taken anew at moved arguments.
    """
    operand = operands[0]
    if operand.data is not None or not is_representable(result):
        return result
    decisions = session.decisions
    value = session.tape.emit(op, operands, type_of(result))
    session.guard(value, result)
    uses = Uses(selects=True) if decisions.masks.may_redecide else None
    decisions.equal(
        operand, session.tape.constant(np.array(0.0)), np.asarray(np.asarray(real) == 0), uses
    )
    if uses:
        kept = decisions.masks.redecided(value, result, uses)
    else:
        kept = session.tape.constant(np.asarray(result))
    return session.assign(result, kept)


def common_dtype(inputs: Sequence[object], operands: Sequence[Value]) -> np.dtype:
    kinds: list[np.dtype | type] = [
        type(t) if type(t) in _WEAK else v.type[1] for t, v in zip(inputs, operands)
    ]
    return _promoted(*kinds)


@functools.cache
def _promoted(*kinds: np.dtype | type) -> np.dtype:
    """The dtype that NumPy promotes these to. Each is a dtype, or the class of a Python number."""
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


@functools.cache
def _promoting(ufunc: np.ufunc, *kinds: np.dtype | type) -> Op:
    return elementwise(JAX[ufunc], _promoted(*kinds))


def note(
    session: Session, result: object, op: Op, operands: Sequence[Value], is_stepwise: bool
) -> object:
    """Note that `result` is `op` of the operands, or for a stepwise op guard that it stays so."""
    if not is_stepwise or not is_representable(result):
        return session.define(result, op, operands)
    if not session.may_forget(result):
        session.guard(session.tape.emit(op, operands, type_of(result)), result)
    if isinstance(result, np.ndarray) and session.shadow.find(result):
        session.shadow.write(result, session.tape.constant(result))
    return result


def _outs(ufunc: np.ufunc, call: Call, *keywords: str) -> tuple[ndarray | None, ...]:
    """The arrays that a call is to fill. Only the usual keywords, and these, are supported."""
    if len(call.args) == ufunc.nin and not call.kwargs:
        return (None,)
    given = call.args[ufunc.nin :] or call.kwargs.get("out")
    outs = given if type(given) is tuple else (given,)
    supported = {"out", "order", "casting", "subok", *keywords}
    if len(call.args) < ufunc.nin or not supported.issuperset(call.kwargs):
        raise Unsupported
    if not all(out is None or (type(out) in ARRAY_TYPES and is_representable(out)) for out in outs):
        raise Unsupported
    return outs


def call_ufunc(session: Session, call: Call) -> Any:
    ufunc: Any = call.function
    is_plain = len(call.args) == ufunc.nin and not call.kwargs
    if is_plain and ufunc in DIRECT and NUMERIC.issuperset(map(type, call.args)):
        result = direct(session, ufunc, ufunc, call.site, *call.args)
        if result is not None:
            return result
    if ufunc is np.vecdot and set(call.kwargs) == {"axis"} and len(call.args) == 2:
        operands = [session.operand(arg) for arg in call.args]
        op = Op.of(_vecdot, axis=int(call.kwargs["axis"]), dtype=common_dtype(call.args, operands))
        return session.define(call.run(), op, operands)
    out = _outs(ufunc, call, "where", "dtype")[0]
    return apply(session, ufunc, call.args[: ufunc.nin], call, out)


def _vecdot(a: jax.Array, b: jax.Array, *, axis: int, dtype: np.dtype) -> jax.Array:
    return jnp.vecdot(tape_ops.cast(a, dtype), tape_ops.cast(b, dtype), axis=axis)


def pair(ufunc: np.ufunc) -> Handler:
    """The handler of a ufunc with two results."""

    def handler(session: Session, call: Call) -> object:
        _outs(ufunc, call)
        inputs = call.args[: ufunc.nin]
        operands = [session.operand(thing) for thing in inputs]
        results = call.run()
        dtype = common_dtype(inputs, operands)
        for result, (function, is_stepwise) in zip(results, PAIRS[ufunc]):
            inner = elementwise(function, dtype)
            op = Op.of(_into, op=inner, shape=np.shape(result), is_masked=False)
            if is_stepwise and ufunc in _ROUNDINGS:
                _note_rounding(session, ufunc, inputs, operands, result)
            note(session, result, op, operands, is_stepwise)
        return results

    return handler


def _into(*operands: jax.Array, op: Op, shape: tuple[int, ...], is_masked: bool) -> jax.Array:
    """An op's result in the shape of `out`. If masked, the mask and `out` come first."""
    result = jnp.broadcast_to(op.function(*operands[2 * is_masked :], **dict(op.params)), shape)
    return jnp.where(operands[0], result, operands[1]) if is_masked else result


@functools.cache  # The callers' functions are all fixed, so this stays small.
def elementwise(function: Callable[..., jax.Array], dtype: np.dtype) -> Op:
    return Op.of(tape_ops.elementwise, apply=function, dtype=dtype)


@functools.cache
def _integer_power(exponent: int) -> Callable[..., jax.Array]:
    return functools.partial(lax.integer_pow, y=exponent)


HANDLERS: dict[np.ufunc, Handler] = {
    **dict.fromkeys(JAX, call_ufunc),
    **{ufunc: pair(ufunc) for ufunc in PAIRS},
}
