"""From a rank's steps in the model to the calls that its program made.

A step is some posts and then a wait. It becomes a call for each nonblocking post, and one for the
wait, which also has the posts that the same blocking call made. A rank's calls are its *lane*.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mpiad.errors import Site
from mpiad.mpi_model import Operation, RankStep


@dataclass(eq=False)
class DrawnCall:
    """One MPI call on one rank, with the operations that it posts and those that it waits for."""

    rank: int
    name: str
    site: Site
    posts: Sequence[Operation] = ()
    waits: Sequence[Operation] = ()
    is_stuck: bool = False
    origin: "DrawnCall | None" = None  # In the adjoint, the call that it reverses.
    is_held: bool = False  # In the adjoint, whether it is posted late, to keep its channel's order.

    @property
    def operations(self) -> list[Operation]:
        return list(dict.fromkeys([*self.posts, *self.waits]))


Lanes = Mapping[int, Sequence[DrawnCall]]  # By rank.


def all_calls(lanes: Lanes) -> list[DrawnCall]:
    return [call for lane in lanes.values() for call in lane]


def line_of(thing: Operation | RankStep) -> Site:
    """The site without the variable that it assigns."""
    return Site(thing.site.file, thing.site.line)


def envelope(operation: Operation) -> tuple[int, int]:
    """The peer and the tag, as they matched."""
    if operation.partner and operation.kind != "send":
        return operation.partner.rank, operation.partner.tag
    return operation.peer, operation.tag


def companions(operation: Operation) -> list[Operation]:
    """All the ends of an operation's message, the sender first, or of its collective, by rank."""
    if operation.round:
        return sorted(operation.round.operations.values(), key=lambda other: other.rank)
    if operation.kind == "probe" or not operation.partner:
        return [operation]
    if operation.kind == "send":
        return [operation, operation.partner]
    return [operation.partner, operation]


def forward(rank: int, steps: Sequence[RankStep]) -> list[DrawnCall]:
    """A rank's lane, without mpiad's own calls, which include running a recording again."""
    posted = [
        op for step in steps for op in step.posts if op.sweep == "forward" and not op.is_internal
    ]
    recorded = {line_of(operation) for operation in posted if not operation.is_interpreted}
    own = {op for op in posted if not (op.is_interpreted and line_of(op) in recorded)}
    return [call for step in steps for call in _of_step(rank, step, own)]


def _of_step(rank: int, step: RankStep, own: set[Operation]) -> Iterator[DrawnCall]:
    awaited = step.operations if step.completed is None else step.completed
    waits = [op for op in awaited if op in own]
    blocking = [op for op in step.posts if op in waits and _is_blocking(op, step)]
    for operation in step.posts:
        if operation in own and operation not in blocking and operation.kind != "probe":
            prefix = "i" if operation.is_interpreted else ""
            yield DrawnCall(rank, prefix + _name(operation), line_of(operation), [operation])
    if waits and step.wants != "cancel":
        name = joined(map(_name, blocking)) or step.call
        yield DrawnCall(rank, name, line_of(step), blocking, waits, is_stuck=step.completed is None)


def _name(operation: Operation) -> str:
    return "recv" if operation.call == "receive" else operation.call


def _is_blocking(operation: Operation, step: RankStep) -> bool:
    """Whether one call both posts the operation and makes the step's wait."""
    if operation.is_interpreted:
        # In a jaxpr every call is a post and a wait, so only their line can tell.
        return [post for post in step.posts if line_of(post) == line_of(step)] == [operation]
    return operation.call == step.call and line_of(operation) == line_of(step)


def joined(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
