"""The steps of `solve_ivp` and its solver classes, with error control for the derivative.

SciPy chooses steps from the solution alone: at rest they grow tenfold each time, and the derivative
is unstable on them. So the solution's slopes along a few directions (see `slopes`) are integrated
too, with rates from finite differences. Below, `z` is the solution `y` followed by its slopes.

A Runge-Kutta step is recorded as it is, and tried once more, unrecorded, on the slopes. Mostly it
suits them too. If not, the same interval is crossed again by a *companion*: a recorded solver for
the solution and the slopes together, which takes the shorter steps that they need. The program
keeps the values of the first step, with the derivative of the second. Radau and BDF always go that
way, since their Newton iterations also stop by the solution alone. On a small system their
companion runs unrecorded, and `collocation` records its steps.

Step sizes depend on active data, and at first that is differentiated too. The dependence passes
through *gates*, which are identities on the tape. A surprising error or a second crossing turns the
gates into stops for the derivative, and all later sizes into constants.

A function that sends messages cannot be called more often. Its solver keeps SciPy's steps, and
their error estimates are logged, so that the probe can check them for the derivative.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy import ndarray

from mpiad.capture.decisions.log import Integration, sums_of_a_step
from mpiad.capture.scipy import collocation
from mpiad.capture.scipy.slopes import Directions, Peers, unnoticed
from mpiad.capture.scipy.sparse_entries import Matrix
from mpiad.capture.session import Call, Session, fresh, type_of
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import current, paused, watched
from mpiad.capture.solvers.unrecorded import (
    Unrecorded,
    always_active,
    frozen,
    takes_results_as_constants,
    with_derivative_of,
)
from mpiad.runtime import backend
from mpiad.trace import tape_ops
from mpiad.trace.stretches import DOUBLE
from mpiad.trace.tape import Node, Op, Value

if TYPE_CHECKING:
    from scipy.integrate import DenseOutput, OdeSolver


_EXPLICIT, _IMPLICIT = ("RK23", "RK45", "DOP853"), ("Radau", "BDF")
_INTERCEPTED = (
    "OdeSolver.step",
    "OdeSolver.dense_output",
    "RungeKutta._estimate_error_norm",
    "DOP853._estimate_error_norm",
)
_SURPRISE = 5  # An error norm that a smooth solution does not bring after an accepted step.
# A slope's local error is commonly a few times the solution's. After a failure it may not be.
_LENIENCE = 10
_FINEST = 1e-6  # No step is taken again for a smaller relative error.
_COARSEST = 1e-5  # The relative tolerance of the shorter steps.
_MOST_STEPS = 50_000  # For one of the solver's.
_BISECTIONS = 40
_LARGEST_DENSE, _LARGEST_COLLOCATED = 64, 32  # In entries of `z`, and of `y`.
# A step is logged entry by entry up to the first size, and otherwise as so many random sums.
_MOST_SUMS, _SUMS = 32, 8
_NO_STEPS = "mpiad has found no steps that resolve the derivative of this solution."
_JUMP = (
    "the right-hand side jumps at a time or a state that moves with active data, "
    "which its values do not show.\n"
    "Make the switch a smooth one or, if its time is known, "
    "integrate up to it and on from it in two calls."
)
_LEFT_BEHIND = (
    "mpiad has no derivative for the inner state of an implicit ODE solver, only for its t and y."
)
_UNCONTROLLED = (
    "the messages of the right-hand side keep mpiad from choosing steps that resolve the "
    "derivative.\n"
    "Use a Runge-Kutta method, with a max_step= that would also suit a rough solution, "
    "far from rest."
)
REASONS = (_NO_STEPS, _JUMP, _UNCONTROLLED)


class _Controls(dict[int, "_Control"]):
    """A recording's controls, by the identity of their solvers."""


def intercept(session: Session, call: Call, followed: Callable[[], Any]) -> object:
    """Record a method of an ODE solver for which `is_intercepted` holds.

    `followed()` records the call through its source.
    """
    solver = call.args[0]
    controls = session.kept(_Controls)
    bases = (base for base in type(solver).__mro__ if base.__module__.startswith("scipy."))
    kind = next(bases, object).__name__
    is_controlled = kind in (*_EXPLICIT, *_IMPLICIT) and not getattr(solver, "is_companion", False)
    if not is_controlled or not backend.current.refines_derivatives:
        return followed()
    control = controls.get(id(solver)) or controls.setdefault(id(solver), _Control(solver, kind))
    if call.function.__name__ == "_estimate_error_norm":
        return control.steering(session, followed())
    if call.function.__name__ == "step":
        return control.step(session, call, followed)
    return control.dense_output(session, call) if control.interpolants else followed()


def is_solver(thing: object) -> bool:
    base = sys.modules.get("scipy.integrate._ivp.base")
    return base is not None and isinstance(thing, base.OdeSolver)


def is_intercepted(function: FunctionType) -> bool:
    return function.__qualname__ in _INTERCEPTED


class _Control:
    """The error control for the derivative of one solver, which carries the slopes along."""

    def __init__(self, solver: "OdeSolver", kind: str) -> None:
        self._solver, self._kind = solver, kind
        self._footprint = Footprint(solver._fun)
        self._peers: Peers | None = None
        self._has_failed = False
        # The nodes that the step sizes pass through. None once the sizes are fixed.
        self._gates: list[Node] | None = None if hasattr(solver, "has_constant_steps") else []
        self._directions: Directions | None = None
        self._slopes: Any = None  # A row for each direction.
        self._is_tracked = False  # Whether the initial values were.
        self._short_step = np.inf
        self._lenience = _LENIENCE
        # If the steps are only logged: the log, and the weights of the stages and of the entries.
        self._logged: tuple[Integration, Value, Value] | None = None
        # The interpolants of the shorter steps, if the last step has needed any.
        self.interpolants: list[DenseOutput] = []

    def step(self, session: Session, call: Call, followed: Callable[[], object]) -> object:
        """Take the solver's next step, and make sure that its derivative is resolved."""
        solver = self._solver
        logged = len(session.log.messages)
        self.interpolants = []
        t = solver.t
        y = solver.y
        is_tracked = session.touches(solver.y)
        if solver.status != "running" or t == solver.t_bound or not solver.n or self._has_failed:
            return followed()
        if self._kind in _EXPLICIT:
            if solver.t_old is None:
                solver.h_abs = self._gated(session, solver.h_abs)
            message = followed()
            if solver.status == "failed" or not self._prepare(session, logged, y, is_tracked):
                if np.isinf(solver.max_step):
                    self._refuse_if_uncontrolled(session, call)
                elif solver.status != "failed" and self._is_uncontrolled(session):
                    self._log_step(session)
                return message
        else:
            if self._peers is None:  # One call shows whom the function talks to.
                with unnoticed(session, self._footprint, is_recorded=True):
                    watched(call, solver.fun_single)(t, y)
            if not self._prepare(session, logged, y, is_tracked):
                message = followed()
                self._refuse_if_uncontrolled(session, call)
                return message
            run = Unrecorded(session, call, again=solver)
            run.lose_the_rest([always_active()], _LEFT_BEHIND)
            message = run.result
            if message or solver.status == "failed":
                return message
        with unnoticed(session, self._footprint), paused():
            has_jumped = self._has_jumped(t, y)
            is_fine = has_jumped or (self._kind in _EXPLICIT and self._suits_the_slopes(t, y))
        if has_jumped:
            self._give_up(session, call, _JUMP)
        elif not is_fine:
            self._cross_again(session, call, t, y)
        return message

    def steering(self, session: Session, norm: float) -> float:
        """Pass an error norm, from which the next step's size follows, through a gate."""
        if norm > _SURPRISE and self._solver.t_old is not None:
            self._fix_sizes()
        return self._gated(session, norm)

    def _gated(self, session: Session, number: float) -> float:
        if not session.touches(number):
            return number
        if self._gates is None:
            # A size that is computed again would amplify rounding at a kink of the function.
            takes_results_as_constants(session)
            return fresh(number)
        node = session.tape.add(Op(_identity), [session.operand(number)], type_of(number))
        self._gates.append(node)
        return session.assign(fresh(number), node.outputs[0])

    def _fix_sizes(self) -> None:
        """Give all step sizes no derivative, including those of the steps so far."""
        for node in self._gates or ():
            node.op = Op(tape_ops.stopped)
        self._gates = None

    def dense_output(self, session: Session, call: Call) -> Callable[[float | ndarray], ndarray]:
        """SciPy's interpolant of the last step, with the derivative of the companion's."""
        from scipy.integrate import OdeSolution

        with paused():
            plain = call.run()
            times = [self.interpolants[0].t_old, *(each.t for each in self.interpolants)]
            interpolants = OdeSolution(times, self.interpolants)
        size = self._solver.n
        recording = weakref.ref(session)

        def interpolant(t: float | ndarray) -> ndarray:
            with paused():
                y = plain(t)
            if (session := recording()) and session is current():
                with_derivative_of(session, y, watched(call, interpolants)(t)[:size])
            return y

        vars(interpolant).update(t_old=plain.t_old, t=plain.t, t_min=plain.t_min, t_max=plain.t_max)
        return interpolant

    def _prepare(self, session: Session, logged: int, y: ndarray, is_tracked: bool) -> bool:
        """Bring the directions and slopes up to date, and return whether there are any.

        The program may give the function other data between steps. `logged` is the length of the
        message log before the step.
        """
        self._peers = peers = self._peers or Peers(session.log.messages[logged:], self._footprint)
        if has_changed := self._footprint.has_changed():
            self._footprint = Footprint(self._solver._fun)
        if peers.can_agree and (has_changed or self._directions is None or peers.comm):
            self._is_tracked = is_tracked if self._slopes is None else self._is_tracked
            self._directions = Directions(session, self._footprint, y, self._is_tracked, peers)
        if not self._directions or not self._directions.count:
            self._directions = None
            return False
        if self._slopes is None or len(self._slopes) != self._directions.count:
            self._slopes = self._directions.leading.astype(y.dtype)
        return True

    def _is_uncontrolled(self, session: Session) -> bool:
        return bool(self._peers and not self._peers.can_agree and session.touches(self._solver.y))

    def _refuse_if_uncontrolled(self, session: Session, call: Call) -> None:
        if self._is_uncontrolled(session):
            self._give_up(session, call, _UNCONTROLLED, session.causes([self._solver.y]))

    def _log_step(self, session: Session) -> None:
        """Log a few sums over the last step's solution and over its error estimates."""
        solver, tape = self._solver, session.tape
        if self._logged is None:
            are_entries = solver.n <= _MOST_SUMS
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (solver.n, _SUMS))
            weights = np.eye(solver.n) if are_entries else signs / np.sqrt(solver.n)
            estimators = (
                [solver.E5, solver.E3] if hasattr(solver, "E5") else [solver.E, 0 * solver.E]
            )
            tolerances = float(np.min(solver.rtol)), float(np.min(solver.atol))
            integration = session.decisions.integration(*tolerances, are_entries)
            self._logged = (
                integration,
                tape.constant(np.array([0 * estimators[0], *estimators])),
                tape.constant(weights),
            )
        integration, of_stages, of_entries = self._logged
        y, stages, length = map(session.operand, (solver.y, solver.K, solver.h_previous))
        operands = y, stages, length, of_stages, of_entries
        shape = 3, of_entries.type[0][1]
        integration.steps.append(tape.emit(Op(sums_of_a_step), operands, (shape, DOUBLE)))

    def _give_up(
        self, session: Session, call: Call, reason: str, causes: list[Value] | None = None
    ) -> None:
        session.tape.site = call.site
        self.interpolants = []
        self._has_failed = True
        session.lose(self._solver.y, causes or [always_active()], reason)

    def _has_jumped(self, t: float, y: ndarray) -> bool:
        """Whether the step has crossed a jump of the function that moves with the data.

        No recorded call shows that. Bisection along the step finds a gap that does not shrink, and
        the data is then moved to see whether the gap moves too.
        """
        assert self._directions and self._peers
        solver, largest = self._solver, self._peers.max

        def at(fraction: float) -> tuple[float, ndarray, ndarray]:
            point = t + fraction * (solver.t - t), y + fraction * (solver.y - y)
            return *point, np.array(np.broadcast_to(solver.fun_single(*point), len(y)))

        def gap(a: float, b: float) -> float:
            return float(largest(np.abs(at(a)[2] - at(b)[2]).max()))

        at = functools.cache(at)
        ends = (0.0, 1.0)
        for _ in range(_BISECTIONS):
            jump = gap(*ends)
            middle = sum(ends) / 2
            ends = max((ends[0], middle), (middle, ends[1]), key=lambda pair: gap(*pair))
            if not gap(*ends) > 0.75 * jump:
                return False
        size = float(largest(np.abs(at(0.0)[2]).max()))
        for time, state, f in map(at, ends):
            changes = self._changes(time, np.concatenate([state, *self._slopes]), f)[0]
            if largest(np.abs(changes).max()) > 0.5 * jump > 100 * self._directions.step * size:
                return True
        return False

    def _suits_the_slopes(self, t: float, y: ndarray) -> bool:
        """Try the last step on the slopes, and advance them if their error is small enough."""
        solver = self._solver
        z = np.concatenate([y, *self._slopes])
        assert self._directions
        finest = _FINEST / np.max(solver.rtol)
        coarsest = _COARSEST / np.max(solver.rtol)
        strict = min(self._lenience, coarsest)
        factors = np.maximum(finest, np.where(self._directions.has_zeros, strict, self._lenience))
        rtol, atol = self._tolerances(y, np.r_[1, factors])
        rtol[: len(y)], atol[: len(y)] = 1, 1e100
        length = abs(solver.t - t)
        kind = _companion(self._kind)
        pilot = kind(self._rates, t, z, solver.t, rtol=rtol, atol=atol, first_step=length)
        norms = list[float]()

        def accept(norm: float) -> float:
            norms.append(self._agreed(norm))
            return 0.0

        pilot.finish_norm = accept
        pilot.h_abs = 2 * length  # Rounding must not leave a second step.
        pilot.step()
        if norms[0] < 1:
            self._slopes = pilot.y[len(y) :].reshape(self._slopes.shape)
        return bool(norms[0] < 1)

    def _cross_again(self, session: Session, call: Call, t: float, y: ndarray) -> None:
        """Record a companion over the last step, and give the solver's result its derivative.

        The end of the interval counts as fixed, unless it is the end of the integration.
        """
        solver = self._solver
        self._lenience = 1
        self._fix_sizes()
        end = solver.t_bound if solver.t == solver.t_bound else _fixed(session, solver.t)
        steps = self._solved_steps(session, t, y, end)
        with unnoticed(session, Footprint(solver), is_recorded=True):
            reached = (
                self._record_steps(session, call, t, y, steps)
                if steps
                else self._record_companion(session, call, t, y, end)
            )
            session.tape.site = call.site
            if reached is None:
                self._give_up(session, call, _NO_STEPS)
                return
            solution = with_derivative_of(session, solver.y.copy(), reached)
            if self._kind in _EXPLICIT:
                rate = watched(call, np.array)(watched(call, solver.fun_single)(end, solution))
        solver.t, solver.y = end, solution
        if self._kind in _EXPLICIT:
            solver.f = with_derivative_of(session, solver.f.copy(), rate)
            solver.h_abs = _fixed(session, solver.h_abs)

    def _options(
        self, session: Session, y: ndarray, length: float, fixed: Callable[[Any], Any]
    ) -> dict[str, object]:
        """The options of a companion. Their numbers pass through `fixed`."""
        factor = min(1, _COARSEST / np.max(self._solver.rtol))
        rtol, atol = self._tolerances(y, np.full(1 + len(self._slopes), factor))
        first = min(self._short_step, abs(length))
        options = {"rtol": rtol.max(), "atol": fixed(atol), "first_step": fixed(first)}
        return options | (
            {"jac": self._jacobian(session, fixed)} if self._kind in _IMPLICIT else {}
        )

    def _record_companion(
        self, session: Session, call: Call, t: float, y: ndarray, end: float
    ) -> ndarray | None:
        """Record a companion through its source, and return its solution if it reaches the end."""
        solver, size = self._solver, len(y)
        fixed = functools.partial(_fixed, session)

        def rates(t: float, z: ndarray) -> ndarray:
            f = watched(call, solver.fun_single)(t, z[:size])
            f = watched(call, np.array)(f)  # The function may return a buffer that it uses again.
            with unnoticed(session, self._footprint), paused():
                slopes = self._slope_rates(t, z, f)
            parts = [watched(call, np.broadcast_to)(f, size), fixed(slopes)]
            return watched(call, np.concatenate)(parts)

        options = self._options(session, y, end - t, fixed)
        z = watched(call, np.concatenate)([y, fixed(self._slopes.ravel())])
        kind = "Radau" if self._kind in _IMPLICIT else self._kind.replace("RK23", "RK45")
        companion = watched(call, _companion(kind))(rates, t, z, end, **options)
        companion.finish_norm = lambda norm: fixed(self._agreed(norm))
        while companion.status == "running" and len(self.interpolants) < _MOST_STEPS:
            self._short_step = float(companion.h_abs)
            watched(call, companion.step)()
            if companion.status != "failed":
                self.interpolants.append(watched(call, companion.dense_output)())
        self._short_step = max(self._short_step, float(companion.h_abs))
        if companion.status != "finished":
            return None
        self._slopes = companion.y[size:].reshape(self._slopes.shape).copy()
        return companion.y[:size]

    def _solved_steps(
        self, session: Session, t: float, y: ndarray, end: float
    ) -> list[collocation.SolvedStep]:
        """The steps of an unrecorded companion, if `collocation` can record all of them."""
        assert self._peers
        solver, size = self._solver, len(y)
        is_small = size <= _LARGEST_COLLOCATED and y.dtype == float
        if self._kind in _EXPLICIT or self._peers.comm or not is_small:
            return []
        steps = list[collocation.SolvedStep]()
        with unnoticed(session, Footprint(solver)), paused(self._footprint.functions):
            options = self._options(session, y, end - t, lambda x: x)
            z = np.concatenate([y, *self._slopes])
            companion = _companion("Radau")(self._rates, t, z, end, **options)
            while companion.status == "running" and len(steps) < _MOST_STEPS:
                longest = float(companion.h_abs)
                companion.step()
                step = companion.status != "failed" and self._solved(companion.dense_output())
                if not step:
                    return []
                steps.append(step)
        if companion.status != "finished":
            return []
        self._short_step = max(longest, float(companion.h_abs))
        self._slopes = companion.y[size:].reshape(self._slopes.shape).copy()
        return [*steps[:-1], steps[-1]._replace(end=end)]

    def _solved(self, dense: "DenseOutput") -> collocation.SolvedStep | None:
        solver = self._solver
        least = np.broadcast_to(solver.atol / solver.rtol, solver.n)
        try:
            return collocation.solved(solver.fun_single, dense, least)
        except Exception:  # A moved point is outside the function's domain.
            return None

    def _record_steps(
        self,
        session: Session,
        call: Call,
        t: float,
        y: ndarray,
        steps: list[collocation.SolvedStep],
    ) -> ndarray:
        """Record the steps of an unrecorded companion, and return their solution."""
        takes_results_as_constants(session)
        for step in steps:
            y, interpolant = collocation.record(session, call, self._solver.fun_single, t, y, step)
            self.interpolants.append(interpolant)
            t = step.end
        return y

    def _tolerances(self, y: ndarray, factors: ndarray) -> tuple[ndarray, ndarray]:
        """The relative and absolute tolerances of `z`.

        They are the solver's times a factor for the solution and one for each slope, down to the
        slopes' noise.
        """
        assert self._directions
        solver = self._solver
        noise = self._directions.noise
        slopes = np.abs(self._slopes)
        rtol = np.maximum(factors[:, None] * solver.rtol, noise) + np.zeros(len(y))
        atol = factors[:, None] * solver.atol + noise * np.abs(y) + np.finfo(float).tiny ** 0.25
        atol[1:] += np.maximum(noise, 0.01 * rtol[1:]) * slopes.max(1, keepdims=True)
        return rtol.ravel(), atol.ravel()

    def _rates(self, t: float, z: ndarray) -> ndarray:
        size = self._solver.n
        f = np.array(np.broadcast_to(self._solver.fun_single(t, z[:size]), size))
        return np.concatenate([f, self._slope_rates(t, z, f)])

    def _slope_rates(self, t: float, z: ndarray, f: ndarray) -> ndarray:
        assert self._peers
        rates = np.divide(*self._changes(t, z, f))
        # The ranks of an implicit method all hold the whole solution, and its iterations must see
        # the same slopes.
        return np.ravel(self._peers.max(rates) if self._kind in _IMPLICIT else rates)

    def _changes(self, t: float, z: ndarray, f: ndarray) -> tuple[ndarray, ndarray]:
        """The function's changes along each direction, and the steps that make them.

        The steps are short enough to keep the solution's change small.
        """
        assert self._directions and self._peers
        solver, directions = self._solver, self._directions
        y, *slopes = z.reshape(-1, solver.n)
        sizes = np.abs(y) + np.maximum(solver.atol / solver.rtol, 1e-3 * np.abs(y).max() or 1e-30)
        relative = np.nan_to_num(np.abs(slopes) / sizes).max(1)
        steps = directions.step / self._peers.max(np.maximum(1, relative))

        def change(number: int) -> ndarray:
            return directions.change(
                number, steps[number], f, lambda h: solver.fun_single(t, y + h * slopes[number])
            )

        return np.array(list(map(change, range(len(slopes))))), steps[:, None]

    def _agreed(self, norm: float) -> float:
        """The largest error norm among the peers."""
        assert self._peers
        return float(self._peers.max(np.nan_to_num(norm, nan=1e100)))

    def _jacobian(
        self, session: Session, fixed: Callable[[ndarray], ndarray]
    ) -> Callable[[float, ndarray], Matrix]:
        """A Jacobian for the companion's Newton iterations: the solver's, on each diagonal block.

        Its first call returns the one that the solver has now.
        """
        from scipy import sparse

        solver = self._solver
        known = [self._solver.J]

        def jacobian(t: float, z: ndarray) -> Matrix:
            y = z[: solver.n].copy()
            with unnoticed(session, Footprint(solver)), paused():
                extra = () if known or self._kind == "BDF" else (solver.fun_single(t, y),)
                if known:
                    block = known.pop()
                else:
                    block = solver.jac(t, y, *extra) if solver.jac else solver.J
                matrix = sparse.block_diag([sparse.coo_array(block)] * (len(z) // len(y)), "csc")
            if len(z) <= _LARGEST_DENSE:
                return fixed(matrix.toarray())
            matrix.data = fixed(matrix.data)
            return matrix

        return jacobian


def _fixed(session: Session, x: Any) -> Any:
    return frozen(session, x, [always_active()])


def _identity(x: jax.Array) -> jax.Array:
    return x


@functools.cache
def _companion(kind: str) -> type:
    """A solver class that is never controlled itself.

    A Runge-Kutta one has its error go through `finish_norm`.
    """
    from scipy import integrate

    base = getattr(integrate, kind)

    def norm(self: "OdeSolver", *args: object) -> float:
        with paused():
            found = base._estimate_error_norm(self, *args)
        return self.finish_norm(found)

    members = {"is_companion": True, "_estimate_error_norm": norm, "__module__": base.__module__}
    return type(kind, (base,), members)


@functools.cache
def with_constant_steps(kind: str) -> type:
    """A solver class whose step sizes are constants, for a recording that will not be replayed."""
    from scipy import integrate

    base = getattr(integrate, kind)
    return type(kind, (base,), {"has_constant_steps": True, "__module__": base.__module__})
