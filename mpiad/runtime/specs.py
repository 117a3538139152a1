"""mpi4py's buffer specifications, such as `[array, count, MPI.DOUBLE]`. Nothing here loads JAX."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad.runtime.mpi import MPI


class BufferPart(NamedTuple):
    """A buffer, or one rank's part of one."""

    memory: Any
    start: int  # In bytes.
    length: int  # In units of the datatype.
    datatype: MPI.Datatype

    def divided(
        self, counts: Sequence[int], displacements: Sequence[int] | None = None
    ) -> list["BufferPart"]:
        """Blocks of these lengths, which by default follow each other from this one's start."""
        if displacements is None:
            displacements = [0, *itertools.accumulate(counts)]
        extent = self.datatype.extent
        return [
            self._replace(start=self.start + int(d) * extent, length=int(n))
            for n, d in zip(counts, displacements)
        ]


def memory(spec: object) -> Any:
    return spec[0] if isinstance(spec, list | tuple) and spec else spec


def is_in_place(spec: object) -> bool:
    return spec is None or memory(spec) is MPI.IN_PLACE


def is_bottom(memory: object) -> bool:
    return memory is None or memory is MPI.BOTTOM


def is_address(memory: object) -> bool:
    """Whether a buffer is a bare address, with no object that owns the memory."""
    return is_bottom(memory) or (type(memory) is MPI.buffer and memory.obj is None)


def blocks(spec: Any, number: int | None = None, form: str = "") -> list[BufferPart]:
    """Parse any of mpi4py's buffer specifications into one block, or into `number` blocks.

    `form` is "v" or "w" for the buffer of a call such as Gatherv or Alltoallw.
    """
    if number is None or form not in ("v", "w"):
        parts = 1 if number is None else number
        first = first_block(spec, parts)
        return first.divided([first.length] * parts)
    if form == "w":
        return _typed_blocks(spec, number)
    array, count, displacement, datatype = fields(spec, is_vector=True)
    if count is None:
        total = size_of(array) // datatype.extent if datatype.extent else 0
        each, more = divmod(total, number or 1)
        count = [each + (block < more) for block in range(number)]
    if isinstance(displacement, int | np.integer):
        displacement = [block * displacement for block in range(number)]
    counts = [int(count)] * number if isinstance(count, int | np.integer) else list(count)
    return BufferPart(array, 0, 0, datatype).divided(counts, displacement)


def _typed_blocks(spec: Sequence[Any], number: int) -> list[BufferPart]:
    """Parse the "w" form, in which each block has its own datatype and starts at any byte."""
    array, *rest = spec
    counts = starts = None
    if len(rest) == 3:
        counts, starts, _ = rest
    elif len(rest) == 2:
        counts, starts = rest[0]
    counts = [1] * number if counts is None else counts
    starts = [0] * number if starts is None else starts
    return [
        BufferPart(array, int(start), int(count), datatype)
        for start, count, datatype in zip(starts, counts, rest[-1])
    ]


def first_block(spec: object, parts: int) -> BufferPart:
    """The first block of a buffer that is divided into so many equal parts."""
    array, count, displacement, datatype = fields(spec, is_vector=False)
    start = int(displacement or 0) * (extent := datatype.extent)
    if count is None and extent and parts:
        count = (size_of(array) - start) // extent // parts
    return BufferPart(array, start, int(count or 0), datatype)


def fields(spec: object, is_vector: bool) -> tuple[Any, Any, Any, MPI.Datatype]:
    """The memory, the count and the displacement if they are given, and the datatype."""
    array, *rest = spec if isinstance(spec, list | tuple) else [spec]
    datatype = None
    if rest and (isinstance(rest[-1], MPI.Datatype | str) or (rest[-1] is None and len(rest) > 1)):
        datatype = rest.pop()
    if not isinstance(datatype, MPI.Datatype):
        is_bytes = is_bottom(array) or isinstance(array, bytes)
        datatype = _datatype(datatype or ("B" if is_bytes else np.asarray(array).dtype.char))
    # In the vector forms a list is the counts. Otherwise it is the count and the displacement, as a
    # tuple always is.
    if len(rest) == 1 and isinstance(rest[0], tuple if is_vector else list | tuple):
        rest = list(rest[0])
    count, displacement = (*rest, None, None)[:2]
    return array, count, displacement, datatype


def size_of(array: Any) -> int:
    if isinstance(array, np.ndarray | np.generic):
        return array.nbytes
    return 0 if is_bottom(array) else MPI.buffer(array).nbytes


@functools.cache
def _datatype(code: str) -> MPI.Datatype:
    return MPI.Datatype.fromcode(code)
