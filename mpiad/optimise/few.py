"""An objective of a few shared parameters, in the form that `scipy.optimize` takes."""

import numpy as np
from jax.typing import ArrayLike

from mpiad import api
from mpiad.gradient.arguments import Objective
from mpiad.optimise.variables import DesignVariables
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.typing import PyTree, UserFunction


class FlatObjective:
    """What `for_scipy` returns. Calling it is collective, and its other methods are not."""

    def __init__(
        self, both: UserFunction, variables: DesignVariables, comm: MPI.Comm | None
    ) -> None:
        self.x0 = variables.start
        self._both = both
        self._variables = variables
        self._comm = comm

    def __call__(self, vector: ArrayLike, *args: object) -> tuple[float, np.ndarray]:
        """The objective and its gradient. `args` follow the parameters in the function's call."""
        group = Group.of(self._comm)
        with group.together():
            parameters = self.unflatten(vector)
        value, gradient = self._both(parameters, *args)
        # Optimisers that differ in a last bit would sooner or later ask for different points.
        return float(value), group.comm.bcast(self.flatten(gradient))

    def unflatten(self, vector: ArrayLike) -> PyTree:
        """The parameters that a vector stands for, as the function takes them."""
        return self._variables.as_argument(vector)

    def flatten(self, parameters: PyTree) -> np.ndarray:
        """The vector that stands for these parameters."""
        return self._variables.as_vector(parameters)

    def bounds(self, lower: PyTree = None, upper: PyTree = None) -> list[tuple[float, float]]:
        """SciPy's `bounds=`, from bounds as `mpiad.minimize` takes them."""
        lows, highs = self._variables.bounds(lower, upper)
        return list(zip(lows.tolist(), highs.tolist()))


def for_scipy(
    fn: UserFunction,
    x0: PyTree,
    *,
    objective: Objective = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
    memory: float | None = None,
) -> FlatObjective:
    """Make a function from a flat vector to the objective and its gradient, for `scipy.optimize`.

    Every rank runs the same optimiser, and gets the same bits from each call.

    Args:
        fn: Takes the parameters first, and returns one real number, or None on ranks that do not
            have it.
        x0: The first parameters, which all ranks share: an array, a float, or a list, dict,
            dataclass or namespace that holds some. Whatever else that holds stays fixed.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed.
        memory: The bytes that each rank's tape may take.

    Returns:
        A function `problem(vector, *args)` that returns `(value, gradient)`. `problem.x0` is the
        first vector, `problem.unflatten(vector)` gives parameters like `x0`, and `problem.flatten`
        does the reverse. `problem.bounds(lower, upper)` makes SciPy's `bounds=`.

    Example:
        >>> import scipy.optimize
        >>> problem = mpiad.for_scipy(lambda p: energy(p["k"] * x - 3 * x), {"k": 1.0})
        >>> result = scipy.optimize.minimize(problem, problem.x0, jac=True)
        >>> assert np.isclose(problem.unflatten(result.x)["k"], 3)
    """
    both = api.value_and_grad(
        fn, objective=objective, replicated=0, comm=comm, jit=jit, memory=memory
    )
    return FlatObjective(both, DesignVariables(x0), comm)
