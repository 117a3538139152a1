"""From a rank's steps to the calls that its program made."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from mpiad.errors import Site
from mpiad.verifier.model import Operation, Step


@dataclass(eq=False)
class Call:
    rank: int
    name: str
    site: Site
    posts: Sequence[Operation] = ()
    waits: Sequence[Operation] = ()
    is_stuck: bool = False
    origin: "Call | None" = None  # In the adjoint, the call that it reverses.
    is_held: bool = False  # In the adjoint, whether it is posted late, to keep its channel's order.

    @property
    def operations(self) -> list[Operation]:
        return list(dict.fromkeys([*self.posts, *self.waits]))


def line_of(thing: Operation | Step) -> Site:
    return Site(thing.site.file, thing.site.line)


def envelope(operation: Operation) -> tuple[int, int]:
    """The peer and the tag, as they matched."""
    partner = operation.partner
    return (
        (partner.rank, partner.tag)
        if partner and operation.kind != "send"
        else (operation.peer, operation.tag)
    )


def companions(operation: Operation) -> list[Operation]:
    """All the ends of its message or collective, the sender first."""
    if operation.round:
        return sorted(operation.round.operations.values(), key=lambda other: other.rank)
    if operation.kind == "probe" or not operation.partner:
        return [operation]
    return [operation, operation.partner][:: 1 if operation.kind == "send" else -1]


def forward(rank: int, steps: Sequence[Step]) -> list[Call]:
    """Without mpiad's own, which include running a recording again."""
    posted = [
        op for step in steps for op in step.posts if op.sweep == "forward" and not op.is_internal
    ]
    recorded = {line_of(operation) for operation in posted if not operation.is_interpreted}
    own = {op for op in posted if not (op.is_interpreted and line_of(op) in recorded)}
    return [call for step in steps for call in _of_step(rank, step, own)]


def _of_step(rank: int, step: Step, own: set[Operation]) -> Iterator[Call]:
    is_stuck = step.completed is None
    waits = [
        op for op in (step.operations if step.completed is None else step.completed) if op in own
    ]
    blocking = [op for op in step.posts if op in waits and _is_blocking(op, step)]
    for operation in step.posts:
        if operation in own and operation not in blocking and operation.kind != "probe":
            yield Call(
                rank,
                "i" * operation.is_interpreted + _name(operation),
                line_of(operation),
                [operation],
            )
    if waits and step.wants != "cancel":
        name = joined(map(_name, blocking)) or step.call
        yield Call(rank, name, line_of(step), blocking, waits, is_stuck)


def _name(operation: Operation) -> str:
    return "recv" if operation.call == "receive" else operation.call


def _is_blocking(operation: Operation, step: Step) -> bool:
    """In a jaxpr, every call is a post and a wait."""
    if operation.is_interpreted:
        return [post for post in step.posts if line_of(post) == line_of(step)] == [operation]
    return operation.call == step.call and line_of(operation) == line_of(step)


def joined(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
