"""Grouping calls, so that they are fused even under the user's own `jax.jit`.

mpiad's passes never see such a program, so the group's own lowering fuses what is in it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mpiad import compat, rules, transform
from mpiad.errors import Site, user_site


def grouped(calls: Callable[[], jax.Array]) -> jax.Array:
    """`calls()`, as one equation that the transformer looks into as it does into any call."""
    if not compat.is_tracing():
        return calls()
    body, _ = compat.trace(calls)
    (result,) = _GROUP.bind(*body.consts, body=compat.with_consts_as_inputs(body), site=user_site())
    return result


def _run(*operands: jax.Array, body: compat.Program, site: Site) -> list[jax.Array]:
    return compat.run(body, *operands)


def _run_fused(*operands: jax.Array, body: compat.Program, site: Site) -> list[jax.Array]:
    return transform.Fusion().body(body, operands)


def _batched(
    size: int,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    body: compat.Program,
    site: Site,
) -> tuple[list[jax.Array], list[int]]:
    run = jax.vmap(partial(_run, body=body, site=site), tuple(axes), axis_size=size)
    return run(*operands), [0]


_GROUP = Primitive("mpiad_group")
_GROUP.multiple_results = True
_GROUP.def_impl(_run)
_GROUP.def_effectful_abstract_eval(lambda *avals, body, site: (body.out_avals, {compat.ORDERED}))
mlir.register_lowering(_GROUP, mlir.lower_fun(_run_fused, multiple_results=True))
compat.refuse_jax_differentiation(_GROUP, rules.refuse_differentiation)
compat.set_batching_rule(_GROUP, _batched)
