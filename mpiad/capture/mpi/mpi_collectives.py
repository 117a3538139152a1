"""The handler of mpi4py's collectives on buffers, blocking and not.

Each call is replayed as one packed collective of `rules`. Its row in `mpi_table` says which blocks
of the buffers this rank sends and receives, and `payloads` finds the elements in those. That takes
long, so for a blocking call on bare arrays the outcome is kept for the next call of the same sizes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.mpi import opaque, payloads
from mpiad.capture.mpi.messages import Completion
from mpiad.capture.mpi.payloads import Elements, Packed, Selection
from mpiad.capture.session import Call, Session
from mpiad.mpi_table import (
    COLLECTIVE_METHODS,
    DIFFERENTIABLE_OPERATORS,
    KINDS,
    CollectiveRow,
    MpiMethod,
)
from mpiad.rules import Collective, SlicedReduction
from mpiad.runtime import backend, specs
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import BufferPart
from mpiad.trace.addresses import address
from mpiad.trace.tape import Op, Value

_OPERATORS = {getattr(MPI, name).handle: name for name in DIFFERENTIABLE_OPERATORS}
_USER_DEFINED = (
    "mpiad has no derivative for {} with this operator, and active data is involved.\n"
    "MINLOC, MAXLOC, operators of your own and reductions on an intercommunicator need NumPy "
    "arrays, and a call that is not persistent.\n"
    "Use that, or MPI.SUM, MPI.PROD, MPI.MAX or MPI.MIN, "
    "or wrap data that should count as fixed in mpiad.constant(...)."
)

# For what is sent and what is received, the blocks behind each count of the packed collective.
_Sides = tuple[list[list[BufferPart]], list[list[BufferPart]]]


class CollectiveBuffers(NamedTuple):
    """The arguments of a call that decide which elements travel."""

    method: MpiMethod[CollectiveRow]
    comm: MPI.Comm
    sendbuf: object
    recvbuf: object  # Or the one buffer of a broadcast.
    root: int
    recvcounts: Any
    first_peer: int = 0  # As in `UsedComm`.

    def sides(self) -> _Sides:
        row = self.method.row
        if row.among_neighbours:
            return self._among_neighbours()
        if isinstance(self.comm, MPI.Intercomm):
            return self._between_groups(self.comm)
        size, rank = self.comm.Get_size(), self.comm.Get_rank()
        if not row.receives_on(rank, self.root):
            return _each(self._sent(size)), []
        if not row.sends_on(rank, self.root):
            return [], _each(self._received(size))
        if row.has_one_buffer:
            sent = received = self._received(size)
        elif row.combines and row.sends == "each":
            sent, received = self._scattered_reduction(size, rank)
        elif row.only_root == "sends":
            sent = self._sent(size)
            received = [sent[rank]] if specs.is_in_place(self.recvbuf) else self._received(size)
        else:
            received = self._received(size)
            if specs.is_in_place(self.sendbuf):
                sent = received if row.sends == row.receives else [received[rank]]
            else:
                sent = self._sent(size)
        return _each(sent), _each(received)

    def _sent(self, peers: int) -> list[BufferPart]:
        number = peers if self.method.row.sends == "each" else None
        return specs.blocks(self.sendbuf, number, self.method.variant)

    def _received(self, peers: int) -> list[BufferPart]:
        number = peers if self.method.row.receives == "each" else None
        return specs.blocks(self.recvbuf, number, self.method.variant)

    def _scattered_reduction(
        self, size: int, rank: int
    ) -> tuple[list[BufferPart], list[BufferPart]]:
        in_place = specs.is_in_place(self.sendbuf)
        spec = self.recvbuf if in_place else self.sendbuf
        if "recvcounts" in self.method.parameters:
            sent = specs.blocks(spec)[0].divided(list(self.recvcounts))
        else:
            sent = specs.blocks(spec, size)
        if in_place:  # The result goes to the start of the buffer.
            return sent, [sent[0]._replace(length=sent[rank].length)]
        return sent, self._received(size)

    def _between_groups(self, comm: MPI.Intercomm) -> _Sides:
        """The blocks for each rank of both groups, as in an alltoall on all of them."""
        row, peers = self.method.row, comm.Get_remote_size()
        if row.combines:
            raise TypeError
        sent: list[list[BufferPart]] = [[] for _ in range(peers)]
        received: list[list[BufferPart]] = [[] for _ in range(peers)]
        sends, receives = peers_between_groups(row, peers, self.root)
        if sends:
            blocks = self._received(peers) if row.has_one_buffer else self._sent(peers)
            for peer in sends:
                sent[peer] = [blocks[peer if row.sends == "each" else 0]]
        if receives:
            blocks = self._received(peers)
            for peer in receives:
                received[peer] = [blocks[peer if row.receives == "each" else 0]]
        own: list[list[BufferPart]] = [[] for _ in range(comm.Get_size())]
        if self.first_peer:
            return own + sent, own + received
        return sent + own, received + own

    def _among_neighbours(self) -> _Sides:
        around = backend.current.neighbourhood(self.method.name, self.comm)
        sent = self._sent(around.outdegree)
        if self.method.row.sends == "one":
            sent *= around.outdegree
        received = self._received(around.indegree)
        ranks = range(self.comm.Get_size())
        return (
            [[sent[n] for n, peer in around.sends if peer == rank] for rank in ranks],
            [[received[n] for n, peer in around.receives if peer == rank] for rank in ranks],
        )


def peers_between_groups(
    row: CollectiveRow, peers: int, root: int
) -> tuple[Sequence[int], Sequence[int]]:
    """The ranks of the other group that this one sends to, and those that it receives from."""
    if not row.only_root:
        return range(peers), range(peers)
    if root == MPI.PROC_NULL:
        return (), ()
    others = range(peers) if root == MPI.ROOT else [root]
    return (others, ()) if (root == MPI.ROOT) == (row.only_root == "sends") else ((), others)


def _each(blocks: Sequence[BufferPart]) -> list[list[BufferPart]]:
    return [[block] for block in blocks]


# The methods whose sides follow from the sizes of the buffers and of the communicator.
_BY_SIZE = frozenset(
    name
    for name, method in COLLECTIVE_METHODS.items()
    if method.form == "blocking" and not method.variant
    if "recvcounts" not in method.parameters and not method.row.among_neighbours
)
_PLANS_KEPT = 256


class _CollectivePlan(NamedTuple):
    """All that is worked out about a call on bare arrays."""

    collective: Collective
    dtype: np.dtype | None
    # For what is sent and what is received, the number of its buffer and its place in that.
    parts: tuple[tuple[int, slice], tuple[int, slice]]


_plans: dict[Hashable, _CollectivePlan] = {}  # By what `_plain` gives.


def operator_name(op: object) -> str | None:
    """MPI's name for an operator that has a derivative, or else None."""
    return _OPERATORS.get(op.handle) if isinstance(op, MPI.Op) else None


def refuse_operator(session: Session, call: Call, things: Sequence[object]) -> None:
    session.refuse(call, session.causes(things), _USER_DEFINED)


def collective_call(
    session: Session, call: Call, comm: MPI.Comm, *args: object, **kwargs: object
) -> MPI.Request | None:
    method = COLLECTIVE_METHODS[call.function.__name__]
    given = dict(zip(method.parameters, args)) | kwargs
    if "recvcounts" in method.parameters and given.get("recvcounts") is None and comm.Is_intra():
        call, given = _with_counts(call, comm, given)
    start = prepare(session, method, comm, given)
    count = len(session.log.messages)
    complete = start(call)  # Before an in-place call overwrites its operand.
    try:
        request = call.run()
    except BaseException:
        session.log.withdraw(count)
        raise
    return complete(MPI.Status(), None) if request is None else session.log.keep(request, complete)


def _with_counts(
    call: Call, comm: MPI.Comm, given: dict[str, object]
) -> tuple[Call, dict[str, object]]:
    """Fill in missing counts, by the Allgather that mpi4py would otherwise make.

    Ranks that are not recorded then see no difference.
    """
    if specs.is_in_place(given["sendbuf"]):
        return call, given
    try:
        mine = np.array([specs.blocks(given["recvbuf"])[0].length], MPI.COUNT.typestr)
    except payloads.UNPARSED:
        return call, given
    counts = np.empty(comm.Get_size(), mine.dtype)
    comm.Allgather([mine, MPI.COUNT], [counts, MPI.COUNT])
    given = given | {"recvcounts": counts.tolist()}
    return call._replace(args=call.args[:1], kwargs=given), given


def prepare(
    session: Session,
    method: MpiMethod[CollectiveRow],
    comm: MPI.Comm,
    given: dict[str, Any],
    number: int = 0,
) -> Callable[[Call], Completion]:
    """From a collective's arguments to what records a start of it.

    `number` is a persistent request's.
    """
    row = method.row
    buffers: tuple[Any, Any] = given.get("sendbuf"), given.get("recvbuf", given.get("buf"))
    root = int(given.get("root", 0))
    op = operator_name(given["op"]) if "op" in given else "SUM"
    is_inter, is_blocking = type(comm) is MPI.Intercomm, method.form == "blocking"
    is_by_size = method.name in _BY_SIZE and not is_inter
    key = _plain(method.name, comm, root, op, buffers) if is_by_size else None
    if plan := _plans.get(key):
        source, target = [
            Elements(buffers[which].ravel(order="K")[part]) for which, part in plan.parts
        ]
        return _starting(session, comm, number, plan.collective, plan.dtype, source, target)

    blocks: list[BufferPart] = []
    dtype = None
    try:
        counts, first_peer = given.get("recvcounts"), session.log.comms.use(comm).first_peer
        sides = CollectiveBuffers(method, comm, *buffers, root, counts, first_peer).sides()
        blocks = [block for side in sides for group in side for block in group]
        sent, received = (payloads.gathered(session, side) for side in sides)
        if sent and received:
            dtype = _travelling_dtype([sent, received], blocks if row.combines else [], op)
    except payloads.UNPARSED:
        sent = received = None
    if op is None or sent is None or received is None:
        things = opaque.behind(map(specs.memory, buffers), blocks)

        def start_unfollowed(call: Call) -> Completion:
            session.log.start_collective(comm, number)
            is_operator = op is None or (is_inter and row.combines and method.form == "persistent")
            reason = _USER_DEFINED if is_operator else opaque.BUFFER
            return opaque.settling(session, call, things, reason)

        return start_unfollowed

    collective = Collective(row.kind, _counts(sent, dtype), _counts(received, dtype), op, root)
    if is_inter:
        collective = collective._replace(kind="alltoall", root=0)
    if key:
        source_part, target_part = _part(buffers, sent.elements), _part(buffers, received.elements)
        if source_part and target_part:
            if len(_plans) >= _PLANS_KEPT:
                _plans.clear()
            _plans[key] = _CollectivePlan(collective, dtype, (source_part, target_part))
    awaited = None
    if not is_blocking and not row.is_undefined_on(comm.Get_rank()):
        awaited = _changing(session, collective.row, sides)
    terms = collective, dtype, sent.elements, received.elements, awaited, is_blocking
    return _starting(session, comm, number, *terms)


def _plain(
    method: str, comm: MPI.Comm, root: int, op: str | None, buffers: Sequence[object]
) -> Hashable:
    """All that a call's plan depends on, if its buffers are bare arrays that lie apart.

    Otherwise None.
    """
    key: list[Hashable] = [method, comm.Get_size(), comm.Get_rank(), root, op]
    for buffer in buffers:
        if type(buffer) is np.ndarray and buffer.dtype in TRACKED_DTYPES and buffer.flags.forc:
            key.append((buffer.dtype, buffer.size))
        elif buffer is None or buffer is MPI.IN_PLACE:
            key.append(buffer is None)
        else:
            return None
    first, second = buffers
    if (
        type(first) is np.ndarray
        and type(second) is np.ndarray
        and np.may_share_memory(first, second)
    ):
        return None
    return tuple(key)


def _part(buffers: Sequence[object], elements: Selection) -> tuple[int, slice] | None:
    """The number of the buffer that has the elements, and their place in it."""
    flat = elements.flat
    for number, buffer in enumerate(
        buffers if type(elements) is Elements and elements.positions is None else ()
    ):
        if (
            type(buffer) is np.ndarray
            and buffer.dtype == flat.dtype
            and np.may_share_memory(buffer, flat)
        ):
            start = (address(flat) - address(buffer)) // flat.itemsize
            return number, slice(start, start + flat.size)
    return None


def _starting(
    session: Session,
    comm: MPI.Comm,
    number: int,
    collective: Collective,
    dtype: np.dtype | None,
    source: Selection,
    target: Selection,
    awaited: Packed | None = None,
    is_blocking: bool = True,
) -> Callable[[Call], Completion]:
    """What records a start of the call. `awaited` is what a nonblocking one will overwrite."""
    is_undefined = KINDS[collective.kind].is_undefined_on(comm.Get_rank())
    is_in_order = all(
        type(side) is Elements and side.positions is None for side in (source, target)
    )

    def start(call: Call) -> Completion:
        operand = source.read(session)
        if dtype is not None and any(collective.send):
            operand = payloads.reinterpreted(session, operand, dtype)
        last = collective
        if is_blocking:
            last, operand = in_slices(session, comm, collective, operand)
        message = session.log.start_collective(comm, number)
        sent = source.real() if last is collective else None
        part = session.log.post_share(message, last, operand, dtype, sent)
        if not is_in_order:
            message.call = None
        message.transit = transit = awaited and awaited.elements.awaited(session)
        residuals, compare = session.shadow.residuals, None
        if residuals and not is_blocking and not np.may_share_memory(source.flat, target.flat):
            compare = residuals.watch_send(source.real)

        def complete(status: MPI.Status, result: object) -> None:
            if compare:
                compare()
            if transit:
                transit.close()
            real = target.real()
            arrived = real.view(dtype) if real.size and dtype is not None else real
            value = session.log.complete_share(part, arrived)
            if real.size and not is_undefined:
                target.write(session, payloads.reinterpreted(session, value, real.dtype))
            if transit:
                transit.arrived(value)

        return complete

    return start


def in_slices(
    session: Session, comm: MPI.Comm, collective: Collective, operand: Value
) -> tuple[Collective, Value]:
    """Record the start of a blocking reduction that is long.

    Each rank gets one slice of every operand and reduces that, so both collectives are linear. This
    returns the one that hands out the results, and its operand. Any other call stays as it is.
    """
    log, size = session.log, comm.Get_size()
    if not collective.is_long(size):
        return collective, operand
    slices = SlicedReduction(collective, comm.Get_rank(), size)
    dtype = np.promote_types(operand.type[1], np.float32)
    part = log.post_share(log.start_collective(comm), slices.spreading, operand, dtype)
    # If the call is passive, nothing reads this.
    rows = log.complete_share(part, np.zeros(sum(slices.spreading.receive), dtype))
    type = (sum(slices.returning.send),), dtype
    return slices.returning, session.tape.emit(Op.of(_reduced, slices=slices), (rows,), type)


def _reduced(rows: jax.Array, *, slices: SlicedReduction) -> jax.Array:
    return slices.reduced(rows)


def _changing(session: Session, row: CollectiveRow, sides: _Sides) -> Packed | None:
    """What a collective overwrites.

    A block that it only hands on, as at a broadcast's root, stays as it is.
    """
    sent, received = ([block for group in side for block in group] for side in sides)
    if not row.combines and "one" in (row.sends, row.receives):
        kept = {(id(block.memory), block.start) for block in sent}
        received = [block for block in received if (id(block.memory), block.start) not in kept]
    return payloads.gathered(session, [received])


def _travelling_dtype(
    sides: Sequence[Packed], reduced: Sequence[BufferPart], op: str | None
) -> np.dtype | None:
    """The dtype in which the replay counts the data, or None if nothing travels.

    Complex numbers travel as their halves, which another rank may hold as reals, unless they are
    multiplied. Raises TypeError if the bytes mean different things to the buffers or the operator.
    """
    dtypes = [side.elements.flat.dtype for side in sides if any(side.counts)]
    operands = [
        np.dtype(b.datatype.typestr or "B")
        for b in reduced
        if b.length and b.datatype.is_predefined
    ]
    if not dtypes:
        return None
    if not all(
        dtype.kind in "fc" and np.finfo(dtype).dtype == np.finfo(dtypes[0]).dtype
        for dtype in dtypes + operands
    ):
        raise TypeError
    return (operands or dtypes)[0] if reduced and op != "SUM" else np.finfo(dtypes[0]).dtype


def _counts(side: Packed, dtype: np.dtype | None) -> tuple[int, ...]:
    if dtype is None:
        return side.counts
    return tuple(count * side.elements.flat.itemsize // dtype.itemsize for count in side.counts)


# A persistent request is recorded when it is started, and a barrier needs no record.
SIGNATURES: dict[str, Callable[..., object]] = {
    name: collective_call
    for name, method in COLLECTIVE_METHODS.items()
    if method.row.moves_data and not method.is_pickled and method.form != "persistent"
}
