"""The rules of the collectives.

Every collective is the same two primitives, a post and a wait, and a `Collective` among their
parameters says which one it is. Data are rows, along the first axis, packed without gaps.

A linear collective is reversed by its dual in `mpi_table`, with the counts exchanged. The scans,
and reductions with another operator than "SUM", have no dual. For those the ranks gather all
operands and cotangents, and each differentiates the reduction by itself. A caller that can
block may spare them that memory with `SlicedReduction`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mpiad.mpi_table import KINDS, CollectiveRow
from mpiad.rules.rule import (
    INTEGER,
    Communicator,
    Context,
    Derivatives,
    Operands,
    Params,
    Pushed,
    Reversal,
    Rule,
    batched_jvp,
    integer,
)
from mpiad.typing import Array, Shape

_COMBINE: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "SUM": jnp.add,
    "PROD": jnp.multiply,
    # At a tie, the lowest rank takes the whole cotangent.
    "MAX": lambda first, second: jnp.where((first >= second) | jnp.isnan(first), first, second),
    "MIN": lambda first, second: jnp.where((first <= second) | jnp.isnan(first), first, second),
}


class BlockShapes(NamedTuple):
    """The shapes behind the counts of a call of `mpiad.ops`, on which the ranks must agree."""

    row: Shape | None = None  # A block is a number of these. None if only the counts must match.
    batch: Shape = ()  # The sizes of the `jax.vmap`s around the call, outermost first.
    # For a neighbourhood, whose counts join several edges, the `agreement.balance` of those.
    edges: int = 0

    def block(self, count: int) -> Shape:
        """The shape of so many elements, less the axes of length one."""
        if self.row is None or not count:
            return (count,)
        rows = count // math.prod((*self.batch, *self.row))
        lengths = (*self.batch, rows, *self.row)
        return tuple(int(length) for length in lengths if length != 1) or (1,)


class Collective(NamedTuple):
    """One rank's view of a collective call.

    `send` and `receive` count the rows of each block: one block for each rank, or one, or none.
    """

    kind: str  # A key of `mpi_table.KINDS`.
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()
    op: str = "SUM"  # By MPI's name for it.
    root: int = 0
    shapes: BlockShapes | None = None  # None if the ranks are known to agree on the call.
    # For MAX and MIN, what the watch for kinks does to a result, given the differences of the
    # operands behind it.
    watch: Callable[[jax.Array, Sequence[jax.Array]], jax.Array] | None = None

    @property
    def row(self) -> CollectiveRow:
        return KINDS[self.kind]

    @property
    def is_linear(self) -> bool:
        return self.op == "SUM"

    @property
    def dual(self) -> "Collective | None":
        """The call that is its adjoint, or None if the adjoint needs the operands."""
        kind = self.row.dual
        if kind is None or not self.is_linear:
            return None
        return self._replace(kind=kind, send=self.receive, receive=self.send)

    def on_rank(self, rank: int) -> "Collective":
        """The root's view of a call, less the blocks that only the root sends or receives."""
        return self._replace(
            send=self.send if self.row.sends_on(rank, self.root) else (),
            receive=self.receive if self.row.receives_on(rank, self.root) else (),
        )

    def gathering(self, comm: Communicator) -> "Collective":
        """The call that gives every rank all the operands of this reduction."""
        count = (sum(self.send),)
        shapes = self.shapes and BlockShapes()
        return Collective("allgather", count, count * len(comm.members), shapes=shapes)

    def batched(self, size: int) -> "Collective":
        """The same call for the `size` members of a `jax.vmap` together."""
        return self._replace(
            send=tuple(size * count for count in self.send),
            receive=tuple(size * count for count in self.receive),
            shapes=self.shapes and self.shapes._replace(batch=(size, *self.shapes.batch)),
        )

    def reduced(self, operands: jax.Array) -> jax.Array:
        """From all ranks' operands to, for each rank, the rows from which its result is `cut`."""

        def combine(first: jax.Array, second: jax.Array) -> jax.Array:
            result = _COMBINE[self.op](first, second)
            return self.watch(result, [first - second]) if self.watch else result

        prefixes = lax.associative_scan(combine, operands)
        if self.row.combines == "inclusive":
            return prefixes
        if self.row.combines == "exclusive":
            return jnp.concatenate([jnp.zeros_like(prefixes[:1]), prefixes[:-1]])
        return jnp.broadcast_to(prefixes[-1], operands.shape)

    def cut(self, comm: Communicator) -> slice:
        """The rows of a reduction's whole result that this rank receives."""
        start = sum(self.send[: comm.rank]) if self.row.sends == "each" else 0
        return slice(start, start + sum(self.receive))


class SlicedReduction(NamedTuple):
    """A reduction as two linear collectives, between which each rank reduces a slice of the rows.

    Its derivatives then take memory for one operand, whatever the number of ranks, and have the
    same arithmetic as those of the reduction itself.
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


def icollective(
    context: Context, x: Array, collective: Collective, reverses: ArrayLike = 0
) -> jax.Array:
    """Post a collective, and return its request. An adjoint names the one that it `reverses`."""
    return _POST.bind(context, x.dtype, x, integer(reverses), collective=collective)[0]


def wait_collective(
    context: Context, request: ArrayLike, x: Array, collective: Collective
) -> jax.Array:
    """The result of a collective that was posted with `x`. Zeros where MPI leaves it undefined."""
    (y,) = _WAIT.bind(context, x.dtype, request, x, collective=collective)
    return jnp.zeros_like(y) if collective.row.is_undefined_on(context.comm.rank) else y


def collect(context: Context, x: Array, collective: Collective) -> jax.Array:
    """Post a collective and wait for it."""
    return wait_collective(context, icollective(context, x, collective), x, collective)


def _by_rank(gathered: jax.Array, comm: Communicator) -> jax.Array:
    size = len(comm.members)
    return gathered.reshape(size, len(gathered) // size, *gathered.shape[1:])


def _wait_adjoint(call: Reversal) -> None:
    context = call.context
    request, x = call.operands
    collective: Collective = call.params["collective"]
    if dual := collective.dual:
        icollective(context, call.data_bar(), dual, reverses=request)
        return
    y_bar = jnp.zeros_like(x).at[collective.cut(context.comm)].set(call.data_bar())
    pairs = jnp.stack([x, y_bar], -1)
    icollective(context, pairs, collective.gathering(context.comm), reverses=request)


def _post_adjoint(call: Reversal) -> jax.Array:
    context = call.context
    x = call.operands[0]
    request = -call.results[0]
    collective: Collective = call.params["collective"]
    if dual := collective.dual:
        like = jnp.zeros((sum(dual.send), *x.shape[1:]), x.dtype)
        return wait_collective(context, request, like, dual)
    like = jnp.zeros((*x.shape, 2), x.dtype)
    gathered = wait_collective(context, request, like, collective.gathering(context.comm))
    pairs = _by_rank(gathered, context.comm)
    _, pullback = jax.vjp(collective.reduced, pairs[..., 0])
    (operand_bars,) = pullback(pairs[..., 1])
    return operand_bars[context.comm.rank]


def _post_tangent(
    rule: Rule, operands: Operands, dots: Derivatives, params: Params, batch: Shape
) -> Pushed:
    # A reduction that is not linear cannot be applied to a value and its tangent side by side.
    if not params["collective"].is_linear:
        params = params | {"collective": params["collective"].gathering(params["comm"])}
    return rule.paired(operands, dots, params, batch)


def _wait_tangent(
    rule: Rule, operands: Operands, dots: Derivatives, params: Params, batch: Shape
) -> Pushed:
    collective, comm = params["collective"], params["comm"]
    (y,), (y_dot,) = _post_tangent(rule, operands, dots, params, batch)
    if collective.is_linear:
        return [y], [y_dot]

    def mine(gathered: jax.Array) -> list[jax.Array]:
        return [collective.reduced(_by_rank(gathered, comm))[comm.rank, collective.cut(comm)]]

    return batched_jvp(lambda dot: jax.jvp(mine, [y], [dot]), batch)(y_dot)


def _packed(batch: jax.Array, counts: Sequence[int]) -> jax.Array:
    """A batch as rows, in which each rank's block holds one member's rows after another's."""
    blocks = lax.split(batch, counts, axis=1) if counts else [batch]
    return jnp.concatenate([lax.collapse(block, 0, 2) for block in blocks])


def _post_batched(rule: Rule, operands: Operands, params: Params) -> Sequence[jax.Array]:
    tape, x, reverses = operands
    collective: Collective = params["collective"]
    params = params | {"collective": collective.batched(len(x))}
    return rule.primitive.bind(tape, _packed(x, collective.send), reverses, **params)


def _wait_batched(rule: Rule, operands: Operands, params: Params) -> Sequence[jax.Array]:
    tape, request, x = operands
    collective: Collective = params["collective"]
    whole = collective.batched(len(x))
    params = params | {"collective": whole}
    (y,) = rule.primitive.bind(tape, request, _packed(x, collective.send), **params)
    blocks = [
        block.reshape(len(x), rows, *y.shape[1:])
        for block, rows in zip(lax.split(y, whole.receive or [0]), collective.receive or [0])
    ]
    return [jnp.concatenate(blocks, axis=1)]


_POST = Rule(
    "icollective",
    shape=lambda *avals, **params: [INTEGER],
    adjoint=_post_adjoint,
    data=0,
    tangent=_post_tangent,
    batched=_post_batched,
)
_WAIT = Rule(
    "wait_collective",
    shape=lambda request, x, *, collective, dtype, **params: [
        jax.core.ShapedArray((sum(collective.receive), *x.shape[1:]), np.dtype(dtype))
    ],
    adjoint=_wait_adjoint,
    data=1,
    reads_data=False,
    returns_data=True,
    tangent=_wait_tangent,
    batched=_wait_batched,
)
