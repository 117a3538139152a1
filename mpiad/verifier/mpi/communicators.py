"""Communicators: what a rank knows of each, and making and freeing them.

A program may copy one, as in `MPI.Intracomm(comm)`, so they are known by their handles. The n-th
that each rank makes has the handle of the n-th of some real ones of one rank.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpiad.compat.mpi4py import nullify
from mpiad.errors import user_site
from mpiad.mpi_model import ANY, Amount, CommContext, Payload, Share
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import groups, requests, shapes
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import integer, real, stand_in
from mpiad.verifier.mpi.transfers import Transfer

_NULL = (
    "the communicator is COMM_NULL.\nTest `comm != MPI.COMM_NULL` on ranks that may not be in it,"
    " and free it last."
)
_TWINS = (
    "The function uses several older communicators with the same ranks, which the verifier cannot"
    " tell apart."
)
_BUILT_IN = (MPI.TAG_UB, MPI.IO, MPI.WTIME_IS_GLOBAL, MPI.LASTUSEDCODE)

# By the kind of topology, which mpi4py checks.
_spares: dict[type, list[MPI.Comm]] = defaultdict(list)
# By keyval, what copies an attribute and what deletes it.
_callbacks: dict[int, tuple[Any, Any]] = {}


@dataclass(eq=False)
class Comm:
    context: CommContext
    rank: int
    name: str = ""
    topology: shapes.Topology | None = None
    original: MPI.Comm | None = None  # On a live rank, if it is a real one.
    made: MPI.Comm | None = None
    twin: MPI.Comm | None = None  # The duplicate that mpi4py keeps for its own messages.
    attributes: dict[int, Any] = field(default_factory=dict)

    @property
    def members(self) -> Sequence[int]:
        return self.context.members

    def edges(self) -> tuple[list[int], list[int]]:
        """This rank's sources and destinations."""
        if self.topology is None:
            raise Invalid(MPI.ERR_TOPOLOGY, "the communicator has no topology.")
        return self.topology.edges(self.rank)

    def world_rank(self, rank: Any, role: str) -> int:
        rank, size = integer(rank), len(self.members)
        if role == "source" and rank == MPI.ANY_SOURCE:
            return ANY
        if not 0 <= rank < size:
            fix = "Use MPI.PROC_NULL where there is no neighbour, or wrap around with % size." * (
                role != "root"
            )
            code = MPI.ERR_ROOT if role == "root" else MPI.ERR_RANK
            raise Invalid(
                code, f"{role} is {rank}, but the ranks are 0 to {size - 1}.\n{fix}".strip()
            )
        return self.members[rank]


def begin(process: Process, size: int) -> None:
    """Give a rank the two communicators that it starts with."""
    world, alone = (
        CommContext("world", range(size), ""),
        CommContext(f"self{process.rank}", (process.rank,), "COMM_SELF"),
    )
    for comm, context, name in (
        (MPI.COMM_WORLD, world, "MPI_COMM_WORLD"),
        (MPI.COMM_SELF, alone, "MPI_COMM_SELF"),
    ):
        original = comm if process.is_live else None
        process.comms[comm.handle] = Comm(
            context, context.members.index(process.rank), name, original=original
        )


def end(process: Process) -> None:
    """Whoever still holds one of its communicators gets an error from the real MPI, and not a wrong
    result.
    """
    for comm in process.comms.values():
        if comm.made is not None:
            nullify(comm.made)


def lookup(process: Process, comm: MPI.Comm) -> Comm:
    if found := process.comms.get(comm.handle):
        return found  # type: ignore[no-any-return]
    if not comm or not process.is_live or any(comm in spares for spares in _spares.values()):
        raise Invalid(MPI.ERR_COMM, _NULL)
    if comm.Is_inter():
        process.lack("The verifier has no model of intercommunicators.")
    group = real.Comm.Get_group(comm)
    members = groups.members_of(group)
    real.Group.Free(group)
    key = f"older {members} {real.Comm.Get_topology(comm)} {real.Comm.Get_name(comm)}"
    if number := process.count(key):
        process.gaps.append(_TWINS)
    topology = shapes.of_real(comm)
    context = CommContext(
        f"{key} {number}", members, real.Comm.Get_name(comm) or "an older communicator"
    )
    process.comms[comm.handle] = Comm(
        context, real.Comm.Get_rank(comm), topology=topology, original=MPI.Comm(comm)
    )
    return lookup(process, comm)


def synchronise(process: Process, context: CommContext, name: str) -> Transfer:
    return Transfer(
        process, process.operation("collective", context, share=Share(name, context.members))
    )


def take_part(process: Process, comm: Comm, share: Share, deliver: Callable[[Any], Any]) -> Any:
    """In a blocking collective that has no buffers.

    Returns what `deliver` makes of the ranks' shares.
    """
    return Transfer(
        process, process.operation("collective", comm.context, share=share), deliver=deliver
    ).wait()


def exchange(process: Process, comm: Comm, item: Any, combine: Callable[[list[Any]], Any]) -> Any:
    """A collective in which each rank brings a plain item, and all get what is made of those."""

    def deliver(shares: Any) -> Any:
        return shares.once(
            "items", lambda: combine([shares.by_rank[rank].gives.data for rank in comm.members])
        )

    return take_part(
        process, comm, Share(process.call, comm.members, Payload(Amount(None), item)), deliver
    )


def make(
    process: Process, parent: CommContext, members: Sequence[int], kind: Any, topology: Any = None
) -> Any:
    """Every rank of the parent calls this, in the same order."""
    key = f"{parent.key}/{process.count(parent.key)}"
    new = next(base for base in kind.__mro__ if base.__module__ == MPI.__name__).__new__
    if process.rank not in members:
        return new(kind)
    spares = _spares[type(topology)]
    spare = next((spare for spare in spares if spare.handle not in process.comms), None)
    if spare is None:
        spares.append(spare := shapes.real_alone(topology))
    made = new(kind, spare)
    context = CommContext(f"{key}.{members[0]}", members, f"the communicator made at {user_site()}")
    process.comms[spare.handle] = Comm(
        context, members.index(process.rank), topology=topology, made=made
    )
    return made


@stand_in(MPI.Comm, "Get_rank")
def _rank(process: Process, comm: MPI.Comm) -> int:
    return lookup(process, comm).rank


@stand_in(MPI.Comm, "Get_size")
def _size(process: Process, comm: MPI.Comm) -> int:
    return len(lookup(process, comm).members)


@stand_in(MPI.Comm, "Get_group")
def _group(process: Process, comm: MPI.Comm) -> MPI.Group:
    return groups.group_of(lookup(process, comm).members)


@stand_in(MPI.Comm, "Compare")
def _compare(process: Process, first: MPI.Comm, comm: MPI.Comm) -> int:
    result = groups.comparison(lookup(process, first).members, lookup(process, comm).members)
    return MPI.CONGRUENT if result == MPI.IDENT and first != comm else result


@stand_in(MPI.Comm, "Get_name")
def _name(process: Process, comm: MPI.Comm) -> str:
    return real.Comm.Get_name(comm) if (found := lookup(process, comm)).original else found.name  # type: ignore[no-any-return]


@stand_in(MPI.Comm, "Set_name")
def _set_name(process: Process, comm: MPI.Comm, name: str) -> None:
    lookup(process, comm).name = name


def _copy(process: Process, comm: MPI.Comm) -> Any:
    old = lookup(process, comm)
    copy = make(process, old.context, old.members, type(comm), old.topology)
    for keyval, value in list(old.attributes.items()):
        if copier := _callbacks.get(keyval, (None, None))[0]:
            value = value if copier is True else copier(comm, keyval, value)
            if value is not NotImplemented:
                lookup(process, copy).attributes[keyval] = value
    return copy


@stand_in(MPI.Comm, "Dup", "Clone", "Dup_with_info")
def _duplicate(process: Process, comm: MPI.Comm, info: Any = None) -> Any:
    synchronise(process, lookup(process, comm).context, "Dup").wait()
    return _copy(process, comm)


@stand_in(MPI.Comm, "Idup", "Idup_with_info")
def _start_duplicate(process: Process, comm: MPI.Comm, info: Any = None) -> tuple[Any, MPI.Request]:
    return _copy(process, comm), requests.started(
        synchronise(process, lookup(process, comm).context, "Idup")
    )


def partition(process: Process, comm: Comm, color: Any, key: int) -> Sequence[int]:
    """Collective. The ranks with this rank's color, in the order of their keys."""

    def parts(items: list[tuple[Any, int]]) -> dict[Any, list[int]]:
        found: dict[Any, list[int]] = {}
        for (color, _), member in sorted(zip(items, comm.members), key=lambda pair: pair[0][1]):
            found.setdefault(color, []).append(member)
        return found

    members = exchange(process, comm, (color, integer(key)), parts)[color]
    return () if color == MPI.UNDEFINED else members  # type: ignore[no-any-return]


@stand_in(MPI.Comm, "Split")
def _split(process: Process, comm: MPI.Comm, color: int = 0, key: int = 0) -> Any:
    if integer(color) < 0 and color != MPI.UNDEFINED:
        raise Invalid(
            MPI.ERR_ARG,
            f"color is {color}.\nUse a color of 0 or more, or MPI.UNDEFINED to stay out.",
        )
    old = lookup(process, comm)
    return make(process, old.context, partition(process, old, int(color), key), MPI.Intracomm)


@stand_in(MPI.Comm, "Split_type")
def _split_type(
    process: Process, comm: MPI.Comm, split_type: int, key: int = 0, info: Any = None
) -> Any:
    """All ranks are on one node."""
    return _split(process, comm, MPI.UNDEFINED if split_type == MPI.UNDEFINED else 0, key)


@stand_in(MPI.Comm, "Create")
def _create(process: Process, comm: MPI.Comm, group: MPI.Group) -> Any:
    context, members = lookup(process, comm).context, groups.members_of(group)
    synchronise(process, context, "Create").wait()
    return make(process, context, members, MPI.Intracomm)


@stand_in(MPI.Intracomm, "Create_group")
def _create_group(process: Process, comm: MPI.Comm, group: MPI.Group, tag: int = 0) -> Any:
    members = groups.members_of(group)
    context = CommContext(
        f"{lookup(process, comm).context.key}/{tuple(members)}{tag}", members, "a group"
    )
    if process.rank in members:
        synchronise(process, context, "Create_group").wait()
    return make(process, context, members, MPI.Intracomm)


@stand_in(MPI.Comm, "Free", "Disconnect")
def _free(process: Process, comm: MPI.Comm) -> None:
    found = lookup(process, comm)
    if comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
        raise Invalid(MPI.ERR_COMM, "a predefined communicator cannot be freed.")
    for keyval in list(found.attributes):
        _delete_attribute(process, comm, keyval)
    del process.comms[comm.handle]
    nullify(comm)


@stand_in(MPI.Comm, "Set_errhandler")
def _set_errhandler(process: Process, comm: MPI.Comm, errhandler: Any) -> None:
    """Errors stay exceptions, so that they can be reported."""


@stand_in(MPI.Comm, "Create_keyval")
def _create_keyval(
    process: Process, cls: type, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False
) -> int:
    keyval: int = real.Comm.Create_keyval(copy_fn, delete_fn, nopython)
    _callbacks[keyval] = copy_fn, delete_fn
    return keyval


def _keeps_attributes(process: Process, comm: Comm) -> bool:
    """Whether the real MPI does.

    A `runtime.group.Group` of mpiad's makes communicators, so one that is real must stay out of a
    run.
    """
    return comm.original is not None and not process.is_group


@stand_in(MPI.Comm, "Get_attr")
def _get_attribute(process: Process, comm: MPI.Comm, keyval: int) -> Any:
    if keyval in _BUILT_IN:
        return real.Comm.Get_attr(MPI.COMM_WORLD, keyval)
    found = lookup(process, comm)
    # MPICH would start an mpiexec to ask it.
    if keyval in (MPI.UNIVERSE_SIZE, MPI.APPNUM) and not process.is_live:
        return len(found.members) if keyval == MPI.UNIVERSE_SIZE else 0
    return (
        real.Comm.Get_attr(comm, keyval)
        if _keeps_attributes(process, found)
        else found.attributes.get(keyval)
    )


@stand_in(MPI.Comm, "Set_attr")
def _set_attribute(process: Process, comm: MPI.Comm, keyval: int, attrval: Any) -> None:
    if _keeps_attributes(process, found := lookup(process, comm)):
        real.Comm.Set_attr(comm, keyval, attrval)
    else:
        _delete_attribute(process, comm, keyval)
        found.attributes[keyval] = attrval


@stand_in(MPI.Comm, "Delete_attr")
def _delete_attribute(process: Process, comm: MPI.Comm, keyval: int) -> None:
    if _keeps_attributes(process, found := lookup(process, comm)):
        real.Comm.Delete_attr(comm, keyval)
    elif keyval in found.attributes:
        if deleter := _callbacks.get(keyval, (None, None))[1]:
            deleter(comm, keyval, found.attributes[keyval])
        del found.attributes[keyval]


# What mpi4py.util needs.


@stand_in(MPI, "_comm_lock")
def _lock(process: Process, comm: MPI.Comm, key: Any = None) -> Any:
    return contextlib.nullcontext()


@stand_in(MPI, "_commctx_intra")
def _twin(process: Process, comm: MPI.Comm) -> tuple[Any, int]:
    found = lookup(process, comm)
    if found.twin is None:
        found.twin = _duplicate(process, MPI.Intracomm(comm))
    return found.twin, 0
