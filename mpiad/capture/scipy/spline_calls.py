"""SciPy's B-splines in one and two variables: fitting them, and evaluating them.

The *sites* of a fit are the points at which its values are given. A spline's `outside` says what it
does beyond its knots, in the words of `UnivariateSpline`: "extrapolate", "zeros", "raise" or
"const", and also "nan" and "periodic".
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch.handler_tools import give_up_on_new, with_parameters
from mpiad.capture.scipy import splines
from mpiad.capture.scipy.interpolators import (
    MOVING_KNOTS,
    define,
    evaluating,
    note_held,
    operand_of,
)
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.capture.solvers.switching import watched
from mpiad.trace.tape import Op

if TYPE_CHECKING:
    from scipy import interpolate

_OUTSIDE = ("extrapolate", "zeros", "raise", "const")  # By FITPACK's number.
_END_ORDERS = {"clamped": 1, "natural": 2}
_SMOOTHING = (
    "a smoothing spline chooses its knots from the data, which has no derivative.\n"
    "Interpolate with s=0, or fit on knots of your own with make_lsq_spline."
)


# Splines in one variable.


def _curve(
    knots: Array, c: Array, x: Array, *, degree: int, order: int, outside: str, axis: int, pad: int
) -> Array:
    """A spline's values. `pad` says how often its outermost knots have been left out."""
    knots = jnp.pad(knots, pad, "edge")
    first, last = knots[degree], knots[-degree - 1]
    points = x.ravel()
    if outside == "periodic":
        points = first + (points - first) % (last - first)
    elif outside == "const":
        points = jnp.clip(points, first, last)
    y = splines.evaluate([knots], [degree], c, [points], [order])
    if outside in ("zeros", "raise", "nan"):
        is_inside = jnp.expand_dims((points >= first) & (points <= last), range(1, y.ndim))
        y = jnp.where(is_inside, y, 0 if outside == "zeros" else np.nan)
    return jnp.moveaxis(y, 0, axis)


@evaluating
def _call_bspline(
    session: Session,
    call: Call,
    spline: "interpolate.BSpline",
    x: ArrayLike,
    nu: int = 0,
    extrapolate: bool | str | None = None,
) -> object:
    operands = [operand_of(session, thing) for thing in (spline.t, spline.c, x)]
    mode = spline.extrapolate if extrapolate is None else extrapolate
    outside = "periodic" if mode == "periodic" else ("extrapolate" if mode else "nan")
    form = {"degree": spline.k, "order": int(nu), "outside": outside, "axis": spline.axis}
    return define(session, call.run(), _curve, operands, pad=0, **form)


def _fitpack_outside(ext: int | str, order: int) -> str:
    outside = ext if isinstance(ext, str) else _OUTSIDE[ext]
    # FITPACK holds only the value constant. A derivative goes on.
    return "extrapolate" if outside == "const" and order else outside


@with_parameters
def _splev(
    session: Session, call: Call, x: ArrayLike, tck: Any, der: int = 0, ext: int = 0
) -> object:
    if not session.touches(x, tck) or ext not in range(len(_OUTSIDE)):
        return call.run()
    knots, coefficients, degree = getattr(tck, "tck", tck)
    curves = list(coefficients) if np.ndim(coefficients) > 1 else [coefficients]
    operands = [[operand_of(session, thing) for thing in (knots, c, x)] for c in curves]
    result = call.run()
    form = {"degree": int(degree), "order": int(der), "outside": _fitpack_outside(ext, der)}
    for y, each in zip(result if type(result) is list else [result], operands):
        define(session, y, _curve, each, axis=0, pad=0, **form)
    return result


def _parts_of(spline: "interpolate.UnivariateSpline") -> tuple[ndarray, ndarray, int]:
    """Its knots, with the outermost only once, its coefficients and its degree."""
    knots, coefficients = spline.get_knots(), spline.get_coeffs()
    return knots, coefficients, len(coefficients) - len(knots) + 1


@evaluating
def _call_univariate(
    session: Session,
    call: Call,
    spline: "interpolate.UnivariateSpline",
    x: ArrayLike,
    nu: int = 0,
    ext: int | str | None = None,
) -> object:
    knots, coefficients, degree = _parts_of(spline)
    operands = [operand_of(session, thing) for thing in (knots, coefficients, x)]
    result = call.run()
    outside = _fitpack_outside(spline.ext if ext is None else ext, nu)
    form = {"degree": degree, "order": int(nu), "outside": outside}
    return define(session, result, _curve, operands, axis=0, pad=degree, **form)


@with_parameters
def _bspline(
    session: Session,
    call: Call,
    t: ArrayLike,
    c: ArrayLike,
    k: int,
    extrapolate: bool | str = True,
    axis: int = 0,
) -> object:
    knots, coefficients = operand_of(session, t), operand_of(session, c)
    spline = call.run()
    note_held(session, spline.t, knots)
    if not session.shadow.find(spline.c):
        define(session, spline.c, jnp.moveaxis, [coefficients], source=spline.axis, destination=0)
    return spline


@evaluating
def _derivative(session: Session, call: Call, spline: "interpolate.BSpline", nu: int = 1) -> object:
    if nu <= 0:
        raise Unsupported
    operands = [session.operand(spline.t), session.operand(spline.c)]
    result = call.run()
    note_held(session, result.t, session.operand(spline.t[nu:-nu]))
    coefficients = result.c[: len(result.t) - result.k - 1]
    define(session, coefficients, splines.differentiated, operands, degree=spline.k, order=int(nu))
    return result


@evaluating
def _antiderivative(
    session: Session, call: Call, spline: "interpolate.BSpline", nu: int = 1
) -> object:
    if nu != 1:
        raise Unsupported
    operands = [session.operand(spline.t), session.operand(spline.c)]
    result = call.run()
    if session.touches(spline.t):
        define(session, result.t, jnp.pad, operands[:1], pad_width=1, mode="edge")
    coefficients = result.c[: len(result.t) - result.k - 1]
    define(session, coefficients, splines.integrated, operands, degree=spline.k)
    return result


def _area(
    knots: Array, c: Array, a: Array, b: Array, *, degree: int, pad: int, clips: bool
) -> Array:
    return splines.integral(jnp.pad(knots, pad, "edge"), c, degree, jnp.stack([a, b]), clips)


@evaluating
def _integrate(
    session: Session,
    call: Call,
    spline: "interpolate.BSpline",
    a: float,
    b: float,
    extrapolate: bool | str | None = None,
) -> object:
    mode = spline.extrapolate if extrapolate is None else extrapolate
    if mode == "periodic" or np.ndim(a) or np.ndim(b):
        raise Unsupported
    operands = list(map(session.operand, (spline.t, spline.c, a, b)))
    return define(session, call.run(), _area, operands, degree=spline.k, pad=0, clips=not mode)


@evaluating
def _univariate_integral(
    session: Session, call: Call, spline: "interpolate.UnivariateSpline", a: float, b: float
) -> object:
    if np.ndim(a) or np.ndim(b):
        raise Unsupported
    knots, coefficients, degree = _parts_of(spline)
    operands = list(map(session.operand, (knots, coefficients, a, b)))
    return define(session, call.run(), _area, operands, degree=degree, pad=degree, clips=True)


def _slopes(knots: Array, coefficients: Array, *, degree: int, order: int) -> Array:
    return splines.differentiated(jnp.pad(knots, degree, "edge"), coefficients, degree, order)


@evaluating
def _univariate_derivative(
    session: Session, call: Call, spline: "interpolate.UnivariateSpline", n: int = 1
) -> object:
    if n <= 0:
        raise Unsupported
    *arrays, degree = _parts_of(spline)
    operands = list(map(session.operand, arrays))
    result = call.run()
    knots, coefficients, _ = _parts_of(result)
    give_up_on_new(session, call, result, sparing=[knots, coefficients])
    note_held(session, knots, operands[0])
    define(session, coefficients, _slopes, operands, degree=degree, order=int(n))
    return result


# Fits.


def _between(sites: Array, below: Array, above: Array) -> Array:
    sites = sites.ravel()
    return (sites[below] + sites[above]) / 2


def _note_knots(
    session: Session, knots: ndarray, x: ArrayLike, are_from_sites: bool = True
) -> None:
    """Note how the knots that SciPy has chosen move with the sites `x`.

    Each is a site, or halfway between two.
    """
    if not session.touches(x):
        return
    sites, value = np.ravel(x), operand_of(session, x)
    halves = np.arange(2 * len(sites) - 1)
    candidates = (sites[halves // 2] + sites[(halves + 1) // 2]) / 2
    chosen = np.searchsorted(candidates, knots).clip(max=halves[-1])
    if are_from_sites and np.array_equal(candidates[chosen], knots):
        positions = [session.tape.constant(x) for x in (chosen // 2, (chosen + 1) // 2)]
        moved = session.tape.emit(Op(_between), [value, *positions], (knots.shape, value.type[1]))
        note_held(session, knots, moved)
    else:
        session.lose(knots, [value], MOVING_KNOTS)


def _fitted(
    knots: Array,
    sites: Array,
    y: Array,
    *ends: Array,
    degree: int,
    conditions: tuple[tuple[int | None, int], ...] = (),
    axis: int = 0,
    pad: int = 0,
) -> Array:
    y = jnp.moveaxis(y, axis, 0)
    rows = [jnp.broadcast_to(end, (1, *y.shape[1:])) for end in ends]
    values = jnp.concatenate([y, *rows])
    return splines.fit(jnp.pad(knots, pad, "edge"), degree, sites, values, conditions)


def _end_conditions(bc_type: Any, degree: int) -> list[tuple[int | None, int, object]]:
    """The site, the order and the value of each condition, as `splines.fit` takes them."""
    if bc_type is None or (isinstance(bc_type, str) and bc_type == "not-a-knot"):
        return []
    if isinstance(bc_type, str) and bc_type == "periodic":
        return [(None, order, 0.0) for order in range(1, degree)]
    conditions: list[tuple[int | None, int, object]] = []
    for site, given in zip((0, -1), (bc_type, bc_type) if isinstance(bc_type, str) else bc_type):
        pairs = [(_END_ORDERS[given], 0.0)] if isinstance(given, str) else given or ()
        conditions += [(site, int(order), value) for order, value in pairs]
    return conditions


@with_parameters
def _make_interp_spline(
    session: Session,
    call: Call,
    x: ArrayLike,
    y: ArrayLike,
    k: int = 3,
    t: ArrayLike | None = None,
    bc_type: object = None,
    axis: int = 0,
    check_finite: bool = True,
) -> object:
    given = [operand_of(session, x), operand_of(session, y)]
    knots = None if t is None else operand_of(session, t)
    spline = call.run()
    conditions = _end_conditions(bc_type, spline.k)
    if knots:
        note_held(session, spline.t, knots)
    else:
        _note_knots(session, spline.t, x)
    if not session.shadow.find(spline.c) and not np.may_share_memory(spline.c, np.asarray(y)):
        ends = [session.operand(value) for *_, value in conditions]
        operands = [session.operand(spline.t), *given, *ends]
        form = {"degree": spline.k, "conditions": tuple(each[:2] for each in conditions)}
        define(session, spline.c, _fitted, operands, axis=spline.axis, **form)
    return spline


def _closest(knots: Array, sites: Array, y: Array, w: Array, *, degree: int, axis: int) -> Array:
    values = jnp.moveaxis(y, axis, 0).reshape(len(sites), -1)
    return splines.least_squares(knots, degree, sites, values, jnp.broadcast_to(w, sites.shape))


@with_parameters
def _make_lsq_spline(
    session: Session,
    call: Call,
    x: ArrayLike,
    y: ArrayLike,
    t: ArrayLike,
    k: int = 3,
    w: ArrayLike | None = None,
    axis: int = 0,
    check_finite: bool = True,
    *,
    method: str = "qr",
) -> object:
    operands = [operand_of(session, thing) for thing in (t, x, y, 1.0 if w is None else w)]
    spline = call.run()
    note_held(session, spline.t, operands[0])
    define(session, spline.c, _closest, operands, degree=spline.k, axis=spline.axis)
    return spline


def _smoothed(session: Session, call: Call) -> object:
    return give_up_on_new(session, call, call.run(), _SMOOTHING)


def _has_own_ends(bbox: Sequence[float | None]) -> bool:
    return any(end is not None for end in bbox)


@with_parameters
def _splrep(
    session: Session,
    call: Call,
    x: ArrayLike,
    y: ArrayLike,
    *,
    k: int = 3,
    s: float | None = None,
) -> object:
    if s:
        return _smoothed(session, call)
    given = [operand_of(session, x), operand_of(session, y)]
    knots, coefficients, degree = result = call.run()
    _note_knots(session, knots, x)
    operands = [session.operand(knots), *given]
    define(session, coefficients[: len(knots) - degree - 1], _fitted, operands, degree=degree)
    return result


@with_parameters
def _univariate(
    session: Session,
    call: Call,
    x: ArrayLike,
    y: ArrayLike,
    *,
    k: int = 3,
    s: float | None = None,
    ext: int | str = 0,
    check_finite: bool = False,
) -> object:
    if s != 0 and call.function.__name__ == "UnivariateSpline":
        return _smoothed(session, call)
    given = [operand_of(session, x), operand_of(session, y)]
    spline = call.run()
    knots, coefficients = spline.get_knots(), spline.get_coeffs()
    # The object has other copies of the data, from which its other methods compute.
    give_up_on_new(session, call, spline, sparing=[knots, coefficients])
    _note_knots(session, knots, x)
    operands = [session.operand(knots), *given]
    define(session, coefficients, _fitted, operands, degree=int(k), pad=int(k))
    return spline


# Splines in two variables.


@with_parameters
def _rect_bivariate(
    session: Session,
    call: Call,
    x: ArrayLike,
    y: ArrayLike,
    z: ArrayLike,
    bbox: Sequence[float | None] = (),
    kx: int = 3,
    ky: int = 3,
    s: float = 0,
    maxit: int = 20,
) -> object:
    if s != 0:
        return _smoothed(session, call)
    if session.touches(bbox):
        raise Unsupported
    operands = [operand_of(session, z)]
    sites = [operand_of(session, x), operand_of(session, y)]
    spline = call.run()
    for knots, real, value in zip(spline.get_knots(), (x, y), sites):
        _note_knots(session, knots, real, not _has_own_ends(bbox))
        operands += session.operand(knots), value
    define(session, spline.get_coeffs(), splines.fit_table, operands, degrees=tuple(spline.degrees))
    return spline


def _surface(
    *operands: Array, degrees: tuple[int, int], orders: tuple[int, int], is_grid: bool
) -> Array:
    *knots, c, x, y = operands
    x, y = (
        jnp.broadcast_arrays(x.reshape(-1, 1), y.ravel()) if is_grid else jnp.broadcast_arrays(x, y)
    )
    shape = [len(t) - k - 1 for t, k in zip(knots, degrees)]
    points = [jnp.clip(p.ravel(), t[k], t[-k - 1]) for p, t, k in zip((x, y), knots, degrees)]
    return splines.evaluate(knots, degrees, c[: math.prod(shape)].reshape(shape), points, orders)


@evaluating
def _call_bivariate(
    session: Session,
    call: Call,
    spline: "interpolate.BivariateSpline",
    x: ArrayLike,
    y: ArrayLike,
    dx: int = 0,
    dy: int = 0,
    grid: bool = True,
) -> object:
    operands = [operand_of(session, x) for x in (*spline.get_knots(), spline.get_coeffs(), x, y)]
    if grid and max(np.size(x), np.size(y)) > 1 and session.touches(x, y):
        session.unguardable(operands[-2:])  # It is an error if they are not sorted.
    form = {"degrees": tuple(map(int, spline.degrees)), "orders": (int(dx), int(dy))}
    return define(session, call.run(), _surface, operands, is_grid=bool(grid), **form)


@with_parameters
def _ev(
    session: Session, call: Call, spline: object, xi: object, yi: object, dx: int = 0, dy: int = 0
) -> object:
    return watched(call, spline)(xi, yi, dx, dy, grid=False)


def _volume(*operands: Array, degrees: tuple[int, int]) -> Array:
    *knots, c, xa, xb, ya, yb = operands
    shape = [len(t) - k - 1 for t, k in zip(knots, degrees)]
    total = c[: math.prod(shape)].reshape(shape)
    for t, degree, ends in zip(knots, degrees, ([xa, xb], [ya, yb])):
        total = splines.integral(t, total, degree, jnp.stack(ends), clips=True)
    return total


@evaluating
def _bivariate_integral(
    session: Session,
    call: Call,
    spline: "interpolate.BivariateSpline",
    xa: float,
    xb: float,
    ya: float,
    yb: float,
) -> object:
    if any(map(np.ndim, ends := (xa, xb, ya, yb))):
        raise Unsupported
    operands = list(map(session.operand, (*spline.get_knots(), spline.get_coeffs(), *ends)))
    return define(session, call.run(), _volume, operands, degrees=tuple(map(int, spline.degrees)))


FUNCTIONS: dict[str, Handler] = {
    "BSpline": _bspline,
    "BSpline.__call__": _call_bspline,
    "BSpline.antiderivative": _antiderivative,
    "BSpline.derivative": _derivative,
    "BSpline.integrate": _integrate,
    "BivariateSpline.__call__": _call_bivariate,
    "BivariateSpline.ev": _ev,
    "BivariateSpline.integral": _bivariate_integral,
    "InterpolatedUnivariateSpline": _univariate,
    "RectBivariateSpline": _rect_bivariate,
    "UnivariateSpline": _univariate,
    "UnivariateSpline.__call__": _call_univariate,
    "UnivariateSpline.derivative": _univariate_derivative,
    "UnivariateSpline.integral": _univariate_integral,
    "make_interp_spline": _make_interp_spline,
    "make_lsq_spline": _make_lsq_spline,
    "splev": _splev,
    "splrep": _splrep,
}
