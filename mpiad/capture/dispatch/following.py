"""Library code that is plain Python on top of NumPy.

Where it has no rule, it is recorded through its source.

The library itself stays as it is, since mpiad and JAX use it too: what runs is an instrumented twin
of a function.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from mpiad.capture.dispatch import unknown
from mpiad.capture.instrument import sources
from mpiad.capture.scipy import stepping
from mpiad.capture.session import Call, Session
from mpiad.trace import tape_ops
from mpiad.trace.tape import Loss, Node, Op

# None of these takes a float apart into integers, as `statistics` does. Where one takes a shortcut
# at a zero, whose derivative is not that of the long way, a handler comes first.
_MODULES = """
    argparse collections dataclasses heapq queue random
    numpy.lib._arraysetops_impl numpy.lib._histograms_impl numpy.lib._index_tricks_impl numpy.lib._polynomial_impl
    numpy.lib._scimath_impl numpy.lib._function_base_impl numpy.matrixlib numpy.polynomial
    scipy._external scipy._lib scipy.integrate._ivp scipy.integrate._quadrature scipy.interpolate._cubic
    scipy.interpolate._interpolate scipy.interpolate._polyint scipy.signal._arraytools
    scipy.signal._signaltools scipy.sparse._sputils
    scipy.sparse.linalg._interface scipy.sparse.linalg._isolve scipy.spatial.distance
    scipy.stats._continuous_distns scipy.stats._distn_infrastructure
"""
_PREFIXES = tuple(f"{module}." for module in _MODULES.split())
_CALLBACKS = (FunctionType, MethodType, functools.partial)
_ALLOCATORS = (object.__new__, dict.__new__)


def is_followed(function: Any) -> bool:
    return type(function) is FunctionType and f"{function.__globals__.get('__name__')}.".startswith(
        _PREFIXES
    )


def run(session: Session, call: Call, watch: Callable[[Any], Any]) -> Any:
    """For a call that has no rule. `watch` gives what to call in place of a function."""
    function: Any = call.function
    if isinstance(function, type):
        is_known = is_followed(function.__init__) or is_followed(function.__new__)  # type: ignore[misc]
        is_plain = function.__new__ in _ALLOCATORS or type(function.__new__) is FunctionType
        if is_known and is_plain and _may_meet_tracked_data(session, call):
            return _blaming(session, call, functools.partial(_construct, function, watch))
    else:
        if type(function).__name__ == "_ArrayFunctionDispatcher":
            function = function.__wrapped__
        if twin := _twin(session, call, function):
            followed = functools.partial(_blaming, session, call, twin)
            return (
                stepping.intercept(session, call, followed)
                if stepping.is_intercepted(function)
                else followed()
            )
    return unknown.call_unknown(session, call)


def special(session: Session, call: Call, method: Any, *args: Any) -> Any:
    """For an operator or a property, which is `method(*args)`.

    NotImplemented if that is not followed.
    """
    twin = _twin(session, call, method)
    return _blaming(session, Call(method, args, {}, call.site), twin) if twin else NotImplemented


def _twin(session: Session, call: Call, function: Any) -> FunctionType | None:
    is_wanted = is_followed(function) and _may_meet_tracked_data(session, call)
    return sources.library_twin(function) if is_wanted else None


def _may_meet_tracked_data(session: Session, call: Call) -> bool:
    """A callback may fetch it from anywhere, and an ODE solver holds one."""
    has_callback = any(
        isinstance(thing, _CALLBACKS) or stepping.is_solver(thing) for thing in call.things
    )
    return has_callback or session.touches(*call.things)


def _construct(cls: Any, watch: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
    made = (
        cls.__new__(cls) if cls.__new__ in _ALLOCATORS else watch(cls.__new__)(cls, *args, **kwargs)
    )
    if isinstance(made, cls):
        watch(type(made).__init__)(made, *args, **kwargs)
    return made


def _blaming(session: Session, call: Call, function: Callable[..., Any]) -> Any:
    """Run the function in place of the call.

    What it records belongs to the user's line, and so does any loss.
    """
    tape = session.tape
    entries, refusals = len(tape.entries), len(tape.refusals)
    result = function(*call.args, **call.kwargs)
    tape.site = call.site
    if sources.has_twins(call.site.file):
        return result
    reason = f"mpiad has no derivative for this use of {unknown.name_of(call.function)}."
    for node in tape.entries[entries:]:
        if isinstance(node, Node) and sources.has_twins(node.site.file):
            node.site = call.site
            if node.op.function is tape_ops.lost and node.op.params[0][1] not in stepping.REASONS:
                node.op = Op.of(tape_ops.lost, reason=reason)
    tape.refusals[refusals:] = [
        (value, Loss(call.site, reason) if sources.has_twins(loss.site.file) else loss)
        for value, loss in tape.refusals[refusals:]
    ]
    return result
