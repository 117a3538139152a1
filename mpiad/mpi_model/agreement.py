"""What the two ends of a message, and the ranks of a collective, must agree on."""

from mpiad.mpi_model.operations import PICKLED, Amount, Fault, Mention, Operation

_PICKLING = (
    "Use the lower-case call at both ends for a Python object, "
    "or the upper-case one at both for an array."
)
_DTYPES = "Use the same dtype and datatype at both ends. MPI copies bytes and converts nothing."
_IRECV = (
    "Give irecv a larger buffer, as in comm.irecv(bytearray(1 << 20), source), "
    "or use recv, which needs none."
)
_BY_NAME = (
    "The first argument of recv and irecv is a buffer or its size. "
    "Leave it out, and pass source= by name."
)
_EXACTLY = (
    "Send exactly as much as is received. "
    "If the ranks' parts differ, use the v form, such as Gatherv."
)
_SMALLEST_BUFFER = 256  # A smaller size was probably meant as a rank.


def compare_amounts(
    giver: Operation, given: Amount, taker: Operation, room: Amount
) -> tuple[list[Fault], bool]:
    """The faults, and whether the data can be delivered all the same."""
    if given == room:
        return [], True
    size = given.size or 0
    fits = room.size is None or size <= room.size
    is_readable = room.types != PICKLED or given.types in (PICKLED, ())
    if size and types_differ(given, room):
        kind, headline = "type-mismatch", "A message is sent as one type and received as another."
        fix = _PICKLING if PICKLED in (given.types, room.types) else _DTYPES
    elif taker.kind == "collective" and room.size not in (None, size):
        kind, headline = "size-mismatch", "The ranks of a collective disagree on how much travels."
        fix = _EXACTLY
    elif not fits:
        kind, headline = "size-mismatch", "A message is longer than the buffer that receives it."
        fix = "Make the buffer large enough. Probe tells a message's size."
        if room.types == PICKLED:
            is_meant = taker.call == "irecv" and (room.size or 0) >= _SMALLEST_BUFFER
            fix = _IRECV if is_meant else _BY_NAME
    else:
        return [], True
    mentions = [
        Mention.of(giver, remark=f"sends {_text(given)}"),
        Mention.of(taker, remark=f"takes {_text(room)}"),
    ]
    return [Fault(kind, headline, mentions, fix, sweep=taker.sweep)], fits and is_readable


def compare_calls(first: Operation, other: Operation) -> Fault | None:
    """The fault, if two ranks' shares in what should be one collective do not fit together."""
    assert first.share and other.share
    if first.share.name != other.share.name:
        headline = "The ranks make different collective calls at the same point."
        fix = "Make every rank of the communicator call the same collectives in the same order."
    elif first.share.root != other.share.root:
        headline = "The ranks of a collective name different roots."
        fix = "Pass the same root on every rank."
    elif first.share.operator != other.share.operator:
        headline = "The ranks of a reduction name different operators."
        fix = "Pass the same op on every rank."
    elif first.share.is_in_place != other.share.is_in_place:
        headline = "Only some ranks of a collective pass IN_PLACE."
        fix = (
            "Pass it on every rank or on none. Only in Reduce and Gather is it for the root alone."
        )
    elif first.share.counts != other.share.counts:
        headline = "The ranks of a Reduce_scatter give different counts."
        fix = "Pass the same counts on every rank, one for each rank."
    else:
        return None
    mentions = [Mention.of(first), Mention.of(other)]
    return Fault("collective-mismatch", headline, mentions, fix, sweep=other.sweep)


def types_differ(given: Amount, room: Amount) -> bool:
    if not given.types or not room.types:
        return False
    if given.dtype and room.dtype and given.dtype != room.dtype:
        return True
    # A short message may end within one element of a structure.
    return given.types != room.types and (
        given.size == room.size or given.types != room.types[: len(given.types)]
    )


def _text(amount: Amount) -> str:
    what = " and ".join(dict.fromkeys(amount.types))
    if amount.dtype and amount.types and amount.types != (amount.dtype,):
        what += f" in an array of {amount.dtype}"
    if amount.size is None:
        return what
    return f"{amount.size:,} bytes" + (f" of {what}" if what else "")
