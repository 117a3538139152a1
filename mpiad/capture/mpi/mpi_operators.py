"""The handler of blocking reductions on buffers, for those that no collective of `rules` replays.

These have MINLOC, MAXLOC or an operator of the user's, or are on an intercommunicator. The real
call runs as it is. Beside it the operands are gathered, and the operator is applied to them in rank
order as recorded code. The two results must agree, which they do if the operator is associative.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import TRACKED_DTYPES, words
from mpiad.capture.mpi import mpi_collectives, payloads
from mpiad.capture.mpi.mpi_collectives import CollectiveBuffers, operator_name
from mpiad.capture.mpi.payloads import Selection
from mpiad.capture.session import Call, Session
from mpiad.capture.solvers import switching
from mpiad.mpi_table import COLLECTIVE_METHODS, CollectiveRow, MpiMethod
from mpiad.runtime import specs
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart

NOT_ASSOCIATIVE = (
    "The operator, applied in rank order, does not give what MPI has computed.\n"
    "Make it associative, the same on every rank, and free of side effects."
)
_UFUNCS = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}


class _ReductionShare(NamedTuple):
    """This rank's part in a reduction."""

    items: ndarray  # The numbers or records behind its operand, or else behind its result.
    datatype: MPI.Datatype
    result: BufferPart | None
    skipped: int  # How many of the datatype come before its part of the result.
    sends: bool


def is_with_location(op: object) -> bool:
    return isinstance(op, MPI.Op) and op in (MPI.MINLOC, MPI.MAXLOC)


def function_of(op: MPI.Op) -> Callable[..., object] | None:
    """The function behind an operator that `Op.Create` has made, which its pickle holds."""
    try:
        reduced: Any = None if not op or op.is_predefined else op.__reduce__()
    except ValueError:  # It was made from a handle.
        return None
    return reduced[1][0] if reduced else None


def is_close(computed: Any, real: Any, scale: float = 0.0) -> bool:
    """Whether rounding can explain the difference between two results of a reduction."""
    if np.shape(computed) != np.shape(real):
        return False
    tolerance = float(np.finfo(np.asarray(real).dtype).eps) ** 0.66
    size = np.max(np.abs(real), initial=scale, where=np.isfinite(real))
    return bool(np.allclose(computed, real, tolerance, tolerance * size, equal_nan=True))


def _reduction(
    session: Session, call: Call, comm: MPI.Comm, *args: object, **kwargs: object
) -> object:
    method = COLLECTIVE_METHODS[call.function.__name__]
    op = (args[2 + ("recvcounts" in method.parameters) :] or [kwargs.get("op", MPI.SUM)])[0]
    is_inter = type(comm) is MPI.Intercomm
    if operator_name(op):
        is_gathered = is_inter
    else:
        is_gathered = is_with_location(op) or bool(isinstance(op, MPI.Op) and function_of(op))
    if is_gathered and session.log.comms.is_recorded(comm):
        assert isinstance(op, MPI.Op)
        given = dict(zip(method.parameters, args)) | kwargs
        takes_part = not is_inter or given.get("root") != MPI.PROC_NULL
        operands = _operands(session, method, comm, given, op) if takes_part else None
        agreed = comm.allreduce(bool(operands) or not takes_part, MPI.LAND)
        if is_inter:  # Each group has heard only from the other.
            agreed &= comm.allreduce(agreed, MPI.LAND)
        if agreed:
            _gather_and_apply(session, call, comm, method.row, op, given, operands)
            return None
    return mpi_collectives.collective_call(session, call, comm, *args, **kwargs)


def _operands(
    session: Session,
    method: MpiMethod[CollectiveRow],
    comm: MPI.Comm,
    given: dict[str, Any],
    op: MPI.Op,
) -> _ReductionShare | None:
    """Parse the call's buffers. None unless they are arrays of floats, or records with floats."""
    row, root = method.row, int(given.get("root", 0))
    buffers = given.get("sendbuf"), given.get("recvbuf")
    try:
        if type(comm) is MPI.Intercomm:
            if row.sends == "each":
                return None
            sent = [] if root == MPI.ROOT else specs.blocks(buffers[0])
            received = [] if row.only_root and root != MPI.ROOT else specs.blocks(buffers[1])
        else:
            sides = CollectiveBuffers(method, comm, *buffers, root, given.get("recvcounts")).sides()
            sent, received = ([block for (block,) in side] for side in sides)
        array, start, _, datatype = (sent or received)[0]
        nbytes = sum(block.length for block in sent or received) * datatype.extent
        if type(array) is not ndarray or words(array).dtype not in TRACKED_DTYPES:
            return None
        size = array.itemsize
        is_whole = not (start % size or nbytes % size) and 0 < nbytes <= array.nbytes - start
        if not is_whole or not 0 <= datatype.true_lb <= datatype.true_ub <= datatype.extent:
            return None
        if is_with_location(op) and not (array.dtype.names and size == datatype.extent):
            return None
        if any(payloads.gathered(session, [[block]]) is None for block in (*sent, *received)):
            return None
    except payloads.UNPARSED:
        return None
    items = array.ravel(order="K")[start // size : (start + nbytes) // size]
    skipped = sum(x.length for x in sent[: comm.Get_rank()]) if row.sends == "each" else 0
    return _ReductionShare(items, datatype, received[0] if received else None, skipped, bool(sent))


def _gather_and_apply(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    row: CollectiveRow,
    op: MPI.Op,
    given: dict[str, Any],
    operands: _ReductionShare | None,
) -> None:
    gathered = _gathered(session, call, comm, row, given, operands)
    with switching.paused():  # MPI calls the user's function on memory of its own.
        call.run()
    if not operands or not operands.result or row.is_undefined_on(comm.Get_rank()):
        return
    terms = gathered[row.combined(comm.Get_rank())]
    inexact = _selected(session, BufferPart(terms, 0, terms.nbytes, MPI.BYTE)).real()
    # Only a sum's rounding is in proportion to its terms and not to its result.
    scale = np.max(np.abs(inexact), initial=0, where=np.isfinite(inexact))
    if is_with_location(op):
        total = _extreme(session, call, op, terms)
    else:
        total = functools.reduce(functools.partial(_combined, call, op, operands.datatype), terms)
    session.tape.site = call.site
    datatype, result = operands.datatype, operands.result
    start = operands.skipped * datatype.extent
    computed = _selected(session, BufferPart(total, start, result.length, datatype))
    target = _selected(session, result)
    value, real = computed.read(session), target.real()
    if real.size:
        if computed.real().dtype != real.dtype or not is_close(computed.real(), real, scale):
            value = session.shadow.lose(real, [value, *session.causes([gathered])], NOT_ASSOCIATIVE)
        target.write(session, value)


def _gathered(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    row: CollectiveRow,
    given: dict[str, Any],
    operands: _ReductionShare | None,
) -> ndarray:
    """A row for each rank's operand, on the ranks that get a result."""
    peers = comm.Get_remote_size() if isinstance(comm, MPI.Intercomm) else comm.Get_size()
    items = operands.items if operands else np.zeros(0)
    gathered = np.zeros((peers if operands and operands.result else 0, items.size), items.dtype)
    # Records go as bytes, in which the recorder finds their floats.
    sent, received = ([x, MPI.BYTE] for x in (items, gathered))
    args: tuple[object, ...] = (sent if operands and operands.sends else None, received)
    function: Callable[..., object] = MPI.Comm.Allgather
    if row.only_root:
        function, args = MPI.Comm.Gather, (*args, given.get("root", 0))
    gathering = Call(function, (comm, *args), {}, call.site)
    mpi_collectives.collective_call(session, gathering, comm, *args)
    return gathered


def _selected(session: Session, block: BufferPart) -> Selection:
    packed = payloads.gathered(session, [[block]])
    assert packed
    return packed.elements


def _combined(
    call: Call, op: MPI.Op, datatype: MPI.Datatype, first: ndarray, second: ndarray
) -> ndarray:
    """Apply the operator, which leaves its result in the second operand."""
    if name := operator_name(op):
        switching.watched(call, _UFUNCS[name])(first, second, out=second)
    else:
        buffers = (x.view(np.uint8).data for x in (first, second))
        switching.watched(call, function_of(op))(*buffers, datatype)
    return second


def _extreme(session: Session, call: Call, op: MPI.Op, pairs: ndarray) -> ndarray:
    """The pairs with the least or greatest values. Of equal values, the lowest location wins."""
    rows = words(pairs)
    values = rows[..., 0]
    locations = ndarray(pairs.shape, np.intc, pairs, rows.itemsize, pairs.strides)
    order = np.argsort(locations, axis=0, kind="stable")
    take = switching.watched(call, np.take_along_axis)
    ordered = take(values, order, 0)
    choose = np.argmin if op == MPI.MINLOC else np.argmax
    winners = switching.watched(call, choose)(ordered, axis=0)
    switching.watched(call, np.copyto)(values[:1], take(ordered, winners[None], 0))
    total: ndarray = pairs[0]
    return total


SIGNATURES: dict[str, Callable[..., object]] = {
    name: _reduction
    for name, method in COLLECTIVE_METHODS.items()
    if method.row.combines and method.form == "blocking" and not method.is_pickled
}
