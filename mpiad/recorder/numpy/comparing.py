"""NumPy's functions that test whole arrays for zeros, equality or closeness. These wrap their handlers to note ties."""

from typing import Any

import numpy as np

from mpiad.recorder.session import Call, Handler, Session


def truth(handler: Handler, only_if_false: bool = False) -> Handler:
    """For a function that takes its first argument's entries as booleans. One nonzero entry settles `any`."""

    def noting(session: Session, call: Call) -> Any:
        result = handler(session, call)
        if call.things and not (only_if_false and np.all(result)) and session.touches(call.things[0]):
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


def closeness(handler: Handler) -> Handler:
    """For `np.isclose` and `np.allclose`."""

    def noting(session: Session, call: Call) -> Any:
        given = {"rtol": 1e-5, "atol": 1e-8} | dict(zip(("a", "b", "rtol", "atol"), call.args)) | call.kwargs

        def run(*_: Any, **__: Any) -> Any:
            result, operands = call.run(), [given[name] for name in ("a", "b", "rtol", "atol")]
            session.decisions.close(operands, list(map(session.operand, operands)), result)
            return result

        return handler(session, call._replace(function=run))

    return noting
