"""The two calls that JAX's own differentiation may pass through: a sum over ranks and an exchange.

While JAX traces, each is one equation that carries its messages as a body. mpiad's transformer
looks into that as into any call, and under the user's own `jax.jit` the lowering fuses it.

JAX sees one rank, so the rules here are those of mpi4jax. Where they would give a wrong number or
a hang, these checks give an error:

- JAX differentiates a call only where its operand has a tangent. So each derived call has a
  *history* of the rules that made it, which its message carries as one more element. To a call
  that has no history, that message has the wrong length. A receive's buffer may have room for it
  all the same, so an exchange first sends a *herald*, which the runtime lets no such call take.
- A sum's result is one value that all ranks hold, and its transpose passes the cotangent on. So
  that cotangent must be the same on all ranks.
- A cotangent that comes back from a later message is only one rank's share, which would have to be
  summed. So no sum's result may reach another call in what JAX transposes.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir

from mpiad import abi, compat, rules, transform
from mpiad.errors import Error, located, user_site
from mpiad.ops.arguments import Integer
from mpiad.runtime.mpi import MPI
from mpiad.transform.analysis.dataflow import Flow

_VALUE, _TANGENT, _TRANSPOSE = "vtT"  # The steps of a history.
_ROUNDINGS = 100
_STAMPS = 251  # So many integers are exact in every inexact dtype.

_USE_MPIAD = "Use mpiad.grad or mpiad.vjp, or wrap the function in mpiad.differentiable."
_OTHER_COTANGENTS = (
    "The cotangent of this allreduce differs from rank to rank, "
    f"and JAX's own differentiation would not sum it.\n{_USE_MPIAD}"
)
_CHAINED = (
    "This call gets what an earlier allreduce has returned, "
    f"and JAX's own differentiation would not sum its cotangents.\n{_USE_MPIAD}"
)
_OTHER_MESSAGE = (
    "JAX is differentiating this call, "
    "but the message is shorter than its buffer, or its sender is not differentiating.\n"
    f"{_USE_MPIAD}"
)
_OTHER_HISTORY = f"JAX is differentiating this call in another way on another rank.\n{_USE_MPIAD}"
_WILDCARD = f"JAX's own differentiation cannot reverse a receive from ANY_SOURCE.\n{_USE_MPIAD}"


def _stamp(history: str) -> int:
    return 1 + zlib.crc32(history.encode()) % _STAMPS


def _stamped(x: jax.Array, history: str) -> jax.Array:
    return jnp.append(x, jnp.full(1, _stamp(history), x.dtype))


def _total(context: rules.Context, x: jax.Array) -> jax.Array:
    shapes = rules.BlockShapes(x.shape)
    collective = rules.Collective("allreduce", (x.size,), (x.size,), shapes=shapes)
    return rules.collect(context, x.ravel(), collective).reshape(x.shape)


class _LinearSum(NamedTuple):
    """A summing allreduce of its one operand."""

    context: rules.Context
    history: str = ""

    def run(self, x: jax.Array) -> list[jax.Array]:
        # MPI has no portable type for the short floats.
        data = x.astype(np.float32) if x.dtype.itemsize < 4 else x
        if not self.history:
            return [_total(self.context, data).astype(x.dtype)]
        total = _total(self.context, _stamped(data, self.history))
        stamps = _stamp(self.history) * len(self.context.comm.members)
        rules.require(self.context, total[-1] == stamps, _OTHER_HISTORY)
        return [total[:-1].reshape(x.shape).astype(x.dtype)]


class _LinearSpread(NamedTuple):
    """The transpose of a sum: a value that all ranks hold becomes each rank's own."""

    context: rules.Context
    history: str

    def run(self, x: jax.Array) -> list[jax.Array]:
        mine = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, np.float32))
        (mean,) = _LinearSum(self.context, self.history).run(mine / len(self.context.comm.members))
        largest = jnp.max(jnp.abs(mean), where=jnp.isfinite(mean), initial=0)
        noise = _ROUNDINGS * jnp.finfo(mine.dtype).eps + jnp.finfo(x.dtype).eps
        # All ranks fail, or none.
        differs = jnp.any(jnp.abs(mine - mean) > noise * largest)
        differing = _total(self.context, differs.astype(np.int32))
        rules.require(self.context, differing == 0, _OTHER_COTANGENTS)
        return [x]


class _LinearExchange(NamedTuple):
    """A sendrecv. Its operands are the two buffers, and those of `envelope` that are None."""

    context: rules.Context
    envelope: tuple[int | None, ...]  # The source, the tag to receive, the dest, the tag to send.
    history: str = ""
    batches: int = 0  # How many leading axes of the buffers are those of a `jax.vmap`.

    @staticmethod
    def of(
        context: rules.Context, envelope: Sequence[Integer], history: str = ""
    ) -> tuple["_LinearExchange", list[jax.Array]]:
        """The call, and its operands after the buffers."""
        known = tuple(x if isinstance(x, int) else None for x in envelope)
        return _LinearExchange(context, known, history), [
            x for x in envelope if not isinstance(x, int)
        ]

    def filled(self, traced: Sequence[jax.Array]) -> list[Integer]:
        remaining = iter(traced)
        return [next(remaining) if x is None else x for x in self.envelope]

    def run(self, sendbuf: jax.Array, recvbuf: jax.Array, *traced: jax.Array) -> list[jax.Array]:
        """The buffer after the message. A derived call also returns the message's tag."""
        envelope = self.filled(traced)
        if not self.history:

            def plain(sendbuf: jax.Array, recvbuf: jax.Array) -> list[jax.Array]:
                return [self._messages(sendbuf, recvbuf, envelope)[0]]

            for _ in range(self.batches):
                plain = jax.vmap(plain)
            return plain(sendbuf, recvbuf)
        if _TANGENT not in self.history:  # The call for the value has done this for a tangent.
            self._exchange_heralds(envelope)
        stamped = _stamped(sendbuf, self.history)
        room = jnp.append(recvbuf, jnp.zeros(1, recvbuf.dtype))
        received, source, tag, _ = self._messages(stamped, room, envelope)
        is_null = source == MPI.PROC_NULL
        is_stamped = received[-1] == _stamp(self.history)
        rules.require(self.context, is_null | is_stamped, _OTHER_MESSAGE)
        return [received[:-1].reshape(recvbuf.shape), jnp.where(is_null, 0, tag)]

    def _exchange_heralds(self, envelope: Sequence[Integer]) -> None:
        herald = jnp.array(list(abi.HERALD.encode()), np.uint8)
        received, source, _, _ = self._messages(herald, jnp.zeros_like(herald), envelope)
        is_expected = (source == MPI.PROC_NULL) | jnp.all(received == herald)
        rules.require(self.context, is_expected, _OTHER_MESSAGE)

    def _messages(
        self, sendbuf: jax.Array, recvbuf: jax.Array, envelope: Sequence[Integer]
    ) -> tuple[jax.Array, ...]:
        source, recvtag, dest, sendtag = envelope
        receiving = rules.irecv(self.context, recvbuf, source, recvtag)
        sending = rules.isend(self.context, sendbuf, dest, sendtag)
        received = rules.wait_recv(self.context, receiving, recvbuf)
        rules.wait_send(self.context, sending, sendbuf.dtype)
        return received


_Call: TypeAlias = _LinearSum | _LinearSpread | _LinearExchange


def summed(context: rules.Context, x: jax.Array) -> jax.Array:
    """The sum of an inexact array over the ranks."""
    return _bind(_LinearSum(context), x)[0]


def exchanged(
    context: rules.Context, sendbuf: jax.Array, recvbuf: jax.Array, envelope: Sequence[Integer]
) -> jax.Array:
    """The result of a sendrecv, whose `envelope` has been checked. See `_LinearExchange`."""
    call, traced = _LinearExchange.of(context, envelope)
    return _bind(call, sendbuf, recvbuf, *traced)[0]


def _bind(call: _Call, *operands: jax.Array) -> list[jax.Array]:
    body, _ = compat.trace(call.run, *operands)
    # Calls of different classes may be equal as tuples.
    return list(_LINEAR.bind(*operands, body=body, call=call, kind=type(call)))


def _derived(call: _Call, step: str) -> _Call:
    return call._replace(history=call.history + step)


def _check_allowed(call: _Call) -> None:
    """Refuse JAX's rules where mpiad is differentiating, since those are not the true adjoints."""
    if rules.is_in_the_transformer():
        rules.refuse_differentiation(site=call.context.site)
    if isinstance(call, _LinearExchange) and call.envelope[0] == MPI.ANY_SOURCE:
        raise Error(located(_WILDCARD, call.context.site))


def _jvp(
    operands: Sequence[jax.Array], dots: Sequence[jax.Array | None], *, call: _Call, **_: object
) -> tuple[list[jax.Array], list[object]]:
    _check_allowed(call)
    count = 2 if isinstance(call, _LinearExchange) else 1
    if not all(rules.is_differentiable(x.dtype) for x in operands[:count]):
        rules.refuse_differentiation(site=call.context.site)
    tangents = [jnp.zeros_like(x) if dot is None else dot for x, dot in zip(operands[:count], dots)]
    y, *tags = _bind(_derived(call, _VALUE), *operands)
    if not isinstance(call, _LinearExchange):
        return [y], [*_bind(_derived(call, _TANGENT), *tangents)]
    source, recvtag, dest, sendtag = call.filled(operands[2:])
    is_exact = isinstance(recvtag, int) and recvtag != MPI.ANY_TAG
    envelope = source, recvtag if is_exact else tags[0], dest, sendtag
    linear, traced = _LinearExchange.of(call.context, envelope, call.history + _TANGENT)
    y_dot = _bind(linear, *tangents, *traced)[0]
    if not call.history:
        return [y], [y_dot]
    return [y, *tags], [y_dot, *map(compat.zero_tangent, tags)]


def _transposed(
    bars: Sequence[jax.Array], *operands: jax.Array, call: _Call, **_: object
) -> list[jax.Array | None]:
    """A cotangent that is zero here travels too, since it may not be on the other ranks."""
    _check_allowed(call)
    bar = jnp.asarray(compat.instantiated(bars[0]))
    history = call.history + _TRANSPOSE
    if not isinstance(call, _LinearExchange):
        dual = _LinearSpread if isinstance(call, _LinearSum) else _LinearSum
        return [*_bind(dual(call.context, history), bar)]
    source, recvtag, dest, sendtag = call.filled(operands[2:])
    if isinstance(recvtag, int) and recvtag == MPI.ANY_TAG:
        # No message has shown the tag. Order matches the messages, as it would have.
        recvtag, sendtag = sendtag, recvtag
    reverse, traced = _LinearExchange.of(call.context, (dest, sendtag, source, recvtag), history)
    sent = operands[0].aval if ad.is_undefined_primal(operands[0]) else jax.typeof(operands[0])
    send_bar = _bind(reverse, bar, jnp.zeros(sent.shape, sent.dtype), *traced)[0]
    old_bar = jnp.where(source == MPI.PROC_NULL, bar, 0)
    found = [send_bar, old_bar, *[None] * len(operands[2:])]
    return [x if ad.is_undefined_primal(operand) else None for x, operand in zip(found, operands)]


def _batched(
    size: int,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    call: _Call,
    body: compat.Program,
    **_: object,
) -> tuple[list[jax.Array], list[int | None]]:
    """Make the same call on the whole batch.

    A plain call does so even if this rank's operands are not batched, since its peer's may be. A
    derived one does not: `jax.jacfwd` needs the values to stay as they are.
    """
    count = 2 if isinstance(call, _LinearExchange) else 1
    if any(axis is not None for axis in axes[count:]):
        jax.vmap(partial(compat.run, body), tuple(axes))(*operands)  # The messages refuse this.
    if call.history and all(axis is None for axis in axes):
        results = _bind(call, *operands)
        return results, [None] * len(results)
    data = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[:count], axes)
    ]
    if isinstance(call, _LinearExchange):
        call = call._replace(batches=call.batches + 1)
    y, *tags = _bind(call, *data, *operands[count:])
    return [y, *tags], [0, *[None] * len(tags)]


class _Tangent(IntEnum):
    """What a value is in a program that JAX transposes."""

    NONE = 0
    OWN = 1
    AGREED = 2  # It comes from `mpiad.differentiable`, whose result is one number too.
    SUMMED = 3  # It comes from a sum over the ranks.


@dataclass(frozen=True)
class _Chains(Flow[_Tangent]):
    """Lists the linear calls, and raises where a sum's result reaches a later one."""

    calls: list[_Call]

    def _results(self, eqn: JaxprEqn, operands: list[_Tangent]) -> list[_Tangent]:
        is_a_call = eqn.primitive is _LINEAR
        given = max(operands, default=_Tangent.NONE)
        if not is_a_call and (compat.structure(eqn) or compat.ORDERED not in eqn.effects):
            return super()._results(eqn, operands)
        if given is _Tangent.NONE:
            return [given] * len(eqn.outvars)
        if not is_a_call:
            if any(compat.sub_programs(eqn)):  # Its messages cannot be followed.
                rules.refuse_differentiation(site=compat.site_of(eqn) or user_site())
            if given is _Tangent.SUMMED:
                raise Error(located(_CHAINED, compat.site_of(eqn)))
            return [_Tangent.AGREED] * len(eqn.outvars)
        self.calls.append(call := eqn.params["call"])
        if given > _Tangent.OWN and not isinstance(call, _LinearSpread):
            raise Error(located(_CHAINED, call.context.site))
        return [_Tangent.SUMMED if isinstance(call, _LinearSum) else _Tangent.OWN] * len(
            eqn.outvars
        )


def _check_chains(program: compat.Program, is_linear: Sequence[bool]) -> None:
    flow = _Chains(_Tangent.NONE, max, lambda eqn, operands: operands, [])
    flow.variables(program, list(map(_Tangent, is_linear)))
    if flow.calls:  # Their rules may not run, since JAX has a cache.
        _check_allowed(flow.calls[0])


def _run(*operands: jax.Array, body: compat.Program, **_: object) -> list[jax.Array]:
    return compat.run(body, *operands)


def _run_fused(*operands: jax.Array, body: compat.Program, **_: object) -> list[jax.Array]:
    return transform.Fusion().body(body, operands)


_LINEAR = Primitive("mpiad_linear")
_LINEAR.multiple_results = True
_LINEAR.def_impl(_run)
_LINEAR.def_effectful_abstract_eval(lambda *avals, body, **_: (body.out_avals, {compat.ORDERED}))
mlir.register_lowering(_LINEAR, mlir.lower_fun(_run_fused, multiple_results=True))
compat.set_jvp(_LINEAR, _jvp)
compat.set_transposition(_LINEAR, _transposed)
compat.set_batching_rule(_LINEAR, _batched)
compat.keep_in_loops(_LINEAR)
compat.before_transposing(compat.ORDERED, _check_chains)
