"""The adjoint's calls: those that really ran, or else the mirror image of the inexact messages.

Either way the adjoint is first a sequence of events, each a post or a wait that reverses one call
of the forward lane. Neighbouring events that reverse the same call then become one call.
"""

import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpiad.diagrams.calls import DrawnCall, Lanes, all_calls, companions, envelope, line_of
from mpiad.errors import Site
from mpiad.mpi_model import Operation, RankStep, Share
from mpiad.mpi_model.rounds import Round
from mpiad.mpi_table import DIFFERENTIABLE_OPERATORS, KINDS, CollectiveRow, collective_of
from mpiad.request_model import AdjointOrder


class AdjointRun(NamedTuple):
    lanes: dict[int, list[DrawnCall]]
    origins: dict[Operation, Operation]  # What each of its operations reverses.


class _Event(NamedTuple):
    operation: Operation
    is_post: bool
    site: Site
    place: int  # Where the lane has the forward call that it reverses, or -1.


def kind_of(operation: Operation) -> CollectiveRow | None:
    """The row of the collective that carries an operation out. None if the table has none."""
    row = collective_of(operation.call)
    return row and KINDS[row.kind]


def dual_of(operation: Operation) -> str | None:
    """The collective that reverses this one. None if its adjoint gathers all operands instead."""
    row = kind_of(operation)
    assert row and operation.share
    return row.dual if operation.share.operator in ("", "SUM") else None


def has_rule(operation: Operation) -> bool:
    if not operation.share:
        return True
    operator = operation.share.operator
    return kind_of(operation) is not None and operator in ("", *DIFFERENTIABLE_OPERATORS)


def mirrored(lanes: Lanes, inexact: Collection[Operation]) -> AdjointRun:
    """The adjoint that a run would have if all its inexact messages were active."""
    adjoints: dict[Operation, Operation] = {}
    for operation in (operation for call in all_calls(lanes) for operation in call.posts):
        if operation in inexact and operation not in adjoints and has_rule(operation):
            ends = companions(operation)
            if len(ends) == (len(operation.context.members) if operation.share else 2):
                duals = _dual_collective(ends) if operation.share else _dual_message(*ends)
                adjoints |= zip(ends, duals)
    calls = {rank: list(_calls(lane, _mirror(lane, adjoints))) for rank, lane in lanes.items()}
    return AdjointRun(calls, {adjoint: operation for operation, adjoint in adjoints.items()})


def _dual_message(send: Operation, receive: Operation) -> list[Operation]:
    back = Operation(
        "receive", send.rank, 0, "", send.site, send.context, receive.rank, send.tag, is_done=True
    )
    out = Operation(
        "send", receive.rank, 0, "", receive.site, send.context, send.rank, send.tag, is_done=True
    )
    back.partner, out.partner = out, back
    return [back, out]


def _dual_collective(ends: Sequence[Operation]) -> list[Operation]:
    first = ends[0]
    round = Round(first.context)
    assert first.share
    name = dual_of(first) or "allgather"
    root = first.share.root if dual_of(first) else None
    share = Share(name, (), root=root, operator="SUM" if KINDS[name].combines else "")
    for end in ends:
        dual = Operation("collective", end.rank, 0, name, end.site, end.context, share=share)
        dual.round = round
        dual.is_done = True
        round.operations[end.rank] = dual
    return list(round.operations.values())


def _mirror(lane: Sequence[DrawnCall], adjoints: Mapping[Operation, Operation]) -> Iterator[_Event]:
    """Walk a lane backwards: a wait becomes a post, in its turn, and a post becomes a wait."""
    active = [op for call in lane for op in call.posts if op in adjoints]
    order = AdjointOrder({op: (op.kind, op.context.key, *envelope(op)) for op in active})
    _, waited = _places(lane)
    for place, call in reversed(list(enumerate(lane))):
        for operation in reversed(call.operations):
            if operation in adjoints and waited[operation] == place:
                for released in order.release(operation):
                    origin = waited[released]
                    yield _Event(adjoints[released], True, lane[origin].site, origin)
        for operation in reversed(call.posts):
            if operation in adjoints:
                yield _Event(adjoints[operation], False, call.site, place)


def _places(lane: Sequence[DrawnCall]) -> tuple[dict[Operation, int], dict[Operation, int]]:
    """Where each operation is posted, and where it is waited for.

    One that never is ends where it begins.
    """
    posted = {operation: place for place, call in enumerate(lane) for operation in call.posts}
    waited = {operation: place for place, call in enumerate(lane) for operation in call.waits}
    return posted, posted | waited


def observed(lanes: Lanes, steps: Mapping[int, Sequence[RankStep]]) -> AdjointRun:
    """The adjoint that ran. Each of its operations has the id of the message that it reverses."""
    adjoint = AdjointRun({rank: [] for rank in lanes}, {})
    for rank, lane in lanes.items():
        posted, waited = _places(lane)
        by_id = {operation.number: operation for operation in posted}
        for operation in (operation for step in steps[rank] for operation in step.posts):
            if operation.reverses and operation.reverses in by_id:
                adjoint.origins[operation] = by_id[operation.reverses]
        for sweep in _sweeps(steps[rank]):
            adjoint.lanes[rank] += _calls(lane, _events(sweep, adjoint.origins, posted, waited))
    return adjoint


def _sweeps(steps: Sequence[RankStep]) -> Iterator[list[RankStep]]:
    """The steps of each reverse sweep, since a program may take several gradients."""
    sweep: list[RankStep] = []
    for step in steps:
        if sweep and any(op.sweep == "forward" and not op.is_internal for op in step.posts):
            yield sweep
            sweep = []
        if any(operation.sweep == "adjoint" for operation in (*step.posts, *step.operations)):
            sweep.append(step)
    yield sweep


def _events(
    sweep: Sequence[RankStep],
    origins: Mapping[Operation, Operation],
    posted: Mapping[Operation, int],
    waited: Mapping[Operation, int],
) -> Iterator[_Event]:
    """The posts and waits of a reverse sweep that ran.

    The runtime puts off the wait for a send until the sweep's end. Here it is moved back to where
    the adjoint asks for it.
    """
    events = []
    put_off = []
    for step in sweep:
        for is_post, operations in ((True, step.posts), (False, step.operations)):
            for op in (operation for operation in operations if operation.sweep == "adjoint"):
                origin = origins.get(op)
                place = (waited if is_post else posted)[origin] if origin else -1
                if not is_post and op.kind == "send" and origin:
                    put_off.append(_Event(op, False, line_of(origin), place))
                else:
                    events.append(_Event(op, is_post, line_of(op if is_post else step), place))
    return heapq.merge(events, sorted(put_off, key=_lateness), key=_lateness)


def _lateness(event: _Event) -> float:
    return -event.place if event.place >= 0 else float("-inf")


def _calls(lane: Sequence[DrawnCall], events: Iterable[_Event]) -> Iterator[DrawnCall]:
    """Join events into calls. A post and its wait that reverse one call are one blocking call."""
    reached = len(lane)  # How far back the sweep has come. A post from beyond that was held.
    groups = itertools.groupby(events, lambda e: (e.place, e.site, e.operation.round))
    for (place, site, _), group in groups:
        same = list(group)
        rank = same[0].operation.rank
        origin = lane[place] if place >= 0 else None
        posts = [event.operation for event in same if event.is_post]
        waits = [event.operation for event in same if not event.is_post]
        blocking = [operation for operation in posts if operation in waits]
        for operation in posts:
            if operation not in blocking:
                name = "I" + _name([operation]).lower()
                is_held = place > reached
                yield DrawnCall(rank, name, site, [operation], origin=origin, is_held=is_held)
        if waits:
            name = _name(blocking) if blocking else "Wait"
            is_stuck = any(not operation.is_done for operation in waits)
            yield DrawnCall(rank, name, site, blocking, waits, is_stuck, origin)
        if origin:
            reached = min(reached, place)


def _name(operations: Sequence[Operation]) -> str:
    if operations[0].share:
        return operations[0].call.capitalize()
    kinds = {operation.kind for operation in operations}
    if len(kinds) > 1:
        return "Sendrecv"
    return "Send" if "send" in kinds else "Recv"
