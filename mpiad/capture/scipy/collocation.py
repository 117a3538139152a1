"""The derivative of a Radau step that has been taken unrecorded, for a small system.

A step from `y` over a time `h` has three *stages* `Y`, which solve `Y = y + h A f(Y)`. The last is
the step's result. Starting from the known stages as constants, a few Newton iterations are
recorded, with an inverse Jacobian from finite differences. As in `roots`, they hardly move the
values, and each multiplies the error of the derivative by that of the inverse. That takes a
fraction of the operations that recording SciPy's own iterations does.
"""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.session import Call, Session
from mpiad.capture.solvers.switching import watched
from mpiad.trace.tape import CUT

if TYPE_CHECKING:
    from scipy.integrate import DenseOutput

Rates = Callable[[Any, ndarray], ndarray]

# The stages' times as fractions of the step, and their powers from 1 to 3.
_NODES = np.array([0.4 - math.sqrt(0.06), 0.4 + math.sqrt(0.06), 1])
_POWERS = _NODES[:, None] ** np.arange(1, 4)
# Row i integrates, up to node i, the parabola through given values at the nodes.
_A = _POWERS / np.arange(1, 4) @ np.linalg.inv(_POWERS / _NODES[:, None])
# From a fraction's powers to the weight of each stage in the cubic through them and the start.
_WEIGHTS = np.linalg.inv(_POWERS).T

_STEP = 1e-6  # Of a finite difference, relative to an entry's size.
_MOST_ITERATIONS = 6
_ACCURACY = 1e-8  # Of a step's derivative.


class SolvedStep(NamedTuple):
    end: float
    stages: ndarray  # A row for each.
    inverse: ndarray  # Of the Jacobian of the stages' equations.
    iterations: int  # How many give the derivative its accuracy.
    interpolant: type["DenseOutput"]  # The class of Radau's dense output.


def solved(rates: Rates, dense: "DenseOutput", least: ndarray) -> SolvedStep | None:
    """Prepare a step to be recorded. None if a kink or noise leaves its Jacobian in doubt.

    `dense` is the step's dense output, which has the solution and then any slopes. `least` has, for
    each entry of the solution, a size below which it hardly matters.
    """
    start, length, count = dense.t_old, dense.t - dense.t_old, len(least)
    with_slopes = dense(start + _NODES * length).T
    stages = with_slopes[:, :count].copy()
    # A change that is far smaller than the slopes could vanish in the function's rounding.
    sizes = np.abs(stages) + np.maximum(least, 1e-3 * np.abs(with_slopes).max())
    slopes, doubts = np.empty((2, 3, count, count))
    for number, (y, steps) in enumerate(zip(stages, _STEP * sizes)):
        t = start + _NODES[number] * length
        points = [y, *(y + np.diag(steps)), *(y - np.diag(steps))]
        values = np.array([np.broadcast_to(rates(t, x.copy()), count).copy() for x in points])
        here, ahead, behind = values[0], values[1 : 1 + count], values[1 + count :]
        rounding = 4 * np.finfo(float).eps * np.abs(here)
        slopes[number] = (ahead - behind).T / (2 * steps)
        doubts[number] = (np.abs(ahead - 2 * here + behind) + rounding).T / steps

    def combined(weights: ndarray, blocks: ndarray) -> ndarray:
        return np.einsum("ij,jkl->ikjl", weights, blocks).reshape(stages.size, stages.size)

    inverse = np.linalg.inv(np.eye(stages.size) - combined(length * _A, slopes))
    # This bounds what an iteration makes of an error, entry by entry.
    contraction = np.abs(inverse) @ combined(np.abs(length * _A), doubts)
    errors = contraction @ sizes.ravel()
    for iterations in range(2, _MOST_ITERATIONS + 1):
        if ((errors := contraction @ errors) < _ACCURACY * sizes.ravel()).all():
            return SolvedStep(dense.t, stages, inverse, iterations, type(dense))
    return None


def record(
    session: Session, call: Call, rates: Rates, start: float, y: ndarray, step: SolvedStep
) -> tuple[ndarray, "DenseOutput"]:
    """Put a step on the tape, and return its result and its dense output."""

    def follow(function: object, *args: object) -> Any:
        return watched(call, function)(*args)

    session.tape.mark(CUT)
    length = follow(operator.sub, step.end, start)
    times = [follow(operator.add, start, follow(operator.mul, x, length)) for x in _NODES]
    weights = follow(np.multiply, length, _A)
    stages = step.stages
    for _ in range(step.iterations + session.is_one_jaxpr):  # A second derivative lags by one.
        session.tape.mark(CUT)
        values = np.zeros(stages.shape)
        for number, t in enumerate(times):
            # The function may write to its argument, and use its result's memory again.
            follow(np.copyto, values[number], follow(rates, t, follow(np.array, stages[number])))
        reached = follow(np.add, y, follow(np.dot, weights, values))
        misfit = follow(np.ravel, follow(np.subtract, stages, reached))
        change = follow(np.reshape, follow(np.dot, step.inverse, misfit), stages.shape)
        stages = follow(np.subtract, stages, change)
    session.tape.mark(CUT)
    coefficients = follow(np.dot, follow(np.subtract, stages, y).T, _WEIGHTS)
    return stages[-1], follow(step.interpolant, start, step.end, y, coefficients)
