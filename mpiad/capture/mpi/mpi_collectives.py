"""mpi4py's collectives on buffers, blocking and not.

Each is replayed as one packed collective of `rules`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from mpiad.capture.memory.buffers import TRACKED_DTYPES
from mpiad.capture.mpi import opaque, payloads
from mpiad.capture.mpi.messages import Completion
from mpiad.capture.mpi.payloads import Elements, Packed
from mpiad.capture.mpi.persistent import parameters
from mpiad.capture.session import Call, Session
from mpiad.rules import Collective
from mpiad.runtime import backend, specs
from mpiad.runtime.mpi import MPI
from mpiad.runtime.specs import Block
from mpiad.trace.addresses import address

_OPERATORS = {getattr(MPI, name).handle: name for name in ("SUM", "PROD", "MAX", "MIN")}
_REDUCTIONS = ("reduce", "allreduce", "reduce_scatter", "scan", "exscan")
_USER_DEFINED = (
    "mpiad has no derivative for {} with this operator, and active data is involved.\nUse MPI.SUM,"
    " MPI.PROD, MPI.MAX or MPI.MIN, or wrap data that should count as fixed in mpiad.constant(...)."
)


class _Arguments(NamedTuple):
    method: str
    comm: MPI.Comm
    sendbuf: Any
    recvbuf: Any
    root: int
    form: str  # "", "v", "w" or "block".
    recvcounts: Any

    def send(self, blocks: int | None = None) -> list[Block]:
        return specs.blocks(self.sendbuf, blocks, self.form)

    def receive(self, blocks: int | None = None) -> list[Block]:
        return specs.blocks(self.recvbuf, blocks, self.form)

    @property
    def is_root(self) -> bool:
        return self.comm.Get_rank() == self.root

    @property
    def in_place(self) -> bool:
        return specs.is_in_place(self.sendbuf)


# For what is sent and what is received, the blocks behind each count of the packed collective.
Layout = tuple[list[list[Block]], list[list[Block]]]


def _each(blocks: Sequence[Block]) -> list[list[Block]]:
    return [[block] for block in blocks]


def _bcast(a: _Arguments) -> Layout:
    return [a.receive()] * a.is_root, [a.receive()]


def _allreduce(a: _Arguments) -> Layout:
    return [a.receive() if a.in_place else a.send()], [a.receive()]


def _reduce(a: _Arguments) -> Layout:
    return _allreduce(a) if a.is_root else ([a.send()], [])


def _allgather(a: _Arguments) -> Layout:
    receive = a.receive(a.comm.Get_size())
    return [[receive[a.comm.Get_rank()]] if a.in_place else a.send()], _each(receive)


def _gather(a: _Arguments) -> Layout:
    return _allgather(a) if a.is_root else ([a.send()], [])


def _scatter(a: _Arguments) -> Layout:
    if not a.is_root:
        return [], [a.receive()]
    send = a.send(a.comm.Get_size())
    return _each(send), [[send[a.root]] if specs.is_in_place(a.recvbuf) else a.receive()]


def _alltoall(a: _Arguments) -> Layout:
    receive = a.receive(a.comm.Get_size())
    return _each(receive if a.in_place else a.send(a.comm.Get_size())), _each(receive)


def _reduce_scatter(a: _Arguments) -> Layout:
    size, rank = a.comm.Get_size(), a.comm.Get_rank()
    spec = a.recvbuf if a.in_place else a.sendbuf
    if a.form == "block":
        send = specs.blocks(spec, size, "")
    else:
        send = specs.blocks(spec, None, "")[0].divided(list(a.recvcounts))
    # In place, the result goes to the start of the buffer.
    return _each(send), [
        [send[0]._replace(length=send[rank].length)] if a.in_place else a.receive()
    ]


def _neighbours(a: _Arguments, send: Callable[[int], list[Block]]) -> Layout:
    around = backend.current.neighbourhood(a.method, a.comm)
    sides = (send(around.outdegree), around.sends), (a.receive(around.indegree), around.receives)
    by_rank = [
        [[blocks[n] for n, peer in pairs if peer == rank] for rank in range(a.comm.Get_size())]
        for blocks, pairs in sides
    ]
    return by_rank[0], by_rank[1]


_LAYOUTS: dict[str, tuple[str, Callable[[_Arguments], Layout]]] = {
    "bcast": ("bcast", _bcast),
    "reduce": ("reduce", _reduce),
    "allreduce": ("allreduce", _allreduce),
    "scan": ("scan", _allreduce),
    "exscan": ("exscan", _allreduce),
    "gather": ("gather", _gather),
    "allgather": ("allgather", _allgather),
    "scatter": ("scatter", _scatter),
    "alltoall": ("alltoall", _alltoall),
    "reduce_scatter": ("reduce_scatter", _reduce_scatter),
    "neighbor_allgather": ("alltoall", lambda a: _neighbours(a, lambda degree: a.send() * degree)),
    "neighbor_alltoall": ("alltoall", lambda a: _neighbours(a, a.send)),
}
# For each method of mpi4py's, its entry above and its form.
_METHODS = {
    method: (name, suffix.lstrip("_"))
    for name in _LAYOUTS
    for suffix in ("", "v", "w", "_block")
    for method in (f"{name}{suffix}".capitalize(), f"I{name}{suffix}")
    if hasattr(MPI.Cartcomm, method)
}

# Their layout follows from the sizes of the buffers and of the communicator.
_BY_SIZE = frozenset(_LAYOUTS) - {"reduce_scatter", "neighbor_allgather", "neighbor_alltoall"}
_PLANS_KEPT = 256


class _Plan(NamedTuple):
    collective: Collective
    dtype: np.dtype | None
    parts: tuple[tuple[int, slice], tuple[int, slice]]  # Of what is sent and what is received.


_plans: dict[Hashable, _Plan] = {}  # By what `_plain` gives.


def operator_name(op: Any) -> str | None:
    return _OPERATORS.get(op.handle) if isinstance(op, MPI.Op) else None


def refuse_operator(session: Session, call: Call, things: Sequence[Any]) -> None:
    session.refuse(call, session.causes(things), _USER_DEFINED)


def _collective(session: Session, call: Call, comm: MPI.Comm, *args: Any, **kwargs: Any) -> Any:
    method, given = call.function.__name__, dict(zip(parameters(call.function), args)) | kwargs
    if _METHODS[method] == ("reduce_scatter", "") and given.get("recvcounts") is None:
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


def _with_counts(call: Call, comm: MPI.Comm, given: dict[str, Any]) -> tuple[Call, dict[str, Any]]:
    """Make the Allgather that mpi4py would, in its place.

    Ranks that are not recorded then see no difference.
    """
    if specs.is_in_place(given["sendbuf"]):
        return call, given
    try:
        mine = np.array([specs.blocks(given["recvbuf"])[0].length], MPI.COUNT.typestr)
    except payloads.UNPARSED:
        return call, given
    comm.Allgather([mine, MPI.COUNT], [counts := np.empty(comm.Get_size(), mine.dtype), MPI.COUNT])
    given = given | {"recvcounts": counts.tolist()}
    return call._replace(args=call.args[:1], kwargs=given), given


def prepare(
    session: Session, method: str, comm: MPI.Comm, given: dict[str, Any], number: int = 0
) -> Callable[[Call], Completion]:
    """From a collective's arguments to what records a start of it.

    `number` is a persistent request's.
    """
    name, form = _METHODS[method.removesuffix("_init")]
    kind, layout = _LAYOUTS[name]
    recvbuf, root = given.get("recvbuf", given.get("buf")), int(given.get("root", 0))
    op = operator_name(given["op"]) if "op" in given else "SUM"
    is_blocking = method[0] != "I" and not method.endswith("_init")
    buffers: tuple[Any, Any] = given.get("sendbuf"), recvbuf
    key = (
        _plain(method, comm, root, op, buffers)
        if is_blocking and not form and name in _BY_SIZE
        else None
    )
    if plan := _plans.get(key):
        source, target = [
            Elements(buffers[which].ravel(order="K")[part]) for which, part in plan.parts
        ]
        return _starting(session, comm, number, plan.collective, plan.dtype, source, target, None)
    arguments = _Arguments(
        method, comm, given.get("sendbuf"), recvbuf, root, form, given.get("recvcounts")
    )
    blocks, dtype = list[Block](), None
    try:
        sides = layout(arguments)
        blocks = [block for side in sides for group in side for block in group]
        sent, received = (payloads.gathered(session, side) for side in sides)
        if sent and received:
            dtype = _travelling_dtype([sent, received], blocks if kind in _REDUCTIONS else [], op)
    except payloads.UNPARSED:
        sent = received = None
    if op is None or sent is None or received is None:
        things = opaque.behind([specs.memory(arguments.sendbuf), specs.memory(recvbuf)], blocks)

        def start_unfollowed(call: Call) -> Completion:
            session.log.start_collective(comm, number)
            return opaque.settling(session, call, things, opaque.BUFFER if op else _USER_DEFINED)

        return start_unfollowed

    collective = Collective(kind, _counts(sent, dtype), _counts(received, dtype), op, root)
    source, target = sent.elements, received.elements
    if key and all(parts := (_part(buffers, source), _part(buffers, target))):
        if len(_plans) >= _PLANS_KEPT:
            _plans.clear()
        _plans[key] = _Plan(collective, dtype, cast(Any, parts))
    awaited = (
        None if is_blocking or _is_undefined(collective, comm) else _changing(session, kind, sides)
    )
    return _starting(session, comm, number, collective, dtype, source, target, awaited)


def _plain(
    method: str, comm: MPI.Comm, root: int, op: str | None, buffers: Sequence[Any]
) -> Hashable:
    """All that a call's layout depends on, if its buffers are bare arrays that lie apart.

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
    are_arrays = type(buffers[0]) is type(buffers[1]) is np.ndarray
    return None if are_arrays and np.may_share_memory(*buffers) else tuple(key)


def _part(buffers: Sequence[Any], elements: Elements) -> tuple[int, slice] | None:
    """The buffer that has the elements, and where."""
    flat = elements.flat
    for number, buffer in enumerate(buffers if elements.positions is None else ()):
        if (
            type(buffer) is np.ndarray
            and buffer.dtype == flat.dtype
            and np.may_share_memory(buffer, flat)
        ):
            start = (address(flat) - address(buffer)) // flat.itemsize
            return number, slice(start, start + flat.size)
    return None


def _is_undefined(collective: Collective, comm: MPI.Comm) -> bool:
    return collective.kind == "exscan" and comm.Get_rank() == 0


def _starting(
    session: Session,
    comm: MPI.Comm,
    number: int,
    collective: Collective,
    dtype: np.dtype | None,
    source: Elements,
    target: Elements,
    awaited: Packed | None,
) -> Callable[[Call], Completion]:
    is_undefined = _is_undefined(collective, comm)

    def start(call: Call) -> Completion:
        operand = source.read(session)
        if dtype is not None and any(collective.send):
            operand = payloads.reinterpreted(session, operand, dtype)
        message = session.log.start_collective(comm, number)
        part = session.log.post_share(message, collective, operand, dtype)
        message.transit = transit = awaited and awaited.elements.awaited(session)

        def complete(status: MPI.Status, result: Any) -> None:
            if transit:
                transit.close()
            real = target.real()
            value = session.log.complete_share(part, real.view(dtype) if real.size else real)
            if real.size and not is_undefined:
                target.write(session, payloads.reinterpreted(session, value, real.dtype))
            if transit:
                transit.arrived(value)

        return complete

    return start


def _changing(session: Session, kind: str, sides: Layout) -> Packed | None:
    """What a collective overwrites.

    A block that it only hands on, as at a broadcast's root, stays as it is.
    """
    sent, received = ([block for group in side for block in group] for side in sides)
    kept = (
        set()
        if kind in (*_REDUCTIONS, "alltoall")
        else {(id(block.memory), block.start) for block in sent}
    )
    return payloads.gathered(
        session, [[block for block in received if (id(block.memory), block.start) not in kept]]
    )


def _travelling_dtype(
    sides: Sequence[Packed], reduced: Sequence[Block], op: str | None
) -> np.dtype | None:
    """Complex numbers travel as their halves, which another rank may hold as reals, unless they are
    multiplied.

    None if nothing travels. Raises TypeError if the bytes mean different things to the buffers or
    to the operator.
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
    return (
        side.counts
        if dtype is None
        else tuple(n * side.elements.flat.itemsize // dtype.itemsize for n in side.counts)
    )


SIGNATURES: dict[str, Callable[..., Any]] = dict.fromkeys(_METHODS, _collective)
