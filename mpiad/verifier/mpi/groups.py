"""Groups, as their members' ranks in the world."""

import operator
from collections.abc import Iterable, Sequence

from mpiad.compat.mpi4py import copy_handle
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import handles
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import real, stand_in

Ranges = Iterable[Sequence[int]]  # Each is the first rank, the last and the stride.

_NULL = "the group is null.\nFree a group after its last use."


def group_of(process: Process, members: Iterable[int]) -> MPI.Group:
    members = members if isinstance(members, range) else tuple(members)
    return process.groups.give(MPI.Group(), members) if members else MPI.Group(MPI.GROUP_EMPTY)


def members_of(process: Process, group: object) -> Sequence[int]:
    if not isinstance(group, MPI.Group):
        raise TypeError(f"expected a group, and got {type(group).__name__}.")
    if members := process.groups.get(group):
        return members
    if not group or handles.is_made_up(group):
        raise Invalid(MPI.ERR_GROUP, _NULL)
    world = real.Comm.Get_group(MPI.COMM_WORLD)
    translated = real.Group.Translate_ranks(group, None, world)
    real.Group.Free(world)
    return tuple(translated)


def comparison(first: Sequence[int], second: Sequence[int]) -> int:
    if list(first) == list(second):
        return MPI.IDENT
    return MPI.SIMILAR if set(first) == set(second) else MPI.UNEQUAL


def _chosen(members: Sequence[int], ranks: Iterable[int]) -> list[int]:
    places = list(map(operator.index, ranks))
    if len(set(places)) < len(places) or not all(0 <= place < len(members) for place in places):
        raise Invalid(MPI.ERR_RANK, f"the ranks must be distinct and from 0 to {len(members) - 1}.")
    return [members[place] for place in places]


def _without(members: Iterable[int], others: Iterable[int]) -> list[int]:
    excluded = set(others)
    return [member for member in members if member not in excluded]


def _expanded(ranges: Ranges) -> list[int]:
    return [
        rank
        for first, last, step in ranges
        for rank in range(first, last + (1 if step > 0 else -1), step)
    ]


@stand_in(MPI.Group, "Get_size")
def _size(process: Process, group: MPI.Group) -> int:
    return len(members_of(process, group))


@stand_in(MPI.Group, "Get_rank")
def _rank(process: Process, group: MPI.Group) -> int:
    members = members_of(process, group)
    return members.index(process.rank) if process.rank in members else MPI.UNDEFINED


@stand_in(MPI.Group, "Translate_ranks")
def _translate(
    process: Process,
    source: MPI.Group,
    ranks: Iterable[int] | None = None,
    group: MPI.Group | None = None,
) -> list[int]:
    members = members_of(process, source)
    world = process.comms[MPI.COMM_WORLD.handle].members
    others = world if group is None else members_of(process, group)
    places = {member: place for place, member in enumerate(others)}
    return [
        rank if rank == MPI.PROC_NULL else places.get(members[rank], MPI.UNDEFINED)
        for rank in (range(len(members)) if ranks is None else ranks)
    ]


@stand_in(MPI.Group, "Compare")
def _compare(process: Process, first: MPI.Group, group: MPI.Group) -> int:
    return comparison(members_of(process, first), members_of(process, group))


@stand_in(MPI.Group, "Dup")
def _duplicate(process: Process, group: MPI.Group) -> MPI.Group:
    return group_of(process, members_of(process, group))


@stand_in(MPI.Group, "Union")
def _union(process: Process, cls: type, group1: MPI.Group, group2: MPI.Group) -> MPI.Group:
    first, second = members_of(process, group1), members_of(process, group2)
    return group_of(process, dict.fromkeys([*first, *second]))


@stand_in(MPI.Group, "Intersection", "Intersect")
def _intersection(process: Process, cls: type, group1: MPI.Group, group2: MPI.Group) -> MPI.Group:
    first, second = members_of(process, group1), members_of(process, group2)
    return group_of(process, _without(first, _without(first, second)))


@stand_in(MPI.Group, "Difference")
def _difference(process: Process, cls: type, group1: MPI.Group, group2: MPI.Group) -> MPI.Group:
    return group_of(process, _without(members_of(process, group1), members_of(process, group2)))


@stand_in(MPI.Group, "Incl")
def _include(process: Process, group: MPI.Group, ranks: Iterable[int]) -> MPI.Group:
    return group_of(process, _chosen(members_of(process, group), ranks))


@stand_in(MPI.Group, "Excl")
def _exclude(process: Process, group: MPI.Group, ranks: Iterable[int]) -> MPI.Group:
    members = members_of(process, group)
    return group_of(process, _without(members, _chosen(members, ranks)))


@stand_in(MPI.Group, "Range_incl")
def _include_ranges(process: Process, group: MPI.Group, ranks: Ranges) -> MPI.Group:
    return _include(process, group, _expanded(ranks))


@stand_in(MPI.Group, "Range_excl")
def _exclude_ranges(process: Process, group: MPI.Group, ranks: Ranges) -> MPI.Group:
    return _exclude(process, group, _expanded(ranks))


@stand_in(MPI.Group, "Free")
def _free(process: Process, group: MPI.Group) -> None:
    members_of(process, group)
    if handles.is_made_up(group):
        process.groups.retire(group)
    elif group == MPI.GROUP_EMPTY and group is not MPI.GROUP_EMPTY:
        copy_handle(group, MPI.GROUP_NULL)
    else:
        real.Group.Free(group)
