"""NumPy's functions that test arrays for zeros, equality, closeness, NaN or order.

Each function here wraps the handler of such a test, so that it also logs the test's ties.
"""

from typing import Any

import numpy as np

from mpiad import chance
from mpiad.capture.decisions.choices import Choices
from mpiad.capture.decisions.log import Edges
from mpiad.capture.decisions.masks import Uses
from mpiad.capture.session import Call, Handler, Session, is_representable
from mpiad.errors import Site
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value


def truth(handler: Handler, only_if_false: bool = False) -> Handler:
    """Wrap the handler of a function that takes its first argument's entries as booleans.

    One nonzero entry settles `any`, whose zeros therefore count `only_if_false`.
    """

    def noting(session: Session, call: Call) -> object:
        result = handler(session, call)
        is_settled = not call.things or (only_if_false and np.all(result))
        if not is_settled and session.touches(call.things[0]):
            session.tests_for_zero(call.things[0], session.operand(call.things[0]))
        return result

    return noting


def skipping_nans(handler: Handler, name: str) -> Handler:
    """Wrap the handler of `np.nansum` or one of its kin.

    Most look for NaN anew at moved arguments. Those that sort or give an index do not.
    """
    looks_anew = not name.endswith(("median", "quantile", "percentile", "argmax", "argmin"))

    def noting(session: Session, call: Call) -> object:
        decisions = session.decisions
        if call.things and type(x := call.things[0]) is np.ndarray and session.touches(x):
            session.tape.site = call.site
            uses = Uses(selects=True) if looks_anew and decisions.masks.may_redecide else None
            decisions.nans(x, session.operand(x), uses)
        return handler(session, call)

    return noting


def equality(handler: Handler) -> Handler:
    """Wrap the handler of `np.array_equal` or `np.array_equiv`."""

    def noting(session: Session, call: Call) -> object:
        if result := handler(session, call):
            operands = call.things[:2]
            session.decisions.compared("eq", operands, list(map(session.operand, operands)), result)
        return result

    return noting


def choosing(handler: Handler, name: str) -> Handler:
    """Wrap the handler of `np.argsort`, `np.argmax` or one of their kin.

    Of two equal entries, each takes one for the smaller, and that order is logged.
    """

    def noting(session: Session, call: Call) -> object:
        result = handler(session, call)
        given = dict(zip(("a", "axis"), call.args)) | call.kwargs
        real = np.asarray(given["a"])
        axis = given.get("axis", -1 if name == "argsort" else None)
        if real.dtype.kind != "f" or real.size < 2:
            return result
        if session.decisions.tested is not None:
            session.decisions.tests(session.operand(given["a"]))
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
            tape = session.tape
            value = session.operand(given["a"])
            places = smaller[is_tied], larger[is_tied]
            a, b = (
                tape.emit(Op(tape_ops.gather), (value, tape.constant(p)), (p.shape, real.dtype))
                for p in places
            )
            session.decisions.ordered(a, b)
        return result

    return noting


def searching(handler: Handler, name: str) -> Handler:
    """Wrap the handler of `np.searchsorted` or `np.digitize`, to log the points on an edge."""
    names = ("a", "v", "side", "sorter") if name == "searchsorted" else ("x", "bins", "right")

    def noting(session: Session, call: Call) -> object:
        result = handler(session, call)
        given = dict(zip(names, call.args)) | call.kwargs
        table, points = given.get("a", given.get("bins")), given.get("v", given.get("x"))
        edges, real = np.asarray(table), np.asarray(points)
        if not edges.size or np.result_type(edges, real).kind != "f":
            return result
        if session.decisions.tested is not None:
            session.decisions.tests(session.operand(table), session.operand(points))
        cells = np.asarray(result)
        below, above = np.maximum(cells - 1, 0), np.minimum(cells, edges.size - 1)
        if (order := given.get("sorter")) is not None:
            below, above = np.take(order, below), np.take(order, above)
        places = np.where(edges[below] == real, below, above)

        def widths() -> np.ndarray:
            return np.asarray(edges[chance.sample(above)] - edges[chance.sample(below)], float)

        def on_edges(tied: np.ndarray) -> Edges:
            tape, knots, value = session.tape, session.operand(table), session.operand(points)

            def operands() -> tuple[Value, Value]:
                inputs = knots, tape.constant(places)
                return value, tape.emit(Op(tape_ops.gather), inputs, (places.shape, edges.dtype))

            is_above = given.get("side") == "right" or ("x" in given and not given.get("right"))
            return Edges(np.full(tied.size, 1 if is_above else -1), operands)

        session.decisions.looked_up(real, np.asarray(edges[places] == real), on_edges, widths)
        return result

    return noting


def rounding(handler: Handler, name: str) -> Handler:
    """Wrap the handler of a function that is no ufunc, and gives a `trunc` or a `rint`."""

    def noting(session: Session, call: Call) -> object:
        decimals = call.args[1] if name == "rint" and call.args[1:] else call.kwargs.get("decimals")
        if call.args and not decimals:
            note_rounding(session, call.args[0], name, call.site)
        return handler(session, call)

    return noting


def note_rounding(session: Session, thing: Any, name: str, site: Site) -> None:
    """Log the entries on a cell's edge of something that is about to be rounded."""
    is_real = isinstance(thing, float | np.floating) or (
        type(thing) is np.ndarray and thing.dtype.kind == "f"
    )
    if is_real and is_representable(thing) and session.touches(thing):
        session.tape.site = site
        session.decisions.rounded(thing, session.operand(thing), getattr(np, name)(thing), name)


def closeness(handler: Handler) -> Handler:
    """Wrap the handler of `np.isclose` or `np.allclose`."""

    def noting(session: Session, call: Call) -> object:
        names = "a", "b", "rtol", "atol"
        given = {"rtol": 1e-5, "atol": 1e-8} | dict(zip(names, call.args)) | call.kwargs

        def run(*_: object, **__: object) -> object:
            result = call.run()
            operands = [given[name] for name in names]
            session.decisions.close(operands, list(map(session.operand, operands)), result)
            return result

        return handler(session, call._replace(function=run))

    return noting
