"""The handlers of mpi4py's lower-case collectives, which pickle.

Each array and number in the objects is replayed on its own. The row's `pickled_as` says how: in
broadcasts if every rank gets the same objects, in a reduction, or else in point-to-point messages.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpiad.capture.dispatch import iteration, operators
from mpiad.capture.memory.buffers import SCALAR_TYPES, TRACKED_DTYPES
from mpiad.capture.mpi import pickles
from mpiad.capture.mpi.linking import OUTSIDE
from mpiad.capture.mpi.messages import COLLECTIVE_TAG
from mpiad.capture.mpi.mpi_collectives import (
    in_slices,
    operator_name,
    peers_between_groups,
    refuse_operator,
)
from mpiad.capture.mpi.mpi_messages import (
    assign_leaf,
    complete_pickled,
    pickled_values,
    refuse_opaque,
    replayed_as,
)
from mpiad.capture.mpi.mpi_operators import NOT_ASSOCIATIVE, function_of, is_close, is_with_location
from mpiad.capture.session import (
    Call,
    Session,
    Unsupported,
    fresh,
    is_representable,
    passive_copy,
    type_of,
)
from mpiad.capture.solvers import switching
from mpiad.mpi_table import AS_MESSAGES, COLLECTIVE_METHODS, COLLECTIVES, CollectiveRow
from mpiad.rules import Collective
from mpiad.rules.collectives import is_too_much_to_gather
from mpiad.runtime import backend
from mpiad.runtime.mpi import MPI
from mpiad.trace.tape import Type, Value

_Pairs = Sequence[tuple[int, object]]  # Each a peer and an object.
_Combine = Callable[[Any, Any], object]  # Takes what comes from lower and from higher ranks.
_SHARED = frozenset(name for name, row in COLLECTIVES.items() if row.shares_result)


def _record_moves(
    session: Session, call: Call, comm: MPI.Comm, sent: _Pairs, received: _Pairs
) -> None:
    """Record objects as messages, with a tag that keeps them off the program's channels."""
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
    session: Session, call: Call, comm: MPI.Comm, root: int, original: object, copy: object
) -> None:
    """Record a broadcast for each leaf. Only the root's `original` counts."""
    message = session.log.start_collective(comm)
    leaves = pickles.leaves(copy)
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
            sent = np.zeros(0) if values is None else real
            part = session.log.post_share(
                message, collective, operand, type_of(real)[1], sent, path
            )
            assign_leaf(session, leaves[path], session.log.complete_share(part, real))


def _run(session: Session, call: Call) -> Any:
    result = call.run()
    session.tape.site = call.site  # Pickling may have run instrumented code.
    return result


def _listed(session: Session, call: Call, objects: object) -> tuple[Call, list[object]]:
    """The call with a list in place of its iterable of objects, and that list.

    An array's elements and a generator's items have to pass the recorder once.
    """
    items = list(iteration.elements(session, objects, call.site))
    if "sendobj" in call.kwargs:
        return call._replace(kwargs=call.kwargs | {"sendobj": items}), items
    return call._replace(args=(call.args[0], items, *call.args[2:])), items


def _broadcasts(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    sendobj: object = None,
    root: int = 0,
    obj: object = None,
) -> Any:
    """The handler of a call that gives every rank the root's object, or those of all ranks."""
    original = sendobj if obj is None else obj
    if isinstance(comm, MPI.Intercomm):
        return _between_groups(session, call, comm, original, root)
    result = _run(session, call)
    has_root = COLLECTIVES[call.function.__name__].only_root
    for source, copy in [(int(root), result)] if has_root else enumerate(result):
        _record_broadcast(session, call, comm, source, original, copy)
    return result


def _between_groups(
    session: Session, call: Call, comm: MPI.Intercomm, sendobj: object, root: int
) -> Any:
    """Record a call on an intercommunicator that only moves objects."""
    row, peers = COLLECTIVES[call.function.__name__], comm.Get_remote_size()
    sends, receives = peers_between_groups(row, peers, int(root))
    items = [sendobj] * peers
    if row.sends == "each" and sends and sendobj is not None:
        call, items = _listed(session, call, sendobj)
    result = _run(session, call)
    received = [(peer, result[peer] if row.receives == "each" else result) for peer in receives]
    _record_moves(session, call, comm, [(peer, items[peer]) for peer in sends], received)
    return result


def _moves(session: Session, call: Call, comm: MPI.Comm, sendobj: object, root: int = 0) -> Any:
    """The handler of a call in which each object goes to one rank."""
    if isinstance(comm, MPI.Intercomm):
        return _between_groups(session, call, comm, sendobj, root)
    row = COLLECTIVES[call.function.__name__]
    items: list[object] = []
    if row.sends == "each" and row.sends_on(comm.Get_rank(), root):
        objects = [None] * comm.Get_size() if sendobj is None else sendobj
        call, items = _listed(session, call, objects)
    result = _run(session, call)
    sent = list(enumerate(items)) if row.sends == "each" else [(int(root), sendobj)]
    received = list(enumerate(result or ())) if row.receives == "each" else [(int(root), result)]
    _record_moves(session, call, comm, sent, received)
    return result


def _neighbours(session: Session, call: Call, comm: MPI.Comm, sendobj: object) -> object:
    row = COLLECTIVES[call.function.__name__]
    around = backend.current.neighbourhood(row.name, comm)
    items = [sendobj] * around.outdegree
    if row.sends == "each" and sendobj is not None:
        call, items = _listed(session, call, sendobj)
    result = _run(session, call)
    sent = [(peer, items[n]) for n, peer in around.sends]
    received = [(peer, result[n]) for n, peer in around.receives]
    _record_moves(session, call, comm, sent, received)
    return result


def _reduce(
    session: Session, call: Call, comm: MPI.Comm, sendobj: Any, op: Any = MPI.SUM, root: int = 0
) -> object:
    """The handler of the reductions.

    All ranks must record the same thing, which depends on the types of all their operands. A result
    that they share shows them those. Otherwise they exchange the types.
    """
    row = COLLECTIVES[call.function.__name__]
    name = operator_name(op)
    function = function_of(op) if isinstance(op, MPI.Op) else op
    if name is None and not is_with_location(op) and not callable(function):
        refuse_operator(session, call, [sendobj])
        return call.run()
    if not session.log.comms.is_recorded(comm):
        session.refuse(call, session.causes([sendobj]), OUTSIDE)
        return call.run()
    if function:
        return _apply_function(session, call, comm, sendobj, op, root)
    operand = session.operand(sendobj) if is_representable(sendobj) else None
    result = _run(session, call)
    if isinstance(comm, MPI.Intercomm):
        return _fold(session, call, comm, sendobj, op, root, result)
    is_shared = row.name in _SHARED
    is_one_number = type(result) is type(sendobj) and type(result) in SCALAR_TYPES
    if is_shared and is_one_number and name and operand:  # Nothing is broadcast or promoted.
        message = session.log.start_collective(comm)
        collective = Collective(row.kind, (1,), (1,), name, int(root))
        operand = session.converted(operand, type_of(result))
        part = session.log.post_share(message, collective, operand, operand.type[1], sendobj)
        return session.assign(fresh(result), session.log.complete_share(part, result))

    if is_shared and is_representable(result):
        types = [type_of(result)]
        operand = operand or _as_array(session, sendobj)
    else:
        answers = comm.allgather((operand and operand.type, session.touches(sendobj)))
        if not any(is_tracked for _, is_tracked in answers):
            return result
        types = [its_type for its_type, _ in answers]
    is_uneven_scan = row.combines != "all" and len(set(types)) > 1
    if name is None or operand is None or not all(types) or is_uneven_scan:
        return _fold(session, call, comm, sendobj, op, root, result)
    reduction = Collective(row.kind, op=name, root=int(root))
    return _record_reduction(session, comm, reduction, sendobj, operand, types, result)


def _record_reduction(
    session: Session,
    comm: MPI.Comm,
    reduction: Collective,
    sendobj: object,
    operand: Value,
    types: Sequence[Type],
    result: Any,
) -> object:
    """Record a reduction of arrays and numbers, whose counts are still to be filled in.

    The operands follow NumPy's broadcasting and promotion, and one rank's float can lose a MAX to
    another's int.
    """
    shape = np.broadcast_shapes(*(shape for shape, _ in types))
    dtype = np.result_type(*(dtype for _, dtype in types))
    is_extreme = reduction.op in ("MAX", "MIN")
    if dtype not in TRACKED_DTYPES:
        if not is_extreme:
            return result
        dtype = np.dtype(float)
    count = (int(np.prod(shape)),)
    collective = reduction._replace(send=count, receive=count).on_rank(comm.Get_rank())
    converted = session.converted(operand, (shape, dtype))
    sent = None
    if is_representable(sendobj) and not collective.is_long(comm.Get_size()):
        sent = np.broadcast_to(np.asarray(sendobj, dtype), shape)
    collective, converted = in_slices(session, comm, collective, converted)
    message = session.log.start_collective(comm)
    part = session.log.post_share(message, collective, converted, dtype, sent)
    if result is None:
        session.log.complete_share(part, np.zeros(sum(collective.receive), dtype))
        return None
    value = session.log.complete_share(part, np.broadcast_to(result, shape).astype(dtype))
    if is_extreme and type_of(result)[1] != np.promote_types(operand.type[1], dtype):
        session.unguardable([value])  # Another winner would give the result another type.
    returned = fresh(result) if type(result) in SCALAR_TYPES else result
    return session.assign(returned, session.converted(value, type_of(result)))


def _as_array(session: Session, thing: object) -> Value:
    """A list or another object that NumPy has added to other ranks' arrays."""
    try:
        return session.operand(thing)
    except Unsupported:
        return session.shadow.lose(
            thing, session.causes([thing]), "mpiad cannot follow data through this type."
        )


def _terms(
    session: Session, call: Call, comm: MPI.Comm, sendobj: object, root: int, combine: _Combine
) -> list[Any]:
    """Copies of objects that are left to combine for this rank's result, if it gets one.

    Those are all the operands, unless they are so long that they are combined on their way.
    """
    row = COLLECTIVES[call.function.__name__]
    if comm.Is_intra():
        length = sum(np.size(replayed_as(leaf)) for leaf in pickles.leaves(sendobj).values())
        if is_too_much_to_gather(comm.Get_size(), comm.allreduce(length, MPI.MAX)):
            return _by_doubling(session, call, comm, sendobj, root, combine)
    if row.only_root:
        gathering = Call(MPI.Comm.gather, (comm, sendobj, root), {}, call.site)
        return _moves(session, gathering, comm, sendobj, root) or []
    gathering = Call(MPI.Comm.allgather, (comm, sendobj), {}, call.site)
    objects: list[Any] = _broadcasts(session, gathering, comm, sendobj)
    return objects[row.combined(comm.Get_rank())]


def _by_doubling(
    session: Session, call: Call, comm: MPI.Comm, sendobj: object, root: int, combine: _Combine
) -> list[Any]:
    """A list with this rank's result, if it gets one, in as many rounds as the size has bits.

    After the round with distance d, a rank has combined the 2d operands that end in its own. Unless
    the call is a scan, only the ranks that lead to the last one's result take part.
    """
    row, rank, size = COLLECTIVES[call.function.__name__], comm.Get_rank(), comm.Get_size()

    def shifted(thing: object, distance: int, receivers: Sequence[int]) -> list[Any]:
        """A list with the object of the rank so far below, if this is one of the receivers."""
        objects: list[object] = [None] * size
        if rank + distance in receivers:
            objects[rank + distance] = thing
        moving = Call(MPI.Comm.alltoall, (comm, objects), {}, call.site)
        arrived = _moves(session, moving, comm, objects)
        return [arrived[rank - distance]] if rank in receivers else []

    (partial,) = shifted(sendobj, 0, range(size))  # The operator may change its operands.
    for distance in (1 << bit for bit in range((size - 1).bit_length())):
        step = 2 * distance if row.combines == "all" else 1
        for lower in shifted(partial, distance, range(size - 1, distance - 1, -step)):
            partial = combine(lower, partial)
    if row.combines == "inclusive":
        return [partial]
    if row.combines == "exclusive":
        return shifted(partial, 1, range(1, size))
    if row.only_root:
        return shifted(partial, root - (size - 1), [root])
    sharing = Call(MPI.Comm.bcast, (comm, partial, size - 1), {}, call.site)
    return [_broadcasts(session, sharing, comm, partial, size - 1)]


def _fold(
    session: Session,
    call: Call,
    comm: MPI.Comm,
    sendobj: object,
    op: MPI.Op,
    root: int,
    result: object,
) -> object:
    """Combine the ranks' objects as recorded code, in rank order.

    That is for Python's operators on whole objects: SUM joins lists, and MAX compares tuples.
    """
    name = operator_name(op)

    def combine(first: Any, second: Any) -> object:
        if name in ("SUM", "PROD"):
            hook = "add" if name == "SUM" else "mul"
            return operators.binary(session, hook, first, second, call.site)
        if name is None:
            return _with_location(session, call, "gt" if op == MPI.MAXLOC else "lt", first, second)
        session.unguardable(session.causes([first, second]))
        return op(first, second)

    terms = _terms(session, call, comm, sendobj, root, combine)
    return None if result is None else functools.reduce(combine, terms)


def _with_location(
    session: Session, call: Call, beats: str, first: Any, second: Any
) -> tuple[object, object]:
    """The pair whose value beats the other's, or else the one with the lower location."""
    (u, i), (v, j) = (iteration.elements(session, pair, call.site) for pair in (first, second))
    if operators.binary(session, beats, u, v, call.site):
        return u, i
    if operators.binary(session, beats, v, u, call.site):
        return v, j
    return (v, j) if operators.binary(session, "lt", j, i, call.site) else (u, i)


def _apply_function(
    session: Session, call: Call, comm: MPI.Comm, sendobj: object, op: Any, root: int
) -> object:
    """Record a reduction by a function of the user's, as that function applied in rank order.

    The program gets the result of the real call, which may have grouped the terms in another way.
    """

    def combine(first: object, second: object) -> object:
        if isinstance(op, MPI.Op):
            return switching.watched(call, function_of(op))(first, second, None)
        return switching.watched(call, op)(first, second)

    with switching.paused():
        result = _run(session, call)
    terms = _terms(session, call, comm, sendobj, root, combine)
    if not terms:
        return result
    causes = session.causes([terms, function_of(op) if isinstance(op, MPI.Op) else op])
    if not causes:
        return result
    total = functools.reduce(combine, terms)
    values = pickled_values(session, call, total)
    result = passive_copy(result)
    computed, leaves = pickles.leaves(total), pickles.leaves(result)
    is_alike = computed.keys() == leaves.keys() and all(
        is_close(replayed_as(computed[path]), replayed_as(leaf)) for path, leaf in leaves.items()
    )
    for path, leaf in leaves.items():
        if not is_alike:
            session.lose(leaf, causes, NOT_ASSOCIATIVE)
        elif path in values:
            assign_leaf(session, leaf, session.converted(values[path], type_of(replayed_as(leaf))))
    return result


def _handler(row: CollectiveRow) -> Callable[..., object]:
    if row.combines:
        return _reduce
    if row.among_neighbours:
        return _neighbours
    return _moves if row.pickled_as == AS_MESSAGES else _broadcasts


SIGNATURES = {
    name: _handler(method.row)
    for name, method in COLLECTIVE_METHODS.items()
    if method.is_pickled and method.row.moves_data
}
