"""A kernel in single-assignment form with structured control flow.

Its callees are inlined, and it has no jumps.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype

from mpiad.errors import Site
from mpiad.runtime.mpi import MPI

REQUEST = np.dtype(np.intc if MPI._sizeof(MPI.Request) == 4 else np.uintp)  # As numba-mpi has them.


class Unknown(Exception):
    """A construct that has no translation. The text completes "it uses ..."."""

    def __init__(self, text: str, site: Site | None = None) -> None:
        super().__init__(text)
        self.site = site if site and site.file else None


@dataclass(frozen=True)
class Var:
    """A number or an array, with numba's type. The name of a constant is its text."""

    name: str
    type: Any = field(compare=False)
    value: Any = field(default=None, compare=False)
    names: list[str] = field(default_factory=list, compare=False)  # What the user calls it.

    def __format__(self, _: str) -> str:
        return self.name

    @property
    def is_array(self) -> bool:
        return isinstance(self.type, types.Array)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(as_dtype(self.type.dtype if self.is_array else self.type))

    @property
    def is_inexact(self) -> bool:
        return self.dtype.kind in "fc"


class Kind(Enum):
    NUMBER = auto()  # From numbers.
    LOAD = auto()  # Its operands are an array and the indices.
    VIEW = auto()  # Of the first operand.
    LENGTH = auto()  # Of an axis of the first operand.
    NEW = auto()  # Its operands are the shape.
    OPAQUE = auto()  # A number or a new array that a library makes from arrays, with no derivative.


@dataclass(eq=False)
class Let:
    result: Var
    kind: Kind
    text: str  # With a hole for each operand.
    operands: Sequence[Var]
    site: Site
    rule: str = ""  # NumPy's name for the function.


@dataclass(eq=False)
class Store:
    array: Var
    indices: Sequence[Var]
    value: Var
    site: Site = Site("", 0)  # noqa: RUF009, RUF100

    @property
    def operands(self) -> Sequence[Var]:
        return self.array, *self.indices, self.value


@dataclass(eq=False)
class Effect:
    text: str
    operands: Sequence[Var] = ()


@dataclass(eq=False)
class Message(Effect):
    """A call of numba-mpi, whose name is the text."""

    arguments: tuple[Any, ...] = ()
    result: Var | None = None  # A request.
    site: Site = Site("", 0)  # noqa: RUF009, RUF100


class Merge(NamedTuple):
    result: Var
    values: tuple[Var, Var]


@dataclass(eq=False)
class Branch:
    test: Var
    arms: Sequence["Block"]
    merges: Sequence[Merge]


class Carry(NamedTuple):
    inner: Var
    first: Var
    next: Var
    result: Var


@dataclass(eq=False)
class Loop:
    index: Var
    bounds: Sequence[Var]  # Those of a range. A while loop has just its first test.
    body: "Block"
    carries: Sequence[Carry]
    again: Var | None  # What the body leaves as the test for another pass, if it can end the loop.
    count: Var  # Of the passes that were made, if it can.


Statement = Let | Store | Effect | Branch | Loop
Block = list[Statement]


class Function(NamedTuple):
    parameters: Sequence[Var]
    body: Block
    results: Sequence[Var]


def blocks_in(statement: Statement) -> Sequence[Block]:
    return (
        statement.arms
        if isinstance(statement, Branch)
        else [statement.body]
        if isinstance(statement, Loop)
        else []
    )


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_in(statement):
            yield from walk(inner)


def results_of(statement: Statement) -> list[Var]:
    match statement:
        case Let(result) | Message(result=Var() as result):
            return [result]
        case Branch():
            return [merge.result for merge in statement.merges]
        case Loop():
            return [statement.count, *(carry.result for carry in statement.carries)]
    return []


def within(block: Block) -> list[Var]:
    """The variables that it defines, at any depth."""
    loops = [x for x in walk(block) if isinstance(x, Loop)]
    inner = [*(x.index for x in loops), *(carry.inner for x in loops for carry in x.carries)]
    return [*inner, *(x for statement in walk(block) for x in results_of(statement))]


def moves_of(statement: Statement) -> list[tuple[Var, Var]]:
    """The variables that a branch or a loop sets, each with a source."""
    if isinstance(statement, Branch):
        return [(result, value) for result, values in statement.merges for value in values]
    carries = statement.carries if isinstance(statement, Loop) else ()
    return [
        pair
        for c in carries
        for pair in ((c.inner, c.first), (c.inner, c.next), (c.result, c.inner))
    ]


def sliced(
    block: Block, live: set[Var], matters: Callable[[Statement], bool] = lambda _: False
) -> Block:
    """What the live variables and the statements that matter need.

    All that it reads is added to `live`.
    """
    kept: Block = []
    for statement in reversed(block):
        if isinstance(statement, Branch):
            merges = [merge for merge in statement.merges if merge.result in live]
            live.update(value for merge in merges for value in merge.values)
            arms = [sliced(arm, live, matters) for arm in statement.arms]
            if merges or any(arms):
                live.add(statement.test)
                kept.append(Branch(statement.test, arms, merges))
        elif isinstance(statement, Loop):
            kept += _sliced_loop(statement, live, matters)
        elif matters(statement) or (isinstance(statement, Let) and statement.result in live):
            live.update(statement.operands)
            kept.append(statement)
    return kept[::-1]


def _sliced_loop(loop: Loop, live: set[Var], matters: Callable[[Statement], bool]) -> Block:
    while True:
        known = len(live)
        carries = [carry for carry in loop.carries if carry.result in live or carry.inner in live]
        live.update(value for carry in carries for value in (carry.first, carry.next))
        body = sliced(loop.body, live, matters)
        if not (body or carries or loop.count in live):
            return []
        live.update(loop.bounds, [loop.again] if loop.again else [])
        if len(live) == known:
            return [replace(loop, body=body, carries=carries)]
