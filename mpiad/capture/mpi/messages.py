"""The log of a rank's communication, and the nodes that replay it.

A receiver cannot tell whether a message is active. So every inexact one is recorded as if it were,
and `linking` decides once the ranks have compared their logs.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from mpiad import rules
from mpiad.capture.mpi.comms import Comms, UsedComm
from mpiad.capture.mpi.transit import Transit
from mpiad.errors import Site
from mpiad.mpi_table import Role
from mpiad.runtime import backend, watchdog
from mpiad.runtime.mpi import MPI
from mpiad.trace import tape_ops
from mpiad.trace.tape import Node, Op, Tape, Type, Value

_HANDLE: Type = ((), np.dtype(np.int32))
# For the messages that stand for a lower-case collective. No message can have it, and `linking`
# picks the real one.
COLLECTIVE_TAG = -(1 << 30)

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
    transit: Transit | None = None  # For a nonblocking collective.
    # From the back end, once it is posted. Its replay and its adjoint carry it, unless it is zero.
    id: int | None = None


class Log:
    """All that a recording knows of this rank's communication.

    A send's post goes on the tape at once. A receive's nodes depend on what arrives, so its post
    only keeps a place on the tape, which its completion fills.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.messages: list[Message] = []  # In the order of their posts.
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
        self.saved = tape.add(Op(tape_ops.dependence), [], _HANDLE)
        # Likewise, if a window holds active data.
        self.exposed = tape.add(Op(tape_ops.dependence), [], _HANDLE)
        # Likewise, for each file or text that one rank wrote and another read.
        self.shared: list[Node] = []
        self.windows: list[MPI.Win] = []
        # The window, target and buffer of each open Get.
        self.fetches: list[tuple[MPI.Win | None, object, list[object]]] = []
        # Each stands for a window's memory, which other ranks may have written.
        self.refreshed: list[Node] = []
        # Each stands for elements that were touched before their receive's wait.
        self.races: list[Node] = []
        # For each start of a persistent request of unknown origin, what it matched.
        self.unseen: list[MPI.Status] = []
        self.streak: watchdog.PollingStreak | None = None  # If the last call was a test or a probe.
        self._exposed: dict[Value, None] = {}

    def nodes(self) -> set[Node]:
        """The posts and waits of all messages."""
        return {
            node
            for message in self.messages
            for part in message.parts.values()
            for node in part.nodes
        }

    def post_nodes(self) -> set[Node]:
        return {part.nodes[0] for message in self.messages for part in message.parts.values()}

    def keep(self, request: MPI.Request, complete: Completion) -> MPI.Request:
        """Have `complete` called when the program completes the request, which is returned."""
        self.identify()  # One call may start several requests.
        self.requests[id(request)] = request, complete
        return request

    def expose(self, causes: Iterable[Value]) -> None:
        """Note that a window holds data that depends on these values."""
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
        comm: MPI.Comm,
        dest: int,
        tag: int,
        payloads: Mapping[Any, Value],
        mode: str = "standard",
    ) -> Message:
        message = self._add("send", comm, int(dest), int(tag))
        for path, payload in payloads.items():
            if payload.data is None:
                envelope = self.tape.integers((int(dest), int(tag)))
                post = self.tape.add(_op(_isend, mode=mode), (payload, envelope), _HANDLE)
                message.parts[path] = MessagePart(payload.type, [post])
        return message

    def complete_send(self, message: Message) -> None:
        for part in message.parts.values():
            part.nodes.append(self.tape.add(_op(_wait_send), part.nodes[0].outputs))

    def cancel_send(self, message: Message) -> None:
        for part in message.parts.values():
            part.nodes[0].op = Op(tape_ops.dependence)
        message.peer, message.parts = None, {}

    def post_receive(self, comm: MPI.Comm) -> Message:
        message = self._add("receive", comm)
        self.tape.entries.append(message.place)
        return message

    def complete_receive(
        self, message: Message, source: int, tag: int, arrived: Mapping[Any, ArrayLike]
    ) -> list[Value]:
        """Record what arrived, by its paths, and return a value for each part.

        The replay is pinned to the source and the tag that really matched.
        """
        message.peer, message.tag = source, tag
        envelope = self.tape.integers((source, tag))
        values: list[Value] = []
        for path, real in arrived.items():
            data = np.array(real, order="C")
            post = Node(_op(_irecv), (envelope,), (Value(_HANDLE),), message.site)
            type = data.shape, data.dtype
            wait = self.tape.add(_op(_wait_recv), post.outputs, type)
            wait.real = data
            message.place.append(post)
            message.parts[path] = MessagePart(type, [post, wait])
            values += wait.outputs
        return values

    def start_collective(self, comm: MPI.Comm, number: int = 0) -> Message:
        return self._add("collective", comm, tag=number)

    def _add(self, kind: Role, comm: MPI.Comm, peer: int | None = None, tag: int = 0) -> Message:
        message = Message(kind, self.comms.use(comm), self.tape.site, peer, tag)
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
        path: Hashable = (),
    ) -> MessagePart:
        """Add a part to a collective.

        A rank that neither sends nor receives anything may not know its dtype.
        """
        post = self.tape.add(_op(_icollective, collective=collective), (operand,), _HANDLE)
        message.parts[path] = MessagePart(
            None if dtype is None else ((), dtype), [post], collective
        )
        return message.parts[path]

    def complete_share(self, part: MessagePart, real: ArrayLike) -> Value:
        """Record the wait for a part of a collective, whose result was `real`."""
        post = part.nodes[0]
        data = np.array(real, order="C")
        op = _op(_wait_collective, collective=part.collective, shape=data.shape)
        wait = self.tape.add(op, (*post.outputs, *post.inputs), (data.shape, data.dtype))
        wait.real = data
        part.nodes.append(wait)
        return wait.outputs[0]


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
