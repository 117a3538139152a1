"""Reduction operators. The real MPI applies its own to two operands at a time."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mpiad.mpi_model import Shares
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffers, handles
from mpiad.verifier.mpi.buffers import BufferRegion, Layout
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import real, stand_in

_ONE_SIDED = "REPLACE", "NO_OP"
_NAMES = (
    *("SUM", "PROD", "MAX", "MIN", "MAXLOC", "MINLOC"),
    *("LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR", *_ONE_SIDED),
)
_BY_HANDLE = {getattr(MPI, name).handle: name for name in _NAMES}
_OWN = "an operator of its own"

T = TypeVar("T")
Combine = Callable[[bytes, bytes], bytes]


class UserOperator(MPI.Op):
    """An operator of the program's. mpi4py has room for only a few real ones in a process."""

    function: Callable[[object, object, MPI.Datatype | None], object]
    commutes = False

    def __call__(self, x: object, y: object, /) -> object:
        return self.function(x, y, None)

    def __reduce__(self) -> tuple[object, ...]:
        """As in mpi4py, the pickle has the function. The recorder finds it there."""
        return MPI.Op.Create, (self.function, self.commutes)

    def Is_commutative(self) -> bool:
        return self.commutes

    def Reduce_local(self, inbuf: object, inoutbuf: object) -> None:
        first, second = buffers.region(inbuf, False).spec, buffers.region(inoutbuf, True).spec
        self.function(first[0], second[0], second[2])


# Programs see the class under mpi4py's name.
UserOperator.__name__ = UserOperator.__qualname__ = MPI.Op.__name__
UserOperator.__module__ = MPI.__name__


@stand_in(MPI.Op, "Create")
def _create(
    process: Process, cls: type, function: Callable[..., object], commute: bool = False
) -> MPI.Op:
    process.note_made("operators", process.operators.held)
    op = UserOperator()
    op.function = function
    op.commutes = commute
    return process.operators.give(op, op)


@stand_in(MPI.Op, "Free")
def _free(process: Process, op: MPI.Op) -> None:
    if handles.is_made_up(op):
        process.operators.retire(op)
    else:
        real.Op.Free(op)


def resolved(process: Process, op: T) -> T | MPI.Op:
    """The operator that `op` may be a copy of."""
    if not isinstance(op, MPI.Op) or not handles.is_made_up(op):
        return op
    return process.operators.get(op) or MPI.OP_NULL


def name_of(op: object, may_be_function: bool = False, is_one_sided: bool = False) -> str:
    """The name by which ranks compare an operator. One that the call cannot take is refused."""
    if not (callable(op) if may_be_function else isinstance(op, MPI.Op)):
        raise TypeError(f"op is {op!r}.\nPass an operator such as MPI.SUM, and the root as root=.")
    if isinstance(op, MPI.Op) and not op:
        raise Invalid(MPI.ERR_OP, "the operator is null.")
    name = _BY_HANDLE.get(getattr(op, "handle", None), _OWN)
    if is_one_sided and name == _OWN:
        raise Invalid(MPI.ERR_OP, "a one-sided call takes only predefined operators.")
    if name in _ONE_SIDED and not is_one_sided and not may_be_function:
        raise Invalid(MPI.ERR_OP, f"{name} is only for one-sided calls.")
    return name


def on_bytes(op: MPI.Op, layout: Layout) -> Combine:
    def combine(first: bytes, second: bytes) -> bytes:
        operands = [
            BufferRegion.scratch(layout, len(first) // max(1, layout.size)) for _ in range(2)
        ]
        for operand, data in zip(operands, (first, second)):
            operand.write(data)
        op.Reduce_local(operands[0].spec, operands[1].spec)
        return operands[1].read()

    return combine


def reduced(shares: Shares, ranks: Sequence[int], combine: Combine) -> bytes:
    """The combined operands of a round's first so many ranks.

    Each prefix is computed once, however many ranks want it.
    """
    prefixes = shares.once("prefixes", lambda: [shares.data_of(ranks[0])])
    for rank in ranks[len(prefixes) :]:
        prefixes.append(combine(prefixes[-1], shares.data_of(rank)))
    return prefixes[len(ranks) - 1]
