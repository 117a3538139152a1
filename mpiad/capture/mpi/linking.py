"""Matching the ranks' logs, to find out which messages carry active data.

Activity spreads in rounds: each rank follows its own tape, then tells its peers which of its
messages became active. The n-th send on a channel is the n-th receive, and the n-th collective on a
communicator is the same on all its ranks.

A rank that gets a *notice* for which it has no fitting message sends a *complaint* back in the next
round, and the sender raises the error, since it has a line to name. The rounds end when no rank has
anything to say.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpiad.capture.mpi import transit
from mpiad.capture.mpi.comms import UsedComm
from mpiad.capture.mpi.messages import COLLECTIVE_TAG, Log, Message, MessagePart
from mpiad.errors import Error, LostDerivative, Site, located
from mpiad.rules import Collective, Context
from mpiad.runtime.group import Group, Label
from mpiad.runtime.mpi import MPI
from mpiad.trace.activity import Activity
from mpiad.trace.tape import Node, Op, Tape, Type

OUTSIDE = (
    "Active data is sent on a communicator with ranks that are not in comm=. "
    "Pass a comm that includes them."
)
_UNMATCHED = (
    "This message carries active data, "
    "and rank {} does not complete as many matching calls inside the function as\n"
    "this rank makes. "
    "Send, receive and wait for every such message inside the function, "
    "with calls that mpiad follows."
)
_MISMATCHED = (
    "This message carries active data as {}, and rank {} does not receive it as that.\n"
    "Use the same dtype at both ends, and the same kind of call: "
    "both upper-case or both lower-case."
)
_MISCOUNTED = (
    "This collective carries active data, "
    "and rank {} does not make the same call with matching counts at this point.\n"
    "Send as many elements as the receiver expects, "
    "and start persistent collectives in the same order on every rank."
)
_UNSEEN = (
    "This message carries active data, "
    "and on rank {} a persistent request that mpiad knows nothing of may take it.\n"
    "Import mpiad before that request is made."
)

_PORTABLE_TAGS = 1 << 15  # Every MPI has so many, so a printed adjoint runs on any.
_ANY_TYPE: Type = ((), np.dtype(float))  # For a collective in which no rank sends anything.


class _Notice(NamedTuple):
    """Tells another rank that a part of a message is active."""

    channel: Hashable
    ordinal: int
    total: int  # Of the messages on the channel.
    path: Hashable  # The part's.
    type: Type | None
    rank: int  # The sender's, in the communicator.
    terms: Hashable  # Of a collective: what the two ranks must agree on.


def link(group: Group, log: Log, nodes: Sequence[Node]) -> dict[UsedComm, Label]:
    """Mark the active nodes, and give those that communicate their private communicator.

    Every rank of the group must call this. It returns the communicators' labels.
    """
    for message in log.messages:
        message.used.needs_label |= bool(message.parts)
    labels = log.comms.labels(group)
    pooled = log.pooled()
    exchange = _Exchange(group, log, labels)
    exchange.spread(Activity(nodes), pooled)
    transit.settle(log.races)
    with group.together():
        exchange.raise_first_fault()

    replayed = [
        (message, part)
        for message in log.messages
        for part in message.parts.values()
        if part.nodes[0].is_active
    ]
    _choose_collective_tags(log.tape, replayed, labels)
    wanted = list(dict.fromkeys([labels[message.used] for message, _ in replayed]))
    private = dict(zip(wanted, group.private(wanted)))

    @functools.cache
    def placed(used: UsedComm, site: Site) -> tuple[str, Context]:
        return "context", Context(private[labels[used]], site)

    @functools.cache
    def linked(op: Op, used: UsedComm, site: Site, type: Type) -> Op:
        return Op(op.function, (*op.params, placed(used, site), ("type", type)))

    for message, part in replayed:
        for node in part.nodes:
            node.op = linked(node.op, message.used, node.site, part.type or _ANY_TYPE)
        if message.id:  # An input and not a parameter, so that equal iterations stay one block.
            post = part.nodes[0]
            post.inputs = (*post.inputs, log.tape.integers((-message.id,)))
    return labels


def numbered(log: Log, labels: dict[UsedComm, Label]) -> list[tuple[Message, Hashable, int]]:
    """Each message with its channel and its ordinal on that, which are the same at all its ends."""
    totals = defaultdict[tuple[str, Hashable], int](int)
    found = []
    for message in log.messages:
        used = message.used
        if message.kind == "collective":
            channel: Hashable = (labels.get(used),)
        elif message.peer is None:
            continue
        elif message.kind == "send":
            channel = labels.get(used), used.rank, message.peer, message.tag
        else:
            channel = labels.get(used), message.peer, used.rank, message.tag
        found.append((message, channel, totals[message.kind, channel]))
        totals[message.kind, channel] += 1
    return found


def _choose_collective_tags(
    tape: Tape, replayed: Sequence[tuple[Message, MessagePart]], labels: dict[UsedComm, Label]
) -> None:
    """Replace `COLLECTIVE_TAG` by a tag that the program does not use between the same two ranks.

    Both know all the messages that are replayed between them, so they pick the same one without
    talking.
    """
    if COLLECTIVE_TAG not in {message.tag for message, _ in replayed}:
        return
    routes: dict[Hashable, list[tuple[Message, Node]]] = defaultdict(list)
    for message, part in replayed:
        routes[labels[message.used], message.kind, message.peer].append((message, part.nodes[0]))
    for posts in routes.values():
        taken = {message.tag for message, _ in posts}
        candidates = itertools.chain(
            reversed(range(_PORTABLE_TAGS)), itertools.count(_PORTABLE_TAGS)
        )
        free = next(tag for tag in candidates if tag not in taken)
        for message, post in posts:
            if message.tag == COLLECTIVE_TAG and message.peer is not None:
                post.inputs = (*post.inputs[:-1], tape.integers((message.peer, free)))


class _Exchange:
    """One rank's side of the rounds. A message is known by its channel and its ordinal on that."""

    def __init__(self, group: Group, log: Log, labels: dict[UsedComm, Label]) -> None:
        self._group = group
        self._faults: list[Error] = []
        self._group_ranks = {member: rank for rank, member in enumerate(group.members)}
        self._totals = defaultdict[tuple[str, Hashable], int](int)
        self._arrivals: dict[tuple[Hashable, int], Message] = {}
        self._departures: dict[Node, tuple[Message, Hashable, int, Hashable]] = {}
        self._told: set[MessagePart] = set()
        self._includes = functools.cache(lambda used: group.includes(used.members))
        self._unseen = {(status.source, status.tag) for status in log.unseen}
        for message, channel, ordinal in numbered(log, labels):
            self._totals[message.kind, channel] = ordinal + 1
            if message.kind != "send":
                self._arrivals[channel, ordinal] = message
            if message.kind != "receive":
                for path, part in message.parts.items():
                    self._departures[part.nodes[0]] = message, channel, ordinal, path

    def spread(self, activity: Activity, pooled: Sequence[Node]) -> None:
        """Run the rounds. A `pooled` node becomes active on every rank if it does on any."""
        complaints: list[tuple[int, _Notice, str]] = []
        while True:
            # A notice travels as a plain tuple, which pickles several times as fast.
            outgoing: list[list[tuple[tuple[Any, ...], str]]] = [
                [] for _ in range(self._group.size)
            ]
            fired = activity.take_fired()
            for departure in filter(None, map(self._departures.get, fired)):
                for rank, fields in self._announce(*departure):
                    outgoing[rank].append((fields, ""))
            for rank, notice, complaint in complaints:
                outgoing[rank].append((tuple(notice), complaint))
            is_busy = any(outgoing) or any(node in fired for node in pooled)
            complaints = []
            flags = [node.is_active for node in pooled]
            incoming = self._group.exchange([(is_busy, flags, notices) for notices in outgoing])
            if not any(busy for busy, _, _ in incoming):
                return
            for rank, (_, flags, notices) in enumerate(incoming):
                for node in itertools.compress(pooled, flags):
                    activity.fire(node)
                for fields, complaint in notices:
                    notice = _Notice(*fields)
                    if complaint:
                        self._blame(notice, complaint)
                    elif complaint := self._hear(activity, notice):
                        complaints.append((rank, notice, complaint))

    def raise_first_fault(self) -> None:
        if self._faults:
            raise self._faults[0]

    def _announce(
        self, message: Message, channel: Hashable, ordinal: int, path: Hashable
    ) -> list[tuple[int, Any]]:
        """The fields of a notice for each rank that needs one."""
        part, used = message.parts[path], message.used
        if not self._includes(used):
            self._faults.append(Error(located(OUTSIDE, message.site)))
            return []
        common = channel, ordinal, self._totals[message.kind, channel], path, part.type, used.rank
        if message.kind == "send" and message.peer is not None:
            return [(self._group_ranks[used.members[message.peer]], (*common, None))]
        return [
            (self._group_ranks[member], (*common, _terms(message, part.collective, peer)))
            for peer, member in enumerate(() if part in self._told else used.members)
        ]

    def _hear(self, activity: Activity, notice: _Notice) -> str:
        """Activate the part that a notice names, or else return the complaint."""
        message = self._arrivals.get((notice.channel, notice.ordinal))
        me = self._group.members[self._group.rank]
        if message is None or self._totals[message.kind, notice.channel] != notice.total:
            return _UNMATCHED.format(me)
        part = message.parts.get(notice.path)
        if part is None or (part.type != notice.type and _differ(part.type, notice.type)):
            return _MISMATCHED.format(_describe(notice.type), me)
        if _terms(message, part.collective, notice.rank, is_hearing=True) != notice.terms:
            return _MISCOUNTED.format(me)
        envelopes = {(message.peer, message.tag), (MPI.UNDEFINED, MPI.ANY_TAG)}
        if message.kind == "receive" and self._unseen & envelopes:
            return _UNSEEN.format(me)
        part.type = part.type or notice.type
        self._told.add(part)
        activity.fire(part.nodes[0])
        return ""

    def _blame(self, notice: _Notice, complaint: str) -> None:
        if not self._faults:
            wanted = notice.channel, notice.ordinal
            message = next(
                m for m, *place, _ in self._departures.values() if tuple(place) == wanted
            )
            self._faults.append(LostDerivative(located(complaint, message.site)))


def _terms(
    message: Message, collective: Collective | None, peer: int, is_hearing: bool = False
) -> Hashable:
    """What this rank and a peer must agree on in a collective: the call and their counts.

    The counts go each way between the two, in the order in which the rank that tells sees them.
    """
    if collective is None:
        return None
    row, root = collective.row, collective.root
    call = collective.kind, collective.op, root, message.tag
    if row.combines:
        return *call, collective.send
    rank = message.used.rank
    sent = received = 0
    if row.sends_on(rank, root) and row.receives_on(peer, root):
        sent = collective.send[peer if row.sends == "each" else 0]
    if row.sends_on(peer, root) and row.receives_on(rank, root):
        received = collective.receive[peer if row.receives == "each" else 0]
    return *call, (received, sent) if is_hearing else (sent, received)


def _differ(a: Type | None, b: Type | None) -> bool:
    return a is not None and b is not None and (math.prod(a[0]), a[1]) != (math.prod(b[0]), b[1])


def _describe(type: Type | None) -> str:
    if type is None:
        return "nothing"
    shape, dtype = type
    return f"{math.prod(shape)} x {dtype}" if shape else str(dtype)
