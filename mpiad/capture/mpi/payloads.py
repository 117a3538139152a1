"""What a message holds: the elements that one of mpi4py's buffer specifications selects."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES, origin, word_dtype, words
from mpiad.capture.memory.reach import reachable
from mpiad.capture.mpi.transit import Transit, Transits
from mpiad.capture.session import ARRAY_TYPES, Session
from mpiad.runtime.backend import PerRank
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart, blocks, is_address, is_bottom, memory
from mpiad.trace import tape_ops
from mpiad.trace.addresses import address, bounds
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
    # For the floats of records, how many bytes of the message have travelled by the end of each.
    ends: ndarray | None = None

    def first(self, nbytes: int) -> "Elements":
        """The elements that a message of this size covers."""
        count = nbytes // self.flat.itemsize
        if self.ends is not None:
            count = int(np.searchsorted(self.ends, nbytes, side="right"))
        if self.positions is None:
            return self if count == self.flat.size else Elements(self.flat[:count])
        return Elements(self.flat, self.positions[:count])

    def offsets(self) -> ndarray:
        """How many bytes of the message travel before each."""
        size = self.flat.itemsize
        count = self.flat.size if self.positions is None else self.positions.size
        return size * np.arange(count) if self.ends is None else self.ends - size

    def real(self) -> ndarray:
        return self.flat if self.positions is None else self.flat[self.positions]

    def read(self, session: Session) -> Value:
        return session.shadow.read(self.flat, self.positions)

    def tracked(self, session: Session) -> Value | None:
        """Their value, unless they are passive."""
        buffer = session.shadow.find(self.flat)
        return session.shadow.read_from(buffer, self.flat, self.positions) if buffer else None

    def write(self, session: Session, value: Value) -> None:
        session.shadow.write(self.flat, value, self.positions)

    def awaited(self, session: Session) -> Transit:
        """Note that a request which is about to start will fill them."""
        return Transit(session.shadow, session.log.races, self.flat, self.positions)


class JoinedArrays(NamedTuple):
    """The elements of several arrays of one dtype, which a datatype joins by their addresses."""

    parts: tuple[Elements, ...]
    starts: tuple[int, ...]  # How many bytes of the message travel before each.

    @property
    def flat(self) -> ndarray:
        """One of the arrays, for its dtype."""
        return self.parts[0].flat

    def first(self, nbytes: int) -> "JoinedArrays":
        parts = (x.first(max(0, nbytes - start)) for x, start in zip(self.parts, self.starts))
        return JoinedArrays(tuple(parts), self.starts)

    def offsets(self) -> ndarray:
        return np.concatenate([start + x.offsets() for x, start in zip(self.parts, self.starts)])

    def real(self) -> ndarray:
        return np.concatenate([part.real() for part in self.parts])

    def read(self, session: Session) -> Value:
        values = [part.read(session) for part in self.parts]
        size = sum(value.type[0][0] for value in values)
        return session.tape.emit(Op(tape_ops.join), values, ((size,), self.flat.dtype))

    def tracked(self, session: Session) -> Value | None:
        is_tracked = any(session.shadow.find(part.flat) for part in self.parts)
        return self.read(session) if is_tracked else None

    def write(self, session: Session, value: Value) -> None:
        start, tape = 0, session.tape
        for part in self.parts:
            size = part.real().size
            operands = value, tape.constant(np.arange(start, start + size))
            part.write(session, tape.emit(Op(tape_ops.gather), operands, ((size,), value.type[1])))
            start += size

    def awaited(self, session: Session) -> "Transits":
        return Transits([part.awaited(session) for part in self.parts])


Selection = Elements | JoinedArrays
Awaited = Transit | Transits


class _Addressed(dict[int, weakref.ref[ndarray]]):
    """The arrays that a datatype may name by their addresses, by their identities."""

    has_roots = False  # Whether those that the function could reach at its start are among them.


class Packed(NamedTuple):
    """The elements of several groups of blocks, one group after another."""

    elements: Selection
    counts: tuple[int, ...]


def select(session: Session, spec: object) -> Selection | None:
    """The elements of a point-to-point call that mpi4py has accepted. None as for `gathered`."""
    if type(spec) is ndarray and spec.dtype in _IN_EVERY_MPI and spec.size:
        return Elements(spec.ravel(order="K"))
    try:
        packed = gathered(session, [blocks(spec)])
    except UNPARSED:
        return None
    is_nothing = packed and is_bottom(memory(spec)) and not any(packed.counts)
    return packed.elements if packed and not is_nothing else None


def gathered(session: Session, groups: Sequence[Sequence[BufferPart]]) -> Packed | None:
    """The elements of blocks of one buffer, and how many each group has.

    None if the buffer is not an inexact array, or if a datatype splits its elements.
    """
    every = [block for group in groups for block in group if block.length and block.datatype.size]
    candidates = every or itertools.chain.from_iterable(groups)
    array: Any = next((block.memory for block in candidates), None)
    if len(every) == 1 and _may_join(every[0]):
        joined = _joined(session, every[0])
        is_filled = [any(block is every[0] for block in group) for group in groups]
        return joined and Packed(joined, tuple(joined.real().size * x for x in is_filled))
    if every and type(array) is ndarray and word_dtype(origin(array)[0].dtype) is not None:
        return _of_records(session, array, groups)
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
            known[key] = positions(datatype, count, offset + start, flat)
        if (selected := known[key]) is None:
            return None
        found.append(selected)
    return Elements(flat, np.concatenate(found))


def positions(datatype: MPI.Datatype, count: int, start: int, flat: ndarray) -> ndarray | None:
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


def _of_records(
    session: Session, array: ndarray, groups: Sequence[Sequence[BufferPart]]
) -> Packed | None:
    """The floats that blocks select from a structured array. Its other fields travel unseen."""
    owner = origin(array)[0]
    if not owner.flags.forc:
        return None
    flat = words(owner.ravel(order="K")).ravel()
    size = flat.itemsize
    is_float = np.zeros(owner.itemsize, bool)  # For each byte of a record.
    for field, offset, *_ in (owner.dtype.fields or {}).values():
        is_float[offset : offset + field.itemsize] = field.base.kind in "fc"
    found, ends, counts, travelled = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [], 0
    for group in groups:
        counts.append(0)
        for _, start, count, datatype in group:
            firsts = address(array) - address(owner) + start + datatype.extent * np.arange(count)
            selected = np.add.outer(firsts, byte_offsets(datatype)).ravel()
            if selected.size and not 0 <= selected.min() <= selected.max() < owner.nbytes:
                return None
            places = np.flatnonzero(is_float[selected % owner.itemsize])
            if places.size % size:
                return None
            by_word = selected[places].reshape(-1, size)
            if (by_word != by_word[:, :1] // size * size + np.arange(size)).any():
                return None
            found.append(by_word[:, 0] // size)
            ends.append(travelled + places[size - 1 :: size] + 1)
            counts[-1] += len(by_word)
            travelled += selected.size
    return Packed(Elements(flat, np.concatenate(found), np.concatenate(ends)), tuple(counts))


def byte_offsets(datatype: MPI.Datatype) -> ndarray:
    """The offset of each byte that a datatype selects. MPI packs one digit of those at a time."""
    low, span = datatype.Get_true_extent()
    if datatype.is_predefined and span == datatype.size:
        return np.arange(span)
    offsets = np.full(datatype.size, low)
    for shift in range(0, span.bit_length(), 8):
        digits = (np.arange(span) >> shift).astype(np.uint8)
        source = MPI.buffer.fromaddress(address(digits) - low, 0)
        packed = np.frombuffer(packed_bytes([source, 1, datatype]), np.uint8)
        offsets += packed.astype(np.int64) << shift
    return offsets


def note_addressed(session: Session, things: Iterable[object]) -> None:
    """Remember the arrays among the things, whose addresses the program may have taken."""
    owners = (origin(x)[0] for x in reachable(things) if type(x) is ndarray)
    session.kept(_Addressed).update({id(owner): weakref.ref(owner) for owner in owners})


def _array_at(session: Session, start: int) -> ndarray | None:
    known = session.kept(_Addressed)
    for array in (reference() for reference in known.values()):
        if array is not None and array.flags.forc and 0 <= start - address(array) < array.nbytes:
            return array
    if known.has_roots:
        return None
    known.has_roots = True
    note_addressed(session, session.roots)
    return _array_at(session, start)


def _may_join(block: BufferPart) -> bool:
    """Whether a block is at a bare address, or its datatype leaves the array that it starts in."""
    if is_address(block.memory):
        return True
    if block.datatype.is_predefined or type(block.memory) is not ndarray:
        return False
    first, end = bounds(origin(block.memory)[0])
    start = address(block.memory) + block.start
    return start + block.datatype.true_lb < first or end < start + block.datatype.true_ub


def _joined(session: Session, block: BufferPart) -> JoinedArrays | None:
    """The elements of a block whose datatype names arrays by their addresses.

    None unless all those arrays are known, and the inexact ones have one dtype.
    """
    note_addressed(session, [block.memory])
    base = 0 if is_bottom(block.memory) else MPI.Get_address(block.memory)
    parts: list[Elements] = []
    starts: list[int] = []
    travelled = 0

    def add(datatype: MPI.Datatype, count: int, start: int) -> bool:
        nonlocal travelled
        if not count or not datatype.size:
            return True
        array = _array_at(session, start + datatype.true_lb)
        if array is not None:
            member = BufferPart(array, start - address(array), count, datatype)
            if not _may_join(member):
                if array.dtype.kind not in "biu" or session.shadow.find(array):
                    packed = gathered(session, [[member]])
                    if packed is None or type(packed.elements) is not Elements:
                        return False
                    parts.append(packed.elements)
                    starts.append(travelled)
                travelled += count * datatype.size
                return True
        with members(datatype) as inner:
            return count == 1 and bool(inner) and all(add(*x[:2], start + x[2]) for x in inner)

    is_known = add(block.datatype, block.length, base + block.start)
    session.log.datatypes.clear()  # The handles of the members may be used again.
    is_uniform = len({part.flat.dtype for part in parts}) == 1
    return JoinedArrays(tuple(parts), tuple(starts)) if is_known and is_uniform else None


@contextlib.contextmanager
def members(datatype: MPI.Datatype) -> Iterator[list[tuple[MPI.Datatype, int, int]]]:
    """The datatype, the count and the offset of each member of a datatype that can join arrays.

    The list is empty for any other datatype.
    """
    if datatype.is_predefined:
        yield []
        return
    inner, combiner, given = datatype.decode()
    types = given.get("datatypes", [inner])
    try:
        if combiner in ("STRUCT", "HINDEXED", "HINDEXED_BLOCK"):
            places = given["displacements"]
            lengths = given.get("blocklengths") or [given["blocklength"]] * len(places)
            yield list(zip(types if combiner == "STRUCT" else types * len(places), lengths, places))
        elif combiner in ("DUP", "RESIZED", "CONTIGUOUS"):
            yield [(inner, given.get("count", 1), 0)]
        else:
            yield []
    finally:
        for member in types:
            member.free()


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
