"""The rules of sends, receives and their waits.

Posts and waits change places in the adjoint. A request is an int32, and the runtime pairs request
`h` with the adjoint request `-h`. A wait returns the peer and the tag that really matched, and the
adjoint is posted with those, so a wildcard never reaches a send.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mpiad.mpi_table import MODES
from mpiad.rules.checks import require
from mpiad.rules.rule import INTEGER, Context, Operands, Params, Reversal, Rule, integer, strong
from mpiad.typing import Array

_OTHER_BATCH = (
    "This receive is under a jax.vmap of {}, and its message has the length of another batch.\n"
    "Send it under a jax.vmap of the same size, or with the batch as its first axis, "
    "and receive each member\n"
    "into a buffer of its own length."
)


def isend(
    context: Context,
    x: Array,
    dest: ArrayLike,
    tag: ArrayLike,
    reverses: ArrayLike = 0,
    mode: str = "standard",
) -> jax.Array:
    """Post a send, and return its request. An adjoint names the request that it `reverses`."""
    numbers = map(integer, (dest, tag, reverses))
    (request,) = _ISEND.bind(context, x.dtype, x, *numbers, mode=MODES.index(mode))
    return request


def irecv(
    context: Context, like: Array, source: ArrayLike, tag: ArrayLike, reverses: ArrayLike = 0
) -> jax.Array:
    """Post a receive of at most the size of `like`, and return its request."""
    (request,) = _IRECV.bind(context, like.dtype, like, *map(integer, (source, tag, reverses)))
    return request


def wait_send(context: Context, request: ArrayLike, dtype: DTypeLike) -> None:
    _WAIT_SEND.bind(context, dtype, request)


def wait_recv(context: Context, request: ArrayLike, old: Array) -> tuple[jax.Array, ...]:
    """The buffer `old` after the message, then the message's source, tag and count."""
    return tuple(_WAIT_RECV.bind(context, old.dtype, request, old))


def ready(context: Context, requests: Array, blocks: bool) -> jax.Array:
    """The index of a request whose wait would not block, or -1.

    An ordinary wait follows, so this needs no adjoint.
    """
    return _READY.bind(context, np.uint8, requests, blocks=blocks)[0]


def probe(
    context: Context, dtype: DTypeLike, source: ArrayLike, tag: ArrayLike, blocks: bool
) -> tuple[jax.Array, ...]:
    """Whether a message is waiting, then its source, tag and count."""
    return tuple(_PROBE.bind(context, dtype, integer(source), integer(tag), blocks=blocks))


def drop(context: Context, request: ArrayLike) -> None:
    """Cancel a receive, which is then like one from PROC_NULL, or let a send finish by itself."""
    _DROP.bind(context, np.uint8, request)


def _isend_adjoint(call: Reversal) -> jax.Array:
    return wait_recv(call.context, -call.results[0], jnp.zeros_like(call.operands[0]))[0]


def _irecv_adjoint(call: Reversal) -> None:
    wait_send(call.context, -call.results[0], call.params["dtype"])


def _wait_send_adjoint(call: Reversal) -> None:
    dest, tag = call.results
    # The runtime knows how long the message was.
    irecv(call.context, jnp.zeros(0, call.params["dtype"]), dest, tag, reverses=call.operands[0])


def _wait_recv_adjoint(call: Reversal) -> jax.Array | None:
    _, source, tag, count = call.results
    y_bar = call.data_bar()
    isend(call.context, y_bar, source, tag, reverses=call.operands[0])
    if call.result_bars[0] is None:
        return None
    places = jnp.arange(y_bar.size, dtype=np.int32).reshape(y_bar.shape)
    return jnp.where(places < count, 0, y_bar)


def _wait_recv_batched(rule: Rule, operands: Operands, params: Params) -> list[jax.Array]:
    """Receive a batch, each member of which may be shorter than its buffer.

    The members arrive without gaps, and each goes to the start of its own buffer.
    """
    tape, request, old = operands
    packed, *envelope = rule.primitive.bind(tape, request, jnp.zeros(old.size, old.dtype), **params)
    if not old.size:
        return [old, *envelope]
    arrived = envelope[-1]
    length = old.size // len(old)
    # A message has no shape, so one that could be fewer whole members must not be taken for shorter
    # ones.
    is_a_smaller_batch = (arrived > 0) & (arrived < old.size) & (arrived % length == 0)
    fits = (arrived % len(old) == 0) & ~is_a_smaller_batch
    require(Context(params["comm"], params["site"]), fits, _OTHER_BATCH.format(len(old)))
    count = arrived // len(old)
    places = jnp.arange(length, dtype=np.int32)
    starts = count * jnp.arange(len(old), dtype=np.int32)
    members = packed.at[starts[:, None] + places[None]].get(mode="promise_in_bounds")
    filled = jnp.where(places[None] < count, members, old.reshape(members.shape))
    return [filled.reshape(old.shape), *envelope]


_ISEND = Rule("isend", shape=lambda *avals, **params: [INTEGER], adjoint=_isend_adjoint, data=0)
_IRECV = Rule(
    "irecv",
    shape=lambda *avals, **params: [INTEGER],
    adjoint=_irecv_adjoint,
    data=0,
    reads_data=False,
)
_WAIT_SEND = Rule(
    "wait_send", shape=lambda request, **params: [INTEGER, INTEGER], adjoint=_wait_send_adjoint
)
_WAIT_RECV = Rule(
    "wait_recv",
    shape=lambda request, old, **params: [strong(old), INTEGER, INTEGER, INTEGER],
    adjoint=_wait_recv_adjoint,
    data=1,
    returns_data=True,
    returns_count=True,
    batched=_wait_recv_batched,
)
_READY = Rule("ready", shape=lambda requests, **params: [INTEGER])
_PROBE = Rule("probe", shape=lambda *avals, **params: [INTEGER] * 4, returns_count=True)
_DROP = Rule("drop", shape=lambda request, **params: [])
