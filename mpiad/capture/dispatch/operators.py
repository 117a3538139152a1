"""Python's arithmetic and comparison operators, where no short way of the hooks applies.

An operator on numbers and arrays is its ufunc, and one on sparse matrices has a rule of its own.
The user's classes record themselves, since their methods are instrumented. For a library's class
the method is followed through its source if it can be, and otherwise the result is lost.
"""

import operator
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad import compat
from mpiad.capture.dispatch import following, foreign, iteration
from mpiad.capture.dispatch.losing import follow
from mpiad.capture.instrument import sources
from mpiad.capture.jax import arrays as jax_arrays
from mpiad.capture.memory import variables
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.reach import reachable
from mpiad.capture.memory.wrapped import is_wrapper
from mpiad.capture.numpy import ufuncs, wrappers
from mpiad.capture.numpy.ufuncs import NUMERIC
from mpiad.capture.scipy import sparse_calls
from mpiad.capture.scipy.sparse_entries import is_sparse
from mpiad.capture.session import ARRAY_TYPES, Call, Session, Unsupported, fresh
from mpiad.errors import Site
from mpiad.trace.tape import Op
from mpiad.typing import Array

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
}
COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
BINARY: dict[str, np.ufunc] = {
    **_ARITHMETIC,
    **COMPARISONS,
    **{f"i{name}": f for name, f in _ARITHMETIC.items()},
}
UNARY: dict[str, np.ufunc] = {"neg": np.negative, "pos": np.positive, "abs": np.absolute}

SMALLEST_REUSED = 256 << 10  # Bytes, as in NumPy.
_SEQUENCES = (list, tuple, str, set, frozenset, dict)


def binary(session: Session, name: str, a: object, b: object, site: Site) -> Any:
    real = getattr(operator, name)
    are_numeric = type(a) in NUMERIC and type(b) in NUMERIC
    if not are_numeric:
        foreign.meets(session, a, b)
        reflected = _reflected(name)
        if is_users(a, name):
            return real(a, b)
        if not isinstance(a, ndarray | np.generic) and is_users(b, reflected):
            return real(a, b)
        # With an array, NumPy adds.
        if isinstance(a, list) and name == "iadd" and not isinstance(b, ndarray):
            return real(a, iteration.elements(session, b, site))
        if isinstance(a, str):
            return real(a, b)
        if name not in COMPARISONS and _only_arranges(a, name) and _only_arranges(b, reflected):
            return real(a, b)
        if is_users(b, reflected) and _defers_to(a, b):
            # NumPy would make the same call, but with a new number that the shadow does not know.
            result = getattr(b, f"__{reflected}__")(a)
            if result is not NotImplemented:
                return result
    if not session.touches(a, b):
        return real(a, b)
    session.tape.site = site
    if not are_numeric and jax_arrays.are_operands(a, b):
        if name in COMPARISONS and not compat.is_tracing():
            # NumPy's comparison is the one that is checked for ties and for loops that end early.
            x, y = (jax_arrays.as_number(session, operand) for operand in (a, b))
            binary(session, name, x, y, site)
        return jax_arrays.operate(session, name, (a, b), site)
    call = Call(real, (a, b), {}, site)
    try:
        if are_numeric:
            return ufuncs.apply(session, BINARY[name], (a, b), call)
        if is_sparse(a) or is_sparse(b):
            keeps_zeros = name != "matmul" or (is_sparse(a) and is_sparse(b))
            if keeps_zeros and variables.release(session, call) and not session.touches(a, b):
                return call.run()
            return sparse_calls.operate(session, call, name)
        if is_wrapper(a) or is_wrapper(b):
            return wrappers.elementwise(session, call, BINARY[name])
        kinds = type(a), type(b)
        is_product = np.matrix in kinds and name.removeprefix("i") in ("mul", "pow")
        has_numbers = not NUMERIC.isdisjoint(kinds) or any(kind in ARRAY_TYPES for kind in kinds)
        if has_numbers and not is_product:
            return ufuncs.apply(session, BINARY[name], (a, b), call)
    except Unsupported:
        pass
    if (result := _through_source(session, call, name)) is not NotImplemented:
        return result
    in_place = name not in _ARITHMETIC and name not in COMPARISONS
    result = follow(session, call, describe(name, a, b), written=[a] if in_place else [])
    if name in ("eq", "ne") and result is (name == "eq"):
        _found_equal(session, a, b)
    return result


def _found_equal(session: Session, a: object, b: object) -> None:
    """Note that two containers or objects are equal, and so are their numbers, in order."""
    numbers = [[x for x in reachable([thing]) if type(x) in SCALAR_TYPES] for thing in (a, b)]
    if len(numbers[0]) != len(numbers[1]):  # One has integers where the other has floats.
        numbers = [[*numbers[0], *numbers[1]], [fresh(x) for side in numbers for x in side]]
    for x, y in zip(*numbers):
        y = y if x == y else fresh(x)
        if x is not y and session.touches(x, y):
            session.decisions.compared("eq", (x, y), (session.operand(x), session.operand(y)), True)


def can_hold_result(temporary: ndarray, other: object) -> bool:
    """Whether arithmetic on an array that nothing else refers to may be done in place.

    It must also be large enough to gain by that.
    """
    if temporary.nbytes < SMALLEST_REUSED or temporary.base is not None:
        return False
    dtype = temporary.dtype
    if not temporary.flags.writeable or dtype.char not in "fd":
        return False
    if type(other) is ndarray:
        return other.shape == temporary.shape and other.dtype == dtype
    return type(other) in (int, float, dtype.type)


def _through_source(session: Session, call: Call, name: str) -> object:
    """Follow the method that Python would call. NotImplemented if that is not followed."""
    a, b = call.args
    is_numpys = isinstance(a, ndarray | np.generic)
    if type(a) in NUMERIC and (not is_numpys or _defers_to(a, b) or type(b) is np.matrix):
        is_in_place_on_an_array = isinstance(a, ndarray) and name.startswith("i")
        method = None if is_in_place_on_an_array else _method(b, _reflected(name))
        return following.special(session, call, method, b, a)
    return following.special(session, call, _method(a, name), a, b)


def _only_arranges(thing: object, name: str) -> bool:
    """Whether the operator is that of an integer or of a built-in container.

    A subclass such as Counter computes.
    """
    if not isinstance(thing, (int, *_SEQUENCES)):
        return False
    methods = (getattr(type(thing), f"__{each}__", None) for each in (name, name.removeprefix("i")))
    owners = (getattr(method, "__objclass__", None) for method in methods if method is not None)
    return all(owner in (int, *_SEQUENCES) for owner in owners)


def leading(key: object) -> object:
    """What Python compares first."""
    return key[0] if isinstance(key, tuple | list) and key else key


def ordered(
    session: Session, first: object, second: object, is_descending: bool, site: Site
) -> None:
    """Note that Python has put one key before another.

    That matters if they are equal numbers, or start with such.
    """
    a, b = leading(first), leading(second)
    are_floats = isinstance(a, float | np.floating) and isinstance(b, float | np.floating)
    if are_floats and a is not b and a == b:
        binary(session, "ge" if is_descending else "le", a, b, site)


def unary(session: Session, name: str, a: object, site: Site) -> object:
    real = getattr(operator, name)
    if type(a) is ndarray:
        result = ufuncs.direct(session, UNARY[name], real, site, a)
        if result is not None:
            return result
    foreign.meets(session, a)
    if (type(a) not in NUMERIC and is_users(a, name)) or not session.touches(a):
        return real(a)
    session.tape.site = site
    if jax_arrays.are_operands(a):
        return jax_arrays.operate(session, name, (a,), site)
    call = Call(real, (a,), {}, site)
    try:
        if is_sparse(a) and name in sparse_calls.UNARY:
            return sparse_calls.UNARY[name](session, call)
        if is_wrapper(a):
            return wrappers.elementwise(session, call, UNARY[name])
        return ufuncs.apply(session, UNARY[name], (a,), call)
    except Unsupported:
        result = following.special(session, call, _method(a, name), a)
    return follow(session, call, describe(name, a)) if result is NotImplemented else result


def truth(session: Session, value: Any, site: Site) -> None:
    """Guard a branch on a number itself, as in `if residual:`."""
    if session.shadow.jax_arrays and jax_arrays.are_operands(value):
        value = jax_arrays.as_numpy(session, value)
    if type(value) in NUMERIC and np.size(value) == 1 and session.touches(value):
        session.tape.site = site
        try:
            session.tests_for_zero(value, operand := session.operand(value))
            session.define(np.asarray(value).astype(bool), Op(_is_nonzero), [operand])
        except Unsupported:
            session.unguardable(session.causes([value]))


def pin(session: Session, value: Any, site: Site) -> None:
    """Note that the path depends on the value in a way that no guard describes."""
    if type(value) in NUMERIC or type(value) in (list, tuple) or jax_arrays.are_operands(value):
        session.tape.site = site
        items = value if type(value) in (list, tuple) else [value]
        session.unguardable([*filter(None, map(session.shadow.cause, items))])


def _is_nonzero(x: Array) -> Array:
    return x != 0


def _reflected(name: str) -> str:
    return _MIRRORED.get(name) or "r" + name.removeprefix("i")


def is_users(thing: object, name: str) -> bool:
    """Whether the operator runs instrumented code, which records what it does by itself."""
    return sources.is_instrumented(_method(thing, name))


def _method(thing: object, name: str) -> object:
    method = getattr(type(thing), f"__{name}__", None)
    return method or getattr(type(thing), f"__{name.removeprefix('i')}__", None)


def _defers_to(a: object, b: object) -> bool:
    """Whether NumPy's `a` leaves the operation to `b`, rather than taking it for an array."""
    if getattr(type(b), "__array_ufunc__", True) is None or hasattr(b, "__array_priority__"):
        return not isinstance(b, ndarray) and getattr(type(b), "__array_ufunc__", None) is None
    is_array_like = hasattr(b, "__array__") or (hasattr(b, "__len__") and hasattr(b, "__getitem__"))
    return isinstance(a, np.generic) and not is_array_like


def describe(name: str, *operands: object) -> str:
    """What to call an operation in a message."""
    kinds = " and ".join(type(operand).__name__ for operand in operands)
    return f"the operator `{name}` on {kinds}"
