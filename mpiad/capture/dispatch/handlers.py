"""Finding the handler of a function that is neither the user's nor registered by the user.

Most are in the tables of `python`, `numpy`, `scipy` and `mpi`. The rest are known by their package
or their class. A function that only reads or stores its arguments needs no handler, and any other
gets that of unknown calls.
"""

import collections
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import types
from typing import Any

import numpy as np

from mpiad.capture.dispatch import display, interruptions, unknown
from mpiad.capture.dispatch.packages import package_of
from mpiad.capture.instrument import sources
from mpiad.capture.jax import arrays as jax_arrays
from mpiad.capture.jax import libraries as jax_libraries
from mpiad.capture.memory import variables
from mpiad.capture.memory.reach import CONTAINERS
from mpiad.capture.mpi import mpi_calls
from mpiad.capture.numba import jitclasses
from mpiad.capture.numpy import (
    callbacks,
    numpy_calls,
    numpy_table,
    random_calls,
    ufunc_methods,
    ufuncs,
    wrappers,
)
from mpiad.capture.python import arithmetic, integers, iterators, keys, math_calls, objects, text
from mpiad.capture.scipy import (
    scipy_calls,
    sparse_calls,
    sparse_entries,
    sparse_items,
    sparse_solves,
)
from mpiad.capture.session import Call, Handler, Session
from mpiad.runtime.mpi import MPI

# Nothing that these return or change can carry a derivative that the shadow does not already know.
_READERS = {
    *(isinstance, issubclass, type, id, range, slice, hasattr, callable),
    *(delattr, object, property, staticmethod, classmethod, functools.partial, itertools.repeat),
    *(types.SimpleNamespace, collections.namedtuple, MPI.Status),
    *(dataclasses.replace, dataclasses.fields, *numpy_table.READERS),
}
_READING_PACKAGES = {"warnings", "_warnings", "traceback", "typing", "contextlib"}
# The modules of decorators that do no more than pass the arguments and the result on.
_DECORATORS = ("contextlib", "functools", "numpy._core._ufunc_config")
_CACHE = type(functools.cache(abs))
_ASSERTIONS = ("numpy.testing", "numpy.testing._private.utils")
_EVALUATORS = {("numexpr", "evaluate"), ("pandas", "eval"), ("pandas", "query")}
DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_MPI_FUNCTION: type = type(MPI.Status.Get_count)
# Their methods hand on the very objects that they hold.
_HOLDERS = (*CONTAINERS, str, collections.deque, types.GeneratorType, BaseException)
_SPARSE_METHODS = sparse_calls.METHODS | {"setdiag": sparse_items.setdiag}
_CONVERSIONS = {*numpy_table.COPIES, "fromiter", "full", "full_like"}
_NUMBERS = (int, float, complex, np.number)
_FILLERS = {"fill", "copyto", "put", "putmask", "place"}
# These record nothing by themselves, so any thread may call them.
_LIGHT: dict[object, Handler] = text.HANDLERS | keys.HANDLERS | {str.join: iterators.join}
LIGHT_HANDLERS = {*_LIGHT.values(), text.log}
# These are for calls that are given tracked data.
_IF_TRACKED: dict[object, Handler] = ufuncs.HANDLERS | math_calls.HANDLERS | numpy_calls.FUNCTIONS
_IF_TRACKED |= {f: wrappers.first(_IF_TRACKED[f]) for f in (np.sum, np.mean, np.nansum, np.nanmean)}
# These see every call, and decide for themselves.
ALWAYS: dict[object, Handler] = {
    **arithmetic.HANDLERS,
    **iterators.HANDLERS,
    **objects.HANDLERS,
    **callbacks.HANDLERS,
    **interruptions.HANDLERS,
    **integers.HANDLERS,
    **dict.fromkeys((np.empty, np.empty_like, np.ndarray), numpy_calls.empty),
}
ALWAYS |= {f: integers.summing(ALWAYS[f]) for f in (sum, math.prod, np.fromiter)}


def tabled_handler(function: Any) -> Handler | None:
    """The handler of one of a fixed set of functions, which depends on nothing else.

    It is None if the call can run unwatched, and `call_unknown` for a function that is in no table.
    """
    if type(function) is _MPI_FUNCTION and function.__module__ == MPI.__name__:
        return _communicating(function)
    if isinstance(function, type) and jax_libraries.is_traceable(function):
        return unknown.call_unknown  # In the tables, `jnp.float32` would pass for `np.float32`.
    try:
        if handler := _LIGHT.get(function):
            return handler
        if function in _READERS:
            return None
        if handler := ALWAYS.get(function):
            return _watching_digits(function, handler)
        if handler := _IF_TRACKED.get(function):
            return _watching_digits(function, _if_tracked(handler))
    except TypeError:  # It is unhashable.
        pass
    if isinstance(function, DESCRIPTORS):
        owner, name = function.__objclass__, function.__name__
        if function is np.ndarray.resize:
            return _releasing(_if_tracked(numpy_calls.METHODS[name]))
        is_numeric = issubclass(owner, np.ndarray | np.generic | float | complex)
        if is_numeric and name in numpy_calls.METHODS:
            return _watching_digits(function, _if_tracked(numpy_calls.METHODS[name]))
        if owner is np.ufunc and name in ufunc_methods.HANDLERS:
            return _if_tracked(ufunc_methods.HANDLERS[name])
        if owner is object or issubclass(owner, _HOLDERS):
            return None
    return unknown.call_unknown


def find_handler(
    swap: sources.CodePatcher, function: Any, bound: tuple[object, ...]
) -> Handler | None:
    """The handler of a function that is in no table, or None if the call can run unwatched.

    `bound` has the object of a method.
    """
    if not callable(function) or jax_libraries.is_a_print(function):
        return None
    if jax_libraries.is_traceable(function):
        return jax_arrays.call
    if type(function) is operator.itemgetter:
        return objects.get_items
    if type(function) is _CACHE:
        return keys.cached if _adopted(swap, function.__wrapped__) else unknown.call_unknown
    name = getattr(function, "__name__", "")
    if bound and isinstance(bound[0], random_calls.GENERATORS) and name in random_calls.METHODS:
        return _if_tracked(random_calls.METHODS[name])
    if handler := _find_scipy_handler(function, bound):
        handler = _if_given_a_function(handler)
        is_sparse = str(getattr(function, "__module__", "")).startswith("scipy.sparse._")
        return _releasing(handler) if is_sparse and name != "dot" else handler
    home = getattr(function, "__globals__", {}).get("__name__")
    if home in _DECORATORS and _adopted(swap, inspect.unwrap(function)):
        return None

    package = package_of(function)
    if package in ("logging", "pprint"):
        return text.log
    if package in _READING_PACKAGES or getattr(function, "__module__", "") in _ASSERTIONS:
        return None
    if package == "_heapq":
        return iterators.heap
    if (package, name) in _EVALUATORS:
        return objects.with_the_callers_variables
    if package in display.HANDLERS:
        return display.HANDLERS[package]
    if package == "mpi4py":
        return _communicating(function)

    if isinstance(function, type):
        if handler := iterators.class_handler(function):
            return handler
        if not jitclasses.is_a_jitclass(function) and _only_stores(swap, function):
            return None
    if bound and _is_generated_init(type(bound[0]), function):
        return None
    if name in ("_replace", "_asdict") and bound and isinstance(bound[0], tuple):
        return None
    return unknown.call_unknown


def _communicating(function: Any) -> Handler | None:
    handler = mpi_calls.find_handler(function)
    return handler and functools.partial(text.communicate, handler)


def _find_scipy_handler(function: Any, bound: tuple[object, ...]) -> Handler | None:
    if bound and sparse_entries.is_sparse(bound[0]):
        return _SPARSE_METHODS.get(function.__name__)
    if bound and sparse_solves.is_factorisation(type(bound[0])):
        return sparse_solves.solve_factorised
    is_candidate = isinstance(function, np.ufunc) or package_of(function) in ("scipy", "fortran")
    return scipy_calls.find_handler(function) if is_candidate else None


@functools.lru_cache(maxsize=4096)
def _watching_digits(function: object, handler: Handler) -> Handler:
    """Add to a handler, if the function may convert between floats and integers or text."""
    name = getattr(function, "__name__", "")
    is_a_number_type = isinstance(function, type) and issubclass(function, _NUMBERS)
    if name in _CONVERSIONS or is_a_number_type:
        return text.parsing(integers.casting(handler))
    if function in integers.ROUNDING_FUNCTIONS:
        return integers.rounding(handler)
    if name in _FILLERS:
        return integers.filling(handler)
    return integers.viewing(handler) if name == "view" else handler


@functools.lru_cache(maxsize=4096)
def _if_tracked(handler: Handler) -> Handler:
    """Use the handler only for calls that are given tracked data."""

    def if_tracked(session: Session, call: Call) -> object:
        things = call.things if call.kwargs else call.args
        return handler(session, call) if session.touches(*things) else call.run()

    return if_tracked


@functools.lru_cache(maxsize=4096)
def _releasing(handler: Handler) -> Handler:
    """Stop tracking passive variables before a handler that would treat them differently."""

    def releasing(session: Session, call: Call) -> object:
        variables.release(session, call)
        return handler(session, call)

    return releasing


@functools.lru_cache(maxsize=4096)
def _if_given_a_function(handler: Handler) -> Handler:
    """Use the handler for calls that are given tracked data, or a function first.

    An integrand or an operator may fetch tracked data from anywhere.
    """
    otherwise = _if_tracked(handler)

    def if_given_a_function(session: Session, call: Call) -> object:
        chosen = handler if any(map(callable, call.things[:1])) else otherwise
        return chosen(session, call)

    return if_given_a_function


def _only_stores(swap: sources.CodePatcher, cls: type) -> bool:
    """Whether making an instance runs only instrumented code, and code that stores arguments."""
    if issubclass(cls, BaseException) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return True
    new, init = cls.__new__, cls.__init__  # type: ignore[misc]
    if new not in (object.__new__, dict.__new__, list.__new__) and not _adopted(swap, new):
        return False
    is_builtin = init is object.__init__ or init is dict.__init__
    return is_builtin or _is_generated_init(cls, init) or _adopted(swap, init)


def _is_generated_init(cls: type, function: object) -> bool:
    if type(function) is not types.FunctionType or function.__code__.co_filename != "<string>":
        return False
    return function.__name__ == "__init__" and dataclasses.is_dataclass(cls)


def _adopted(swap: sources.CodePatcher, function: object) -> bool:
    return type(function) is types.FunctionType and swap.adopt(function)
