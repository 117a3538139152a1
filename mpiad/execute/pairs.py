"""Second order over a chain of several blocks, as forward mode over both of its sweeps.

A *pair* is a value and its tangent, stacked along a new first axis. A chain whose active slots hold
pairs is an ordinary chain, since cotangents add up entry by entry. Its backward sweep gives each
cotangent with that one's tangent, which is the Hessian's product.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mpiad.execute.block import Block, Flags, ForwardBackward, Pairing
from mpiad.transform import Care, Replication, Tail
from mpiad.typing import Array, TapeNumber


class OnPairs(Block):
    """A block that takes and gives pairs where its `pairing` says."""

    def __init__(self, block: Block, pairing: Pairing) -> None:
        self._block, self._pairing = block, pairing
        self.comms, self.epsilon = block.comms, block.epsilon

    def shaken(self) -> Block:
        return OnPairs(self._block.shaken(), self._pairing)

    def useful(self, seeded: Flags) -> Flags:
        return self._block.useful(seeded)

    def replication(
        self, inputs: tuple[Replication, ...], members: tuple[int, ...]
    ) -> Sequence[Replication]:
        return self._block.replication(inputs, members)

    def tail(self, results: Sequence[int]) -> Tail:
        return self._block.tail(results)

    def forward_backward(self, active: Flags, seeded: Flags, care: Care) -> ForwardBackward:
        return self._block.on_pairs(self._pairing, active, seeded, care)


def joined(values: Sequence[Array], dots: Sequence[Array], flags: Sequence[bool]) -> list[Array]:
    """The values, with pairs in the flagged places. `dots` has a tangent for each of those."""
    remaining = iter(dots)
    return [np.stack([x, next(remaining)]) if flag else x for x, flag in zip(values, flags)]


def parted(things: Sequence[Array], flags: Sequence[bool]) -> tuple[list[Array], list[Array]]:
    """All the values, and the tangents of those that are flagged as pairs."""
    values = [np.asarray(x)[0, ...] if flag else x for x, flag in zip(things, flags)]
    return values, [np.asarray(pair)[1, ...] for pair in compress(things, flags)]


def of_linear(
    block: Block, pairing: Pairing, active: Flags, seeded: Flags, care: Care
) -> ForwardBackward:
    """The sweeps on pairs of a linear block, whose own sweeps keep nothing and tape no message."""
    push = block.tangent(*pairing, care)
    pull = block.forward_backward(active, seeded, care).backward

    def sweep(tape: TapeNumber, inputs: list[Array]) -> tuple[list[Array], None]:
        assert push
        return joined(*push(tape, *parted(inputs, pairing.inputs)), pairing.results), None

    def reverse(tape: TapeNumber, kept: None, bars: list[Array]) -> list[Array]:
        cotangents, dots = (pull(tape, kept, half) for half in parted(bars, [True] * len(bars)))
        return joined(cotangents, dots, [True] * len(dots))

    return ForwardBackward(sweep, reverse)
