"""Operators and functions of single numbers."""

import cmath
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numba
import numpy as np
from numba.core import types

from mpiad.kernels.form import Kind, Unknown, Var
from mpiad.kernels.read.building import (
    ZERO,
    FormBuilder,
    common_type,
    constant,
    result_type,
    spelled,
)

# The text of each operator, and NumPy's function for it.
OPERATORS: dict[object, tuple[str, np.ufunc]] = {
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
# On constant integers, these are computed while the kernel is read.
_FOLDED = {
    *(operator.add, operator.sub, operator.neg, operator.not_),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
}
# The rule of each function whose name is not that of its rule.
_RULES = {
    "fabs": "absolute",
    "pow": "power",
    "float_power": "power",
    "max": "maximum",
    "fmax": "maximum",
    "min": "minimum",
    "fmin": "minimum",
    "deg2rad": "radians",
    "rad2deg": "degrees",
    "phase": "angle",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_MODULES = {"np.": np, "math.": math, "cmath.": cmath}
_PARTS = {np.real: "({}).real", np.imag: "({}).imag"}


def is_a_number(value: object) -> TypeGuard[Var]:
    return isinstance(value, Var) and not value.is_array


def is_elementwise(function: object) -> bool:
    name = getattr(function, "__name__", "")
    if isinstance(function, np.ufunc):
        return function.nout == 1 and not function.signature and getattr(np, name, None) is function
    is_of_math = any(getattr(module, name, None) is function for module in (math, cmath))
    return is_of_math or any(
        function is known for known in (*OPERATORS, *_PARTS, np.angle, round, complex)
    )


def _folded(function: Callable[..., Any], operands: Sequence[Var]) -> Var | None:
    """The result as a constant, where Python is sure to compute what numba would."""
    values = [x.value for x in operands]
    are_integers = all(x.type in (types.int64, types.boolean) for x in operands)
    if function in _FOLDED and are_integers and None not in values:
        result = function(*values)
        return constant(result) if abs(result) < 1 << 62 else None
    if function is operator.neg and isinstance(values[0], float):
        return constant(-values[0]) if operands[0].type == types.float64 else None
    return None


def apply(builder: FormBuilder, function: Any, *operands: Any) -> Var:
    """Add a call of an operator or an elementwise function on single numbers."""
    name = function.__name__
    if not all(map(is_a_number, operands)):
        raise Unknown(f"{name} of something other than numbers")
    if folded := _folded(function, operands):
        return folded
    given, holes = [x.type for x in operands], ", ".join(["{}"] * len(operands))
    if function in OPERATORS:
        text, name = OPERATORS[function][0], OPERATORS[function][1].__name__
    elif function in _PARTS:
        type = getattr(given[0], "underlying_float", given[0])
        return builder.let(Kind.NUMBER, _PARTS[function], operands, type, name)
    elif function in (min, max):
        return builder.let(
            Kind.NUMBER, f"{name}({holes})", operands, common_type(*given), _RULES[name]
        )
    else:
        prefixes = (
            key for key, module in _MODULES.items() if getattr(module, name, None) is function
        )
        text = f"{next(prefixes, '')}{name}({holes})"
    if function is round and operands[1:]:
        name = "round to digits"
    elif function is np.sign and operands[0].dtype.kind == "c":
        name = "the complex sign"
    return builder.let(
        Kind.NUMBER, text, operands, result_type(function, *given), _RULES.get(name, name)
    )


def cast(builder: FormBuilder, x: object, dtype: np.dtype) -> Var:
    if not is_a_number(x):
        raise Unknown(f"a cast to {dtype} of something other than a number")
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return apply(builder, operator.ne, x, ZERO)
    return builder.let(Kind.NUMBER, f"{spelled(dtype)}({{}})", [x], numba.from_dtype(dtype), "cast")


def truth(builder: FormBuilder, x: object) -> Var:
    if x is None or isinstance(x, str):
        return constant(bool(x))
    return cast(builder, x, np.dtype(bool))


def index(builder: FormBuilder, x: object) -> Var:
    if not is_a_number(x) or x.dtype.kind not in "iu":
        raise Unknown("an index or a length that is no integer")
    return cast(builder, x, np.dtype(np.int64))


def dtype_of(thing: object) -> np.dtype | None:
    """The dtype that a class, a text or one of numba's types names, if it names one."""
    if isinstance(thing, types.Number | types.Boolean):
        return Var("", thing).dtype
    if isinstance(thing, str | np.dtype):
        return np.dtype(thing)
    classes = np.number | np.bool_ | int | float | complex
    return np.dtype(thing) if isinstance(thing, type) and issubclass(thing, classes) else None
