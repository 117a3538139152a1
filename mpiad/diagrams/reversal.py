"""The adjoint's calls: those that really ran, or else what the rules make of every inexact message."""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpiad.diagrams.calls import Call, companions, envelope, line_of
from mpiad.duals import KINDS
from mpiad.errors import Site
from mpiad.request_model import AdjointOrder
from mpiad.verifier.model import Operation, Share, Step
from mpiad.verifier.model.rounds import Round

_OPERATORS = ("", "SUM", "PROD", "MAX", "MIN")  # Those that have a derivative.
_MESSAGES = "messages"
# What the recorder makes of collectives on pickled objects.
_RECORDED_AS = {
    "allgather": "bcast",
    "gather": _MESSAGES,
    "scatter": _MESSAGES,
    "alltoall": _MESSAGES,
}


class Adjoint(NamedTuple):
    lanes: dict[int, list[Call]]
    origins: dict[Operation, Operation]  # What each of its operations reverses.


class _Event(NamedTuple):
    operation: Operation
    is_post: bool
    site: Site
    place: int  # That of the forward call that it reverses, or -1.


def kind_of(operation: Operation) -> str:
    """A collective's key in `KINDS`, or its name if it has none."""
    name = re.sub(r"^i|[vw]$|_block$", "", operation.call.lower())
    return "alltoall" if name.startswith("neighbor_") else name


def is_gathered(operation: Operation) -> bool:
    """Whether a collective's adjoint needs all its operands."""
    assert operation.share
    return not KINDS[kind_of(operation)].dual or operation.share.operator not in ("", "SUM")


def has_rule(operation: Operation) -> bool:
    return not operation.share or (
        kind_of(operation) in KINDS and operation.share.operator in _OPERATORS
    )


def mirrored(lanes: Mapping[int, Sequence[Call]], inexact: Collection[Operation]) -> Adjoint:
    adjoints: dict[Operation, Operation] = {}
    for operation in (
        operation for lane in lanes.values() for call in lane for operation in call.posts
    ):
        if operation in inexact and operation not in adjoints and has_rule(operation):
            ends = companions(operation)
            if len(ends) == (len(operation.context.members) if operation.share else 2):
                adjoints |= zip(
                    ends, _dual_collective(ends) if operation.share else _dual_message(*ends)
                )
    calls = {rank: list(_calls(lane, _mirror(lane, adjoints))) for rank, lane in lanes.items()}
    return Adjoint(calls, {adjoint: operation for operation, adjoint in adjoints.items()})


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
    first, round = ends[0], Round(ends[0].context)
    assert first.share
    name = "allgather" if is_gathered(first) else str(KINDS[kind_of(first)].dual)
    root = None if is_gathered(first) else first.share.root
    share = Share(name, (), root=root, operator="SUM" if "reduce" in name else "")
    round.operations = {
        end.rank: Operation(
            "collective",
            end.rank,
            0,
            name,
            end.site,
            end.context,
            share=share,
            round=round,
            is_done=True,
        )
        for end in ends
    }
    return list(round.operations.values())


def _mirror(lane: Sequence[Call], adjoints: Mapping[Operation, Operation]) -> Iterator[_Event]:
    active = [op for call in lane for op in call.posts if op in adjoints]
    order = AdjointOrder({op: (op.kind, op.context.key, *envelope(op)) for op in active})
    _, waited = _places(lane)
    for place, call in reversed(list(enumerate(lane))):
        for operation in reversed(call.operations):
            if operation in adjoints and waited[operation] == place:
                for released in order.release(operation):
                    yield _Event(
                        adjoints[released], True, lane[waited[released]].site, waited[released]
                    )
        yield from (
            _Event(adjoints[op], False, call.site, place)
            for op in reversed(call.posts)
            if op in adjoints
        )


def _places(lane: Sequence[Call]) -> tuple[dict[Operation, int], dict[Operation, int]]:
    """Where each operation is posted, and where it is waited for.

    One that never is ends where it begins.
    """
    posted = {operation: place for place, call in enumerate(lane) for operation in call.posts}
    return posted, posted | {
        operation: place for place, call in enumerate(lane) for operation in call.waits
    }


def observed(lanes: Mapping[int, Sequence[Call]], steps: Mapping[int, Sequence[Step]]) -> Adjoint:
    adjoint = Adjoint({rank: [] for rank in lanes}, {})
    for rank, lane in lanes.items():
        places = _places(lane)
        posts = {operation.number: operation for step in steps[rank] for operation in step.posts}
        for sweep in _sweeps(steps[rank]):
            reversing = [
                op for step in sweep for op in step.posts if op.sweep == "adjoint" and op.reverses
            ]
            adjoint.origins.update(
                _origins({op: posts[op.reverses or 0] for op in reversing}, places[0])
            )
            adjoint.lanes[rank] += _calls(lane, _events(sweep, adjoint.origins, *places))
    return adjoint


def _sweeps(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """A program may take several gradients."""
    sweep: list[Step] = []
    for step in steps:
        if sweep and any(op.sweep == "forward" and not op.is_internal for op in step.posts):
            yield sweep
            sweep = []
        if any(operation.sweep == "adjoint" for operation in (*step.posts, *step.operations)):
            sweep.append(step)
    yield sweep


def _origins(
    reverses: Mapping[Operation, Operation], own: Collection[Operation]
) -> dict[Operation, Operation]:
    """An adjoint reverses the second run of a recording, which has the program's lines, envelopes
    and order.

    That run leaves out passive messages, and has one for each array in a pickle. So the two are
    paired by count.
    """
    start = min((operation.number for operation in reverses.values()), default=0)
    recorded, replayed, origins = defaultdict(list), defaultdict(list), {}
    for operation in own:
        if operation.number < start and not operation.is_interpreted:
            recorded[_likeness(operation)].append(operation)
    for adjoint, operation in sorted(reverses.items(), key=lambda pair: -pair[1].number):
        if operation in own:
            origins[adjoint] = operation
        else:
            key = _likeness(operation)
            replayed[key if key in recorded else (line_of(operation), _MESSAGES)].append(adjoint)
    for key, adjoints in replayed.items():
        for number, adjoint in enumerate(adjoints if (alike := recorded[key]) else ()):
            origins[adjoint] = alike[-1 - min(number, number * len(alike) // len(adjoints))]
    return origins


def _likeness(operation: Operation) -> Hashable:
    if not operation.share:
        return line_of(operation), operation.kind, envelope(operation)
    kind, is_pickled = kind_of(operation), operation.call.islower() and not operation.is_interpreted
    return line_of(operation), _RECORDED_AS.get(kind, kind) if is_pickled else kind


def _events(
    sweep: Sequence[Step],
    origins: Mapping[Operation, Operation],
    posted: Mapping[Operation, int],
    waited: Mapping[Operation, int],
) -> Iterator[_Event]:
    """The runtime puts off the wait for a send until the sweep's end.

    It is drawn where the adjoint asks for it.
    """
    events, put_off = [], []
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


def _calls(lane: Sequence[Call], events: Iterable[_Event]) -> Iterator[Call]:
    """A post and its wait that reverse one call are one blocking call."""
    reached = len(lane)
    for (place, site, _), group in itertools.groupby(
        events, lambda e: (e.place, e.site, e.operation.round)
    ):
        same = list(group)
        posts, waits = (
            [event.operation for event in same if event.is_post == side] for side in (True, False)
        )
        rank, origin = same[0].operation.rank, lane[place] if place >= 0 else None
        blocking = [operation for operation in posts if operation in waits]
        for operation in posts:
            if operation not in blocking:
                name = "I" + _name([operation]).lower()
                yield Call(rank, name, site, [operation], origin=origin, is_held=place > reached)
        if waits:
            is_stuck = any(not operation.is_done for operation in waits)
            yield Call(
                rank,
                _name(blocking) if blocking else "Wait",
                site,
                blocking,
                waits,
                is_stuck,
                origin,
            )
        reached = min(reached, place) if origin else reached


def _name(operations: Sequence[Operation]) -> str:
    if operations[0].share:
        return operations[0].call.capitalize()
    kinds = {operation.kind for operation in operations}
    return "Sendrecv" if len(kinds) > 1 else "Send" if "send" in kinds else "Recv"
