"""Checking the arguments of the calls."""

import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mpiad import rules
from mpiad.errors import Error, located, user_site
from mpiad.runtime import communicators, startup
from mpiad.runtime.mpi import MPI

OptionalComm: TypeAlias = MPI.Comm | None
Integer: TypeAlias = int | jax.Array  # A peer or a tag, which may be traced.


def context_of(comm: OptionalComm) -> rules.Context:
    """The context of a call that the user's program is making now."""
    world = startup.private_world()
    checked = world if comm is None else communicators.checked(comm)
    return rules.Context(communicators.register(checked), user_site())


def as_array(x: object) -> jax.Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        text = f"Expected an array, and got {type(x).__name__}. Convert it with jnp.asarray."
        raise Error(located(text))
    if rules.is_key(x):
        raise Error(located("A random key cannot travel as it is. Send jax.random.key_data(key)."))
    return jnp.asarray(x, jnp.result_type(x))


def check_status(status: object) -> None:
    if not isinstance(status, MPI.Status | None):
        text = f"status must be an MPI.Status or None, and is {type(status).__name__}."
        raise Error(located(text))


def envelope(
    context: rules.Context, peer: object, tag: object, is_send: bool
) -> tuple[Integer, Integer]:
    """A peer and a tag, checked as far as is possible now. The runtime checks traced ones."""
    role = "dest" if is_send else "source"
    size = len(context.comm.members)
    peer = _as_integer(peer, role)
    tag = _as_integer(tag, "tag")
    special = (MPI.PROC_NULL,) if is_send else (MPI.PROC_NULL, MPI.ANY_SOURCE)
    if isinstance(peer, int) and not 0 <= peer < size and peer not in special:
        text = f"{role} is {peer}, but the ranks are 0 to {size - 1}."
        raise Error(located(f"{text} Use MPI.PROC_NULL for no neighbour."))
    bound = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0
    if isinstance(tag, int) and not 0 <= tag <= bound and (is_send or tag != MPI.ANY_TAG):
        text = f"tag is {tag}, but must be from 0 to {bound}. Only a receive may use MPI.ANY_TAG."
        raise Error(located(text))
    return peer, tag


def _as_integer(value: Any, role: str) -> Integer:
    is_traced = isinstance(value, jax.core.Tracer)
    if is_traced and value.shape == () and jnp.issubdtype(value.dtype, jnp.integer):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise Error(located(f"{role} must be one integer, and is {value!r}.")) from None
