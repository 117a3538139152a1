"""Messages that an unrecorded call has sent, and that recorded code on another rank has received.

The receiver would take them for passive. They show as more receives in its log than there are sends
in the sender's.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from mpiad.capture.mpi.messages import Message
from mpiad.errors import LostDerivative, located
from mpiad.runtime.group import Group

_STRAY = (
    "This rank receives more here than rank {} has sent in recorded code. The rest may come from a"
    " function that runs\nunrecorded there, because of mpiad.implicit or mpiad.register, and would"
    " have no derivative.\nReceive it inside the same call on this rank, or send it after that"
    " call."
)


def refuse(group: Group, messages: Sequence[Message], has_unrecorded: bool) -> None:
    """Collective."""
    sent, received, inexact = Counter[Hashable](), Counter[Hashable](), dict[Any, Message]()
    for message in messages:
        members, me = message.used.members, message.used.rank
        if message.kind != "receive":
            sent[members, message.peer] += 1
        if message.kind != "send":
            received[key := (members, message.peer, me)] += 1
            inexact |= {key: message} if message.parts else {}
    suspects = dict(zip(group.members, group.gather(sent if has_unrecorded else None)))
    with group.together():
        for key, message in inexact.items():
            members, is_collective = message.used.members, message.kind == "collective"
            senders = (
                members
                if is_collective
                else [members[message.peer]]
                if message.peer is not None
                else []
            )
            for sender in senders:
                theirs = suspects.get(sender)
                if (
                    theirs is not None
                    and received[key]
                    > theirs[members, None if is_collective else message.used.rank]
                ):
                    raise LostDerivative(located(_STRAY.format(sender), message.site))
