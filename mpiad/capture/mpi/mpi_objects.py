"""mpi4py's lower-case collectives, which pickle.

Each array and number in the objects is replayed on its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpiad.capture.dispatch import iteration, operators
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.mpi import pickles
from mpiad.capture.mpi.linking import OUTSIDE
from mpiad.capture.mpi.messages import COLLECTIVE_TAG
from mpiad.capture.mpi.mpi_collectives import operator_name, refuse_operator
from mpiad.capture.mpi.mpi_messages import (
    assign_leaf,
    complete_pickled,
    pickled_values,
    refuse_opaque,
    replayed_as,
)
from mpiad.capture.session import Call, Session, Unsupported, fresh, is_representable, type_of
from mpiad.rules import Collective
from mpiad.runtime import backend
from mpiad.runtime.mpi import MPI
from mpiad.trace.tape import Value

_Pairs = Sequence[tuple[int, Any]]  # Each a peer and an object.


def _record_moves(
    session: Session, call: Call, comm: MPI.Comm, sent: _Pairs, received: _Pairs
) -> None:
    """As messages with a tag of their own, which keeps them off the program's channels."""
    log, tag = session.log, COLLECTIVE_TAG
    receives = [log.post_receive(comm) for _ in received]
    sends = [
        log.post_send(comm, dest, tag, pickled_values(session, call, thing)) for dest, thing in sent
    ]
    log.comms.use(comm).needs_label = True
    for message, (source, thing) in zip(receives, received):
        complete_pickled(session, message, source, tag, thing)
    for message in sends:
        log.complete_send(message)


def _record_broadcast(
    session: Session, call: Call, comm: MPI.Comm, root: int, original: Any, copy: Any
) -> None:
    message, leaves = session.log.start_collective(comm), pickles.leaves(copy)
    message.used.needs_label |= bool(leaves)
    values = pickled_values(session, call, original) if comm.Get_rank() == root else None
    reals = {path: replayed_as(leaf) for path, leaf in leaves.items()}
    if values and any(
        path not in reals or type_of(reals[path]) != value.type for path, value in values.items()
    ):
        refuse_opaque(session, call, [original])
        values = {}
    for path, real in reals.items():
        if values is None or path in values:
            count = (np.size(real),)
            collective = Collective("bcast", () if values is None else count, count, root=root)
            operand = session.tape.constant(np.zeros(0)) if values is None else values[path]
            part = session.log.post_share(message, collective, operand, type_of(real)[1], path)
            assign_leaf(session, leaves[path], session.log.complete_share(part, real))


def _run(session: Session, call: Call) -> Any:
    result = call.run()
    session.tape.site = call.site  # Pickling may have run instrumented code.
    return result


def _listed(session: Session, call: Call, objects: Any) -> tuple[Call, list[Any]]:
    """mpi4py takes any iterable.

    An array's elements and a generator's items have to pass the recorder once.
    """
    items = list(iteration.elements(session, objects, call.site))
    if "sendobj" in call.kwargs:
        return call._replace(kwargs=call.kwargs | {"sendobj": items}), items
    return call._replace(args=(call.args[0], items, *call.args[2:])), items


def _bcast(session: Session, call: Call, comm: MPI.Comm, obj: Any, root: int = 0) -> Any:
    result = _run(session, call)
    _record_broadcast(session, call, comm, int(root), obj, result)
    return result


def _allgather(session: Session, call: Call, comm: MPI.Comm, sendobj: Any) -> Any:
    result = _run(session, call)
    for source, thing in enumerate(result):
        _record_broadcast(session, call, comm, source, sendobj, thing)
    return result


def _gather(session: Session, call: Call, comm: MPI.Comm, sendobj: Any, root: int = 0) -> Any:
    result = _run(session, call)
    _record_moves(session, call, comm, [(int(root), sendobj)], list(enumerate(result or ())))
    return result


def _scatter(session: Session, call: Call, comm: MPI.Comm, sendobj: Any, root: int = 0) -> Any:
    items: list[Any] = []
    if comm.Get_rank() == root:
        call, items = _listed(
            session, call, [None] * comm.Get_size() if sendobj is None else sendobj
        )
    result = _run(session, call)
    _record_moves(session, call, comm, list(enumerate(items)), [(int(root), result)])
    return result


def _alltoall(session: Session, call: Call, comm: MPI.Comm, sendobj: Any) -> Any:
    call, items = _listed(session, call, [None] * comm.Get_size() if sendobj is None else sendobj)
    result = _run(session, call)
    _record_moves(session, call, comm, list(enumerate(items)), list(enumerate(result)))
    return result


def _neighbours(session: Session, call: Call, comm: MPI.Comm, sendobj: Any) -> Any:
    around = backend.current.neighbourhood(call.function.__name__, comm)
    items = [sendobj] * around.outdegree
    if call.function.__name__.endswith("alltoall") and sendobj is not None:
        call, items = _listed(session, call, sendobj)
    result = _run(session, call)
    sent, received = (
        [(peer, items[n]) for n, peer in around.sends],
        [(peer, result[n]) for n, peer in around.receives],
    )
    _record_moves(session, call, comm, sent, received)
    return result


def _reduce(
    session: Session, call: Call, comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, root: int = 0
) -> Any:
    kind, name = call.function.__name__, operator_name(op)
    if name is None and not (isinstance(op, MPI.Op) and op in (MPI.MAXLOC, MPI.MINLOC)):
        refuse_operator(session, call, [sendobj])
        return call.run()
    if not session.log.comms.is_recorded(comm):
        session.refuse(call, session.causes([sendobj]), OUTSIDE)
        return call.run()
    operand = session.operand(sendobj) if is_representable(sendobj) else None
    result = _run(session, call)
    is_alike = type(result) is type(sendobj) and type(result) in SCALAR_TYPES
    # One number, with no broadcasting or promotion.
    if kind == "allreduce" and is_alike and name and operand:
        message, collective = (
            session.log.start_collective(comm),
            Collective(kind, (1,), (1,), name, int(root)),
        )
        operand = session.converted(operand, type_of(result))
        part = session.log.post_share(message, collective, operand, operand.type[1])
        return session.assign(fresh(result), session.log.complete_share(part, result))
    # All ranks must record the same thing, and only an allreduce shows each of them what the others
    # gave.
    if kind == "allreduce" and is_representable(result):
        types, operand = [type_of(result)], operand or _as_array(session, sendobj)
    else:
        types, touches = zip(*comm.allgather((operand and operand.type, session.touches(sendobj))))  # type: ignore[assignment]
        if not any(touches):
            return result
    if (
        name is None
        or operand is None
        or not all(types)
        or (kind.endswith("scan") and len(set(types)) > 1)
    ):
        return _fold(session, call, comm, sendobj, op, result)

    # The operands follow NumPy's broadcasting and promotion, and one rank's float can lose a MAX to
    # another's int.
    shape, dtype = (
        np.broadcast_shapes(*(shape for shape, _ in types)),
        np.result_type(*(dtype for _, dtype in types)),
    )
    if dtype not in TRACKED_DTYPES and name not in ("MAX", "MIN"):
        return result
    dtype = dtype if dtype in TRACKED_DTYPES else np.dtype(float)
    count = (int(np.prod(shape)),)
    collective = Collective(
        kind, count, count if kind != "reduce" or comm.Get_rank() == root else (), name, int(root)
    )
    message = session.log.start_collective(comm)
    part = session.log.post_share(
        message, collective, session.converted(operand, (shape, dtype)), dtype
    )
    real = (
        np.zeros(sum(collective.receive), dtype)
        if result is None
        else np.broadcast_to(result, shape).astype(dtype)
    )
    value = session.log.complete_share(part, real)
    if result is None:
        return None
    if name in ("MAX", "MIN") and type_of(result)[1] != np.promote_types(operand.type[1], dtype):
        session.unguardable([value])  # Another winner would give the result another type.
    return session.assign(
        fresh(result) if type(result) in SCALAR_TYPES else result,
        session.converted(value, type_of(result)),
    )


def _as_array(session: Session, thing: Any) -> Value:
    """A list or another object that NumPy has added to other ranks' arrays."""
    try:
        return session.operand(thing)
    except Unsupported:
        return session.shadow.lose(
            thing, session.causes([thing]), "mpiad cannot follow data through this type."
        )


def _fold(
    session: Session, call: Call, comm: MPI.Comm, sendobj: Any, op: MPI.Op, result: Any
) -> Any:
    """Python's operators on whole objects: SUM joins lists, and MAX compares tuples.

    Apply them here, in rank order.
    """
    objects = _allgather(
        session, Call(MPI.Comm.allgather, (comm, sendobj), {}, call.site), comm, sendobj
    )
    if result is None:
        return None
    rank, name = comm.Get_rank(), operator_name(op)
    total, *others = objects[: {"scan": rank + 1, "exscan": rank}.get(call.function.__name__)]
    for other in others:
        if name in ("SUM", "PROD"):
            total = operators.binary(
                session, "add" if name == "SUM" else "mul", total, other, call.site
            )
        else:
            session.unguardable(session.causes([total, other]))
            total = op(total, other)
    return total


SIGNATURES: dict[str, Callable[..., Any]] = {
    "bcast": _bcast,
    "gather": _gather,
    "scatter": _scatter,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "neighbor_allgather": _neighbours,
    "neighbor_alltoall": _neighbours,
}
SIGNATURES |= dict.fromkeys(("reduce", "allreduce", "scan", "exscan"), _reduce)
