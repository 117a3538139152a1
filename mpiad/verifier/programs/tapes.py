"""The messages of one forward sweep, and the order in which their adjoints may be posted, as in
native/tape.cc.
"""

import zlib
from dataclasses import dataclass, field
from typing import Any

from mpiad.errors import Site


@dataclass(eq=False)
class Message:
    comm: int
    role: str  # "send", "receive" or "collective".
    site: Site
    dtype: Any
    peer: int = 0  # With the tag and the size, final only once a receive has completed.
    tag: int = 0
    size: int = 0
    digest: int = 0
    number: int | None = None  # That of its operation in the model.
    is_adjoint_ready: bool = False

    @property
    def channel(self) -> tuple[int, int, int, str]:
        return self.comm, self.peer, self.tag, self.role


@dataclass
class Loop:
    records: list[list[Any]] = field(default_factory=list)  # By iteration.
    due: int = 0  # The iteration that is read next.


@dataclass
class Tape:
    adjoint_comms: dict[int, int] = field(default_factory=dict)
    messages: dict[int, Message] = field(default_factory=dict)  # By request.
    loops: list[Loop] = field(default_factory=list)
    # During a reverse sweep, the requests whose adjoints are still due.
    channels: dict[Any, list[int]] | None = None

    def start_reverse(self) -> None:
        self.channels = {}
        for request, message in self.messages.items():
            message.is_adjoint_ready = False
            self.channels.setdefault(message.channel, []).append(request)

    def release(self, request: int) -> list[int]:
        """Note that an adjoint is ready, and return the requests whose adjoints go out now, in
        order.
        """
        assert self.channels is not None
        self.messages[request].is_adjoint_ready = True
        channel, released = self.channels[self.messages[request].channel], []
        while channel and self.messages[channel[-1]].is_adjoint_ready:
            released.append(channel.pop())
        return released

    def census(self) -> str:
        totals: dict[Any, tuple[int, int, Site]] = {}
        for message in self.messages.values():
            if message.role != "collective":
                digest, count, _ = totals.get(message.channel, (0, 0, message.site))
                digest = zlib.crc32(f"{message.digest} {message.dtype}".encode(), digest)
                totals[message.channel] = digest, count + 1, message.site
        return "".join(
            f"{comm} {peer} {tag} {int(role == 'send')} {digest} {count} {site}\n"
            for (comm, peer, tag, role), (digest, count, site) in totals.items()
        )
