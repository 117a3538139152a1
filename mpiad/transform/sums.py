"""Long sums of cotangents within local work, in less than double precision.

A value that is read n times gets n cotangents. XLA adds them one after another, and so loses about
n roundings, in scatters, in products of a matrix and a vector, and in convolutions with one filter.
Where those are long, they run in double precision here. Its reductions and its other products add
in blocks already.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from mpiad import compat
from mpiad.compat import Program
from mpiad.transform.analysis.dataflow import Derivative, equations, has_derivative, largest_array
from mpiad.transform.loop_totals import longest
from mpiad.transform.rewriting import Rewriter
from mpiad.typing import Array

# A convolution sums in blocks, and so has the error of a sum that is this much shorter.
_CONVOLUTION_BLOCK = 64


def pulled_back(
    pullback: Callable[[Sequence[Array]], Sequence[Array]],
    bars: Sequence[Array],
    eqns: Sequence[JaxprEqn],
) -> Sequence[Array]:
    """Apply JAX's pullback of these equations, with its long sums in double precision."""
    inner = (
        found for eqn in eqns for body in compat.sub_programs(eqn) for found in equations(body)
    )
    if not any(map(_may_be_long, (*eqns, *inner))):
        return pullback(bars)
    program, _ = compat.trace(pullback, bars)
    is_long = any(map(_in_double_precision, equations(program)))
    return _LongSums().body(program, bars) if is_long else compat.run(program, *bars)


def _may_be_long(eqn: JaxprEqn) -> bool:
    """Whether the equation's transpose may be a long sum. It saves tracing most pullbacks twice."""
    if eqn.primitive.name not in ("gather", "dot_general", "conv_general_dilated"):
        return False
    result = eqn.outvars[0]
    if not has_derivative(result):
        return False
    return largest_array(eqn) > longest(compat.shape_of(result.aval).dtype)


class _LongSums(Rewriter):
    def equation(self, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if not (function := _in_double_precision(eqn)):
            return super().equation(eqn, operands)
        dtype = compat.shape_of(eqn.outvars[0].aval).dtype
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            shapes = (compat.shape_of(atom.aval) for atom in eqn.invars)
            program, _ = compat.trace(lambda *args: function(eqn, *args).astype(dtype), *shapes)
        return [_WIDE.bind(*operands, program=program, is_product=function is not _scatter)]


def _in_double_precision(eqn: JaxprEqn) -> Callable[..., Array] | None:
    """The function that computes the equation's result instead, if that is a long sum."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("scatter-add", "dot_general", "conv_general_dilated"):
        return None
    if not has_derivative(eqn.outvars[0]):
        return None
    first, second, *_, result = (compat.shape_of(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    most = longest(result.dtype)
    if name == "scatter-add":
        batch_axes = params["dimension_numbers"].scatter_indices_batching_dims
        batches = math.prod(second.shape[axis] for axis in batch_axes)
        is_long = math.prod(second.shape[:-1]) > most * batches and not params["unique_indices"]
        return _scatter if is_long else None
    most = max(most, longest(jnp.float32))  # XLA adds products in float32 at least.
    if name == "dot_general":
        (summed, _), (batch, _) = params["dimension_numbers"]
        terms, batches = (math.prod(first.shape[axis] for axis in axes) for axes in (summed, batch))
        return _product if terms > most and terms * batches in (first.size, second.size) else None
    filters = second.shape[params["dimension_numbers"].rhs_spec[0]]
    return _convolution if filters == 1 and second.size > most * _CONVOLUTION_BLOCK else None


def _widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float64))


def _scatter(eqn: JaxprEqn, x: Array, indices: Array, updates: Array) -> Array:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    return lax.scatter_add(_widened(x), indices, _widened(updates), numbers, mode=mode)


def _product(eqn: JaxprEqn, a: Array, b: Array) -> Array:
    """A product as a reduction, which XLA fuses with the conversion.

    A dot product would need a wide copy of the matrix.
    """

    def arranged(x: Array, summed: Sequence[int], batch: Sequence[int]) -> Array:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        lengths = (math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed))
        return x.transpose(*batch, *free, *summed).reshape(*lengths)

    a, b = map(arranged, (a, b), *eqn.params["dimension_numbers"])
    return jnp.sum(_widened(a * b), -1).reshape(compat.shape_of(eqn.outvars[0].aval).shape)


def _convolution(eqn: JaxprEqn, *operands: Array) -> Array:
    unrounded = eqn.replace(params=eqn.params | {"preferred_element_type": None})
    return compat.bind(unrounded, list(map(_widened, operands)))[0]


def _run(*operands: Array, program: Program, is_product: bool) -> Array:
    with jax.enable_x64(True):
        return compat.run(program, *operands)[0]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: object) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(_run, multiple_results=False)(ctx, *operands, **params)


def _push(
    operands: Sequence[Array], dots: Sequence[Derivative], **params: object
) -> tuple[Array, Array]:
    """The tangent of a wide equation.

    A product is linear in each of its factors, and a scatter in its array and its updates together.
    """
    bind = partial(_WIDE.bind, **params)
    if not params["is_product"]:
        x_dot, updates_dot = (
            jnp.zeros_like(operands[n]) if dots[n] is None else dots[n] for n in (0, 2)
        )
        return bind(*operands), bind(x_dot, operands[1], updates_dot)
    terms = [
        bind(*operands[:n], dot, *operands[n + 1 :])
        for n, dot in enumerate(dots)
        if dot is not None
    ]
    return bind(*operands), reduce(operator.add, terms)


def _batch(
    size: int, operands: Sequence[Array], axes: Sequence[int | None], **params: object
) -> tuple[Array, int | None]:
    """Run a wide equation for each member of a batch in turn. Its program has fixed shapes."""
    batched = {
        n: jnp.moveaxis(operands[n], axis, 0) for n, axis in enumerate(axes) if axis is not None
    }

    def one(member: dict[int, jax.Array]) -> jax.Array:
        return _WIDE.bind(*(member.get(n, x) for n, x in enumerate(operands)), **params)

    return (lax.map(one, batched), 0) if batched else (one({}), None)


# A program in double precision. Nothing else looks inside, since JAX would narrow it again without
# `jax_enable_x64`.
_WIDE = Primitive("mpiad_wide")
_WIDE.def_impl(_run)
_WIDE.def_abstract_eval(lambda *avals, program, is_product: program.out_avals[0])
mlir.register_lowering(_WIDE, _lower, cacheable=False)
compat.set_jvp(_WIDE, _push)
compat.set_batching_rule(_WIDE, _batch)
