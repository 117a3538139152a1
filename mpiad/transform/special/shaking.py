"""A program whose rounding errors are exaggerated, to measure what they do to its derivative.

Near zero, `1 - cos(x)` rounds to a constant. The derivative of a formula that divides it by `x`
then looks steady and is wrong, and no choice of arguments shows that. So in the *shaken* program
each result that was rounded gets a made-up relative error of up to `ROUNDINGS` times
epsilon. The change in the derivative, scaled back to one rounding, estimates each entry's error.

An error has no slope. So it also shows a derivative that cancels where the value does not, as that
of `expm1(x) / x` does.

The made-up errors keep the ties that a program may rely on. An exact result stays as it is, and
the error of any other is a hash of the numbers at hand, so equal computations stay equal, on all
ranks. `factor` serves jaxprs, the NumPy interpreter and scalar tapes.

The user's own derivative rules are formulas too, so they are shaken with their functions.
"""

import re
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from mpiad import compat
from mpiad.compat import Program, While
from mpiad.transform.analysis.dataflow import has_derivative
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array, PyTree

ROUNDINGS = 32
# The names of operations, as JAX and as NumPy spell them.
SUMS = re.compile(r"add|sub(tract)?")
PRODUCTS = re.compile(r"mul(tiply)?|div(ide)?|square|reciprocal|integer_pow(er)?")
_FUNCTIONS = re.compile(
    r"exp(2|m1)?|log(2|10|1p|istic|addexp)?|(a|arc)?(sin|cos|tan)[h2]?|r?sqrt|cbrt|pow(er)?|hypot"
    r"|erfc?|[a-z]*gamma|bessel_\w+|custom_jvp_call"
)
# Those that add up many terms. Their operands have other shapes, so their own result is hashed.
_TOTALS = re.compile(
    r"sums?|matmul|dot_general|conv_general_dilated|(reduce_|cum)(sum|prod)|scatter[-_]add|fft"
    r"|lu|qr|svd|eigh?|cholesky|(triangular|tridiagonal|custom_linear)_solve"
)
_CASTS = re.compile(r"cast|convert_element_type")
EXACT_BITS = 12  # A product counts as exact if this many of its last bits are zero.
MIXERS = {4: 0x9E3779B1, 8: 0x9E3779B97F4A7C15}  # Odd multipliers for the hash, by item size.
# Later passes of a while loop are not shaken, since a solver might never reach its tolerance.
SHAKEN_PASSES = 100


def rounds(name: str, dtype: np.dtype) -> bool:
    """Return whether an operation of this name and result type is one that gets shaken."""
    return dtype.char in "fdFD" and any(
        kind.fullmatch(name) for kind in (SUMS, PRODUCTS, _FUNCTIONS, _TOTALS)
    )


def narrows(name: str, source: np.dtype, target: np.dtype) -> bool:
    """Return whether an operation is a cast that rounds, and so gets shaken too."""
    return bool(_CASTS.fullmatch(name)) and source.char + target.char in ("df", "DF")


def factor(xp: ModuleType, name: str, operands: Sequence[Array], y: Array) -> Array:
    """Return the numbers near 1 that shake the result `y`. `xp` is `numpy` or `jax.numpy`."""
    info = np.finfo(y.dtype)
    salt = 0
    if SUMS.fullmatch(name):
        a, b = operands[0], operands[1] if name == "add" else -operands[1]
        y = xp.where(xp.isnan(y), 0, y)  # Or XLA would fold `(1 + b) - 1` into `b`.
        key = (a - (y - b)) + (b - (y - a))  # About what rounding has dropped.
    elif PRODUCTS.fullmatch(name) or _TOTALS.fullmatch(name):
        key = y
    elif _CASTS.fullmatch(name):
        key = operands[0] - y
    else:
        # Results that have rounded to one number, as cos(x) and cosh(x) do, must come apart.
        key = sum(operands[1:], operands[0])
        salt = zlib.crc32(name.encode())
    if xp.iscomplexobj(key):
        key = xp.real(key) + np.pi * xp.imag(key)
    size = info.dtype.itemsize
    word = np.dtype(f"u{size}").type
    mantissa = xp.asarray(key, info.dtype).view(word) & word(2**info.nmant - 1)
    is_exact = mantissa % word(2**EXACT_BITS) == 0 if PRODUCTS.fullmatch(name) else key == 0
    hashed = (mantissa + word(salt + 1)) * word(MIXERS[size])
    hashed = ((hashed ^ (hashed >> word(info.bits // 2))) * word(MIXERS[size])).view(f"i{size}")
    uniform = hashed.astype(info.dtype) / 2.0**info.bits  # Between -1/2 and 1/2.
    error = (uniform + xp.copysign(0.5, uniform)) * (ROUNDINGS * float(info.eps))
    return xp.where(is_exact, 1, 1 + error).astype(info.dtype)  # type: ignore[no-any-return]


def shaken(program: Program, has_switch: bool = False) -> Program:
    """Return the shaken program. If it `has_switch`, a new last input says whether to shake."""

    def run(*args: jax.Array) -> list[Array]:
        if has_switch:
            return _Shaking(args[-1]).body(program, args[:-1])
        return _Shaking(True).body(program, args)

    shapes = [compat.shape_of(aval) for aval in program.in_avals]
    return compat.trace(run, *shapes, *[jax.ShapeDtypeStruct((), bool)] * has_switch)[0]


class _Shaking(Rewriter):
    keeps_checkpoints = True

    def __init__(self, is_on: jax.Array | bool) -> None:
        self._is_on = is_on

    def body(self, program: Program, args: Sequence[Array]) -> list[Array]:
        return self._inlined(program, args)

    def equation(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if name == "custom_vjp_call":
            return self._custom_vjp(eqn, operands)
        if name == "custom_jvp_call" and not compat.library_function(eqn):
            return self._custom_jvp(eqn, operands)
        results = super().equation(eqn, operands)
        if eqn.effects and not _sums_over_ranks(eqn):
            return results
        pairs = zip(results, eqn.outvars)
        return [self._result(eqn, operands, y) if has_derivative(v) else y for y, v in pairs]

    def _result(self, eqn: JaxprEqn, operands: list[Array], result: Array) -> jax.Array:
        name, y = "sum" if eqn.effects else eqn.primitive.name, jnp.asarray(result)
        sources = (compat.shape_of(x.aval) for x in eqn.invars[:1] if has_derivative(x))
        # A weak type is that of a number in the source, which rounds alike at all arguments.
        is_narrowed = any(not x.weak_type and narrows(name, x.dtype, y.dtype) for x in sources)
        if not (is_narrowed or rounds(name, y.dtype)):
            return y
        given = [y] if name == "custom_jvp_call" else [jnp.asarray(x) for x in operands]
        shake = factor(jnp, name, lax.stop_gradient(given), lax.stop_gradient(y))
        fixed = lax.stop_gradient(y)
        return y + jnp.where(self._is_on & jnp.isfinite(fixed), fixed * (shake - 1), 0)

    def _custom_vjp(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        moving = _moving(eqn)

        def forward(is_on: jax.Array, *args: jax.Array) -> tuple[list[Array], PyTree]:
            results, pullback = _run(is_on, lambda x: compat.pulled_back(eqn, x, moving), args)
            return results, (is_on, pullback)

        def backward(residuals: PyTree, bars: list[Array]) -> tuple[jax.Array | None, ...]:
            is_on, pullback = residuals
            inexact = [bar for bar, y in zip(bars, eqn.outvars) if has_derivative(y)]
            (shares,) = _run(is_on, pullback, inexact)
            return None, *shares

        call = jax.custom_vjp(lambda is_on, *args: _shaken_body(eqn, is_on, args))
        call.defvjp(forward, backward)
        return list(call(jnp.asarray(self._is_on), *operands))

    def _custom_jvp(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        """Shake what the rule computes from the operands. Its work on tangents must stay linear."""
        moving = _moving(eqn)

        def linearized(args: Sequence[jax.Array]) -> tuple[list[Array], PyTree]:
            def apply(given: list[jax.Array | None]) -> list[Array]:
                return compat.bind(eqn, [x if y is None else y for x, y in zip(args, given)])

            return jax.linearize(apply, [x if flag else None for x, flag in zip(args, moving)])

        def rule(args: Sequence[jax.Array], dots: Sequence[jax.Array]) -> PyTree:
            results, push = _run(args[0], linearized, args[1:])
            return results, push([dot if flag else None for dot, flag in zip(dots[1:], moving)])

        call = jax.custom_jvp(lambda is_on, *args: _shaken_body(eqn, is_on, args))
        call.defjvp(rule)
        return list(call(jnp.asarray(self._is_on), *operands))

    def _while(self, loop: While, operands: list[Array]) -> list[Array]:
        if loop.is_batched:
            return Rewriter._while(Rewriter(), loop, operands)
        consts, initial, _ = loop.loop.split(operands[loop.test_consts :])

        def test(state: tuple[jax.Array, list[Array]]) -> jax.Array:
            (goes_on,) = Rewriter().body(loop.test, operands[: loop.test_consts] + state[1])
            return jnp.asarray(goes_on)

        def step(state: tuple[jax.Array, list[Array]]) -> tuple[jax.Array, list[Array]]:
            passes, carries = state
            shaking = _Shaking(self._is_on & (passes < SHAKEN_PASSES))
            return passes + 1, shaking.body(loop.loop.body, consts + carries)

        return list(lax.while_loop(test, step, (jnp.int32(0), initial))[1])


def _sums_over_ranks(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "mpi_wait_collective":
        return False
    return bool(eqn.params["collective"].row.combines) and eqn.params["collective"].op == "SUM"


def _moving(eqn: JaxprEqn) -> list[bool]:
    """Return which operands of a function with a rule of its own that rule has a derivative for."""
    closed_over = eqn.params["num_consts"]
    return [n >= closed_over and has_derivative(x) for n, x in enumerate(eqn.invars)]


def _shaken_body(eqn: JaxprEqn, is_on: jax.Array, args: Sequence[jax.Array]) -> list[Array]:
    (body,) = compat.sub_programs(eqn)
    return _Shaking(is_on).body(body, args)


def _run(is_on: jax.Array, function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    """Call a function of one tree of arrays, shaken."""
    program, shapes = compat.trace(function, argument)
    results = _Shaking(is_on).body(program, jax.tree.leaves(argument))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
