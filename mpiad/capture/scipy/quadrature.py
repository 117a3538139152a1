"""`scipy.integrate.quad`, as a weighted sum of the integrand's recorded values.

QUADPACK chooses its intervals from the integrand alone, and does not resolve a term that happens to
be zero. So the integrand's slopes along a few directions (see `slopes`) are integrated too,
unrecorded, with further bisections. If that changes their integrals, the integrand is recorded on
the finer intervals, and gives its derivative to QUADPACK's result.

Points and intervals are fractions of the way from the lower limit to the upper one, so that they
move with the limits.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch.handler_tools import give_up, with_parameters
from mpiad.capture.dispatch.numbers import REALS
from mpiad.capture.scipy.slopes import Directions, Peers, tracked, unnoticed
from mpiad.capture.session import Call, Session, Unsupported, fresh
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import paused, watched
from mpiad.capture.solvers.unrecorded import with_derivative_of
from mpiad.runtime import backend
from mpiad.trace.tape import Marker, Op
from mpiad.typing import UserFunction

# QUADPACK takes this many points in each interval, and the outermost lie at this fraction of its
# half-width.
_POINTS, _OUTERMOST = 21, 0.9956571630258081
_TOLERANCE = 1e-10
_FINEST, _COARSEST = 1e-7, 1e-5  # The relative tolerances of the slopes' integrals.
_BISECTIONS = 10  # For each interval that `limit` allows.
_MOST_IN_SEARCH = 200  # Bisections that look for jumps.
_SMALLEST_RADIUS, _NOISIEST = 1e-12, 1e-2
_UNRESOLVED = (
    "the derivative of the integrand needs more intervals than limit= allows, "
    "or cannot be integrated."
)
_UNCONTROLLED = (
    "the integrand reads active zeros, whose terms quad does not resolve, "
    "and its messages keep mpiad from doing so.\n"
    "Use a fixed rule, such as scipy.integrate.simpson on samples."
)
_JUMP = (
    "the integrand jumps at a point that moves with active data, which its values do not show.\n"
    "Split the integral there, so that the point is a limit of both parts."
)

_Interval = tuple[float, float]  # Its centre and its radius.


@with_parameters
def quad(
    session: Session,
    call: Call,
    func: UserFunction,
    a: float,
    b: float,
    args: object = (),
    **options: Any,
) -> object:
    is_python = isinstance(getattr(func, "__func__", func), FunctionType | functools.partial)
    has_real_limits = REALS.issuperset(map(type, (a, b)))
    is_plain = has_real_limits and options.keys() <= {"epsabs", "epsrel", "limit", "full_output"}
    if not (is_python and is_plain and np.isfinite(b - a) and a != b):
        raise Unsupported
    limits = [session.operand(a), session.operand(b)]
    marker = Marker(object(), is_counted=True)
    fractions: list[float] = []
    values: list[float] = []
    logged = len(session.log.messages)
    args = args if isinstance(args, tuple) else (args,)

    def noting(t: float) -> object:
        """The integrand, recorded, with a note of each point and value."""
        session.tape.mark(marker)
        fractions.append(float((t - a) / (b - a)))
        if session.touches(a, b):
            session.define(t, Op(_between), [*limits, session.operand(fractions[-1])])
        value = watched(call, func)(t, *args)
        values.append(session.copied(np.array(value, float).item(), value))
        return value

    def integral(total: float, weights: ndarray) -> float:
        session.tape.site = call.site
        operands = [*limits, session.operand(weights), session.operand(values)]
        return session.define(total, Op(_integral), operands)

    result = call.function(noting, a, b, **options)
    session.tape.site = call.site
    footprint = Footprint(func, args, a, b)
    # Values that are all passive may still have been chosen by active data, as those of a step are.
    causes = session.causes([values, a, b]) or session.causes(tracked(session, footprint))
    if not causes:
        return result
    partition = _Partition.of(np.array(fractions))
    weights = np.outer(partition.radii * partition.is_final, partition.weights).ravel()
    terms = (b - a) * weights * values
    give_up(session, call, result, causes)
    # Near a kink QUADPACK extrapolates, and its result is no longer the weighted sum.
    is_the_sum = abs(terms.sum() - result[0]) <= _TOLERANCE * np.abs(terms).sum()

    peers = Peers(session.log.messages[logged:], footprint)
    if not peers.can_agree and not all(map(np.all, tracked(session, Footprint(func, args)))):
        return give_up(session, call, result, causes, _UNCONTROLLED)
    finer: list[_Interval] | None = None
    if peers.can_agree and backend.current.refines_derivatives:
        directions = Directions(session, footprint, np.zeros(0), False, peers)
        size = float(peers.max(np.abs(terms).sum()))

        def integrand(fraction: float) -> float:
            return (b - a) * float(func(a + (b - a) * fraction, *args))

        slopes = _Slopes(integrand, size, directions, peers, partition)
        tolerance = float(np.clip(options.get("epsrel", 0), _FINEST, _COARSEST))
        bisections = _BISECTIONS * options.get("limit", 50)
        try:
            with unnoticed(session, footprint), paused():
                finer, is_needed = slopes.intervals(abs(b - a), tolerance, bisections)
        except _Unresolved as error:
            return give_up(session, call, result, causes, str(error))
        finer = finer if peers.max(is_needed or not is_the_sum) else None
    if finer:
        values.clear()
        points = np.concatenate([centre + radius * partition.nodes for centre, radius in finer])
        with unnoticed(session, footprint, is_recorded=True):
            for fraction in points:
                noting(fresh(float(a + (b - a) * fraction)))
        weights = np.outer([radius for _, radius in finer], partition.weights).ravel()
        with_derivative_of(session, result[0], integral(float((b - a) * weights @ values), weights))
    elif is_the_sum:
        integral(result[0], weights)
    return result


def _between(a: jax.Array, b: jax.Array, fraction: jax.Array) -> jax.Array:
    return a + (b - a) * fraction


def _integral(a: jax.Array, b: jax.Array, weights: jax.Array, values: jax.Array) -> jax.Array:
    return (b - a) * jnp.dot(weights, values)


class _Partition(NamedTuple):
    """QUADPACK's intervals, as parts of the one from 0 to 1."""

    centres: ndarray
    radii: ndarray
    is_final: ndarray  # Whether it was not bisected later.
    nodes: ndarray  # Between -1 and 1.
    weights: ndarray  # Those that integrate polynomials exactly.

    @staticmethod
    def of(fractions: ndarray) -> "_Partition":
        """Work out the intervals from the points at which QUADPACK has called the integrand."""
        points = fractions.reshape(-1, _POINTS)
        centres = points.mean(1)
        radii = np.ptp(points, axis=1) / (2 * _OUTERMOST)
        nodes = (points[0] - centres[0]) / radii[0]
        legendre = np.polynomial.legendre.legvander(nodes, _POINTS - 1)
        weights = np.linalg.solve(legendre.T, 2 * np.eye(_POINTS)[0])
        is_bisected = np.triu(np.abs(centres - centres[:, None]) < radii[:, None], 1).any(1)
        return _Partition(centres, radii, ~is_bisected, nodes, weights)


class _Unresolved(Exception):
    """No intervals resolve the slopes. The text says why, for the user."""


class _Slopes:
    """The slopes of an integrand between 0 and 1, whose own size is about `size`."""

    def __init__(
        self,
        integrand: Callable[[float], float],
        size: float,
        directions: Directions,
        peers: Peers,
        partition: _Partition,
    ) -> None:
        self._integrand = integrand
        self._size = size
        self._directions = directions
        self._peers = peers
        self._partition = partition
        final = partition.is_final
        self._first = list(zip(partition.centres[final], partition.radii[final]))

    def intervals(
        self, length: float, tolerance: float, bisections: int
    ) -> tuple[list[_Interval], bool]:
        """Intervals that resolve the slopes, and whether QUADPACK's give other integrals."""
        if not self._directions.count:
            return self._first, False
        try:
            self._look_for_jumps(length)
            return self._bisected(tolerance, bisections)
        except _Unresolved:  # A tiny parameter may have moved too far.
            self._directions.is_relative = True
        self._look_for_jumps(length)
        return self._bisected(tolerance, bisections)

    def _bisected(self, tolerance: float, bisections: int) -> tuple[list[_Interval], bool]:
        intervals = list(self._first)
        integrals = functools.cache(self._integrals)
        error = _errors(lambda interval: integrals(interval)[0])
        first = sum(integrals(interval)[0] for interval in intervals)
        for _ in range(bisections):
            total, size = np.sum(list(map(integrals, intervals)), axis=0)
            scale = size + self._directions.noise * self._size / tolerance + np.finfo(float).tiny
            errors = np.array(list(map(error, intervals))) / scale
            worst = errors.max(1).argmax()
            left = errors.sum(0).max()
            if left <= tolerance or intervals[worst][1] < _SMALLEST_RADIUS:
                break
            intervals += _halves(intervals.pop(worst))
        # The integrand's own noise, such as that of an inner solver, leaves an error that no
        # interval reduces.
        is_needed = (np.abs(total - first) > max(10 * tolerance, 3 * left) * scale).any()
        if not left <= (10 * _COARSEST if is_needed else _NOISIEST):
            raise _Unresolved(_UNRESOLVED)
        return intervals, bool(is_needed)

    def _look_for_jumps(self, length: float) -> None:
        """Raise `_Unresolved` if the integrand jumps at a point that moves with the data.

        Bisection closes in on each jump, which then lies next to an interval's edge. A jump that
        moves changes the values there by as much for half a step as for a whole one.
        """
        step = self._directions.step
        intervals = list(self._first)
        partition = self._partition
        shift = step / max(1, length)  # How far the data's change may move one.

        def integral(interval: _Interval) -> ndarray:
            centre, radius = interval
            values = self._values(centre + radius * partition.nodes)
            return self._peers.max(radius * partition.weights @ values)

        error = _errors(integral)
        while len(intervals) < len(self._first) + _MOST_IN_SEARCH:
            errors = np.array(
                [error(interval) * (interval[1] > shift / 1000) for interval in intervals]
            )
            # A jump puts the error in one interval, while noise spreads it over many.
            if not errors.max() > max(1e-12 * self._size, errors.sum() / 20):
                break
            intervals += _halves(intervals.pop(errors.argmax()))
        edges = np.sort([centre - radius for centre, radius in intervals])[1:]
        gaps = np.minimum(shift, np.minimum(edges, 1 - edges)) / 100
        points = np.concatenate([edges - gaps, edges + gaps])
        base = self._values(points)
        full, half = (np.abs(self._changes(points, base, size)) for size in (step, step / 2))
        is_large = full > 10 * step * (self._size + self._peers.max(np.abs(base)))
        if (is_large & (half > 0.9 * full)).any():
            raise _Unresolved(_JUMP)

    def _integrals(self, interval: _Interval) -> ndarray:
        """The integrals of the slopes over an interval, and those of their absolute values."""
        centre, radius = interval
        step = self._directions.step
        points = centre + radius * self._partition.nodes
        slopes = self._changes(points, self._values(points), step) / step
        return np.asarray(radius * np.array([slopes, np.abs(slopes)]) @ self._partition.weights)

    def _changes(self, points: ndarray, base: ndarray, step: float) -> ndarray:
        changes = [
            self._directions.change(number, step, base, lambda _: self._values(points))
            for number in range(self._directions.count)
        ]
        return self._peers.max(changes)

    def _values(self, points: ndarray) -> ndarray:
        try:
            return np.array(list(map(self._integrand, points.tolist())))
        except (ArithmeticError, ValueError):  # A point has been rounded to a singularity.
            raise _Unresolved(_UNRESOLVED) from None


def _halves(interval: _Interval) -> list[_Interval]:
    centre, radius = interval
    return [(centre - radius / 2, radius / 2), (centre + radius / 2, radius / 2)]


def _errors(integral: Callable[[_Interval], ndarray]) -> Callable[[_Interval], ndarray]:
    """Estimate an integral's error on an interval by comparing it with the sum on the halves."""
    integral = functools.cache(integral)
    return functools.cache(
        lambda interval: np.abs(integral(interval) - sum(map(integral, _halves(interval))))
    )
