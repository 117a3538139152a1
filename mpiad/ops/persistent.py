"""Persistent requests. Arrays do not change, so each start may be given the buffer's new value."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from mpiad.errors import Error, located
from mpiad.ops.arguments import as_array, context_of, envelope
from mpiad.ops.point_to_point import Comm, ibsend, irecv, isend, issend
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
    _peer: Any
    _tag: Any
    _comm: Communicator = dataclasses.field(metadata={"static": True})
    _post: Callable[..., Request] = dataclasses.field(metadata={"static": True})


def _init(
    post: Callable[..., Request], x: ArrayLike, peer: ArrayLike, tag: ArrayLike, comm: Comm
) -> PersistentRequest:
    context = context_of(comm)
    return PersistentRequest(
        as_array(x), *envelope(context, peer, tag, is_send=post is not irecv), context.comm, post
    )


def send_init(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None
) -> PersistentRequest:
    """An `isend` for `start`."""
    return _init(isend, x, dest, tag, comm)


def ssend_init(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None
) -> PersistentRequest:
    """An `issend` for `start`."""
    return _init(issend, x, dest, tag, comm)


def bsend_init(
    x: ArrayLike, dest: ArrayLike, *, tag: ArrayLike = 0, comm: Comm = None
) -> PersistentRequest:
    """An `ibsend` for `start`."""
    return _init(ibsend, x, dest, tag, comm)


rsend_init = send_init


def recv_init(
    x: ArrayLike,
    source: ArrayLike = MPI.ANY_SOURCE,
    *,
    tag: ArrayLike = MPI.ANY_TAG,
    comm: Comm = None,
) -> PersistentRequest:
    """An `irecv` for `start`."""
    return _init(irecv, x, source, tag, comm)


def start(persistent: PersistentRequest, x: ArrayLike | None = None) -> Request:
    """Post the call, with `x` in place of the array that it was made with, and return an ordinary
    request.
    """
    if not isinstance(persistent, PersistentRequest):
        raise Error(
            located(
                "Expected the result of ops.send_init or ops.recv_init, and got"
                f" {type(persistent).__name__}."
            )
        )
    like = persistent._buffer
    x = like if x is None else as_array(x)
    if (x.shape, x.dtype) != (like.shape, like.dtype):
        raise Error(
            located(
                f"The request was made for shape {like.shape} and dtype {like.dtype}, and got"
                f" {x.shape} and {x.dtype}."
            )
        )
    return persistent._post(
        x, persistent._peer, tag=persistent._tag, comm=communicators.lookup(persistent._comm)
    )


def startall(
    persistents: Sequence[PersistentRequest], xs: Sequence[ArrayLike | None] | None = None
) -> list[Request]:
    """`start` each in turn, with its entry of `xs`."""
    if xs is not None and len(xs) != len(persistents):
        raise Error(
            located(
                f"Expected an array or None for each of {len(persistents)} requests, and got"
                f" {len(xs)}."
            )
        )
    return [
        start(persistent, None if xs is None else xs[n]) for n, persistent in enumerate(persistents)
    ]
