"""Reduction operators. The real MPI applies its own to two operands at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffers
from mpiad.verifier.mpi.buffers import BufferRegion, Layout
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.requests import Simulated
from mpiad.verifier.mpi.standins import stand_in

_NAMES = (
    "SUM",
    "PROD",
    "MAX",
    "MIN",
    "MAXLOC",
    "MINLOC",
    "LAND",
    "LOR",
    "LXOR",
    "BAND",
    "BOR",
    "BXOR",
    "REPLACE",
)
_BY_HANDLE = {getattr(MPI, name).handle: name for name in _NAMES}
_OWN = "an operator of its own"

Combine = Callable[[bytes, bytes], bytes]


class Op(Simulated, MPI.Op):
    """mpi4py has room for only a few of these in one process."""

    function: Any = None
    commutes = False

    def __bool__(self) -> bool:
        return self.function is not None

    def __call__(self, x: Any, y: Any, /) -> Any:
        return self.function(x, y, None)

    def Free(self) -> None:
        self.function = None

    def Is_commutative(self) -> bool:
        return self.commutes

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        first, second = buffers.region(inbuf, False).spec, buffers.region(inoutbuf, True).spec
        self.function(first[0], second[0], second[2])


@stand_in(MPI.Op, "Create")
def _create(process: Process, cls: type, function: Any, commute: bool = False) -> Op:
    op = Op()
    op.function, op.commutes = function, commute
    return op


def name_of(op: Any, may_be_function: bool = False) -> str:
    if not (callable(op) if may_be_function else isinstance(op, MPI.Op)):
        raise TypeError(f"op is {op!r}.\nPass an operator such as MPI.SUM, and the root as root=.")
    if isinstance(op, MPI.Op) and not op:
        raise Invalid(MPI.ERR_OP, "the operator is null.")
    return _BY_HANDLE.get(getattr(op, "handle", None), _OWN)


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


def reduced(shares: Any, ranks: Sequence[int], combine: Combine) -> bytes:
    """Of the first so many ranks. Each prefix is computed once, however many ranks want it."""
    prefixes: list[bytes] = shares.once("prefixes", lambda: [shares.by_rank[ranks[0]].gives.data])
    for rank in ranks[len(prefixes) :]:
        prefixes.append(combine(prefixes[-1], shares.by_rank[rank].gives.data))
    return prefixes[len(ranks) - 1]
