"""Collective steps inside the user's own JAX program."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike

from mpiad import compat, rules
from mpiad.errors import Error, Site, blaming, located
from mpiad.typing import Array

INTEGER = jax.ShapeDtypeStruct((), np.int32)


def callback(
    function: Callable[..., Sequence[object] | None],
    site: Site,
    shapes: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[ArrayLike],
) -> list[jax.Array]:
    """Call `function` on NumPy's arrays when the program runs, and return results of these shapes.

    Outside a transformation the call is made at once. Arrays cross as bytes, since a callback's
    thread may not have this one's x64 setting.
    """
    arrays = [jax.random.key_data(x) if rules.is_key(x) else jnp.asarray(x) for x in operands]
    types = [(array.shape, array.dtype) for array in arrays]

    def call(*raw: Array) -> list[np.ndarray]:
        typed = [np.asarray(x).view(dtype).reshape(shape) for x, (shape, dtype) in zip(raw, types)]
        with blaming(site):
            results = function(*typed) or ()
        return [np.asarray(x, s.dtype).ravel().view(np.uint8) for x, s in zip(results, shapes)]

    given = [array.ravel().view(np.uint8) for array in arrays]
    if compat.is_tracing():
        sizes = [jax.ShapeDtypeStruct((s.size * s.dtype.itemsize,), np.uint8) for s in shapes]
        returned = io_callback(call, sizes, *given, ordered=True)
    else:
        returned = call(*given)
    return [jnp.asarray(x.view(s.dtype).reshape(s.shape)) for x, s in zip(returned, shapes)]


def collective_step(
    name: str, run: Callable[..., Sequence[Array]], shapes: Callable[..., Sequence[object]]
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
    primitive: Primitive,
    size: int,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    **params: object,
) -> tuple[list[jax.Array], list[int]]:
    """The batching rule, which is a scan over the members."""

    def member(_: None, rows: dict[int, jax.Array]) -> tuple[None, list[jax.Array]]:
        own = [rows.get(n, operand) for n, operand in enumerate(operands)]
        return None, primitive.bind(*own, **params)

    batched = {
        n: jnp.moveaxis(operands[n], axis, 0) for n, axis in enumerate(axes) if axis is not None
    }
    _, results = jax.lax.scan(member, None, batched, size)
    return results, [0] * len(results)


def _refuse(*args: object, **params: object) -> NoReturn:
    message = (
        "JAX cannot differentiate mpiad's gradient. For second derivatives use mpiad.hessian or"
        " mpiad.hvp.\nFor JAX's own gradient of the function, wrap that in mpiad.differentiable."
    )
    raise Error(located(message))
