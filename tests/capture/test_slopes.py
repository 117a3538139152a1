"""Every elementwise rule, to first and second order, at the values where formulas break, against
mpmath.

All functions share one recording, and each has all its points in one array.
"""

import cmath
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import exact
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
import scipy.special
from interpreting import IS_THOROUGH, quickly

import mpiad
from mpiad.capture.dispatch import numbers
from mpiad.capture.numpy import ufunc_table, ufuncs
from mpiad.capture.python import math_calls
from mpiad.capture.scipy import scipy_table

SEEDED = np.random.default_rng(0).uniform(-3, 3, (3, 2)).astype(np.float32).tolist()
# Their results are no numbers of their own, or they take sequences. test_numpy.py and test_scipy.py
# sweep those.
OTHERS = {
    *ufunc_table.IS_STEPWISE - {np.heaviside, np.sign},
    math.dist,
    getattr(math, "sumprod", None),
}
OTHERS |= {
    math.ceil,
    math.floor,
    math.trunc,
    scipy.special.log_softmax,
    scipy.special.logsumexp,
    scipy.special.softmax,
}
OTHERS |= {
    getattr(module, name) for module in (math, cmath) for name in ("isfinite", "isinf", "isnan")
}
FUNCTIONS = {
    f"{module}.{name}": function
    for module, functions in {
        "numpy": {
            f.__name__: f
            for f in (*ufuncs.HANDLERS, np.angle, np.i0, np.sinc)
            if not getattr(f, "signature", 0)
        },
        "math": {f.__name__: f for f in math_calls.HANDLERS if f.__module__ == "math"},
        "cmath": {f.__name__: f for f in math_calls.HANDLERS if f.__module__ == "cmath"},
        "scipy": {name: getattr(scipy.special, name) for name in scipy_table.ENTRIES["special"]},
    }.items()
    for name, function in functions.items()
    if function not in OTHERS
}
# Traced programs call JAX's versions. These have rules of their own there, or go through the
# primitives that have.
IN_JAX = {
    f"numpy.{name}": getattr(jnp, name)
    for name in ["divide", "i0", "logaddexp", "logaddexp2", "power", "sinc"]
}
IN_JAX |= {
    f"scipy.{name}": getattr(jax.scipy.special, name)
    for name in ["dawsn", "erfcx", "log_ndtr", "xlog1py", "xlogy"]
}
COMPLEX = """
    absolute angle arccos arccosh arcsin arcsinh arctan arctanh conjugate cos cosh divide exp exp2
    expm1 log log10 log1p log2 multiply power reciprocal sign sin sinc sinh sqrt square tan tanh
"""
# As for SciPy's functions, second order is NaN or infinite for these where a square is out of
# range.
MODERATE = ("atan", "erf", "erfc", "gamma", "lgamma")
PERIODIC = ("divmod", "fmod", "math.remainder", "modf", "remainder", "sinc")


def points(count, dtype, is_extreme):
    """Zeros, units, ties and tails. Extreme numbers have squares that are out of range."""
    huge = 2.0 ** (
        (70 if dtype == np.float32 else 532) if is_extreme else 17 if dtype == np.float32 else 133
    )
    if dtype.kind == "c":
        # Both sides of every cut, and each cut itself from both sides.
        sides = [(x, s * y) for x in (-1.5, -0.5, 0.5, 1.5) for y in (0.4, 0.0) for s in (1, -1)]
        zs = [
            *(complex(x, y) for x, y in sides),
            *(complex(y, x) for x, y in sides),
            *(complex(*p) for p in SEEDED),
        ]
        zs += [
            0j,
            1 + 0j,
            -1 + 0j,
            1j,
            1e-9 - 2e-9j,
            30 + 1j,
            1 - 30j,
            (-3 + 1j) * huge,
            (1 + 2j) / huge,
        ]
        return (
            [(z,) for z in zs]
            if count == 1
            else [(z, w) for z in zs[-12:] for w in (-1.5 + 0.4j, 2 + 0j, z)]
        )
    if count == 1:
        tiny = [max(2.0**-30, 1 / huge), max(0.1 + 0.2 - 0.3, 1 / huge), 1 / huge, -1 / huge]
        tails = [
            4.625,
            -8.125,
            9.25,
            -20.25,
            26.625,
            -40.0,
            60.0,
            200.0,
            400.0,
            2.0**30,
            -(2.0**30),
            huge,
            -huge,
        ]
        return [
            (x,)
            for x in (0.0, 1.0, -1.0, 0.5, 2.0, 1 - 2.0**-10, *SEEDED[0], *SEEDED[1], *tiny, *tails)
        ]
    few = [0.0, 1.0, -1.0, 2.0]
    pairs = [
        *itertools.product(few, few),
        *map(tuple, SEEDED),
        (1.0, 0.1),
        (400.0, 401.0),
        (-40.0, 3.0),
        (9.0, 9.0),
    ]
    pairs += [
        (huge, huge),
        (huge, -3 * huge),
        (1 / huge, 2 / huge),
        (0.0, 1 / huge),
        (1.0, huge),
        (huge, -1.5),
    ]
    return [*pairs, (1 / huge, 1.0), (0.5, 2.0**30), (2.0**30, 2.0**30), (2.5, 60.0)]


class Rule(NamedTuple):
    function: Callable
    arguments: np.ndarray  # A row for each.
    weights: np.ndarray
    expected: exact.Derivatives  # Its fields have the points along their last axes.


def rules(name, dtype):
    """One for each choice of passive parameters."""
    function, key = (
        FUNCTIONS[name],
        name if name in exact.BINARY else name.partition(".")[2].replace("arc", "a"),
    )
    xs = points(
        1 + (key in exact.BINARY), dtype, not name.startswith("scipy") and key not in MODERATE
    )
    xs = [x for x in xs if key not in PERIODIC or max(map(abs, x)) < 1e10]
    if key not in exact.WITH_PARAMETERS:
        return [rule(function, (exact.UNARY | exact.BINARY)[key], (), xs, dtype)]
    reference, choices = exact.WITH_PARAMETERS[key]
    ordered = (lambda exponent, x: function(x, exponent)) if key == "ldexp" else function
    return [
        rule(functools.partial(ordered, *choice), reference, choice, xs, dtype)
        for choice in choices
    ]


def result(function, *args):
    value = function(*args)
    return value[function is np.divmod] if isinstance(value, tuple) else value


_known = {}  # By text, which tells the two zeros apart.


def rule(function, reference, parameters, points, dtype):
    """At those points where the function is smooth and all is in range."""
    kept, found, largest = [], [], float(np.finfo(dtype).max) / 1e3
    for point in np.array(points, dtype):
        try:
            with np.errstate(all="ignore"):
                value = result(function, *point)
        except (ArithmeticError, ValueError):
            continue
        if not abs(value) < largest or 0 < abs(value) < 1 / largest:
            continue
        if (key := (reference, repr((parameters, point.tolist())))) not in _known:
            bound = functools.partial(reference, *parameters)
            _known[key] = exact.derivatives(bound, point.tolist(), not np.iscomplexobj(value))
        if (known := _known[key]) and np.abs(
            [known.weight, *known.first, *known.second.flat]
        ).max() < largest:
            kept.append(point)
            found.append(known)
    assert len(kept) >= 5
    expected = exact.Derivatives(*(np.moveaxis(np.array(field), 0, -1) for field in zip(*found)))
    weights = (
        expected.weight
        if expected.weight.imag.any()
        else expected.weight.real.astype(np.finfo(dtype).dtype)
    )
    return Rule(function, np.array(kept).T, weights, expected)


def term(rule, arguments, weights):
    """Without a loop, whose iterations would become blocks that each compile."""
    return (weights * result(rule.function, *arguments)).real


def of_arrays(rules, arguments):
    return np.sum(np.concatenate([*map(term, rules, arguments, [rule.weights for rule in rules])]))


def of_jax_arrays(rules, arguments):
    twins = {FUNCTIONS[name]: twin for name, twin in IN_JAX.items()}
    rules = [rule._replace(function=twins[rule.function]) for rule in rules]
    return jnp.sum(
        jnp.concatenate([*map(term, rules, arguments, [rule.weights for rule in rules])])
    )


def of_numbers(rules, arguments):
    """Each iteration does the same.

    A function that has run out of points starts again, with no weight.
    """

    def one(rule, rows, n):
        at = n % len(rule.weights)
        return term(rule, map(lambda row: row[at], rows), rule.weights[at] * (n == at))  # noqa: C417, RUF100

    count = max(len(rule.weights) for rule in rules)
    return sum(sum(map(one, rules, arguments, itertools.repeat(n))) for n in range(count))


def as_parts(rows, sign):
    """A row for each real number.

    A gradient holds the negative of the slope in an imaginary part.
    """
    rows = np.array(rows)
    return (
        np.stack([rows.real, sign * rows.imag], 1).reshape(-1, rows.shape[1])
        if np.iscomplexobj(rows)
        else rows
    )


def of_modules(*modules):
    return [name for name in FUNCTIONS if name.partition(".")[0] in modules]


def is_own(name):
    """Whether the function of `math` or `cmath` has a rule that none of NumPy's has."""
    return name.partition(".")[2] in math_calls._OWN


class Way(NamedTuple):
    apply: Callable
    dtype: type
    names: list
    is_second_order: bool


REAL = [*of_modules("math"), "cmath.rect"]
COMPLEX_NUMBERS = [name for name in of_modules("cmath") if name not in REAL]
ON_THE_TAPE = [name for name, function in FUNCTIONS.items() if function in numbers.FUNCTIONS]
# Their formulas depend on the precision, or avoid an overflow.
FRAGILE = [
    f"numpy.{name}"
    for name in ("arcsinh", "arctan2", "divide", "hypot", "power", "reciprocal", "sinc", "tanh")
]
FRAGILE += [f"scipy.{name}" for name in ("erfcx", "expit", "i1e")]
WAYS = {
    "float64": Way(of_arrays, float, of_modules("numpy", "scipy"), True),
    "float32": Way(
        of_arrays, np.float32, of_modules("numpy", "scipy") if IS_THOROUGH else FRAGILE, False
    ),
    "complex": Way(of_arrays, complex, [f"numpy.{name}" for name in COMPLEX.split()], True),
    "traced": Way(of_jax_arrays, float, list(IN_JAX), True),
    # To second order numbers go the way of arrays.
    "scalar_tape": Way(of_numbers, float, ON_THE_TAPE, False),
    "math": Way(
        of_numbers,
        float,
        [name for name in REAL if name not in ON_THE_TAPE and not is_own(name)],
        False,
    ),
    "cmath": Way(
        of_numbers, complex, [name for name in COMPLEX_NUMBERS if not is_own(name)], False
    ),
    "own_math": Way(of_numbers, float, [*filter(is_own, REAL)], True),
    "own_cmath": Way(of_numbers, complex, [*filter(is_own, COMPLEX_NUMBERS)], True),
}


def swept(way):
    """For each name, its rules with their gradients and, to second order, directions and products
    with the Hessian.
    """
    apply, dtype, names, is_second_order = WAYS[way]
    named = [(name, rule) for name in names for rule in rules(name, np.dtype(dtype))]
    listed, rng = [rule for _, rule in named], np.random.default_rng(1)
    arguments, objective = (
        [list(rule.arguments) for rule in listed],
        functools.partial(apply, listed),
    )
    is_traced = apply is of_jax_arrays
    # XLA rewrites products and quotients, which could undo a formula's care. In float32 that shows
    # soonest.
    with (
        np.errstate(all="ignore"),
        jax.enable_x64(is_traced),
        quickly(is_compiled=dtype is np.float32),
    ):
        arguments = jax.tree.map(jnp.asarray, arguments) if is_traced else arguments
        columns = [mpiad.grad(objective)(arguments)]
        if is_second_order:
            directions = (
                rule.expected.scales * rng.uniform(0.5, 1, rule.expected.scales.shape)
                for rule in listed
            )
            directions = [
                list(v[::2] + 1j * v[1::2] if dtype is complex else v) for v in directions
            ]
            columns += [directions, *mpiad.hvp(objective, (arguments,), (directions,))]
    results = {name: [] for name in names}
    for (name, rule), *found in zip(named, *columns):
        results[name].append((rule, *map(as_parts, found, (-1, 1, -1))))
    return results


def faults(way, results):
    """Each slope is right relative to itself, apart from what a few roundings of the arguments
    would change.
    """
    limits, is_complex, wrong = np.finfo(WAYS[way].dtype), WAYS[way].dtype is complex, []
    relative = 1e-4 if limits.bits == 32 else 1e-9
    # The reference steps aside from a cut.
    rounding = 1e-11 if is_complex else 100 * float(limits.eps)
    for rule, gradient, *second_order in results:
        _, scales, first, second = rule.expected
        slopes, bends = np.abs(first).max(0), np.abs(second).sum(1).max(0)
        checks = [
            (
                "gradient",
                gradient,
                first,
                relative * (slopes if is_complex else abs(first)) + rounding * bends,
            )
        ]
        if second_order:
            direction, product = second_order
            room = 10 * (relative * bends + rounding * slopes)
            checks.append(("hvp", product, np.sum(second * (direction / scales), 1), room))
        for what, got, expected, room in checks:
            for n in np.flatnonzero(
                ~(np.abs(got - expected) <= room + 1e3 * float(limits.tiny)).all(0)
            ):
                wrong.append(
                    f"{what} at {rule.arguments[:, n]}: {got[:, n]}, expected {expected[:, n]}"
                )
    return wrong


@pytest.mark.parametrize("way", WAYS)
def test_rules(way):
    wrong = [
        f"{name}: {fault}" for name, results in swept(way).items() for fault in faults(way, results)
    ]
    assert not wrong, "\n".join(wrong)
