"""The table of MPI operations: one row for each, from which all other modules learn about it.

There are three kinds of row:

- A `TransferRow` is a point-to-point call of mpi4py's, such as `Ssend`.
- A `CollectiveRow` is a collective. It says who sends and receives how many blocks, and from that
  follow its arguments, its counts and the way that it is recorded, simulated and printed.
- A `PrimitiveRow` is one of the few posts and waits to which all those calls come down.

`TRANSFER_METHODS` and `COLLECTIVE_METHODS` spell out the rows' methods in mpi4py: blocking,
nonblocking and persistent, on buffers and on pickled objects.

A new collective takes a row here, a case in `Start` in native/binding.cc, and a function in
`mpiad.ops`. If no collective is its dual, its rule goes in `mpiad/rules/collectives.py`.

This module imports only the standard library: the diagrams use it without JAX or MPI, and the build
reads it to write the C++ enums.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Role = Literal["send", "receive", "collective"]
Form = Literal["blocking", "nonblocking", "persistent"]
# How many blocks a rank sends or receives: none, one, or one for each rank or neighbour.
Blocks = Literal["none", "one", "each"]

MODES = ("standard", "synchronous", "buffered")  # Of a send.
DIFFERENTIABLE_OPERATORS = ("SUM", "PROD", "MAX", "MIN")
BY_GATHERING = "gathers all ranks' operands and cotangents, and reverses the reduction locally"
AS_MESSAGES = "messages"  # See `CollectiveRow.pickled_as`.

_ALL_FORMS: tuple[Form, ...] = ("blocking", "nonblocking", "persistent")
_NOT_PERSISTENT: tuple[Form, ...] = ("blocking", "nonblocking")


@dataclass(frozen=True, eq=False)
class TransferRow:
    """A point-to-point call."""

    name: str
    # To "replace" is to exchange within one buffer, and to "match" is to probe and take.
    action: Literal["send", "receive", "exchange", "replace", "probe", "match"]
    arguments: str  # Of the blocking method on buffers, by mpi4py's names.
    forms: tuple[Form, ...] = _ALL_FORMS
    pickled_forms: tuple[Form, ...] = _NOT_PERSISTENT
    mode: str = "standard"

    def parameters(self, form: Form, is_pickled: bool) -> tuple[str, ...]:
        """The names of a method's arguments, in order."""
        names = self.arguments.split()
        if is_pickled and self.action in ("send", "exchange"):
            names[0] = names[0].replace("buf", "obj")
        has_status = form == "blocking" or self.action in ("probe", "match")
        return tuple(name for name in names if name != "status" or has_status)


@dataclass(frozen=True, eq=False)
class CollectiveRow:
    """A collective call."""

    name: str
    sends: Blocks
    receives: Blocks
    dual: str | None  # The collective that is its adjoint under MPI.SUM, if one is.
    prose: str  # What its adjoint does.
    only_root: Literal["sends", "receives"] | None = None
    # For a reduction, whose operands a rank's result combines: those of all ranks, or those of the
    # ranks before it, with or without its own.
    combines: Literal["all", "inclusive", "exclusive"] | None = None
    # The suffixes of its methods. "v" takes counts, "w" datatypes too, and "_block" equal counts.
    variants: tuple[str, ...] = ("",)
    has_pickled_form: bool = True
    among_neighbours: bool = False

    @property
    def kind(self) -> str:
        """The row of `KINDS` that carries it out. A neighbourhood is a sparse alltoall."""
        return "alltoall" if self.among_neighbours else self.name

    @property
    def moves_data(self) -> bool:
        return self.sends != "none"

    @property
    def shares_result(self) -> bool:
        """Whether every rank ends up with the same result."""
        return (
            self.sends == "one"
            and self.only_root != "receives"
            and self.combines in (None, "all")
            and not self.among_neighbours
        )

    @property
    def has_one_buffer(self) -> bool:
        """Whether the root sends from the same argument that the others receive into."""
        return self.only_root == "sends" and self.sends == "one"

    @property
    def packed_variant(self) -> str:
        """The variant that takes blocks of any lengths, which is the one that mpiad calls."""
        return "v" if "v" in self.variants else ""

    @property
    def pickled_as(self) -> str:
        """What the recorder makes of the lower-case call: a row of `KINDS`, or `AS_MESSAGES`."""
        if self.combines or not self.moves_data:
            return self.name
        return "bcast" if self.shares_result else AS_MESSAGES

    def sends_on(self, rank: int, root: int | None) -> bool:
        return self.moves_data and (self.only_root != "sends" or rank == root)

    def receives_on(self, rank: int, root: int | None) -> bool:
        return self.moves_data and (self.only_root != "receives" or rank == root)

    def combined(self, rank: int) -> slice:
        """The ranks whose operands are in the result of a reduction on this rank."""
        if self.combines == "all":
            return slice(None)
        return slice(rank + (self.combines == "inclusive"))

    def is_undefined_on(self, rank: int) -> bool:
        """Whether this rank's result combines no operands, so that MPI leaves its buffer alone."""
        return self.combines == "exclusive" and rank == 0

    def method(self, form: Form, variant: str) -> "MpiMethod[CollectiveRow]":
        """One of its methods on buffers."""
        return COLLECTIVE_METHODS[_method_name(self.name + variant, form, is_pickled=False)]

    def parameters(self, form: Form, is_pickled: bool, variant: str) -> tuple[str, ...]:
        """The names of a method's arguments, in order."""
        names: list[str] = []
        if self.has_one_buffer:
            names = ["obj" if is_pickled else "buf"]
        elif self.moves_data:
            names = ["sendobj"] if is_pickled else ["sendbuf", "recvbuf"]
        if self.combines and self.sends == "each" and variant != "_block":
            names.append("recvcounts")
        if self.combines:
            names.append("op")
        if self.only_root:
            names.append("root")
        if form == "persistent":
            names.append("info")
        return tuple(names)


@dataclass(frozen=True, eq=False)
class PrimitiveRow:
    """An operation of a jaxpr. `mpiad.rules` has its rule, and native/handlers.h its handler."""

    name: str
    prose: str  # What its adjoint does.
    posts: Role | None = None
    completes: Role | None = None


_SEND = "buf dest tag"
_PROBE = "source tag status"
_TRANSFERS = (
    TransferRow("send", "send", _SEND),
    TransferRow("ssend", "send", _SEND, mode="synchronous"),
    TransferRow("bsend", "send", _SEND, mode="buffered"),
    # A ready send is valid as a standard one.
    TransferRow("rsend", "send", _SEND, pickled_forms=()),
    TransferRow("recv", "receive", "buf source tag status"),
    TransferRow(
        "sendrecv",
        "exchange",
        "sendbuf dest sendtag recvbuf source recvtag status",
        forms=_NOT_PERSISTENT,
        pickled_forms=("blocking",),
    ),
    TransferRow(
        "sendrecv_replace",
        "replace",
        "buf dest sendtag source recvtag status",
        forms=_NOT_PERSISTENT,
        pickled_forms=(),
    ),
    TransferRow("probe", "probe", _PROBE, forms=_NOT_PERSISTENT),
    TransferRow("mprobe", "match", _PROBE, forms=_NOT_PERSISTENT),
)

_EXCHANGED = "sends each block's cotangent back to the rank that the block came from"
# Each starts with its name, the blocks that a rank sends and receives, and its dual.
# fmt: off
_COLLECTIVES = (
    CollectiveRow(
        "barrier", "none", "none", None,
        "nothing: adjoint messages name their source and tag, so they need no synchronisation",
    ),
    CollectiveRow(
        "bcast", "one", "one", "reduce",
        "sums the cotangents on the root",
        only_root="sends",
    ),
    CollectiveRow(
        "reduce", "one", "one", "bcast",
        "broadcasts the root's cotangent",
        only_root="receives", combines="all",
    ),
    CollectiveRow(
        "allreduce", "one", "one", "allreduce",
        "sums the cotangents over all ranks",
        combines="all",
    ),
    CollectiveRow(
        "gather", "one", "each", "scatter",
        "scatters the root's cotangent",
        only_root="receives", variants=("", "v"),
    ),
    CollectiveRow(
        "scatter", "each", "one", "gather",
        "gathers the cotangents on the root",
        only_root="sends", variants=("", "v"),
    ),
    CollectiveRow(
        "allgather", "one", "each", "reduce_scatter",
        "sums the cotangents and gives each rank its own part",
        variants=("", "v"),
    ),
    CollectiveRow(
        "reduce_scatter", "each", "one", "allgather",
        "gathers the cotangents on all ranks",
        combines="all", variants=("", "_block"), has_pickled_form=False,
    ),
    CollectiveRow(
        "alltoall", "each", "each", "alltoall",
        _EXCHANGED,
        variants=("", "v", "w"),
    ),
    CollectiveRow(
        "scan", "one", "one", None,
        BY_GATHERING,
        combines="inclusive",
    ),
    CollectiveRow(
        "exscan", "one", "one", None,
        BY_GATHERING,
        combines="exclusive",
    ),
    CollectiveRow(
        "neighbor_allgather", "one", "each", "alltoall",
        _EXCHANGED,
        variants=("", "v"), among_neighbours=True,
    ),
    CollectiveRow(
        "neighbor_alltoall", "each", "each", "alltoall",
        _EXCHANGED,
        variants=("", "v", "w"), among_neighbours=True,
    ),
)
# fmt: on

_PRIMITIVES = (
    PrimitiveRow(
        "isend",
        "waits for the adjoint receive and adds what arrived to the cotangent of the data",
        posts="send",
    ),
    PrimitiveRow("irecv", "waits for the adjoint send", posts="receive"),
    PrimitiveRow(
        "icollective",
        "waits for the adjoint collective and adds its result to the cotangent of the data",
        posts="collective",
    ),
    PrimitiveRow(
        "wait_send", "posts a receive from the destination, with the same tag", completes="send"
    ),
    PrimitiveRow(
        "wait_recv",
        "posts a send of the cotangent to the source and with the tag that matched; "
        "what was not overwritten keeps its own",
        completes="receive",
    ),
    PrimitiveRow("wait_collective", "posts the adjoint collective", completes="collective"),
    PrimitiveRow("ready", "nothing: it only says which wait comes next"),
    PrimitiveRow("probe", "nothing: no data moves"),
    PrimitiveRow(
        "drop", "nothing; a send that has no wait posts its adjoint receive when that is needed"
    ),
)


# All that follows is derived from the rows.

Row = TypeVar("Row", TransferRow, CollectiveRow)


@dataclass(frozen=True, eq=False)
class MpiMethod(Generic[Row]):
    """One of the methods that mpi4py's communicators have for a row."""

    name: str
    row: Row
    form: Form
    is_pickled: bool
    parameters: tuple[str, ...]
    variant: str = ""

    @property
    def filled(self) -> str | None:
        """The argument into which the call may receive, if there is one."""
        if self.is_pickled or (isinstance(self.row, TransferRow) and self.row.action == "send"):
            return None
        return next((name for name in ("recvbuf", "buf") if name in self.parameters), None)


def _method_name(stem: str, form: Form, is_pickled: bool) -> str:
    name = {"blocking": stem, "nonblocking": f"i{stem}", "persistent": f"{stem}_init"}[form]
    return name if is_pickled else name.capitalize()


def _transfer_methods(row: TransferRow) -> Iterator[MpiMethod[TransferRow]]:
    for is_pickled in (False, True):
        for form in row.pickled_forms if is_pickled else row.forms:
            name = _method_name(row.name, form, is_pickled)
            yield MpiMethod(name, row, form, is_pickled, row.parameters(form, is_pickled))


def _collective_methods(row: CollectiveRow) -> Iterator[MpiMethod[CollectiveRow]]:
    for variant in row.variants:
        for form in _ALL_FORMS:
            name = _method_name(row.name + variant, form, is_pickled=False)
            yield MpiMethod(name, row, form, False, row.parameters(form, False, variant), variant)
    if row.has_pickled_form:
        yield MpiMethod(row.name, row, "blocking", True, row.parameters("blocking", True, ""))


TRANSFERS = {row.name: row for row in _TRANSFERS}
COLLECTIVES = {row.name: row for row in _COLLECTIVES}
PRIMITIVES = {row.name: row for row in _PRIMITIVES}
# The collectives that a jaxpr can hold and the native library can start.
KINDS = {row.name: row for row in _COLLECTIVES if row.kind == row.name}

TRANSFER_METHODS = {m.name: m for row in _TRANSFERS for m in _transfer_methods(row)}
COLLECTIVE_METHODS = {m.name: m for row in _COLLECTIVES for m in _collective_methods(row)}
_COLLECTIVES_BY_CALL = {name.lower(): method.row for name, method in COLLECTIVE_METHODS.items()}

# From the name of a primitive to the kind of request that it posts or completes.
POSTS: dict[str, Role] = {row.name: row.posts for row in _PRIMITIVES if row.posts}
WAITS: dict[str, Role] = {row.name: row.completes for row in _PRIMITIVES if row.completes}
# The primitives of which several can become one custom call.
FUSABLE = tuple(name for name, role in (POSTS | WAITS).items() if role != "collective")


def collective_of(call: str) -> CollectiveRow | None:
    """The row behind a method's name, in upper or lower case. None for any other call."""
    return _COLLECTIVES_BY_CALL.get(call.lower())


def markdown() -> str:
    """The tables that end docs/calls.md."""
    primitives = [(f"`{name}`", PRIMITIVES[name].prose) for name in sorted(PRIMITIVES)]
    collectives = [(f"`{name}`", _calls_of(name), row.prose) for name, row in KINDS.items()]
    first = _markdown_table(("Operation", "Its adjoint"), primitives)
    second = _markdown_table(("Collective", "Blocking calls", "Its adjoint"), collectives)
    return f"{first}\n{second}"


def _calls_of(kind: str) -> str:
    return ", ".join(
        f"`{name}`"
        for name, method in COLLECTIVE_METHODS.items()
        if method.row.kind == kind and method.form == "blocking"
    )


def _markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |\n" for cells in (headings, *rows))
    return first + "|---" * len(headings) + "|\n" + "".join(rest)
