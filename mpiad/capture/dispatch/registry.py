"""`mpiad.register`: rules that the user gives.

A function with an adjoint is left to `solvers.adjoints`. One that only reads is run and watched.
One with a JAX version is run for real, and the version is traced on the same arguments, compared
with the real result, and put on the tape as one node.
"""

import copy
import ctypes
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend.core import Literal
from numpy import ndarray

from mpiad import compat
from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.handler_tools import give_up
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.dispatch.packages import name_of, package_of
from mpiad.capture.instrument import sources
from mpiad.capture.jax.programs import difference
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.memory.reach import captured
from mpiad.capture.session import (
    ARRAY_TYPES,
    Call,
    Handler,
    Session,
    fresh,
    is_representable,
    type_of,
)
from mpiad.capture.solvers import adjoints
from mpiad.capture.solvers.footprint import Footprint
from mpiad.capture.solvers.unrecorded import Unrecorded, is_inexact
from mpiad.errors import Error, located
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op, Value
from mpiad.typing import PyTree, UserFunction

_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# The modules whose functions need no watching: `register`, and those that stand in the place of
# others.
_RECORDING_THEMSELVES = (
    __name__,
    "mpiad.capture.solvers.implicit",
    "mpiad.capture.scipy.lsoda",
    "mpiad.capture.scipy.stepping",
)


_FORMS = (
    "Write either mpiad.register(function, jax_version), (function, adjoint=...) or (function, "
    "reads_only=True)."
)
_WRONG_VERSION = (
    "The JAX version that is registered for {} {}\n"
    "It must take the same arguments and compute the same result with jax.numpy."
)
_WRITTEN = "{} has written to it, while its JAX version stands only for its result."
_HIDDEN = (
    "{} can reach active data that is not among its arguments, where its JAX version cannot see it."
)

# Makes an argument again, with stand-ins for its arrays and floats.
_Rebuild: TypeAlias = Callable[[Sequence[jax.Array]], PyTree]


class _Registered(NamedTuple):
    function: UserFunction  # Kept alive, since it is known by its identity.
    handler: Handler


RULES: dict[Hashable, _Registered] = {}  # A rule lasts until the function is registered again.


def register(
    function: UserFunction,
    jax_version: UserFunction | None = None,
    *,
    adjoint: UserFunction | None = None,
    reads_only: bool = False,
) -> None:
    """Give the recorder a rule for a function, which may be a library's or your own.

    Not collective. Pass one of `jax_version`, `adjoint` and `reads_only`.

    Args:
        function: Any callable but an MPI call.
        jax_version: Takes the same arguments and computes the same result with JAX. Its derivative
            is used.
        adjoint: `adjoint(result_bar, result, *args)` returns a tuple with the cotangent of each
            positional argument. It is written with NumPy, and both it and the function may
            communicate.
        reads_only: Declares that the function changes no argument and keeps nothing for later.

    Returns:
        None. The rule holds for the rest of the process.

    Example:
        >>> def cube(x):
        ...     return x**3
        >>> mpiad.register(cube, adjoint=lambda y_bar, y, x: (3 * x**2 * y_bar,))
        >>> gradient = mpiad.grad(lambda x: comm.allreduce(cube(x).sum()))
        >>> assert np.allclose(gradient(x), 3 * x**2)
    """
    if problem := _misuse(function, jax_version, adjoint, reads_only):
        raise Error(located(problem))
    handler: Handler = _read
    if jax_version:
        handler = functools.partial(_stand_in, jax_version)
    elif adjoint:
        handler = functools.partial(adjoints.call_with_adjoint, adjoint)
    RULES[_key(function)] = _Registered(function, handler)


def _misuse(function: object, jax_version: object, adjoint: object, reads_only: object) -> str:
    """What is wrong with the arguments of `register`, if anything."""
    if not callable(function):
        return f"mpiad.register takes a function, not a {type(function).__name__}. Do not call it."
    if [jax_version is not None, adjoint is not None, reads_only is True].count(True) != 1:
        return _FORMS
    if adjoint is not None and not callable(adjoint):
        return f"adjoint must be a function written with NumPy, not a {type(adjoint).__name__}."
    if jax_version is not None and not callable(jax_version):
        kind = type(jax_version).__name__
        return f"jax_version must be a function written with JAX, not a {kind}."
    if package_of(function) in ("mpi4py", "mpiad"):
        return "MPI calls and mpiad's own functions cannot be registered: their rules are fixed."
    return ""


def _key(function: Any) -> Hashable:
    """What identifies a function. Looking up a method or a C function may make a new object."""
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return "address", ctypes.cast(function, ctypes.c_void_p).value
    if isinstance(function, _METHODS):
        return id(function.__self__), (
            id(function.__func__) if type(function) is types.MethodType else function.__name__
        )
    return id(function)


def is_registered(function: object) -> bool:
    return bool(RULES) and _key(function) in RULES


def find_handler(function: object) -> Handler | None:
    if rule := RULES.get(_key(function)) if RULES else None:
        return rule.handler
    is_own = (
        type(function) is types.FunctionType
        and function.__globals__.get("__name__") in _RECORDING_THEMSELVES
    )
    return (lambda _, call: call.run()) if is_own else None


class _WatchedArrays:
    """The arrays that a call is given, with their contents and values from before it runs.

    If the function is the user's own, what it calls may mark them as lost though it only reads
    them.
    """

    def __init__(self, session: Session, call: Call) -> None:
        self._session = session
        self._before = unknown.snapshots(jax.tree.leaves((call.args, list(call.kwargs.values()))))
        self._values = [
            session.operand(a) if a.dtype in TRACKED_DTYPES else None for a, _ in self._before
        ]
        self._causes = [session.shadow.cause(array) for array, _ in self._before]

    def restore(self) -> list[ndarray]:
        """Give the unchanged arrays their values back, and return the changed ones."""
        changed = unknown.changed(self._before)
        shadow = self._session.shadow
        for (array, _), value, cause in zip(self._before, self._values, self._causes):
            if not value or shadow.cause(array) is cause:
                continue
            if not any(np.may_share_memory(array, other) for other in changed):
                self._session.assign(array, value)
        return changed


def _read(session: Session, call: Call) -> object:
    """The handler of a function that is registered with `reads_only`."""
    owner = [getattr(call.function, "__self__", None), *captured(call.function)]
    causes = session.causes([*call.things, *owner])
    name = name_of(call.function)
    if not causes:
        return call.run()
    arguments = _WatchedArrays(session, call)
    result = follow(session, call, name, extra=causes)
    reason = f"{name} has written to it, though it is registered with reads_only=True."
    for array in arguments.restore():
        session.lose(array, causes, reason)
    return result


class _Traced:
    """A trace of a JAX version, equal to any other that computes the same.

    The version is traced for every call, since it may read variables that have changed.
    """

    def __init__(self, program: compat.Program) -> None:
        self.program = program
        self._key = str(program.jaxpr), _numbers(program)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and self._key == other._key


def _numbers(program: compat.Program) -> Hashable:
    """The bytes of a program's constants, which the text of its jaxpr rounds or leaves out."""
    equations = program.jaxpr.eqns
    atoms = [*program.jaxpr.outvars, *(atom for equation in equations for atom in equation.invars)]
    arrays = [*program.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))]
    inner = [_numbers(sub) for equation in equations for sub in compat.sub_programs(equation)]
    return *(np.asarray(array).tobytes() for array in arrays), *inner


def _replay(*operands: jax.Array, traced: _Traced) -> list[jax.Array]:
    return compat.run(traced.program, *operands)


@functools.lru_cache(maxsize=256)
def _compiled(traced: _Traced) -> Callable[..., list[jax.Array]]:
    return jax.jit(functools.partial(_replay, traced=traced))


def _is_operand(thing: Any) -> bool:
    return type(thing) in SCALAR_TYPES or (type(thing) in ARRAY_TYPES and is_representable(thing))


def _flatten(
    session: Session, thing: object, found: list[object], others: list[object]
) -> _Rebuild:
    """Add the arrays and floats in `thing` to `found`, and all else to `others`.

    Returns a function that makes the thing again around stand-ins. A plain object is copied, with
    stand-ins for its attributes.
    """
    if _is_operand(thing):
        position = len(found)
        found.append(thing)
        return lambda stand_ins: stand_ins[position]
    leaves, structure = jax.tree.flatten(thing, is_leaf=lambda part: part is not thing)
    if not (len(leaves) == 1 and leaves[0] is thing):
        parts = [_flatten(session, leaf, found, others) for leaf in leaves]
        return lambda stand_ins: jax.tree.unflatten(structure, [part(stand_ins) for part in parts])
    is_plain = hasattr(thing, "__dict__") and not inspect.isroutine(thing)
    if (
        not is_plain
        or isinstance(thing, ndarray)
        or session.shadow.cause(thing)
        or not session.touches(thing)
    ):
        others.append(thing)
        return lambda _: thing
    fields = {
        name: _flatten(session, x, found, others)
        for name, x in vars(thing).items()
        if _is_operand(x)
    }
    others += [x for x in vars(thing).values() if not _is_operand(x)]

    def rebuild(stand_ins: Sequence[jax.Array]) -> object:
        twin = copy.copy(thing)
        vars(twin).update({name: field(stand_ins) for name, field in fields.items()})
        return twin

    return rebuild


def _stand_in(jax_version: UserFunction, session: Session, call: Call) -> object:
    """The handler of a function that is registered with a JAX version."""
    function = call.function
    name = name_of(call.function)
    args = call.args
    kwargs = dict(call.kwargs)
    outs: list[object] = []
    if isinstance(function, np.ufunc):
        outs = [kwargs.pop("out", None), *args[function.nin :]]
        args = args[: function.nin]
    unbound = getattr(function, "__func__", function)
    found: list[Any] = []
    others = [getattr(function, "__self__", None), *captured(unbound), jax_version]
    others.append(None if inspect.isroutine(function) else function)
    rebuild = _flatten(session, (args, kwargs), found, others)
    hidden = session.causes(others)
    is_users = sources.is_instrumented(unbound)
    if is_users:
        given = set(map(id, found))
        reached = (x for x in Footprint(function, *others).things if id(x) not in given)
        hidden += filter(None, map(session.shadow.cause, reached))
    if not hidden and not session.touches(*found, *outs):
        return call.run()

    operands = [session.operand(thing) for thing in found]
    inputs = [np.array(thing) for thing in found]
    causes = [*operands, *hidden]
    run = _run_unrecorded if is_users else _run_watched
    result = run(session, call, causes, _WRITTEN.format(name))
    if hidden:
        return give_up(session, call, _separate(result, [], outs), causes, _HIDDEN.format(name))

    def flat(*stand_ins: jax.Array) -> list[jax.Array]:
        args, kwargs = rebuild(stand_ins)
        return [jax.numpy.asarray(leaf) for leaf in jax.tree.leaves(jax_version(*args, **kwargs))]

    result = result if is_users else _separate(result, found, outs)
    results = jax.tree.leaves(result)
    with tape_ops.numpy_semantics():
        try:
            shapes = [jax.ShapeDtypeStruct(*value.type) for value in operands]
            program = compat.trace(flat, *shapes)[0]
            traced = _Traced(compat.with_consts_as_inputs(program))
            consts = list(map(np.asarray, program.consts))
            computed = list(map(np.asarray, _compiled(traced)(*inputs, *consts)))
            problem = difference(results, computed, inputs)
        except Exception as error:  # The other ranks must reach the point where errors are raised.
            first_line = str(error).partition("\n")[0]
            problem = f"raised {type(error).__name__}: {first_line}"
    if problem:
        text = _WRONG_VERSION.format(name, problem)
        session.refuse(call, causes, text.replace("{", "{{").replace("}", "}}"))
        return result
    all_operands: list[Value] = [*operands, *map(session.tape.constant, consts)]
    node = session.tape.add(Op.of(_replay, traced=traced), all_operands, *map(type_of, results))
    for item, value in zip(results, node.outputs):
        session.assign(item, value)
    return result


def _run_watched(session: Session, call: Call, causes: list[Value], reason: str) -> PyTree:
    """Run a library's function, and mark as lost the arguments that it has written to."""
    arguments = _WatchedArrays(session, call)
    result = call.run()
    session.tape.site = call.site
    for array in arguments.restore():
        session.lose(array, causes, reason)
    return result


def _run_unrecorded(session: Session, call: Call, causes: list[Value], reason: str) -> PyTree:
    """Run the user's own function with the recording paused.

    Otherwise its code would be recorded, with all that made a rule necessary.
    """
    run = Unrecorded(session, call)
    result = jax.tree.map(
        lambda leaf: run.separate(leaf, None) if is_inexact(leaf) else leaf, run.result
    )
    run.lose_the_rest(causes, reason)
    return result


def _separate(result: PyTree, given: list[Any], outs: list[object]) -> PyTree:
    """The result with numbers and arrays of its own, whose derivatives can be set by themselves."""

    def own(leaf: object) -> object:
        if type(leaf) in SCALAR_TYPES:
            return fresh(leaf)
        if type(leaf) is not ndarray or any(leaf is out for out in jax.tree.leaves(outs)):
            return leaf
        return leaf.copy() if any(np.may_share_memory(leaf, thing) for thing in given) else leaf

    return jax.tree.map(own, result)
