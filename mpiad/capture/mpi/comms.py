"""The communicators that a recording uses, makes and frees, and the labels that name them.

A replay runs on private copies of the communicators. All members must agree on which copy stands
for which, and a `Label` is that shared name. A communicator that is older than the recording gets
its label from the group. One that the recording made is known by its *birth*: its place among those
made with the same members, which is the same on all of them.

An intercommunicator is replayed on an intracommunicator of both its groups, in which the group with
the world's lowest rank comes first.
"""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mpiad.compat.mpi4py import nullify
from mpiad.errors import Error, located
from mpiad.runtime import communicators
from mpiad.runtime.group import FIRST_FREE_NUMBER, Group, Label
from mpiad.runtime.mpi import MPI

_UNSEEN = (
    "Some ranks make a communicator inside the function with a call that mpiad does not see, "
    "and others with one\n"
    "that it does. Make it with the same code on every rank, or before the function begins."
)
_TWO_BRIDGES = (
    "The function uses two intercommunicators between the same ranks, "
    "and mpiad cannot tell which is which.\n"
    "Make one of them inside the function, or use tags on a single one."
)
# The numbers in the labels that need no agreement. Those of births follow.
_FOR_ACCESSES, _FOR_INTERCOMM = FIRST_FREE_NUMBER, FIRST_FREE_NUMBER - 1


@dataclass(eq=False)
class UsedComm:
    comm: MPI.Comm  # COMM_NULL once it is gone.
    members: tuple[int, ...]
    rank: int
    needs_label: bool = False  # Whether it carries anything inexact.
    # If it was made in the recording, its place among those made with the same members.
    birth: int | None = None
    first_peer: int = 0  # The place among the members of the rank that the program calls 0.
    is_inter: bool = False
    is_world: bool = False

    @property
    def name(self) -> Hashable:
        """The same on all members, though older communicators with the same members share it."""
        return self.members, self.birth, self.is_world


class Comms:
    def __init__(self) -> None:
        self._used: dict[UsedComm, None] = {}
        # For each one made with these members, how many had been made when it was freed.
        self._deaths: dict[tuple[int, ...], list[float]] = defaultdict(list)
        self._kept: list[MPI.Comm] = []
        self._for_accesses: UsedComm | None = None

    def for_accesses(self, group: Group) -> UsedComm:
        """The entry for the messages that stand for accesses to windows and files."""
        self._for_accesses = self._for_accesses or UsedComm(group.comm, group.members, group.rank)
        return self._for_accesses

    def use(self, comm: MPI.Comm) -> UsedComm:
        """The recording's entry for a communicator, which is made on its first use.

        It is found by an MPI attribute, which dies with the communicator however that is freed. The
        handle would not do, since MPI may use it again.
        """
        used: Any = MPI.Comm.Get_attr(comm, _keyval())
        if used not in self._used:
            used = _entry(comm)
            used.comm.Set_attr(_keyval(), used)
            self._used[used] = None
        return used  # type: ignore[no-any-return]

    def is_recorded(self, comm: MPI.Comm) -> bool:
        """Whether all its ranks are in the recording.

        Others would not take part in a call that mpiad adds.
        """
        return Group.running().includes(self.use(comm).members)

    def made(self, comm: MPI.Comm) -> None:
        """Note that a blocking call made it. Such calls come in one order on all the members."""
        used = self.use(comm)
        used.birth = len(self._deaths[used.members])
        self._deaths[used.members].append(math.inf)

    def release(self, comm: MPI.Comm, may_keep: bool) -> bool:
        """Note that the program frees it. Returns whether that is left to `close`.

        The ranks may yet need an older communicator to agree on which it was. To the program it is
        COMM_NULL from now.
        """
        used = self.use(comm)
        if used.birth is not None:
            deaths = self._deaths[used.members]
            deaths[used.birth] = len(deaths)
        elif may_keep and self.is_recorded(comm):
            self._kept.append(used.comm)
            nullify(comm)
            return True
        used.comm = MPI.COMM_NULL
        return False

    def close(self) -> None:
        while self._kept:
            self._kept.pop(0).Free()

    def labels(self, group: Group) -> dict[UsedComm, Label]:
        """The labels of the communicators that need one and lie within the group.

        Every rank of the group must call this.
        """
        inside = [used for used in self._used if used.needs_label and group.includes(used.members)]
        older = [used for used in inside if used.birth is None and not used.is_inter]
        bridges = [used for used in inside if used.birth is None and used.is_inter]
        found = group.identify([used.comm for used in older], [used.members for used in older])
        labels = dict(zip(older, found))
        deaths = dict(zip(group.members, group.gather(dict(self._deaths))))
        labels |= {used: (used.members, _FOR_INTERCOMM) for used in bridges}
        if self._for_accesses:
            labels[self._for_accesses] = group.members, _FOR_ACCESSES
        with group.together():
            if len({used.members for used in bridges}) < len(bridges):
                raise Error(located(_TWO_BRIDGES))
            slots = functools.cache(
                lambda rank_set: _slots([deaths[member].get(rank_set, []) for member in rank_set])
            )
            for used in inside:
                if used.birth is not None:
                    slot = slots(used.members)[used.birth]
                    labels[used] = used.members, _FOR_INTERCOMM - 1 - slot
        return labels


def plain(comm: MPI.Comm) -> MPI.Comm:
    """The communicator without a subclass's overrides, for the calls that mpiad adds."""
    return MPI.Intercomm(comm) if MPI.Comm.Is_inter(comm) else MPI.Intracomm(comm)


def members_of(comm: MPI.Comm) -> tuple[int, ...]:
    """The world's ranks in a communicator, or in both groups of an intercommunicator."""
    return _entry(comm).members


def _entry(comm: MPI.Comm) -> UsedComm:
    comm = plain(comm)
    local, rank = communicators.members(comm), comm.Get_rank()
    if not isinstance(comm, MPI.Intercomm):
        return UsedComm(comm, local, rank, is_world=comm == MPI.COMM_WORLD)
    group = comm.Get_remote_group()
    remote = communicators.in_the_world(group)
    group.Free()
    if min(local) < min(remote):
        return UsedComm(comm, local + remote, rank, first_peer=len(local), is_inter=True)
    return UsedComm(comm, remote + local, len(remote) + rank, is_inter=True)


def _slots(deaths: list[list[float]]) -> list[int]:
    """A small number for each communicator made with the same members, given each one's deaths.

    A communicator takes the number of one that every member had freed by then, so a loop needs only
    a few. Each rank's posts on the old one precede those on the new one, so they match in the same
    way on one channel.
    """
    if len(set(map(len, deaths))) > 1:
        raise Error(located(_UNSEEN))
    slots: list[int] = []
    vacant: list[int] = []  # A heap.
    taken: list[tuple[float, int]] = []  # A heap of slots, by when all members have freed them.
    for birth, theirs in enumerate(zip(*deaths)):
        while taken and taken[0][0] <= birth:
            heapq.heappush(vacant, heapq.heappop(taken)[1])
        slots.append(heapq.heappop(vacant) if vacant else len(taken))
        heapq.heappush(taken, (max(theirs), slots[-1]))
    return slots


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(
        delete_fn=lambda comm, keyval, used: setattr(used, "comm", MPI.COMM_NULL)
    )
