"""Collective operations.

Each is a post and a wait, so one table serves the blocking and the nonblocking forms.

Data are rows, along the first axis, packed without gaps. Reduction operators go by their MPI names,
such as "SUM".
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mpiad.duals import KINDS, PROSE
from mpiad.rules.agreement import Layout
from mpiad.rules.table import INTEGER, Communicator, Context, Reversal, Rule, integer

_COMBINE: dict[str, Any] = {
    "SUM": jnp.add,
    "PROD": jnp.multiply,
    # At a tie, the lowest rank takes the whole cotangent.
    "MAX": lambda first, second: jnp.where((first >= second) | jnp.isnan(first), first, second),
    "MIN": lambda first, second: jnp.where((first <= second) | jnp.isnan(first), first, second),
}


class Collective(NamedTuple):
    """One rank's view of a call.

    Counts are rows: one for each rank where they may differ, else one, or none.
    """

    kind: str
    send: tuple[int, ...] = ()
    receive: tuple[int, ...] = ()
    op: str = "SUM"
    root: int = 0
    layout: Layout | None = None  # None if the ranks are known to agree on the call.
    # For MAX and MIN, what `transform/kinks.py` does to a result, given the differences of the
    # operands behind it.
    watch: Callable[[Any, Sequence[Any]], Any] | None = None

    @property
    def dual(self) -> "Collective | None":
        """None if the adjoint needs the operands."""
        kind = KINDS[self.kind].dual
        return (
            self._replace(kind=kind, send=self.receive, receive=self.send)
            if kind and self.op == "SUM"
            else None
        )

    @property
    def is_linear(self) -> bool:
        return self.op == "SUM"

    def gathering(self, comm: Communicator) -> "Collective":
        """For a reduction, the call that gives every rank all the operands."""
        count = (sum(self.send),)
        return Collective(
            "allgather", count, count * len(comm.members), layout=self.layout and Layout()
        )

    def batched(self, size: int) -> "Collective":
        send, receive = (tuple(size * n for n in counts) for counts in (self.send, self.receive))
        layout = self.layout and self.layout._replace(batch=(size, *self.layout.batch))
        return self._replace(send=send, receive=receive, layout=layout)

    def reduced(self, operands: jax.Array) -> jax.Array:
        """From all ranks' operands to, for each rank, the rows from which its result is cut."""

        def combine(first: jax.Array, second: jax.Array) -> Any:
            result = _COMBINE[self.op](first, second)
            return self.watch(result, [first - second]) if self.watch else result

        prefixes = lax.associative_scan(combine, operands)
        if self.kind == "scan":
            return prefixes
        if self.kind == "exscan":
            return jnp.concatenate([jnp.zeros_like(prefixes[:1]), prefixes[:-1]])
        return jnp.broadcast_to(prefixes[-1], operands.shape)

    def cut(self, comm: Communicator) -> slice:
        start = sum(self.send[: comm.rank]) if self.kind == "reduce_scatter" else 0
        return slice(start, start + sum(self.receive))


def icollective(context: Context, x: Any, collective: Collective, reverses: Any = 0) -> jax.Array:
    return _POST.bind(context, x.dtype, x, integer(reverses), collective=collective)[0]


def wait_collective(context: Context, request: Any, x: Any, collective: Collective) -> jax.Array:
    """`x` is what was posted. The first rank's result of an exscan is zero."""
    (y,) = _WAIT.bind(context, x.dtype, request, x, collective=collective)
    return jnp.zeros_like(y) if collective.kind == "exscan" and context.comm.rank == 0 else y


def collect(context: Context, x: Any, collective: Collective) -> jax.Array:
    return wait_collective(context, icollective(context, x, collective), x, collective)


def _by_rank(gathered: jax.Array, comm: Communicator) -> jax.Array:
    return gathered.reshape(
        len(comm.members), len(gathered) // len(comm.members), *gathered.shape[1:]
    )


def _wait_adjoint(call: Reversal) -> None:
    context, (request, x), collective = call.context, call.operands, call.params["collective"]
    if dual := collective.dual:
        icollective(context, call.data_bar(), dual, reverses=request)
    else:
        y_bar = jnp.zeros_like(x).at[collective.cut(context.comm)].set(call.data_bar())
        icollective(
            context, jnp.stack([x, y_bar], -1), collective.gathering(context.comm), reverses=request
        )


def _post_adjoint(call: Reversal) -> jax.Array:
    context, (x, _), collective, request = (
        call.context,
        call.operands,
        call.params["collective"],
        -call.results[0],
    )
    if dual := collective.dual:
        return wait_collective(
            context, request, jnp.zeros((sum(dual.send), *x.shape[1:]), x.dtype), dual
        )
    pairs = wait_collective(
        context, request, jnp.zeros((*x.shape, 2), x.dtype), collective.gathering(context.comm)
    )
    pairs = _by_rank(pairs, context.comm)
    return jax.vjp(collective.reduced, pairs[..., 0])[1](pairs[..., 1])[0][context.comm.rank]


def _post_tangent(
    rule: Rule, operands: Sequence[Any], dots: Sequence[Any], params: dict[str, Any]
) -> Any:
    """A reduction that is not linear cannot be applied to a value and its tangent side by side."""
    if not params["collective"].is_linear:
        params = params | {"collective": params["collective"].gathering(params["comm"])}
    return rule.paired(operands, dots, params)


def _wait_tangent(
    rule: Rule, operands: Sequence[Any], dots: Sequence[Any], params: dict[str, Any]
) -> Any:
    collective, comm = params["collective"], params["comm"]
    (y,), (y_dot,) = _post_tangent(rule, operands, dots, params)
    if collective.is_linear:
        return [y], [y_dot]
    results = jax.jvp(collective.reduced, [_by_rank(y, comm)], [_by_rank(y_dot, comm)])
    return tuple([result[comm.rank, collective.cut(comm)]] for result in results)


def _packed(batch: jax.Array, counts: Sequence[int]) -> jax.Array:
    """Each rank's block holds its rows of one member after another."""
    blocks = lax.split(batch, counts, axis=1) if counts else [batch]
    return jnp.concatenate([lax.collapse(block, 0, 2) for block in blocks])


def _post_batched(rule: Rule, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    (tape, x, reverses), collective = operands, params["collective"]
    params = params | {"collective": collective.batched(len(x))}
    return rule.primitive.bind(tape, _packed(x, collective.send), reverses, **params)


def _wait_batched(rule: Rule, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    (tape, request, x), collective = operands, params["collective"]
    whole = collective.batched(len(x))
    (y,) = rule.primitive.bind(
        tape, request, _packed(x, collective.send), **params | {"collective": whole}
    )
    blocks = zip(lax.split(y, whole.receive or [0]), collective.receive or [0])
    return [
        jnp.concatenate(
            [block.reshape(len(x), rows, *y.shape[1:]) for block, rows in blocks], axis=1
        )
    ]


_POST = Rule(
    "icollective",
    PROSE["icollective"],
    shape=lambda *avals, **params: [INTEGER],
    adjoint=_post_adjoint,
    data=0,
    tangent=_post_tangent,
    batched=_post_batched,
)
_WAIT = Rule(
    "wait_collective",
    PROSE["wait_collective"],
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
