"""`odeint`, and `solve_ivp` with LSODA, whose steps are taken by compiled code.

The call runs unrecorded. Then the same problem is integrated again by a method that can be
recorded, and whose steps are controlled for the derivative too (see `stepping`): Radau if LSODA
has found the problem stiff, and otherwise DOP853. The program keeps LSODA's values, with the
derivative of that second solution.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.scipy import stepping
from mpiad.capture.scipy.slopes import unnoticed
from mpiad.capture.session import Call, Handler, Session, Unsupported
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import current, paused, watched
from mpiad.capture.solvers.unrecorded import (
    Unrecorded,
    always_active,
    by_position,
    takes_results_as_constants,
    with_derivative_of,
)
from mpiad.typing import UserFunction

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_ODEINT_TOLERANCE = 1.49012e-8
_FULL_OUTPUT = 6  # The position of that parameter of odeint.
# The range of each method's relative tolerance. Both methods stay well within theirs.
_TOLERANCES = {"DOP853": (1e-8, 1e-5), "Radau": (1e-6, 1e-5)}
_LEAST_GAP = 1e-3  # A relative difference of the two solutions that is always accepted.

_BY_PRODUCT = (
    "mpiad has a derivative only for the solution of {}, not for what else it computes.\n"
    "Compute this again after the call, from the solution."
)
_UNFINISHED = "{} has failed before the end.\nAllow it more steps, or loosen its tolerances."
_UNCONFIRMED = (
    "another method does not confirm the solution of {}, so its derivative is unknown.\n"
    "Tighten the tolerances, limit the step if it may miss a short pulse, or shorten a chaotic run."
)
_REPEATED = "{} is given the same time twice, and the times are active.\nPass each time once."
_GIVES_ORDERS = (
    "the right-hand side of {} sends, scatters or broadcasts, so mpiad cannot call it again.\n"
    "Use solve_ivp with a Runge-Kutta method, and a max_step= that resolves the derivative too."
)


class _OdeProblem(NamedTuple):
    """An initial value problem, and how accurately the program has asked for it to be solved."""

    rates: Callable[..., object]
    start: ArrayLike
    span: tuple[float, float]
    rtol: ArrayLike
    atol: ArrayLike
    max_step: float


def _rates(
    call: Call, function: UserFunction, args: tuple[object, ...], is_time_first: bool
) -> Callable[..., object]:
    """The right-hand side as `solve_ivp` calls it."""
    line = call._replace(args=(), kwargs={})  # Whatever `rates` can reach counts as a parameter.

    def rates(t: float, y: ndarray, *more: object) -> object:
        first = (t, y) if is_time_first else (y, t)
        # LSODA copies the result, so the function may use its buffer again.
        return watched(line, np.array)(watched(line, function)(*first, *args, *more), float)

    return rates


def _tolerances(problem: _OdeProblem, method: str, real: ndarray) -> tuple[float, ndarray]:
    """The second solution's tolerances. `real` is the first, with a row for each component."""
    asked = max(float(np.min(problem.rtol)), 1e-14)
    rtol = float(np.clip(asked, *_TOLERANCES[method]))
    # Their ratio says from which size on a component matters. With a tiny rtol it says nothing.
    atol = np.array(problem.atol, float)
    sizes = np.abs(real).max(1)
    return rtol, np.minimum(atol * rtol / asked, np.maximum(atol, 0.01 * rtol * sizes))


def _integrate_again(
    session: Session,
    call: Call,
    problem: _OdeProblem,
    real: ndarray,
    is_stiff: bool,
    **options: object,
) -> "OptimizeResult":
    """Record the second solution, with these options of `solve_ivp`."""
    from scipy.integrate import solve_ivp

    method = "Radau" if is_stiff else "DOP853"
    rtol, atol = _tolerances(problem, method, real)
    with unnoticed(session, Footprint(None, problem.rates, options), is_recorded=True):
        start = watched(call, np.array)(watched(call, np.ravel)(problem.start), float)
        again = watched(call, solve_ivp)(
            problem.rates,
            problem.span,
            start,
            stepping.with_constant_steps(method),
            rtol=rtol,
            atol=atol,
            max_step=float(problem.max_step) or np.inf,
            **options,
        )
    session.tape.site = call.site
    return again


def _confirms(problem: _OdeProblem, again: ndarray, real: ndarray) -> bool:
    """Whether two solutions, with a row for each component, agree as well as they should."""
    if np.shape(again) != real.shape:
        return False
    relative = max(_LEAST_GAP, 50 * float(np.max(problem.rtol)))
    allowed = relative * np.abs(real).max(1) + 50 * np.asarray(problem.atol)
    return bool((np.abs(again - real).max(1) <= allowed).all())


def _without_a_rule(session: Session, call: Call) -> object:
    """Make a call that needs no second solution or can have none. None if it is not one."""
    footprint = Footprint(None, *call.things)
    if footprint.may_give_orders:
        result = unknown.call_unknown(session, call)
        return _refused(session, call, result, _GIVES_ORDERS)
    if not footprint.comms and not session.touches(*footprint.things):
        return unknown.call_unknown(session, call)
    return None


def _refused(session: Session, call: Call, result: object, reason: str) -> object:
    return give_up(session, call, result, [always_active()], reason.format(name_of(call.function)))


def _element(session: Session, array: ndarray, position: int) -> float:
    return session.assign(float(array[position]), session.operand(array[position, ...]))


@with_parameters
def _odeint(
    session: Session,
    call: Call,
    func: UserFunction,
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple[object, ...] = (),
    Dfun: object = None,
    col_deriv: bool = False,
    full_output: bool = False,
    ml: int | None = None,
    mu: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    tcrit: object = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    *rest: object,
    tfirst: bool = False,
    **options: object,
) -> object:
    if len(rest) > 7:  # Then `tfirst` is among them.
        raise Unsupported
    if (result := _without_a_rule(session, call)) is not None:
        return result
    asked = by_position(call)
    if len(asked.args) > _FULL_OUTPUT:
        before, after = asked.args[:_FULL_OUTPUT], asked.args[_FULL_OUTPUT + 1 :]
        asked = asked._replace(args=(*before, True, *after))
    else:
        asked = asked._replace(kwargs=asked.kwargs | {"full_output": True})
    run = Unrecorded(session, asked, again=func)
    y, report = run.separate(run.result[0], None), run.result[1]
    run.lose_the_rest([always_active()], _BY_PRODUCT.format(name_of(call.function)))
    takes_results_as_constants(session)
    result = (y, report) if full_output else y

    times = watched(call, np.array)(t, float)
    is_new = np.r_[True, np.diff(times) != 0]
    if not is_new.all() and session.touches(times):
        session.lose(times, session.causes([times]), _REPEATED.format(name_of(call.function)))
    if not is_new[1:].any():
        start = watched(call, np.add)(watched(call, np.ravel)(y0), 0 * y)
        shift = watched(call, np.subtract)(_element(session, times, -1), float(times[-1]))
        with_derivative_of(session, y, watched(call, np.add)(start, shift))
        return result
    if "success" not in report["message"]:
        _refused(session, call, y, _UNFINISHED)
        return result
    rtol, atol = (_ODEINT_TOLERANCE if x is None else x for x in (rtol, atol))
    span = _element(session, times, 0), _element(session, times, -1)
    problem = _OdeProblem(_rates(call, func, args, tfirst), y0, span, rtol, atol, hmax)
    distinct = times if is_new.all() else watched(call, np.compress)(is_new, times)
    real = y[is_new].T
    again = _integrate_again(session, call, problem, real, bool(report["nje"][-1]), t_eval=distinct)
    if _confirms(problem, again.y, real):
        with_derivative_of(session, y, watched(call, np.take)(again.y.T, is_new.cumsum() - 1, 0))
    else:
        _refused(session, call, y, _UNCONFIRMED)
    return result


@with_parameters
def _solve_ivp(
    session: Session,
    call: Call,
    fun: UserFunction,
    t_span: ArrayLike,
    y0: ArrayLike,
    method: object = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: object = None,
    vectorized: bool = False,
    args: tuple[object, ...] | None = None,
    **options: Any,
) -> object:
    """The handler of `solve_ivp`. With another method, it is recorded through its source."""
    if getattr(method, "__name__", method) != "LSODA":
        raise Unsupported
    if (plain := _without_a_rule(session, call)) is not None:
        return plain
    run = Unrecorded(session, call, again=fun)
    result = run.result
    run.lose_the_rest([always_active()], _BY_PRODUCT.format(name_of(call.function)))
    takes_results_as_constants(session)
    if result.status < 0 or not len(result.t):
        return _refused(session, call, result, _UNFINISHED)

    ends = watched(call, np.array)(t_span, float)
    ends_at_event = result.status == 1 and t_eval is None
    if t_eval is None:  # The times of the steps count as fixed, apart from the first and the last.
        last = np.zeros(0) if ends_at_event else ends[1:]
        t_eval = watched(call, np.concatenate)([ends[:1], np.array(result.t[1:-1]), last])
    span = _element(session, ends, 0), _element(session, ends, 1)
    rtol, atol = options.get("rtol", 1e-3), options.get("atol", 1e-6)
    rates = _rates(call, fun, (), True)
    problem = _OdeProblem(rates, y0, span, rtol, atol, options.get("max_step", np.inf))
    again = _integrate_again(
        session,
        call,
        problem,
        result.y,
        bool(result.njev),
        t_eval=t_eval,
        dense_output=dense_output,
        events=events,
        vectorized=vectorized,
        args=args,
    )
    counts = [list(map(len, each.t_events or ())) for each in (result, again)]
    if again.status != result.status or counts[0] != counts[1]:
        return _refused(session, call, result, _UNCONFIRMED)
    t, y = again.t, again.y
    if ends_at_event:
        number = next(n for n, times in enumerate(result.t_events) if result.t[-1] in times)
        t = watched(call, np.append)(t, again.t_events[number][-1:])
        y = watched(call, np.hstack)([y, again.y_events[number][-1:].T])
    if not _confirms(problem, y, result.y):
        return _refused(session, call, result, _UNCONFIRMED)

    def joined(real: ndarray, recorded: ndarray) -> ndarray:
        return with_derivative_of(session, np.array(real), recorded) if len(real) else real

    result.t, result.y = joined(result.t, t), joined(result.y, y)
    if events is not None:
        result.t_events = list(map(joined, result.t_events, again.t_events))
        result.y_events = list(map(joined, result.y_events, again.y_events))
    if dense_output:
        result.sol = _interpolant(session, call, result.sol, again.sol)
    return result


def _interpolant(
    session: Session, call: Call, plain: UserFunction, recorded: UserFunction
) -> UserFunction:
    """LSODA's dense output, with the derivative of the second solution's."""
    recording = weakref.ref(session)

    def interpolant(t: ArrayLike) -> ndarray:
        with paused():
            y = plain(t)
        if (session := recording()) and session is current():
            with_derivative_of(session, y, watched(call, recorded)(t))
        return y

    vars(interpolant).update({name: getattr(plain, name) for name in ("t_min", "t_max", "ts")})
    return interpolant


FUNCTIONS: dict[str, Handler] = {"odeint": _odeint, "solve_ivp": _solve_ivp}
