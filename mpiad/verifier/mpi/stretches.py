"""The memory of windows, as one process has it.

Simulated ranks share all of it. A live rank has its own, and copies of the other ranks', which
`mirrors` keeps up to date. So a byte has two addresses: that in this process, and that at its
*home*, by which programs and the model know it.
"""

from typing import Any

import numpy as np

from mpiad.mpi_model import ByteRuns
from mpiad.runtime.mpi import MPI

_ADDRESS_BITS = 48  # Above these, the model's addresses have the rank.


class Exposed:
    """A stretch of a window's memory, with a copy of it as the model last knew it."""

    def __init__(self, memory: Any, owner: int, dtype: str = "", home: int | None = None) -> None:
        self.buffer = buffer = MPI.buffer(memory)
        self.bytes = np.asarray(buffer, np.uint8)
        self.low = buffer.address
        self.high = self.low + len(buffer)
        self.home = self.low if home is None else home
        self.dtype = dtype
        self._shift = (owner << _ADDRESS_BITS) + self.home - self.low
        self._known = self.bytes.copy()

    def for_the_model(self, runs: ByteRuns) -> ByteRuns:
        return runs.shifted(self._shift)

    def accept(self, runs: ByteRuns) -> None:
        """Note that the model knows of the stores to these bytes."""
        for start, end in zip(*runs.within(self.low, self.high).shifted(-self.low)):
            self._known[start:end] = self.bytes[start:end]

    def take_changes(self) -> ByteRuns | None:
        differs = self.bytes != self._known
        if not differs.any():
            return None
        self._known[:] = self.bytes
        return ByteRuns.marked(differs, self.low)


def allocated(size: int) -> bytearray:
    """Memory as from MPI. The recorder would take an array's floats for reinterpreted bytes."""
    return bytearray(size)


# By a window's key and a rank. A shared window is one stretch, which its first rank has.
Stretches = dict[tuple[str, int], list[Exposed]]
