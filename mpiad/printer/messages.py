"""Finding out, before anything is printed, which wait ends which post, and with what envelope.

If all that can be known on every rank, the adjoint is printed as plain mpi4py (`lower/calls.py`),
and adjoints that could cross are put in their channel's order in the text. Otherwise the printed
module keeps a table of requests as it runs (`lower/requests.py`).

The survey lowers the forward program once, and in the result it

1. pairs each post with a wait in the same suite;
2. resolves each receive against the sends of all ranks, unless a recording has done so;
3. hides the messages to and from PROC_NULL, except those that are real on another rank;
4. finds the pairs that are one blocking call;
5. gathers the posts that are open together on one channel;
6. finds the collectives of a recording that only its tests need, which get no adjoint.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpiad import compat
from mpiad.errors import Site
from mpiad.mpi_table import MODES, POSTS, WAITS, Role
from mpiad.printer import graph
from mpiad.printer.graph import GraphValue, Suite, Type
from mpiad.printer.lower import arrays
from mpiad.printer.lower.lowering import Lowering
from mpiad.printer.lower.step import LoweringStep
from mpiad.printer.marks import Marked
from mpiad.rules import RULES, Communicator
from mpiad.runtime.group import Group, Label
from mpiad.runtime.mpi import MPI
from mpiad.transform.analysis.dataflow import equations


@dataclass(eq=False)
class SurveyedMessage:
    """One end of a message, or a share in a collective, in all iterations of its loops."""

    role: Role
    comm: Communicator
    site: Site  # Of its post.
    type: Type
    mode: str
    peer: int | GraphValue = 0  # A value if it is computed.
    tag: int | GraphValue = 0
    is_blocking: bool = False
    # The posts on its channel that overlap with it or with each other, in order. It is empty if
    # the adjoints cannot cross.
    channel: "list[SurveyedMessage]" = field(default_factory=list)
    waited: int = 0  # Its place among the waits.
    other_half: "SurveyedMessage | None" = None  # If the two are one `Sendrecv`.
    is_half: bool = False  # Of a line that is a `Sendrecv` on some ranks, but not on all.
    # For a message to or from PROC_NULL, the direction that it has where it is real, if anywhere.
    twin_direction: str | None = None
    is_only_tested: bool = False  # Whether no rank's result or message depends on what it gives.

    @property
    def is_void(self) -> bool:
        """Whether it is to or from PROC_NULL."""
        return self.role != "collective" and self.peer == MPI.PROC_NULL

    @property
    def is_hidden(self) -> bool:
        """Whether the text leaves it out. One that other ranks have is printed for all alike."""
        return self.is_void and self.twin_direction is None

    @property
    def bytes(self) -> int:
        return math.prod(self.type.shape) * self.type.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        return self.type.dtype.kind in "fc"

    @property
    def direction(self) -> str:
        """The side of a peer that is a neighbour in a chain or a ring: "left" or "right"."""
        if isinstance(self.peer, GraphValue):
            return ""
        if self.is_void:
            return self.twin_direction or ""
        size = len(self.comm.members)
        offset = self.peer - self.comm.rank
        directions = {1 - size: "right", size - 1: "left", 1: "right", -1: "left", 0: ""}
        return directions.get(offset, "")


class MessageSurvey(NamedTuple):
    by_number: dict[int, SurveyedMessage]  # By the numbers of the post and of the wait.
    has_blocking_collectives: bool  # They do not match nonblocking ones, so the ranks must agree.
    has_directions: bool  # Whether "left" and "right" make names that suit all ranks.

    @property
    def only_tested(self) -> set[int]:
        """The numbers of the posts and waits of the collectives that need no adjoint."""
        return {number for number, message in self.by_number.items() if message.is_only_tested}


class _NeedsRun(Exception):
    """The messages cannot be paired before the program runs."""


def survey(
    group: Group,
    marked: Marked,
    constants: Sequence[np.ndarray],
    labels: Mapping[Communicator, Label],
    is_recorded: bool,
) -> MessageSurvey | None:
    """Describe the program's messages, together with the other ranks of the group.

    The result is None on all ranks if any needs a table of requests, since the peers of that rank
    may then rely on sends not blocking.
    """
    pairing = _Pairing()
    with group.together():
        is_known = pairing.pair(marked, constants, is_recorded)
    if not all(group.gather(is_known)):
        return None
    messages = list(dict.fromkeys(pairing.by_number.values()))
    try:
        if not is_recorded:  # A recording has the envelopes and lengths that really matched.
            _resolve_receives(group, [m for m in messages if not m.is_void], labels)
    except _NeedsRun:
        is_known = False
    _find_twins(group, messages)
    messages = [message for message in messages if not message.is_hidden]
    pairing.find_blocking_calls()
    try:
        pairing.find_channels()
    except _NeedsRun:
        is_known = False
    are_blocking = all(message.is_blocking for message in messages if message.role == "collective")
    pattern = tuple((m.role, m.site.line, m.direction) for m in messages if m.role != "collective")
    known, blocking, patterns = zip(*group.gather((is_known, are_blocking, pattern)))
    _split_uneven_exchanges(group, messages)
    if not all(known):
        return None
    if is_recorded:
        _find_only_tested(group, pairing, labels)
    return MessageSurvey(pairing.by_number, all(blocking), _are_directed(patterns))


def _find_only_tested(
    group: Group, pairing: "_Pairing", labels: Mapping[Communicator, Label]
) -> None:
    """Mark the collectives whose results go only into tests, such as a solver's residual.

    All ranks must leave out the same adjoints. So this takes a program in which each has the same
    collectives in the same loops, and a place in that list stands for one call.
    """
    waits = [
        (op, around, message)
        for op, around in graph.walk(pairing.block)
        if op.rule in WAITS
        and (message := pairing.by_number[op.detail.number]).role == "collective"
    ]
    layout = [([op.text for op in around], labels[m.comm]) for _, around, m in waits]
    is_plain = all(op.kind == "loop" for _, around, _ in waits for op in around)
    is_plain &= all(message.is_blocking for _, _, message in waits)
    graph.prune(pairing.block)
    left = {op for op, _ in graph.walk(pairing.block)}
    are_needed = [op in left or not is_plain for op, _, _ in waits]
    layouts, needs = zip(*group.gather((layout, are_needed)))
    if all(theirs == layout for theirs in layouts):
        for (_, _, message), *by_rank in zip(waits, *needs):
            message.is_only_tested = not any(by_rank)


def _find_twins(group: Group, messages: Sequence[SurveyedMessage]) -> None:
    """Give each void message the tag and direction of the same call where that is real."""
    counts = Counter[Hashable]()
    turns: dict[SurveyedMessage, Hashable] = {}
    for message in messages:
        counts[key := (message.site[:2], message.role)] += 1
        turns[message] = key, counts[key]
    mine = {
        turns[m]: (m.tag if isinstance(m.tag, int) else None, m.direction)
        for m in messages
        if m.role != "collective" and not m.is_void
    }
    twins = {turn: twin for theirs in group.gather(mine) for turn, twin in theirs.items()}
    for message in messages:
        if message.is_void and turns[message] in twins:
            tag, message.twin_direction = twins[turns[message]]
            message.tag = message.tag if tag is None else tag


class _Pairing:
    def __init__(self) -> None:
        self.by_number: dict[int, SurveyedMessage] = {}
        self.block = Suite()  # The program. Only its posts and its results have an effect.
        # A message, one that is posted while it is open, and whether both are in one suite.
        self._overlaps: list[tuple[SurveyedMessage, SurveyedMessage, bool]] = []
        # For each stretch without a loop or a branch, the message of each post and wait in order,
        # and whether that is on the line of the post.
        self._stretches: list[list[tuple[SurveyedMessage, bool]]] = []

    def pair(self, marked: Marked, constants: Sequence[np.ndarray], is_recorded: bool) -> bool:
        """Pair posts with waits, and return whether each post has its wait in the same suite."""
        # The calls that the rules for these add have no numbers of their own.
        structures = map(compat.structure, equations(marked.program))
        if any(isinstance(found, compat.CustomVjp | compat.LinearSolve) for found in structures):
            return False
        lowering = Lowering(marked, _noted, is_recorded)
        avals = marked.program.in_avals[: -len(constants) or None]
        leaves = [GraphValue(aval.shape, aval.dtype) for aval in avals]
        results = lowering.run(marked.program, [*leaves, *map(lowering.constant, constants)])
        lowering.b.effect("", results)
        self.block = lowering.b.block
        try:
            self._visit(self.block, [])
        except _NeedsRun:
            return False
        return True

    def _visit(self, block: Suite, outer: list[SurveyedMessage]) -> None:
        open_: dict[GraphValue, SurveyedMessage] = {}
        stretch: list[tuple[SurveyedMessage, bool]] = []
        self._stretches.append(stretch)
        for op in block.ops:
            for inner in op.blocks:
                self._visit(inner, [*outer, *open_.values()])
                self._stretches.append(stretch := [])
            if not isinstance(step := op.detail, LoweringStep):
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
                raise _NeedsRun
            self.by_number[step.number] = message
            stretch.append((message, step.param("site")[:2] == message.site[:2]))
        if open_:
            raise _NeedsRun

    def find_blocking_calls(self) -> None:
        for stretch in self._stretches:
            # The messages of the latest posts and waits that come from one line, in order.
            recent: list[SurveyedMessage] = []
            for message, is_on_line_of_post in stretch:
                if not message.is_hidden:
                    recent = [*recent[-3:], message] if is_on_line_of_post else []
                    _find_blocking_call(recent)

    def find_channels(self) -> None:
        """Note which open messages share a channel, so that their adjoints may have to be held.

        Raises `_NeedsRun` if two may share one and might cross, and the text cannot settle it.
        """
        for first, second, is_in_one_suite in self._overlaps:
            pairs = (first.peer, second.peer), (first.tag, second.tag)
            differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
            differ |= first.is_void or second.is_void
            if differ or (first.role, first.comm) != (second.role, second.comm):
                continue
            for half in filter(None, (first, second, first.other_half, second.other_half)):
                half.other_half = None
            is_sure = all(a == b for a, b in pairs) and first.is_inexact and second.is_inexact
            if is_in_one_suite and is_sure:
                first.channel = second.channel = first.channel or [first]
                if second not in first.channel:
                    first.channel.append(second)
                second.is_blocking = False
            elif not is_in_one_suite or second.waited < first.waited:
                raise _NeedsRun


def _find_blocking_call(recent: Sequence[SurveyedMessage]) -> None:
    """Mark the last messages if their posts and waits are those of one blocking call.

    In a jaxpr such a call is a post and its wait, or for a `Sendrecv` two posts and their waits.
    """
    match recent:
        case [*_, posted, waited] if posted is waited:
            waited.is_blocking = True
        case [receive, send, *waited] if waited == [receive, send]:
            is_sendrecv = (
                (receive.role, send.role, send.mode) == ("receive", "send", "standard")
                and receive.comm == send.comm
                and receive.site[:2] == send.site[:2]
            )
            # If the dtypes differ in that, only one half has an adjoint.
            if is_sendrecv and receive.is_inexact == send.is_inexact:
                receive.other_half = send
                send.other_half = receive


def _split_uneven_exchanges(group: Group, messages: Sequence[SurveyedMessage]) -> None:
    """Split a `Sendrecv` on all ranks of the group if on some it has only one half.

    That is so if the ends of a chain make other calls. With the halves apart, one text serves all
    ranks.
    """
    kinds = {(m.site[:2], bool(m.other_half)) for m in messages if m.role != "collective"}
    kinds = set().union(*group.gather(kinds))
    for message in messages:
        if {(message.site[:2], True), (message.site[:2], False)} <= kinds:
            message.is_half = message.is_blocking or bool(message.other_half)
            message.other_half = None


def _noted(step: LoweringStep) -> list[GraphValue]:
    """Lower an MPI primitive to an operation that only keeps its step."""
    rule = RULES[step.eqn.primitive].name
    fields = {"rule": rule, "detail": step, "has_effect": rule in POSTS}
    return step.b.add("call", "", step.args, *step.types, **fields)


def _posted(step: LoweringStep, role: Role) -> SurveyedMessage:
    _, data, *envelope, _ = step.args
    mode = MODES[step.eqn.params.get("mode", MODES.index("standard"))]
    message = SurveyedMessage(role, step.param("comm"), step.param("site"), data.type, mode)
    if envelope:
        message.peer, message.tag = map(_number, envelope)
    return message


def _number(x: GraphValue) -> int | GraphValue:
    return arrays.as_number(x) if x.data is None else int(x.data)


def _resolve_receives(
    group: Group, messages: list[SurveyedMessage], labels: Mapping[Communicator, Label]
) -> None:
    """Replace wildcards by what they will match, together with the other ranks of the group.

    A receive is known if all the sends that it could match look alike, and fill it.
    """
    is_computed = any(
        isinstance(number, GraphValue)
        for message in messages
        for number in (message.peer, message.tag)
    )
    mine = {
        (labels[m.comm], m.peer, m.comm.rank, m.tag, m.bytes) for m in messages if m.role == "send"
    }
    reports = group.gather(None if is_computed else mine)
    if None in reports:
        raise _NeedsRun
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
            raise _NeedsRun
        message.peer, message.tag, _ = found.pop()


def _are_directed(patterns: Iterable[tuple[tuple[Role, int, str], ...]]) -> bool:
    """Whether names such as `from_left` suit all ranks, given each one's calls and directions.

    Every peer must be a neighbour. The busiest ranks must also agree on the directions if they make
    the same calls, or their texts would differ.
    """
    distinct = set(patterns)
    busiest = [pattern for pattern in distinct if len(pattern) == max(map(len, distinct))]
    calls = {tuple(call[:2] for call in pattern) for pattern in busiest}
    return len(calls) == len(busiest) and all(call[2] for pattern in distinct for call in pattern)
