"""Calls that are fused even under the user's own `jax.jit`, where mpiad's passes never see the
program.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpiad import compat, rules, transform
from mpiad.errors import user_site


def grouped(calls: Callable[[], jax.Array]) -> jax.Array:
    """`calls()`, as one equation that the transformer looks into as it does into any call."""
    if not compat.is_tracing():
        return calls()
    body, _ = compat.trace(calls)
    return cast(
        jax.Array,
        _GROUP.bind(*body.consts, body=compat.with_consts_as_inputs(body), site=user_site())[0],
    )


def _run(*operands: Any, body: compat.Program, site: Any) -> list[Any]:
    return compat.run(body, *operands)


def _run_fused(*operands: Any, body: compat.Program, site: Any) -> list[Any]:
    return transform.Fusion().body(body, operands)


def _batched(size: int, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    return jax.vmap(partial(_run, **params), tuple(axes), axis_size=size)(*operands), [0]


_GROUP = Primitive("mpiad_group")
_GROUP.multiple_results = True
_GROUP.def_impl(_run)
_GROUP.def_effectful_abstract_eval(lambda *avals, body, site: (body.out_avals, {compat.ORDERED}))
mlir.register_lowering(_GROUP, mlir.lower_fun(_run_fused, multiple_results=True))
compat.refuse_jax_differentiation(_GROUP, rules.refuse_differentiation)
compat.set_batching_rule(_GROUP, _batched)
