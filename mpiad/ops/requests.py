"""Open requests, and the ways to finish one."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.typing import ArrayLike

from mpiad import compat, rules
from mpiad.errors import Error, located, user_site
from mpiad.ops.arguments import check_status
from mpiad.runtime import failure
from mpiad.runtime.mpi import MPI


class Delivery(NamedTuple):
    """How a collective's packed rows become its result."""

    collective: rules.Collective
    shape: tuple[int, ...] | None  # None if this rank gets nothing.
    dtype: np.dtype
    # For a neighbourhood, the elements of each block of the result, and where they start in what
    # arrives, if they do.
    blocks: tuple[tuple[int, int | None], ...] | None = None
    # The shapes, if the result is a list of arrays.
    pieces: tuple[tuple[int, ...], ...] | None = None

    def result(self, rows: jax.Array) -> Any:
        if self.blocks:
            rows = jnp.concatenate(
                [
                    jnp.zeros(size, rows.dtype) if at is None else rows[at : at + size]
                    for size, at in self.blocks
                ]
            )
        whole = rows.reshape(self.shape).astype(self.dtype)
        if self.pieces is None:
            return whole
        ends = np.cumsum([math.prod(shape) for shape in self.pieces], dtype=int)
        return [
            part.reshape(shape) for part, shape in zip(jnp.split(whole, ends[:-1]), self.pieces)
        ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """An open call, to be waited for once. It is a pytree, so it may cross loop iterations."""

    _handle: jax.Array
    _data: jax.Array | None  # A receive's old buffer, or a collective's operand. None for a send.
    _comm: rules.Communicator = dataclasses.field(metadata={"static": True})
    _dtype: np.dtype = dataclasses.field(metadata={"static": True})
    _delivery: Delivery | None = dataclasses.field(default=None, metadata={"static": True})
    _fallback: jax.Array | None = None  # The result on a rank that gets nothing.
    _sending: "Request | None" = None  # The other half of an isendrecv.


def wait(request: Request, *, status: MPI.Status | None = None) -> Any:
    """Complete a request and return its array.

    A send and a barrier give None. A receive also fills `status`.
    """
    context = _context(request)
    check_status(status)
    if request._data is None:
        return rules.wait_send(context, request._handle, request._dtype)
    if delivery := request._delivery:
        rows = rules.wait_collective(context, request._handle, request._data, delivery.collective)
        return request._fallback if delivery.shape is None else delivery.result(rows)
    received, *envelope = rules.wait_recv(context, request._handle, request._data)
    _fill(status, envelope)
    if request._sending:
        wait(request._sending)
    return received


def waitall(requests: Iterable[Request]) -> list[Any]:
    """Complete several requests, and return what `wait` gives for each."""
    return [wait(request) for request in requests]


def waitany(requests: Sequence[Request]) -> tuple[jax.Array, Any]:
    """Complete one of several like requests, and return its index and what `wait` gives.

    Those that have been waited for are passed over, so the same list can be given again.
    """
    if (
        len({(jax.tree.structure(r), tuple(map(jnp.shape, jax.tree.leaves(r)))) for r in requests})
        != 1
    ):
        raise Error(
            located(
                "waitany needs one or more requests of the same kind, shape, dtype and"
                " communicator."
            )
        )
    index = rules.ready(
        _context(requests[0]), jnp.stack([request._handle for request in requests]), blocks=True
    )
    return index, wait(jax.tree.map(lambda *leaves: jnp.stack(leaves)[index], *requests))


def waitsome(requests: Sequence[Request]) -> tuple[jax.Array, list[Any]]:
    """Complete at least one of several sends and receives.

    Return a flag for each, and a list like that of `waitall`.

    A receive that this call does not complete gives its old buffer. Those that have been waited for
    are passed over.
    """
    contexts = list(map(_context, requests))
    if not requests or any(request._delivery for request in requests):
        raise Error(
            located("waitsome needs one or more sends and receives. Use waitany for collectives.")
        )
    first = rules.ready(
        contexts[0], jnp.stack([request._handle for request in requests]), blocks=True
    )
    flags, results = testsome(requests).at[first].set(True), []
    for flag, request in zip(flags, requests):
        if compat.is_tracing():
            results.append(jax.lax.cond(flag, wait, lambda request: request._data, request))
        else:
            results.append(wait(request) if flag else request._data)
    return flags, results


def test(request: Request) -> jax.Array:
    """Whether `wait` would return at once. The request stays open."""
    is_ready = rules.ready(_context(request), request._handle[None], blocks=False) >= 0
    return is_ready & test(request._sending) if request._sending else is_ready


def testsome(requests: Iterable[Request]) -> jax.Array:
    """What `test` says of each. One that has been waited for gives False."""
    return jnp.array([test(request) for request in requests], bool)


def testall(requests: Iterable[Request]) -> jax.Array:
    """Whether `waitall` would return at once. The requests stay open."""
    return testsome(requests).all()


def testany(requests: Iterable[Request]) -> jax.Array:
    """The index of a request whose `wait` would return at once, or -1. The requests stay open."""
    return jnp.argmax(jnp.concatenate([jnp.zeros(1, bool), testsome(requests)])) - 1


def cancel(request: Request) -> None:
    """Try to cancel a receive.

    Wait for it all the same: if it was cancelled, that returns the old buffer.
    """
    context = _context(request)
    if request._data is None or request._delivery:
        raise Error(
            located(
                "Only a receive can be cancelled. Use ops.free to let a send finish on its own."
            )
        )
    rules.drop(context, request._handle)


def free(request: Request) -> None:
    """Let a send finish without a wait."""
    context = _context(request)
    if request._data is not None:
        raise Error(located("Only a send can be freed. Wait for any other request."))
    rules.drop(context, request._handle)


def _fill(status: MPI.Status | None, envelope: Sequence[jax.Array]) -> None:
    """Have the source, the tag and the bytes written into `status` when the program runs."""
    if status is None:
        return

    def write(*numbers: ArrayLike) -> None:
        status.source, status.tag, status.count = (int(np.asarray(number)) for number in numbers)

    io_callback(write, None, *envelope, ordered=True)
    if not compat.is_tracing():
        failure.drain()


def _context(request: Request) -> rules.Context:
    if not isinstance(request, Request):
        raise Error(
            located(
                "Expected a request from a call such as ops.isend, and got"
                f" {type(request).__name__}."
            )
        )
    if request._handle.shape:
        raise Error(
            located(
                "This is a stack of requests. Wait for each: jax.tree.map(lambda a: a[i],"
                " requests)."
            )
        )
    return rules.Context(request._comm, user_site())
