"""A whole jaxpr's derivatives, as functions to compile."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import compat
from mpiad.compat import Program
from mpiad.rules import is_differentiable
from mpiad.transform import checkpoints
from mpiad.transform.backward import backward
from mpiad.transform.custom_rules import require_formulas, with_forward_rules
from mpiad.transform.forward import Taped, forward, received
from mpiad.transform.long_reductions import with_sliced_reductions
from mpiad.transform.plan import Care, Plan
from mpiad.transform.rewriting import with_plain_loops
from mpiad.transform.tangent import ForwardMode
from mpiad.typing import Array, PyTree, Shape

T = TypeVar("T")

_TAPE = jax.ShapeDtypeStruct((), np.int32)


# A function to compile, and the shapes of its arguments.
Staging = tuple[Callable[..., PyTree], tuple[PyTree, ...]]
_Sweep = Callable[[PyTree, list[Array]], tuple[list[Array], list[Array]]]
_Pair = tuple[list[Array], list[Array]]


class DiffSpec(NamedTuple):
    """Which derivative of a program is wanted, and how it may be computed."""

    active: tuple[bool, ...]  # For each input.
    seeded: tuple[bool, ...]  # For the leading outputs.
    care: Care
    budget: float  # The bytes that the tape may take.


class Split(NamedTuple):
    """A gradient as two functions, so that its caller can act between the sweeps."""

    forward: Staging  # (tape, args) -> results, residuals
    # (tape, kept, bars) -> cotangents, where `kept` is the arguments that it reads, and then the
    # residuals.
    backward: Staging
    reads: list[bool]  # For each argument, whether `backward` reads it.
    residual_bytes: int
    # For a caller that checkpoints: the forward sweep in two steps.
    once: Staging  # (tape, args) -> results, received
    again: Staging  # (received, args) -> results, residuals

    def keeping_arguments(self, sweep: _Sweep) -> _Sweep:
        """Wrap `forward` or `again`, compiled or not, so that it returns all of `kept`.

        The arguments are added outside the compiled code, since XLA would copy them to return them.
        """

        def keeping(tape: PyTree, args: list[Array]) -> _Pair:
            results, residuals = sweep(tape, args)
            return results, _select(args, self.reads) + residuals

        return keeping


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
        program = with_sliced_reductions(with_plain_loops(program))
        self._active = active
        self._seeded = seeded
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
        """Both sweeps as one function: `(tape, args, bars) -> (results, cotangents)`."""

        def gradient(tape: jax.Array, args: list[Array], bars: list[Array]) -> _Pair:
            results, residuals = forward(self._plan, tape, args)
            return results, self._backward(tape, (args, residuals), bars)

        return gradient, (_TAPE, self._args, self._bars)

    def split(self) -> Split:
        """Trace both sweeps, and keep only the residuals that the backward one really reads."""
        swept, (results, residuals) = compat.trace(
            lambda tape, args: forward(self._plan, tape, args), _TAPE, self._args
        )
        pullback, _ = compat.trace(self._backward, _TAPE, (self._args, residuals), self._bars)
        pullback, used = compat.without_dead_code(pullback)
        state = jax.tree.leaves((self._args, residuals))
        is_kept = used[1 : 1 + len(state)]
        reads, is_residual = is_kept[: len(self._args)], is_kept[len(self._args) :]

        def swept_forward(tape: jax.Array, args: list[Array]) -> _Pair:
            outputs = compat.run(swept, tape, *args)
            return outputs[: len(results)], _select(outputs[len(results) :], is_residual)

        def once(tape: jax.Array, args: list[Array]) -> tuple[list[Array], PyTree]:
            outputs, residuals = forward(self._plan, tape, args)
            return outputs, received(self._plan, residuals)

        def again(earlier: PyTree, args: list[Array]) -> _Pair:
            outputs, residuals = forward(self._plan, jnp.int32(0), args, earlier)
            return outputs, _select(jax.tree.leaves(residuals), is_residual)

        def swept_backward(tape: jax.Array, kept: list[Array], bars: list[Array]) -> list[Array]:
            used_bars = _select(bars, used[1 + len(state) :])
            return compat.run(pullback, *_select([tape], used), *kept, *used_bars)

        shapes = _TAPE, _select(state, is_kept), self._bars
        return Split(
            forward=(swept_forward, (_TAPE, self._args)),
            backward=(swept_backward, shapes),
            reads=reads,
            residual_bytes=checkpoints.size_of(_select(jax.tree.leaves(residuals), is_residual)),
            once=(once, (_TAPE, self._args)),
            again=(again, (received(self._plan, residuals), self._args)),
        )

    def tangent(self, batch: Shape = ()) -> Staging:
        """Forward mode: `(tape, args, dots) -> (results, tangents)`.

        It takes tangents for the active inputs, and gives those of the seeded outputs. Each has the
        shape `batch` before its value's.
        """

        def pushed(tape: jax.Array, args: list[Array], dots: list[Array]) -> _Pair:
            mode, given = ForwardMode(tape, batch), _spread(dots, self._active)
            results, result_dots = mode.filled(self._plan, self._seeded, args, given)
            return results, _select(result_dots, self._seeded)

        return pushed, (_TAPE, self._args, self._dots(batch))

    def second_order(self, batch: Shape = ()) -> Staging:
        """Forward mode over both sweeps: `(tape, args, bars, dots) -> the cotangents' tangents`."""
        require_formulas(self._plan.program)
        gradient, shapes = self.joined()
        program, _ = compat.trace(lambda *given: gradient(*given)[1], *shapes)
        program, used = compat.without_dead_code(program)
        program = with_forward_rules(program)
        active = [False, *self._active, *[False] * len(self._bars)]
        plan = Plan(program, _select(active, used), Care.PLAIN)

        def product(
            tape: jax.Array, args: list[Array], bars: list[Array], dots: list[Array]
        ) -> list[Array]:
            given = _select([tape, *args, *bars], used), _select(_spread(dots, active), used)
            every = [True] * len(program.out_avals)
            return _select(ForwardMode(None, batch).filled(plan, every, *given)[1], every)

        return product, (*shapes, self._dots(batch))

    def on_pairs(self, inputs: Sequence[bool], results: Sequence[bool]) -> Split:
        """Forward mode over each function of `split`, for a caller that acts between the sweeps.

        The flagged inputs and results are stacked with their tangents along a new first axis. So
        are all cotangents, and whatever is inexact among the residuals.
        """
        require_formulas(self._plan.program)
        split = self.split()
        earlier = _or_inexact([], split.again[1][0])
        return split._replace(
            forward=_on_pairs(split.forward, [False, *inputs], results),
            backward=_on_pairs(split.backward, [False, *_select(inputs, split.reads)], []),
            residual_bytes=2 * split.residual_bytes,
            once=_on_pairs(split.once, [False, *inputs], results),
            again=_on_pairs(split.again, [*earlier, *inputs], results),
        )

    def _dots(self, batch: Shape) -> list[jax.ShapeDtypeStruct]:
        """The shapes of the active inputs' tangents."""
        active = _select(self._args, self._active)
        return [jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype) if batch else x for x in active]

    def _backward(
        self, tape: jax.Array, state: tuple[list[Array], list[Taped]], bars: list[Array]
    ) -> list[Array]:
        args, residuals = state
        arg_bars = backward(self._plan, tape, args, residuals, _spread(bars, self._seeded))
        filled = [jnp.zeros_like(arg) if bar is None else bar for arg, bar in zip(args, arg_bars)]
        return _select(filled, self._active)


def _on_pairs(staging: Staging, takes: Sequence[bool], gives: Sequence[bool]) -> Staging:
    """Forward mode over a function, with each tangent stacked behind its value.

    The flags say which of its first leaves are such pairs. Of the rest, the inexact ones are.
    """
    function, shapes = staging
    moving = _or_inexact(takes, shapes)

    def pushed(*given: PyTree) -> PyTree:
        program, outputs = compat.trace(function, *shapes)
        plan = Plan(with_forward_rules(program), moving, Care.PLAIN)
        leaves = list(zip(jax.tree.leaves(given), moving))
        values = [x[0] if is_a_pair else x for x, is_a_pair in leaves]
        dots = [x[1] if is_a_pair else None for x, is_a_pair in leaves]
        results = ForwardMode(None, ()).filled(plan, _or_inexact(gives, outputs), values, dots)
        stacked = [y if dot is None else jnp.stack([y, dot]) for y, dot in zip(*results)]
        return jax.tree.unflatten(jax.tree.structure(outputs), stacked)

    leaves, structure = jax.tree.flatten(shapes)
    doubled = [
        jax.ShapeDtypeStruct((2, *x.shape), x.dtype) if is_a_pair else x
        for x, is_a_pair in zip(leaves, moving)
    ]
    return pushed, jax.tree.unflatten(structure, doubled)


def _or_inexact(flags: Sequence[bool], shapes: PyTree) -> list[bool]:
    """The flags of the first leaves, and then whether each further one is inexact."""
    further = jax.tree.leaves(shapes)[len(flags) :]
    return [*flags, *(is_differentiable(x.dtype) for x in further)]


def _spread(items: Sequence[T], flags: Sequence[bool]) -> list[T | None]:
    """The items in the flagged places, and None in the others."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def _select(items: Sequence[T], flags: Sequence[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags) if flag]
