"""NumPy's elementwise functions, whether called by name or through an operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy import ndarray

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
_FUSSY = frozenset({np.matmul, np.power})
_WEAK = frozenset({int, float, complex})  # A Python number does not widen an array.
_DECIDING = {*COMPARISONS, *_STEPS, np.logical_and, np.logical_or, np.logical_not, np.logical_xor}

NUMERIC = frozenset(
    {int, bool, ndarray, *SCALAR_TYPES, *(np.dtype(code).type for code in "?bhilqBHILQ")}
)
# A call of one of these decides nothing, and is one node.
DIRECT = frozenset(JAX) - IS_STEPWISE - {np.float_power}


def direct(
    session: Session, ufunc: Any, real: Callable[..., Any], site: Site, a: Any, b: Any = None
) -> Any:
    """The short way for a ufunc of `DIRECT`, on one or two operands of `NUMERIC`.

    None if it has not called `real`.
    """
    if ufunc in _FUSSY and not _is_direct(session, ufunc, a, b):
        return None
    shadow = session.shadow
    one: Any = type(a)
    other: Any = type(b)
    x = shadow.value_of(a, site) if one is ndarray else None
    y = shadow.value_of(b, site) if other is ndarray else None
    if x is None or y is None:
        if x is y and id(a) not in shadow.scalars and id(b) not in shadow.scalars:
            return None
        session.tape.site = site
        try:
            x = x or session.operand(a)
            if b is None:
                return session.define(
                    real(a), _promoting(ufunc, one if one in _WEAK else x.type[1]), (x,)
                )
            if ufunc is np.power and b in _STATIC_EXPONENTS:
                return session.define(
                    real(a, b),
                    elementwise(_integer_power(int(b)), _promoted(x.type[1], other)),
                    (x,),
                )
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


def _is_direct(session: Session, ufunc: Any, a: Any, b: Any) -> bool:
    if ufunc is np.matmul:
        return _with_the_matrix_as_stored(a, b)[0] is a
    return type(a) is ndarray and type(b) in (int, float) and id(b) not in session.shadow.scalars


def apply(session: Session, ufunc: Any, inputs: Sequence[Any], call: Call, out: Any = None) -> Any:
    """Run the call, which computes `ufunc(*inputs)` and returns the array that it filled, if it
    filled one.
    """
    if ufunc is np.matmul:
        inputs = _with_the_matrix_as_stored(*inputs)
    operands = list(map(session.operand, inputs))
    dtype, is_stepwise = common_dtype(inputs, operands), ufunc in IS_STEPWISE
    mask = call.kwargs.get("where", True)
    kept = (
        []
        if mask is True
        else [session.operand(mask), session.operand(0.0 if out is None else out)]
    )
    # The call may overwrite its operands.
    compared = [np.array(x) if out is not None else x for x in inputs] if ufunc in _DECIDING else []
    result = call.run()
    if call.kwargs.get("dtype") is not None and not is_stepwise:
        dtype = np.dtype(call.kwargs["dtype"])
    function, exponent = JAX[ufunc], operands[-1].data
    if ufunc is np.power or ufunc is np.float_power:
        if ufunc is np.float_power:
            dtype = np.promote_types(dtype, float)
        if exponent is not None and exponent.ndim == 0 and exponent.item() in _STATIC_EXPONENTS:
            function, operands = _integer_power(int(exponent.real)), operands[:1]
        if type(result) is complex:  # Python's power of a negative float.
            dtype = np.dtype(complex)
    elif ufunc is np.sign and dtype.kind == "c":
        function, is_stepwise = direction, False
    elif ufunc is np.heaviside and session.touches(inputs[1]):
        # The second argument is the result at zero.
        is_stepwise = False
    op = elementwise(function, dtype)
    if kept and out is None and isinstance(result, np.ndarray):  # As for np.empty.
        np.copyto(result, 0, "unsafe", np.logical_not(mask))
    if kept or (out is not None and not ufunc.signature):
        op, operands = (
            Op.of(_into, op=op, shape=np.shape(result), is_masked=bool(kept)),
            [*kept, *operands],
        )
    if name := COMPARISONS.get(ufunc):
        session.decisions.compared(name, compared, operands[-2:], result)
    elif ufunc in _STEPS:
        if is_stepwise and not kept and not np.all(compared[0]):
            return _step_at_zero(session, result, op, operands, compared[0])
    else:
        for thing, value in zip(compared, operands[len(kept) :]):
            session.tests_for_zero(thing, value)
    # What a mask leaves of `out` keeps its derivative.
    return note(session, result, op, operands, is_stepwise and not kept)


def _with_the_matrix_as_stored(a: Any, b: Any) -> tuple[Any, Any]:
    """`A.T @ x` as `x @ A`, so that both products with a large matrix share one snapshot of it."""
    if type(a) is np.ndarray is type(b) and a.ndim + b.ndim == 3:
        matrix = a if a.ndim == 2 else b
        if (
            matrix.size > _LARGE_MATRIX
            and not matrix.flags.c_contiguous
            and matrix.flags.f_contiguous
        ):
            return b.T, a.T
    return a, b


def _step_at_zero(
    session: Session, result: Any, op: Op, operands: Sequence[Value], real: Any
) -> Any:
    """It stays on the tape, so that it can be taken anew at moved arguments."""
    if (operand := operands[0]).data is not None or not is_representable(result):
        return result
    decisions, value = session.decisions, session.tape.emit(op, operands, type_of(result))
    session.guard(value, result)
    uses = Uses(selects=True) if decisions.masks.may_redecide else None
    decisions.equal(
        operand, session.tape.constant(np.array(0.0)), np.asarray(np.asarray(real) == 0), uses
    )
    kept = (
        decisions.masks.redecided(value, result, uses)
        if uses
        else session.tape.constant(np.asarray(result))
    )
    return session.assign(result, kept)


def common_dtype(inputs: Sequence[Any], operands: Sequence[Value]) -> np.dtype:
    kinds: list[Any] = [
        type(t) if type(t) in _WEAK else v.type[1] for t, v in zip(inputs, operands)
    ]
    return _promoted(*kinds)


@functools.cache
def _promoted(*kinds: Any) -> np.dtype:
    """Each is a dtype, or the class of a Python number."""
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


@functools.cache
def _promoting(ufunc: Any, *kinds: Any) -> Op:
    return elementwise(JAX[ufunc], _promoted(*kinds))


def note(
    session: Session, result: Any, op: Op, operands: Sequence[Value], is_stepwise: bool
) -> Any:
    if not is_stepwise or not is_representable(result):
        return session.define(result, op, operands)
    session.guard(session.tape.emit(op, operands, type_of(result)), result)
    if isinstance(result, np.ndarray) and session.shadow.find(result):
        session.shadow.write(result, session.tape.constant(result))
    return result


def _outs(ufunc: Any, call: Call, *keywords: str) -> tuple[Any, ...]:
    if len(call.args) == ufunc.nin and not call.kwargs:
        return (None,)
    given = call.args[ufunc.nin :] or call.kwargs.get("out")
    outs = given if type(given) is tuple else (given,)
    if len(call.args) < ufunc.nin or set(call.kwargs) - {
        "out",
        "order",
        "casting",
        "subok",
        *keywords,
    }:
        raise Unsupported
    if not all(out is None or (type(out) in ARRAY_TYPES and is_representable(out)) for out in outs):
        raise Unsupported
    return outs


def call_ufunc(session: Session, call: Call) -> Any:
    ufunc: Any = call.function
    is_plain = (
        len(call.args) == ufunc.nin and not call.kwargs and NUMERIC.issuperset(map(type, call.args))
    )
    if (
        is_plain
        and ufunc in DIRECT
        and (result := direct(session, ufunc, ufunc, call.site, *call.args)) is not None
    ):
        return result
    if ufunc is np.vecdot and set(call.kwargs) == {"axis"} and len(call.args) == 2:
        operands = [session.operand(arg) for arg in call.args]
        op = Op.of(_vecdot, axis=int(call.kwargs["axis"]), dtype=common_dtype(call.args, operands))
        return session.define(call.run(), op, operands)
    return apply(
        session, ufunc, call.args[: ufunc.nin], call, _outs(ufunc, call, "where", "dtype")[0]
    )


def _vecdot(a: Any, b: Any, *, axis: int, dtype: np.dtype) -> Any:
    return jnp.vecdot(tape_ops.cast(a, dtype), tape_ops.cast(b, dtype), axis=axis)


def pair(ufunc: Any) -> Handler:
    def handler(session: Session, call: Call) -> Any:
        _outs(ufunc, call)
        inputs = call.args[: ufunc.nin]
        operands = [session.operand(thing) for thing in inputs]
        results, dtype = call.run(), common_dtype(inputs, operands)
        for result, (function, is_stepwise) in zip(results, PAIRS[ufunc]):
            op = Op.of(
                _into, op=elementwise(function, dtype), shape=np.shape(result), is_masked=False
            )
            note(session, result, op, operands, is_stepwise)
        return results

    return handler


def _into(*operands: Any, op: Op, shape: tuple[int, ...], is_masked: bool) -> Any:
    result = jnp.broadcast_to(op.function(*operands[2 * is_masked :], **dict(op.params)), shape)
    return jnp.where(operands[0], result, operands[1]) if is_masked else result


@functools.cache
def elementwise(function: Callable[..., Any], dtype: np.dtype) -> Op:
    return Op.of(tape_ops.elementwise, apply=function, dtype=dtype)


@functools.cache
def _integer_power(exponent: int) -> Callable[..., Any]:
    return functools.partial(lax.integer_pow, y=exponent)


HANDLERS: dict[Any, Handler] = dict.fromkeys(JAX, call_ufunc) | {
    ufunc: pair(ufunc) for ufunc in PAIRS
}
