"""The effect that keeps MPI calls in order, from tracing to lowering and running."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import mlir

from mpiad.compat.cpython import replaced
from mpiad.compat.jax.internals import JAX, effects, pjit, runtime_tokens
from mpiad.compat.jax.programs import Program, run

with JAX.expecting("an ordered io_callback has one effect, and create_token one result"):
    # The effect is borrowed, since that is the one public way to have XLA keep calls in order.
    (ORDERED,) = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects
    # FFI lowering knows the token's type by identity, and jax 0.10 has no public name for it.
    (_TOKEN,) = jax.make_jaxpr(jax.lax.create_token)().out_avals


class _OrderedOnce(type(ORDERED)):  # type: ignore[misc]
    """An effect that equals `ORDERED`, and so has the same token.

    Unlike `ORDERED`, it is allowed in a checkpoint, and JAX's differentiation keeps its calls.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(ORDERED))

    def __hash__(self) -> int:
        return hash(ORDERED)


ORDERED_ONCE = _OrderedOnce()
with JAX.expecting("it has lists of the effects that checkpoints allow and differentiation keeps"):
    effects.remat_allowed_effects.add_type(_OrderedOnce)
    effects.partial_eval_kept_effects.add_type(_OrderedOnce)


def lowered_integer(value: Any) -> int | None:
    """The value of an int32 operand, if that is known when it is lowered."""
    is_constant = getattr(value.owner, "name", None) == "stablehlo.constant"
    if not is_constant or str(value.type) != "tensor<i32>":
        return None
    return int(np.asarray(mlir.ir.DenseElementsAttr(value.owner.attributes["value"])))


def lower_ordered_call(
    ctx: mlir.LoweringRuleContext,
    target: str,
    operands: Sequence[Any],
    read: Sequence[int],
    attributes: dict[str, Any],
    aliases: dict[int, int] | None = None,
) -> Sequence[Any]:
    """Emit a custom call that takes the operands at `read`, and keeps its place among the others.

    The ordering token follows its operands, and its results.
    """
    with_token = ctx.replace(
        avals_in=[*(ctx.avals_in[index] for index in read), _TOKEN],
        avals_out=[*ctx.avals_out, _TOKEN],
    )
    lowering = jax.ffi.ffi_lowering(target, has_side_effect=True, operand_output_aliases=aliases)
    *results, token_out = lowering(
        with_token, *(operands[index] for index in read), ctx.tokens_in.get(ORDERED), **attributes
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token_out})))
    return results


def lower_with_own_token(
    ctx: mlir.LoweringRuleContext, token: Any, *operands: Any, program: Program
) -> Sequence[Any]:
    """Lower the program in line, with its ordered calls chained to this token and not to JAX's."""
    inside = ctx.replace(
        avals_in=ctx.avals_in[1:], tokens_in=mlir.TokenSet({ORDERED: token}), tokens_out=None
    )
    lower = mlir.lower_fun(lambda *args: run(program, *args), multiple_results=True)
    return lower(inside, *operands)


@contextmanager
def interpreting_ordered(
    interpret: Callable[[Program, Sequence[Any]], list[Any]],
) -> Iterator[None]:
    """Have `interpret` run, in XLA's place, every program with the ordered effect.

    Such programs come from `jax.jit` and from eager loops.
    """
    compile_and_run = pjit._pjit_call_impl_python

    def interpret_or_run(*args: object, jaxpr: Program, **params: Any) -> object:
        if ORDERED in jaxpr.effects:
            return interpret(jaxpr, args), None, None, []
        return compile_and_run(*args, jaxpr=jaxpr, **params)

    with replaced(pjit, _pjit_call_impl_python=interpret_or_run):
        yield


def forget_failed_effects() -> None:
    """Drop the token of a custom call that has failed, which would fail every later call too."""
    runtime_tokens.clear()


def callback_of(eqn: core.JaxprEqn) -> Any:
    """The function of an `io_callback`, from its operands to a list of results, or else None."""
    return eqn.params["callback"] if eqn.primitive.name == "io_callback" else None


def module_of(callback: Any) -> str:
    """The module that defines the function behind what `callback_of` gives."""
    return str(getattr(callback.callback_func, "__module__", ""))
