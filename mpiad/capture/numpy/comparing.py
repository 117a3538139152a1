"""NumPy's functions that test arrays for zeros, equality, closeness or order.

These wrap handlers to note ties.
"""

from typing import Any

import numpy as np

from mpiad.capture.decisions.choices import Choices
from mpiad.capture.session import Call, Handler, Session
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op


def truth(handler: Handler, only_if_false: bool = False) -> Handler:
    """For a function that takes its first argument's entries as booleans.

    One nonzero entry settles `any`.
    """

    def noting(session: Session, call: Call) -> Any:
        result = handler(session, call)
        if (
            call.things
            and not (only_if_false and np.all(result))
            and session.touches(call.things[0])
        ):
            session.tests_for_zero(call.things[0], session.operand(call.things[0]))
        return result

    return noting


def equality(handler: Handler) -> Handler:
    def noting(session: Session, call: Call) -> Any:
        if result := handler(session, call):
            operands = call.things[:2]
            session.decisions.compared("eq", operands, list(map(session.operand, operands)), result)
        return result

    return noting


def choosing(handler: Handler, name: str) -> Handler:
    """For `np.argsort`, `np.argmax` and their kin.

    Of equal entries, each takes one for the smaller.
    """

    def noting(session: Session, call: Call) -> Any:
        result, given = handler(session, call), dict(zip(("a", "axis"), call.args)) | call.kwargs
        real, axis = np.asarray(given["a"]), given.get("axis", -1 if name == "argsort" else None)
        if real.dtype.kind != "f" or real.size < 2:
            return result
        own: Any = np.arange(real.size).reshape(real.shape)
        own, axis = (own.ravel(), 0) if axis is None else (own, axis % real.ndim)
        shape = (*own.shape[:axis], -1, *own.shape[axis + 1 :])
        chosen = np.take_along_axis(own, np.reshape(np.asarray(result), shape), axis)
        if name == "argsort":
            pair = np.delete(chosen, -1, axis), np.delete(chosen, 0, axis)
        else:
            pair = (own, chosen) if name.endswith("max") else (chosen, own)
        smaller, larger = np.broadcast_arrays(*pair)
        is_tied = (real.ravel()[smaller] == real.ravel()[larger]) & (smaller != larger)
        if is_tied.any() and session.kept(Choices).makes_an_index(call.site, name, session.roots):
            tape, value, places = (
                session.tape,
                session.operand(given["a"]),
                (smaller[is_tied], larger[is_tied]),
            )
            a, b = (
                tape.emit(Op(tape_ops.gather), (value, tape.constant(p)), (p.shape, real.dtype))
                for p in places
            )
            session.decisions.ordered(a, b)
        return result

    return noting


def closeness(handler: Handler) -> Handler:
    """For `np.isclose` and `np.allclose`."""

    def noting(session: Session, call: Call) -> Any:
        given = (
            {"rtol": 1e-5, "atol": 1e-8}
            | dict(zip(("a", "b", "rtol", "atol"), call.args))
            | call.kwargs
        )

        def run(*_: Any, **__: Any) -> Any:
            result, operands = call.run(), [given[name] for name in ("a", "b", "rtol", "atol")]
            session.decisions.close(operands, list(map(session.operand, operands)), result)
            return result

        return handler(session, call._replace(function=run))

    return noting
