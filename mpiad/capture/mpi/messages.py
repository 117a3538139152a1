"""The log of a rank's communication, and the nodes that replay it.

A receiver cannot tell whether a message is active. So every inexact one is recorded as if it were,
and `linking` decides once the ranks have compared their logs.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mpiad import rules
from mpiad.capture.mpi.comms import Comms, UsedComm
from mpiad.capture.mpi.transit import Transit, Transits
from mpiad.errors import Site
from mpiad.mpi_table import Role
from mpiad.runtime import backend, watchdog
from mpiad.runtime.arrivals import Operand
from mpiad.runtime.mpi import MPI
from mpiad.trace import regions, tape_ops
from mpiad.trace.tape import Node, Op, Tape, Type, Value

HANDLE: Type = ((), np.dtype(np.int32))
# For the messages that stand for a lower-case collective. No message can have it, and `linking`
# picks the real one.
COLLECTIVE_TAG = -(1 << 30)

# A longer message is replayed in parts of so many bytes. With a few tangents or a batch beside it,
# each is then still below the 2 GiB that every MPI can count.
LARGEST_PART = 1 << 27
# Each MPI call moves the log's time on by so much. Within one round, the program's loads from a
# window come first, and then its stores, the call's own accesses and its synchronisation.
TIMES_A_CALL = 4
STORES, ACCESSES, SYNCHRONISES = 1, 2, 3

START = "Start"  # What each start of a persistent request counts as, also if Startall makes it.

# The name of one of mpi4py's methods, and how many calls of it have come before.
NumberedCall = tuple[str, int]

_op = functools.lru_cache(maxsize=1024)(Op.of)

# Called with the status and, for a pickled receive, the object.
Completion = Callable[[MPI.Status, object], None]


@dataclass(eq=False)
class MessagePart:
    """One array or number in a message. Its first node is active if any rank's is."""

    # For a collective, only the dtype counts. None where this rank cannot know it.
    type: Type | None
    nodes: list[Node]
    collective: rules.Collective | None = None
    operand: Operand | None = None  # A collective's, if the program itself has sent it.


@dataclass(eq=False)
class Message:
    """One end of a message, or one rank's share in a collective."""

    kind: Role
    used: UsedComm
    site: Site
    peer: int | None = None  # None until a receive has completed.
    tag: int = 0  # For a collective, the number of its persistent request, if it has one.
    parts: dict[Hashable, MessagePart] = field(
        default_factory=dict
    )  # By their paths in a pickled object.
    place: list[Node] = field(default_factory=list)  # On the tape, for a receive's posts.
    transit: Transit | Transits | None = None  # For a nonblocking collective.
    # From the back end, once it is posted. Its replay and its adjoint carry it, unless it is zero.
    id: int | None = None
    time: int = 0  # The log's, at a send's post or a receive's completion.
    call: NumberedCall | None = None  # That which has posted it, if a plain run would show as much.


@dataclass(eq=False)
class VoidMessage:
    """A message to or from PROC_NULL. Only a recording that is to be printed logs those."""

    kind: Role
    used: UsedComm
    site: Site
    position: int  # How many other messages were posted before it.
    nodes: list[Node] = field(default_factory=list)  # Its post and its wait, once it has both.
    is_kept: bool = False


@dataclass(eq=False)
class Sync:
    """One rank's part in a synchronisation, which orders the accesses to windows and files.

    All that its `senders` did before they released it comes before all that this rank does once it
    has acquired it.
    """

    channel: Hashable  # The same on all its ranks.
    released: int | None = None  # In the log's time, as is `acquired`.
    acquired: int | None = None
    senders: tuple[int, ...] = ()  # As the world numbers them.
    # For a lock, whose earlier holders are its senders: a moment at which this rank held it.
    held_at: float | None = None
    is_exclusive: bool = False


class Log:
    """All that a recording knows of this rank's communication.

    A send's post goes on the tape at once. A receive's nodes depend on what arrives, so its post
    only keeps a place on the tape, which its completion fills.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.messages: list[Message] = []  # In the order of their posts.
        self.voids: list[VoidMessage] = []
        self.comms = Comms()
        self.requests: dict[int, tuple[MPI.Request, Completion]] = {}  # Those that are open.
        # The call that made each request, for the watchdog to name.
        self.posts: dict[int, tuple[Any, ...]] = {}
        # The persistent requests, each with what records a start of it.
        self.persistent: dict[int, tuple[MPI.Prequest, Callable[..., Completion]]] = {}
        # What a matched probe took off its channel.
        self.matched: dict[int, tuple[MPI.Message, Message]] = {}
        self.unwaited: list[MPI.Request] = []  # Sends that mpiad made for the program.
        # The positions that derived datatypes select.
        self.datatypes: dict[Hashable, np.ndarray | None] = {}
        # Active if any rank has saved active data.
        self.saved = tape.add(Op(tape_ops.dependence), [], HANDLE)
        # Likewise, if it has written active data to a window or through MPI-IO.
        self.exposed = tape.add(Op(tape_ops.dependence), [], HANDLE)
        # Likewise, for each file or text that one rank wrote and another read.
        self.shared: list[Node] = []
        self.time = 0
        self.syncs: list[Sync] = []  # Those other than point-to-point messages.
        # Each stands for elements that were touched before their receive's wait, or that a read of
        # a window or a file cannot account for.
        self.races: list[Node] = []
        # For each start of a persistent request of unknown origin, what it matched.
        self.unseen: list[MPI.Status] = []
        self.streak: watchdog.PollingStreak | None = None  # If the last call was a test or a probe.
        self.calls = Counter[str]()  # Of the communicators' methods, and of `START`.
        self.call: NumberedCall | None = None  # That which is being made.
        self._exposed: dict[Value, None] = {}

    def begin_call(self, name: str) -> None:
        """Count a call, whose messages come next. Its handler ends it by resetting `call`."""
        number = self.calls[name]
        self.call, self.calls[name] = (name, number), number + 1

    def nodes(self) -> set[Node]:
        """The posts and waits of all messages."""
        return {
            node
            for message in self.messages
            for part in message.parts.values()
            for node in part.nodes
        } | {node for void in self.voids if void.is_kept for node in void.nodes}

    def post_nodes(self) -> set[Node]:
        return {part.nodes[0] for message in self.messages for part in message.parts.values()}

    def keep(self, request: MPI.Request, complete: Completion) -> MPI.Request:
        """Have `complete` called when the program completes the request, which is returned."""
        self.identify()  # One call may start several requests.
        self.requests[id(request)] = request, complete
        return request

    def expose(self, causes: Iterable[Value]) -> None:
        """Note that a window or a file holds data that depends on these values."""
        self._exposed |= dict.fromkeys(causes)

    def pooled(self) -> list[Node]:
        """The nodes that are active on every rank if they are on any."""
        self.exposed.inputs = list(self._exposed)
        return [self.saved, self.exposed, *self.shared]

    def close(self) -> None:
        for request in self.unwaited:
            backend.current.wait(request, "the receive of an Isendrecv's message")
        self.comms.close()

    def post_send(
        self,
        comm: MPI.Comm | UsedComm,
        dest: int,
        tag: int,
        payloads: Mapping[Any, Value],
        mode: str = "standard",
    ) -> Message:
        message = self._add("send", comm, tag=int(tag))
        message.peer = message.used.first_peer + int(dest)
        for path, payload in payloads.items():
            if payload.data is None:
                envelope = self.tape.integers((message.peer, int(tag)))
                for key, chunk in self._chunks(path, payload):
                    post = self.tape.add(_op(_isend, mode=mode), (chunk, envelope), HANDLE)
                    message.parts[key] = MessagePart(chunk.type, [post])
        return message

    def _chunks(self, path: Hashable, payload: Value) -> Iterator[tuple[Hashable, Value]]:
        """A payload as the parts in which it is replayed, each with its key."""
        shape, dtype = payload.type
        size = math.prod(shape)
        if size * dtype.itemsize <= LARGEST_PART:
            yield path, payload
            return
        for part in _parts(size, dtype):
            lengths = (part.stop - part.start,)
            region = regions.resolve((size,), part.start, lengths, (1,))
            assert region
            operands = payload, self.tape.integers(region.starts)
            yield (path, part.start), self.tape.emit(region.read, operands, (lengths, dtype))

    def complete_send(self, message: Message) -> None:
        for part in message.parts.values():
            part.nodes.append(self.tape.add(_op(_wait_send), part.nodes[0].outputs))

    def cancel_send(self, message: Message) -> None:
        for part in message.parts.values():
            part.nodes[0].op = Op(tape_ops.dependence)
        message.peer, message.parts = None, {}

    def post_receive(self, comm: MPI.Comm | UsedComm) -> Message:
        message = self._add("receive", comm)
        self.tape.entries.append(message.place)
        return message

    def complete_receive(
        self, message: Message, source: int, tag: int, arrived: Mapping[Any, ArrayLike]
    ) -> list[Value]:
        """Record what arrived, by its paths, and return a value for each part.

        The replay is pinned to the source and the tag that really matched.
        """
        source += message.used.first_peer
        message.peer, message.tag, message.time = source, tag, self.time
        envelope = self.tape.integers((source, tag))
        values: list[Value] = []
        for path, real in arrived.items():
            data = np.array(real, order="C")
            if data.nbytes <= LARGEST_PART:
                values.append(self._receive_part(message, envelope, path, data))
                continue
            flat = data.ravel()
            chunks = [
                self._receive_part(message, envelope, (path, part.start), flat[part])
                for part in _parts(flat.size, flat.dtype)
            ]
            joined = self.tape.emit(Op(tape_ops.join), chunks, (flat.shape, flat.dtype))
            reshape = Op.of(tape_ops.reshape, shape=data.shape)
            values.append(self.tape.emit(reshape, (joined,), (data.shape, data.dtype)))
        return values

    def _receive_part(
        self, message: Message, envelope: Value, key: Hashable, data: np.ndarray
    ) -> Value:
        post = Node(_op(_irecv), (envelope,), (Value(HANDLE),), message.site)
        type = data.shape, data.dtype
        wait = self.tape.add(_op(_wait_recv), post.outputs, type)
        wait.real = data
        message.place.append(post)
        message.parts[key] = MessagePart(type, [post, wait])
        return wait.outputs[0]

    def start_collective(self, comm: MPI.Comm, number: int = 0) -> Message:
        return self._add("collective", comm, tag=number)

    def _add(self, kind: Role, comm: MPI.Comm | UsedComm, tag: int = 0) -> Message:
        used = comm if isinstance(comm, UsedComm) else self.comms.use(comm)
        message = Message(kind, used, self.tape.site, tag=tag, time=self.time, call=self.call)
        self.messages.append(message)
        return message

    def identify(self) -> None:
        """Give the new messages their ids, once the call that posts them has been made."""
        for message in reversed(self.messages):
            if message.id is not None:
                break
            message.id = backend.current.message_id(message.kind)

    def withdraw(self, count: int) -> None:
        """Keep only so many messages. mpi4py has rejected the calls of the others."""
        while len(self.messages) > count:
            message = self.messages.pop()
            self.cancel_send(message)
            if message.transit:
                message.transit.close()

    def post_share(
        self,
        message: Message,
        collective: rules.Collective,
        operand: Value,
        dtype: np.dtype | None,
        real: ArrayLike | None = None,
        path: Hashable = (),
    ) -> MessagePart:
        """Add a part to a collective. `real` is its operand, if the program itself has sent that.

        A rank that neither sends nor receives anything may not know its dtype.
        """
        post = self.tape.add(_op(_icollective, collective=collective), (operand,), HANDLE)
        part = MessagePart(None if dtype is None else ((), dtype), [post], collective)
        # A sweep sends halves as singles.
        if real is not None and dtype != np.float16 and backend.current.may_replay:
            part.operand = Operand.of(real, collective)
        message.parts[path] = part
        return part

    def complete_share(self, part: MessagePart, real: ArrayLike) -> Value:
        """Record the wait for a part of a collective, whose result was `real`."""
        post = part.nodes[0]
        data = np.array(real, order="C")
        op = _op(_wait_collective, collective=part.collective, shape=data.shape)
        wait = self.tape.add(op, (*post.outputs, *post.inputs), (data.shape, data.dtype))
        wait.real = data
        part.nodes.append(wait)
        return wait.outputs[0]


def _parts(size: int, dtype: np.dtype) -> list[slice]:
    step = LARGEST_PART // dtype.itemsize
    return [slice(start, min(size, start + step)) for start in range(0, size, step)]


# The functions of the nodes above, as a jaxpr has them. `linking` gives them their `context` and
# `type`, and under the verifier gives a post `replays`, which is minus its message's id.


def _isend(
    x: jax.Array,
    envelope: jax.Array,
    replays: Any = (0,),
    *,
    mode: str,
    context: rules.Context,
    type: Type,
) -> jax.Array:
    return rules.isend(context, jnp.asarray(x), envelope[0], envelope[1], replays[0], mode=mode)


def _wait_send(request: jax.Array, *, context: rules.Context, type: Type) -> list[jax.Array]:
    rules.wait_send(context, request, type[1])
    return []


def _irecv(
    envelope: jax.Array, replays: Any = (0,), *, context: rules.Context, type: Type
) -> jax.Array:
    return rules.irecv(context, jnp.zeros(*type), envelope[0], envelope[1], replays[0])


def _wait_recv(request: jax.Array, *, context: rules.Context, type: Type) -> jax.Array:
    return rules.wait_recv(context, request, jnp.zeros(*type))[0]


def _icollective(
    x: jax.Array,
    replays: Any = (0,),
    *,
    collective: rules.Collective,
    context: rules.Context,
    type: Type,
) -> jax.Array:
    return rules.icollective(context, _packed(x, type), collective, replays[0])


def _wait_collective(
    request: jax.Array,
    x: jax.Array,
    *,
    collective: rules.Collective,
    shape: tuple[int, ...],
    context: rules.Context,
    type: Type,
) -> jax.Array:
    return rules.wait_collective(context, request, _packed(x, type), collective).reshape(shape)


def _packed(x: jax.Array, type: Type) -> jax.Array:
    """A collective's operand, flat and in at least single precision.

    MPI has no portable type for float16, and any adjoint may have to add them up.
    """
    return tape_ops.cast(jnp.ravel(x), np.promote_types(type[1], np.float32))
