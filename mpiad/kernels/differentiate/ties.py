"""Outputs that have no derivative, such as counts and masks, and that a tied test of active data
may have decided.

No cotangent reaches them, so the adjoint would not notice the tie, while the caller may branch on
them.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpiad.kernels.differentiate import slopes
from mpiad.kernels.differentiate.flows import Activity, Memories
from mpiad.kernels.form import Block, Branch, Effect, Function, Let, Loop, Var, walk
from mpiad.kernels.write import writing
from mpiad.kernels.write.compiling import compiled

_ROUNDINGS = 1000
_ROUNDS, _MANY_DIGITS = {"floor", "ceil", "trunc", "rint", "round", "floor_divide", "cast"}, 10**7


class Ties:
    def __init__(
        self, function: Function, memories: Memories, activity: Activity, tables: Sequence[Any]
    ) -> None:
        self._memories, self._varied, self._tables = memories, activity.varied, tables
        self._parameters = function.parameters
        self._written = [x for x in function.parameters if memories.of(x) in memories.written]
        outputs = [x for x in (*function.results, *self._written) if x not in activity.varied]
        lets = (x for x in walk(self._needed(function.body, outputs, False)) if isinstance(x, Let))
        self._tests = {let for let in lets if slopes.doubts(let, activity.varied, 0)}
        self._run: Callable[..., Any] | None = None
        if self._tests:
            body = [
                "is_tied = False",
                *writing.lines(_preceded(self._needed(function.body, outputs, True), self._watch)),
            ]
            source = writing.definition("ties", function.parameters, body, ["is_tied", *outputs])
            self._run = compiled(source, tuple(x.type for x in function.parameters), False)

    def _needed(self, body: Block, outputs: Sequence[Var], has_checks: bool) -> Block:
        return self._memories.needed(
            body, set(outputs), set(map(self._memories.of, outputs)), has_checks
        )

    def _watch(self, let: Let) -> Block:
        return [Effect(*slopes.doubts(let, self._varied, 0)[0])] if let in self._tests else []

    def matter(self, inputs: Sequence[Any], takers: Sequence[Any]) -> bool:
        """Whether there is a tie, and the outputs differ on either side of it.

        `takers` are the call's `Parameter`s.
        """
        if (run := self._run) is None:
            return False
        moving, written = (
            {t.input for t, x in zip(takers, self._parameters) if x in xs}
            for xs in (self._varied, self._written)
        )

        def outputs(side: int) -> Any:
            arrays = [
                np.array(x, order="C", copy=n in written or bool(side) or None)
                for n, x in enumerate(inputs)
            ]
            for number in moving if side else ():
                x, shares = (
                    arrays[number],
                    np.random.default_rng(number).uniform(-1, 1, arrays[number].shape),
                )
                size = np.max(np.abs(x), where=np.isfinite(x), initial=0) or 1
                x += side * _ROUNDINGS * np.finfo(x.dtype).eps * size * shares
            try:
                return run(*(taker.of(arrays) for taker in takers), *self._tables)
            except (ValueError, IndexError):  # The program cannot go there.
                return None

        is_tied, *here = outputs(0) or [False]
        sides = (outputs(side) for side in (1, -1) if is_tied)
        return any(
            not np.array_equal(a, b, equal_nan=True)
            for there in sides
            if there
            for a, b in zip(here, there[1:])
        )


def with_checks(block: Block, varied: Container[Var]) -> Block:
    """It raises where an integer is divided by zero, and where active data is rounded to many
    digits.
    """

    def check(let: Let) -> Block:
        if (
            let.rule in ("floor_divide", "remainder")
            and not let.result.is_inexact
            and not let.operands[1].value
        ):
            return [Effect(f"if {let.operands[1]} == 0:\n    raise ValueError", let.operands)]
        if (
            let.rule not in _ROUNDS
            or let.result in varied
            or not any(x in varied for x in let.operands)
        ):
            return []
        size = " / ".join(f"abs({x})" for x in let.operands)
        return [
            Effect(f"if {_MANY_DIGITS} <= {size} < np.inf:\n    raise ValueError", let.operands)
        ]

    return _preceded(block, check)


def _preceded(block: Block, before: Callable[[Let], Block]) -> Block:
    found: Block = []
    for statement in block:
        if isinstance(statement, Branch):
            statement = replace(statement, arms=[_preceded(arm, before) for arm in statement.arms])
        elif isinstance(statement, Loop):
            statement = replace(statement, body=_preceded(statement.body, before))
        elif isinstance(statement, Let):
            found += before(statement)
        found.append(statement)
    return found
