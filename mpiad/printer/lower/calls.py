"""The MPI primitives as calls of mpi4py, for messages whose envelopes are known."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mpiad.mpi_table import MODES, POSTS, WAITS
from mpiad.printer import literals
from mpiad.printer.graph import OBJECT, SEED, GraphValue, Origin, Type
from mpiad.printer.lower import arrays
from mpiad.printer.lower.buffers import ARRIVAL, BRIEFLY, POSTING, UNCHANGED
from mpiad.printer.lower.step import LoweringStep
from mpiad.printer.messages import MessageSurvey, SurveyedMessage
from mpiad.printer.passive import NOBODY
from mpiad.request_model import AdjointOrder
from mpiad.rules import RULES, Collective, Communicator
from mpiad.runtime.mpi import MPI

Wait = Callable[
    [LoweringStep], GraphValue | None
]  # Emits a message's wait, and gives what arrived.

_ONE_NUMBER = Type((1,), np.dtype(float))  # Its collectives need no buffers.
_WAS_HELD = ". It was held until here, since messages match in posting order"


def collective_call(step: LoweringStep, x: str, y: str) -> tuple[str, str]:
    """The blocking method of a step's collective, and its arguments with buffers `x` and `y`."""
    call: Collective = step.param("collective")
    row = call.row
    width = math.prod(step.args[1].shape[1:])
    sent = [width * int(count) for count in call.send]
    received = [width * int(count) for count in call.receive]
    # No rank knows that all counts are equal unless it is given them all.
    variant = "" if row.shares_result and len(set(received)) <= 1 else row.packed_variant
    terms = {"buf": y, "sendbuf": x, "recvbuf": y, "recvcounts": str(sent)}
    terms["op"] = "" if call.op == "SUM" else f"MPI.{call.op}"
    terms["root"] = f"root={call.root}"
    if variant and row.sends == "each":
        terms["sendbuf"] = f"[{x}, {sent}]" if sent else "None"
    if variant and row.receives == "each":
        terms["recvbuf"] = f"[{y}, {received}]" if received else "None"
    method = row.method("blocking", variant)
    return method.name, ", ".join(terms[name] for name in method.parameters if terms[name])


def result_type(step: LoweringStep) -> Type:
    """The type of the result of the collective that this step posts."""
    x = step.args[1]
    return Type((int(sum(step.param("collective").receive)), *x.shape[1:]), x.dtype)


def starts_as_operand(step: LoweringStep) -> bool:
    """Whether a collective's result buffer starts as its operand, as on a broadcast's root."""
    call: Collective = step.param("collective")
    return call.row.has_one_buffer and call.root == step.param("comm").rank


def _result_name(step: LoweringStep) -> str:
    row = step.param("collective").row
    if row.combines:
        name = "reduced"
    elif (row.sends, row.receives) == ("one", "each"):
        name = "gathered"
    else:
        name = "received"
    return f"{name}_bar" if step.param("adjoint") else name


def _of_one_number(step: LoweringStep, method: str) -> tuple[str, list[GraphValue]] | None:
    """The lower-case call and its operands, for a sum of numbers or the adjoint of one."""
    call: Collective = step.param("collective")
    if result_type(step) != _ONE_NUMBER:
        return None
    if method == "Allreduce" and call.op == "SUM":
        return "allreduce({0})", [arrays.reshape(step.b, step.args[1], ())]
    if method != "Bcast" or not step.param("adjoint"):
        return None
    if not starts_as_operand(step):
        return f"bcast(0.0, root={call.root})", []
    share = arrays.reshape(step.b, step.args[1], ())
    if (seed := share.made_by(SEED)) and not seed.note:  # All ranks then have one statement.
        return f"bcast({seed.text}, root={call.root})", []
    return f"bcast({{0}}, root={call.root})", [share]


class _MpiCall(NamedTuple):
    method: str  # The blocking one.
    terms: str
    args: list[GraphValue]
    receives: bool = False  # Into the first argument.


class Calls:
    """Lowers the posts and waits of both sweeps, in the order in which they run.

    A post emits its call, and leaves a function that emits the matching wait.
    """

    def __init__(self, survey: MessageSurvey, comms: Mapping[Communicator, str]) -> None:
        self._survey, self._comms = survey, comms
        # By the message, and whether it is the adjoint.
        self._open: dict[tuple[SurveyedMessage, bool], Wait] = {}
        self._envelopes: dict[SurveyedMessage, list[GraphValue]] = {}
        # The order of each channel's adjoints, by the channel's first post.
        self._orders: dict[SurveyedMessage, AdjointOrder[SurveyedMessage]] = {}
        self._held: dict[SurveyedMessage, tuple[LoweringStep, Origin]] = {}
        self._collectives: dict[SurveyedMessage, str] = {}
        self._peers: dict[SurveyedMessage, str] = {}

    def lower(self, step: LoweringStep) -> Sequence[GraphValue]:
        """Emit a post or a wait, and return the equation's results.

        Requests are numbers in a jaxpr. Those are dead here, where each request has a variable.
        """
        b = step.b
        name = RULES[step.eqn.primitive].name
        message = self._survey.by_number.get(-1 if step.number is None else step.number)
        if message and message.is_only_tested and step.param("adjoint"):
            message = None
        if name in POSTS:
            if message and not message.is_hidden:
                self._post_in_turn(message, step)
            return [b.constant(0, np.int32)]
        if message is None or message.is_hidden:  # Also None in a branch that is never taken.
            envelope = [b.constant(number, np.int32) for number in (MPI.PROC_NULL, 0, 0)]
            old = []
            if WAITS.get(name) != "send":
                old = [step.args[2] if WAITS.get(name) == "receive" else b.filled(0, step.type)]
            return [*old, *envelope][: len(step.types)]
        wait = self._open.pop((message, step.param("adjoint")))
        arrived = wait(step)
        envelope = self._envelopes[message]
        if arrived is None:
            return envelope
        if message.is_void:
            both = [arrived, arrays.reshape(b, step.args[2], arrived.shape)]
            (arrived,) = b.add("view", "{0}", both, arrived.type, rule=UNCHANGED)
        data = arrays.reshape(b, arrived, step.type.shape)
        if WAITS[name] == "collective":
            return [data]
        count = 0 if message.is_void else math.prod(message.type.shape)
        return [data, *envelope, b.constant(count, np.int32)]

    def _post_in_turn(self, message: SurveyedMessage, step: LoweringStep) -> None:
        """Emit a post, unless it is an adjoint that must be held, and then those that it frees."""
        is_adjoint = step.param("adjoint")
        if not is_adjoint or not message.channel:
            self._open[message, is_adjoint] = self._post(message, step, "")
            return
        first = message.channel[0]
        if first not in self._orders:
            self._orders[first] = AdjointOrder(dict.fromkeys(message.channel, first))
        self._held[message] = step, step.b.origin
        for released in self._orders[first].release(message):
            its_step, origin = self._held.pop(released)
            with step.b.at(origin):
                why = "" if released is message else _WAS_HELD
                self._open[released, True] = self._post(released, its_step, why)
            if released is first:  # The same block may be lowered again.
                del self._orders[first]

    def _post(self, message: SurveyedMessage, step: LoweringStep, why: str) -> Wait:
        """Emit a post, whose comment ends in `why`.

        In both sweeps an exchange posts its receive first, and waits for that first. So the receive
        can be left until the send has been emitted.
        """
        b = step.b
        role = POSTS[RULES[step.eqn.primitive].name]
        given = zip((message.peer, message.tag), step.args[2:4] if role != "collective" else [])
        self._envelopes[message] = [
            b.constant(n, np.int32) if isinstance(n, int) else value for n, value in given
        ]
        if role != "collective" and isinstance(message.peer, int):
            envelope = self._envelopes[message]
            envelope[0] = b.spelled(envelope[0], self._peer(message, message.peer, step))
        if role == "collective":
            return self._collective(message, step, why)
        if message.other_half and role == "receive":
            return _nothing
        if message.other_half:
            return self._sendrecv(message, message.other_half, step)
        if role == "send":
            return self._send(message, step, why)
        if message.is_half:
            return lambda waiting: self._receive(message, step, why)(waiting)
        return self._receive(message, step, why)

    def _peer(self, message: SurveyedMessage, peer: int, step: LoweringStep) -> str:
        """The user's expression for the peer, which the adjoint takes from the message's post."""
        statement = step.b.origin.place
        if message not in self._peers and statement and step.passive:
            keyword = "dest" if message.role == "send" else "source"
            self._peers[message] = step.passive.peer(statement, keyword, peer)
        return self._peers.get(message, NOBODY if message.is_void else "")

    def _send(self, message: SurveyedMessage, step: LoweringStep, why: str) -> Wait:
        method = "Ssend" if MODES[step.param("mode")] == "synchronous" else "Send"
        is_blocking = message.is_blocking and not message.is_half
        x = _contiguous(step, is_brief=is_blocking)
        terms = f"{_spec(x, 0)}, dest={{1}}, tag={{2}}"
        call = _MpiCall(method, terms, [x, *self._envelope(message)])
        note = self._note(message, step, "send") + why
        if is_blocking:
            return self._start(message, step, call, note)
        side = self._side(message)
        return self._start(message, step, call, note, f"send_{side}" if side else "sending")

    def _receive(self, message: SurveyedMessage, step: LoweringStep, why: str) -> Wait:
        y = self._inbox(message, step, self._note(message, step, "receive") + why)
        terms = f"{_spec(y, 0)}, source={{1}}, tag={{2}}"
        call = _MpiCall("Recv", terms, [y, *self._envelope(message)], receives=True)
        if message.is_blocking or message.is_half:
            return self._start(message, step, call)
        side = self._side(message)
        return self._start(message, step, call, request=f"receive_{side}" if side else "receiving")

    def _sendrecv(self, out: SurveyedMessage, back: SurveyedMessage, step: LoweringStep) -> Wait:
        y = self._inbox(back, step, ", goes the other way" if step.param("adjoint") else "")
        x = _contiguous(step, is_brief=True)
        terms = f"{_spec(x, 1)}, dest={{2}}, sendtag={{3}}, "
        terms += f"recvbuf={_spec(y, 0)}, source={{4}}, recvtag={{5}}"
        args = [y, x, *self._envelope(out), *self._envelope(back)]
        call = _MpiCall("Sendrecv", terms, args, receives=True)
        self._open[back, step.param("adjoint")] = self._start(back, step, call)
        return _nothing

    def _collective(self, message: SurveyedMessage, step: LoweringStep, why: str) -> Wait:
        method, terms = collective_call(step, "{1}", "{0}")
        self._collectives.setdefault(message, method.removesuffix("v"))
        note = self._note(message, step, method.removesuffix("v")) + why
        name = _result_name(step)
        if self._is_blocking(message) and (pickled := _of_one_number(step, method)):
            text, shares = f"{self._comms[message.comm]}.{pickled[0]}", pickled[1]
            (number,) = step.b.effect(text, shares, _ONE_NUMBER._replace(shape=()), note=note)
            number.hint = name
            return lambda _: number
        if starts_as_operand(step):
            args = [_contiguous(step, note)]
            args[0].name = name
        else:
            operands = [_contiguous(step)] if "{1}" in terms else []
            type = result_type(step)
            args = [_buffer(step, literals.making("empty", type), type, name, note), *operands]
            for operand in operands:
                operand.hint = "share"
        request = "" if self._is_blocking(message) else "request"
        return self._start(message, step, _MpiCall(method, terms, args, receives=True), "", request)

    def _start(
        self,
        message: SurveyedMessage,
        step: LoweringStep,
        call: _MpiCall,
        note: str = "",
        request: str = "",
    ) -> Wait:
        """Emit a call. It blocks unless there is a name for its `request`."""
        comm = self._comms[message.comm]
        if not request:
            text = f"{comm}.{call.method}({call.terms})"
            arrived = _completed(step, text, call.args, call.receives, note)
            return lambda _: arrived
        text = f"{comm}.I{call.method.lower()}({call.terms})"
        rule = POSTING if message.role != "collective" and call.receives else ""
        (started,) = step.b.add(
            "call", text, call.args, OBJECT, rule=rule, has_effect=True, note=note
        )
        started.name = request
        is_noted = step.param("adjoint") and not message.is_half
        note = f", {self._described(message, is_short=True)}, becomes a wait" if is_noted else ""
        buffer = call.args[:1] if call.receives else []
        # The request of a reduction does not keep its operand alive, so a variable must until the
        # wait.
        held = [*buffer, started, *(call.args[1:] if message.role == "collective" else [])]
        return lambda step: _completed(step, f"{{{len(buffer)}}}.Wait()", held, call.receives, note)

    def _inbox(self, message: SurveyedMessage, step: LoweringStep, note: str) -> GraphValue:
        """A receive's buffer. It starts as zeros, which is what PROC_NULL sends as an adjoint."""
        name = f"from_{side}" if (side := self._side(message)) else "received"
        type = Type(message.type.shape or (1,), message.type.dtype)
        return _buffer(step, literals.making("zeros", type), type, name, note)

    def _envelope(self, message: SurveyedMessage) -> list[GraphValue]:
        return list(map(arrays.as_number, self._envelopes[message]))

    def _side(self, message: SurveyedMessage) -> str:
        """The user's name for the peer, or else the direction in which it lies, or nothing."""
        if (peer := self._peers.get(message, "")).isidentifier():
            return peer
        return message.direction if self._survey.has_directions else ""

    def _is_blocking(self, message: SurveyedMessage) -> bool:
        """Whether the program's own call counts as a blocking one."""
        if message.role == "collective":
            return message.is_blocking and self._survey.has_blocking_collectives
        return message.is_blocking or message.is_half

    def _described(self, message: SurveyedMessage, is_short: bool = False) -> str:
        if message.role == "collective":
            return _with_article(self._collectives[message])
        link = "with" if message.role == "send" or is_short else "that matched"
        return f"a {message.role} {link} {_tag(message)}"

    def _note(self, message: SurveyedMessage, step: LoweringStep, became: str) -> str:
        if not step.param("adjoint"):
            return ""
        completed = "" if self._is_blocking(message) else "which completed "
        return f", {completed}{self._described(message)}, becomes {_with_article(became)}"


def _nothing(step: LoweringStep) -> None:
    """The wait for what is complete already."""


def _completed(
    step: LoweringStep, text: str, args: list[GraphValue], receives: bool, note: str
) -> GraphValue | None:
    """Emit a call that ends a message. If it `receives`, return its first argument as filled."""
    if not receives:
        step.b.effect(text, args, note=note)
        return None
    (arrived,) = step.b.add(
        "update", text, args, args[0].type, rule=ARRIVAL, has_effect=True, note=note
    )
    arrived.hint = args[0].label
    return arrived


def _contiguous(step: LoweringStep, note: str = "", is_brief: bool = False) -> GraphValue:
    """What the step sends, in memory that nothing else holds. A blocking call's `is_brief`."""
    data = arrays.reshape(step.b, step.args[1], step.args[1].shape or (1,))
    is_for_a_peer = POSTS[RULES[step.eqn.primitive].name] == "send"
    if (flattening := data.made_by("reshape")) and is_for_a_peer and flattening.args[0].shape:
        data = flattening.args[0]  # A message has no shape.
    fields = {"rule": "contiguous", "detail": BRIEFLY if is_brief else None, "note": note}
    return step.b.add("compute", "{0}", [data], data.type, **fields)[0]


def _buffer(step: LoweringStep, text: str, type: Type, name: str, note: str) -> GraphValue:
    (buffer,) = step.b.add("compute", text, [], type, rule="allocation", note=note)
    buffer.hint = name
    return buffer


def _spec(x: GraphValue, position: int) -> str:
    """The text of a buffer. Not every MPI has a datatype for float16, so that goes as bytes."""
    return f"[{{{position}}}, MPI.BYTE]" if x.dtype == np.float16 else f"{{{position}}}"


def _tag(message: SurveyedMessage) -> str:
    return f"tag {message.tag}" if isinstance(message.tag, int) else "a tag that varies"


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'AE' else 'a'} {noun}"
