"""Buffers that MPI still uses, though mpi4py no longer keeps them alive.

That is so once a freed request's object is gone, and for every one-sided call without a request.
"""

import array
import sys

import numpy as np

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.buffers import BufferRegion
from mpiad.verifier.mpi.process import Monitor, Process
from mpiad.verifier.mpi.transfers import ModelTransfer

_MOST_FOLLOWED = 16  # Of a rank's latest freed requests.


class Lease:
    """Takes over a region's reference to its memory, so as to tell when no other is left."""

    def __init__(self, region: BufferRegion) -> None:
        owner = region.memory
        while (base := _base(owner)) is not None:
            owner = base
        self._owner = owner
        region.memory = None

    @property
    def is_released(self) -> bool:
        is_known = isinstance(self._owner, np.ndarray | bytes | bytearray | array.array)
        return is_known and _references(self) == _ALONE


def _base(memory: object) -> object:
    if isinstance(memory, np.ndarray):
        return memory.base
    return memory.obj if isinstance(memory, memoryview | MPI.buffer) else None


def _references(lease: Lease) -> int:
    return sys.getrefcount(lease._owner)


def _references_of_a_lease_alone() -> int:
    lease = Lease.__new__(Lease)
    lease._owner = bytearray()
    return _references(lease)


_ALONE = _references_of_a_lease_alone()


class _Freed(Monitor):
    """A message whose request has been freed.

    The model is told where the program takes the buffer back, and decides if that was too early.
    """

    def __init__(self, process: Process, transfer: ModelTransfer) -> None:
        self._process = process
        self._transfer = transfer
        self._leases = list(map(Lease, (*transfer.reads, *transfer.writes)))
        self._contents = self._read()

    def check(self) -> None:
        transfer, process = self._transfer, self._process
        if self._contents != self._read():
            how = "changed"
        elif transfer.is_dropped and all(lease.is_released for lease in self._leases):
            how = "released"  # A pickle has no lease: it goes with the request's object.
        else:
            return
        assert transfer.operation
        process.post_local(transfer.operation.context, mode=how, takes_back=transfer.numbers[0])
        self.forget()

    def forget(self) -> None:
        if self._transfer.writes:
            self._transfer.deliver = None  # Nothing keeps the memory any more.
        self._process.monitors.remove(self)

    def _read(self) -> list[bytes]:
        return [region.read() for region in self._transfer.reads]


def follow(process: Process, transfer: ModelTransfer) -> None:
    """Look out for the buffer of a request that the program has just freed."""
    operation = transfer.operation
    if operation and operation.kind != "local" and operation.mode != "buffered":
        if any(not region.size for region in (*transfer.reads, *transfer.writes)):
            return
        followed = [monitor for monitor in process.monitors if isinstance(monitor, _Freed)]
        sends = [monitor for monitor in followed if not monitor._transfer.writes]
        if len(sends) >= _MOST_FOLLOWED:
            sends[0].forget()
        process.monitors.append(_Freed(process, transfer))
