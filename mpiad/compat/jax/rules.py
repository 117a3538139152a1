"""Giving mpiad's primitives their rules in JAX's tables.

Some rules must know which of JAX's passes has called them, and read that off the stack.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from mpiad.compat.jax.internals import HOISTING, SPLITTING_A_CHECKPOINT, TRANSPOSING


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


def refuse_jax_differentiation(primitive: core.Primitive, refuse: Callable[..., object]) -> None:
    """Have JAX's own differentiation call `refuse` when it meets the primitive."""
    ad.primitive_jvps[primitive] = refuse
    # Without this, JAX's AD treats a call with no active operand as a constant and may hoist it out
    # of a loop.
    partial_eval.custom_partial_eval_rules[primitive] = refuse


def keep_in_loops(primitive: core.Primitive) -> None:
    """Stop JAX's differentiation from moving the primitive out of a scan.

    JAX does so if the operands do not change, which may be true on only some ranks.
    """

    def rule(trace: Any, *operands: object, **params: object) -> object:
        # Only the caller tells hoisting from the evaluation that splits values from tangents.
        if _is_called_by(HOISTING):
            operands = tuple(
                trace.instantiate_const(trace.to_jaxpr_tracer(operand)) for operand in operands
            )
        return trace.default_process_primitive(primitive, operands, params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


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


def _is_called_by(function: str) -> bool:
    return any(
        frame.f_code.co_name == function
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
