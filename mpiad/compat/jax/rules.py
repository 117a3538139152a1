"""Giving mpiad's primitives their rules in JAX's tables.

Some rules must know which of JAX's passes has called them, and read that off the stack.
"""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from mpiad.compat.jax.internals import HOISTING, SPLITTING_A_CHECKPOINT, TRANSPOSING
from mpiad.compat.jax.internals import ad as own_ad
from mpiad.compat.jax.programs import Program


def set_jvp(primitive: core.Primitive, rule: Callable[..., object]) -> None:
    """Set `rule(operands, dots, **params)`, which gets None for a tangent known to be zero."""
    ad.primitive_jvps[primitive] = lambda operands, dots, **params: rule(
        operands, [None if type(dot) is ad.Zero else dot for dot in dots], **params
    )


def zero_tangent(x: jax.Array) -> ad.Zero:
    """What a rule for `set_jvp` gives for a result that does not move."""
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def set_transposition(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    ad.primitive_transposes[primitive] = rule


def instantiated(bar: jax.Array | ad.Zero) -> jax.Array:
    """The cotangent that a transposition rule gets, as an array."""
    return ad.instantiate_zeros(bar)


def set_batching_rule(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Set `rule(size, operands, axes, **params)`.

    The rule runs even if no operand is batched, since the peer's may be.
    """
    batching.fancy_primitive_batchers[primitive] = lambda axis, *args, **params: rule(
        axis.size, *args, **params
    )


def refuse_jax_differentiation(
    primitive: core.Primitive, refuse: Callable[..., object], even_if_passive: Callable[[], bool]
) -> None:
    """Have JAX's own differentiation call `refuse` when an operand has a derivative.

    A call that has none stays where it is, unless `even_if_passive()`.
    """

    def rule(trace: Any, *operands: object, **params: object) -> object:
        is_passive = all(trace.to_jaxpr_tracer(operand).is_known() for operand in operands)
        if even_if_passive() or not (is_passive or _is_called_by(HOISTING)):
            refuse(**params)
        return _kept_in_loops(primitive, trace, *operands, **params)

    ad.primitive_jvps[primitive] = ad.primitive_transposes[primitive] = refuse
    partial_eval.custom_partial_eval_rules[primitive] = rule


def keep_in_loops(primitive: core.Primitive) -> None:
    """Stop JAX's differentiation from moving the primitive out of a scan.

    JAX does so if the operands do not change, which may be true on only some ranks.
    """
    partial_eval.custom_partial_eval_rules[primitive] = functools.partial(_kept_in_loops, primitive)


def _kept_in_loops(
    primitive: core.Primitive, trace: Any, /, *operands: object, **params: object
) -> object:
    # Only the caller tells hoisting from the evaluation that splits values from tangents.
    if _is_called_by(HOISTING):
        operands = tuple(
            trace.instantiate_const(trace.to_jaxpr_tracer(operand)) for operand in operands
        )
    return trace.default_process_primitive(primitive, operands, params)


def before_transposing(effect: object, check: Callable[[Program, list[bool]], None]) -> None:
    """Have JAX call `check` before it transposes a program with this effect.

    It gets the program, and whether each input is linear. A primitive's own rule sees no more than
    its equation, and is not called again for a jitted function that has been transposed before.
    """
    transpose = own_ad.backward_pass3

    @functools.wraps(transpose)
    def checked(jaxpr: core.Jaxpr, stack: bool, consts: Any, inputs: Any, bars: Any) -> Any:
        if effect in jaxpr.effects:
            is_linear = [isinstance(x, own_ad.GradAccum) for x in inputs]
            check(Program(jaxpr, consts), is_linear)
        return transpose(jaxpr, stack, consts, inputs, bars)

    setattr(own_ad, transpose.__name__, checked)


def refuse_dropping(primitive: core.Primitive, refuse: Callable[..., object]) -> None:
    """Call `refuse(**params)` where JAX would drop the primitive with a checkpoint.

    It drops the backward pass of a checkpoint whose results have no tangent, whatever its effects.
    """

    def rule(used: list[bool], *others: Any) -> tuple[list[bool], core.JaxprEqn]:
        eqn = others[-1]  # After jax 0.10, the live inputs come before it.
        if not any(used) and _is_called_by(SPLITTING_A_CHECKPOINT):
            refuse(**eqn.params)
        return [True] * len(eqn.invars), eqn

    partial_eval.dce_rules[primitive] = rule


def is_transposing() -> bool:
    """Whether the caller runs under `jax.linear_transpose`."""
    return _is_called_by(TRANSPOSING)


def is_called_from(package: str) -> bool:
    """Whether a function of this package is on the stack."""
    return any(
        f"{frame.f_globals.get('__name__')}.".startswith(f"{package}.")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def _is_called_by(function: str) -> bool:
    return any(
        frame.f_code.co_name == function
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
