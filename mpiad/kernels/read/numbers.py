"""Operators and functions of single numbers."""

import cmath
import math
import operator
from typing import Any

import numba
import numpy as np
from numba.core import types

from mpiad.kernels.form import Kind, Unknown, Var
from mpiad.kernels.read.building import ZERO, Builder, common_type, constant, result_type, spelled

# For each, its text and NumPy's function.
OPERATORS: dict[Any, tuple[str, Any]] = {
    operator.add: ("{} + {}", np.add),
    operator.sub: ("{} - {}", np.subtract),
    operator.mul: ("{} * {}", np.multiply),
    operator.truediv: ("{} / {}", np.divide),
    operator.floordiv: ("{} // {}", np.floor_divide),
    operator.mod: ("{} % {}", np.remainder),
    operator.pow: ("{} ** {}", np.power),
    operator.lshift: ("{} << {}", np.left_shift),
    operator.rshift: ("{} >> {}", np.right_shift),
    operator.and_: ("{} & {}", np.bitwise_and),
    operator.or_: ("{} | {}", np.bitwise_or),
    operator.xor: ("{} ^ {}", np.bitwise_xor),
    operator.lt: ("{} < {}", np.less),
    operator.le: ("{} <= {}", np.less_equal),
    operator.gt: ("{} > {}", np.greater),
    operator.ge: ("{} >= {}", np.greater_equal),
    operator.eq: ("{} == {}", np.equal),
    operator.ne: ("{} != {}", np.not_equal),
    operator.neg: ("-{}", np.negative),
    operator.pos: ("+{}", np.positive),
    operator.invert: ("~{}", np.invert),
    operator.not_: ("not {}", np.logical_not),
    abs: ("abs({})", np.absolute),
    pow: ("{} ** {}", np.power),
}
_FOLDED = {
    operator.add,
    operator.sub,
    operator.neg,
    operator.not_,
    operator.lt,
    operator.le,
    operator.gt,
    operator.ge,
}
_FOLDED |= {operator.eq, operator.ne}
_RULES = {
    "fabs": "absolute",
    "pow": "power",
    "float_power": "power",
    "max": "maximum",
    "fmax": "maximum",
}
_RULES |= {
    "min": "minimum",
    "fmin": "minimum",
    "deg2rad": "radians",
    "rad2deg": "degrees",
    "phase": "angle",
}
_RULES |= {
    name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
}
_PARTS = {np.real: "({}).real", np.imag: "({}).imag"}


def is_a_number(value: Any) -> bool:
    return isinstance(value, Var) and not value.is_array


def is_elementwise(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if isinstance(function, np.ufunc):
        return function.nout == 1 and not function.signature and getattr(np, name, None) is function
    is_of_math = any(getattr(module, name, None) is function for module in (math, cmath))
    return is_of_math or any(
        function is known for known in (*OPERATORS, *_PARTS, np.angle, round, complex)
    )


def apply(builder: Builder, function: Any, *operands: Any) -> Var:
    name = function.__name__
    if not all(map(is_a_number, operands)):
        raise Unknown(f"{name} of something other than numbers")
    values = [x.value for x in operands]
    if (
        function in _FOLDED
        and all(x.type in (types.int64, types.boolean) for x in operands)
        and None not in values
    ):
        if abs(folded := function(*values)) < 1 << 62:
            return constant(folded)
    elif (
        function is operator.neg
        and isinstance(values[0], float)
        and operands[0].type == types.float64
    ):
        return constant(-values[0])
    given, holes = [x.type for x in operands], ", ".join(["{}"] * len(operands))
    if function in OPERATORS:
        text, name = OPERATORS[function][0], OPERATORS[function][1].__name__
    elif function in _PARTS:
        return builder.let(
            Kind.NUMBER,
            _PARTS[function],
            operands,
            getattr(given[0], "underlying_float", given[0]),
            name,
        )
    elif function in (min, max):
        return builder.let(
            Kind.NUMBER, f"{name}({holes})", operands, common_type(*given), _RULES[name]
        )
    else:
        modules = {"np.": np, "math.": math, "cmath.": cmath}
        prefix = next(
            (
                prefix
                for prefix, module in modules.items()
                if getattr(module, name, None) is function
            ),
            "",
        )
        text = f"{prefix}{name}({holes})"
    if function is round and operands[1:]:
        name = "round to digits"
    elif function is np.sign and operands[0].dtype.kind == "c":
        name = "the complex sign"
    return builder.let(
        Kind.NUMBER, text, operands, result_type(function, *given), _RULES.get(name, name)
    )


def cast(builder: Builder, x: Any, dtype: np.dtype) -> Var:
    if not is_a_number(x):
        raise Unknown(f"a cast to {dtype} of something other than a number")
    if x.dtype == dtype:
        return x  # type: ignore[no-any-return]
    if dtype.kind == "b":
        return apply(builder, operator.ne, x, ZERO)
    return builder.let(Kind.NUMBER, f"{spelled(dtype)}({{}})", [x], numba.from_dtype(dtype), "cast")


def truth(builder: Builder, x: Any) -> Var:
    return (
        constant(bool(x)) if x is None or isinstance(x, str) else cast(builder, x, np.dtype(bool))
    )


def index(builder: Builder, x: Any) -> Var:
    if not is_a_number(x) or x.dtype.kind not in "iu":
        raise Unknown("an index or a length that is no integer")
    return cast(builder, x, np.dtype(np.int64))


def dtype_of(thing: Any) -> np.dtype | None:
    """The one that this names, if it names one."""
    if isinstance(thing, types.Number | types.Boolean):
        return Var("", thing).dtype
    if isinstance(thing, str):
        return np.dtype(thing)
    is_a_type = isinstance(thing, type) and issubclass(
        thing, np.number | np.bool_ | int | float | complex
    )
    return np.dtype(thing) if is_a_type or isinstance(thing, np.dtype) else None
