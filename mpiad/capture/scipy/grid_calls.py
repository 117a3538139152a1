"""`RegularGridInterpolator` and `interpn`: tables on a grid, in any number of variables."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.scipy import splines
from mpiad.capture.scipy.interpolators import (
    MOVING_KNOTS,
    define,
    evaluating,
    operand_of,
)
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.capture.solvers.switching import watched
from mpiad.capture.solvers.unrecorded import frozen

if TYPE_CHECKING:
    from scipy import interpolate

_METHOD = (
    "mpiad has no derivative for this method of RegularGridInterpolator.\n"
    'Give its constructor the method "linear", "nearest", "slinear", "cubic" or "quintic".'
)


def _nearly_fitted_table(real: Array, *operands: Array, degrees: tuple[int, ...]) -> Array:
    """Coefficients from an iterative solver, with the derivative of the exact ones."""
    exact = splines.fit_table(*operands, degrees=degrees)
    return real + (exact - lax.stop_gradient(exact))


def _spline_of(table: "interpolate.RegularGridInterpolator") -> "interpolate.NdBSpline | None":
    """The spline that a table has fitted to its values, if its method needs one."""
    from scipy.interpolate import NdBSpline

    return next((x for x in vars(table).values() if isinstance(x, NdBSpline)), None)


@with_parameters
def _grid_interpolator(
    session: Session,
    call: Call,
    points: Sequence[ArrayLike],
    values: ArrayLike,
    *rest: object,
    **options: object,
) -> object:
    given = [operand_of(session, thing) for thing in (*points, values)]
    table = call.run()
    descending = tuple(axis for axis, x in enumerate(map(np.asarray, points)) if x[0] > x[-1])
    flips = [(0,) if axis in descending else () for axis in range(len(points))]
    for stored, value, axes in zip(
        (*table.grid, np.asarray(table.values)), given, [*flips, descending]
    ):
        if value.data is None and not session.shadow.find(stored):
            define(session, stored, jnp.flip, [value], axis=axes)
    if spline := _spline_of(table):
        operands = [
            session.operand(frozen(session, spline.c, given)),
            operand_of(session, table.values),
        ]
        for knots, sites in zip(spline.t, table.grid):
            if session.touches(sites):
                session.lose(knots, session.causes([sites]), MOVING_KNOTS)
            operands += session.operand(knots), session.operand(sites)
        define(session, spline.c, _nearly_fitted_table, operands, degrees=_degrees(spline))
    return table


def _degrees(spline: "interpolate.NdBSpline") -> tuple[int, ...]:
    return tuple(map(int, spline.k))


def _looked_up(
    values: Array,
    fill: Array,
    *rest: Array,
    rank: int,
    degrees: tuple[int, ...] | str,
    orders: tuple[int, ...],
    is_bounded: bool,
) -> Array:
    """A table's values at some points. `degrees` may be the method "linear" or "nearest".

    `rest` has the knots or the grid, and then the points: an array for each axis, or one for all.
    """
    knots, given = rest[:rank], rest[rank:]
    points = list(given[0].reshape(-1, rank).T) if len(given) == 1 else jnp.broadcast_arrays(*given)
    points = [x.ravel() for x in points]
    if degrees == "nearest":
        y = splines.nearest(knots, values, points)
    elif isinstance(degrees, str):
        padded = [jnp.pad(nodes, 1, "edge") for nodes in knots]
        y = splines.evaluate(padded, [1] * rank, values, points, orders)
    else:
        y = splines.evaluate(knots, degrees, values, points, orders)
    if not is_bounded:
        return y
    beyond = [(x < nodes[0]) | (x > nodes[-1]) for x, nodes in zip(points, knots)]
    is_outside = functools.reduce(jnp.logical_or, beyond)
    return jnp.where(jnp.expand_dims(is_outside, range(1, y.ndim)), fill, y)


@evaluating
def _call_grid_interpolator(
    session: Session,
    call: Call,
    table: "interpolate.RegularGridInterpolator",
    xi: ArrayLike,
    method: str | None = None,
    *,
    nu: Sequence[int] | None = None,
) -> object:
    method = method or table.method
    spline = _spline_of(table) if method == table.method else None
    if not spline and method not in ("linear", "nearest"):
        return give_up(session, call, call.run(), session.causes(call.things), _METHOD)
    knots, values = (spline.t, spline.c) if spline else (table.grid, table.values)
    if min(map(len, knots)) < 2:
        raise Unsupported
    # Where the real call would raise an error, a replay gives NaN, and so is not used.
    is_filled = not table.bounds_error and table.fill_value is not None
    fill = table.fill_value if is_filled else np.nan
    points = xi if isinstance(xi, tuple) else (xi,)
    operands = [operand_of(session, thing) for thing in (values, fill, *knots, *points)]
    return define(
        session,
        call.run(),
        _looked_up,
        operands,
        rank=len(knots),
        degrees=_degrees(spline) if spline else method,
        orders=(0,) * len(knots) if nu is None else tuple(map(int, nu)),
        is_bounded=bool(is_filled or table.bounds_error),
    )


@with_parameters
def _interpn(
    session: Session,
    call: Call,
    points: Sequence[ArrayLike],
    values: ArrayLike,
    xi: ArrayLike,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: float | None = np.nan,
) -> object:
    from scipy.interpolate import RegularGridInterpolator

    if method not in ("linear", "nearest", "slinear", "cubic", "quintic"):
        raise Unsupported
    table = watched(call, RegularGridInterpolator)(points, values, method, bounds_error, fill_value)
    return watched(call, table)(xi)


FUNCTIONS: dict[str, Handler] = {
    "RegularGridInterpolator": _grid_interpolator,
    "RegularGridInterpolator.__call__": _call_grid_interpolator,
    "interpn": _interpn,
}
