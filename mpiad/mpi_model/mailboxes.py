"""Which sends may match which receives: those on one channel match in the order of their posts."""

from collections.abc import Iterator

from mpiad.mpi_model.operations import ANY, Operation

_Queues = dict[int, dict[Operation, None]]


class Mailbox:
    """The unmatched operations that concern one rank on one communicator, by source."""

    def __init__(self) -> None:
        self.sends: _Queues = {}
        self.receives: _Queues = {}

    def add(self, operation: Operation) -> None:
        queues, source = self._place(operation)
        queues.setdefault(source, {})[operation] = None

    def remove(self, operation: Operation) -> None:
        queues, source = self._place(operation)
        queue = queues.pop(source)
        del queue[operation]
        if queue:
            queues[source] = queue  # At the end, so that wildcards serve the senders in turn.

    def send_for(self, receive: Operation, source: int) -> Operation | None:
        """The one message from this source that a receive or a probe could take now."""
        send = self._first_send(receive, source)
        return send if send and self._first_receive(send) in (receive, None) else None

    def receive_for(self, send: Operation) -> Operation | None:
        """The receive that a message is certain to match."""
        receive = self._first_receive(send)
        if receive and receive.peer != ANY and self._first_send(receive, send.rank) is send:
            return receive
        return None

    def sources(self, receive: Operation) -> tuple[list[int], bool]:
        """The ranks whose message a receive or a probe could take now.

        The second result says whether there are others, which an earlier receive holds up.
        """
        asked = self.sends if receive.peer == ANY else [receive.peer]
        firsts = [send for source in asked if (send := self._first_send(receive, source))]
        free = [send.rank for send in firsts if self._first_receive(send) in (receive, None)]
        return free, len(free) < len(firsts)

    def certain_pairs(self) -> Iterator[tuple[Operation, Operation]]:
        """The sends and receives that a wildcard has held up, and that now have to match.

        The caller removes each before it asks for the next.
        """
        for source in [source for source in self.receives if source in self.sends]:
            for receive in list(self.receives[source]):
                if send := self.send_for(receive, source):
                    yield send, receive

    def _first_send(self, receive: Operation, source: int) -> Operation | None:
        return next(filter(receive.accepts, self.sends.get(source, ())), None)

    def _first_receive(self, send: Operation) -> Operation | None:
        first = None
        for source in (send.rank, ANY):
            for receive in self.receives.get(source, ()):
                if receive.accepts(send):
                    first = receive if first is None or receive.number < first.number else first
                    break
        return first

    def _place(self, operation: Operation) -> tuple[_Queues, int]:
        if operation.kind == "send":
            return self.sends, operation.rank
        return self.receives, operation.peer
