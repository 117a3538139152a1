"""`mpiad.register`: rules that the user gives."""

import copy
import ctypes
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from numpy import ndarray

from mpiad import compat
from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.signatures import give_up
from mpiad.capture.instrument import sources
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

_ROUNDINGS = 100
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# The modules whose functions need no watching: `register`, and those that stand in the place of
# others.
_RECORDING_THEMSELVES = (__name__, "mpiad.capture.solvers.implicit", "mpiad.capture.scipy.stepping")


class _Rule(NamedTuple):
    function: Any  # Kept alive, since it is known by its identity.
    handler: Handler


RULES: dict[Hashable, _Rule] = {}


def register(
    function: Callable[..., Any],
    jax_version: Callable[..., Any] | None = None,
    *,
    adjoint: Callable[..., Any] | None = None,
    reads_only: bool = False,
) -> None:
    """Give the recorder a rule for a function, which may be a library's or your own.

    Not collective. Pass one of:

    Args:
        jax_version: Takes the same arguments and computes the same result with JAX. Its derivative
            is used.
        adjoint: `adjoint(result_bar, result, *args)` returns a tuple with the cotangent of each
            positional argument. It is written with NumPy, and both it and the function may
            communicate.
        reads_only: Declares that the function changes no argument and keeps nothing for later.
    """
    if not callable(function):
        raise Error(
            located(
                f"mpiad.register takes a function, not a {type(function).__name__}. Do not call it."
            )
        )
    if [jax_version is not None, adjoint is not None, reads_only is True].count(True) != 1:
        forms = (
            "mpiad.register(function, jax_version), (function, adjoint=...) or (function,"
            " reads_only=True)"
        )
        raise Error(located(f"Write either {forms}."))
    if adjoint is not None and not callable(adjoint):
        raise Error(
            located(
                f"adjoint must be a function written with NumPy, not a {type(adjoint).__name__}."
            )
        )
    if jax_version is not None and not callable(jax_version):
        raise Error(
            located(
                "jax_version must be a function written with JAX, not a"
                f" {type(jax_version).__name__}."
            )
        )
    if unknown.package_of(function) in ("mpi4py", "mpiad"):
        raise Error(
            located(
                "MPI calls and mpiad's own functions cannot be registered: their rules are fixed."
            )
        )
    handler = functools.partial(adjoints.call_with_adjoint, adjoint) if adjoint else _read
    RULES[_key(function)] = _Rule(
        function, functools.partial(_stand_in, jax_version) if jax_version else handler
    )


def _key(function: Any) -> Hashable:
    """Looking up a method or a C function may make a new object each time."""
    if isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return "address", ctypes.cast(function, ctypes.c_void_p).value
    if isinstance(function, _METHODS):
        return id(function.__self__), (
            id(function.__func__) if type(function) is types.MethodType else function.__name__
        )
    return id(function)


def is_registered(function: Any) -> bool:
    return bool(RULES) and _key(function) in RULES


def find_handler(function: Any) -> Handler | None:
    if rule := RULES.get(_key(function)) if RULES else None:
        return rule.handler
    is_own = (
        type(function) is types.FunctionType
        and function.__globals__.get("__name__") in _RECORDING_THEMSELVES
    )
    return (lambda _, call: call.run()) if is_own else None


class _Arguments:
    """The arrays that a call is given.

    If it is the user's own function, what it calls may mark them as lost.
    """

    def __init__(self, session: Session, call: Call) -> None:
        self._session = session
        self._before = unknown.snapshots(jax.tree.leaves((call.args, list(call.kwargs.values()))))
        self._values = [
            session.operand(a) if a.dtype in TRACKED_DTYPES else None for a, _ in self._before
        ]
        self._causes = [session.shadow.cause(array) for array, _ in self._before]

    def restore(self) -> list[ndarray]:
        """Returns those that have changed."""
        changed, shadow = unknown.changed(self._before), self._session.shadow
        for (array, _), value, cause in zip(self._before, self._values, self._causes):
            if (
                value
                and shadow.cause(array) is not cause
                and not any(np.may_share_memory(array, c) for c in changed)
            ):
                self._session.assign(array, value)
        return changed


def _read(session: Session, call: Call) -> Any:
    owner = [getattr(call.function, "__self__", None), *captured(call.function)]
    causes, name = session.causes([*call.things, *owner]), unknown.name_of(call.function)
    if not causes:
        return call.run()
    arguments = _Arguments(session, call)
    result = unknown.follow(session, call, name, extra=causes)
    for array in arguments.restore():
        session.lose(
            array,
            causes,
            f"{name} has written to it, though it is registered with reads_only=True.",
        )
    return result


class _Traced:
    """A JAX version as it is now.

    It is traced for every call, since it may read variables that have changed.
    """

    def __init__(self, program: compat.Program) -> None:
        self.program = program
        self._key = str(program.jaxpr), _numbers(program)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Traced) and self._key == other._key


def _numbers(program: compat.Program) -> Hashable:
    """Those that the text of a jaxpr rounds or leaves out."""
    equations = program.jaxpr.eqns
    atoms = [*program.jaxpr.outvars, *(atom for equation in equations for atom in equation.invars)]
    arrays = [*program.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))]
    inner = [_numbers(sub) for equation in equations for sub in compat.sub_programs(equation)]
    return *(np.asarray(array).tobytes() for array in arrays), *inner


def _replay(*operands: Any, traced: _Traced) -> list[Any]:
    return compat.run(traced.program, *operands)


@functools.lru_cache(maxsize=256)
def _compiled(traced: _Traced) -> Callable[..., Any]:
    return jax.jit(functools.partial(_replay, traced=traced))


def _is_operand(thing: Any) -> bool:
    return type(thing) in SCALAR_TYPES or (type(thing) in ARRAY_TYPES and is_representable(thing))


def _flatten(
    session: Session, thing: Any, found: list[Any], others: list[Any]
) -> Callable[[list[Any]], Any]:
    """Adds the arrays and floats in `thing` to `found`.

    Returns a function that makes it again around stand-ins.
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

    def rebuild(stand_ins: list[Any]) -> Any:
        twin = copy.copy(thing)
        vars(twin).update({name: field(stand_ins) for name, field in fields.items()})
        return twin

    return rebuild


def _stand_in(jax_version: Callable[..., Any], session: Session, call: Call) -> Any:
    function, name = call.function, unknown.name_of(call.function)
    args, kwargs = call.args, dict(call.kwargs)
    outs = (
        [kwargs.pop("out", None), *args[function.nin :]] if isinstance(function, np.ufunc) else []
    )
    args = args[: function.nin] if isinstance(function, np.ufunc) else args
    found: list[Any] = []
    others = [
        getattr(function, "__self__", None),
        *captured(getattr(function, "__func__", function)),
    ]
    others += [jax_version, function if not inspect.isroutine(function) else None]
    rebuild = _flatten(session, (args, kwargs), found, others)
    hidden = session.causes(others)
    if is_users := sources.is_instrumented(getattr(function, "__func__", function)):
        reached = (
            x for x in Footprint(function, *others).things if not any(x is thing for thing in found)
        )
        hidden = [*hidden, *filter(None, map(session.shadow.cause, reached))]
    if not hidden and not session.touches(*found, *outs):
        return call.run()
    operands, inputs = (
        [session.operand(thing) for thing in found],
        [np.array(thing) for thing in found],
    )
    causes, reason = (
        [*operands, *hidden],
        f"{name} has written to it, while its JAX version stands only for its result.",
    )
    result = (_run_unrecorded if is_users else _run_watched)(session, call, causes, reason)
    if hidden:
        why = (
            f"{name} can reach active data that is not among its arguments, where its JAX version"
            " cannot see it."
        )
        return give_up(session, call, _separate(result, [], outs), causes, why)

    def flat(*stand_ins: Any) -> list[Any]:
        args, kwargs = rebuild(list(stand_ins))
        return [jax.numpy.asarray(leaf) for leaf in jax.tree.leaves(jax_version(*args, **kwargs))]

    result = result if is_users else _separate(result, found, outs)
    results = jax.tree.leaves(result)
    with tape_ops.numpy_semantics():
        try:
            program = compat.trace(
                flat, *(jax.ShapeDtypeStruct(*value.type) for value in operands)
            )[0]
            traced, consts = (
                _Traced(compat.with_consts_as_inputs(program)),
                list(map(np.asarray, program.consts)),
            )
            problem = _difference(
                results, [np.asarray(x) for x in _compiled(traced)(*inputs, *consts)], inputs
            )
        except Exception as error:  # The other ranks must reach the point where errors are raised.
            problem = f"raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    if problem:
        text = (
            f"The JAX version that is registered for {name} {problem}\nIt must take the same"
            " arguments and compute "
        )
        text += "the same result with jax.numpy."
        session.refuse(call, causes, text.replace("{", "{{").replace("}", "}}"))
        return result
    all_operands: list[Value] = [*operands, *map(session.tape.constant, consts)]
    node = session.tape.add(Op.of(_replay, traced=traced), all_operands, *map(type_of, results))
    for item, value in zip(results, node.outputs):
        session.assign(item, value)
    return result


def _run_watched(session: Session, call: Call, causes: list[Value], reason: str) -> Any:
    arguments, result = _Arguments(session, call), call.run()
    session.tape.site = call.site
    for array in arguments.restore():
        session.lose(array, causes, reason)
    return result


def _run_unrecorded(session: Session, call: Call, causes: list[Value], reason: str) -> Any:
    """The user's own code would be recorded otherwise, with all that made a rule necessary."""
    run = Unrecorded(session, call)
    result = jax.tree.map(
        lambda leaf: run.separate(leaf, None) if is_inexact(leaf) else leaf, run.result
    )
    run.lose_the_rest(causes, reason)
    return result


def _separate(result: Any, given: list[Any], outs: list[Any]) -> Any:
    """The result with numbers and arrays of its own, whose derivatives can be set without changing
    another's.
    """

    def own(leaf: Any) -> Any:
        if type(leaf) in SCALAR_TYPES:
            return fresh(leaf)
        if type(leaf) is not ndarray or any(leaf is out for out in jax.tree.leaves(outs)):
            return leaf
        return leaf.copy() if any(np.may_share_memory(leaf, thing) for thing in given) else leaf

    return jax.tree.map(own, result)


def _difference(results: list[Any], computed: list[ndarray], inputs: list[ndarray]) -> str:
    if not all(map(is_representable, results)):
        return "cannot stand for a result that is not made of numbers and arrays."
    if (shapes := [x.shape for x in computed]) != (wanted := [np.shape(x) for x in results]):
        return f"returns results of the shapes {shapes}, and the function {wanted}."
    inexact = [x for x in (*inputs, *map(np.asarray, results)) if x.dtype in TRACKED_DTYPES]
    epsilon = max((float(np.finfo(x.dtype).eps) for x in inexact), default=0.0)
    # A result that is nearly zero may be what is left of terms as large as the arguments.
    noise = (
        _ROUNDINGS
        * epsilon
        * max((_size(x) for x in inputs if x.dtype in TRACKED_DTYPES), default=0.0)
    )
    for real, theirs in zip(map(np.asarray, results), computed):
        is_close = np.isclose(
            theirs, real, 0, np.sqrt(epsilon) * _size(real) + noise, equal_nan=True
        )
        if not is_close.all():
            return (
                f"gives {theirs[~is_close][0].item()!r} where the function gives"
                f" {real[~is_close][0].item()!r}."
            )
    return ""


def _size(x: ndarray) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))
