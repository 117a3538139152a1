"""Sends, receives and probes."""

import dataclasses

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from mpiad import compat, rules
from mpiad.ops import linear
from mpiad.ops.arguments import OptionalComm, as_array, check_status, context_of, envelope
from mpiad.ops.requests import Request, wait
from mpiad.runtime.mpi import MPI


def _post(x: ArrayLike, dest: ArrayLike, tag: ArrayLike, comm: OptionalComm, mode: str) -> Request:
    context = context_of(comm)
    x = as_array(x)
    handle = rules.isend(context, x, *envelope(context, dest, tag, is_send=True), mode=mode)
    return Request(handle, None, context.comm, x.dtype)


def isend(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None
) -> Request:
    """Start sending an array.

    Returns a request for None.

    Args:
        x: The array to send.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.isend(rank, right)
        >>> assert ops.recv(0, left) == left
        >>> ops.wait(request)
    """
    return _post(x, dest, tag, comm, "standard")


def issend(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None
) -> Request:
    """Start a send that completes only once its receive is posted.

    Returns a request for None.

    Args:
        x: The array to send.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.issend(rank, right)
        >>> assert ops.recv(0, left) == left
        >>> ops.wait(request)
    """
    return _post(x, dest, tag, comm, "synchronous")


def ibsend(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None
) -> Request:
    """Start a send that completes without its receive.

    No buffer has to be attached. Returns a request for None.

    Args:
        x: The array to send.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.ibsend(rank, right)
        >>> assert ops.recv(0, left) == left
        >>> ops.wait(request)
    """
    return _post(x, dest, tag, comm, "buffered")


def send(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None) -> None:
    """Send an array. Like MPI's standard send, this may block until the receive is posted.

    Args:
        x: The array to send.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.irecv(0, left)
        >>> ops.send(rank, right)
        >>> assert ops.wait(request) == left
    """
    wait(isend(x, dest, tag=tag, comm=comm))


def ssend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None) -> None:
    """Send an array, and block until the receive is posted.

    Args:
        x: The array to send.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.irecv(0, left)
        >>> ops.ssend(rank, right)
        >>> assert ops.wait(request) == left
    """
    wait(issend(x, dest, tag=tag, comm=comm))


def bsend(x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None) -> None:
    """Send an array without waiting for the receive. No buffer has to be attached.

    Args:
        x: The array to send.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> ops.bsend(rank, right)
        >>> assert ops.recv(0, left) == left
    """
    wait(ibsend(x, dest, tag=tag, comm=comm))


# A ready send is valid as a standard one.
irsend, rsend = isend, send


def irecv(
    x: ArrayLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
) -> Request:
    """Start receiving a message.

    Returns a request for the buffer after the message.

    Args:
        x: The old buffer. What the message does not cover keeps its value and its derivative.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        tag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.irecv(0, left)
        >>> ops.send(rank, right)
        >>> assert ops.wait(request) == left
    """
    context = context_of(comm)
    x = as_array(x)
    handle = rules.irecv(context, x, *envelope(context, source, tag, is_send=False))
    return Request(handle, x, context.comm, x.dtype)


def recv(
    x: ArrayLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
    status: MPI.Status | None = None,
) -> jax.Array:
    """Receive a message.

    Returns the buffer after the message.

    Args:
        x: The old buffer. What the message does not cover keeps its value and its derivative.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        tag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.
        status: Is given the source, the tag and the size of the message when the program runs.

    Example:
        >>> ops.bsend(rank, right)
        >>> y = ops.recv(jnp.array([7, 8]), left)
        >>> assert y.tolist() == [left, 8]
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
    comm: OptionalComm = None,
) -> Request:
    """Start sending one message and receiving another.

    Returns a request for `recvbuf` after the message.

    Args:
        sendbuf: The array to send.
        recvbuf: The old buffer. What the message does not cover keeps its value and its derivative.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        sendtag: The tag of the message that is sent.
        recvtag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.isendrecv(rank, 0, source=left, dest=right)
        >>> assert ops.wait(request) == left
    """
    # Nothing is posted unless both the send and the receive are valid.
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
    comm: OptionalComm = None,
    status: MPI.Status | None = None,
) -> jax.Array:
    """Send one message and receive another, in a way that cannot deadlock in a ring.

    Returns `recvbuf` after the message.

    Args:
        sendbuf: The array to send.
        recvbuf: The old buffer. What the message does not cover keeps its value and its derivative.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        sendtag: The tag of the message that is sent.
        recvtag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.
        status: Is given the source, the tag and the size of the message when the program runs.

    Example:
        >>> assert ops.sendrecv(rank, 0, source=left, dest=right) == left
    """
    check_status(status)
    if status is None and compat.is_tracing():
        context = context_of(comm)
        outgoing = envelope(context, dest, sendtag, is_send=True)
        incoming = envelope(context, source, recvtag, is_send=False)
        buffers = as_array(sendbuf), as_array(recvbuf)
        return linear.exchanged(context, *buffers, (*incoming, *outgoing))
    request = isendrecv(sendbuf, recvbuf, source, dest, sendtag=sendtag, recvtag=recvtag, comm=comm)
    return wait(request, status=status)


def isendrecv_replace(
    x: ArrayLike,
    source: ArrayLike,
    dest: ArrayLike,
    *,
    sendtag: ArrayLike = 0,
    recvtag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
) -> Request:
    """Start sending an array and receiving another over it.

    Returns a request for `x` after the message.

    Args:
        x: The array to send, which is also the old buffer of the receive.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        sendtag: The tag of the message that is sent.
        recvtag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.

    Example:
        >>> request = ops.isendrecv_replace(rank, source=left, dest=right)
        >>> assert ops.wait(request) == left
    """
    return isendrecv(x, x, source, dest, sendtag=sendtag, recvtag=recvtag, comm=comm)


def sendrecv_replace(
    x: ArrayLike,
    source: ArrayLike,
    dest: ArrayLike,
    *,
    sendtag: ArrayLike = 0,
    recvtag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
    status: MPI.Status | None = None,
) -> jax.Array:
    """Send an array and receive another over it.

    Returns `x` after the message.

    Args:
        x: The array to send, which is also the old buffer of the receive.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        sendtag: The tag of the message that is sent.
        recvtag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.
        status: Is given the source, the tag and the size of the message when the program runs.

    Example:
        >>> assert ops.sendrecv_replace(rank, source=left, dest=right) == left
    """
    return sendrecv(x, x, source, dest, sendtag=sendtag, recvtag=recvtag, comm=comm, status=status)


def probe(
    dtype: DTypeLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
) -> tuple[jax.Array, ...]:
    """Wait for a message without receiving it.

    Returns its source, its tag and its number of elements.

    Args:
        dtype: The dtype of the message.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        tag: The tag to look for, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.

    Example:
        >>> ops.bsend(jnp.ones(rank + 1), right)
        >>> source, tag, count = ops.probe(float)
        >>> assert ops.recv(jnp.zeros(count), source, tag=tag).sum() == left + 1
    """
    return _probe(dtype, source, tag, comm, blocks=True)[1:]


def iprobe(
    dtype: DTypeLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
) -> tuple[jax.Array, ...]:
    """Look for a message without waiting for it or receiving it.

    Returns whether one is waiting, and then what `probe` returns, or zeros.

    Args:
        dtype: The dtype of the message.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        tag: The tag to look for, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.

    Example:
        >>> found, source, tag, count = ops.iprobe(float, tag=99)
        >>> assert not found
    """
    return _probe(dtype, source, tag, comm, blocks=False)


def _probe(
    dtype: DTypeLike, source: ArrayLike, tag: ArrayLike, comm: OptionalComm, blocks: bool
) -> tuple[jax.Array, ...]:
    context = context_of(comm)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    source, tag = envelope(context, source, tag, is_send=False)
    found, source, tag, count = rules.probe(context, dtype, source, tag, blocks)
    return found != 0, source, tag, count
