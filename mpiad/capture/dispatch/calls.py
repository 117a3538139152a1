"""Intercepting a call: what instrumented code is to call in place of a function.

The user's own code is instrumented, and is called as it is. So is a function that only reads or
stores its arguments. For any other, a *runner* makes a `Call` and gives it to the function's
handler. If there is none, or it raises `Unsupported`, the call goes to `following`.
"""

import collections
import functools
import threading
import time
import types
from contextlib import suppress
from typing import Any, TypeVar

import jax
import numpy as np

from mpiad.capture.dispatch import (
    following,
    foreign,
    handlers,
    interruptions,
    operators,
    registry,
    unknown,
)
from mpiad.capture.dispatch.numbers import FAILURES
from mpiad.capture.dispatch.packages import keeps_nothing, package_of
from mpiad.capture.instrument import sources
from mpiad.capture.jax import arrays as jax_arrays
from mpiad.capture.jax.libraries import is_array as is_a_jax_array
from mpiad.capture.memory import variables
from mpiad.capture.numba import jitclasses, numba_calls
from mpiad.capture.numpy import callbacks
from mpiad.capture.python import integers, iterators, keys, threads
from mpiad.capture.scipy import scipy_calls
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable
from mpiad.errors import Site
from mpiad.scripts import is_library
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op
from mpiad.typing import UserFunction

F = TypeVar("F", bound=UserFunction)

_ARRAY_METHODS: dict[str, UserFunction] = {
    name: x for name, x in vars(np.ndarray).items() if isinstance(x, handlers.DESCRIPTORS)
}
_PLAIN = frozenset({np.ndarray, int, float, np.float64})
_FUNCTION_ARGUMENTS = iterators.FUNCTION_ARGUMENTS | callbacks.FUNCTION_ARGUMENTS
_CONVERTERS = frozenset(map(id, (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)))
_SECOND_THREAD = (
    "{} is given active data by a second thread. mpiad records only the thread that called it."
)

# By the identity of each tabled function that was called: itself, its runner and its handler.
# The tables are fixed, which bounds it.
_routes: dict[int, tuple[object, UserFunction, Handler | None]] = {}


def returns_passive_copy(function: F) -> F:
    """Declare that a function returns a copy of its argument, which is to have no derivative."""

    def handler(session: Session, call: Call) -> object:
        result = call.run()
        originals = jax.tree.leaves(call.things)
        copies = jax.tree.leaves(result) if session.keeps_guards else ()
        for original, copy in zip(originals, copies):
            if is_a_jax_array(original):
                if session.touches(original):
                    jax_arrays.stop(session, copy, original)
            elif not is_representable(original):
                session.unguardable(session.causes([original]))
            elif session.touches(original):
                session.define(copy, Op(tape_ops.stopped), [session.operand(original)])
        return result

    handlers.ALWAYS[function] = handler
    _routes.clear()
    return function


def intercept(session: Session, swap: sources.CodePatcher, target: Any, site: Site) -> Any:
    """What to call in place of `target`."""
    route = _routes.get(id(target))
    if route and not registry.RULES:
        _, run, handler = route
        return functools.partial(run, session, swap, site, target, handler) if handler else target
    function, bound = _unbound(target)
    route = _routes.get(id(function))
    if route and not (registry.RULES and _is_registered(target, function)):
        _, run, handler = route
        if handler is None:
            return target
        return functools.partial(run, session, swap, site, function, handler, *bound)
    if target is len:
        return functools.partial(_length, session, site)

    session.unknown_lines.add(site)
    if registry.is_registered(target):
        function, bound = target, ()
    watch = functools.partial(_watched, session, swap, site)
    if (handler := registry.find_handler(function)) is None:
        if type(function) is types.FunctionType and swap.adopt(function):
            return target
        if type(target) is functools.partial:
            # It came from here, as a defaultdict's factory does.
            if target.args and target.args[0] is session:
                return target
            return functools.partial(watch(target.func), *target.args, **target.keywords)
        handler = handlers.tabled_handler(function)
        if handler is unknown.call_unknown:
            handler = handlers.find_handler(swap, function, bound)
        elif not _is_a_class_method(function):
            _routes[id(function)] = function, _runner(function, handler), handler
        if handler is None:
            return target
        if handler is unknown.call_unknown:
            numba_calls.prepare(session, swap)
            if jitclasses.is_a_jitclass(function):
                return numba_calls.constructor(session, function, watch, site)
            if kernel := numba_calls.kernel_of(function, bound):
                watch_at = functools.partial(_watched, session, swap)
                return numba_calls.intercept(session, kernel, bound, watch_at, site)
            if looping := callbacks.vectorized(session, target, watch, site):
                return looping

    run = _runner(function, handler)
    intercepted = functools.partial(run, session, swap, site, function, handler, *bound)
    is_unknown = handler is unknown.call_unknown
    may_be_foreign = session.shadow.residuals and (is_unknown or registry.is_registered(function))
    # While the program waits, a library's thread may run.
    if may_be_foreign and (
        not keeps_nothing(package_of(function)) or _may_synchronise(function, site)
    ):
        intercepted = functools.partial(foreign.watched, session, intercepted)
    if is_unknown and threads.are_any(session) and _may_synchronise(function, site):
        return threads.synchronising(session, intercepted, bound, site)
    return intercepted


def _is_a_class_method(function: object) -> bool:
    """Whether this is a built-in method of a class, which is a new object each time."""
    return type(function) is types.BuiltinMethodType and isinstance(function.__self__, type)


def _is_registered(target: object, function: object) -> bool:
    return registry.is_registered(target) or registry.is_registered(function)


def _runner(function: object, handler: Handler | None) -> UserFunction:
    """Which of the functions below makes the call. They take the same arguments."""
    if handler in handlers.LIGHT_HANDLERS:
        return _run_light
    may_take_a_factory = function is iter or function is collections.defaultdict
    if may_take_a_factory or id(function) in _FUNCTION_ARGUMENTS:
        return _run_with_functions
    return _run_converting if type(function) is np.ufunc or id(function) in _CONVERTERS else _run


def _run_light(
    session: Session,
    swap: sources.CodePatcher,
    site: Site,
    function: Any,
    handler: Handler,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Make a call whose handler records nothing by itself."""
    return handler(session, Call(function, args, kwargs, site))


def _run_with_functions(
    session: Session,
    swap: sources.CodePatcher,
    site: Site,
    function: Any,
    handler: Handler,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Make a call that is given functions, which have to be recorded when it calls them."""
    watch = functools.partial(_watched, session, swap, site)
    if _takes_a_factory(session, function, args):
        args = (watch(args[0]), *args[1:])
    if place := _FUNCTION_ARGUMENTS.get(id(function)):
        args = tuple(watch(arg) if position in place else arg for position, arg in enumerate(args))
        kwargs = {name: watch(arg) if name in place else arg for name, arg in kwargs.items()}
    return _run(session, swap, site, function, handler, *args, **kwargs)


def _run_converting(
    session: Session,
    swap: sources.CodePatcher,
    site: Site,
    function: Any,
    handler: Handler,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Make a call of NumPy's, after recording the `__array__` methods that it would call."""
    if not _PLAIN.issuperset(map(type, args)):
        args = tuple(
            intercept(session, swap, x.__array__, site)() if _stands_for_an_array(x) else x
            for x in args
        )
    return _run(session, swap, site, function, handler, *args, **kwargs)


def _run(
    session: Session,
    swap: sources.CodePatcher,
    site: Site,
    function: Any,
    handler: Handler,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    call = tuple.__new__(Call, (function, args, kwargs, site))  # Faster than the constructor.
    if session.shadow.jax_arrays:
        return jax_arrays.reading(
            session, call, functools.partial(_with_digits, session, swap, handler)
        )
    if session.shadow.has_digits:
        return _with_digits(session, swap, handler, call)
    return _handle(session, swap, handler, call)


def _with_digits(
    session: Session, swap: sources.CodePatcher, handler: Handler, call: Call
) -> object:
    """Handle a call, and pass on the lineage of its integers if any have one."""
    handle = functools.partial(_handle, session, swap, handler, call)
    return integers.calling(session, call, handle) if session.shadow.has_digits else handle()


def _handle(session: Session, swap: sources.CodePatcher, handler: Handler, call: Call) -> object:
    if handler is unknown.call_unknown:
        interruptions.safe_point()
    session.tape.site = site = call.site
    if threading.get_ident() != session.thread:
        session.refuse(call, session.causes(call.things), _SECOND_THREAD)
    try:
        if handler is not unknown.call_unknown:
            try:
                return handler(session, call)
            except Unsupported:
                pass
            # The rule may only have refused a parameter that is passive after all.
            if variables.are_beside_other_data(session, call):
                variables.release(session, call)
                with suppress(Unsupported):
                    return handler(session, call)
        return following.run(session, call, functools.partial(_watched, session, swap, site))
    except FAILURES:
        session.depends_on(call.things, site)
        watch = functools.partial(_watched, session, swap, site)
        if twin := numba_calls.without_exceptions(session, call.function, watch):
            return twin(*call.args)
        raise


def _length(session: Session, site: Site, thing: Any) -> int:
    """Record `len`, which for a dict or a set depends on which keys are equal."""
    for pair in keys.counted(session, thing) if session.shadow.key_hashes else ():
        operators.binary(session, "eq", *pair, site)
    return len(thing)


def _watched(session: Session, swap: sources.CodePatcher, site: Site, thing: Any) -> Any:
    if type(thing) in (list, tuple):
        return [_watched(session, swap, site, part) for part in thing]
    return intercept(session, swap, thing, site)


def _may_synchronise(function: object, site: Site) -> bool:
    is_waiting = function is time.sleep or package_of(function) in threads.PACKAGES
    return is_waiting and not sources.has_twins(site.file)


def _stands_for_an_array(thing: object) -> bool:
    """Whether all that NumPy would do with the object is to call the user's `__array__`."""
    if not sources.is_instrumented(getattr(type(thing), "__array__", None)):
        return False
    return not hasattr(thing, "__array_ufunc__") and not hasattr(thing, "__array_wrap__")


def _takes_a_factory(session: Session, function: object, args: tuple[object, ...]) -> bool:
    """Whether the first argument is a function without arguments that may meet tracked data."""
    if function is iter:
        return len(args) == 2
    return function is collections.defaultdict and session.touches(*args[:1])


def _unbound(target: Any) -> tuple[Any, tuple[Any, ...]]:
    """A method as a function and its first argument."""
    kind = type(target)
    if kind is types.MethodType:
        return target.__func__, (target.__self__,)
    if kind is types.BuiltinMethodType or kind is types.MethodWrapperType:
        owner = target.__self__
        if type(owner) is np.ndarray and (method := _ARRAY_METHODS.get(target.__name__)):
            return method, (owner,)
        if owner is not None and not isinstance(owner, types.ModuleType | type):
            # It may have come through super(), past an override.
            for base in type(owner).__mro__:
                if isinstance(method := vars(base).get(target.__name__), handlers.DESCRIPTORS):
                    return method, (owner,)
    elif callable(target) and not isinstance(target, type):
        method = kind.__call__
        is_python = type(method) is types.FunctionType
        is_users = is_python and not is_library(method.__code__.co_filename)
        has_rule = is_python and package_of(method) == "scipy" and scipy_calls.find_handler(method)
        if is_users or has_rule or following.is_followed(method) or registry.is_registered(method):
            return method, (target,)
    return target, ()
