"""The public functions for Jacobians and Hessians."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from mpiad.errors import user_site
from mpiad.gradient import arguments, dense, entry, operators
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Objective
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.replay.cache import Traces
from mpiad.gradient.replay.statistics import Statistics
from mpiad.gradient.replicated import Replicated, items
from mpiad.runtime.mpi import MPI
from mpiad.typing import PyTree, UserFunction

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

T = TypeVar("T")


def jacobian(
    fn: UserFunction,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
) -> UserFunction:
    """Make a function that returns the Jacobian of this rank's output.

    Every rank of `comm` must call it. If the output is the same on all ranks, and the arguments are
    replicated, so is the Jacobian, and SciPy's `least_squares` can run on every rank.

    Args:
        fn: Returns arrays and numbers, in any nesting.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
            Their numbers must be real.
        has_aux: Whether `fn` returns a pair of the output and other data.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
            For all else a rank gets the columns of its own entries, and the output must then be the
            same on all ranks. If it is not given, what is equal on all ranks is an error.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed.

    Returns:
        A function with the arguments of `fn`. Its result is as that of `jax.jacobian`: it has the
        output's structure, with the argument's in place of each array, and each block has the shape
        of its output followed by that of its input. With `has_aux` it returns `(jacobian, data)`.

    Example:
        >>> def residuals(p):
        ...     return np.concatenate(comm.allgather(p[0] * x + p[1]))
        >>> matrix = mpiad.jacobian(residuals, replicated=0)(np.ones(2))
        >>> assert matrix.shape == (2 * comm.size, 2) and np.all(matrix[:, 1] == 1)
    """

    def use(evaluation: Evaluation) -> PyTree:
        matrix, aux = dense.jacobian(evaluation, not isinstance(argnums, Sequence))
        return (matrix, aux) if has_aux else matrix

    options: Options = {"the derivative": "jacobian", "jit=": bool(jit)}
    return _derivative(fn, argnums, has_aux, None, replicated, comm, "jvp", options, use)


def hessian(
    fn: UserFunction,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
) -> UserFunction:
    """Make a function that returns the objective's Hessian, which is the same on all ranks.

    Every rank of `comm` must call it.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
            Their numbers must be real.
        has_aux: Whether `fn` returns a pair of the number and other data.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: What is one variable shared by all ranks. On several ranks it must name all that
            is differentiated. `hessian_operator` also takes distributed variables.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed.

    Returns:
        A function with the arguments of `fn`. Its result is as that of `jax.hessian`: it has the
        argument's structure, with the same again in place of each array. With `has_aux` it returns
        `(hessian, data)`.

    Example:
        >>> curvature = mpiad.hessian(lambda p: energy(p[0] * x) + p[0] * p[1], replicated=0)
        >>> assert np.allclose(curvature(np.ones(2)), [[2 * energy(x), 1], [1, 0]])
    """
    objective = arguments.check_objective(objective)

    def use(evaluation: Evaluation) -> PyTree:
        matrix, aux = dense.hessian(evaluation, objective, not isinstance(argnums, Sequence))
        return (matrix, aux) if has_aux else matrix

    options: Options = {"the derivative": "hessian", "jit=": bool(jit)}
    return _derivative(fn, argnums, has_aux, objective, replicated, comm, "hvp", options, use)


def jacobian_operator(
    fn: UserFunction,
    argnums: int | Sequence[int] = 0,
    *,
    replicated: Replicated | None = None,
    replicated_output: bool = True,
    comm: MPI.Comm | None = None,
) -> Callable[..., "LinearOperator"]:
    """Make a function that returns the Jacobian as a `scipy.sparse.linalg.LinearOperator`.

    The call and every product are collective. The matrix is never formed.

    Args:
        fn: Returns real arrays and numbers, in any nesting.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
            Their entries in a vector must be the same on all ranks. If it is not given, what is
            equal on all ranks is an error.
        replicated_output: Whether all ranks return one and the same output, which is checked. The
            transpose then takes the same vector on all ranks, and counts it once. If not, each rank
            has its own rows, and the transpose sums over them all.
        comm: The ranks that take part, by default the world.

    Returns:
        A function with the arguments of `fn`. Its operator has a column for each number in this
        rank's differentiated arguments, and a row for each in its output. Arrays are ravelled, and
        dicts and dataclasses are in the sorted order of their names.

    Example:
        >>> matrix = mpiad.jacobian_operator(lambda k: comm.allreduce(k * x), replicated=0)(3.0)
        >>> assert np.allclose(matrix @ [1.0], comm.allreduce(x))
        >>> assert np.allclose(matrix.T @ np.ones(2), comm.allreduce(x.sum()))
    """
    use = functools.partial(operators.jacobian, is_output_replicated=bool(replicated_output))
    options: Options = {
        "the derivative": "jacobian_operator",
        "replicated_output=": bool(replicated_output),
    }
    return _derivative(fn, argnums, False, None, replicated, comm, "jvp", options, use)


def hessian_operator(
    fn: UserFunction,
    argnums: int | Sequence[int] = 0,
    *,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
) -> Callable[..., "LinearOperator"]:
    """Make a function that returns the Hessian as a `scipy.sparse.linalg.LinearOperator`.

    The call and every product are collective. The matrix is never formed.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
            Their entries in a vector must be the same on all ranks. If it is not given, what is
            equal on all ranks is an error.
        comm: The ranks that take part, by default the world.

    Returns:
        A function with the arguments of `fn`. Its operator takes this rank's part of a vector, in
        the order that `jacobian_operator` describes, and gives this rank's part of the product.

    Example:
        >>> assert np.allclose(mpiad.hessian_operator(energy)(x) @ np.ones(2), 2)
    """
    objective = arguments.check_objective(objective)
    use = functools.partial(operators.hessian, chosen=objective)
    options: Options = {"the derivative": "hessian_operator"}
    return _derivative(fn, argnums, False, objective, replicated, comm, "hvp", options, use)


def _derivative(
    fn: UserFunction,
    argnums: int | Sequence[int],
    has_aux: bool,
    objective: Objective,
    replicated: Replicated | None,
    comm: MPI.Comm | None,
    mode: str,
    options: Options,
    use: Callable[[Evaluation], T],
) -> Callable[..., T]:
    """The function that records `fn` as the call named `mode` does, and gives that to `use`."""
    entry.check_callable(fn)
    positions = arguments.positions(argnums)
    shared = () if replicated is None else items(replicated)
    # The line that may have forgotten replicated=.
    undeclared = user_site() if replicated is None else None
    statistics = Statistics()

    @functools.wraps(fn, updated=())
    def differentiated(*args: object, **kwargs: object) -> T:
        group, invocation = entry.invocation(comm, fn, args, kwargs, positions, shared, has_aux)
        agreed = options | entry.options(mode, objective, None if undeclared else shared, args)

        def checked(evaluation: Evaluation) -> T:
            if undeclared:
                dense.require_declared(group, invocation, undeclared)
            return use(evaluation)

        return traces.evaluate(group, invocation, agreed, checked, statistics)

    name, is_jit = str(options["the derivative"]), bool(options.get("jit="))
    traces = Traces.of(fn, name, is_jit, owner=differentiated)
    entry.statistics[differentiated] = statistics
    return differentiated
