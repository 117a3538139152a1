"""Groups, as their members' ranks in the world."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import real, stand_in


class Group(MPI.Group):
    members: Sequence[int] | None = None

    def __bool__(self) -> bool:
        return self.members is not None

    def __eq__(self, other: object) -> bool:
        is_empty = self.members == () and other is MPI.GROUP_EMPTY
        return self is other or is_empty or (not self and other is MPI.GROUP_NULL)

    def __ne__(self, other: object) -> bool:
        return not self == other


def group_of(members: Iterable[int]) -> Group:
    group = Group()
    group.members = members if isinstance(members, range) else tuple(members)
    return group


def members_of(group: Any) -> Sequence[int]:
    if not isinstance(group, MPI.Group):
        raise TypeError(f"expected a group, and got {type(group).__name__}.")
    if not group:
        raise Invalid(MPI.ERR_GROUP, "the group is null.\nFree a group after its last use.")
    if isinstance(group, Group):
        return group.members or ()
    world = real.Comm.Get_group(MPI.COMM_WORLD)
    members = real.Group.Translate_ranks(group, None, world)
    real.Group.Free(world)
    return tuple(members)


def comparison(first: Sequence[int], second: Sequence[int]) -> int:
    return (
        MPI.IDENT
        if list(first) == list(second)
        else MPI.SIMILAR
        if set(first) == set(second)
        else MPI.UNEQUAL
    )


def _chosen(group: Any, ranks: Iterable[Any]) -> list[int]:
    members, places = members_of(group), list(map(operator.index, ranks))
    if len(set(places)) < len(places) or not all(0 <= place < len(members) for place in places):
        raise Invalid(MPI.ERR_RANK, f"the ranks must be distinct and from 0 to {len(members) - 1}.")
    return [members[place] for place in places]


def _without(members: Iterable[int], others: Iterable[int]) -> list[int]:
    excluded = set(others)
    return [member for member in members if member not in excluded]


def _expanded(ranges: Iterable[Sequence[int]]) -> list[int]:
    return [
        rank
        for first, last, step in ranges
        for rank in range(first, last + (1 if step > 0 else -1), step)
    ]


@stand_in(MPI.Group, "Get_size")
def _size(process: Process, group: Any) -> int:
    return len(members_of(group))


@stand_in(MPI.Group, "Get_rank")
def _rank(process: Process, group: Any) -> int:
    members = members_of(group)
    return members.index(process.rank) if process.rank in members else MPI.UNDEFINED


@stand_in(MPI.Group, "Translate_ranks")
def _translate(process: Process, source: Any, ranks: Any = None, group: Any = None) -> list[int]:
    members = members_of(source)
    others = (
        process.comms[MPI.COMM_WORLD.handle].context.members if group is None else members_of(group)
    )
    places = {member: place for place, member in enumerate(others)}
    ranks = range(len(members)) if ranks is None else ranks
    return [
        rank if rank == MPI.PROC_NULL else places.get(members[rank], MPI.UNDEFINED)
        for rank in ranks
    ]


@stand_in(MPI.Group, "Compare")
def _compare(process: Process, first: Any, group: Any) -> int:
    return comparison(members_of(first), members_of(group))


@stand_in(MPI.Group, "Dup")
def _duplicate(process: Process, group: Any) -> Group:
    return group_of(members_of(group))


@stand_in(MPI.Group, "Union")
def _union(process: Process, cls: type, group1: Any, group2: Any) -> Group:
    return group_of(dict.fromkeys([*members_of(group1), *members_of(group2)]))


@stand_in(MPI.Group, "Intersection", "Intersect")
def _intersection(process: Process, cls: type, group1: Any, group2: Any) -> Group:
    return group_of(_without(members_of(group1), _without(members_of(group1), members_of(group2))))


@stand_in(MPI.Group, "Difference")
def _difference(process: Process, cls: type, group1: Any, group2: Any) -> Group:
    return group_of(_without(members_of(group1), members_of(group2)))


@stand_in(MPI.Group, "Incl")
def _include(process: Process, group: Any, ranks: Any) -> Group:
    return group_of(_chosen(group, ranks))


@stand_in(MPI.Group, "Excl")
def _exclude(process: Process, group: Any, ranks: Any) -> Group:
    return group_of(_without(members_of(group), _chosen(group, ranks)))


@stand_in(MPI.Group, "Range_incl")
def _include_ranges(process: Process, group: Any, ranks: Any) -> Group:
    return _include(process, group, _expanded(ranks))


@stand_in(MPI.Group, "Range_excl")
def _exclude_ranges(process: Process, group: Any, ranks: Any) -> Group:
    return _exclude(process, group, _expanded(ranks))


@stand_in(MPI.Group, "Free")
def _free(process: Process, group: Any) -> None:
    if isinstance(group, Group):
        group.members = None
    else:
        real.Group.Free(group)
