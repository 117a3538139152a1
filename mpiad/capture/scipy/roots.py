"""SciPy's root finders: a root gets the derivative of the implicit function.

The solver runs unrecorded. Then a few iterations `x -= C @ f(x)` are recorded, starting from its
root as a constant, where `C` is an inverse Jacobian from finite differences (see `jacobians`). They
hardly move `x`, but each multiplies the error of its derivative by that of `C`, so two mostly leave
only rounding. They are ordinary work on the tape: a root for each cell costs two recorded calls of
`f`, and every mode of differentiation applies. A system too large for a dense Jacobian is left to
`solvers.implicit`.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.dispatch.numbers import FLOATS
from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.memory.reach import newness, reachable
from mpiad.capture.scipy import jacobians
from mpiad.capture.scipy.slopes import unnoticed
from mpiad.capture.session import Call, Handler, Session, Unsupported, fresh, passive_copy, type_of
from mpiad.capture.solvers import implicit, purity
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused, watched
from mpiad.capture.solvers.unrecorded import (
    Unrecorded,
    always_active,
    is_inexact,
    takes_results_as_constants,
)
from mpiad.typing import UserFunction

_LARGEST_DENSE = 500
_LARGEST_ERROR = 0.05  # Of an inverse Jacobian that will do.
_ACCURACY = 1e-9  # Of the derivative.
# How far from the true root a result may be, and how far if its solver has reported a failure.
_FARTHEST, _FARTHEST_AFTER_FAILURE = 1e-3, 1e-6

_BY_PRODUCT = (
    "mpiad has a derivative only for the root that {} returns, not for what else it computes.\n"
    "Compute this again after the call, from the root."
)
_NOT_CONVERGED = (
    "{} has not converged to a root.\n"
    "Give it a better start, more iterations or a tighter tolerance."
)
_DEGENERATE = (
    "the root that {} has returned has no derivative: there the equation's slope is zero or\n"
    "singular, as at a double root, or it has a kink, a jump or too much noise. "
    "Move the arguments off that point."
)
_COUPLED = "\nIf the equations of an array depend on each other, solve them with fsolve."
_NOT_SQUARE = (
    "{} is given more equations than unknowns, so its result is a fit and not a root.\n"
    "Put mpiad.implicit on the call, with the gradient of the sum of squares as the residual."
)
_COMPLEX = (
    "{} has returned a complex root.\n"
    "Solve for its real and imaginary parts with fsolve, or put mpiad.implicit on the call."
)
_GIVES_ORDERS = (
    "the function that {} solves sends, scatters or broadcasts, so mpiad cannot call it again.\n"
    "Have all ranks call the solver, with a function that uses allreduce."
)


class _RootEquation(NamedTuple):
    """What a call solves."""

    function: UserFunction
    args: object = ()
    is_coupled: bool = False  # Otherwise each unknown has an equation of its own.
    returns_more: bool = False  # Whether the function returns its derivatives behind its value.
    is_fixed_point: bool = False

    def residual(self, call: Call, x: object) -> Any:
        """The function's value, which is recorded unless the recording is paused."""
        args = self.args if isinstance(self.args, tuple) else (self.args,)
        value = watched(call, self.function)(x, *args)
        if self.is_fixed_point:
            return watched(call, np.subtract)(value, x)
        return value[0] if self.returns_more else value


def _solve(session: Session, call: Call, equation: _RootEquation) -> object:
    """Make a root finder's call, and give its root a derivative."""
    footprint = Footprint(None, *call.things)
    if not callable(equation.function):
        raise Unsupported
    if footprint.may_give_orders:
        result = unknown.call_unknown(session, call)
        reason = _GIVES_ORDERS.format(name_of(call.function))
        return give_up(session, call, result, session.causes([result]), reason)
    if not footprint.comms and not session.touches(*footprint.things):
        return unknown.call_unknown(session, call)

    takes_results_as_constants(session)
    is_small = all(np.size(x) <= _LARGEST_DENSE for x in call.things[1:2] if type(x) is ndarray)
    is_pure = purity.only_computes(footprint) and (is_small or not equation.is_coupled)
    if is_pure:
        with paused(footprint.functions):
            result = call.run()
        root = passive_copy(_root_of(result))  # It may be the start, or a view of that.
    else:
        run = Unrecorded(session, call, again=equation.function)
        result = run.result
        root = run.separate(_root_of(result), None)
        if equation.is_coupled and np.size(root) > _LARGEST_DENSE:
            run.result = _with_root(result, root)
            return _solve_large(session, call, run, equation)
        run.lose_the_rest([always_active()], _BY_PRODUCT.format(name_of(call.function)))

    def hidden(is_recorded: bool) -> contextlib.AbstractContextManager[object]:
        return np.errstate(all="ignore") if is_pure else unnoticed(session, footprint, is_recorded)

    with hidden(False), paused(footprint.functions):
        inverse = _inverse(call, equation, root, _has_failed(result))
    if isinstance(inverse, str):
        session.tape.site = call.site
        causes = [always_active()] if footprint.comms else session.causes(footprint.things)
        session.lose(root, causes, inverse.format(name_of(call.function)))
    else:
        with hidden(True):
            _iterate(session, call, equation, root, inverse)
    result = _with_root(result, root)
    if is_pure and result is not root:
        _lose_by_products(session, call, result, root)
    return result


def _solve_large(session: Session, call: Call, run: Unrecorded, equation: _RootEquation) -> object:
    def residual(x: ndarray) -> ndarray:
        return watched(call, np.reshape)(equation.residual(call, x), x.shape)

    return implicit.record(session, call, run, implicit.Equation(residual, _root_of))


def _root_of(result: Any) -> Any:
    if type(result) is tuple or hasattr(result, "_fields"):
        return result[0]
    return result[_name_of_root(result)] if isinstance(result, dict) else result


def _name_of_root(report: dict[str, object]) -> str:
    return "x" if "x" in report else "root"


def _with_root(result: Any, root: object) -> object:
    """A solver's result with another object as its root."""
    if isinstance(result, tuple):
        parts = [root, *(_with_root(x, root) if hasattr(x, "root") else x for x in result[1:])]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    if isinstance(result, dict):
        result[_name_of_root(result)] = root
        return result
    return root


def _has_failed(result: object) -> bool:
    """Whether the solver has said so. Most say nothing unless they are asked for a full output."""
    if type(result) is tuple and len(result) == 4:  # That of fsolve.
        return bool(result[2] != 1)
    report = result[-1] if type(result) is tuple else result
    return not np.all(getattr(report, "converged", getattr(report, "success", True)))


def _lose_by_products(session: Session, call: Call, result: object, root: object) -> None:
    is_new = newness(reachable([root, *call.things]))
    others = [x for x in reachable([result]) if is_inexact(x) and is_new(x)]
    if others:
        give_up(
            session, call, others, [always_active()], _BY_PRODUCT.format(name_of(call.function))
        )


def _inverse(
    call: Call, equation: _RootEquation, root: Any, has_failed: bool
) -> jacobians.Inverse | str:
    """The inverse Jacobian at the root, or else the reason why the root has no derivative."""
    if np.iscomplexobj(root):
        return _COMPLEX
    x = np.array(root, float)
    shape = x.shape
    x = x.ravel() if equation.is_coupled else x

    def value(point: ndarray) -> ndarray:
        given = point.reshape(shape).copy() if type(root) is ndarray else type(root)(point.item())
        return np.array(equation.residual(call, given), float)

    def residual(point: ndarray) -> ndarray:
        try:
            return value(point).reshape(x.shape)
        except Exception:  # The point is outside the function's domain.
            return np.nan * point

    of_system: Callable[..., jacobians.Inverse] = jacobians.of_independent
    if equation.is_coupled:
        if value(x).size != x.size:
            return _NOT_SQUARE
        of_system = jacobians.of_coupled
    inverse = of_system(residual, x, 0.0)
    size = float(np.abs(x).max())
    farthest = _FARTHEST_AFTER_FAILURE * size if has_failed else _FARTHEST * max(size, 1)
    if inverse.distances.max() > farthest or (has_failed and not inverse.error < _LARGEST_ERROR):
        return _NOT_CONVERGED
    if (inverse.distances > inverse.steps).any():
        # The slope must hold all the way to the true root. At a double root it would vanish there.
        inverse = of_system(residual, x, 2 * inverse.distances)
    if inverse.error < _LARGEST_ERROR and (inverse.distances <= inverse.steps).all():
        return inverse
    return _DEGENERATE + (_COUPLED if x.size > 1 and not equation.is_coupled else "")


def _iterate(
    session: Session, call: Call, equation: _RootEquation, root: Any, inverse: jacobians.Inverse
) -> None:
    """Record the iterations, and give the root their derivative. It keeps its own value."""
    count = max(2, math.ceil(math.log(_ACCURACY) / math.log(inverse.error + 1e-16)))
    count += session.is_one_jaxpr  # A second derivative lags by one iteration.
    add, multiply = watched(call, operator.add), watched(call, operator.mul)
    factor = -inverse.entries
    is_array = type(root) is ndarray
    x = np.array(root, float) if is_array else fresh(root)
    for _ in range(count):
        # The function may write to its argument.
        value = equation.residual(call, watched(call, np.array)(x) if is_array else x)
        if not is_array and type(value) in FLOATS:
            x = add(x, multiply(watched(call, float)(value), factor.item()))
            continue
        if equation.is_coupled:
            change = watched(call, np.dot)(factor, watched(call, np.ravel)(value))
        else:
            change = multiply(factor.ravel(), watched(call, np.ravel)(value))
        x = add(x, watched(call, np.reshape)(change, np.shape(x)))
    if not session.touches(x):
        return
    session.tape.site = call.site
    x = add(x, root - x)
    if is_array:
        session.assign(root, session.converted(session.operand(x), type_of(root)))
    else:
        session.copied(root, x)


@with_parameters
def _bracketing(
    session: Session,
    call: Call,
    f: UserFunction,
    a: float,
    b: float,
    args: object = (),
    *rest: object,
    **options: object,
) -> object:
    return _solve(session, call, _RootEquation(f, args))


@with_parameters
def _newton(
    session: Session,
    call: Call,
    func: UserFunction,
    x0: object,
    fprime: object = None,
    args: tuple[object, ...] = (),
    *rest: object,
    **options: object,
) -> object:
    return _solve(session, call, _RootEquation(func, tuple(args)))


@with_parameters
def _root_scalar(
    session: Session,
    call: Call,
    f: UserFunction,
    args: object = (),
    method: str | None = None,
    bracket: object = None,
    fprime: object = None,
    fprime2: object = None,
    *rest: object,
    **options: object,
) -> object:
    returns_more = any(x and not callable(x) for x in (fprime, fprime2))
    return _solve(session, call, _RootEquation(f, args, returns_more=returns_more))


@with_parameters
def _find_root(
    session: Session,
    call: Call,
    f: UserFunction,
    init: object,
    args: tuple[object, ...] = (),
    **options: object,
) -> object:
    return _solve(session, call, _RootEquation(f, args))


@with_parameters
def _fsolve(
    session: Session,
    call: Call,
    func: UserFunction,
    x0: object,
    args: object = (),
    *rest: object,
    **options: object,
) -> object:
    return _solve(session, call, _RootEquation(func, args, is_coupled=True))


@with_parameters
def _root(
    session: Session,
    call: Call,
    fun: UserFunction,
    x0: object,
    args: object = (),
    method: str = "hybr",
    jac: object = None,
    *rest: object,
    **options: object,
) -> object:
    returns_more = bool(jac) and not callable(jac)
    return _solve(
        session, call, _RootEquation(fun, args, is_coupled=True, returns_more=returns_more)
    )


@with_parameters
def _quasi_newton(
    session: Session, call: Call, F: UserFunction, xin: object, *rest: object, **options: object
) -> object:
    return _solve(session, call, _RootEquation(F, is_coupled=True))


@with_parameters
def _fixed_point(
    session: Session,
    call: Call,
    func: UserFunction,
    x0: ndarray | float,
    args: tuple[object, ...] = (),
    *rest: object,
    **options: object,
) -> object:
    equation = _RootEquation(func, tuple(args), is_coupled=np.ndim(x0) > 0, is_fixed_point=True)
    return _solve(session, call, equation)


# By the part of SciPy, and then by name.
FUNCTIONS: dict[str, dict[str, Handler]] = {
    "optimize": {
        **dict.fromkeys(("bisect", "brenth", "brentq", "ridder", "toms748"), _bracketing),
        **dict.fromkeys(("anderson", "broyden1", "broyden2", "newton_krylov"), _quasi_newton),
        "fixed_point": _fixed_point,
        "fsolve": _fsolve,
        "newton": _newton,
        "root": _root,
        "root_scalar": _root_scalar,
    },
    "optimize.elementwise": {"find_root": _find_root},
}
