"""Collective steps inside the user's own JAX program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpiad import compat, rules
from mpiad.errors import Error, Site, blaming, located

INTEGER = jax.ShapeDtypeStruct((), np.int32)


def callback(
    function: Callable[..., Any],
    site: Site,
    shapes: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Any],
) -> list[jax.Array]:
    """Call `function` on NumPy's arrays when the program runs, which outside a transformation is
    now.

    Arrays cross as bytes, since a callback's thread may not have this one's x64 setting.
    """
    arrays = [jax.random.key_data(x) if rules.is_key(x) else jnp.asarray(x) for x in operands]
    types = [(array.shape, array.dtype) for array in arrays]

    def call(*raw: Any) -> list[np.ndarray]:
        with blaming(site):
            results = function(
                *(np.asarray(data).view(t).reshape(s) for data, (s, t) in zip(raw, types))
            )
        return [
            np.asarray(x, shape.dtype).ravel().view(np.uint8)
            for x, shape in zip(results or (), shapes)
        ]

    given = [array.ravel().view(np.uint8) for array in arrays]
    sizes = [
        jax.ShapeDtypeStruct((shape.size * shape.dtype.itemsize,), np.uint8) for shape in shapes
    ]
    returned = (
        io_callback(call, sizes, *given, ordered=True) if compat.is_tracing() else call(*given)
    )
    return [
        jnp.asarray(data.view(shape.dtype).reshape(shape.shape))
        for data, shape in zip(returned, shapes)
    ]


def collective_step(
    name: str, run: Callable[..., Sequence[Any]], shapes: Callable[..., Sequence[Any]]
) -> Primitive:
    """A primitive that JAX neither drops, repeats nor moves. It has no derivative.

    `run` takes arrays or tracers, and `shapes` their avals. Under `jax.vmap` the members of a batch
    take their turns.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(
        lambda *avals, **params: (shapes(*avals, **params), {compat.ORDERED_ONCE})
    )
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=True), cacheable=False)
    compat.set_batching_rule(primitive, functools.partial(_in_turns, primitive))
    compat.set_jvp(primitive, _refuse)
    compat.keep_in_loops(primitive)
    return primitive


def _in_turns(
    primitive: Primitive, size: int, operands: Sequence[Any], axes: Sequence[Any], **params: Any
) -> Any:
    def member(_: None, rows: dict[int, Any]) -> tuple[None, Any]:
        return None, primitive.bind(
            *(rows.get(n, operand) for n, operand in enumerate(operands)), **params
        )

    batched = {
        n: jnp.moveaxis(operands[n], axis, 0) for n, axis in enumerate(axes) if axis is not None
    }
    _, results = jax.lax.scan(member, None, batched, size)
    return results, [0] * len(results)


def _refuse(*args: Any, **params: Any) -> NoReturn:
    raise Error(
        located(
            "JAX cannot differentiate mpiad's gradient. Use mpiad.hvp, or mpiad.differentiable."
        )
    )
