"""A rolled loop, and how it becomes one `lax.scan`.

Values that pass from one iteration to a later one live in registers, which are the scan's carries.
Each iteration is one of a few cases: a body, the registers that it reads, and what the registers
hold afterwards. So a swap of buffers is an ordinary case, and the order of the cases is an operand.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import lax

from mpiad.trace.spans import Body
from mpiad.trace.tape import Type
from mpiad.trace.tape_ops import StackedRow, concrete
from mpiad.typing import Array

_Iterated = tuple[list[Array], list[Array]]  # The registers afterwards, and a row for each column.


class LoopSource(NamedTuple):
    """Where a value in a rolled loop comes from.

    - register: the register of this number.
    - result: this result of the current iteration's body.
    - fixed: this operand of the loop, the same in each iteration.
    - scanned: the current iteration's row of this operand.
    - table: a row of this operand. The scanned operand `row` says which.
    - column: what iteration `row` has put in this column. Only the loop's outputs have this kind.
    """

    kind: Literal["register", "result", "fixed", "scanned", "table", "column"]
    number: int
    row: int = 0


class Case(NamedTuple):
    """One kind of iteration: a body, where its inputs come from, and the registers afterwards."""

    body: Body
    inputs: tuple[LoopSource, ...]
    # Registers that are not named hold nothing of use afterwards.
    updates: tuple[tuple[int, LoopSource], ...]


class Loop(NamedTuple):
    """The static parameter of a loop's node. Operands are named by their numbers."""

    length: int
    cases: tuple[Case, ...]
    # The scanned operand that says which case each iteration is, if there are several.
    schedule: int | None
    scanned: tuple[int, ...]  # The operands that have a row for each iteration.
    registers: tuple[tuple[Type, int | None], ...]  # Each with the operand that it starts as.
    columns: tuple[tuple[Body, int, Type], ...]  # Results that are kept for every iteration.
    outputs: tuple[LoopSource, ...]


def stage(*operands: Array, loop: Loop) -> list[Array | StackedRow]:
    """The JAX function of a loop's node."""

    def run(case: Case, registers: list[Array], current: dict[int, Array]) -> _Iterated:
        def fetch(source: LoopSource, results: Sequence[Array | StackedRow] = ()) -> Array:
            match source.kind:
                case "register":
                    return registers[source.number]
                case "result":
                    return concrete(results[source.number])
                case "fixed":
                    return operands[source.number]
                case "scanned":
                    return current[source.number]
            table, row = operands[source.number], current[source.row]
            return lax.dynamic_index_in_dim(
                table, row, keepdims=False, allow_negative_indices=False
            )

        results = case.body.stage([fetch(source) for source in case.inputs])
        updated = list(registers)
        for number, source in case.updates:
            updated[number] = fetch(source, results)
        columns = [
            concrete(results[n]) if body == case.body else jnp.zeros(*type)
            for body, n, type in loop.columns
        ]
        return updated, columns

    def iterate(registers: list[Array], current: dict[int, Array]) -> _Iterated:
        if loop.schedule is None:
            return run(loop.cases[0], registers, current)
        cases = [partial(run, case) for case in loop.cases]
        return lax.switch(current[loop.schedule], cases, registers, current)

    initial = [
        jnp.zeros(*type) if start is None else operands[start] for type, start in loop.registers
    ]
    scanned = {number: operands[number] for number in loop.scanned}
    final, columns = lax.scan(iterate, initial, scanned, loop.length)
    return [
        final[number] if kind == "register" else StackedRow(columns[number], row)
        for kind, number, row in loop.outputs
    ]
