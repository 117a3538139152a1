"""What a message holds: the elements that one of mpi4py's buffer specifications selects."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin, words
from mpiad.capture.mpi.transit import Transit
from mpiad.capture.session import ARRAY_TYPES, Session
from mpiad.runtime.backend import PerRank
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart, blocks, is_bottom, memory
from mpiad.trace import tape_ops
from mpiad.trace.addresses import address
from mpiad.trace.tape import Op, Value

# What reading a specification raises if mpi4py would reject it, or if only mpi4py can read it, as
# on a GPU.
UNPARSED = (TypeError, ValueError, IndexError, KeyError, AttributeError, BufferError, MPI.Exception)

_IN_EVERY_MPI = frozenset(map(np.dtype, "fdFD"))
_self = PerRank[MPI.Comm](lambda: MPI.COMM_NULL)


class Elements(NamedTuple):
    """The inexact elements that a buffer specification selects, in the order of their travel."""

    flat: ndarray
    positions: ndarray | None = None  # Within `flat`, for a derived datatype.

    def first(self, nbytes: int) -> "Elements":
        """The elements that a message of this size covers."""
        count = nbytes // self.flat.itemsize
        if self.positions is None:
            return self if count == self.flat.size else Elements(self.flat[:count])
        return Elements(self.flat, self.positions[:count])

    def real(self) -> ndarray:
        return self.flat if self.positions is None else self.flat[self.positions]

    def read(self, session: Session) -> Value:
        return session.shadow.read(self.flat, self.positions)

    def write(self, session: Session, value: Value) -> None:
        session.shadow.write(self.flat, value, self.positions)

    def awaited(self, session: Session) -> Transit:
        """Note that a request which is about to start will fill them."""
        return Transit(session.shadow, session.log.races, self.flat, self.positions)


class Packed(NamedTuple):
    """The elements of several groups of blocks, one group after another."""

    elements: Elements
    counts: tuple[int, ...]


def select(session: Session, spec: object) -> Elements | None:
    """The elements of a point-to-point call that mpi4py has accepted. None as for `gathered`."""
    if type(spec) is ndarray and spec.dtype in _IN_EVERY_MPI and spec.size:
        return Elements(spec.ravel(order="K"))
    try:
        packed = gathered(session, [blocks(spec)])
    except UNPARSED:
        return None
    return packed.elements if packed and not is_bottom(memory(spec)) else None


def gathered(session: Session, groups: Sequence[Sequence[BufferPart]]) -> Packed | None:
    """The elements of blocks of one buffer, and how many each group has.

    None if the buffer is not an inexact array, or if a datatype splits its elements.
    """
    every = [block for group in groups for block in group if block.length and block.datatype.size]
    candidates = every or itertools.chain.from_iterable(groups)
    array: Any = next((block.memory for block in candidates), None)
    array = words(array) if type(array) is ndarray else array
    if isinstance(array, np.generic) and type(array) in SCALAR_TYPES:
        number, array = array, np.array(array)
        session.assign(array, session.operand(number))
    elif every and not (isinstance(array, ndarray) and array.dtype in TRACKED_DTYPES):
        array = _as_inexact(session, array, every[0].datatype)
    is_inexact = type(array) in ARRAY_TYPES and array.dtype in TRACKED_DTYPES
    if not every:
        nothing = np.zeros(0, array.dtype if is_inexact else float)
        return Packed(Elements(nothing), (0,) * len(groups))
    # The array's dtype counts, not the datatype: float64 that is sent and received as MPI.FLOAT
    # arrives intact.
    sizes = [sum(block.length * block.datatype.size for block in group) for group in groups]
    starts = [block.start for block in every]
    if not is_inexact or any(nbytes % array.itemsize for nbytes in sizes + starts):
        return None
    counts = tuple(size // array.itemsize for size in sizes)
    start, end = every[0].start, every[0].start + sum(sizes)
    is_dense = all(
        block.datatype.is_predefined and block.datatype.size == block.datatype.extent
        for block in every
    )
    is_one_run = all(
        b.start == a.start + a.length * a.datatype.size for a, b in itertools.pairwise(every)
    )
    if is_dense and is_one_run and start >= 0 and end <= array.nbytes:
        flat = np.asarray(array).ravel(order="K")
        return Packed(Elements(flat[start // array.itemsize : end // array.itemsize]), counts)
    elements = _through_datatypes(session, array, every)
    return elements and Packed(elements, counts)


def _as_inexact(session: Session, thing: Any, datatype: MPI.Datatype) -> ndarray | None:
    """A buffer such as a memoryview or a view of bytes as the inexact array behind it, if any."""
    if isinstance(thing, ndarray):
        if thing.base is None:
            return None
        raw = np.asarray(thing).ravel(order="K").view(np.uint8)
    elif is_bottom(thing) or type(thing) is MPI.buffer:
        return None
    else:
        raw = np.frombuffer(thing, np.uint8)
    owner, lender = origin(raw)
    if lender is None:
        dtype = owner.dtype
    elif datatype.is_predefined and session.shadow.cause(raw):
        dtype = np.dtype(datatype.typestr or "B")
    else:
        return None
    return raw.view(dtype) if dtype in TRACKED_DTYPES and not raw.size % dtype.itemsize else None


def reinterpreted(session: Session, value: Value, dtype: np.dtype) -> Value:
    """A flat value's bytes as complex numbers or as their halves."""
    (count,), old = value.type
    if old == dtype:
        return value
    if dtype.kind == "c":
        pairs = session.reshaped(value, (count // 2, 2))
        return session.tape.emit(Op(tape_ops.from_pairs), (pairs,), ((count // 2,), dtype))
    pairs = session.tape.emit(Op(tape_ops.to_pairs), (value,), ((count, 2), dtype))
    return session.reshaped(pairs, (2 * count,))


def _through_datatypes(
    session: Session, array: ndarray, every: Sequence[BufferPart]
) -> Elements | None:
    """The elements that blocks of any datatypes select, by their positions in the whole allocation.

    As in C, a datatype may reach past the view that it starts from.
    """
    owner = words(origin(array)[0])
    if owner.dtype != array.dtype or not (owner.flags.c_contiguous or owner.flags.f_contiguous):
        return None
    flat = owner.ravel(order="K")
    offset = address(array) - address(owner)
    known = session.log.datatypes
    found = []
    for _, start, count, datatype in every:
        key = datatype.handle, count, offset + start, flat.size, flat.dtype
        if key not in known:
            known[key] = _positions(datatype, count, offset + start, flat)
        if (positions := known[key]) is None:
            return None
        found.append(positions)
    return Elements(flat, np.concatenate(found))


def _positions(datatype: MPI.Datatype, count: int, start: int, flat: ndarray) -> ndarray | None:
    """The positions in `flat` that a datatype selects, or None if it splits an element.

    MPI itself tells, when it packs a buffer whose words hold their own positions.
    """
    low, span = datatype.Get_true_extent()
    last = (count - 1) * datatype.extent
    width = flat.itemsize // 4
    inside = start + low + min(0, last) >= 0 and start + low + span + max(0, last) <= flat.nbytes
    if not inside or not width or count * datatype.size % flat.itemsize:
        return None
    numbered = np.arange(flat.size * width, dtype=np.uint32)
    packed = np.empty(count * datatype.size // 4, np.uint32)
    source = MPI.buffer.fromaddress(address(numbered) + start, 0)
    _private_self().Sendrecv([source, count, datatype], 0, recvbuf=[packed, MPI.BYTE], source=0)
    firsts = packed[::width].astype(np.int64)
    is_aligned = (firsts % width == 0).all()
    is_whole = (packed.reshape(-1, width) == firsts[:, None] + np.arange(width)).all()
    return firsts // width if is_aligned and is_whole else None


def packed_bytes(spec: Any) -> bytearray:
    """A copy of the bytes that a buffer specification selects."""
    (block,) = blocks(spec)
    packed = bytearray(block.length * block.datatype.size)
    _private_self().Sendrecv(spec, 0, recvbuf=[packed, MPI.BYTE], source=0)
    return packed


def _private_self() -> MPI.Comm:
    # One that was made on the verifier's model is null afterwards.
    _self.value = _self.value or MPI.COMM_SELF.Split()
    return _self.value
