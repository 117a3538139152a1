"""The derivative of each function of numbers, as text.

`a` and `b` are the operands, and `y` is the result. `d` is an operand's tangent or, since a product
with a number is its own transpose, the result's cotangent.
"""

from collections.abc import Container

from mpiad.kernels.form import Let, Var
from mpiad.kernels.read.building import constant
from mpiad.thresholds import WIDEST_TIE
from mpiad.transform import Care

_SLOPES = {
    "add": ("{d}", "{d}"),
    "subtract": ("{d}", "-{d}"),
    "multiply": ("{d} * {b}", "{d} * {a}"),
    "divide": ("{d} / {b}", "-{d} * {y} / {b}"),
    "negative": ("-{d}",),
    "positive": ("{d}",),
    "cast": ("{d}",),
    "power": ("{d} * {b} * {a} ** ({b} - 1)", "({d} * {y} * np.log({a}) if {y} != 0 else 0.0)"),
    "remainder": ("{d}", "-{d} * np.rint(({a} - {y}) / {b})"),
    "fmod": ("{d}", "-{d} * np.rint(({a} - {y}) / {b})"),
    "square": ("{d} * 2 * {a}",),
    "reciprocal": ("-{d} * {y} * {y}",),
    "sqrt": ("{d} / (2 * {y})",),
    "cbrt": ("{d} / (3 * {y} * {y})",),
    "hypot": ("{d} * {a} / {y}", "{d} * {b} / {y}"),
    "exp": ("{d} * {y}",),
    "exp2": ("{d} * {y} * np.log(2.0)",),
    "expm1": ("{d} * np.exp({a})",),
    "log": ("{d} / {a}",),
    "log2": ("{d} / {a} / np.log(2.0)",),
    "log10": ("{d} / {a} / np.log(10.0)",),
    "log1p": ("{d} / (1 + {a})",),
    "logaddexp": ("{d} * np.exp({a} - {y})", "{d} * np.exp({b} - {y})"),
    "sin": ("{d} * np.cos({a})",),
    "cos": ("-{d} * np.sin({a})",),
    "tan": ("{d} * (1 + {y} * {y})",),
    "arcsin": ("{d} / np.sqrt((1 - {a}) * (1 + {a}))",),
    "arccos": ("-{d} / np.sqrt((1 - {a}) * (1 + {a}))",),
    "arctan": ("{d} / (1 + {a} * {a})",),
    "arctan2": (
        "{d} * {b} / np.hypot({a}, {b}) / np.hypot({a}, {b})",
        "-{d} * {a} / np.hypot({a}, {b}) / np.hypot({a}, {b})",
    ),
    "sinh": ("{d} * np.cosh({a})",),
    "cosh": ("{d} * np.sinh({a})",),
    "tanh": ("{d} / np.cosh({a}) ** 2",),
    "arcsinh": ("{d} / np.hypot({a}, 1.0)",),
    "arccosh": ("{d} / np.sqrt({a} - 1) / np.sqrt({a} + 1)",),
    "arctanh": ("{d} / (1 - {a}) / (1 + {a})",),
    "erf": ("{d} * 2 / np.sqrt(np.pi) * np.exp(-{a} * {a})",),
    "erfc": ("-{d} * 2 / np.sqrt(np.pi) * np.exp(-{a} * {a})",),
    "radians": ("{d} * (np.pi / 180)",),
    "degrees": ("{d} * (180 / np.pi)",),
    "absolute": ("({d} if {a} >= 0 else -{d})",),
    "copysign": ("({d} if ({a} >= 0) == ({y} >= 0) else -{d})", ""),
    "maximum": ("({d} if {y} == {a} else 0.0)", "(0.0 if {y} == {a} else {d})"),
    "minimum": ("({d} if {y} == {a} else 0.0)", "(0.0 if {y} == {a} else {d})"),
    "conjugate": ("np.conjugate({d})",),
    "real": ("{d}.real",),
    "complex": ("{d}", "1j * {d}"),
}
# The rules whose slopes hold for complex operands too.
_OF_COMPLEX = {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "cast", "conjugate"),
    *("power", "square", "reciprocal", "sqrt", "exp", "log"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
}
# From complex to real. The tangent is the real part of this.
_TO_REAL = {
    "real": "{d}",
    "imag": "-1j * {d}",
    "absolute": "{d} * np.conjugate({a}) / {y}",
    "angle": "-1j * {d} / {a}",
}
# The rules that have no slope where this value is 0.
_ROOTS = {"sqrt": "{y}", "cbrt": "{y}", "hypot": "{y}", "power": "{a}", "absolute": "{y}"}
_ORDERINGS = {"less", "less_equal", "greater", "greater_equal"}
_BOTH_WAYS = ("{a}", "{b}"), ("{b}", "{a}")
COMPARISONS = {*_ORDERINGS, "equal", "not_equal"}
_KINKS = {"absolute": "{a} == 0", "maximum": "{a} == {b}", "minimum": "{a} == {b}"}
# A periodic function of a remainder may have a kink where that jumps.
_KINKS |= {"remainder": "{y} == 0", "fmod": "({y} == 0) & ({a} != 0)"}
_TIES = {**dict.fromkeys(COMPARISONS, "{a} == {b}"), "sign": "{a} == 0"}
_TIES |= {"copysign": "{a} == 0 or {b} == 0"}
# When a rule that finds the cell of a table has found a point on an edge.
_EDGES = dict.fromkeys(("floor", "ceil"), "{a} == np.floor({a})")
_EDGES |= dict.fromkeys(("trunc", "cast"), "({a} == np.floor({a})) & ({a} != 0)")
_EDGES |= dict.fromkeys(("rint", "round"), "{a} - np.floor({a}) == 0.5")
_EDGES |= {
    "floor_divide": "{a} == np.floor_divide({a}, {b}) * {b}",
    "searchsorted": "np.any(np.searchsorted({a}, {b}) != np.searchsorted({a}, {b}, 'right'))",
    "digitize": "np.any(np.digitize({a}, {b}) != np.digitize({a}, {b}, True))",
}
# A whole number that changes where a rule has a kink or a step.
_OUTCOMES = dict.fromkeys((*COMPARISONS, *_EDGES, "sign"), "{y}")
_OUTCOMES |= dict.fromkeys(("maximum", "minimum"), "{a} > {b}")
_OUTCOMES |= dict.fromkeys(("remainder", "fmod"), "np.rint(({a} - {y}) / {b})")
_OUTCOMES |= {"absolute": "{a} > 0", "copysign": "({a} > 0) == ({b} > 0)"}
# The rules whose slope is zero wherever they have one.
_STEPWISE = {
    *("floor", "ceil", "trunc", "rint", "round", "floor_divide", "cast", "fixed"),
    *("sign", "signbit", "isnan", "isinf", "isfinite"),
}


def _formulas(let: Let) -> tuple[str, ...]:
    if any(x.dtype.kind == "c" for x in let.operands):
        if let.rule in _TO_REAL:
            return (_TO_REAL[let.rule],)
        return _SLOPES[let.rule] if let.rule in _OF_COMPLEX else ()
    return _SLOPES.get(let.rule, ())


def has_slope(let: Let) -> bool:
    return (
        let.result.is_inexact
        and (let.rule in _SLOPES or let.rule in _TO_REAL)
        and len(_formulas(let)) >= len(let.operands)
    )


def is_a_root(let: Let) -> bool:
    """Whether a statement's slope may be infinite at zero."""
    exponent = let.operands[1].value if let.rule == "power" else None
    return let.rule in _ROOTS and not (isinstance(exponent, int | float) and exponent >= 1)


def is_known(let: Let) -> bool:
    """Whether it is known what a statement makes of its operands' derivatives."""
    return has_slope(let) or let.rule in _STEPWISE or let.rule in _TIES


def _filled(text: str, let: Let, d: str = "") -> tuple[str, list[Var]]:
    """A formula with a statement's variables in its holes, and the variables that it reads."""
    holes = dict(zip("ab", let.operands), y=let.result)
    return text.format(**holes, d=d), [x for hole, x in holes.items() if f"{{{hole}}}" in text]


def product(let: Let, number: int, d: str, care: Care) -> tuple[str, list[Var]]:
    """The product of `d` and the slope for one operand, with the variables that it reads."""
    text = _formulas(let)[number] or "0.0"
    exponent = let.operands[1].value if let.rule == "power" else None
    if exponent in (0, 1, 2):
        text = ("0.0", "{d}", "{d} * 2 * {a}")[int(exponent.real)]
    elif exponent is not None:
        text = f"{{d}} * {{b}} * {{a}} ** {constant(exponent - 1)}"
    if care in (Care.PINNED, Care.SHAKEN) and let.rule in _ROOTS:
        keeps = " or {b} == 1" * (let.rule == "power")
        text = f"({text} if {_ROOTS[let.rule]} != 0{keeps} else 0.0)"
    if care is not Care.WATCHFUL and text.strip("-") != "{d}":
        text = f"({text} if {{d}} != 0 else 0.0)"
    return _filled(text, let, d)


def kink(let: Let, moving: str) -> tuple[str, list[Var]] | None:
    """A statement that notes if a derivative has passed a point with no slope."""
    if let.rule not in _KINKS or let.operands[0].dtype.kind == "c":
        return None
    return _filled(f"is_tied |= ({_KINKS[let.rule]}) & ({{d}})", let, moving)


def division(let: Let, active: Container[Var], care: Care) -> tuple[str, list[Var]] | None:
    """A statement that adds an active divisor's binary exponent to a note, at moved arguments.

    If that note changes on the way to a point, a divisor may vanish there.
    """
    hole = "b" if let.rule == "divide" else "a"
    exponent = let.operands[1].value if let.rule == "power" else None
    is_a_reciprocal = let.rule == "power" and (exponent is None or exponent.real < 0)
    divides = is_a_reciprocal or let.rule in ("divide", "reciprocal")
    if care is not Care.PINNED or not divides or let.operands["ab".index(hole)] not in active:
        return None
    return _filled(f"divisors += np.float64(abs({{{hole}}})).view(np.int64) >> 52", let)


def edges(let: Let, varied: Container[Var]) -> list[tuple[str, list[Var]]]:
    """Statements that note if a point is on the edge of a table's cell, which may be a kink."""
    is_of_reals = any(x in varied and x.dtype.kind == "f" for x in let.operands[:2])
    if let.rule not in _EDGES or not is_of_reals or let.result in varied:
        return []
    return [_filled(f"is_tied |= {_EDGES[let.rule]}", let)]


def outcome(let: Let, varied: Container[Var], care: Care) -> list[tuple[str, list[Var]]]:
    """Statements that add the side of a kink or a test to a checksum, in a shaken kernel.

    A tolerance or a tiny floor is left out, since the slope that counts is the one beyond it.
    """
    is_of_reals = any(x in varied for x in let.operands) and not let.result.is_array
    if care is not Care.SHAKEN or let.rule not in _OUTCOMES or not is_of_reals:
        return []
    if any(x.dtype.kind == "c" for x in let.operands) or (
        let.rule in _EDGES and let.result in varied
    ):
        return []
    side = f"({_OUTCOMES[let.rule]})"
    for hole, bound in zip(("{a}", "{b}"), let.operands):
        if bound not in varied and let.rule in (*_ORDERINGS, "maximum"):
            size = hole if let.rule == "maximum" else f"abs({hole})"
            side += f" & (({size} <= 0) | ({size} > {WIDEST_TIE}))"
    return [_filled(f"outcomes = outcomes * 1000003 + 1 + np.int64({side})", let)]


def doubts(let: Let, varied: Container[Var], line: int) -> list[tuple[str, list[Var]]]:
    """Statements that note if a comparison is tied, or finds a number within a tiny tolerance."""
    if let.rule not in _TIES or not any(x in varied for x in let.operands):
        return []
    found = [_filled(f"is_tied |= {_TIES[let.rule]}", let)]
    if let.rule not in _ORDERINGS:
        return found
    for (x, bound), (small, large) in zip((let.operands, let.operands[::-1]), _BOTH_WAYS):
        may_be_tiny = bound not in varied if bound.value is None else 0 < bound.value <= WIDEST_TIE
        if x in varied and may_be_tiny:
            inside = f"(0 <= {small}) & ({small} < {large}) & ({large} <= {WIDEST_TIE})"
            found.append(_filled(f"shortcut = max(shortcut, {line} * ({inside}))", let))
    return found
