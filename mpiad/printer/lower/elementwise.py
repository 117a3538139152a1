"""The elementwise primitives, and the little algebra that makes their adjoints read well."""

from collections.abc import Sequence

import numpy as np

from mpiad.printer.graph import GraphValue, Type
from mpiad.printer.lower import arrays
from mpiad.printer.lower.builder import Builder

_SAME_NAME = (
    "abs cbrt ceil conj cos cosh exp exp2 expm1 floor log log1p log2 sign sin sinh sqrt tan tanh"
)
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "shift_right_arithmetic": ">>",
}
_SPECIAL = {"erf_inv": "erfinv", "digamma": "digamma", "bessel_i0e": "i0e", "bessel_i1e": "i1e"}

TEXTS = {
    **{name: f"np.{name}({{0}})" for name in _SAME_NAME.split()},
    **{
        f"a{name}": f"np.arc{name}({{0}})" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{f"{name}pi": f"np.{name}(np.pi * {{0}})" for name in ("sin", "cos", "tan")},
    **{f"a{name}pi": f"np.arc{name}({{0}}) / np.pi" for name in ("sin", "cos", "tan")},
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"special.{function}({{0}})" for name, function in _SPECIAL.items()},
    **{name: f"each(math.{name}, {{0}})" for name in ("erf", "erfc", "lgamma")},
    "atan2": "np.arctan2({0}, {1})",
    "atan2pi": "np.arctan2({0}, {1}) / np.pi",
    "clamp": "np.clip({1}, {0}, {2})",
    "complex": "{0} + 1j * {1}",
    "eq_to": "({0} == {1}) | np.isnan({0}) & np.isnan({1})",
    "exp2m1": "np.exp2({0}) - 1",
    "fma": "{0} * {1} + {2}",
    "fmuladd": "{0} * {1} + {2}",
    "igamma": "special.gammainc({0}, {1})",
    "igammac": "special.gammaincc({0}, {1})",
    "is_finite": "np.isfinite({0})",
    "le_to": "({0} <= {1}) | np.isnan({1})",
    "log2p1": "np.log2(1 + {0})",
    "logistic": "1 / (1 + np.exp(-{0}))",
    "lt_to": "({0} < {1}) | np.isnan({1}) & ~np.isnan({0})",
    "max": "np.maximum({0}, {1})",
    "min": "np.minimum({0}, {1})",
    "neg": "-{0}",
    "nextafter": "np.nextafter({0}, {1})",
    "not": "np.invert({0})",
    "one_minus_square": "(1 - {0}) * (1 + {0})",
    "polygamma": "special.polygamma(np.int64({0}), {1})[()]",
    "pow": "{0} ** {1}",
    "regularized_incomplete_beta": "special.betainc({0}, {1}, {2})",
    "rem": "np.fmod({0}, {1})",
    "rsqrt": "1 / np.sqrt({0})",
    "square": "{0} ** 2",
    "zeta": "special.zeta({0}, {1})",
}


def apply(
    b: Builder, name: str, args: Sequence[GraphValue], type: Type, text: str = ""
) -> GraphValue:
    """Emit an elementwise operation, by default with the text that `TEXTS` has for its name.

    Operands are not broadcast where NumPy would do it by itself.
    """
    if name == "div" and type.dtype.kind in "iu":
        name, text = "quotient", "({0} - np.fmod({0}, {1})) // {1}"
    if name == "ne" and args[0] is args[1]:
        name, text, args = "isnan", "np.isnan({0})", args[:1]
    if simpler := _simplified(b, name, args, type):
        return arrays.broadcast(b, simpler, type.shape)
    args = [_unspread(b, arg) for arg in args]
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    if name == "select":
        text = "np.where({0}, {2}, {1})" + "[()]" * (not shape)
    result = b.compute(
        text or TEXTS[name], args, Type(shape, type.dtype), name, detail="elementwise"
    )
    return arrays.broadcast(b, result, type.shape)


def _unspread(b: Builder, x: GraphValue) -> GraphValue:
    """The smallest value that NumPy would broadcast to `x`."""
    if x.is_uniform and x.data.size:
        return b.constant(x.data.flat[0]) if x.shape else x
    if op := x.made_by("broadcast"):
        return op.args[0]
    return arrays.without_leading_units(x) or x


def _negated(x: GraphValue) -> GraphValue | None:
    """The value whose negative `x` is, unless the user has a name for `x`."""
    return op.args[0] if (op := x.made_by("neg")) and not x.name else None


def _is_finite_constant(x: GraphValue) -> bool:
    if op := x.made_by("reshape"):
        return _is_finite_constant(op.args[0])
    return x.data is not None and bool(np.isfinite(x.data).all())


def _simplified(b: Builder, name: str, args: Sequence[GraphValue], type: Type) -> GraphValue | None:
    match name, args:
        case "sub", [x, y] if x is y and _is_finite_constant(x):
            return b.constant(0, type.dtype)
        case "add" | "sub", [x, y]:
            return _simplified_sum(b, x, y, name == "sub", type)
        case "mul" | "div", [x, y] if y.equals(1):
            return x
        case "mul", [x, y] if x.equals(1):
            return y
        case "mul" | "div", [x, y] if _negated(x) or _negated(y):
            args = [inner, y] if (inner := _negated(x)) else [x, _negated(y) or y]
            return apply(b, "neg", [apply(b, name, args, type)], type)
        case "neg", [x]:
            return _negated(x)
        case "lt", [x, y] if x.bounds[0] >= y.bounds[1]:
            return b.constant(False)
        case "clamp", [low, x, high]:
            is_within = low.bounds[1] <= x.bounds[0] and x.bounds[1] <= high.bounds[0]
            return x if is_within else None
        case "eq" | "ne", [x, y] if x.dtype == bool and y.equals(int(name == "eq")):
            return x
        case "select", [which, x, y]:
            if x is y or which.is_uniform:
                return x if which.equals(0) else y
            return _simplified_guard(b, which, x, y, type)
    return None


def _simplified_sum(
    b: Builder, x: GraphValue, y: GraphValue, subtracts: bool, type: Type
) -> GraphValue | None:
    if y.equals(0) or (x.equals(0) and not subtracts):
        return x if y.equals(0) else y
    if inner := _negated(y):
        return apply(b, "add" if subtracts else "sub", [x, inner], type)
    if b.origin[:2] == (None, "reverse") and x in b.block.params and not x.label:
        # A loop's total for a value from outside it takes that cotangent's name.
        x.hint, y.name = y.label, ""
    if x.shape == y.shape and b.origin.phase == "reverse":
        if additions := arrays.as_additions(y):
            return arrays.replayed(b, x, additions, subtracts)
        if not subtracts and (additions := arrays.as_additions(x)):
            return arrays.replayed(b, y, additions)
    if not subtracts and (inner := _negated(x)):
        return apply(b, "sub", [y, inner], type)
    return None


def _simplified_guard(
    b: Builder, which: GraphValue, x: GraphValue, zero: GraphValue, type: Type
) -> GraphValue | None:
    """Recognise how the transformer lets a zero cotangent win over an infinite derivative.

    It selects zero where `(bar == 0) & isnan(x)`.
    """
    both = which.made_by("and")
    if not both or not zero.equals(0):
        return None
    is_zero, is_nan = both.args[0].made_by("eq"), both.args[1].made_by("isnan")
    if not is_zero or not is_nan:
        return None
    if not is_zero.args[1].equals(0) or is_nan.args[0] is not _unspread(b, x):
        return None
    bar = _negated(is_zero.args[0]) or is_zero.args[0]
    product = is_nan.args[0]
    quotient = (_negated(product) or product).made_by("div")
    if quotient and quotient.args[0] is bar and np.all(quotient.args[1].data):
        return product  # It divides by a constant that has no zero.
    return apply(b, "unless_zero", [bar, product], type, "unless_zero({0}, {1})")
