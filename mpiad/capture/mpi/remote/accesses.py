"""The log of one rank's reads and writes in windows and files.

Data is counted in *words*, which are real numbers or the halves of complex ones. An access whose
words cannot be told, such as one of integers, is logged by its range of bytes.
"""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from numpy import ndarray

from mpiad.capture.mpi import payloads
from mpiad.capture.mpi.payloads import Selection
from mpiad.capture.session import Session
from mpiad.errors import Site
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Op, Type, Value

NEVER = sys.maxsize  # The end of an access that has not completed.
STORE = "STORE"  # The operator of a write that is not atomic. The others have MPI's names.


class RemoteMemory(NamedTuple):
    """A file, a shared window, or one rank's part of another window."""

    name: Hashable  # The same on all ranks.
    members: tuple[int, ...]  # The ranks that can reach it, as the world numbers them.
    home: int  # The one of them that works out what each read has seen.
    is_file: bool = False


class Extent(NamedTuple):
    """The bytes of a memory that an access covers."""

    start: int
    runs: ndarray  # The sorted bounds of ranges after `start`: first, end, first, end and so on.
    offsets: ndarray | None = None  # Of each word, after `start`.
    dtype: np.dtype | None = None  # Of the words.
    is_exact: bool = True  # If not, the access skips some of the bytes.
    displacement: int = 0  # Adds to `start`, in a unit that only the memory's home knows.


@dataclass(eq=False)
class Access:
    memory: RemoteMemory
    extent: Extent
    site: Site
    start: int  # In the time of `Log`, as is `end`.
    end: int = NEVER
    is_local: bool = False  # Whether it goes through this rank's replica of the memory.
    is_atomic: bool = False
    # Its words' places among those of a value on the tape. None if they are all of it.
    positions: ndarray | None = None
    place: list[Node] = field(default_factory=list)  # On the tape, for the nodes of its messages.
    order: int = 0  # Of its place.


@dataclass(eq=False)
class Write(Access):
    op: str = STORE
    value: Value | None = None
    data: ndarray | None = None  # The words as they really were.

    @property
    def is_tracked(self) -> bool:
        return self.value is not None and self.value.data is None


@dataclass(eq=False)
class Read(Access):
    node: Node | None = None  # Stands for the result. A local read's input is the old replica.
    seen: ndarray | None = None  # The words as they really were.
    before: ndarray | None = None  # For a local read, what the replica had in their places.
    causes: Sequence[Value] = ()  # Of whatever else may have filled the memory.
    is_in_residual: bool = False


class RemoteAccesses:
    """All that a recording knows of this rank's windows and files."""

    def __init__(self) -> None:
        self.log: list[Access] = []
        # For each memory whose home this rank is, the bytes in a unit of displacement.
        self.units: dict[RemoteMemory, int] = {}
        # Likewise, the ranges of bytes that the program does not hold as floats.
        self.exact: dict[RemoteMemory, list[tuple[int, int]]] = {}
        # For ranges of a memory's bytes, a node that is active if any rank has written active data
        # there.
        self.marks: dict[tuple[RemoteMemory, int, int], Node] = {}
        self._places = 0
        self._extents: dict[Hashable, Extent] = {}

    def cause(self, session: Session, memory: RemoteMemory, first: int, end: int) -> Value:
        """The cause of whatever reads a range of a memory's bytes in a way that is not logged."""
        if (key := (memory, first, end)) not in self.marks:
            self.marks[key] = session.tape.add(Op(tape_ops.dependence), (), ((), np.dtype(bool)))
        return self.marks[key].outputs[0]

    def reserve(self, session: Session, access: Access) -> None:
        """Keep the end of the tape for the access's messages."""
        session.tape.settle()
        session.tape.entries.append(access.place)
        self._places += 1
        access.order = self._places

    def add_write(self, session: Session, write: Write) -> Write:
        self.log.append(write)
        if write.value and write.is_tracked:
            self.reserve(session, write)
            session.log.expose([write.value])
        return write

    def result(self, session: Session, read: Read, type: Type, *old: Value) -> Value:
        """The value that stands for what a read finds, which `delivery` will define."""
        self.reserve(session, read)
        read.node = session.tape.add(Op(_undelivered), old, type)
        return read.node.outputs[0]

    def cancel(self, read: Read) -> None:
        """Have the value of a local read that has loaded nothing be the old replica."""
        assert read.node
        read.node.op = Op.of(tape_ops.reshape, shape=read.node.outputs[0].type[0])

    def of_words(self, start: int, offsets: ndarray, dtype: np.dtype) -> Extent:
        """The extent of words at these offsets. A loop's equal ones share their arrays."""
        key = offsets.astype(np.int64, copy=False).tobytes(), dtype
        if key not in self._extents:
            offsets = np.frombuffer(key[0], np.int64)
            firsts = offsets if (offsets[1:] > offsets[:-1]).all() else np.unique(offsets)
            runs = merged(firsts, firsts + dtype.itemsize)
            self._extents[key] = Extent(0, runs, offsets, dtype)
        return self._extents[key]._replace(start=start)


def _undelivered(*old: jax.Array) -> jax.Array:
    raise AssertionError("every read is delivered before the tape is staged")


def of_bytes(start: int, end: int, is_exact: bool) -> Extent:
    return Extent(start, np.array([0, end - start]), is_exact=is_exact)


def merged(firsts: ndarray, ends: ndarray) -> ndarray:
    """The bounds of sorted ranges, less those at which one ends and the next begins."""
    is_gap = firsts[1:] != ends[:-1]
    kept = np.append(firsts[:1], firsts[1:][is_gap]), np.append(ends[:-1][is_gap], ends[-1:])
    return np.stack(kept, axis=1).ravel()


def word_type(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


def real_words(elements: Selection) -> ndarray:
    """A copy of the words that the elements hold now."""
    return np.array(elements.real()).view(word_type(elements.flat.dtype))


def word_offsets(
    elements: Selection, datatype: MPI.Datatype, nbytes: int, skipped: int = 0
) -> ndarray | None:
    """The offset in the memory of each word among the first `nbytes` of a buffer.

    The buffer's bytes go to those that a row of `datatype` selects, less the first `skipped`. The
    result is None if that splits a word.
    """
    word, width = word_type(elements.flat.dtype), elements.flat.itemsize
    size = word.itemsize
    if elements.first(nbytes).real().nbytes == nbytes:
        if is_dense(datatype):
            return np.arange(skipped, skipped + nbytes, size)
        count = -(-(skipped + nbytes) // datatype.size)
        offsets = None if skipped % size else _offsets_of_all(datatype, count, word)
        return None if offsets is None else offsets[skipped // size : (skipped + nbytes) // size]

    # Other fields of records, or other arrays, travel between the words.
    starts = elements.offsets()
    starts = starts[starts < nbytes]
    if not starts.size or starts[-1] + width > nbytes:
        return None
    firsts = skipped + np.add.outer(starts, np.arange(0, width, size)).ravel()
    pattern = payloads.byte_offsets(datatype)

    def placed(travelled: ndarray) -> ndarray:
        whole, rest = np.divmod(travelled, datatype.size)
        return np.asarray(whole * datatype.extent + pattern[rest])

    offsets = placed(firsts)
    return offsets if (placed(firsts + size - 1) == offsets + size - 1).all() else None


def _offsets_of_all(datatype: MPI.Datatype, count: int, word: np.dtype) -> ndarray | None:
    """The offset in bytes of each word in so many of a datatype. None if it splits a word."""
    size = word.itemsize
    low, high = byte_range(datatype, count)
    shift = max(0, -(low // size)) * size
    room = np.broadcast_to(np.zeros((), word), (-(-(high + shift) // size),))
    positions = payloads.positions(datatype, count, shift, room)
    return None if positions is None else positions * size - shift


def is_dense(datatype: MPI.Datatype) -> bool:
    return datatype.is_predefined and datatype.size == datatype.extent


def byte_range(datatype: MPI.Datatype, count: int) -> tuple[int, int]:
    """The offset of the first byte in so many of a datatype, and of that after the last."""
    last = (count - 1) * datatype.extent
    return datatype.true_lb + min(0, last), datatype.true_ub + max(0, last)
