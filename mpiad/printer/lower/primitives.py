"""The table of JAX's primitives that can be printed, each with the function that lowers it."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from mpiad.printer import literals
from mpiad.printer.graph import GraphValue, Type
from mpiad.printer.lower import arrays, elementwise, indexing, indices, linear_algebra
from mpiad.printer.lower.step import LoweringStep, PrimitiveLowering, Unprintable

_IDENTITIES = (
    "copy stop_gradient optimization_barrier name device_put sharding_constraint pvary reshard"
    " stage"
)
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "and": "all", "or": "any"}
_CUMULATIVE = {
    "cumsum": "np.cumsum",
    "cumprod": "np.cumprod",
    "cumlogsumexp": "np.logaddexp.accumulate",
    "cummax": "np.maximum.accumulate",
    "cummin": "np.minimum.accumulate",
}


def _apply(name: str, text: str = "") -> Callable[[LoweringStep], GraphValue]:
    return lambda step: elementwise.apply(step.b, name, step.args, step.type, text)


def _integer_pow(step: LoweringStep) -> GraphValue:
    exponent = step.param("y")
    if exponent == 1:
        return step.args[0]
    return elementwise.apply(step.b, "power", step.args, step.type, f"{{0}} ** {exponent}")


def _pow(step: LoweringStep) -> GraphValue:
    args = [arrays.converted(step.b, x, step.type.dtype) for x in step.args]
    return elementwise.apply(step.b, "pow", args, step.type)


def _polynomial(step: LoweringStep) -> GraphValue:
    x, *coefficients, result = step.args
    for coefficient in reversed(coefficients):
        result = elementwise.apply(step.b, "fma", [result, x, coefficient], step.type)
    return arrays.broadcast(step.b, result, step.type.shape)


def _round(step: LoweringStep) -> GraphValue:
    is_even = step.param("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN
    text = "np.rint({0})" if is_even else "np.trunc({0} + np.copysign(0.5, {0}))"
    return elementwise.apply(step.b, "round", step.args, step.type, text)


def _select_n(step: LoweringStep) -> GraphValue:
    which, result, *others = step.args
    for number, case in enumerate(others, 1):
        chosen = which
        if which.dtype != bool:
            operands = [which, step.b.constant(number, which.dtype)]
            chosen = elementwise.apply(step.b, "eq", operands, Type(which.shape, np.dtype(bool)))
        result = elementwise.apply(step.b, "select", [chosen, result, case], step.type)
    return result


def _bitcast(step: LoweringStep) -> GraphValue:
    if step.type.shape != step.args[0].shape:
        raise Unprintable("between dtypes of different sizes")
    return step.compute(f"np.array({{0}}).view({literals.dtype(step.type.dtype)})[()]")


def _shift_right_logical(step: LoweringStep) -> GraphValue:
    unsigned, own = f"np.uint{8 * step.type.dtype.itemsize}", literals.dtype(step.type.dtype)
    return step.compute(f"(np.array({{0}}).view({unsigned}) >> {unsigned}({{1}})).view({own})")


def _reduce_precision(step: LoweringStep) -> GraphValue:
    if step.param("mantissa_bits") < np.finfo(step.type.dtype).nmant:
        raise Unprintable
    return step.args[0]


def _reshape(step: LoweringStep) -> GraphValue:
    order = step.eqn.params.get("dimensions") if step.eqn.primitive.name == "reshape" else None
    x = step.args[0] if order is None else arrays.transpose(step.b, step.args[0], tuple(order))
    return arrays.reshape(step.b, x, step.type.shape)


def _broadcast_in_dim(step: LoweringStep) -> GraphValue:
    lengths = dict(zip(step.param("broadcast_dimensions"), step.args[0].shape))
    aligned = tuple(
        lengths.get(axis, 1) for axis in range(min(lengths, default=0), len(step.type.shape))
    )
    x = arrays.reshape(step.b, step.args[0], aligned) if lengths else step.args[0]
    return arrays.broadcast(step.b, x, step.type.shape)


def _iota(step: LoweringStep) -> GraphValue:
    shape, dtype = step.type
    axis = step.param("dimension")
    counted = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return step.b.constant(np.broadcast_to(counted, shape), dtype)


def _rev(step: LoweringStep) -> GraphValue:
    axes = step.param("dimensions")
    if not axes:
        return step.args[0]
    words = ", ".join("::-1" if axis in axes else ":" for axis in range(max(axes) + 1))
    return step.b.compute(f"{{0}}[{words}]", step.args, step.type, kind="view")


def _joined(function: str, parameter: str) -> Callable[[LoweringStep], GraphValue]:
    def lower(step: LoweringStep) -> GraphValue:
        axis = step.param(parameter)
        parts = [arg for arg in step.args if function == "stack" or arg.shape[axis]] or step.args
        if len(parts) == 1:
            return arrays.reshape(step.b, parts[0], step.type.shape)
        numbers = [
            op.args[0] for part in parts if (op := part.made_by("reshape")) and not op.args[0].shape
        ]
        listed = ", ".join(f"{{{number}}}" for number in range(len(parts)))
        if len(numbers) == len(parts) and len(step.type.shape) == 1:
            return step.compute(f"np.array([{listed}])", numbers)
        return step.compute(f"np.{function}([{listed}]{f', axis={axis}' if axis else ''})", parts)

    return lower


def _split(step: LoweringStep) -> list[GraphValue]:
    (x,) = step.args
    ends = itertools.accumulate(map(int, step.param("sizes")), initial=0)
    ranges = itertools.starmap(range, itertools.pairwise(ends))
    return [
        arrays.get(step.b, x, indices.along(x.shape, part, step.param("axis"))) for part in ranges
    ]


def _unstack(step: LoweringStep) -> list[GraphValue]:
    (x,) = step.args
    return [
        arrays.get(step.b, x, indices.along(x.shape, n, step.param("axis")))
        for n in range(len(step.types))
    ]


def _axis(axes: Sequence[int], x: GraphValue) -> str:
    return "" if len(axes) == len(x.shape) else f", axis={literals.shape(tuple(map(int, axes)))}"


def _with_dtype(step: LoweringStep, text: str) -> GraphValue:
    """Compute a reduction in the dtype that JAX gives it.

    NumPy widens the sums of short integers, and its positions always have 64 bits.
    """
    is_short = step.type.dtype.kind in "iu" and step.type.dtype.itemsize < 8
    return step.compute(f"{text}.astype({literals.dtype(step.type.dtype)})" if is_short else text)


def _reduction(function: str) -> Callable[[LoweringStep], GraphValue]:
    def lower(step: LoweringStep) -> GraphValue:
        (x,) = step.args
        axes = step.param("axes")
        if function in ("all", "any") and x.dtype != bool:
            raise Unprintable("on integers")
        if not function.startswith("arg") and math.prod(x.shape[axis] for axis in axes) == 1:
            return arrays.reshape(step.b, x, step.type.shape)
        text = f"np.{function}({{0}}{_axis(axes, x)})"
        negation = x.made_by("neg") if function == "sum" and x.dtype.kind in "fc" else None
        if negation and not x.name:
            return elementwise.apply(step.b, "neg", [step.compute(text, negation.args)], step.type)
        return _with_dtype(step, text)

    return lower


def _cumulative(function: str) -> Callable[[LoweringStep], GraphValue]:
    def lower(step: LoweringStep) -> GraphValue:
        axis = _axis([step.param("axis")], step.args[0])
        if step.param("reverse"):
            return _with_dtype(step, f"np.flip({function}(np.flip({{0}}{axis}){axis}){axis})")
        return _with_dtype(step, f"{function}({{0}}{axis})")

    return lower


def _sort(step: LoweringStep) -> list[GraphValue]:
    axis = step.param("dimension")
    keys = step.args[: step.param("num_keys")]
    listed = ", ".join(f"{{{number}}}" for number in reversed(range(len(keys))))
    text = (
        f"np.lexsort([{listed}], {axis})"
        if len(keys) > 1
        else f'np.argsort({{0}}, {axis}, "stable")'
    )
    order = step.b.compute(text, keys, Type(keys[0].shape, np.dtype(np.int64)))
    order.hint = "order"
    return [
        step.b.compute(f"np.take_along_axis({{0}}, {{1}}, {axis})", [x, order], x.type)
        for x in step.args
    ]


def _top_k(step: LoweringStep) -> list[GraphValue]:
    (x,) = step.args
    axis = step.eqn.params.get("axis", -1)
    values, positions = step.types
    falling = "-{0}" if x.dtype.kind == "f" else "~{0}"
    text = f'np.argsort({falling}, {axis}, "stable").take(range({step.param("k")}), {axis})'
    order = step.b.compute(text, [x], Type(positions.shape, np.dtype(np.int64)))
    largest = step.b.compute(f"np.take_along_axis({{0}}, {{1}}, {axis})", [x, order], values)
    return [largest, arrays.converted(step.b, order, positions.dtype)]


def _fft(step: LoweringStep) -> GraphValue:
    name = lax.FftType(step.param("fft_type")).name.lower()
    lengths = tuple(step.param("fft_lengths"))
    if len(lengths) == 1:
        return step.compute(f"np.fft.{name}({{0}}, {lengths[0]})")
    return step.compute(f"np.fft.{name}n({{0}}, {lengths}, {tuple(range(-len(lengths), 0))})")


def _platform_index(step: LoweringStep) -> GraphValue:
    platforms = step.param("platforms")
    for_cpu = [n for n, names in enumerate(platforms) if names and "cpu" in names]
    return step.b.constant(for_cpu[0] if for_cpu else platforms.index(None), step.type.dtype)


PRIMITIVES: dict[str, PrimitiveLowering] = {
    **{name: _apply(name) for name in elementwise.TEXTS},
    **dict.fromkeys(_IDENTITIES.split(), lambda step: step.args),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("empty", "empty2", "zeros_like"), lambda step: step.b.filled(0, step.type)),
    **{f"reduce_{name}": _reduction(function) for name, function in _REDUCTIONS.items()},
    **{name: _reduction(name) for name in ("argmax", "argmin")},
    **{name: _cumulative(function) for name, function in _CUMULATIVE.items()},
    **indexing.PRIMITIVES,
    **linear_algebra.PRIMITIVES,
    "add_any": _apply("add"),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": _joined("concatenate", "dimension"),
    "convert_element_type": lambda step: arrays.converted(step.b, step.args[0], step.type.dtype),
    "fft": _fft,
    "imag": lambda step: step.b.compute("{0}.imag", step.args, step.type, kind="view"),
    "integer_pow": _integer_pow,
    "iota": _iota,
    "platform_index": _platform_index,
    "polynomial": _polynomial,
    "pow": _pow,
    "real": lambda step: step.b.compute("{0}.real", step.args, step.type, kind="view"),
    "reduce_precision": _reduce_precision,
    "rev": _rev,
    "round": _round,
    "select_n": _select_n,
    "shift_right_logical": _shift_right_logical,
    "sort": _sort,
    "split": _split,
    "stack": _joined("stack", "axis"),
    "tile": lambda step: step.compute(f"np.tile({{0}}, {tuple(step.param('reps'))})"),
    "top_k": _top_k,
    "transpose": lambda step: arrays.transpose(
        step.b, step.args[0], tuple(map(int, step.param("permutation")))
    ),
    "unstack": _unstack,
}
