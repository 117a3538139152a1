"""The memory behind a buffer specification. The real MPI packs whatever has a derived datatype."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mpiad.mpi_model import Amount, ByteRuns
from mpiad.runtime import specs
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import real, stand_in

_LONGEST_SIGNATURE = 10_000
_NOT_DERIVED = "Create_keyval", "Create_f90"
_STRIDED = (
    "its buffer is not contiguous.\n"
    "Send a copy, and receive into an array of its own that you then assign. "
    "Or use a derived datatype."
)
_UNCOMMITTED = "its datatype has not been committed.\nCall Commit on it first."
_TOO_SHORT = (
    "its count and datatype reach bytes {} to {} of a buffer that has {}.\n"
    "Pass a smaller count or a larger buffer, or pass the array alone and let mpi4py infer both."
)
_VECTOR = "its buffer {}.\nWrite it as [array, counts, displacements, datatype]."

_layouts: dict[int, "Layout"] = {}  # By the datatype's handle.


class Layout:
    """A datatype, which the program may free while it is in use."""

    def __init__(self, datatype: MPI.Datatype) -> None:
        self.datatype = datatype if datatype.is_predefined else datatype.Dup().Commit()
        self.size, self.extent = datatype.size, datatype.extent
        self.low, self.high = datatype.true_lb, datatype.true_ub
        self.is_dense = self.size == self.extent and datatype.is_predefined
        self.types = _shortest_period(_signature(datatype))
        self._runs: dict[int, ByteRuns] = {}
        if not datatype.is_predefined:
            weakref.finalize(self, _release, self.datatype)

    @staticmethod
    def of(datatype: MPI.Datatype) -> "Layout":
        """The layout of a datatype that a call is given."""
        handle = datatype.handle
        if Process.current and handle in Process.current.uncommitted:
            raise Invalid(MPI.ERR_TYPE, _UNCOMMITTED)
        return _layouts.get(handle) or _layouts.setdefault(handle, Layout(datatype))

    def span(self, count: int) -> tuple[int, int]:
        """The offsets between which so many items lie."""
        if not count or not self.size:
            return 0, 0
        last = (count - 1) * self.extent
        return self.low + min(0, last), self.high + max(0, last)

    def runs(self, count: int) -> ByteRuns:
        """The offsets of the bytes that so many items select."""
        if self.is_dense:
            return ByteRuns.between(*self.span(count))
        if count not in self._runs:
            marks = BufferRegion.scratch(self, count)
            marks.write(b"\1" * marks.size)
            self._runs[count] = ByteRuns.marked(marks.memory, self.span(count)[0])
        return self._runs[count]


class BufferRegion:
    """So many items of a datatype at an address, and the object that keeps the memory alive."""

    __slots__ = ("address", "count", "dtype", "high", "layout", "low", "memory", "size")

    def __init__(self, memory: Any, address: int, count: int, layout: Layout) -> None:
        self.memory, self.address, self.count, self.layout = memory, address, count, layout
        self.size = count * layout.size
        low, high = (0, self.size) if layout.is_dense else layout.span(count)
        self.low, self.high = address + low, address + high
        self.dtype = _plain_name(memory.dtype) if isinstance(memory, np.ndarray) else ""

    @staticmethod
    def scratch(layout: Layout, count: int) -> "BufferRegion":
        low, high = layout.span(count)
        memory = np.zeros(high - low, np.uint8)
        return BufferRegion(memory, MPI.buffer(memory).address - low, count, layout)

    @property
    def spec(self) -> list[Any]:
        buffer = MPI.buffer.fromaddress(self.address, max(0, self.high - self.address))
        return [buffer, self.count, self.layout.datatype]

    def amount(self, parts: int = 1) -> Amount:
        types = self.layout.types
        return Amount(self.size // parts, types, self.dtype if types else "")

    def runs(self) -> ByteRuns:
        return self.layout.runs(self.count).shifted(self.address)

    def read(self) -> bytes:
        if self.layout.is_dense:
            return MPI.buffer.fromaddress(self.address, self.size).tobytes()
        packed = bytearray(self.size)
        real.Comm.Sendrecv(_self(), self.spec, 0, 0, [packed, MPI.BYTE], 0)
        return bytes(packed)

    def write(self, data: bytes) -> None:
        """Fill as much of the region as the data reaches."""
        if not self.layout.is_dense:
            real.Comm.Sendrecv(_self(), [data, MPI.BYTE], 0, 0, self.spec, 0)
        elif data:
            MPI.buffer.fromaddress(self.address, self.size)[: len(data)] = data

    def overlaps(self, other: "BufferRegion") -> bool:
        if self.low >= other.high or other.low >= self.high or not self.size or not other.size:
            return False
        return self.runs().overlaps(other.runs())


def overlap_one_another(regions: Sequence[BufferRegion]) -> bool:
    """Whether any byte is selected twice, be it by one region."""
    if all(region.layout.is_dense for region in regions):
        spans = sorted((region.low, region.high) for region in regions if region.size)
        return any(low < high for (_, high), (low, _) in itertools.pairwise(spans))
    union = ByteRuns.union([region.runs() for region in regions])
    return union.size < sum(region.size for region in regions)


def region(spec: object, is_written: bool) -> BufferRegion:
    """The region of a call that has one block.

    mpi4py itself says whether it would accept the specification.
    """
    if type(spec) is np.ndarray and spec.flags.forc and (layout := _plain_layout(spec.dtype)):
        address = MPI.buffer.frombuffer(spec, not is_written).address
        return BufferRegion(spec, address, spec.size, layout)
    if isinstance(memory := specs.memory(spec), np.ndarray) and not memory.flags.forc:
        raise BufferError(_STRIDED)
    for item in spec[1:] if isinstance(spec, list | tuple) else ():
        if isinstance(item, MPI.Datatype) and item:
            Layout.of(item)
    prepare = real.Comm.Recv_init if is_written else real.Comm.Send_init
    real.Request.Free(prepare(_self(), spec, 0))
    return _checked(specs.first_block(spec, 1))


def equal_parts(spec: object, parts: int, is_written: bool) -> BufferRegion:
    """One region for so many blocks of the same count."""
    array, count, displacement, datatype = specs.fields(spec, is_vector=False)
    check_counts(count)
    whole = region([array, 0 if count is not None else None, displacement, datatype], is_written)
    if count is None and parts and whole.count % parts:
        raise ValueError(
            f"its {whole.count} elements cannot be split evenly among {parts} ranks.\n"
            "Use the v form."
        )
    first = specs.first_block(spec, parts)
    return _checked(first._replace(length=first.length * parts))


def regions(spec: object, parts: int, form: str, is_written: bool) -> list[BufferRegion]:
    """A region for each block."""
    if form not in ("v", "w"):
        return divided(equal_parts(spec, parts, is_written), parts)
    if form == "v":
        _check_vector(spec)
    blocks = specs.blocks(spec, parts, form)
    if len(blocks) != parts:
        raise ValueError(
            f"it has {len(blocks)} counts or displacements, and needs {parts}.\n"
            "Give one for each rank."
        )
    used = {block.datatype.handle: block.datatype for block in blocks if block.length}
    for datatype in used.values():
        region([specs.memory(spec), 0, datatype], is_written)
    return list(map(_checked, blocks))


def check_counts(*given: ArrayLike) -> None:
    if any(np.size(numbers) and np.asarray(numbers).dtype.kind == "f" for numbers in given):
        raise TypeError(
            "its counts or displacements are floats.\n"
            "Compute them with //, or make them with dtype=int."
        )


def _check_vector(spec: object) -> None:
    """Refuse what mpi4py does, though it could be understood."""
    rest = spec[1:] if isinstance(spec, list | tuple) else ()
    if len(rest) > 1 and not isinstance(rest[-1], MPI.Datatype | str | None):
        raise TypeError(_VECTOR.format("has no datatype"))
    if 0 < len(rest) < 3 and isinstance(rest[0], tuple) and len(rest[0]) != 2:
        raise ValueError(
            _VECTOR.format("has a tuple that is not the pair of counts and displacements")
        )
    check_counts(*specs.fields(spec, is_vector=True)[1:3])


def divided(whole: BufferRegion, parts: int | Sequence[int]) -> list[BufferRegion]:
    counts = [whole.count // max(1, parts)] * parts if isinstance(parts, int) else parts
    starts = itertools.accumulate(counts, initial=0)
    extent = whole.layout.extent
    return [
        BufferRegion(whole.memory, whole.address + start * extent, count, whole.layout)
        for start, count in zip(starts, counts)
    ]


def plain_types(dtype: np.dtype) -> tuple[str, ...]:
    return (name,) if (name := _plain_name(dtype)) else ()


def forget_datatypes() -> None:
    _layouts.clear()


@stand_in(MPI.Datatype, "Free")
def _free(process: Process, datatype: MPI.Datatype) -> None:
    _layouts.pop(datatype.handle, None)
    process.uncommitted.discard(datatype.handle)
    real.Datatype.Free(datatype)


@stand_in(MPI.Datatype, "Commit")
def _commit(process: Process, datatype: MPI.Datatype) -> MPI.Datatype:
    process.uncommitted.discard(datatype.handle)
    real.Datatype.Commit(datatype)
    return datatype


def _derive(name: str, process: Process, base: Any, *args: object, **kwargs: object) -> object:
    """Make a datatype, which is uncommitted unless it duplicates one that is not."""
    method = getattr(real.Datatype, name)
    made = method(*args, **kwargs) if isinstance(base, type) else method(base, *args, **kwargs)
    if "dup" not in name.lower() or base.handle in process.uncommitted:
        process.uncommitted.add(made.handle)
    else:
        process.uncommitted.discard(made.handle)
    return made


for _name in vars(MPI.Datatype):
    if _name.startswith(("Create_", "Dup", "Resized")) and not _name.startswith(_NOT_DERIVED):
        stand_in(MPI.Datatype, _name)(functools.partial(_derive, _name))


@functools.lru_cache(maxsize=256)
def _plain_layout(dtype: np.dtype) -> Layout | None:
    is_common = dtype.char in "ilfdD" and dtype.isnative
    return Layout(MPI.Datatype.fromcode(dtype.char)) if is_common else None


def _release(datatype: MPI.Datatype) -> None:
    if not real.Is_finalized():
        real.Datatype.Free(datatype)


def _checked(block: BufferPart) -> BufferRegion:
    """A block's region. As in C, it may reach past its view, but not past the allocation."""
    memory, layout = block.memory, Layout.of(block.datatype)
    if block.length < 0:
        raise Invalid(MPI.ERR_COUNT, f"its count is {block.length}.")
    if specs.is_bottom(memory):
        if block.length and layout.size and layout.low + block.start < 4096:
            raise Invalid(
                MPI.ERR_BUFFER,
                "its buffer is None.\nPass an array on every rank that sends or receives.",
            )
        return BufferRegion(None, block.start, block.length, layout)
    found = BufferRegion(memory, MPI.buffer(memory).address + block.start, block.length, layout)
    while (
        isinstance(memory, np.ndarray)
        and isinstance(memory.base, np.ndarray)
        and memory.base.flags.forc
    ):
        memory = memory.base
    allocation = MPI.buffer(memory)
    low, high = found.low - allocation.address, found.high - allocation.address
    if found.size and (low < 0 or high > len(allocation)) and not specs.is_address(memory):
        raise Invalid(MPI.ERR_BUFFER, _TOO_SHORT.format(low, high, len(allocation)))
    return found


@functools.lru_cache(maxsize=256)
def _plain_name(dtype: np.dtype) -> str:
    """The name of a dtype's real numbers, which is empty for bytes and for what is no number."""
    if dtype.kind not in "iufc" or dtype.itemsize == 1:
        return ""
    return str(np.finfo(dtype).dtype if dtype.kind == "c" else dtype.name)


def _signature(datatype: MPI.Datatype) -> tuple[str, ...]:
    """A datatype's elements, or none if they are not worth comparing."""
    if datatype.is_predefined:
        return plain_types(np.dtype(datatype.typestr)) if datatype.typestr else ()
    inner, combiner, given = datatype.decode()
    members = [(inner, 1)]
    if combiner == "STRUCT":
        members = list(zip(given["datatypes"], given["blocklengths"]))
    parts = [
        (_signature(member), member.size * length)
        for member, length in members
        if member.size * length
    ]
    for member, _ in members:
        if not member.is_predefined:
            real.Datatype.Free(member)
    if len({types for types, _ in parts}) == 1:
        return parts[0][0]
    if not all(types for types, _ in parts) or datatype.size > _LONGEST_SIGNATURE:
        return ()
    elements: list[str] = []
    for types, size in parts:
        elements += types * (size // sum(np.dtype(name).itemsize for name in types))
    return tuple(elements)


def _shortest_period(types: tuple[str, ...]) -> tuple[str, ...]:
    periods = (n for n in range(1, len(types)) if len(types) % n == 0)
    return next((types[:n] for n in periods if types[:n] * (len(types) // n) == types), types)


@functools.cache
def _self() -> MPI.Comm:
    return real.Comm.Split(MPI.COMM_SELF)
