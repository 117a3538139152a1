"""Whether a rank that this one waits for has finished, or has left the function by an exception.

native/departures.h has the protocol for the first.
"""

import functools
import threading
from collections.abc import Sequence

from mpiad.runtime import native
from mpiad.runtime.mpi import MPI

_LONGEST_NOTICE = 200  # Characters. A message this short is sent at once.


class Company:
    """Ranks that make mpiad's own collective calls together, and count them."""

    def __init__(self, members: Sequence[int]) -> None:
        self._members = members

    def enter(self) -> None:
        """Note that this rank has posted one more such call."""
        native.library().mpiad_enter(self._number)

    def absentee(self, all_needed: bool = False) -> int | None:
        """A member that has finished without posting as many calls as this rank.

        If the members are `all_needed` for a call that is yet to come, any that has finished.
        """
        return _rank(native.library().mpiad_absentee(self._number, all_needed))

    def gone_peer(self, place: int) -> int | None:
        """The member at this place, if it has finished and has no message still on the way."""
        return _rank(native.library().mpiad_gone_peer(self._number, place))

    @functools.cached_property
    def _number(self) -> int:
        return int(native.library().mpiad_group(*native.integers(self._members)))


class Notices:
    """Messages from a rank that has raised an exception, to those not yet at the vote on it."""

    def __init__(self, comm: MPI.Comm, members: Sequence[int]) -> None:
        """Take over a communicator that carries nothing else. With COMM_NULL nothing is sent."""
        self.votes = 0  # How many this rank has posted.
        self._comm, self._members = comm, members
        self._lock = threading.Lock()
        self._sent: list[MPI.Request] = []
        self._latest = 0, ""  # The number of its vote, and its text.

    def post(self, error: BaseException | None) -> None:
        if self._comm:
            rank, others = self._comm.rank, range(self._comm.size)
            text = f"rank {self._members[rank]} has raised {error!r}"
            notice = self.votes, text[:_LONGEST_NOTICE]
            self._sent = [request for request in self._sent if not request.Test()]
            self._sent += [self._comm.isend(notice, other) for other in others if other != rank]

    def current(self) -> str:
        """A notice about the vote that this rank has yet to come to, if any has arrived.

        Any thread may ask.
        """
        with self._lock:
            while self._comm and (message := self._comm.improbe()):
                self._latest = max(self._latest, message.recv())
        return self._latest[1] if self._latest[0] > self.votes else ""

    def free(self) -> None:
        if self._comm:
            self.current()
            self._comm.Free()


def _rank(answer: int) -> int | None:
    return None if answer < 0 else answer
