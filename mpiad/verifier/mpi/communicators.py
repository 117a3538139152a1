"""Communicators: what a rank knows of each, and making and freeing them.

A program may copy one, as in `MPI.Intracomm(comm)`, so they are known by their handles. The n-th
that each rank makes has the handle of the n-th of some real ones of one rank.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mpiad.compat.mpi4py import nullify
from mpiad.errors import user_site
from mpiad.mpi_model import ANY, Amount, CommContext, Payload, Share, Shares
from mpiad.runtime.mpi import MPI
from mpiad.verifier.mpi import groups, requests, shapes
from mpiad.verifier.mpi.failures import Invalid
from mpiad.verifier.mpi.process import Process
from mpiad.verifier.mpi.standins import integer, real, stand_in
from mpiad.verifier.mpi.transfers import ModelTransfer

T = TypeVar("T")

_NULL = (
    "the communicator is COMM_NULL.\n"
    "Test `comm != MPI.COMM_NULL` on ranks that may not be in it, and free it last."
)
_UNFINISHED = "the Idup that makes the communicator is still open.\nWait for its request first."
_TWINS = (
    "The function uses several older communicators with the same ranks, "
    "which the verifier cannot tell apart."
)
_NO_NEIGHBOUR = "Use MPI.PROC_NULL where there is no neighbour, or wrap around with % size."
_OTHER_GROUPS = (
    "the ranks of its group pass different groups.\n"
    "Pass the same group, in the same order, on all of its ranks."
)

# By the kind of topology, which mpi4py checks. There are as many as one rank has held at once.
_spares: dict[type, list[MPI.Comm]] = defaultdict(list)


class Attribute(NamedTuple):
    """A value with its keyval's callbacks, which outlast the keyval."""

    value: object
    copy: Callable[..., object] | bool | None
    delete: Callable[..., object] | None


@dataclass(eq=False)
class Comm:
    """What a rank knows of a communicator."""

    context: CommContext
    rank: int
    name: str = ""
    topology: shapes.Topology | None = None
    original: MPI.Comm | None = None  # On a live rank, if it is a real one.
    made: MPI.Comm | None = None
    twin: MPI.Comm | None = None  # The duplicate that mpi4py keeps for its own messages.
    attributes: dict[int, Attribute] = field(default_factory=dict)
    awaited: int = 0  # The number of the Idup that makes it.

    @property
    def members(self) -> Sequence[int]:
        return self.context.members

    def edges(self) -> tuple[list[int], list[int]]:
        """This rank's sources and destinations."""
        if self.topology is None:
            raise Invalid(MPI.ERR_TOPOLOGY, "the communicator has no topology.")
        return self.topology.edges(self.rank)

    def world_rank(self, rank: object, role: str) -> int:
        """The rank in the world for an argument, whose name is `role`."""
        number, size = integer(rank), len(self.members)
        if role == "source" and number == MPI.ANY_SOURCE:
            return ANY
        if 0 <= number < size:
            return self.members[number]
        text = f"{role} is {number}, but the ranks are 0 to {size - 1}."
        if role == "root":
            raise Invalid(MPI.ERR_ROOT, text)
        raise Invalid(MPI.ERR_RANK, f"{text}\n{_NO_NEIGHBOUR}")

    def delete_attribute(self, comm: MPI.Comm, keyval: int) -> None:
        if attribute := self.attributes.get(keyval):
            if attribute.delete:
                attribute.delete(comm, keyval, attribute.value)
            del self.attributes[keyval]


def begin(process: Process, size: int) -> None:
    """Give a rank the two communicators that it starts with."""
    world = CommContext("world", range(size), "")
    alone = CommContext(f"self{process.rank}", (process.rank,), "COMM_SELF")
    for comm, context, name in (
        (MPI.COMM_WORLD, world, "MPI_COMM_WORLD"),
        (MPI.COMM_SELF, alone, "MPI_COMM_SELF"),
    ):
        rank = context.members.index(process.rank)
        original = comm if process.is_live else None
        process.comms[comm.handle] = Comm(context, rank, name, original=original)


def end(process: Process) -> None:
    """Make a rank's communicators null, so that the real MPI gives no wrong result on one."""
    for comm in process.comms.values():
        if comm.made is not None:
            nullify(comm.made)


def lookup(process: Process, comm: MPI.Comm) -> Comm:
    if found := process.comms.get(comm.handle):
        if found.awaited in process.open:
            raise Invalid(MPI.ERR_COMM, _UNFINISHED)
        return found
    if not comm or not process.is_live or any(comm in spares for spares in _spares.values()):
        raise Invalid(MPI.ERR_COMM, _NULL)
    if comm.Is_inter():
        process.lack("The verifier has no model of intercommunicators.")
    group = real.Comm.Get_group(comm)
    members = groups.members_of(process, group)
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


def synchronise(process: Process, context: CommContext, name: str) -> ModelTransfer:
    """Post a collective that moves no data and waits for all ranks."""
    share = Share(name, context.members)
    return ModelTransfer(process, process.operation("collective", context, share=share))


def may_synchronise(process: Process, context: CommContext, share: Share) -> None:
    """Make a collective that needs no other rank, though an MPI may wait for them all the same."""
    ModelTransfer(process, process.operation("collective", context, share=share)).wait()


def take_part(process: Process, comm: Comm, share: Share, deliver: Callable[[Shares], T]) -> T:
    """Make a blocking collective without buffers, and return what `deliver` makes of the shares."""
    operation = process.operation("collective", comm.context, share=share)
    return ModelTransfer(process, operation, deliver=deliver).wait()


def exchange(process: Process, comm: Comm, item: Any, combine: Callable[[list[Any]], T]) -> T:
    """Make a collective in which each rank brings an item, and all get what is made of those."""

    def deliver(shares: Shares) -> T:
        return shares.once("items", lambda: combine(list(map(shares.data_of, comm.members))))

    share = Share(process.call, comm.members, Payload(Amount(None), item))
    return take_part(process, comm, share, deliver)


def make(
    process: Process,
    parent: CommContext,
    members: Sequence[int],
    kind: type[MPI.Comm],
    topology: shapes.Topology | None = None,
) -> MPI.Comm:
    """Make a communicator. Every rank of the parent calls this, in the same order."""
    key = f"{parent.key}/{process.count(parent.key)}"
    new: Any = next(base for base in kind.__mro__ if base.__module__ == MPI.__name__).__new__
    if process.rank not in members:
        return new(kind)
    process.note_made("communicators", len(process.comms))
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
    return groups.group_of(process, lookup(process, comm).members)


@stand_in(MPI.Comm, "Compare")
def _compare(process: Process, first: MPI.Comm, comm: MPI.Comm) -> int:
    result = groups.comparison(lookup(process, first).members, lookup(process, comm).members)
    return MPI.CONGRUENT if result == MPI.IDENT and first != comm else result


@stand_in(MPI.Comm, "Get_name")
def _name(process: Process, comm: MPI.Comm) -> str:
    found = lookup(process, comm)
    return str(real.Comm.Get_name(comm)) if found.original else found.name


@stand_in(MPI.Comm, "Set_name")
def _set_name(process: Process, comm: MPI.Comm, name: str) -> None:
    lookup(process, comm).name = name


def _copy(process: Process, comm: MPI.Comm) -> MPI.Comm:
    old = lookup(process, comm)
    copy = make(process, old.context, old.members, type(comm), old.topology)
    for keyval, attribute in list(old.attributes.items()):
        value = attribute.value
        if callable(attribute.copy):
            value = attribute.copy(comm, keyval, value)
        if attribute.copy and value is not NotImplemented:
            lookup(process, copy).attributes[keyval] = attribute._replace(value=value)
    return copy


@stand_in(MPI.Comm, "Dup", "Clone", "Dup_with_info")
def _duplicate(process: Process, comm: MPI.Comm, info: object = None) -> MPI.Comm:
    synchronise(process, lookup(process, comm).context, "Dup").wait()
    return _copy(process, comm)


@stand_in(MPI.Comm, "Idup", "Idup_with_info")
def _start_duplicate(
    process: Process, comm: MPI.Comm, info: object = None
) -> tuple[MPI.Comm, MPI.Request]:
    copy = _copy(process, comm)
    transfer = synchronise(process, lookup(process, comm).context, "Idup")
    (lookup(process, copy).awaited,) = transfer.numbers
    return copy, requests.started(process, transfer)


def partition(process: Process, comm: Comm, color: Hashable, key: int) -> Sequence[int]:
    """The ranks that pass this rank's color to this collective, in the order of their keys."""

    def parts(items: list[tuple[Hashable, int]]) -> dict[Hashable, list[int]]:
        found: dict[Hashable, list[int]] = {}
        for (color, _), member in sorted(zip(items, comm.members), key=lambda pair: pair[0][1]):
            found.setdefault(color, []).append(member)
        return found

    members = exchange(process, comm, (color, integer(key)), parts)[color]
    return () if color == MPI.UNDEFINED else members


@stand_in(MPI.Comm, "Split")
def _split(process: Process, comm: MPI.Comm, color: int = 0, key: int = 0) -> MPI.Comm:
    if integer(color) < 0 and color != MPI.UNDEFINED:
        raise Invalid(
            MPI.ERR_ARG,
            f"color is {color}.\nUse a color of 0 or more, or MPI.UNDEFINED to stay out.",
        )
    old = lookup(process, comm)
    return make(process, old.context, partition(process, old, int(color), key), MPI.Intracomm)


@stand_in(MPI.Comm, "Split_type")
def _split_type(
    process: Process, comm: MPI.Comm, split_type: int, key: int = 0, info: object = None
) -> MPI.Comm:
    """Split as if all ranks were on one node."""
    return _split(process, comm, MPI.UNDEFINED if split_type == MPI.UNDEFINED else 0, key)


def _subgroup(process: Process, comm: Comm, group: MPI.Group) -> tuple[int, ...]:
    members = tuple(groups.members_of(process, group))
    if not set(members) <= set(comm.members):
        raise Invalid(MPI.ERR_GROUP, "the group has ranks that are not in the communicator.")
    return members


@stand_in(MPI.Comm, "Create")
def _create(process: Process, comm: MPI.Comm, group: MPI.Group) -> MPI.Comm:
    old = lookup(process, comm)
    members = _subgroup(process, old, group)
    passed = exchange(process, old, members, lambda items: dict(zip(old.members, items)))
    if any(passed[member] != members for member in members):
        raise Invalid(MPI.ERR_GROUP, _OTHER_GROUPS)
    return make(process, old.context, members, MPI.Intracomm)


@stand_in(MPI.Intracomm, "Create_group")
def _create_group(process: Process, comm: MPI.Comm, group: MPI.Group, tag: int = 0) -> MPI.Comm:
    old = lookup(process, comm)
    members = _subgroup(process, old, group)
    if integer(tag) < 0:
        raise Invalid(MPI.ERR_TAG, f"the tag is {tag}.\nUse a tag from 0 to 32767.")
    context = CommContext(f"{old.context.key}/{members}{tag}", members, "a group")
    if process.rank in members:
        synchronise(process, context, "Create_group").wait()
    return make(process, context, members, MPI.Intracomm)


@stand_in(MPI.Comm, "Free", "Disconnect")
def _free(process: Process, comm: MPI.Comm) -> None:
    found = lookup(process, comm)
    if comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
        raise Invalid(MPI.ERR_COMM, "a predefined communicator cannot be freed.")
    if process.call == "Disconnect":
        _disconnect(process, found.context)
    elif not process.is_from_mpiad:  # The recorder may put it off on some ranks.
        may_synchronise(process, found.context, Share(process.call, ()))
    for keyval in list(found.attributes):
        found.delete_attribute(comm, keyval)
    del process.comms[comm.handle]
    process.fatal.discard(comm.handle)
    nullify(comm)


def _disconnect(process: Process, context: CommContext) -> None:
    if any(transfer.operation.context.key == context.key for transfer in process.open.values()):
        raise Invalid(MPI.ERR_PENDING, "a request on it is still open.\nWait for that first.")
    synchronise(process, context, process.call).wait()


@stand_in(MPI.Comm, "Set_errhandler")
@stand_in(MPI.Win, "Set_errhandler")
def _set_errhandler(process: Process, owner: MPI.Comm | MPI.Win, errhandler: object) -> None:
    if errhandler in (MPI.ERRORS_ARE_FATAL, MPI.ERRORS_ABORT):
        process.fatal.add(owner.handle)
    else:
        process.fatal.discard(owner.handle)


# What mpi4py.util needs.


@stand_in(MPI, "_comm_lock")
def _lock(process: Process, comm: MPI.Comm, key: object = None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


@stand_in(MPI, "_commctx_intra")
def _twin(process: Process, comm: MPI.Comm) -> tuple[MPI.Comm, int]:
    found = lookup(process, comm)
    if found.twin is None:
        found.twin = _duplicate(process, MPI.Intracomm(comm))
    return found.twin, 0
