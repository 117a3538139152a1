"""Many like values as one array. Compiling that would take a time that grows with their number."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from mpiad import transform
from mpiad.execute.block import Block, Flags, Halves, Tangent


class Stack(Block):
    def __init__(self, given: Sequence[np.dtype], dtype: np.dtype) -> None:
        self._given, self._dtype = given, dtype

    def useful(self, seeded: Flags) -> Flags:
        return seeded * len(self._given)

    def sharing(
        self, inputs: tuple[transform.Replication, ...], members: tuple[int, ...]
    ) -> list[transform.Replication]:
        return [reduce(transform.shared_by_both, inputs)]

    def tangent(self, active: Flags, seeded: Flags, care: transform.Care) -> Tangent:
        def push(tape: Any, inputs: list[Any], dots: list[Any]) -> tuple[list[Any], list[Any]]:
            remaining = iter(dots)
            filled = [
                next(remaining) if flag else np.zeros_like(x) for x, flag in zip(inputs, active)
            ]
            return [np.array(inputs, self._dtype)], [np.array(filled, self._dtype)] * any(seeded)

        return push

    def tail(self, results: Sequence[int]) -> transform.Tail:
        return frozenset(["stack", *range(len(self._given))])

    def halves(self, active: Flags, seeded: Flags, care: transform.Care) -> Halves:
        def sweep(tape: Any, inputs: list[Any]) -> tuple[list[Any], None]:
            return [np.array([np.asarray(x) for x in inputs], self._dtype)], None

        def reverse(tape: Any, kept: None, bars: list[Any]) -> list[Any]:
            rows = zip(np.asarray(bars[0]), self._given, active)
            return [
                np.asarray(row if dtype.kind == "c" else row.real, dtype)
                for row, dtype, flag in rows
                if flag
            ]

        return Halves(sweep, reverse)
