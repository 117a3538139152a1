"""Put, Get and the atomic calls.

Each takes effect at once. That is one of the outcomes that MPI allows, and the only one unless the
model finds a conflict. The origin's buffers stay MPI's until `epochs` completes the call.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad.mpi_model import Fault, Mention, WindowAccess
from mpiad.mpi_model.agreement import types_differ
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import buffers, epochs, reductions, requests
from mpiad.verifier.mpi.buffers import BufferRegion, Layout
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.leases import Lease
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import stand_in
from mpiad.verifier.mpi.stretches import Exposed
from mpiad.verifier.mpi.transfers import ModelTransfer
from mpiad.verifier.mpi.windows import ModelWindow, OneSidedCall, window_of

# Programs that work pass a temporary of a few numbers, whose memory NumPy keeps for its next array.
_SMALL_BYTES = 1024
_BEYOND = (
    "it reaches bytes {:,} to {:,} of a window that has {:,} on rank {}.\n"
    "A displacement counts in the target's disp_unit, which is 1 unless the window is given one."
)
_MIXED = "A one-sided call takes the same bytes for numbers of two types."
_ONE_TYPE = "Use the same dtype and datatype for the origin and the window. MPI converts nothing."


class _Arguments(NamedTuple):
    """What a call does, in terms of the origin's buffers."""

    origin: BufferRegion | None  # What it writes to the target, or combines with that.
    result: BufferRegion | None = None  # Where the target's old contents go.
    op: MPI.Op | None = None  # Only an atomic call has one.
    compare: BufferRegion | None = None


def _target_spec(target: Any, like: BufferRegion) -> tuple[int, int, Layout]:
    """The displacement, the count and the datatype. The last two default to the origin's."""
    given: list[Any] = (
        list(target) if isinstance(target, list | tuple) else [0 if target is None else target]
    )
    if len(given) > 3:
        raise ValueError("its target has too many items.\nGive a displacement, count and datatype.")
    displacement = operator.index(given[0]) if given else 0
    count = operator.index(given[1]) if len(given) > 1 else like.count
    if count < 0:
        raise Invalid(MPI.ERR_COUNT, f"its target's count is {count}.")
    if len(given) < 3:
        return displacement, count, like.layout
    datatype = MPI.Datatype.fromcode(given[2]) if isinstance(given[2], str) else given[2]
    return displacement, count, Layout.of(MPI.Datatype(datatype))


def _located(
    window: ModelWindow, rank: int, target: object, like: BufferRegion
) -> tuple[BufferRegion, Exposed | None]:
    """The memory that a call reaches on a rank, and the stretch that has it unless it is empty."""
    displacement, count, layout = _target_spec(target, like)
    segment = window.segments[rank]
    region = BufferRegion(None, segment.address + displacement * segment.unit, count, layout)
    if not region.size:
        return region, None
    low, high = region.low - segment.address, region.high - segment.address
    if window.flavor != MPI.WIN_FLAVOR_DYNAMIC and (low < 0 or high > segment.size):
        raise Invalid(MPI.ERR_RMA_RANGE, _BEYOND.format(low, high, segment.size, rank))
    for exposed in window.stretches_of(rank):
        if exposed.home <= region.low and region.high <= exposed.home + len(exposed.bytes):
            region = BufferRegion(None, region.address - exposed.home + exposed.low, count, layout)
            region.dtype = exposed.dtype
            return region, exposed
    raise Invalid(MPI.ERR_RMA_RANGE, f"rank {rank} has attached no memory at that address.")


def _check_sizes(arguments: _Arguments, region: BufferRegion) -> None:
    origin, result = arguments.origin, arguments.result
    if origin and origin.size > region.size:
        text = f"its origin has {origin.size:,} bytes, and its target only {region.size:,}."
        raise Invalid(MPI.ERR_TRUNCATE, text)
    if result and region.size > result.size:
        text = f"its target has {region.size:,} bytes, and the buffer only {result.size:,}."
        raise Invalid(MPI.ERR_TRUNCATE, text)


def _new_contents(arguments: _Arguments, region: BufferRegion, old: bytes) -> bytes | None:
    if not arguments.origin or (arguments.compare and arguments.compare.read() != old):
        return None
    data = arguments.origin.read()
    if arguments.op is None or arguments.op == MPI.REPLACE:
        return data
    layout = region.layout
    if not layout.datatype.is_predefined:
        if len(layout.types) != 1:
            raise Invalid(MPI.ERR_TYPE, "its datatype is not made of one kind of number.")
        layout = Layout.of(MPI.Datatype.fromcode(np.dtype(layout.types[0]).char))
    return reductions.on_bytes(arguments.op, layout)(data, old[: len(data)])


def _access(
    window: ModelWindow, target_rank: int, target: object, like: BufferRegion, arguments: _Arguments
) -> OneSidedCall | None:
    process = window.process
    has_request = process.call.startswith("Win.R")
    rank = window.comm.world_rank(target_rank, "target_rank")
    epochs.check_access(window, rank, needs_a_lock=has_request)
    region, exposed = _located(window, rank, target, like)
    _check_sizes(arguments, region)
    if exposed is None:
        return None
    origin, result = arguments.origin, arguments.result
    runs = region.runs()
    access = WindowAccess(
        exposed.for_the_model(runs), bool(result), bool(origin), window.lock_on(rank)
    )
    if arguments.op is not None:
        access.operator = reductions.name_of(arguments.op, is_one_sided=True)
        access.types = region.layout.types
        access.turn = process.take_turn(window.context, rank, "atomic")
        access.held = [lock for other in process.windows.values() for lock in other.locks.values()]
    if exposed in window.exposed:  # The rank's own stores so far come first.
        process.check_memory()
    old = region.read()
    if (new := _new_contents(arguments, region, old)) is not None:
        region.write(new)
        exposed.accept(runs)
    if result:
        result.write(old)
    operation = process.operation("local", window.context, peer=rank, access=access)
    sides = [side for side in (origin, result) if side]
    if any(types_differ(side.amount(), region.amount()) for side in sides):
        process.faults.append(Fault("type-mismatch", _MIXED, [Mention.of(operation)], _ONE_TYPE))
    reads = [side for side in (origin, arguments.compare) if side]
    transfer = ModelTransfer(process, operation, reads, [result] if result else ()).leave_open()
    # mpi4py keeps the buffers alive only in a request, and the recorder has its own references.
    is_kept = has_request or process.is_from_mpiad
    leases = [Lease(side) for side in sides if side.size > _SMALL_BYTES and not is_kept]
    window.calls.append(OneSidedCall(operation, access, transfer, leases))
    return window.calls[-1]


def _call(
    window: ModelWindow, target_rank: int, target: object, like: BufferRegion, arguments: _Arguments
) -> MPI.Request | None:
    """Make a call, and return its request if it has one."""
    process = window.process
    calls: Sequence[OneSidedCall] = ()
    if call := _access(window, target_rank, target, like, arguments):
        calls = [call]
    if not process.call.startswith("Win.R"):
        return None
    operation = process.operation("local", window.context)
    waited = ModelTransfer(
        process, operation, deliver=lambda _: epochs.complete_locally(window, calls)
    )
    return requests.started(process, waited)


def _nothing(process: Process) -> MPI.Request | None:
    is_wanted = process.call.startswith("Win.R")
    return requests.started(process, ModelTransfer(process, None)) if is_wanted else None


@stand_in(MPI.Win, "Put", "Rput")
def _put(
    process: Process, win: MPI.Win, origin: object, target_rank: int, target: object = None
) -> MPI.Request | None:
    window = window_of(process, win)
    if target_rank == MPI.PROC_NULL:
        return _nothing(process)
    region = buffers.region(origin, is_written=False)
    return _call(window, target_rank, target, region, _Arguments(region))


@stand_in(MPI.Win, "Get", "Rget")
def _get(
    process: Process, win: MPI.Win, origin: object, target_rank: int, target: object = None
) -> MPI.Request | None:
    window = window_of(process, win)
    if target_rank == MPI.PROC_NULL:
        return _nothing(process)
    region = buffers.region(origin, is_written=True)
    return _call(window, target_rank, target, region, _Arguments(None, region))


@stand_in(MPI.Win, "Accumulate", "Raccumulate")
def _accumulate(
    process: Process,
    win: MPI.Win,
    origin: object,
    target_rank: int,
    target: object = None,
    op: MPI.Op = MPI.SUM,
) -> MPI.Request | None:
    window = window_of(process, win)
    if op == MPI.NO_OP:
        raise Invalid(MPI.ERR_OP, "NO_OP is only for calls that fetch.")
    if target_rank == MPI.PROC_NULL:
        return _nothing(process)
    region = buffers.region(origin, is_written=False)
    return _call(window, target_rank, target, region, _Arguments(region, None, _operator(op)))


@stand_in(MPI.Win, "Get_accumulate", "Rget_accumulate")
def _get_and_accumulate(
    process: Process,
    win: MPI.Win,
    origin: object,
    result: object,
    target_rank: int,
    target: object = None,
    op: MPI.Op = MPI.SUM,
) -> MPI.Request | None:
    window = window_of(process, win)
    if target_rank == MPI.PROC_NULL:
        return _nothing(process)
    region = buffers.region(origin, is_written=False)
    fetched = buffers.region(result, is_written=True)
    arguments = _Arguments(None if op == MPI.NO_OP else region, fetched, _operator(op))
    return _call(window, target_rank, target, region, arguments)


@stand_in(MPI.Win, "Fetch_and_op")
def _fetch_and_op(
    process: Process,
    win: MPI.Win,
    origin: object,
    result: object,
    target_rank: int,
    target_disp: int = 0,
    op: MPI.Op = MPI.SUM,
) -> None:
    if target_rank != MPI.PROC_NULL:
        _elements(origin, result)
    _get_and_accumulate(process, win, origin, result, target_rank, target_disp, op)


@stand_in(MPI.Win, "Compare_and_swap")
def _compare_and_swap(
    process: Process,
    win: MPI.Win,
    origin: object,
    compare: object,
    result: object,
    target_rank: int,
    target_disp: int = 0,
) -> None:
    window = window_of(process, win)
    if target_rank == MPI.PROC_NULL:
        return
    new, expected, _ = _elements(origin, compare, result)
    if "float" in "".join(new.layout.types):
        raise Invalid(MPI.ERR_TYPE, "it compares floats.\nUse integers.")
    arguments = _Arguments(new, buffers.region(result, is_written=True), MPI.REPLACE, expected)
    _call(window, target_rank, target_disp, new, arguments)


def _operator(op: object) -> MPI.Op:
    if not isinstance(op, MPI.Op):
        raise TypeError(f"op is {op!r}.\nPass an operator such as MPI.SUM.")
    return op


def _elements(*specs: object) -> list[BufferRegion]:
    regions = [buffers.region(spec, is_written=False) for spec in specs]
    if any(r.count != 1 or r.layout.datatype != regions[0].layout.datatype for r in regions):
        raise ValueError("its buffers must each be one element, of the same datatype.")
    return regions
