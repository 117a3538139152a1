"""Messages that an unrecorded call has sent, and that recorded code on another rank has received.

The receiver would take them for passive. They show as more receives in its log than there are sends
in the sender's.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from mpiad.capture.mpi.messages import Message
from mpiad.errors import LostDerivative, located
from mpiad.runtime.group import Group

_STRAY = (
    "This rank receives more here than rank {} has sent in recorded code. "
    "The rest may come from a function that runs\n"
    "unrecorded there, because of mpiad.implicit or mpiad.register, and would have no derivative.\n"
    "Receive it inside the same call on this rank, or send it after that call."
)


def refuse(group: Group, messages: Sequence[Message], has_unrecorded: bool) -> None:
    """Raise an error on all ranks if one has received a stray message. Collective."""
    # Messages are counted by communicator and peer. A collective has no peer.
    sent, received = Counter[Hashable](), Counter[Hashable]()
    inexact: dict[Hashable, Message] = {}
    for message in messages:
        members = message.used.members
        if message.kind != "receive":
            sent[members, message.peer] += 1
        if message.kind != "send":
            channel = members, message.peer, message.used.rank
            received[channel] += 1
            if message.parts:
                inexact[channel] = message
    suspects = dict(zip(group.members, group.gather(sent if has_unrecorded else None)))
    with group.together():
        for key, message in inexact.items():
            me = None if message.kind == "collective" else message.used.rank
            for sender in _senders(message):
                theirs = suspects.get(sender)
                if theirs is not None and received[key] > theirs[message.used.members, me]:
                    raise LostDerivative(located(_STRAY.format(sender), message.site))


def _senders(message: Message) -> Sequence[int]:
    members = message.used.members
    if message.kind == "collective":
        return members
    return [] if message.peer is None else [members[message.peer]]
