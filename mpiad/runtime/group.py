"""The ranks that compute a gradient together: how they agree, and the communicators that only mpiad
uses.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar, cast

import numpy as np
from mpi4py.run import set_abort_status

from mpiad.errors import Error, located
from mpiad.rules import Communicator
from mpiad.runtime import backend, communicators, failure, startup, waiting
from mpiad.runtime.departures import Company, Notices
from mpiad.runtime.mpi import MPI

T = TypeVar("T")

# A user's communicator, by a name that is the same on all its ranks: its members, and a number
# among its equals.
Label = tuple[tuple[int, ...], int]
FIRST_FREE_NUMBER = -2  # `identify` gives neither this number nor any below it.

_running: ContextVar["Group"] = ContextVar("running")

_GRACE_SECONDS = 1.0
_IDENTIFY_SECONDS = 30.0
_WHAT = "this call, which is collective"


class Group:
    """Methods are collective."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.members = communicators.members(comm)
        self.company = Company(self.members)
        self.company.enter()
        self.comm = waiting.duplicate(comm, _WHAT, self.company.absentee)
        # Of sweeps. Each retires the private communicators that earlier programs name.
        self.failures = 0
        self._members = frozenset(self.members)
        self._private: dict[Label, MPI.Intracomm] = {}
        self._labels: dict[Communicator, Label] = {}
        self._unanswered: list[tuple[MPI.Request, np.ndarray]] = []
        self.notices = Notices(self.comm, self.members)
        # mpi4py's first reduction of objects blocks all threads, and the watchdog too.
        if not backend.model:
            MPI.Intracomm(comm).allreduce(0)

    @staticmethod
    def of(comm: MPI.Comm | None) -> "Group":
        comm = communicators.or_world(comm)
        failure.drain()
        return Group.during_a_program(comm)

    @staticmethod
    def during_a_program(comm: MPI.Intracomm) -> "Group":
        """Does not wait for compiled programs to end.

        The group of a communicator lives as long as it does.
        """
        if (group := comm.Get_attr(_keyval())) is None:
            comm.Set_attr(_keyval(), group := Group(comm))
        return cast(Group, group)

    @staticmethod
    def running() -> "Group":
        """Local. The one whose `together` block this thread is in."""
        return _running.get()

    def includes(self, members: Sequence[int]) -> bool:
        """Local."""
        return self._members.issuperset(members)

    def free(self) -> None:
        self.notices.free()
        for comm in (*self._private.values(), self.comm):
            comm.Free()

    def check_alive(self) -> None:
        if self.comm == MPI.COMM_NULL:
            raise Error(
                located("comm has been freed. Free it after the last call of the pullback.")
            )
        failure.drain()

    @contextmanager
    def together(self, communicates: bool = False) -> Iterator[None]:
        """If the block fails on one rank, it fails on all, and where possible with the same
        `Error`.

        If the block `communicates`, the others may be stuck in it. Only raising can end the job
        then, so the rank that failed does not wait for them.
        """
        token = _running.set(self)
        try:
            yield
        except BaseException as error:
            self._agree(error, waits=isinstance(error, Error) and not communicates)
            raise
        finally:
            _running.reset(token)
        self._agree(None, waits=True)

    def _agree(self, error: BaseException | None, waits: bool) -> None:
        # The least vote wins: that of an exception whose rank may have gone on, then that of an
        # `Error`.
        gone, explained, fine = 0, self.size, 2 * self.size
        vote = np.array([fine if error is None else self.rank + (explained if waits else gone)])
        while self._unanswered:
            waiting.wait(self._unanswered.pop()[0], _WHAT, self.company.absentee)
        request = self.comm.Iallreduce(MPI.IN_PLACE, vote, MPI.MIN)
        self.notices.votes += 1
        if not waits:
            self.company.enter()
            if not waiting.completes(request, _GRACE_SECONDS):
                self._unanswered.append((request, vote))
                self.notices.post(error)
                if isinstance(error, SystemExit):
                    set_abort_status(1)
            return
        self._wait(request)
        culprit = int(vote[0]) % self.size
        if vote[0] < explained:
            self.notices.current()
            raise error or Error(
                located(f"Rank {self.members[culprit]} raised an exception. See its traceback.")
            )
        if vote[0] < fine:
            first = self.comm.bcast(error, culprit)
            raise error or first

    def _wait(self, request: MPI.Request) -> None:
        """For a collective that has just been posted."""
        self.company.enter()
        waiting.wait(request, _WHAT, self.company.absentee)

    def gather(self, item: T) -> list[T]:
        self._wait(self.comm.Ibarrier())
        return self.comm.allgather(item)

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        self._wait(self.comm.Ibarrier())
        return self.comm.alltoall(outgoing)

    def sum(self, array: np.ndarray) -> np.ndarray:
        total = np.array(array, np.result_type(array.dtype, np.float32), order="C")
        self._wait(self.comm.Iallreduce(MPI.IN_PLACE, total))
        return total

    def identify(
        self, comms: Sequence[MPI.Comm], rank_sets: Sequence[tuple[int, ...]] = ()
    ) -> list[Label]:
        """Label the communicators that this rank used, whose members must all be in the group.

        Their members tell most apart. Where a rank used two with the same members, the first
        member's numbers are broadcast on them; a collective cannot match a receive that the user
        has left open. One that has been freed is COMM_NULL, and needs its members in `rank_sets`.
        """
        rank_sets = rank_sets or [communicators.members(comm) for comm in comms]
        known = {MPI.COMM_WORLD.handle: 0, startup.private_world().handle: -1}
        others = Counter(
            rank_set for rank_set, comm in zip(rank_sets, comms) if comm.handle not in known
        )
        counts = dict(zip(self.members, self.gather(others)))
        ambiguous = {
            rank_set
            for theirs in counts.values()
            for rank_set, count in theirs.items()
            if count > 1
        }
        numbers, requests, seen = [], [], Counter[tuple[int, ...]]()
        with self.together():
            if any(
                len({counts[member][rank_set] for member in rank_set}) > 1 for rank_set in ambiguous
            ):
                raise Error(located(_INDISTINGUISHABLE))
            if any(rank_set in ambiguous and not comm for rank_set, comm in zip(rank_sets, comms)):
                raise Error(located(_GONE))
        with self.together():
            for rank_set, comm in zip(rank_sets, comms):
                seen[rank_set] += comm.handle not in known
                numbers.append(np.array([known.get(comm.handle, seen[rank_set])]))
                if rank_set in ambiguous and comm.handle not in known:
                    requests.append(comm.Ibcast(numbers[-1]))
            if not all(waiting.completes(request, _IDENTIFY_SECONDS) for request in requests):
                raise Error(located(_INDISTINGUISHABLE))
        return [(rank_set, int(number[0])) for rank_set, number in zip(rank_sets, numbers)]

    def private(self, labels: Sequence[Label]) -> list[Communicator]:
        """For each label, a communicator with the same ranks that the user's messages cannot reach."""
        missing = self.gather([label for label in labels if label not in self._private])
        for label in sorted({label for theirs in missing for label in theirs}):
            rank_set, me = label[0], self.members[self.rank]
            comm = (
                self.comm.Split(0, rank_set.index(me))
                if me in rank_set
                else self.comm.Split(MPI.UNDEFINED)
            )
            if me in rank_set:
                self._private[label] = MPI.Intracomm(comm)
        comms = [communicators.register(self._private[label], is_private=True) for label in labels]
        self._labels |= zip(comms, labels)
        return comms

    def label(self, private: Communicator) -> Label | None:
        """Local. None for a communicator that has been retired."""
        return self._labels.get(private)

    def retire_private(self) -> None:
        """Local, on every rank.

        A failed sweep leaves messages behind, which a later one must not receive.
        """
        self._private, self._labels = {}, {}
        self.failures += 1


_INDISTINGUISHABLE = (
    "The function uses several communicators with the same ranks, and not every rank uses each, so"
    " mpiad cannot\ntell which is which. Have every rank call a barrier on each of them inside the"
    " function."
)
_GONE = (
    "The function uses several communicators with the same ranks, and one is disconnected or freed"
    " by a library, so\nmpiad cannot tell which is which. Call its Free yourself, or release it"
    " after the function has returned."
)


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, group: group.free())
