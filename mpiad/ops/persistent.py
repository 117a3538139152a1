"""Persistent requests. Arrays do not change, so each start may be given the buffer's new value."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.typing import ArrayLike

from mpiad.errors import Error, located
from mpiad.ops.arguments import Integer, OptionalComm, as_array, context_of, envelope
from mpiad.ops.point_to_point import ibsend, irecv, isend, issend
from mpiad.ops.requests import Request
from mpiad.rules import Communicator
from mpiad.runtime import communicators
from mpiad.runtime.mpi import MPI


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PersistentRequest:
    """A send or a receive that can be started any number of times.

    It is a pytree, and needs no freeing.
    """

    _buffer: jax.Array
    _peer: Integer
    _tag: Integer
    _comm: Communicator = dataclasses.field(metadata={"static": True})
    _post: Callable[..., Request] = dataclasses.field(metadata={"static": True})


def _init(
    post: Callable[..., Request], x: ArrayLike, peer: ArrayLike, tag: ArrayLike, comm: OptionalComm
) -> PersistentRequest:
    context = context_of(comm)
    x = as_array(x)
    peer, tag = envelope(context, peer, tag, is_send=post is not irecv)
    return PersistentRequest(x, peer, tag, context.comm, post)


def send_init(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None
) -> PersistentRequest:
    """Prepare an `isend`, which `start` can post any number of times.

    Args:
        x: The array to send, unless `start` is given another of the same shape and dtype.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> sending = ops.send_init(rank, right)
        >>> request = ops.start(sending)
        >>> assert ops.recv(0, left) == left
        >>> ops.wait(request)
    """
    return _init(isend, x, dest, tag, comm)


def ssend_init(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None
) -> PersistentRequest:
    """Prepare an `issend`, which `start` can post any number of times.

    Args:
        x: The array to send, unless `start` is given another of the same shape and dtype.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> sending = ops.ssend_init(rank, right)
        >>> request = ops.start(sending)
        >>> assert ops.recv(0, left) == left
        >>> ops.wait(request)
    """
    return _init(issend, x, dest, tag, comm)


def bsend_init(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: OptionalComm = None
) -> PersistentRequest:
    """Prepare an `ibsend`, which `start` can post any number of times.

    Args:
        x: The array to send, unless `start` is given another of the same shape and dtype.
        dest: The rank to send to, or `MPI.PROC_NULL`.
        tag: The message's tag.
        comm: The communicator, or None for the default one.

    Example:
        >>> sending = ops.bsend_init(rank, right)
        >>> request = ops.start(sending)
        >>> assert ops.recv(0, left) == left
        >>> ops.wait(request)
    """
    return _init(ibsend, x, dest, tag, comm)


rsend_init = send_init


def recv_init(
    x: ArrayLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: OptionalComm = None,
) -> PersistentRequest:
    """Prepare an `irecv`, which `start` can post any number of times.

    Args:
        x: The old buffer. What the message does not cover keeps its value and its derivative.
        source: The rank to receive from, `MPI.ANY_SOURCE` or `MPI.PROC_NULL`.
        tag: The tag to receive, or `MPI.ANY_TAG`.
        comm: The communicator, or None for the default one.

    Example:
        >>> receiving = ops.recv_init(0, left)
        >>> request = ops.start(receiving)
        >>> ops.send(rank, right)
        >>> assert ops.wait(request) == left
    """
    return _init(irecv, x, source, tag, comm)


def start(persistent: PersistentRequest, x: ArrayLike | None = None) -> Request:
    """Post a prepared send or receive.

    Returns an ordinary request.

    Args:
        persistent: The result of a call such as `send_init`.
        x: An array to use in place of the one that it was made with.

    Example:
        >>> request = ops.start(ops.send_init(0, right), 10 + rank)
        >>> assert ops.recv(0, left) == 10 + left
        >>> ops.wait(request)
    """
    if not isinstance(persistent, PersistentRequest):
        text = "Expected the result of ops.send_init or ops.recv_init"
        raise Error(located(f"{text}, and got {type(persistent).__name__}."))
    like = persistent._buffer
    x = like if x is None else as_array(x)
    if (x.shape, x.dtype) != (like.shape, like.dtype):
        text = f"The request was made for shape {like.shape} and dtype {like.dtype}"
        raise Error(located(f"{text}, and got {x.shape} and {x.dtype}."))
    comm = communicators.lookup(persistent._comm)
    return persistent._post(x, persistent._peer, tag=persistent._tag, comm=comm)


def startall(
    persistents: Sequence[PersistentRequest], xs: Sequence[ArrayLike | None] | None = None
) -> list[Request]:
    """Post several prepared sends and receives, in turn.

    Returns a list of ordinary requests.

    Args:
        persistents: The results of calls such as `send_init`.
        xs: For each of them, the `x` of `start`.

    Example:
        >>> prepared = [ops.recv_init(0, left), ops.send_init(0, right)]
        >>> y, _ = ops.waitall(ops.startall(prepared, [None, rank]))
        >>> assert y == left
    """
    if xs is None:
        return [start(persistent) for persistent in persistents]
    if len(xs) != len(persistents):
        text = f"Expected an array or None for each of {len(persistents)} requests"
        raise Error(located(f"{text}, and got {len(xs)}."))
    return [start(persistent, x) for persistent, x in zip(persistents, xs)]
