"""A rolled loop, and how it becomes one `lax.scan`.

Values that pass from one iteration to a later one live in registers, which are the scan's carries.
Each iteration is one of a few cases: a body, the registers that it reads, and what the registers
hold afterwards. So a swap of buffers is an ordinary case, and the order of the cases is an operand.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import lax

from mpiad.trace.spans import Body
from mpiad.trace.tape import Type
from mpiad.trace.tape_ops import Row, concrete


class Source(NamedTuple):
    """Where a value comes from."""

    kind: Literal["register", "result", "fixed", "scanned", "table", "column"]
    number: int  # Of the register, the body's result, the loop's operand or the column.
    # For a table, the scanned operand that holds the row to take. For a column, the iteration.
    row: int = 0


class Case(NamedTuple):
    body: Body
    inputs: tuple[Source, ...]
    # Registers that are not named hold nothing of use afterwards.
    updates: tuple[tuple[int, Source], ...]


class Loop(NamedTuple):
    length: int
    cases: tuple[Case, ...]
    # The scanned operand that says which case each iteration is, if there are several.
    schedule: int | None
    scanned: tuple[int, ...]
    registers: tuple[tuple[Type, int | None], ...]  # Each with the operand that it starts as.
    columns: tuple[tuple[Body, int, Type], ...]  # Results that are kept for every iteration.
    outputs: tuple[Source, ...]


def stage(*operands: Any, loop: Loop) -> list[Any]:
    def run(
        case: Case, registers: list[Any], current: dict[int, Any]
    ) -> tuple[list[Any], list[Any]]:
        def fetch(source: Source, results: Sequence[Any] = ()) -> Any:
            if source.kind == "table":
                row = current[source.row]
                return lax.dynamic_index_in_dim(
                    operands[source.number], row, keepdims=False, allow_negative_indices=False
                )
            places: dict[str, Any] = {
                "register": registers,
                "result": results,
                "fixed": operands,
                "scanned": current,
            }
            return concrete(places[source.kind][source.number])

        results = case.body.stage([fetch(source) for source in case.inputs])
        updated = list(registers)
        for number, source in case.updates:
            updated[number] = fetch(source, results)
        columns = [
            concrete(results[n]) if body == case.body else jnp.zeros(*type)
            for body, n, type in loop.columns
        ]
        return updated, columns

    def iterate(registers: list[Any], current: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        if loop.schedule is None:
            return run(loop.cases[0], registers, current)
        return lax.switch(
            current[loop.schedule], [partial(run, case) for case in loop.cases], registers, current
        )

    initial = [
        jnp.zeros(*type) if start is None else operands[start] for type, start in loop.registers
    ]
    final, columns = lax.scan(
        iterate, initial, {number: operands[number] for number in loop.scanned}, loop.length
    )
    return [
        final[number] if kind == "register" else Row(columns[number], row)
        for kind, number, row in loop.outputs
    ]
