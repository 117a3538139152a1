"""What the handlers of SciPy's splines and tables share.

An interpolator needs no shadow of its own, since its knots and coefficients lie in arrays. The
handler of a constructor notes what those arrays are on the tape, and that of an evaluation reads
them, also if the object was made before the recording. The arithmetic is in `splines`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array
from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.handler_tools import with_parameters
from mpiad.capture.dispatch.packages import is_table
from mpiad.capture.session import Handler, Session, type_of
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value
from mpiad.typing import Shape

MOVING_KNOTS = (
    "mpiad cannot tell how the knots of this spline move with its active sites.\n"
    "Use make_interp_spline, and pass the knots as t=."
)


def operand_of(session: Session, thing: object) -> Value:
    """The value of an array, a number, or a column of a table."""
    return unknown.table_value(session, thing) if is_table(thing) else session.operand(thing)


def note_held(session: Session, stored: ndarray, value: Value) -> None:
    """Note what an object's array is, unless it shows memory that is tracked already."""
    if not session.shadow.find(stored):
        session.assign(stored, session.converted(value, type_of(stored)))


def define(
    session: Session,
    result: Any,
    function: Callable[..., Array],
    operands: Sequence[Value],
    **params: object,
) -> Any:
    """Note that a result is `function` of the operands in double precision, in its own shape."""
    shape, dtype = type_of(result)
    op = Op.of(_in_shape, op=Op.of(function, **params), shape=shape, dtype=dtype)
    return session.define(result, op, operands) if math.prod(shape) else result


def _in_shape(*operands: Array, op: Op, shape: Shape, dtype: np.dtype) -> Array:
    widened = (tape_ops.cast(x, np.promote_types(x.dtype, float)) for x in operands)
    return tape_ops.cast(op.function(*widened, **dict(op.params)), dtype).reshape(shape)


def evaluating(function: Callable[..., object]) -> Handler:
    """Make the handler of a method, which is offered every call, since its object is callable."""
    handler = with_parameters(function)
    return lambda session, call: (
        handler(session, call) if session.touches(*call.things) else call.run()
    )
