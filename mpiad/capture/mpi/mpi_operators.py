"""The handler of the reductions on buffers that no collective of `rules` replays.

These have MINLOC, MAXLOC or an operator of the user's, or are on an intercommunicator. The real
call runs as it is. Beside it the operands are gathered, and the operator is applied to them in rank
order as recorded code. The two results must agree, which they do if the operator is associative.

If a blocking call is long, each rank gathers and reduces only one slice, as in `rules/slices.py`.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from mpiad.capture.memory.buffers import TRACKED_DTYPES, words
from mpiad.capture.mpi import mpi_collectives, opaque, payloads
from mpiad.capture.mpi.mpi_collectives import CollectiveBuffers, operator_name
from mpiad.capture.mpi.payloads import Selection
from mpiad.capture.session import Call, Session
from mpiad.capture.solvers import switching
from mpiad.mpi_table import COLLECTIVE_METHODS, KINDS, CollectiveRow, MpiMethod
from mpiad.rules import Collective, SlicedReduction
from mpiad.rules.collectives import is_too_much_to_gather
from mpiad.runtime import specs
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart
from mpiad.trace.tape import Value

NOT_ASSOCIATIVE = (
    "the operator, applied in rank order, does not give what MPI has computed.\n"
    "Make it associative, the same on every rank, and free of side effects."
)
_UFUNCS = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}
_BYTES_AN_ELEMENT = 8  # The ranks agree on an operand's bytes, but maybe not on its dtype.

_Operator = str | Callable[..., object]  # MPI's name for it, or the user's function.


class _ReductionShare(NamedTuple):
    """This rank's part in a reduction."""

    # The numbers or records behind its operand, or else behind its result. If those cannot be
    # followed, as many zero bytes.
    items: ndarray
    datatype: MPI.Datatype
    counts: tuple[int, ...]  # Of the datatype, in each block of the operand.
    result: BufferPart | None
    sends: bool
    is_followed: bool


class _QuietOperators:
    """Copies of the user's operators that record nothing.

    MPI may apply the operator of a nonblocking call at any time, to memory of its own. mpi4py can
    make only a few operators, so the open requests share them.
    """

    def __init__(self) -> None:
        self._copies: dict[tuple[int, bool], MPI.Op] = {}
        self._users = Counter[int]()  # By handle.

    def take(self, op: MPI.Op, function: Callable[..., object]) -> MPI.Op:
        def quiet(*args: object) -> None:
            with switching.paused():
                function(*args)

        key = id(function), op.Is_commutative()
        if not self._copies.get(key):
            self._copies[key] = MPI.Op.Create(quiet, key[1])
        self._users[self._copies[key].handle] += 1
        return self._copies[key]

    def release(self, copy: MPI.Op) -> None:
        self._users[copy.handle] -= 1
        if not self._users[copy.handle]:
            copy.Free()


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
    if not is_gathered or not session.log.comms.is_recorded(comm):
        return mpi_collectives.collective_call(session, call, comm, *args, **kwargs)
    assert isinstance(op, MPI.Op)
    given = dict(zip(method.parameters, args)) | kwargs
    takes_part = not is_inter or given.get("root") != MPI.PROC_NULL
    share = _share(session, method, comm, given, op) if takes_part else None
    is_followed = not takes_part or bool(share and share.is_followed)
    reduction = _Reduction(session, call, comm, op, given, share)
    if method.form == "blocking":
        agreed = comm.allreduce(is_followed, MPI.LAND)
        if is_inter:  # Each group has heard only from the other.
            agreed &= comm.allreduce(agreed, MPI.LAND)
        if agreed:
            reduction.run()
            return None
    elif is_followed:
        return reduction.start()
    elif share:
        # A post must not wait for a vote, so this rank gathers in case another does.
        _, finish = reduction.start_gathering()
        request = mpi_collectives.collective_call(session, call, comm, *args, **kwargs)
        assert request is not None
        _, settle = session.log.requests[id(request)]

        def complete(status: MPI.Status, result: object) -> None:
            finish()
            settle(status, result)

        return session.log.keep(request, complete)
    return mpi_collectives.collective_call(session, call, comm, *args, **kwargs)


def _share(
    session: Session,
    method: MpiMethod[CollectiveRow],
    comm: MPI.Comm,
    given: dict[str, Any],
    op: MPI.Op,
) -> _ReductionShare | None:
    """Parse the call's buffers. They are followed if they hold floats, or records with floats."""
    row, root = method.row, int(given.get("root", 0))
    buffers = given.get("sendbuf"), given.get("recvbuf")
    try:
        if type(comm) is MPI.Intercomm:
            sent = [] if root == MPI.ROOT else specs.blocks(buffers[0])
            if row.sends == "each":  # The other group's result is divided as this one's is.
                counts, size = given.get("recvcounts"), comm.Get_size()
                sent = specs.blocks(buffers[0], size) if counts is None else sent[0].divided(counts)
            received = [] if row.only_root and root != MPI.ROOT else specs.blocks(buffers[1])
        else:
            sides = CollectiveBuffers(method, comm, *buffers, root, given.get("recvcounts")).sides()
            sent, received = ([block for (block,) in side] for side in sides)
        array, start, _, datatype = (sent or received)[0]
        lengths = tuple(block.length for block in sent or received)
        nbytes = sum(lengths) * datatype.extent
        items = _floats(array, start, nbytes, datatype, op)
        is_followed = all(payloads.gathered(session, [[block]]) for block in (*sent, *received))
        if items is None or not is_followed:
            items, is_followed = np.zeros(nbytes, np.uint8), False
    except payloads.UNPARSED:
        return None
    result = received[0] if received else None
    return _ReductionShare(items, datatype, lengths, result, bool(sent), is_followed)


def _floats(
    array: object, start: int, nbytes: int, datatype: MPI.Datatype, op: MPI.Op
) -> ndarray | None:
    """These bytes of a buffer, if they are whole floats or records to which `op` can be applied."""
    if type(array) is not ndarray or words(array).dtype not in TRACKED_DTYPES:
        return None
    size = array.itemsize
    is_whole = not (start % size or nbytes % size) and 0 < nbytes <= array.nbytes - start
    if not is_whole or not 0 <= datatype.true_lb <= datatype.true_ub <= datatype.extent:
        return None
    if is_with_location(op) and not (array.dtype.names and size == datatype.extent):
        return None
    return array.ravel(order="K")[start // size : (start + nbytes) // size]


class _Reduction:
    """The recording of one call. `share` is None on a rank that takes no part in it."""

    def __init__(
        self,
        session: Session,
        call: Call,
        comm: MPI.Comm,
        op: MPI.Op,
        given: dict[str, Any],
        share: _ReductionShare | None,
    ) -> None:
        self._session, self._call, self._comm = session, call, comm
        self._op, self._given, self._share = op, given, share
        self._row = COLLECTIVE_METHODS[call.function.__name__].row
        self._root, self._rank = int(given.get("root", 0)), comm.Get_rank()
        self._function = function_of(op)
        self._operator = operator_name(op) or self._function
        is_defined = not self._row.is_undefined_on(self._rank)
        self._result = share.result if share and is_defined else None

    def run(self) -> None:
        """Make the blocking call."""
        slices = self._slices()
        if slices:
            terms = self._moved(slices.spreading, self._known_share.items)
        else:
            terms, finish = self.start_gathering()
            finish()
        with switching.paused():  # MPI calls the user's function on memory of its own.
            self._call.run()
        if slices:
            self._apply_to_slices(slices, terms.reshape(slices.size, -1))
        else:
            self._apply(terms)

    def start(self) -> MPI.Request:
        """Make the nonblocking call."""
        session, call, share = self._session, self._call, self._share
        terms, finish = self.start_gathering()
        operators = session.kept(_QuietOperators)
        op = operators.take(self._op, self._function) if self._function else self._op
        if share and not share.datatype.is_predefined:  # It may be freed before the wait.
            self._share = share._replace(datatype=share.datatype.Dup())
        target = self._result and _selected(session, self._result)
        transit = target and target.awaited(session)
        request = call._replace(args=call.args[:1], kwargs=self._given | {"op": op}).run()

        def complete(status: MPI.Status, result: object) -> None:
            session.tape.site = call.site
            if self._function:
                operators.release(op)
            finish()
            if transit:
                transit.close()
            value = self._apply(terms, target)
            if transit and value:
                transit.arrived(value)
            if self._share:
                self._share.datatype.free()

        return session.log.keep(request, complete)

    def start_gathering(self) -> tuple[ndarray, Callable[[], None]]:
        """An array with a row for each rank's operand, and what waits until those have arrived.

        It has no rows on a rank that gets no result.
        """
        session, comm, share = self._session, self._comm, self._share
        peers = comm.Get_remote_size() if isinstance(comm, MPI.Intercomm) else comm.Get_size()
        items = share.items if share else np.zeros(0)
        terms = np.zeros((peers if share and share.result else 0, items.size), items.dtype)
        is_blocking = COLLECTIVE_METHODS[self._call.function.__name__].form == "blocking"
        if not is_blocking and share and share.is_followed:  # The real call may overwrite them.
            items = switching.watched(self._call, np.copy)(items)
        # Records go as bytes, in which the recorder finds their floats.
        sent, received = ([x, MPI.BYTE] for x in (items, terms))
        buffers = sent if share and share.sends else None, received
        kind = "gather" if self._row.only_root else "allgather"
        name = KINDS[kind].method("blocking" if is_blocking else "nonblocking", "").name
        request = self._collective(name, *buffers)

        def finish() -> None:
            if request is not None:
                request.Wait(status := MPI.Status())
                session.log.requests.pop(id(request))[1](status, None)

        return terms, finish

    @property
    def _known_share(self) -> _ReductionShare:
        assert self._share
        return self._share

    def _collective(self, name: str, sendbuf: object, recvbuf: object) -> MPI.Request | None:
        """Make and record one of mpi4py's collectives, with this call's root if it takes one."""
        args = (sendbuf, recvbuf, *[self._root] * ("root" in COLLECTIVE_METHODS[name].parameters))
        call = Call(getattr(MPI.Comm, name), (self._comm, *args), {}, self._call.site)
        request = mpi_collectives.collective_call(self._session, call, self._comm, *args)
        self._session.log.identify()
        return request

    def _slices(self) -> SlicedReduction | None:
        """How a long call is divided, in units of its datatype. All ranks call this."""
        if isinstance(self._comm, MPI.Intercomm):
            return None
        share, size = self._known_share, self._comm.Get_size()
        if not is_too_much_to_gather(size, share.items.nbytes // _BYTES_AN_ELEMENT):
            return None
        # The ranks' datatypes need not be alike, and one of bytes may split the items.
        extent = 0 if share.datatype.extent % share.items.itemsize else share.datatype.extent
        if set(self._comm.allgather(extent)) != {extent} or not extent:
            return None
        whole = Collective(self._row.kind, share.counts, root=self._root)
        return SlicedReduction(whole, self._rank, size)

    def _moved(
        self, collective: Collective, items: ndarray, starts: Sequence[int] | None = None
    ) -> ndarray:
        """The result of a collective that counts in datatypes. `starts` are those of its blocks."""
        row, extent = collective.row, self._known_share.datatype.extent
        send, receive = ([extent * n for n in ns] for ns in (collective.send, collective.receive))
        arrived = np.zeros(sum(receive) // items.itemsize, items.dtype)
        places = starts and [extent * start for start in starts]
        sendbuf = [items, send, places, MPI.BYTE] if row.sends == "each" else [items, MPI.BYTE]
        recvbuf = [arrived, receive, MPI.BYTE] if receive else None
        self._collective(row.method("blocking", "v").name, sendbuf, recvbuf)
        return arrived

    def _apply(self, terms: ndarray, target: Selection | None = None) -> Value | None:
        """Reduce the gathered operands, and make that the record of the call's result."""
        if not self._result:
            return None
        share, terms = self._known_share, terms[self._row.combined(self._rank)]
        scale = self._scale(terms)
        self._reduce(terms)
        skipped = sum(share.counts[: self._rank]) if self._row.sends == "each" else 0
        return self._deliver(terms[-1], skipped, scale, target)

    def _apply_to_slices(self, slices: SlicedReduction, terms: ndarray) -> None:
        """Reduce this rank's slice of all operands, and hand out the results."""
        scale = self._scale(terms)
        if self._row.combines == "all":
            if terms.size:
                self._reduce(terms)
            total = self._moved(slices.returning, terms[-1])
        else:
            for rank in range(1, slices.size if terms.size else 0):
                self._reduce(terms[rank - 1 : rank + 1])
            length, lag = slices.spreading.receive[0], self._row.combines == "exclusive"
            starts = [length * max(rank - lag, 0) for rank in range(slices.size)]
            total = self._moved(slices.returning, terms.ravel(), starts)
        if self._result:
            self._deliver(total, 0, scale, None)

    def _scale(self, terms: ndarray) -> float:
        """The largest term. Only a sum's rounding is in proportion to that, not to its result."""
        inexact = _selected(self._session, BufferPart(terms, 0, terms.nbytes, MPI.BYTE)).real()
        return float(np.max(np.abs(inexact), initial=0, where=np.isfinite(inexact)))

    def _reduce(self, terms: ndarray) -> None:
        """Leave the reduction of all rows in the last one."""
        if self._operator is None:
            _take_extremes(self._call, self._op, terms)
            return
        for first, second in itertools.pairwise(terms):
            _combine(self._call, self._operator, first, second, self._known_share.datatype)

    def _deliver(
        self, total: ndarray, skipped: int, scale: float, target: Selection | None
    ) -> Value | None:
        """Give the real result the value of `total`, from after so many of the datatype."""
        assert self._result
        session, datatype = self._session, self._known_share.datatype
        session.tape.site = self._call.site
        block = BufferPart(total, skipped * datatype.extent, self._result.length, datatype)
        computed, target = _selected(session, block), target or _selected(session, self._result)
        value, real = computed.read(session), target.real()
        if not real.size:
            return None
        if computed.real().dtype != real.dtype or not is_close(computed.real(), real, scale):
            value = session.shadow.lose(real, [value, *session.causes([total])], NOT_ASSOCIATIVE)
        target.write(session, value)
        return value


def _selected(session: Session, block: BufferPart) -> Selection:
    packed = payloads.gathered(session, [[block]])
    assert packed
    return packed.elements


def reduce_local(session: Session, call: Call) -> None:
    """The handler of `Op.Reduce_local`, which applies the operator as recorded code."""
    given = dict(zip(("op", "inbuf", "inoutbuf"), call.args)) | call.kwargs
    op, operands = given["op"], []
    with contextlib.suppress(*payloads.UNPARSED):
        for name in ("inbuf", "inoutbuf"):
            ((array, start, count, datatype),) = specs.blocks(given[name])
            operands.append(_floats(array, start, count * datatype.extent, datatype, op))
    operator = operator_name(op) or function_of(op)
    first, second = operands if len(operands) == 2 else (None, None)
    if operator and first is not None and second is not None:
        # MPI's own operators go by the datatype, and NumPy's by the dtype.
        is_typed = callable(operator) or datatype.typestr == first.dtype.str[1:]
        if is_typed and (first.shape, first.dtype) == (second.shape, second.dtype):
            _combine(call, operator, first, second, datatype)
            return
    with switching.paused():
        call.run()
    opaque.settle(session, call, opaque.behind(call.things[1:]), opaque.BUFFER)


def _combine(
    call: Call, operator: _Operator, first: ndarray, second: ndarray, datatype: MPI.Datatype
) -> None:
    """Apply the operator, which leaves its result in the second operand."""
    if isinstance(operator, str):
        switching.watched(call, _UFUNCS[operator])(first, second, out=second)
    else:
        buffers = (x.view(np.uint8).data for x in (first, second))
        switching.watched(call, operator)(*buffers, datatype)


def _take_extremes(call: Call, op: MPI.Op, pairs: ndarray) -> None:
    """Give the last row the least or greatest pairs. Of equal values, the lowest location wins."""
    rows = words(pairs)
    values = rows[..., 0]
    locations = ndarray(pairs.shape, np.intc, pairs, rows.itemsize, pairs.strides)
    order = np.argsort(locations, axis=0, kind="stable")
    take = switching.watched(call, np.take_along_axis)
    ordered = take(values, order, 0)
    choose = np.argmin if op == MPI.MINLOC else np.argmax
    winners = switching.watched(call, choose)(ordered, axis=0)[None]
    switching.watched(call, np.copyto)(values[-1:], take(ordered, winners, 0))
    locations[-1:] = np.take_along_axis(np.sort(locations, axis=0), winners, 0)


SIGNATURES: dict[str, Callable[..., object]] = {
    name: _reduction
    for name, method in COLLECTIVE_METHODS.items()
    if method.row.combines and method.form != "persistent" and not method.is_pickled
}
