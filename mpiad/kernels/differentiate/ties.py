"""Ties that decide an output with no derivative, such as a count, a mask or an order.

No cotangent reaches such an output, so the adjoint would not notice the tie, while the caller may
branch on it. So the part of the kernel that computes these outputs is compiled by itself. If it
meets a tie, it runs again on either side of the inputs, and the outputs are compared.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import numpy as np

from mpiad.kernels.checks import FAILURES, rewritten
from mpiad.kernels.differentiate import slopes
from mpiad.kernels.differentiate.flows import Memories, VariableActivity
from mpiad.kernels.form import (
    PRODUCT,
    Block,
    KernelFunction,
    Kind,
    Let,
    SideEffect,
    Statement,
    Var,
    walk,
)

_ROUNDINGS = 1000  # How far the two sides are from the inputs.

# From a body and its results to a function of the values of the kernel's parameters.
Compiler = Callable[[Block, Sequence[object]], Callable[[Sequence[object]], tuple[Any, ...]]]


class Taker(Protocol):
    """How a parameter of a kernel is made from the inputs of its call."""

    @property
    def input(self) -> int: ...

    def of(self, inputs: Sequence[np.ndarray]) -> object: ...


class DecidingTies:
    def __init__(
        self,
        function: KernelFunction,
        memories: Memories,
        activity: VariableActivity,
        compiler: Compiler,
    ) -> None:
        self._varied, self._parameters = activity.varied, function.parameters
        self._written = [x for x in function.parameters if memories.of(x) in memories.written]
        outputs = [x for x in (*function.results, *self._written) if x not in activity.varied]

        def needed(with_effects: bool) -> Block:
            read = set(map(memories.of, outputs))
            return memories.needed(function.body, set(outputs), read, with_effects)

        deciding = set(walk(needed(with_effects=False)))
        self.are_possible = any(map(self._notes, deciding))
        if self.are_possible:
            watched = rewritten(
                needed(with_effects=True),
                lambda statement: [*self._notes(statement) * (statement in deciding), statement],
            )
            self._run = compiler([SideEffect("is_tied = False"), *watched], ["is_tied", *outputs])

    def _notes(self, statement: Statement) -> Block:
        """What sets `is_tied` if a statement may have met a tie."""
        if not isinstance(statement, Let):
            return []
        if statement.kind is Kind.OPAQUE:  # A sort or a search does not say what it has met.
            compares = statement.rule != PRODUCT and not self._varied.isdisjoint(statement.operands)
            return [SideEffect("is_tied = True")] if compares else []
        return [SideEffect(*note) for note in slopes.doubts(statement, self._varied, 0)[:1]]

    def matter(self, inputs: Sequence[object], takers: Sequence[Taker]) -> bool:
        """Whether there is a tie at these inputs, and the outputs differ on either side of it."""
        if not self.are_possible:
            return False

        def inputs_of(variables: Container[Var]) -> set[int]:
            return {taker.input for taker, x in zip(takers, self._parameters) if x in variables}

        moving, written = inputs_of(self._varied), inputs_of(self._written)

        def outputs(side: int) -> tuple[Any, ...] | None:
            arrays = [
                np.array(x, order="C", copy=number in written or bool(side) or None)
                for number, x in enumerate(inputs)
            ]
            for number in moving if side else ():
                x = arrays[number]
                shares = np.random.default_rng(number).uniform(-1, 1, x.shape)
                size = np.max(np.abs(x), where=np.isfinite(x), initial=0) or 1
                x += side * _ROUNDINGS * np.finfo(x.dtype).eps * size * shares
            try:
                return self._run([taker.of(arrays) for taker in takers])
            except FAILURES:  # The program cannot go there.
                return None

        is_tied, *here = outputs(0) or [False]
        if not is_tied:
            return False
        return any(
            not np.array_equal(a, b, equal_nan=True)
            for there in filter(None, map(outputs, (1, -1)))
            for a, b in zip(here, there[1:])
        )
