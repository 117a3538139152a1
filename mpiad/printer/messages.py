"""Finding out, before anything is printed, which wait ends which post and what envelope each
message has.

Where that can be known, the adjoint is plain mpi4py, and its posts are held to their channel's
order in the text. Otherwise `support.Requests` does as the runtime does.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mpiad import compat
from mpiad.errors import Site
from mpiad.printer.graph import Suite, Type, Value
from mpiad.printer.lower import arrays
from mpiad.printer.lower.lowering import Lowering
from mpiad.printer.lower.step import Step
from mpiad.printer.marks import Marked
from mpiad.rules import MODES, RULES, Communicator
from mpiad.runtime.group import Group, Label
from mpiad.runtime.mpi import MPI
from mpiad.transform.analysis.dataflow import equations

Role = Literal["send", "receive", "collective"]
POSTS: dict[str, Role] = {"isend": "send", "irecv": "receive", "icollective": "collective"}
WAITS: dict[str, Role] = {
    "wait_send": "send",
    "wait_recv": "receive",
    "wait_collective": "collective",
}


@dataclass(eq=False)
class Message:
    """One end of a message, or a share in a collective, in every iteration of the loops around it."""

    role: Role
    comm: Communicator
    site: Site  # Of its post.
    type: Type
    mode: str
    peer: int | Value = 0  # A value if it is computed.
    tag: int | Value = 0
    is_blocking: bool = False
    # The posts on its channel that overlap with it or with each other, in order. It is empty if
    # the adjoints cannot cross.
    channel: "list[Message]" = field(default_factory=list)
    waited: int = 0  # Its place among the waits.
    other_half: "Message | None" = None  # If the two are one `Sendrecv`.
    is_half: bool = False  # Of a line that is a `Sendrecv` on some ranks, but not on all.

    @property
    def bytes(self) -> int:
        return math.prod(self.type.shape) * self.type.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        return self.type.dtype.kind in "fc"

    @property
    def direction(self) -> str:
        """Where its peer is, if that is a neighbour in a chain or a ring."""
        if isinstance(self.peer, Value):
            return ""
        size, offset = len(self.comm.members), self.peer - self.comm.rank
        return (
            {1 - size: "right", size - 1: "left", 1: "right", -1: "left"}.get(offset, "")
            if offset
            else ""
        )


class Survey(NamedTuple):
    by_number: dict[int, Message]  # By those of the post and of the wait.
    has_blocking_collectives: bool  # They do not match nonblocking ones, so the ranks must agree.
    has_directions: bool  # Whether "left" and "right" make names that suit all ranks.


class _Unknown(Exception):
    """Only a run can tell."""


def survey(
    group: Group,
    marked: Marked,
    constants: Sequence[Any],
    labels: Mapping[Communicator, Label],
    is_recorded: bool,
) -> Survey | None:
    """Collective.

    None if any rank needs `support.Requests`, since its peers may then rely on sends not blocking.
    """
    pairing = _Pairing()
    with group.together():
        is_known = pairing.pair(marked, constants, is_recorded)
    if not all(group.gather(is_known)):
        return None
    messages = [
        message for message in dict.fromkeys(pairing.by_number.values()) if not is_void(message)
    ]
    try:
        if not is_recorded:  # A recording has the envelopes and lengths that really matched.
            _resolve_receives(group, messages, labels)
        pairing.hold()
    except _Unknown:
        is_known = False
    are_blocking = all(message.is_blocking for message in messages if message.role == "collective")
    pattern = tuple((m.role, m.site.line, m.direction) for m in messages if m.role != "collective")
    known, blocking, patterns = zip(*group.gather((is_known, are_blocking, pattern)))
    _split_uneven_exchanges(group, messages)
    return Survey(pairing.by_number, all(blocking), _are_directed(patterns)) if all(known) else None


def is_void(message: Message) -> bool:
    return message.role != "collective" and message.peer == MPI.PROC_NULL


class _Pairing:
    def __init__(self) -> None:
        self.by_number: dict[int, Message] = {}
        # An open one, a later one, and if in one block.
        self._overlaps: list[tuple[Message, Message, bool]] = []

    def pair(self, marked: Marked, constants: Sequence[Any], is_recorded: bool) -> bool:
        """Whether each post has its wait in the same block."""
        # The calls that the rules for these add have no numbers of their own.
        if any(
            isinstance(compat.structure(e), compat.CustomVjp | compat.LinearSolve)
            for e in equations(marked.program)
        ):
            return False
        lowering = Lowering(marked, _noted, is_recorded)
        leaves = [
            Value(aval.shape, aval.dtype)
            for aval in marked.program.in_avals[: -len(constants) or None]
        ]
        lowering.run(marked.program, [*leaves, *map(lowering.constant, constants)])
        try:
            self._visit(lowering.b.block, [])
        except _Unknown:
            return False
        return True

    def _visit(self, block: Suite, outer: list[Message]) -> None:
        open_: dict[Value, Message] = {}
        # Those of the latest posts and waits that come from one line, in order.
        recent: list[Message] = []
        for op in block.ops:
            for inner in op.blocks:
                self._visit(inner, [*outer, *open_.values()])
                recent = []
            if not isinstance(step := op.detail, Step):
                continue
            assert step.number is not None
            if op.rule in POSTS and (message := _posted(step, POSTS[op.rule])).mode != "buffered":
                self._overlaps += [
                    (other, message, other not in outer) for other in (*outer, *open_.values())
                ]
                open_[op.results[0]] = message
            elif op.rule in WAITS and op.args[1] in open_:
                message = open_.pop(op.args[1])
                message.waited = len(self.by_number)
            else:
                raise _Unknown
            self.by_number[step.number] = message
            if not is_void(message):
                recent = (
                    [*recent[-3:], message] if step.param("site")[:2] == message.site[:2] else []
                )
                _find_blocking_call(recent)
        if open_:
            raise _Unknown

    def hold(self) -> None:
        for first, second, is_in_one_block in self._overlaps:
            pairs = (first.peer, second.peer), (first.tag, second.tag)
            differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            if differ or (first.role, first.comm) != (second.role, second.comm) or is_void(first):
                continue
            for half in filter(None, (first, second, first.other_half, second.other_half)):
                half.other_half = None
            is_sure = all(a == b for a, b in pairs) and first.is_inexact and second.is_inexact
            if is_in_one_block and is_sure:
                first.channel = second.channel = first.channel or [first]
                if second not in first.channel:
                    first.channel.append(second)
                second.is_blocking = False
            elif not is_in_one_block or second.waited < first.waited:
                raise _Unknown


def _find_blocking_call(recent: Sequence[Message]) -> None:
    """In a jaxpr that is a post and its wait, or for a `Sendrecv` two posts and their waits."""
    match recent:
        case [*_, posted, waited] if posted is waited:
            waited.is_blocking = True
        case [receive, send, *waited] if waited == [receive, send] and (
            receive.role,
            send.role,
        ) == ("receive", "send"):
            is_one_call = (receive.comm, receive.site[:2], send.mode) == (
                send.comm,
                send.site[:2],
                "standard",
            )
            # Otherwise only one half has an adjoint.
            if is_one_call and receive.is_inexact == send.is_inexact:
                receive.other_half, send.other_half = send, receive


def _split_uneven_exchanges(group: Group, messages: Sequence[Message]) -> None:
    """Collective.

    At the end of a chain, a `Sendrecv` has one half. Its halves apart then make one text for all.
    """
    kinds = {(m.site[:2], bool(m.other_half)) for m in messages if m.role != "collective"}
    kinds = set().union(*group.gather(kinds))
    for message in messages:
        if {(message.site[:2], True), (message.site[:2], False)} <= kinds:
            message.is_half, message.other_half = (
                message.is_blocking or bool(message.other_half),
                None,
            )


def _noted(step: Step) -> list[Value]:
    rule = RULES[step.eqn.primitive].name
    return step.b.add("call", "", step.args, *step.types, rule=rule, detail=step)


def _posted(step: Step, role: Role) -> Message:
    _, data, *envelope, _ = step.args
    peer_and_tag = [arrays.as_number(x) if x.data is None else int(x.data) for x in envelope]
    mode = MODES[step.eqn.params.get("mode", MODES.index("standard"))]
    return Message(role, step.param("comm"), step.param("site"), data.type, mode, *peer_and_tag)  # type: ignore[arg-type]


def _resolve_receives(
    group: Group, messages: list[Message], labels: Mapping[Communicator, Label]
) -> None:
    """Collective.

    A receive is known if all the sends that it could match look alike, and fill it.
    """
    is_computed = any(
        isinstance(number, Value) for message in messages for number in (message.peer, message.tag)
    )
    mine = {
        (labels[m.comm], m.peer, m.comm.rank, m.tag, m.bytes) for m in messages if m.role == "send"
    }
    reports = group.gather(None if is_computed else mine)
    if None in reports:
        raise _Unknown
    sends = [send for theirs in reports for send in theirs or ()]
    for message in (message for message in messages if message.role == "receive"):
        found = {
            (source, tag, length)
            for label, dest, source, tag, length in sends
            if (label, dest) == (labels[message.comm], message.comm.rank)
            and message.peer in (source, MPI.ANY_SOURCE)
            and message.tag in (tag, MPI.ANY_TAG)
        }
        if [length for _, _, length in found] != [message.bytes]:
            raise _Unknown
        message.peer, message.tag, _ = found.pop()


def _are_directed(patterns: Iterable[tuple[tuple[Role, int, str], ...]]) -> bool:
    """The busiest ranks must agree on the directions if they make the same calls, or their texts
    would differ.
    """
    distinct = set(patterns)
    busiest = [pattern for pattern in distinct if len(pattern) == max(map(len, distinct))]
    calls = {tuple(call[:2] for call in pattern) for pattern in busiest}
    return len(calls) == len(busiest) and all(call[2] for pattern in distinct for call in pattern)
