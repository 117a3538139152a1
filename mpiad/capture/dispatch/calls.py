"""Deciding what a call is: the user's own code, a mere reader, a call with a rule, or an unknown
one.
"""

import collections
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import threading
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from mpiad.capture.dispatch import display, following, interruptions, operators, registry, unknown
from mpiad.capture.dispatch.numbers import FAILURES
from mpiad.capture.instrument import sources
from mpiad.capture.memory import variables
from mpiad.capture.mpi import mpi_calls
from mpiad.capture.numba import jitclasses, numba_calls
from mpiad.capture.numpy import (
    callbacks,
    numpy_calls,
    numpy_table,
    random_calls,
    ufunc_methods,
    ufuncs,
)
from mpiad.capture.python import (
    arithmetic,
    integers,
    iterators,
    keys,
    math_calls,
    objects,
    text,
    threads,
)
from mpiad.capture.scipy import (
    scipy_calls,
    sparse_calls,
    sparse_entries,
    sparse_items,
    sparse_solves,
)
from mpiad.capture.session import Call, Handler, Session, Unsupported, is_representable
from mpiad.errors import Site
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Op

F = TypeVar("F", bound=Callable[..., Any])

# Nothing that these return or change can carry a derivative that the shadow does not already know.
_READERS = {
    *(isinstance, issubclass, type, id, range, slice, hasattr, callable),
    *(delattr, object, property, staticmethod, classmethod, functools.partial, itertools.repeat),
    *(types.SimpleNamespace, collections.namedtuple),
    *(dataclasses.replace, dataclasses.fields, *numpy_table.READERS),
}
_READING_PACKAGES = {"warnings", "_warnings", "traceback", "typing", "contextlib"}
# The modules of decorators that do no more than pass the arguments and the result on.
_DECORATORS = ("contextlib", "functools", "numpy._core._ufunc_config")
_CACHE: Any = type(functools.cache(abs))
_ASSERTIONS = ("numpy.testing", "numpy.testing._private.utils")
_EVALUATORS = {("numexpr", "evaluate"), ("pandas", "eval"), ("pandas", "query")}
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_ARRAY_METHODS: dict[str, Any] = {
    name: x for name, x in vars(np.ndarray).items() if isinstance(x, _DESCRIPTORS)
}
_MPI_FUNCTION: Any = type(MPI.Status.Get_count)
_PLAIN = frozenset({np.ndarray, int, float, np.float64})
_CONTAINERS = (
    list,
    tuple,
    dict,
    set,
    frozenset,
    str,
    collections.deque,
    types.GeneratorType,
    BaseException,
)

# These record nothing by themselves, so any thread may call them.
_LIGHT: dict[Any, Handler] = text.HANDLERS | keys.HANDLERS | {str.join: iterators.join}
_LIGHT_HANDLERS = {*_LIGHT.values(), text.log}
_IF_TRACKED: dict[Any, Handler] = ufuncs.HANDLERS | math_calls.HANDLERS | numpy_calls.FUNCTIONS
_ALWAYS: dict[Any, Handler] = (
    arithmetic.HANDLERS | iterators.HANDLERS | objects.HANDLERS | callbacks.HANDLERS
)
_ALWAYS |= interruptions.HANDLERS
_ALWAYS |= dict.fromkeys((np.empty, np.empty_like, np.ndarray), numpy_calls.empty)
_ALWAYS |= integers.HANDLERS | {
    f: integers.summing(_ALWAYS[f]) for f in (sum, math.prod, np.fromiter)
}
_FUNCTION_ARGUMENTS = iterators.FUNCTION_ARGUMENTS | callbacks.FUNCTION_ARGUMENTS
_SPARSE_METHODS = sparse_calls.METHODS | {"setdiag": sparse_items.setdiag}
_CONVERTERS = frozenset(map(id, (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)))
_CONVERSIONS = {*numpy_table.COPIES, "fromiter", "full", "full_like"}
_FILLERS = {"fill", "copyto", "put", "putmask", "place"}
_SECOND_THREAD = (
    "{} is given active data by a second thread. mpiad records only the thread that called it."
)

# By the identity of each tabled function that has been called: itself, what makes the call, and its
# handler.
_routes: dict[int, tuple[Any, Callable[..., Any], Handler | None]] = {}


def returns_passive_copy(function: F) -> F:
    """Declare that a function returns a copy of its one argument, which is to have no derivative."""

    def handler(session: Session, call: Call) -> Any:
        result = call.run()
        for original, copy in zip(
            jax.tree.leaves(call.things), jax.tree.leaves(result) if session.keeps_guards else ()
        ):
            if not is_representable(original):
                session.unguardable(session.causes([original]))
            elif session.touches(original):
                session.define(copy, Op(tape_ops.stopped), [session.operand(original)])
        return result

    _ALWAYS[function] = handler
    _routes.clear()
    return function


def intercept(session: Session, swap: sources.CodePatcher, target: Any, site: Site) -> Any:
    """What to call in place of `target`."""
    if (route := _routes.get(id(target))) and not registry.RULES:
        return (
            functools.partial(route[1], session, swap, site, target, route[2])
            if route[2]
            else target
        )
    function, bound = _unbound(target)
    if (route := _routes.get(id(function))) and not (
        registry.RULES and _is_registered(target, function)
    ):
        _, run, handler = route
        return (
            functools.partial(run, session, swap, site, function, handler, *bound)
            if handler
            else target
        )
    if target is len:
        return functools.partial(_length, session, site)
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
        if (handler := _tabled_handler(function)) is not unknown.call_unknown:
            if type(function) is not types.BuiltinMethodType or not isinstance(
                function.__self__, type
            ):
                # A class's is new each time.
                _routes[id(function)] = function, _runner(function, handler), handler
        else:
            handler = _find_handler(swap, function, bound)
        if handler is None:
            return target
        if handler is unknown.call_unknown:
            numba_calls.prepare(session, swap)
            if jitclasses.is_a_jitclass(function):
                return numba_calls.constructor(session, function, watch, site)
            if kernel := numba_calls.kernel_of(function, bound):
                return numba_calls.intercept(
                    session, kernel, bound, functools.partial(_watched, session, swap), site
                )
            if looping := callbacks.vectorized(session, target, watch, site):
                return looping
    intercepted = functools.partial(
        _runner(function, handler), session, swap, site, function, handler, *bound
    )
    if (
        handler is unknown.call_unknown
        and threads.are_any(session)
        and _may_synchronise(function, site)
    ):
        return threads.synchronising(session, intercepted, bound, site)
    return intercepted


def _is_registered(target: Any, function: Any) -> bool:
    return registry.is_registered(target) or registry.is_registered(function)


def _runner(function: Any, handler: Handler | None) -> Callable[..., Any]:
    """Which of the functions below makes the call. They take the same arguments."""
    if handler in _LIGHT_HANDLERS:
        return _run_light
    if (
        function is iter
        or function is collections.defaultdict
        or id(function) in _FUNCTION_ARGUMENTS
    ):
        return _run_with_functions
    return _run_converting if type(function) is np.ufunc or id(function) in _CONVERTERS else _run


def _run_light(
    session: Session,
    swap: sources.CodePatcher,
    site: Site,
    function: Any,
    handler: Handler,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return handler(session, Call(function, args, kwargs, site))


def _run_with_functions(
    session: Session,
    swap: sources.CodePatcher,
    site: Site,
    function: Any,
    handler: Handler,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    watch = functools.partial(_watched, session, swap, site)
    if (function is iter or function is collections.defaultdict) and _takes_a_factory(
        session, function, args
    ):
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
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = tuple.__new__(Call, (function, args, kwargs, site))
    if session.shadow.has_digits:
        return integers.calling(
            session, call, functools.partial(_handle, session, swap, handler, call)
        )
    return _handle(session, swap, handler, call)


def _handle(session: Session, swap: sources.CodePatcher, handler: Handler, call: Call) -> Any:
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
        return following.run(session, call, functools.partial(_watched, session, swap, site))
    except FAILURES:
        session.depends_on(call.things, site)
        watch = functools.partial(_watched, session, swap, site)
        if twin := numba_calls.without_exceptions(session, call.function, watch):
            return twin(*call.args)
        raise


def _length(session: Session, site: Site, thing: Any) -> int:
    for pair in keys.counted(session, thing) if session.shadow.key_hashes else ():
        operators.binary(session, "eq", *pair, site)
    return len(thing)


def _watched(session: Session, swap: sources.CodePatcher, site: Site, thing: Any) -> Any:
    if type(thing) in (list, tuple):
        return [_watched(session, swap, site, part) for part in thing]
    return intercept(session, swap, thing, site)


def _may_synchronise(function: Any, site: Site) -> bool:
    is_waiting = function is time.sleep or unknown.package_of(function) in threads.PACKAGES
    return is_waiting and not sources.has_twins(site.file)


def _stands_for_an_array(thing: Any) -> bool:
    """Whether all that NumPy would do with the object is to call the user's `__array__`."""
    is_users = sources.is_instrumented(getattr(type(thing), "__array__", None))
    return (
        is_users and not hasattr(thing, "__array_ufunc__") and not hasattr(thing, "__array_wrap__")
    )


def _takes_a_factory(session: Session, function: Any, args: tuple[Any, ...]) -> bool:
    """Whether the first argument will be called with none of its own, and could meet tracked data."""
    return (
        len(args) == 2
        if function is iter
        else function is collections.defaultdict and session.touches(*args[:1])
    )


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
                if isinstance(method := vars(base).get(target.__name__), _DESCRIPTORS):
                    return method, (owner,)
    elif callable(target) and not isinstance(target, type):
        method = kind.__call__
        is_users = type(method) is types.FunctionType and not sources.is_library(
            method.__code__.co_filename
        )
        if is_users or following.is_followed(method) or registry.is_registered(method):
            return method, (target,)
    return target, ()


def _tabled_handler(function: Any) -> Handler | None:
    """For one of a fixed set of functions, whose handler depends on nothing else.

    Otherwise that of unknown calls.
    """
    if type(function) is _MPI_FUNCTION and function.__module__ == MPI.__name__:
        return _communicating(function)
    try:
        if handler := _LIGHT.get(function):
            return handler
        if function in _READERS:
            return None
        if handler := _ALWAYS.get(function):
            return _watching_digits(function, handler)
        if handler := _IF_TRACKED.get(function):
            return _watching_digits(function, _if_tracked(handler))
    except TypeError:  # It is unhashable.
        pass
    if isinstance(function, _DESCRIPTORS):
        owner, name = function.__objclass__, function.__name__
        if function is np.ndarray.resize:
            return _releasing(_if_tracked(numpy_calls.METHODS[name]))
        if (
            issubclass(owner, np.ndarray | np.generic | float | complex)
            and name in numpy_calls.METHODS
        ):
            return _watching_digits(function, _if_tracked(numpy_calls.METHODS[name]))
        if owner is np.ufunc and name in ufunc_methods.HANDLERS:
            return _if_tracked(ufunc_methods.HANDLERS[name])
        if owner is object or issubclass(owner, _CONTAINERS):
            return None
    return unknown.call_unknown


def _find_handler(
    swap: sources.CodePatcher, function: Any, bound: tuple[Any, ...]
) -> Handler | None:
    """For any other function. None if the call can run unwatched."""
    if not callable(function):
        return None
    if type(function) is operator.itemgetter:
        return objects.get_items
    if type(function) is _CACHE:
        return keys.cached if _adopted(swap, function.__wrapped__) else unknown.call_unknown
    if (
        bound
        and isinstance(bound[0], random_calls.GENERATORS)
        and function.__name__ in random_calls.METHODS
    ):
        return _if_tracked(random_calls.METHODS[function.__name__])
    if handler := _find_scipy_handler(function, bound):
        handler, module = _if_given_a_function(handler), str(getattr(function, "__module__", ""))
        return (
            _releasing(handler)
            if module.startswith("scipy.sparse._") and function.__name__ != "dot"
            else handler
        )
    if getattr(function, "__globals__", {}).get("__name__") in _DECORATORS and _adopted(
        swap, inspect.unwrap(function)
    ):
        return None
    package = unknown.package_of(function)
    if package in ("logging", "pprint"):
        return text.log
    if package in _READING_PACKAGES or getattr(function, "__module__", "") in _ASSERTIONS:
        return None
    if package == "_heapq":
        return iterators.heap
    if (package, getattr(function, "__name__", "")) in _EVALUATORS:
        return objects.with_the_callers_variables
    if package in display.HANDLERS:
        return display.HANDLERS[package]
    if package == "mpi4py":
        return _communicating(function)
    if isinstance(function, type) and (handler := iterators.class_handler(function)):
        return handler
    if (
        isinstance(function, type)
        and not jitclasses.is_a_jitclass(function)
        and _only_stores(swap, function)
    ):
        return None
    if bound and _is_generated_init(type(bound[0]), function):
        return None
    if (
        getattr(function, "__name__", "") in ("_replace", "_asdict")
        and bound
        and isinstance(bound[0], tuple)
    ):
        return None
    return unknown.call_unknown


def _communicating(function: Any) -> Handler | None:
    return (handler := mpi_calls.find_handler(function)) and functools.partial(
        text.communicate, handler
    )


def _find_scipy_handler(function: Any, bound: tuple[Any, ...]) -> Handler | None:
    if bound and sparse_entries.is_sparse(bound[0]):
        return _SPARSE_METHODS.get(function.__name__)
    if bound and sparse_solves.is_factorisation(type(bound[0])):
        return sparse_solves.solve_factorised
    is_candidate = isinstance(function, np.ufunc) or unknown.package_of(function) in (
        "scipy",
        "fortran",
    )
    return scipy_calls.find_handler(function) if is_candidate else None


@functools.cache
def _watching_digits(function: Any, handler: Handler) -> Handler:
    """Add to a handler, if the function may turn floats into integers or text, or the other way
    round.
    """
    name = getattr(function, "__name__", "")
    if name in _CONVERSIONS or (
        isinstance(function, type) and issubclass(function, int | float | complex | np.number)
    ):
        return text.parsing(integers.casting(handler))
    if function in integers.ROUNDING_FUNCTIONS:
        return integers.rounding(handler)
    if name in _FILLERS:
        return integers.filling(handler)
    return integers.viewing(handler) if name == "view" else handler


@functools.cache
def _if_tracked(handler: Handler) -> Handler:
    def if_tracked(session: Session, call: Call) -> Any:
        return (
            handler(session, call)
            if session.touches(*(call.things if call.kwargs else call.args))
            else call.run()
        )

    return if_tracked


@functools.cache
def _releasing(handler: Handler) -> Handler:
    def releasing(session: Session, call: Call) -> Any:
        variables.release(session, call)
        return handler(session, call)

    return releasing


@functools.cache
def _if_given_a_function(handler: Handler) -> Handler:
    """Or tracked data. An integrand or an operator may fetch that from anywhere."""
    otherwise = _if_tracked(handler)
    return lambda session, call: (handler if any(map(callable, call.things[:1])) else otherwise)(
        session, call
    )


def _only_stores(swap: sources.CodePatcher, cls: type) -> bool:
    """Whether making an instance runs nothing but instrumented code and code that stores its
    arguments.
    """
    if issubclass(cls, BaseException) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return True
    new, init = cls.__new__, cls.__init__  # type: ignore[misc]
    if new not in (object.__new__, dict.__new__, list.__new__) and not _adopted(swap, new):
        return False
    return (
        init is object.__init__
        or init is dict.__init__
        or _is_generated_init(cls, init)
        or _adopted(swap, init)
    )


def _is_generated_init(cls: type, function: Any) -> bool:
    is_generated = (
        type(function) is types.FunctionType and function.__code__.co_filename == "<string>"
    )
    return is_generated and function.__name__ == "__init__" and dataclasses.is_dataclass(cls)


def _adopted(swap: sources.CodePatcher, function: Any) -> bool:
    return type(function) is types.FunctionType and swap.adopt(function)
