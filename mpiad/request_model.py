"""The life of a request, and the order in which adjoints go out.

This is the one statement in Python of what native/requests.cc and native/tape.cc do, and a test
holds the two equal. The verifier, the printer and the diagrams import it. A printed adjoint gets a
copy of its classes, so they use only the standard library, and no constant of this module.

A *request* is a positive number from its post to its wait, and its adjoint is minus that number. A
*tape* lists the requests of one forward sweep; tape 0 stands for none. A *channel* is a role with a
communicator, a peer and a tag. All collectives of a communicator are on one channel.

The messages of a channel match in the order of their posts. But an adjoint becomes ready where its
message was waited for, and two ranks may wait in different orders. So an adjoint is *held* until
those of all later posts on its channel have gone out. Both ends then post in exactly the reverse
order, and each adjoint meets its own counterpart.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from mpiad.mpi_table import Role

Envelope = tuple[int, int, int]  # The peer, the tag and the bytes.

M = TypeVar("M", bound=Hashable)
P = TypeVar("P", bound="Posted")


class AdjointOrder(Generic[M]):
    """Holds each adjoint until those of all later posts on its channel have gone out."""

    def __init__(self, channels: Mapping[M, Hashable]) -> None:
        """`channels` has the channel of each message, in the order of the posts."""
        self.channels = channels
        self.ready: set[M] = set()
        self.due: dict[Hashable, list[M]] = collections.defaultdict(list)
        for message, channel in channels.items():
            self.due[channel].append(message)

    def release(self, message: M) -> list[M]:
        """Note that an adjoint is ready, and return the messages whose adjoints go out now."""
        self.ready.add(message)
        due = self.due[self.channels[message]]
        released = []
        while due and due[-1] in self.ready:
            released.append(due.pop())
        return released


class Posted:
    """One end of a message, or a share in a collective, from its post on."""

    def __init__(self, role: Role, comm: int, envelope: Envelope, data: Any) -> None:
        self.role = role
        self.comm = comm
        self.peer, self.tag, self.size = envelope  # For a receive, final once it has arrived.
        self.data = data  # What MPI reads or writes.
        self.tape = 0
        self.started: Any = None  # MPI's request, unless this is an adjoint that is held.

    @property
    def channel(self) -> Hashable:
        return self.role, self.comm, self.peer, self.tag


class RequestError(RuntimeError):
    """A request has been misused. `posted` is the one to name, if there is one."""

    def __init__(self, text: str, posted: Posted | None = None) -> None:
        super().__init__(text)
        self.posted = posted


class RequestTable(Generic[P]):
    """One rank's requests and tapes. The caller starts, and waits for, what MPI is to do."""

    def __init__(self, proc_null: int) -> None:
        self.proc_null = proc_null
        self.numbers = itertools.count(1)
        self.open: dict[int, P] = {}
        self.held: dict[int, Callable[[], object]] = {}  # What will start each such adjoint.
        self.lingering: collections.deque[P] = collections.deque()
        self.tapes: dict[int, dict[int, P]] = {}
        self.orders: dict[int, AdjointOrder[int]] = {}  # For the tapes that are being reversed.

    def open_tape(self, tape: int) -> None:
        self.tapes[tape] = {}

    def close_tape(self, tape: int) -> None:
        """Give up what the tape still has in flight, which is nothing unless a sweep failed."""
        del self.tapes[tape]
        self.orders.pop(tape, None)
        self.take_lingering(tape)
        for number, posted in list(self.open.items()):
            if posted.tape == tape:
                del self.open[number]
                self.held.pop(number, None)

    def envelope(self, tape: int, reverses: int, peer: int, tag: int, size: int) -> Envelope:
        """The envelope for a post. An adjoint has that of the message that really travelled."""
        if reverses:
            self.order(tape)
            forward = self.taped(tape, reverses)
            return forward.peer, forward.tag, forward.size
        return (peer, 0, 0) if peer == self.proc_null else (peer, tag, size)

    def post(
        self, posted: P, start: Callable[[], object], tape: int, is_adjoint: bool, reverses: int
    ) -> int:
        """Open a request and return its number. `start` is called now, or in an adjoint's turn."""
        posted.tape = tape
        if reverses:
            order = self.order(tape)
            self.taped(tape, reverses)
            self.open[-reverses] = posted
            self.held[-reverses] = start
            for released in order.release(reverses):
                self.open[-released].started = self.held.pop(-released)()
            return -reverses
        number = next(self.numbers)
        if tape and not is_adjoint:
            self.requests_of(tape)[number] = posted
        posted.started = start()
        self.open[number] = posted
        return number

    def claim(
        self, number: int, role: Role, tape: int, is_adjoint: bool, irecv: Callable[[int], object]
    ) -> P:
        """Take a request out of the table, for its wait.

        The adjoint of a send is posted where the send was waited for. If it never was, this calls
        `irecv` with the send's number to post that receive now.
        """
        if tape and number < 0:
            order = self.order(tape)
            if self.taped(tape, -number).role == "send" and -number not in order.ready:
                irecv(-number)
        elif tape and not is_adjoint:
            self.taped(tape, number)
        posted = self.find(number, role)
        if number in self.held:
            raise RequestError(
                "its turn on the channel never came: the sweeps ran out of order.", posted
            )
        return self.open.pop(number)

    def arrive(self, posted: P, source: int, tag: int, size: int, is_cancelled: bool) -> None:
        """Note what a receive has matched. A cancelled one is like one from PROC_NULL."""
        if is_cancelled or posted.peer == self.proc_null:
            source, tag, size = self.proc_null, 0, 0
        posted.peer, posted.tag, posted.size = source, tag, size

    def candidates(self, numbers: Iterable[int], blocks: bool) -> dict[int, P]:
        """The requests of a Waitany or a Testany that are still open, by their positions."""
        found = {place: self.open[n] for place, n in enumerate(numbers) if n in self.open}
        if blocks and not found:
            raise RequestError("every one of these requests has been waited for already.")
        return found

    def drop(self, number: int) -> None:
        """Let a send finish by itself, or cancel a receive, which must still be waited for."""
        posted = self.find(number)
        if posted.role == "send":
            self.linger(self.open.pop(number))
        else:
            posted.started.Cancel()

    def linger(self, posted: P) -> None:
        """Keep a send that the program no longer waits for, until its sweep ends."""
        self.lingering.append(posted)

    def settle(self, tape: int) -> list[P]:
        """End a sweep in either direction, and return the sends that are left to wait for."""
        if tape:
            self.order(tape)
            del self.orders[tape]
        return self.take_lingering(tape)

    def take_lingering(self, tape: int) -> list[P]:
        due = [posted for posted in self.lingering if posted.tape == tape]
        self.lingering = collections.deque(p for p in self.lingering if p.tape != tape)
        return due

    def order(self, tape: int) -> AdjointOrder[int]:
        """The order of a tape's adjoints. Asking for it ends the forward sweep."""
        if tape not in self.orders:
            requests = self.requests_of(tape)
            for number, posted in requests.items():
                if number not in self.open:
                    continue
                if posted.role != "send":
                    raise RequestError(
                        "never waited for.\nWait for it inside the differentiated function.", posted
                    )
                self.linger(self.open.pop(number))
            self.orders[tape] = AdjointOrder({n: p.channel for n, p in requests.items()})
        return self.orders[tape]

    def find(self, number: int, role: Role | None = None) -> P:
        if number not in self.open or role not in (None, self.open[number].role):
            raise RequestError(
                "this request is not open.\n"
                "Wait for each request once, and use what that wait returns."
            )
        return self.open[number]

    def taped(self, tape: int, number: int) -> P:
        if number not in self.requests_of(tape):
            raise RequestError(
                "this request was posted outside the differentiated function.\n"
                "Post it and wait for it inside."
            )
        return self.tapes[tape][number]

    def requests_of(self, tape: int) -> dict[int, P]:
        if tape not in self.tapes:
            raise RequestError("the tape of its forward sweep is gone.")
        return self.tapes[tape]
