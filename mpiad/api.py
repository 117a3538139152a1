"""The public functions.

Each checks its options, flattens its arguments into an `Invocation`, and hands that on.
"""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeVar

import jax

from mpiad import compat
from mpiad.capture import returns_passive_copy
from mpiad.errors import Error, located, user_site
from mpiad.gradient import (
    arguments,
    checking,
    constants,
    containers,
    entry,
    forgotten,
    forward,
    staged,
)
from mpiad.gradient.agreement import Options
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.differentiable import call as call_differentiable
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.replay.cache import Traces
from mpiad.gradient.replay.statistics import Statistics
from mpiad.gradient.replicated import Replicated, items
from mpiad.printer.source import AdjointSource
from mpiad.runtime import communicators
from mpiad.runtime.mpi import MPI
from mpiad.typing import PyTree, UserFunction
from mpiad.verifier.report import Report
from mpiad.verifier.search import Budget

T = TypeVar("T")


def value_and_grad(
    fn: UserFunction,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
    memory: float | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Make a function that returns the objective and its gradient.

    Every rank of `comm` must call it.

    `fn` is traced if it is jitted, or gets a JAX array and is not written for NumPy and mpi4py.
    Otherwise it is recorded.

    Args:
        fn: Returns one real number, or None on ranks that do not have it. It works on copies of the
            differentiated arguments, so it may overwrite them.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
            Each is an array, a float, or a list, tuple, dict, dataclass, namespace or pytree that
            holds some. Whatever else that holds stays fixed, and is None in the gradient. Each rank
            gets the derivative with respect to its own arguments.
        has_aux: Whether `fn` returns a pair of the number and other data. The value is then such a
            pair too.
        objective: "sum" or "mean" of what the ranks return, or a rank for what that one returns.
            None means the one value that the program produced, and is an error if the ranks return
            values of their own.
        replicated: What is one variable shared by all ranks, so that its gradients are summed:
            arguments' positions, their keys or fields, or paths such as `[(0, "layer", "w")]`.
            All else is each rank's own. If it is not given, a number that is equal on all ranks and
            whose gradients differ is an error; `()` allows that.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed, and take
            unknown libraries to have no state of their own. Without it, a replay has all the
            effects that running `fn` has.
        memory: The bytes that each rank's tape may take. Long loops are checkpointed to fit. By
            default it is half of the node's memory, divided among its ranks.

    Returns:
        A function with the arguments of `fn`, which returns `(value, gradient)`. The gradient has
        the structure of its argument, and there is a tuple of them if `argnums` is a tuple.

    Example:
        >>> value, gradient = mpiad.value_and_grad(energy)(x)
        >>> assert value == energy(x) and np.allclose(gradient, 2 * x)
    """
    entry.check_callable(fn)
    positions = arguments.positions(argnums)
    shared = () if replicated is None else items(replicated)
    objective = arguments.check_objective(objective)
    memory = arguments.check_memory(memory)
    statistics = Statistics()
    # The line that may have forgotten replicated=.
    undeclared = user_site() if replicated is None else None

    @functools.wraps(fn, updated=())
    def differentiated(*args: object, **kwargs: object) -> tuple[Any, PyTree]:
        options = entry.options("grad", objective, None if undeclared else shared, args)
        options["jit="] = bool(jit)
        invocation = None
        if compat.is_tracing():
            invocation = Invocation.of(fn, args, kwargs, positions, shared, has_aux, memory)
        # A rank may have no arrays, as a stage of a pipeline may have no weights.
        if invocation and (invocation.is_traced or not invocation.leaves):
            everyone = communicators.or_world(comm)
            value, aux, gradients = staged.value_and_grad(
                everyone, invocation, objective, options, undeclared
            )
        else:
            group, invocation = entry.invocation(
                comm, fn, args, kwargs, positions, shared, has_aux, memory
            )
            use = functools.partial(Evaluation.value_and_grad, chosen=objective)
            value, aux, gradients = traces.evaluate(group, invocation, options, use, statistics)
            if undeclared:
                shares = invocation.structure.flatten_up_to(gradients)
                forgotten.check(group, undeclared, invocation.names, invocation.leaves, shares)
        gradient = tuple(gradients) if isinstance(argnums, Sequence) else gradients[0]
        return ((value, aux) if has_aux else value), gradient

    traces = Traces.of(fn, "grad", bool(jit), owner=differentiated)
    entry.statistics[differentiated] = statistics
    return differentiated


def grad(
    fn: UserFunction,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
    memory: float | None = None,
) -> UserFunction:
    """Make a function that returns the objective's gradient.

    Every rank of `comm` must call it. `value_and_grad` describes the options in full.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
        has_aux: Whether `fn` returns a pair of the number and other data.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed.
        memory: The bytes that each rank's tape may take.

    Returns:
        A function with the arguments of `fn`, which returns the gradient, or with `has_aux` the
        pair `(gradient, data)`.

    Example:
        >>> assert np.allclose(mpiad.grad(energy)(x), 2 * x)
        >>> scaled = mpiad.grad(lambda k, x: comm.allreduce(k * x @ x), replicated=0)
        >>> assert np.isclose(scaled(3.0, x), energy(x))
    """
    both = value_and_grad(
        fn,
        argnums,
        has_aux,
        objective=objective,
        replicated=replicated,
        comm=comm,
        jit=jit,
        memory=memory,
    )

    @functools.wraps(fn, updated=())
    def differentiated(*args: object, **kwargs: object) -> PyTree:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    entry.statistics[differentiated] = entry.statistics[both]
    return differentiated


def vjp(
    fn: UserFunction,
    *args: object,
    has_aux: bool = False,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> tuple[Any, ...]:
    """Run `fn(*args)`, and return its output and a pullback. Both steps are collective.

    Args:
        fn: Returns arrays and numbers, in any nesting.
        args: Its arguments, which are all differentiated.
        has_aux: Whether `fn` returns a pair of the output and other data.
        replicated: The arguments, or entries in them, whose cotangents are summed over the ranks.
        comm: The ranks that take part, by default the world.

    Returns:
        `(output, pullback)`, and with `has_aux` the other data as a third item. Each rank gives the
        pullback the cotangent of its own output, and gets a tuple with the cotangent of each of its
        arguments. The pullback may be called any number of times.

    Example:
        >>> total, pullback = mpiad.vjp(comm.allreduce, x)
        >>> (x_bar,) = pullback(np.ones(2))
        >>> assert np.allclose(x_bar, comm.size)
    """
    shared = items(replicated)
    group, invocation = entry.invocation(comm, fn, args, {}, range(len(args)), shared, has_aux)
    options = entry.options("vjp", None, shared, args)
    output, aux, reverse = Traces.of(fn, "vjp").evaluate(group, invocation, options, Evaluation.vjp)

    def pullback(cotangent: PyTree) -> tuple[PyTree, ...]:
        return tuple(reverse(cotangent))

    return (output, pullback, aux) if has_aux else (output, pullback)


def jvp(
    fn: UserFunction,
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    *,
    comm: MPI.Comm | None = None,
    batched: bool = False,
) -> tuple[PyTree, PyTree]:
    """Run `fn(*primals)`, and take its derivative along the ranks' tangents. Collective.

    Args:
        fn: Returns arrays and numbers, in any nesting.
        primals: A tuple of its arguments.
        tangents: A tuple like `primals`, with this rank's part of the direction.
        comm: The ranks that take part, by default the world.
        batched: Whether each tangent holds many directions, along a new first axis. They share one
            recording and each of its messages.

    Returns:
        This rank's output, and the output's tangent in the same structure. If the tangents are
        batched, so is that one.

    Example:
        >>> value, slope = mpiad.jvp(energy, (x,), (x,))
        >>> assert np.isclose(slope, 2 * value)
        >>> _, columns = mpiad.jvp(np.square, (x,), (np.eye(2),), batched=True)
        >>> assert np.allclose(columns, np.diag(2 * x))
    """
    primals, tangents = _as_arguments(primals), containers.copied(tangents)
    group, invocation = entry.invocation(comm, fn, primals, {}, range(len(primals)))
    use = functools.partial(forward.jvp, tangents=tangents, is_batched=bool(batched))
    options: Options = {"the call": "jvp", "batched=": bool(batched)}
    return Traces.of(fn, "jvp").evaluate(group, invocation, options, use)


def hvp(
    fn: UserFunction,
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    *,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
    batched: bool = False,
) -> tuple[PyTree, ...]:
    """Multiply the objective's Hessian by the ranks' tangents. Collective.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        primals: A tuple of its arguments.
        tangents: A tuple like `primals`, with this rank's part of the direction.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
        comm: The ranks that take part, by default the world.
        batched: Whether each tangent holds many directions, along a new first axis. They share one
            recording and each of its messages.

    Returns:
        A tuple like `tangents`, with this rank's part of the product.

    Example:
        >>> (product,) = mpiad.hvp(energy, (x,), (np.ones(2),))
        >>> assert np.allclose(product, 2)
    """
    primals = _as_arguments(primals)
    tangents = containers.copied(tangents)
    shared = items(replicated)
    objective = arguments.check_objective(objective)
    options = entry.options("hvp", objective, shared, primals) | {"batched=": bool(batched)}
    group, invocation = entry.invocation(comm, fn, primals, {}, range(len(primals)), shared)
    use = functools.partial(
        forward.hvp, chosen=objective, tangents=tangents, is_batched=bool(batched)
    )
    return tuple(Traces.of(fn, "hvp").evaluate(group, invocation, options, use))


def stats(fn: UserFunction) -> Statistics:
    """Tell how this rank's calls of a gradient were served, and where their time went.

    Not collective.

    Args:
        fn: What `grad`, `jacobian` or another such call has made, or a function that was lately
            given to any derivative.

    Returns:
        The counts of calls that were recorded, replayed or traced, the reasons for those that were
        not merely replayed, and the seconds of each phase. Print it, or read its fields.

    Example:
        >>> gradient = mpiad.grad(energy)
        >>> first, second = gradient(x), gradient(2 * x)
        >>> assert mpiad.stats(gradient).calls == 2
    """
    entry.check_callable(fn)
    if type(fn) is FunctionType and fn in entry.statistics:
        return Statistics.total([entry.statistics[fn]])
    return Statistics.total(Traces.statistics_of(fn))


def differentiable(
    fn: UserFunction,
    *,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> Callable[..., jax.Array]:
    """Make a function that communicates safe under plain `jax.grad`, optax and Equinox.

    Only inexact arrays are traced, so Python's numbers and other leaves reach `fn` as they are.
    A function that is written for NumPy and mpi4py is recorded, and later replayed.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
        comm: The ranks that take part, by default the world.

    Returns:
        A function with the arguments of `fn`, which returns the objective on every rank. Calling it
        is collective, and so is its backward pass: ranks that use the result must give it the same
        cotangent, and those that ignore it adopt that one.

    Example:
        >>> import jax
        >>> loss = mpiad.differentiable(lambda x: mpiad.ops.allreduce(x @ x, MPI.SUM))
        >>> assert np.allclose(jax.grad(loss)(jax.numpy.asarray(x)), 2 * x)
    """
    entry.check_callable(fn)
    objective, shared = arguments.check_objective(objective), items(replicated)

    @functools.wraps(fn, updated=())
    def safe(*args: object, **kwargs: object) -> jax.Array:
        return call_differentiable(fn, args, kwargs, objective, shared, comm)

    return safe


@returns_passive_copy
def constant(x: T) -> T:
    """Make a value count as fixed, so that no derivative passes through it.

    Args:
        x: An array, a number or a pytree of them.

    Returns:
        `x` with no derivative. NumPy's arrays are copied.

    Example:
        >>> gradient = mpiad.grad(lambda x: comm.allreduce(x @ mpiad.constant(x)))
        >>> assert np.allclose(gradient(x), x)
    """
    return jax.tree.map(constants.constant, x)


def check(
    fn: UserFunction,
    *args: object,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> checking.Check:
    """Test the gradient at `args` against finite differences. Collective.

    Rank 0 prints a table of errors and orders for each argument. A wrong gradient raises
    `mpiad.Error` on every rank.

    Args:
        fn: Runs about a dozen times for each differentiated argument, and must give the same number
            whenever it gets the same arguments.
        args: Its arguments.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
        has_aux: Whether `fn` returns a pair of the number and other data.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
        comm: The ranks that take part, by default the world.

    Returns:
        The tables, which `str()` shows.

    Example:
        >>> assert "passes" in str(mpiad.check(energy, x))
    """
    positions, shared = arguments.positions(argnums), items(replicated)
    objective = arguments.check_objective(objective)
    options = entry.options("check", objective, shared, args)
    group, invocation = entry.invocation(comm, fn, args, {}, positions, shared, has_aux)
    result = checking.check(group, invocation, objective, options)
    if group.rank == 0:
        print(result, flush=True)
    return result


def adjoint_source(
    fn: UserFunction,
    *args: object,
    argnums: int | Sequence[int] = 0,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> AdjointSource:
    """Print the adjoint as a module that needs only NumPy and mpi4py. Collective.

    Args:
        fn: Returns one real number, or None on ranks that do not have it.
        args: An example of its arguments.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
        objective: Which number is differentiated: "sum", "mean", a rank, or None for the only one.
        replicated: The arguments, or entries in them, that are one variable shared by all ranks.
        comm: The ranks that take part, by default the world.

    Returns:
        The module. It defines `value_and_grad(*args)`, for as many ranks and for arguments of the
        same shapes. `str()` gives its text, and `.save(path)` writes it with the files it needs.

    Example:
        >>> assert "def value_and_grad(" in str(mpiad.adjoint_source(energy, x))
    """
    # libcst is slow to import, and JAX programs do not need it otherwise.
    from mpiad.printer import calling

    positions, shared = arguments.positions(argnums), items(replicated)
    objective = arguments.check_objective(objective)
    options = entry.options("adjoint_source", objective, shared, args)
    group, invocation = entry.invocation(comm, fn, args, {}, positions, shared)
    return calling.of_call(group, invocation, isinstance(argnums, Sequence), objective, options)


def verify(
    fn: UserFunction,
    *args: object,
    argnums: int | Sequence[int] | None = None,
    runs: int | None = None,
    comm: MPI.Comm | None = None,
) -> Report:
    """Find the requests of `fn(*args)` and of its adjoint that would hang. Collective.

    The messages go through a model and not through MPI.

    Args:
        fn: A traced function is only read. Any other runs once, and again for each other way in
            which its wildcards could match.
        args: Its arguments.
        argnums: The arguments that the adjoint is for. By default, all that hold only inexact
            arrays and floats.
        runs: The most runs to explore, however long they take. By default, 1,000 or as many as take
            20 seconds.
        comm: The ranks that take part, by default the world.

    Returns:
        The same report on every rank. Print it, or read its `findings`.

    Example:
        >>> assert not mpiad.verify(energy, x).findings
    """
    from mpiad.verifier import live  # Not at the top: few programs need it.

    if runs is not None and (not isinstance(runs, int) or runs < 1):
        raise Error(located(f"runs must be a number of runs, 1 or more, and is {runs!r}."))
    positions = live.inexact_arguments(args) if argnums is None else arguments.positions(argnums)
    group, invocation = entry.invocation(comm, fn, args, {}, positions)
    return live.verify(group, communicators.or_world(comm), invocation, Budget.of(runs))


def _as_arguments(primals: object) -> Sequence[PyTree]:
    if not isinstance(primals, tuple | list):
        problem = "primals and tangents are tuples with an entry for each argument."
        raise Error(located(f"{problem} Write (x,) and (v,)."))
    return primals
