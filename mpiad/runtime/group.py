"""The ranks that compute a gradient together: how they agree, and their private communicators.

A step that fails on one rank must fail on all, or the others would wait for ever. So each step runs
in a `Group.together` block, which ends with a vote.

Adjoint and replayed messages travel on private communicators, where no receive of the user's can
catch them. MPI gives a communicator no name that its ranks share, so the group first agrees on a
`Label` for each of the user's, and then makes one private communicator for each label.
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
from mpiad.runtime import backend, communicators, failure, startup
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
    """The ranks of a communicator. Each method is collective, unless it says that it is local."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.members = communicators.members(comm)
        self.company = backend.current.company(self.members)
        self.company.enter()
        self.comm = backend.current.duplicate(comm, _WHAT, self.company.absentee)
        # The sweeps that have failed. Each retires the private communicators of earlier programs.
        self.failures = 0
        self._members = frozenset(self.members)
        self._private: dict[Label, MPI.Intracomm] = {}
        self._labels: dict[Communicator, Label] = {}
        # Votes that this rank has posted and not waited for, with their buffers.
        self._unanswered: list[tuple[MPI.Request, np.ndarray]] = []
        self.notices = backend.current.notices(self.comm, self.members)
        backend.current.prepare(comm)

    @staticmethod
    def of(comm: MPI.Comm | None) -> "Group":
        """The group of a user's `comm` argument, once all compiled programs have ended."""
        comm = communicators.or_world(comm)
        failure.drain()
        return Group.during_a_program(comm)

    @staticmethod
    def during_a_program(comm: MPI.Intracomm) -> "Group":
        """Like `of`, without waiting for compiled programs.

        A group lives as long as its communicator does.
        """
        if (group := comm.Get_attr(_keyval())) is None:
            group = Group(comm)
            comm.Set_attr(_keyval(), group)
        return cast(Group, group)

    @staticmethod
    def running() -> "Group":
        """The group whose `together` block this thread is in. Local."""
        return _running.get()

    def includes(self, members: Sequence[int]) -> bool:
        """Whether all these ranks of the world are in the group. Local."""
        return self._members.issuperset(members)

    def free(self) -> None:
        self.notices.free()
        for comm in (*self._private.values(), self.comm):
            comm.Free()

    def check_alive(self) -> None:
        if self.comm == MPI.COMM_NULL:
            text = "comm has been freed. Free it after the last call of the pullback."
            raise Error(located(text))
        failure.drain()

    @contextmanager
    def together(self, communicates: bool = False) -> Iterator[None]:
        """Make a block that fails on one rank fail on all, where possible with the same `Error`.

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

    @property
    def has_left_others(self) -> bool:
        """Whether this rank has failed in a block that some other rank may still be in."""
        return bool(self._unanswered)

    def _agree(self, error: BaseException | None, waits: bool) -> None:
        """Vote on whether the block has failed. A rank that `waits` stays for the result.

        The least vote wins: first an exception whose rank may have gone on, then an `Error`. A
        failed rank adds its own number to its vote.
        """
        gone, explained, fine = 0, self.size, 2 * self.size
        vote = np.array([fine if error is None else self.rank + (explained if waits else gone)])
        while self._unanswered:
            backend.current.wait(self._unanswered.pop()[0], _WHAT, self.company.absentee)
        request = self.comm.Iallreduce(MPI.IN_PLACE, vote, MPI.MIN)
        self.notices.votes += 1
        if not waits:
            self.company.enter()
            if not backend.current.completes(request, _GRACE_SECONDS):
                self._unanswered.append((request, vote))
                self.notices.post(error)
                if isinstance(error, SystemExit):
                    set_abort_status(1)
            return
        self._wait(request)
        culprit = int(vote[0]) % self.size
        if vote[0] < explained:
            self.notices.current()
            text = f"Rank {self.members[culprit]} raised an exception. See its traceback."
            raise error or Error(located(text))
        if vote[0] < fine:
            first = self.comm.bcast(error, culprit)
            raise error or first

    def _wait(self, request: MPI.Request) -> None:
        """Wait for a collective that has just been posted."""
        self.company.enter()
        backend.current.wait(request, _WHAT, self.company.absentee)

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        self._wait(self.comm.Ibarrier())
        return self.comm.allgather(item)

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Send each rank its item, and return the one from each."""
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
        with self.together():
            for rank_set in ambiguous:
                if len({counts[member][rank_set] for member in rank_set}) > 1:
                    raise Error(located(_INDISTINGUISHABLE))
            if any(rank_set in ambiguous and not comm for rank_set, comm in zip(rank_sets, comms)):
                raise Error(located(_GONE))
        numbers, requests = [], []
        seen = Counter[tuple[int, ...]]()
        with self.together():
            for rank_set, comm in zip(rank_sets, comms):
                seen[rank_set] += comm.handle not in known
                numbers.append(np.array([known.get(comm.handle, seen[rank_set])]))
                if rank_set in ambiguous and comm.handle not in known:
                    requests.append(comm.Ibcast(numbers[-1]))
            for request in requests:
                if not backend.current.completes(request, _IDENTIFY_SECONDS):
                    raise Error(located(_INDISTINGUISHABLE))
        return [(rank_set, int(number[0])) for rank_set, number in zip(rank_sets, numbers)]

    def private(self, labels: Sequence[Label]) -> list[Communicator]:
        """A communicator for each label, with its ranks, that the user's messages cannot reach."""
        missing = self.gather([label for label in labels if label not in self._private])
        for label in sorted({label for theirs in missing for label in theirs}):
            rank_set, me = label[0], self.members[self.rank]
            if me in rank_set:
                self._private[label] = MPI.Intracomm(self.comm.Split(0, rank_set.index(me)))
            else:
                self.comm.Split(MPI.UNDEFINED)
        comms = [communicators.register(self._private[label], is_private=True) for label in labels]
        self._labels |= zip(comms, labels)
        return comms

    def label(self, private: Communicator) -> Label | None:
        """The label of a private communicator, or None if it has been retired. Local."""
        return self._labels.get(private)

    def retire_private(self) -> None:
        """Stop using the private communicators. Local, but every rank must do it.

        A failed sweep leaves messages behind, which a later one must not receive.
        """
        self._private, self._labels = {}, {}
        self.failures += 1


_INDISTINGUISHABLE = (
    "The function uses several communicators with the same ranks, and not every rank uses each, so"
    " mpiad cannot\n"
    "tell which is which. Have every rank call a barrier on each of them inside the function."
)
_GONE = (
    "The function uses several communicators with the same ranks, and one is disconnected or freed"
    " by a library, so\n"
    "mpiad cannot tell which is which. Call its Free yourself, or release it after"
    " the function has returned."
)


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, group: group.free())
