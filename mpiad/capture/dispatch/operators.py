"""Python's operators."""

import operator
from typing import Any

import numpy as np
from numpy import ndarray

from mpiad.capture.dispatch import following, iteration, unknown
from mpiad.capture.instrument import sources
from mpiad.capture.memory import variables
from mpiad.capture.memory.buffers import SCALAR_TYPES
from mpiad.capture.memory.reach import reachable
from mpiad.capture.numpy import ufuncs
from mpiad.capture.numpy.ufuncs import NUMERIC
from mpiad.capture.scipy import sparse_calls
from mpiad.capture.scipy.sparse_entries import is_sparse
from mpiad.capture.session import ARRAY_TYPES, Call, Session, Unsupported, fresh
from mpiad.errors import Site
from mpiad.trace.tape import Op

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


def binary(session: Session, name: str, a: Any, b: Any, site: Site) -> Any:
    real = getattr(operator, name)
    if type(a) not in NUMERIC or type(b) not in NUMERIC:
        if is_users(a, name) or (
            not isinstance(a, ndarray | np.generic) and is_users(b, _reflected(name))
        ):
            return real(a, b)
        # With an array, NumPy adds.
        if isinstance(a, list) and name == "iadd" and not isinstance(b, ndarray):
            return real(a, iteration.elements(session, b, site))
        if isinstance(a, str) or (
            name not in COMPARISONS
            and _only_arranges(a, name)
            and _only_arranges(b, _reflected(name))
        ):
            return real(a, b)
        if is_users(b, _reflected(name)) and _defers_to(a, b):
            # NumPy would make the same call, but with a new number that the shadow does not know.
            result = getattr(b, f"__{_reflected(name)}__")(a)
            if result is not NotImplemented:
                return result
    if not session.touches(a, b):
        return real(a, b)
    session.tape.site = site
    call, in_place = (
        Call(real, (a, b), {}, site),
        name not in _ARITHMETIC and name not in COMPARISONS,
    )
    try:
        if (type(a) not in NUMERIC and is_sparse(a)) or (type(b) not in NUMERIC and is_sparse(b)):
            keeps_zeros = name != "matmul" or (is_sparse(a) and is_sparse(b))
            if keeps_zeros and variables.release(session, call) and not session.touches(a, b):
                return call.run()
            return sparse_calls.operate(session, call, name)
        kinds = type(a), type(b)
        is_product = np.matrix in kinds and name.removeprefix("i") in ("mul", "pow")
        if not is_product and (
            not NUMERIC.isdisjoint(kinds) or any(kind in ARRAY_TYPES for kind in kinds)
        ):
            return ufuncs.apply(session, BINARY[name], (a, b), call)
    except Unsupported:
        pass
    if (result := _through_source(session, call, name)) is not NotImplemented:
        return result
    result = unknown.follow(session, call, _describe(name, a, b), written=[a] if in_place else [])
    if name in ("eq", "ne") and result is (name == "eq"):
        _found_equal(session, a, b)
    return result


def _found_equal(session: Session, a: Any, b: Any) -> None:
    """Two containers or objects are equal, and so are the numbers in them, which are alike in their
    order.
    """
    numbers = [[x for x in reachable([thing]) if type(x) in SCALAR_TYPES] for thing in (a, b)]
    if len(numbers[0]) != len(numbers[1]):  # One has integers where the other has floats.
        numbers = [[*numbers[0], *numbers[1]], [fresh(x) for side in numbers for x in side]]
    for x, y in zip(*numbers):
        y = y if x == y else fresh(x)
        if x is not y and session.touches(x, y):
            session.decisions.compared("eq", (x, y), (session.operand(x), session.operand(y)), True)


def can_hold_result(temporary: ndarray, other: Any) -> bool:
    """Whether arithmetic on an array that nothing else refers to may be done in place, and gains by
    it.
    """
    if (
        temporary.nbytes < SMALLEST_REUSED
        or temporary.base is not None
        or not temporary.flags.writeable
    ):
        return False
    is_alike = type(other) is ndarray and (other.shape, other.dtype) == (
        temporary.shape,
        temporary.dtype,
    )
    return temporary.dtype.char in "fd" and (
        is_alike or type(other) in (int, float, temporary.dtype.type)
    )


def _through_source(session: Session, call: Call, name: str) -> Any:
    a, b = call.args
    if type(a) in NUMERIC and (
        not isinstance(a, ndarray | np.generic) or _defers_to(a, b) or type(b) is np.matrix
    ):
        is_in_place_on_an_array = isinstance(a, ndarray) and name.startswith("i")
        method = None if is_in_place_on_an_array else _method(b, _reflected(name))
        return following.special(session, call, method, b, a)
    return following.special(session, call, _method(a, name), a, b)


def _only_arranges(thing: Any, name: str) -> bool:
    """Whether the operator is that of an integer or of a built-in container.

    A subclass such as Counter computes.
    """
    if not isinstance(thing, (int, *_SEQUENCES)):
        return False
    methods = (getattr(type(thing), f"__{each}__", None) for each in (name, name.removeprefix("i")))
    return all(
        method is None or getattr(method, "__objclass__", None) in (int, *_SEQUENCES)
        for method in methods
    )


def leading(key: Any) -> Any:
    """What Python compares first."""
    return key[0] if isinstance(key, tuple | list) and key else key


def ordered(session: Session, first: Any, second: Any, is_descending: bool, site: Site) -> None:
    """Note that Python has put one key before another.

    That matters if they are equal numbers, or start with such.
    """
    a, b = leading(first), leading(second)
    if (
        a is not b
        and isinstance(a, float | np.floating)
        and isinstance(b, float | np.floating)
        and a == b
    ):
        binary(session, "ge" if is_descending else "le", a, b, site)


def unary(session: Session, name: str, a: Any, site: Site) -> Any:
    real = getattr(operator, name)
    if (
        type(a) is ndarray
        and (result := ufuncs.direct(session, UNARY[name], real, site, a)) is not None
    ):
        return result
    if (type(a) not in NUMERIC and is_users(a, name)) or not session.touches(a):
        return real(a)
    session.tape.site = site
    call = Call(real, (a,), {}, site)
    try:
        if is_sparse(a) and name in sparse_calls.UNARY:
            return sparse_calls.UNARY[name](session, call)
        return ufuncs.apply(session, UNARY[name], (a,), call)
    except Unsupported:
        result = following.special(session, call, _method(a, name), a)
    return unknown.follow(session, call, _describe(name, a)) if result is NotImplemented else result


def truth(session: Session, value: Any, site: Site) -> None:
    """Guard a branch on a number itself, as in `if residual:`."""
    if type(value) in NUMERIC and np.size(value) == 1 and session.touches(value):
        session.tape.site = site
        try:
            session.tests_for_zero(value, operand := session.operand(value))
            session.define(np.asarray(value).astype(bool), Op(_is_nonzero), [operand])
        except Unsupported:
            session.unguardable(session.causes([value]))


def pin(session: Session, value: Any, site: Site) -> None:
    if type(value) in NUMERIC or type(value) in (list, tuple):
        session.tape.site = site
        items = value if type(value) in (list, tuple) else [value]
        session.unguardable([*filter(None, map(session.shadow.cause, items))])


def _is_nonzero(x: Any) -> Any:
    return x != 0


def _reflected(name: str) -> str:
    return _MIRRORED.get(name) or "r" + name.removeprefix("i")


def is_users(thing: Any, name: str) -> bool:
    """Whether the operator runs instrumented code, which records what it does by itself."""
    return sources.is_instrumented(_method(thing, name))


def _method(thing: Any, name: str) -> Any:
    return getattr(type(thing), f"__{name}__", None) or getattr(
        type(thing), f"__{name.removeprefix('i')}__", None
    )


def _defers_to(a: Any, b: Any) -> bool:
    """Whether NumPy's `a` leaves the operation to `b`, rather than taking it for an array."""
    if getattr(type(b), "__array_ufunc__", True) is None or hasattr(b, "__array_priority__"):
        return not isinstance(b, ndarray) and getattr(type(b), "__array_ufunc__", None) is None
    is_array_like = hasattr(b, "__array__") or (hasattr(b, "__len__") and hasattr(b, "__getitem__"))
    return isinstance(a, np.generic) and not is_array_like


def _describe(name: str, *operands: Any) -> str:
    return (
        f"the operator `{name}` on {' and '.join(type(operand).__name__ for operand in operands)}"
    )
