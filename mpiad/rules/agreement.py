"""Checksums by which the ranks of a collective find out whether they make the same call.

MPI itself does not tell.

Each rank has two numbers, which native/requests.cc sums over the ranks beside the call itself. The
first stands for all that must be equal, so its sum must be that many times each rank's own. The
second adds a hash for each block that the rank sends and takes one away for each that it expects,
so its sum is zero if every block is expected as it is sent.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mpiad.rules.collectives import Collective

_MODULUS = 1 << 64


class Layout(NamedTuple):
    """The shapes behind the counts of a call of `mpiad.ops`."""

    # A block is a number of these. None if only the counts must match.
    row: tuple[int, ...] | None = None
    batch: tuple[int, ...] = ()  # The sizes of the `jax.vmap`s around the call, outermost first.
    edges: int = 0  # For a neighbourhood, whose counts join several edges, the `balance` of those.

    def block(self, count: int) -> tuple[int, ...]:
        """The shape of so many elements, less the axes of length one."""
        if self.row is None or not count:
            return (count,)
        rows = count // math.prod((*self.batch, *self.row))
        return tuple(int(length) for length in (*self.batch, rows, *self.row) if length != 1) or (
            1,
        )


def checksums(call: "Collective", rank: int, element: object) -> tuple[int, int]:
    """As signed 64-bit integers.

    The first is zero for a call that needs no check. `element` is what is counted.
    """
    if call.layout is None:
        return 0, 0
    sent, received = (
        [call.layout.block(int(count)) for count in counts] for counts in (call.send, call.receive)
    )
    common: list[tuple[int, ...]] = []
    if call.kind == "gather":
        moved = balance(rank, [(call.root, sent[0])], enumerate(received))
    elif call.kind == "scatter":
        moved = balance(rank, enumerate(sent), [(call.root, received[0])])
    elif call.kind == "alltoall":
        moved = balance(rank, enumerate(sent), enumerate(received))
    else:
        moved, common = 0, received if call.kind in ("bcast", "allgather") else sent
    terms = _hash(call.kind, call.op, call.root, element, common) | 1
    return _signed(terms), _signed(moved + call.layout.edges)


def balance(
    rank: int, sent: Iterable[tuple[int, object]], received: Iterable[tuple[int, object]]
) -> int:
    """Of pairs of a peer and what goes to it or comes from it."""
    out = sum(_hash(rank, peer, block) for peer, block in sent)
    return out - sum(_hash(peer, rank, block) for peer, block in received)


def _hash(*things: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(things).encode(), digest_size=8).digest())


def _signed(number: int) -> int:
    return (number + _MODULUS // 2) % _MODULUS - _MODULUS // 2
