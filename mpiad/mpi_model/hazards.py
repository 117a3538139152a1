"""Messages that are right only if something else has happened first, which nothing guarantees.

Such a program may work in every run, the verifier's too, so the run's `Ordering` is asked instead.
"""

from collections.abc import Hashable, Iterator, Sequence

from mpiad.mpi_model.operations import Fault, Mention, Operation
from mpiad.mpi_model.ordering import Ordering

_TOO_EARLY = "A call needs its partner to have been posted already, and nothing ensures that."
_POST_FIRST = (
    "Post the partner first, and let this rank know by a message or a Barrier. "
    "Or use Send for Rsend, and leave out MODE_NOCHECK."
)
_OVERFLOW = "The buffer for Bsend overflows unless its earlier messages happen to have left."
_MORE_ROOM = (
    "Attach a buffer with room for all of these at once, with MPI.BSEND_OVERHEAD for each, "
    "or attach MPI.BUFFER_AUTOMATIC."
)
_TAKEN_BACK = "The buffer of a freed request is {} while MPI may still be using it."
_KEEP_IT = (
    "Wait for the request instead of freeing it. Or keep the buffer as it is, and the request too "
    "if it pickles, until the receiver has answered."
)


def is_hazardous(operation: Operation) -> bool:
    return bool(operation.follows_partner or operation.space or operation.takes_back)


def faults(operations: Sequence[Operation], ordering: Ordering) -> Iterator[Fault]:
    """The faults of ready and buffered sends. The operations are in the order of their posts."""
    yield from _overflows([operation for operation in operations if operation.space], ordering)
    for operation in operations:
        partner = operation.partner
        if operation.follows_partner and partner and not ordering.precedes(partner, operation):
            mentions = [Mention.of(operation), Mention.of(partner, remark="may come later")]
            yield Fault("message-race", _TOO_EARLY, mentions, _POST_FIRST)


def buffers_taken_back(
    markers: Sequence[tuple[Operation, Operation]], ordering: Ordering
) -> Iterator[Fault]:
    """Each marker is where a rank released or changed the buffer of the message beside it."""
    for marker, message in markers:
        if message.partner is None:
            continue
        if message.kind == "send":
            is_over = ordering.completes_before(message.partner, marker)
        else:
            is_over = ordering.precedes(message.partner, marker)
        if not is_over:
            headline = _TAKEN_BACK.format(marker.mode)
            yield Fault("buffer-race", headline, [Mention.of(message)], _KEEP_IT)


def _overflows(sends: Sequence[Operation], ordering: Ordering) -> Iterator[Fault]:
    """A message keeps its space until its sender can know that it has been received."""
    held: dict[Hashable, list[Operation]] = {}
    used: dict[Hashable, int] = {}
    full: set[Hashable] = set()
    for send in sends:
        assert send.space
        buffer = send.rank, send.space.buffer
        if buffer in full:
            continue
        held.setdefault(buffer, []).append(send)
        used[buffer] = used.get(buffer, 0) + send.space.needed
        if used[buffer] <= send.space.room:
            continue
        held[buffer] = [
            other
            for other in held[buffer]
            if not other.is_cancelled and not ordering.completes_before(other.partner, send)
        ]
        used[buffer] = sum(other.space.needed for other in held[buffer] if other.space)
        if used[buffer] > send.space.room:
            full.add(buffer)
            detail = (
                f"On rank {send.rank}, {len(held[buffer]):,} messages need {used[buffer]:,} bytes, "
                f"and the buffer has {send.space.room:,}."
            )
            mentions = list(map(Mention.of, held[buffer]))
            yield Fault("needs-buffering", _OVERFLOW, mentions, _MORE_ROOM, [detail])
