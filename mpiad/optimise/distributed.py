"""`mpiad.minimize`, which joins the user's function and variables to `lbfgs`."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from mpiad import api
from mpiad.errors import Error, located
from mpiad.gradient import agreement, arguments
from mpiad.gradient.arguments import Objective
from mpiad.gradient.replicated import Replicated, flags, items
from mpiad.optimise.lbfgs import BoundedVector, Descent, Point
from mpiad.optimise.variables import DesignVariables
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.typing import PyTree, UserFunction

_CONVERGED = "The gradient has fallen to tol times its first size."
_OUT_OF_ITERATIONS = "The gradient is still above tol after maxiter iterations."
_STUCK = "No step lowers the objective, which is at the limit of its accuracy or at a kink."
_STOPPED = "The callback has asked to stop."
_RUNNING = "The iterations go on."
_NOT_FINITE = (
    "The objective or its gradient is not finite at x0, once that has been moved within the bounds."
    "\nStart from other values."
)


@dataclass(frozen=True)
class Minimum:
    """Where `minimize` has got to, under the names that SciPy uses. Only `x` differs by rank."""

    x: PyTree  # This rank's variables, like `x0`.
    fun: float  # The objective there.
    nit: int  # Iterations.
    nfev: int  # Gradients.
    success: bool
    message: str


def minimize(
    fn: UserFunction,
    x0: PyTree,
    *args: object,
    lower: PyTree = None,
    upper: PyTree = None,
    tol: float | None = None,
    maxiter: int = 500,
    callback: Callable[[Minimum], object] | None = None,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
    memory: float | None = None,
) -> Minimum:
    """Minimise `fn(x, *args)` over distributed and shared variables, by L-BFGS. Collective.

    No field is gathered. The ranks exchange a few inner products an iteration, and all make the
    same decisions.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        x0: This rank's first variables: an array, a float, or a list, dict, dataclass or namespace
            that holds some. Whatever else that holds stays fixed. It is moved within the bounds.
        args: The other arguments of `fn`.
        lower: The least values: a number for all, or containers like those of `x0` with a number or
            an array for any of its entries. A dict will do for a dataclass. What is left out, or
            None, has no bound.
        upper: The greatest values, in the same way.
        tol: Stop once the gradient's largest entry is this fraction of what it was at first.
            Entries that a bound holds do not count. By default 1e-6, or 1e-3 in single precision.
        maxiter: The most iterations. Most of them take one gradient.
        callback: Gets the result so far after each iteration. If it raises `StopIteration` on any
            rank, all stop.
        objective: Which number is minimised: "sum", "mean", a rank, or None for the only one.
        replicated: The entries of `x0` that are one variable shared by all ranks, as for `grad`, in
            which `x0` is argument 0. All else is each rank's own.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed.
        memory: The bytes that each rank's tape may take.

    Returns:
        An object with this rank's variables `x`, the objective `fun`, the counts of iterations
        `nit` and of gradients `nfev`, `success` if `tol` was met, and a `message` that says why it
        stopped.

    Example:
        >>> def misfit(p):
        ...     return energy(p["field"] - x) + (p["k"] - 3) ** 2
        >>> start = {"field": np.zeros(2), "k": 1.0}
        >>> result = mpiad.minimize(misfit, start, upper={"k": 2.0}, replicated="k")
        >>> assert np.allclose(result.x["field"], x, atol=1e-4) and result.x["k"] == 2
    """
    arguments.refuse_transformations()
    group = Group.of(comm)
    with group.together():
        _check_options(tol, maxiter, callback)
        both = api.value_and_grad(
            fn, objective=objective, replicated=replicated, comm=comm, jit=jit, memory=memory
        )
        variables = DesignVariables(x0)
        named = () if replicated is None else items(replicated)
        is_replicated = flags(named, (x0, *args), [0], variables.structure.paths)
        bounds = variables.bounds(lower, upper)
    agreement.check_options(group, {"the call": "minimize", "tol=": tol, "maxiter=": maxiter})
    problem = _Problem(group, both, args, variables, is_replicated)
    box = problem.box(*bounds)
    start = problem.evaluate(box.projected(problem.start()))
    if not math.isfinite(start.value + box.largest(start.gradient)):
        raise Error(located(_NOT_FINITE))
    epsilon = max(group.gather(variables.epsilon))
    descent = Descent(problem.evaluate, box, start, epsilon)
    if tol is None:
        tol = 1e-6 if epsilon < 1e-10 else 1e-3
    enough, iterations = tol * descent.steepness(), 0

    def result(message: str) -> Minimum:
        x, value, _ = descent.point
        is_done = message == _CONVERGED
        return Minimum(variables.as_argument(x), value, iterations, problem.calls, is_done, message)

    while descent.steepness() > enough:
        if iterations == maxiter:
            return result(_OUT_OF_ITERATIONS)
        if not descent.advance():
            return result(_STUCK)
        iterations += 1
        stops = False
        with group.together(communicates=True):
            try:
                if callback:
                    callback(result(_RUNNING))
            except StopIteration:
                stops = True
        if any(group.gather(stops)):
            return result(_STOPPED)
    return result(_CONVERGED)


class _Problem:
    """The objective as a function of this rank's vector. All methods are collective.

    Every rank has a copy of the replicated entries, which is kept equal to rank 0's in every bit.
    """

    def __init__(
        self,
        group: Group,
        both: UserFunction,
        args: Sequence[object],
        variables: DesignVariables,
        is_replicated: list[bool],
    ) -> None:
        self.calls = 0
        self._group = group
        self._both = both
        self._args = args
        self._variables = variables
        self._copies = np.repeat(np.array(is_replicated, bool), variables.layout.sizes)
        structure = variables.structure
        shared = compress(zip(structure.names, structure.leaves), is_replicated)
        agreement.check_replicated(group, dict(shared))

    def start(self) -> np.ndarray:
        return self._as_on_rank_0(self._variables.start)

    def box(self, lower: np.ndarray, upper: np.ndarray) -> BoundedVector:
        group = self._group
        agreed = self._as_on_rank_0(lower), self._as_on_rank_0(upper)
        with group.together():
            if not np.allclose(agreed, (lower, upper), rtol=1e-12, atol=0):
                message = (
                    "A variable that is named in replicated= has other bounds than on rank 0.\n"
                    "Give it the same lower= and upper= on every rank."
                )
                raise Error(located(message))
        return BoundedVector(group, *agreed, is_counted=~self._copies | (group.rank == 0))

    def evaluate(self, x: np.ndarray) -> Point:
        self.calls += 1
        with self._group.together(communicates=True):  # A `__post_init__` may run.
            argument = self._variables.as_argument(x)
        value, gradient = self._both(argument, *self._args)
        return Point(x, float(value), self._as_on_rank_0(self._variables.as_vector(gradient)))

    def _as_on_rank_0(self, vector: np.ndarray) -> np.ndarray:
        """A copy of the vector, with rank 0's replicated entries."""
        agreed = vector.copy()
        agreed[self._copies] = self._group.comm.bcast(vector[self._copies])
        return agreed


def _check_options(tol: object, maxiter: object, callback: object) -> None:
    if tol is not None and not (isinstance(tol, numbers.Real) and float(tol) >= 0):
        raise Error(located(f"tol must be a number that is not negative, and is {tol!r}."))
    if not isinstance(maxiter, numbers.Integral) or int(maxiter) < 0:
        raise Error(located(f"maxiter must be a number of iterations, and is {maxiter!r}."))
    if callback is not None and not callable(callback):
        raise Error(located(f"callback must be a function, and is {callback!r}."))
