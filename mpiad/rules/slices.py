"""Cutting a long reduction into slices, one for each rank to reduce."""

from typing import NamedTuple

import jax

from mpiad.rules.collectives import Collective


class SlicedReduction(NamedTuple):
    """A reduction as two linear collectives, between which each rank reduces a slice of the rows.

    Its derivatives then take memory for one operand, whatever the number of ranks, and have the
    same arithmetic as those of the reduction itself. The second collective cannot start before the
    first has ended on all ranks, so only a blocking call can be made in this way.
    """

    reduction: Collective
    rank: int
    size: int

    @property
    def spreading(self) -> Collective:
        """The call that gives each rank its slice of all operands."""
        lengths = tuple(len(self._slice(rank)) for rank in range(self.size))
        return Collective("alltoall", lengths, (lengths[self.rank],) * self.size)

    @property
    def returning(self) -> Collective:
        """The call that takes what is `reduced`, and has the reduction's result."""
        row, lengths = self.reduction.row, self.spreading.send
        if row.combines == "all" and row.sends == "one":
            kind = "gather" if row.only_root else "allgather"
            call = Collective(kind, (lengths[self.rank],), lengths, root=self.reduction.root)
            return call.on_rank(self.rank)
        send = tuple(len(self._handed(self.rank, rank)) for rank in range(self.size))
        receive = tuple(len(self._handed(rank, self.rank)) for rank in range(self.size))
        return Collective("alltoall", send, receive)

    def reduced(self, rows: jax.Array) -> jax.Array:
        mine = self._slice(self.rank)
        results = self.reduction.reduced(rows.reshape(self.size, len(mine)))
        if self.reduction.row.combines != "all":
            return results.ravel()
        return results[0]

    def _slice(self, rank: int) -> range:
        total = sum(self.reduction.send)
        return range(total * rank // self.size, total * (rank + 1) // self.size)

    def _handed(self, sender: int, receiver: int) -> range:
        """The rows of the sender's slice that are in the receiver's result."""
        rows, counts = self._slice(sender), self.reduction.send
        if self.reduction.row.sends == "one":
            return rows
        start = sum(counts[:receiver])
        return range(max(rows.start, start), min(rows.stop, start + counts[receiver]))
