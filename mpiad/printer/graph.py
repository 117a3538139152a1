"""NumPy code in single-assignment form: what lies between a jaxpr and its text."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from mpiad.printer.places import Place

Shape = tuple[int, ...]


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


OBJECT = Type((), np.dtype(object))  # Of a request, a list and the like.


class Origin(NamedTuple):
    place: Place | None = None
    phase: Literal["forward", "again", "reverse"] = "forward"


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: np.dtype
    op: "Op | None" = None
    data: Any = None  # Of a constant.
    name: str = ""  # A value that has one gets a statement of its own.
    hint: str = ""  # What to call it if it should need a name.
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def label(self) -> str:
        return self.name or self.hint

    @property
    def is_uniform(self) -> bool:
        """Whether it is a constant with the same number everywhere."""
        return isinstance(self.data, np.ndarray) and not any(self.data.strides)

    def equals(self, number: float) -> bool:
        return self.is_uniform and bool(self.data.size == 0 or self.data.flat[0] == number)

    def made_by(self, *rules: str) -> "Op | None":
        return self.op if self.op and self.op.rule in rules else None


@dataclass(eq=False)
class Suite:
    """A loop's body, which has a parameter and an output for each carry, or a branch."""

    params: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    counter: Value | None = None


Kind = Literal[
    "compute",  # An expression for new memory.
    "view",  # An expression that may share the memory of its first argument.
    "update",  # A statement that changes its first argument, which is then its result.
    "own",  # Its argument, in memory that nothing else holds.
    "call",  # An expression with an effect. Its value is assigned to the results.
    # A call that changes its first `detail` arguments, which it owns. They are then its first
    # results.
    "change",
    "loop",
    "branch",  # Its text has a line for the head of each block.
    "refused",  # Its text says why. It does no harm if it is dead.
]


@dataclass(eq=False)
class Op:
    kind: Kind
    text: str  # With {0}, {1} and so on for the arguments.
    args: list[Value]
    results: list[Value]
    origin: Origin
    rule: str = ""  # What simplifications know it by.
    detail: Any = None
    has_effect: bool = False
    note: str = ""  # A comment.
    blocks: list[Suite] = field(default_factory=list)

    def reads(self) -> list[Value]:
        """The arguments, and what its blocks take from outside."""
        return [*self.args, *dict.fromkeys(value for block in self.blocks for value in free(block))]


def uses(block: Suite) -> Counter[Value]:
    return Counter([*(value for op in block.ops for value in op.reads()), *block.outputs])


def free(block: Suite) -> list[Value]:
    own = {*block.params, block.counter, *(value for op in block.ops for value in op.results)}
    return [value for value in uses(block) if value not in own]


def walk(block: Suite, around: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """All operations, each with the loops and branches that it is in."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from walk(inner, (*around, op))


def prune(block: Suite) -> None:
    """Drop what no effect needs, carries included."""
    needs: dict[Op | Value, list[Any]] = {}
    ops = list(walk(block))
    for op, around in ops:
        needs[op] = [*around[-1:], *(op.args if op.kind != "loop" else [])]
        needs |= {result: [op] for result in op.results}
        for inner in op.blocks:
            for result, output in zip(op.results, inner.outputs):
                needs[result].append(output)
            for result, initial, param, output in zip(
                op.results, op.args, inner.params, inner.outputs
            ):
                needs[result], needs[param] = [param], [op, initial, output]
        if op.rule == "while":
            needs[op].append(op.blocks[0].params[0])

    pending: list[Any] = [op for op, _ in ops if op.has_effect]
    live = set(pending)
    while pending:
        for needed in needs.get(pending.pop(), ()):
            if needed not in live:
                live.add(needed)
                pending.append(needed)

    block.ops = [op for op in block.ops if op in live]
    for op in (op for op, _ in ops if op.blocks):
        kept = [
            value in live for value in (op.blocks[0].params if op.kind == "loop" else op.results)
        ]
        for values in (
            op.results,
            *(values for inner in op.blocks for values in (inner.params, inner.outputs)),
        ):
            values[:] = [value for value, keeps in zip(values, kept) if keeps]
        if op.kind == "loop":
            op.args = [value for value, keeps in zip(op.args, kept) if keeps]
        for inner in op.blocks:
            inner.ops = [other for other in inner.ops if other in live]
