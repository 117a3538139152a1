"""NumPy code in single-assignment form: what lies between a jaxpr and its text.

An operation has the text of its expression or statement, with holes for its arguments. Loops and
branches hold *suites* of further operations, which may read any value from around them. Even an
update in place makes a new value here; `write/writing.py` decides where memory can be reused.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from mpiad.printer.places import UserStatement
from mpiad.trace.call_stacks import Calls
from mpiad.typing import Shape


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


OBJECT = Type((), np.dtype(object))  # Of a request, a list and the like.
BORDER = "border"  # The rule of an identity at the edge of a call of the user's.
SEED = "seed"  # That of the result's cotangent, whose text is a number.


class Origin(NamedTuple):
    """The user's statement that an operation computes, computes "again", or reverses."""

    place: UserStatement | None = None
    phase: Literal["forward", "again", "reverse"] = "forward"
    calls: Calls = ()  # The user's, also for an operation that belongs to no one statement.


@dataclass(eq=False)
class GraphValue:
    """An array, a number or an object. It is a constant, a parameter or a result of `op`."""

    shape: Shape
    dtype: np.dtype
    op: "GraphOp | None" = None
    data: Any = None  # Of a constant.
    name: str = ""  # A value that has one gets a statement of its own.
    hint: str = ""  # What to call it if it should need a name.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    spelling: str = ""  # The user's expression for a constant number.
    role: str = ""  # What it is in an expression, such as "sum_bar". It serves if no label does.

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
        """Whether it is this number everywhere. One that the user names is not simplified away."""
        if not self.is_uniform or re.search(r"\b[^\W\d]", self.spelling):
            return False
        return bool(self.data.size == 0 or self.data.flat[0] == number)

    def made_by(self, *rules: str) -> "GraphOp | None":
        return self.op if self.op and self.op.rule in rules else None


@dataclass(eq=False)
class Suite:
    """A loop's body, with a parameter and an output for each carry, or a branch, or a function."""

    params: list[GraphValue] = field(default_factory=list)
    ops: list["GraphOp"] = field(default_factory=list)
    outputs: list[GraphValue] = field(default_factory=list)
    counter: GraphValue | None = None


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
    "function",  # A call of its suite, which reads nothing but its parameters.
    "refused",  # Its text says why. It does no harm if it is dead.
]


@dataclass(eq=False)
class GraphOp:
    """One operation. Unless it `has_effect`, it is dropped if nothing needs its results."""

    kind: Kind
    text: str  # With {0}, {1} and so on for the arguments.
    args: list[GraphValue]
    results: list[GraphValue]
    origin: Origin
    rule: str = ""  # What simplifications know it by.
    detail: Any = None  # What those need to know besides, such as an index.
    has_effect: bool = False
    note: str = ""  # A comment.
    blocks: list[Suite] = field(default_factory=list)

    def reads(self) -> list[GraphValue]:
        """The arguments, and what its blocks take from outside."""
        return [*self.args, *dict.fromkeys(value for block in self.blocks for value in free(block))]


def uses(block: Suite) -> Counter[GraphValue]:
    """How often the suite's operations and outputs read each value."""
    return Counter([*(value for op in block.ops for value in op.reads()), *block.outputs])


def free(block: Suite) -> list[GraphValue]:
    """The values that the suite reads from around it."""
    inner = {block.counter, *own(block)}
    return [value for value in uses(block) if value not in inner]


def walk(
    block: Suite, around: tuple[GraphOp, ...] = ()
) -> Iterator[tuple[GraphOp, tuple[GraphOp, ...]]]:
    """All operations, each with the loops and branches that it is in."""
    for op in block.ops:
        yield op, around
        for inner in op.blocks:
            yield from walk(inner, (*around, op))


def suites(block: Suite) -> list[Suite]:
    """The suite, and all that are within it."""
    return [block, *(inner for op, _ in walk(block) for inner in op.blocks)]


def substitute(ops: Iterable[GraphOp], values: Mapping[GraphValue, GraphValue]) -> None:
    """Make the operations, and all in their loops and branches, read other values."""
    for op in ops:
        op.args = [values.get(value, value) for value in op.args]
        for inner in op.blocks if op.kind != "function" else ():
            substitute(inner.ops, values)
            inner.outputs = [values.get(value, value) for value in inner.outputs]


def own(block: Suite) -> set[GraphValue]:
    """The suite's parameters, and the results of its operations."""
    return {*block.params, *(value for op in block.ops for value in op.results)}


def prune(block: Suite) -> None:
    """Drop the operations and the carries that no effect needs."""
    live = _live(block)
    compound = [op for op, _ in walk(block) if op.blocks]
    block.ops = [op for op in block.ops if op in live]
    for op in compound:
        is_loop = op.kind == "loop"
        kept = [value in live for value in (op.blocks[0].params if is_loop else op.results)]
        op.results[:] = compress(op.results, kept)
        if is_loop:
            op.args = list(compress(op.args, kept))
        for inner in op.blocks:
            inner.params[:] = compress(inner.params, kept)
            inner.outputs[:] = compress(inner.outputs, kept)
            inner.ops = [other for other in inner.ops if other in live]


def _live(block: Suite) -> set[GraphOp | GraphValue]:
    """The operations with an effect, and all that those need."""
    needs: dict[GraphOp | GraphValue, list[GraphOp | GraphValue]] = {}
    pending: list[GraphOp | GraphValue] = []
    for op, around in walk(block):
        # A loop needs the first value of a carry only if that carry is needed.
        needs[op] = [*around[-1:], *(op.args if op.kind != "loop" else [])]
        needs |= {result: [op] for result in op.results}
        for inner in op.blocks:
            for result, output in zip(op.results, inner.outputs):
                needs[result].append(output)
            carries = zip(op.results, op.args, inner.params, inner.outputs)
            for result, initial, param, output in carries:
                needs[result] = [param]
                needs[param] = [op, initial, output]
        if op.rule == "while":
            needs[op].append(op.blocks[0].params[0])
        if op.has_effect:
            pending.append(op)
    live = set(pending)
    while pending:
        for needed in needs.get(pending.pop(), ()):
            if needed not in live:
                live.add(needed)
                pending.append(needed)
    return live
