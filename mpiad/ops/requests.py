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
from mpiad.ops.operators import OwnReduction
from mpiad.runtime import failure
from mpiad.runtime.mpi import MPI
from mpiad.typing import Shape


class Delivery(NamedTuple):
    """How a collective's packed rows become its result."""

    collective: rules.Collective
    shape: Shape | None  # None if this rank gets nothing.
    dtype: np.dtype
    # For a neighbourhood, each block of the result: its number of elements, and where they start in
    # what arrives, or None for a block from PROC_NULL.
    blocks: tuple[tuple[int, int | None], ...] | None = None
    arrays: tuple[Shape, ...] | None = None  # The shapes, if the result is a list of arrays.
    reduction: OwnReduction | None = None  # If the rows are the operands of a user's operator.

    def result(self, rows: jax.Array) -> jax.Array | list[jax.Array]:
        if self.reduction:
            rows = self.reduction.apply(rows)
        if self.blocks:
            blocks = [
                jnp.zeros(size, rows.dtype) if start is None else rows[start : start + size]
                for size, start in self.blocks
            ]
            rows = jnp.concatenate(blocks)
        whole = rows.reshape(self.shape).astype(self.dtype)
        if self.arrays is None:
            return whole
        ends = np.cumsum([math.prod(shape) for shape in self.arrays], dtype=int)
        parts = jnp.split(whole, ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.arrays)]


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
    _sending: "Request | None" = None  # For an isendrecv, its send.


def wait(request: Request, *, status: MPI.Status | None = None) -> Any:
    """Complete a request.

    Returns the call's result, which is None for a send and for a barrier.

    Args:
        request: The result of a nonblocking call, such as `irecv`.
        status: For a receive, is given the source, the tag and the size of the message when the
            program runs.

    Example:
        >>> request = ops.irecv(0, left)
        >>> ops.send(rank, right)
        >>> assert ops.wait(request) == left
    """
    context = _context(request)
    check_status(status)
    if request._data is None:
        return rules.wait_send(context, request._handle, request._dtype)
    if delivery := request._delivery:
        rows = rules.wait_collective(context, request._handle, request._data, delivery.collective)
        return request._fallback if delivery.shape is None else delivery.result(rows)
    received, *envelope = rules.wait_recv(context, request._handle, request._data)
    _fill(status, envelope, received.dtype.itemsize)
    if request._sending:
        wait(request._sending)
    return received


def waitall(requests: Iterable[Request]) -> list[Any]:
    """Complete several requests.

    Returns a list of what `wait` gives for each.

    Args:
        requests: The results of nonblocking calls.

    Example:
        >>> y, _ = ops.waitall([ops.irecv(0, left), ops.isend(rank, right)])
        >>> assert y == left
    """
    return [wait(request) for request in requests]


def waitany(requests: Sequence[Request]) -> tuple[jax.Array, Any]:
    """Complete one of several like requests, whichever is ready first.

    Requests that have been waited for are passed over, so the same list can be given again. Returns
    the request's index and what `wait` gives.

    Args:
        requests: Requests of the same kind, shape, dtype and communicator.

    Example:
        >>> requests = [ops.irecv(0, left), ops.irecv(0, right)]
        >>> ops.send(rank, left)
        >>> ops.send(rank, right)
        >>> index, y = ops.waitany(requests)
        >>> assert y == [left, right][index]
        >>> assert ops.waitany(requests)[0] == 1 - index
    """
    kinds = {(jax.tree.structure(r), tuple(map(jnp.shape, jax.tree.leaves(r)))) for r in requests}
    if len(kinds) != 1:
        text = "waitany needs one or more requests of the same kind, shape, dtype and communicator."
        raise Error(located(text))
    index = _first_ready(_context(requests[0]), requests)
    return index, wait(jax.tree.map(lambda *leaves: jnp.stack(leaves)[index], *requests))


def waitsome(requests: Sequence[Request]) -> tuple[jax.Array, list[Any]]:
    """Complete at least one of several sends and receives.

    Requests that have been waited for are passed over. Returns a flag for each, and a list like
    that of `waitall`, in which a receive that this call does not complete gives its old buffer.

    Args:
        requests: The results of nonblocking sends and receives.

    Example:
        >>> requests = [ops.irecv(0, left)]
        >>> ops.send(rank, right)
        >>> done, (y,) = ops.waitsome(requests)
        >>> assert done[0] and y == left
    """
    contexts = list(map(_context, requests))
    if not requests or any(request._delivery for request in requests):
        text = "waitsome needs one or more sends and receives. Use waitany for collectives."
        raise Error(located(text))
    first = _first_ready(contexts[0], requests)
    flags = testsome(requests).at[first].set(True)
    results = []
    for flag, request in zip(flags, requests):
        if compat.is_tracing():
            results.append(jax.lax.cond(flag, wait, lambda request: request._data, request))
        else:
            results.append(wait(request) if flag else request._data)
    return flags, results


def test(request: Request) -> jax.Array:
    """Say whether `wait` would return at once. The request stays open.

    Args:
        request: The result of a nonblocking call, such as `irecv`.

    Example:
        >>> request = ops.irecv(0, rank)
        >>> assert not ops.test(request)
        >>> ops.send(1, rank)
        >>> assert ops.wait(request) == 1
    """
    is_ready = rules.ready(_context(request), request._handle[None], blocks=False) >= 0
    return is_ready & test(request._sending) if request._sending else is_ready


def testsome(requests: Iterable[Request]) -> jax.Array:
    """Say for each request whether `wait` would return at once. The requests stay open.

    Returns an array of flags, with False for a request that has been waited for.

    Args:
        requests: The results of nonblocking calls.

    Example:
        >>> requests = [ops.irecv(0, rank)]
        >>> assert ops.testsome(requests).tolist() == [False]
        >>> ops.send(1, rank)
        >>> assert ops.waitall(requests) == [1]
    """
    return jnp.array([test(request) for request in requests], bool)


def testall(requests: Iterable[Request]) -> jax.Array:
    """Say whether `waitall` would return at once. The requests stay open.

    Args:
        requests: The results of nonblocking calls.

    Example:
        >>> requests = [ops.irecv(0, rank)]
        >>> assert not ops.testall(requests)
        >>> ops.send(1, rank)
        >>> assert ops.waitall(requests) == [1]
    """
    return testsome(requests).all()


def testany(requests: Iterable[Request]) -> jax.Array:
    """Find a request whose `wait` would return at once. The requests stay open.

    Returns its index, or -1.

    Args:
        requests: The results of nonblocking calls.

    Example:
        >>> requests = [ops.irecv(0, rank)]
        >>> assert ops.testany(requests) == -1
        >>> ops.send(1, rank)
        >>> assert ops.waitall(requests) == [1]
    """
    return jnp.argmax(jnp.concatenate([jnp.zeros(1, bool), testsome(requests)])) - 1


def cancel(request: Request) -> None:
    """Try to cancel a receive.

    Wait for it all the same: if it was cancelled, that returns the old buffer.

    Args:
        request: The result of `irecv`.

    Example:
        >>> request = ops.irecv(7, left, tag=99)
        >>> ops.cancel(request)
        >>> assert ops.wait(request) == 7
    """
    context = _context(request)
    if request._data is None or request._delivery:
        text = "Only a receive can be cancelled. Use ops.free to let a send finish on its own."
        raise Error(located(text))
    rules.drop(context, request._handle)


def free(request: Request) -> None:
    """Let a send finish without a wait.

    Args:
        request: The result of a nonblocking send.

    Example:
        >>> ops.free(ops.isend(rank, right))
        >>> assert ops.recv(0, left) == left
    """
    context = _context(request)
    if request._data is not None:
        raise Error(located("Only a send can be freed. Wait for any other request."))
    rules.drop(context, request._handle)


def _first_ready(context: rules.Context, requests: Sequence[Request]) -> jax.Array:
    """Block until some request's wait would not, and return its index."""
    return rules.ready(context, jnp.stack([request._handle for request in requests]), blocks=True)


def _fill(status: MPI.Status | None, envelope: Sequence[jax.Array], itemsize: int) -> None:
    """Have the source, the tag and the count written into `status` when the program runs."""
    if status is None:
        return

    def write(*numbers: ArrayLike) -> None:
        status.source, status.tag, count = (int(np.asarray(number)) for number in numbers)
        status.count = count * itemsize

    io_callback(write, None, *envelope, ordered=True)
    if not compat.is_tracing():
        failure.drain()


def _context(request: Request) -> rules.Context:
    """The context of a call on this request, once it is known to be a single request."""
    if not isinstance(request, Request):
        text = "Expected a request from a call such as ops.isend"
        raise Error(located(f"{text}, and got {type(request).__name__}."))
    if request._handle.shape:
        text = "This is a stack of requests. Wait for each: jax.tree.map(lambda a: a[i], requests)."
        raise Error(located(text))
    return rules.Context(request._comm, user_site())
