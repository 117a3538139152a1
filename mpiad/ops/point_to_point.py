"""Sends, receives and probes."""

import dataclasses
import functools

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mpiad import rules
from mpiad.ops.arguments import as_array, check_status, context_of, envelope
from mpiad.ops.grouping import grouped
from mpiad.ops.requests import Request, wait
from mpiad.runtime.mpi import MPI

Comm = MPI.Comm | None


def _post(x: ArrayLike, dest: ArrayLike, tag: ArrayLike, comm: Comm, mode: str) -> Request:
    context, x = context_of(comm), as_array(x)
    handle = rules.isend(context, x, *envelope(context, dest, tag, is_send=True), mode=mode)
    return Request(handle, None, context.comm, x.dtype)


def isend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None) -> Request:
    """Start sending `x`."""
    return _post(x, dest, tag, comm, "standard")


def issend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None) -> Request:
    """Start a send that completes only once its receive is posted."""
    return _post(x, dest, tag, comm, "synchronous")


def ibsend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None) -> Request:
    """Start a send that completes without its receive. No buffer has to be attached."""
    return _post(x, dest, tag, comm, "buffered")


def send(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None) -> None:
    """Send `x`. Like MPI's standard send, this may block until the receive is posted."""
    wait(isend(x, dest, tag=tag, comm=comm))


def ssend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None) -> None:
    """Send `x`, and block until the receive is posted."""
    wait(issend(x, dest, tag=tag, comm=comm))


def bsend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None) -> None:
    """Send `x` without waiting for the receive."""
    wait(ibsend(x, dest, tag=tag, comm=comm))


# A ready send is valid as a standard one.
irsend, rsend = isend, send


def irecv(
    x: ArrayLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
) -> Request:
    """Start receiving.

    `x` is the old buffer: what the message does not cover keeps its value and its derivative.
    """
    context, x = context_of(comm), as_array(x)
    return Request(
        rules.irecv(context, x, *envelope(context, source, tag, is_send=False)),
        x,
        context.comm,
        x.dtype,
    )


def recv(
    x: ArrayLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
    status: MPI.Status | None = None,
) -> jax.Array:
    """Return a message, received over the old buffer `x`.

    `status` is filled when the program runs.
    """
    check_status(status)
    return wait(irecv(x, source, tag=tag, comm=comm), status=status)


def isendrecv(
    sendbuf: ArrayLike,
    recvbuf: ArrayLike,
    source: ArrayLike,
    dest: ArrayLike,
    *,
    sendtag: ArrayLike = 0,
    recvtag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
) -> Request:
    """Start a `sendrecv`."""
    # Nothing is posted unless both halves are valid.
    envelope(context_of(comm), dest, sendtag, is_send=True)
    sendbuf = as_array(sendbuf)
    receiving = irecv(recvbuf, source, tag=recvtag, comm=comm)
    return dataclasses.replace(receiving, _sending=isend(sendbuf, dest, tag=sendtag, comm=comm))


def sendrecv(
    sendbuf: ArrayLike,
    recvbuf: ArrayLike,
    source: ArrayLike,
    dest: ArrayLike,
    *,
    sendtag: ArrayLike = 0,
    recvtag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
    status: MPI.Status | None = None,
) -> jax.Array:
    """Send `sendbuf` to `dest` and return what `source` sent, received over the old buffer
    `recvbuf`.
    """
    check_status(status)
    post = functools.partial(
        isendrecv, sendbuf, recvbuf, source, dest, sendtag=sendtag, recvtag=recvtag, comm=comm
    )
    return grouped(lambda: wait(post())) if status is None else wait(post(), status=status)


def isendrecv_replace(
    x: ArrayLike,
    source: ArrayLike,
    dest: ArrayLike,
    *,
    sendtag: ArrayLike = 0,
    recvtag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
) -> Request:
    """`isendrecv` with `x` as both buffers."""
    return isendrecv(x, x, source, dest, sendtag=sendtag, recvtag=recvtag, comm=comm)


def sendrecv_replace(
    x: ArrayLike,
    source: ArrayLike,
    dest: ArrayLike,
    *,
    sendtag: ArrayLike = 0,
    recvtag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
    status: MPI.Status | None = None,
) -> jax.Array:
    """`sendrecv` with `x` as both buffers."""
    return sendrecv(x, x, source, dest, sendtag=sendtag, recvtag=recvtag, comm=comm, status=status)


def probe(
    dtype: DTypeLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
) -> tuple[jax.Array, ...]:
    """Wait for a message of this dtype, and return its source, its tag and its number of elements."""
    return _probe(dtype, source, tag, comm, blocks=True)[1:]


def iprobe(
    dtype: DTypeLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
) -> tuple[jax.Array, ...]:
    """Whether a message is waiting, and then what `probe` returns, or zeros."""
    return _probe(dtype, source, tag, comm, blocks=False)


def _probe(
    dtype: DTypeLike, source: ArrayLike, tag: ArrayLike, comm: Comm, blocks: bool
) -> tuple[jax.Array, ...]:
    context, dtype = context_of(comm), np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    found, source, tag, size = rules.probe(
        context, dtype, *envelope(context, source, tag, is_send=False), blocks
    )
    return found != 0, source, tag, size // dtype.itemsize
