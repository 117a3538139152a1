"""Recording library code that has no rule through its source, where that is plain Python.

The library itself stays as it is, since mpiad and JAX use it too: what runs is an instrumented
*twin* of a function.
"""

import contextlib
import functools
from types import FunctionType, MethodType
from typing import Any

from mpiad.capture.dispatch import unknown
from mpiad.capture.dispatch.packages import name_of
from mpiad.capture.instrument import sources
from mpiad.capture.numba import jitclasses
from mpiad.capture.numba.state import KernelState
from mpiad.capture.numpy import wrappers
from mpiad.capture.scipy import stepping
from mpiad.capture.session import Call, Session, Unsupported, Watch
from mpiad.trace import tape_ops
from mpiad.trace.tape import Loss, Node, Op
from mpiad.typing import UserFunction

# None of these takes a float apart into integers, as `statistics` does. Where one takes a shortcut
# at a zero, whose derivative is not that of the long way, a handler comes first.
_MODULES = """
    argparse collections dataclasses heapq queue random
    numpy.lib._arraysetops_impl numpy.lib._histograms_impl numpy.lib._index_tricks_impl
    numpy.lib._polynomial_impl numpy.lib._scimath_impl numpy.lib._function_base_impl
    numpy.matrixlib numpy.polynomial
    scipy._external scipy._lib scipy.integrate._ivp scipy.integrate._quadrature
    scipy.interpolate._cubic scipy.interpolate._interpolate scipy.interpolate._polyint
    scipy.signal._arraytools scipy.signal._signaltools scipy.sparse._sputils
    scipy.sparse.linalg._interface scipy.sparse.linalg._isolve scipy.spatial.distance
    scipy.stats._continuous_distns scipy.stats._distn_infrastructure
"""
_PREFIXES = tuple(f"{module}." for module in _MODULES.split())
_CALLBACKS = (FunctionType, MethodType, functools.partial)
_ALLOCATORS = (object.__new__, dict.__new__)


def is_followed(function: object) -> bool:
    if type(function) is not FunctionType:
        return False
    return f"{function.__globals__.get('__name__')}.".startswith(_PREFIXES)


def run(session: Session, call: Call, watch: Watch) -> Any:
    """Make a call that has no rule: through its source if that is followed, or else as unknown.

    The calls of masked arrays and tables come here too, since they are known only by their names.
    """
    with contextlib.suppress(Unsupported):
        return wrappers.handle(session, call)
    function: Any = call.function
    if isinstance(function, type):
        new, init = function.__new__, function.__init__  # type: ignore[misc]
        is_known = is_followed(init) or is_followed(new)
        is_plain = new in _ALLOCATORS or type(new) is FunctionType
        if is_known and is_plain and _may_meet_tracked_data(session, call):
            return _blaming(session, call, functools.partial(_construct, function, watch))
        return unknown.call_unknown(session, call)
    if type(function).__name__ == "_ArrayFunctionDispatcher":
        function = function.__wrapped__
    twin = _twin(session, call, function)
    if not twin:
        return unknown.call_unknown(session, call)
    followed = functools.partial(_blaming, session, call, twin)
    if stepping.is_intercepted(function):
        return stepping.intercept(session, call, followed)
    return followed()


def special(session: Session, call: Call, method: Any, *args: object) -> Any:
    """Record an operator or a property, which is `method(*args)`, through its source.

    Returns NotImplemented, and calls nothing, if the method is not followed.
    """
    if kernel := jitclasses.kernel_behind(args[0], method):
        return session.kept(KernelState).intercept(kernel, call.site)(*args)
    twin = _twin(session, call, method)
    return _blaming(session, Call(method, args, {}, call.site), twin) if twin else NotImplemented


def _twin(session: Session, call: Call, function: Any) -> FunctionType | None:
    is_wanted = is_followed(function) and _may_meet_tracked_data(session, call)
    return sources.library_twin(function) if is_wanted else None


def _may_meet_tracked_data(session: Session, call: Call) -> bool:
    """Whether the call is given tracked data, or a callback, which may fetch it from anywhere.

    An ODE solver holds a callback.
    """
    has_callback = any(isinstance(x, _CALLBACKS) or stepping.is_solver(x) for x in call.things)
    return has_callback or session.touches(*call.things)


def _construct(cls: Any, watch: Watch, /, *args: object, **kwargs: object) -> object:
    """Do what calling the class does, with its own methods recorded."""
    new = cls.__new__
    made = new(cls) if new in _ALLOCATORS else watch(new)(cls, *args, **kwargs)
    if isinstance(made, cls):
        watch(type(made).__init__)(made, *args, **kwargs)
    return made


def _blaming(session: Session, call: Call, function: UserFunction) -> object:
    """Run the function in place of the call.

    What it records belongs to the user's line, and so does any loss.
    """
    tape = session.tape
    entries, refusals = len(tape.entries), len(tape.refusals)
    result = function(*call.args, **call.kwargs)
    tape.site = call.site
    if sources.has_twins(call.site.file):
        return result
    reason = f"mpiad has no derivative for this use of {name_of(call.function)}."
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
