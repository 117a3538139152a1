"""Points where a primitive has no slope of its own: a tie in `max`, `abs` at zero, a root of zero.

Any convention for such a point is wrong for some smooth function, as for `max(u, 0) + min(u, 0)` or
`sqrt(x) ** 2`. So a derivative is first taken of the *watched* program, where every such point that
it passes through makes it NaN. It is then taken again at slightly moved arguments
(`gradient/special/limit.py`), of the *pinned* program: a root whose operand is still zero there is
zero all around, and has no slope.

A kink's *margin* is a quantity that is zero at the tie, such as the difference of two operands. The
watched program raises its alarm only where the margin can move, so a tie of constants is free.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir

from mpiad import compat
from mpiad.compat import Program
from mpiad.functions import with_tangents
from mpiad.transform.analysis.dataflow import equations, has_derivative
from mpiad.transform.plan import Care
from mpiad.transform.rewriting import Rewriter
from mpiad.transform.special import cells

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_EXTREMES = {"max": jnp.greater, "min": jnp.less}
_KINKS = {*_EXTREMES, *_COMPARISONS, "abs", "sign", "clamp", "sort", "rem"}
_KINKS |= {"reduce_max", "reduce_min", "cummax", "cummin"}
# For each primitive whose value is finite where its slope is not, the magnitude of the operand
# there.
_ROOTS = {"sqrt": 0, "cbrt": 0, "pow": 0, "atan2": 0, "asin": 1, "acos": 1, "acosh": 1}
# They give the places of entries, in an order of their own at a tie.
_CHOICES = {"argmax", "argmin", "sort", "top_k"}
# They may make an index from a mask, as `sum(x > knots)` and `where(u > 0, i - 1, i)` do.
_COUNTING = {"reduce_sum", "cumsum", "argmax", "argmin", "select_n", "add", "sub", "mul"}
# JAX's functions whose own rules choose a slope at a kink, and where those kinks are.
_RECTIFIERS = {"relu": (0,), "relu6": (0, 6)}
_RESHAPING = {"broadcast_in_dim", "reshape", "squeeze"}


def treated(program: Program, care: Care) -> Program:
    """Return the program to differentiate with this care. Its values are the same."""
    rewriter = {Care.WATCHFUL: _Watched, Care.PINNED: _Pinned}.get(care)
    return rewriter().rewritten(program) if rewriter and rewriter.changes(program) else program


def is_a_report(eqn: JaxprEqn) -> bool:
    """Return whether this is a print, or another callback with no result.

    A pinned program has none, since it is a repeat.
    """
    return (
        eqn.primitive.name in ("debug_print", "debug_callback", "io_callback") and not eqn.outvars
    )


class _Sided(Rewriter):
    """The part that both passes share, which turns `max` and `min` into selects.

    An infinite cotangent then does not reach the operand that lost.
    """

    keeps_checkpoints = True
    names: ClassVar[set[str]] = set(_EXTREMES)

    @classmethod
    def changes(cls, program: Program) -> bool:
        return any(map(cls.treats, equations(program)))

    @classmethod
    def treats(cls, eqn: JaxprEqn) -> bool:
        return eqn.primitive.name in cls.names and has_derivative(eqn.invars[0])

    def equation(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        if (beats := _EXTREMES.get(eqn.primitive.name)) and is_real(eqn.invars[0]):
            a, b = operands
            return [jnp.where(beats(a, b), a, jnp.where(beats(b, a), b, a / 2 + b / 2))]
        return super().equation(eqn, operands)


class _Pinned(_Sided):
    """The pass that takes the slope from a root of zero, and drops prints."""

    names: ClassVar[set[str]] = {*_EXTREMES, *_ROOTS}

    @classmethod
    def treats(cls, eqn: JaxprEqn) -> bool:
        return super().treats(eqn) or is_a_report(eqn)

    def equation(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        name = eqn.primitive.name
        if is_a_report(eqn):
            return []
        if name not in _ROOTS or not has_derivative(eqn.invars[0]):
            return super().equation(eqn, operands)
        x, *others = operands
        is_stuck = jnp.abs(x) == _ROOTS[name] if is_real(eqn.invars[0]) else x * x == _ROOTS[name]
        if name == "atan2":
            is_stuck &= others[0] == 0
        elif name == "pow":
            is_stuck &= (jnp.real(others[0]) < 2) & (others[0] != 1)
        (value,) = compat.bind(eqn, lax.stop_gradient(operands))
        harmless = 2 if name == "acosh" else 0.5
        (moving,) = compat.bind(eqn, [jnp.where(is_stuck, harmless, x), *others])
        return [jnp.where(is_stuck, value, moving)]


class _Watched(_Sided):
    """The pass that puts an alarm on each kink, and on what a tied mask or index selects."""

    names: ClassVar[set[str]] = _KINKS | _CHOICES

    def __init__(self) -> None:
        # For each mask, by its identity: the mask, and the differences of the operands that were
        # compared to make it.
        self._margins: dict[int, tuple[jax.Array, list[jax.Array]]] = {}
        # For each index that a choice has made: the index, a number that moves with the entries,
        # and whether any tie.
        self._indices: dict[int, tuple[jax.Array, tuple[jax.Array, jax.Array]]] = {}
        self._lookups: list[cells.Lookup] = []

    @classmethod
    def treats(cls, eqn: JaxprEqn) -> bool:
        is_special = _is_extreme_of_ranks(eqn) or cells.finds_a_cell(eqn) or bends(eqn)
        return super().treats(eqn) or bool(is_special)

    def rewritten(self, program: Program) -> Program:
        self.state = cells.empty_accounts(program)
        return super().rewritten(program)

    def equation(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        if _is_extreme_of_ranks(eqn):
            collective = eqn.params["collective"]._replace(watch=_watched_at_zeros)
            return compat.bind(
                eqn.replace(params=eqn.params | {"collective": collective}), operands
            )
        name = eqn.primitive.name
        results = self._with_indices(eqn, operands, super().equation(eqn, operands))
        margins = self._margins_of(operands)
        if name in _COMPARISONS and is_real(eqn.invars[0]) and eqn.invars[0] is not eqn.invars[1]:
            self._margins[id(results[0])] = results[0], [operands[0] - operands[1]]
        elif margins and name == "convert_element_type" and has_derivative(eqn.outvars[0]):
            return [_undecided_at_zeros(results[0], margins, True)]
        elif margins and name in ("not", "and", "or", "xor", "convert_element_type"):
            self._margins[id(results[0])] = results[0], margins
        elif margins and name in _RESHAPING:
            reshaped = [_like(eqn, operands[0], margin) for margin in margins]
            self._margins[id(results[0])] = results[0], reshaped
        elif margins and name == "select_n" and has_derivative(eqn.outvars[0]):
            watched = _watched_at_zeros(results[0], margins)
            return [_undecided_at_zeros(watched, margins, operands[1] != operands[-1])]
        elif name in _KINKS and has_derivative(eqn.outvars[0]):
            return _watched_kink(eqn, operands, results)
        elif places := bends(eqn):
            return [_watched_at_zeros(results[0], [operands[0] - bend for bend in places])]
        return results

    def _results(self, eqn: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
        if cells.finds_a_cell(eqn):
            return [self._cell(eqn, operands)]
        results = super()._results(eqn, operands)
        if eqn.primitive.name != "cond" or not (margins := self._margins_of(operands[:1])):
            return results
        return [
            _watched_at_zeros(y, margins) if has_derivative(v) else y
            for y, v in zip(results, eqn.outvars)
        ]

    def finish(self, results: Sequence[jax.Array]) -> list[jax.Array]:
        """Watch the numbers beside an index that leaves a loop, since it is not followed there."""
        choices = self._choices_of(results)
        return [_watched_at_choices(y, choices, _watched) for y in results]

    def _cell(self, eqn: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
        """Return the number of a table's cell, which is a choice for a point on an edge."""
        (cell,) = compat.bind(eqn, operands)
        choices = self._choices_of(operands)
        if not choices or operands[1:]:  # What has been rounded before is on no new edge.
            margin, is_tied, self.state = cells.edges(
                eqn, operands, cell, self.state, self._lookups
            )
            choices.append(_among(margin, is_tied))
        self._indices[id(cell)] = cell, _joined(choices)
        return cell

    def _with_indices(
        self, eqn: JaxprEqn, operands: list[jax.Array], results: list[jax.Array]
    ) -> list[jax.Array]:
        """Return the results, watched if they depend on an index that a choice has made."""
        choices = self._choices_of(operands)
        name = eqn.primitive.name
        kept = int(name == "sort")  # Its keys are watched entry by entry.
        if name in _CHOICES and is_real(eqn.invars[0]) and results[kept:]:
            choices.append(_choice(eqn, operands[0], results))
        elif name in _COUNTING and not has_derivative(eqn.outvars[0]):
            choices += [_among(margin, margin == 0) for margin in self._margins_of(operands)]
        if not choices:
            return results
        joined = _joined(choices)
        self._indices |= {
            id(y): (y, joined) for y, v in zip(results, eqn.outvars) if not has_derivative(v)
        }
        watch = _undecided if name == "convert_element_type" else _watched
        return [*results[:kept], *(_watched_at_choices(y, [joined], watch) for y in results[kept:])]

    def _choices_of(self, operands: Sequence[jax.Array]) -> list[tuple[jax.Array, jax.Array]]:
        return [self._indices[id(x)][1] for x in operands if id(x) in self._indices]

    def _margins_of(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            margin
            for operand in operands
            for margin in self._margins.get(id(operand), (None, ()))[1]
        ]


def _watched_kink(
    eqn: JaxprEqn, operands: list[jax.Array], results: list[jax.Array]
) -> list[jax.Array]:
    name, x, y = eqn.primitive.name, operands[0], results[0]
    if not is_real(eqn.invars[0]):
        if name not in ("abs", "sign"):
            return results
        return [_watched(y, jnp.real(x) + jnp.pi * jnp.imag(x), x == 0)]
    if name in ("abs", "sign"):
        return [_watched_at_zeros(y, [x]) if name == "abs" else _undecided_at_zeros(y, [x], True)]
    if name == "rem":  # A periodic function of it may have a kink where it jumps.
        return [_watched(y, y, (y == 0) & (x != 0))]
    if name in ("max", "min", "clamp"):
        return [_watched_at_zeros(y, [a - b for a, b in pairwise(operands)])]
    if name in ("reduce_max", "reduce_min"):
        axes = eqn.params["axes"]
        return [_watched(y, y, jnp.sum(x == jnp.expand_dims(y, axes), axes) > 1)]
    axis = eqn.params["dimension" if name == "sort" else "axis"]
    if x.shape[axis] < 2:
        return results
    if name == "sort":
        # Any entry could come to a tied place.
        every = jnp.sum(_weighted(x, axis), axis, keepdims=True)
        return [
            _watched(y, every, (y == jnp.roll(y, 1, axis)) | (y == jnp.roll(y, -1, axis))),
            *results[1:],
        ]
    earlier = jnp.roll(y, -1 if eqn.params["reverse"] else 1, axis)
    first = x.shape[axis] - 1 if eqn.params["reverse"] else 0
    is_first = lax.broadcasted_iota(jnp.int32, x.shape, axis) == first
    return [_watched(y, x - earlier, (x == earlier) & ~is_first)]


def _choice(eqn: JaxprEqn, x: jax.Array, results: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Return a number that moves with the entries that are chosen among, and whether any tie."""
    name = eqn.primitive.name
    fixed = lax.stop_gradient(x)
    if name in ("argmax", "argmin"):
        axis = eqn.params["axes"][0]
        chosen = (jnp.max if name == "argmax" else jnp.min)(fixed, axis, keepdims=True)
    else:
        axis, chosen = eqn.params.get("dimension", eqn.params.get("axis", -1)), results[0]
    is_tied = jnp.any(jnp.diff(chosen, axis=axis) == 0)
    if name != "sort" and chosen.shape[axis]:
        is_tied |= jnp.any(jnp.sum(fixed == jnp.take(chosen, jnp.array([-1]), axis), axis) > 1)
    return jnp.sum(_weighted(x, axis % x.ndim)), is_tied


def _among(margin: jax.Array, is_tied: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a number that moves with the tied entries' margins, and whether there are any."""
    return jnp.sum(_weighted(jnp.where(is_tied, margin, 0).ravel(), 0)), jnp.any(is_tied)


def _joined(choices: Sequence[tuple[jax.Array, jax.Array]]) -> tuple[jax.Array, jax.Array]:
    probes, ties = zip(*choices)
    return jnp.asarray(sum(probes)), jnp.array(ties).any()


def bends(eqn: JaxprEqn) -> tuple[int, ...]:
    """Return the kinks of a call of one of `_RECTIFIERS`, and none for another equation."""
    known = compat.library_function(eqn)
    return _RECTIFIERS.get(known[0], ()) if known and is_real(eqn.outvars[0]) else ()


def _weighted(x: jax.Array, axis: int) -> jax.Array:
    """Weigh the entries unequally, so that their tangents do not cancel in a sum along the axis."""
    return x * jnp.sqrt(2 + lax.broadcasted_iota(x.dtype, x.shape, axis))


def _watched_at_choices(
    y: jax.Array, choices: Sequence[tuple[jax.Array, jax.Array]], watch: Callable[..., jax.Array]
) -> jax.Array:
    if not choices or not jnp.issubdtype(jnp.result_type(y), jnp.inexact):
        return y
    for probe, is_tied in choices:
        margin = jnp.broadcast_to(probe, jnp.shape(y)).astype(y.dtype)
        y = watch(y, margin, jnp.broadcast_to(is_tied, jnp.shape(y)))
    return y


def _is_extreme_of_ranks(eqn: JaxprEqn) -> bool:
    collective = eqn.params.get("collective")
    return bool(
        collective
        and collective.op in ("MAX", "MIN")
        and jnp.issubdtype(eqn.params["dtype"], jnp.floating)
    )


def _like(eqn: JaxprEqn, mask: jax.Array, margin: jax.Array) -> jax.Array:
    return compat.bind(eqn, [jnp.broadcast_to(margin, jnp.shape(mask))])[0]


def is_real(atom: Var | Literal) -> bool:
    return has_derivative(atom) and jnp.issubdtype(compat.shape_of(atom.aval).dtype, jnp.floating)


def _watched_at_zeros(y: jax.Array, margins: Sequence[jax.Array]) -> jax.Array:
    for margin in margins:
        y = _watched(y, margin, margin == 0)
    return y


def _undecided_at_zeros(
    y: jax.Array, margins: Sequence[jax.Array], jumps: jax.Array | bool
) -> jax.Array:
    """Return `y` with an alarm that goes off where it `jumps`, even if its cotangent is zero.

    The second factor of `x * (x != 0)` has such a cotangent.
    """
    for margin in margins:
        is_tied = jnp.broadcast_to((margin == 0) & jumps, y.shape)
        y = _undecided(y, jnp.broadcast_to(margin, y.shape).astype(y.dtype), is_tied)
    return y


_undecided = with_tangents(
    lambda y, margin, is_tied: y,
    lambda dot, *_: dot,
    # The outer select keeps another alarm's NaN from a margin that is not tied.
    lambda dot, *values: jnp.where(values[-1], dot * jnp.where(values[-1], jnp.nan, 0), 0),
    lambda dot, *_: dot,
)


@jax.custom_jvp
def _watched(y: jax.Array, margin: jax.Array, is_tied: jax.Array) -> jax.Array:
    """Return `y`. Its derivative is NaN wherever it meets the margin's at a tie."""
    return y


def _watched_jvp(operands: Sequence[jax.Array], dots: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    (y, _, is_tied), (y_dot, margin_dot, _) = operands, dots
    y_dot = jnp.zeros_like(y) if isinstance(y_dot, jax.custom_derivatives.SymbolicZero) else y_dot
    if not isinstance(margin_dot, jax.custom_derivatives.SymbolicZero):
        spread = (
            jnp.broadcast_to(x, jnp.shape(y)) for x in (margin_dot.astype(y_dot.dtype), is_tied)
        )
        y_dot += _ALARM.bind(*spread)
    return _watched(*operands), y_dot


_watched.defjvp(_watched_jvp, symbolic_zeros=True)


def _alarm(derivative: jax.Array, is_tied: jax.Array) -> jax.Array:
    zeros = jnp.zeros_like(derivative)
    return jnp.where(is_tied & (derivative != 0), zeros + jnp.nan, zeros)


def _alarm_transposed(bar: Any, derivative: object, is_tied: jax.Array) -> list[jax.Array | None]:
    return [_ALARM.bind(compat.instantiated(bar), is_tied), None]


# To JAX this is linear in the derivative, and its own transpose. So it serves both modes and the
# second order.
_ALARM = Primitive("mpiad_alarm")
_ALARM.def_impl(_alarm)
_ALARM.def_abstract_eval(lambda derivative, is_tied: derivative)
mlir.register_lowering(_ALARM, mlir.lower_fun(_alarm, multiple_results=False))
ad.defjvp(_ALARM, lambda dot, derivative, is_tied: _ALARM.bind(dot, is_tied), None)
compat.set_transposition(_ALARM, _alarm_transposed)
batching.defbroadcasting(_ALARM)
