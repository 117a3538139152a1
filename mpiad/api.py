"""The public functions."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax

from mpiad import compat
from mpiad.capture import returns_passive_copy
from mpiad.errors import Error, located, user_site
from mpiad.gradient import arguments, checking, constants, forgotten, forward, staged
from mpiad.gradient.arguments import Invocation, Objective
from mpiad.gradient.differentiable import call as call_differentiable
from mpiad.gradient.evaluation import Evaluation
from mpiad.gradient.replay.cache import Traces
from mpiad.gradient.replay.statistics import Statistics
from mpiad.gradient.replicated import Item, Replicated, items
from mpiad.printer.source import AdjointSource
from mpiad.runtime import communicators
from mpiad.runtime.group import Group
from mpiad.runtime.mpi import MPI
from mpiad.verifier.report import Report
from mpiad.verifier.search import Budget

T = TypeVar("T")

_statistics = WeakKeyDictionary[Callable[..., Any], Statistics]()  # By gradient function.


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
    memory: float | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that returns the objective and its gradient.

    Every rank of `comm` must call it.

    `fn` is traced if it is jitted or gets a JAX array. Otherwise it is recorded, and NumPy goes in
    and comes out.

    Args:
        fn: Returns one real number, or None on ranks that do not have it. It works on copies of the
            differentiated arguments, so it may overwrite them.
        argnums: The position of the argument to differentiate with respect to, or a tuple of them.
            Each is an array, a float or a pytree of them, and each rank gets the derivative with
            respect to its own.
        has_aux: Whether `fn` returns a pair of the number and other data. The value is then such a
            pair too.
        objective: "sum" or "mean" of what the ranks return, or a rank for what that one returns.
            None means the one value that the program produced, and is an error if the ranks return
            values of their own.
        replicated: What is one variable shared by all ranks, so that its gradients are summed:
            arguments' positions, keys of a dict argument, or paths such as `[(0, "layer", "w")]`.
            All else is each rank's own. If it is not given, a number that is equal on all ranks and
            whose gradients differ is an error; `()` allows that.
        comm: The ranks that take part, by default the world.
        jit: Skip the prints and other output of `fn` when a recording of it is replayed, and take
            unknown libraries to have no state of their own. Without it, a replay has all the
            effects that running `fn` has.
        memory: The bytes that each rank's tape may take. Long loops are checkpointed to fit. By
            default it is half of the node's memory, divided among its ranks.
    """
    _check_callable(fn)
    positions, shared = (
        arguments.positions(argnums),
        () if replicated is None else items(replicated),
    )
    objective = arguments.check_objective(objective)
    memory, statistics = arguments.check_memory(memory), Statistics()
    # The line that may have forgotten replicated=.
    undeclared = user_site() if replicated is None else None

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        options = _options("grad", objective, None if undeclared else shared, args) | {
            "jit=": bool(jit)
        }
        invocation = (
            Invocation.of(fn, args, kwargs, positions, shared, has_aux, memory)
            if compat.is_tracing()
            else None
        )
        # A rank may have no arrays, as a stage of a pipeline may have no weights.
        if invocation and (invocation.is_traced or not invocation.leaves):
            everyone = communicators.or_world(comm)
            value, aux, gradients = staged.value_and_grad(
                everyone, invocation, objective, options, undeclared
            )
        else:
            group, invocation = _invocation(
                comm, fn, args, kwargs, positions, shared, has_aux, memory
            )
            use = functools.partial(Evaluation.value_and_grad, chosen=objective)
            value, aux, gradients = traces.evaluate(group, invocation, options, use, statistics)
            if undeclared:
                forgotten.check(
                    group,
                    undeclared,
                    invocation.names,
                    invocation.leaves,
                    jax.tree.leaves(gradients),
                )
        return (value, aux) if has_aux else value, (
            tuple(gradients) if isinstance(argnums, Sequence) else gradients[0]
        )

    traces, _statistics[differentiated] = (
        Traces.of(fn, "grad", bool(jit), differentiated),
        statistics,
    )
    return differentiated


def grad(
    fn: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    objective: Objective = None,
    replicated: Replicated | None = None,
    comm: MPI.Comm | None = None,
    jit: bool = False,
    memory: float | None = None,
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value.

    With `has_aux`, the function made returns the gradient and the data.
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
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    _statistics[differentiated] = _statistics[both]
    return differentiated


def vjp(
    fn: Callable[..., Any],
    *args: Any,
    has_aux: bool = False,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> tuple[Any, ...]:
    """Run `fn`, and return its output and a pullback, and with `has_aux` its other data.

    Both are collective.

    Each rank gives the pullback the cotangent of its own output, and gets a tuple with that of each
    of its arguments. Those of `replicated` arguments are summed over the ranks. The pullback may be
    called any number of times.
    """
    shared = items(replicated)
    group, invocation = _invocation(comm, fn, args, {}, range(len(args)), shared, has_aux)
    options = _options("vjp", None, shared, args)
    output, aux, reverse = Traces.of(fn, "vjp").evaluate(group, invocation, options, Evaluation.vjp)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        return tuple(reverse(cotangent))

    return (output, pullback, aux) if has_aux else (output, pullback)


def jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    comm: MPI.Comm | None = None,
) -> tuple[Any, Any]:
    """Run `fn(*primals)`, and return its output and how that changes as the ranks' primals move
    along the tangents.
    """
    primals, tangents = _as_arguments(primals), arguments.snapshot(tangents)
    group, invocation = _invocation(comm, fn, primals, {}, range(len(primals)))
    use = functools.partial(forward.jvp, tangents=tangents)
    return Traces.of(fn, "jvp").evaluate(group, invocation, {"the call": "jvp"}, use)


def hvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> tuple[Any, ...]:
    """The objective's Hessian times the tangents, as one product for each primal.

    The options are those of `grad`.
    """
    primals, tangents, shared = (
        _as_arguments(primals),
        arguments.snapshot(tangents),
        items(replicated),
    )
    objective = arguments.check_objective(objective)
    options = _options("hvp", objective, shared, primals)
    group, invocation = _invocation(comm, fn, primals, {}, range(len(primals)), shared)
    use = functools.partial(forward.hvp, chosen=objective, tangents=tangents)
    return tuple(Traces.of(fn, "hvp").evaluate(group, invocation, options, use))


def stats(fn: Callable[..., Any]) -> Statistics:
    """How often this rank's calls were recorded or replayed, why, and where their time went.

    Print it. Not collective.

    `fn` is what `grad` or `value_and_grad` has made, or a function that was lately given to any
    derivative.
    """
    _check_callable(fn)
    own = (
        [_statistics[fn]]
        if type(fn) is FunctionType and fn in _statistics
        else Traces.statistics_of(fn)
    )
    return Statistics.total(own)


def differentiable(
    fn: Callable[..., Any],
    *,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> Callable[..., jax.Array]:
    """Make a JAX function that communicates safe under plain `jax.grad`, and so for optax and
    Equinox.

    The function made returns the objective on every rank. Calling it is collective, and so is its
    backward pass: ranks that use the result must give it the same cotangent, and those that ignore
    it adopt that one. Only inexact arrays are traced, so Python's numbers and other leaves reach
    `fn` as they are.
    """
    _check_callable(fn)
    objective, shared = arguments.check_objective(objective), items(replicated)

    @functools.wraps(fn, updated=())
    def safe(*args: Any, **kwargs: Any) -> jax.Array:
        return call_differentiable(fn, args, kwargs, objective, shared, comm)

    return safe


@returns_passive_copy
def constant(x: T) -> T:
    """`x` with no derivative.

    It may be an array, a number or a pytree of them; NumPy's arrays are copied.
    """
    return jax.tree.map(constants.constant, x)


def check(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> checking.Check:
    """Test the gradient at `args`, and raise on every rank if it is wrong.

    The options are those of `grad`.

    Rank 0 prints a table of errors and orders for each argument, and the result shows the same.
    `fn` runs about a dozen times for each, and must give the same number whenever it gets the same
    arguments.
    """
    positions, shared = arguments.positions(argnums), items(replicated)
    objective = arguments.check_objective(objective)
    options = _options("check", objective, shared, args)
    group, invocation = _invocation(comm, fn, args, {}, positions, shared, has_aux)
    result = checking.check(group, invocation, objective, options)
    if group.rank == 0:
        print(result, flush=True)
    return result


def adjoint_source(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    objective: Objective = None,
    replicated: Replicated = (),
    comm: MPI.Comm | None = None,
) -> AdjointSource:
    """Print the adjoint as a module that needs only NumPy and mpi4py.

    The options are those of `grad`.

    The module defines `value_and_grad(*args)`, for as many ranks and for arguments of the same
    shapes. `str()` of the result is its text, and `.save(path)` writes it with its large constants.
    """
    from mpiad.printer import (
        calling,  # libcst is slow to import, and JAX programs do not need it otherwise.
    )

    positions, shared = arguments.positions(argnums), items(replicated)
    objective = arguments.check_objective(objective)
    options = _options("adjoint_source", objective, shared, args)
    group, invocation = _invocation(comm, fn, args, {}, positions, shared)
    return calling.of_call(group, invocation, isinstance(argnums, Sequence), objective, options)


def verify(
    fn: Callable[..., Any],
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    runs: int | None = None,
    comm: MPI.Comm | None = None,
) -> Report:
    """Find the requests of `fn(*args)` and of its adjoint that would hang.

    Every rank gets the same report.

    The messages go through a model and not through MPI. A traced function is only read. Any other
    runs once, and again for each other way in which its wildcards could match.

    Args:
        argnums: The arguments that the adjoint is for. By default, all that hold only inexact
            arrays and floats.
        runs: The most runs to explore, however long they take. By default, 1,000 or as many as take
            20 seconds.
    """
    from mpiad.verifier import live  # Not at the top: few programs need it.

    if runs is not None and (not isinstance(runs, int) or runs < 1):
        raise Error(located(f"runs must be a number of runs, 1 or more, and is {runs!r}."))
    positions = live.inexact_arguments(args) if argnums is None else arguments.positions(argnums)
    group, invocation = _invocation(comm, fn, args, {}, positions)
    return live.verify(group, communicators.or_world(comm), invocation, Budget.of(runs))


def _invocation(comm: MPI.Comm | None, fn: Any, *described: Any) -> tuple[Group, Invocation]:
    arguments.refuse_transformations()
    group = Group.of(comm)
    with group.together():
        _check_callable(fn)
        invocation = Invocation.of(fn, *described)
    return group, invocation


def _options(
    call: str, objective: Objective, shared: Sequence[Item] | None, args: Sequence[Any]
) -> dict[str, Any]:
    """What the ranks must agree on, under the names that an error gives it."""
    replicated = shared and {
        item + len(args) * (item < 0) if isinstance(item, int) else item for item in shared
    }
    return {"the call": call, "objective=": objective, "replicated=": replicated}


def _as_arguments(primals: Any) -> Sequence[Any]:
    if not isinstance(primals, tuple | list):
        raise Error(
            located(
                "primals and tangents are tuples with an entry for each argument. Write (x,) and"
                " (v,)."
            )
        )
    return primals


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise Error(
            located(f"Expected a function, and got a {type(fn).__name__}. Write mpiad.grad(fn)(x).")
        )
