"""What a rank and the model tell each other.

Once a run is over, its steps and their operations are its events.

Ranks are those of the world throughout.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from mpiad.errors import Site
from mpiad.mpi_model.runs import ByteRuns

T = TypeVar("T")

OperationKind = Literal["send", "receive", "probe", "collective", "turn", "local"]
Wants = Literal["all", "any", "some", "cancel", "end"]
# A poll does not block. A wait with a time limit gives up once no rank can go on. A sleep lets
# others go first.
Persistence = Literal["blocks", "polls", "gives up", "yields"]

ANY = -1  # As a source or a tag.
NOWHERE = Site("", 0)  # For what happens on no line of the program.
PICKLED = ("a pickled object",)


class CommContext(NamedTuple):
    """A communicator, or the like for a file or a window."""

    key: str  # The same on all its ranks.
    members: Sequence[int]
    name: str  # Empty for the world.


class Amount(NamedTuple):
    """How much travels, or has room, and as what."""

    size: int | None  # In bytes. None if any size will do.
    types: tuple[str, ...] = ()  # The datatype's elements, which repeat. Empty for mere bytes.
    dtype: str = ""  # That of the array behind it, if there is one.


NOTHING = Amount(0)


class Payload(NamedTuple):
    amount: Amount
    data: bytes = b""


class Share(NamedTuple):
    """One rank's part in a collective.

    Payloads and amounts are the same for each peer, or given by peer.
    """

    name: str
    # The ranks that it cannot do without, even if it does not synchronise.
    sources: Collection[int]
    gives: Payload | Mapping[int, Payload] | None = None
    takes: Amount | Mapping[int, Amount] | None = None
    root: int | None = None
    operator: str = ""
    # These two are for the calls in which all ranks must agree on them.
    is_in_place: bool = False
    counts: tuple[int, ...] = ()

    def payload_for(self, rank: int) -> Payload:
        if isinstance(self.gives, Payload):
            return self.gives
        return (self.gives or {}).get(rank, Payload(NOTHING))


class Past(NamedTuple):
    """What must have happened before a step began, however much MPI buffers."""

    # For each rank, how many of its steps have returned. None before the first choice.
    steps: np.ndarray | None
    rank: int = 0
    step: int = 0

    def steps_of(self, rank: int) -> int:
        if rank == self.rank:
            return self.step
        return 0 if self.steps is None else int(self.steps[rank])


class BsendSpace(NamedTuple):
    """The part of an attached buffer that a buffered send takes, in bytes."""

    buffer: int  # Among its rank's. One that has been emptied counts as new.
    needed: int
    room: int


@dataclass(eq=False, slots=True)
class WindowAccess:
    """A one-sided call, or a rank's own load or store, on the memory of a window."""

    runs: ByteRuns
    reads: bool  # Whether the rank learns what is there.
    writes: bool
    lock: "Operation | None" = None  # The lock under which it is made.
    turn: "Operation | None" = None  # Only an atomic access has one.
    held: Sequence["Operation"] = ()  # At that turn, the rank's locks on all windows.
    operator: str = ""
    types: tuple[str, ...] = ()
    completion: "Operation | None" = None  # The access is over once this is posted.


@dataclass(eq=False, slots=True)
class Operation:
    """What a rank posts.

    It is one end of a message, a probe, a share in a collective, or a turn on a window (see
    `turns`). A local one involves no other rank and is complete at once.
    """

    kind: OperationKind
    rank: int
    number: int  # Its place among the rank's operations.
    call: str
    site: Site
    context: CommContext
    peer: int = ANY  # As requested. The partner has what matched.
    tag: int = ANY
    amount: Amount = NOTHING
    data: bytes = b""
    # A send may also be "synchronous" or "buffered", and a probe "matching". A turn is "exclusive",
    # "shared" or "atomic". What `takes_back` a buffer has "released" or "changed" it.
    mode: str = "standard"
    share: Share | None = None
    sweep: str = "forward"  # Or "adjoint", and then the site is the line that it reverses.
    reverses: int | None = None  # The number of the forward operation.
    # Whether it is none of the program's messages, as when mpiad's ranks agree on errors.
    is_internal: bool = False
    # Whether a jaxpr makes it, and not the program's own call of mpi4py.
    is_interpreted: bool = False
    is_signal: bool = False  # Whether it only opens or closes an epoch on a window.
    follows_partner: bool = False  # Whether its partner must be posted first, as for Rsend.
    space: BsendSpace | None = None
    access: WindowAccess | None = None
    completes: Sequence[tuple[int, int]] = ()  # Accesses, each by its rank and its number.
    # These three are numbers of the rank's earlier operations.
    claims: int = 0  # The matching probe whose message a receive takes.
    releases: int = 0  # A lock.
    takes_back: int = 0  # A message whose request was freed, and whose buffer MPI may still need.

    # The model fills in the rest.
    posted: int = 0  # In which of the rank's steps.
    waited: int | None = None
    is_done: bool = False
    is_cancelled: bool = False
    partner: "Operation | None" = None
    round: Any = None  # A collective's `rounds.Round`.
    past: Past | None = None
    # For a lock: each rank's last lock that excluded it, and the operation that ends it.
    predecessors: Sequence["Operation"] = ()
    release: "Operation | None" = None
    is_held_across_a_wait: bool = False

    def accepts(self, send: "Operation") -> bool:
        return self.peer in (ANY, send.rank) and self.tag in (ANY, send.tag)


class Mention(NamedTuple):
    """A line of a finding."""

    rank: int
    call: str
    site: Site
    operation: Operation | None = None
    waiting: "RankStep | None" = None
    remark: str = ""
    sweep: str = "forward"

    @staticmethod
    def of(operation: Operation, waiting: "RankStep | None" = None, remark: str = "") -> "Mention":
        return Mention(
            operation.rank,
            operation.call,
            operation.site,
            operation,
            waiting,
            remark,
            operation.sweep,
        )


class Fault(NamedTuple):
    kind: str
    headline: str
    mentions: Sequence[Mention]
    fix: str = ""
    details: Sequence[str] = ()
    sweep: str = "forward"
    cycle: Sequence[Operation] = ()  # Each waits for the rank of the next.


@dataclass(eq=False, slots=True)
class RankStep:
    """What a rank has posted since it last waited, and what it waits for now."""

    call: str
    site: Site  # At the end, that of a `sys.exit`.
    posts: Sequence[Operation] = ()
    numbers: Sequence[int] = ()
    wants: Wants = "all"
    patience: Persistence = "blocks"
    drains: bool = False  # Whether it waits until buffered sends have left their buffer.
    is_bounded: bool = False  # For a poll, whether it is certain not to be repeated for ever.
    # For a poll that follows a failed one, how far its loop has come. See `polling`.
    progress: Hashable = None
    faults: Sequence[Fault] = ()
    gaps: Sequence[str] = ()  # Why the verdict is incomplete.
    # At the end, whether it came early, so that the others' waiting proves nothing.
    has_failed: bool = False
    unwaited: Sequence[int] = ()  # At the end, the requests that are still open.

    # The model fills in the rest.
    operations: Sequence[Operation] = ()
    completed: Sequence[Operation] | None = None  # None until the step has returned.
    loop: Sequence["RankStep"] = ()  # For a poll that is repeated, all the polls of its loop.

    @property
    def key(self) -> Hashable:
        """A key that is equal for polls that ask the same."""
        asked = (
            (op.context.key, op.peer, op.tag) if op.kind == "probe" else op.number
            for op in self.operations
        )
        return self.site, self.wants, *asked


@dataclass(eq=False, slots=True)
class Shares:
    """What the ranks have brought to a collective."""

    by_rank: dict[int, Share] = field(default_factory=dict)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """A result that is the same on many ranks, and that only the first of them makes."""
        if key not in self._results:
            self._results[key] = make()
        return self._results[key]

    def data_of(self, rank: int) -> bytes:
        """What a rank gives, if that is the same for every peer."""
        return self.by_rank[rank].payload_for(rank).data


class Arrival(NamedTuple):
    """The news that an operation has completed."""

    number: int
    source: int = ANY
    tag: int = ANY
    size: int = 0
    data: Any = None  # Bytes, or the `Shares` of a collective.
    is_cancelled: bool = False


class Reply(NamedTuple):
    arrivals: Sequence[Arrival]
    completed: Sequence[int]  # The operations that the step returns.
    is_hopeless: bool = False  # Whether a poll has failed while no other rank could go on.
