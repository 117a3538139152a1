"""The *form*: a kernel in single assignment, with structured control flow.

Every variable is defined once, and has numba's type. Callees are inlined, whole-array expressions
are loops over single numbers, and there are no jumps. Only a store changes an array. A branch
*merges* what its arms leave, and a loop *carries* values from pass to pass.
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
    type: types.Type = field(compare=False)
    value: Any = field(default=None, compare=False)  # Of a constant, as Python's number.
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
    """How a `Let` makes its result."""

    NUMBER = auto()  # A function of numbers.
    LOAD = auto()  # Its operands are an array and the indices.
    VIEW = auto()  # A view of the first operand.
    LENGTH = auto()  # The length of an axis of the first operand.
    NEW = auto()  # A new array, whose shape is the operands.
    OPAQUE = auto()  # A number or a new array from a library. Only a `PRODUCT` has a derivative.


PRODUCT = "matmul"  # The rule of a product by BLAS, of two matrices that nothing else uses.


@dataclass(eq=False)
class Let:
    """The definition of one variable."""

    result: Var
    kind: Kind
    text: str  # With a hole for each operand.
    operands: Sequence[Var]
    site: Site
    rule: str = ""  # NumPy's name for the function.


@dataclass(eq=False)
class ElementStore:
    """`array[indices] = value`, for one element."""

    array: Var
    indices: Sequence[Var]
    value: Var
    site: Site = Site("", 0)  # noqa: RUF009, RUF100

    @property
    def operands(self) -> Sequence[Var]:
        return self.array, *self.indices, self.value


@dataclass(eq=False)
class Advance(ElementStore):
    """Says that the draw of `value` has changed `array`, the state of a random generator.

    It is written as no code. It makes the analyses keep all draws, and keep them in their order.
    """

    generator: str = ""  # One of `generators.STATES`.


@dataclass(eq=False)
class SideEffect:
    """Lines of Python that define no variable of the form."""

    text: str
    operands: Sequence[Var] = ()


@dataclass(eq=False)
class SafetyCheck(SideEffect):
    """Raises where the user's compiled kernel would go on, such as at an index out of bounds."""


@dataclass(eq=False)
class MessageCall(SideEffect):
    """A call of numba-mpi, whose name is the text."""

    arguments: tuple[object, ...] = ()
    result: Var | None = None  # A request, or the outcome of a test.
    site: Site = Site("", 0)  # noqa: RUF009, RUF100


class Merge(NamedTuple):
    """A variable that has one of two values after a branch, for its first and its second arm."""

    result: Var
    values: tuple[Var, Var]


@dataclass(eq=False)
class KernelBranch:
    test: Var
    arms: Sequence["Block"]
    merges: Sequence[Merge]


class Carry(NamedTuple):
    """A value that goes from pass to pass.

    The body reads it as `inner`, which is `first` at the start and then what the last pass left as
    `next`. After the loop it is `result`.
    """

    inner: Var
    first: Var
    next: Var
    result: Var


@dataclass(eq=False)
class KernelLoop:
    index: Var
    bounds: Sequence[Var]  # Those of a range. A while loop has just its first test.
    body: "Block"
    carries: Sequence[Carry]
    again: Var | None  # What the body leaves as the test for another pass, if it can end the loop.
    count: Var  # Of the passes that were made, if it can.


Statement = Let | ElementStore | SideEffect | KernelBranch | KernelLoop
Block = list[Statement]


class KernelFunction(NamedTuple):
    parameters: Sequence[Var]
    body: Block
    results: Sequence[Var]


def blocks_in(statement: Statement) -> Sequence[Block]:
    if isinstance(statement, KernelBranch):
        return statement.arms
    return [statement.body] if isinstance(statement, KernelLoop) else []


def walk(block: Block) -> Iterator[Statement]:
    """The statements of a block at any depth, each before those inside it."""
    for statement in block:
        yield statement
        for inner in blocks_in(statement):
            yield from walk(inner)


def results_of(statement: Statement) -> list[Var]:
    """The variables that a statement defines for those after it."""
    match statement:
        case Let(result) | MessageCall(result=Var() as result):
            return [result]
        case KernelBranch():
            return [merge.result for merge in statement.merges]
        case KernelLoop():
            return [statement.count, *(carry.result for carry in statement.carries)]
    return []


def within(block: Block) -> list[Var]:
    """The variables that a block defines, at any depth."""
    loops = [x for x in walk(block) if isinstance(x, KernelLoop)]
    inner = [*(x.index for x in loops), *(carry.inner for x in loops for carry in x.carries)]
    return [*inner, *(x for statement in walk(block) for x in results_of(statement))]


def moves_of(statement: Statement) -> list[tuple[Var, Var]]:
    """The variables that a branch or a loop sets, each with a source."""
    if isinstance(statement, KernelBranch):
        return [(result, value) for result, values in statement.merges for value in values]
    carries = statement.carries if isinstance(statement, KernelLoop) else ()
    return [
        pair
        for c in carries
        for pair in ((c.inner, c.first), (c.inner, c.next), (c.result, c.inner))
    ]


def sliced(
    block: Block, live: set[Var], matters: Callable[[Statement], bool] = lambda _: False
) -> Block:
    """The statements that the `live` variables need, with those that matter and what they need.

    All the variables that these read are added to `live`.
    """
    kept: Block = []
    for statement in reversed(block):
        if isinstance(statement, KernelBranch):
            merges = [merge for merge in statement.merges if merge.result in live]
            live.update(value for merge in merges for value in merge.values)
            arms = [sliced(arm, live, matters) for arm in statement.arms]
            if merges or any(arms):
                live.add(statement.test)
                kept.append(KernelBranch(statement.test, arms, merges))
        elif isinstance(statement, KernelLoop):
            kept += _sliced_loop(statement, live, matters)
        elif matters(statement) or (isinstance(statement, Let) and statement.result in live):
            live.update(statement.operands)
            kept.append(statement)
    return kept[::-1]


def _sliced_loop(loop: KernelLoop, live: set[Var], matters: Callable[[Statement], bool]) -> Block:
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
