"""A whole jaxpr's derivatives, as functions to compile."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import compat
from mpiad.compat import Program
from mpiad.transform import checkpoints
from mpiad.transform.backward import backward
from mpiad.transform.custom_rules import require_formulas, with_forward_rules
from mpiad.transform.forward import forward, received
from mpiad.transform.plan import Care, Plan, exactly
from mpiad.transform.rewriting import with_plain_loops
from mpiad.transform.tangent import tangent

_TAPE = jax.ShapeDtypeStruct((), np.int32)


# A function to compile, and the shapes of its arguments.
Staging = tuple[Callable[..., Any], tuple[Any, ...]]


class DiffSpec(NamedTuple):
    """Which derivative of a program."""

    active: tuple[bool, ...]  # For each input.
    seeded: tuple[bool, ...]  # For the leading outputs.
    care: Care
    budget: float  # The bytes that the tape may take.


class Split(NamedTuple):
    forward: Staging  # (tape, args) -> results, residuals
    # (tape, kept, bars) -> cotangents, where `kept` is the arguments that it reads and the residuals
    backward: Staging
    reads: list[bool]
    residual_bytes: int
    # For a caller that checkpoints: the sweep in two steps.
    once: Staging  # (tape, args) -> results, received
    again: Staging  # (received, args) -> results, residuals

    def keeping_arguments(self, sweep: Callable[..., Any]) -> Callable[..., Any]:
        """From the sweep, compiled or not, one that returns `kept`.

        XLA would copy the arguments to return them.
        """

        def first(tape: Any, args: list[Any]) -> tuple[list[Any], list[Any]]:
            results, residuals = sweep(tape, args)
            return results, _select(args, self.reads) + residuals

        return first


class Adjoint:
    """The derivative of the `seeded` outputs with respect to the `active` inputs.

    The functions take a tape's number first, `bars` for the seeded outputs, and give cotangents for
    the active inputs.
    """

    def __init__(
        self,
        program: Program,
        active: Sequence[bool],
        seeded: Sequence[bool],
        care: Care = Care.PLAIN,
        budget: float = math.inf,
        is_printed: bool = False,
    ) -> None:
        program = with_plain_loops(program)
        self._active, self._seeded = active, seeded
        self._args = [compat.shape_of(aval) for aval in program.in_avals]
        self._bars = [
            jax.ShapeDtypeStruct(a.shape, a.dtype)
            for a, seed in zip(program.out_avals, seeded)
            if seed
        ]

        def needs_checkpoints() -> bool:
            self._plan = Plan(program, active, care, levels=1)
            return self.split().residual_bytes > budget

        levels = checkpoints.choose_levels(program, budget, needs_checkpoints)
        self._plan = Plan(program, active, care, levels, is_printed=is_printed)

    def joined(self) -> Staging:
        """`(tape, args, bars) -> (results, cotangents)`, and the shapes of its arguments."""

        def gradient(
            tape: jax.Array, args: list[Any], bars: list[Any]
        ) -> tuple[list[Any], list[Any]]:
            results, residuals = forward(self._plan, tape, args)
            return results, self._backward(tape, (args, residuals), bars)

        return gradient, (_TAPE, self._args, self._bars)

    def split(self) -> Split:
        swept, (results, residuals) = compat.trace(
            lambda tape, args: forward(self._plan, tape, args), _TAPE, self._args
        )
        pullback, _ = compat.trace(self._backward, _TAPE, (self._args, residuals), self._bars)
        pullback, used = compat.without_dead_code(pullback)
        state = jax.tree.leaves((self._args, residuals))
        is_kept = used[1 : 1 + len(state)]

        def first(tape: jax.Array, args: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = compat.run(swept, tape, *args)
            return outputs[: len(results)], _select(outputs[len(results) :], is_kept[len(args) :])

        def once(tape: jax.Array, args: list[Any]) -> tuple[list[Any], Any]:
            outputs, residuals = forward(self._plan, tape, args)
            return outputs, received(self._plan, residuals)

        def again(earlier: Any, args: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs, residuals = forward(self._plan, jnp.int32(0), args, earlier)
            return outputs, _select(jax.tree.leaves(residuals), is_kept[len(args) :])

        def second(tape: jax.Array, kept: list[Any], bars: list[Any]) -> list[Any]:
            return compat.run(
                pullback, *_select([tape], used), *kept, *_select(bars, used[1 + len(state) :])
            )

        shapes = _TAPE, _select(state, is_kept), self._bars
        return Split(
            forward=(first, (_TAPE, self._args)),
            backward=(second, shapes),
            reads=is_kept[: len(self._args)],
            residual_bytes=checkpoints.size_of(
                _select(jax.tree.leaves(residuals), is_kept[len(self._args) :])
            ),
            once=(once, (_TAPE, self._args)),
            again=(again, (received(self._plan, residuals), self._args)),
        )

    def tangent(self) -> Staging:
        """`(tape, args, dots) -> (results, tangents)`, with dots for the active inputs and the
        seeded outputs.
        """

        def pushed(
            tape: jax.Array, args: list[Any], dots: list[Any]
        ) -> tuple[list[Any], list[Any]]:
            results, result_dots = tangent(self._plan, tape, args, _spread(dots, self._active))
            return results, _select(exactly(self._seeded, result_dots, results), self._seeded)

        return pushed, (_TAPE, self._args, _select(self._args, self._active))

    def second_order(self) -> Staging:
        """`(tape, args, bars, dots) -> the tangents of the cotangents`: forward mode over sweep and
        reverse.
        """
        require_formulas(self._plan.program)
        gradient, shapes = self.joined()
        program, _ = compat.trace(lambda *given: gradient(*given)[1], *shapes)
        program, used = compat.without_dead_code(program)
        program = with_forward_rules(program)
        active = [False, *self._active, *[False] * len(self._bars)]
        plan = Plan(program, _select(active, used), Care.PLAIN)

        def product(
            tape: jax.Array, args: list[Any], bars: list[Any], dots: list[Any]
        ) -> list[Any]:
            given = _select([tape, *args, *bars], used), _select(_spread(dots, active), used)
            results, result_dots = tangent(plan, None, *given)
            return exactly([True] * len(results), result_dots, results)

        return product, (*shapes, _select(self._args, self._active))

    def _backward(self, tape: jax.Array, state: Any, bars: list[Any]) -> list[Any]:
        args, residuals = state
        arg_bars = backward(self._plan, tape, args, residuals, _spread(bars, self._seeded))
        filled = [jnp.zeros_like(arg) if bar is None else bar for arg, bar in zip(args, arg_bars)]
        return _select(filled, self._active)


def _spread(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def _select(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags) if flag]
