"""Checksums by which the ranks of a collective find out whether they all make the same call.

MPI itself does not tell. So each rank has two numbers, which native/requests.cc sums over the ranks
beside the call itself. The first stands for all that must be equal, so its sum must be that many
times each rank's own. The second adds a hash for each block that the rank sends and takes one away
for each that it expects, so its sum is zero if every block is expected as it is sent.
"""

import hashlib
from collections.abc import Iterable

from mpiad.rules.collectives import Collective

_MODULUS = 1 << 64


def checksums(call: Collective, rank: int, element: object) -> tuple[int, int]:
    """A rank's two checksums, as signed 64-bit integers.

    The first is zero for a call that needs no check. `element` describes what the call counts.
    """
    if call.shapes is None:
        return 0, 0
    sent = [call.shapes.block(int(count)) for count in call.send]
    received = [call.shapes.block(int(count)) for count in call.receive]
    row, moved = call.row, call.shapes.edges
    if row.combines:
        common = sent
    elif row.shares_result:
        common = received
    else:
        common = []
        outgoing = enumerate(sent) if row.sends == "each" else zip([call.root], sent)
        incoming = enumerate(received) if row.receives == "each" else zip([call.root], received)
        moved += balance(rank, outgoing, incoming)
    terms = _hash(call.kind, call.op, call.root, element, common) | 1
    return _signed(terms), _signed(moved)


def balance(
    rank: int, sent: Iterable[tuple[int, object]], received: Iterable[tuple[int, object]]
) -> int:
    """The hashes of the blocks that a rank sends, less the hashes of the blocks that it expects.

    Each block is given as its peer and a description.
    """
    out = sum(_hash(rank, peer, block) for peer, block in sent)
    return out - sum(_hash(peer, rank, block) for peer, block in received)


def _hash(*things: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(things).encode(), digest_size=8).digest())


def _signed(number: int) -> int:
    return (number + _MODULUS // 2) % _MODULUS - _MODULUS // 2
