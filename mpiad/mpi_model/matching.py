"""Posting and completing operations, under an MPI that buffers all it may.

Every send is buffered, and no collective synchronises. Whatever can match under another MPI can
match under that one. `stalls` finds out afterwards what needed it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable

from mpiad.mpi_model import agreement
from mpiad.mpi_model.choices import Races
from mpiad.mpi_model.mailboxes import Mailbox
from mpiad.mpi_model.operations import ANY, Arrival, Fault, Operation, Past
from mpiad.mpi_model.rounds import Round, Rounds
from mpiad.mpi_model.turns import Turns


class Matching:
    def __init__(self, races: Races, notify: Callable[[int, Operation | None], None]) -> None:
        """`notify` gets a rank and its completed operation, or None if it may have a new option."""
        self._races = races
        self._notify = notify
        self.mailboxes: dict[int, dict[str, Mailbox]] = defaultdict(lambda: defaultdict(Mailbox))
        self.rounds = Rounds()
        self.turns: dict[str, Turns] = defaultdict(Turns)  # By window.
        # The messages that a matching probe has taken off their channel, by its rank and number.
        self.claimed: dict[tuple[int, int], Operation] = {}
        # What each rank has not been told yet.
        self.arrivals: dict[int, list[Arrival]] = defaultdict(list)
        self.backlog = Counter[int]()  # How far each rank is ahead of its partners, in operations.
        self.buffered_bytes = 0  # In the messages with no receive yet, and in open rounds.
        self.faults: list[Fault] = []
        self.is_broken = False  # Whether an operation will never complete because of a fault.

    def mailbox(self, operation: Operation) -> Mailbox:
        receiver = operation.peer if operation.kind == "send" else operation.rank
        return self.mailboxes[receiver][operation.context.key]

    def unreceived(self) -> list[Operation]:
        boxes = [box for boxes in self.mailboxes.values() for box in boxes.values()]
        queued = [send for box in boxes for queue in box.sends.values() for send in queue]
        return [*queued, *self.claimed.values()]

    def unanswered(self) -> list[Operation]:
        """The receives that have no message yet."""
        boxes = [box for boxes in self.mailboxes.values() for box in boxes.values()]
        return [receive for box in boxes for queue in box.receives.values() for receive in queue]

    def post(self, operation: Operation) -> None:
        if operation.kind == "send":
            self._send(operation)
        elif operation.kind == "receive":
            self._receive(operation)
        elif operation.kind == "collective":
            self._join(operation)
        elif operation.kind == "turn":
            self.turns[operation.context.key].waiting[operation] = None
        else:
            self._complete(operation, None, Arrival(operation.number))

    def resolve(self, operation: Operation, source: int) -> None:
        """Let a wildcard receive or a probe take the message from this source."""
        mailbox = self.mailbox(operation)
        send = mailbox.send_for(operation, source)
        assert send
        if operation.kind == "receive":
            self._match(mailbox, send, operation)
            self._release(mailbox)
            return
        operation.partner = send
        if operation.mode == "matching":
            mailbox.remove(send)
            self.claimed[operation.rank, operation.number] = send
        arrival = Arrival(operation.number, source, send.tag, send.amount.size or 0)
        self._complete(operation, send.past, arrival)

    def grant(self, turn: Operation) -> None:
        turns = self.turns[turn.context.key]
        turns.grant(turn)
        self._complete(turn, None, Arrival(turn.number))
        self._wake(turns)

    def unlock(self, lock: Operation) -> None:
        turns = self.turns[lock.context.key]
        turns.release(lock)
        self._wake(turns)

    def _wake(self, turns: Turns) -> None:
        for turn in turns.waiting:
            self._notify(turn.rank, None)

    def cancel(self, operation: Operation) -> None:
        mailbox = self.mailbox(operation)
        mailbox.remove(operation)
        operation.is_cancelled = True
        self.backlog[operation.rank] -= operation.kind == "send"
        self._complete(operation, None, Arrival(operation.number, is_cancelled=True))
        self._release(mailbox)

    def _release(self, mailbox: Mailbox) -> None:
        for send, receive in mailbox.certain_pairs():
            self._match(mailbox, send, receive)

    def _send(self, send: Operation) -> None:
        mailbox = self.mailbox(send)
        mailbox.add(send)
        self.backlog[send.rank] += 1
        self.buffered_bytes += len(send.data)
        self._races.sent(send)
        if send.mode != "synchronous":
            self._complete(send, send.past, Arrival(send.number))
        if receive := mailbox.receive_for(send):
            self._match(mailbox, send, receive)
        else:
            self._notify(send.peer, None)

    def _receive(self, receive: Operation) -> None:
        if receive.claims:
            self._deliver(self.claimed.pop((receive.rank, receive.claims)), receive)
            return
        mailbox = self.mailbox(receive)
        mailbox.add(receive)
        if receive.peer == ANY:
            self._notify(receive.rank, None)
        elif send := mailbox.send_for(receive, receive.peer):
            self._match(mailbox, send, receive)

    def _match(self, mailbox: Mailbox, send: Operation, receive: Operation) -> None:
        mailbox.remove(send)
        mailbox.remove(receive)
        self._deliver(send, receive)

    def _deliver(self, send: Operation, receive: Operation) -> None:
        send.partner, receive.partner = receive, send
        self.backlog[send.rank] -= 1
        data, sender_past = send.data, send.past
        self.buffered_bytes -= len(data)
        send.data = b""
        if send.mode == "synchronous":
            self._complete(send, receive.past, Arrival(send.number))
        else:
            send.past = None
        if self._accept(*agreement.compare_amounts(send, send.amount, receive, receive.amount)):
            arrival = Arrival(receive.number, send.rank, send.tag, len(data), data)
            self._complete(receive, sender_past, arrival)

    def _join(self, operation: Operation) -> None:
        operation.round = round = self.rounds.next_for(operation)
        if fault := round.mismatch(operation):
            self._accept([fault], False)
            round.operations[operation.rank] = operation
            round.is_broken = True
        if round.is_broken:
            return
        round.pasts[operation.rank] = operation.past
        self.backlog[operation.rank] += 1
        self.buffered_bytes += round.note_size(operation)
        for ready in round.join(operation):
            if self._accept(*round.compare_amounts(ready)):
                arrival = Arrival(ready.number, data=round.deliver())
                self._complete(ready, self._past_of(round, ready), arrival)
        if round.is_full:
            self.backlog.subtract(round.context.members)
            self.buffered_bytes -= round.size
            round.pasts = {}

    def _past_of(self, round: Round, operation: Operation) -> Past | None:
        assert operation.share
        sources = operation.share.sources
        if not self._races.is_running:
            return None
        key = "past", len(sources) == len(round.context.members) or (operation.rank,)
        if key not in round.pasts:
            round.pasts[key] = self._races.merged(round.pasts[source] for source in sources)
        return round.pasts[key]

    def _accept(self, faults: list[Fault], can_go_on: bool) -> bool:
        self.faults += faults
        self.is_broken |= not can_go_on
        return can_go_on

    def _complete(self, operation: Operation, cause: Past | None, arrival: Arrival) -> None:
        """Complete an operation, whose `past` is from now on what its rank learns by waiting."""
        was_done = operation.is_done
        operation.is_done = True
        operation.past = cause
        self._races.completed(operation)
        self.arrivals[operation.rank].append(arrival)
        self._notify(operation.rank, None if was_done else operation)
