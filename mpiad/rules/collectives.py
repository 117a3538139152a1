"""The rules of the collectives.

Every collective is the same two primitives, a post and a wait, and a `Collective` among their
parameters says which one it is. Data are rows, along the first axis, packed without gaps.

A linear collective is reversed by its dual in `mpi_table`, with the counts exchanged. The scans,
and reductions with another operator than "SUM", have no dual. For those the ranks gather all
operands and cotangents, and each differentiates the reduction by itself.

A reduction is *long* if that would take much memory. A blocking one is then replaced by the linear
collectives of `slices`, before it is differentiated. The adjoint of a nonblocking one has only one
post and one wait, so it gathers *in turns*: it takes one rank's block at a time.
"""

import functools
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
# The operands that leave the other one as it is.
_NEUTRAL = {"SUM": 0.0, "PROD": 1.0, "MAX": -math.inf, "MIN": math.inf}
MOST_GATHERED = 1 << 16  # The elements of all ranks' operands together, unless the call is long.


def is_too_much_to_gather(ranks: int, length: int) -> bool:
    """Whether operands of this length make a reduction long. Two ranks would gain nothing."""
    return ranks > 2 and ranks * length > MOST_GATHERED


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
    is_blocking: bool = False  # Set by `mpiad.ops`, on the calls that have no dual.
    # For an adjoint's allgather: it is waited for once for each rank, and gives that rank's block.
    in_turns: bool = False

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

    def is_long(self, ranks: int) -> bool:
        """Whether it is a reduction whose adjoint must not hold all ranks' operands at once."""
        needs_operands = self.row.combines is not None and self.dual is None
        return needs_operands and is_too_much_to_gather(ranks, sum(self.send))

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

    def gathering_in_turns(self) -> "Collective":
        """The call that gives every rank the operands of this reduction, one for each wait."""
        count = (sum(self.send),)
        return Collective("allgather", count, count, in_turns=True)

    def at_once(self, comm: Communicator) -> "Collective":
        """The call that moves the same data, and has only one wait."""
        return self.gathering(comm) if self.in_turns else self

    def batched(self, size: int) -> "Collective":
        """The same call for the `size` members of a `jax.vmap` together."""
        return self._replace(
            send=tuple(size * count for count in self.send),
            receive=tuple(size * count for count in self.receive),
            shapes=self.shapes and self.shapes._replace(batch=(size, *self.shapes.batch)),
        )

    def combine(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """Apply the operator to what comes from lower and from higher ranks."""
        result = _COMBINE[self.op](first, second)
        return self.watch(result, [first - second]) if self.watch else result

    def reduced(self, operands: jax.Array) -> jax.Array:
        """From all ranks' operands to, for each rank, the rows from which its result is `cut`."""
        prefixes = lax.associative_scan(self.combine, operands)
        if self.row.combines == "inclusive":
            return prefixes
        if self.row.combines == "exclusive":
            return jnp.concatenate([jnp.zeros_like(prefixes[:1]), prefixes[:-1]])
        return jnp.broadcast_to(prefixes[-1], operands.shape)

    def cut(self, comm: Communicator) -> slice:
        """The rows of a reduction's whole result that this rank receives."""
        start = sum(self.send[: comm.rank]) if self.row.sends == "each" else 0
        return slice(start, start + sum(self.receive))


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


def _gathering(call: Reversal) -> Collective:
    """The call by which a reduction's adjoint gets all ranks' operands and cotangents."""
    collective: Collective = call.params["collective"]
    comm = call.context.comm
    if collective.is_long(len(comm.members)) and not call.is_printed:
        return collective.gathering_in_turns()
    return collective.gathering(comm)


def _wait_adjoint(call: Reversal) -> None:
    context = call.context
    request, x = call.operands
    collective: Collective = call.params["collective"]
    if dual := collective.dual:
        icollective(context, call.data_bar(), dual, reverses=request)
        return
    y_bar = jnp.zeros_like(x).at[collective.cut(context.comm)].set(call.data_bar())
    pairs = jnp.stack([x, y_bar], -1)
    icollective(context, pairs, _gathering(call), reverses=request)


def _post_adjoint(call: Reversal) -> jax.Array:
    context = call.context
    x = call.operands[0]
    request = -call.results[0]
    collective: Collective = call.params["collective"]
    if dual := collective.dual:
        like = jnp.zeros((sum(dual.send), *x.shape[1:]), x.dtype)
        return wait_collective(context, request, like, dual)
    like, gathering = jnp.zeros((*x.shape, 2), x.dtype), _gathering(call)
    wait = functools.partial(wait_collective, context, request, like, gathering)
    if gathering.in_turns:
        return _reversed_in_turns(collective, context.comm, x, wait)
    pairs = _by_rank(wait(), context.comm)
    _, pullback = jax.vjp(collective.reduced, pairs[..., 0])
    (operand_bars,) = pullback(pairs[..., 1])
    return operand_bars[context.comm.rank]


def _reversed_in_turns(
    reduction: Collective, comm: Communicator, x: jax.Array, take: Callable[[], jax.Array]
) -> jax.Array:
    """The cotangent of this rank's operand. `take` gives the next rank's operand and cotangent.

    Any result that holds `x` combines three things: the lower ranks' operands, `x`, and the
    operands of some higher ranks. So the loop keeps the first and the last of those, and a sum.
    """
    combines = reduction.row.combines

    def share(lower: jax.Array, higher: jax.Array, y_bar: jax.Array) -> jax.Array:
        _, pullback = jax.vjp(lambda x: reduction.combine(reduction.combine(lower, x), higher), x)
        return jnp.asarray(pullback(y_bar)[0])

    def turn(rank: jax.Array, state: Sequence[jax.Array]) -> Sequence[jax.Array]:
        lower, higher, total = state
        pairs = take()
        operand, y_bar = pairs[..., 0], pairs[..., 1]
        after = (
            jnp.where(rank < comm.rank, reduction.combine(lower, operand), lower),
            jnp.where(rank > comm.rank, reduction.combine(higher, operand), higher),
        )
        if combines == "inclusive":
            y_bar = jnp.where(rank >= comm.rank, share(*after, y_bar), 0)
        elif combines == "exclusive":
            y_bar = jnp.where(rank > comm.rank, share(lower, higher, y_bar), 0)
        return *after, total + y_bar

    neutral = jnp.full_like(x, _NEUTRAL[reduction.op])
    start = neutral, neutral, jnp.zeros_like(x)
    lower, higher, total = lax.fori_loop(0, len(comm.members), turn, start)
    return share(lower, higher, total) if combines == "all" else jnp.asarray(total)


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
