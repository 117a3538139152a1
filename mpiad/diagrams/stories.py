"""What a page says about one message or collective: its calls, their adjoint and the reason."""

from collections.abc import Iterator, Sequence

from mpiad.diagrams.buffers import BufferNames
from mpiad.diagrams.calls import DrawnCall, Lanes, all_calls, companions
from mpiad.diagrams.reasons import HELD_BACK, of_collective, why_none
from mpiad.diagrams.reversal import AdjointRun
from mpiad.diagrams.shapes import Story
from mpiad.mpi_model import ANY, Operation, wording
from mpiad.mpi_table import TRANSFER_METHODS


class Narrator:
    """Tells the story of any operation of a run or of its adjoint.

    A message and its adjoint have the same story, so that a reader can start from either.

    Args:
        lanes: The forward sweep's calls.
        adjoint: The adjoint's calls, and what each of its operations reverses.
        passive: The sentence for a message that has no adjoint.
    """

    def __init__(self, lanes: Lanes, adjoint: AdjointRun, passive: str) -> None:
        calls = [*all_calls(lanes), *all_calls(adjoint.lanes)]
        self._posts = {operation: call for call in calls for operation in call.posts}
        self._origins = adjoint.origins
        self._adjoints = {origin: dual for dual, origin in adjoint.origins.items()}
        self._passive = passive
        self._names = BufferNames()

    def story(self, operation: Operation) -> Story:
        if operation.sweep == "adjoint" and operation not in self._origins:
            reason = "It is part of the adjoint of a call that is not drawn."
            return Story("not drawn", self._calls(operation), reason)
        origin = self._origins.get(operation, operation)
        dual = operation if operation in self._origins else self._adjoints.get(origin)
        if dual is None:
            return Story(self._calls(origin), "none", why_none(origin, self._passive))
        if origin.share:
            sentences = [of_collective(origin)]
        else:
            sentences = list(self._reversal(*companions(origin)))
        if any(self._posts[end].is_held for end in self._ends(dual)):
            sentences.append(HELD_BACK)
        return Story(self._calls(origin), self._calls(dual), " ".join(sentences))

    def _ends(self, operation: Operation) -> list[Operation]:
        return [end for end in companions(operation) if end in self._posts]

    def _calls(self, operation: Operation) -> str:
        """Such as "Send on rank 0 to Recv on rank 1, tag 7"."""
        ends = self._ends(operation) or [operation]
        names = [self._posts[end].name if end in self._posts else end.call for end in ends]
        if share := operation.share:
            words = [f"{names[0]} on {wording.ranks(end.rank for end in ends)}"]
            words += [share.operator] * bool(share.operator)
            words += [f"root {share.root}"] * (share.root is not None)
            return ", ".join(words)
        text = " to ".join(f"{name} on rank {end.rank}" for name, end in zip(names, ends))
        first = ends[0]
        if len(ends) == 1:
            peer = "any rank" if first.peer == ANY else f"rank {first.peer}"
            text += f" to {peer}" if first.kind == "send" else f" from {peer}"
        return f"{text}, any tag" if first.tag == ANY else f"{text}, tag {first.tag}"

    def _name(self, operation: Operation, otherwise: str) -> str:
        name = self._names.of(operation)
        return f"`{name}`" if name else otherwise

    def _reversal(self, send: Operation, receive: Operation) -> Iterator[str]:
        """The sentences that say how a message is reversed."""
        sent = self._name(send, "what it sent")
        received = self._name(receive, "what it received")
        method = TRANSFER_METHODS.get(receive.call)
        overwrites = method is not None and not method.is_pickled and not receive.is_interpreted
        then = " and then sets it to zero, since the receive overwrote those values" * overwrites
        yield (
            f"Rank {receive.rank} sends the cotangent of {received} back to rank {send.rank}{then};"
            f" rank {send.rank} adds what arrives to the cotangent of {sent}."
        )
        if receive.peer == ANY:
            yield f"ANY_SOURCE matched rank {send.rank}, so the adjoint names that rank."
        if receive.tag == ANY:
            yield f"ANY_TAG matched tag {send.tag}, so the adjoint has that tag."
        yield from _one_sided([self._posts[end] for end in (send, receive) if end in self._posts])


def _one_sided(calls: Sequence[DrawnCall]) -> Iterator[str]:
    """Why the adjoint of an exchange on a rank at the end of a line only sends or receives."""
    for call in calls:
        method = TRANSFER_METHODS.get(call.name)
        is_exchange = method is not None and method.row.action in ("exchange", "replace")
        if is_exchange and call.waits and len(call.posts) == 1:
            lacks, only = (
                ("source", "receives") if call.posts[0].kind == "send" else ("destination", "sends")
            )
            yield (
                f"On rank {call.rank} this {call.name} has PROC_NULL as its {lacks}, "
                f"so its adjoint only {only}."
            )


def waiting(call: DrawnCall, for_rank: int) -> Story:
    """The story of one edge of a cycle."""
    reason = (
        f"Rank {call.rank} waits in {call.name} for rank {for_rank}, which is waiting too. "
        "The red arrows form a cycle, so none of these ranks is sure to go on."
    )
    return Story(f"{call.name} on rank {call.rank}", "", reason)
