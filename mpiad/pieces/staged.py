"""A piece that is a jaxpr. It goes through the transformer like any other program."""

from collections.abc import Sequence
from functools import cache, cached_property

import jax

from mpiad import compat, transform
from mpiad.pieces.piece import Flags, Halves, Piece, Repeatable, Tangent, never_reversed
from mpiad.runtime.compiling import compile_ahead


class Staged(Piece):
    def __init__(self, program: compat.Program) -> None:
        self._program = program
        self.comms = transform.communicators(program)
        self.epsilon = transform.coarsest_epsilon(program)
        # A loop asks the same questions for every iteration. The answers go when the piece does.
        for name in ("useful", "sharing", "halves", "forward", "tangent"):
            setattr(self, name, cache(getattr(self, name)))

    def useful(self, seeded: Flags) -> Flags:
        return tuple(transform.useful_inputs(self._program, seeded))

    def sharing(self, inputs: tuple[transform.Sharing, ...], members: tuple[int, ...]) -> list[transform.Sharing]:
        return transform.sharing(self._program, inputs, members)

    def tangent(self, active: Flags, seeded: Flags, care: transform.Care) -> Tangent:
        return compile_ahead(*transform.Adjoint(transform.treated(self._program, care), active, seeded, care).forward())

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return transform.Tail().union(*(self._tails[result] for result in results))

    @cached_property
    def _tails(self) -> list[transform.Tail]:
        return transform.tails(self._program)

    def forward(self, inputs: int, results: int) -> Halves:
        shapes = list(map(compat.shape_of, self._program.in_avals))
        run = compile_ahead(lambda args: compat.run(self._program, *args), (shapes,))
        return Halves(lambda tape, args: (run(args), None), never_reversed)

    def halves(self, active: Flags, seeded: Flags, care: transform.Care) -> Halves:
        split = transform.Adjoint(transform.treated(self._program, care), active, seeded, care).split()
        reverse = (
            compile_ahead(*split.reverse) if any(active) or self.comms else split.reverse[0]
        )  # It is never called.

        @cache
        def in_two_steps() -> Repeatable:
            size = transform.size_of(jax.tree.leaves(split.again[1][0]))
            return Repeatable(compile_ahead(*split.once), split.keeping_arguments(compile_ahead(*split.again)), size)

        sweep = split.keeping_arguments(compile_ahead(*split.sweep))
        return Halves(sweep, reverse, split.reads, split.trail_bytes, in_two_steps if self.comms else None)
