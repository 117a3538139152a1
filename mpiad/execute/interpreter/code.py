"""A straight-line program of NumPy calls, each of which knows its derivative.

Values live in numbered slots: the tape's number, the inputs, and then constants and results as they
are made. An instruction's derivative is a *pull* for each operand, which turns the result's
cotangent into that operand's share.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mpiad.rules import Communicator
from mpiad.transform import Care
from mpiad.typing import Shape as Shape

TAPE = 0  # The slot of the tape's number.
RESULT = -1  # Among the slots that a pull reads, it stands for its instruction's result.


class NoRule(Exception):
    """The interpreter has no instruction for an operation, or for this use of it."""


class Variable(NamedTuple):
    slot: int
    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_inexact(self) -> bool:
        return self.dtype.kind in "fc"


class Gives(Enum):
    """What a pull returns. `cotangents` says who may change which array."""

    NEW = auto()  # The operand's share, in memory of its own.
    SAME = auto()  # That share, perhaps in the memory of the result's cotangent.
    TOTAL = auto()  # The operand's whole cotangent. It is given the one so far, after the result's.


class Pull(NamedTuple):
    """The derivative of an instruction in one operand.

    `function` takes the result's cotangent, and then the values in the slots that it `reads`.
    Cotangents are in double precision.
    """

    function: Callable[..., Any]
    reads: Sequence[int] = ()
    gives: Gives = Gives.NEW
    # The same in the cotangent's own memory, for when no other operand needs that.
    in_place: Callable[..., Any] | None = None


class Memory(Enum):
    """Whose memory an instruction's result has."""

    NEW = auto()
    VIEW = auto()  # It may be the first operand's.
    # It is the first operand's, which is destroyed. That operand's pull alone may change a bar.
    OVERWRITES = auto()


class PostOrWait(NamedTuple):
    """A post or a wait. Its adjoint is always run, since a peer waits for it."""

    comm: Communicator
    # From the result's cotangent or None, and then the values in `reads`, to that of the first
    # operand or None.
    adjoint: Callable[[Care], Callable[..., Any]]
    reads: Sequence[int]
    sends: bool = False  # Whether the first operand is data that leaves.
    shared_at: str = ""  # The line of a collective that gives all its ranks one result.
    # If an array tape can make it: from the envelope, if it has one, to the call and its adjoint.
    prepared: Callable[..., tuple[bytes, bytes]] | None = None
    is_post: bool = False


class Form(NamedTuple):
    """What an instruction does, so that a fused loop or an array tape can do it too."""

    kind: str
    detail: Any = None


# The kinds whose results have only elements of their inexact operands, and which no loop fuses.
MOVES = frozenset(
    {"concatenate", "flip", "part", "put", "roll", "stack", "transpose", "write_part"}
)
# Each element of its result adds up terms, in a way that no loop or array tape does.
SUMS = Form("sums")


class Instruction(NamedTuple):
    value: Callable[..., Any]
    operands: Sequence[Variable]
    result: Variable
    # Gives the pull for the operand of this number. None if no derivative passes.
    pull: Callable[[int, Care], Pull | None] | None
    memory: Memory
    work: int  # In elements.
    message: PostOrWait | None
    origin: object  # The recorded operation that the instruction is a part of.
    form: Form | None

    @property
    def kind(self) -> str:
        """That of its form, or the empty string."""
        return self.form.kind if self.form else ""

    @property
    def is_complex(self) -> bool:
        """Whether it takes or gives complex numbers."""
        return any(x.dtype.kind == "c" for x in (self.result, *self.operands))


class Code:
    """A program, which is built by adding instructions to it. Its inputs have these `types`."""

    def __init__(self, types: Sequence[tuple[Shape, np.dtype]]) -> None:
        self.inputs = [Variable(slot, shape, dtype) for slot, (shape, dtype) in enumerate(types, 1)]
        self.variables = [Variable(TAPE, (), np.dtype(np.int32)), *self.inputs]
        self.constants: dict[int, np.ndarray] = {}
        self.instructions: list[Instruction] = []
        self.outputs: list[Variable] = []
        # The slots of matrices that are views of their transposes.
        self.transposes: set[int] = set()
        self.pairs: dict[int, Variable] = {}  # By the slots of their parts, complex arrays.
        self.origin: object = None  # For the instructions that are added next.

    @property
    def tape(self) -> Variable:
        return self.variables[TAPE]

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> Variable:
        array = self.constants[len(self.variables)] = np.array(value, dtype)
        self.variables.append(Variable(len(self.variables), array.shape, array.dtype))
        return self.variables[-1]

    def emit(
        self,
        value: Callable[..., Any],
        operands: Sequence[Variable],
        shape: Shape,
        dtype: np.dtype,
        pull: Callable[[int, Care], Pull | None] | None = None,
        memory: Memory = Memory.NEW,
        work: int | None = None,
        message: PostOrWait | None = None,
        form: Form | None = None,
    ) -> Variable:
        """Add an instruction, and return its result.

        `value` must return just this shape and dtype, as an array or one of NumPy's numbers.
        """
        result = Variable(len(self.variables), shape, dtype)
        self.variables.append(result)
        if work is None:
            work = 0 if memory is Memory.VIEW else math.prod(shape)
        pull = pull if dtype.kind in "fc" else None
        self.instructions.append(
            Instruction(value, operands, result, pull, memory, work, message, self.origin, form)
        )
        return result

    def linear(
        self,
        value: Callable[[np.ndarray], np.ndarray],
        x: Variable,
        shape: Shape,
        transposed: Callable[[np.ndarray], np.ndarray],
        memory: Memory = Memory.NEW,
        dtype: np.dtype | None = None,
        work: int | None = None,
        form: Form | None = None,
    ) -> Variable:
        """Add an instruction that is linear in its one operand, and has this transpose."""

        def pull(number: int, care: Care) -> Pull:
            return Pull(transposed, (), Gives.SAME)

        dtype = x.dtype if dtype is None else dtype
        return self.emit(value, (x,), shape, dtype, pull, memory, work, form=form)
