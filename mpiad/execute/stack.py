"""A block that stacks many like values, which XLA would take long to compile."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from mpiad import transform
from mpiad.execute import choosing, pairs
from mpiad.execute.arrays import instructions
from mpiad.execute.arrays.writing import Operand, Writer
from mpiad.execute.block import Block, Flags, ForwardBackward, OnATape, Pairing, Tangent
from mpiad.typing import Array, TapeNumber


class Stack(Block):
    def __init__(self, given: Sequence[np.dtype], dtype: np.dtype) -> None:
        self._given, self._dtype = given, dtype
        self.on_an_array_tape = OnATape(len(given), choosing.gain_by_joining_moves(len(given)))

    def write(self, writer: Writer, inputs: list[Operand]) -> list[Operand]:
        return [instructions.stacked(writer, inputs, 0)]

    def useful(self, seeded: Flags) -> Flags:
        return seeded * len(self._given)

    def replication(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return [reduce(transform.shared_by_both, inputs)]

    def tangent(self, active: Flags, seeded: Flags, care: transform.Care) -> Tangent:
        def push(
            tape: TapeNumber, inputs: list[Array], dots: list[Array]
        ) -> tuple[list[Array], list[Array]]:
            remaining = iter(dots)
            filled = [
                next(remaining) if flag else np.zeros_like(x) for x, flag in zip(inputs, active)
            ]
            return [np.array(inputs, self._dtype)], [np.array(filled, self._dtype)] * any(seeded)

        return push

    def on_pairs(
        self, pairing: Pairing, active: Flags, seeded: Flags, care: transform.Care
    ) -> ForwardBackward:
        return pairs.of_linear(self, pairing, active, seeded, care)

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return frozenset(["stack", *range(len(self._given))])

    def forward_backward(
        self, active: Flags, seeded: Flags, care: transform.Care
    ) -> ForwardBackward:
        def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[Array], None]:
            return [np.array([np.asarray(x) for x in inputs], self._dtype)], None

        def reverse(tape: TapeNumber, kept: None, bars: list[Array]) -> list[Array]:
            rows = zip(np.asarray(bars[0]), self._given, active)
            return [
                np.asarray(row if dtype.kind == "c" else row.real, dtype)
                for row, dtype, flag in rows
                if flag
            ]

        return ForwardBackward(sweep, reverse)
