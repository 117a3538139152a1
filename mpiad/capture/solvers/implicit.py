"""`mpiad.implicit`: a solver runs unrecorded, and its residual is recorded once, at the solution.

A call leaves three things on the tape. The *anchor* is a node that is active if anything that the
solver or the residual reads is. The solver's node takes the anchor and gives the unknowns. Behind
it stands the residual, recorded on copies of the unknowns, with the arguments put back as they were
before the call. `linking` later turns the residual into a chain of its own, on which the solver's
block solves the adjoint system.
"""

import contextlib
import functools
import inspect
import operator
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from numpy import ndarray

from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.session import Call, Session, fresh, type_of
from mpiad.capture.solvers import nodes
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.switching import current, paused, watched
from mpiad.capture.solvers.unrecorded import (
    Inexact,
    Unrecorded,
    always_active,
    by_position,
    is_inexact,
)
from mpiad.errors import Error, located, user_site
from mpiad.execute.solvers import Solution
from mpiad.runtime import communicators
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Op, Value
from mpiad.typing import PyTree, UserFunction

P = ParamSpec("P")
R = TypeVar("R")

_TOLERANCE, _TOLERANCE_IN_SINGLE_PRECISION = 1e-4, 1e-2
_COLLECTIVES = re.compile(r"(?i)i?(all)?(reduce|gatherv?)$|i?(bcast|scatterv?|alltoallv?|barrier)$")
_NEEDS_BLOCKS = (
    "{} has an implicit derivative, which cannot be printed or verified.\n"
    "To print or verify the adjoint of its iterations, take mpiad.implicit off it."
)
_LEFT_BEHIND = (
    "{} runs unrecorded, and may have written to it or made it. "
    "Only its solution has a derivative.\n"
    "Compute this outside the solver, or again in the residual, "
    "from the solver's result and arguments."
)
_NO_RESULT = (
    "{} returns None. If it works in place, have it return its solution, "
    "or tell mpiad.implicit where that is:\n"
    "unknowns=lambda result, *args: args[0]."
)
_NOT_A_RESULT = (
    "{} returns a {}, which mpiad cannot take apart. Return arrays, alone or in tuples, "
    "lists and dicts, or tell\n"
    "mpiad.implicit where the solution is: unknowns=lambda result, *args: result.x."
)
_NOT_A_SOLVER = (
    "Write @mpiad.implicit(residual) above the solver, or mpiad.implicit(residual)(solver)."
)
_WRONG_PARAMETERS = (
    "{} must take the solver's result and then the solver's arguments, and takes others."
)
_WHICH_RANKS = (
    "mpiad cannot see which ranks solve this system together. "
    "Give mpiad.implicit their communicator as comm=, which\n"
    "is MPI.COMM_SELF if each rank solves alone."
)


class Equation(NamedTuple):
    """What a call solves. The functions are bound to its arguments."""

    residual: Callable[[PyTree], PyTree]
    unknowns: Callable[[PyTree], PyTree] | None = None
    transposed: Callable[[PyTree, PyTree], PyTree] | None = None
    tolerance: float | None = None
    comm: MPI.Intracomm | None = None
    is_krylov: bool = False  # As in a `Solution`.
    start: Sequence[Value] = ()  # A Krylov solver's first guess, if it is tracked.


def implicit(
    residual: UserFunction,
    *,
    unknowns: UserFunction | None = None,
    transposed: UserFunction | None = None,
    tol: float | None = None,
    comm: MPI.Comm | None = None,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give a solver its exact derivative, from the equation that it solves.

    This says that `u = solver(*args)` satisfies `residual(u, *args) == 0`. The solver then runs
    unrecorded, and only the residual is recorded. Outside a gradient it is just the solver. For a
    solver that you cannot edit, write `solver = mpiad.implicit(residual)(solver)`.

    Args:
        residual: Returns arrays like `u`, or like `u` without its ghost cells. It gets a copy of
            `u`, and arrays among the arguments as they were before the call. It may communicate.
            For a fixed point, return `u - step(u)`.
        unknowns: `unknowns(result, *args)` returns `u`, if that is not the result itself. For a
            solver that works in place, it returns the arrays that were overwritten.
        transposed: `transposed(b, u, *args)` solves `J.T @ x = b`, where `J` is the residual's
            Jacobian in `u`. A rough solution will do, as a preconditioner's does: it only speeds up
            the adjoint solve.
        tol: It is an error if the solver leaves a larger relative residual. By default 1e-4, or
            1e-2 in float32.
        comm: The ranks that solve one system. By default, those that the residual's messages
            connect.

    Returns:
        A decorator for the solver.

    Example:
        >>> @mpiad.implicit(lambda u, a: u**2 - a)
        ... def root(a):
        ...     u = np.ones_like(a)
        ...     for _ in range(30):
        ...         u = (u + a / u) / 2
        ...     return u
        >>> gradient = mpiad.grad(lambda a: comm.allreduce(root(a).sum()))
        >>> assert np.allclose(gradient(x), 0.5 / np.sqrt(x))
    """
    functions = {"residual": residual, "unknowns": unknowns, "transposed": transposed}
    for name, function in functions.items():
        if not callable(function) and (function is not None or name == "residual"):
            kind = type(function).__name__
            raise Error(located(f"mpiad.implicit takes a function as {name}, and got a {kind}."))
    if tol is not None and not (isinstance(tol, int | float | np.floating) and tol > 0):
        raise Error(located(f"tol must be a positive number, such as 1e-4, and is {tol!r}."))
    ranks = None if comm is None else communicators.checked(comm)

    def decorate(solver: Callable[P, R]) -> Callable[P, R]:
        if not callable(solver):
            raise Error(located(_NOT_A_SOLVER))

        @functools.wraps(solver, updated=())
        def solved(*args: P.args, **kwargs: P.kwargs) -> Any:
            session = current()
            if session is None or threading.get_ident() != session.thread:
                return solver(*args, **kwargs)
            call = Call(solver, args, kwargs, user_site())
            given = by_position(call)
            equation = Equation(
                _bound(residual, given, 1),
                unknowns and _bound(unknowns, given, 1),
                transposed and _bound(transposed, _as_they_are_now(given), 2),
                tol,
                ranks,
            )
            return record(session, call, Unrecorded(session, call, residual), equation)

        return solved

    return decorate


def _as_they_are_now(call: Call) -> Call:
    """The call with copies of its arrays, which the solver or the program may overwrite."""

    def copied(thing: object) -> object:
        return thing.copy() if type(thing) is ndarray else thing

    kwargs = {name: copied(thing) for name, thing in call.kwargs.items()}
    return call._replace(args=tuple(map(copied, call.args)), kwargs=kwargs)


def _bound(function: UserFunction, call: Call, count: int) -> UserFunction:
    """Bind a function to the solver's arguments, leaving its `count` leading parameters open.

    A function from a class body has `self` before those, as a method would.
    """
    args = call.args
    kwargs = call.kwargs
    ahead = 0
    with contextlib.suppress(ValueError):  # It may have no signature.
        signature = inspect.signature(function)
        ahead = int(next(iter(signature.parameters), "") == "self")
        wanted = list(signature.parameters.values())[ahead + count :]
        for args, kwargs in _selections(call, wanted, ahead):
            with contextlib.suppress(TypeError):
                signature.bind(*[None] * count, *args, **kwargs)
                break
        else:
            described = f"{name_of(function)}{signature}"
            raise Error(located(_WRONG_PARAMETERS.format(described), call.site))
    return lambda *first: watched(call, function)(*args[:ahead], *first, *args[ahead:], **kwargs)


def _selections(
    call: Call, wanted: list[inspect.Parameter], ahead: int
) -> Iterator[tuple[tuple[object, ...], dict[str, object]]]:
    """The sets of the solver's arguments to offer to a function, best first.

    They are all that were given, then the defaults too, then those that the function names in
    `wanted`, and then as many of the first as it needs.
    """
    yield call.args, call.kwargs
    with contextlib.suppress(TypeError, ValueError):
        complete = inspect.signature(call.function).bind(*call.args, **call.kwargs)
        complete.apply_defaults()
        yield complete.args, complete.kwargs
        given = complete.arguments
        yield call.args[:ahead], {x.name: given[x.name] for x in wanted if x.name in given}
    yield call.args[: ahead + sum(x.default is x.empty for x in wanted)], {}


def record(session: Session, call: Call, run: Unrecorded, equation: Equation) -> Any:
    """Give a derivative to the result of a solver that has just run, and return that result."""
    tape = session.tape
    calls = nodes.calls_of(session)
    name = name_of(call.function)
    with paused():
        found = equation.unknowns(run.result) if equation.unknowns else run.result
    result, structure, leaves = _taken_apart(
        call, run, found, is_in_place=equation.unknowns is not None
    )
    u = list(filter(is_inexact, leaves))
    solved, copies = list(map(np.array, u)), list(map(_copied, u))

    # The solution is active if anything that the solver or the residual reads is. The inputs are
    # completed below.
    anchor = tape.add(Op(tape_ops.dependence), list(run.causes), nodes.BOOLEAN)
    node = Node(
        Op(tape_ops.dependence), anchor.outputs, [Value(type_of(leaf)) for leaf in u], call.site
    )
    if not session.allows_implicit:
        tape.refuse(anchor.outputs[0], _NEEDS_BLOCKS.format(name))
    session.unguardable(anchor.outputs)

    def record_residual() -> None:
        tape.settle()
        tape.entries.append(node)  # Behind what the solver has lost, which the residual may read.
        start = tape.position()
        messages = len(session.log.messages)
        customs = len(calls.customs)
        for copy, value in zip(copies, node.outputs):
            session.assign(copy, value)
        calls.depth += 1
        try:
            r = _leaves_of_residual(call, equation.residual(_rebuilt(structure, leaves, copies)))
        finally:
            calls.depth -= 1
        tape.site = call.site
        outputs = list(map(session.operand, (*r, *copies)))
        span = slice(start, tape.position())
        inner = [item for item in nodes.entries_in(tape, span) if isinstance(item, Node)]
        anchor.inputs = [*run.causes, *(value for item in inner for value in item.outputs)]
        members = _members(call, equation, calls_unrecorded=len(calls.customs) > customs)
        # An entry with no equation on this rank may have come from another. And ranks that are
        # named wait for all.
        is_tracked = all(value.data is None for value in outputs[: len(r)])
        is_square = is_tracked and sum(map(np.size, r)) == sum(map(np.size, u))
        if not is_square or len(members) > 1 or equation.transposed:
            anchor.inputs.append(always_active())
        changes = [np.ravel(np.subtract(after, x)) for after, x in zip(copies, solved)]
        gaps = np.concatenate([np.zeros(0), *changes])
        transposed = equation.transposed and _on_leaves(
            equation.transposed, structure, _without(leaves), solved
        )
        solution = Solution(
            call.site,
            solved,
            list(map(np.array, r)),
            gaps if gaps.any() else None,
            equation.tolerance or _default_tolerance([*u, *r]),
            transposed,
            equation.is_krylov,
        )
        solve = nodes.Solve(
            node,
            solution,
            depth=calls.depth,
            entries=span,
            messages=session.log.messages[messages:],
            outputs=outputs,
            causes=run.causes,
            start=list(equation.start),
            members=members,
        )
        calls.solves.append(solve)

    run.lose_the_rest(list(anchor.outputs), _LEFT_BEHIND.format(name), record_residual)
    for leaf, value in zip(u, node.outputs):
        session.assign(leaf, value)
    return result


def _taken_apart(
    call: Call, run: Unrecorded, found: PyTree, is_in_place: bool
) -> tuple[object, PyTreeDef, list[Any]]:
    """The result for the program, and the structure and the leaves of the unknowns."""
    name = name_of(call.function)
    leaves, structure = jax.tree.flatten(found)
    if found is None and not is_in_place and run.has_written:
        raise Error(located(_NO_RESULT.format(name), call.site))
    for leaf in leaves:
        if not is_inexact(leaf) and any(map(is_inexact, Footprint(None, leaf).things)):
            raise Error(located(_NOT_A_RESULT.format(name, type(leaf).__name__), call.site))
    own = [
        run.separate(leaf, run.result, is_in_place) if is_inexact(leaf) else leaf for leaf in leaves
    ]
    if all(map(operator.is_, own, leaves)):
        return run.result, structure, own
    replaced = dict(zip(map(id, leaves), own))
    if is_in_place:
        result = jax.tree.map(lambda x: replaced.get(id(x), x), run.result)
    else:
        result = jax.tree.unflatten(structure, own)
    return result, structure, own


def _leaves_of_residual(call: Call, residual: PyTree) -> list[Inexact]:
    """The residual's arrays and floats. A list of numbers stays a list of leaves."""
    leaves = jax.tree.leaves(residual)
    for leaf in leaves:
        if not is_inexact(leaf) and not isinstance(leaf, int):
            kind = type(leaf).__name__
            text = f"The residual must return floats or arrays of them, and returns a {kind}."
            raise Error(located(text, call.site))
    return [float(leaf) if isinstance(leaf, int) else leaf for leaf in leaves]


def _members(call: Call, equation: Equation, calls_unrecorded: bool) -> tuple[int, ...]:
    """The ranks that must keep in step because of messages that are not recorded."""
    if equation.comm:
        return communicators.members(equation.comm)
    footprint = Footprint(None, equation.transposed)
    comms = footprint.comms if any(map(_COLLECTIVES.match, footprint.names)) else []
    if len(comms) > 1 or (calls_unrecorded and MPI.COMM_WORLD.size > 1):
        raise Error(located(_WHICH_RANKS, call.site))
    return communicators.members(comms[0]) if comms else ()


def _default_tolerance(arrays: list[Inexact]) -> float:
    is_double = all(np.finfo(type_of(x)[1]).bits == 64 for x in arrays)
    return _TOLERANCE if is_double else _TOLERANCE_IN_SINGLE_PRECISION


def _copied(leaf: Inexact) -> Inexact:
    return leaf.copy("K") if isinstance(leaf, ndarray) else fresh(leaf)


def _without(leaves: list[object]) -> list[object]:
    """The leaves with an empty array in place of each of the program's, which are not kept."""
    return [
        (leaf if type(leaf) in SCALAR_TYPES else np.zeros(0)) if is_inexact(leaf) else leaf
        for leaf in leaves
    ]


def _rebuilt(structure: PyTreeDef, leaves: list[object], inexact: Sequence[Inexact]) -> PyTree:
    """The unknowns, with other inexact leaves."""
    remaining = iter(inexact)
    return structure.unflatten([next(remaining) if is_inexact(leaf) else leaf for leaf in leaves])


def _on_leaves(
    transposed: Callable[[PyTree, PyTree], PyTree],
    structure: PyTreeDef,
    leaves: list[object],
    u: list[ndarray],
) -> Callable[[list[ndarray]], list[Any]]:
    """The user's `transposed` at the solution `u`, as a function from leaves to leaves."""

    def like_the_result(arrays: list[ndarray]) -> PyTree:
        return _rebuilt(structure, leaves, [x.copy() if x.ndim else x[()] for x in arrays])

    def solve(b: list[ndarray]) -> list[Any]:
        x = transposed(like_the_result(b), like_the_result(u))
        return list(filter(is_inexact, jax.tree.leaves(x)))

    return solve
