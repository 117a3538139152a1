"""A block that is a jaxpr, with all that has been compiled from it.

One rank may compile where the others do not.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar, cast

import jax

from mpiad import compat, transform
from mpiad.errors import Site, user_site
from mpiad.execute.block import (
    Block,
    Flags,
    ForwardBackward,
    Pairing,
    Repeatable,
    Tangent,
    never_reversed,
)
from mpiad.runtime import backend, progress
from mpiad.transform import Care, DiffSpec
from mpiad.transform.adjoint import Split
from mpiad.typing import PyTree, Shape

F = TypeVar("F", bound=Callable[..., Any])

_compiling = progress.doing(lambda: "compiling")

# For the recorder, which asks these of a JAX call before any block holds it.
ends_a_while_loop = transform.ends_a_while_loop
has_a_test, divides = transform.has_a_test, transform.divides


def _once(method: F) -> F:
    """Remember a method's answers on its block, since each iteration and call asks again."""

    def asked(block: "Staged", *args: Hashable) -> Any:
        if (question := (method, *args)) not in block._answers:
            block._answers[question] = method(block, *args)
        return block._answers[question]

    return cast(F, asked)


class Staged(Block):
    def __init__(
        self, program: compat.Program, is_traced: bool = False, is_shaken: bool = False
    ) -> None:
        self.program, self._is_traced, self._is_shaken = program, is_traced, is_shaken
        self.comms = transform.communicators(program)
        self.epsilon = transform.coarsest_epsilon(program)
        self._answers: dict[Hashable, Any] = {}

    @staticmethod
    def of(key: Hashable, stage: Callable[[], compat.Program], is_traced: bool = False) -> "Staged":
        """The block of a whole program, kept for as long as calls keep producing its key."""
        return backend.current.programs().get_or_make(key, lambda: Staged(stage(), is_traced))

    def treated(self, care: Care, active: Sequence[bool]) -> compat.Program:
        """The program as this care needs it.

        At moved arguments, a traced program runs in single precision at least.
        """
        program = transform.treated(self.program, care)
        if self._is_traced and care is Care.PINNED:
            program = transform.widened(program, active)
        return transform.shaken(program) if self._is_shaken else program

    @_once
    def shaken(self) -> "Staged":
        """The block with exaggerated rounding errors. A traced one also gives its outcomes."""
        program = transform.with_outcomes(self.program) if self._is_traced else self.program
        return Staged(program, self._is_traced, is_shaken=True)

    @_once
    def released(self) -> "Staged":
        return Staged(transform.released(self.program), self._is_traced)

    @_once
    def useful(self, seeded: Flags) -> Flags:
        return tuple(transform.useful_inputs(self.program, seeded))

    @_once
    def replication(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return transform.replication(self.program, inputs, members)

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return transform.Tail().union(*(self._tails[result] for result in results))

    @cached_property
    def _tails(self) -> list[transform.Tail]:
        return transform.tails(self.program)

    @cached_property
    def may_be_patched(self) -> bool:
        return transform.may_be_patched(self.program)

    @cached_property
    def reports(self) -> bool:
        return any(map(transform.is_a_report, transform.equations(self.program)))

    @_once
    def shortcut(self, arguments: int) -> Site | None:
        """The line of the first decision that depends on the first inputs, and may skip work."""
        active = [n < arguments for n in range(len(self.program.in_avals))]
        eqn = transform.first_shortcut(self.program, active)
        return (compat.site_of(eqn) or user_site()) if eqn else None

    @_once
    def forward_only(self, inputs: int, results: int) -> ForwardBackward:
        shapes = list(map(compat.shape_of, self.program.in_avals))
        run = _compile(lambda args: compat.run(self.program, *args), (shapes,))
        return ForwardBackward(lambda tape, args: (run(args), None), never_reversed)

    @_once
    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        return self._compiled(self._adjoint(active, seeded, care).split(), active)

    @_once
    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: Care
    ) -> ForwardBackward:
        return self._compiled(self._adjoint(active, seeded, care).on_pairs(*pairing), active)

    def _compiled(self, split: Split, active: Flags) -> ForwardBackward:
        reverse = _compile(*split.backward) if any(active) or self.comms else never_reversed

        @cache
        def in_two_steps() -> Repeatable:
            size = transform.size_of(jax.tree.leaves(split.again[1][0]))
            once = _compile(*split.once)
            return Repeatable(once, split.keeping_arguments(_compile(*split.again)), size)

        sweep = split.keeping_arguments(_compile(*split.forward))
        return ForwardBackward(
            sweep, reverse, split.reads, split.residual_bytes, in_two_steps if self.comms else None
        )

    @_once
    @_compiling
    def tangent(self, active: Flags, seeded: Flags, care: Care) -> Tangent:
        return _compile(*self._adjoint(active, seeded, care).tangent())

    @_once
    @_compiling
    def tangents(self, active: Flags, seeded: Flags, care: Care, count: int) -> Tangent:
        return _compile(*self._adjoint(active, seeded, care).tangent((count,)))

    # These serve a chain that has no other link. The budget is then met by checkpoints in the
    # block's own loops.

    @_once
    @_compiling
    def split(self, spec: DiffSpec) -> list[Callable[..., Any]]:
        split = self._adjoint(*spec).split()
        return [split.keeping_arguments(_compile(*split.forward)), _compile(*split.backward)]

    @_once
    @_compiling
    def joined(self, spec: DiffSpec) -> Callable[..., Any]:
        return _compile(*self._adjoint(*spec).joined())

    @_once
    @_compiling
    def second_order(self, spec: DiffSpec, batch: Shape = ()) -> Callable[..., Any]:
        """The function `(tape, inputs, bars, dots) -> the tangents of the cotangents`."""
        if batch:  # The tape holds each value with all of its tangents.
            spec = spec._replace(budget=spec.budget / math.prod(batch))
        return _compile(*self._adjoint(*spec).second_order(batch))

    def _adjoint(
        self, active: Flags, seeded: Flags, care: Care, budget: float = math.inf
    ) -> transform.Adjoint:
        others = [False] * (len(self.program.out_avals) - len(seeded))
        return transform.Adjoint(
            self.treated(care, active), active, [*seeded, *others], care, budget
        )


def _compile(function: Callable[..., Any], shapes: tuple[PyTree, ...]) -> Callable[..., Any]:
    return backend.current.compile(function, shapes)
